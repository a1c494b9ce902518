//! `--protocol`: the events of one run as JSON lines on stdout.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::base::cancel::CancellationToken;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::event::{Event, NodeEvent, push_json_string};
use crate::lock;
use crate::service::plugin::Encoder;

/// Deltas that arrive within this time of the previous write are buffered for at most this long.
const FLUSH_INTERVAL: Duration = Duration::from_millis(5);
const MAX_BUFFERED_BYTES: usize = 32 << 10;

/// Writes frames in the order of their events. The first failure cancels the run.
pub struct FrameWriter(Arc<Mutex<FrameBuffer>>);

struct FrameBuffer {
    /// `None` selects heddle's own frames.
    encoder: Option<Encoder>,
    cancel: CancellationToken,
    pending_frames: String,
    flushed_at: Instant,
    is_flush_scheduled: bool,
    first_error: Option<Error>,
}

impl FrameWriter {
    pub fn new(encoder: Option<Encoder>, cancel: CancellationToken) -> Self {
        Self(Arc::new(Mutex::new(FrameBuffer {
            encoder,
            cancel,
            pending_frames: String::new(),
            flushed_at: Instant::now(),
            is_flush_scheduled: false,
            first_error: None,
        })))
    }

    pub fn write_event(&self, event: Event<'_>) {
        let mut buffer = lock(&self.0);
        if buffer.first_error.is_some() || !event.is_frame() {
            return;
        }
        let result = buffer.append_event(event);
        buffer.record_result(result);
        let can_defer = matches!(event, Event::Node(_, NodeEvent::Delta(_)))
            && buffer.pending_frames.len() < MAX_BUFFERED_BYTES
            && (buffer.is_flush_scheduled
                || buffer.flushed_at.elapsed() < FLUSH_INTERVAL && self.schedule_flush());
        buffer.is_flush_scheduled |= can_defer;
        if !can_defer {
            buffer.flush();
        }
    }

    /// Starts a thread that flushes after `FLUSH_INTERVAL`. Returns false if it cannot start.
    fn schedule_flush(&self) -> bool {
        let buffer = Arc::downgrade(&self.0);
        let flush_later = move || {
            thread::sleep(FLUSH_INTERVAL);
            if let Some(buffer) = buffer.upgrade() {
                let mut buffer = lock(&buffer);
                buffer.is_flush_scheduled = false;
                buffer.flush();
            }
        };
        thread::Builder::new().spawn(Box::new(flush_later) as Box<dyn FnOnce() + Send>).is_ok()
    }

    /// Writes the encoder's final frames, whatever the run's outcome. Fails if a frame was lost.
    pub fn finish(self) -> Result<()> {
        let mut buffer = lock(&self.0);
        if let (Some(encoder), None) = (buffer.encoder.take(), &buffer.first_error) {
            let result = encoder.finish().map(|frames| buffer.append_frames(&frames));
            buffer.record_result(result);
        }
        buffer.flush();
        buffer.first_error.clone().map_or(Ok(()), Err)
    }
}

impl FrameBuffer {
    fn append_event(&mut self, event: Event<'_>) -> Result<()> {
        if let Some(encoder) = &self.encoder {
            let Some((_, data)) = event.to_json() else { return Ok(()) };
            return encoder.encode_event(&data).map(|frames| self.append_frames(&frames));
        }
        if let Some((event_type, data)) = event.to_json_text() {
            let frames = &mut self.pending_frames;
            frames.push_str(r#"{"event":"#);
            push_json_string(frames, &event_type);
            frames.extend([r#","data":"#, &data, "}\n"]);
        }
        Ok(())
    }

    fn append_frames(&mut self, frames: &[Value]) {
        for frame in frames {
            self.pending_frames.extend([&frame.to_string(), "\n"]);
        }
    }

    fn flush(&mut self) {
        if !self.pending_frames.is_empty() {
            let result = super::print_stdout(&self.pending_frames);
            self.pending_frames.clear();
            self.flushed_at = Instant::now();
            self.record_result(result);
        }
    }

    fn record_result(&mut self, result: Result<()>) {
        let Err(error) = result else { return };
        let fatal_error = Error::with_kind(ErrorKind::Cancelled, error.to_string());
        self.cancel.cancel(if error.is_fatal() { error.clone() } else { fatal_error });
        self.first_error.get_or_insert(error);
    }
}
