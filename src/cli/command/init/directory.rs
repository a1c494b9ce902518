//! Creates a project's files without overwriting anything.

use std::fs;
use std::path::{Path, PathBuf};

use crate::base::error::{Context, Error, Result};
use crate::base::text;
use crate::bundle;
use crate::format::archive::Entry;
use crate::platform::fs::ArchiveTree;
use crate::sys;
use crate::sys::signal::SignalDeferral;

/// Calls `write`, which creates the top-level entries `names` in `directory`. Fails before that if
/// one of them exists, and removes them all if `write` fails.
pub fn create_entries(
    directory: &Path,
    names: &[&str],
    write: &dyn Fn() -> Result<()>,
) -> Result<()> {
    let paths: Vec<PathBuf> = names.iter().map(|name| directory.join(name)).collect();
    Error::combine(paths.iter().filter(|path| path.symlink_metadata().is_ok()).map(|path| {
        Error::new(format!("{} already exists", text::escape_controls(&path.to_string_lossy())))
            .with_hint("init overwrites nothing; name another directory")
    }))?;
    let _signal_deferral = SignalDeferral::acquire();
    fs::create_dir_all(directory).context(|| format!("cannot create {}", directory.display()))?;
    write().inspect_err(|_| paths.iter().for_each(|path| drop(sys::dir::remove_path(path))))
}

/// Writes `files` into `directory` as [`create_entries`] does, and returns their names.
pub fn create_from_tree(directory: &Path, files: &dyn ArchiveTree) -> Result<Vec<String>> {
    let top_level = files.listing().list_children("");
    let names: Vec<_> = top_level.iter().map(|entry| entry.path.as_str()).collect();
    create_entries(directory, &names, &|| bundle::write_entries(files, directory))?;
    Ok(list_file_names(files.listing().iter()))
}

pub fn list_file_names<'a>(entries: impl Iterator<Item = &'a Entry>) -> Vec<String> {
    entries.filter(|entry| !entry.is_directory).map(|entry| entry.path.to_string()).collect()
}
