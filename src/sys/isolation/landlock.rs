//! Landlock rulesets, as landlock(7) and `linux/landlock.h` define them.

use std::ffi::c_int;
use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use super::mounts::Access;
use super::syscall_numbers;
use crate::sys::check_errno;
use crate::sys::child::syscall;

const EXECUTE: u64 = 1;
const WRITE_FILE: u64 = 1 << 1;
const READ_FILE: u64 = 1 << 2;
const READ_DIR: u64 = 1 << 3;
const MAKE_DEVICES: u64 = 1 << 6 | 1 << 11;
const REFER: u64 = 1 << 13;
const TRUNCATE: u64 = 1 << 14;
const IOCTL_DEV: u64 = 1 << 15;
const FILE_ONLY_RIGHTS: u64 = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE | IOCTL_DEV;
const TCP: u64 = 3;
const ABSTRACT_SOCKETS: u64 = 1;
const SIGNALS: u64 = 2;

/// The version of Landlock that a kernel offers.
#[derive(Clone, Copy, Debug)]
pub struct Abi(pub u32);

impl Abi {
    pub fn query_kernel() -> io::Result<Self> {
        // SAFETY: a version query dereferences no pointer.
        let version =
            unsafe { syscall(syscall_numbers::LANDLOCK_CREATE_RULESET, 0usize, 0usize, 1) };
        check_errno(version).map(|version| Self(version as u32))
    }

    pub fn has_truncate_right(self) -> bool {
        self.0 >= 3
    }

    /// Returns whether this version can scope signals and abstract sockets to a sandbox.
    pub fn has_scopes(self) -> bool {
        self.0 >= 6
    }

    fn get_file_rights(self) -> u64 {
        let count = match self.0 {
            ..=1 => 13,
            2 => 14,
            3 | 4 => 15,
            5.. => 16,
        };
        (1 << count) - 1
    }
}

#[derive(Debug)]
pub struct Ruleset {
    fd: OwnedFd,
    file_rights: u64,
}

impl Ruleset {
    /// Creates a ruleset that denies every right of `abi`, until [`Ruleset::allow_path`] grants it.
    pub fn deny_all(abi: Abi, deny_net: bool) -> io::Result<Self> {
        let network = if deny_net && abi.0 >= 4 { TCP } else { 0 };
        let scopes = if abi.has_scopes() { ABSTRACT_SOCKETS | SIGNALS } else { 0 };
        Self::new([abi.get_file_rights(), network, scopes])
    }

    /// Creates a ruleset that denies only outside abstract sockets. Requires [`Abi::has_scopes`].
    pub fn scope_abstract_sockets() -> io::Result<Self> {
        Self::new([0, 0, ABSTRACT_SOCKETS])
    }

    /// Creates a ruleset that denies only reading files. Any ruleset with file rights also denies
    /// renames across directories unless it grants `REFER`, so that right is included.
    pub fn deny_file_reads(abi: Abi) -> io::Result<Self> {
        Self::new([abi.get_file_rights() & (READ_FILE | REFER), 0, 0])
    }

    fn new(handled: [u64; 3]) -> io::Result<Self> {
        // SAFETY: the size is that of `handled`; older kernels accept trailing zeros. Nothing else
        // owns the new descriptor.
        let fd = unsafe {
            let fd = syscall(
                syscall_numbers::LANDLOCK_CREATE_RULESET,
                &handled,
                size_of_val(&handled),
                0,
            );
            OwnedFd::from_raw_fd(check_errno(fd)? as c_int)
        };
        Ok(Self { fd, file_rights: handled[0] })
    }

    /// Grants `access` to `path` and everything beneath it. Fails if `path` does not exist.
    pub fn allow_path(&self, path: &Path, access: Access, is_directory: bool) -> io::Result<()> {
        #[repr(C, packed)]
        struct PathBeneath(u64, c_int);
        let rights = match access {
            Access::Read => EXECUTE | READ_FILE | READ_DIR,
            Access::Write | Access::Device => !MAKE_DEVICES,
        };
        let rights =
            rights & self.file_rights & if is_directory { u64::MAX } else { FILE_ONLY_RIGHTS };
        let file = open_path_fd(path, false)?;
        let rule = PathBeneath(rights, file.as_raw_fd());
        // SAFETY: the rule is live and has the layout of type 1, a path.
        check_errno(unsafe {
            syscall(syscall_numbers::LANDLOCK_ADD_RULE, self.fd.as_raw_fd(), 1, &rule, 0)
        })
        .map(drop)
    }

    /// Applies the ruleset to the calling thread. Does not allocate.
    pub(super) fn restrict_self(&self) -> io::Result<()> {
        // SAFETY: the call takes no pointer.
        check_errno(unsafe {
            syscall(syscall_numbers::LANDLOCK_RESTRICT_SELF, self.fd.as_raw_fd(), 0)
        })
        .map(drop)
    }
}

/// Opens an `O_PATH` descriptor for `path`. A final symlink is resolved only if `follow` is true.
pub fn open_path_fd(path: &Path, follow: bool) -> io::Result<File> {
    use crate::sys::dir::{NOFOLLOW, SEARCH};
    OpenOptions::new()
        .read(true)
        .custom_flags(SEARCH | if follow { 0 } else { NOFOLLOW })
        .open(path)
}
