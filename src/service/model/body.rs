//! Serializes request bodies, so that each message of a growing conversation is encoded once.

use std::sync::Mutex;

use serde_json::Value;

use super::Message;
use super::api::{WireFormat, group_messages};
use super::tools::ToolAliases;
use crate::definition::spec::ModelApi;
use crate::lock;

/// A run keeps the bodies of at most this many conversations that wait for tool results.
const MAX_CACHED_BODIES: usize = 64;

/// A serialized request that starts with its conversation.
#[derive(Default)]
pub(super) struct RequestBody {
    api: ModelApi,
    aliases: ToolAliases,
    /// Each encoded group of messages, with the offset in `bytes` at which its encoding ends.
    groups: Vec<(Vec<Message>, usize)>,
    bytes: Vec<u8>,
}

impl RequestBody {
    /// Returns the JSON of `messages` and the non-empty object `parameters`. The groups that
    /// `messages` shares with the previous call are compared, not encoded again.
    pub fn encode(
        &mut self,
        api: ModelApi,
        aliases: &ToolAliases,
        messages: &[Message],
        parameters: &Value,
    ) -> &[u8] {
        let format = WireFormat::for_api(api);
        if self.api != api || self.aliases != *aliases {
            *self = Self { api, aliases: aliases.clone(), ..Self::default() };
        }
        let shared_count = self.count_shared_groups(messages, usize::MAX);
        self.groups.truncate(shared_count);
        match self.groups.last() {
            Some((_, end)) => self.bytes.truncate(*end),
            None => self.bytes = format!("{{\"{}\":[", format.messages_key).into(),
        }
        for group in group_messages(messages).skip(shared_count) {
            let mut renamed = Vec::new();
            if !group[0].tool_calls.is_empty() {
                renamed = group.to_vec();
                renamed[0]
                    .tool_calls
                    .iter_mut()
                    .for_each(|call| call.name = aliases.get_alias(&call.name));
            }
            for item in (format.encode_messages)(if renamed.is_empty() { group } else { &renamed })
            {
                if !self.bytes.ends_with(b"[") {
                    self.bytes.push(b',');
                }
                self.bytes.extend_from_slice(item.to_string().as_bytes());
            }
            self.groups.push((group.to_vec(), self.bytes.len()));
        }
        let parameters = parameters.to_string();
        self.bytes.extend_from_slice(if parameters == "{}" { b"]" } else { b"]," });
        self.bytes.extend_from_slice(&parameters.as_bytes()[1..]);
        &self.bytes
    }

    /// Returns how many leading groups of `messages` are already encoded, up to `max_count`.
    fn count_shared_groups(&self, messages: &[Message], max_count: usize) -> usize {
        let pairs = self.groups.iter().zip(group_messages(messages)).take(max_count);
        pairs.take_while(|((encoded, _), group)| encoded == group).count()
    }
}

/// The previous request body of each conversation that will continue.
#[derive(Default)]
pub(super) struct BodyCache(Mutex<Vec<RequestBody>>);

impl BodyCache {
    /// Removes and returns a body that starts with the same two groups as `messages`, or a new one.
    pub fn take_body(&self, messages: &[Message]) -> RequestBody {
        let mut bodies = lock(&self.0);
        let index = bodies.iter().rposition(|body| body.count_shared_groups(messages, 2) == 2);
        index.map_or_default(|index| bodies.remove(index))
    }

    pub fn store_body(&self, body: RequestBody) {
        let mut bodies = lock(&self.0);
        if bodies.len() == MAX_CACHED_BODIES {
            bodies.remove(0);
        }
        bodies.push(body);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::service::model::Role;
    use serde_json::json;

    #[test]
    fn a_reused_body_equals_a_new_one() {
        let (aliases, parameters) = (ToolAliases::default(), json!({"model": "m"}));
        let (mut reused, mut messages) = (RequestBody::default(), Vec::new());
        for step in 0..60 {
            let role =
                [Role::System, Role::User, Role::Assistant, Role::Tool, Role::Tool][step % 5];
            messages.push(Message::new(role, format!("\"{step}\" [")));
            match step % 7 {
                3 => messages[step / 4].content += "edited",
                5 => drop(messages.remove(step / 3)),
                _ => {}
            }
            let api =
                [ModelApi::ChatCompletions, ModelApi::Responses, ModelApi::Anthropic][step / 20];
            let expected =
                RequestBody::default().encode(api, &aliases, &messages, &parameters).to_vec();
            assert_eq!(reused.encode(api, &aliases, &messages, &parameters), expected);
            assert_eq!(serde_json::from_slice::<Value>(&expected).unwrap()["model"], "m");
        }
    }
}
