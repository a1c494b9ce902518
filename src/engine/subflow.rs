//! Executes a flow inside a node: a FlowNode, a CatchExceptionNode, or a flow used as an agent.

use serde_json::Value;

use super::checkpoint::{CheckpointFrame, ExecutionResult, Interrupt, Resume};
use super::context::{FlowOutput, FlowStart, NodeContext, NodeResult, Scope};
use super::conversation::{self, Conversation};
use crate::base::error::Result;
use crate::base::json::{self, Object};
use crate::base::redact;
use crate::definition::spec::{CAUGHT_BRANCH, CAUGHT_INFO_OUTPUT, Flow, Property};

/// One execution of a flow inside a node.
pub struct Subflow<'a> {
    pub flow: &'a Flow,
    /// Its index among the executions of a map or parallel node.
    pub index: Option<usize>,
    pub conversation: &'a Conversation<'a>,
}

impl<'a> Subflow<'a> {
    fn new(context: NodeContext<'a>, flow: &'a Flow) -> Self {
        Self { flow, index: None, conversation: context.scope.conversation }
    }

    /// Executes the flow from `resume`, or else from the result of `get_inputs`.
    pub fn execute(
        &self,
        context: NodeContext<'_>,
        get_inputs: impl FnOnce() -> Result<Object>,
        resume: Option<Resume>,
    ) -> ExecutionResult<FlowOutput> {
        let start = match Resume::pop_frame(resume) {
            (position, Some(resume)) => FlowStart::Checkpoint(position, Box::new(resume)),
            (_, None) => FlowStart::Input(get_inputs()?),
        };
        let mut path = context.scope.path.to_vec();
        path.push(context.node.name.as_str().into());
        path.extend(self.index.map(Value::from));
        let (history, conversation) = (context.get_history(), self.conversation);
        let scope = Scope { path: &path, history, conversation, ..context.scope };
        (scope.run_flow)(scope, self.flow, start)
    }
}

pub fn run_flow_node(
    context: NodeContext<'_>,
    flow: &Flow,
    resume: Option<Resume>,
) -> ExecutionResult<NodeResult> {
    let get_inputs = || context.collect_inputs(flow.inputs());
    let FlowOutput { outputs, branch } =
        Subflow::new(context, flow).execute(context, get_inputs, resume)?;
    Ok(NodeResult::new(Some(outputs), Some(branch)))
}

pub fn run_catch_node(
    context: NodeContext<'_>,
    flow: &Flow,
    resume: Option<Resume>,
) -> ExecutionResult<NodeResult> {
    // A missing input is a failure of this node, so it is not caught.
    let inputs = context.collect_inputs(flow.inputs())?;
    let result = Subflow::new(context, flow).execute(context, || Ok(inputs), resume);
    let (mut outputs, error_info, branch) = match result {
        Ok(FlowOutput { outputs, branch }) => (outputs, Value::Null, branch),
        Err(Interrupt::Failed(error)) if error.is_recoverable() => {
            let get_default = |it: &Property| Some((it.title.clone(), it.get_default()?.clone()));
            let defaults = context.node.outputs.iter().filter_map(get_default).collect();
            (defaults, redact::mask_secrets(error.message()).into(), CAUGHT_BRANCH.into())
        }
        Err(interrupt) => return Err(interrupt),
    };
    outputs.insert(CAUGHT_INFO_OUTPUT.into(), error_info);
    Ok(NodeResult::new(Some(outputs), Some(branch)))
}

/// Executes `flow` with a conversation of its own, and returns its outputs. A `message` from a
/// team member becomes its first input.
pub fn run_flow_as_agent(
    context: NodeContext<'_>,
    flow: &Flow,
    message: Option<&str>,
    resume: Option<Resume>,
) -> ExecutionResult<Object> {
    let get_inputs = || match (message, flow.inputs()) {
        (Some(message), [first, others @ ..]) => {
            let mut inputs = json::single_entry(&first.title, message.into());
            inputs.extend(context.collect_inputs(others)?);
            Ok(inputs)
        }
        (_, inputs) => context.collect_inputs(inputs),
    };
    let (mut frame, resume) = Resume::pop_frame(resume);
    let entries = conversation::parse_entries(&frame.take_value("said"))?;
    let conversation = &Conversation::new(None, entries);
    let result = Subflow { flow, index: None, conversation }.execute(context, get_inputs, resume);
    let create_frame = || CheckpointFrame::default().with_field("said", conversation.to_json());
    Ok(result.map_err(|interrupt| interrupt.push_frame(create_frame))?.outputs)
}
