//! Descriptor limits and memory files.

use std::ffi::c_int;
use std::fs::File;
use std::io;

/// `struct rlimit` on 64-bit systems.
#[repr(C)]
struct ResourceLimit {
    soft: u64,
    hard: u64,
}

unsafe extern "C" {
    fn getrlimit(resource: c_int, limit: *mut ResourceLimit) -> c_int;
    fn setrlimit(resource: c_int, limit: *const ResourceLimit) -> c_int;
}

const RLIMIT_NOFILE: c_int = if cfg!(target_os = "linux") { 7 } else { 8 };
/// Children inherit the limit, and some programs close every descriptor up to it. This is also
/// macOS's `OPEN_MAX`.
const MAX_DESCRIPTOR_LIMIT: u64 = 10_240;

/// Raises the soft limit on open descriptors towards the hard limit, and returns the soft limit.
pub fn raise_descriptor_limit() -> u64 {
    let mut limit = ResourceLimit { soft: 0, hard: 0 };
    // SAFETY: `limit` is live and at least as large as the struct that the call fills.
    unsafe { getrlimit(RLIMIT_NOFILE, &mut limit) };
    let raised = ResourceLimit { soft: limit.hard.min(MAX_DESCRIPTOR_LIMIT), hard: limit.hard };
    // SAFETY: `raised` is live, and the call only reads it.
    let is_raised = raised.soft > limit.soft && unsafe { setrlimit(RLIMIT_NOFILE, &raised) } == 0;
    if is_raised { raised.soft } else { limit.soft }
}

/// Creates an empty file that exists only in memory.
#[cfg(target_os = "linux")]
pub fn create_memory_file() -> io::Result<File> {
    use std::os::fd::FromRawFd;
    unsafe extern "C" {
        fn memfd_create(name: *const std::ffi::c_char, flags: std::ffi::c_uint) -> c_int;
    }
    const MFD_CLOEXEC: std::ffi::c_uint = 1;
    // SAFETY: the name ends in NUL.
    let descriptor = super::check_errno(unsafe { memfd_create(c"heddle".as_ptr(), MFD_CLOEXEC) })?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { File::from_raw_fd(descriptor) })
}

/// Fails, because only Linux has memory files.
#[cfg(not(target_os = "linux"))]
pub fn create_memory_file() -> io::Result<File> {
    Err(io::ErrorKind::Unsupported.into())
}
