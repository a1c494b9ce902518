//! Shortens a request that overflows the model's context window. Stored history is not edited.
//!
//! Sizes are the byte estimates of `usage`, because heddle has no tokenizer.

use std::ops::Range;

use super::fields::contains_any;
use super::response::StopReason;
use super::usage::{estimate_message_size, estimate_request_size, estimate_response_size};
use super::{Message, ModelRequest, ModelResponse, Role};
use crate::base::error::{Error, Result};

/// Substrings of servers' context overflow errors, in lower case.
const OVERFLOW_MESSAGES: [&str; 14] = [
    "context_length_exceeded",
    "maximum context length",
    "exceeds the context window",
    "exceeds the available context size",
    "exceeds the maximum number of tokens allowed",
    "exceed context limit",
    "longer than the context length",
    "greater than the context length",
    "longer than the maximum model length",
    "prompt is too long",
    "input is too long",
    "context length exceeded",
    "context size has been exceeded",
    "returned status 413",
];
/// A tool result is never shortened below this many bytes.
const MIN_RESULT_BYTES: usize = 256;
/// A smaller request cannot have filled a context window.
const MIN_FULL_CONTEXT_BYTES: usize = 2048;

pub(super) type Sender<'a> = &'a mut dyn FnMut(&ModelRequest) -> Result<ModelResponse>;

pub fn is_context_overflow(error: &Error) -> bool {
    error.is_recoverable()
        && contains_any(&error.message().to_ascii_lowercase(), &OVERFLOW_MESSAGES)
}

/// Sends `request`, shortened to `max_size` if that is known, and shorter again after each
/// overflow. Returns the response and whether its request was shortened, and updates `max_size`.
pub(super) fn send_within_context(
    request: &ModelRequest,
    max_size: &mut Option<usize>,
    send: Sender<'_>,
) -> Result<(ModelResponse, bool)> {
    let mut trimmed = max_size.and_then(|max_size| trim_request(request, max_size));
    loop {
        let sent = trimmed.as_ref().unwrap_or(request);
        let error = match send(sent) {
            Ok(response) if has_filled_context(sent, &response) => {
                let target_size = estimate_request_size(sent) / 2;
                let Some(shorter) = trim_below(request, sent, target_size) else {
                    return Ok((response, trimmed.is_some()));
                };
                return match send(&shorter) {
                    Ok(retried) if retried.get_stop_reason() == StopReason::Complete => {
                        // Only a longer reply proves that no output limit truncated the first.
                        if estimate_response_size(&retried) > estimate_response_size(&response) {
                            *max_size = Some(target_size);
                        }
                        Ok((retried, true))
                    }
                    Err(error) if !error.is_recoverable() => Err(error),
                    _ => Ok((response, trimmed.is_some())),
                };
            }
            Err(error) if is_context_overflow(&error) => error,
            result => return Ok((result?, trimmed.is_some())),
        };
        let target_size = estimate_fitting_size(estimate_request_size(sent), error.message());
        let Some(shorter) = trim_below(request, sent, target_size) else {
            return Err(error.with_hint(
                "shorten the input or the system prompt, lower max_tokens, or use a larger context",
            ));
        };
        *max_size = Some(target_size.max(estimate_request_size(&shorter)));
        trimmed = Some(shorter);
    }
}

/// Compares the prompt size that a silently truncating server reports with that of `request`.
/// Fails as a context overflow if it is exactly a context size and too small for the text. Calls
/// `warn` if only one of the two holds, since a whole prompt can have such a count by chance.
pub(super) fn check_prompt_was_read(
    request: &ModelRequest,
    response: &ModelResponse,
    warn: &dyn Fn(&str),
) -> Result<()> {
    let token_count = response.usage["prompt_tokens"].as_u64().unwrap_or_default();
    let bytes_per_token = estimate_request_size(request) as u64 / token_count.max(1);
    let is_context_size = token_count >= 2048 && token_count.is_power_of_two();
    if is_context_size && bytes_per_token >= 5 {
        return Err(Error::new(format!(
            "the prompt is too long: the server truncated it to its context of {token_count} tokens"
        )));
    }
    if is_context_size || (token_count >= 512 && bytes_per_token >= 8) {
        warn("the server seems to have dropped part of the conversation: raise its context size");
    }
    Ok(())
}

/// Returns whether `response` may have been truncated because `request` left it too few tokens.
fn has_filled_context(request: &ModelRequest, response: &ModelResponse) -> bool {
    if response.get_stop_reason() != StopReason::Truncated {
        return false;
    }
    let response_size = estimate_response_size(response);
    // Without a reported count, assume the densest text, so that a reached limit is recognised.
    let output_tokens = response.usage["completion_tokens"].as_u64();
    let output_tokens = output_tokens.unwrap_or(response_size as u64);
    request.get_max_tokens().is_none_or(|max_tokens| output_tokens < max_tokens)
        && estimate_request_size(request) > response_size.max(MIN_FULL_CONTEXT_BYTES)
}

/// Returns a size that should fit, with tokens left for a reply, given that `rejected_size` did not.
/// Most servers' messages have the request's token count and the limit as their largest numbers.
fn estimate_fitting_size(rejected_size: usize, error_message: &str) -> usize {
    let (mut token_count, mut token_limit) = (0, 0);
    let server_message =
        error_message.split_once(" status ").map_or(error_message, |parts| parts.1);
    for word in server_message.split([' ', '(', ')', '=']) {
        match word.trim_end_matches(['.', ',', ':', ';']).parse::<usize>() {
            Ok(number @ 500..100_000_000) if number > token_count => {
                (token_count, token_limit) = (number, token_count);
            }
            Ok(number @ 500..) if number < token_count => token_limit = token_limit.max(number),
            _ => {}
        }
    }
    if token_limit == 0 {
        rejected_size / 2
    } else {
        rejected_size * token_limit / token_count * 3 / 4
    }
}

/// Returns `request` trimmed to `target_size`, or `None` if that is no smaller than `sent`.
fn trim_below(
    request: &ModelRequest,
    sent: &ModelRequest,
    target_size: usize,
) -> Option<ModelRequest> {
    trim_request(request, target_size)
        .filter(|shorter| estimate_request_size(shorter) < estimate_request_size(sent))
}

/// Returns `request` reduced to `max_size` or as near to it as possible, or `None` if it fits.
///
/// Old tool results are shortened first, then the oldest turns are removed. The latest tool
/// results are shortened only if they cannot fit otherwise. System messages, the current input
/// and the latest user message stay, and a tool call stays or goes together with its result.
fn trim_request(request: &ModelRequest, max_size: usize) -> Option<ModelRequest> {
    let original_size = estimate_request_size(request);
    if original_size <= max_size {
        return None;
    }
    let messages = request.messages.as_slice();
    let turns = list_removable_turns(messages);
    let mut plan =
        TrimPlan { messages, actions: vec![Action::Keep; messages.len()], size: original_size };

    let removable_size: usize =
        turns.iter().cloned().flatten().map(|index| plan.get_size(index)).sum();
    let latest_start = messages.iter().rposition(|message| message.role != Role::Tool);
    let latest_results = latest_start.map_or(0, |index| index + 1)..messages.len();
    if original_size - removable_size > max_size {
        // A quarter of the size is left to the preceding turns.
        let target_size = max_size - removable_size.min(max_size / 4) + removable_size;
        let mut max_bytes = max_size;
        while plan.size > target_size && max_bytes > MIN_RESULT_BYTES {
            max_bytes = (max_bytes * 7 / 8).max(MIN_RESULT_BYTES);
            latest_results.clone().for_each(|index| plan.shorten_result(index, max_bytes));
        }
    }

    // Removing whole quarters of `max_size` keeps the prefix unchanged over several calls, so
    // that the server's prompt cache stays valid.
    let excess_size = plan.size.saturating_sub(max_size).next_multiple_of(max_size / 4 + 1);
    let stable_size = plan.size.saturating_sub(excess_size);
    for index in 0..latest_results.start {
        if plan.size > stable_size {
            plan.shorten_result(index, MIN_RESULT_BYTES);
        }
    }
    if plan.size > max_size {
        for (turn_index, turn) in turns.iter().enumerate() {
            if plan.size > if turn_index + 1 < turns.len() { stable_size } else { max_size } {
                turn.clone().for_each(|index| plan.set_action(index, Action::Remove));
            }
        }
    }
    Some(request.with_messages(plan.apply()))
}

/// Returns the index ranges of the turns that may be removed, oldest first. A turn starts at a user
/// message before the current input, and at an assistant message after it.
fn list_removable_turns(messages: &[Message]) -> Vec<Range<usize>> {
    let last_user_index = messages.iter().rposition(|message| message.role == Role::User);
    let marked_index = messages.iter().rposition(|message| message.is_input);
    let input_index = marked_index.or(last_user_index).unwrap_or(0);
    let (mut turns, mut start) = (Vec::new(), 0);
    for (index, message) in messages.iter().enumerate().skip(1) {
        let starts_turn = match message.role {
            Role::System => true,
            Role::User => index <= input_index,
            Role::Assistant => index > input_index || messages[index - 1].role == Role::System,
            Role::Tool => false,
        };
        if starts_turn {
            let turn = std::mem::replace(&mut start, index)..index;
            let is_protected = messages[turn.start].role == Role::System
                || turn.contains(&input_index)
                || last_user_index.is_some_and(|index| turn.contains(&index));
            if !is_protected {
                turns.push(turn);
            }
        }
    }
    turns
}

#[derive(Clone, Copy, PartialEq)]
enum Action {
    Keep,
    /// Keeps about this many bytes of a tool result.
    Shorten(usize),
    Remove,
}

/// An action for each message, and the request size that results.
struct TrimPlan<'a> {
    messages: &'a [Message],
    actions: Vec<Action>,
    size: usize,
}

impl TrimPlan<'_> {
    fn get_size(&self, index: usize) -> usize {
        let size = estimate_message_size(&self.messages[index]);
        match self.actions[index] {
            Action::Keep => size,
            Action::Shorten(max_bytes) => max_bytes,
            Action::Remove => 0,
        }
    }

    fn set_action(&mut self, index: usize, action: Action) {
        self.size -= self.get_size(index);
        self.actions[index] = action;
        self.size += self.get_size(index);
    }

    fn shorten_result(&mut self, index: usize, max_bytes: usize) {
        if self.messages[index].role == Role::Tool && self.get_size(index) > max_bytes {
            self.set_action(index, Action::Shorten(max_bytes));
        }
    }

    fn apply(&self) -> Vec<Message> {
        let mut kept = Vec::new();
        for (message, action) in self.messages.iter().zip(&self.actions) {
            match *action {
                Action::Keep => kept.push(message.clone()),
                Action::Shorten(max_bytes) => kept.push(shorten_tool_result(message, max_bytes)),
                Action::Remove => {}
            }
        }
        kept
    }
}

/// Returns the head and tail of `result`, without attachments, in at most `max_bytes`.
fn shorten_tool_result(result: &Message, max_bytes: usize) -> Message {
    const MARKER: &str = "\n[Part of this result was removed to fit the context window.]\n";
    let mut shortened = Message::new(Role::Tool, MARKER);
    let text = &result.content;
    let half = ((max_bytes - estimate_message_size(&shortened)) / 2).min(text.len() / 2);
    let head = &text[..text.floor_char_boundary(half)];
    let tail = &text[text.ceil_char_boundary(text.len() - half)..];
    shortened.content = [head, MARKER, tail].concat();
    Message { tool_call_id: result.tool_call_id.clone(), ..shortened }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::service::model::ToolCall;

    /// Builds a message for each `ROLE:SIZE` word, whose text starts with its index. The role `i`
    /// is the input, and `c` an assistant message with a tool call.
    fn build_request(layout: &str) -> ModelRequest {
        let messages = layout.split(' ').enumerate().map(|(index, word)| {
            let (kind, size) = word.split_once(':').unwrap();
            let role = match kind {
                "s" => Role::System,
                "u" | "i" => Role::User,
                "t" => Role::Tool,
                _ => Role::Assistant,
            };
            let tool_calls = Vec::from_iter((kind == "c").then(ToolCall::default));
            let content = format!("{index} {}", "é".repeat(size.parse::<usize>().unwrap() / 2));
            Message { tool_calls, is_input: kind == "i", ..Message::new(role, content) }
        });
        ModelRequest { messages: messages.collect(), ..ModelRequest::default() }
    }

    /// Returns the indexes of the messages that stay, with `~` after a shortened one.
    fn describe_trimmed(layout: &str, max_size: usize) -> String {
        let trimmed = trim_request(&build_request(layout), max_size).unwrap();
        let words = trimmed.messages.iter().map(|Message { content, .. }| {
            let index = content.split(' ').next().unwrap();
            format!("{index}{}", if content.contains("removed") { "~" } else { "" })
        });
        words.collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn old_results_are_shortened_before_turns_are_removed() {
        let layout = "s:100 u:900 a:900 i:100 c:0 t:5000 c:0 t:3000";
        assert!(trim_request(&build_request(layout), 20_000).is_none());
        assert_eq!(describe_trimmed(layout, 7000), "0 1 2 3 4 5~ 6 7");
        assert_eq!(describe_trimmed(layout, 4000), "0 3 4 5~ 6 7");
        assert_eq!(describe_trimmed(layout, 1), "0 3 6 7");
    }

    #[test]
    fn an_oversized_latest_result_leaves_room_for_the_previous_turn() {
        assert_eq!(describe_trimmed("s:100 u:300 a:300 i:100 c:0 t:90000", 4000), "0 1 2 3 4 5~");
    }

    #[test]
    fn the_input_and_the_latest_user_message_stay() {
        assert_eq!(describe_trimmed("s:9 a:9 i:9 c:0 t:9 a:9 u:9 c:0 t:9", 1), "0 2 5 6 7 8");
        assert_eq!(describe_trimmed("s:9 u:9 a:9 u:9", 1), "0 3");
    }

    #[test]
    fn a_trimmed_request_fits_and_keeps_calls_with_their_results() {
        let layout = format!(
            "s:50 {}i:50 {}c:0 t:7000",
            "u:400 a:300 ".repeat(9),
            "c:0 t:900 t:2 ".repeat(9)
        );
        let request = build_request(&layout);
        for max_size in (1000..20_000).step_by(97) {
            let trimmed = trim_request(&request, max_size).unwrap();
            assert!(estimate_request_size(&trimmed) <= max_size, "{max_size}");
            for pair in trimmed.messages.windows(2) {
                let expects_result = !pair[0].tool_calls.is_empty();
                assert!(
                    expects_result == (pair[1].role == Role::Tool) || pair[0].role == Role::Tool
                );
            }
        }
    }

    #[test]
    fn the_fitting_size_follows_the_numbers_in_the_message() {
        for (message, expected) in [
            ("request (8192 tokens) exceeds the available context size (2048 tokens)", 1875),
            (
                "maximum context length is 4096 tokens. However, your messages resulted in 8192 tokens.",
                3750,
            ),
            ("prompt is too long: 400000 tokens > 200000 maximum", 3750),
            ("Your input exceeds the context window of this model.", 5000),
        ] {
            let message = format!("http://host:8080/v1: the server returned status 400: {message}");
            assert_eq!(estimate_fitting_size(10_000, &message), expected, "{message}");
        }
    }
}
