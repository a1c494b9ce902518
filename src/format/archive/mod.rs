//! The container of a bundle: gzip around ustar, streamed in both directions.
//!
//! `docs/reference/bundle-format.md` describes the encoding. This module does not interpret entries.

mod byte_source;
mod crc32;
mod extract;
mod gzip;
mod header;
mod limits;
mod listing;
mod path;
mod pax;
mod reader;
mod sha256;
mod writer;

pub use byte_source::{ByteSource, ByteSourceReader};
pub use crc32::update_crc32;
pub use extract::unpack_entry;
pub use gzip::MAGIC;
pub use limits::{UnpackLimits, check_archive_size};
pub use listing::{Entry, Listing};
pub use path::ArchivePath;
pub use reader::{Archive, EntryVisitor, read_archive};
pub use sha256::{Digest, HashingWriter, Sha256};
pub use writer::Writer;

use crate::base::error::Error;

const CORRUPTION_HINT: &str = "get a fresh copy, or pack it again";

/// Returns whether `error` is about damaged bytes, as opposed to a limit or an invalid entry.
pub fn is_corruption_error(error: &Error) -> bool {
    error.hint() == Some(CORRUPTION_HINT)
}

fn corrupt_archive_error(detail: impl std::fmt::Display) -> Error {
    Error::new(format!("the archive is corrupt: {detail}")).with_hint(CORRUPTION_HINT)
}
