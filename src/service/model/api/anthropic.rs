//! Anthropic's Messages API.

use serde_json::{Value, json};

use super::{
    CHAT_ONLY_PARAMETERS, ReplyReader, TextSink, WireFormat, encode_content, malformed_error,
    set_nested, set_system_prompt, take_member,
};
use crate::base::error::Result;
use crate::format::document;
use crate::service::model::builder::{ReplySize, check_call_count};
use crate::service::model::fields::{
    append_text, as_items, as_text, format_arguments, set_optional,
};
use crate::service::model::message::ANTHROPIC_BLOCKS_KEY;
use crate::service::model::tools::{has_type, visit_subschemas};
use crate::service::model::{
    Attachment, Message, ModelRequest, ModelResponse, Role, TokenUsage, ToolCall,
};

/// The API requires `max_tokens`. Its SDK allows this many without streaming.
const DEFAULT_MAX_TOKENS: u64 = 16_384;

/// The JSON Schema keywords that structured outputs accept.
const SCHEMA_KEYWORDS: [&str; 12] = [
    "type",
    "properties",
    "required",
    "items",
    "enum",
    "const",
    "anyOf",
    "allOf",
    "$ref",
    "$defs",
    "title",
    "description",
];

pub(super) const FORMAT: WireFormat = WireFormat {
    path: "/messages",
    headers: &[("anthropic-version", "2026-10-21")],
    messages_key: "messages",
    unsupported_parameters: &[&["temperature", "top_p", "top_k"], CHAT_ONLY_PARAMETERS],
    encode_messages,
    translate_parameters,
    create_reader: |on_text, _| {
        Box::new(Reader {
            on_text,
            blocks: Vec::new(),
            size: ReplySize::default(),
            stop_reason: String::new(),
            usage: json!({}),
        })
    },
};

fn translate_parameters(body: &mut Value, request: &ModelRequest) {
    set_system_prompt(body, "system", request);
    for key in ["max_completion_tokens", "max_output_tokens", "stream_options"] {
        take_member(body, key);
    }
    let thinking_tokens = body["thinking"]["budget_tokens"].as_u64().unwrap_or_default();
    body["max_tokens"] = request
        .get_max_tokens()
        .unwrap_or(thinking_tokens.saturating_add(DEFAULT_MAX_TOKENS))
        .into();
    match take_member(body, "stop") {
        Value::Null => {}
        sequence @ Value::String(_) => body["stop_sequences"] = json!([sequence]),
        sequences => body["stop_sequences"] = sequences,
    }
    let effort = take_member(body, "reasoning_effort");
    if effort != "none" {
        set_nested(body, "output_config", "effort", effort);
    }
    let schema = take_member(body, "response_format")["json_schema"]["schema"].clone();
    if let Some(schema) = restrict_schema(schema) {
        set_nested(
            body,
            "output_config",
            "format",
            json!({"type": "json_schema", "schema": schema}),
        );
    }
    translate_tools(body);
    if body["cache_control"].is_null() {
        body["cache_control"] = json!({"type": "ephemeral"});
    }
}

fn translate_tools(body: &mut Value) {
    for tool in body.get_mut("tools").and_then(Value::as_array_mut).into_iter().flatten() {
        *tool = tool["function"].take();
        tool["input_schema"] = take_member(tool, "parameters");
    }
    let is_sequential = take_member(body, "parallel_tool_calls") == false;
    let choice = match take_member(body, "tool_choice") {
        Value::String(mode) => json!({"type": if mode == "required" { "any" } else { &mode }}),
        choice if choice["type"] == "function" => {
            json!({"type": "tool", "name": choice["function"]["name"]})
        }
        Value::Null if is_sequential => json!({"type": "auto"}),
        Value::Null => return,
        choice => choice,
    };
    body["tool_choice"] = choice;
    if is_sequential {
        set_nested(body, "tool_choice", "disable_parallel_tool_use", true.into());
    }
}

/// Returns `schema` within the subset that structured outputs accept, or `None` if it allows
/// values that the subset cannot describe. The prompt has the whole schema in either case.
fn restrict_schema(mut schema: Value) -> Option<Value> {
    let mut is_expressible = schema.is_object();
    visit_subschemas(&mut schema, &mut |schema| {
        let is_typed = ["type", "enum", "const", "anyOf", "allOf", "$ref"]
            .iter()
            .any(|key| schema.get(key).is_some());
        let is_object = has_type(schema, "object");
        let is_open =
            schema["properties"].as_object().is_none_or(|properties| properties.is_empty())
                || schema.get("additionalProperties").is_some_and(|additional| additional != false);
        is_expressible &= is_typed && !(is_object && is_open);
        if let Some(members) = schema.as_object_mut() {
            members.retain(|keyword, _| SCHEMA_KEYWORDS.contains(&keyword.as_str()));
        }
        set_optional(schema, "additionalProperties", is_object.then_some(false));
    });
    is_expressible.then_some(schema)
}

fn encode_messages(group: &[Message]) -> Vec<Value> {
    let encode_result = |result: &Message| {
        let content = encode_content(result, "text", encode_attachment);
        let mut block =
            json!({"type": "tool_result", "tool_use_id": result.tool_call_id, "content": content});
        set_optional(&mut block, "is_error", result.content.starts_with("Error: ").then_some(true));
        block
    };
    let (role, content) = match group {
        [message @ Message { role: Role::User, .. }] => {
            ("user", encode_content(message, "text", encode_attachment))
        }
        [message @ Message { role: Role::Assistant, .. }] => {
            ("assistant", encode_assistant_blocks(message).into())
        }
        [Message { role: Role::Tool, .. }, ..] => {
            ("user", group.iter().map(encode_result).collect())
        }
        _ => return Vec::new(),
    };
    // The API rejects a message without content.
    if as_items(&content).is_empty() && as_text(&content).trim().is_empty() {
        return Vec::from_iter(
            (role == "user").then(|| json!({"role": role, "content": "(empty)"})),
        );
    }
    vec![json!({"role": role, "content": content})]
}

/// Returns the blocks that `message` came from, in order. Its text and calls take precedence over
/// theirs, because middleware and repairs may have changed them.
fn encode_assistant_blocks(message: &Message) -> Vec<Value> {
    let original_blocks = as_items(message.provider_data.get(ANTHROPIC_BLOCKS_KEY));
    let is_text_unchanged = join_text(original_blocks) == message.content;
    let mut text =
        Some(&message.content).filter(|text| !is_text_unchanged && !text.trim().is_empty());
    let (mut blocks, mut calls) = (Vec::new(), message.tool_calls.iter());
    let mut push_call = |blocks: &mut Vec<Value>, mut block: Value, call: Option<&ToolCall>| {
        blocks.extend(text.take().map(|text| json!({"type": "text", "text": text})));
        if let Some(ToolCall { id, name, arguments, .. }) = call {
            let input =
                document::parse_json_lossy(arguments.as_bytes()).ok().filter(Value::is_object);
            block["id"] = id.as_str().into();
            block["name"] = name.as_str().into();
            block["input"] = input.unwrap_or_else(|| json!({}));
            blocks.push(block);
        }
    };
    for block in original_blocks {
        match as_text(&block["type"]) {
            "tool_use" => push_call(&mut blocks, block.clone(), calls.next()),
            "text" if !is_text_unchanged || as_text(&block["text"]).trim().is_empty() => {}
            _ => blocks.push(block.clone()),
        }
    }
    for call in calls.map(Some).chain([None]) {
        push_call(&mut blocks, json!({"type": "tool_use"}), call);
    }
    blocks
}

fn encode_attachment(attachment: &Attachment) -> Value {
    let source =
        json!({"type": "base64", "media_type": attachment.media_type, "data": &*attachment.data});
    json!({"type": if attachment.is_pdf() { "document" } else { "image" }, "source": source})
}

fn join_text(blocks: &[Value]) -> String {
    blocks
        .iter()
        .filter(|block| block["type"] == "text")
        .map(|block| as_text(&block["text"]))
        .collect()
}

struct Reader<'a> {
    on_text: TextSink<'a>,
    blocks: Vec<Block>,
    size: ReplySize,
    stop_reason: String,
    usage: Value,
}

struct Block {
    index: Option<u64>,
    content: Value,
    /// The streamed JSON of a tool call's input.
    input_json: String,
}

impl Reader<'_> {
    fn add_block(&mut self, index: Option<u64>, content: Value) -> Result<()> {
        if content.is_object() {
            self.blocks.push(Block { index, content, input_json: String::new() });
        }
        check_call_count(self.blocks.len())
    }

    fn add_delta(&mut self, index: Option<u64>, delta: &Value) -> Result<()> {
        let Some(block) = self.blocks.iter_mut().rfind(|block| block.index == index) else {
            return Ok(());
        };
        let key = as_text(&delta["type"]).trim_suffix("_delta");
        let text = as_text(&delta[if key == "input_json" { "partial_json" } else { key }]);
        self.size.add_bytes(text.len())?;
        match key {
            "text" | "thinking" => append_text(&mut block.content[key], text),
            "signature" => block.content[key] = text.into(),
            "input_json" => block.input_json += text,
            _ => {}
        }
        if key == "text" {
            (self.on_text)(text);
        }
        Ok(())
    }

    /// Records a message's stop reason and usage. Counts are cumulative, so later ones replace.
    fn update_status(&mut self, stop_reason: &Value, usage: &Value) {
        if let Some(stop_reason) = stop_reason.as_str() {
            self.stop_reason = stop_reason.into();
        }
        for (key, count) in usage.as_object().into_iter().flatten() {
            set_optional(&mut self.usage, key, count.as_u64());
        }
    }
}

impl ReplyReader for Reader<'_> {
    fn read_whole(&mut self, mut reply: Value) -> Result<()> {
        if !reply["content"].is_array() {
            return Err(malformed_error("has no content list", &reply.to_string()));
        }
        self.update_status(&reply["stop_reason"], &reply["usage"]);
        let mut blocks = reply["content"].as_array_mut().into_iter().flatten();
        blocks.try_for_each(|block| self.add_block(None, block.take()))
    }

    fn read_event(&mut self, mut event: Value, byte_count: usize) -> Result<bool> {
        let index = event["index"].as_u64();
        match as_text(&event["type"]) {
            "message_start" => self.update_status(&Value::Null, &event["message"]["usage"]),
            "content_block_start" => {
                self.size.add_bytes(byte_count)?;
                (self.on_text)(as_text(&event["content_block"]["text"]));
                self.add_block(index, event["content_block"].take())?;
            }
            "content_block_delta" => self.add_delta(index, &event["delta"])?,
            "message_delta" => self.update_status(&event["delta"]["stop_reason"], &event["usage"]),
            "message_stop" => return Ok(true),
            _ => {}
        }
        Ok(false)
    }

    fn is_finished(&self) -> bool {
        !self.stop_reason.is_empty()
    }

    fn take_response(&mut self) -> Result<ModelResponse> {
        let (mut response, mut blocks) = (ModelResponse::default(), Vec::new());
        let is_truncated =
            matches!(&*self.stop_reason, "max_tokens" | "model_context_window_exceeded");
        let block_count = self.blocks.len();
        for Block { content, input_json, .. } in self.blocks.drain(..) {
            if content["type"] == "tool_use" {
                let [id, name] = ["id", "name"].map(|key| as_text(&content[key]).into());
                // The `input` of a truncated call is a valid object that lacks members.
                let has_input =
                    input_json.is_empty() && !(is_truncated && blocks.len() + 1 == block_count);
                let arguments =
                    if has_input { format_arguments(&content["input"]) } else { input_json };
                response.tool_calls.push(ToolCall { id, name, arguments, extra_content: None });
            }
            blocks.push(content);
        }
        response.content = join_text(&blocks);
        if !response.tool_calls.is_empty() {
            response.provider_data.insert(ANTHROPIC_BLOCKS_KEY, blocks.into());
        }
        response.finish_reason = match self.stop_reason.as_str() {
            "end_turn" | "stop_sequence" => "stop",
            "tool_use" => "tool_calls",
            "max_tokens" => "length",
            other => other,
        }
        .into();
        if let Some(output_tokens) = self.usage["output_tokens"].as_u64() {
            let [uncached, written, cached] =
                ["input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens"]
                    .map(|key| self.usage[key].as_u64().unwrap_or_default());
            let input_tokens = uncached.saturating_add(written).saturating_add(cached);
            response.usage = TokenUsage { input_tokens, output_tokens }.to_json();
            response.usage["prompt_tokens_details"] =
                json!({"cached_tokens": cached, "cache_write_tokens": written});
        }
        Ok(response)
    }
}
