//! Reasoning and tool calls that a server without a parser for them leaves in a reply's text.

use std::cell::RefCell;

use serde_json::Value;

use super::fields::{as_text, format_arguments};
use super::message::THINK_BLOCK_KEY;
use super::response::StopReason;
use super::{ModelResponse, ToolCall, ToolSpec};
use crate::base::error::{Error, Result};
use crate::format::document;
use crate::platform::http;

const THINK_START: &str = "<think>";
const THINK_END: &str = "</think>";

/// The text that starts a tool call in the chat templates of common model families.
const CALL_MARKERS: [&str; 12] = [
    "<tool_call>",
    "<tool_calls>",
    "[TOOL_CALLS]",
    "<|python_tag|>",
    "<|tool_call",
    "<｜tool▁call",
    "<function=",
    "<function_call",
    "<invoke name=",
    "<start_function_call>",
    "<minimax:tool_call>",
    "commentary to=functions.",
];

/// Moves a leading `<think>` block out of the response's text. Some chat templates put the
/// opening tag in the prompt, so a closing tag at the end of a line ends such a block too.
pub(super) fn extract_think_block(response: &mut ModelResponse) {
    let text = &response.content;
    let block_end = match text.split_once(THINK_END) {
        None if text.trim_start().starts_with(THINK_START) => text.len(),
        Some((before, after))
            if before.trim_start().starts_with(THINK_START)
                || (!before.contains(THINK_START)
                    && !is_in_code(before)
                    && !before.ends_with(' ')
                    && after.starts_with('\n')) =>
        {
            text.len() - after.trim_start().len()
        }
        _ => return,
    };
    let answer = response.content.split_off(block_end);
    let block = std::mem::replace(&mut response.content, answer);
    response.provider_data.insert(THINK_BLOCK_KEY, block.into());
}

/// Moves the calls of `tools` that the response's text holds into its `tool_calls`. Fails if the
/// text holds call markup that cannot be parsed, so that the markup never becomes an answer.
pub(super) fn extract_tool_calls(response: &mut ModelResponse, tools: &[ToolSpec]) -> Result<()> {
    // An incomplete reply fails for its own reason.
    let is_complete = response.get_stop_reason() == StopReason::Complete;
    if tools.is_empty() || !response.tool_calls.is_empty() || !is_complete {
        return Ok(());
    }
    let text = &response.content;
    let markup_start = if let Some(calls) = parse_bare_calls(text, tools) {
        response.tool_calls = calls;
        0
    } else if let Some(start) = find_call_markup(text, tools) {
        response.tool_calls = parse_marked_calls(&text[start..]).ok_or_else(|| {
            let excerpt = http::format_excerpt(&text[start..]);
            Error::new(format!(
                "the model's reply has a tool call that the server did not parse: {excerpt}"
            ))
            .with_hint("enable the server's tool call parser for this model")
        })?;
        start
    } else {
        return Ok(());
    };
    response.content.truncate(response.content[..markup_start].trim_end().len());
    Ok(())
}

/// Returns whether the text that follows `preceding_text` is inside Markdown code.
fn is_in_code(preceding_text: &str) -> bool {
    preceding_text.bytes().filter(|byte| *byte == b'`').count() % 2 == 1
}

/// Returns the offset of the first call marker, other than one that the text only mentions.
fn find_call_markup(text: &str, tools: &[ToolSpec]) -> Option<usize> {
    // Llama 3.2 and 4 write a Python list of calls, with no marker.
    let python_calls = text.trim().strip_circumfix('[', ")]").and_then(|it| it.split_once('('));
    if python_calls.is_some_and(|(name, _)| tools.iter().any(|tool| tool.name == name)) {
        return Some(0);
    }
    let mut is_in_code = false;
    for (offset, character) in text.char_indices() {
        is_in_code ^= character == '`';
        let rest = CALL_MARKERS.iter().find_map(|marker| text[offset..].strip_prefix(marker));
        if let Some(rest) = rest.filter(|_| !is_in_code) {
            let starts_with_name = tools
                .iter()
                .any(|tool| rest.trim_start_matches([' ', '"']).starts_with(&tool.name));
            if starts_with_name
                || !rest.starts_with([' ', '.', ',', ')', '"', '\''])
                || rest.trim_start().starts_with(['{', '[', '<'])
            {
                return Some(offset);
            }
        }
    }
    None
}

/// Parses text that is nothing but the JSON of calls of `tools`, with or without a code fence.
fn parse_bare_calls(text: &str, tools: &[ToolSpec]) -> Option<Vec<ToolCall>> {
    let text = text.trim();
    let unfenced = text.strip_circumfix("```", "```");
    let json = unfenced
        .map_or(text, |body| body.trim_start_matches(|c: char| c.is_alphanumeric() || c == '_'));
    let json = json.trim().strip_circumfix("<tool_call>", "</tool_call>").unwrap_or(json).trim();
    let calls = parse_json_calls(json.starts_with(['{', '[']).then_some(json)?)?;
    let is_offered = |call: &ToolCall| tools.iter().any(|tool| tool.name == call.name);
    calls.iter().all(|call| is_offered(call) && !call.arguments.is_empty()).then_some(calls)
}

/// Parses the markup of the Hermes, Mistral and Llama templates, whose calls are JSON.
fn parse_marked_calls(markup: &str) -> Option<Vec<ToolCall>> {
    let marker = CALL_MARKERS[..4].iter().find(|marker| markup.starts_with(**marker))?;
    let mut calls = Vec::new();
    for section in markup.split(marker).skip(1) {
        calls.extend(parse_json_calls(
            section.rsplit_once("</tool_call").map_or(section, |parts| parts.0),
        )?);
    }
    Some(calls)
}

/// Parses one `{"name", "arguments"}` object or a non-empty list of them.
fn parse_json_calls(json: &str) -> Option<Vec<ToolCall>> {
    let value = document::parse_json_lossy(json.as_bytes()).ok()?;
    let mut calls = Vec::new();
    for object in value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice) {
        let arguments = object.get("arguments").unwrap_or(&object["parameters"]);
        // A tool definition that the model quotes has the same members as a call.
        if as_text(&object["name"]).is_empty() || object["description"] != Value::Null {
            return None;
        }
        let (name, arguments) = (as_text(&object["name"]).into(), format_arguments(arguments));
        calls.push(ToolCall { name, arguments, ..ToolCall::default() });
    }
    Some(calls).filter(|calls| !calls.is_empty())
}

/// Passes streamed text on, less a leading `<think>` block or leading call markup.
pub(super) struct DeltaFilter<'a> {
    on_text: &'a dyn Fn(&str),
    /// The state, and the text that is not yet classified.
    state: RefCell<(FilterState, String)>,
}

#[derive(Clone, Copy, PartialEq)]
enum FilterState {
    Start,
    InThinkBlock,
    AfterThinkBlock,
    InMarkup,
    InAnswer,
}

impl<'a> DeltaFilter<'a> {
    pub fn new(on_text: &'a dyn Fn(&str)) -> Self {
        Self { on_text, state: RefCell::new((FilterState::Start, String::new())) }
    }

    pub fn push_text(&self, delta: &str) {
        let (state, pending) = &mut *self.state.borrow_mut();
        match state {
            FilterState::InAnswer => return (self.on_text)(delta),
            FilterState::InMarkup => return,
            _ => *pending += delta,
        }
        if *state == FilterState::Start && pending.trim_start().starts_with(THINK_START) {
            *state = FilterState::InThinkBlock;
        }
        if *state == FilterState::InThinkBlock {
            let Some(offset) = pending.find(THINK_END) else {
                // Keep only what could be the start of the closing tag.
                pending.drain(
                    ..pending.floor_char_boundary(pending.len().saturating_sub(THINK_END.len())),
                );
                return;
            };
            pending.drain(..offset + THINK_END.len());
            *state = FilterState::AfterThinkBlock;
        }
        let text = pending.trim_start();
        let mut tags = CALL_MARKERS[..CALL_MARKERS.len() - 1].iter().chain([&THINK_START]);
        if CALL_MARKERS.iter().any(|marker| text.starts_with(marker)) {
            *state = FilterState::InMarkup;
        } else if pending.len() > 4096 || !tags.any(|tag| tag.starts_with(text)) {
            (self.on_text)(if *state == FilterState::Start { pending } else { text });
            *state = FilterState::InAnswer;
        }
    }

    /// Emits `answer` whole if none of it has been emitted.
    pub fn finish(self, answer: &str) {
        if self.state.into_inner().0 != FilterState::InAnswer {
            (self.on_text)(answer);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_reply(text: &str) -> Result<ModelResponse> {
        let tool =
            ToolSpec { name: "echo".into(), description: String::new(), parameters: Value::Null };
        let mut response = ModelResponse { content: text.into(), ..ModelResponse::default() };
        extract_think_block(&mut response);
        extract_tool_calls(&mut response, &[tool]).map(|()| response)
    }

    #[test]
    fn streamed_text_equals_the_answer_wherever_it_is_split() {
        for (text, answer) in [
            (" \n<think>é < 2</think>\n\nyes <think>", "yes <think>"),
            ("<think>never closed", ""),
            (
                "Models write <think> and </think>\nfirst.",
                "Models write <think> and </think>\nfirst.",
            ),
            (" <b>bold</b>", " <b>bold</b>"),
            ("<thi", "<thi"),
            ("<think></think><tool_call>{\"name\": \"echo\"}</tool_call>", ""),
        ] {
            assert_eq!(parse_reply(text).unwrap().content, answer);
            for (offset, _) in text.char_indices() {
                let emitted = RefCell::new(String::new());
                let on_text = |delta: &str| *emitted.borrow_mut() += delta;
                let filter = DeltaFilter::new(&on_text);
                filter.push_text(&text[..offset]);
                filter.push_text(&text[offset..]);
                filter.finish(answer);
                assert_eq!(emitted.into_inner(), answer, "{text:?} split at {offset}");
            }
        }
    }

    #[test]
    fn a_closing_tag_at_the_end_of_a_line_ends_the_reasoning() {
        assert_eq!(parse_reply("It is down.\n</think>\n\nurgent").unwrap().content, "urgent");
        assert_eq!(parse_reply("It is down.</think>\n\nurgent").unwrap().content, "urgent");
    }

    #[test]
    fn json_call_markup_becomes_calls() {
        let call = r#"{"name": "echo", "arguments": {"a": 1}}"#;
        for (text, call_count) in [
            (format!("Checking.\n<tool_call>\n{call}\n</tool_call>\n<tool_call>{call}"), 2),
            (format!("[TOOL_CALLS] [{call}, {call}]"), 2),
            (format!("<|python_tag|>{}", call.replace("arguments", "parameters")), 1),
            (format!("```json\n{call}\n```"), 1),
            (format!("```xml\n<tool_call>{call}</tool_call>\n```"), 1),
        ] {
            let calls = parse_reply(&text).unwrap().tool_calls;
            assert_eq!(calls.len(), call_count, "{text}");
            assert!(calls.iter().all(|call| call.name == "echo" && call.arguments == r#"{"a":1}"#));
        }
    }

    #[test]
    fn other_call_markup_is_an_error() {
        for text in [
            "<tool_call>\n<function=echo>\n<parameter=a>1</parameter>\n</function>\n</tool_call>",
            "[TOOL_CALLS]echo[ARGS]{}",
            "[echo(a=1), echo(a=2)]\n",
            "<invoke name=\"echo\">",
            "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>echo",
            "<tool_call>{\"name\": \"echo\", ",
        ] {
            assert!(parse_reply(text).unwrap_err().message().contains("tool call"), "{text}");
        }
    }

    #[test]
    fn text_that_only_mentions_markup_is_an_answer() {
        for text in [
            "Qwen writes <tool_call> before a call.",
            "[sum(a)]",
            "The tag is \"<tool_call>\".",
            "Like this: `<tool_call>{\"name\": \"echo\"}</tool_call>`",
            r#"{"name": "Ada", "arguments": {}}"#,
            r#"{"name": "echo"}"#,
        ] {
            let response = parse_reply(text).unwrap();
            assert!(response.content == text && response.tool_calls.is_empty(), "{text}");
        }
    }
}
