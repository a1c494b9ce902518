//! The library entries that are built into the binary: the projects of `library/`.

use std::sync::Arc;

use super::project;
use crate::base::error::Result;
use crate::platform::fs::MemoryTree;

/// Each file's entry, its path there and its content, sorted. `build.rs` lists them.
static FILES: &[(&str, &str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/library.rs"));

/// The entries' names, sorted.
pub fn list_names() -> impl Iterator<Item = &'static str> {
    FILES.iter().filter(|(_, path, _)| *path == project::FILE_NAME).map(|(name, ..)| *name)
}

/// The project folder of the entry `name`.
pub fn open_directory(name: &str) -> Result<Arc<MemoryTree>> {
    let files = FILES.iter().filter(|(entry, ..)| *entry == name);
    MemoryTree::new(files.map(|(_, path, content)| (*path, (*content).into())).collect())
        .map(Arc::new)
}
