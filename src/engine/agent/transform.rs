//! Plugin transforms, which modify or reject an agent's initial messages or its answer.

use serde_json::json;

use super::thread::AgentAnswer;
use crate::base::error::Result;
use crate::base::json;
use crate::definition::spec::{Agent, PluginComponent};
use crate::engine::context::NodeContext;
use crate::engine::conversation::messages_to_json;
use crate::engine::plugin_host::PluginHost;
use crate::service::model::Message;
use crate::service::plugin::TransformResult;

pub const PRE_PHASE: &str = "pre";
pub const POST_PHASE: &str = "post";

pub fn list_transforms<'a>(
    context: NodeContext<'a>,
    agent: &'a Agent,
    phase: &'a str,
) -> impl Iterator<Item = &'a PluginComponent> {
    let manifests = &context.engine().plan.manifests;
    agent.transforms.iter().filter(move |it| manifests.is_transform_in_phase(&it.type_name, phase))
}

/// Applies the transforms of `phase` to `messages`. Returns the agent's answer if one rejects them.
pub fn apply_transforms(
    context: NodeContext<'_>,
    agent: &Agent,
    phase: &str,
    messages: &mut Vec<Message>,
) -> Result<Option<AgentAnswer>> {
    let (plugins, cancel) = (context.engine().plugins, context.scope.cancel);
    for transform in list_transforms(context, agent, phase) {
        let host = PluginHost::for_component(context, transform, None);
        let parse_messages = |messages: Vec<_>| {
            Message::parse_list(&messages.into())
                .map_err(|error| plugins.attribute_error(&transform.type_name, error))
        };
        match plugins.apply_transform(
            transform,
            phase,
            &messages_to_json(messages),
            &host,
            cancel,
        )? {
            TransformResult::Pass => {}
            TransformResult::Modify(modified) => *messages = parse_messages(modified)?,
            TransformResult::Reject { messages, reason } => {
                let last_message = parse_messages(messages)?.pop();
                let text = last_message.map_or_else(|| reason.clone(), |last| last.content);
                let output = json::into_object(json!({
                    "transform_status": "rejected",
                    "transform_name": transform.name,
                    "transform_phase": phase,
                    "transform_reason": reason,
                    "result": text,
                }));
                return Ok(Some(AgentAnswer { text, output }));
            }
        }
    }
    Ok(None)
}
