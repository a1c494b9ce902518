//! Writes gzip. The output depends only on the input, not on the number of threads.

use std::io::{Read, Write};

use miniz_oxide::deflate::core::deflate_flags::TDEFL_GREEDY_PARSING_FLAG;
use miniz_oxide::deflate::core::{CompressorOxide, TDEFLFlush, TDEFLStatus, compress};

use super::compressibility::{Compressibility, Sampler};
use super::pool::{Chunk, Pool};
use super::{CHUNK_BYTES, WINDOW_BYTES, index, member};
use crate::base::cancel;
use crate::base::error::Result;
use crate::format::archive::byte_source::set_length;
use crate::format::archive::update_crc32;

/// The number of hash chain probes per match, with lazy matching. This is the smallest value that
/// keeps text within 5% of gzip's size.
const PROBES: u32 = 15;
/// Selects the compressor's fast path, which takes a third of the time.
const FAST_FLAGS: u32 = 1 | TDEFL_GREEDY_PARSING_FLAG;
/// How much of a chunk is compressed as a trial under [`Deflater::prefers_speed`].
const TRIAL_BYTES: usize = 4 << 10;

pub struct Deflater {
    pool: Pool,
    /// Whether to store each chunk whose trial sample shrinks by less than a third.
    pub prefers_speed: bool,
    /// The current chunk, whose first `filled` bytes are valid.
    chunk: Chunk,
    filled: usize,
    crc: u32,
    length: u64,
    compressed_lengths: Vec<u32>,
}

impl Deflater {
    pub fn new(output: &mut dyn Write) -> Result<Self> {
        output.write_all(&member::encode_header(0))?;
        let (pool, chunk) = (Pool::new(deflate_chunk), allocate_chunk());
        Ok(Self {
            pool,
            prefers_speed: false,
            chunk,
            filled: 0,
            crc: 0,
            length: 0,
            compressed_lengths: Vec::new(),
        })
    }

    /// Reads once from `source` into the current chunk. Call [`Self::submit_full_chunk`] next.
    pub fn read_from(&mut self, source: &mut dyn Read) -> std::io::Result<usize> {
        let count = source.read(&mut self.chunk.uncompressed[self.filled..])?;
        self.filled += count;
        Ok(count)
    }

    pub fn write(&mut self, mut bytes: &[u8], output: &mut dyn Write) -> Result<()> {
        while self.read_from(&mut bytes)? > 0 {
            self.submit_full_chunk(output)?;
        }
        Ok(())
    }

    /// Submits the current chunk if it is full, and writes the oldest one if the pool is full.
    pub fn submit_full_chunk(&mut self, output: &mut dyn Write) -> Result<()> {
        cancel::check_interrupted()?;
        if self.filled < CHUNK_BYTES {
            return Ok(());
        }
        if self.length == 0 {
            self.pool.start_threads();
        }
        self.submit_chunk();
        let recycled_chunk =
            if self.pool.has_capacity() { None } else { self.write_oldest(output)? };
        self.chunk = recycled_chunk.unwrap_or_else(allocate_chunk);
        Ok(())
    }

    pub fn finish(mut self, output: &mut dyn Write) -> Result<()> {
        self.chunk.uncompressed.truncate(self.filled);
        self.submit_chunk();
        while self.write_oldest(output)?.is_some() {}
        output.write_all(&member::encode_trailer(self.crc, self.length))?;
        Ok(output.write_all(&index::encode_index(&self.compressed_lengths))?)
    }

    fn submit_chunk(&mut self) {
        let chunk = Chunk { prefers_speed: self.prefers_speed, ..std::mem::take(&mut self.chunk) };
        self.crc = update_crc32(self.crc, &chunk.uncompressed);
        self.length += std::mem::take(&mut self.filled) as u64;
        self.pool.submit_chunk(chunk);
    }

    fn write_oldest(&mut self, output: &mut dyn Write) -> Result<Option<Chunk>> {
        let Some(chunk) = self.pool.take_oldest().transpose()? else { return Ok(None) };
        output.write_all(&chunk.compressed)?;
        if chunk.uncompressed.len() == CHUNK_BYTES {
            self.compressed_lengths.push(chunk.compressed.len() as u32);
        }
        Ok(Some(chunk))
    }
}

fn allocate_chunk() -> Chunk {
    // The extra capacity is for the headers of stored blocks, so that the buffer never grows.
    let compressed = Vec::with_capacity(CHUNK_BYTES + 1024);
    Chunk { uncompressed: vec![0; CHUNK_BYTES], compressed, prefers_speed: false }
}

/// Compresses a chunk into blocks that reference no earlier data and end on a byte boundary.
fn deflate_chunk(Chunk { uncompressed, compressed, prefers_speed }: &mut Chunk) -> Result<()> {
    compressed.clear();
    if *prefers_speed {
        let sample = &uncompressed[..TRIAL_BYTES];
        let has_shrunk =
            deflate_run(sample, FAST_FLAGS, compressed) && compressed.len() < TRIAL_BYTES * 2 / 3;
        compressed.clear();
        if !has_shrunk {
            store_run(uncompressed, compressed);
            return Ok(());
        }
    }
    let mut sampler = Sampler::new();
    let estimates: Vec<Compressibility> = uncompressed
        .chunks(WINDOW_BYTES)
        .map(|window| sampler.estimate_compressibility(window))
        .collect();
    let mut rest = &uncompressed[..];
    for group in estimates.chunk_by(PartialEq::eq) {
        let (run, after) = rest.split_at(rest.len().min(group.len() * WINDOW_BYTES));
        let flags = if group[0] == Compressibility::High { PROBES } else { FAST_FLAGS };
        if group[0] == Compressibility::None || !deflate_run(run, flags, compressed) {
            store_run(run, compressed);
        }
        rest = after;
    }
    Ok(())
}

/// Appends the deflated `run` to `compressed` and returns true, if that saves at least 3%.
fn deflate_run(run: &[u8], flags: u32, compressed: &mut Vec<u8>) -> bool {
    let start = compressed.len();
    // A smaller saving does not justify inflating on every read.
    let max_length = run.len() - run.len() / 32;
    set_length(compressed, start + max_length);
    let (mut compressor, output) = (CompressorOxide::new(flags), &mut compressed[start..]);
    // If it were inlined here, the compressor would be optimized for size like this crate.
    let compress: fn(&mut _, &_, &mut _, _) -> _ = std::hint::black_box(compress);
    let (status, consumed, written) = compress(&mut compressor, run, output, TDEFLFlush::Sync);
    // Output that fills the buffer may be incomplete.
    let is_smaller = status == TDEFLStatus::Okay && consumed == run.len() && written < max_length;
    compressed.truncate(if is_smaller { start + written } else { start });
    is_smaller
}

fn store_run(run: &[u8], compressed: &mut Vec<u8>) {
    for block in run.chunks(u16::MAX.into()) {
        let length = block.len() as u16;
        compressed.push(0);
        compressed.extend([length.to_le_bytes(), (!length).to_le_bytes()].as_flattened());
        compressed.extend_from_slice(block);
    }
}
