//! Swarm and ManagerWorkers: handoffs, and messages between members.

use std::cell::RefCell;

use serde_json::{Value, json};

use super::thread::{AgentAnswer, MessageThread, TurnOutcome};
use super::tools::{TeamTools, ToolTarget};
use super::turn;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::event::{NodeEvent, Operation};
use crate::base::json::Object;
use crate::base::text;
use crate::definition::spec::{Actor, Team};
use crate::engine::checkpoint::{
    CheckpointFrame, ExecutionResult, Resume, checkpoint_mismatch_error,
};
use crate::engine::context::NodeContext;
use crate::engine::conversation::messages_to_json;
use crate::engine::subflow;
use crate::service::model::{Message, Role, ToolSpec};
use crate::service::workspace::Workspace;

/// The limit on nested `send_message` calls.
const MAX_CALL_DEPTH: usize = 32;

/// Returns the answer of an agent, a team or a flow to `messages`.
pub fn run_actor(
    context: NodeContext<'_>,
    workspace: &Workspace,
    actor: &Actor,
    messages: Vec<Message>,
    resume: Option<Resume>,
) -> ExecutionResult<AgentAnswer> {
    let thread = MessageThread::new(messages);
    Ok(require_answer(run_turn(context, workspace, actor, None, thread, resume)?)?)
}

/// Fails for a handoff. Only a checkpoint of another flow can cause one where this is called.
fn require_answer(outcome: TurnOutcome) -> Result<AgentAnswer> {
    match outcome {
        TurnOutcome::Answered(answer) => Ok(answer),
        TurnOutcome::HandedOff(..) => {
            Err(checkpoint_mismatch_error("it has a handoff by an agent that cannot hand off"))
        }
    }
}

fn run_turn(
    context: NodeContext<'_>,
    workspace: &Workspace,
    actor: &Actor,
    team_tools: Option<&TeamTools<'_>>,
    thread: MessageThread,
    resume: Option<Resume>,
) -> ExecutionResult<TurnOutcome> {
    let answer = match actor {
        Actor::Agent(agent) => {
            context.emit_event(NodeEvent::SpanStart(Operation::InvokeAgent, &agent.name));
            let result = turn::run_agent(context, workspace, agent, team_tools, thread, resume);
            context.end_span(result.as_ref().err(), &|_| Value::Null);
            return result;
        }
        Actor::Team(team) => run_team(context, workspace, team, thread, resume)?,
        Actor::Flow(flow) => {
            let message = thread.messages.iter().rfind(|message| message.role == Role::User);
            let message = message.map(|message| message.content.as_str());
            let output = subflow::run_flow_as_agent(context, flow, message, resume)?;
            AgentAnswer { text: Value::from(output.clone()).to_string(), output }
        }
    };
    Ok(TurnOutcome::Answered(answer))
}

/// Runs the first member of `team` on `thread`, and follows handoffs until a member answers.
fn run_team(
    context: NodeContext<'_>,
    workspace: &Workspace,
    team: &Team,
    mut thread: MessageThread,
    resume: Option<Resume>,
) -> ExecutionResult<AgentAnswer> {
    let (mut frame, mut resume) = Resume::pop_frame(resume);
    let exchanges = &RefCell::new(frame.take_object("exchanges"));
    let mut index = frame.take_index("holder").unwrap_or(0);
    loop {
        if index >= team.members.len() {
            let difference = format!("the team {:?} has no member at index {index}", team.name);
            return Err(checkpoint_mismatch_error(&difference).into());
        }
        let member = TeamMemberContext { context, workspace, team, index, caller: None, exchanges };
        let create_frame = || {
            let frame = CheckpointFrame::default().with_field("holder", index);
            frame.with_field("exchanges", exchanges.take())
        };
        let outcome = member.run_member(thread, resume.take());
        match outcome.map_err(|interrupt| interrupt.push_frame(create_frame))? {
            TurnOutcome::Answered(answer) => return Ok(answer),
            TurnOutcome::HandedOff(next_index, next_thread) => {
                (index, thread) = (next_index, next_thread);
            }
        }
    }
}

/// One turn of one member of a team.
struct TeamMemberContext<'a> {
    context: NodeContext<'a>,
    workspace: &'a Workspace,
    team: &'a Team,
    /// The member's index in the team.
    index: usize,
    /// The member that waits for this answer. `None` for the member that has the main thread.
    caller: Option<&'a TeamMemberContext<'a>>,
    /// The messages exchanged so far, by `CALLER>RECIPIENT`, in their stored form.
    exchanges: &'a RefCell<Object>,
}

impl TeamMemberContext<'_> {
    fn run_member(
        &self,
        thread: MessageThread,
        resume: Option<Resume>,
    ) -> ExecutionResult<TurnOutcome> {
        let tools = TeamTools {
            specs: self.build_tool_specs(),
            send_message: &|arguments, resume| self.send_message(arguments, resume),
            find_recipient: &|arguments| {
                self.find_recipient(arguments).map(|(index, name)| (index, name.into()))
            },
        };
        let actor = &self.team.members[self.index].actor;
        run_turn(self.context, self.workspace, actor, Some(&tools), thread, resume)
    }

    fn list_recipients(&self) -> impl Iterator<Item = (usize, &Actor)> {
        let members = &self.team.members;
        members[self.index].recipients.iter().map(|index| (*index, &members[*index].actor))
    }

    fn build_tool_specs(&self) -> Vec<(ToolSpec, ToolTarget)> {
        let names: Vec<_> = self.list_recipients().map(|(_, actor)| actor.name()).collect();
        let format_line =
            |(_, actor): (_, &Actor)| format!("\n- {}: {}", actor.name(), actor.description());
        let member_list: String = self.list_recipients().map(format_line).collect();
        let build_spec = |name: &str, purpose: &str, mut properties: Value| {
            properties["recipient"] = json!({"type": "string", "enum": names});
            let required: Vec<_> =
                properties.as_object().into_iter().flat_map(Object::keys).collect();
            let parameters =
                json!({"type": "object", "properties": properties, "required": required});
            ToolSpec {
                name: name.into(),
                description: format!("{purpose}{member_list}"),
                parameters,
            }
        };
        let mut specs = Vec::new();
        if self.team.can_send_messages && !names.is_empty() {
            let purpose = "Send a message to one of these members, and get the answer:";
            let properties = json!({"recipient": null, "message": {"type": "string"}});
            specs.push((build_spec("send_message", purpose, properties), ToolTarget::SendMessage));
        }
        if self.team.can_hand_off && self.caller.is_none() && !names.is_empty() {
            let purpose = "Hand the whole conversation over to one of these members:";
            specs.push((
                build_spec("handoff_conversation", purpose, json!({})),
                ToolTarget::Handoff,
            ));
        }
        specs
    }

    fn find_recipient(&self, arguments: &Object) -> Result<(usize, &str)> {
        let name = arguments.get("recipient").and_then(Value::as_str).unwrap_or_default();
        let recipient = self.list_recipients().find(|(_, actor)| actor.name() == name);
        recipient.map(|(index, actor)| (index, actor.name())).ok_or_else(|| {
            let names = text::format_quoted_list(self.list_recipients().map(|(_, it)| it.name()));
            let message = format!("there is no recipient {name:?}; choose from {names}");
            Error::with_kind(ErrorKind::Tool, message)
        })
    }

    /// Returns the recipient's index and the message. Fails if the message cannot be delivered.
    fn parse_message<'m>(&self, arguments: &'m Object) -> Result<(usize, &'m str)> {
        let (index, name) = self.find_recipient(arguments)?;
        let list_callers = || std::iter::successors(Some(self), |member| member.caller);
        let error_message = match arguments.get("message").and_then(Value::as_str) {
            _ if list_callers().any(|member| member.index == index) => {
                format!("{name:?} is waiting for an answer and cannot take a message")
            }
            _ if list_callers().count() >= MAX_CALL_DEPTH => {
                format!("{MAX_CALL_DEPTH} members are already waiting")
            }
            Some(message) => return Ok((index, message)),
            None => "\"message\" must be a string".into(),
        };
        Err(Error::with_kind(ErrorKind::Tool, error_message))
    }

    fn send_message(
        &self,
        arguments: &Object,
        resume: Option<Resume>,
    ) -> ExecutionResult<Result<String>> {
        let (index, message) = match self.parse_message(arguments) {
            Ok(parsed) => parsed,
            Err(error) => return Ok(Err(error)),
        };
        let exchange_key = format!("{}>{index}", self.index);
        let mut messages =
            Message::parse_list(self.exchanges.borrow().get(&exchange_key).unwrap_or_default())?;
        messages.push(Message::new(Role::User, message));

        let recipient = TeamMemberContext { index, caller: Some(self), ..*self };
        let outcome = recipient.run_member(MessageThread::new(messages.clone()), resume)?;
        let text = require_answer(outcome)?.text;
        messages.push(Message::new(Role::Assistant, &text));
        self.exchanges.borrow_mut().insert(exchange_key, messages_to_json(&messages).into());
        Ok(Ok(text))
    }
}
