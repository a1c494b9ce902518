//! The seccomp supervisor: a thread that handles the system calls that Landlock does not cover.
//!
//! A caller could modify a path argument after the check, so the supervisor resolves the path once
//! and performs the operation itself, on the descriptor that it checked.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::platform::sandbox::{Confinement, SandboxInstance};
use crate::sys::isolation::seccomp_notify::{
    self, AT_FDCWD, FileTarget, Notification, NotifyListener, SyscallRequest, SyscallResponse,
    TimeUnit,
};
use crate::sys::isolation::{self, landlock};

const EPERM: i32 = 1;
const ENOENT: i32 = 2;
const ESRCH: i32 = 3;
const EBADF: i32 = 9;
const EFAULT: i32 = 14;
const ENOTTY: i32 = 25;
const O_NOCTTY: i32 = 0o400;
const O_NONBLOCK: i32 = 0o4000;
const ENAMETOOLONG: i32 = 36;
const PATH_MAX: usize = 4096;
const CAP_SYS_PTRACE: u32 = 1 << 19;

fn create_os_error(code: i32) -> io::Error {
    io::Error::from_raw_os_error(code)
}

pub struct SeccompSupervisor {
    listener: NotifyListener,
    confinement: Confinement,
    /// The ancestor of every supervised process.
    reaper_pid: i32,
}

impl SeccompSupervisor {
    pub fn new(listener: NotifyListener, instance: &SandboxInstance, reaper_pid: i32) -> Self {
        Self { listener, confinement: instance.confinement.clone(), reaper_pid }
    }

    /// Handles notifications on a new thread until the last supervised process exits.
    pub fn spawn_thread(self) -> io::Result<()> {
        let serve = move || {
            // File permissions must apply to operations on a tool's behalf, even for root.
            let is_unprivileged = isolation::drop_capabilities(CAP_SYS_PTRACE).is_ok();
            while let Some(notification) = self.listener.receive_notification() {
                let response = if is_unprivileged {
                    self.handle_notification(&notification)
                } else {
                    SyscallResponse::Done(Err(create_os_error(EPERM)))
                };
                self.listener.send_response(&notification, response);
            }
        };
        std::thread::Builder::new().stack_size(128 << 10).spawn(serve).map(drop)
    }

    fn handle_notification(&self, notification: &Notification) -> SyscallResponse {
        SyscallResponse::Done(match notification.decode_request() {
            SyscallRequest::SetMode(target, mode) => {
                self.modify_file(notification, &target, &|path| {
                    fs::set_permissions(path, Permissions::from_mode(mode & 0o7777))
                })
            }
            SyscallRequest::SetTimes(target, address, unit) => {
                read_times(notification, address, unit).and_then(|times| {
                    self.modify_file(notification, &target, &|path| {
                        seccomp_notify::set_times(path, times)
                    })
                })
            }
            SyscallRequest::OpenPtySlave { master_fd, open_flags } => {
                match open_pty_slave(notification.pid, master_fd, open_flags) {
                    Ok(slave) => return SyscallResponse::Descriptor(slave.into(), open_flags),
                    Err(error) => Err(error),
                }
            }
            SyscallRequest::SendSignal(target) => match self.check_signal_target(target) {
                Ok(()) => return SyscallResponse::Continue,
                denial => denial,
            },
        })
    }

    /// Applies `change` to `target`. Fails with EPERM unless the caller may write to it.
    fn modify_file(
        &self,
        notification: &Notification,
        target: &FileTarget,
        change: &dyn Fn(&Path) -> io::Result<()>,
    ) -> io::Result<()> {
        let file = resolve_target(notification, target)?;
        self.listener.check_id_valid(notification)?;
        let (fd_path, metadata) =
            (PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd())), file.metadata()?);
        // Compare inodes, because a tool can rename or hard-link a read-only file.
        let is_read_only = self
            .confinement
            .read_only_paths
            .iter()
            .any(|it| it.inodes.contains(&(metadata.dev(), metadata.ino())));
        if is_read_only || !self.confinement.grants.allows_path(&fd_path.read_link()?, true) {
            return Err(create_os_error(EPERM));
        }
        change(&fd_path)
    }

    /// Fails unless `target` is a descendant of the reaper. One member decides for a process group,
    /// because a group is within one session and supervised sessions contain no other process.
    fn check_signal_target(&self, target: i32) -> io::Result<()> {
        let process = match target {
            0 => return Ok(()),
            -1 => return Err(create_os_error(EPERM)),
            1.. => Some(target),
            _ => fs::read_dir("/proc")?
                .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
                .find(|pid| {
                    read_parent_and_group(*pid)
                        .is_some_and(|(_, group)| group == target.wrapping_neg())
                }),
        };
        let parent = |pid: &i32| read_parent_and_group(*pid).map(|(parent, _)| parent);
        let first = process.as_ref().and_then(parent).ok_or_else(|| create_os_error(ESRCH))?;
        let is_descendant =
            std::iter::successors(Some(first), parent).any(|pid| pid == self.reaper_pid);
        if is_descendant { Ok(()) } else { Err(create_os_error(EPERM)) }
    }
}

/// Opens the slave of the pseudoterminal whose master is `master_fd` in the process `pid`. Landlock
/// must deny /dev/pts as a whole, because it contains the user's other terminals.
fn open_pty_slave(pid: u32, master_fd: i32, open_flags: i32) -> io::Result<File> {
    let read_index = || {
        let fd_info = fs::read_to_string(format!("/proc/{pid}/fdinfo/{master_fd}")).ok()?;
        fd_info.lines().find_map(|line| line.strip_prefix("tty-index:")?.trim().parse::<u32>().ok())
    };
    let index = read_index().ok_or_else(|| create_os_error(ENOTTY))?;
    let flags = O_NOCTTY | open_flags & O_NONBLOCK;
    let slave = File::options()
        .read(true)
        .write(true)
        .custom_flags(flags)
        .open(format!("/dev/pts/{index}"))?;
    // The open slave pins the index, so this proves that it was not reused by another terminal.
    if read_index() == Some(index) { Ok(slave) } else { Err(create_os_error(ENOTTY)) }
}

/// Returns the parent PID and the process group of `pid`.
fn read_parent_and_group(pid: i32) -> Option<(i32, i32)> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The fields follow the command name, which can contain any byte.
    let fields = std::str::from_utf8(stat.rsplit(|byte| *byte == b')').next()?).ok()?;
    let mut numbers = fields.split_whitespace().skip(1).map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

/// Returns up to `length` bytes of the caller's memory; fewer if the mapping ends.
fn read_process_memory(
    notification: &Notification,
    address: u64,
    length: usize,
) -> io::Result<Vec<u8>> {
    let (file, mut bytes) =
        (File::open(format!("/proc/{}/mem", notification.pid))?, vec![0; length]);
    let read = file.read_at(&mut bytes, address).map_err(|_| create_os_error(EFAULT))?;
    bytes.truncate(read);
    Ok(bytes)
}

/// Returns an `O_PATH` descriptor for `target`, resolved as the caller would resolve it.
fn resolve_target(notification: &Notification, target: &FileTarget) -> io::Result<File> {
    let process = PathBuf::from(format!("/proc/{}", notification.pid));
    let start = process.join(if target.directory_fd == AT_FDCWD {
        "cwd".into()
    } else {
        format!("fd/{}", target.directory_fd)
    });
    let descriptor = || landlock::open_path_fd(&start, true).map_err(|_| create_os_error(EBADF));
    let Some(address) = target.path_address else { return descriptor() };
    let bytes = read_process_memory(notification, address, PATH_MAX)?;
    let path = match bytes.iter().position(|byte| *byte == 0) {
        None => return Err(create_os_error(ENAMETOOLONG)),
        Some(0) if target.allow_empty_path => return descriptor(),
        Some(0) => return Err(create_os_error(ENOENT)),
        Some(end) => Path::new(OsStr::from_bytes(&bytes[..end])),
    };
    // The C library refers to descriptors through /proc/self, which would resolve to heddle.
    let self_prefixes = [("/proc/self", ""), ("/proc/thread-self", ""), ("/dev/fd", "fd")];
    let caller_path = self_prefixes.iter().find_map(|(prefix, inner)| {
        Some(process.join(inner).join(path.strip_prefix(prefix).ok()?))
    });
    landlock::open_path_fd(&caller_path.unwrap_or_else(|| start.join(path)), target.follow_symlink)
}

/// Returns the two times at `address` as seconds and nanoseconds, or `None` if it is null.
fn read_times(
    notification: &Notification,
    address: u64,
    unit: TimeUnit,
) -> io::Result<Option<[i64; 4]>> {
    if address == 0 {
        return Ok(None);
    }
    let bytes = read_process_memory(notification, address, 32)?;
    let words: Vec<_> = bytes.as_chunks().0.iter().map(|word| i64::from_ne_bytes(*word)).collect();
    Ok(Some(match (unit, &words[..]) {
        (TimeUnit::Seconds, &[accessed, modified, ..]) => [accessed, 0, modified, 0],
        (TimeUnit::Microseconds, &[a, b, c, d]) => {
            [a, b.saturating_mul(1000), c, d.saturating_mul(1000)]
        }
        (TimeUnit::Nanoseconds, &[a, b, c, d]) => [a, b, c, d],
        _ => return Err(create_os_error(EFAULT)),
    }))
}
