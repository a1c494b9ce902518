//! File system access: read-only trees on disk or in an archive, and temporary files.
//!
//! Validation reads through [`TreePath`], so it checks a bundle without unpacking it.

mod dir_entry;
mod exclude;
mod listing;
mod temp;

use std::borrow::Cow;
use std::ffi::OsString;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;
use std::{fmt, fs};

use crate::base::cancel::CancellableReader;
use crate::base::error::{Context, Error, Result};
use crate::base::sort;
use crate::base::text;

pub use crate::sys::dir::FileType;
pub use dir_entry::{DirEntryRef, ParentPolicy};
pub use exclude::ExcludePatterns;
pub use listing::{ArchiveTree, Bytes, MemoryTree};
pub use temp::{
    AtomicFile, STAGING_PREFIX, TempDir, create_anonymous_file, generate_name, get_temp_root,
    is_generated_name, is_partial_output, remove_stale_directories, spool_reader,
};

#[derive(Clone, Copy, Debug)]
pub struct Metadata {
    pub kind: FileType,
    /// 0 unless the entry is a regular file.
    pub size: u64,
    /// Whether the entry is a regular file with any execute bit.
    pub executable: bool,
    /// The permission bits, without setuid, setgid and sticky.
    pub mode: u32,
    /// `None` for an archive entry.
    pub modified: Option<SystemTime>,
    /// The device and inode numbers; `None` for an archive entry.
    pub identity: Option<(u64, u64)>,
}

impl From<fs::Metadata> for Metadata {
    fn from(metadata: fs::Metadata) -> Self {
        let kind = match metadata.file_type() {
            kind if kind.is_file() => FileType::File,
            kind if kind.is_dir() => FileType::Directory,
            kind if kind.is_symlink() => FileType::Symlink,
            _ => FileType::Other,
        };
        Self {
            kind,
            size: if kind == FileType::File { metadata.len() } else { 0 },
            executable: kind == FileType::File && metadata.mode() & 0o111 != 0,
            mode: metadata.mode() & 0o777,
            modified: metadata.modified().ok(),
            identity: Some((metadata.dev(), metadata.ino())),
        }
    }
}

/// A path on disk or in an archive. It displays as the user or the bundle wrote it.
#[derive(Clone)]
pub struct TreePath {
    display_path: PathBuf,
    location: Location,
}

#[derive(Clone)]
enum Location {
    Disk(PathBuf),
    /// `disk` is the source file of the entry, if it has one.
    Archive {
        tree: Arc<dyn ArchiveTree>,
        name: String,
        disk: Option<PathBuf>,
    },
}

impl TreePath {
    pub fn from_disk(path: impl Into<PathBuf>) -> Self {
        let path = path.into();
        Self { display_path: path.clone(), location: Location::Disk(path) }
    }

    pub fn from_tree(tree: Arc<dyn ArchiveTree>) -> Self {
        listing::create_path(&tree, String::new())
    }

    /// Returns the same path, displayed as `display_path` in messages.
    pub fn with_display_path(self, display_path: impl Into<PathBuf>) -> Self {
        Self { display_path: display_path.into(), ..self }
    }

    /// Returns the path on disk, which may be relative, or `None` if the entry is not unpacked.
    pub fn as_disk_path(&self) -> Option<&Path> {
        match &self.location {
            Location::Disk(path) => Some(path),
            Location::Archive { disk, .. } => disk.as_deref(),
        }
    }

    /// Returns the full name of an archive entry, or `None` for a path on disk.
    pub fn entry_name(&self) -> Option<&str> {
        match &self.location {
            Location::Disk(_) => None,
            Location::Archive { name, .. } => Some(name),
        }
    }

    /// Returns the absolute path on disk with symlinks resolved. Fails if it does not exist.
    pub fn canonicalize(&self) -> Result<PathBuf> {
        let path = self.as_disk_path().ok_or_else(|| Error::new("is not unpacked"));
        path.and_then(|path| Ok(path.canonicalize()?)).context(|| self)
    }

    /// Returns the last component, which is empty for a path such as `..`.
    pub fn file_name(&self) -> Cow<'_, str> {
        let path = match &self.location {
            Location::Disk(path) => path,
            Location::Archive { name, .. } => Path::new(name),
        };
        path.file_name().unwrap_or_default().to_string_lossy()
    }

    /// Appends `path`. In an archive, a result outside the root does not exist.
    pub fn join(&self, path: impl AsRef<Path>) -> Self {
        let path = path.as_ref();
        match &self.location {
            // `Path::join` would append a slash, which is invalid after a file name.
            _ if path.as_os_str().is_empty() => self.clone(),
            Location::Disk(disk) => {
                Self::from_disk(disk.join(path)).with_display_path(self.display_path.join(path))
            }
            Location::Archive { tree, name, .. } => listing::create_path(
                tree,
                listing::resolve_name(tree.listing(), name, &path.to_string_lossy()),
            ),
        }
    }

    /// Returns the directory that contains this entry.
    pub fn parent(&self) -> Self {
        let get_parent = |path: &Path| path.parent().unwrap_or(path).to_path_buf();
        match &self.location {
            Location::Disk(disk) => {
                let directory = Some(get_parent(disk)).filter(|path| !path.as_os_str().is_empty());
                Self::from_disk(directory.unwrap_or(".".into()))
                    .with_display_path(get_parent(&self.display_path))
            }
            Location::Archive { tree, name, .. } => listing::create_path(
                tree,
                name.rsplit_once('/').map_or("", |(directory, _)| directory).into(),
            ),
        }
    }

    /// Returns the metadata, following symlinks. The error names the path.
    pub fn metadata(&self) -> Result<Metadata> {
        let metadata = match &self.location {
            Location::Disk(path) => fs::metadata(path).map(Metadata::from),
            Location::Archive { tree, name, .. } => match tree.listing().get(name) {
                None if !name.is_empty() => Err(io::Error::other("No such file or directory")),
                entry => Ok(listing::get_entry_metadata(entry)),
            },
        };
        metadata.context(|| self)
    }

    pub fn exists(&self) -> bool {
        self.metadata().is_ok()
    }

    pub fn is_file(&self) -> bool {
        self.metadata().is_ok_and(|metadata| metadata.kind == FileType::File)
    }

    pub fn is_directory(&self) -> bool {
        self.metadata().is_ok_and(|metadata| metadata.kind == FileType::Directory)
    }

    pub fn is_executable(&self) -> bool {
        self.metadata().is_ok_and(|metadata| metadata.executable)
    }

    /// Returns whether this path exists and, with symlinks resolved, is `directory` or is below it.
    pub fn is_inside(&self, directory: &Self) -> bool {
        match (&self.location, &directory.location) {
            (Location::Archive { name, .. }, Location::Archive { name: directory_name, .. }) => {
                self.exists() && Path::new(name).starts_with(directory_name)
            }
            _ => {
                matches!((self.canonicalize(), directory.canonicalize()), (Ok(a), Ok(b)) if a.starts_with(&b))
            }
        }
    }

    /// Returns the entries of this directory, sorted bytewise by name.
    pub fn list_children(&self) -> Result<Vec<Self>> {
        Ok(self.read_directory()?.iter().map(|(name, _)| self.join(name)).collect())
    }

    /// Returns the name and metadata of each entry, sorted bytewise. Symlinks are not followed.
    pub fn read_directory(&self) -> Result<Vec<(OsString, Metadata)>> {
        let mut children = Vec::new();
        match &self.location {
            Location::Disk(path) => {
                for child in fs::read_dir(path).context(|| self)? {
                    let child = child.context(|| self)?;
                    let name = child.file_name();
                    let metadata = child.metadata().context(|| self.join(&name))?;
                    children.push((name, metadata.into()));
                }
                sort::sort_items_by(&mut children, |a, b| a.0.cmp(&b.0));
            }
            Location::Archive { .. } if self.metadata()?.kind != FileType::Directory => {
                return Err(Error::new("Not a directory").with_context(self));
            }
            Location::Archive { tree, name, .. } => {
                for child in tree.listing().list_children(name) {
                    children
                        .push((child.path.name().into(), listing::get_entry_metadata(Some(child))));
                }
            }
        }
        Ok(children)
    }

    /// Appends to `files` each file below this directory whose name `is_match` accepts. Follows no
    /// symlink, and skips unreadable directories.
    pub fn find_files(&self, is_match: &dyn Fn(&str) -> bool, files: &mut Vec<Self>) {
        match &self.location {
            Location::Disk(path) => {
                for child in fs::read_dir(path).into_iter().flatten().flatten() {
                    let name = child.file_name();
                    match child.file_type() {
                        Ok(kind) if kind.is_dir() => self.join(name).find_files(is_match, files),
                        Ok(kind) if kind.is_file() && name.to_str().is_some_and(is_match) => {
                            files.push(self.join(name))
                        }
                        _ => {}
                    }
                }
            }
            Location::Archive { tree, name, .. } => {
                let entries = tree.listing().iter_descendants(name);
                let entries =
                    entries.filter(|entry| !entry.is_directory && is_match(entry.path.name()));
                files.extend(
                    entries.map(|entry| listing::create_path(tree, entry.path.to_string())),
                );
            }
        }
    }

    /// Returns a reader of the first `max_bytes` bytes of the file.
    pub fn open(&self, max_bytes: u64) -> Result<Box<dyn Read>> {
        let reader = match &self.location {
            Location::Disk(path) => Box::new(fs::File::open(path).context(|| self)?),
            Location::Archive { tree, name, .. } => match tree.listing().get(name) {
                Some(file) if !file.is_directory => tree.open_file(file, max_bytes)?,
                _ => {
                    return self
                        .metadata()
                        .and(Err(Error::new("Is a directory").with_context(self)));
                }
            },
        };
        Ok(Box::new(reader.take(max_bytes)))
    }

    /// Returns the first `max_bytes` bytes of the file, or all of a shorter file.
    pub fn read_prefix(&self, max_bytes: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let mut reader = match &self.location {
            // The file may be an idle pipe, and a signal must interrupt the read.
            Location::Disk(path) => {
                Box::new(CancellableReader(fs::File::open(path).context(|| self)?).take(max_bytes))
            }
            Location::Archive { .. } => self.open(max_bytes)?,
        };
        reader.read_to_end(&mut bytes).context(|| self)?;
        Ok(bytes)
    }

    /// Returns the content of the file. Fails if it is larger than `limit` bytes.
    pub fn read(&self, limit: u64) -> Result<Vec<u8>> {
        let too_large =
            || Error::new(format!("{self} is too large: the limit is {}", format_size(limit)));
        if self.metadata()?.size > limit {
            return Err(too_large());
        }
        // The metadata of a pipe has no size.
        let bytes = self.read_prefix(limit.saturating_add(1))?;
        if bytes.len() as u64 > limit { Err(too_large()) } else { Ok(bytes) }
    }
}

/// Formats `bytes` in the largest binary unit that fits, with at most one decimal.
pub fn format_size(bytes: u64) -> String {
    let unit =
        [(30, "GiB"), (20, "MiB"), (10, "KiB")].into_iter().find(|(bits, _)| bytes >> bits > 0);
    let Some((bits, unit)) = unit else { return text::format_count(bytes as usize, "byte") };
    let tenths = bytes.saturating_mul(10).saturating_add(1 << (bits - 1)) >> bits;
    format!("{} {unit}", format!("{}.{}", tenths / 10, tenths % 10).trim_suffix(".0"))
}

impl fmt::Display for TreePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = self.display_path.to_string_lossy();
        f.write_str(&text::escape_controls(if path.is_empty() { "." } else { &path }))
    }
}

impl fmt::Debug for TreePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
