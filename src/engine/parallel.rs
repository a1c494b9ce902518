//! The subflow executions of a map or parallel node, run in sequence or concurrently.

use std::sync::{Arc, Mutex};

use serde_json::Value;

use super::checkpoint::{
    CheckpointFrame, ExecutionResult, Interrupt, Resume, SuspendedState, checkpoint_mismatch_error,
};
use super::context::NodeContext;
use super::conversation::{self, Conversation, ConversationEntry};
use super::input_request::InputRequest;
use super::subflow::Subflow;
use crate::base::error::{Error, Result};
use crate::base::json::Object;
use crate::definition::spec::Flow;
use crate::lock;

pub struct SubflowBatch<'a> {
    pub run_count: usize,
    pub is_parallel: bool,
    pub get_flow: &'a (dyn Fn(usize) -> &'a Flow + Sync),
    pub get_inputs: &'a (dyn Fn(usize) -> Object + Sync),
}

/// The progress of one execution.
#[derive(Default)]
struct Slot {
    status: SlotStatus,
    /// What the execution has added to the conversation, hidden from the others until all end.
    entries: Vec<ConversationEntry>,
}

#[derive(Default)]
enum SlotStatus {
    #[default]
    NotStarted,
    Suspended(Box<SuspendedState>),
    Answered(Box<Resume>),
    Completed(Object),
    Failed(Error),
}

pub fn run_parallel_flow_node(
    context: NodeContext<'_>,
    flows: &[Arc<Flow>],
    resume: Option<Resume>,
) -> ExecutionResult<Object> {
    let inputs: Vec<_> =
        flows.iter().map(|flow| context.collect_inputs(flow.inputs())).collect::<Result<_>>()?;
    let batch = SubflowBatch {
        run_count: flows.len(),
        is_parallel: true,
        get_flow: &|index| &flows[index],
        get_inputs: &|index| inputs[index].clone(),
    };
    Ok(batch.execute_all(context, resume)?.into_iter().flatten().collect())
}

impl SubflowBatch<'_> {
    /// Returns the outputs of every execution, in index order. None starts after one has failed.
    pub fn execute_all(
        &self,
        context: NodeContext<'_>,
        resume: Option<Resume>,
    ) -> ExecutionResult<Vec<Object>> {
        let mut slots = match resume {
            Some(resume) => restore_slots(context, resume, self.run_count)?,
            None => (0..self.run_count).map(|_| Slot::default()).collect(),
        };
        if self.is_parallel {
            let shared_slots = Mutex::new(&mut slots);
            context.engine().threads.run_tasks(self.run_count, &|index| {
                let mut slot = std::mem::take(&mut lock(&shared_slots)[index]);
                self.advance_slot(context, index, &mut slot);
                let has_failed = slot.has_failed();
                lock(&shared_slots)[index] = slot;
                !has_failed
            });
        } else {
            for (index, slot) in slots.iter_mut().enumerate() {
                self.advance_slot(context, index, slot);
                // Later items see the messages exchanged with the user. They do not see agents'
                // answers, which would mix the items and grow each request with the item count.
                let messages = slot.entries.extract_if(.., |entry| !entry.is_agent_answer);
                context.scope.conversation.add_entries(messages.collect());
                if !matches!(slot.status, SlotStatus::Completed(_)) {
                    break;
                }
            }
        }
        collect_outputs(context, slots)
    }

    /// Starts or resumes the execution at `index`, unless it has ended or waits for an answer.
    fn advance_slot(&self, context: NodeContext<'_>, index: usize, slot: &mut Slot) {
        let resume = match std::mem::take(&mut slot.status) {
            SlotStatus::NotStarted => None,
            SlotStatus::Answered(resume) => Some(*resume),
            unchanged => return slot.status = unchanged,
        };
        let entries = std::mem::take(&mut slot.entries);
        let conversation = Conversation::new(Some(context.scope.conversation), entries);
        let subflow = Subflow {
            flow: (self.get_flow)(index),
            index: Some(index),
            conversation: &conversation,
        };
        let result = subflow.execute(context, || Ok((self.get_inputs)(index)), resume);
        let add_context = |error: Error| error.with_context(format!("run {index}"));
        slot.status = match result.map_err(|interrupt| interrupt.map_error(&add_context)) {
            Ok(output) => SlotStatus::Completed(output.outputs),
            Err(Interrupt::Suspended(state)) => SlotStatus::Suspended(state),
            Err(Interrupt::Failed(error)) => SlotStatus::Failed(error),
        };
        slot.entries = conversation.into_entries();
    }
}

/// Returns the first failure by index, else the first suspension, else the outputs.
fn collect_outputs(context: NodeContext<'_>, mut slots: Vec<Slot>) -> ExecutionResult<Vec<Object>> {
    let errors = slots.iter().filter_map(|slot| match &slot.status {
        SlotStatus::Failed(error) => Some(error),
        _ => None,
    });
    // An unrecoverable error takes priority, so that a catch node cannot hide it.
    let failure = errors.min_by_key(|error| error.is_recoverable()).cloned();
    if failure.is_none()
        && let Some(index) = slots
            .iter()
            .position(Slot::has_failed)
            .or_else(|| slots.iter().position(|it| matches!(it.status, SlotStatus::Suspended(_))))
        && let SlotStatus::Suspended(state) = std::mem::take(&mut slots[index].status)
    {
        let slots: Value = slots.into_iter().map(Slot::into_json).collect();
        let frame =
            CheckpointFrame::default().with_field("asking", index).with_field("slots", slots);
        return Err(Interrupt::Suspended(state).push_frame(|| frame));
    }
    let mut outputs = Vec::with_capacity(slots.len());
    for Slot { status, entries } in slots {
        context.scope.conversation.add_entries(entries);
        if let SlotStatus::Completed(output) = status {
            outputs.push(output);
        }
    }
    failure.map_or(Ok(outputs), |error| Err(error.into()))
}

fn restore_slots(context: NodeContext<'_>, resume: Resume, run_count: usize) -> Result<Vec<Slot>> {
    let (mut frame, resume) = Resume::pop_frame(Some(resume));
    let slots = frame.take_array("slots").into_iter().map(|slot| Slot::from_json(slot.into()));
    let mut slots: Vec<_> = slots.collect::<Result<_>>()?;
    let (node_name, slot_count) = (&context.node.name, slots.len());
    let index = frame.take_index("asking").filter(|it| *it < run_count && slot_count == run_count);
    let (Some(answered_index), Some(resume)) = (index, resume) else {
        return Err(checkpoint_mismatch_error(&format!(
            "node {node_name:?} has {run_count} runs, but the checkpoint has {slot_count}"
        )));
    };
    slots[answered_index].status = SlotStatus::Answered(Box::new(resume));
    // The input handler of this run may be able to answer the other pending requests.
    let handler = context.engine().input_handler;
    for slot in &mut slots {
        let SlotStatus::Suspended(state) = &mut slot.status else { continue };
        let answer = match InputRequest::from_suspension(&state.suspension) {
            Some(request) => handler(node_name, &request, context.scope.cancel)?,
            None => state.is_failure().then(Object::new),
        };
        if let Some(answer) = answer {
            slot.status =
                SlotStatus::Answered(Box::new(Resume::new(std::mem::take(state), answer)));
        }
    }
    Ok(slots)
}

impl Slot {
    fn has_failed(&self) -> bool {
        match &self.status {
            SlotStatus::Suspended(state) => state.is_failure(),
            status => matches!(status, SlotStatus::Failed(_)),
        }
    }

    fn into_json(self) -> Value {
        let entries = conversation::entries_to_json(&self.entries);
        let frame = CheckpointFrame::default().with_field("said", entries);
        match self.status {
            SlotStatus::Completed(outputs) => frame.with_field("done", outputs).into(),
            SlotStatus::Suspended(state) => frame.with_field("waiting", state.to_json()).into(),
            _ => frame.into(),
        }
    }

    fn from_json(mut frame: CheckpointFrame) -> Result<Self> {
        let status = if frame.has_field("done") {
            SlotStatus::Completed(frame.take_object("done"))
        } else if frame.has_field("waiting") {
            SlotStatus::Suspended(Box::new(SuspendedState::from_json(frame.take_frame("waiting"))))
        } else {
            SlotStatus::NotStarted
        };
        Ok(Self { status, entries: conversation::parse_entries(&frame.take_value("said"))? })
    }
}
