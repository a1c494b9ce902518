//! Waiting on several descriptors at once.

use std::ffi::{c_int, c_short};
use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

#[cfg(target_os = "linux")]
type FdCount = std::ffi::c_ulong;
#[cfg(not(target_os = "linux"))]
type FdCount = std::ffi::c_uint;

unsafe extern "C" {
    #[link_name = "poll"]
    fn c_poll(poll_fds: *mut PollFd<'_>, count: FdCount, timeout: c_int) -> c_int;
}

const POLLIN: c_short = 1;
const POLLOUT: c_short = 4;
const POLLHUP: c_short = 16;

/// A descriptor and the events to wait for; C's `struct pollfd`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct PollFd<'a> {
    fd: c_int,
    events: c_short,
    revents: c_short,
    owner: PhantomData<BorrowedFd<'a>>,
}

impl<'a> PollFd<'a> {
    /// A placeholder that is never ready.
    pub const NONE: Self = Self { fd: -1, events: 0, revents: 0, owner: PhantomData };

    pub fn for_reading(source: &'a impl AsFd) -> Self {
        Self { fd: source.as_fd().as_raw_fd(), events: POLLIN, ..Self::NONE }
    }

    pub fn for_writing(sink: &'a impl AsFd) -> Self {
        Self { fd: sink.as_fd().as_raw_fd(), events: POLLOUT, ..Self::NONE }
    }

    /// Copies the poll result of `other`, which watches the same descriptor.
    pub fn copy_events_from(&mut self, other: &PollFd<'_>) {
        self.revents = other.revents;
    }

    /// Returns whether the next call will not block: it transfers data, reaches EOF or fails.
    pub fn is_ready(&self) -> bool {
        self.revents != 0
    }

    /// Returns whether the peer has closed its end.
    pub fn is_hung_up(&self) -> bool {
        self.revents & POLLHUP != 0
    }
}

/// Waits until a descriptor is ready, `timeout` passes or a signal arrives.
pub fn poll(poll_fds: &mut [PollFd<'_>], timeout: Option<Duration>) -> io::Result<()> {
    let millis = timeout.map_or(-1, |time| {
        c_int::try_from(time.as_nanos().div_ceil(1_000_000)).unwrap_or(c_int::MAX)
    });
    poll_fds.iter_mut().for_each(|poll_fd| poll_fd.revents = 0);
    // SAFETY: the pointer and the count describe one live slice of `struct pollfd`.
    let result = unsafe { c_poll(poll_fds.as_mut_ptr(), poll_fds.len() as FdCount, millis) };
    match super::check_errno(result) {
        Err(error) if error.kind() != io::ErrorKind::Interrupted => Err(error),
        _ => Ok(()),
    }
}
