//! The `native` backend: new namespaces, and a root file system that contains only the grants.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::layout::{LayoutEntry, Restrictions, build_layout};
use crate::base::error::Result;
use crate::platform::sandbox::{Backend, SandboxInstance};
use crate::sys::child::{ChildHandle, SpawnError, SpawnOptions};
use crate::sys::isolation::mounts::{Access, SetupStep};
use crate::sys::isolation::{
    IsolationConfig, NEW_IPC, NEW_MOUNTS, NEW_NETWORK, NEW_PIDS, NEW_USER, Preparation,
};

#[derive(Debug)]
pub struct Native {
    restrictions: Restrictions,
    deny_net: bool,
}

impl Native {
    pub fn new(deny_net: bool) -> Result<Self> {
        Ok(Self { restrictions: Restrictions::new(deny_net)?, deny_net })
    }

    /// Returns the setup that does not depend on the process's own paths, and the remaining steps.
    fn build_setup(&self, instance: &SandboxInstance) -> io::Result<(Preparation, Vec<SetupStep>)> {
        let mut namespaces = NEW_USER | NEW_MOUNTS | NEW_PIDS | NEW_IPC;
        let mut steps = SetupStep::initialize_namespace();
        if self.deny_net {
            namespaces |= NEW_NETWORK;
            steps.push(SetupStep::enable_loopback());
        }
        steps.push(SetupStep::mount_staging());
        steps.extend(SetupStep::create_masks());
        let mut builder = RootBuilder {
            instance,
            entries: &build_layout(instance),
            created_directories: HashSet::new(),
            steps,
            file_versions: Vec::new(),
        };
        builder.add_paths(false)?;
        let preparation = Preparation {
            namespaces,
            steps: std::mem::take(&mut builder.steps),
            filter: self.restrictions.filter.clone(),
            file_versions: std::mem::take(&mut builder.file_versions),
        };
        builder.add_paths(true)?;
        let mut steps = builder.steps;
        // Host paths are reachable only before `pivot_root`.
        for entry in instance.read_only_paths() {
            if let Some(source) = &entry.source {
                steps.push(SetupStep::bind_path(source, strip_root(&entry.path), Access::Read)?);
            }
        }
        steps.push(SetupStep::pivot_root());
        // A tool can replace these paths with symlinks, which must resolve inside the new root.
        for entry in instance.read_only_paths().iter().filter(|entry| entry.source.is_none()) {
            steps.push(SetupStep::bind_path(&entry.path, &entry.path, Access::Read)?);
        }
        Ok((preparation, steps))
    }
}

impl Backend for Native {
    fn has_own_root(&self) -> bool {
        true
    }

    fn is_built_in(&self) -> bool {
        true
    }

    fn spawn_child(
        &self,
        instance: &SandboxInstance,
        options: SpawnOptions,
    ) -> Result<ChildHandle, SpawnError> {
        let (preparation, steps) = self.build_setup(instance)?;
        let config = IsolationConfig {
            preparation: Some(Arc::new(preparation)),
            steps,
            rulesets: self.restrictions.socket_scope.iter().collect(),
            ..IsolationConfig::default()
        };
        config.spawn_isolated(options).map(|(handle, _)| handle)
    }
}

/// Builds the steps that populate the staged root.
struct RootBuilder<'a> {
    instance: &'a SandboxInstance,
    entries: &'a BTreeMap<PathBuf, LayoutEntry<'a>>,
    created_directories: HashSet<&'a Path>,
    steps: Vec<SetupStep>,
    /// See [`Preparation::file_versions`].
    file_versions: Vec<Option<[u64; 4]>>,
}

impl<'a> RootBuilder<'a> {
    /// Adds the entries and the masks that are beneath the process's own paths if `is_own` is true,
    /// and otherwise the rest.
    fn add_paths(&mut self, is_own: bool) -> io::Result<()> {
        let own_paths = &self.instance.confinement.own_paths;
        let is_selected = |path: &Path| own_paths.iter().any(|own| path.starts_with(own)) == is_own;
        for (path, entry) in self.entries.iter().filter(|(path, _)| is_selected(path)) {
            self.add_entry(path, entry)?;
            if !is_own && matches!(entry, LayoutEntry::Bind { .. }) {
                self.file_versions.push(get_file_version(path));
            }
        }
        for private in self.instance.private_paths.iter().filter(|it| is_selected(&it.path)) {
            self.steps.push(SetupStep::mask_path(strip_root(&private.path), private.is_directory)?);
            self.file_versions.push(get_file_version(&private.path));
        }
        Ok(())
    }

    fn add_entry(&mut self, path: &'a Path, entry: &LayoutEntry) -> io::Result<()> {
        let Self { entries, created_directories, steps, .. } = self;
        let staged = strip_root(path);
        // Inside a bind mount, the mount point already exists.
        let nearest = path.ancestors().skip(1).find_map(|ancestor| entries.get(ancestor));
        if !matches!(nearest, Some(LayoutEntry::Bind { .. })) {
            let mut directories: Vec<_> = staged.ancestors().collect();
            directories.pop();
            let is_directory = !matches!(
                entry,
                LayoutEntry::Symlink(_) | LayoutEntry::Bind { is_directory: false, .. }
            );
            for directory in directories.into_iter().skip(usize::from(!is_directory)).rev() {
                steps.extend(
                    created_directories
                        .insert(directory)
                        .then(|| SetupStep::create_directory(directory))
                        .transpose()?,
                );
            }
            if let LayoutEntry::Bind { is_directory: false, .. } = entry {
                steps.push(SetupStep::create_file(staged)?);
            }
        } else if matches!(entry, LayoutEntry::Scratch) {
            return Ok(());
        }
        steps.push(match entry {
            LayoutEntry::Bind { access, .. } => SetupStep::bind_path(path, staged, *access)?,
            LayoutEntry::Symlink(target) => SetupStep::create_symlink(staged, target)?,
            // A separate bind mount stays writable when the root becomes read-only.
            LayoutEntry::Scratch => SetupStep::bind_path(staged, staged, Access::Write)?,
            LayoutEntry::Proc => SetupStep::mount_proc(),
            LayoutEntry::Devpts => SetupStep::mount_devpts(),
            LayoutEntry::Directory => return Ok(()),
        });
        Ok(())
    }
}

/// Returns the device, inode and change time of `path`, or `None` if it cannot be examined.
fn get_file_version(path: &Path) -> Option<[u64; 4]> {
    let metadata = path.metadata().ok()?;
    Some([metadata.dev(), metadata.ino(), metadata.ctime() as u64, metadata.ctime_nsec() as u64])
}

fn strip_root(path: &Path) -> &Path {
    path.strip_prefix("/").unwrap_or(path)
}
