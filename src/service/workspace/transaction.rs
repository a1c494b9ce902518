//! Applies a node's changes to one mount source, completely or not at all.
//!
//! [`Transaction::plan`] finds conflicts and writes nothing. `stage` copies new content next to
//! its target. `apply` renames it into position and keeps what it replaces, so that `roll_back`
//! can restore the source. `finish` deletes what was kept.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind, Seek};
use std::os::unix::fs::fchown;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::copy::{self, CopyOptions};
use super::diff::{Change, ChangeKind};
use super::snapshot::FileSnapshot;
use crate::base::error::{Context, Error, Result};
use crate::platform::fs::{self, DirEntryRef, ExcludePatterns, ParentPolicy, TreePath};
use crate::sys::dir::{Dir, FileType, Stat};
use crate::sys::file;

/// The permissions that modifying a directory requires, as `access` takes them.
const WRITE_AND_SEARCH: i32 = 3;

/// Resolves paths below a root, and keeps the last parent directory open.
pub struct PathResolver {
    root: DirEntryRef,
    last_parent: Option<(PathBuf, Arc<Dir>)>,
}

impl PathResolver {
    pub fn new(root: DirEntryRef) -> Self {
        Self { root, last_parent: None }
    }

    fn resolve(&mut self, path: &Path) -> io::Result<DirEntryRef> {
        if let Some((parent_path, parent)) = &self.last_parent
            && let Some(name) = path.file_name().filter(|_| path.parent() == Some(parent_path))
        {
            return Ok(DirEntryRef::new(parent, name));
        }
        let entry = self.root.resolve(path, ParentPolicy::MustExist)?;
        self.last_parent = path.parent().map(|path| (path.into(), entry.parent.clone()));
        Ok(entry)
    }
}

/// The tree that a transaction writes to.
pub struct TransactionTarget<'a> {
    pub resolver: PathResolver,
    pub display_path: &'a TreePath,
    pub exclude: &'a ExcludePatterns,
    /// The source as it was copied in.
    pub snapshot: &'a FileSnapshot,
    /// A smaller change time in the source proves that the entry is unchanged.
    pub settled_time: i64,
    /// Whether the tree is a copy of the one in `snapshot`, so that its inodes differ.
    pub is_private_copy: bool,
}

#[derive(Clone, Copy)]
enum Action<'a> {
    Write(&'a FileSnapshot),
    Delete,
    SetPermissions(u32),
    SetModificationTime(i64),
}

struct Step<'a> {
    path: PathBuf,
    action: Action<'a>,
    /// The entry in the source when the step was planned.
    expected: Option<Stat>,
    /// The sibling that holds the new content.
    staged_name: Option<OsString>,
    /// The sibling that holds the replaced or deleted entry.
    backup_name: Option<OsString>,
    /// The earlier content of a file that was overwritten in place.
    backup_file: Option<File>,
    is_applied: bool,
}

pub struct Transaction<'a> {
    target: TransactionTarget<'a>,
    copy: PathResolver,
    steps: Vec<Step<'a>>,
    /// Read-only directories that were made writable, with their modes.
    unlocked_directories: Vec<(PathBuf, u32)>,
    /// The paths that changed both in the copy and in the source.
    pub conflicts: Vec<PathBuf>,
    /// The new paths at which the source has an excluded entry, which stays.
    pub excluded_paths: Vec<PathBuf>,
}

impl<'a> Transaction<'a> {
    /// Compares `changes`, made in the tree at `copy_root`, with the current state of `target`.
    pub fn plan(
        target: TransactionTarget<'a>,
        copy_root: DirEntryRef,
        changes: &[Change<'a>],
    ) -> Result<Self> {
        let mut transaction = Self {
            target,
            copy: PathResolver::new(copy_root),
            steps: Vec::new(),
            unlocked_directories: Vec::new(),
            conflicts: Vec::new(),
            excluded_paths: Vec::new(),
        };
        for change in changes {
            transaction.plan_change(change).context(|| transaction.describe_write(&change.path))?;
        }
        Ok(transaction)
    }

    fn describe_write(&self, path: &Path) -> String {
        format!("cannot write {}", self.target.display_path.join(path))
    }

    fn add_step(&mut self, path: &Path, action: Action<'a>, expected: Option<Stat>) {
        self.steps.push(Step {
            path: path.into(),
            action,
            expected,
            staged_name: None,
            backup_name: None,
            backup_file: None,
            is_applied: false,
        });
    }

    fn add_conflict(&mut self, path: &Path) {
        // Parallel Python processes write the same bytecode files, and any version of them is valid.
        if !path.parent().is_some_and(|parent| parent.ends_with("__pycache__")) {
            self.conflicts.push(path.into());
        }
    }

    fn plan_change(&mut self, change: &Change<'a>) -> io::Result<()> {
        let Change { ref path, kind, before, after } = *change;
        let entry = match self.target.resolver.resolve(path) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                None
            }
            entry => Some(entry?),
        };
        let stat = entry.as_ref().map(DirEntryRef::stat_if_exists).transpose()?.flatten();
        let (Some(entry), Some(stat)) = (&entry, stat) else {
            match (before, after) {
                (None, Some(after)) if entry.is_some() => {
                    self.add_step(path, Action::Write(after), None)
                }
                (_, Some(_)) if kind != ChangeKind::ModificationTime => self.add_conflict(path),
                _ => {}
            }
            return Ok(());
        };
        let is_directory = stat.file_type == FileType::Directory;
        match (kind, before, after) {
            (ChangeKind::Content, Some(before), _) => {
                let (step_count, conflict_count) = (self.steps.len(), self.conflicts.len());
                let is_deleted = self.plan_deletion(path, before, entry, stat)?;
                if let Some(after) = after {
                    self.steps.truncate(step_count);
                    if is_deleted {
                        self.add_step(path, Action::Write(after), Some(stat));
                    } else if self.conflicts.len() == conflict_count {
                        self.add_conflict(path);
                    }
                }
            }
            (_, None, _) if self.target.exclude.is_excluded(path, is_directory) => {
                self.excluded_paths.push(path.clone());
            }
            // Both sides created the directory, so their entries are merged.
            (_, None, Some(after)) if is_directory && after.is_directory() => {
                for child in &after.children {
                    let path = path.join(&*child.name);
                    self.plan_change(&Change { path, kind, before, after: Some(child) })?;
                }
            }
            (ChangeKind::ModificationTime, Some(before), Some(after)) => {
                if self.is_unchanged(before, entry, &stat) {
                    self.add_step(path, Action::SetModificationTime(after.stat.mtime), Some(stat));
                }
            }
            (_, Some(before), Some(after)) if self.is_unchanged(before, entry, &stat) => {
                self.add_step(path, Action::SetPermissions(after.get_permissions()), Some(stat));
            }
            _ => self.add_conflict(path),
        }
        Ok(())
    }

    /// Plans the deletion of the entries of `before`, and returns whether nothing else is at `path`.
    fn plan_deletion(
        &mut self,
        path: &Path,
        before: &FileSnapshot,
        entry: &DirEntryRef,
        stat: Stat,
    ) -> io::Result<bool> {
        if before.is_directory() && stat.file_type == FileType::Directory {
            let (directory, step_count) = (entry.open_directory()?, self.steps.len());
            let names = directory.list_names()?;
            // Without permission, the steps for the children remain and fail the transaction.
            let mut is_deleted = names.is_empty()
                || stat.uid == file::get_effective_uid()
                || entry.parent.check_access(&entry.name, WRITE_AND_SEARCH).is_ok();
            for name in names {
                let child = DirEntryRef::new(&directory, &name);
                is_deleted &= match before.get_child(&name) {
                    Some(before) => {
                        self.plan_deletion(&path.join(name), before, &child, child.stat()?)?
                    }
                    None => false,
                };
            }
            if !is_deleted {
                return Ok(false);
            }
            self.steps.truncate(step_count);
        } else if !self.is_unchanged(before, entry, &stat) {
            self.add_conflict(path);
            return Ok(false);
        }
        self.add_step(path, Action::Delete, Some(stat));
        Ok(true)
    }

    /// Returns whether the source's `entry` has the type, permissions and content of `before`.
    fn is_unchanged(&self, before: &FileSnapshot, entry: &DirEntryRef, stat: &Stat) -> bool {
        if let Some(link_target) = &before.link_target {
            return entry
                .parent
                .read_link(&entry.name)
                .is_ok_and(|target| *target == **link_target);
        }
        if (stat.file_type, stat.mode & 0o777) != (before.stat.file_type, before.get_permissions())
        {
            return false;
        }
        match before.digest {
            _ if before.is_directory() => true,
            _ if *stat == before.stat && stat.ctime < self.target.settled_time => true,
            Some(digest) => copy::compute_digest(entry) == Some(digest),
            None if self.target.is_private_copy => {
                (stat.size, stat.mtime) == (before.stat.size, before.stat.mtime)
            }
            None => *stat == before.stat,
        }
    }

    /// Copies all new content into the source under temporary names.
    pub fn stage(&mut self, options: CopyOptions<'_>) -> Result<()> {
        for index in 0..self.steps.len() {
            self.stage_step(index, options)
                .context(|| self.describe_write(&self.steps[index].path))?;
        }
        Ok(())
    }

    fn stage_step(&mut self, index: usize, options: CopyOptions<'_>) -> Result<()> {
        let step = &mut self.steps[index];
        if !matches!(step.action, Action::Write(_) | Action::Delete) {
            return Ok(());
        }
        let entry = self.target.resolver.resolve(&step.path)?;
        if let Err(error) = entry.parent.check_access(".".as_ref(), WRITE_AND_SEARCH) {
            // A mounted file in a directory that is not writable is overwritten in place.
            let Some(parent_path) = step.path.parent() else { return Ok(()) };
            // If the directory was copied in read-only, the tools made it writable to change it.
            let mode = Stat::from_file(entry.parent.as_file())?.mode;
            let copied_parent = self.target.snapshot.get_descendant(parent_path);
            if mode & 0o200 != 0 || copied_parent.is_none_or(|parent| parent.stat.mode != mode) {
                return Err(error.into());
            }
            entry.parent.set_mode(".".as_ref(), mode | 0o200).map_err(|_| error)?;
            self.unlocked_directories.push((parent_path.into(), mode));
        }
        let Action::Write(after) = step.action else { return Ok(()) };
        let staged =
            DirEntryRef::new(&entry.parent, step.staged_name.insert(generate_staging_name()));
        copy::copy_tree(
            &mut after.clone(),
            &self.copy.resolve(&step.path)?,
            &staged,
            None,
            options,
        )?;
        if let Some(Stat { file_type: FileType::File, uid, gid, .. }) = step.expected
            && let Ok((file, stat)) = staged.open_regular_file()
            && (stat.uid, stat.gid) != (uid, gid)
        {
            // Only root can keep the owner, and only a member can keep the group.
            let _ = fchown(&file, Some(uid), Some(gid)).or_else(|_| fchown(&file, None, Some(gid)));
        }
        Ok(())
    }

    /// Makes the staged changes visible. After an error, the caller must call `roll_back`.
    pub fn apply(&mut self) -> Result<()> {
        // Deletions come last, so that a renamed file always exists under one of its names.
        for applies_deletions in [false, true] {
            for index in 0..self.steps.len() {
                if matches!(self.steps[index].action, Action::Delete) == applies_deletions {
                    self.apply_step(index)
                        .context(|| self.describe_write(&self.steps[index].path))?;
                }
            }
        }
        Ok(())
    }

    fn apply_step(&mut self, index: usize) -> Result<()> {
        let step = &mut self.steps[index];
        let entry = self.target.resolver.resolve(&step.path)?;
        // Programs other than heddle do not take the lock.
        let get_version = |stat: Stat| match stat.file_type {
            FileType::Directory => (stat.id, 0, 0),
            _ => (stat.id, stat.size, stat.mtime),
        };
        match (step.action, step.expected) {
            (Action::SetModificationTime(_), _) => {}
            _ if entry.stat_if_exists()?.map(get_version) != step.expected.map(get_version) => {
                return Err(Error::new("it changed in the source during the write-back"));
            }
            // A directory stays accessible until `finish`.
            (Action::SetPermissions(mode), Some(stat)) if stat.file_type == FileType::Directory => {
                entry.set_mode(stat.mode & 0o7000 | mode | 0o700)?;
            }
            (Action::SetPermissions(mode), _) => entry.set_mode(mode)?,
            (Action::Write(after), Some(Stat { file_type: FileType::File, .. }))
                if after.is_file() =>
            {
                match step.replace_entry(&entry, true) {
                    // A bind-mounted file cannot be renamed.
                    Err(error)
                        if error.kind() == ErrorKind::ResourceBusy || step.path.is_empty() =>
                    {
                        step.overwrite_file(&self.copy.resolve(&step.path)?, &entry)?;
                    }
                    result => result?,
                }
            }
            _ => step.replace_entry(&entry, false)?,
        }
        step.is_applied = true;
        Ok(())
    }

    /// Restores the source. Returns the errors of the steps that could not be undone.
    pub fn roll_back(mut self) -> Vec<Error> {
        let mut errors = Vec::new();
        for step in self.steps.iter().rev() {
            if step.is_applied
                || step.staged_name.is_some()
                || step.backup_name.is_some()
                || step.backup_file.is_some()
            {
                let result =
                    self.target.resolver.resolve(&step.path).and_then(|entry| step.undo(&entry));
                errors.extend(
                    result
                        .context(|| {
                            format!("cannot restore {}", self.target.display_path.join(&step.path))
                        })
                        .err(),
                );
            }
        }
        self.lock_directories();
        errors
    }

    /// Completes an applied transaction. Returns the errors of the cleanup.
    pub fn finish(mut self) -> Vec<Error> {
        let (mut errors, mut directory_modes) = (Vec::new(), Vec::new());
        for step in &self.steps {
            let result = self.target.resolver.resolve(&step.path).and_then(|entry| {
                let mut names = step.staged_name.iter().chain(&step.backup_name);
                names.try_for_each(|name| entry.parent.remove_entry(name))?;
                match (step.action, step.expected) {
                    (Action::SetPermissions(mode), Some(stat))
                        if stat.file_type == FileType::Directory =>
                    {
                        directory_modes.push((step.path.clone(), stat.mode & 0o7000 | mode));
                    }
                    (Action::SetModificationTime(mtime), _) => {
                        // Only the owner may set the time, and it is not part of the content.
                        let _ = entry.open_regular_file().and_then(|(file, stat)| {
                            copy::copy_metadata(&file, mtime, stat.mode & 0o777)
                        });
                    }
                    _ => {}
                }
                Ok(())
            });
            errors.extend(
                result
                    .context(|| {
                        format!(
                            "cannot remove the old version of {}",
                            self.target.display_path.join(&step.path)
                        )
                    })
                    .err(),
            );
        }
        self.unlocked_directories.splice(..0, directory_modes);
        self.lock_directories();
        errors
    }

    /// Sets the modes of `unlocked_directories`, last first. Each was set once before.
    fn lock_directories(&mut self) {
        for (path, mode) in self.unlocked_directories.iter().rev() {
            let _ = self.target.resolver.resolve(path).and_then(|entry| entry.set_mode(*mode));
        }
    }
}

impl Step<'_> {
    /// Keeps `entry` under a backup name, and renames the staged entry, if any, to its name.
    /// `is_atomic` keeps a file by a hard link where possible, so that the name always exists.
    fn replace_entry(&mut self, entry: &DirEntryRef, is_atomic: bool) -> io::Result<()> {
        let DirEntryRef { parent, name } = entry;
        if self.expected.is_some() {
            if is_atomic && self.staged_name.is_none() {
                return Err(ErrorKind::PermissionDenied.into());
            }
            let backup_name = generate_staging_name();
            // In a sticky directory, a link to another user's file could not be removed again.
            let is_own = self.expected.is_some_and(|stat| stat.uid == file::get_effective_uid());
            let is_linkable =
                is_atomic && (is_own || Stat::from_file(parent.as_file())?.mode & 0o1000 == 0);
            if !is_linkable || parent.create_hard_link(name, &backup_name).is_err() {
                parent.rename_entry(name, parent, &backup_name)?;
            }
            self.backup_name = Some(backup_name);
        }
        if let Some(staged_name) = &self.staged_name {
            parent.rename_entry(staged_name, parent, name)?;
            self.staged_name = None;
        }
        Ok(())
    }

    fn overwrite_file(&mut self, copy: &DirEntryRef, entry: &DirEntryRef) -> Result<()> {
        let (file, mut backup_file) =
            (entry.parent.open_for_writing(&entry.name)?, fs::create_anonymous_file()?);
        io::copy(&mut entry.open_regular_file()?.0, &mut backup_file)?;
        self.backup_file = Some(backup_file);
        let (content, stat) = copy.open_regular_file()?;
        overwrite_content(&content, &file)?;
        // Only the owner may change the metadata.
        let _ = copy::copy_metadata(&file, stat.mtime, stat.mode & 0o777);
        Ok(())
    }

    fn undo(&self, entry: &DirEntryRef) -> io::Result<()> {
        let DirEntryRef { parent, name } = entry;
        self.staged_name.iter().try_for_each(|name| parent.remove_entry(name))?;
        match (self.action, self.expected, &self.backup_file) {
            (_, Some(stat), Some(backup_file)) => {
                let file = parent.open_for_writing(name)?;
                overwrite_content(backup_file, &file)?;
                let _ = copy::copy_metadata(&file, stat.mtime, stat.mode & 0o777);
            }
            (Action::SetPermissions(_), Some(stat), _) => entry.set_mode(stat.mode)?,
            (Action::Write(_), ..) if self.is_applied => entry.remove()?,
            _ => {}
        }
        let Some(backup_name) = &self.backup_name else { return Ok(()) };
        // Renaming a hard link onto the same inode does nothing, so the link is also removed.
        parent
            .rename_entry(backup_name, parent, name)
            .and_then(|()| parent.remove_entry(backup_name))
    }
}

fn generate_staging_name() -> OsString {
    fs::generate_name(fs::STAGING_PREFIX).into()
}

/// Writes over `target` before it truncates it, so that restoring a backup needs no free space.
fn overwrite_content(mut content: &File, mut target: &File) -> io::Result<()> {
    content.rewind()?;
    let length = io::copy(&mut content, &mut target)?;
    target.set_len(length)
}
