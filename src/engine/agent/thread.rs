//! An agent's message thread, and its two layouts in a checkpoint.

use std::collections::VecDeque;

use serde_json::{Value, json};

use crate::base::error::Result;
use crate::base::json::{self, Object};
use crate::engine::checkpoint::{CheckpointFrame, Interrupt, Resume, checkpoint_mismatch_error};
use crate::engine::conversation::messages_to_json;
use crate::format::document;
use crate::service::model::{Message, ModelResponse, Role, ToolCall};

pub struct AgentAnswer {
    pub text: String,
    /// The node's output, if this is the answer of the node.
    pub output: Object,
}

pub enum TurnOutcome {
    Answered(AgentAnswer),
    /// The thread continues with the team member at this index.
    HandedOff(usize, MessageThread),
}

/// The messages of one task. A handoff moves the thread to another agent.
#[derive(Default)]
pub struct MessageThread {
    pub messages: Vec<Message>,
    /// The number of model responses so far.
    pub round: u64,
    /// The calls of the last response that have no result yet.
    pub pending_calls: VecDeque<ToolCall>,
}

/// Returns the arguments of `call`, or `None` if they are not a JSON object. Blank text is `{}`.
pub fn parse_arguments(call: &ToolCall) -> Option<Object> {
    match document::parse_json_lossy(call.arguments.as_bytes()) {
        Ok(Value::Object(arguments)) => Some(arguments),
        _ => call.arguments.trim().is_empty().then(Object::new),
    }
}

impl MessageThread {
    pub fn new(messages: Vec<Message>) -> Self {
        Self { messages, ..Self::default() }
    }

    /// Appends `response` and queues its tool calls. Missing ids and malformed arguments are
    /// replaced in the message, because servers reject them in later requests.
    pub fn push_tool_calls(&mut self, mut response: ModelResponse) {
        for (index, call) in response.tool_calls.iter_mut().enumerate() {
            if call.id.is_empty() {
                call.id = format!("heddle_{}_{index}", self.round);
            }
            self.pending_calls.push_back(call.clone());
            if call.arguments.trim().is_empty() || parse_arguments(call).is_none() {
                call.arguments = "{}".into();
            }
        }
        self.messages.push(response.into());
    }

    /// Adds this thread and `frame` to a suspension. The innermost agent's thread goes in the
    /// suspension's `resume`, where the TypeScript heddle expects it, and any other in `frame`.
    pub fn save(&self, mut interrupt: Interrupt, mut frame: CheckpointFrame) -> Interrupt {
        if let Interrupt::Suspended(state) = &mut interrupt {
            if state.frame.has_field("inner") {
                frame = frame.with_field("thread", self.to_json());
            } else {
                state.suspension.resume = self.to_json();
            }
        }
        interrupt.push_frame(|| frame)
    }

    /// Takes the thread that [`Self::save`] stored out of `frame` or `resume`.
    pub fn restore(frame: &mut CheckpointFrame, resume: &mut Resume) -> Result<Self> {
        let mut stored = if frame.has_field("thread") {
            frame.take_frame("thread")
        } else {
            CheckpointFrame(std::mem::take(&mut resume.suspension.resume))
        };
        let mut messages = Message::parse_list(&stored.take_value("messages"))?;
        if messages.is_empty() {
            return Err(checkpoint_mismatch_error("it has no messages for this agent"));
        }
        let last_user_index = messages.iter().rposition(|message| message.role == Role::User);
        let input_index = stored.take_index("inputIndex").or(last_user_index);
        if let Some(input) = input_index.and_then(|index| messages.get_mut(index)) {
            input.is_input = true;
        }
        let first_call = Some(stored.take_value("pending")).filter(Value::is_object);
        let calls = first_call.into_iter().chain(stored.take_array("remaining"));
        let pending_calls = calls.map(|call| ToolCall::from_json(&call)).collect::<Result<_>>()?;
        let round = stored.take_value("round").as_u64().unwrap_or(1);
        Ok(Self { messages, round, pending_calls })
    }

    fn to_json(&self) -> Object {
        let mut fields = json!({"round": self.round, "messages": messages_to_json(&self.messages)});
        // Without `inputIndex`, the last user message is the input.
        if let Some(index) = self.messages.iter().position(|message| message.is_input)
            && self.messages[index + 1..].iter().any(|message| message.role == Role::User)
        {
            fields["inputIndex"] = index.into();
        }
        if let Some(call) = self.pending_calls.front() {
            fields["pending"] = json!({"id": call.id, "name": call.name});
            fields["remaining"] =
                self.pending_calls.iter().skip(1).map(ToolCall::to_json).collect();
        }
        json::into_object(fields)
    }
}
