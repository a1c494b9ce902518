//! Assembles a reply from chat completions deltas, or from a provider plugin's chunks.

use std::borrow::Cow;

use serde_json::Value;

use super::fields::{append_text, as_items, as_text, format_arguments};
use super::response::StopReason;
use super::{ModelResponse, ToolCall};
use crate::base::error::{Error, Result};
use crate::base::json::field_type_error;
use crate::format::document;

pub(super) const MAX_REPLY_MIB: u64 = 64;
const MAX_CALL_COUNT: usize = 4096;

/// The number of bytes that a reader retains of one reply.
#[derive(Default)]
pub(super) struct ReplySize(u64);

impl ReplySize {
    /// Counts `byte_count` more bytes. Fails above `MAX_REPLY_MIB`.
    pub fn add_bytes(&mut self, byte_count: usize) -> Result<()> {
        self.0 += byte_count as u64;
        if self.0 > MAX_REPLY_MIB << 20 {
            return Err(Error::new(format!("the reply exceeds the limit of {MAX_REPLY_MIB} MiB")));
        }
        Ok(())
    }
}

/// Fails if a reply has more than `MAX_CALL_COUNT` calls or content blocks.
pub(super) fn check_call_count(call_count: usize) -> Result<()> {
    if call_count > MAX_CALL_COUNT {
        return Err(Error::new(format!("the reply has more than {MAX_CALL_COUNT} tool calls")));
    }
    Ok(())
}

/// A call's choice index and its `index` within that choice.
type CallPosition = (u64, u64);

pub(super) struct ResponseBuilder<'a> {
    pub response: ModelResponse,
    /// Ordered by position, and then by arrival.
    calls: Vec<(CallPosition, ToolCall)>,
    /// The choice that supplies the text. Some gateways put the calls in other choices.
    text_choice: Option<u64>,
    refusal: String,
    size: ReplySize,
    on_text: &'a dyn Fn(&str),
}

impl<'a> ResponseBuilder<'a> {
    pub fn new(on_text: &'a dyn Fn(&str)) -> Self {
        let (response, size) = (ModelResponse::default(), ReplySize::default());
        Self {
            response,
            calls: Vec::new(),
            text_choice: None,
            refusal: String::new(),
            size,
            on_text,
        }
    }

    /// Appends and emits `text`, unless another choice than `choice_index` has provided text.
    pub fn add_text(&mut self, choice_index: u64, text: &str) -> Result<()> {
        if !text.is_empty() && *self.text_choice.get_or_insert(choice_index) == choice_index {
            self.size.add_bytes(text.len())?;
            self.response.content += text;
            (self.on_text)(text);
        }
        Ok(())
    }

    /// Adds a `delta` of the choice `choice_index`. With `is_fragment` false, its calls are whole.
    pub fn add_delta(&mut self, choice_index: u64, delta: &Value, is_fragment: bool) -> Result<()> {
        self.add_text(choice_index, &join_text_parts(&delta["content"])?)?;
        // Most deltas have nothing else, and a lookup by key costs more than this loop.
        for (key, value) in delta.as_object().into_iter().flatten() {
            match (key.as_str(), value) {
                (_, Value::Null) => {}
                ("refusal", Value::String(text)) => {
                    self.size.add_bytes(text.len())?;
                    self.refusal += text;
                }
                ("reasoning_content" | "reasoning", Value::String(text)) => {
                    self.size.add_bytes(text.len())?;
                    append_text(
                        self.response.provider_data.0.entry(key).or_insert(Value::Null),
                        text,
                    );
                }
                ("reasoning_details", Value::Array(details)) => {
                    self.add_reasoning_details(details)?
                }
                ("tool_calls", Value::Array(calls)) => {
                    calls
                        .iter()
                        .try_for_each(|call| self.add_call(choice_index, call, is_fragment))?;
                }
                ("tool_calls", _) => return Err(field_type_error("tool_calls", "a list")),
                ("function_call", Value::Object(_))
                    if as_items(&delta["tool_calls"]).is_empty() =>
                {
                    self.add_call(choice_index, value, is_fragment)?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Records `finish_reason`, unless an earlier one marked the reply as incomplete.
    pub fn set_finish_reason(&mut self, finish_reason: &Value) {
        if finish_reason.is_string() && self.response.get_stop_reason() == StopReason::Complete {
            replace_unless_empty(&mut self.response.finish_reason, finish_reason);
        }
    }

    pub fn finish(&mut self) -> ModelResponse {
        let mut response = std::mem::take(&mut self.response);
        response.tool_calls = self.calls.drain(..).map(|(_, call)| call).collect();
        if !self.refusal.is_empty() {
            response.content += &self.refusal;
            response.finish_reason = "refusal".into();
        }
        response
    }

    /// OpenRouter streams the text of one detail in fragments that share its `type` and `index`.
    fn add_reasoning_details(&mut self, fragments: &[Value]) -> Result<()> {
        let entry = self.response.provider_data.0.entry("reasoning_details");
        let Value::Array(details) = entry.or_insert(Value::Array(Vec::new())) else {
            return Ok(());
        };
        for fragment in fragments {
            self.size.add_bytes(fragment.to_string().len())?;
            let is_continued = |last: &&mut Value| {
                matches!(as_text(&last["type"]), "reasoning.text" | "reasoning.summary")
                    && last["type"] == fragment["type"]
                    && last["index"] == fragment["index"]
                    && as_text(&last["signature"]).is_empty()
            };
            let Some(last) = details.last_mut().filter(is_continued) else {
                details.push(fragment.clone());
                continue;
            };
            for (key, value) in fragment.as_object().into_iter().flatten() {
                match key.as_str() {
                    _ if value.is_null() => {}
                    "text" | "summary" => append_text(&mut last[key], as_text(value)),
                    _ => last[key] = value.clone(),
                }
            }
        }
        Ok(())
    }

    fn add_call(&mut self, choice_index: u64, fragment: &Value, is_fragment: bool) -> Result<()> {
        // A server nests the name and the arguments in `function`; a provider plugin does not.
        let function = fragment.get("function").unwrap_or(fragment);
        let (id, name) = (as_text(&fragment["id"]), as_text(&function["name"]));
        let arguments = format_arguments(&function["arguments"]);
        self.size.add_bytes(arguments.len())?;

        let index = fragment["index"].as_u64().filter(|_| is_fragment);
        let last_position = self.calls.last().map_or((0, 0), |entry| entry.0);
        let position =
            index.map_or(last_position.max((choice_index, 0)), |index| (choice_index, index));
        let end = self.calls.partition_point(|entry| entry.0 <= position);
        let same_id =
            self.calls[..end].iter().rposition(|entry| entry.0 == position && entry.1.id == id);
        let candidate = same_id.filter(|_| !id.is_empty()).or(end.checked_sub(1));
        // Without an index or an id, only a name can mark the start of a call.
        let is_new = !is_fragment || (index.is_none() && id.is_empty() && !name.is_empty());
        let continued = candidate.filter(|candidate| {
            let (known_position, call) = &self.calls[*candidate];
            !is_new && *known_position == position && continues_call(call, id, name, &arguments)
        });
        if continued.is_none() {
            check_call_count(self.calls.len() + 1)?;
            self.calls.insert(end, (position, ToolCall::default()));
        }

        let call = &mut self.calls[continued.unwrap_or(end)].1;
        if call.id.is_empty() {
            call.id = id.into();
        }
        replace_unless_empty(&mut call.name, &function["name"]);
        // Some gateways send `{}` as a placeholder before the arguments.
        if call.arguments == "{}" && arguments.starts_with('{') {
            call.arguments.clear();
        }
        call.arguments += &arguments;
        if !fragment["extra_content"].is_null() {
            call.extra_content = Some(fragment["extra_content"].clone());
        }
        Ok(())
    }
}

/// Returns whether a fragment at the position of `call` continues it. Servers may repeat the name
/// or change the id within a call, and may give several calls one index.
fn continues_call(call: &ToolCall, id: &str, name: &str, arguments: &str) -> bool {
    if name.is_empty() || call.name.is_empty() {
        return true;
    }
    if name != call.name {
        return false;
    }
    let has_new_id = !id.is_empty() && !call.id.is_empty() && id != call.id;
    if call.arguments.is_empty() {
        return !has_new_id || !arguments.is_empty();
    }
    let may_start_call = has_new_id || arguments.starts_with('{');
    !(may_start_call
        && call.arguments.trim_end().ends_with('}')
        && document::parse_json_lossy(call.arguments.as_bytes()).is_ok())
}

fn replace_unless_empty(field: &mut String, value: &Value) {
    if !as_text(value).is_empty() {
        as_text(value).clone_into(field);
    }
}

/// Returns the text of `content`, which some servers send as a list of parts.
fn join_text_parts(content: &Value) -> Result<Cow<'_, str>> {
    match content {
        Value::Null | Value::String(_) => Ok(as_text(content).into()),
        Value::Array(parts) => Ok(parts.iter().filter_map(|part| part["text"].as_str()).collect()),
        _ => Err(field_type_error("content", "a string")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    /// Assembles fragments of (index, id, name, arguments) into `id name arguments` strings.
    fn assemble_calls(fragments: &[(Option<u64>, &str, &str, &str)]) -> Vec<String> {
        let mut builder = ResponseBuilder::new(&|_| {});
        for (index, id, name, arguments) in fragments {
            let call = json!({"index": index, "id": id, "function": {"name": name, "arguments": arguments}});
            builder.add_delta(0, &json!({"tool_calls": [call]}), true).unwrap();
        }
        let calls = builder.finish().tool_calls;
        calls.iter().map(|call| format!("{} {} {}", call.id, call.name, call.arguments)).collect()
    }

    #[test]
    fn fragments_are_grouped_and_ordered_by_index() {
        let (first, second) = (Some(0), Some(7));
        let fragments = [
            (second, "b", "g", "3"),
            (first, "", "f", "1"),
            (second, "", "g", "4"),
            (first, "a", "", "2"),
        ];
        assert_eq!(assemble_calls(&fragments), ["a f 12", "b g 34"]);
    }

    #[test]
    fn a_name_after_complete_arguments_starts_a_call() {
        for index in [Some(0), None] {
            let fragments = [
                (index, "a", "f", "{}"),
                (index, "b", "f", "{\"n\":"),
                (index, "b", "f", "{}}"),
                (index, "", "g", "1"),
                (index, "", "", "2"),
            ];
            assert_eq!(assemble_calls(&fragments), ["a f {}", "b f {\"n\":{}}", " g 12"]);
        }
    }

    #[test]
    fn a_name_without_an_index_or_an_id_starts_a_call() {
        assert_eq!(assemble_calls(&[(None, "", "f", "{}"), (None, "", "f", "")]), [" f {}", " f "]);
    }

    #[test]
    fn a_changing_id_continues_a_call() {
        for name in ["", "f"] {
            let fragments = [
                (Some(0), "a", "f", ""),
                (Some(0), "b", name, "{\"n\""),
                (Some(0), "c", name, ":1}"),
            ];
            assert_eq!(assemble_calls(&fragments), ["a f {\"n\":1}"]);
        }
    }

    #[test]
    fn fragments_of_one_reasoning_detail_are_joined() {
        let mut builder = ResponseBuilder::new(&|_| {});
        let encrypted = json!({"type": "reasoning.encrypted", "index": 0, "data": "x"});
        for detail in [
            json!({"type": "reasoning.text", "index": 0, "text": "a", "signature": null}),
            json!({"type": "reasoning.text", "index": 0, "text": "b", "signature": "s"}),
            encrypted.clone(),
        ] {
            builder.add_delta(0, &json!({"reasoning_details": [detail]}), true).unwrap();
        }
        let joined = json!({"type": "reasoning.text", "index": 0, "text": "ab", "signature": "s"});
        assert_eq!(
            *builder.finish().provider_data.get("reasoning_details"),
            json!([joined, encrypted])
        );
    }
}
