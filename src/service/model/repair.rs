//! Changes to a request that a server rejected, chosen from its error message.

use std::borrow::Cow;

use serde_json::Value;

use super::api::take_member;
use super::fields::{contains_any, set_optional};
use super::message::{ProviderData, REASONING_KEYS};
use super::tools::format_call_id;
use super::{Message, ModelRequest, Role};
use crate::definition::spec::ModelApi;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Repair {
    UseResponsesApi,
    /// Sends `max_tokens` as `max_completion_tokens`.
    RenameMaxTokens,
    AlternateRoles,
    /// Sends the system prompt as part of the first user message.
    MergeSystemPrompt,
    /// Sends each call id as nine letters and digits.
    RenumberCallIds,
    RemoveReasoning,
    RemoveToolAttachments,
    RemoveOutputSchema,
    RemoveParameter(String),
}

/// Each repair, with the substrings of the error messages that call for it, in lower case.
const REPAIRS: [(Repair, &[&str]); 7] = [
    (Repair::UseResponsesApi, &["v1/responses", "responses api"]),
    (
        Repair::RenameMaxTokens,
        &[
            "'max_completion_tokens' instead",
            "max_completion_tokens instead",
            "unsupported parameter: 'max_tokens'",
        ],
    ),
    (
        Repair::AlternateRoles,
        &[
            "must alternate",
            "should alternate",
            "successive user",
            "after role",
            "first message must",
        ],
    ),
    (
        Repair::MergeSystemPrompt,
        &[
            "system role not supported",
            "developer instruction is not enabled",
            "does not support 'system'",
        ],
    ),
    (
        Repair::RemoveReasoning,
        &["reasoning_content", "reasoning_details", "property 'reasoning'", ".reasoning"],
    ),
    (Repair::RenumberCallIds, &["length of 9", "length 9"]),
    (Repair::RemoveToolAttachments, &["image", "multimodal", "vision", "must be a string"]),
];

/// Words with which a message rejects a parameter that it does not put in quotes.
const REJECTION_WORDS: [&str; 11] = [
    "unsupported",
    "not support",
    "unrecognized",
    "unknown",
    "not permitted",
    "not allowed",
    "unexpected",
    "deprecated",
    "cannot",
    "invalid",
    "must be",
];

/// Members without which a request means something else, or has no limit on its cost.
const REQUIRED_PARAMETERS: [&str; 7] = [
    "model",
    "tools",
    "system",
    "instructions",
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
];

/// A request that a server answered with an error other than a context overflow.
pub(super) struct Rejection<'a> {
    pub status: u16,
    pub message: &'a str,
    pub api: ModelApi,
    /// Whether the user left the choice of API open.
    pub can_switch_api: bool,
    pub request: &'a ModelRequest,
    /// The body that was sent, less its conversation.
    pub parameters: &'a Value,
}

impl Rejection<'_> {
    /// Returns a repair that changes the request and is not among `applied`, if there is one.
    pub fn find_repair(&self, applied: &[Repair]) -> Option<Repair> {
        // llama.cpp answers 500 if a chat template raises an error, and OpenAI 404 for a model
        // that has only the Responses API.
        if !matches!(self.status, 400 | 404 | 422 | 500) {
            return None;
        }
        let message = self.message.to_ascii_lowercase();
        let matching =
            REPAIRS.into_iter().filter(|row| contains_any(&message, row.1)).map(|row| row.0);
        let mut candidates: Vec<_> = matching.collect();
        if matches!(self.status, 400 | 422) {
            candidates.extend(self.find_named_parameter(&message).map(Repair::RemoveParameter));
            candidates.push(Repair::RemoveOutputSchema);
        }
        candidates
            .into_iter()
            .find(|repair| !applied.contains(repair) && self.is_changed_by(repair))
    }

    fn is_changed_by(&self, repair: &Repair) -> bool {
        let Self { request, parameters, .. } = self;
        let is_chat = self.api == ModelApi::ChatCompletions;
        match repair {
            Repair::UseResponsesApi => is_chat && self.can_switch_api,
            Repair::RenameMaxTokens => is_chat && parameters.get("max_tokens").is_some(),
            Repair::RemoveOutputSchema => [
                &parameters["response_format"],
                &parameters["text"]["format"],
                &parameters["output_config"]["format"],
            ]
            .iter()
            .any(|format| format["type"] == "json_schema"),
            Repair::RemoveParameter(_) => true,
            _ => {
                *repair_messages(std::slice::from_ref(repair), &request.messages)
                    != request.messages
            }
        }
    }

    /// Returns the optional member of the body that `message` rejects. The member that the error's
    /// `param` names has priority, and then the last one, as in "set temperature or top_p".
    fn find_named_parameter(&self, message: &str) -> Option<String> {
        let mut keys = self.parameters.as_object()?.keys().rev();
        let key = match message.split_once("(parameter '") {
            Some((_, rest)) => {
                keys.find(|key| rest.split(['\'', '.', '[']).next() == Some(key.as_str()))
            }
            None => keys.find(|key| {
                !REQUIRED_PARAMETERS.contains(&key.as_str()) && names_parameter(message, key)
            }),
        }?;
        let is_schema = self.is_changed_by(&Repair::RemoveOutputSchema)
            && matches!(key.as_str(), "response_format" | "text" | "output_config");
        (!is_schema && !REQUIRED_PARAMETERS.contains(&key.as_str())).then(|| key.clone())
    }
}

/// Returns whether `message` rejects the parameter `key`. A key that is also a common word, such
/// as `stop` or `user`, must be in quotes or next to a colon.
fn names_parameter(message: &str, key: &str) -> bool {
    let is_word_character = |c: char| c.is_alphanumeric() || c == '_';
    let is_distinctive = key.contains('_') || key.len() > 6;
    contains_any(message, &REJECTION_WORDS)
        && message.match_indices(key).any(|(offset, _)| {
            let (before, after) = (&message[..offset], &message[offset + key.len()..]);
            let is_delimited = (before.ends_with(['\'', '"', '`']) && !before.contains("role"))
                || (before.ends_with(": ") && after.is_empty())
                || after.starts_with(':');
            !before.ends_with(is_word_character)
                && !after.starts_with(is_word_character)
                && (is_distinctive || is_delimited)
        })
}

impl Repair {
    /// Returns the warning for a repair that discards something that the user asked for.
    pub fn format_warning(&self, request: &ModelRequest) -> Option<String> {
        match self {
            Repair::RemoveToolAttachments => {
                Some("the server rejects images, so those in tool results are omitted".into())
            }
            Repair::RemoveParameter(key) => {
                let is_internal = matches!(
                    key.as_str(),
                    "stream" | "stream_options" | "cache_control" | "response_format"
                );
                (!is_internal || request.generation.extra.contains_key(key))
                    .then(|| format!("the server rejects the parameter {key:?}, so it is omitted"))
            }
            _ => None,
        }
    }
}

/// Applies `repairs` to a body without its conversation, in the form of any API.
pub(super) fn repair_parameters(repairs: &[Repair], parameters: &mut Value) {
    for repair in repairs {
        match repair {
            Repair::RenameMaxTokens => {
                let limit = take_member(parameters, "max_tokens");
                set_optional(
                    parameters,
                    "max_completion_tokens",
                    Some(limit).filter(|limit| !limit.is_null()),
                );
            }
            Repair::RemoveOutputSchema
                if parameters["response_format"]["type"] == "json_schema" =>
            {
                take_member(parameters, "response_format");
            }
            Repair::RemoveParameter(key) => {
                take_member(parameters, key);
                if key == "stream" {
                    take_member(parameters, "stream_options");
                }
            }
            _ => {}
        }
    }
}

/// Applies `repairs` to a conversation.
pub(super) fn repair_messages<'a>(
    repairs: &[Repair],
    messages: &'a [Message],
) -> Cow<'a, [Message]> {
    let mut messages = Cow::Borrowed(messages);
    let has_repair = |repair| repairs.contains(&repair);
    if has_repair(Repair::RemoveReasoning) {
        for Message { provider_data: ProviderData(members), .. } in messages.to_mut() {
            members.retain(|key, _| !REASONING_KEYS.contains(&key.as_str()));
        }
    }
    if has_repair(Repair::RemoveToolAttachments) {
        for result in messages
            .to_mut()
            .iter_mut()
            .filter(|it| it.role == Role::Tool && !it.attachments.is_empty())
        {
            result.attachments.clear();
            result.content += "\n[This model cannot receive the result's images.]";
        }
    }
    if has_repair(Repair::RenumberCallIds) {
        renumber_call_ids(messages.to_mut());
    }
    if has_repair(Repair::MergeSystemPrompt) {
        let prompts = messages.to_mut().iter_mut().filter(|message| message.role == Role::System);
        prompts.for_each(|prompt| prompt.role = Role::User);
    }
    if has_repair(Repair::AlternateRoles) || has_repair(Repair::MergeSystemPrompt) {
        messages = alternate_roles(messages.into_owned()).into();
    }
    messages
}

/// Gives each call, and the result that refers to it, an id from its position among the calls.
fn renumber_call_ids(messages: &mut [Message]) {
    let mut original_ids = Vec::new();
    for message in messages {
        for call in &mut message.tool_calls {
            original_ids.push(std::mem::replace(&mut call.id, format_call_id(original_ids.len())));
        }
        if let Some(id) = &mut message.tool_call_id
            && let Some(index) = original_ids.iter().rposition(|original| original == id)
        {
            *id = format_call_id(index);
        }
    }
}

/// Joins consecutive messages of one role, and inserts a placeholder where the first message is
/// the assistant's or a user message follows a tool result.
fn alternate_roles(messages: Vec<Message>) -> Vec<Message> {
    let mut alternating: Vec<Message> = Vec::new();
    for mut message in messages {
        let previous = alternating.last_mut();
        match (
            previous.as_ref().map_or(Role::System, |previous| previous.role),
            message.role,
            previous,
        ) {
            (previous_role, role, Some(previous))
                if previous_role == role && role != Role::Tool =>
            {
                let separator = if message.content.is_empty() { "" } else { "\n\n" };
                message.content = [&previous.content, separator, &message.content].concat();
                previous.attachments.append(&mut message.attachments);
                message.attachments = std::mem::take(&mut previous.attachments);
                alternating.pop();
            }
            (Role::System, Role::Assistant, _) => {
                alternating.push(Message::new(Role::User, "Begin."))
            }
            (Role::Tool, Role::User, _) => alternating.push(Message::new(Role::Assistant, "Done.")),
            _ => {}
        }
        alternating.push(message);
    }
    alternating
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn only_a_rejected_optional_parameter_is_removed() {
        let parameters = json!({"model": "m", "stop": [], "user": "u", "temperature": 1, "top_p": 1, "max_tokens": 9});
        for (message, expected_key) in [
            ("Unsupported value (parameter 'temperature')", Some("temperature")),
            ("Unrecognized request argument supplied: stop", Some("stop")),
            ("stop: Extra inputs are not permitted", Some("stop")),
            ("`temperature` and `top_p` cannot both be specified", Some("top_p")),
            ("invalid temperature in the message (parameter 'messages')", None),
            ("max_tokens is too large (parameter 'max_tokens')", None),
            ("unknown model; stop and tell the user", None),
            ("Unexpected role 'user'", None),
        ] {
            let (api, request) = (ModelApi::ChatCompletions, &ModelRequest::default());
            let rejection = Rejection {
                status: 400,
                message,
                api,
                can_switch_api: true,
                request,
                parameters: &parameters,
            };
            let expected = expected_key.map(|key| Repair::RemoveParameter(key.into()));
            assert_eq!(rejection.find_repair(&[]), expected, "{message}");
        }
    }

    #[test]
    fn alternating_roles_keep_all_text() {
        use Role::{Assistant, System, Tool, User};
        let roles = [System, Assistant, User, User, Assistant, Tool, Tool, User];
        let messages =
            roles.iter().enumerate().map(|(index, role)| Message::new(*role, index.to_string()));
        let repaired = alternate_roles(messages.collect());
        let described: Vec<_> = repaired
            .iter()
            .map(|it| format!("{} {}", &it.role.as_str()[..1], it.content))
            .collect();
        assert_eq!(
            described,
            ["s 0", "u Begin.", "a 1", "u 2\n\n3", "a 4", "t 5", "t 6", "a Done.", "u 7"]
        );
    }
}
