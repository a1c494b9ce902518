//! Applies an agent's summarization transforms to its thread before each model call.
//!
//! Only the thread changes, never the stored history. Summaries are cached, so that a later turn
//! does not summarize the same history again.

use std::ops::Range;

use crate::base::error::{Context, Result};
use crate::definition::spec::{Summarizer, SummaryTrigger};
use crate::engine::context::NodeContext;
use crate::engine::model_call::call_model;
use crate::format::archive::Sha256;
use crate::format::template;
use crate::lock;
use crate::service::model::{self, Message, Role};

/// Longer text is summarized in several calls. The size is halved after a context overflow.
const MAX_CHUNK_BYTES: usize = 64 << 10;
const MIN_CHUNK_BYTES: usize = 1 << 10;

/// Applies `summarizers` in order. The first `checked_count` messages were already present in the
/// previous call, so they are not summarized individually again.
pub fn apply_summarizers(
    context: NodeContext<'_>,
    summarizers: &[std::sync::Arc<Summarizer>],
    messages: &mut Vec<Message>,
    checked_count: usize,
) -> Result<()> {
    let new_count = messages.len().saturating_sub(checked_count);
    for summarizer in summarizers {
        let call = SummarizerCall { context, summarizer };
        match summarizer.trigger {
            SummaryTrigger::MessageSize(max_size) => {
                let start = messages.len().saturating_sub(new_count);
                call.summarize_messages(&mut messages[start..], max_size)
            }
            SummaryTrigger::ConversationSize { max_messages, max_characters, min_messages } => {
                call.summarize_conversation(messages, max_messages, max_characters, min_messages)
            }
        }
        .context(|| format!("transform {:?}", summarizer.name))?;
    }
    Ok(())
}

struct SummarizerCall<'a> {
    context: NodeContext<'a>,
    summarizer: &'a Summarizer,
}

impl SummarizerCall<'_> {
    fn summarize_messages(&self, messages: &mut [Message], max_size: usize) -> Result<()> {
        for message in messages {
            // Servers require a reply with tool calls to be sent back unchanged.
            let is_eligible = message.role != Role::System && message.tool_calls.is_empty();
            if is_eligible && message.content.chars().count() > max_size {
                let mut hasher = self.create_hasher();
                hasher.update(message.content.as_bytes());
                let key = hasher.finish().to_string();
                message.content = match self.get_cached(&key) {
                    Some(replacement) => replacement,
                    None => self.create_replacement(key, &message.content)?,
                };
                message.provider_data = Default::default();
            }
        }
        Ok(())
    }

    fn summarize_conversation(
        &self,
        messages: &mut Vec<Message>,
        max_messages: usize,
        max_characters: usize,
        min_messages: usize,
    ) -> Result<()> {
        let start = messages.iter().take_while(|message| message.role == Role::System).count();
        // After a cached summary is inserted, replacing only that summary would not terminate.
        let mut min_end = start + 1;
        loop {
            let mut sizes = messages[start..].iter().scan(0, |total, message| {
                let arguments = message.tool_calls.iter().map(|call| &call.arguments);
                *total +=
                    arguments.chain([&message.content]).map(|it| it.chars().count()).sum::<usize>();
                Some(*total)
            });
            if messages.len() - start <= max_messages && !sizes.any(|size| size > max_characters) {
                return Ok(());
            }
            // A tool result must not be separated from its call.
            let mut end = messages.len().saturating_sub(min_messages);
            while end > start && messages[end].role == Role::Tool {
                end -= 1;
            }
            if end < min_end {
                return Ok(());
            }
            let (mut hasher, mut transcript) = (self.create_hasher(), String::new());
            for index in start..end {
                let entry = format_transcript_entry(&messages[index]);
                hasher.update(entry.as_bytes());
                transcript += &entry;
                let key = hasher.clone().finish().to_string();
                let is_boundary = index + 1 >= min_end && messages[index + 1].role != Role::Tool;
                if let Some(replacement) = is_boundary.then(|| self.get_cached(&key)).flatten() {
                    replace_messages(messages, start..index + 1, replacement);
                    break;
                }
                if index + 1 == end {
                    replace_messages(
                        messages,
                        start..end,
                        self.create_replacement(key, &transcript)?,
                    );
                    return Ok(());
                }
            }
            min_end = start + 2;
        }
    }

    /// Returns a hasher that has consumed everything but the text that a summary depends on.
    fn create_hasher(&self) -> Sha256 {
        let Summarizer { model, instructions, template, .. } = self.summarizer;
        let model_id = self.context.engine().models.create_request(model, Vec::new()).model;
        let mut hasher = Sha256::default();
        hasher.update(
            format!("{}\0{instructions}\0{template}\0", model_id.unwrap_or_default()).as_bytes(),
        );
        hasher
    }

    fn get_cached(&self, key: &str) -> Option<String> {
        lock(self.context.scope.summaries).get_summary(key)
    }

    /// Summarizes `text`, fills the template, and caches the result under `key`.
    fn create_replacement(&self, key: String, mut text: &str) -> Result<String> {
        let Summarizer { model, instructions, template, .. } = self.summarizer;
        let (mut summary, mut chunk_bytes) = (String::new(), MAX_CHUNK_BYTES);
        while !text.is_empty() {
            let (chunk, rest) = text.split_at(text.floor_char_boundary(chunk_bytes));
            let content = match summary.is_empty() {
                true => chunk.into(),
                false => format!("Summary of the earlier part:\n{summary}\n\nNext part:\n{chunk}"),
            };
            let input = Message { is_input: true, ..Message::new(Role::User, content) };
            let mut messages = vec![Message::new(Role::System, instructions), input];
            match call_model(self.context, model, &mut messages, Vec::new(), None, false) {
                Ok(response) => (summary, text) = (response.content, rest),
                Err(error)
                    if model::is_context_overflow(&error) && chunk.len() > MIN_CHUNK_BYTES =>
                {
                    chunk_bytes = chunk.len() / 2;
                }
                Err(error) => return Err(error),
            }
        }
        let get_value = |name: &str| Ok((name == "summary").then(|| summary.trim().into()));
        let replacement = template::fill_template(template, get_value)?;
        lock(self.context.scope.summaries).insert_summary(key, &replacement);
        Ok(replacement)
    }
}

fn format_transcript_entry(message: &Message) -> String {
    let mut entry = format!("{}: {}\n", message.role.as_str(), message.content);
    for call in &message.tool_calls {
        entry += &format!("tool call: {} {}\n", call.name, call.arguments);
    }
    entry
}

/// Replaces `range` by one user message. If that includes the input, its attachments remain.
fn replace_messages(messages: &mut Vec<Message>, range: Range<usize>, content: String) {
    let (index, mut summary) = (range.start, Message::new(Role::User, content));
    for input in messages.drain(range).filter(|message| message.is_input) {
        (summary.is_input, summary.attachments) = (true, input.attachments);
    }
    messages.insert(index, summary);
}
