//! The duties of PID 1, for containers that run heddle without an init process.

use std::ffi::c_int;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::ptr::null_mut;

use super::child::{_exit, fork, kill, waitpid};
use super::signal::{CHLD, HUP, INT, TERM};

const QUIT: c_int = 3;
const SIG_BLOCK: c_int = 0;
const SIG_SETMASK: c_int = 2;
const WNOHANG: c_int = 1;

type SignalSet = [u64; 16];

unsafe extern "C" {
    fn pthread_sigmask(how: c_int, set: *const SignalSet, old: *mut SignalSet) -> c_int;
    fn sigwait(set: *const SignalSet, number: *mut c_int) -> c_int;
}

/// Forks if this process is PID 1, which must reap orphans. The child returns; the parent reaps,
/// forwards signals and exits with the child's status. Call it before any thread starts.
pub fn fork_if_pid_1() {
    if !cfg!(target_os = "linux") || std::process::id() != 1 {
        return;
    }
    let (mut awaited, mut original_mask) = ([0; 16], [0; 16]);
    awaited[0] = [HUP, INT, QUIT, TERM, CHLD].iter().map(|number| 1 << (number - 1)).sum();
    // SAFETY: both sets are live and large enough, and no other thread can hold a lock.
    unsafe {
        pthread_sigmask(SIG_BLOCK, &awaited, &mut original_mask);
        let worker = fork();
        if worker > 0 {
            _exit(supervise_worker(worker, &awaited));
        }
        // If the fork failed, continue without reaping orphans.
        pthread_sigmask(SIG_SETMASK, &original_mask, null_mut());
    }
}

/// Reaps children and forwards `awaited` signals until `worker` exits; returns its exit code.
fn supervise_worker(worker: c_int, awaited: &SignalSet) -> c_int {
    let (mut number, mut status) = (0, 0);
    loop {
        // SAFETY: the set and both integers are live, and `worker` is an unreaped child.
        unsafe {
            if sigwait(awaited, &mut number) == 0 && number != CHLD {
                kill(worker, number);
            }
            while let reaped @ 1.. = waitpid(-1, &mut status, WNOHANG) {
                if reaped == worker {
                    let status = ExitStatus::from_raw(status);
                    return status.signal().map_or(status.code().unwrap_or(1), |n| 128 + n);
                }
            }
        }
    }
}
