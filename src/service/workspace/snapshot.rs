//! The names and metadata of a file tree at one point in time.

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use crate::base::error::{Context, Result};
use crate::base::text;
use crate::platform::fs::{self, DirEntryRef};
use crate::sys::dir::{FileType, Stat};

/// A copy holds two descriptors per level, and a process may be limited to 1,024.
const MAX_DEPTH: usize = 256;
/// The cost of creating an entry, in bytes copied.
const ENTRY_COST_BYTES: u64 = 32 << 10;
/// Copying this many bytes takes longer than one tick of a file system's clock.
const LARGE_TREE_BYTES: u64 = 1 << 20;
/// How many paths a message lists.
const MAX_LISTED_PATHS: usize = 5;

#[derive(Clone, Debug)]
pub struct FileSnapshot {
    pub name: Box<OsStr>,
    pub stat: Stat,
    /// The inode number and change time of the entry or, once it has been copied, of the copy.
    pub copy_version: (u64, i64),
    /// The hash of a regular file's content, if the copy computed one.
    pub digest: Option<u64>,
    pub link_target: Option<Box<Path>>,
    /// Sorted by name.
    pub children: Vec<FileSnapshot>,
}

/// Returns whether a scan includes an entry, given its path relative to the root of the scan.
pub type ScanFilter<'a> = &'a mut dyn FnMut(&Path, &DirEntryRef, &Stat) -> io::Result<bool>;

impl FileSnapshot {
    /// Scans the tree at `root`, without the entries that `filter` rejects or that disappear
    /// during the scan. An error names the entry by its path relative to `root`.
    pub fn scan(root: &DirEntryRef, filter: ScanFilter<'_>) -> Result<Self> {
        let mut path = PathBuf::new();
        match root.stat().and_then(|stat| Self::scan_entry(root, stat, &mut path, 0, filter)) {
            // An error of the filter, such as an exceeded limit, is not about one entry.
            Err(error) if path.is_empty() || error.kind() == ErrorKind::Other => Err(error.into()),
            result => result.context(|| path.display()),
        }
    }

    /// Scans a tree that tools wrote, without special files, partial outputs and `skipped_paths`.
    /// Entries regain the owner's read permission on disk; the snapshot has their earlier modes.
    pub fn scan_workspace(root: &DirEntryRef, skipped_paths: &[&Path]) -> Result<Self> {
        let stat = root.stat()?;
        make_readable(root, &stat);
        let snapshot = Self::scan(root, &mut |path, entry, stat| {
            let is_included = stat.file_type != FileType::Other
                && !fs::is_partial_output(&entry.name)
                && !skipped_paths.contains(&path);
            if is_included {
                make_readable(entry, stat);
            }
            Ok(is_included)
        })?;
        Ok(Self { stat, ..snapshot })
    }

    /// After an error, `path` is that of the entry that failed.
    fn scan_entry(
        entry: &DirEntryRef,
        stat: Stat,
        path: &mut PathBuf,
        depth: usize,
        filter: ScanFilter<'_>,
    ) -> io::Result<Self> {
        let (mut link_target, mut children) = (None, Vec::new());
        if stat.file_type == FileType::Symlink {
            link_target = Some(entry.parent.read_link(&entry.name)?.into());
        } else if stat.file_type == FileType::Directory {
            if depth > MAX_DEPTH {
                let message = format!("directories are nested more than {MAX_DEPTH} levels deep");
                return Err(io::Error::other(message));
            }
            let directory = entry.open_directory()?;
            let mut names = directory.list_names()?;
            names.sort_unstable();
            children.reserve_exact(names.len());
            for name in names {
                path.push(&name);
                let child = DirEntryRef { parent: directory.clone(), name };
                let result = child.stat().and_then(|stat| {
                    if filter(path, &child, &stat)? {
                        children.push(Self::scan_entry(&child, stat, path, depth + 1, filter)?);
                    }
                    Ok(())
                });
                ignore_not_found(result)?;
                path.pop();
            }
        }
        let name = entry.name.as_os_str().into();
        Ok(Self {
            name,
            stat,
            copy_version: (stat.id.1, stat.ctime),
            digest: None,
            link_target,
            children,
        })
    }

    pub fn is_directory(&self) -> bool {
        self.stat.file_type == FileType::Directory
    }

    pub fn is_file(&self) -> bool {
        self.stat.file_type == FileType::File
    }

    /// Returns the permission bits, without setuid, setgid and sticky.
    pub fn get_permissions(&self) -> u32 {
        self.stat.mode & 0o777
    }

    /// Returns whether `stat` has the inode number and change time that the copy had.
    pub fn is_copy_version(&self, stat: &Stat) -> bool {
        self.copy_version == (stat.id.1, stat.ctime)
    }

    fn find_child_index(&self, name: &OsStr) -> Option<usize> {
        self.children.binary_search_by(|child| (*child.name).cmp(name)).ok()
    }

    pub fn get_child(&self, name: &OsStr) -> Option<&Self> {
        self.find_child_index(name).map(|index| &self.children[index])
    }

    pub fn get_descendant(&self, path: &Path) -> Option<&Self> {
        path.iter().try_fold(self, Self::get_child)
    }

    /// Removes the subtree at `path` from the snapshot, and returns it if it was present.
    pub fn remove_descendant(&mut self, path: &Path) -> Option<Self> {
        let mut parent = self;
        for name in path.parent()? {
            let index = parent.find_child_index(name)?;
            parent = &mut parent.children[index];
        }
        Some(parent.children.remove(parent.find_child_index(path.file_name()?)?))
    }

    /// Calls `visit` for this entry and its descendants, parents first. Their paths extend `path`.
    pub fn visit_entries(&self, path: &mut PathBuf, visit: &mut dyn FnMut(&Path, &Self)) {
        visit(path, self);
        for child in &self.children {
            path.push(&*child.name);
            child.visit_entries(path, visit);
            path.pop();
        }
    }

    /// Returns the sum of `get_value` over this entry and its descendants.
    pub fn sum_entries(&self, get_value: fn(&Self) -> u64) -> u64 {
        let sums = self.children.iter().map(|child| child.sum_entries(get_value));
        sums.fold(get_value(self), u64::saturating_add)
    }

    /// Returns the size of a regular file, and 0 for any other entry.
    pub fn get_file_size(&self) -> u64 {
        if self.is_file() { self.stat.size } else { 0 }
    }

    /// Returns whether reusing a copy of this tree saves a noticeable amount of time.
    pub fn is_large(&self) -> bool {
        self.sum_entries(|entry| entry.get_file_size() + ENTRY_COST_BYTES) >= LARGE_TREE_BYTES
    }
}

fn make_readable(entry: &DirEntryRef, stat: &Stat) {
    let required_mode = if stat.file_type == FileType::Directory { 0o500 } else { 0o400 };
    if stat.file_type != FileType::Symlink && stat.mode & required_mode != required_mode {
        // A failure is reported when the entry is read.
        let _ = entry.set_mode(stat.mode | required_mode);
    }
}

fn ignore_not_found(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Lists the first few of `paths`, each appended to `root`, and counts the rest.
pub fn format_paths(root: &fs::TreePath, paths: &[PathBuf]) -> String {
    let listed_paths = paths.iter().take(MAX_LISTED_PATHS).map(|path| root.join(path).to_string());
    let list = listed_paths.collect::<Vec<_>>().join(", ");
    match paths.len().saturating_sub(MAX_LISTED_PATHS) {
        0 => list,
        count => format!("{list} and {}", text::format_count(count, "other path")),
    }
}
