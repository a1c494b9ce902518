//! Temporary directories and files, which are removed on success, failure, signal and panic.
//! After SIGKILL, [`remove_stale_directories`] removes the directories in a later run.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::base::environment;
use crate::base::error::{Context, Error, Result};
use crate::format::archive::{self, ByteSource};
use crate::sys::crash::PanicCleanup;
use crate::sys::dir::Dir;
use crate::sys::dir_lock::DirectoryFlag;
use crate::sys::signal::SignalDeferral;
use crate::sys::{dir, file, random};

const TEMPORARY_PREFIX: &str = "heddle-tmp";
const SAVED_PREFIX: &str = "heddle-saved";
/// The prefix of an incomplete [`AtomicFile`].
const PARTIAL_PREFIX: &str = ".heddle-part";
/// The prefix of the entries that a write-back creates in a mount source.
pub const STAGING_PREFIX: &str = ".heddle-stage";

/// Returns `TMPDIR`, or `/tmp` if it is unset or empty.
pub fn get_temp_root() -> PathBuf {
    environment::get_raw_variable("TMPDIR")
        .filter(|path| !path.is_empty())
        .unwrap_or("/tmp".into())
        .into()
}

/// Returns the canonical temporary root. Creates `/tmp`, which a minimal container image lacks.
fn resolve_temp_root() -> io::Result<PathBuf> {
    let root = get_temp_root();
    root.canonicalize().or_else(|error| {
        if root != Path::new("/tmp") || fs::create_dir(&root).is_err() {
            return Err(error);
        }
        fs::set_permissions(&root, Permissions::from_mode(0o1777)).map(|()| root)
    })
}

fn temp_root_error(error: io::Error) -> Error {
    let error = Error::from(error).with_hint("set TMPDIR to a writable directory");
    let root = get_temp_root();
    error.with_context(format_args!("cannot write to the temporary directory {}", root.display()))
}

/// Returns `prefix` followed by a dash and 16 random hexadecimal digits.
pub fn generate_name(prefix: &str) -> String {
    format!("{prefix}-{:016x}", random::generate_u128() as u64)
}

/// Returns whether [`generate_name`] could return `name` for a prefix that starts with `prefix`.
pub fn is_generated_name(name: &OsStr, prefix: &str) -> bool {
    let rest = name.as_encoded_bytes().strip_prefix(prefix.as_bytes());
    let suffix = rest.and_then(<[u8]>::last_chunk::<17>);
    suffix.is_some_and(|[dash, digits @ ..]| {
        *dash == b'-' && digits.iter().all(u8::is_ascii_hexdigit)
    })
}

/// Returns whether `name` is that of an incomplete output, which is never packed or mounted.
pub fn is_partial_output(name: &OsStr) -> bool {
    is_generated_name(name, PARTIAL_PREFIX) || is_generated_name(name, STAGING_PREFIX)
}

/// Removes this user's temporary directories that no process has open. Saved directories remain.
/// Does nothing on a network file system, where the locks of other hosts are not visible.
pub fn remove_stale_directories() -> io::Result<()> {
    let root_path = get_temp_root();
    let root = Dir::open(&root_path)?;
    let remove_if_stale = |name: &OsStr| {
        let metadata = root_path.join(name).symlink_metadata()?;
        if metadata.uid() != file::get_effective_uid() || !file::is_on_local_file_system(&root_path)
        {
            return Ok(());
        }
        let directory = root.open_directory(name)?;
        // A directory is unlocked between its creation and `set_flag`.
        let is_new = metadata.modified()?.elapsed().unwrap_or_default().as_secs() == 0
            && directory.list_names()?.is_empty();
        if is_new || directory.is_flag_set(DirectoryFlag::InUse)? {
            return Ok(());
        }
        root.remove_entry(name)
    };
    for name in root.list_names()?.iter().filter(|name| is_generated_name(name, TEMPORARY_PREFIX)) {
        let _ = remove_if_stale(name);
    }
    Ok(())
}

/// Renames a temporary directory so that no later run removes it, and returns its path.
fn rename_as_saved(path: &Path) -> PathBuf {
    let saved_path = path.with_file_name(generate_name(SAVED_PREFIX));
    fs::rename(path, &saved_path).map_or_else(|_| path.into(), |()| saved_path)
}

fn remove_on_panic(path: &Path) -> PanicCleanup {
    let path = path.to_owned();
    PanicCleanup::new(Box::new(move || drop(dir::remove_path(&path))))
}

/// A private directory under `TMPDIR`, which is removed with its content when dropped.
#[derive(Debug)]
pub struct TempDir {
    path: PathBuf,
    /// Holds [`DirectoryFlag::InUse`].
    handle: Arc<Dir>,
    is_persistent: bool,
    panic_cleanup: PanicCleanup,
    _signal_deferral: SignalDeferral,
}

impl TempDir {
    /// Creates `heddle-tmp-PURPOSE-RANDOM` with mode 0700. Its path is canonical.
    pub fn new(purpose: &str) -> Result<Self> {
        let signal_deferral = SignalDeferral::acquire();
        let root = resolve_temp_root().map_err(temp_root_error)?;
        let path = root.join(generate_name(&format!("{TEMPORARY_PREFIX}-{purpose}")));
        DirBuilder::new().mode(0o700).create(&path).map_err(temp_root_error)?;
        let handle = Dir::open(&path).inspect_err(|_| drop(fs::remove_dir(&path)));
        let handle = Arc::new(handle.map_err(temp_root_error)?);
        // Without locks, `is_flag_set` fails too, and the directory never counts as stale.
        let _ = handle.set_flag(DirectoryFlag::InUse);
        Ok(Self {
            panic_cleanup: remove_on_panic(&path),
            path,
            handle,
            is_persistent: false,
            _signal_deferral: signal_deferral,
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn handle(&self) -> &Arc<Dir> {
        &self.handle
    }

    /// Makes a panic persist the directory and print its path, instead of removing it.
    pub fn persist_on_panic(&mut self) {
        let path = self.path.clone();
        self.panic_cleanup = PanicCleanup::new(Box::new(move || {
            let saved_path = rename_as_saved(&path);
            let _ = writeln!(io::stderr(), "the workspace is saved in {}", saved_path.display());
        }));
    }

    /// Renames the directory to `heddle-saved-RANDOM`, which is never removed, and returns its path.
    pub fn persist(mut self) -> PathBuf {
        self.is_persistent = true;
        rename_as_saved(&self.path)
    }
}

impl Drop for TempDir {
    fn drop(&mut self) {
        if !self.is_persistent {
            let _ = dir::remove_path(&self.path);
        }
    }
}

/// A file that is written under a temporary name and renamed to its destination on commit.
pub struct AtomicFile {
    pub file: File,
    path: PathBuf,
    destination: PathBuf,
    _panic_cleanup: PanicCleanup,
    _signal_deferral: SignalDeferral,
}

impl AtomicFile {
    /// Creates the temporary file beside `destination`. The umask applies to `mode`.
    pub fn new(destination: &Path, mode: u32) -> Result<Self> {
        let signal_deferral = SignalDeferral::acquire();
        let path = destination.with_file_name(generate_name(PARTIAL_PREFIX));
        let file =
            OpenOptions::new().read(true).write(true).create_new(true).mode(mode).open(&path);
        let file = file.context(|| format!("cannot write {}", destination.display()))?;
        Ok(Self {
            _panic_cleanup: remove_on_panic(&path),
            file,
            path,
            destination: destination.into(),
            _signal_deferral: signal_deferral,
        })
    }

    pub fn commit(self) -> Result<()> {
        fs::rename(&self.path, &self.destination)
            .context(|| format!("cannot write {}", self.destination.display()))
    }
}

impl Drop for AtomicFile {
    fn drop(&mut self) {
        // After a commit, the temporary name no longer exists.
        let _ = fs::remove_file(&self.path);
    }
}

/// Reads `source` to its end, into memory up to 2 MiB and otherwise into an anonymous file. Calls
/// `progress` with the size of each chunk. Fails beyond `max_bytes`.
pub fn spool_reader(
    source: &mut dyn Read,
    max_bytes: u64,
    progress: &dyn Fn(u64),
) -> Result<ByteSource> {
    const CHUNK_BYTES: u64 = 64 << 10;
    const MAX_BUFFERED_BYTES: usize = 2 << 20;
    let (mut buffer, mut file, mut total_bytes) = (Vec::new(), None, 0);
    loop {
        let chunk_length = source.take(CHUNK_BYTES).read_to_end(&mut buffer)? as u64;
        total_bytes += chunk_length;
        archive::check_archive_size(total_bytes, max_bytes)?;
        progress(chunk_length);
        if file.is_none() && buffer.len() > MAX_BUFFERED_BYTES {
            file = Some(create_anonymous_file()?);
        }
        if let Some(file) = &mut file {
            file.write_all(&buffer).map_err(temp_root_error)?;
            buffer.clear();
        }
        if chunk_length < CHUNK_BYTES {
            return file.map_or(Ok(ByteSource::from_bytes(buffer)), ByteSource::from_file);
        }
    }
}

/// Creates a private file in `TMPDIR` that has no name.
pub fn create_anonymous_file() -> Result<File> {
    file::create_anonymous_file(&get_temp_root()).or_else(|_| {
        // The open file outlives the removal of its directory.
        let directory = TempDir::new("download")?;
        File::create_new(directory.path().join("body")).map_err(temp_root_error)
    })
}
