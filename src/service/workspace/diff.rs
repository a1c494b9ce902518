//! Finds what tools changed in the copy of a writable mount.

use std::path::{Path, PathBuf};

use super::clock::CopyTime;
use super::copy;
use super::snapshot::FileSnapshot;
use crate::platform::fs::{DirEntryRef, ParentPolicy};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ChangeKind {
    /// The entry was created, deleted or replaced, together with its descendants.
    Content,
    Permissions,
    /// Only a file's modification time differs. Such a change never conflicts.
    ModificationTime,
}

#[derive(Clone)]
pub struct Change<'a> {
    /// Relative to the mount root.
    pub path: PathBuf,
    pub kind: ChangeKind,
    /// The entry as it was copied in.
    pub before: Option<&'a FileSnapshot>,
    /// The entry as the tools left it.
    pub after: Option<&'a FileSnapshot>,
}

/// Compares snapshots of one mount, and reads the files whose metadata is inconclusive.
pub struct Differ<'a> {
    pub copy_root: &'a DirEntryRef,
    /// The canonical path from which the mount was copied.
    pub source_path: &'a Path,
    pub copy_time: CopyTime,
}

impl Differ<'_> {
    /// Returns the changes at and below `path`, parents first.
    pub fn find_changes<'a>(
        &self,
        path: &Path,
        before: Option<&'a FileSnapshot>,
        after: Option<&'a FileSnapshot>,
    ) -> Vec<Change<'a>> {
        let mut changes = Vec::new();
        self.compare_entries(&mut path.into(), before, after, &mut changes);
        changes
    }

    fn compare_entries<'a>(
        &self,
        path: &mut PathBuf,
        before: Option<&'a FileSnapshot>,
        after: Option<&'a FileSnapshot>,
        changes: &mut Vec<Change<'a>>,
    ) {
        let mut add_change =
            |kind| changes.push(Change { path: path.clone(), kind, before, after });
        let (before, after) = match (before, after) {
            (None, None) => return,
            (Some(before), Some(after)) if self.has_same_content(path, before, after) => {
                (before, after)
            }
            _ => return add_change(ChangeKind::Content),
        };
        if before.link_target.is_none() && before.get_permissions() != after.get_permissions() {
            add_change(ChangeKind::Permissions);
        }
        if before.is_file()
            && before.stat.mtime != after.stat.mtime
            && !before.is_copy_version(&after.stat)
        {
            add_change(ChangeKind::ModificationTime);
        }
        let (mut old_children, mut new_children) = (&before.children[..], &after.children[..]);
        while let Some(name) = old_children
            .first()
            .into_iter()
            .chain(new_children.first())
            .map(|child| &*child.name)
            .min()
        {
            let [old_child, new_child] = [&mut old_children, &mut new_children].map(|children| {
                children.first().filter(|child| *child.name == *name)?;
                children.split_off_first()
            });
            path.push(name);
            self.compare_entries(path, old_child, new_child, changes);
            path.pop();
        }
    }

    /// Two directories always have the same content: their children are compared separately.
    fn has_same_content(&self, path: &Path, before: &FileSnapshot, after: &FileSnapshot) -> bool {
        if !(before.is_file() && after.is_file()) {
            return before.stat.file_type == after.stat.file_type
                && before.link_target == after.link_target;
        }
        if before.is_copy_version(&after.stat) && self.copy_time.is_unmodified(&after.stat) {
            return true;
        }
        let compute_source_digest = || {
            let source_root = DirEntryRef::from_canonical_path(self.source_path).ok()?;
            let source = source_root.resolve(path, ParentPolicy::MustExist).ok()?;
            (source.stat().ok()? == before.stat).then(|| copy::compute_digest(&source))?
        };
        // A source that shrank during the copy has another size than its unchanged copy.
        (before.stat.size == after.stat.size || before.is_copy_version(&after.stat))
            && before.digest.or_else(compute_source_digest).is_some_and(|digest| {
                let copy = self.copy_root.resolve(path, ParentPolicy::MustExist);
                copy.is_ok_and(|copy| copy::compute_digest(&copy) == Some(digest))
            })
    }
}
