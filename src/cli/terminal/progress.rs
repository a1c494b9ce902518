//! A run's events as text on stderr.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Mutex;

use serde_json::{Value, json};

use super::escape_filter::EscapeFilter;
use super::stream::{LineState, StderrLock, Style};
use super::{sanitize_text, write_stderr_line};
use crate::base::event::{NodeEvent, NodeRef};
use crate::base::redact;
use crate::base::text;
use crate::lock;

/// How much is printed. Each level includes the previous ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verbosity {
    /// Only the flow's messages to the user.
    Messages,
    Warnings,
    Progress,
    Details,
}

pub struct ProgressPrinter {
    verbosity: Verbosity,
    streams: Mutex<StreamBuffers>,
}

#[derive(Default)]
struct StreamBuffers {
    open: Vec<StreamBuffer>,
    /// The text of the stream that ended last.
    last_text: String,
}

/// One model response that is being streamed.
#[derive(Default)]
struct StreamBuffer {
    stream_id: u64,
    filter: EscapeFilter,
    text: String,
    /// The number of bytes of `text` that have been printed.
    printed_length: usize,
}

impl ProgressPrinter {
    pub fn new(verbosity: Verbosity) -> Self {
        Self { verbosity, streams: Mutex::default() }
    }

    pub fn print_event(&self, run_id: &str, node: NodeRef<'_>, event: NodeEvent<'_>) {
        if self.verbosity >= Verbosity::Progress {
            match event {
                NodeEvent::Delta(delta) => {
                    return self.append_delta(get_stream_id(run_id, node), node, delta);
                }
                NodeEvent::Log { .. } | NodeEvent::Custom { .. } => {}
                _ => self.end_stream(run_id, node),
            }
        }
        if let NodeEvent::Message(content) = event {
            write_stderr_line(&sanitize_text(content));
        } else if let Some(line) = self.format_event(event) {
            write_stderr_line(&format!("{}{line}", format_label(node)));
        }
    }

    /// Removes and returns the text of the stream that ended last.
    pub fn take_last_stream_text(&self) -> String {
        std::mem::take(&mut lock(&self.streams).last_text)
    }

    fn format_event(&self, event: NodeEvent<'_>) -> Option<String> {
        let [show_warnings, show_progress, show_details] =
            [Verbosity::Warnings, Verbosity::Progress, Verbosity::Details]
                .map(|level| self.verbosity >= level);
        let line = match event {
            NodeEvent::Warning(message) if show_warnings => {
                return Some(format!(
                    "{} {}",
                    Style::WARNING.paint("warning:"),
                    sanitize_text(message)
                ));
            }
            NodeEvent::ToolResult { tool, result: Err(error), .. } if show_warnings => {
                format!("{} failed: {error}", text::escape_controls(tool))
            }
            NodeEvent::Log { level: level @ ("warn" | "error"), message } if show_warnings => {
                format!("{level}: {message}")
            }
            NodeEvent::Log { level, message }
                if show_details || (show_progress && level != "debug") =>
            {
                format!("{level}: {message}")
            }
            NodeEvent::ToolCall { tool, arguments, .. } if show_details => {
                format!(
                    "calling {} with {}",
                    text::escape_controls(tool),
                    format_value_excerpt(&json!(arguments))
                )
            }
            NodeEvent::ToolCall { tool, .. } if show_progress => {
                format!("calling {}", text::escape_controls(tool))
            }
            NodeEvent::Notice(notice) if show_progress => notice.into(),
            _ if !show_details => return None,
            NodeEvent::ToolResult { tool, result: Ok(value), duration_ms, .. } => {
                format!(
                    "{} returned {} in {duration_ms} ms",
                    text::escape_controls(tool),
                    format_value_excerpt(value)
                )
            }
            NodeEvent::Start { attempt: 1, .. } => "started".into(),
            NodeEvent::Start { attempt, .. } => format!("started, attempt {attempt}"),
            NodeEvent::Complete { .. } => "done".into(),
            NodeEvent::Error { error, .. } => format!("failed: {error}"),
            NodeEvent::Custom { name, data: None } => format!("event {name}"),
            NodeEvent::Custom { name, data: Some(data) } => {
                format!("event {name} {}", format_value_excerpt(data))
            }
            _ => return None,
        };
        Some(sanitize_text(&line))
    }

    /// Prints one stream at a time. Others are buffered until the line is free or they end.
    fn append_delta(&self, stream_id: u64, node: NodeRef<'_>, delta: &str) {
        let open = &mut lock(&self.streams).open;
        let index =
            open.iter().position(|stream| stream.stream_id == stream_id).unwrap_or_else(|| {
                open.push(StreamBuffer { stream_id, ..StreamBuffer::default() });
                open.len() - 1
            });
        let stream = &mut open[index];
        stream.text += &stream.filter.filter_chunk(delta);
        let mut stderr = StderrLock::lock();
        match stderr.get_line_state() {
            LineState::Stream { stream_id: owner, .. } if owner != stream_id => {}
            LineState::Prompt => {}
            _ => {
                let length = redact::find_maskable_length(stream.get_pending_text());
                stream.print_pending_text(length, node, &mut stderr);
            }
        }
    }

    fn end_stream(&self, run_id: &str, node: NodeRef<'_>) {
        let mut streams = lock(&self.streams);
        let index =
            streams.open.iter().position(|stream| stream.stream_id == get_stream_id(run_id, node));
        let Some(mut stream) = index.map(|index| streams.open.swap_remove(index)) else { return };
        let mut stderr = StderrLock::lock();
        stream.print_pending_text(stream.get_pending_text().len(), node, &mut stderr);
        if stream.owns_line(&stderr) {
            stderr.write_on_new_line("", LineState::Empty);
        }
        streams.last_text = stream.text;
    }
}

impl StreamBuffer {
    fn owns_line(&self, stderr: &StderrLock) -> bool {
        matches!(stderr.get_line_state(), LineState::Stream { stream_id, .. } if stream_id == self.stream_id)
    }

    fn get_pending_text(&self) -> &str {
        &self.text[self.printed_length..]
    }

    /// Prints the next `length` bytes of `text`, with secrets masked.
    fn print_pending_text(&mut self, length: usize, node: NodeRef<'_>, stderr: &mut StderrLock) {
        if length == 0 {
            return;
        }
        let masked = redact::mask_secrets(&self.get_pending_text()[..length]);
        let next_state =
            LineState::Stream { stream_id: self.stream_id, is_terminated: masked.ends_with('\n') };
        if self.owns_line(stderr) {
            stderr.append(&masked, next_state);
        } else {
            stderr.write_on_new_line(&(format_label(node) + &masked), next_state);
        }
        self.printed_length += length;
    }
}

/// Returns an ID that distinguishes executions of one node in parallel branches and runs.
fn get_stream_id(run_id: &str, node: NodeRef<'_>) -> u64 {
    let mut hasher = DefaultHasher::new();
    (run_id, node.name).hash(&mut hasher);
    node.path.iter().for_each(|segment| (segment.as_str(), segment.as_u64()).hash(&mut hasher));
    hasher.finish()
}

fn format_label(node: NodeRef<'_>) -> String {
    Style::LABEL.paint(&format!("[{}]", text::escape_controls(node.name))) + " "
}

/// Returns the start of `value` as JSON. Secrets are masked first, since truncation could split one.
fn format_value_excerpt(value: &Value) -> String {
    let mut value = value.clone();
    redact::mask_json(&mut value);
    let json = sanitize_text(&value.to_string());
    let excerpt = text::truncate(&json, text::MAX_EXCERPT_BYTES);
    if excerpt.len() < json.len() { format!("{excerpt}...") } else { json }
}
