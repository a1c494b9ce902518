//! Non-blocking writes to a child's stdin.

use std::collections::VecDeque;
use std::io::{ErrorKind, PipeWriter, Write};
use std::sync::Arc;
use std::time::Instant;

use super::MAX_BUFFERED_BYTES;
use crate::base::error::{Error, Result};
use crate::base::json::Object;

/// The capacity that the buffer keeps while it is empty.
const IDLE_CAPACITY: usize = 64 << 10;

/// A non-blocking pipe, and the bytes that did not fit in it.
pub struct StdinWriter {
    /// `None` once it is closed.
    pipe: Option<Arc<PipeWriter>>,
    buffer: VecDeque<u8>,
    /// An upper bound on the bytes in `buffer` that respond to the child's own requests.
    buffered_response_bytes: usize,
    closed_at: Option<Instant>,
}

impl StdinWriter {
    pub fn new(pipe: PipeWriter) -> Self {
        let pipe = Some(pipe.into());
        Self { pipe, buffer: VecDeque::new(), buffered_response_bytes: 0, closed_at: None }
    }

    /// Returns the pipe if buffered bytes are waiting for it to become writable.
    pub fn get_blocked_pipe(&self) -> Option<Arc<PipeWriter>> {
        self.pipe.clone().filter(|_| !self.buffer.is_empty())
    }

    /// Writes `message` as one line, and buffers what does not fit. Fails if the child has left
    /// too many responses unread, since it can cause any number of those.
    pub fn write_message(&mut self, message: &Object) -> Result<()> {
        if self.closed_at.is_some() {
            return Ok(());
        }
        let previous_length = self.buffer.len();
        self.buffered_response_bytes = self.buffered_response_bytes.min(previous_length);
        if self.buffered_response_bytes > MAX_BUFFERED_BYTES {
            let limit = MAX_BUFFERED_BYTES >> 20;
            return Err(Error::new(format!(
                "left {limit} MiB of responses to its requests unread"
            )));
        }
        // Serializing JSON values into memory cannot fail.
        drop(serde_json::to_writer(&mut self.buffer, message));
        self.buffer.push_back(b'\n');
        if !message.contains_key("method") {
            self.buffered_response_bytes += self.buffer.len() - previous_length;
        }
        self.flush();
        Ok(())
    }

    /// Writes as much of the buffer as the pipe accepts.
    pub fn flush(&mut self) {
        while let Some(mut pipe) = self.pipe.as_deref().filter(|_| !self.buffer.is_empty()) {
            match pipe.write(self.buffer.as_slices().0).map_err(|error| error.kind()) {
                Ok(byte_count) => drop(self.buffer.drain(..byte_count)),
                Err(ErrorKind::WouldBlock | ErrorKind::Interrupted) => return,
                // The child has closed its stdin. Its exit status or a timeout reports the failure.
                Err(_) => self.pipe = None,
            }
        }
        self.buffer.clear();
        self.buffer.shrink_to(IDLE_CAPACITY);
        self.pipe.take_if(|_| self.closed_at.is_some());
    }

    /// Closes the pipe once the buffer is written. Returns the time of the first call.
    pub fn close(&mut self) -> Instant {
        let closed_at = *self.closed_at.get_or_insert_with(Instant::now);
        self.flush();
        closed_at
    }
}
