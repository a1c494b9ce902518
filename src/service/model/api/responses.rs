//! OpenAI's Responses API. Nothing is stored on the server, so each request has the whole history.

use serde_json::{Value, json};

use super::{
    CHAT_ONLY_PARAMETERS, ReplyReader, TextSink, WireFormat, check_reported_error, encode_content,
    malformed_error, set_nested, set_system_prompt, take_member,
};
use crate::base::error::Result;
use crate::service::model::builder::{ReplySize, check_call_count};
use crate::service::model::fields::{as_items, as_text, format_arguments, set_optional};
use crate::service::model::message::RESPONSES_ITEMS_KEY;
use crate::service::model::{
    Attachment, Message, ModelRequest, ModelResponse, Role, TokenUsage, ToolCall,
};

/// The API rejects a lower `max_output_tokens`.
const MIN_OUTPUT_TOKENS: u64 = 16;

pub(super) const FORMAT: WireFormat = WireFormat {
    path: "/responses",
    headers: &[],
    messages_key: "input",
    unsupported_parameters: &[&["stop"], CHAT_ONLY_PARAMETERS],
    encode_messages,
    translate_parameters,
    create_reader: |on_text, parameters| {
        let max_tokens = parameters["max_output_tokens"].as_u64();
        Box::new(Reader {
            on_text,
            max_tokens,
            items: Vec::new(),
            size: ReplySize::default(),
            reply: Value::Null,
        })
    },
};

fn translate_parameters(body: &mut Value, request: &ModelRequest) {
    set_system_prompt(body, "instructions", request);
    for key in ["max_tokens", "max_completion_tokens", "stream_options"] {
        take_member(body, key);
    }
    set_optional(
        body,
        "max_output_tokens",
        request.get_max_tokens().map(|count| count.max(MIN_OUTPUT_TOKENS)),
    );
    for (old_key, key, inner_key) in
        [("reasoning_effort", "reasoning", "effort"), ("verbosity", "text", "verbosity")]
    {
        let value = take_member(body, old_key);
        set_nested(body, key, inner_key, value);
    }
    // Strict mode is the default, and would make every optional property required.
    let mut format = take_member(body, "response_format");
    flatten_member(&mut format, "json_schema", true);
    set_nested(body, "text", "format", format);
    for tool in body.get_mut("tools").and_then(Value::as_array_mut).into_iter().flatten() {
        flatten_member(tool, "function", true);
    }
    if let Some(choice) = body.get_mut("tool_choice") {
        flatten_member(choice, "function", false);
    }
    if body["store"].is_null() {
        body["store"] = false.into();
    }
}

/// Moves the members of `object[key]` into `object`. `disable_strict` makes `strict` default to false.
fn flatten_member(object: &mut Value, key: &str, disable_strict: bool) {
    if let Value::Object(members) = take_member(object, key) {
        set_optional(object, "strict", disable_strict.then_some(false));
        members.into_iter().for_each(|(key, value)| object[key] = value);
    }
}

fn encode_messages(group: &[Message]) -> Vec<Value> {
    let mut items = Vec::new();
    for message in group {
        let content = || encode_content(message, "input_text", encode_attachment);
        match message.role {
            Role::System => {}
            Role::User => items.push(json!({"role": "user", "content": content()})),
            Role::Assistant => encode_assistant_message(message, &mut items),
            Role::Tool => {
                let call_id = &message.tool_call_id;
                items.push(json!({"type": "function_call_output", "call_id": call_id, "output": content()}));
            }
        }
    }
    items
}

/// Appends the output items that `message` came from, in order. Its text and calls take precedence
/// over theirs, because middleware and repairs may have changed them.
fn encode_assistant_message(message: &Message, items: &mut Vec<Value>) {
    let original_items = as_items(message.provider_data.get(RESPONSES_ITEMS_KEY));
    let is_text_unchanged = join_text(original_items, true) == message.content;
    let mut text = Some(&message.content).filter(|text| !is_text_unchanged && !text.is_empty());
    let mut calls = message.tool_calls.iter();
    let mut push_call = |items: &mut Vec<Value>, mut item: Value, call: Option<&ToolCall>| {
        items.extend(
            text.take()
                .map(|text| json!({"type": "message", "role": "assistant", "content": text})),
        );
        if let Some(ToolCall { id, name, arguments, .. }) = call {
            for (key, value) in [("call_id", id), ("name", name), ("arguments", arguments)] {
                item[key] = value.as_str().into();
            }
            items.push(item);
        }
    };
    for item in original_items {
        match as_text(&item["type"]) {
            "function_call" => push_call(items, item.clone(), calls.next()),
            "message" if !is_text_unchanged => {}
            _ => items.push(item.clone()),
        }
    }
    for call in calls.map(Some).chain([None]) {
        push_call(items, json!({"type": "function_call"}), call);
    }
}

fn encode_attachment(attachment: &Attachment) -> Value {
    let url = attachment.to_data_url();
    if attachment.is_pdf() {
        json!({"type": "input_file", "filename": attachment.get_pdf_filename(), "file_data": url})
    } else {
        json!({"type": "input_image", "image_url": url, "detail": "auto"})
    }
}

/// Returns the text and refusals of the messages among `items`.
fn join_text(items: &[Value], include_commentary: bool) -> String {
    let mut text = String::new();
    for item in items.iter().filter(|item| item["type"] == "message") {
        if include_commentary || item["phase"] != "commentary" {
            for part in as_items(&item["content"]) {
                text.extend([as_text(&part["text"]), as_text(&part["refusal"])]);
            }
        }
    }
    text
}

struct Reader<'a> {
    on_text: TextSink<'a>,
    max_tokens: Option<u64>,
    /// The items of `response.output_item.done` events, for a final event that omits them.
    items: Vec<Value>,
    size: ReplySize,
    /// The whole response object, or null until it arrives.
    reply: Value,
}

impl Reader<'_> {
    fn get_finish_reason(&self, items: &[Value], has_calls: bool) -> &str {
        let mut parts = items.iter().flat_map(|item| as_items(&item["content"]));
        // llama.cpp reports a truncated reply as completed, and has no `incomplete_details`.
        let is_at_limit = self.reply.get("incomplete_details").is_none()
            && self
                .max_tokens
                .is_some_and(|limit| self.reply["usage"]["output_tokens"].as_u64() >= Some(limit));
        match (as_text(&self.reply["status"]), as_text(&self.reply["incomplete_details"]["reason"]))
        {
            _ if parts.any(|part| part["type"] == "refusal") => "refusal",
            (_, "max_output_tokens") => "length",
            (_, "content_filter") => "content_filter",
            ("completed" | "", _) if is_at_limit => "length",
            ("completed" | "", _) if has_calls => "tool_calls",
            ("completed" | "", _) => "stop",
            _ => "incomplete",
        }
    }
}

impl ReplyReader for Reader<'_> {
    fn read_whole(&mut self, reply: Value) -> Result<()> {
        if !reply["output"].is_array() {
            return Err(malformed_error("has no output list", &reply.to_string()));
        }
        self.reply = reply;
        Ok(())
    }

    fn read_event(&mut self, mut event: Value, byte_count: usize) -> Result<bool> {
        match as_text(&event["type"]) {
            "response.output_text.delta" => {
                self.size.add_bytes(as_text(&event["delta"]).len())?;
                (self.on_text)(as_text(&event["delta"]));
            }
            "response.output_item.done" => {
                self.size.add_bytes(byte_count)?;
                self.items.push(event["item"].take());
            }
            "response.completed" | "response.incomplete" | "response.failed" => {
                check_reported_error(&event["response"])?;
                self.reply = event["response"].take();
                return Ok(true);
            }
            _ => {}
        }
        Ok(false)
    }

    fn is_finished(&self) -> bool {
        !self.reply.is_null()
    }

    fn take_response(&mut self) -> Result<ModelResponse> {
        let items = match take_member(&mut self.reply, "output") {
            Value::Array(items) if !items.is_empty() => items,
            _ => std::mem::take(&mut self.items),
        };
        let mut response = ModelResponse::default();
        for item in items.iter().filter(|item| item["type"] == "function_call") {
            let [id, name] = ["call_id", "name"].map(|key| as_text(&item[key]).into());
            let arguments = format_arguments(&item["arguments"]);
            response.tool_calls.push(ToolCall { id, name, arguments, extra_content: None });
        }
        check_call_count(response.tool_calls.len())?;
        let has_calls = !response.tool_calls.is_empty();
        response.content = join_text(&items, has_calls);
        response.finish_reason = self.get_finish_reason(&items, has_calls).into();
        if has_calls {
            response.provider_data.insert(RESPONSES_ITEMS_KEY, items.into());
        }
        let usage = &self.reply["usage"];
        if let [Some(input_tokens), Some(output_tokens)] =
            ["input_tokens", "output_tokens"].map(|key| usage[key].as_u64())
        {
            response.usage = TokenUsage { input_tokens, output_tokens }.to_json();
            set_optional(
                &mut response.usage,
                "prompt_tokens_details",
                usage.get("input_tokens_details").cloned(),
            );
            set_optional(
                &mut response.usage,
                "completion_tokens_details",
                usage.get("output_tokens_details").cloned(),
            );
        }
        Ok(response)
    }
}
