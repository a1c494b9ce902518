//! The per-user cache of unpacked bundles and downloads.
//!
//! The cache is only an optimization: every function that cannot use it reports a miss, and the
//! caller continues without it. An entry is a directory with a `lock` file, on which its users
//! hold a shared `flock` and its writer an exclusive one, and an `info.json`, which is written
//! last. A record is a small text file.

mod eviction;
mod fingerprint;
mod unpacked;

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde_json::Value;

pub use eviction::CacheItem;
pub use fingerprint::{get_file_stamp, wait_for_stable_stamp};
pub use unpacked::{UnpackSummary, UnpackedEntry};

use crate::base::cancel::CancellationToken;
use crate::base::error::{Error, Result};
use crate::base::event::{Event, EventSink};
use crate::base::{environment, limit};
use crate::format::archive::{Digest, Sha256};
use crate::format::document;
use crate::platform::fs::AtomicFile;
use crate::sys;

const DEFAULT_MAX_BYTES: u64 = 20 << 30;
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(10);

const UNPACKED: &str = "unpacked-v1";
const DOWNLOADS: &str = "downloads-v1";
const RECORDS: &str = "records-v1";
const SECTIONS: [&str; 3] = [UNPACKED, DOWNLOADS, RECORDS];
const LOCK_FILE: &str = "lock";
const INFO_FILE: &str = "info.json";

#[derive(Clone)]
pub struct Cache {
    pub directory: PathBuf,
    /// The total size beyond which the least recently used items are removed.
    pub max_bytes: u64,
    /// Whether this process may create and update items.
    pub is_writable: bool,
}

/// An entry directory whose lock is held.
pub struct LockedEntry {
    pub path: PathBuf,
    lock: File,
}

impl Cache {
    /// Returns the cache that the environment selects, or `None` if there is no home directory.
    /// Creates nothing. Fails if `HEDDLE_CACHE_MAX_BYTES` is not a size.
    pub fn from_environment(is_writable: bool) -> Result<Option<Self>> {
        const MAX_BYTES_VARIABLE: &str = "HEDDLE_CACHE_MAX_BYTES";
        let get_path = |name| {
            environment::get_raw_variable(name).filter(|value| !value.is_empty()).map(PathBuf::from)
        };
        // The XDG specification says to ignore a relative path.
        let base_directory = || {
            let xdg_directory = get_path("XDG_CACHE_HOME").filter(|path| path.is_absolute());
            xdg_directory.or_else(|| Some(get_path("HOME")?.join(".cache")))
        };
        let directory =
            get_path("HEDDLE_CACHE_DIR").or_else(|| Some(base_directory()?.join("heddle")));
        let max_bytes = match environment::get_variable(MAX_BYTES_VARIABLE) {
            Some(text) => limit::parse_size(MAX_BYTES_VARIABLE, &text)?,
            None => DEFAULT_MAX_BYTES,
        };
        Ok(directory.map(|directory| Self { directory, max_bytes, is_writable }))
    }

    /// Returns this cache with a canonical directory, which is created if the cache is writable.
    /// Returns `None` if the directory is missing or is not private to this user.
    pub fn open(&self, events: EventSink<'_>) -> Option<Self> {
        let mut builder = DirBuilder::new();
        builder.mode(0o700).recursive(true);
        if self.is_writable && !self.directory.exists() && !self.is_in_unusable_home() {
            builder.create(&self.directory).ok()?;
        }
        let directory = self.directory.canonicalize().ok()?;
        let metadata = directory.metadata().ok().filter(fs::Metadata::is_dir)?;
        let is_owned = |metadata: &fs::Metadata| metadata.uid() == sys::file::get_effective_uid();
        // A directory that has other content keeps its mode.
        let make_private = || {
            let is_section = |entry: std::io::Result<fs::DirEntry>| {
                entry.is_ok_and(|entry| SECTIONS.iter().any(|name| entry.file_name() == *name))
            };
            self.is_writable
                && directory.read_dir().is_ok_and(|mut entries| entries.all(is_section))
                && fs::set_permissions(&directory, Permissions::from_mode(0o700)).is_ok()
        };
        let mode = metadata.mode();
        let mut is_private =
            is_owned(&metadata) && (mode & 0o077 == 0 || make_private() || mode & 0o022 == 0);
        for path in SECTIONS.map(|name| directory.join(name)) {
            if is_private && self.is_writable && !path.exists() {
                builder.create(&path).ok()?;
            }
            is_private &= !path.symlink_metadata().is_ok_and(|metadata| !is_owned(&metadata));
        }
        if !is_private && self.is_writable {
            events(Event::Notice(&format!(
                "The cache {} is not used, because another user owns it or can write to it.",
                directory.display()
            )));
        }
        is_private.then_some(Self { directory, ..*self })
    }

    /// Returns whether the cache is below a `HOME` that is missing or belongs to another user, as
    /// in a container or under sudo.
    fn is_in_unusable_home(&self) -> bool {
        let Some(home) = environment::get_raw_variable("HOME").map(PathBuf::from) else {
            return false;
        };
        self.directory == home.join(".cache/heddle")
            && !home
                .metadata()
                .is_ok_and(|metadata| metadata.uid() == sys::file::get_effective_uid())
    }

    /// Returns the text that [`Self::write_record`] stored under `key`. Call [`Self::open`] first.
    pub fn read_record(&self, key: &str) -> Option<String> {
        let mut file = File::open(self.get_item_path(RECORDS, key)).ok()?;
        if self.is_writable {
            mark_used(&file);
        }
        std::io::read_to_string(&mut file).ok()
    }

    /// Stores `text` under `key`, if the cache is writable and has space.
    pub fn write_record(&self, key: &str, text: &str) {
        if self.is_writable {
            let _ = write_atomically(&self.get_item_path(RECORDS, key), text);
        }
    }

    /// Returns the digest that was stored for `file`, if its stamp is unchanged.
    pub fn get_file_digest(&self, file: &File) -> Option<Digest> {
        let record = self.read_record(&format_file_key(file)?)?;
        Digest::parse(record.strip_prefix(&get_file_stamp(file)?)?)
    }

    /// Stores `digest` for `file`, if its stamp still equals `stamp` from before it was hashed.
    pub fn set_file_digest(&self, file: &File, stamp: &str, digest: Digest) {
        if let Some(key) = format_file_key(file)
            && get_file_stamp(file).as_deref() == Some(stamp)
        {
            self.write_record(&key, &format!("{stamp}{digest}"));
        }
    }

    /// Returns the directory of the download `key`, which may not exist.
    pub fn get_download_path(&self, key: &str) -> PathBuf {
        self.get_item_path(DOWNLOADS, key)
    }

    fn get_item_path(&self, section: &str, key: &str) -> PathBuf {
        self.directory.join(section).join(Sha256::hash_bytes(key.as_bytes()).to_string())
    }
}

impl LockedEntry {
    /// Creates the entry `path` if necessary, and waits for its exclusive lock. Fails if `cancel`
    /// fires, or if the file system is read-only, full or has no locks.
    pub fn lock_for_writing(path: &Path, cancel: &CancellationToken) -> Result<Self> {
        loop {
            DirBuilder::new().mode(0o700).recursive(true).create(path)?;
            match Self::try_lock(path, true) {
                Ok(Some(entry)) => return Ok(entry),
                // The error means that another process has just removed the entry.
                Err(_) if !path.exists() => {}
                Ok(None) => {}
                Err(error) => return Err(error),
            }
            cancel.sleep(LOCK_POLL_INTERVAL)?;
        }
    }

    /// Returns `None` if another process holds a conflicting lock or has removed the entry.
    fn try_lock(path: &Path, is_exclusive: bool) -> Result<Option<Self>> {
        let lock_path = path.join(LOCK_FILE);
        let mut options = File::options();
        let lock = options.read(true).write(is_exclusive).create(is_exclusive).open(&lock_path)?;
        match if is_exclusive { lock.try_lock() } else { lock.try_lock_shared() } {
            Ok(()) => {}
            Err(fs::TryLockError::WouldBlock) => return Ok(None),
            Err(fs::TryLockError::Error(error)) => return Err(error.into()),
        }
        let inode = lock.metadata()?.ino();
        let is_current = lock_path.metadata().is_ok_and(|metadata| metadata.ino() == inode);
        Ok(is_current.then(|| Self { path: path.into(), lock }))
    }

    pub fn write_info(&self, info: &Value) -> Result<()> {
        write_atomically(&self.path.join(INFO_FILE), &info.to_string())
    }

    /// Makes this the most recently used item.
    pub fn mark_used(&self) {
        mark_used(&self.lock);
    }

    /// Removes the entry, whose lock must be exclusive.
    pub fn remove(self) -> Result<()> {
        let _ = fs::remove_file(self.path.join(INFO_FILE));
        // After the rename, no other process can recreate the lock file in the old directory.
        let suffix = crate::platform::fs::generate_name("removed");
        let removed_path = self.path.with_added_extension(suffix);
        let is_renamed = fs::rename(&self.path, &removed_path).is_ok();
        let path = if is_renamed { &removed_path } else { &self.path };
        sys::dir::remove_path(path).map_err(|error| Error::from(error).with_context(path.display()))
    }
}

/// Returns the `info.json` of the entry `path`, or null if the entry is incomplete.
pub fn read_info(path: &Path) -> Value {
    let bytes = fs::read(path.join(INFO_FILE)).unwrap_or_default();
    document::parse_stored_json(&bytes).unwrap_or_default()
}

fn format_file_key(file: &File) -> Option<String> {
    file.metadata().ok().map(|metadata| format!("file {} {}", metadata.dev(), metadata.ino()))
}

fn mark_used(file: &File) {
    let _ = file.set_modified(SystemTime::now());
}

fn write_atomically(path: &Path, text: &str) -> Result<()> {
    let mut output = AtomicFile::new(path, 0o600)?;
    output.file.write_all(text.as_bytes())?;
    output.commit()
}
