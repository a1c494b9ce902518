//! The copy of a writable mount in one workspace.

use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};

use super::clock::{self, CopyTime};
use super::copy::{self, CopyOptions, PreviousCopy};
use super::diff::Differ;
use super::directory::WorkspaceDirectory;
use super::lock::TreeLock;
use super::mounts::{MountSources, RESULTS_DIRECTORY, WritableMount};
use super::snapshot::FileSnapshot;
use super::source::{self, COPY_NAME, MountLimits};
use crate::base::cancel::CancellationToken;
use crate::base::error::Result;
use crate::base::event::EventSink;
use crate::platform::fs::{DirEntryRef, ParentPolicy, TempDir};
use crate::sys::dir::{Dir, FileType, Stat};
use crate::sys::file;

/// Orders this process's reads and writes of one source. For a private mount, it belongs to one
/// run and holds the copy that receives the run's changes, from the first change on.
pub type SourceLock = RwLock<Option<TempDir>>;

/// The path of a copied entry, and its status unless it is missing.
pub type ModifiedEntry = (PathBuf, Option<Stat>);

pub struct WritableCopy {
    /// The source as it was copied in.
    pub snapshot: FileSnapshot,
    source_path: PathBuf,
    /// A smaller change time in the source proves that the entry is unchanged.
    pub source_settled_time: i64,
    copy_time: CopyTime,
    /// Identifies the copy's root directory even after a tool moved it.
    root_handle: Option<Arc<Dir>>,
    /// Entries of `snapshot` that a killed tool call modified, with the status in which it left them.
    killed_call_entries: Vec<ModifiedEntry>,
}

/// The copy as the tools left it.
pub struct CopyState {
    pub root: DirEntryRef,
    pub snapshot: FileSnapshot,
    /// Whether the root was moved, or replaced by another type of entry. That is not a deletion.
    pub is_displaced: bool,
}

impl WritableCopy {
    /// Copies `mount` into `directory`, reusing the entries that [`Self::move_entries`] put there.
    pub fn new(
        mount: &WritableMount,
        source_lock: &SourceLock,
        sources: &MountSources,
        directory: &WorkspaceDirectory,
        previous: Option<&Self>,
        events: EventSink<'_>,
        cancel: &CancellationToken,
    ) -> Result<Self> {
        let private_copy = source_lock.read().unwrap_or_else(PoisonError::into_inner);
        let (source_path, _tree_lock) = match &*private_copy {
            Some(copy) => (copy.path().join(COPY_NAME), None),
            None => (
                mount.source.path.clone(),
                Some(TreeLock::acquire_shared(&[&mount.lock_path], cancel)?),
            ),
        };
        let source_settled_time = clock::get_settled_time(&source_path);
        let source = DirEntryRef::from_canonical_path(&source_path)?;
        let nested_destinations = list_nested_destinations(mount, sources);
        let mut snapshot = mount
            .source
            .scan(&source, MountLimits::NONE, &nested_destinations, events, cancel)?
            .snapshot;
        let hides_writes = file::is_on_memory_file_system(&directory.path);
        let progress = source::create_progress_reporter(&snapshot, events);
        let options = CopyOptions {
            cancel: Some(cancel),
            progress: progress.as_ref(),
            digest_limit: if hides_writes { u64::MAX } else { copy::BUFFER_BYTES + 1 },
            ..CopyOptions::default()
        };
        let previous = previous.map(|copy| PreviousCopy {
            snapshot: &copy.snapshot,
            source_settled_time: copy.source_settled_time,
            copy_time: copy.copy_time,
        });
        let target = directory.resolve(mount.source.destination(), ParentPolicy::Create)?;
        copy::copy_tree(&mut snapshot, &source, &target, previous, options)?;
        let copy_time = CopyTime::now(&directory.handle, &directory.path);
        let root_handle = snapshot.is_directory().then(|| target.open_directory()).transpose()?;
        Ok(Self {
            snapshot,
            source_path,
            source_settled_time,
            copy_time,
            root_handle,
            killed_call_entries: Vec::new(),
        })
    }

    /// Moves the copy from `directory` to `next`, where [`Self::new`] verifies each entry before it
    /// reuses it. Returns `None` if copying again is as fast, or if mounts are nested.
    pub fn move_entries(
        self,
        mount: &WritableMount,
        sources: &MountSources,
        directory: &WorkspaceDirectory,
        next: &WorkspaceDirectory,
    ) -> Option<Self> {
        let is_top_level = |path: &&Path| path.iter().count() == 1;
        if !self.snapshot.is_large()
            || !list_nested_destinations(mount, sources).iter().all(is_top_level)
        {
            return None;
        }
        let move_entry = |path: &Path| {
            let source = directory.resolve(path, ParentPolicy::MustExist)?;
            source.move_to(&next.resolve(path, ParentPolicy::Create)?)
        };
        match mount.source.destination() {
            path if path.is_empty() => self
                .snapshot
                .children
                .iter()
                .for_each(|child| drop(move_entry(Path::new(&child.name)))),
            path => drop(move_entry(path)),
        }
        Some(Self { root_handle: None, ..self })
    }

    pub fn create_differ<'a>(&'a self, copy_root: &'a DirEntryRef) -> Differ<'a> {
        Differ { copy_root, source_path: &self.source_path, copy_time: self.copy_time }
    }

    /// Scans the copy in `directory`.
    pub fn scan(
        &self,
        mount: &WritableMount,
        sources: &MountSources,
        directory: &WorkspaceDirectory,
    ) -> Result<CopyState> {
        let destination = mount.source.destination();
        let found = directory
            .resolve(destination, ParentPolicy::MustExist)
            .and_then(|root| Ok((root.stat()?, root)));
        let (root, is_displaced) = match found {
            Ok((stat, root)) if stat.file_type == self.snapshot.stat.file_type => (root, false),
            Err(error)
                if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                return Err(error.into());
            }
            _ => {
                let root = DirEntryRef::from_directory(
                    self.root_handle.as_ref().unwrap_or(&directory.handle),
                );
                if self.root_handle.is_some() && root.parent.as_file().metadata()?.nlink() > 0 {
                    (root, true)
                } else {
                    // Removing the root directory deletes its content, as it does at a mount point.
                    let is_removed = self.root_handle.is_some()
                        && found.is_err_and(|error| error.kind() == ErrorKind::NotFound);
                    let mut snapshot = self.snapshot.clone();
                    snapshot.children.clear();
                    return Ok(CopyState { root, snapshot, is_displaced: !is_removed });
                }
            }
        };
        let nested_destinations = list_nested_destinations(mount, sources);
        let mut snapshot = FileSnapshot::scan_workspace(&root, &nested_destinations)?;
        if destination.is_empty() {
            // The workspace root is always private, and other mounts create their parents in it.
            snapshot.stat.mode = self.snapshot.stat.mode;
            for path in nested_destinations.iter().flat_map(|path| path.ancestors().skip(1)) {
                if self.snapshot.get_descendant(path).is_none()
                    && snapshot.get_descendant(path).is_some_and(|entry| entry.children.is_empty())
                {
                    snapshot.remove_descendant(path);
                }
            }
        }
        Ok(CopyState { root, snapshot, is_displaced })
    }

    /// Returns the copied entries under `root` that are missing, or that are not directories any
    /// more and have a change time of at least `start_time`.
    pub fn find_modified_entries(&self, root: &DirEntryRef, start_time: i64) -> Vec<ModifiedEntry> {
        let mut entries = Vec::new();
        collect_modified_entries(
            &self.snapshot,
            root,
            &mut PathBuf::new(),
            start_time,
            &mut entries,
        );
        entries
    }

    /// Records what a killed call modified. `missing_entries` were already missing at `start_time`.
    pub fn record_killed_call(
        &mut self,
        root: &DirEntryRef,
        start_time: i64,
        missing_entries: &[ModifiedEntry],
    ) {
        let mut entries = self.find_modified_entries(root, start_time);
        // Both lists are in path order.
        entries.retain(|(path, stat)| {
            stat.is_some()
                || missing_entries.binary_search_by(|(missing, _)| missing.cmp(path)).is_err()
        });
        self.killed_call_entries.extend(entries);
    }

    /// Returns the paths that a killed call was the last to modify, according to `current`.
    pub fn list_killed_call_paths(&self, current: &FileSnapshot) -> Vec<PathBuf> {
        let get_version = |stat: Stat| (stat.id, stat.size, stat.mtime);
        let entries = self.killed_call_entries.iter().filter(|(path, stat)| {
            current.get_descendant(path).map(|entry| get_version(entry.stat))
                == stat.map(get_version)
        });
        entries.map(|(path, _)| path.clone()).collect()
    }
}

fn collect_modified_entries(
    entry: &FileSnapshot,
    copy: &DirEntryRef,
    path: &mut PathBuf,
    start_time: i64,
    entries: &mut Vec<ModifiedEntry>,
) {
    match copy.stat_if_exists() {
        Ok(Some(stat)) if entry.is_directory() && stat.file_type == FileType::Directory => {
            let Ok(directory) = copy.open_directory() else { return };
            // No entry is missing from a directory whose change time is that of the copy.
            let skips_files = start_time == i64::MAX && entry.is_copy_version(&stat);
            for child in entry.children.iter().filter(|child| !skips_files || child.is_directory())
            {
                path.push(&*child.name);
                collect_modified_entries(
                    child,
                    &DirEntryRef::new(&directory, &child.name),
                    path,
                    start_time,
                    entries,
                );
                path.pop();
            }
        }
        Ok(Some(stat)) if stat.ctime < start_time || entry.is_copy_version(&stat) => {}
        Ok(stat) => entries.push((path.clone(), stat)),
        Err(_) => {}
    }
}

/// Returns the other mounts' destinations if `mount` is the workspace root, which contains them.
fn list_nested_destinations<'a>(mount: &WritableMount, sources: &'a MountSources) -> Vec<&'a Path> {
    if !mount.source.destination().is_empty() {
        return Vec::new();
    }
    let mut destinations = sources.list_destinations();
    destinations.push(RESULTS_DIRECTORY.as_ref());
    destinations
}
