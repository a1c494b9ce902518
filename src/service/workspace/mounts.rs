//! Measures the mounts before the first node, and decides how each one enters a workspace.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::lock::TreeLock;
use super::options::WorkspaceOptions;
use super::saved_changes::SavedChanges;
use super::snapshot::FileSnapshot;
use super::source::{self, COPY_NAME, MountLimits, MountSource, SourceScan};
use crate::base::cancel::CancellationToken;
use crate::base::error::{Context, Error, Result};
use crate::base::event::{Event, EventSink};
use crate::base::setting::Setting;
use crate::definition::mount::{Mount, MountOrigin, RESERVED_DIRECTORY};
use crate::platform::fs::{self, DirEntryRef, TempDir};
use crate::platform::sandbox::Sandbox;
use crate::sys::file;

/// The workspace directory for tool results that are too large for a model's context.
pub const RESULTS_DIRECTORY: &str = ".heddle-results";
/// The unit in which file systems usually allocate space.
const BLOCK_BYTES: u64 = 4096;

/// An entry that is the same in every workspace.
pub struct ReadOnlyMount {
    pub destination: PathBuf,
    pub content: ReadOnlyContent,
}

pub enum ReadOnlyContent {
    /// The entries of `.heddle/bin`.
    Tools(Vec<(String, Option<PathBuf>)>),
    /// A tree at a canonical path that does not change, which is copied.
    Copy(PathBuf, FileSnapshot),
    /// A canonical path that the sandbox binds over an empty placeholder.
    Bind { source: PathBuf, is_directory: bool },
}

/// A mount that is copied from its source for each workspace, and written back.
pub struct WritableMount {
    pub source: MountSource,
    /// Whether changes go to a copy that belongs to one run, instead of the source.
    pub is_private: bool,
    /// The directory to lock across processes: the source, or the parent of a file.
    pub lock_path: PathBuf,
}

pub struct MountSources {
    pub read_only: Vec<ReadOnlyMount>,
    pub writable: Vec<WritableMount>,
    pub sandbox: Option<Arc<Sandbox>>,
    /// The user's read-only mounts that nothing prevents a tool from modifying in its workspace.
    pub unprotected_mounts: Vec<Mount>,
    /// Copies of read-only mounts as they were before the first node.
    frozen_copies: Vec<TempDir>,
}

/// How a scanned mount enters a workspace.
#[derive(Clone, Copy)]
struct MountStrategy {
    /// Whether the source is first copied to `TMPDIR`, to keep its initial state or to hide entries.
    is_frozen: bool,
    is_bound: bool,
}

impl MountSources {
    /// Scans every mount. Fails if one exceeds its limits, or if the copies would not fit on disk.
    /// `options.persistent_root` must be canonical.
    pub fn new(
        options: WorkspaceOptions,
        events: EventSink<'_>,
        cancel: &CancellationToken,
    ) -> Result<Self> {
        let mut sources = Self {
            read_only: Vec::new(),
            writable: Vec::new(),
            sandbox: options.sandbox.clone(),
            unprotected_mounts: Vec::new(),
            frozen_copies: Vec::new(),
        };
        if !options.mounts.is_empty() {
            sources.add_mounts(&options, events, cancel)?;
        }
        let content = ReadOnlyContent::Tools(options.tools);
        sources
            .read_only
            .insert(0, ReadOnlyMount { destination: RESERVED_DIRECTORY.into(), content });
        Ok(sources)
    }

    fn add_mounts(
        &mut self,
        options: &WorkspaceOptions,
        events: EventSink<'_>,
        cancel: &CancellationToken,
    ) -> Result<()> {
        let temp_root = fs::get_temp_root();
        let temp_root = temp_root.canonicalize().unwrap_or(temp_root);
        let mut scanned_mounts = Vec::new();
        for mount in &options.mounts {
            let source =
                MountSource::new(mount.clone(), &temp_root, options.persistent_root.as_deref())?;
            let scan = measure_source(&source, options, events, cancel)
                .context(|| source.describe_failure())?;
            let strategy = select_strategy(&source, &scan, options, &temp_root);
            scanned_mounts.push((source, scan.snapshot, strategy));
        }
        check_free_space(&scanned_mounts, &temp_root, options.persistent_root.as_deref())?;
        for (source, mut snapshot, strategy) in scanned_mounts {
            if source.mount.writable {
                let (is_private, lock_path) =
                    (is_private(&source, options), get_lock_path(&source).into());
                self.writable.push(WritableMount { source, is_private, lock_path });
                continue;
            }
            if self.sandbox.is_none() && source.mount.origin == MountOrigin::User {
                self.unprotected_mounts.push(source.mount.clone());
            }
            let mut path = source.path.clone();
            if strategy.is_frozen {
                let _lock = TreeLock::acquire_shared(&[get_lock_path(&source)], cancel)?;
                let copy = source.copy_to_temp_directory(&mut snapshot, events, cancel);
                path = self
                    .frozen_copies
                    .push_mut(copy.context(|| source.describe_failure())?)
                    .path()
                    .join(COPY_NAME);
            }
            self.add_read_only_mount(
                source.destination().into(),
                path,
                snapshot,
                strategy.is_bound,
                options,
            );
        }
        Ok(())
    }

    /// Adds a tree as one entry, or as its children if it is the workspace root or contains another
    /// mount's destination.
    fn add_read_only_mount(
        &mut self,
        destination: PathBuf,
        source: PathBuf,
        snapshot: FileSnapshot,
        is_bound: bool,
        options: &WorkspaceOptions,
    ) {
        let mut destinations = options.mounts.iter().map(|mount| mount.destination_path());
        if destination.is_empty()
            || destinations.any(|other| other != destination && other.starts_with(&destination))
        {
            for child in snapshot.children {
                let (destination, source) =
                    (destination.join(&*child.name), source.join(&*child.name));
                self.add_read_only_mount(destination, source, child, is_bound, options);
            }
            return;
        }
        // A bind would follow a symlink.
        let content = if is_bound && snapshot.link_target.is_none() {
            ReadOnlyContent::Bind { source, is_directory: snapshot.is_directory() }
        } else {
            ReadOnlyContent::Copy(source, snapshot)
        };
        self.read_only.push(ReadOnlyMount { destination, content });
    }

    /// Returns every destination except the workspace root.
    pub fn list_destinations(&self) -> Vec<&Path> {
        let read_only = self.read_only.iter().map(|mount| mount.destination.as_path());
        let writable = self.writable.iter().map(|mount| mount.source.destination());
        read_only.chain(writable).filter(|destination| !destination.is_empty()).collect()
    }
}

fn is_unpacked(source: &MountSource, options: &WorkspaceOptions) -> bool {
    options.unpacked_root.as_ref().is_some_and(|root| source.path.starts_with(root))
}

fn is_private(source: &MountSource, options: &WorkspaceOptions) -> bool {
    options.discard_changes || source.mount.origin != MountOrigin::User
}

fn get_lock_path(source: &MountSource) -> &Path {
    source.path.parent().filter(|_| source.path.is_file()).unwrap_or(&source.path)
}

/// Scans `source` under its limits, and clears it of what a killed write-back left.
fn measure_source(
    source: &MountSource,
    options: &WorkspaceOptions,
    events: EventSink<'_>,
    cancel: &CancellationToken,
) -> Result<SourceScan> {
    let is_bundled = source.mount.origin == MountOrigin::Bundle || is_unpacked(source, options);
    let defaults = if is_bundled { MountLimits::NONE } else { MountLimits::DEFAULT };
    let limits = MountLimits {
        max_bytes: options.max_bytes.unwrap_or(defaults.max_bytes),
        max_entries: options.max_entries.unwrap_or(defaults.max_entries),
    };
    let _lock = TreeLock::acquire_shared(&[get_lock_path(source)], cancel)?;
    let root = DirEntryRef::from_canonical_path(&source.path)?;
    let scan = source.scan(&root, limits, &[], events, cancel)?;
    // No write-back holds the lock. On a network file system, one may run on another host.
    if source.mount.writable
        && !is_private(source, options)
        && file::is_on_local_file_system(&source.path)
    {
        let mut saved_changes = SavedChanges::default();
        let result = saved_changes.move_entries(&root, source.destination(), &scan.staged_paths);
        if let (Ok(()), Some(path)) = (result, saved_changes.path()) {
            events(Event::Warning(&format!(
                "an earlier write-back to {} was killed and may be incomplete; its temporary files \
                 were moved to {}",
                source.mount.source,
                path.display()
            )));
        }
    }
    Ok(scan)
}

fn select_strategy(
    source: &MountSource,
    scan: &SourceScan,
    options: &WorkspaceOptions,
    temp_root: &Path,
) -> MountStrategy {
    if source.mount.writable {
        return MountStrategy { is_frozen: false, is_bound: false };
    }
    // A persistent workspace keeps its mounts, so it needs copies.
    let can_bind = |path: &Path| {
        options.sandbox.as_ref().is_some_and(|sandbox| {
            sandbox.supports_bind_mounts()
                && options.persistent_root.is_none()
                && !sandbox.overlaps_writable_grant(path)
        })
    };
    let overlaps_writable_mount = || {
        let writable_mounts = options.mounts.iter().filter(|mount| mount.writable);
        let mut paths = writable_mounts.filter_map(|mount| mount.source.canonicalize().ok());
        paths.any(|path| path.starts_with(&source.path) || source.path.starts_with(&path))
    };
    let is_reachable = |path: &Path| {
        let stat = DirEntryRef::from_canonical_path(path).and_then(|entry| entry.stat());
        stat.is_ok_and(|stat| source::is_readable_when_confined(&stat, 0))
    };
    if scan.is_complete
        && can_bind(&source.path)
        && !file::is_on_noexec_mount(&source.path)
        && !overlaps_writable_mount()
        && (file::get_effective_uid() != 0 || source.path.ancestors().all(is_reachable))
    {
        return MountStrategy { is_frozen: false, is_bound: true };
    }
    let is_bound = can_bind(temp_root);
    MountStrategy { is_frozen: is_bound || !is_unpacked(source, options), is_bound }
}

/// Fails unless the frozen copies and the copies in one workspace fit on their file systems.
fn check_free_space(
    mounts: &[(MountSource, FileSnapshot, MountStrategy)],
    temp_root: &Path,
    persistent_root: Option<&Path>,
) -> Result<()> {
    for root in [Some(temp_root), persistent_root].into_iter().flatten() {
        let (mut required_bytes, mut required_inodes) = (0u64, 0);
        for (_, snapshot, strategy) in mounts {
            let is_in_workspace =
                !strategy.is_bound && root == persistent_root.unwrap_or(temp_root);
            let copy_count =
                u64::from(is_in_workspace) + u64::from(strategy.is_frozen && root == temp_root);
            let size =
                snapshot.sum_entries(|entry| entry.get_file_size().next_multiple_of(BLOCK_BYTES));
            required_bytes = required_bytes.saturating_add(size.saturating_mul(copy_count));
            required_inodes += snapshot.sum_entries(|_| 1) * copy_count;
        }
        let (available_bytes, available_inodes) = file::get_available_space(root);
        let (required, available) = if required_bytes > available_bytes {
            (fs::format_size(required_bytes), fs::format_size(available_bytes))
        } else if required_inodes > available_inodes {
            (format!("{required_inodes} inodes"), available_inodes.to_string())
        } else {
            continue;
        };
        let setting =
            if root == temp_root { "TMPDIR".into() } else { Setting::Workspace.to_string() };
        let error = Error::new(format!(
            "not enough space in {setting} ({}): copying the mounts needs {required}, with {available} free",
            root.display()
        ));
        return Err(error.with_hint(format!(
            "set {setting} to a larger file system, or omit paths with {}",
            Setting::Exclude
        )));
    }
    Ok(())
}
