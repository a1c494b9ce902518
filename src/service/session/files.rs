//! The files of a session, which only their owner can read and which are replaced atomically.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde_json::{Value, json};

use crate::base::error::{Context, Error, Result};
use crate::base::json::Object;
use crate::base::time;
use crate::format::document;
use crate::sys;

pub const METADATA_FILE: &str = "meta.json";
pub const TURNS_FILE: &str = "turns.jsonl";
pub const SUMMARIES_FILE: &str = "summaries.json";
pub const CHECKPOINT_FILE: &str = "checkpoint.json";
pub const CHECKPOINT_BUFFER_FILES: [&str; 2] = [".checkpoint.0", ".checkpoint.1"];
pub const WORKSPACES_DIRECTORY: &str = "workspaces";

/// Returns options that open a file for reading and writing, and create it with mode 0600.
pub fn private_file_options() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true).create(true).mode(0o600);
    options
}

/// Converts the error for a missing file to `None`.
pub fn ignore_not_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(None)
        }
        result => result.map(Some),
    }
}

pub fn format_read_error(path: &Path) -> String {
    format!("cannot read {}", path.display())
}

pub fn format_write_error(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

pub fn format_current_time() -> String {
    time::format_iso8601(SystemTime::now())
}

pub fn parse_object(bytes: &[u8]) -> Result<Object> {
    match document::parse_stored_json(bytes)? {
        Value::Object(fields) => Ok(fields),
        other => {
            let actual = document::describe_value_type(&other);
            Err(Error::new(format!("expected a JSON object, found {actual}")))
        }
    }
}

/// Returns the object in the file at `path`, or `None` if there is no such file.
pub fn read_object(path: &Path) -> Result<Option<Object>> {
    let read_file = || {
        let Some(mut file) = ignore_not_found(File::open(path))? else { return Ok(None) };
        // The lock stops `CheckpointWriter` from reusing the file. Reading needs no lock support.
        let _ = file.lock_shared();
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        parse_object(&bytes).map(Some)
    };
    read_file().context(|| format_read_error(path))
}

/// Writes `meta.json` in the session `directory`, unless it exists.
pub fn create_metadata(directory: &Path, flow_name: &str) -> Result<()> {
    let path = directory.join(METADATA_FILE);
    if !path.exists() {
        let id = directory.file_name().unwrap_or_default().to_string_lossy();
        let metadata = json!({"id": id, "flow": flow_name, "createdAt": format_current_time()});
        write_atomically(&path, &format!("{metadata:#}\n"))?;
        sync_parent(directory);
    }
    Ok(())
}

/// The session's lock makes one name sufficient, so crashes accumulate no files.
pub fn get_temporary_path(path: &Path) -> PathBuf {
    path.with_extension("json.tmp")
}

/// Writes and syncs `text` in a temporary file, then renames that to `path`.
pub fn write_atomically(path: &Path, text: &str) -> Result<()> {
    let temporary_path = get_temporary_path(path);
    // After a crash, the temporary file can be a link to a checkpoint buffer.
    let _ = fs::remove_file(&temporary_path);
    let result =
        private_file_options().truncate(true).open(&temporary_path).and_then(|mut file| {
            file.write_all(text.as_bytes())?;
            file.sync_data()?;
            fs::rename(&temporary_path, path)
        });
    match result {
        Ok(()) => sync_parent(path),
        Err(_) => drop(fs::remove_file(&temporary_path)),
    }
    result.context(|| format_write_error(path))
}

/// Makes the directory entry of `path` durable, if the file system can sync a directory.
pub fn sync_parent(path: &Path) {
    if let Some(Ok(directory)) = path.parent().map(File::open) {
        let _ = directory.sync_all();
    }
}

/// Deletes the file, link or directory tree at `path`, if it exists.
pub fn remove_path(path: &Path) -> Result<()> {
    sys::dir::remove_path(path).context(|| format!("cannot delete {}", path.display()))
}
