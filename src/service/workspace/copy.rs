//! Copies file trees with their permissions and modification times.

use std::fs::{File, Permissions};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, UNIX_EPOCH};

use super::clock::CopyTime;
use super::snapshot::FileSnapshot;
use crate::base::cancel::CancellationToken;
use crate::base::error::{Context, Result};
use crate::base::progress::ProgressReporter;
use crate::platform::fs::DirEntryRef;
use crate::sys::dir::{Dir, FileType, Stat};
use crate::sys::parallel::HelperThreads;

/// A larger file that needs no digest is copied by the kernel, which may share its blocks.
pub const BUFFER_BYTES: u64 = 64 << 10;
const MIN_BUFFER_BYTES: u64 = 1024;
/// Cancellation is checked, and progress is reported, after each kernel copy of this size.
const KERNEL_CHUNK_BYTES: u64 = 32 << 20;
/// A directory with this many non-empty subdirectories is shared with helper threads.
const MIN_SHARED_SUBTREES: usize = 8;
const SETGID: u32 = 0o2000;

#[derive(Clone, Copy, Default)]
pub struct CopyOptions<'a> {
    pub cancel: Option<&'a CancellationToken>,
    pub progress: Option<&'a ProgressReporter<'a>>,
    /// Files smaller than this get a digest.
    pub digest_limit: u64,
    /// Whether each file is flushed, so that a network file system reports a failed write.
    pub flushes_files: bool,
}

/// An earlier copy at the target, whose entries are kept if they still equal the source.
#[derive(Clone, Copy)]
pub struct PreviousCopy<'a> {
    pub snapshot: &'a FileSnapshot,
    /// A smaller change time of a source entry proves that it is unchanged.
    pub source_settled_time: i64,
    pub copy_time: CopyTime,
}

/// Copies `snapshot` from `source` to `target`, which must not exist unless it is a directory or
/// holds `previous`. Updates `snapshot` with what was copied, dropping entries that disappeared.
pub fn copy_tree(
    snapshot: &mut FileSnapshot,
    source: &DirEntryRef,
    target: &DirEntryRef,
    previous: Option<PreviousCopy<'_>>,
    options: CopyOptions<'_>,
) -> Result<()> {
    let copier =
        Copier { options, helpers: HelperThreads::default(), failed_path: OnceLock::new() };
    let result = copier.copy_entry(snapshot, Path::new(""), source, target, previous);
    match copier.failed_path.into_inner() {
        Some(path) => result.context(|| path.display()),
        None => Ok(result?),
    }
}

struct Copier<'a> {
    options: CopyOptions<'a>,
    helpers: HelperThreads,
    /// The relative path of the first entry below the root that could not be copied.
    failed_path: OnceLock<PathBuf>,
}

impl Copier<'_> {
    fn copy_entry(
        &self,
        entry: &mut FileSnapshot,
        path: &Path,
        source: &DirEntryRef,
        target: &DirEntryRef,
        mut previous: Option<PreviousCopy<'_>>,
    ) -> io::Result<()> {
        self.report_progress(0)?;
        if let Some(copy) = previous {
            if !copy.is_reusable(entry, source, target) {
                target.remove()?;
                previous = None;
            } else if !entry.is_directory() {
                (entry.copy_version, entry.digest) =
                    (copy.snapshot.copy_version, copy.snapshot.digest);
                return self.report_progress(entry.get_file_size());
            }
        }
        let stat = match &entry.link_target {
            Some(link_target) => {
                target.parent.create_symlink(&target.name, link_target)?;
                target.stat()?
            }
            None if entry.is_directory() => {
                self.copy_directory(entry, path, source, target, previous)?
            }
            None => self.copy_file(entry, source, target)?,
        };
        entry.copy_version = (stat.id.1, stat.ctime);
        Ok(())
    }

    /// Returns the status of the copy.
    fn copy_directory(
        &self,
        entry: &mut FileSnapshot,
        path: &Path,
        source: &DirEntryRef,
        target: &DirEntryRef,
        previous: Option<PreviousCopy<'_>>,
    ) -> io::Result<Stat> {
        let source_directory = source.open_directory()?;
        let mode = entry.get_permissions();
        let directory = match previous {
            Some(previous) => remove_obsolete_children(entry, previous.snapshot, target)?,
            None => target.ensure_directory(mode | 0o700)?,
        };
        // Threads that create files in one directory would only contend for its lock.
        let subtree_count =
            entry.children.iter().filter(|child| !child.children.is_empty()).count();
        let min_shared_count =
            if subtree_count >= MIN_SHARED_SUBTREES { MIN_SHARED_SUBTREES } else { usize::MAX };
        let (child_count, children) = (entry.children.len(), Mutex::new(entry.children.iter_mut()));
        self.helpers.for_each_index(child_count, min_shared_count, &|_| {
            let child = crate::lock(&children).next();
            let Some(child) = child.filter(|_| self.failed_path.get().is_none()) else {
                return Ok(());
            };
            let (path, source) =
                (path.join(&*child.name), DirEntryRef::new(&source_directory, &child.name));
            let target = DirEntryRef::new(&directory, &child.name);
            let previous = previous.and_then(|copy| {
                Some(PreviousCopy { snapshot: copy.snapshot.get_child(&child.name)?, ..copy })
            });
            match self.copy_entry(child, &path, &source, &target, previous) {
                Err(error)
                    if error.kind() == ErrorKind::NotFound
                        && source.stat().is_err()
                        && self.failed_path.get().is_none() =>
                {
                    // An empty name marks an entry that disappeared after the scan.
                    child.name = Box::default();
                    Ok(())
                }
                result => result.inspect_err(|_| _ = self.failed_path.set(path)),
            }
        })?;
        entry.children.retain(|child| !child.name.is_empty());
        // The name "." is an existing directory, which keeps its own metadata.
        if target.name == "." {
            return target.stat();
        }
        copy_metadata(directory.as_file(), entry.stat.mtime, mode)
    }

    /// Returns the status of the copy.
    fn copy_file(
        &self,
        entry: &mut FileSnapshot,
        source: &DirEntryRef,
        target: &DirEntryRef,
    ) -> io::Result<Stat> {
        let (source_file, source_stat) = source.open_regular_file()?;
        // The mode on disk may have read permission that a workspace scan added.
        entry.stat = Stat { mode: entry.stat.mode, ..source_stat };
        let mode = entry.get_permissions();
        let file = target.parent.create_file_with_mode(&target.name, mode)?;
        entry.digest = self.copy_content(&source_file, &file, source_stat.size)?;
        if self.options.flushes_files {
            file.sync_data()?;
        }
        let stat = copy_metadata(&file, source_stat.mtime, mode)?;
        if mode & 0o111 != 0 {
            close_executable(file, target);
        }
        Ok(stat)
    }

    /// Copies a file of `size` bytes, keeping its holes, and returns its digest if one is due.
    fn copy_content(&self, source: &File, mut target: &File, size: u64) -> io::Result<Option<u64>> {
        let mut hasher = (size < self.options.digest_limit).then(DefaultHasher::new);
        let is_sparse = size > BUFFER_BYTES && source.metadata()?.blocks() < size / 1024;
        let uses_kernel = size > BUFFER_BYTES && hasher.is_none() && !is_sparse;
        let (mut buffer, mut copied_bytes) = (create_buffer(if uses_kernel { 0 } else { size }), 0);
        // Files in /proc report a size of 0, so those are read to their end.
        while copied_bytes < size || size == 0 {
            let remaining_bytes = if size == 0 { u64::MAX } else { size - copied_bytes };
            let length = if uses_kernel {
                io::copy(&mut source.take(remaining_bytes.min(KERNEL_CHUNK_BYTES)), &mut target)?
            } else {
                let length = source.take(remaining_bytes).read(&mut buffer)?;
                let chunk = &buffer[..length];
                hasher.iter_mut().for_each(|hasher| hasher.write(chunk));
                if is_sparse && is_all_zero(chunk) {
                    target.seek_relative(chunk.len() as i64)?;
                } else {
                    target.write_all(chunk)?;
                }
                chunk.len() as u64
            };
            if length == 0 {
                break;
            }
            copied_bytes += length;
            self.report_progress(length)?;
        }
        if is_sparse {
            target.set_len(copied_bytes)?;
        }
        Ok(hasher.map(|hasher| hasher.finish()))
    }

    /// Fails if the copy is cancelled.
    fn report_progress(&self, byte_count: u64) -> io::Result<()> {
        if let Some(progress) = self.options.progress.filter(|_| byte_count > 0) {
            progress.add_bytes(byte_count);
        }
        Ok(self.options.cancel.map_or(Ok(()), CancellationToken::check)?)
    }
}

impl PreviousCopy<'_> {
    /// Returns whether `target` can remain as the copy of `entry`. For a directory, the answer does
    /// not cover its content.
    fn is_reusable(
        &self,
        entry: &FileSnapshot,
        source: &DirEntryRef,
        target: &DirEntryRef,
    ) -> bool {
        let (previous, Ok(stat)) = (self.snapshot, target.stat()) else { return false };
        if entry.is_directory() {
            return previous.is_directory() && stat.file_type == FileType::Directory;
        }
        let has_same_digest =
            |file| previous.digest.is_some() && compute_digest(file) == previous.digest;
        entry.stat == previous.stat
            && entry.link_target == previous.link_target
            && previous.is_copy_version(&stat)
            && (entry.stat.ctime < self.source_settled_time || has_same_digest(source))
            && (self.copy_time.is_unmodified(&stat) || has_same_digest(target))
    }
}

/// Opens the directory `target`, and removes the entries that `entry` or `previous` lacks.
fn remove_obsolete_children(
    entry: &FileSnapshot,
    previous: &FileSnapshot,
    target: &DirEntryRef,
) -> io::Result<Arc<Dir>> {
    // The workspace root also holds other mounts, and only recycled entries of this one.
    let is_workspace_root = target.name == ".";
    let mode = target.stat()?.mode;
    if mode & 0o700 != 0o700 || mode > 0o777 {
        target.set_mode(0o700)?;
    }
    let directory = target.open_directory()?;
    for name in directory.list_names()? {
        let was_copied = previous.get_child(&name).is_some();
        if if was_copied { entry.get_child(&name).is_none() } else { !is_workspace_root } {
            directory.remove_entry(&name)?;
        }
    }
    Ok(directory)
}

fn create_buffer(file_size: u64) -> Vec<u8> {
    vec![0; file_size.clamp(MIN_BUFFER_BYTES, BUFFER_BYTES) as usize]
}

fn is_all_zero(bytes: &[u8]) -> bool {
    // Comparing a slice with itself shifted by one byte compiles to `memcmp`.
    bytes.first() == Some(&0) && bytes[1..] == bytes[..bytes.len() - 1]
}

/// Returns the hash of a regular file's content, or `None` if it cannot be read.
pub fn compute_digest(entry: &DirEntryRef) -> Option<u64> {
    let (file, stat) = entry.open_regular_file().ok()?;
    let mut buffer = create_buffer(stat.size);
    let mut hasher = DefaultHasher::new();
    loop {
        match (&file).read(&mut buffer).ok()? {
            0 => return Some(hasher.finish()),
            length => hasher.write(&buffer[..length]),
        }
    }
}

/// Sets the modification time and the permissions of `file`, and returns its status. A directory
/// keeps the setgid bit that it inherited.
pub fn copy_metadata(file: &File, mtime: i64, permissions: u32) -> io::Result<Stat> {
    let offset = Duration::from_nanos(mtime.unsigned_abs());
    file.set_modified(if mtime < 0 { UNIX_EPOCH - offset } else { UNIX_EPOCH + offset })?;
    let stat = Stat::from_file(file)?;
    if stat.mode & 0o777 == permissions {
        return Ok(stat);
    }
    let inherited_mode = if stat.file_type == FileType::Directory { stat.mode & SETGID } else { 0 };
    file.set_permissions(Permissions::from_mode(permissions | inherited_mode))?;
    Stat::from_file(file)
}

/// Closes a file that may be executed next. A child that another thread is spawning can hold the
/// descriptor, which would fail the exec with `ETXTBSY`; the lock waits until it is closed there.
pub fn close_executable(file: File, entry: &DirEntryRef) {
    if file.lock().is_ok() {
        drop(file);
        let _ = entry.parent.open_file(&entry.name).and_then(|file| file.lock_shared());
    }
}
