//! The three wire formats, and what they share: parameters, event streams and error bodies.

mod anthropic;
pub(super) mod chat_completions;
mod chunk_template;
mod responses;

use std::io::{BufRead, BufReader, Read};

use serde_json::{Value, json};

use super::builder::MAX_REPLY_MIB;
use super::fields::{as_items, as_text, set_optional};
use super::{Message, ModelRequest, ModelResponse};
use crate::base::error::{Error, Result};
use crate::definition::spec::ModelApi;
use crate::format::document;
use crate::platform::http;

const CHAT_ONLY_PARAMETERS: &[&str] =
    &["seed", "n", "frequency_penalty", "presence_penalty", "logit_bias", "logprobs"];

type TextSink<'a> = &'a dyn Fn(&str);

/// How one API encodes a request and decodes a reply.
pub(super) struct WireFormat {
    /// Appended to the base URL.
    pub path: &'static str,
    pub headers: &'static [(&'static str, &'static str)],
    /// The body's member that holds the conversation.
    pub messages_key: &'static str,
    /// Generation parameters that the API rejects.
    unsupported_parameters: &'static [&'static [&'static str]],
    /// Converts one group of [`group_messages`] into items of the conversation.
    pub encode_messages: fn(&[Message]) -> Vec<Value>,
    /// Converts the chat completions body, less `messages`, into this API's.
    translate_parameters: fn(&mut Value, &ModelRequest),
    create_reader: for<'a> fn(TextSink<'a>, &Value) -> Box<dyn ReplyReader + 'a>,
}

/// Decodes one reply, whole or as a stream of events.
trait ReplyReader {
    /// Reads a whole reply. Fails if it is not a reply of this API.
    fn read_whole(&mut self, reply: Value) -> Result<()>;
    /// Reads an event, whose JSON has `byte_count` bytes. Returns whether it ends the stream.
    fn read_event(&mut self, event: Value, byte_count: usize) -> Result<bool>;
    /// Like [`Self::read_event`], for an event that has not been parsed.
    fn read_event_text(&mut self, data: &str) -> Result<bool> {
        self.read_event(parse_reply(data.as_bytes())?, data.len())
    }
    /// Returns whether the events so far make a reply, even if the stream ends here.
    fn is_finished(&self) -> bool;
    /// Handles `[DONE]`, and returns whether it ends a reply.
    fn accepts_done(&self) -> bool {
        self.is_finished()
    }
    fn take_response(&mut self) -> Result<ModelResponse>;
}

impl WireFormat {
    pub fn for_api(api: ModelApi) -> &'static Self {
        match api {
            ModelApi::ChatCompletions => &chat_completions::FORMAT,
            ModelApi::Responses => &responses::FORMAT,
            ModelApi::Anthropic => &anthropic::FORMAT,
        }
    }

    pub fn list_unsupported_parameters(&self) -> impl Iterator<Item = &'static str> {
        self.unsupported_parameters.iter().copied().flatten().copied()
    }

    /// Returns the body of `request` without its conversation, from its chat completions form.
    pub fn adapt_parameters(&self, mut parameters: Value, request: &ModelRequest) -> Value {
        (self.translate_parameters)(&mut parameters, request);
        for key in self.list_unsupported_parameters() {
            take_member(&mut parameters, key);
        }
        parameters
    }
}

/// Splits `messages` into the units that an API encodes: one message, or one round's tool results.
pub(super) fn group_messages(messages: &[Message]) -> impl Iterator<Item = &[Message]> {
    messages.chunk_by(|first, second| first.role == super::Role::Tool && second.role == first.role)
}

/// Removes and returns `object[key]`, or null.
pub(super) fn take_member(object: &mut Value, key: &str) -> Value {
    object.as_object_mut().and_then(|members| members.shift_remove(key)).unwrap_or_default()
}

/// Sets `object[key][inner_key]` unless `value` is null, keeping the other members of `object[key]`.
fn set_nested(object: &mut Value, key: &str, inner_key: &str, value: Value) {
    if !value.is_null() && (object[key].is_null() || object[key].is_object()) {
        object[key][inner_key] = value;
    }
}

/// Sets `parameters[key]` to the text of the system messages, if there are any.
fn set_system_prompt(parameters: &mut Value, key: &str, request: &ModelRequest) {
    let prompts = request.messages.iter().filter(|message| message.role == super::Role::System);
    let prompt = prompts.map(|message| message.content.as_str()).collect::<Vec<_>>().join("\n\n");
    set_optional(parameters, key, Some(prompt).filter(|prompt| !prompt.trim().is_empty()));
}

/// Returns the content of `message`: its text alone, or with attachments a list of parts.
fn encode_content(
    message: &Message,
    text_type: &str,
    encode_attachment: fn(&super::Attachment) -> Value,
) -> Value {
    if message.attachments.is_empty() {
        return message.content.as_str().into();
    }
    let has_text = !message.content.trim().is_empty();
    let text_part = has_text.then(|| json!({"type": text_type, "text": message.content}));
    text_part.into_iter().chain(message.attachments.iter().map(encode_attachment)).collect()
}

/// Reads the body of a 2xx response to a request with `parameters`. The body's first bytes
/// distinguish events from JSON, because servers send either under any content type.
pub fn read_response(
    api: ModelApi,
    parameters: &Value,
    content_type: Option<&str>,
    body: &mut dyn Read,
    on_text: &dyn Fn(&str),
) -> Result<ModelResponse> {
    let mut body = BufReader::new(body);
    // Gateways send whitespace to keep a slow request alive. A byte order mark is skipped with it.
    while let Some(b' ' | b'\t' | b'\r' | b'\n' | 0xef | 0xbb | 0xbf) = body.fill_buf()?.first() {
        body.consume(1);
    }
    let mut prefix = Vec::new();
    body.by_ref().take(16).read_until(b':', &mut prefix)?;
    let mut body = prefix.as_slice().chain(body);
    let mut reader = (WireFormat::for_api(api).create_reader)(on_text, parameters);
    if prefix.strip_suffix(b":").is_some_and(|field| field.iter().all(u8::is_ascii_lowercase)) {
        read_events(&mut *reader, &mut body)?;
    } else {
        let bytes = http::read_with_limit(&mut body, MAX_REPLY_MIB)?;
        reader.read_whole(parse_reply(http::decode_utf8(&bytes, content_type)?.as_bytes())?)?;
    }
    reader.take_response()
}

fn read_events(reader: &mut dyn ReplyReader, body: &mut dyn Read) -> Result<()> {
    for event in http::SseReader::new(body) {
        let http::SseEvent { name, data } = match event {
            Ok(event) => event,
            // Only the usage and the end marker can have been lost.
            Err(error) if reader.is_finished() && !error.is_fatal() => break,
            Err(error) => return Err(error),
        };
        match data.trim() {
            _ if name == "error" => return Err(reported_error(&extract_error_message(data))),
            "[DONE]" if reader.accepts_done() => return Ok(()),
            "" | "[DONE]" => {}
            // A gateway's own event, such as a ping.
            data if !matches!(&*name, "" | "message") && !data.starts_with('{') => {}
            data if reader.read_event_text(data)? => return Ok(()),
            _ => {}
        }
    }
    if !reader.is_finished() {
        return Err(Error::new("the reply was cut short: the stream ended before its final event"));
    }
    Ok(())
}

/// Parses a reply or an event. Fails if it is not a JSON object or reports an error.
fn parse_reply(bytes: &[u8]) -> Result<Value> {
    let reply = document::parse_json_lossy(bytes).ok().filter(Value::is_object);
    let reply = reply
        .ok_or_else(|| malformed_error("is not a JSON object", &String::from_utf8_lossy(bytes)))?;
    check_reported_error(&reply)?;
    Ok(reply)
}

/// Fails with the error that `reply` reports, if it has one.
fn check_reported_error(reply: &Value) -> Result<()> {
    // vLLM and the Responses API may send the error without a wrapper.
    let is_bare =
        reply["object"] == "error" || (reply["type"] == "error" && reply["error"].is_null());
    match if is_bare { reply } else { &reply["error"] } {
        Value::Null => Ok(()),
        error => Err(reported_error(&describe_error(error))),
    }
}

fn reported_error(message: &str) -> Error {
    Error::new(format!("the server reports: {}", http::format_excerpt(message)))
}

fn malformed_error(problem: &str, reply: &str) -> Error {
    let excerpt = http::format_excerpt(reply);
    Error::new(format!(
        "the reply {problem}: {}",
        if excerpt.is_empty() { "(empty)" } else { &excerpt }
    ))
    .with_hint("check the URL, and which API the server has")
}

/// Returns the message in the body of an error response, or the whole body if it has none.
pub(super) fn extract_error_message(body: String) -> String {
    let reply = document::parse_json_lossy(body.as_bytes()).unwrap_or_default();
    // Google wraps its error in a list.
    let reply = reply.get(0).unwrap_or(&reply);
    if reply.is_object() { describe_error(reply) } else { body }
}

/// Returns the message of `error`, with its parameter, its code and a gateway's upstream cause.
fn describe_error(error: &Value) -> String {
    let inner = ["error", "message", "detail", "msg"]
        .iter()
        .map(|key| &error[key])
        .find(|inner| !inner.is_null());
    let mut message = match (error, inner) {
        (Value::String(text), _) => return text.clone(),
        (Value::Array(errors), _) => {
            return errors.iter().map(describe_error).collect::<Vec<_>>().join("; ");
        }
        // Some servers put a generic name in `error`, next to the message.
        (_, Some(Value::String(_))) if error["message"].is_string() => {
            as_text(&error["message"]).into()
        }
        (_, Some(inner)) => describe_error(inner),
        (_, None) => return error.to_string(),
    };
    // FastAPI's validation errors have the path of the member in `loc`.
    let parameter = as_items(&error["loc"]).last().unwrap_or(&error["param"]);
    for (label, value) in [("parameter", as_text(parameter)), ("code", as_text(&error["code"]))] {
        if !value.is_empty() && (label == "parameter" || !message.contains(value)) {
            message += &format!(" ({label} '{value}')");
        }
    }
    match &error["metadata"]["raw"] {
        Value::Null => message,
        Value::String(raw) => format!("{message}: {}", extract_error_message(raw.clone())),
        raw => format!("{message}: {}", describe_error(raw)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn error_bodies_give_their_cause() {
        let upstream = json!({"error": {"message": "at most 8 tools"}}).to_string();
        for (body, expected) in [
            (json!([{"error": {"message": "bad key", "code": 400}}]), "bad key"),
            (json!({"error": "Bad Request", "message": "no model"}), "no model"),
            (
                json!({"error": {"message": "no", "param": "seed", "code": "x1"}}),
                "no (parameter 'seed') (code 'x1')",
            ),
            (
                json!({"error": {"message": "Provider error", "metadata": {"raw": upstream}}}),
                "Provider error: at most 8 tools",
            ),
            (
                json!({"detail": [{"loc": ["body", "seed"], "msg": "Extra", "input": 1}]}),
                "Extra (parameter 'seed')",
            ),
            (json!({"status": "down"}), r#"{"status":"down"}"#),
        ] {
            assert_eq!(extract_error_message(body.to_string()), expected);
        }
    }
}
