//! Reads any gzip stream sequentially, and indexed chunks in parallel.
//!
//! The index never changes the output. A chunk is used only if it provably equals the result of
//! sequential decoding. From the first chunk that does not, decoding is sequential.

use std::io::{self, BufRead, Read};

use miniz_oxide::inflate::TINFLStatus;
use miniz_oxide::inflate::core::inflate_flags::{
    TINFL_FLAG_HAS_MORE_INPUT, TINFL_FLAG_STOP_ON_BLOCK_BOUNDARY,
    TINFL_FLAG_USING_NON_WRAPPING_OUTPUT_BUF,
};
use miniz_oxide::inflate::core::{DecompressorOxide, decompress};

use super::pool::{Chunk, Pool};
use super::{CHUNK_BYTES, WINDOW_BYTES, index, member};
use crate::base::cancel;
use crate::base::error::{Error, Result};
use crate::format::archive::byte_source::{read_buffered, set_length};
use crate::format::archive::{
    ByteSource, ByteSourceReader, UnpackLimits, check_archive_size, corrupt_archive_error,
    update_crc32,
};

/// Only a non-wrapping output buffer rejects a back-reference to bytes before its start.
const FLAGS: u32 = TINFL_FLAG_HAS_MORE_INPUT
    | TINFL_FLAG_USING_NON_WRAPPING_OUTPUT_BUF
    | TINFL_FLAG_STOP_ON_BLOCK_BOUNDARY;

/// The size of the output buffer for sequential decoding, small enough for the CPU cache.
const BUFFER_BYTES: usize = WINDOW_BYTES + (64 << 10);

/// Even an empty block costs microseconds. To bound the time for a stream of empty blocks, each
/// block beyond `FREE_BLOCKS` requires `BYTES_PER_BLOCK` bytes of output.
const FREE_BLOCKS: u64 = 1 << 21;
const BYTES_PER_BLOCK: usize = 128;

/// A position in the first member from which decoding needs no earlier data.
#[derive(Clone, Copy, Debug)]
pub struct SeekPoint {
    /// The offset in the uncompressed stream.
    pub position: u64,
    input: u64,
    crc: u32,
}

pub struct Inflater {
    input: ByteSourceReader,
    limits: UnpackLimits,
    chunks: Option<IndexedChunks>,
    seek_points: Vec<SeekPoint>,
    /// `None` once the last member has been checked.
    state: Option<Box<DecompressorOxide>>,
    member_ended: bool,
    /// History up to `consumed`, then unread output up to `filled`.
    buffer: Vec<u8>,
    consumed: usize,
    filled: usize,
    crc: u32,
    member_start: u64,
    produced: u64,
    blocks: u64,
}

impl Inflater {
    pub fn open(source: &ByteSource, limits: UnpackLimits) -> Result<Self> {
        check_archive_size(source.size(), limits.max_bytes)?;
        let mut input = source.create_reader();
        member::read_first_header(&mut input)?;
        let start = SeekPoint { position: 0, input: input.position(), crc: 0 };
        let chunks = IndexedChunks::from_index(index::read_index(source)?, start.input);
        Ok(Self { chunks, ..Self::from_seek_point(input, start, limits) })
    }

    /// Returns a sequential decoder that starts at a `seek_point` from an earlier pass.
    pub fn resume(source: &ByteSource, seek_point: SeekPoint, limits: UnpackLimits) -> Self {
        let mut input = source.create_reader();
        input.seek_to(seek_point.input);
        Self::from_seek_point(input, seek_point, limits)
    }

    fn from_seek_point(
        input: ByteSourceReader,
        seek_point: SeekPoint,
        limits: UnpackLimits,
    ) -> Self {
        Self {
            input,
            limits,
            chunks: None,
            seek_points: vec![seek_point],
            state: Some(Box::default()),
            member_ended: false,
            buffer: vec![0; BUFFER_BYTES],
            consumed: 0,
            filled: 0,
            crc: seek_point.crc,
            member_start: 0,
            produced: seek_point.position,
            blocks: 0,
        }
    }

    /// Returns the offset of the next byte in the uncompressed stream.
    pub fn position(&self) -> u64 {
        self.produced - (self.filled - self.consumed) as u64
    }

    /// Returns the seek points that have been passed, in order.
    pub fn into_seek_points(self) -> Vec<SeekPoint> {
        self.seek_points
    }

    /// Decodes one chunk, block or member boundary, which may produce no output.
    fn inflate_step(&mut self) -> Result<()> {
        cancel::check_interrupted()?;
        if self.member_ended {
            return self.start_next_member();
        }
        if !self.take_indexed_chunk()? {
            self.inflate_block()?;
        }
        let new_output = &self.buffer[self.consumed..self.filled];
        self.crc = update_crc32(self.crc, new_output);
        self.produced += new_output.len() as u64;
        self.limits.check_tar_size(self.produced)
    }

    fn take_indexed_chunk(&mut self) -> Result<bool> {
        let Some(chunks) = &mut self.chunks else { return Ok(false) };
        let Some(length) = chunks.take_next(self.input.source(), &mut self.buffer)? else {
            // The last chunk stays in the buffer, as history for the blocks that follow.
            self.chunks = None;
            return Ok(false);
        };
        let input = self.input.position();
        self.seek_points.push(SeekPoint { position: self.produced, input, crc: self.crc });
        self.input.seek_to(input + length);
        (self.consumed, self.filled) = (0, CHUNK_BYTES);
        Ok(true)
    }

    fn inflate_block(&mut self) -> Result<()> {
        let Some(state) = &mut self.state else { return Ok(()) };
        if self.filled == self.buffer.len() {
            self.buffer.copy_within(self.filled - WINDOW_BYTES.., 0);
            (self.consumed, self.filled) = (WINDOW_BYTES, WINDOW_BYTES);
        }
        let input = self.input.fill_buf()?;
        let is_at_end = input.is_empty();
        let (status, read, written) =
            decompress(state, input, &mut self.buffer, self.filled, FLAGS);
        self.input.consume(read);
        self.filled += written;
        match status {
            TINFLStatus::NeedsMoreInput if is_at_end => return Err(member::truncated_error()),
            TINFLStatus::NeedsMoreInput | TINFLStatus::HasMoreOutput => return Ok(()),
            TINFLStatus::Done => self.member_ended = true,
            TINFLStatus::BlockBoundary => {}
            _ => return Err(corrupt_archive_error("its compressed data is not valid")),
        }
        self.blocks += 1;
        if self.blocks > FREE_BLOCKS + self.produced / BYTES_PER_BLOCK as u64 {
            return Err(corrupt_archive_error("it contains millions of empty gzip blocks"));
        }
        Ok(())
    }

    fn start_next_member(&mut self) -> Result<()> {
        member::read_trailer(&mut self.input, self.crc, self.produced - self.member_start)?;
        if !member::read_next_header(&mut self.input)? {
            self.state = None;
        }
        self.state.iter_mut().for_each(|state| state.init());
        (self.consumed, self.filled, self.crc) = (0, 0, 0);
        (self.member_start, self.member_ended) = (self.produced, false);
        Ok(())
    }
}

impl BufRead for Inflater {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.consumed == self.filled && self.state.is_some() {
            self.inflate_step()?;
        }
        Ok(&self.buffer[self.consumed..self.filled])
    }

    fn consume(&mut self, count: usize) {
        self.consumed += count;
    }
}

impl Read for Inflater {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        read_buffered(self, buffer)
    }
}

/// The chunks that an index lists, inflated ahead of the reader.
struct IndexedChunks {
    pool: Pool,
    lengths: std::vec::IntoIter<u32>,
    /// The offset of the first chunk that has not been submitted.
    offset: u64,
    spare: Option<Chunk>,
}

impl IndexedChunks {
    fn from_index(mut lengths: Vec<u32>, offset: u64) -> Option<Self> {
        let is_plausible = |length: &&u32| **length as usize <= CHUNK_BYTES + 1024;
        lengths.truncate(lengths.iter().take_while(is_plausible).count());
        (!lengths.is_empty()).then(|| {
            let mut pool = Pool::new(inflate_chunk);
            pool.start_threads();
            Self { pool, lengths: lengths.into_iter(), offset, spare: None }
        })
    }

    /// Swaps the next chunk into `buffer` and returns its compressed length. Returns `None` once
    /// the index is exhausted or turns out to be incorrect.
    fn take_next(&mut self, source: &ByteSource, buffer: &mut Vec<u8>) -> Result<Option<u64>> {
        while self.pool.has_capacity()
            && let Some(length) = self.lengths.next()
            && let Some(slice) = source.get_slice(self.offset, length.into())
        {
            let mut chunk = self.spare.take().unwrap_or_default();
            set_length(&mut chunk.compressed, length as usize);
            slice.read_at(0, &mut chunk.compressed)?;
            self.offset += slice.size();
            self.pool.submit_chunk(chunk);
        }
        let Some(Ok(mut chunk)) = self.pool.take_oldest() else { return Ok(None) };
        std::mem::swap(buffer, &mut chunk.uncompressed);
        Ok(Some(self.spare.insert(chunk).compressed.len() as u64))
    }
}

/// Inflates a chunk. Fails unless it references no earlier data, has exactly `CHUNK_BYTES` of
/// output, and ends at a block boundary that is also a byte boundary.
fn inflate_chunk(Chunk { uncompressed, compressed, .. }: &mut Chunk) -> Result<()> {
    // One extra byte distinguishes a full chunk from one that is too long.
    set_length(uncompressed, CHUNK_BYTES + 1);
    let mut state = DecompressorOxide::new();
    let (mut input, mut filled) = (&compressed[..], 0);
    for _ in 0..CHUNK_BYTES / BYTES_PER_BLOCK {
        let (status, read, written) = decompress(&mut state, input, uncompressed, filled, FLAGS);
        (input, filled) = (&input[read..], filled + written);
        match state.block_boundary_state().filter(|_| status == TINFLStatus::BlockBoundary) {
            Some(_) if !input.is_empty() => {}
            Some(boundary) if boundary.num_bits == 0 && filled == CHUNK_BYTES => return Ok(()),
            _ => break,
        }
    }
    Err(Error::new("the chunk index is incorrect"))
}
