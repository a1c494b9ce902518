//! The watchdog process, which kills heddle's unconfined descendants if heddle is killed.
//!
//! One watchdog is forked before the first such child. It blocks on a pipe that only heddle can
//! write to. An orderly exit kills the watchdog first, so EOF means that heddle died abruptly.
//!
//! It finds its targets in two ways. A table in shared memory lists the process groups of running
//! children. On Linux, children also inherit a random value of `RLIMIT_LOCKS`, a limit that the
//! kernel does not enforce; it identifies descendants that left their group or lost their parent.

use std::ffi::{c_int, c_void};
use std::io::{self, PipeReader};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

use super::{_exit, atexit, chdir, close_from, dup2, fork, kill, setpgid, wait_for_pid};
use crate::sys::check_errno;
use crate::sys::signal::KILL;

const MAX_GROUPS: usize = 16 << 10;
const PROT_READ_WRITE: c_int = 3;
const MAP_SHARED_ANONYMOUS: c_int = 1 | if cfg!(target_os = "linux") { 0x20 } else { 0x1000 };

unsafe extern "C" {
    fn mmap(
        address: *mut c_void,
        length: usize,
        protection: c_int,
        flags: c_int,
        fd: c_int,
        offset: i64,
    ) -> *mut c_void;
}

static WATCHDOG_PID: AtomicI32 = AtomicI32::new(0);

pub struct Watchdog {
    /// Process group IDs in memory shared with the watchdog; 0 is a free slot.
    groups: &'static [AtomicI32; MAX_GROUPS],
    marker: marker::Marker,
}

impl Watchdog {
    /// Returns the watchdog, forking it on the first call; `None` if that failed. The caller must
    /// have blocked all signals.
    pub fn get_or_spawn() -> Option<&'static Self> {
        static WATCHDOG: OnceLock<Option<Watchdog>> = OnceLock::new();
        WATCHDOG.get_or_init(|| Self::spawn_process().ok()).as_ref()
    }

    fn spawn_process() -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        let length = size_of::<[AtomicI32; MAX_GROUPS]>();
        // SAFETY: the mapping is zero-filled, has the array's size, and is never unmapped.
        let groups = unsafe {
            let address =
                mmap(std::ptr::null_mut(), length, PROT_READ_WRITE, MAP_SHARED_ANONYMOUS, -1, 0);
            check_errno(address as isize)?;
            &*address.cast()
        };
        let watchdog = Self { groups, marker: marker::Marker::new() };
        // SAFETY: the C library's `fork` leaves the allocator usable in the child, which takes no
        // other lock and never returns. `stop_watchdog` is safe to call at exit.
        unsafe {
            let pid = check_errno(fork())?;
            if pid == 0 {
                watchdog.kill_descendants_on_eof(&reader);
            }
            // A signal to heddle's process group must not reach the watchdog.
            setpgid(pid, pid);
            WATCHDOG_PID.store(pid, SeqCst);
            atexit(stop_watchdog);
        }
        _ = writer.into_raw_fd();
        Ok(watchdog)
    }

    fn kill_descendants_on_eof(&self, reader: &PipeReader) -> ! {
        self.marker.prepare_watchdog();
        // SAFETY: this process does not use heddle's descriptors again, and the buffer is live.
        unsafe {
            dup2(reader.as_raw_fd(), 0);
            close_from(1);
            chdir(c"/".as_ptr());
            if crate::sys::read(0, [0u8].as_mut_ptr().cast(), 1) == 0 {
                for group in self.groups.iter().map(|slot| slot.load(SeqCst)).filter(|id| *id > 1) {
                    kill(-group, KILL);
                }
                self.marker.kill_marked_processes();
            }
            _exit(0)
        }
    }

    /// Marks the calling process and its future descendants. Does not allocate.
    pub fn mark_current_process(&self) {
        self.marker.apply_to_current_process();
    }

    /// Lists the process group `group` until the result is dropped; `None` if the table is full.
    pub fn register_group(&'static self, group: c_int) -> Option<GroupRegistration> {
        let try_claim = |slot: &&AtomicI32| slot.compare_exchange(0, group, SeqCst, SeqCst).is_ok();
        self.groups.iter().find(try_claim).map(GroupRegistration)
    }
}

#[derive(Debug)]
pub struct GroupRegistration(&'static AtomicI32);

impl Drop for GroupRegistration {
    fn drop(&mut self) {
        self.0.store(0, SeqCst);
    }
}

/// Kills and reaps the watchdog, so that background processes survive. Async-signal-safe.
pub extern "C" fn stop_watchdog() {
    if let pid @ 1.. = WATCHDOG_PID.swap(0, SeqCst) {
        // SAFETY: `pid` is an unreaped child of this process.
        unsafe { kill(pid, KILL) };
        wait_for_pid(pid);
    }
}

#[cfg(target_os = "linux")]
mod marker {
    use std::ffi::c_int;
    use std::ptr::{null, null_mut};

    use super::{KILL, kill};
    use crate::sys::isolation::ProcessTitle;
    use crate::sys::random;

    const RLIMIT_LOCKS: c_int = 10;

    /// A `struct rlimit`: the soft limit, then the hard limit.
    type Limits = [u64; 2];

    unsafe extern "C" {
        fn prlimit(pid: c_int, resource: c_int, new: *const Limits, old: *mut Limits) -> c_int;
    }

    pub struct Marker {
        limits: Limits,
        title: ProcessTitle,
    }

    impl Marker {
        pub fn new() -> Self {
            let soft_limit = (random::generate_u128() as u64) >> 2 | 1 << 62;
            Self { limits: [soft_limit, u64::MAX], title: ProcessTitle::from_arguments() }
        }

        pub fn apply_to_current_process(&self) {
            set_own_limits(&self.limits);
        }

        /// Keeps the watchdog from matching heddle's name, or the marker of an outer heddle.
        pub fn prepare_watchdog(&self) {
            self.title.replace_with(c"watchdog");
            set_own_limits(&[u64::MAX; 2]);
        }

        /// Repeats until a scan finds no new process, because one may fork during a scan.
        pub fn kill_marked_processes(&self) {
            let mut killed_pids = Vec::new();
            loop {
                let previous_count = killed_pids.len();
                for entry in std::fs::read_dir("/proc").into_iter().flatten().flatten() {
                    let pid = entry.file_name().to_str().and_then(|name| name.parse().ok());
                    let Some(pid) = pid.filter(|pid| !killed_pids.contains(pid)) else { continue };
                    let mut limits = [0; 2];
                    // SAFETY: `limits` is a live `struct rlimit`.
                    unsafe {
                        prlimit(pid, RLIMIT_LOCKS, null(), &mut limits);
                        if limits == self.limits {
                            kill(pid, KILL);
                            killed_pids.push(pid);
                        }
                    }
                }
                if killed_pids.len() == previous_count {
                    return;
                }
            }
        }
    }

    /// Has no effect under a finite hard limit; only the group table applies then.
    fn set_own_limits(limits: &Limits) {
        // SAFETY: `limits` is a live `struct rlimit`.
        unsafe { prlimit(0, RLIMIT_LOCKS, limits, null_mut()) };
    }
}

/// Other systems cannot read the limits of another process.
#[cfg(not(target_os = "linux"))]
mod marker {
    pub struct Marker;

    impl Marker {
        pub fn new() -> Self {
            Self
        }

        pub fn apply_to_current_process(&self) {}

        pub fn prepare_watchdog(&self) {}

        pub fn kill_marked_processes(&self) {}
    }
}
