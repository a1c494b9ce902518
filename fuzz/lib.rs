//! Helpers that the fuzz targets share.

pub mod generator;
pub mod sample;
pub mod scratch;
pub mod server;
#[path = "../tests/it/support/specs.rs"]
pub mod specs;
#[path = "../tests/it/support/tar.rs"]
pub mod tar;

use std::io::{self, BufRead, Read};

use heddle::base::error::Result;
use heddle::format::archive::{self, ByteSource, Entry, UnpackLimits, update_crc32};

/// The unpack limit: low enough to stop a bomb quickly, and high enough for several chunks.
pub const MAX_BYTES: u64 = 4 << 20;

/// Reads an archive, and returns each entry with the checksum of its contents. Asserts that reading
/// the last entries again, in reverse order, gives the same checksums.
pub fn summarize_archive(gzip: Vec<u8>) -> Result<Vec<(Entry, u32)>> {
    let mut entries = Vec::new();
    let archive = archive::read_archive(
        &ByteSource::from_bytes(gzip),
        UnpackLimits::MINIMUM.with_max_bytes(Some(MAX_BYTES)),
        &mut |entry, contents| {
            entries.push((entry.clone(), compute_checksum(contents)?));
            Ok(())
        },
    )?;
    assert_eq!(archive.listing().iter().len(), entries.len());
    assert!(entries.iter().map(|(entry, _)| entry.size).sum::<u64>() <= MAX_BYTES);
    for (entry, first) in entries.iter().rev().filter(|(entry, _)| !entry.is_directory).take(4) {
        let reread = archive.read_contents(entry, &mut |contents| {
            assert_eq!(compute_checksum(contents)?, *first, "{} reads differently", entry.path);
            Ok(())
        });
        reread.expect("a file that was read once can be read again");
    }
    Ok(entries)
}

fn compute_checksum(contents: &mut dyn BufRead) -> Result<u32> {
    let mut bytes = Vec::new();
    contents.read_to_end(&mut bytes)?;
    Ok(update_crc32(0, &bytes))
}

/// Returns one byte for each read, like a slow server.
pub struct SingleByteReader<'a>(pub &'a [u8]);

impl Read for SingleByteReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.by_ref().take(1).read(buffer)
    }
}
