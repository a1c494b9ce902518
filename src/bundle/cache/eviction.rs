//! Lists and removes the items of the cache.

use std::fs;
use std::path::PathBuf;

use serde_json::Value;

use super::{Cache, DOWNLOADS, LOCK_FILE, LockedEntry, RECORDS, SECTIONS, read_info};
use crate::base::error::Result;
use crate::base::time::to_unix_ms;

/// The disk space that a record or an entry's own files take.
const BLOCK_BYTES: u64 = 4096;

/// An entry or a record.
pub struct CacheItem {
    pub path: PathBuf,
    /// The entry's `info.json`, with `sha256`, `kind` and `name`; null for a record.
    pub info: Value,
    pub size: u64,
    pub last_used_ms: u64,
    /// False for an entry that is being written, or whose writer was killed.
    pub is_complete: bool,
}

impl CacheItem {
    /// Removes the item and returns true, or returns false if it is in use.
    pub fn remove_if_unused(&self) -> Result<bool> {
        if !self.path.is_dir() {
            return Ok(fs::remove_file(&self.path).is_ok());
        }
        match LockedEntry::try_lock(&self.path, true) {
            Err(_) if !self.path.exists() => Ok(true),
            result => result?.map_or(Ok(false), |entry| entry.remove().map(|()| true)),
        }
    }
}

impl Cache {
    /// Returns every item, most recently used first.
    pub fn list_items(&self) -> Vec<CacheItem> {
        let mut items = Vec::<CacheItem>::new();
        for section in SECTIONS {
            for entry in self.directory.join(section).read_dir().into_iter().flatten().flatten() {
                let (path, is_record) = (entry.path(), section == RECORDS);
                let info = if is_record { Value::Null } else { read_info(&path) };
                let size = match section {
                    DOWNLOADS => {
                        let files = path.read_dir().into_iter().flatten().flatten();
                        files.filter_map(|file| Some(file.metadata().ok()?.len())).sum()
                    }
                    _ => info["size"].as_u64().unwrap_or(BLOCK_BYTES),
                };
                let metadata =
                    if is_record { entry.metadata() } else { path.join(LOCK_FILE).metadata() };
                let last_used_ms =
                    metadata.and_then(|metadata| metadata.modified()).map_or(0, to_unix_ms);
                let is_complete = is_record || info.is_object();
                let index = items.partition_point(|item| item.last_used_ms > last_used_ms);
                items.insert(index, CacheItem { path, info, size, last_used_ms, is_complete });
            }
        }
        items
    }

    /// Removes the least recently used items until the total is within the limit. Items that are
    /// in use stay, even if the total then exceeds it.
    pub fn evict_items(&self) {
        let items = self.list_items();
        let mut total_bytes: u64 = items.iter().map(|item| item.size).sum();
        // Records are tiny, and a missing one makes a run hash its bundle again, so they go last.
        let (is_entry, oldest_first) = (|item: &&CacheItem| item.path.is_dir(), items.iter().rev());
        let records = oldest_first.clone().filter(|item| !is_entry(item));
        let mut record_bytes: u64 = records.clone().map(|item| item.size).sum();
        for item in oldest_first.filter(is_entry) {
            if total_bytes > self.max_bytes && item.remove_if_unused().unwrap_or(false) {
                total_bytes -= item.size;
            }
        }
        for record in records {
            if record_bytes > self.max_bytes / 100 + 16 * BLOCK_BYTES
                && record.remove_if_unused().is_ok()
            {
                record_bytes -= record.size;
            }
        }
    }

    /// Removes each unused item that `is_selected` accepts.
    pub(super) fn remove_unused(&self, is_selected: &dyn Fn(&CacheItem) -> bool) {
        for item in self.list_items().iter().filter(|item| is_selected(item)) {
            let _ = item.remove_if_unused();
        }
    }
}
