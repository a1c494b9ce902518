//! AgentNode: builds the initial messages, and runs an agent, a team or a flow on them.

mod dispatcher;
mod large_result;
mod summarization;
mod team;
mod thread;
mod tools;
mod transform;
mod turn;

use serde_json::Value;

use super::checkpoint::{ExecutionResult, Resume};
use super::context::NodeContext;
use super::subflow;
use crate::base::error::{Error, Result};
use crate::base::json::Object;
use crate::definition::spec::{Actor, CHAT_HISTORY_KEY};
use crate::format::document;
use crate::service::model::{Message, Role};
use crate::service::workspace::Workspace;

pub fn run_agent_node(
    context: NodeContext<'_>,
    workspace: &Workspace,
    actor: &Actor,
    resume: Option<Resume>,
) -> ExecutionResult<Object> {
    if let Actor::Flow(flow) = actor {
        return subflow::run_flow_as_agent(context, flow, None, resume);
    }
    if context.engine().plan.is_root_agent && context.scope.path.is_empty() {
        context.collect_inputs(context.engine().flow.inputs())?;
    }
    let messages = if resume.is_none() { build_messages(context, actor)? } else { Vec::new() };
    let answer = team::run_actor(context, workspace, actor, messages, resume)?;
    context.scope.conversation.add_agent_answer(&answer.text);
    Ok(answer.output)
}

/// Returns the history, the flow's conversation and a user message with the input. A node with
/// incoming data edges receives only its inputs, and earlier agents' answers. Any other node
/// receives the whole state.
fn build_messages(context: NodeContext<'_>, actor: &Actor) -> Result<Vec<Message>> {
    let has_data_edges = !context.node.incoming_data_edges.is_empty();
    let mut messages = context.get_history().map_or(Ok(Vec::new()), parse_history)?;
    if has_data_edges {
        remove_unconnected_values(context, actor, &mut messages);
    }
    messages.extend(context.scope.conversation.list_messages(has_data_edges));
    let input = if has_data_edges {
        let declared = context.node.inputs.iter().chain(actor.inputs());
        let entries = declared.filter_map(|it| Some((&it.title, context.get_input(it)?)));
        entries.map(|(title, value)| (title.clone(), value.clone())).collect::<Value>().to_string()
    } else {
        context.state.serialize(false).to_text()
    };
    messages.push(Message::new(Role::User, input));
    Ok(messages)
}

/// Removes from `history` the values that the node would not receive in the current turn. A stored
/// turn has its whole input as JSON and, if it had no `result`, its whole final state.
fn remove_unconnected_values(context: NodeContext<'_>, actor: &Actor, history: &mut [Message]) {
    let is_connected = |key: &str| {
        let mut declared = context.node.inputs.iter().chain(actor.inputs()).chain(actor.outputs());
        let mut edges = context.node.incoming_data_edges.iter();
        declared.any(|property| property.title == key)
            || edges.any(|edge| context.flow.nodes[edge.source].outputs[edge.output].title == key)
    };
    let mut input_keys = Vec::new();
    for message in history.iter_mut().filter(|message| message.content.starts_with('{')) {
        let Ok(Value::Object(mut fields)) = document::parse_stored_json(message.content.as_bytes())
        else {
            continue;
        };
        if message.role == Role::User {
            input_keys = fields.keys().cloned().collect();
        } else if input_keys.is_empty() || !input_keys.iter().all(|key| fields.contains_key(key)) {
            continue;
        }
        if !fields.keys().all(|key| is_connected(key)) {
            fields.retain(|key, _| is_connected(key));
            message.content = Value::from(fields).to_string();
        }
    }
}

fn parse_history(history: &Value) -> Result<Vec<Message>> {
    let parse_message = |item: &Value| match Role::from_name(item["role"].as_str()?)? {
        role @ (Role::User | Role::Assistant) => {
            Some(Message::new(role, item["content"].as_str()?))
        }
        _ => None,
    };
    let messages = history.as_array().and_then(|items| items.iter().map(parse_message).collect());
    messages.ok_or_else(|| {
        Error::new(format!("{CHAT_HISTORY_KEY} must be a list of user and assistant messages"))
            .with_hint(r#"each is {"role": "user" or "assistant", "content": a string}"#)
    })
}
