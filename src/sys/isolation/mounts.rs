//! The setup steps with which a reaper builds a root file system in new namespaces.

use std::ffi::{CStr, CString, c_char, c_int, c_ulong};
use std::io;
use std::path::Path;
use std::ptr::null;
use std::sync::OnceLock;

use super::reaper::open;
use super::sockets::{AF_INET, socket};
use super::syscall_numbers;
use crate::sys::check_errno;
use crate::sys::child::{chdir, close, syscall};
use crate::sys::dir::to_c_string;
use crate::sys::file::get_mount_flags;
use crate::sys::write;

const RDONLY: c_ulong = 1;
const NOSUID: c_ulong = 2;
const NODEV: c_ulong = 4;
const NOEXEC: c_ulong = 8;
const REMOUNT: c_ulong = 0x20;
const BIND: c_ulong = 0x1000;
const REC: c_ulong = 0x4000;
const PRIVATE: c_ulong = 0x4_0000;
const AT_FDCWD: c_int = -100;
const AT_RECURSIVE: c_int = 0x8000;
const MNT_DETACH: c_int = 2;
const O_WRONLY: c_int = 1;
const O_CLOEXEC: c_int = 0o2_000_000;
const S_IFREG: u32 = 0o100_000;
const ENOSYS: i32 = 38;

/// The new root is staged on /proc, which always exists and contains no bind source.
const STAGING_DIRECTORY: &CStr = c"/proc";

/// Entries of mode 0 in the new root, which are bound over paths that must not be readable.
const MASK_DIRECTORY: &CStr = c".mask";
const MASK_FILE: &CStr = c".mask/file";

unsafe extern "C" {
    fn mount(
        source: *const c_char,
        target: *const c_char,
        kind: *const c_char,
        flags: c_ulong,
        data: *const c_char,
    ) -> c_int;
    fn umount2(path: *const c_char, flags: c_int) -> c_int;
    fn mkdir(path: *const c_char, mode: u32) -> c_int;
    fn symlink(target: *const c_char, path: *const c_char) -> c_int;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    /// A readable and writable device whose mode and times cannot be changed.
    Device,
}

#[derive(PartialEq)]
pub struct SetupStep {
    /// Completes the message "failed to ...".
    pub description: String,
    action: Action,
}

#[derive(PartialEq)]
enum Action {
    WriteFile(&'static CStr, String),
    MakePrivate,
    MountStaging,
    CreateDirectory(CString, u32),
    CreateFile(CString, u32),
    Mask { path: CString, is_directory: bool },
    MountDevpts,
    CreateSymlink { target: CString, path: CString },
    Bind { source: CString, target: CString, access: Access, recursive: bool },
    MountProc,
    PivotRoot,
    EnableLoopback,
}

/// Returns whether `mount_setattr` (Linux 5.12) can make a tree of mounts read-only.
fn has_mount_setattr() -> bool {
    static IS_SUPPORTED: OnceLock<bool> = OnceLock::new();
    *IS_SUPPORTED.get_or_init(|| {
        // SAFETY: with a size of 0 the call fails before it reads a pointer.
        let failure =
            check_errno(unsafe { syscall(syscall_numbers::MOUNT_SETATTR, -1, 0, 0, 0, 0) }).err();
        failure.and_then(|error| error.raw_os_error()) != Some(ENOSYS)
    })
}

/// Between `mount_staging` and `pivot_root`, relative paths resolve in the new root.
impl SetupStep {
    fn new(description: impl Into<String>, action: Action) -> Self {
        Self { description: description.into(), action }
    }

    /// Returns the steps that map heddle's user and group and make all mounts private.
    pub fn initialize_namespace() -> Vec<Self> {
        let (user, group) = super::get_effective_ids();
        let map =
            |file, text| Self::new("map the user into a namespace", Action::WriteFile(file, text));
        vec![
            map(c"/proc/self/setgroups", "deny".into()),
            map(c"/proc/self/uid_map", format!("{user} {user} 1")),
            map(c"/proc/self/gid_map", format!("{group} {group} 1")),
            Self::new("mount in a user namespace", Action::MakePrivate),
        ]
    }

    pub fn mount_staging() -> Self {
        Self::new("mount a tmpfs in a user namespace", Action::MountStaging)
    }

    pub fn create_directory(path: &Path) -> io::Result<Self> {
        Ok(Self::new(
            format!("create /{}", path.display()),
            Action::CreateDirectory(to_c_string(path)?, 0o755),
        ))
    }

    pub fn create_file(path: &Path) -> io::Result<Self> {
        Ok(Self::new(
            format!("create /{}", path.display()),
            Action::CreateFile(to_c_string(path)?, 0o644),
        ))
    }

    pub fn create_symlink(path: &Path, target: &Path) -> io::Result<Self> {
        let action =
            Action::CreateSymlink { target: to_c_string(target)?, path: to_c_string(path)? };
        Ok(Self::new(format!("create /{}", path.display()), action))
    }

    pub fn bind_path(source: &Path, target: &Path, access: Access) -> io::Result<Self> {
        // Older kernels could leave submounts writable; they reject a plain bind that has any.
        let recursive = has_mount_setattr();
        let action = Action::Bind {
            source: to_c_string(source)?,
            target: to_c_string(target)?,
            access,
            recursive,
        };
        Ok(Self::new(format!("mount {} in a namespace", source.display()), action))
    }

    /// Returns the steps that create the read-only sources of [`SetupStep::mask_path`].
    pub fn create_masks() -> [Self; 3] {
        let (source, target) = (MASK_DIRECTORY.into(), MASK_DIRECTORY.into());
        [
            Action::CreateDirectory(MASK_DIRECTORY.into(), 0),
            Action::CreateFile(MASK_FILE.into(), 0),
            Action::Bind { source, target, access: Access::Read, recursive: has_mount_setattr() },
        ]
        .map(|action| Self::new("create /.mask", action))
    }

    /// Makes the relative `path` in the staged root unreadable, if it exists.
    pub fn mask_path(path: &Path, is_directory: bool) -> io::Result<Self> {
        let action = Action::Mask { path: to_c_string(path)?, is_directory };
        Ok(Self::new(format!("mask /{}", path.display()), action))
    }

    /// Mounts a private instance of devpts at /dev/pts, if the kernel supports it.
    pub fn mount_devpts() -> Self {
        Self::new("mount /dev/pts", Action::MountDevpts)
    }

    /// Mounts /proc read-only, because root can write to much of `/proc/sys` without capabilities.
    /// Also hides the arguments of PID 1, which are heddle's.
    pub fn mount_proc() -> Self {
        Self::new("mount /proc in a namespace", Action::MountProc)
    }

    /// Makes the staged root read-only, switches to it and detaches the old root.
    pub fn pivot_root() -> Self {
        Self::new("change the root in a namespace", Action::PivotRoot)
    }

    pub fn enable_loopback() -> Self {
        Self::new("bring up the loopback of a network namespace", Action::EnableLoopback)
    }

    /// Executes the step in the reaper. Does not allocate.
    pub(super) fn execute_action(&self) -> io::Result<()> {
        // SAFETY: every pointer is null, or to a live C string or buffer of the size given.
        unsafe {
            match &self.action {
                Action::WriteFile(path, text) => {
                    let fd = check_errno(open(path.as_ptr(), O_WRONLY | O_CLOEXEC))?;
                    check_errno(write(fd, text.as_ptr().cast(), text.len()))?;
                    check_status(close(fd))
                }
                Action::MakePrivate => {
                    check_status(mount(null(), c"/".as_ptr(), null(), REC | PRIVATE, null()))
                }
                Action::MountStaging => {
                    let (kind, options) = (c"tmpfs".as_ptr(), c"mode=755".as_ptr());
                    check_status(mount(
                        kind,
                        STAGING_DIRECTORY.as_ptr(),
                        kind,
                        NOSUID | NODEV,
                        options,
                    ))?;
                    check_status(chdir(STAGING_DIRECTORY.as_ptr()))
                }
                Action::CreateDirectory(path, mode) => check_status(mkdir(path.as_ptr(), *mode)),
                Action::CreateFile(path, mode) => check_status(syscall(
                    syscall_numbers::MKNODAT,
                    AT_FDCWD,
                    path.as_ptr(),
                    S_IFREG | mode,
                    0,
                ) as c_int),
                Action::CreateSymlink { target, path } => {
                    check_status(symlink(target.as_ptr(), path.as_ptr()))
                }
                Action::Bind { source, target, access, recursive } => {
                    let flags = if *recursive { BIND | REC } else { BIND };
                    check_status(mount(source.as_ptr(), target.as_ptr(), null(), flags, null()))?;
                    match access {
                        Access::Write => Ok(()),
                        // A read-only mount does not stop writes to a device in it.
                        Access::Read => add_mount_flags(target, RDONLY | NODEV, *recursive),
                        Access::Device => add_mount_flags(target, RDONLY, *recursive),
                    }
                }
                Action::Mask { path, is_directory } => {
                    let mask = if *is_directory { MASK_DIRECTORY } else { MASK_FILE };
                    match bind_mount(mask, path) {
                        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
                        result => result,
                    }
                }
                Action::MountDevpts => {
                    let (kind, options) =
                        (c"devpts".as_ptr(), c"newinstance,ptmxmode=666,mode=620");
                    mount(kind, c"dev/pts".as_ptr(), kind, NOSUID | NOEXEC, options.as_ptr());
                    Ok(())
                }
                Action::MountProc => {
                    let proc = c"proc".as_ptr();
                    check_status(mount(
                        proc,
                        proc,
                        proc,
                        RDONLY | NOSUID | NODEV | NOEXEC,
                        null(),
                    ))?;
                    bind_mount(c"proc/1/comm", c"proc/1/cmdline")?;
                    bind_mount(c"proc/1/comm", c"proc/1/task/1/cmdline")
                }
                Action::PivotRoot => {
                    let current_directory = c".".as_ptr();
                    check_status(mount(
                        null(),
                        current_directory,
                        null(),
                        REMOUNT | BIND | RDONLY | NOSUID | NODEV,
                        null(),
                    ))?;
                    // See pivot_root(2): the old root is stacked on the new one, then detached.
                    check_status(syscall(
                        syscall_numbers::PIVOT_ROOT,
                        current_directory,
                        current_directory,
                    ) as c_int)?;
                    check_status(umount2(current_directory, MNT_DETACH))
                }
                Action::EnableLoopback => set_loopback_up(),
            }
        }
    }
}

/// Binds `source`, without its submounts, over `target`. Does not allocate.
fn bind_mount(source: &CStr, target: &CStr) -> io::Result<()> {
    // SAFETY: both paths are live C strings.
    check_status(unsafe { mount(source.as_ptr(), target.as_ptr(), null(), BIND, null()) })
}

fn check_status(result: c_int) -> io::Result<()> {
    check_errno(result).map(drop)
}

/// Adds `flags` to the mount at `path`. `mount`, `mount_setattr` and `statvfs` share the values.
fn add_mount_flags(path: &CStr, flags: c_ulong, recursive: bool) -> io::Result<()> {
    // SAFETY: the path is a live C string, and the buffers are as large as the C structures.
    unsafe {
        if recursive {
            let set = [flags, 0, 0, 0];
            let (number, size) = (syscall_numbers::MOUNT_SETATTR, size_of_val(&set));
            return check_status(
                syscall(number, AT_FDCWD, path.as_ptr(), AT_RECURSIVE, &set, size) as c_int,
            );
        }
        // A remount must repeat the locked flags, which `f_flag` reports.
        let locked = get_mount_flags(path)? & (NOSUID | NODEV | NOEXEC);
        check_status(mount(null(), path.as_ptr(), null(), REMOUNT | BIND | flags | locked, null()))
    }
}

fn set_loopback_up() -> io::Result<()> {
    const SOCK_DGRAM: c_int = 2;
    const SIOCSIFFLAGS: c_ulong = 0x8914;
    // A `struct ifreq`: a 16-byte name, then the flags, where 1 is IFF_UP.
    let mut request = [0u8; 40];
    request[..2].copy_from_slice(b"lo");
    request[16] = 1;
    // SAFETY: `request` is live, and this function owns the descriptor.
    unsafe {
        let fd = check_errno(socket(AF_INET, SOCK_DGRAM | O_CLOEXEC, 0))?;
        check_status(syscall(syscall_numbers::IOCTL, fd, SIOCSIFFLAGS, &request) as c_int)?;
        check_status(close(fd))
    }
}
