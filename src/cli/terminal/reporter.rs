//! Prints the events of runs on stderr, and records the violations that `--strict` reports.

use std::io::{self, IsTerminal};
use std::sync::OnceLock;

use super::progress::{ProgressPrinter, Verbosity};
use super::{escape_filter, stream};
use crate::base::error::{ErrorKind, Result};
use crate::base::event::{Event, NodeEvent};
use crate::base::text;

/// Accepts events from any thread, of any number of runs.
pub struct Reporter {
    progress: ProgressPrinter,
    first_failed_call: OnceLock<String>,
    first_warning: OnceLock<String>,
}

impl Reporter {
    pub fn new(verbosity: Verbosity) -> Self {
        Self {
            progress: ProgressPrinter::new(verbosity),
            first_failed_call: OnceLock::new(),
            first_warning: OnceLock::new(),
        }
    }

    /// Prints `event`. `run_id` is empty for an event that belongs to no run.
    pub fn report_event(&self, run_id: &str, event: Event<'_>) {
        self.record_strict_violation(event);
        match event {
            Event::Node(node, event) => self.progress.print_event(run_id, node, event),
            event => super::print_event(event),
        }
    }

    /// Prints a chat's `answer` on stdout, unless it has just been streamed to the same terminal.
    pub fn print_answer(&self, answer: &str) -> Result<()> {
        let streamed_text = self.progress.take_last_stream_text();
        let is_duplicate = *stream::STDOUT_IS_TERMINAL
            && io::stderr().is_terminal()
            && !streamed_text.is_empty()
            && streamed_text.trim() == escape_filter::strip_control_sequences(answer).trim();
        if is_duplicate { Ok(()) } else { super::print_stdout(&format!("{answer}\n")) }
    }

    /// Describes the first failed tool call and the first warning, if there was either.
    pub fn describe_strict_violations(&self) -> Option<String> {
        let call = self.first_failed_call.get().map(|text| format!("a tool call failed ({text})"));
        let warning = self.first_warning.get().map(|text| format!("there was a warning ({text})"));
        call.into_iter().chain(warning).reduce(|call, warning| format!("{call}, and {warning}"))
    }

    fn record_strict_violation(&self, event: Event<'_>) {
        match event {
            Event::Warning(message) | Event::Node(_, NodeEvent::Warning(message)) => {
                self.first_warning.get_or_init(|| message.into());
            }
            Event::Node(_, NodeEvent::ToolResult { tool, result: Err(error), .. }) => {
                let tool = text::escape_controls(tool);
                self.first_failed_call.get_or_init(|| format!("{tool}: {error}"));
            }
            // A ToolNode failed. That counts even if a catch node or a retry handles it.
            Event::Node(_, NodeEvent::Error { error, .. }) if error.kind() == ErrorKind::Tool => {
                self.first_failed_call.get_or_init(|| error.to_string());
            }
            _ => {}
        }
    }
}
