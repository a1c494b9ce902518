//! All unsafe code and every C declaration, behind safe functions.
#![allow(unsafe_code)]

pub mod child;
pub mod isolation;
pub mod crash;
pub mod dir;
pub mod dir_lock;
pub mod file;
pub mod hash;
pub mod init;
pub mod memory;
pub mod net;
pub mod parallel;
pub mod poll;
pub mod random;
pub mod resource;
pub mod signal;
pub mod terminal;

use std::ffi::{c_int, c_void};
use std::io;

unsafe extern "C" {
    fn read(fd: c_int, buffer: *mut c_void, length: usize) -> isize;
    fn write(fd: c_int, bytes: *const c_void, length: usize) -> isize;
}

/// Returns `result`, or the error in `errno` if it is -1.
fn check_errno<T: PartialEq + From<i8>>(result: T) -> io::Result<T> {
    if result == T::from(-1) { Err(io::Error::last_os_error()) } else { Ok(result) }
}
