//! The changes of confined tools that are not written back, because they would take effect
//! outside the sandbox: Git hooks and configuration, and symlinks that leave the mount.

use std::path::{Component, Path, PathBuf};

use super::diff::{ChangeKind, Differ};
use super::snapshot::FileSnapshot;

/// The entries of a Git directory that make Git run programs. `commondir` redirects the others.
const PROTECTED_GIT_ENTRIES: [&str; 4] = ["hooks", "config", "config.worktree", "commondir"];
/// The kernel's limit of symlinks in one path resolution.
const MAX_SYMLINK_COUNT: usize = 40;

/// Removes the protected entries of the repositories in `before` from both snapshots, so that
/// write-back ignores them. Returns the paths of those that had changed.
pub fn exclude_git_changes(
    differ: &Differ<'_>,
    before: &mut FileSnapshot,
    after: &mut FileSnapshot,
) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    before.visit_entries(&mut PathBuf::new(), &mut |path, entry| {
        if !is_git_directory(entry) {
            return;
        }
        let current = after.get_descendant(path);
        if !entry.is_directory() || current.is_some_and(|current| !current.is_directory()) {
            // A `.git` file or symlink selects another directory's hooks and configuration.
            return paths.push(path.to_path_buf());
        }
        let children =
            entry.children.iter().chain(current.iter().flat_map(|entry| &entry.children));
        for child in children {
            // The source may be on a case-insensitive file system.
            if PROTECTED_GIT_ENTRIES.iter().any(|name| child.name.eq_ignore_ascii_case(name)) {
                paths.push(path.join(&*child.name));
            }
        }
    });
    paths.retain(|path| {
        let (before, after) = (before.remove_descendant(path), after.remove_descendant(path));
        let changes = differ.find_changes(path, before.as_ref(), after.as_ref());
        changes.iter().any(|change| change.kind != ChangeKind::ModificationTime)
    });
    paths
}

/// Also recognises bare repositories, submodules and linked worktrees.
fn is_git_directory(entry: &FileSnapshot) -> bool {
    let has_child = |name: &str| entry.get_child(name.as_ref()).is_some();
    *entry.name == *".git" || has_child("HEAD") && (has_child("objects") || has_child("commondir"))
}

/// Removes the paths of new symlinks that leave the mount from both snapshots, and returns them.
pub fn exclude_escaping_symlinks(
    before: &mut FileSnapshot,
    after: &mut FileSnapshot,
) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    after.visit_entries(&mut PathBuf::new(), &mut |path, entry| {
        if entry.link_target.is_some()
            && before.get_descendant(path).is_none_or(|old| old.link_target != entry.link_target)
            && resolve_path(after, &mut PathBuf::new(), path, &mut 0).is_none()
        {
            paths.push(path.to_path_buf());
        }
    });
    for path in &paths {
        before.remove_descendant(path);
        after.remove_descendant(path);
    }
    paths
}

/// Appends `path` to `resolved`, following the symlinks of `root`. Returns `None` if the result is
/// outside `root`, or could be after a later change.
fn resolve_path(
    root: &FileSnapshot,
    resolved: &mut PathBuf,
    path: &Path,
    symlink_count: &mut usize,
) -> Option<()> {
    let mut follows_name = false;
    for component in path.components() {
        match component {
            Component::CurDir => {}
            // `name/..` leaves the mount as soon as `name` becomes a symlink to the mount root.
            Component::ParentDir if !follows_name => resolved.pop().then_some(())?,
            Component::Normal(name) => {
                follows_name = true;
                resolved.push(name);
                let entry = root.get_descendant(resolved);
                // Past the limit, the kernel fails the resolution, so a cycle leaves nothing.
                if let Some(target) = entry.and_then(|entry| entry.link_target.as_ref())
                    && *symlink_count < MAX_SYMLINK_COUNT
                {
                    *symlink_count += 1;
                    resolved.pop();
                    resolve_path(root, resolved, target, symlink_count)?;
                }
            }
            _ => return None,
        }
    }
    Some(())
}
