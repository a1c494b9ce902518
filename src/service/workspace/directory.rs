//! The directory of a workspace and its read-only entries, which the next workspace reuses if no
//! tool modified them.

use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::clock;
use super::copy::{self, CopyOptions};
use super::mounts::{MountSources, ReadOnlyContent, ReadOnlyMount};
use super::snapshot::FileSnapshot;
use super::source;
use crate::base::cancel::CancellationToken;
use crate::base::error::{Context, Result};
use crate::base::event::EventSink;
use crate::platform::fs::{DirEntryRef, ParentPolicy, TempDir};
use crate::platform::sandbox::ReadOnlyPath;
use crate::sys::dir::{Dir, FileType, Stat};
use crate::sys::file;

const WRITE_PERMISSIONS: u32 = 0o222;
const MAX_FILE_NAME_BYTES: usize = 255;
const CACHE_DIRECTORIES: [&str; 2] = ["__pycache__", ".git"];

/// The entry in `.heddle/bin` of a tool that is not a program.
const NOT_A_PROGRAM_SCRIPT: &str = "#!/bin/sh\n\
    echo \"${0##*/} is not a program: a plugin or a server provides this tool, \
    and only heddle can call it\" >&2\n\
    exit 1\n";

pub struct WorkspaceDirectory {
    pub path: PathBuf,
    pub handle: Arc<Dir>,
    /// `None` for a persistent workspace.
    pub temp_directory: Option<TempDir>,
    /// One slot for each of [`MountSources::read_only`].
    installed_mounts: Vec<Option<InstalledMount>>,
}

struct InstalledMount {
    /// The modes are those of the source, even if the copy has no write permission.
    snapshot: FileSnapshot,
    root_stat: Stat,
    /// Empty unless missing write permissions are what protects the entries.
    inodes: Arc<[(u64, u64)]>,
    /// Whether every later modification alters a change time.
    is_trackable: bool,
}

impl WorkspaceDirectory {
    pub fn new_temporary() -> Result<Self> {
        let directory = TempDir::new("work")?;
        let (path, handle) = (directory.path().into(), directory.handle().clone());
        Ok(Self { path, handle, temp_directory: Some(directory), installed_mounts: Vec::new() })
    }

    pub fn new_persistent(path: PathBuf, handle: Arc<Dir>) -> Self {
        Self { path, handle, temp_directory: None, installed_mounts: Vec::new() }
    }

    pub fn resolve(&self, path: &Path, policy: ParentPolicy) -> io::Result<DirEntryRef> {
        DirEntryRef::from_directory(&self.handle).resolve(path, policy)
    }

    /// Undoes a tool's `chmod` of the workspace root.
    pub fn restore_permissions(&self) {
        let _ = self.handle.as_file().set_permissions(Permissions::from_mode(0o700));
    }

    /// Installs each read-only mount that this directory does not already contain.
    /// `expects_reuse` allows a wait of one clock tick to make a small directory reusable.
    pub fn install_read_only_mounts(
        &mut self,
        sources: &MountSources,
        expects_reuse: bool,
        events: EventSink<'_>,
        cancel: Option<&CancellationToken>,
    ) -> Result<()> {
        self.installed_mounts.resize_with(sources.read_only.len(), || None);
        let removes_write_permissions =
            sources.sandbox.as_ref().is_some_and(|sandbox| sandbox.needs_write_bits_dropped());
        for (index, mount) in sources.read_only.iter().enumerate() {
            if self.installed_mounts[index].is_some() {
                continue;
            }
            let install = || -> Result<_> {
                let target = self.resolve(&mount.destination, ParentPolicy::Create)?;
                target.remove()?;
                let mut snapshot = create_entries(mount, &target, events, cancel)?;
                if removes_write_permissions {
                    set_permissions(&mut snapshot, &target, WRITE_PERMISSIONS)?;
                }
                Ok((snapshot, target.stat()?))
            };
            let (snapshot, root_stat) = install().context(|| mount.destination.display())?;
            let (mut latest_ctime, mut has_files, mut inodes) = (0, false, Vec::new());
            snapshot.visit_entries(&mut PathBuf::new(), &mut |_, entry| {
                latest_ctime = latest_ctime.max(entry.copy_version.1);
                has_files |= entry.is_file();
                inodes.extend(
                    removes_write_permissions.then_some((root_stat.id.0, entry.copy_version.0)),
                );
            });
            let hides_writes = has_files
                && sources.sandbox.is_none()
                && file::is_on_memory_file_system(&self.path);
            let waits = snapshot.is_large() || expects_reuse && snapshot.is_directory();
            let is_trackable = !hides_writes && self.has_clock_passed(latest_ctime, waits);
            self.installed_mounts[index] =
                Some(InstalledMount { snapshot, root_stat, inodes: inodes.into(), is_trackable });
        }
        Ok(())
    }

    /// Always false for a persistent workspace, whose entries are never reused.
    fn has_clock_passed(&self, time: i64, waits: bool) -> bool {
        self.temp_directory.is_some() && clock::advance_clock(&self.handle, waits) > time
    }

    /// Returns the entries that a confined process must not write.
    pub fn list_read_only_paths(&self, sources: &MountSources) -> Vec<ReadOnlyPath> {
        let mounts = sources.read_only.iter().zip(&self.installed_mounts);
        let paths = mounts.filter_map(|(mount, installed)| {
            // A symlink cannot be modified, and a bind would follow it.
            let installed = installed.as_ref().filter(|it| it.snapshot.link_target.is_none())?;
            let source = match &mount.content {
                ReadOnlyContent::Bind { source, .. } => Some(source.clone()),
                _ => None,
            };
            Some(ReadOnlyPath {
                path: self.path.join(&mount.destination),
                source,
                inodes: installed.inodes.clone(),
            })
        });
        paths.collect()
    }

    /// Marks the read-only mounts that were removed or replaced as missing, and returns the
    /// destination of the first.
    pub fn uninstall_displaced_mounts<'a>(
        &mut self,
        sources: &'a MountSources,
    ) -> Option<&'a Path> {
        let mut first_destination = None;
        for (index, mount) in sources.read_only.iter().enumerate() {
            let stat = self
                .resolve(&mount.destination, ParentPolicy::MustExist)
                .and_then(|entry| entry.stat());
            let get_identity = |stat: Stat| (stat.id, stat.mode, stat.mtime);
            let slot = &mut self.installed_mounts[index];
            if slot.as_ref().is_none_or(|installed| {
                Some(get_identity(installed.root_stat)) != stat.ok().map(get_identity)
            }) {
                *slot = None;
                first_destination = first_destination.or(Some(&*mount.destination));
            }
        }
        first_destination
    }

    /// Returns the paths, relative to `destination`, of the files that tools created or modified
    /// in the read-only mount there. Caches that merely reading a project updates do not count.
    pub fn find_modified_files(&self, sources: &MountSources, destination: &Path) -> Vec<PathBuf> {
        let mut paths = Vec::new();
        for (mount, installed) in sources.read_only.iter().zip(&self.installed_mounts) {
            let (Some(installed), ReadOnlyContent::Copy(..), Ok(prefix)) =
                (installed, &mount.content, mount.destination.strip_prefix(destination))
            else {
                continue;
            };
            let Ok(root) = self.resolve(&mount.destination, ParentPolicy::MustExist) else {
                continue;
            };
            let current = FileSnapshot::scan(&root, &mut |_, entry, _| {
                Ok(!CACHE_DIRECTORIES.iter().any(|name| entry.name == *name))
            });
            let Ok(current) = current else { continue };
            current.visit_entries(&mut PathBuf::new(), &mut |path, entry| {
                let get_version = |entry: &FileSnapshot| (entry.stat.size, entry.stat.mtime);
                if entry.is_file()
                    && installed.snapshot.get_descendant(path).map(get_version)
                        != Some(get_version(entry))
                {
                    paths.push(prefix.iter().chain(path).collect());
                }
            });
        }
        paths
    }

    /// Moves the unmodified read-only mounts into `next`, which must have none.
    pub fn recycle_read_only_mounts(&mut self, sources: &MountSources, next: &mut Self) {
        next.installed_mounts.resize_with(sources.read_only.len(), || None);
        for (index, mount) in sources.read_only.iter().enumerate() {
            let move_mount = |installed: &InstalledMount| {
                let source = self.resolve(&mount.destination, ParentPolicy::MustExist).ok()?;
                (installed.is_trackable && installed.is_unchanged(&source)).then_some(())?;
                let target = next.resolve(&mount.destination, ParentPolicy::Create).ok()?;
                source.move_to(&target).and_then(|()| target.stat()).ok()
            };
            if let Some(stat) = self.installed_mounts[index].as_ref().and_then(move_mount)
                && let Some(mut installed) = self.installed_mounts[index].take()
            {
                (installed.root_stat, installed.snapshot.copy_version) =
                    (stat, (stat.id.1, stat.ctime));
                installed.is_trackable = stat.file_type == FileType::Directory
                    || next.has_clock_passed(stat.ctime, installed.snapshot.is_large());
                next.installed_mounts[index] = Some(installed);
            }
        }
    }

    /// Keeps the directory on disk, restores the write permissions of its mounts, and returns its
    /// path.
    pub fn persist(mut self, sources: &MountSources) -> PathBuf {
        for (mount, installed) in
            sources.read_only.iter().zip(std::mem::take(&mut self.installed_mounts))
        {
            if let Some(mut installed) = installed.filter(|installed| !installed.inodes.is_empty())
            {
                let entry = self.resolve(&mount.destination, ParentPolicy::MustExist);
                let _ = entry.and_then(|entry| set_permissions(&mut installed.snapshot, &entry, 0));
            }
        }
        self.temp_directory.map_or(self.path, TempDir::persist)
    }
}

impl InstalledMount {
    /// The root's change time is that of its last move, which may share a clock tick with a
    /// modification, so its mode and entry count are compared too.
    fn is_unchanged(&self, root: &DirEntryRef) -> bool {
        let count_entries = || Some(root.open_directory().ok()?.list_names().ok()?.len());
        root.stat().is_ok_and(|stat| stat == self.root_stat)
            && are_children_unchanged(&self.snapshot, root)
            && (!self.snapshot.is_directory()
                || count_entries() == Some(self.snapshot.children.len()))
    }
}

/// Compares inodes and change times. A symlink cannot change unless its directory does.
fn are_children_unchanged(snapshot: &FileSnapshot, entry: &DirEntryRef) -> bool {
    let mut children =
        snapshot.children.iter().filter(|child| child.link_target.is_none()).peekable();
    children.peek().is_none()
        || entry.open_directory().is_ok_and(|directory| {
            children.all(|child| {
                directory.stat_entry(&child.name).is_ok_and(|stat| child.is_copy_version(&stat))
                    && (child.is_file()
                        || are_children_unchanged(
                            child,
                            &DirEntryRef::new(&directory, &child.name),
                        ))
            })
        })
}

/// Gives each entry its permissions in `snapshot` without `removed_permissions`, children first.
fn set_permissions(
    snapshot: &mut FileSnapshot,
    entry: &DirEntryRef,
    removed_permissions: u32,
) -> io::Result<()> {
    if !snapshot.children.is_empty() {
        let directory = entry.open_directory()?;
        for child in &mut snapshot.children {
            set_permissions(
                child,
                &DirEntryRef::new(&directory, &child.name),
                removed_permissions,
            )?;
        }
    }
    if snapshot.link_target.is_none() {
        entry.set_mode(snapshot.get_permissions() & !removed_permissions)?;
        snapshot.copy_version.1 = entry.stat()?.ctime;
    }
    Ok(())
}

/// Creates `mount` at `target`, which does not exist, and returns its snapshot.
fn create_entries(
    mount: &ReadOnlyMount,
    target: &DirEntryRef,
    events: EventSink<'_>,
    cancel: Option<&CancellationToken>,
) -> Result<FileSnapshot> {
    match &mount.content {
        ReadOnlyContent::Copy(source, snapshot) => {
            let (mut snapshot, progress) =
                (snapshot.clone(), source::create_progress_reporter(snapshot, events));
            let options =
                CopyOptions { cancel, progress: progress.as_ref(), ..CopyOptions::default() };
            copy::copy_tree(
                &mut snapshot,
                &DirEntryRef::from_canonical_path(source)?,
                target,
                None,
                options,
            )?;
            return Ok(snapshot);
        }
        ReadOnlyContent::Tools(tools) => create_bin_directory(tools, target)?,
        ReadOnlyContent::Bind { is_directory: true, .. } => {
            target.parent.create_directory(&target.name, 0o755)?
        }
        ReadOnlyContent::Bind { .. } => drop(target.parent.create_file(&target.name)?),
    }
    FileSnapshot::scan(target, &mut |_, _, _| Ok(true))
}

fn create_bin_directory(
    tools: &[(String, Option<PathBuf>)],
    target: &DirEntryRef,
) -> io::Result<()> {
    let bin = DirEntryRef::new(&target.ensure_directory(0o755)?, "bin".as_ref())
        .ensure_directory(0o755)?;
    // A plugin or a server may give a tool any name.
    let is_file_name = |name: &str| {
        Path::new(name).file_name() == Some(name.as_ref())
            && name.len() <= MAX_FILE_NAME_BYTES
            && !name.contains('\0')
    };
    for (name, program) in tools.iter().filter(|(name, _)| is_file_name(name)) {
        if let Some(program) = program {
            bin.create_symlink(name.as_ref(), program)?;
            continue;
        }
        let mut script = bin.create_file(name.as_ref())?;
        script.write_all(NOT_A_PROGRAM_SCRIPT.as_bytes())?;
        script.set_permissions(Permissions::from_mode(0o755))?;
        copy::close_executable(script, &DirEntryRef::new(&bin, name.as_ref()));
    }
    Ok(())
}
