//! Token counts: those that servers report, and estimates from a request's size.

use serde_json::{Value, json};

use super::message::ProviderData;
use super::{Message, ModelRequest, ModelResponse, ToolCall};

const BYTES_PER_TOKEN: usize = 4;
/// The role and delimiters that a chat template adds to a message or a tool call.
const FRAMING_BYTES: usize = 32;
/// An image costs about 1,000 tokens, whatever its file size.
const ATTACHMENT_BYTES: usize = 1000 * BYTES_PER_TOKEN;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TokenUsage {
    pub input_tokens: u64,
    pub output_tokens: u64,
}

impl TokenUsage {
    /// Returns the counts that `response` reports, and estimates those that it omits.
    pub(super) fn from_call(request: &ModelRequest, response: &ModelResponse) -> Self {
        let get_count = |key| response.usage[key].as_u64().filter(|count| *count > 0);
        let to_tokens = |size: usize| size.div_ceil(BYTES_PER_TOKEN) as u64;
        let output_tokens = get_count("completion_tokens")
            .unwrap_or_else(|| to_tokens(estimate_response_size(response)));
        let input_tokens = get_count("prompt_tokens")
            .or_else(|| Some(get_count("total_tokens")?.saturating_sub(output_tokens)))
            .unwrap_or_else(|| to_tokens(estimate_request_size(request)));
        // Gemini counts reasoning tokens in the total only.
        let total_tokens = get_count("total_tokens").unwrap_or_default();
        let output_tokens = output_tokens.max(total_tokens.saturating_sub(input_tokens));
        Self { input_tokens, output_tokens }
    }

    /// Returns the counts in a `usage` object of chat completions. A missing one is 0.
    pub fn from_json(usage: &Value) -> Self {
        let get_count = |key| usage[key].as_u64().unwrap_or_default();
        Self {
            input_tokens: get_count("prompt_tokens"),
            output_tokens: get_count("completion_tokens"),
        }
    }

    pub fn get_total(self) -> u64 {
        self.input_tokens.saturating_add(self.output_tokens)
    }

    pub fn add(&mut self, other: Self) {
        self.input_tokens = self.input_tokens.saturating_add(other.input_tokens);
        self.output_tokens = self.output_tokens.saturating_add(other.output_tokens);
    }

    /// Returns the `usage` object of chat completions.
    pub fn to_json(self) -> Value {
        json!({
            "prompt_tokens": self.input_tokens,
            "completion_tokens": self.output_tokens,
            "total_tokens": self.get_total(),
        })
    }
}

/// Returns approximately how many bytes of text the model reads for `request`.
pub(super) fn estimate_request_size(request: &ModelRequest) -> usize {
    let mut size = 0;
    for tool in &request.tools {
        size += tool.name.len() + tool.description.len() + estimate_value_size(&tool.parameters);
    }
    size + request.messages.iter().map(estimate_message_size).sum::<usize>()
}

pub(super) fn estimate_message_size(message: &Message) -> usize {
    let Message { content, tool_calls, provider_data, attachments, .. } = message;
    FRAMING_BYTES
        + estimate_content_size(content, tool_calls, provider_data)
        + attachments.len() * ATTACHMENT_BYTES
}

pub(super) fn estimate_response_size(response: &ModelResponse) -> usize {
    estimate_content_size(&response.content, &response.tool_calls, &response.provider_data)
}

fn estimate_content_size(text: &str, calls: &[ToolCall], provider_data: &ProviderData) -> usize {
    let call_sizes =
        calls.iter().map(|call| FRAMING_BYTES + call.name.len() + call.arguments.len());
    text.len() + call_sizes.chain(provider_data.0.values().map(estimate_value_size)).sum::<usize>()
}

fn estimate_value_size(value: &Value) -> usize {
    4 + match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(estimate_value_size).sum(),
        Value::Object(members) => {
            members.iter().map(|(key, member)| key.len() + estimate_value_size(member)).sum()
        }
        _ => 0,
    }
}
