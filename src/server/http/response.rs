//! Writes responses: complete bodies, and streams of server-sent events.

use std::fmt::Write as _;
use std::io::Write;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use serde_json::Value;

use super::Request;
use crate::base::cancel::CancellationToken;
use crate::base::error::{Error, ErrorKind};
use crate::base::redact;
use crate::lock;

/// How long an event stream can be silent before it gets a comment, for clients' read timeouts.
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(3);

/// The output of one connection, which any thread can write. A failed write cancels
/// [`Self::cancel`], and later writes are ignored.
pub struct ResponseWriter {
    state: Mutex<WriterState>,
    cancel: CancellationToken,
}

struct WriterState {
    /// `None` after a failed write.
    sink: Option<Box<dyn Write + Send>>,
    /// The extra header lines of the current response.
    headers: String,
    /// The status of the current response, once its head has been written.
    status: Option<u16>,
    is_head_request: bool,
    is_http_1_0: bool,
    is_keep_alive: bool,
    /// When the open event stream was last written. `None` if there is none.
    stream_written_at: Option<Instant>,
}

impl ResponseWriter {
    pub fn new(sink: Box<dyn Write + Send>) -> Self {
        let state = WriterState {
            sink: Some(sink),
            headers: String::new(),
            status: None,
            is_head_request: false,
            is_http_1_0: false,
            is_keep_alive: false,
            stream_written_at: None,
        };
        Self { state: Mutex::new(state), cancel: CancellationToken::default().create_child() }
    }

    /// Returns the token of the connection's runs.
    pub fn cancel(&self) -> &CancellationToken {
        &self.cancel
    }

    /// Cancels the connection's runs because the client has disconnected.
    pub fn cancel_for_disconnect(&self) {
        self.cancel.cancel(Error::with_kind(ErrorKind::Cancelled, "the client disconnected"));
    }

    /// Prepares the response to `request`. `None` is a request that could not be parsed.
    pub(in crate::server) fn begin_response(&self, request: Option<&Request>) {
        let mut state = lock(&self.state);
        state.headers.clear();
        state.status = None;
        state.is_head_request = request.is_some_and(|request| request.method == "HEAD");
        state.is_http_1_0 = request.is_some_and(|request| request.is_http_1_0);
        state.is_keep_alive = request.is_some_and(Request::is_keep_alive);
    }

    /// Ends an open event stream. Returns the response's status, and whether the connection can
    /// take another request.
    pub(in crate::server) fn end_response(&self) -> (Option<u16>, bool) {
        let mut state = lock(&self.state);
        if state.stream_written_at.take().is_some() && !state.is_http_1_0 {
            self.write_bytes(&mut state, b"0\r\n\r\n");
        }
        let is_usable = state.status.is_some() && self.cancel.check_cancelled().is_ok();
        (state.status, state.is_keep_alive && is_usable)
    }

    /// Drops the sink, which tells the client that no more output follows.
    pub(in crate::server) fn shut_down(&self) {
        lock(&self.state).sink = None;
    }

    /// Makes the current response the last one of the connection.
    pub fn close_after_response(&self) {
        lock(&self.state).is_keep_alive = false;
    }

    /// Adds a header to the current response. `value` must contain no line break.
    pub fn add_header(&self, name: &str, value: &str) {
        lock(&self.state).headers.extend([name, ": ", value, "\r\n"]);
    }

    pub(in crate::server) fn send_continue(&self) {
        self.write_bytes(&mut lock(&self.state), b"HTTP/1.1 100 Continue\r\n\r\n");
    }

    /// Sends a complete response whose body is `value`, with secrets masked.
    pub fn send_json(&self, status: u16, mut value: Value) {
        redact::mask_json(&mut value);
        self.send_text(status, "application/json", &value.to_string());
    }

    /// Sends a complete response, unless a response has already begun. An empty `content_type`
    /// is omitted.
    pub fn send_text(&self, status: u16, content_type: &str, body: &str) {
        let mut state = lock(&self.state);
        let Some(mut message) = state.format_head(status, content_type) else { return };
        if status != 204 {
            let _ = write!(message, "content-length: {}\r\n", body.len());
        }
        message.extend(["\r\n", if state.is_head_request { "" } else { body }]);
        self.write_bytes(&mut state, message.as_bytes());
    }

    pub fn is_streaming(&self) -> bool {
        lock(&self.state).stream_written_at.is_some()
    }

    /// Sends the head of an event stream, unless a response has already begun.
    pub fn start_event_stream(&self) {
        let mut state = lock(&self.state);
        let Some(mut head) = state.format_head(200, "text/event-stream") else { return };
        head += "cache-control: no-cache, no-transform\r\nx-accel-buffering: no\r\n";
        head += if state.is_http_1_0 { "\r\n" } else { "transfer-encoding: chunked\r\n\r\n" };
        state.stream_written_at = Some(Instant::now());
        self.write_bytes(&mut state, head.as_bytes());
    }

    /// Sends an event whose data is `value`, with secrets masked. Starts the stream if necessary.
    pub fn send_json_event(&self, event_type: Option<&str>, mut value: Value) {
        redact::mask_json(&mut value);
        self.send_event(event_type, &value.to_string());
    }

    /// Sends an event, and starts the stream if necessary. `data` must contain no line break.
    pub fn send_event(&self, event_type: Option<&str>, data: &str) {
        self.start_event_stream();
        let mut event = String::with_capacity(data.len() + 40);
        if let Some(event_type) = event_type {
            // Plugins choose the names of their events.
            event.extend(["event: ", &event_type.replace(['\r', '\n'], " "), "\n"]);
        }
        event.extend(["data: ", data, "\n\n"]);
        self.write_chunk(&mut lock(&self.state), &event);
    }

    /// Sends a comment if an open stream has been silent. Does not wait for another writer. Call
    /// it only when the sink accepts a small write without blocking.
    pub(in crate::server) fn send_keep_alive_if_due(&self) {
        if let Ok(mut state) = self.state.try_lock()
            && state.stream_written_at.is_some_and(|time| time.elapsed() >= KEEP_ALIVE_INTERVAL)
        {
            self.write_chunk(&mut state, ": keep-alive\n\n");
        }
    }

    fn write_chunk(&self, state: &mut WriterState, text: &str) {
        let Some(written_at) = &mut state.stream_written_at else { return };
        *written_at = Instant::now();
        match state.is_http_1_0 {
            true => self.write_bytes(state, text.as_bytes()),
            false => self.write_bytes(state, format!("{:x}\r\n{text}\r\n", text.len()).as_bytes()),
        }
    }

    fn write_bytes(&self, state: &mut WriterState, bytes: &[u8]) {
        if state.sink.as_mut().is_some_and(|sink| sink.write_all(bytes).is_err()) {
            state.sink = None;
            self.cancel_for_disconnect();
        }
    }
}

impl WriterState {
    /// Returns the head without its framing header and final empty line, or `None` if the current
    /// response already has a head.
    fn format_head(&mut self, status: u16, content_type: &str) -> Option<String> {
        if self.status.is_some() {
            return None;
        }
        self.status = Some(status);
        let mut head = String::with_capacity(512);
        let _ = write!(head, "HTTP/1.1 {status} {}\r\n{}", get_reason_phrase(status), self.headers);
        if !content_type.is_empty() {
            head.extend(["content-type: ", content_type, "\r\n"]);
        }
        if !self.is_keep_alive {
            head += "connection: close\r\n";
        }
        Some(head)
    }
}

fn get_reason_phrase(status: u16) -> &'static str {
    match status {
        200 => "OK",
        201 => "Created",
        202 => "Accepted",
        204 => "No Content",
        400 => "Bad Request",
        401 => "Unauthorized",
        403 => "Forbidden",
        404 => "Not Found",
        405 => "Method Not Allowed",
        408 => "Request Timeout",
        409 => "Conflict",
        413 => "Content Too Large",
        422 => "Unprocessable Content",
        429 => "Too Many Requests",
        431 => "Request Header Fields Too Large",
        503 => "Service Unavailable",
        504 => "Gateway Timeout",
        _ => "Error",
    }
}
