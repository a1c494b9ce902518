//! File operations that std lacks: mount flags, anonymous files and the running executable.

use std::ffi::{CStr, c_char, c_int, c_ulong};
use std::fs::File;
use std::io;
use std::path::Path;

unsafe extern "C" {
    fn statvfs(path: *const c_char, stats: *mut StatVfs) -> c_int;
    /// Returns the effective user ID of this process.
    #[link_name = "geteuid"]
    pub safe fn get_effective_uid() -> u32;
}

/// `struct statvfs` of 64-bit Linux, padded to be large enough on any system.
#[repr(C)]
#[derive(Default)]
struct StatVfs {
    counts: [c_ulong; 9],
    flags: c_ulong,
    rest: [c_ulong; 22],
}

/// Returns the `ST_` flags of the mount that contains `path` (64-bit Linux). Does not allocate.
pub(super) fn get_mount_flags(path: &CStr) -> io::Result<c_ulong> {
    let mut stats = StatVfs::default();
    // SAFETY: the path is NUL-terminated, and `stats` is larger than the C struct.
    super::check_errno(unsafe { statvfs(path.as_ptr(), &mut stats) }).map(|_| stats.flags)
}

/// Returns whether `path` is on a `noexec` mount. Always false except on 64-bit Linux.
pub fn is_on_noexec_mount(path: &Path) -> bool {
    const NOEXEC: c_ulong = 8;
    has_mount_flag(path, NOEXEC)
}

/// Returns whether `path` is on a `noatime` mount. Always false except on 64-bit Linux.
pub fn is_on_noatime_mount(path: &Path) -> bool {
    const NOATIME: c_ulong = 1024;
    has_mount_flag(path, NOATIME)
}

fn has_mount_flag(path: &Path, flag: c_ulong) -> bool {
    let flags = super::dir::to_c_string(path).and_then(|path| get_mount_flags(&path));
    cfg!(all(target_os = "linux", target_pointer_width = "64"))
        && flags.is_ok_and(|flags| flags & flag != 0)
}

/// Returns the bytes and inodes that this user can still allocate on the file system of `path`.
/// A count that is unknown is `u64::MAX`.
pub fn get_available_space(path: &Path) -> (u64, u64) {
    let (path, mut status) =
        (super::dir::to_c_string(path).unwrap_or_default(), StatVfs::default());
    // SAFETY: the path ends in NUL, and `status` is larger than the struct that the call fills.
    if !cfg!(target_os = "linux") || unsafe { statvfs(path.as_ptr(), &mut status) } != 0 {
        return (u64::MAX, u64::MAX);
    }
    let [_, block_size, block_count, _, available_blocks, inode_count, _, available_inodes, _] =
        status.counts;
    (
        if block_count == 0 { u64::MAX } else { available_blocks.saturating_mul(block_size) },
        if inode_count == 0 { u64::MAX } else { available_inodes },
    )
}

/// The `f_type` values of tmpfs and ramfs.
const MEMORY_FILE_SYSTEMS: [c_ulong; 2] = [0x0102_1994, 0x8584_58f6];
/// The `f_type` values of ext4, XFS, Btrfs, overlayfs, ZFS and F2FS.
const DISK_FILE_SYSTEMS: [c_ulong; 6] =
    [0xef53, 0x5846_5342, 0x9123_683e, 0x794c_7630, 0x2fc1_2fc1, 0xf2f5_2010];

/// Returns the `f_type` of the file system of `path` on Linux, and `None` on other systems.
fn get_file_system_type(path: &Path) -> Option<c_ulong> {
    unsafe extern "C" {
        fn statfs(path: *const c_char, status: *mut [c_ulong; 32]) -> c_int;
    }
    let (path, mut status) = (super::dir::to_c_string(path).ok()?, [0; 32]);
    // SAFETY: the path ends in NUL, and `status` is larger than Linux's struct, whose type is first.
    (cfg!(target_os = "linux") && unsafe { statfs(path.as_ptr(), &mut status) } == 0)
        .then_some(status[0])
}

/// Returns whether `path` is on a tmpfs or a ramfs, where a write through `mmap` updates no
/// timestamp.
pub fn is_on_memory_file_system(path: &Path) -> bool {
    get_file_system_type(path).is_some_and(|magic| MEMORY_FILE_SYSTEMS.contains(&magic))
}

/// Returns whether `path` is on a file system that other hosts do not share. Only Linux checks.
pub fn is_on_local_file_system(path: &Path) -> bool {
    get_file_system_type(path).is_none_or(|magic| {
        MEMORY_FILE_SYSTEMS.contains(&magic) || DISK_FILE_SYSTEMS.contains(&magic)
    })
}

/// Creates an `O_TMPFILE` file in `directory`. Fails where the file system lacks support.
pub fn create_anonymous_file(directory: &Path) -> io::Result<File> {
    use std::os::unix::fs::OpenOptionsExt;
    const DIRECTORY: c_int = if cfg!(target_arch = "aarch64") { 0o40_000 } else { 0o200_000 };
    const TMPFILE: c_int = 0o20_000_000 | DIRECTORY;
    if !cfg!(target_os = "linux") {
        return Err(io::ErrorKind::Unsupported.into());
    }
    File::options().read(true).write(true).custom_flags(TMPFILE).mode(0o600).open(directory)
}

/// Opens the running executable, even if it was deleted or `/proc` is not mounted.
#[cfg(target_os = "linux")]
pub fn open_current_executable() -> io::Result<File> {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;
    unsafe extern "C" {
        fn getauxval(kind: c_ulong) -> *const c_char;
    }
    const EXECFN: c_ulong = 31;
    File::open("/proc/self/exe").or_else(|error| {
        // SAFETY: the call takes no pointer.
        let path = unsafe { getauxval(EXECFN) };
        if path.is_null() {
            return Err(error);
        }
        // SAFETY: the auxiliary vector's string is NUL-terminated and lives as long as the process.
        File::open(OsStr::from_bytes(unsafe { CStr::from_ptr(path) }.to_bytes()))
    })
}

/// Opens the running executable.
#[cfg(not(target_os = "linux"))]
pub fn open_current_executable() -> io::Result<File> {
    File::open(std::env::current_exe()?)
}
