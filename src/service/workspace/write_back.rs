//! Ends the writable mounts of a workspace: writes their changes to the sources in one
//! transaction, or saves them.

use std::borrow::Cow;
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError};

use super::copy::CopyOptions;
use super::diff::{Change, ChangeKind};
use super::directory::WorkspaceDirectory;
use super::lock::TreeLock;
use super::mounts::{MountSources, WritableMount};
use super::safe_policy;
use super::saved_changes::SavedChanges;
use super::snapshot::{self, FileSnapshot};
use super::source::{COPY_NAME, MountLimits};
use super::transaction::{PathResolver, Transaction, TransactionTarget};
use super::writable::{CopyState, SourceLock, WritableCopy};
use crate::base::cancel::CancellationToken;
use crate::base::error::{Context, Error, ErrorKind, Result};
use crate::base::setting::Setting;
use crate::platform::fs::DirEntryRef;
use crate::sys::file;

pub type WarningSink<'a> = &'a dyn Fn(&str);

pub struct WriteBack<'a> {
    pub sources: &'a MountSources,
    /// These two have one element for each of [`MountSources::writable`].
    pub source_locks: &'a [Arc<SourceLock>],
    pub copies: &'a [WritableCopy],
    pub directory: &'a WorkspaceDirectory,
    pub saved_changes: SavedChanges,
    /// Whether the workspace directory has changes that exist nowhere else, so that it must stay.
    pub has_unsaved_changes: bool,
}

/// The two states of one mount, without the paths that must not be written back.
struct MountStates<'a> {
    mount: &'a WritableMount,
    copy: &'a WritableCopy,
    before: Cow<'a, FileSnapshot>,
    after: CopyState,
    omissions: Vec<Omission>,
}

/// Changes that a successful write-back leaves out.
struct Omission {
    reason: Cow<'static, str>,
    paths: Vec<PathBuf>,
    saved_paths: Vec<PathBuf>,
}

impl<'a> WriteBack<'a> {
    /// Writes the changes of all mounts to their sources. After an error, no source has changed.
    pub fn commit(&mut self, cancel: &CancellationToken, warn: WarningSink<'_>) -> Result<()> {
        let mut states = Vec::new();
        for (mount, copy) in self.sources.writable.iter().zip(self.copies) {
            states.push(self.scan_mount(mount, copy).map_err(mark_unrecoverable)?);
        }
        let changes: Vec<_> = states.iter().map(MountStates::find_changes).collect();
        let excluded_paths = self.write_changes(&states, &changes, cancel, warn)?;
        for (state, paths) in states.iter_mut().zip(excluded_paths) {
            let reason = "the source has an excluded entry there".into();
            state.omissions.push(Omission { reason, saved_paths: paths.clone(), paths });
            for Omission { reason, paths, saved_paths } in
                state.omissions.iter().filter(|it| !it.paths.is_empty())
            {
                let paths = snapshot::format_paths(&state.mount.source.mount.source, paths);
                let mut message = format!("did not write back {paths}: {reason}");
                if !saved_paths.is_empty() && !state.mount.is_private {
                    self.save_entries(state.mount, &state.after.root, saved_paths);
                    if let Some(location) =
                        self.saved_changes.path().filter(|_| !self.has_unsaved_changes)
                    {
                        message +=
                            &format!("; the node's version is saved in {}", location.display());
                    }
                }
                warn(&message);
            }
        }
        Ok(())
    }

    /// Saves the changed files of the user's mounts. Returns whether any of them had changes.
    pub fn save_all_changes(&mut self) -> bool {
        let mut has_changes = false;
        for (mount, copy) in
            self.sources.writable.iter().zip(self.copies).filter(|(mount, _)| !mount.is_private)
        {
            let Ok(after) = copy.scan(mount, self.sources, self.directory) else {
                (has_changes, self.has_unsaved_changes) = (true, true);
                continue;
            };
            let (mount_has_changes, paths) = list_changed_files(copy, &after);
            has_changes |= mount_has_changes;
            self.save_entries(mount, &after.root, &paths);
        }
        has_changes
    }

    /// A persistent workspace keeps the entries itself.
    fn save_entries(&mut self, mount: &WritableMount, root: &DirEntryRef, paths: &[PathBuf]) {
        self.has_unsaved_changes |= !paths.is_empty()
            && (self.directory.temp_directory.is_none()
                || self
                    .saved_changes
                    .move_entries(root, mount.source.destination(), paths)
                    .is_err());
    }

    fn scan_mount(
        &self,
        mount: &'a WritableMount,
        copy: &'a WritableCopy,
    ) -> Result<MountStates<'a>> {
        let after = copy.scan(mount, self.sources, self.directory);
        let mut after =
            after.context(|| format!("cannot write back {}", mount.source.mount.source))?;
        let (mut before, mut omissions) = (Cow::Borrowed(&copy.snapshot), Vec::new());
        let mut killed_paths = copy.list_killed_call_paths(&after.snapshot);
        let killed_reason =
            "a tool call was killed after modifying it, so the source keeps its version";
        if after.is_displaced || killed_paths.iter().any(|path| path.is_empty()) {
            let reason = if after.is_displaced {
                "the mount itself was moved, removed or replaced in the workspace"
            } else {
                killed_reason
            };
            let saved_paths = list_changed_files(copy, &after).1;
            omissions.push(Omission {
                reason: reason.into(),
                paths: vec![PathBuf::new()],
                saved_paths,
            });
            after.is_displaced = true;
            return Ok(MountStates { mount, copy, before, after, omissions });
        }
        let mut saved_paths = Vec::new();
        killed_paths.retain(|path| {
            let (old, new) =
                (before.to_mut().remove_descendant(path), after.snapshot.remove_descendant(path));
            let changes =
                copy.create_differ(&after.root).find_changes(path, old.as_ref(), new.as_ref());
            let is_changed =
                changes.iter().any(|change| change.kind != ChangeKind::ModificationTime);
            saved_paths.extend((is_changed && new.is_some()).then(|| path.clone()));
            is_changed
        });
        omissions.push(Omission { reason: killed_reason.into(), paths: killed_paths, saved_paths });
        if self.sources.sandbox.is_some() && !mount.is_private {
            let differ = copy.create_differ(&after.root);
            for (paths, subject) in [
                (
                    safe_policy::exclude_escaping_symlinks(before.to_mut(), &mut after.snapshot),
                    "add symbolic links that may lead outside the mount",
                ),
                (
                    safe_policy::exclude_git_changes(&differ, before.to_mut(), &mut after.snapshot),
                    "change a repository's hooks or configuration",
                ),
            ] {
                let reason = format!("under {}, tools cannot {subject}", Setting::Safe).into();
                omissions.push(Omission { reason, paths, saved_paths: Vec::new() });
            }
        }
        Ok(MountStates { mount, copy, before, after, omissions })
    }

    /// Runs the transactions under the locks of their sources. Returns, for each mount, the paths
    /// that collided with excluded entries.
    fn write_changes(
        &self,
        states: &[MountStates<'_>],
        changes: &[Vec<Change<'_>>],
        cancel: &CancellationToken,
        warn: WarningSink<'_>,
    ) -> Result<Vec<Vec<PathBuf>>> {
        let changed_indices: Vec<_> =
            (0..states.len()).filter(|index| !changes[*index].is_empty()).collect();
        let (mut guards, mut lock_paths) = (Vec::new(), Vec::new());
        for &index in &changed_indices {
            guards.push(self.source_locks[index].write().unwrap_or_else(PoisonError::into_inner));
            let mount = states[index].mount;
            lock_paths.extend((!mount.is_private).then_some(mount.lock_path.as_path()));
        }
        let _tree_lock = TreeLock::acquire_exclusive(&lock_paths, cancel)?;
        let (mut transactions, mut conflicts) = (Vec::new(), Vec::new());
        let mut excluded_paths = vec![Vec::new(); states.len()];
        for (&index, private_copy) in changed_indices.iter().zip(&mut guards) {
            let MountStates { mount, copy, before, after, .. } = &states[index];
            let (source, display_path) = (&mount.source, &mount.source.mount.source);
            let mut open_root = || -> Result<_> {
                if mount.is_private && private_copy.is_none() {
                    let root = DirEntryRef::from_canonical_path(&source.path)?;
                    let mut snapshot =
                        source.scan(&root, MountLimits::NONE, &[], &|_| (), cancel)?.snapshot;
                    **private_copy =
                        Some(source.copy_to_temp_directory(&mut snapshot, &|_| (), cancel)?);
                }
                Ok(match &**private_copy {
                    Some(directory) => DirEntryRef::new(directory.handle(), COPY_NAME.as_ref()),
                    None => DirEntryRef::from_canonical_path(&source.path)?,
                })
            };
            let target = TransactionTarget {
                resolver: PathResolver::new(
                    open_root()
                        .context(|| format!("cannot write back {display_path}"))
                        .map_err(mark_unrecoverable)?,
                ),
                display_path,
                exclude: &source.mount.exclude,
                snapshot: before,
                settled_time: copy.source_settled_time,
                is_private_copy: mount.is_private,
            };
            let mut transaction = Transaction::plan(target, after.root.clone(), &changes[index])
                .map_err(mark_unrecoverable)?;
            if !transaction.conflicts.is_empty() {
                conflicts.push(snapshot::format_paths(display_path, &transaction.conflicts));
            }
            excluded_paths[index] = std::mem::take(&mut transaction.excluded_paths);
            transactions.push(transaction);
        }
        if !conflicts.is_empty() {
            let paths = conflicts.join(", ");
            return Err(Error::new(format!(
                "write-back conflict: {paths} changed both in the node and in the source"
            )));
        }
        let flushes_files = !lock_paths.iter().all(|path| file::is_on_local_file_system(path));
        let options = CopyOptions { cancel: Some(cancel), flushes_files, ..CopyOptions::default() };
        let result =
            (transactions.iter_mut().try_for_each(|transaction| transaction.stage(options)))
                .and_then(|()| transactions.iter_mut().try_for_each(Transaction::apply));
        for transaction in transactions.into_iter().rev() {
            let errors =
                if result.is_ok() { transaction.finish() } else { transaction.roll_back() };
            errors.iter().for_each(|error| warn(&error.to_string()));
        }
        result.map(|()| excluded_paths).map_err(mark_unrecoverable)
    }
}

impl MountStates<'_> {
    fn find_changes(&self) -> Vec<Change<'_>> {
        if self.after.is_displaced {
            return Vec::new();
        }
        let differ = self.copy.create_differ(&self.after.root);
        differ.find_changes(Path::new(""), Some(&self.before), Some(&self.after.snapshot))
    }
}

/// Makes `error` fail the run. A conflict, in contrast, fails only the node, which a retry can fix.
fn mark_unrecoverable(error: Error) -> Error {
    error.with_default_kind(ErrorKind::WriteBack)
}

/// Returns whether the copy has any change, and the paths of its new and modified entries.
fn list_changed_files(copy: &WritableCopy, after: &CopyState) -> (bool, Vec<PathBuf>) {
    if after.is_displaced && after.snapshot.children.is_empty() {
        return (false, Vec::new());
    }
    let differ = copy.create_differ(&after.root);
    let mut changes =
        differ.find_changes(Path::new(""), Some(&copy.snapshot), Some(&after.snapshot));
    changes.retain(|change| change.kind != ChangeKind::ModificationTime);
    let has_changes = !changes.is_empty();
    changes.retain(|change| {
        change.after.is_some_and(|entry| change.kind == ChangeKind::Content || entry.is_file())
    });
    (has_changes, changes.into_iter().map(|change| change.path).collect())
}
