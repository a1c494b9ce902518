//! A child process that exchanges one JSON message per line on its stdin and stdout.

use std::io::{self, BufRead, ErrorKind, PipeReader, PipeWriter, Read, Write};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use serde_json::Value;

use super::pending::POLL_INTERVAL;
use super::stdin::StdinWriter;
use super::{MAX_BUFFERED_BYTES, Peer, PendingRequest, PendingRequests, Route};
use crate::base::error::{Error, Result};
use crate::base::json::Object;
use crate::format::document;
use crate::lock;
use crate::platform::process::{self, Child, Command, Process, TailBuffer};
use crate::sys::child::set_nonblocking;
use crate::sys::poll::{self, PollFd};

/// How long a child has to exit between the end of its stdin or stdout and SIGTERM.
const EXIT_GRACE_PERIOD: Duration = Duration::from_secs(1);
const READ_CHUNK_BYTES: usize = 64 << 10;
/// How many chunks fit in a pipe of the largest capacity.
const MAX_PIPE_CHUNKS: usize = 16;

/// Routes a message, or a line that is not a JSON object.
type Router = dyn Fn(Result<&Object, &[u8]>, &PendingRequests) -> Route + Send + Sync;

/// What differs between the plugin protocol and MCP.
pub struct Protocol {
    /// Whether each outgoing message has `"jsonrpc": "2.0"`.
    pub is_json_rpc: bool,
    pub route: Box<Router>,
}

/// A running child with its I/O thread. Sending never blocks. Errors describe what the child did,
/// and the caller adds its name. Dropping this closes stdin, then sends SIGTERM, then SIGKILL.
pub struct RpcProcess {
    state: Arc<SharedState>,
    io_thread: Option<JoinHandle<()>>,
}

struct SharedState {
    process: Process,
    program: PathBuf,
    is_sandboxed: bool,
    protocol: Protocol,
    pending: Mutex<PendingRequests>,
    stdin: Mutex<StdinWriter>,
    stdout: PipeReader,
    stderr: PipeReader,
    stderr_tail: Mutex<TailBuffer>,
    /// Interrupts the I/O thread's poll.
    wake_pipe: (PipeReader, PipeWriter),
}

impl RpcProcess {
    /// Spawns `command`. Fails if the process or its thread cannot be started.
    pub fn start(command: Command, protocol: Protocol) -> Result<Self> {
        let spawn_result = Arc::new(OnceLock::new());
        let shared_result = spawn_result.clone();
        // The I/O thread spawns the child: a parent-death signal fires when the spawning thread
        // exits, and the caller's thread may exit long before the child should.
        let io_thread = thread::Builder::new().spawn(move || {
            if let Ok(state) = shared_result.get_or_init(|| SharedState::spawn(command, protocol)) {
                state.run_io_loop().unwrap_or_else(|error| state.kill_with_stderr(error));
            }
        })?;
        Ok(Self { state: spawn_result.wait().clone()?, io_thread: Some(io_thread) })
    }

    /// Sends a request for the run `run_id`. Fails if the child has exited or been killed.
    pub fn send_request(
        &self,
        method: &'static str,
        params: Value,
        run_id: &str,
    ) -> Result<PendingRequest<'_>> {
        let request = PendingRequest::register(&*self.state, method, run_id)?;
        self.send_method(Some(request.id().into()), method, Some(params));
        Ok(request)
    }

    /// Sends a request whose response only the router sees.
    pub fn send_untracked_request(&self, method: &str, params: Value) {
        let id = lock(&self.state.pending).allocate_id();
        self.send_method(Some(id.into()), method, Some(params));
    }

    pub fn send_notification(&self, method: &str, params: Option<Value>) {
        self.send_method(None, method, params);
    }

    /// Responds to the child's request `id` with `fields`: a result or an error.
    pub fn send_response(&self, id: Option<&Value>, fields: Object) {
        self.state.send_message(id.cloned(), fields);
    }

    fn send_method(&self, id: Option<Value>, method: &str, params: Option<Value>) {
        let mut fields = Object::new();
        fields.insert("method".into(), method.into());
        fields.extend(params.map(|params| ("params".into(), params)));
        self.state.send_message(id, fields);
    }

    /// Returns why the child exited or was killed, or `None` while it runs.
    pub fn get_exit_error(&self) -> Option<Error> {
        lock(&self.state.pending).connection_error().cloned()
    }

    /// Returns `error` with the tail of the child's stderr appended, if there is any.
    pub fn append_stderr(&self, error: Error) -> Error {
        self.state.append_stderr(error)
    }

    /// Sends SIGKILL to the child's process group, and fails pending and later requests.
    pub fn kill(&self) {
        self.state.kill(Error::new("was shut down"));
    }

    /// Closes stdin, which starts the grace period. Several children can so exit concurrently.
    pub fn close_stdin(&self) {
        lock(&self.state.stdin).close();
    }
}

impl Drop for RpcProcess {
    fn drop(&mut self) {
        let closed_at = lock(&self.state.stdin).close();
        if self.get_exit_error().is_none() && !self.state.wait_for_exit(closed_at) {
            self.state.process.terminate();
        }
        self.kill();
        drop(self.io_thread.take().map(JoinHandle::join));
    }
}

impl Peer for SharedState {
    fn pending_requests(&self) -> &Mutex<PendingRequests> {
        &self.pending
    }

    fn route_message(&self, message: Object, byte_count: usize) {
        let mut pending = lock(&self.pending);
        let result = match (self.protocol.route)(Ok(&message), &pending) {
            _ if pending.connection_error().is_some() => Ok(()),
            Route::Deliver(id) => pending.deliver_message(id, message, byte_count),
            Route::Respond(fields) => {
                drop(pending);
                return self.send_message(message.get("id").cloned(), fields);
            }
            Route::Ignore => Ok(()),
            Route::Fatal(error) => Err(error),
        };
        drop(pending);
        result.unwrap_or_else(|error| self.kill_with_stderr(error));
    }
}

impl SharedState {
    fn spawn(command: Command, protocol: Protocol) -> Result<Arc<Self>> {
        let (program, is_sandboxed) = (command.program.clone(), command.confinement.is_some());
        let wake_pipe = io::pipe()?;
        let Child { stdin, stdout, stderr, process } = command.spawn()?;
        set_nonblocking(&stdin).and(set_nonblocking(&wake_pipe.1))?;
        set_nonblocking(&stdout).and(set_nonblocking(&stderr))?;
        Ok(Arc::new(Self {
            process,
            program,
            is_sandboxed,
            protocol,
            pending: Mutex::default(),
            stdin: Mutex::new(StdinWriter::new(stdin)),
            stdout,
            stderr,
            stderr_tail: Mutex::default(),
            wake_pipe,
        }))
    }

    fn send_message(&self, id: Option<Value>, fields: Object) {
        let mut message = Object::new();
        message.extend(self.protocol.is_json_rpc.then(|| ("jsonrpc".into(), "2.0".into())));
        message.extend(id.map(|id| ("id".into(), id)));
        message.extend(fields);
        let mut stdin = lock(&self.stdin);
        let result = stdin.write_message(&message);
        if stdin.get_blocked_pipe().is_some() {
            self.wake_io_thread();
        }
        drop(stdin);
        result.unwrap_or_else(|error| self.kill_with_stderr(error));
    }

    fn wake_io_thread(&self) {
        // A write fails only if the pipe is full, and then the thread wakes anyway.
        drop((&self.wake_pipe.1).write(&[0]));
    }

    fn kill_with_stderr(&self, error: Error) {
        self.kill(self.append_stderr(error));
    }

    fn kill(&self, error: Error) {
        lock(&self.pending).close(error);
        self.process.kill_after(Duration::ZERO);
        self.wake_io_thread();
    }

    /// Moves bytes until the child is killed. Fails when it exits or violates the framing.
    fn run_io_loop(&self) -> Result<()> {
        let stdout = &self.stdout;
        let (mut chunk, mut line) = (vec![0; READ_CHUNK_BYTES], Vec::new());
        let mut is_stderr_open = true;
        while lock(&self.pending).connection_error().is_none() {
            let is_throttled = lock(&self.pending).needs_backpressure();
            let stdin = lock(&self.stdin).get_blocked_pipe();
            let mut descriptors = [
                if is_throttled { PollFd::NONE } else { PollFd::for_reading(stdout) },
                if is_stderr_open { PollFd::for_reading(&self.stderr) } else { PollFd::NONE },
                stdin.as_ref().map_or(PollFd::NONE, PollFd::for_writing),
                PollFd::for_reading(&self.wake_pipe.0),
                PollFd::for_reading(&self.process),
            ];
            poll::poll(&mut descriptors, is_throttled.then_some(POLL_INTERVAL))?;
            let [has_stdout, has_stderr, is_writable, was_woken, has_exited] =
                descriptors.map(|descriptor| descriptor.is_ready());
            if was_woken {
                read_chunk(&self.wake_pipe.0, &mut chunk);
            }
            if is_writable {
                lock(&self.stdin).flush();
            }
            if has_stderr {
                is_stderr_open = self.read_stderr(&mut chunk).is_some();
            }
            // A busy call may be waiting for a nested one, so reading continues slowly for that.
            let should_read = has_stdout || is_throttled && lock(&self.pending).has_waiter();
            // After the exit only the pipe's contents count: a grandchild may keep writing.
            let chunk_count = if has_exited { MAX_PIPE_CHUNKS } else { usize::from(should_read) };
            let mut is_stdout_open = true;
            for _ in 0..chunk_count {
                match read_chunk(stdout, &mut chunk) {
                    Some(bytes) => self.split_lines(bytes, &mut line)?,
                    None => is_stdout_open = false,
                }
            }
            if has_exited || !is_stdout_open {
                self.route_line(&line)?;
                return Err(self.describe_exit());
            }
        }
        Ok(())
    }

    /// Routes each complete line of `bytes`. `line` holds the incomplete one between calls.
    fn split_lines(&self, mut bytes: &[u8], line: &mut Vec<u8>) -> Result<()> {
        while bytes.read_until(b'\n', line)? > 0 {
            let is_complete = line.pop_if(|byte| *byte == b'\n').is_some();
            if line.len() > MAX_BUFFERED_BYTES {
                let limit = MAX_BUFFERED_BYTES >> 20;
                return Err(Error::new(format!("wrote a line of over {limit} MiB")));
            }
            if is_complete {
                self.route_line(&std::mem::take(line))?;
            }
        }
        Ok(())
    }

    fn route_line(&self, line: &[u8]) -> Result<()> {
        let text = line.trim_prefix("\u{feff}".as_bytes()).trim_ascii();
        document::check_program_output_size(text)?;
        match text.starts_with(b"{").then(|| document::parse_json_lossy(text)) {
            Some(Ok(Value::Object(message))) => self.route_message(message, text.len()),
            _ if text.is_empty() => {}
            _ => {
                let route = (self.protocol.route)(Err(line.trim_ascii_end()), &lock(&self.pending));
                if let Route::Fatal(error) = route {
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    /// Appends one chunk to the stderr tail. Returns its length, or `None` at end of file.
    fn read_stderr(&self, chunk: &mut [u8]) -> Option<usize> {
        let mut tail = lock(&self.stderr_tail);
        let bytes = read_chunk(&self.stderr, chunk)?;
        tail.push_bytes(bytes);
        Some(bytes.len())
    }

    fn append_stderr(&self, error: Error) -> Error {
        let mut chunk = vec![0; READ_CHUNK_BYTES];
        (0..MAX_PIPE_CHUNKS).all(|_| self.read_stderr(&mut chunk) > Some(0));
        let tail = lock(&self.stderr_tail).to_text();
        if tail.is_empty() {
            return error;
        }
        let message = format!("{}; its stderr: {tail}", error.message());
        error.hint().into_iter().fold(Error::with_kind(error.kind(), message), Error::with_hint)
    }

    /// Returns whether the child exits within the grace period that began at `started_at`.
    fn wait_for_exit(&self, started_at: Instant) -> bool {
        let mut exit = [PollFd::for_reading(&self.process)];
        loop {
            let timeout = EXIT_GRACE_PERIOD.saturating_sub(started_at.elapsed());
            if poll::poll(&mut exit, Some(timeout)).is_err()
                || exit[0].is_ready()
                || timeout.is_zero()
            {
                return exit[0].is_ready();
            }
        }
    }

    /// Reaps a child that has exited or closed its stdout, and returns the error that says so.
    fn describe_exit(&self) -> Error {
        if !self.wait_for_exit(Instant::now()) {
            self.process.terminate();
            return Error::new("closed its stdout");
        }
        let status = self.process.kill_after(Duration::ZERO);
        // A shell or `env` exits with one of these if it cannot execute its command.
        let hint = matches!(status.code(), Some(126 | 127))
            .then(|| process::get_start_hint(&self.program, self.is_sandboxed));
        let error = Error::new(process::describe_exit_status(status));
        hint.flatten().into_iter().fold(error, Error::with_hint)
    }
}

/// Returns the bytes of one non-blocking read, possibly none, or `None` at end of file.
fn read_chunk<'a>(mut pipe: &PipeReader, chunk: &'a mut [u8]) -> Option<&'a [u8]> {
    match pipe.read(chunk).map_err(|error| error.kind()) {
        Ok(byte_count @ 1..) => Some(&chunk[..byte_count]),
        Err(ErrorKind::WouldBlock | ErrorKind::Interrupted) => Some(&[]),
        _ => None,
    }
}
