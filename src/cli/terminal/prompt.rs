//! Prompts on stderr, with responses from stdin.

use std::collections::VecDeque;
use std::io::{self, BufRead, ErrorKind, IsTerminal};
use std::os::fd::AsFd;
use std::sync::Mutex;

use super::stream::{LineState, StderrLock};
use crate::base::cancel::CancellationToken;
use crate::base::error::{Context, Error, Result};
use crate::sys::poll::PollFd;
use crate::sys::signal::SignalDeferral;
use crate::sys::terminal::{self, NoEchoGuard};

const MAX_LINE_BYTES: usize = 64 << 20;

/// Returns whether stdin and stderr are both terminals.
pub fn is_interactive() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal()
}

/// Returns the next line of stdin without its terminator, or `None` at end of file. `prompt` is
/// printed only if [`is_interactive`]. Concurrent calls are serialized.
pub fn prompt_line(prompt: &str, cancel: &CancellationToken) -> Result<Option<String>> {
    read_answer(prompt, true, cancel)
}

/// Like [`prompt_line`], with terminal echo disabled.
pub fn prompt_hidden_line(prompt: &str, cancel: &CancellationToken) -> Result<Option<String>> {
    // Echo must be restored before a signal terminates the process.
    let _deferral = SignalDeferral::acquire();
    let _echo_guard =
        NoEchoGuard::disable_echo().context(|| "cannot turn off the terminal's echo")?;
    Ok(read_answer(prompt, false, cancel)?.map(|line| apply_backspaces(&line)))
}

/// Applies the backspace characters that the terminal's line discipline passed through.
fn apply_backspaces(line: &str) -> String {
    let mut edited = String::new();
    for c in line.chars() {
        if matches!(c, '\x08' | '\x7f') { _ = edited.pop() } else { edited.push(c) }
    }
    edited
}

fn read_answer(
    prompt: &str,
    is_echoed: bool,
    cancel: &CancellationToken,
) -> Result<Option<String>> {
    static BUFFERED_INPUT: Mutex<VecDeque<u8>> = Mutex::new(VecDeque::new());
    let mut buffered_input = crate::lock(&BUFFERED_INPUT);
    let is_interactive_session = is_interactive();
    if is_interactive_session {
        StderrLock::lock().write_on_new_line(&super::sanitize_text(prompt), LineState::Prompt);
    }
    let line = read_line(&mut buffered_input, cancel).context(|| "cannot read stdin")?;
    if is_interactive_session {
        let has_newline = is_echoed && line.ends_with(b"\n");
        StderrLock::lock().append(if has_newline { "" } else { "\n" }, LineState::Empty);
    }
    let text = String::from_utf8_lossy(&line);
    let text = text.trim_start_matches('\u{feff}').trim_end_matches(['\n', '\r']);
    Ok((!line.is_empty()).then(|| text.into()))
}

fn read_line(buffered_input: &mut VecDeque<u8>, cancel: &CancellationToken) -> Result<Vec<u8>> {
    let (stdin, mut line, mut buffer) = (io::stdin(), Vec::new(), [0; 8192]);
    loop {
        cancel.check()?;
        buffered_input.read_until(b'\n', &mut line)?;
        if line.ends_with(b"\n") {
            return Ok(line);
        }
        if line.len() > MAX_LINE_BYTES {
            return Err(Error::new("a line is longer than 64 MiB"));
        }
        cancel.poll(&mut [PollFd::for_reading(&stdin)])?;
        match terminal::read_unbuffered(stdin.as_fd(), &mut buffer) {
            Ok(0) => return Ok(line),
            Ok(count) => buffered_input.extend(&buffer[..count]),
            Err(e) if matches!(e.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) => {}
            Err(error) => return Err(error.into()),
        }
    }
}
