//! Unpacks an archive to disk beside canary files, and checks the resulting tree.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::sync::LazyLock;

use heddle::base::error::Result;
use heddle::format::archive::{self, Archive, ByteSource, UnpackLimits};

/// The number of directories, each with a canary, between the scratch directory and the root.
const DEPTH: usize = 4;

pub static SCRATCH: LazyLock<Scratch> = LazyLock::new(Scratch::new);

pub struct Scratch {
    pub directory: PathBuf,
    root: PathBuf,
    outside: Snapshot,
}

type Snapshot = BTreeMap<PathBuf, FileState>;

#[derive(Debug, PartialEq)]
struct FileState {
    /// The type and the permissions.
    mode: u32,
    /// For a regular file, its link count and its contents.
    file: Option<(u64, Vec<u8>)>,
}

impl Scratch {
    fn new() -> Self {
        let directory = std::env::temp_dir().join(format!("heddle-fuzz-{}", std::process::id()));
        let mut root = directory.clone();
        for _ in 0..DEPTH {
            fs::create_dir(&root).unwrap();
            fs::write(root.join("canary"), "alive").unwrap();
            root.push("in");
        }
        Self { outside: take_snapshot(&directory), directory, root }
    }

    /// Unpacks as `heddle run` does. Asserts, even if unpacking fails, that nothing outside
    /// the root changed, that it contains only regular files and directories, and that the limits held.
    pub fn unpack(&self, gzip: Vec<u8>, max_bytes: u64) -> Result<Archive> {
        fs::create_dir(&self.root).unwrap();
        let mut names = Vec::new();
        let result = archive::read_archive(
            &ByteSource::from_bytes(gzip),
            UnpackLimits::MINIMUM.with_max_bytes(Some(max_bytes)),
            &mut |entry, contents| {
                self.assert_inside_scratch(entry.path.as_ref());
                names.push(entry.path.clone());
                archive::unpack_entry(&self.root, entry, contents, &|_| Ok(()))
            },
        );
        let inside = take_snapshot(&self.root);
        fs::remove_dir_all(&self.root).unwrap();
        assert_eq!(
            take_snapshot(&self.directory),
            self.outside,
            "something changed outside the root"
        );
        // Unpacking would fail to create a directory "..", which would hide a bug in name validation.
        for name in names {
            let is_normal = name.split('/').all(|part| !["", ".", ".."].contains(&part));
            assert!(is_normal, "the name {:?} was accepted", name.as_str());
        }
        for (path, found) in &inside {
            assert!([0o040755, 0o100755, 0o100644].contains(&found.mode), "{path:?}: {found:?}");
        }
        let files = || inside.values().filter_map(|found| found.file.as_ref());
        assert!(files().all(|(names, _)| *names == 1), "a hard link was made");
        assert!(files().map(|(_, contents)| contents.len() as u64).sum::<u64>() <= max_bytes);
        assert!(inside.len() <= UnpackLimits::MINIMUM.max_entries);
        result.inspect(|archive| self.assert_matches_listing(archive, &inside))
    }

    /// Stops a buggy reader before it writes outside the scratch directory, where there is no canary.
    fn assert_inside_scratch(&self, name: &Path) {
        let mut location = PathBuf::new();
        for part in self.root.join(name).components() {
            match part {
                Component::ParentDir => _ = location.pop(),
                _ => location.push(part),
            }
        }
        assert!(location.starts_with(&self.directory), "{name:?} leaves the scratch directory");
    }

    fn assert_matches_listing(&self, archive: &Archive, inside: &Snapshot) {
        assert_eq!(archive.listing().iter().len(), inside.len(), "the disk is not the listing");
        for entry in archive.listing().iter() {
            let file = &inside[&self.root.join(&entry.path)].file;
            let size = file.as_ref().map(|(_, contents)| contents.len() as u64);
            assert_eq!(size, (!entry.is_directory).then_some(entry.size), "{:?}", entry.path);
        }
    }
}

/// Returns every entry below `directory`, without following links.
fn take_snapshot(directory: &Path) -> Snapshot {
    let (mut found, mut directories) = (Snapshot::new(), vec![directory.to_path_buf()]);
    while let Some(directory) = directories.pop() {
        for entry in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap()) {
            let (path, metadata) = (entry.path(), entry.metadata().unwrap());
            if metadata.is_dir() {
                directories.push(path.clone());
            }
            let file = metadata.is_file().then(|| (metadata.nlink(), fs::read(&path).unwrap()));
            found.insert(path, FileState { mode: metadata.mode(), file });
        }
    }
    found
}
