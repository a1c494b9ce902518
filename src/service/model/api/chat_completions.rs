//! OpenAI's chat completions API, whose request form recordings use for every API.

use serde_json::{Value, json};

use super::chunk_template::ChunkTemplate;
use super::{
    ReplyReader, WireFormat, check_reported_error, encode_content, malformed_error, parse_reply,
};
use crate::base::error::Result;
use crate::service::model::builder::ResponseBuilder;
use crate::service::model::fields::{as_items, as_text, set_list, set_optional};
use crate::service::model::message::{REASONING_KEYS, THINK_BLOCK_KEY};
use crate::service::model::{
    Attachment, Message, ModelRequest, ModelResponse, Role, ToolCall, ToolSpec,
};

pub(super) const FORMAT: WireFormat = WireFormat {
    path: "/chat/completions",
    headers: &[],
    messages_key: "messages",
    unsupported_parameters: &[],
    encode_messages,
    translate_parameters: |_, _| {},
    create_reader: |on_text, parameters| {
        let has_alternatives = parameters["n"].as_u64() > Some(1);
        Box::new(Reader {
            builder: ResponseBuilder::new(on_text),
            has_alternatives,
            template: None,
        })
    },
};

/// Returns the body of `request` with `tools` as its tools, and without `messages`.
pub fn build_parameters(request: &ModelRequest, tools: &[ToolSpec], stream: bool) -> Value {
    let mut body = json!({});
    set_optional(&mut body, "model", request.model.as_deref());
    set_list(
        &mut body,
        "tools",
        tools,
        |tool| json!({"type": "function", "function": tool.to_json()}),
    );
    for (key, value) in &request.generation.extra {
        // Servers reject these without the member that they qualify.
        let is_applicable = match key.as_str() {
            "tool_choice" | "parallel_tool_calls" => !tools.is_empty(),
            "stream_options" => stream,
            _ => true,
        };
        set_optional(&mut body, key, is_applicable.then(|| value.clone()));
    }
    set_optional(&mut body, "temperature", request.generation.temperature.clone());
    set_optional(&mut body, "max_tokens", request.generation.max_tokens.clone());
    set_optional(&mut body, "top_p", request.generation.top_p.clone());
    set_optional(&mut body, "response_format", request.format.clone());
    set_optional(&mut body, "stream", stream.then_some(true));
    body
}

/// Makes a streamed reply to `parameters` end with its token counts.
pub fn request_stream_usage(parameters: &mut Value) {
    if parameters["stream"] == true {
        super::set_nested(parameters, "stream_options", "include_usage", true.into());
    }
}

/// A tool message cannot hold attachments, so they follow the round's results in a user message.
pub fn encode_messages(group: &[Message]) -> Vec<Value> {
    let mut items: Vec<_> = group.iter().map(encode_message).collect();
    let mut parts = Vec::new();
    for result in group.iter().filter(|it| it.role == Role::Tool && !it.attachments.is_empty()) {
        let call_id = result.tool_call_id.as_deref().unwrap_or_default();
        parts
            .push(json!({"type": "text", "text": format!("Returned by the tool call {call_id}:")}));
        parts.extend(result.attachments.iter().map(encode_attachment));
    }
    if !parts.is_empty() {
        items.push(json!({"role": "user", "content": parts}));
    }
    items
}

fn encode_message(message: &Message) -> Value {
    let mut item = json!({"role": message.role.as_str()});
    set_optional(&mut item, "tool_call_id", message.tool_call_id.as_deref());
    item["content"] = match message.role {
        Role::User => encode_content(message, "text", encode_attachment),
        _ => {
            [as_text(message.provider_data.get(THINK_BLOCK_KEY)), &message.content].concat().into()
        }
    };
    set_list(&mut item, "tool_calls", &message.tool_calls, encode_call);
    for key in REASONING_KEYS {
        set_optional(&mut item, key, message.provider_data.0.get(key).cloned());
    }
    item
}

fn encode_call(call: &ToolCall) -> Value {
    let function = json!({"name": call.name, "arguments": call.arguments});
    let mut item = json!({"id": call.id, "type": "function", "function": function});
    set_optional(&mut item, "extra_content", call.extra_content.clone());
    item
}

fn encode_attachment(attachment: &Attachment) -> Value {
    let url = attachment.to_data_url();
    if attachment.is_pdf() {
        json!({"type": "file", "file": {"filename": attachment.get_pdf_filename(), "file_data": url}})
    } else {
        json!({"type": "image_url", "image_url": {"url": url}})
    }
}

struct Reader<'a> {
    builder: ResponseBuilder<'a>,
    /// Whether the request set `n`. Later choices are then alternatives, not parts of the reply.
    has_alternatives: bool,
    template: Option<ChunkTemplate>,
}

impl Reader<'_> {
    /// Adds the member `key` of each choice of `reply`, and takes its usage.
    fn add_choices(&mut self, mut reply: Value, key: &str) -> Result<()> {
        let is_fragment = key == "delta";
        for (position, choice) in (0..).zip(as_items(&reply["choices"])) {
            let index = choice["index"].as_u64().filter(|_| is_fragment).unwrap_or(position);
            if index == 0 || !self.has_alternatives {
                // OpenRouter reports an upstream failure inside the choice.
                if !choice["finish_reason"].is_null() {
                    check_reported_error(choice)?;
                }
                self.builder.add_delta(index, &choice[key], is_fragment)?;
                self.builder.set_finish_reason(&choice["finish_reason"]);
            }
        }
        if let Some(usage) = reply.get_mut("usage").filter(|usage| usage.is_object()) {
            self.builder.response.usage = usage.take();
        }
        Ok(())
    }
}

impl ReplyReader for Reader<'_> {
    fn read_whole(&mut self, reply: Value) -> Result<()> {
        if !reply["choices"][0]["message"].is_object() {
            return Err(malformed_error("has no choices[0].message", &reply.to_string()));
        }
        self.add_choices(reply, "message")
    }

    fn read_event(&mut self, event: Value, _: usize) -> Result<bool> {
        self.add_choices(event, "delta").map(|()| false)
    }

    fn read_event_text(&mut self, data: &str) -> Result<bool> {
        if let Some(text) = self.template.as_ref().and_then(|template| template.extract_text(data))
        {
            return self.builder.add_text(0, &text).map(|()| false);
        }
        let event = parse_reply(data.as_bytes())?;
        self.template = ChunkTemplate::from_chunk(data, &event);
        self.read_event(event, data.len())
    }

    fn is_finished(&self) -> bool {
        !self.builder.response.finish_reason.is_empty()
    }

    fn accepts_done(&self) -> bool {
        true
    }

    fn take_response(&mut self) -> Result<ModelResponse> {
        Ok(self.builder.finish())
    }
}
