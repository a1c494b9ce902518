//! SIGHUP, SIGINT and SIGTERM.
//!
//! A signal terminates the process immediately unless a [`SignalDeferral`] exists. In that case it
//! is recorded, blocked waits wake up, and destructors run as the resulting errors propagate.

use std::ffi::c_int;
use std::io::{self, PipeReader};
use std::os::fd::IntoRawFd;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering::SeqCst};

unsafe extern "C" {
    fn signal(number: c_int, handler: usize) -> usize;
    fn siginterrupt(number: c_int, interrupt: c_int) -> c_int;
    fn raise(number: c_int) -> c_int;
    fn _exit(status: c_int) -> !;
}

pub const HUP: c_int = 1;
pub const INT: c_int = 2;
pub const KILL: c_int = 9;
pub const TERM: c_int = 15;
pub const CHLD: c_int = if cfg!(target_os = "linux") { 17 } else { 20 };
const XFSZ: c_int = 25;
const DEFAULT: usize = 0;
const IGNORE: usize = 1;

static RECEIVED_SIGNAL: AtomicI32 = AtomicI32::new(0);
/// One bit for each pending signal number.
static DIVERTED_SIGNALS: AtomicUsize = AtomicUsize::new(0);
static DEFERRAL_COUNT: AtomicUsize = AtomicUsize::new(0);
static WAKE_PIPE_WRITER: AtomicI32 = AtomicI32::new(-1);

extern "C" fn handle_termination_signal(number: c_int) {
    if RECEIVED_SIGNAL.compare_exchange(0, number, SeqCst, SeqCst).is_ok() {
        wake_waiters();
    }
    if DEFERRAL_COUNT.load(SeqCst) == 0 {
        exit_by_signal(number);
    }
}

extern "C" fn handle_diverted_signal(number: c_int) {
    DIVERTED_SIGNALS.fetch_or(1 << number, SeqCst);
}

/// Makes the signal `number` neither terminate the process nor cancel anything. It only becomes
/// pending for [`take_diverted_signal`].
pub fn divert_signal(number: c_int) {
    // SAFETY: the handler only writes an atomic.
    unsafe {
        signal(number, handle_diverted_signal as extern "C" fn(c_int) as usize);
        siginterrupt(number, 0);
    }
}

/// Returns whether the diverted signal `number` has arrived since the previous call.
pub fn take_diverted_signal(number: c_int) -> bool {
    DIVERTED_SIGNALS.fetch_and(!(1 << number), SeqCst) & (1 << number) != 0
}

extern "C" fn handle_signal_noop(_: c_int) {}

/// Installs the handlers. A signal that the parent had ignored, as `nohup` does, stays ignored.
pub fn install_handlers() {
    // SAFETY: the handlers use atomics and async-signal-safe calls alone.
    unsafe {
        for number in [HUP, INT, TERM] {
            if signal(number, handle_termination_signal as extern "C" fn(c_int) as usize) == IGNORE
            {
                signal(number, IGNORE);
            } else {
                siginterrupt(number, 1);
            }
        }
        // Exceeding RLIMIT_FSIZE then fails the write. Unlike SIG_IGN, a handler is not inherited.
        signal(XFSZ, handle_signal_noop as extern "C" fn(c_int) as usize);
        // An inherited SIG_IGN would discard the exit statuses of children.
        signal(CHLD, DEFAULT);
    }
}

/// Returns the first terminating signal that was received.
pub fn get_received_signal() -> Option<c_int> {
    Some(RECEIVED_SIGNAL.load(SeqCst)).filter(|number| *number != 0)
}

/// Terminates the process with the signal `number`. Where raising it has no effect (inside its own
/// handler, and as PID 1), exits with status 128 + `number`.
pub fn exit_by_signal(number: c_int) -> ! {
    super::child::stop_watchdog();
    // SAFETY: these calls take no pointers and are async-signal-safe.
    unsafe {
        signal(number, DEFAULT);
        raise(number);
        _exit(128 + number)
    }
}

/// Returns a pipe that becomes permanently readable when a terminating signal arrives.
pub fn get_wake_pipe() -> io::Result<&'static PipeReader> {
    static READER: OnceLock<PipeReader> = OnceLock::new();
    if let Some(reader) = READER.get() {
        return Ok(reader);
    }
    let (reader, writer) = io::pipe()?;
    Ok(READER.get_or_init(|| {
        WAKE_PIPE_WRITER.store(writer.into_raw_fd(), SeqCst);
        reader
    }))
}

/// Wakes every thread that polls [`get_wake_pipe`].
fn wake_waiters() {
    let fd = WAKE_PIPE_WRITER.load(SeqCst);
    if fd >= 0 {
        // SAFETY: the descriptor is never closed, and the byte is live.
        unsafe { super::write(fd, b"!".as_ptr().cast(), 1) };
    }
}

/// Defers termination by signal until dropped. Acquire one before creating a resource to clean up.
#[derive(Debug)]
pub struct SignalDeferral(());

impl SignalDeferral {
    pub fn acquire() -> Self {
        // Without an earlier deferral, the handler may already be terminating the process.
        if let (0, Some(number)) = (DEFERRAL_COUNT.fetch_add(1, SeqCst), get_received_signal()) {
            exit_by_signal(number);
        }
        Self(())
    }
}

impl Drop for SignalDeferral {
    fn drop(&mut self) {
        DEFERRAL_COUNT.fetch_sub(1, SeqCst);
    }
}
