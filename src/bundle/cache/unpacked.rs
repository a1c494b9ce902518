//! The cache entries that hold unpacked bundles.
//!
//! An entry is named `DIGEST-VARIANT-RANDOM`, so that a modified entry that is still in use can be
//! replaced. Confined and unconfined runs use different variants: unconfined tools can write to
//! their entry, and the bytecode that they leave there cannot be verified.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;

use super::fingerprint::{TreeFingerprint, wait_for_clock_tick};
use super::{Cache, LockedEntry, UNPACKED, read_info};
use crate::base::cancel::CancellationToken;
use crate::base::error::{Error, Result};
use crate::format::archive::{Digest, UnpackLimits};
use crate::platform::fs::{generate_name, is_generated_name};

const FILES_DIRECTORY: &str = "files";

/// An unpacked bundle, which is not evicted while this exists.
pub struct UnpackedEntry {
    pub root: PathBuf,
    entry: LockedEntry,
}

/// What was unpacked into an entry.
pub struct UnpackSummary {
    /// The bundle's name, for listings.
    pub name: String,
    pub total_bytes: u64,
    pub entry_count: usize,
}

impl Cache {
    /// Returns the unmodified entry for the bundle `digest`, calling `unpack` with an empty
    /// directory if there is none. Fails if the cache cannot hold it, if `unpack` fails, or if the
    /// bundle exceeds `limits`.
    pub fn get_or_unpack(
        &self,
        digest: Digest,
        is_confined: bool,
        limits: UnpackLimits,
        unpack: &mut dyn FnMut(&Path) -> Result<UnpackSummary>,
        cancel: &CancellationToken,
    ) -> Result<UnpackedEntry> {
        let section = self.directory.join(UNPACKED);
        let key = format!("{digest}-{}", if is_confined { "safe" } else { "unconfined" });
        let find_entry = || self.find_valid_entry(&key, is_confined, limits);
        if let Some(entry) = find_entry()? {
            return Ok(entry);
        }
        // Of several concurrent first runs, one unpacks and the others wait for its entry.
        let fill_lock = LockedEntry::lock_for_writing(&section.join(&key), cancel)?;
        let result = find_entry().transpose().unwrap_or_else(|| {
            let has_key =
                |path: &Path| path.file_name().is_some_and(|it| is_generated_name(it, &key));
            self.remove_unused(&|item| !item.is_complete || has_key(&item.path));
            let entry = LockedEntry::lock_for_writing(&section.join(generate_name(&key)), cancel)?;
            match fill_entry(&entry, digest, is_confined, unpack, cancel) {
                Ok(()) if self.is_self_modifying(&key) => Ok(UnpackedEntry::new(entry)),
                Ok(()) => downgrade_lock(entry),
                Err(error) => entry.remove().and(Err(error)),
            }
        });
        let _ = fill_lock.remove();
        self.evict_items();
        result
    }

    /// Returns whether tools have written to an entry of `key`. Such entries are never shared.
    fn is_self_modifying(&self, key: &str) -> bool {
        self.read_record(key).is_some()
    }

    fn find_valid_entry(
        &self,
        key: &str,
        is_confined: bool,
        limits: UnpackLimits,
    ) -> Result<Option<UnpackedEntry>> {
        let (section, is_exclusive) = (self.directory.join(UNPACKED), self.is_self_modifying(key));
        let names = section.read_dir()?.filter_map(|entry| Some(entry.ok()?.file_name()));
        for path in names.filter(|name| is_generated_name(name, key)).map(|name| section.join(name))
        {
            let Ok(Some(entry)) = LockedEntry::try_lock(&path, is_exclusive) else { continue };
            let (info, entry) = (read_info(&path), UnpackedEntry::new(entry));
            let Some(cutoff) = info["bytecode_cutoff"].as_i64() else { continue };
            let fingerprint = TreeFingerprint::compute(&entry.root, cutoff, !is_confined).ok();
            let fingerprint = fingerprint.filter(|it| info["fingerprint"] == it.hash.to_string());
            let was_written = fingerprint.as_ref().is_none_or(|it| it.has_written_directory);
            if was_written && !is_confined && !is_exclusive {
                self.write_record(key, "self-modifying");
            } else if fingerprint.is_some() {
                let get_count = |field| info[field].as_u64().unwrap_or(u64::MAX);
                limits.check_totals(get_count("total_bytes"), get_count("entry_count") as usize)?;
                entry.entry.mark_used();
                return Ok(Some(entry));
            }
        }
        Ok(None)
    }
}

impl UnpackedEntry {
    fn new(entry: LockedEntry) -> Self {
        Self { root: entry.path.join(FILES_DIRECTORY), entry }
    }
}

fn fill_entry(
    entry: &LockedEntry,
    digest: Digest,
    is_confined: bool,
    unpack: &mut dyn FnMut(&Path) -> Result<UnpackSummary>,
    cancel: &CancellationToken,
) -> Result<()> {
    let root = entry.path.join(FILES_DIRECTORY);
    fs::create_dir(&root)?;
    let summary = unpack(&root)?;
    let fingerprint = TreeFingerprint::compute(&root, i64::MAX, !is_confined)?;
    wait_for_clock_tick(fingerprint.max_ctime, cancel)?;
    entry.mark_used();
    entry.write_info(&json!({
        "sha256": digest.to_string(),
        "kind": if is_confined { "safe" } else { "unpacked" },
        "name": summary.name,
        "size": fingerprint.total_bytes,
        "total_bytes": summary.total_bytes,
        "entry_count": summary.entry_count,
        "fingerprint": fingerprint.hash.to_string(),
        "bytecode_cutoff": if is_confined { i64::MAX } else { fingerprint.max_ctime },
    }))
}

/// Converts the exclusive lock of `entry` to a shared one. `flock` does that in two steps, so this
/// fails if the entry was evicted in between.
fn downgrade_lock(entry: LockedEntry) -> Result<UnpackedEntry> {
    entry.lock.lock_shared()?;
    match read_info(&entry.path).is_object() {
        true => Ok(UnpackedEntry::new(entry)),
        false => Err(Error::new("the cache entry was removed by another process")),
    }
}
