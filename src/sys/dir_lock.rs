//! Advisory flags on a directory that other processes can test, and that end with their process.
//!
//! A flag is a shared open-file-description lock on one byte. Unlike `flock`, it does not interact
//! with the locks that other programs take on directories.

use std::ffi::{c_int, c_short};
use std::io;
use std::os::fd::AsRawFd;

use super::check_errno;
use super::dir::Dir;

unsafe extern "C" {
    fn fcntl(fd: c_int, command: c_int, ...) -> c_int;
}

const IS_LINUX: bool = cfg!(target_os = "linux");
const F_OFD_GETLK: c_int = if IS_LINUX { 36 } else { 92 };
const F_OFD_SETLK: c_int = if IS_LINUX { 37 } else { 90 };
const F_RDLCK: c_short = if IS_LINUX { 0 } else { 1 };
const F_WRLCK: c_short = if IS_LINUX { 1 } else { 3 };
const F_UNLCK: c_short = 2;

/// `struct flock`.
#[repr(C)]
#[derive(Default)]
struct RawLock {
    #[cfg(target_os = "linux")]
    type_and_whence: [c_short; 2],
    start: i64,
    length: i64,
    pid: c_int,
    #[cfg(not(target_os = "linux"))]
    type_and_whence: [c_short; 2],
}

/// The discriminant is the locked byte, on which all heddle processes must agree.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DirectoryFlag {
    InUse = 0,
    Reading = 1,
    ReadingDescendant = 2,
    Writing = 3,
    WritingDescendant = 4,
}

impl Dir {
    /// Sets `flag` until this handle is closed. Fails if the file system has no locks.
    pub fn set_flag(&self, flag: DirectoryFlag) -> io::Result<()> {
        self.call_fcntl(F_OFD_SETLK, F_RDLCK, flag).map(drop)
    }

    /// Clears `flag` at once, even if a child process has inherited this handle.
    pub fn clear_flag(&self, flag: DirectoryFlag) -> io::Result<()> {
        self.call_fcntl(F_OFD_SETLK, F_UNLCK, flag).map(drop)
    }

    /// Returns whether another handle, in any process, has set `flag`.
    pub fn is_flag_set(&self, flag: DirectoryFlag) -> io::Result<bool> {
        self.call_fcntl(F_OFD_GETLK, F_WRLCK, flag).map(|lock_type| lock_type != F_UNLCK)
    }

    fn call_fcntl(
        &self,
        command: c_int,
        lock_type: c_short,
        flag: DirectoryFlag,
    ) -> io::Result<c_short> {
        let mut lock =
            RawLock { type_and_whence: [lock_type, 0], start: flag as i64, length: 1, pid: 0 };
        // SAFETY: both commands take a pointer to a `struct flock`, which `lock` is.
        check_errno(unsafe { fcntl(self.as_file().as_raw_fd(), command, &raw mut lock) })?;
        Ok(lock.type_and_whence[0])
    }
}
