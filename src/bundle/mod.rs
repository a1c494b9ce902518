//! Bundles: packing a plan into an archive, and opening an archive or a project as a plan.

mod builder;
pub mod builtin;
mod bytecode;
pub mod cache;
pub mod credentials;
pub mod download;
mod launcher;
pub mod manifest;
pub mod oci;
pub mod open;
pub mod programs;
pub mod project;
mod reader;
mod shared_fields;
pub mod source;
pub mod standalone;
pub mod verify;
mod walk;
mod warnings;

pub use builder::{BundleBuilder, PackOptions};
pub use reader::{read_leading_manifest, read_metadata};

use std::io::BufReader;
use std::path::{Path, PathBuf};

use crate::base::cancel;
use crate::base::error::Result;
use crate::format::archive;
use crate::platform::fs::ArchiveTree;

pub const EXTENSION: &str = ".heddle";

/// Writes all of `files` under `root`, with the modes of an unpacked bundle. Fails if a file
/// already exists.
pub fn write_entries(files: &dyn ArchiveTree, root: &Path) -> Result<()> {
    write_entries_with_links(files, root, &|_| None)
}

/// Like [`write_entries`], but creates a symlink for each entry that `get_link_target` maps.
fn write_entries_with_links(
    files: &dyn ArchiveTree,
    root: &Path,
    get_link_target: &dyn Fn(&str) -> Option<PathBuf>,
) -> Result<()> {
    let check_interrupted = |_| cancel::check_interrupted();
    for entry in files.listing().iter() {
        if let Some(target) = get_link_target(&entry.path) {
            std::os::unix::fs::symlink(target, root.join(&entry.path))?;
        } else if !entry.is_directory {
            let mut contents =
                BufReader::with_capacity(64 << 10, files.open_file(entry, entry.size)?);
            archive::unpack_entry(root, entry, &mut contents, &check_interrupted)?;
        } else if !root.join(&entry.path).is_dir() {
            archive::unpack_entry(root, entry, &mut std::io::empty(), &check_interrupted)?;
        }
    }
    Ok(())
}
