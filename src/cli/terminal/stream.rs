//! The only writers of stdout and stderr. Each holds a lock, so lines never interleave.

use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::sync::{LazyLock, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use super::escape_filter;
use crate::base::environment;
use crate::base::error::{Error, ErrorKind, Result};
use crate::sys::poll::{self, PollFd};
use crate::sys::{signal, terminal};

/// The number of bytes that a pipe which polls as writable accepts without blocking.
const PIPE_BUF: usize = if cfg!(target_os = "linux") { 4096 } else { 512 };
/// How often a blocked write checks for a signal.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long a slow reader can delay a signal without reading, so that it still gets whole results.
const STDOUT_STALL_TIMEOUT: Duration = Duration::from_secs(1);

pub static STDOUT_IS_TERMINAL: LazyLock<bool> = LazyLock::new(|| io::stdout().is_terminal());

/// Whether stderr is a terminal that understands escape sequences.
pub static STDERR_SUPPORTS_ANSI: LazyLock<bool> = LazyLock::new(|| {
    io::stderr().is_terminal()
        && environment::get_variable("TERM").is_some_and(|term| term != "dumb")
});

static COLOR_ENABLED: LazyLock<bool> =
    LazyLock::new(|| *STDERR_SUPPORTS_ANSI && environment::get_variable("NO_COLOR").is_none());

/// A style, as its SGR parameters.
#[derive(Clone, Copy)]
pub struct Style(&'static str);

impl Style {
    pub const ERROR: Self = Self("1;31");
    pub const WARNING: Self = Self("1;33");
    pub const LABEL: Self = Self("36");

    /// Returns `text` in this style if color is enabled, and otherwise unchanged.
    pub fn paint(self, text: &str) -> String {
        if *COLOR_ENABLED { format!("\x1b[{}m{text}\x1b[0m", self.0) } else { text.into() }
    }
}

/// After a signal, fails once `sink` has accepted nothing for `stall_timeout`.
fn write_all(sink: &impl AsFd, mut bytes: &[u8], stall_timeout: Duration) -> io::Result<()> {
    let mut stalled_since = None;
    while !bytes.is_empty() {
        let mut descriptors = [PollFd::for_writing(sink)];
        poll::poll(&mut descriptors, Some(POLL_INTERVAL))?;
        if descriptors[0].is_ready() {
            match terminal::write_unbuffered(sink.as_fd(), &bytes[..bytes.len().min(PIPE_BUF)]) {
                Ok(count) => (bytes, stalled_since) = (&bytes[count..], None),
                Err(e)
                    if matches!(
                        e.kind(),
                        io::ErrorKind::Interrupted | io::ErrorKind::WouldBlock
                    ) => {}
                Err(error) => return Err(error),
            }
        } else if let Some(number) = signal::get_received_signal()
            && stalled_since.get_or_insert_with(Instant::now).elapsed() >= stall_timeout
        {
            return Err(Error::with_kind(ErrorKind::Signal(number), "interrupted").into());
        }
    }
    Ok(())
}

/// Writes `text` to stdout, without control sequences if that is a terminal. Errors are fatal.
pub fn write_stdout(text: &str) -> Result<()> {
    static LOCK: Mutex<()> = Mutex::new(());
    let _lock = crate::lock(&LOCK);
    let stripped = STDOUT_IS_TERMINAL.then(|| escape_filter::strip_control_sequences(text));
    write_all(&io::stdout(), stripped.as_deref().unwrap_or(text).as_bytes(), STDOUT_STALL_TIMEOUT)
        .map_err(|error| {
            if error.kind() == io::ErrorKind::BrokenPipe {
                return Error::with_kind(ErrorKind::ClosedPipe, "stdout is closed");
            }
            Error::from(error)
                .with_context("cannot write to stdout")
                .with_default_kind(ErrorKind::Cancelled)
        })
}

/// The content of the last line of stderr.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LineState {
    Empty,
    /// Streamed text, which the stream `stream_id` can continue.
    Stream {
        stream_id: u64,
        is_terminated: bool,
    },
    Prompt,
    /// A progress bar, which the next write erases.
    ProgressBar,
}

/// Exclusive access to stderr.
pub struct StderrLock(MutexGuard<'static, LineState>);

impl StderrLock {
    pub fn lock() -> Self {
        static LINE: Mutex<LineState> = Mutex::new(LineState::Empty);
        Self(crate::lock(&LINE))
    }

    pub fn get_line_state(&self) -> LineState {
        *self.0
    }

    /// Writes the sanitized `text` from the start of a line.
    pub fn write_on_new_line(&mut self, text: &str, next_state: LineState) {
        let line_start = match *self.0 {
            LineState::Empty | LineState::Stream { is_terminated: true, .. } => "",
            LineState::Stream { .. } | LineState::Prompt => "\n",
            LineState::ProgressBar => "\r\x1b[K",
        };
        self.append(&[line_start, text].concat(), next_state);
    }

    /// Writes the sanitized `text` at the cursor.
    pub fn append(&mut self, text: &str, next_state: LineState) {
        // A failure cannot be reported, and must not discard the run's result.
        let _ = write_all(&io::stderr(), text.as_bytes(), Duration::ZERO);
        *self.0 = next_state;
    }
}
