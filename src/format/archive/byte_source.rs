//! Random access to the bytes of a bundle, optionally pinned to a digest.

use std::fs::File;
use std::io::{self, BufRead, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use super::{Digest, Sha256};
use crate::base::cancel;
use crate::base::error::{Error, Result};

const BUFFER_BYTES: u64 = 128 << 10;
const MIN_BLOCK_BYTES: u64 = 16 << 10;
/// The block size grows with the file, so that the hash states take at most 1 MiB.
const MAX_BLOCKS: u64 = 8192;

/// A byte range of an open file or of a buffer. Clones share the file.
#[derive(Clone)]
pub struct ByteSource {
    backing: Arc<Backing>,
    start: u64,
    size: u64,
}

enum Backing {
    Bytes(Vec<u8>),
    File(File),
    Pinned(PinnedSource),
}

/// A source whose blocks are checked against the SHA-256 states of an earlier pass.
struct PinnedSource {
    source: ByteSource,
    block_size: u64,
    /// The hash state before the first block and after each block.
    states: Vec<Sha256>,
    /// The index and the content of the block that was checked last.
    last_block: Mutex<(Option<u64>, Vec<u8>)>,
}

impl ByteSource {
    /// Returns all of `file`, which must be seekable.
    pub fn from_file(file: File) -> Result<Self> {
        let size = file.metadata()?.len();
        Ok(Self::from_backing(Backing::File(file), size))
    }

    pub fn from_bytes(bytes: Vec<u8>) -> Self {
        let size = bytes.len() as u64;
        Self::from_backing(Backing::Bytes(bytes), size)
    }

    fn from_backing(backing: Backing, size: u64) -> Self {
        Self { backing: Arc::new(backing), start: 0, size }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// Returns the `size` bytes from `start`, or `None` if they are out of range.
    pub fn get_slice(&self, start: u64, size: u64) -> Option<Self> {
        (start.checked_add(size)? <= self.size).then(|| Self {
            backing: Arc::clone(&self.backing),
            start: self.start + start,
            size,
        })
    }

    /// Returns the underlying file, unless this source is in memory or pinned.
    pub fn as_file(&self) -> Option<&File> {
        match &*self.backing {
            Backing::File(file) => Some(file),
            _ => None,
        }
    }

    /// Fills `buffer` from `offset`. Fails if the range is out of bounds or the file has changed.
    pub fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let slice = self.get_slice(offset, buffer.len() as u64);
        let start = slice.ok_or_else(|| Error::new("the file is truncated"))?.start;
        match &*self.backing {
            Backing::Bytes(bytes) => {
                buffer.copy_from_slice(&bytes[start as usize..][..buffer.len()]);
                Ok(())
            }
            Backing::File(file) => file.read_exact_at(buffer, start).map_err(|error| {
                if error.kind() == io::ErrorKind::UnexpectedEof {
                    file_changed_error()
                } else {
                    error.into()
                }
            }),
            Backing::Pinned(pinned_source) => pinned_source.read_at(start, buffer),
        }
    }

    /// Writes all of this source to `output`, within the kernel if the source is an unpinned file.
    pub fn copy_to(&self, output: &mut File) -> Result<()> {
        const CHUNK_BYTES: u64 = 64 << 20;
        let mut reader = self.create_reader();
        self.as_file().map(|mut file| file.seek(SeekFrom::Start(self.start))).transpose()?;
        for offset in (0..self.size).step_by(CHUNK_BYTES as usize) {
            cancel::check_interrupted()?;
            let length = CHUNK_BYTES.min(self.size - offset);
            let copied_length = match self.as_file() {
                Some(file) => io::copy(&mut file.take(length), output)?,
                None => io::copy(&mut reader.by_ref().take(length), output)?,
            };
            if copied_length != length {
                return Err(file_changed_error());
            }
        }
        Ok(())
    }

    pub fn create_reader(&self) -> ByteSourceReader {
        ByteSourceReader { source: self.clone(), buffer: Vec::new(), consumed: 0, next_offset: 0 }
    }

    /// Returns a source that yields exactly the current bytes or fails, even if the file changes
    /// later, and their SHA-256. Read only that source after checking a digest or a signature.
    pub fn hash_and_pin(&self) -> Result<(Self, Digest)> {
        let block_size = (self.size / MAX_BLOCKS).next_power_of_two().max(MIN_BLOCK_BYTES);
        let mut hash = Sha256::default();
        let mut states = vec![hash.clone()];
        let mut buffer = vec![0; self.size.min(block_size.max(BUFFER_BYTES)) as usize];
        for offset in (0..self.size).step_by(buffer.len().max(1)) {
            cancel::check_interrupted()?;
            buffer.truncate((self.size - offset).min(buffer.len() as u64) as usize);
            self.read_at(offset, &mut buffer)?;
            for bytes in buffer.chunks(block_size as usize) {
                hash.update(bytes);
                states.push(hash.clone());
            }
        }
        let pinned_source =
            PinnedSource { source: self.clone(), block_size, states, last_block: Mutex::default() };
        Ok((Self::from_backing(Backing::Pinned(pinned_source), self.size), hash.finish()))
    }
}

impl PinnedSource {
    fn read_at(&self, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        let (checked_index, block) = &mut *crate::lock(&self.last_block);
        while !buffer.is_empty() {
            let index = offset / self.block_size;
            let start = index * self.block_size;
            if checked_index.take() != Some(index) {
                set_length(block, self.block_size.min(self.source.size - start) as usize);
                self.source.read_at(start, block)?;
                let mut hash = self.states[index as usize].clone();
                hash.update(block);
                if hash != self.states[index as usize + 1] {
                    return Err(file_changed_error());
                }
            }
            *checked_index = Some(index);
            offset += io::Write::write(&mut buffer, &block[(offset - start) as usize..])? as u64;
        }
        Ok(())
    }
}

fn file_changed_error() -> Error {
    Error::new("the file changed while it was being read")
}

/// Reads a [`ByteSource`] sequentially.
pub struct ByteSourceReader {
    source: ByteSource,
    buffer: Vec<u8>,
    consumed: usize,
    /// The offset that follows the buffer.
    next_offset: u64,
}

impl ByteSourceReader {
    pub(super) fn source(&self) -> &ByteSource {
        &self.source
    }

    pub(super) fn position(&self) -> u64 {
        self.next_offset - (self.buffer.len() - self.consumed) as u64
    }

    pub(super) fn seek_to(&mut self, position: u64) {
        (self.consumed, self.next_offset) = (self.buffer.len(), position);
    }
}

impl BufRead for ByteSourceReader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.consumed == self.buffer.len() && self.next_offset < self.source.size {
            cancel::check_interrupted()?;
            // The buffer is moved out, so that a failed read leaves no unverified bytes in it.
            let mut buffer = std::mem::take(&mut self.buffer);
            self.consumed = 0;
            set_length(&mut buffer, BUFFER_BYTES.min(self.source.size - self.next_offset) as usize);
            self.source.read_at(self.next_offset, &mut buffer)?;
            self.next_offset += buffer.len() as u64;
            self.buffer = buffer;
        }
        Ok(&self.buffer[self.consumed..])
    }

    fn consume(&mut self, count: usize) {
        self.consumed += count;
    }
}

impl Read for ByteSourceReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        read_buffered(self, buffer)
    }
}

/// Implements `Read::read` for a `BufRead`.
pub(super) fn read_buffered(source: &mut dyn BufRead, buffer: &mut [u8]) -> io::Result<usize> {
    let count = source.fill_buf()?.read(buffer)?;
    source.consume(count);
    Ok(count)
}

/// Passes the rest of `source` to `consume_chunk` without copying it.
pub(super) fn for_each_chunk(
    source: &mut dyn BufRead,
    consume_chunk: &mut dyn FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    loop {
        let bytes = source.fill_buf()?;
        let count = bytes.len();
        if count == 0 {
            return Ok(());
        }
        consume_chunk(bytes)?;
        source.consume(count);
    }
}

/// Truncates or zero-extends `bytes`. `Vec::resize` is a per-byte loop in a size-optimized build.
pub(super) fn set_length(bytes: &mut Vec<u8>, length: usize) {
    bytes.truncate(length);
    bytes.reserve_exact(length - bytes.len());
    while bytes.len() < length {
        bytes.extend_from_slice(&[0; 1024][..(length - bytes.len()).min(1024)]);
    }
}

pub(super) fn is_all_zero(bytes: &[u8]) -> bool {
    // Comparing each byte with its successor uses the C library's vectorized memcmp.
    bytes.split_first().is_none_or(|(first, rest)| *first == 0 && *rest == bytes[..rest.len()])
}
