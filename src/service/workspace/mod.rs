//! The private directory in which a node's tools run, with its mounts and the tools on `PATH`.
//!
//! Tools may be hostile, so every access to a workspace or below a mount source goes through open
//! directories and follows no symlink.

mod clock;
mod copy;
mod diff;
mod directory;
mod lock;
mod mounts;
mod options;
mod persistent;
mod prepared;
mod safe_policy;
mod saved_changes;
mod shared_state;
mod snapshot;
mod source;
mod suspended;
mod tool;
mod transaction;
mod writable;
mod write_back;

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use serde_json::Value;

use crate::base::cancel::CancellationToken;
use crate::base::error::{Context, Error, ErrorKind, Result};
use crate::base::event::EventSink;
use crate::base::json::Object;
use crate::base::text;
use crate::platform::fs;
use crate::platform::process::Command;
use prepared::PreparedWorkspace;
use shared_state::SharedState;
use suspended::SuspendedWorkspace;
use writable::SourceLock;
use write_back::WarningSink;

pub use options::WorkspaceOptions;
pub use suspended::prune_saved_workspaces;

/// Creates the workspaces of one run.
#[derive(Clone)]
pub struct WorkspaceFactory {
    shared: Arc<SharedState>,
    /// One lock for each writable mount. Runs share all but those of private mounts.
    source_locks: Arc<[Arc<SourceLock>]>,
}

impl WorkspaceFactory {
    /// Measures the mounts, and removes the temporary directories of killed processes. Fails if a
    /// mount exceeds its limits or the free disk space.
    pub fn new(
        options: WorkspaceOptions,
        events: EventSink<'_>,
        cancel: &CancellationToken,
    ) -> Result<Self> {
        // An unusable `TMPDIR` is reported when a directory is needed.
        let _ = fs::remove_stale_directories();
        let shared = Arc::new(SharedState::new(options, events, cancel)?);
        let source_locks = shared.sources.writable.iter().map(|_| Arc::default()).collect();
        Ok(Self { shared, source_locks })
    }

    /// Returns the factory of another run, in which private mounts start from their sources.
    pub fn fork_for_run(&self) -> Self {
        let locks = self.shared.sources.writable.iter().zip(&*self.source_locks);
        let locks =
            locks.map(|(mount, lock)| if mount.is_private { Arc::default() } else { lock.clone() });
        Self { shared: self.shared.clone(), source_locks: locks.collect() }
    }

    /// Returns whether any run changed a writable mount whose changes are discarded.
    pub fn has_changed_bundle_mounts(&self) -> bool {
        self.shared.has_changed_private_mounts.load(Relaxed)
    }

    /// Returns the workspace for one execution of a node. Its directory is created on first use.
    pub fn create_workspace(&self, node_name: &str) -> Workspace {
        Workspace {
            factory: self.clone(),
            node_name: node_name.into(),
            suspended: SuspendedWorkspace::default(),
            prepared: OnceLock::new(),
        }
    }

    /// Returns the workspace of a suspended node, given the result of [`Workspace::suspend`].
    /// Fails if its files are missing from `store`.
    pub fn resume_workspace(
        &self,
        node_name: &str,
        state: &Value,
        store: &Path,
    ) -> Result<Workspace> {
        let mut workspace = self.create_workspace(node_name);
        workspace.suspended = SuspendedWorkspace::from_json(state, store)?;
        Ok(workspace)
    }
}

/// The directory of one node execution. It ends with [`Workspace::finish`] or
/// [`Workspace::suspend`]. Dropping it writes nothing back.
pub struct Workspace {
    factory: WorkspaceFactory,
    node_name: String,
    suspended: SuspendedWorkspace,
    prepared: OnceLock<Result<PreparedWorkspace>>,
}

impl Workspace {
    /// Creates the directory and its mounts, unless that was done before. The other methods do
    /// this on demand, but report no progress and can only be interrupted by a signal.
    pub fn prepare(&self, events: EventSink<'_>, cancel: &CancellationToken) -> Result<()> {
        let WorkspaceFactory { shared, source_locks } = &self.factory;
        let result = self.prepared.get_or_init(|| {
            PreparedWorkspace::new(
                shared,
                source_locks,
                &self.node_name,
                &self.suspended,
                events,
                cancel,
            )
            .context(|| "cannot prepare the workspace")
        });
        result.as_ref().map(drop).map_err(Error::clone)
    }

    fn get_prepared(&self) -> Result<&PreparedWorkspace> {
        self.prepare(&|_| (), &CancellationToken::default())?;
        self.prepared.wait().as_ref().map_err(Error::clone)
    }

    /// Returns the canonical path of the directory.
    pub fn get_path(&self) -> Result<&Path> {
        Ok(self.get_prepared()?.get_path())
    }

    /// Returns a command for `program` with a tool's working directory, environment and confinement.
    pub fn create_command(&self, program: &Path) -> Result<Command> {
        Ok(self.get_prepared()?.create_command(program))
    }

    /// Runs the tool `name`, whose executable has the canonical path `program`, and returns its parsed output.
    pub fn run_tool(
        &self,
        name: &str,
        program: &Path,
        input: &Object,
        cancel: &CancellationToken,
    ) -> Result<Value> {
        let input = serde_json::to_string(input).map_err(std::io::Error::from)?;
        self.run_tool_with_json(name, program, &[&input], cancel)
    }

    /// Like [`Self::run_tool`], for an input that is the concatenation of the JSON text `input`.
    pub fn run_tool_with_json(
        &self,
        name: &str,
        program: &Path,
        input: &[&str],
        cancel: &CancellationToken,
    ) -> Result<Value> {
        let result =
            self.get_prepared().and_then(|prepared| prepared.run_program(program, input, cancel));
        result.map_err(|error| match cancel.check() {
            Ok(()) => error
                .with_context(format_args!("tool {}", text::format_quoted_list([name])))
                .with_default_kind(ErrorKind::Tool),
            // The error of a timeout already names its subject.
            Err(_) => error.with_default_kind(ErrorKind::Tool),
        })
    }

    /// Writes `content` to a new file outside all mounts, and returns its relative path.
    pub fn write_result_file(&self, name: &str, content: &[u8]) -> Result<PathBuf> {
        let path = Path::new(mounts::RESULTS_DIRECTORY).join(text::slugify(name));
        let result = self.get_prepared()?.write_file(&path, content);
        result.context(|| format!("cannot write {}", path.display())).map(|()| path)
    }

    /// Records that a call to a long-lived process, begun at `start`, timed out or lost the process.
    /// The existing files that were modified since then keep their source version.
    pub fn record_interrupted_call(&self, start: SystemTime) {
        if let Some(Ok(prepared)) = self.prepared.get() {
            prepared.record_killed_call(clock::to_earliest_ctime(start), &[]);
        }
    }

    /// Ends the workspace of a node that produced `result`, and returns `result` unless the
    /// write-back fails.
    ///
    /// The writable mounts are written back only if `result` is `Ok` and `cancel` has not fired.
    /// Otherwise the changed files are saved, and the error names their directory.
    pub fn finish(
        mut self,
        result: Result<()>,
        cancel: &CancellationToken,
        warn: WarningSink<'_>,
    ) -> Result<()> {
        let Some(Ok(prepared)) = self.prepared.take() else { return result };
        prepared.finish(result, &self.factory.source_locks, cancel, warn).map(drop)
    }

    /// Saves the node's files outside the mounts under `store`, and then acts as [`Self::finish`].
    /// Returns the value for the checkpoint, which is null if there is nothing to restore.
    pub fn suspend(
        mut self,
        store: &Path,
        cancel: &CancellationToken,
        warn: WarningSink<'_>,
    ) -> Result<Value> {
        let Some(Ok(prepared)) = self.prepared.take() else { return Ok(self.suspended.to_json()) };
        let suspended = prepared.save_files(store).context(|| "cannot save the workspace");
        let result = suspended.as_ref().map(drop).map_err(Error::clone);
        let has_unsaved_changes =
            prepared.finish(result, &self.factory.source_locks, cancel, warn)?;
        let mut suspended = suspended?;
        // Reopening the directory would replace files that exist nowhere else.
        suspended.persistent_path.take_if(|_| has_unsaved_changes);
        Ok(suspended.to_json())
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        if let Some(Ok(prepared)) = self.prepared.take() {
            let (error, cancel) =
                (Error::new("the workspace was dropped"), CancellationToken::default());
            let _ = prepared.finish(Err(error), &self.factory.source_locks, &cancel, &|_| ());
        }
    }
}
