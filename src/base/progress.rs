//! Reports how many bytes a long operation has processed.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::base::event::{Event, EventSink};

/// Emits [`Event::Progress`] for one operation, and a final event when dropped.
pub struct ProgressReporter<'a> {
    label: &'a str,
    total_bytes: Option<u64>,
    completed_bytes: AtomicU64,
    events: EventSink<'a>,
}

impl<'a> ProgressReporter<'a> {
    pub fn new(label: &'a str, total_bytes: Option<u64>, events: EventSink<'a>) -> Self {
        Self { label, total_bytes, completed_bytes: AtomicU64::new(0), events }
    }

    pub fn add_bytes(&self, byte_count: u64) {
        self.completed_bytes.fetch_add(byte_count, Relaxed);
        self.emit_event(self.total_bytes);
    }

    fn emit_event(&self, total_bytes: Option<u64>) {
        let (label, completed_bytes) = (self.label, self.completed_bytes.load(Relaxed));
        (self.events)(Event::Progress { label, completed_bytes, total_bytes });
    }
}

impl Drop for ProgressReporter<'_> {
    fn drop(&mut self) {
        self.emit_event(Some(self.completed_bytes.load(Relaxed)));
    }
}
