//! Writes the entries of an archive to disk.
//!
//! Every file and directory is created exclusively, so nothing is overwritten and no symlink is
//! followed, even on a case-insensitive file system.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, BufRead, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use super::Entry;
use super::byte_source::for_each_chunk;
use crate::base::error::{Error, Result};

/// Creates `entry` under `root`, with mode 0755 or 0644 regardless of the umask. `on_progress`
/// receives the size of each write, and aborts by failing.
///
/// `root` must be private and initially empty. The caller removes it if the archive is invalid.
pub fn unpack_entry(
    root: &Path,
    entry: &Entry,
    contents: &mut dyn BufRead,
    on_progress: &dyn Fn(u64) -> Result<()>,
) -> Result<()> {
    let (path, mode) = (root.join(&entry.path), entry.mode());
    let add_context = |error| unpack_error(root, entry, error);
    if entry.is_directory {
        DirBuilder::new().mode(mode).create(&path).map_err(add_context)?;
        return fs::set_permissions(&path, Permissions::from_mode(mode)).map_err(add_context);
    }
    let mut file =
        File::options().write(true).create_new(true).mode(mode).open(&path).map_err(add_context)?;
    file.set_permissions(Permissions::from_mode(mode)).map_err(add_context)?;
    for_each_chunk(contents, &mut |bytes| {
        file.write_all(bytes).map_err(add_context)?;
        on_progress(bytes.len() as u64)
    })
}

fn unpack_error(root: &Path, entry: &Entry, error: io::Error) -> Error {
    let error = match error.kind() {
        io::ErrorKind::AlreadyExists => {
            Error::new("the name collides with an earlier entry on this file system")
                .with_hint("names that differ only in case or accents need a case-sensitive TMPDIR")
        }
        _ => error.into(),
    };
    error.with_context(format_args!("cannot unpack {} into {}", entry.quote_path(), root.display()))
}
