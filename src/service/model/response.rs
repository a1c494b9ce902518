//! A model's reply, and whether it is complete.

use serde_json::{Value, json};

use super::fields::{contains_any, get_string, parse_list, require_string, set_list, set_optional};
use super::message::ProviderData;
use super::{Message, Role, ToolCall};
use crate::base::error::{Error, ErrorKind, Result};
use crate::platform::http;

/// Substrings of the `finish_reason` values of incomplete replies. Servers invent many values for
/// complete ones (`eos`, `end_turn`), so any other value counts as complete.
const INCOMPLETE_REASONS: [(StopReason, &[&str]); 4] = [
    (StopReason::Truncated, &["length", "max_", "context"]),
    (StopReason::Filtered, &["filter", "safety", "recitation", "block", "prohibited", "sensitive"]),
    (StopReason::Refused, &["refus"]),
    (
        StopReason::Aborted,
        &[
            "error",
            "abort",
            "cancel",
            "fail",
            "incomplete",
            "insufficient",
            "malformed",
            "pause",
            "timeout",
        ],
    ),
];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum StopReason {
    Complete,
    Truncated,
    Filtered,
    Refused,
    Aborted,
}

impl StopReason {
    pub fn from_finish_reason(finish_reason: &str) -> Self {
        let finish_reason = finish_reason.to_ascii_lowercase();
        let row = INCOMPLETE_REASONS.iter().find(|row| contains_any(&finish_reason, row.1));
        row.map_or(Self::Complete, |row| row.0)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ModelResponse {
    pub content: String,
    pub tool_calls: Vec<ToolCall>,
    /// In the terms of chat completions. Empty if the model gave none.
    pub finish_reason: String,
    pub provider_data: ProviderData,
    /// In the form of chat completions. Null if the server reported none.
    pub usage: Value,
}

impl ModelResponse {
    pub fn to_json(&self) -> Value {
        let mut object = json!({"content": self.content, "finish_reason": self.finish_reason});
        set_list(&mut object, "tool_calls", &self.tool_calls, ToolCall::to_json);
        self.provider_data.copy_into(&mut object);
        set_optional(&mut object, "usage", self.usage.as_object().cloned());
        object
    }

    pub fn from_json(object: &Value) -> Result<Self> {
        Ok(Self {
            content: require_string(object, "content")?,
            tool_calls: parse_list(&object["tool_calls"], "tool_calls", ToolCall::from_json)?,
            finish_reason: get_string(object, "finish_reason")?.unwrap_or_default(),
            provider_data: ProviderData::from_json(object),
            usage: object["usage"].clone(),
        })
    }

    pub(super) fn get_stop_reason(&self) -> StopReason {
        StopReason::from_finish_reason(&self.finish_reason)
    }

    /// Fails if the reply is filtered, refused or aborted, or has no tool calls and is truncated
    /// or empty. A truncated tool call is not an error here, because the model can repeat it.
    pub fn check_complete(&self) -> Result<()> {
        let is_final = self.tool_calls.is_empty();
        let (problem, hint) = match self.get_stop_reason() {
            StopReason::Truncated if is_final => (
                "the model's reply was truncated at max_tokens or at the end of the context",
                "raise max_tokens in default_generation_parameters or the server's context size, \
                 or shorten the prompt",
            ),
            StopReason::Filtered => (
                "the server's content filter stopped the model's reply",
                "change the prompt, or the server's filter settings",
            ),
            StopReason::Refused => {
                ("the model refused the request", "change the prompt or the model")
            }
            StopReason::Aborted => {
                ("the server aborted the model's reply", "run again, and check the server's log")
            }
            _ if is_final && self.content.trim().is_empty() => (
                "the model's reply is empty",
                "check the prompt, the stop sequences and the server's chat template",
            ),
            _ => return Ok(()),
        };
        let mut message = format!("{problem} (finish_reason {:?})", self.finish_reason);
        if self.get_stop_reason() == StopReason::Refused && !self.content.is_empty() {
            message += &format!(": {}", http::format_excerpt(&self.content));
        }
        Err(Error::with_kind(ErrorKind::Model, message).with_hint(hint))
    }
}

impl From<ModelResponse> for Message {
    fn from(ModelResponse { content, tool_calls, provider_data, .. }: ModelResponse) -> Self {
        Self { tool_calls, provider_data, ..Self::new(Role::Assistant, content) }
    }
}
