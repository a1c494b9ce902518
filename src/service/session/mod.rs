//! Conversations on disk: an append-only list of turns, and one checkpoint that is replaced.

mod checkpoint;
mod checkpoint_writer;
mod files;
mod lock;
mod secrets;
mod store;
mod turns;

use std::path::PathBuf;

use serde_json::Value;

use crate::base::cancel::CancellationToken;
use crate::base::error::{Context, Error, Result};
use crate::base::json::Object;
use crate::base::redact;
use crate::base::serialized_json::SerializedJson;
use crate::base::setting::Setting;
pub use checkpoint::{Checkpoint, SerializedCheckpoint, Suspension};
pub use checkpoint_writer::CheckpointWriter;
use files::{
    CHECKPOINT_BUFFER_FILES, CHECKPOINT_FILE, METADATA_FILE, SUMMARIES_FILE, TURNS_FILE,
    WORKSPACES_DIRECTORY,
};
pub use lock::TurnLock;
pub use store::{SessionStore, SessionSummary};
pub use turns::{build_history_messages, format_answer, get_turn_messages};

/// One session, which may not exist yet. The methods that modify it require its [`TurnLock`].
#[derive(Clone, Debug)]
pub struct Session {
    id: String,
    /// The source argument of the run, which is stored as `flow`.
    flow_name: String,
    directory: PathBuf,
}

impl Session {
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Returns the directory for the workspaces of suspended nodes. It may not exist.
    pub fn get_workspaces_directory(&self) -> PathBuf {
        self.directory.join(WORKSPACES_DIRECTORY)
    }

    /// Waits for the lock, and first calls `on_wait` if another run holds it.
    pub fn acquire_lock(&self, cancel: &CancellationToken, on_wait: &dyn Fn()) -> Result<TurnLock> {
        TurnLock::acquire(&self.directory, cancel, on_wait)
    }

    /// Returns the history, and the checkpoint with its secrets restored. Deletes the checkpoint
    /// of a run that has completed.
    pub fn load_history(&self) -> Result<(Vec<Value>, Option<Checkpoint>)> {
        let mut history = Vec::new();
        let fields = self.read_turns_and_checkpoint(&mut |turn| {
            history.extend(turns::get_turn_messages(&turn).into_iter().flatten());
        })??;
        // Without metadata the directory is not a session, and its files must not be deleted.
        if fields.is_none() && self.directory.join(METADATA_FILE).exists() {
            self.clear_checkpoint()?;
        }
        let fields = fields.map(secrets::unmask_checkpoint).transpose()?;
        Ok((history, self.parse_checkpoint(fields)?))
    }

    /// Calls `visit` with each stored turn and returns the checkpoint. Writes nothing and needs no
    /// lock. The inner error means that only the checkpoint is unreadable.
    pub fn read_turns(&self, mut visit: impl FnMut(Object)) -> Result<Result<Option<Checkpoint>>> {
        Ok(self.read_turns_and_checkpoint(&mut visit)?.and_then(|it| self.parse_checkpoint(it)))
    }

    fn read_turns_and_checkpoint(
        &self,
        visit: &mut dyn FnMut(Object),
    ) -> Result<Result<Option<Object>>> {
        let mut checkpoint = files::read_object(&self.directory.join(CHECKPOINT_FILE));
        turns::read_turns(&self.directory.join(TURNS_FILE), &mut |turn| {
            // A crash between recording the turn and deleting its checkpoint leaves both.
            if matches!(&checkpoint, Ok(Some(fields)) if turns::completes_run(&turn, fields)) {
                checkpoint = Ok(None);
            }
            visit(turn);
        })?;
        Ok(checkpoint.map_err(|error| self.add_discard_hint(error)))
    }

    fn parse_checkpoint(&self, fields: Option<Object>) -> Result<Option<Checkpoint>> {
        let checkpoint = fields.map(Checkpoint::from_json).transpose();
        let format_context = || files::format_read_error(&self.directory.join(CHECKPOINT_FILE));
        checkpoint.context(format_context).map_err(|error| self.add_discard_hint(error))
    }

    fn add_discard_hint(&self, error: Error) -> Error {
        let command = format!("heddle sessions rm {} {}", self.id, Setting::Checkpoint);
        error.with_hint(format!(
            "the run cannot resume; `{command}` discards it and keeps the turns"
        ))
    }

    /// Returns the fields of `meta.json`, or `None` if the session does not exist.
    pub fn read_metadata(&self) -> Result<Option<Object>> {
        files::read_object(&self.directory.join(METADATA_FILE))
    }

    /// Creates the session without a turn, unless it exists.
    pub fn create(&self) -> Result<()> {
        let _lock = self.acquire_lock(&CancellationToken::default(), &|| {})?;
        files::create_metadata(&self.directory, &self.flow_name)
    }

    /// Returns the cache of the summarization transforms, which is empty if it is unreadable.
    pub fn read_summaries(&self) -> Object {
        files::read_object(&self.directory.join(SUMMARIES_FILE)).ok().flatten().unwrap_or_default()
    }

    /// Replaces that cache. A failure is ignored, since it only makes the next turn summarize again.
    pub fn save_summaries(&self, summaries: Object) {
        let mut summaries = summaries.into();
        redact::mask_json(&mut summaries);
        if files::create_metadata(&self.directory, &self.flow_name).is_ok() {
            let _ = files::write_atomically(
                &self.directory.join(SUMMARIES_FILE),
                &summaries.to_string(),
            );
        }
    }

    pub fn create_checkpoint_writer(&self) -> CheckpointWriter<'_> {
        CheckpointWriter::new(&self.directory, &self.flow_name)
    }

    /// Deletes the checkpoint and the saved workspaces.
    pub fn clear_checkpoint(&self) -> Result<()> {
        let mut names =
            [CHECKPOINT_FILE, WORKSPACES_DIRECTORY].into_iter().chain(CHECKPOINT_BUFFER_FILES);
        names.try_for_each(|name| files::remove_path(&self.directory.join(name)))
    }

    /// Appends a turn with its secrets masked, and syncs it to disk.
    pub fn append_turn(
        &self,
        run_id: &str,
        input: &SerializedJson,
        result: Result<SerializedJson, &Error>,
    ) -> Result<()> {
        let line = turns::format_turn_line(run_id, &self.flow_name, input, result)?;
        files::create_metadata(&self.directory, &self.flow_name)?;
        let _append_lock = lock::AppendLock::acquire(&self.directory)?;
        let path = self.directory.join(TURNS_FILE);
        turns::append_line(&path, line)
            .context(|| format!("cannot record the turn in {}", path.display()))
    }

    /// Deletes the session, even a damaged one, or only its checkpoint. Returns false if that did
    /// not exist. Fails while a turn is running.
    pub fn remove(&self, checkpoint_only: bool) -> Result<bool> {
        let target =
            if checkpoint_only { &self.directory.join(CHECKPOINT_FILE) } else { &self.directory };
        let Ok(metadata) = target.symlink_metadata() else { return Ok(false) };
        let _lock =
            TurnLock::try_acquire(&self.directory).context(|| format!("session {}", self.id))?;
        if checkpoint_only {
            return self.clear_checkpoint().map(|()| true);
        }
        // The lock file is deleted last, so that no turn starts during the deletion.
        if metadata.is_dir() {
            self.clear_checkpoint()?;
            for name in [TURNS_FILE, METADATA_FILE] {
                files::remove_path(&self.directory.join(name))?;
            }
        }
        files::remove_path(&self.directory).map(|()| true)
    }
}
