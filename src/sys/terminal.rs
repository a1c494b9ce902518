//! Unbuffered I/O on the standard streams, and the terminal's echo mode and width.

use std::ffi::{c_int, c_ulong};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use super::check_errno;
use super::crash::PanicCleanup;

#[cfg(target_os = "linux")]
type TermiosFlags = std::ffi::c_uint;
#[cfg(not(target_os = "linux"))]
type TermiosFlags = c_ulong;

const ECHO: TermiosFlags = 8;
const TCSANOW: c_int = 0;
const TIOCGWINSZ: c_ulong = if cfg!(target_os = "linux") { 0x5413 } else { 0x4008_7468 };

/// C's `struct termios`: input, output, control and local modes, then padding for any system.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Termios {
    modes: [TermiosFlags; 4],
    rest: [u64; 16],
}

unsafe extern "C" {
    fn tcgetattr(fd: c_int, settings: *mut Termios) -> c_int;
    fn tcsetattr(fd: c_int, when: c_int, settings: *const Termios) -> c_int;
    fn ioctl(fd: c_int, request: c_ulong, ...) -> c_int;
}

/// Makes one `read` call, bypassing std's buffer, which `poll` cannot observe.
pub fn read_unbuffered(source: BorrowedFd<'_>, buffer: &mut [u8]) -> io::Result<usize> {
    // SAFETY: the pointer and the length describe one live buffer.
    let count =
        unsafe { super::read(source.as_raw_fd(), buffer.as_mut_ptr().cast(), buffer.len()) };
    check_errno(count).map(isize::unsigned_abs)
}

/// Makes one `write` call. Unlike std's streams, it does not retry after a signal.
pub fn write_unbuffered(sink: BorrowedFd<'_>, bytes: &[u8]) -> io::Result<usize> {
    // SAFETY: the pointer and the length describe one live slice.
    check_errno(unsafe { super::write(sink.as_raw_fd(), bytes.as_ptr().cast(), bytes.len()) })
        .map(isize::unsigned_abs)
}

/// Returns the column count of the terminal on stderr, if it reports one.
pub fn get_width() -> Option<usize> {
    let mut size = [0u16; 4];
    // SAFETY: the request fills one `struct winsize`, which is four shorts.
    check_errno(unsafe { ioctl(2, TIOCGWINSZ, size.as_mut_ptr()) }).ok()?;
    Some(size[1].into()).filter(|columns| *columns > 0)
}

fn get_attributes(fd: c_int) -> io::Result<Termios> {
    let mut settings = Termios::default();
    // SAFETY: `Termios` is larger than C's and at least as aligned.
    check_errno(unsafe { tcgetattr(fd, &mut settings) }).map(|_| settings)
}

/// Returns whether `terminal` echoes its input.
pub fn is_echo_enabled(terminal: BorrowedFd<'_>) -> io::Result<bool> {
    Ok(get_attributes(terminal.as_raw_fd())?.modes[3] & ECHO != 0)
}

/// Disables echo on the terminal on stdin until dropped.
pub struct NoEchoGuard {
    original: Termios,
    _panic_cleanup: PanicCleanup,
}

impl NoEchoGuard {
    pub fn disable_echo() -> io::Result<Self> {
        let original = get_attributes(0)?;
        let mut without_echo = original;
        without_echo.modes[3] &= !ECHO;
        set_attributes(&without_echo)?;
        Ok(Self {
            original,
            _panic_cleanup: PanicCleanup::new(Box::new(move || drop(set_attributes(&original)))),
        })
    }
}

impl Drop for NoEchoGuard {
    fn drop(&mut self) {
        let _ = set_attributes(&self.original);
    }
}

fn set_attributes(settings: &Termios) -> io::Result<c_int> {
    // SAFETY: the settings are live, and came from `tcgetattr`.
    check_errno(unsafe { tcsetattr(0, TCSANOW, settings) })
}
