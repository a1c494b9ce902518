//! The set of entries of an archive, with the size limits and conflict rules that apply to it.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::ops::Bound::{Included, Unbounded};

use super::header::split_name;
use super::{ArchivePath, UnpackLimits};
use crate::base::error::{Error, Result};
use crate::base::text;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub path: ArchivePath,
    pub is_directory: bool,
    /// Whether this is a file with an execute bit.
    pub executable: bool,
    pub size: u64,
    /// The offset of the content in the tar stream, for an entry that was read from one.
    pub(super) offset: u64,
}

impl Entry {
    pub fn new_directory(path: ArchivePath) -> Self {
        Self { path, is_directory: true, executable: false, size: 0, offset: 0 }
    }

    pub fn new_file(path: ArchivePath, size: u64, executable: bool) -> Self {
        Self { path, is_directory: false, executable, size, offset: 0 }
    }

    /// Returns whether the path is too long for a ustar header.
    pub fn needs_pax_header(&self) -> bool {
        self.path.len() >= 100 && split_name(&self.format_tar_name()).is_none()
    }

    pub(super) fn format_tar_name(&self) -> String {
        [self.path.as_str(), if self.is_directory { "/" } else { "" }].concat()
    }

    pub(super) fn mode(&self) -> u32 {
        if self.is_directory || self.executable { 0o755 } else { 0o644 }
    }

    pub(super) fn quote_path(&self) -> String {
        text::format_quoted_list([&self.path])
    }
}

/// Entries that are within the limits and do not conflict. Every ancestor directory is listed.
#[derive(Debug)]
pub struct Listing {
    entries: BTreeSet<ByPath>,
    limits: UnpackLimits,
    total_bytes: u64,
    name_bytes: usize,
}

/// An entry that is ordered by its path. A set of these takes a third less memory than a map.
#[derive(Debug, PartialEq, Eq)]
struct ByPath(Entry);

impl Borrow<str> for ByPath {
    fn borrow(&self) -> &str {
        self.0.path.as_str()
    }
}

impl Ord for ByPath {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.path.cmp(&other.0.path)
    }
}

impl PartialOrd for ByPath {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Listing {
    pub fn new(limits: UnpackLimits) -> Self {
        Self { entries: BTreeSet::new(), limits, total_bytes: 0, name_bytes: 0 }
    }

    /// Adds `entry` and its missing ancestors, and returns the added entries, outermost first.
    /// Fails on a conflict with an existing entry, or if a limit is exceeded.
    pub fn add_entry(&mut self, entry: Entry) -> Result<Vec<Entry>> {
        self.total_bytes = self.total_bytes.saturating_add(entry.size);
        self.name_bytes += entry.path.len();
        let mut added_entries = Vec::new();
        let mut next = Some(entry);
        while let Some(entry) = next.take() {
            match self.get(&entry.path) {
                Some(existing) if existing.is_directory && entry.is_directory => {}
                Some(existing) => return Err(conflict_error(existing, &entry)),
                None => {
                    next = entry.path.parent().map(Entry::new_directory);
                    added_entries.push(entry);
                }
            }
        }
        self.entries.extend(added_entries.iter().cloned().map(ByPath));
        self.check_limits(self.limits).map_err(|error| match added_entries.first() {
            Some(entry) => error.with_context(format_args!("at {}", entry.quote_path())),
            None => error,
        })?;
        added_entries.reverse();
        Ok(added_entries)
    }

    /// Fails if the entries exceed `limits`.
    pub fn check_limits(&self, limits: UnpackLimits) -> Result<()> {
        limits.check_totals(self.total_bytes, self.entries.len())?;
        limits.check_name_bytes(self.name_bytes)
    }

    pub fn get(&self, path: &str) -> Option<&Entry> {
        self.entries.get(path).map(|keyed_entry| &keyed_entry.0)
    }

    /// Returns every entry, sorted by path.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Entry> {
        self.entries.iter().map(|keyed_entry| &keyed_entry.0)
    }

    /// Returns every entry below `directory`, sorted by path. The root is `""`.
    pub fn iter_descendants(&self, directory: &str) -> impl Iterator<Item = &Entry> {
        let prefix = if directory.is_empty() { String::new() } else { format!("{directory}/") };
        let entries = self.entries.range::<str, _>((Included(prefix.as_str()), Unbounded));
        entries
            .map(|keyed_entry| &keyed_entry.0)
            .take_while(move |entry| entry.path.starts_with(&prefix))
    }

    /// Returns the direct children of `directory`, sorted by name. The root is `""`.
    pub fn list_children(&self, directory: &str) -> Vec<&Entry> {
        let prefix = if directory.is_empty() { String::new() } else { format!("{directory}/") };
        let iter_from = |name: &str| self.entries.range::<str, _>((Included(name), Unbounded));
        let mut children = Vec::new();
        let mut entries = iter_from(&prefix);
        while let Some(ByPath(entry)) = entries.next() {
            match entry.path.strip_prefix(&prefix).map(|rest| rest.split_once('/')) {
                None => break,
                Some(None) => children.push(entry),
                // `0` is the character after `/`, so this skips the subdirectory's content.
                Some(Some((subdirectory, _))) => {
                    entries = iter_from(&format!("{prefix}{subdirectory}0"))
                }
            }
        }
        children
    }

    /// Returns the total size of all files.
    pub fn total_bytes(&self) -> u64 {
        self.total_bytes
    }
}

fn conflict_error(existing: &Entry, added: &Entry) -> Error {
    let conflict = if existing.is_directory == added.is_directory {
        "occurs twice"
    } else {
        "is both a file and a directory"
    };
    Error::new(format!("the entry {} {conflict}", existing.quote_path()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn children_are_found_between_deeper_entries() {
        let mut listing = Listing::new(UnpackLimits::MAXIMUM);
        for name in ["a/b/c/d", "a/b.txt", "a/b0", "a.txt", "a0/z"] {
            listing.add_entry(Entry::new_file(ArchivePath::new(name).unwrap(), 0, false)).unwrap();
        }
        let names = |directory| -> Vec<&str> {
            listing.list_children(directory).iter().map(|entry| entry.path.name()).collect()
        };
        assert_eq!(names(""), ["a", "a.txt", "a0"]);
        assert_eq!(names("a"), ["b", "b.txt", "b0"]);
        assert!(names("a.txt").is_empty());
    }
}
