//! Trees that an archive listing describes. File contents are loaded only when they are read.

use std::borrow::Cow;
use std::collections::HashMap;
use std::io::{Cursor, Read};
use std::sync::Arc;

use super::{FileType, Location, Metadata, TreePath};
use crate::base::error::Result;
use crate::format::archive::{ArchivePath, Entry, Listing, UnpackLimits};

/// An archive listing with access to the contents of its files.
pub trait ArchiveTree: Send + Sync {
    fn listing(&self) -> &Listing;

    /// Returns a reader of `file`, which may stop after `max_bytes` bytes.
    fn open_file(&self, file: &Entry, max_bytes: u64) -> Result<Box<dyn Read>>;

    /// Calls `consume` with a reader of all of `file`, which is not buffered in memory.
    fn stream_file(
        &self,
        file: &Entry,
        consume: &mut dyn FnMut(&mut dyn Read) -> Result<()>,
    ) -> Result<()> {
        consume(&mut self.open_file(file, u64::MAX)?)
    }

    /// Returns the source path of the entry `name`, which messages display instead of `name`.
    fn get_origin(&self, _name: &str) -> Option<TreePath> {
        None
    }
}

impl TreePath {
    /// Returns up to `length` bytes of the file, starting at `offset`.
    pub fn read_range(&self, offset: u64, length: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        if let Location::Archive { tree, name, disk: None } = &self.location
            && let Some(file) = tree.listing().get(name)
        {
            tree.stream_file(file, &mut |contents| {
                std::io::copy(&mut contents.take(offset), &mut std::io::sink())?;
                Ok(contents.take(length).read_to_end(&mut bytes).map(drop)?)
            })?;
        } else if offset < self.metadata()?.size {
            let mut file = std::fs::File::open(self.canonicalize()?)?;
            std::io::Seek::seek(&mut file, std::io::SeekFrom::Start(offset))?;
            file.take(length).read_to_end(&mut bytes)?;
        }
        Ok(bytes)
    }
}

pub(super) fn create_path(tree: &Arc<dyn ArchiveTree>, name: String) -> TreePath {
    let origin = tree.get_origin(&name);
    let disk = origin.as_ref().and_then(TreePath::as_disk_path).map(Into::into);
    let display_path = origin.map_or_else(|| name.as_str().into(), |origin| origin.display_path);
    TreePath { display_path, location: Location::Archive { tree: tree.clone(), name, disk } }
}

/// Resolves `path` against `from` one component at a time, as the kernel does. Returns an unlisted
/// name if a component is missing or the path leaves the tree.
pub(super) fn resolve_name(listing: &Listing, from: &str, path: &str) -> String {
    if path.starts_with('/') {
        return path.into();
    }
    let mut name = String::from(from);
    for component in path.split('/') {
        let is_directory =
            || name.is_empty() || listing.get(&name).is_some_and(|entry| entry.is_directory);
        match component {
            "" | "." if is_directory() => {}
            ".." if is_directory() && !name.is_empty() => {
                name.truncate(name.rfind('/').unwrap_or(0))
            }
            _ if name.is_empty() => name += component,
            _ => name.extend(["/", component]),
        }
    }
    name
}

/// Returns the metadata of `entry`, or of the root directory for `None`.
pub(super) fn get_entry_metadata(entry: Option<&Entry>) -> Metadata {
    let file = entry.filter(|entry| !entry.is_directory);
    let (size, executable) = file.map_or((0, false), |file| (file.size, file.executable));
    let kind = if file.is_some() { FileType::File } else { FileType::Directory };
    let mode = if executable || file.is_none() { 0o755 } else { 0o644 };
    Metadata { kind, size, executable, mode, modified: None, identity: None }
}

pub type Bytes = Cow<'static, [u8]>;

/// An in-memory tree. Files that start with `#!` are executable.
pub struct MemoryTree {
    listing: Listing,
    contents: HashMap<ArchivePath, Bytes>,
}

impl MemoryTree {
    pub fn new(files: Vec<(&str, Bytes)>) -> Result<Self> {
        let mut memory =
            Self { listing: Listing::new(UnpackLimits::MAXIMUM), contents: HashMap::new() };
        for (name, bytes) in files {
            let path = ArchivePath::new(name)?;
            let file = Entry::new_file(path.clone(), bytes.len() as u64, bytes.starts_with(b"#!"));
            memory.listing.add_entry(file)?;
            memory.contents.insert(path, bytes);
        }
        Ok(memory)
    }

    /// Returns the path of an in-memory file that contains `bytes`.
    pub fn create_file_path(name: &str, bytes: Vec<u8>) -> Result<TreePath> {
        Ok(TreePath::from_tree(Arc::new(Self::new(vec![(name, bytes.into())])?)).join(name))
    }
}

impl ArchiveTree for MemoryTree {
    fn listing(&self) -> &Listing {
        &self.listing
    }

    fn open_file(&self, file: &Entry, _: u64) -> Result<Box<dyn Read>> {
        Ok(Box::new(Cursor::new(self.contents.get(&file.path).cloned().unwrap_or_default())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_tree() -> TreePath {
        let files = ["a/b/c", "a/b.txt", "a/c", "a-b"].map(|name| (name, name.as_bytes().into()));
        TreePath::from_tree(Arc::new(MemoryTree::new(files.into()).unwrap()))
    }

    #[test]
    fn a_directory_lists_only_its_direct_children() {
        let list_names = |path: TreePath| format!("{:?}", path.list_children().unwrap());
        assert_eq!(list_names(create_tree()), "[a, a-b]");
        assert_eq!(list_names(create_tree().join("a")), "[a/b, a/b.txt, a/c]");
    }

    #[test]
    fn paths_resolve_as_on_disk_and_stay_in_the_tree() {
        let directory = create_tree().join("a");
        assert_eq!(directory.join("./b/../c").read(9).unwrap(), b"a/c");
        for path in ["../../a", "/a", "c/", "gone/../c", "c/../c"] {
            assert!(!directory.join(path).exists(), "{path}");
        }
        assert!(
            directory.join("b/c").is_inside(&directory)
                && !directory.join("../a-b").is_inside(&directory)
        );
    }
}
