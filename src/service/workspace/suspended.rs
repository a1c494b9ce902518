//! The files of a suspended node, which are stored with its session and restored on resume.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::{Value, json};

use super::copy::{self, CopyOptions};
use super::directory::WorkspaceDirectory;
use super::mounts::{MountSources, RESULTS_DIRECTORY};
use super::snapshot::FileSnapshot;
use crate::base::error::{Context, Error, Result};
use crate::base::time;
use crate::platform::fs::DirEntryRef;
use crate::sys::dir::{Dir, FileType};

/// What a checkpoint records about a workspace.
#[derive(Clone, Debug, Default)]
pub struct SuspendedWorkspace {
    /// The directory in the session's store, if the node had files outside its mounts.
    files_path: Option<PathBuf>,
    /// The node's persistent workspace.
    pub persistent_path: Option<PathBuf>,
}

impl SuspendedWorkspace {
    /// Parses the result of [`Self::to_json`]. Fails if the files are missing from `store`.
    pub fn from_json(value: &Value, store: &Path) -> Result<Self> {
        let files = value["files"].as_str().map(|name| (name, store.join(name)));
        if let Some((name, path)) = &files
            && (path.file_name() != Some(name.as_ref()) || !path.is_dir())
        {
            let message = format!("the suspended node's files are not at {}", path.display());
            return Err(Error::new(message).with_hint("restore them, or start a new session"));
        }
        let persistent_path = value["kept"].as_str().map(Into::into);
        Ok(Self { files_path: files.map(|(_, path)| path), persistent_path })
    }

    /// Returns null if there is nothing to restore.
    pub fn to_json(&self) -> Value {
        let files = self.files_path.as_ref().and_then(|path| path.file_name()?.to_str());
        match (files, self.persistent_path.as_ref().and_then(|path| path.to_str())) {
            (None, None) => Value::Null,
            (files, kept) => json!({"files": files, "kept": kept}),
        }
    }

    /// Copies the content of `directory`, except mounts and `.heddle`, to a new entry of `store`.
    pub fn save(
        directory: &WorkspaceDirectory,
        sources: &MountSources,
        store: &Path,
    ) -> Result<Self> {
        let persistent_path = directory.temp_directory.is_none().then(|| directory.path.clone());
        let mut suspended = Self { files_path: None, persistent_path };
        let root = DirEntryRef::from_directory(&directory.handle);
        let mut snapshot = FileSnapshot::scan_workspace(&root, &sources.list_destinations())?;
        if sources.writable.iter().any(|mount| mount.source.destination().is_empty()) {
            snapshot.children.retain(|child| *child.name == *RESULTS_DIRECTORY);
        }
        if !snapshot.children.is_empty() {
            let path = suspended.files_path.insert(store.join(time::generate_uuid()));
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&path)
                .context(|| path.display())?;
            copy::copy_tree(&mut snapshot, &root, &open_root(path)?, None, CopyOptions::default())?;
        }
        Ok(suspended)
    }

    /// Copies the saved files into `directory`, whose existing entries take precedence.
    pub fn restore(&self, directory: &WorkspaceDirectory) -> Result<()> {
        let Some(path) = &self.files_path else { return Ok(()) };
        let root = open_root(path)?;
        merge_directory(&mut FileSnapshot::scan_workspace(&root, &[])?, &root, &directory.handle)
    }
}

fn open_root(path: &Path) -> Result<DirEntryRef> {
    Ok(DirEntryRef::from_directory(&Arc::new(Dir::open(path)?)))
}

/// Copies the descendants of `snapshot` that `target_directory` lacks.
fn merge_directory(
    snapshot: &mut FileSnapshot,
    source: &DirEntryRef,
    target_directory: &Arc<Dir>,
) -> Result<()> {
    let source_directory = source.open_directory()?;
    for child in &mut snapshot.children {
        let source = DirEntryRef::new(&source_directory, &child.name);
        let target = DirEntryRef::new(target_directory, &child.name);
        match target.stat_if_exists()?.map(|stat| stat.file_type) {
            None => copy::copy_tree(child, &source, &target, None, CopyOptions::default())?,
            Some(FileType::Directory) if child.is_directory() => {
                merge_directory(child, &source, &target.open_directory()?)?;
            }
            Some(_) => {}
        }
    }
    Ok(())
}

/// Removes the entries of `store` that `checkpoint`, which is already on disk, does not name.
pub fn prune_saved_workspaces(store: &Path, checkpoint: &Value) {
    let Ok(directory) = Dir::open(store) else { return };
    let names = directory.list_names().unwrap_or_default();
    let text = if names.is_empty() { String::new() } else { checkpoint.to_string() };
    for name in names.iter().filter(|name| !text.contains(&*name.to_string_lossy())) {
        // An entry that cannot be removed now is removed with the last checkpoint.
        let _ = directory.remove_entry(name);
    }
}
