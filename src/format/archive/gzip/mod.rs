//! Gzip in independent chunks, so that they can be compressed and inflated in parallel.
//!
//! The chunks have a fixed size and form one ordinary member. An empty second member lists their
//! compressed lengths. The result is standard gzip, and the reader accepts any gzip stream.

mod compressibility;
mod deflate;
mod index;
mod inflate;
mod member;
mod pool;

pub(super) use deflate::Deflater;
pub(super) use inflate::{Inflater, SeekPoint};

/// The first bytes of every gzip file.
pub const MAGIC: [u8; 2] = [0x1f, 0x8b];

/// The uncompressed size of every chunk but the last. Changing it changes the digest of bundles.
const CHUNK_BYTES: usize = 512 << 10;

/// The maximum distance of a deflate back-reference.
const WINDOW_BYTES: usize = 32 << 10;
