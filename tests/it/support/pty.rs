//! Pseudoterminals and signal dispositions for the processes under test.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_ulong};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use heddle::sys::signal::{HUP, INT, TERM};

const O_NOCTTY: c_int = if cfg!(target_os = "linux") { 0o400 } else { 0x20000 };
const TIOCSCTTY: c_ulong = if cfg!(target_os = "linux") { 0x540e } else { 0x2000_7461 };
const SIG_IGN: usize = 1;

unsafe extern "C" {
    fn grantpt(fd: c_int) -> c_int;
    fn unlockpt(fd: c_int) -> c_int;
    fn ptsname_r(fd: c_int, name: *mut c_char, length: usize) -> c_int;
    fn setsid() -> c_int;
    fn ioctl(fd: c_int, request: c_ulong, ...) -> c_int;
    fn signal(number: c_int, handler: usize) -> usize;
}

fn check_errno(result: c_int) -> io::Result<()> {
    if result == -1 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Returns the master and the slave of a new pseudoterminal.
pub fn open_pty() -> io::Result<(File, File)> {
    let open = |path| File::options().read(true).write(true).custom_flags(O_NOCTTY).open(path);
    let master = open("/dev/ptmx")?;
    let mut name = [0u8; 128];
    // SAFETY: the descriptor is open, and the buffer has the stated length.
    unsafe {
        check_errno(grantpt(master.as_raw_fd()))?;
        check_errno(unlockpt(master.as_raw_fd()))?;
        ptsname_r(master.as_raw_fd(), name.as_mut_ptr().cast(), name.len());
    }
    let name = CStr::from_bytes_until_nul(&name).map_err(io::Error::other)?.to_string_lossy();
    Ok((master, open(&name)?))
}

/// Makes the stdin of `command` its controlling terminal, so that Ctrl-C reaches it.
pub fn set_controlling_terminal(command: &mut Command) {
    // SAFETY: the closure makes only two system calls between fork and exec.
    unsafe {
        command
            .pre_exec(|| check_errno(setsid()).and_then(|()| check_errno(ioctl(0, TIOCSCTTY, 0))));
    }
}

/// Makes children start with default signal actions even if this process ignores a signal, as under
/// `nohup`. An exec preserves `SIG_IGN` but resets a handler, so a no-op handler replaces it.
pub fn reset_signals_for_children() {
    extern "C" fn ignore_signal(_: c_int) {}
    for number in [HUP, INT, TERM] {
        // SAFETY: the handler does nothing.
        unsafe {
            let previous = signal(number, ignore_signal as extern "C" fn(c_int) as usize);
            if previous != SIG_IGN {
                signal(number, previous);
            }
        }
    }
}
