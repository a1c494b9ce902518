//! The compressed lengths of the full chunks, stored in the extra field of an empty last member.
//!
//! They are not in the first member's header because they are known only at the end, and because
//! Python's `tarfile` fails on an extra field there in stream mode.

use super::member;
use crate::base::error::Result;
use crate::format::archive::ByteSource;

const SUBFIELD: [u8; 2] = *b"HD";
/// The number of lengths that fit in an extra field. Later chunks are not indexed.
const MAX_CHUNKS: usize = (u16::MAX as usize - 8) / 4;

/// Returns the member that lists `lengths`, or nothing if there are fewer than two.
pub fn encode_index(lengths: &[u32]) -> Vec<u8> {
    if lengths.len() < 2 {
        return Vec::new();
    }
    let lengths = &lengths[..lengths.len().min(MAX_CHUNKS)];
    let size = 4 * lengths.len() as u16 + 4;
    let mut bytes = member::encode_header(member::HAS_EXTRA).to_vec();
    bytes.extend([(size + 4).to_le_bytes(), SUBFIELD, size.to_le_bytes()].as_flattened());
    bytes.extend(lengths.iter().flat_map(|length| length.to_le_bytes()));
    // The count comes last, so that the list can be found from the end of the file.
    bytes.extend((lengths.len() as u32).to_le_bytes());
    bytes.extend(member::encode_trailer(0, 0));
    bytes
}

/// Returns the lengths in the index at the end of `source`, if any. They are untrusted hints.
pub fn read_index(source: &ByteSource) -> Result<Vec<u32>> {
    let trailer = member::encode_trailer(0, 0);
    let tail = read_tail(source, 4 + trailer.len())?;
    let count = match tail.split_first_chunk() {
        Some((count, rest)) if rest == trailer => u32::from_le_bytes(*count) as usize,
        _ => return Ok(Vec::new()),
    };
    if count > MAX_CHUNKS {
        return Ok(Vec::new());
    }
    let list = read_tail(source, 4 * count + tail.len())?;
    Ok(list.as_chunks().0.iter().take(count).map(|bytes| u32::from_le_bytes(*bytes)).collect())
}

/// Returns the last `size` bytes of `source`, or nothing if it is shorter.
fn read_tail(source: &ByteSource, size: usize) -> Result<Vec<u8>> {
    let Some(start) = source.size().checked_sub(size as u64) else { return Ok(Vec::new()) };
    let mut bytes = vec![0; size];
    source.read_at(start, &mut bytes).map(|()| bytes)
}
