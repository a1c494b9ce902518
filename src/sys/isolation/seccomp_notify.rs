//! Seccomp user notifications, as described in seccomp_unotify(2).

use std::ffi::{c_char, c_int, c_long, c_ulong};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use super::syscall_numbers::*;
use crate::sys::check_errno;
use crate::sys::child::syscall;
use crate::sys::dir::to_c_string;
use crate::sys::poll::{self, PollFd};

pub const AT_FDCWD: c_int = -100;
const AT_SYMLINK_NOFOLLOW: u64 = 0x100;
const AT_EMPTY_PATH: u64 = 0x1000;
const RECEIVE: c_ulong = 0xc050_2100;
const SEND: c_ulong = 0xc018_2101;
const ADD_FD: c_ulong = 0x4018_2103;
const ID_VALID: c_ulong = 0x4008_2102;

unsafe extern "C" {
    fn utimensat(fd: c_int, path: *const c_char, times: *const [i64; 4], flags: c_int) -> c_int;
}

/// A `struct seccomp_notif`.
#[repr(C)]
#[derive(Default)]
pub struct Notification {
    id: u64,
    /// The calling thread.
    pub pid: u32,
    _flags: u32,
    syscall_number: c_int,
    _architecture: u32,
    _instruction: u64,
    arguments: [u64; 6],
}

/// The file that a system call refers to.
pub struct FileTarget {
    pub directory_fd: c_int,
    /// The address of a path relative to `directory_fd`, or `None` for that descriptor itself.
    pub path_address: Option<u64>,
    pub follow_symlink: bool,
    /// Whether an empty path refers to `directory_fd`.
    pub allow_empty_path: bool,
}

/// The unit of a system call's access and modification times.
#[derive(Clone, Copy)]
pub enum TimeUnit {
    Seconds,
    Microseconds,
    Nanoseconds,
}

pub enum SyscallRequest {
    SetMode(FileTarget, u32),
    /// The address of the times; 0 means the current time.
    SetTimes(FileTarget, u64, TimeUnit),
    /// The target thread or process; values up to 0 have the meanings of kill(2).
    SendSignal(c_int),
    /// `TIOCGPTPEER`: opens the slave of the pseudoterminal master `master_fd`.
    OpenPtySlave {
        master_fd: c_int,
        open_flags: c_int,
    },
}

pub enum SyscallResponse {
    /// The result of the supervisor's own system call, or a denial.
    Done(io::Result<()>),
    /// A descriptor to install in the caller and return, and the flags that it was opened with.
    Descriptor(OwnedFd, c_int),
    /// The kernel executes the call. Safe only without pointer arguments, which could change.
    Continue,
}

impl Notification {
    pub fn decode_request(&self) -> SyscallRequest {
        let [first, second, third, fourth, ..] = self.arguments;
        let target = |fd, path, flags: u64| FileTarget {
            directory_fd: fd,
            path_address: path,
            follow_symlink: flags & AT_SYMLINK_NOFOLLOW == 0,
            allow_empty_path: flags & AT_EMPTY_PATH != 0,
        };
        let (fd, path_target) = (first as c_int, target(AT_FDCWD, Some(first), 0));
        let optional_path = Some(second).filter(|path| *path != 0 || fd == AT_FDCWD);
        match c_long::from(self.syscall_number) {
            FCHMOD => SyscallRequest::SetMode(target(fd.max(-1), None, 0), second as u32),
            FCHMODAT => SyscallRequest::SetMode(target(fd, Some(second), 0), third as u32),
            FCHMODAT2 => SyscallRequest::SetMode(target(fd, Some(second), fourth), third as u32),
            UTIMENSAT => SyscallRequest::SetTimes(
                target(fd, optional_path, fourth),
                third,
                TimeUnit::Nanoseconds,
            ),
            IOCTL => SyscallRequest::OpenPtySlave { master_fd: fd, open_flags: third as c_int },
            call if call == CHMOD => SyscallRequest::SetMode(path_target, second as u32),
            call if call == UTIME => {
                SyscallRequest::SetTimes(path_target, second, TimeUnit::Seconds)
            }
            call if call == UTIMES => {
                SyscallRequest::SetTimes(path_target, second, TimeUnit::Microseconds)
            }
            call if call == FUTIMESAT => SyscallRequest::SetTimes(
                target(fd, optional_path, 0),
                third,
                TimeUnit::Microseconds,
            ),
            _ => SyscallRequest::SendSignal(fd),
        }
    }
}

pub struct NotifyListener(pub OwnedFd);

impl NotifyListener {
    fn send_ioctl<T>(&self, command: c_ulong, argument: &mut T) -> io::Result<c_long> {
        // SAFETY: each caller passes the structure that its command's size describes.
        check_errno(unsafe { syscall(IOCTL, self.0.as_raw_fd(), command, argument) })
    }

    /// Returns the next notification, or `None` once no process uses the filter.
    pub fn receive_notification(&self) -> Option<Notification> {
        loop {
            let (mut poll_fds, mut notification) =
                ([PollFd::for_reading(&self.0)], Notification::default());
            poll::poll(&mut poll_fds, None).ok()?;
            if poll_fds[0].is_hung_up() {
                return None;
            }
            // This fails when the caller was killed or interrupted meanwhile.
            if poll_fds[0].is_ready() && self.send_ioctl(RECEIVE, &mut notification).is_ok() {
                return Some(notification);
            }
        }
    }

    /// Fails if the caller no longer waits, in which case its PID may have been reused.
    pub fn check_id_valid(&self, notification: &Notification) -> io::Result<()> {
        self.send_ioctl(ID_VALID, &mut { notification.id }).map(drop)
    }

    pub fn send_response(&self, notification: &Notification, response: SyscallResponse) {
        /// A `struct seccomp_notif_resp`: ID, return value, negated `errno`, flags.
        #[repr(C)]
        struct Response(u64, c_long, i32, u32);
        /// A `struct seccomp_notif_addfd`: ID, flags, source, requested number, descriptor flags.
        #[repr(C)]
        struct AddFd(u64, u32, c_int, c_int, c_int);
        const O_CLOEXEC: c_int = 0o2000000;
        let (result, flags) = match response {
            SyscallResponse::Done(result) => (result.map(|()| 0), 0),
            SyscallResponse::Descriptor(fd, open_flags) => {
                let mut request =
                    AddFd(notification.id, 0, fd.as_raw_fd(), 0, open_flags & O_CLOEXEC);
                (self.send_ioctl(ADD_FD, &mut request), 0)
            }
            SyscallResponse::Continue => (Ok(0), 1),
        };
        let error = result.as_ref().err().map_or(0, |error| error.raw_os_error().unwrap_or(1));
        // This fails only if the caller has exited.
        let _ = self
            .send_ioctl(SEND, &mut Response(notification.id, result.unwrap_or(0), -error, flags));
    }
}

/// Sets the access and modification times, each in seconds and nanoseconds, or both to now.
pub fn set_times(path: &Path, times: Option<[i64; 4]>) -> io::Result<()> {
    let (path, times) =
        (to_c_string(path)?, times.as_ref().map_or(std::ptr::null(), |times| times));
    // SAFETY: the path is a live C string, and the times are null or two live `timespec`s.
    check_errno(unsafe { utimensat(AT_FDCWD, path.as_ptr(), times, 0) }).map(drop)
}
