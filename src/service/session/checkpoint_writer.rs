//! Replaces `checkpoint.json` atomically, without rewriting large values that have not changed.
//!
//! A durable run with large values alternates between two buffer files. It updates the one that is
//! not current, syncs it, and publishes a hard link to it as `checkpoint.json`. Whitespace before
//! each large value keeps that value's offset stable while the preceding text grows, so every
//! checkpoint is a complete JSON document.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::checkpoint::SerializedCheckpoint;
use super::files::{self, CHECKPOINT_BUFFER_FILES, CHECKPOINT_FILE, WORKSPACES_DIRECTORY};
use super::secrets::{self, SecretScanner};
use crate::base::error::{Context, Result};
use crate::base::serialized_json::SerializedJson;

/// A large value is initially preceded by its length divided by this in spaces.
const PADDING_DIVISOR: usize = 64;

/// Saves the checkpoints of one run. The caller must hold the session's lock.
pub struct CheckpointWriter<'a> {
    directory: &'a Path,
    flow_name: &'a str,
    scanner: SecretScanner,
    buffers: [Option<BufferFile>; 2],
    next_buffer_index: usize,
}

/// Removes its own name when dropped. The link `checkpoint.json` remains.
struct BufferFile {
    path: PathBuf,
    file: File,
    /// The large values in the file, with their offsets.
    layout: Vec<(usize, Arc<String>)>,
}

impl<'a> CheckpointWriter<'a> {
    pub(super) fn new(directory: &'a Path, flow_name: &'a str) -> Self {
        let scanner = SecretScanner::default();
        Self { directory, flow_name, scanner, buffers: [None, None], next_buffer_index: 0 }
    }

    /// Syncs `checkpoint` to disk. Unless it is suspended, deletes the saved workspaces.
    pub fn save_checkpoint(&mut self, checkpoint: &SerializedCheckpoint<'_>) -> Result<()> {
        files::create_metadata(self.directory, self.flow_name)?;
        let (path, json) = (self.directory.join(CHECKPOINT_FILE), checkpoint.serialize());
        let secrets = self.scanner.find_secrets(&json);
        if !secrets.is_empty() {
            files::write_atomically(&path, &secrets::mask_checkpoint(&json, secrets)?)?;
        } else if json.shared_values().is_empty() || checkpoint.suspension.is_some() {
            files::write_atomically(&path, &json.to_text())?;
        } else {
            self.write_incrementally(&path, &json).context(|| files::format_write_error(&path))?;
        }
        // The position of a failure refers to saved workspaces, as a suspension does.
        if checkpoint.suspension.is_none() && checkpoint.frame["failure"].is_null() {
            files::remove_path(&self.directory.join(WORKSPACES_DIRECTORY))?;
        }
        Ok(())
    }

    fn write_incrementally(&mut self, path: &Path, json: &SerializedJson) -> io::Result<()> {
        let index = self.next_buffer_index;
        // A reader that opened the buffer while it was current holds a shared lock on it.
        let unused = self.buffers[index].take().filter(|buffer| buffer.file.try_lock().is_ok());
        let mut buffer = match unused {
            Some(buffer) => buffer,
            None => BufferFile::create(self.directory.join(CHECKPOINT_BUFFER_FILES[index]))?,
        };
        buffer.update_content(json)?;
        buffer.file.unlock()?;

        let temporary_path = files::get_temporary_path(path);
        files::ignore_not_found(fs::remove_file(&temporary_path))?;
        if fs::hard_link(&buffer.path, &temporary_path).is_ok() {
            fs::rename(&temporary_path, path)?;
            (self.buffers[index], self.next_buffer_index) = (Some(buffer), 1 - index);
        } else {
            // Without hard links, as on FAT, every checkpoint is written in full.
            fs::rename(&buffer.path, path)?;
        }
        files::sync_parent(path);
        Ok(())
    }
}

impl BufferFile {
    fn create(path: PathBuf) -> io::Result<Self> {
        // A buffer of a killed run can be a link to the current checkpoint, so it is not reused.
        files::ignore_not_found(fs::remove_file(&path))?;
        let file = files::private_file_options().create_new(true).open(&path)?;
        Ok(Self { path, file, layout: Vec::new() })
    }

    /// Makes the file equal to `json` except for whitespace, and syncs it.
    fn update_content(&mut self, json: &SerializedJson) -> io::Result<()> {
        let old_layout = std::mem::take(&mut self.layout);
        let mut offset = 0;
        for (preceding_text, value) in json.shared_values() {
            let (text_end, padding) =
                (offset + preceding_text.len(), value.len() / PADDING_DIVISOR);
            let reusable = old_layout.iter().find(|(old_offset, old_value)| {
                Arc::ptr_eq(old_value, value)
                    && (text_end..=text_end + 2 * padding).contains(old_offset)
            });
            let value_offset = reusable.map_or(text_end + padding, |(old_offset, _)| *old_offset);
            let mut prefix = preceding_text.as_bytes().to_vec();
            prefix.resize(value_offset - offset, b' ');
            self.file.write_all_at(&prefix, offset as u64)?;
            if reusable.is_none() {
                self.file.write_all_at(value.as_bytes(), value_offset as u64)?;
            }
            self.layout.push((value_offset, value.clone()));
            offset = value_offset + value.len();
        }
        self.file.write_all_at(json.tail().as_bytes(), offset as u64)?;
        self.file.set_len((offset + json.tail().len()) as u64)?;
        self.file.sync_data()
    }
}

impl Drop for BufferFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
