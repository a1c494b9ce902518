//! The state that all workspaces of one opened bundle share.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::directory::WorkspaceDirectory;
use super::mounts::MountSources;
use super::options::WorkspaceOptions;
use super::persistent::PersistentRoot;
use super::snapshot;
use super::writable::WritableCopy;
use crate::base::cancel::CancellationToken;
use crate::base::error::Result;
use crate::base::event::EventSink;
use crate::platform::fs::ParentPolicy;
use crate::sys::dir::Dir;

pub struct SharedState {
    pub sources: MountSources,
    pub persistent_root: Option<PersistentRoot>,
    pub has_created_directory: AtomicBool,
    pub has_changed_private_mounts: AtomicBool,
    has_reported_discarded_writes: AtomicBool,
    spare_directories: Mutex<Vec<AcquiredDirectory>>,
}

pub struct AcquiredDirectory {
    pub directory: WorkspaceDirectory,
    /// The writable mounts that an earlier workspace left in it, by index.
    pub previous_copies: Vec<Option<WritableCopy>>,
    /// That workspace's removed directory. Closing it frees its block, which can wait for the disk.
    pub removed_directory: Option<Arc<Dir>>,
    /// Whether it is the persistent directory of a suspended node, and still has that node's files.
    pub is_reopened: bool,
}

impl SharedState {
    pub fn new(
        mut options: WorkspaceOptions,
        events: EventSink<'_>,
        cancel: &CancellationToken,
    ) -> Result<Self> {
        let persistent_root =
            options.persistent_root.as_deref().map(PersistentRoot::open).transpose()?;
        options.persistent_root = persistent_root.as_ref().map(|root| root.path.clone());
        Ok(Self {
            sources: MountSources::new(options, events, cancel)?,
            persistent_root,
            has_created_directory: AtomicBool::new(false),
            has_changed_private_mounts: AtomicBool::new(false),
            has_reported_discarded_writes: AtomicBool::new(false),
            spare_directories: Mutex::default(),
        })
    }

    /// Returns a spare directory, the persistent one at `suspended_path`, or a new one.
    pub fn acquire_directory(
        &self,
        node_name: &str,
        suspended_path: Option<&Path>,
    ) -> Result<AcquiredDirectory> {
        if let Some(spare) = crate::lock(&self.spare_directories).pop() {
            return Ok(spare);
        }
        let reopened = self.persistent_root.as_ref().zip(suspended_path);
        let reopened = reopened.and_then(|(root, path)| root.reopen_directory(path));
        let is_reopened = reopened.is_some();
        let directory = match (reopened, &self.persistent_root) {
            (Some(directory), _) => self.remove_writable_mounts(&directory).map(|()| directory)?,
            (None, Some(root)) => root.create_directory(node_name)?,
            (None, None) => WorkspaceDirectory::new_temporary()?,
        };
        Ok(AcquiredDirectory {
            directory,
            previous_copies: Vec::new(),
            removed_directory: None,
            is_reopened,
        })
    }

    fn remove_writable_mounts(&self, directory: &WorkspaceDirectory) -> Result<()> {
        for destination in self.sources.writable.iter().map(|mount| mount.source.destination()) {
            if destination.is_empty() {
                let names = directory.handle.list_names()?;
                names.iter().try_for_each(|name| directory.handle.remove_entry(name))?;
            } else {
                directory.resolve(destination, ParentPolicy::Create)?.remove()?;
            }
        }
        Ok(())
    }

    /// Warns about the files that tools wrote in the user's read-only mounts in `directory`.
    fn report_discarded_writes(&self, directory: &WorkspaceDirectory, warn: &dyn Fn(&str)) {
        for mount in &self.sources.unprotected_mounts {
            let paths = directory.find_modified_files(&self.sources, mount.destination_path());
            if !paths.is_empty() && !self.has_reported_discarded_writes.swap(true, Relaxed) {
                let paths = snapshot::format_paths(&mount.source, &paths);
                warn(&format!(
                    "did not write back {paths}: the mount is read-only; add :rw to keep changes"
                ));
            }
        }
    }

    /// Moves the reusable mounts of a finished workspace into a spare directory, and removes the rest.
    pub fn recycle_directory(
        &self,
        mut directory: WorkspaceDirectory,
        copies: Vec<WritableCopy>,
        warn: &dyn Fn(&str),
    ) {
        let Ok(mut next) = WorkspaceDirectory::new_temporary() else { return };
        let mounts = self.sources.writable.iter().zip(copies);
        let previous_copies = mounts
            .map(|(mount, copy)| copy.move_entries(mount, &self.sources, &directory, &next))
            .collect();
        directory.recycle_read_only_mounts(&self.sources, &mut next);
        self.report_discarded_writes(&directory, warn);
        drop(directory.temp_directory);
        let removed_directory = Some(directory.handle);
        let spare = AcquiredDirectory {
            directory: next,
            previous_copies,
            removed_directory,
            is_reopened: false,
        };
        crate::lock(&self.spare_directories).push(spare);
    }
}
