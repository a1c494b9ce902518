//! Access to directory entries that never follows a symlink.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;

use crate::sys::dir::{Dir, FileType, Stat};

/// How [`DirEntryRef::resolve`] treats the parent directories of a path.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ParentPolicy {
    MustExist,
    /// Creates missing parents, and replaces parents that are not directories.
    Create,
}

/// A name in an open directory. The entry need not exist.
#[derive(Clone, Debug)]
pub struct DirEntryRef {
    pub parent: Arc<Dir>,
    pub name: OsString,
}

impl DirEntryRef {
    pub fn new(parent: &Arc<Dir>, name: &OsStr) -> Self {
        Self { parent: parent.clone(), name: name.into() }
    }

    /// Returns the entry that refers to `directory` itself.
    pub fn from_directory(directory: &Arc<Dir>) -> Self {
        Self::new(directory, ".".as_ref())
    }

    /// Returns the entry at the canonical `path`. Fails if a parent has become a symlink.
    pub fn from_canonical_path(path: &Path) -> io::Result<Self> {
        let root = Self::from_directory(&Arc::new(Dir::open("/".as_ref())?));
        root.resolve(path.strip_prefix("/").unwrap_or(path), ParentPolicy::MustExist)
    }

    /// Returns the entry at `relative_path` below this one, or this one for the empty path.
    pub fn resolve(&self, relative_path: &Path, policy: ParentPolicy) -> io::Result<Self> {
        relative_path.iter().try_fold(self.clone(), |entry, name| {
            let parent = match policy {
                _ if entry.name == "." => entry.parent,
                ParentPolicy::MustExist => entry.open_directory()?,
                ParentPolicy::Create => entry.replace_with_directory()?,
            };
            Ok(Self { parent, name: name.into() })
        })
    }

    pub fn stat(&self) -> io::Result<Stat> {
        self.parent.stat_entry(&self.name)
    }

    pub fn stat_if_exists(&self) -> io::Result<Option<Stat>> {
        match self.stat() {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            stat => stat.map(Some),
        }
    }

    /// Fails with `NotADirectory` for a symlink.
    pub fn open_directory(&self) -> io::Result<Arc<Dir>> {
        self.parent.open_directory(&self.name).map(Arc::new).map_err(|error| match self.stat() {
            Ok(Stat { file_type: FileType::Symlink, .. }) => {
                let message = format!("{} is a symbolic link", self.name.display());
                io::Error::new(ErrorKind::NotADirectory, message)
            }
            _ => error,
        })
    }

    /// Opens the entry for reading, and returns its status. Fails unless it is a regular file.
    pub fn open_regular_file(&self) -> io::Result<(File, Stat)> {
        let file = self.parent.open_file(&self.name)?;
        let stat = Stat::from_file(&file)?;
        if stat.file_type != FileType::File {
            return Err(io::Error::other("not a regular file"));
        }
        Ok((file, stat))
    }

    /// Opens the directory, after creating it with `mode` if it is missing.
    pub fn ensure_directory(&self, mode: u32) -> io::Result<Arc<Dir>> {
        match self.parent.create_directory(&self.name, mode) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
            _ => self.open_directory(),
        }
    }

    fn replace_with_directory(&self) -> io::Result<Arc<Dir>> {
        if self.stat_if_exists()?.is_some_and(|stat| stat.file_type != FileType::Directory) {
            self.remove()?;
        }
        self.ensure_directory(0o755)
    }

    pub fn set_mode(&self, mode: u32) -> io::Result<()> {
        self.parent.set_mode(&self.name, mode)
    }

    /// Removes the entry recursively. A missing entry is not an error.
    pub fn remove(&self) -> io::Result<()> {
        self.parent.remove_entry(&self.name)
    }

    /// Renames the entry to `target`, which may be in another directory.
    pub fn move_to(&self, target: &Self) -> io::Result<()> {
        let rename = || self.parent.rename_entry(&self.name, &target.parent, &target.name);
        let error = match rename() {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => error,
            result => return result,
        };
        // Moving a directory updates its `..` entry, which requires write permission on it.
        let Stat { file_type, mode, .. } = self.stat()?;
        if file_type != FileType::Directory || mode & 0o200 != 0 {
            return Err(error);
        }
        self.set_mode(mode | 0o200)?;
        let result = rename();
        if result.is_ok() { target } else { self }.set_mode(mode).and(result)
    }
}
