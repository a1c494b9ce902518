//! A request body that is streamed from a file instead of held in memory.

use std::io::BufRead;

use crate::base::error::Result;
use crate::base::event::EventSink;
use crate::base::progress::ProgressReporter;
use crate::format::archive::ByteSource;

#[derive(Clone, Copy)]
pub struct Upload<'a> {
    pub source: &'a ByteSource,
    /// Receives the progress.
    pub events: EventSink<'a>,
}

impl Upload<'_> {
    /// Passes each chunk to `write`, until the end or until it returns false because the peer has
    /// closed the connection. Fails if `write` fails or the source cannot be read.
    pub(super) fn write_chunks(&self, write: &mut dyn FnMut(&[u8]) -> Result<bool>) -> Result<()> {
        let progress = ProgressReporter::new("Uploading", Some(self.source.size()), self.events);
        let mut reader = self.source.create_reader();
        loop {
            let chunk = reader.fill_buf()?;
            let byte_count = chunk.len();
            if byte_count == 0 || !write(chunk)? {
                return Ok(());
            }
            reader.consume(byte_count);
            progress.add_bytes(byte_count as u64);
        }
    }
}
