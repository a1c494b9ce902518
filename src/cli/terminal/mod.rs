//! Terminal output: results on stdout, and everything else on stderr.
//!
//! Text for stderr has its control sequences removed and its secrets masked. To display the
//! control characters of a name, pass it through `text::escape_controls` first.

mod escape_filter;
mod frames;
mod progress_bar;
mod progress;
pub mod prompt;
mod reporter;
mod stream;

pub use frames::FrameWriter;
pub use progress::Verbosity;
pub use progress_bar::ProgressBar;
pub use reporter::Reporter;

use std::sync::Mutex;

use crate::base::error::{Error, Result, SourceLocation};
use crate::base::event::Event;
use crate::base::redact;
use stream::{LineState, StderrLock, Style};

/// Prints `text` on stdout, followed by a newline unless it ends in one. Empty text prints nothing.
pub fn print_stdout(text: &str) -> Result<()> {
    if *stream::STDOUT_IS_TERMINAL {
        end_line();
    }
    if text.is_empty() || text.ends_with('\n') {
        stream::write_stdout(text)
    } else {
        stream::write_stdout(&[text, "\n"].concat())
    }
}

/// Prints a line on stderr.
pub fn print_notice(text: &str) {
    write_stderr_line(&sanitize_text(text));
}

pub fn print_warning(text: &str) {
    write_stderr_line(&format!("{} {}", Style::WARNING.paint("warning:"), sanitize_text(text)));
}

/// Prints a warning, a notice or a progress bar. Other events need a [`Reporter`].
pub fn print_event(event: Event<'_>) {
    static PROGRESS_BAR: Mutex<Option<(ProgressBar, u64)>> = Mutex::new(None);
    match event {
        Event::Warning(text) => print_warning(text),
        Event::Notice(text) => print_notice(text),
        Event::Progress { label, completed_bytes, total_bytes } => {
            let mut progress_bar = crate::lock(&PROGRESS_BAR);
            if total_bytes == Some(completed_bytes) {
                return *progress_bar = None;
            }
            let (bar, previous_bytes) =
                progress_bar.get_or_insert_with(|| (ProgressBar::new(label, total_bytes), 0));
            bar.add_bytes(completed_bytes.saturating_sub(*previous_bytes));
            *previous_bytes = completed_bytes;
        }
        _ => {}
    }
}

/// Prints each error in `error` with its location, source line and hint.
pub fn print_error(error: &Error) {
    let mut output = String::new();
    for item in &error.to_truncated_list() {
        if let Some(SourceLocation { file, line, column, .. }) = item.location() {
            output += &format!("{}:{line}:{column}: ", crate::base::text::escape_controls(file));
        }
        output += &format!(
            "{} {}\n",
            Style::ERROR.paint("error:"),
            sanitize_text(item.message()).trim_end()
        );
        output.extend(item.location().and_then(format_excerpt));
        if let Some(hint) = item.hint() {
            output += &format!("  {} {}\n", Style::LABEL.paint("hint:"), sanitize_text(hint));
        }
    }
    write_stderr_line(&output);
}

/// Terminates a partial line of streamed text or of a prompt, and erases a progress bar.
pub fn end_line() {
    StderrLock::lock().write_on_new_line("", LineState::Empty);
}

/// Returns the source line, with a caret under the location.
fn format_excerpt(location: &SourceLocation) -> Option<String> {
    let (source, before) = location.excerpt.as_ref()?;
    let source: String = source.chars().map(|c| if c.is_control() { ' ' } else { c }).collect();
    let before: String = source.chars().take(*before).collect();
    let indent = " ".repeat(redact::mask_secrets(&before).chars().map(get_display_width).sum());
    let (source, caret) = (redact::mask_secrets(source.trim_end()), Style::ERROR.paint("^"));
    let number = format!("{:>4}", location.line);
    Some(format!("{number} | {source}\n{} | {indent}{caret}\n", " ".repeat(number.len())))
}

/// Returns the approximate number of terminal cells of `c`: 2 for East Asian text and emoji.
fn get_display_width(c: char) -> usize {
    match u32::from(c) {
        0x300..=0x36f | 0x200b..=0x200f | 0xfe00..=0xfe0f => 0,
        0x2e80..=0xa4cf | 0xac00..=0xd7a3 | 0xff00..=0xff60 | 0x1f300..=0x3fffd => 2,
        _ => 1,
    }
}

fn sanitize_text(text: &str) -> String {
    redact::mask_secrets(&escape_filter::strip_control_sequences(text)).into()
}

fn write_stderr_line(output: &str) {
    StderrLock::lock()
        .write_on_new_line(&[output.trim_end_matches('\n'), "\n"].concat(), LineState::Empty);
}
