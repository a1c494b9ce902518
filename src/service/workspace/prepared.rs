//! A workspace whose directory exists: its processes, and its end.

use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use serde_json::Value;

use super::directory::WorkspaceDirectory;
use super::saved_changes::SavedChanges;
use super::shared_state::{AcquiredDirectory, SharedState};
use super::suspended::SuspendedWorkspace;
use super::writable::{ModifiedEntry, SourceLock, WritableCopy};
use super::write_back::{WarningSink, WriteBack};
use super::{clock, tool};
use crate::base::cancel::CancellationToken;
use crate::base::error::{Context, Error, Result};
use crate::base::event::EventSink;
use crate::platform::fs::{DirEntryRef, ParentPolicy};
use crate::platform::process::{Command, Output};
use crate::platform::sandbox::Confinement;
use crate::sys::dir::Dir;
use crate::sys::signal::SignalDeferral;

/// The exit codes with which a shell or a sandbox reports SIGKILL and SIGTERM.
const KILLED_EXIT_CODES: [i32; 2] = [137, 143];

pub struct PreparedWorkspace {
    shared: Arc<SharedState>,
    path: PathBuf,
    directory: Mutex<WorkspaceDirectory>,
    copies: Mutex<Vec<WritableCopy>>,
    /// See [`AcquiredDirectory::removed_directory`]. It is closed while the first tool starts.
    removed_directory: Mutex<Option<Arc<Dir>>>,
    /// Reported when the workspace ends.
    warnings: Mutex<Vec<String>>,
    /// Whether any process has been given the directory.
    is_used: AtomicBool,
    /// Whether a process that could modify the directory may still be running.
    has_live_descendants: AtomicBool,
    _signal_deferral: SignalDeferral,
}

impl PreparedWorkspace {
    /// Creates the directory with its mounts and the files of `suspended`.
    pub fn new(
        shared: &Arc<SharedState>,
        source_locks: &[Arc<SourceLock>],
        node_name: &str,
        suspended: &SuspendedWorkspace,
        events: EventSink<'_>,
        cancel: &CancellationToken,
    ) -> Result<Self> {
        let (signal_deferral, sources) = (SignalDeferral::acquire(), &shared.sources);
        let AcquiredDirectory { mut directory, previous_copies, removed_directory, is_reopened } =
            shared.acquire_directory(node_name, suspended.persistent_path.as_deref())?;
        let mut copies = Vec::new();
        for (index, mount) in sources.writable.iter().enumerate() {
            let (lock, previous) =
                (&source_locks[index], previous_copies.get(index).and_then(Option::as_ref));
            let copy =
                WritableCopy::new(mount, lock, sources, &directory, previous, events, cancel);
            copies.push(copy.context(|| mount.source.describe_failure())?);
        }
        if let Some(temp_directory) =
            directory.temp_directory.as_mut().filter(|_| !copies.is_empty())
        {
            temp_directory.persist_on_panic();
        }
        let expects_reuse = shared.has_created_directory.swap(true, Relaxed);
        directory.install_read_only_mounts(sources, expects_reuse, events, Some(cancel))?;
        if !is_reopened {
            suspended.restore(&directory)?;
        }
        Ok(Self {
            shared: shared.clone(),
            path: directory.path.clone(),
            directory: Mutex::new(directory),
            copies: Mutex::new(copies),
            removed_directory: Mutex::new(removed_directory),
            warnings: Mutex::default(),
            is_used: AtomicBool::new(false),
            has_live_descendants: AtomicBool::new(false),
            _signal_deferral: signal_deferral,
        })
    }

    /// Returns the path of the directory, which from now on counts as possibly modified.
    pub fn get_path(&self) -> &Path {
        self.is_used.store(true, Relaxed);
        &self.path
    }

    pub fn create_command(&self, program: &Path) -> Command {
        let (path, sources) = (self.get_path(), &self.shared.sources);
        let mut command = tool::create_command(program, path, sources.sandbox.as_deref());
        command.confinement = sources.sandbox.as_ref().map(|sandbox| {
            let writable_path =
                self.shared.persistent_root.as_ref().map_or(path, |root| &root.path);
            let read_only_paths = crate::lock(&self.directory).list_read_only_paths(sources);
            Confinement::for_tool(sandbox, writable_path, read_only_paths)
        });
        command
    }

    /// Runs `program` with the concatenation of `input` on stdin, and returns its parsed output.
    pub fn run_program(
        &self,
        program: &Path,
        input: &[&str],
        cancel: &CancellationToken,
    ) -> Result<Value> {
        let is_confined = self.shared.sources.sandbox.is_some();
        cancel.check()?;
        let (start_time, missing_entries) = self.mark_call_start();
        let child = self.create_command(program).spawn()?;
        let removed_directory = crate::lock(&self.removed_directory).take();
        drop(removed_directory);
        let output = child.collect_output(
            &mut tool::InputReader::new(input),
            tool::MAX_OUTPUT_BYTES,
            cancel,
        );
        let is_killed = |Output { status, .. }: &Output| {
            status.signal().is_some()
                || status.code().is_some_and(|code| KILLED_EXIT_CODES.contains(&code))
        };
        if output.as_ref().map_or(true, is_killed) {
            self.record_killed_call(start_time, &missing_entries);
        }
        if output.as_ref().map_or(!is_confined, |output| output.has_live_descendants) {
            self.has_live_descendants.store(true, Relaxed);
        }
        let restoration = if is_confined { self.restore_read_only_mounts() } else { Ok(()) };
        let output = output?;
        restoration?;
        let value = tool::parse_output(&output, program, is_confined)?;
        if let Err(error) = str::from_utf8(&output.stdout) {
            let (name, offset) =
                (program.file_name().unwrap_or_default().display(), error.valid_up_to());
            crate::lock(&self.warnings).push(format!(
                "the output of {name} is not UTF-8 at byte {offset}; invalid bytes were replaced with U+FFFD"
            ));
        }
        Ok(value)
    }

    /// Returns the arguments of [`Self::record_killed_call`] for a call that starts now.
    fn mark_call_start(&self) -> (i64, Vec<Vec<ModifiedEntry>>) {
        let mut missing_entries = vec![Vec::new(); self.shared.sources.writable.len()];
        if missing_entries.is_empty() || !self.is_used.load(Relaxed) {
            return (i64::MIN, missing_entries);
        }
        // A deleted file has no change time, so earlier deletions are listed before the call.
        self.for_each_copy(&mut |index, copy, root| {
            missing_entries[index] = copy.find_modified_entries(root, i64::MAX);
        });
        (clock::advance_clock(&crate::lock(&self.directory).handle, true), missing_entries)
    }

    /// Records what was modified since `start_time`. `missing_entries` lists, for each writable
    /// mount, what was already deleted then.
    pub fn record_killed_call(&self, start_time: i64, missing_entries: &[Vec<ModifiedEntry>]) {
        self.for_each_copy(&mut |index, copy, root| {
            copy.record_killed_call(
                root,
                start_time,
                missing_entries.get(index).map_or(&[], Vec::as_slice),
            );
        });
    }

    /// Calls `visit` with the index, the copy and the root of each writable mount.
    fn for_each_copy(&self, visit: &mut dyn FnMut(usize, &mut WritableCopy, &DirEntryRef)) {
        for (index, copy) in crate::lock(&self.copies).iter_mut().enumerate() {
            let destination = self.shared.sources.writable[index].source.destination();
            let root = crate::lock(&self.directory).resolve(destination, ParentPolicy::MustExist);
            if let Ok(root) = root {
                visit(index, copy, &root);
            }
        }
    }

    /// Reinstalls the read-only mounts that a confined tool displaced through a writable parent,
    /// and fails if there was one.
    fn restore_read_only_mounts(&self) -> Result<()> {
        let (mut directory, sources) = (crate::lock(&self.directory), &self.shared.sources);
        directory.restore_permissions();
        let Some(destination) = directory.uninstall_displaced_mounts(sources) else {
            return Ok(());
        };
        directory.install_read_only_mounts(sources, true, &|_| (), None)?;
        let message = format!("removed or replaced {}, which is read-only", destination.display());
        Err(Error::new(message)
            .with_hint("it has been restored; a mount that may change needs :rw"))
    }

    /// Replaces the entry at the relative `path` with a file that contains `content`.
    pub fn write_file(&self, path: &Path, content: &[u8]) -> std::io::Result<()> {
        let entry = crate::lock(&self.directory).resolve(path, ParentPolicy::Create)?;
        entry.remove()?;
        entry.parent.create_file(&entry.name)?.write_all(content)
    }

    /// Copies the files outside the mounts to a new entry of `store`.
    pub fn save_files(&self, store: &Path) -> Result<SuspendedWorkspace> {
        let directory = crate::lock(&self.directory);
        directory.restore_permissions();
        SuspendedWorkspace::save(&directory, &self.shared.sources, store)
    }

    /// Writes the mounts back if `result` is `Ok`, and otherwise saves their changes. Returns
    /// whether the directory stays because it has changes that the sources lack.
    pub fn finish(
        self,
        mut result: Result<()>,
        source_locks: &[Arc<SourceLock>],
        cancel: &CancellationToken,
        warn: WarningSink<'_>,
    ) -> Result<bool> {
        let (shared, sources) = (&*self.shared, &self.shared.sources);
        let directory = self.directory.into_inner().unwrap_or_else(PoisonError::into_inner);
        let copies = self.copies.into_inner().unwrap_or_else(PoisonError::into_inner);
        directory.restore_permissions();
        crate::lock(&self.warnings).iter().for_each(|warning| warn(warning));
        let mut write_back = WriteBack {
            sources,
            source_locks,
            copies: &copies,
            directory: &directory,
            saved_changes: SavedChanges::default(),
            has_unsaved_changes: false,
        };
        if result.is_ok() && !copies.is_empty() {
            result = cancel.check().and_then(|()| write_back.commit(cancel, warn));
        }
        let has_discarded_changes = result.is_err() && write_back.save_all_changes();
        let WriteBack { saved_changes, has_unsaved_changes, .. } = write_back;
        for (mount, lock) in sources.writable.iter().zip(source_locks) {
            if mount.is_private && lock.read().is_ok_and(|private_copy| private_copy.is_some()) {
                shared.has_changed_private_mounts.store(true, Relaxed);
            }
        }
        let mut saved_paths =
            Vec::from_iter(saved_changes.path().map(|path| path.display().to_string()));
        if has_unsaved_changes || directory.temp_directory.is_none() {
            let path = directory.persist(sources);
            saved_paths.extend(has_unsaved_changes.then(|| path.display().to_string()));
        } else if cancel.check().is_ok() && !self.has_live_descendants.into_inner() {
            shared.recycle_directory(directory, copies, warn);
        }
        let location = format!("the changed files are saved in {}", saved_paths.join(" and "));
        // Of several nodes that are cancelled together, only one error is reported.
        if result.as_ref().map_or_else(
            |error| error.is_fatal() && !saved_paths.is_empty(),
            |()| has_unsaved_changes,
        ) {
            warn(&location);
        }
        match result {
            Ok(()) => Ok(has_unsaved_changes),
            Err(error) if !has_discarded_changes => Err(error),
            Err(error) if saved_paths.is_empty() => {
                Err(error.with_note("nothing was written back"))
            }
            Err(error) => {
                Err(error.with_note(&format!("nothing was written back, and {location}")))
            }
        }
    }
}
