//! The limits on what an archive may unpack to. They scale with the archive's size, so that real
//! bundles open and decompression bombs fail early.

use crate::base::error::{Error, Result};
use crate::base::setting::Setting;

const MAX_COMPRESSION_RATIO: u64 = 20;
const MIN_ARCHIVE_BYTES_PER_ENTRY: u64 = 100;
/// The average length that entry names may have at the entry limit.
const NAME_BYTES_PER_ENTRY: usize = 256;
/// What tar headers and padding may add for each permitted entry.
const OVERHEAD_BYTES_PER_ENTRY: u64 = 2560;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UnpackLimits {
    /// The total size of all files.
    pub max_bytes: u64,
    /// The number of files and directories, including implied directories.
    pub max_entries: usize,
}

impl UnpackLimits {
    /// The limits of a small archive.
    pub const MINIMUM: Self = Self { max_bytes: 256 << 20, max_entries: 32_768 };
    /// The limits at which scaling stops.
    pub const MAXIMUM: Self = Self { max_bytes: 64 << 30, max_entries: 1_000_000 };

    /// Returns the default limits for a gzip file of `archive_size` bytes.
    pub fn from_archive_size(archive_size: u64) -> Self {
        let max_bytes = archive_size.saturating_mul(MAX_COMPRESSION_RATIO);
        let max_entries = (archive_size / MIN_ARCHIVE_BYTES_PER_ENTRY) as usize;
        Self {
            max_bytes: max_bytes.clamp(Self::MINIMUM.max_bytes, Self::MAXIMUM.max_bytes),
            max_entries: max_entries.clamp(Self::MINIMUM.max_entries, Self::MAXIMUM.max_entries),
        }
    }

    /// Returns these limits with the byte limit replaced by `max_bytes`, if that is set.
    pub fn with_max_bytes(self, max_bytes: Option<u64>) -> Self {
        Self { max_bytes: max_bytes.unwrap_or(self.max_bytes), ..self }
    }

    /// Fails if `total_bytes` or `entry_count` exceeds its limit.
    pub fn check_totals(self, total_bytes: u64, entry_count: usize) -> Result<()> {
        let Self { max_bytes, max_entries } = self;
        if total_bytes > max_bytes {
            let message = format!("the files total more than the limit of {max_bytes} bytes");
            return Err(size_limit_error(message));
        }
        if entry_count > max_entries {
            let message = format!("there are more than {max_entries} files and directories");
            return Err(Error::new(message).with_hint(format!(
                "a bundle may have 32768 entries, or one per {MIN_ARCHIVE_BYTES_PER_ENTRY} bytes \
                 of its size up to 1000000; pack fewer with {}",
                Setting::Exclude
            )));
        }
        Ok(())
    }

    pub(super) fn check_name_bytes(self, name_bytes: usize) -> Result<()> {
        let limit = self.max_entries * NAME_BYTES_PER_ENTRY;
        match name_bytes > limit {
            true => Err(Error::new(format!("the entry names total more than {limit} bytes"))),
            false => Ok(()),
        }
    }

    pub(super) fn check_tar_size(self, size: u64) -> Result<()> {
        let overhead = self.max_entries as u64 * OVERHEAD_BYTES_PER_ENTRY;
        if size <= self.max_bytes.saturating_add(overhead) {
            return Ok(());
        }
        Err(size_limit_error(format!(
            "the archive is larger than the limit of {} bytes, plus {} MiB for headers",
            self.max_bytes,
            overhead >> 20
        )))
    }
}

/// Fails if a gzip file or a download of `size` bytes is too large for `max_bytes` of content.
pub fn check_archive_size(size: u64, max_bytes: u64) -> Result<()> {
    UnpackLimits { max_bytes, ..UnpackLimits::MINIMUM }.check_tar_size(size)
}

fn size_limit_error(message: String) -> Error {
    Error::new(message)
        .with_hint(format!("if you expect that size, raise {}", Setting::MaxUnpackBytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_scale_between_the_minimum_and_the_maximum() {
        assert_eq!(UnpackLimits::from_archive_size(1 << 20), UnpackLimits::MINIMUM);
        assert_eq!(UnpackLimits::from_archive_size(u64::MAX), UnpackLimits::MAXIMUM);
        let expected = UnpackLimits { max_bytes: 1_000_000_000, max_entries: 500_000 };
        assert_eq!(UnpackLimits::from_archive_size(50_000_000), expected);
        assert_eq!(expected.with_max_bytes(Some(7)).max_bytes, 7);
    }
}
