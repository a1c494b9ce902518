//! The attributes of a model call's span, by the OpenTelemetry GenAI conventions.

use serde_json::{Value, json};

use super::{Message, ModelRequest, ModelResponse, Role, ToolCall};
use crate::definition::spec::{Endpoint, LlmConfig, ModelApi};
use crate::platform::http::Url;

/// Returns the attributes of a call to `server`, which is its API and URL, with the messages if `include_content`.
pub(super) fn build_span_attributes(
    config: &LlmConfig,
    server: Option<(ModelApi, &Url)>,
    request: &ModelRequest,
    response: Option<&ModelResponse>,
    include_content: bool,
) -> Value {
    let (api, url) = server.unzip();
    let provider_name = match (&config.endpoint, api.unwrap_or(config.api)) {
        (Endpoint::Plugin(provider), _) => provider.type_name.as_str(),
        (Endpoint::Gemini, _) => "gcp.gemini",
        (_, ModelApi::Anthropic) => "anthropic",
        _ => "openai",
    };
    let usage = response.map_or(&Value::Null, |response| &response.usage);
    let finish_reason = response.map(|it| &it.finish_reason).filter(|reason| !reason.is_empty());
    let mut attributes = json!({
        "gen_ai.provider.name": provider_name,
        "gen_ai.response.finish_reasons": finish_reason.map(|reason| [reason]),
        "gen_ai.usage.input_tokens": usage["prompt_tokens"],
        "gen_ai.usage.output_tokens": usage["completion_tokens"],
        "server.address": url.map(Url::host),
        "server.port": url.map(Url::port),
    });
    if include_content {
        attributes["gen_ai.input.messages"] = request.messages.iter().map(format_message).collect();
        attributes["gen_ai.output.messages"] = Value::from(response.map(|response| {
            let parts = format_parts(&response.content, &response.tool_calls);
            json!([{"role": "assistant", "parts": parts, "finish_reason": response.finish_reason}])
        }));
    }
    attributes
}

fn format_message(message: &Message) -> Value {
    let parts = match message.role {
        Role::Tool => {
            json!([{"type": "tool_call_response", "id": message.tool_call_id, "response": message.content}])
        }
        _ => format_parts(&message.content, &message.tool_calls),
    };
    json!({"role": message.role.as_str(), "parts": parts})
}

fn format_parts(text: &str, calls: &[ToolCall]) -> Value {
    let text_part = (!text.is_empty()).then(|| json!({"type": "text", "content": text}));
    let call_parts = calls.iter().map(|call| {
        json!({"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.arguments})
    });
    text_part.into_iter().chain(call_parts).collect()
}
