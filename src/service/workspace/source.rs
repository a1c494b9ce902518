//! Scans the source of a mount, applying its exclusions and limits.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::copy::{self, CopyOptions};
use super::snapshot::{self, FileSnapshot};
use crate::base::cancel::CancellationToken;
use crate::base::error::{Error, Result};
use crate::base::event::{Event, EventSink};
use crate::base::progress::ProgressReporter;
use crate::base::setting::Setting;
use crate::definition::mount::{Mount, RESERVED_DIRECTORY};
use crate::platform::fs::{self, DirEntryRef, TempDir};
use crate::sys::dir::{FileType, Stat};
use crate::sys::file;

/// The name of the copy in a directory that [`MountSource::copy_to_temp_directory`] returns.
pub const COPY_NAME: &str = "copy";
/// A copy with fewer bytes and entries than these reports no progress.
const MIN_PROGRESS_BYTES: u64 = 16 << 20;
const MIN_PROGRESS_ENTRIES: u64 = 2000;

#[derive(Clone, Copy)]
pub struct MountLimits {
    pub max_bytes: u64,
    pub max_entries: u64,
}

impl MountLimits {
    pub const DEFAULT: Self = Self { max_bytes: 16 << 30, max_entries: 1_000_000 };
    pub const NONE: Self = Self { max_bytes: u64::MAX, max_entries: u64::MAX };

    fn check(self, byte_count: u64, entry_count: u64) -> Result<()> {
        let (limit, setting) = if byte_count > self.max_bytes {
            (fs::format_size(self.max_bytes), Setting::MountMaxBytes)
        } else if entry_count > self.max_entries {
            (format!("{} entries", self.max_entries), Setting::MountMaxEntries)
        } else {
            return Ok(());
        };
        let error = Error::new(format!("it contains more than {limit}, the limit of {setting}"));
        Err(error.with_hint(format!("omit paths with {}, or raise {setting}", Setting::Exclude)))
    }
}

pub struct MountSource {
    pub mount: Mount,
    /// The canonical path of `mount.source`.
    pub path: PathBuf,
    /// The paths, relative to the source, of `TMPDIR` and of the persistent workspace root.
    temp_root: Option<PathBuf>,
    persistent_root: Option<PathBuf>,
    reported_unreadable_count: AtomicUsize,
}

pub struct SourceScan {
    pub snapshot: FileSnapshot,
    /// Whether a confined tool would see the same entries in the source as in a copy of `snapshot`.
    pub is_complete: bool,
    /// The temporary entries of a write-back.
    pub staged_paths: Vec<PathBuf>,
}

impl MountSource {
    /// Resolves the symlinks in the source's own path. Both roots are canonical.
    pub fn new(mount: Mount, temp_root: &Path, persistent_root: Option<&Path>) -> Result<Self> {
        let path = mount.source.canonicalize()?;
        let relativize = |root: &Path| root.strip_prefix(&path).ok().map(Path::to_path_buf);
        Ok(Self {
            temp_root: relativize(temp_root),
            persistent_root: persistent_root.and_then(relativize),
            reported_unreadable_count: AtomicUsize::new(0),
            mount,
            path,
        })
    }

    pub fn destination(&self) -> &Path {
        self.mount.destination_path()
    }

    pub fn describe_failure(&self) -> String {
        format!("cannot mount {}", self.mount.source)
    }

    /// Scans `root`, which is the source or a private copy of it, without `skipped_paths`. Warns
    /// about unreadable entries, and fails if the tree exceeds `limits`.
    pub fn scan(
        &self,
        root: &DirEntryRef,
        limits: MountLimits,
        skipped_paths: &[&Path],
        events: EventSink<'_>,
        cancel: &CancellationToken,
    ) -> Result<SourceScan> {
        let uid = file::get_effective_uid();
        let (mut byte_count, mut entry_count) = (0u64, 0);
        let (mut unreadable_paths, mut staged_paths) = (Vec::new(), Vec::new());
        let root_stat = root.stat()?;
        if !matches!(root_stat.file_type, FileType::File | FileType::Directory) {
            return Err(Error::new("it is no longer a regular file or a directory"));
        }
        check_readable(root, &root_stat, uid)?;
        // Git rejects a repository that another user owns, and a copy belongs to this user.
        let is_usable_when_bound = |path: &Path, stat: &Stat| {
            is_readable_when_confined(stat, uid) && (stat.uid == uid || !path.ends_with(".git"))
        };
        let mut is_complete =
            self.temp_root.is_none() && is_usable_when_bound(&self.path, &root_stat);
        let snapshot = FileSnapshot::scan(root, &mut |path, entry, stat| {
            cancel.check()?;
            if self.is_excluded(path, stat) || skipped_paths.contains(&path) {
                is_complete = false;
                if fs::is_generated_name(&entry.name, fs::STAGING_PREFIX) {
                    staged_paths.push(path.into());
                }
                return Ok(false);
            }
            match check_readable(entry, stat, uid) {
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                    unreadable_paths.push(path.into());
                    return Ok(false);
                }
                result => result?,
            }
            is_complete &= is_usable_when_bound(path, stat);
            let size = if stat.file_type == FileType::File { stat.size } else { 0 };
            (byte_count, entry_count) = (byte_count.saturating_add(size), entry_count + 1);
            limits.check(byte_count, entry_count)?;
            Ok(true)
        })?;
        limits.check(snapshot.get_file_size(), 0)?;
        let count = unreadable_paths.len();
        if count > self.reported_unreadable_count.fetch_max(count, Relaxed) {
            let paths = snapshot::format_paths(&self.mount.source, &unreadable_paths);
            let noun = if count == 1 { "entry" } else { "entries" };
            events(Event::Warning(&format!("skipped {count} unreadable {noun}: {paths}")));
        }
        Ok(SourceScan { snapshot, is_complete: is_complete && count == 0, staged_paths })
    }

    /// Returns whether the entry is a special file, matches a pattern or belongs to heddle.
    fn is_excluded(&self, path: &Path, stat: &Stat) -> bool {
        let name = path.file_name().unwrap_or_default();
        stat.file_type == FileType::Other
            || fs::is_partial_output(name)
            || fs::is_generated_name(name, "heddle-") && path.parent() == self.temp_root.as_deref()
            || self.persistent_root.as_deref() == Some(path)
            || self.mount.destination.is_none() && path == RESERVED_DIRECTORY
            || self.mount.exclude.is_excluded(path, stat.file_type == FileType::Directory)
    }

    /// Copies `snapshot` from the source to [`COPY_NAME`] in a new temporary directory.
    pub fn copy_to_temp_directory(
        &self,
        snapshot: &mut FileSnapshot,
        events: EventSink<'_>,
        cancel: &CancellationToken,
    ) -> Result<TempDir> {
        let directory = TempDir::new("mount")?;
        let source = DirEntryRef::from_canonical_path(&self.path)?;
        let target = DirEntryRef::new(directory.handle(), COPY_NAME.as_ref());
        let progress = create_progress_reporter(snapshot, events);
        let options = CopyOptions {
            cancel: Some(cancel),
            progress: progress.as_ref(),
            ..CopyOptions::default()
        };
        copy::copy_tree(snapshot, &source, &target, None, options)?;
        Ok(directory)
    }
}

/// Returns a reporter for copying `snapshot`, unless the copy is short.
pub fn create_progress_reporter<'a>(
    snapshot: &FileSnapshot,
    events: EventSink<'a>,
) -> Option<ProgressReporter<'a>> {
    let total_bytes = snapshot.sum_entries(FileSnapshot::get_file_size);
    let is_long =
        total_bytes >= MIN_PROGRESS_BYTES || snapshot.sum_entries(|_| 1) >= MIN_PROGRESS_ENTRIES;
    is_long.then(|| ProgressReporter::new("Copying mounts", Some(total_bytes), events))
}

/// Returns the permissions that reading the entry requires, in the lowest three bits.
fn get_read_permissions(stat: &Stat) -> u32 {
    match stat.file_type {
        FileType::Directory => 0o5,
        FileType::File => 0o4,
        _ => 0,
    }
}

fn check_readable(entry: &DirEntryRef, stat: &Stat, uid: u32) -> io::Result<()> {
    let permissions = get_read_permissions(stat);
    // In a user namespace, an unmapped owner can appear as this user, so all classes must qualify.
    let all_classes = permissions * 0o111;
    if permissions == 0 || stat.uid == uid && stat.mode & all_classes == all_classes {
        return Ok(());
    }
    entry.parent.check_access(&entry.name, permissions as i32)
}

/// Returns whether a confined tool can read an entry that this process can. Root's tools lack the
/// capability to override permissions.
pub fn is_readable_when_confined(stat: &Stat, uid: u32) -> bool {
    let permissions = get_read_permissions(stat);
    uid != 0 || stat.mode >> if stat.uid == 0 { 6 } else { 0 } & permissions == permissions
}
