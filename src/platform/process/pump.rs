//! Writing a child's stdin and reading its output concurrently, so that no pipe can deadlock.

use std::io::{self, BufRead, ErrorKind, PipeReader, PipeWriter, Read, Write};
use std::process::ExitStatus;

use super::{Child, Process};
use crate::base::cancel::CancellationToken;
use crate::base::error::{Error, Result};
use crate::base::redact;
use crate::base::text::MAX_EXCERPT_BYTES;
use crate::sys::child::set_nonblocking;
use crate::sys::poll::{self, PollFd};

/// The largest pipe capacity that an unprivileged process can set.
const MAX_PIPE_CAPACITY: u64 = 1 << 20;
/// Longer than the excerpt, so that a secret which spans its start is masked whole.
const MAX_TAIL_BYTES: usize = 2 * MAX_EXCERPT_BYTES;

#[derive(Debug)]
pub struct Output {
    pub status: ExitStatus,
    pub stdout: Vec<u8>,
    /// The end of stderr, from [`TailBuffer::to_text`].
    pub stderr: String,
    /// Whether a descendant of the child was detected after the child exited.
    pub has_live_descendants: bool,
}

/// The last bytes of a stream, for quoting in an error.
#[derive(Debug, Default)]
pub struct TailBuffer(Vec<u8>);

impl TailBuffer {
    pub fn push_bytes(&mut self, bytes: &[u8]) {
        self.0.extend(&bytes[bytes.len().saturating_sub(MAX_TAIL_BYTES)..]);
        self.0.drain(..self.0.len().saturating_sub(MAX_TAIL_BYTES));
    }

    /// Returns at most 4 KiB of text, masked and trimmed.
    pub fn to_text(&self) -> String {
        let text = String::from_utf8_lossy(&self.0);
        let text = redact::mask_secrets(&text);
        text[text.ceil_char_boundary(text.len().saturating_sub(MAX_EXCERPT_BYTES))..].trim().into()
    }
}

/// The child's stdin, closed when all input is written or the child closes its end.
struct StdinWriter<'a> {
    pipe: Option<PipeWriter>,
    input: &'a mut dyn BufRead,
}

impl StdinWriter<'_> {
    fn write_available(&mut self) -> io::Result<()> {
        while let Some(pipe) = &mut self.pipe {
            let pending = self.input.fill_buf()?;
            if pending.is_empty() {
                break;
            }
            match pipe.write(pending) {
                Ok(written) => self.input.consume(written),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                Err(_) => break,
            }
        }
        self.pipe = None;
        Ok(())
    }
}

/// Appends the available bytes of `pipe` to `buffer`, and closes `pipe` at EOF.
fn drain_pipe(pipe: &mut Option<PipeReader>, buffer: &mut Vec<u8>) -> io::Result<()> {
    let Some(reader) = pipe else { return Ok(()) };
    match reader.take(MAX_PIPE_CAPACITY).read_to_end(buffer) {
        Ok(length) if (length as u64) < MAX_PIPE_CAPACITY => *pipe = None,
        Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
        _ => {}
    }
    Ok(())
}

fn to_poll_fd(pipe: &Option<PipeReader>) -> PollFd<'_> {
    pipe.as_ref().map_or(PollFd::NONE, PollFd::for_reading)
}

pub fn collect_output(
    child: Child,
    input: &mut dyn BufRead,
    max_stdout_bytes: usize,
    cancel: &CancellationToken,
) -> Result<Output> {
    let Child { stdin, stdout, stderr, process } = child;
    set_nonblocking(&stdin).and(set_nonblocking(&stdout)).and(set_nonblocking(&stderr))?;
    let stdin_writer = StdinWriter { pipe: Some(stdin), input };
    let mut pipes = [Some(stdout), Some(stderr)];
    let (stdout, tail) =
        transfer_until_exit(&process, stdin_writer, &mut pipes, max_stdout_bytes, cancel)
            .inspect_err(|_| {
                process.terminate();
            })?;
    let status = process.reap_child(false);
    let has_open_pipes = pipes.iter().any(Option::is_some);
    if has_open_pipes {
        // Closing the pipes would kill the child's background processes with SIGPIPE.
        let _ = std::thread::Builder::new().spawn(|| discard_output(pipes));
    }
    let has_live_descendants = has_open_pipes || process.handle.has_live_group_members();
    Ok(Output { status, stdout, stderr: tail.to_text(), has_live_descendants })
}

/// Transfers data until the process exits; returns its stdout and the end of its stderr.
fn transfer_until_exit(
    process: &Process,
    mut stdin_writer: StdinWriter<'_>,
    [stdout, stderr]: &mut [Option<PipeReader>; 2],
    max_stdout_bytes: usize,
    cancel: &CancellationToken,
) -> Result<(Vec<u8>, TailBuffer)> {
    let (mut output, mut stderr_chunk, mut tail) = (Vec::new(), Vec::new(), TailBuffer::default());
    loop {
        stdin_writer.write_available()?;
        let writable = stdin_writer.pipe.as_ref().map_or(PollFd::NONE, PollFd::for_writing);
        let mut poll_fds =
            [PollFd::for_reading(process), to_poll_fd(stdout), to_poll_fd(stderr), writable];
        cancel.poll(&mut poll_fds)?;
        let [exited, has_stdout, has_stderr, _] = poll_fds.map(|poll_fd| poll_fd.is_ready());
        if exited || has_stdout {
            drain_pipe(stdout, &mut output)?;
        }
        if exited || has_stderr {
            drain_pipe(stderr, &mut stderr_chunk)?;
            tail.push_bytes(&stderr_chunk);
            stderr_chunk.clear();
        }
        if output.len() > max_stdout_bytes {
            let size = if max_stdout_bytes >= 1 << 20 {
                format!("{} MiB", max_stdout_bytes >> 20)
            } else {
                format!("{max_stdout_bytes} B")
            };
            return Err(Error::new(format!("printed more than {size} on stdout")));
        }
        if exited {
            return Ok((output, tail));
        }
    }
}

fn discard_output(mut pipes: [Option<PipeReader>; 2]) -> io::Result<()> {
    while pipes.iter().any(Option::is_some) {
        poll::poll(&mut pipes.each_ref().map(to_poll_fd), None)?;
        pipes.iter_mut().try_for_each(|pipe| drain_pipe(pipe, &mut Vec::new()))?;
    }
    Ok(())
}
