//! Detects changes to files from their metadata. No program can set a file's ctime, so an
//! unchanged ctime means unchanged content.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

use crate::base::cancel::CancellationToken;
use crate::base::error::Result;
use crate::base::time::to_unix_ms;
use crate::format::archive::{Sha256, update_crc32};
use crate::sys::dir::{Dir, FileType};
use crate::sys::file::is_on_memory_file_system;

/// How much of a bundle's end covers its gzip checksum, its index and a standalone's trailer.
const TAIL_BYTES: u64 = 65 << 10;
const NANOS_PER_SECOND: i64 = 1_000_000_000;

/// Returns a string that changes when `file` does. It includes a checksum of the file's end,
/// because a write through `mmap` does not always update the ctime.
pub fn get_file_stamp(file: &File) -> Option<String> {
    let metadata = file.metadata().ok()?;
    let (size, inode) = (metadata.len(), metadata.ino());
    let mut tail = vec![0; size.min(TAIL_BYTES) as usize];
    file.read_exact_at(&mut tail, size.saturating_sub(TAIL_BYTES)).ok()?;
    let (seconds, nanoseconds) = (metadata.ctime(), metadata.ctime_nsec());
    Some(format!("{inode} {size} {seconds} {nanoseconds} {} ", update_crc32(0, &tail)))
}

/// Returns the stamp of `file` once any further write would change it.
pub fn wait_for_stable_stamp(file: &File, cancel: &CancellationToken) -> Option<String> {
    let (stamp, metadata) = (get_file_stamp(file)?, file.metadata().ok()?);
    let ctime = metadata.ctime().saturating_mul(NANOS_PER_SECOND);
    wait_for_clock_tick(ctime.saturating_add(metadata.ctime_nsec()), cancel).ok()?;
    Some(stamp)
}

/// Waits until the file system's clock has passed `ctime`, in nanoseconds since 1970.
pub fn wait_for_clock_tick(ctime: i64, cancel: &CancellationToken) -> Result<()> {
    // Kernel timestamps advance at least every 10 ms, and those of old file systems every 2 s.
    let tick_ms = if ctime % NANOS_PER_SECOND == 0 { 2000 } else { 20 };
    let age_ms = to_unix_ms(SystemTime::now()).saturating_sub(ctime as u64 / 1_000_000);
    cancel.sleep(Duration::from_millis(tick_ms - age_ms.min(tick_ms)))
}

/// An order-independent hash of the names, modes and file stamps in a directory tree.
pub struct TreeFingerprint {
    pub hash: u128,
    /// The latest ctime of any directory or hashed file.
    pub max_ctime: i64,
    /// Whether a directory changed after the cutoff for a reason other than new bytecode, such as
    /// a temporary file that has since been removed.
    pub has_written_directory: bool,
    pub total_bytes: u64,
    /// Python bytecode with a later ctime is ignored.
    bytecode_cutoff: i64,
    /// Whether contents are hashed too, since on tmpfs a write through `mmap` updates no time.
    includes_contents: bool,
}

impl TreeFingerprint {
    /// Hashes the tree at `root`, except for bytecode that Python wrote after `bytecode_cutoff`.
    /// `is_exposed` says whether unconfined tools can write to the tree.
    pub fn compute(root: &Path, bytecode_cutoff: i64, is_exposed: bool) -> Result<Self> {
        let includes_contents = is_exposed && is_on_memory_file_system(root);
        let mut fingerprint = Self {
            hash: 0,
            max_ctime: 0,
            has_written_directory: false,
            total_bytes: 0,
            bytecode_cutoff,
            includes_contents,
        };
        fingerprint.add_directory(&Dir::open(root)?, Sha256::default(), false)?;
        Ok(fingerprint)
    }

    /// `path_hash` has hashed the path of `directory`.
    fn add_directory(
        &mut self,
        directory: &Dir,
        path_hash: Sha256,
        is_pycache: bool,
    ) -> Result<()> {
        for name in directory.list_names()? {
            // Python renames temporary files here, possibly during this walk.
            let stat = match directory.stat_entry(&name) {
                Err(_) if is_pycache => continue,
                result => result?,
            };
            let mut hash = path_hash.clone();
            hash.update(&[b"/", name.as_bytes()].concat());
            if stat.file_type == FileType::Directory {
                let is_pycache = name == "__pycache__";
                let subdirectory = directory.open_directory(&name)?;
                self.add_directory(&subdirectory, hash.clone(), is_pycache)?;
                if is_pycache {
                    continue;
                }
                self.max_ctime = self.max_ctime.max(stat.ctime);
                self.has_written_directory |= stat.ctime > self.bytecode_cutoff
                    && subdirectory.stat_entry("__pycache__".as_ref()).is_err();
            } else if is_pycache && stat.ctime > self.bytecode_cutoff && is_bytecode_name(&name) {
                continue;
            } else {
                let checksum = match self.includes_contents && stat.file_type == FileType::File {
                    true => compute_checksum(directory.open_file(&name)?)?,
                    false => 0,
                };
                let fields = [stat.id.1, stat.size, stat.ctime as u64, checksum.into()];
                hash.update(fields.map(u64::to_le_bytes).as_flattened());
                self.max_ctime = self.max_ctime.max(stat.ctime);
                self.total_bytes += stat.size;
            }
            hash.update(&stat.mode.to_le_bytes());
            self.hash =
                self.hash.wrapping_add(u128::from_le_bytes(hash.finish().0.as_chunks().0[0]));
        }
        Ok(())
    }
}

/// Returns whether `name` is that of a bytecode file, or of one that is still being written.
fn is_bytecode_name(name: &OsStr) -> bool {
    name.as_bytes().rsplit(|byte| *byte == b'.').take(2).any(|extension| extension == b"pyc")
}

fn compute_checksum(file: File) -> Result<u32> {
    let (mut reader, mut checksum) = (BufReader::with_capacity(64 << 10, file), 0);
    while !reader.fill_buf()?.is_empty() {
        checksum = update_crc32(checksum, reader.buffer());
        reader.consume(reader.buffer().len());
    }
    Ok(checksum)
}
