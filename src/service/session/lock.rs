//! A session's two locks: `.turn` for a whole turn, and the TypeScript heddle's `.lock` for an append.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use super::files::{self, METADATA_FILE};
use crate::base::cancel::CancellationToken;
use crate::base::error::{Context, Error, Result};
use crate::base::setting::Setting;
use crate::sys::signal::SignalDeferral;

const TURN_LOCK_FILE: &str = ".turn";

/// An exclusive `flock`, which the kernel releases however the process ends.
#[derive(Debug)]
pub struct TurnLock {
    file: File,
    directory: PathBuf,
}

impl TurnLock {
    pub(super) fn acquire(
        directory: &Path,
        cancel: &CancellationToken,
        on_wait: &dyn Fn(),
    ) -> Result<Self> {
        let path = directory.join(TURN_LOCK_FILE);
        let mut pending_notification = Some(on_wait);
        loop {
            cancel.check()?;
            let mut file = open_lock_file(directory)
                .map_err(|error| unwritable_directory_error(directory, error))?;
            if !try_lock(&file).context(|| format!("cannot lock {}", path.display()))? {
                pending_notification.take().inspect(|on_wait| on_wait());
                file = lock_cancellably(file, cancel)?;
            }
            // The previous holder may have deleted the session, including this file.
            if is_same_file(&file, &path) {
                return Ok(Self { file, directory: directory.into() });
            }
        }
    }

    /// Fails while a turn is running. Returns `None` if the lock file cannot be opened.
    pub(super) fn try_acquire(directory: &Path) -> Result<Option<File>> {
        let file = files::private_file_options().open(directory.join(TURN_LOCK_FILE)).ok();
        if file.as_ref().is_some_and(|file| matches!(try_lock(file), Ok(false))) {
            return Err(Error::new("a turn is running").with_hint("wait for it to end, or stop it"));
        }
        Ok(file)
    }
}

impl Drop for TurnLock {
    fn drop(&mut self) {
        // A run that recorded nothing removes the directory that it created.
        if !self.directory.join(METADATA_FILE).exists() {
            let _ = fs::remove_file(self.directory.join(TURN_LOCK_FILE));
            let _ = fs::remove_dir(&self.directory);
        }
        // Closing would not release the lock while a forked child shares the descriptor.
        let _ = self.file.unlock();
    }
}

fn unwritable_directory_error(directory: &Path, error: io::Error) -> Error {
    Error::from(error)
        .with_context(format_args!("cannot store a session in {}", directory.display()))
        .with_hint(format!(
            "choose a writable directory with {} or HEDDLE_SESSION_DIR",
            Setting::SessionDir
        ))
}

/// Creates `directory` and opens its lock file. Retries, because another run can remove it meanwhile.
fn open_lock_file(directory: &Path) -> io::Result<File> {
    let try_open = || {
        DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
        files::private_file_options().open(directory.join(TURN_LOCK_FILE))
    };
    (0..10).fold(try_open(), |opened, _| opened.or_else(|_| try_open()))
}

fn try_lock(file: &File) -> io::Result<bool> {
    match file.try_lock() {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// `flock` has no timeout, so another thread blocks in it. After a cancellation, it closes the file.
fn lock_cancellably(file: File, cancel: &CancellationToken) -> Result<File> {
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new().spawn(move || drop(sender.send(file.lock().map(|()| file))))?;
    let locked = cancel.receive(&receiver)?.unwrap_or_else(|| Err(ErrorKind::Interrupted.into()));
    cancel.check()?;
    locked.context(|| "cannot lock the session")
}

fn is_same_file(file: &File, path: &Path) -> bool {
    let get_identity = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
    file.metadata().map(get_identity).ok() == fs::metadata(path).map(get_identity).ok()
}

const RETRY_INTERVAL: Duration = Duration::from_millis(20);
/// How long to wait for another process's `.lock`, and the age at which one is removed at once.
const APPEND_LOCK_TIMEOUT: Duration = Duration::from_secs(5);
const STALE_LOCK_AGE: Duration = Duration::from_secs(30);
/// The content of our `.lock`. Its creator held `.turn`, so an existing one belongs to a dead run.
const OWNER_MARKER: &str = "under .turn\n";

/// The file `.lock`, which is removed when this value is dropped.
pub(super) struct AppendLock {
    path: PathBuf,
    _signal_deferral: SignalDeferral,
}

impl AppendLock {
    pub fn acquire(directory: &Path) -> Result<Self> {
        let (_signal_deferral, path, start_time) =
            (SignalDeferral::acquire(), directory.join(".lock"), Instant::now());
        loop {
            match files::private_file_options().create_new(true).open(&path) {
                Ok(mut file) => {
                    // Without the marker, a crash only delays the next run by `APPEND_LOCK_TIMEOUT`.
                    let _ = file.write_all(OWNER_MARKER.as_bytes());
                    return Ok(Self { path, _signal_deferral });
                }
                Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                    return Err(error).context(|| format!("cannot create {}", path.display()));
                }
                Err(_) if start_time.elapsed() >= APPEND_LOCK_TIMEOUT || is_stale(&path) => {
                    files::remove_path(&path)?
                }
                Err(_) => CancellationToken::default().sleep(RETRY_INTERVAL)?,
            }
        }
    }
}

impl Drop for AppendLock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

fn is_stale(path: &Path) -> bool {
    let age = fs::metadata(path)
        .and_then(|metadata| metadata.modified())
        .ok()
        .and_then(|modified_time| modified_time.elapsed().ok());
    age.is_some_and(|age| age > STALE_LOCK_AGE)
        || fs::read(path).is_ok_and(|text| text == OWNER_MARKER.as_bytes())
}
