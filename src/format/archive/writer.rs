//! Writes an archive.

use std::io::{Read, Write};

use super::gzip::Deflater;
use super::header::{self, BLOCK_BYTES, Header};
use super::{ArchivePath, Entry, pax};
use crate::base::error::{Context, Error, Result};

/// Files of at least this size are compressed only where that saves much, because deflate is far
/// slower than a disk and gains little on model weights.
const LARGE_FILE_BYTES: u64 = 64 << 20;

/// Writes entries in the order given. The archive is valid if a [`super::Listing`] accepts them.
/// Write errors are returned without context.
pub struct Writer<'a> {
    output: &'a mut dyn Write,
    gzip: Deflater,
}

impl<'a> Writer<'a> {
    /// Writes the gzip header. `output` needs no buffering.
    pub fn new(output: &'a mut dyn Write) -> Result<Self> {
        let gzip = Deflater::new(output)?;
        Ok(Self { output, gzip })
    }

    pub fn append_directory(&mut self, path: &ArchivePath) -> Result<()> {
        self.write_header(Entry::new_directory(path.clone()))
    }

    /// Appends a file. Fails unless `contents` yields exactly `size` bytes.
    pub fn append_file(
        &mut self,
        path: &ArchivePath,
        size: u64,
        executable: bool,
        contents: &mut dyn Read,
    ) -> Result<()> {
        self.write_header(Entry::new_file(path.clone(), size, executable))?;
        let subject = || format!("cannot pack {}", crate::base::text::format_quoted_list([path]));
        // Reading one extra byte detects a file that has grown.
        let mut contents = contents.take(size.saturating_add(1));
        self.gzip.prefers_speed = size >= LARGE_FILE_BYTES;
        while self.gzip.read_from(&mut contents).context(subject)? > 0 {
            self.gzip.submit_full_chunk(self.output)?;
        }
        self.gzip.prefers_speed = false;
        if contents.limit() != 1 {
            return Err(
                Error::new("its size changed while it was being read").with_context(subject())
            );
        }
        self.write_padding(size)
    }

    /// Writes the end blocks, the gzip trailer and the chunk index.
    pub fn finish(mut self) -> Result<()> {
        self.write(&[0; 2 * BLOCK_BYTES])?;
        self.gzip.finish(self.output)?;
        Ok(self.output.flush()?)
    }

    fn write_header(&mut self, entry: Entry) -> Result<()> {
        let name = entry.format_tar_name();
        let type_flag = if entry.is_directory { header::DIRECTORY } else { header::FILE };
        let (mode, size) = (entry.mode(), entry.size);
        if let Some(header) = Header::new(&name, type_flag, mode, size) {
            return self.write(&header.0);
        }
        let record = pax::format_record("path", &name);
        let length = record.len() as u64;
        self.write(&Header::with_truncated_name("PaxHeader", header::PAX, 0o644, length).0)?;
        self.write(record.as_bytes())?;
        self.write_padding(length)?;
        self.write(&Header::with_truncated_name(&name, type_flag, mode, size).0)
    }

    fn write_padding(&mut self, size: u64) -> Result<()> {
        self.write(&[0; BLOCK_BYTES][..header::get_padding_length(size)])
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.gzip.write(bytes, self.output)
    }
}
