//! Reapers that share heddle's memory and can build their namespaces before the call that uses them.
//!
//! A host thread calls `clone` with vfork semantics and stays suspended until the reaper exits, so
//! the reaper has exclusive use of that thread's stack and thread-local storage, including `errno`.
//! This avoids the page table copy and the copy-on-write faults of a fork. The reaper also shares
//! heddle's descriptor table until it receives its job. Each reaper runs at most one job.

use std::ffi::c_int;
use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use super::mounts::SetupStep;
use super::reaper::{self, ReaperTask};
use super::seccomp_filter::SeccompFilter;
use super::{SIGCHLD, syscall_numbers};
use crate::sys::check_errno;
use crate::sys::child::{self, clone, syscall};
use crate::sys::poll::{self, PollFd};

const CLONE_VM: c_int = 0x100;
const CLONE_FILES: c_int = 0x400;
const CLONE_VFORK: c_int = 0x4000;
const CLONE_PARENT_SETTID: c_int = 0x10_0000;

const HOST_STACK_BYTES: usize = 128 << 10;
/// The part of the host thread's stack that is left to its own frames.
const HOST_FRAME_BYTES: usize = 2048;

/// A spare is started if two calls are at most this far apart, and exits if unused for as long.
const SPARE_TIMEOUT: Duration = Duration::from_millis(100);

/// The values of [`Launch::state`]. A negative value is the negated `errno` of `clone`.
const IDLE: i32 = 0;
const ASSIGNED: i32 = 1;
const RUNNING: i32 = 2;
const DISCARDED: i32 = 3;
const EXITED_EARLY: i32 = 4;

/// The part of a reaper's setup that consecutive calls have in common.
#[derive(PartialEq)]
pub struct Preparation {
    /// The `NEW_` flags. They must include a user, a mount and a PID namespace: the OOM killer kills
    /// all processes that share memory, and only the death of PID 1 also kills its descendants.
    pub namespaces: c_int,
    /// They must include [`SetupStep::mount_proc`], which hides heddle's arguments.
    pub steps: Vec<SetupStep>,
    /// Installed in the reaper, from which the program inherits it.
    pub filter: SeccompFilter,
    /// The device, inode and change time of each host path in `steps`, so that a spare is not used
    /// after one of them was replaced.
    pub file_versions: Vec<Option<[u64; 4]>>,
}

/// On failure, the description of the step and its error.
pub type PreparationResult<'a> = Result<(), (&'a str, io::Error)>;
type Setup<'a> = dyn Fn(PreparationResult) -> ReaperTask + 'a;

impl Preparation {
    /// Executes the preparation in the reaper. Does not allocate.
    fn execute_steps(&self) -> PreparationResult<'_> {
        reaper::prepare_shared_reaper().map_err(|error| ("start the reaper", error))?;
        for step in &self.steps {
            step.execute_action().map_err(|error| (&*step.description, error))?;
        }
        super::clear_bounding_set();
        self.filter.install_filter().map_err(|error| ("install the seccomp filter", error))?;
        Ok(())
    }
}

struct Job {
    /// Valid only while the state is `ASSIGNED`.
    setup: *const Setup<'static>,
    caller: Thread,
}

// SAFETY: only the reaper calls `setup`, and the thread that owns its captures is blocked meanwhile.
unsafe impl Send for Job {}
// SAFETY: as above.
unsafe impl Sync for Job {}

/// The state that heddle, a host thread and its reaper share. The reaper takes no lock on it.
struct Launch {
    preparation: Arc<Preparation>,
    job: OnceLock<Job>,
    pid: AtomicI32,
    state: AtomicI32,
}

impl Launch {
    fn new(preparation: &Arc<Preparation>) -> Arc<Self> {
        Arc::new(Self {
            preparation: preparation.clone(),
            job: OnceLock::new(),
            pid: AtomicI32::new(0),
            state: AtomicI32::new(IDLE),
        })
    }

    /// Returns whether the state was `expected` and is now `new_state`.
    fn change_state(&self, expected: i32, new_state: i32) -> bool {
        self.state.compare_exchange(expected, new_state, SeqCst, SeqCst).is_ok()
    }

    /// Returns false if the reaper has been discarded. Otherwise `setup` must stay valid until
    /// [`Self::wait_for_setup`] returns.
    fn assign_job(&self, setup: &Setup) -> bool {
        // SAFETY: only the lifetime changes.
        let setup = unsafe { std::mem::transmute::<*const Setup, *const Setup<'static>>(setup) };
        self.job.set(Job { setup, caller: thread::current() }).is_ok()
            && self.change_state(IDLE, ASSIGNED)
    }

    /// Wakes the caller with `new_state`; returns false if no caller is waiting.
    fn finish_job(&self, new_state: i32) -> bool {
        self.change_state(ASSIGNED, new_state)
            && self.job.get().inspect(|job| job.caller.unpark()).is_some()
    }

    /// Returns the reaper's PID once the job's `setup` is no longer in use.
    fn wait_for_setup(&self) -> io::Result<c_int> {
        while self.state.load(SeqCst) == ASSIGNED {
            thread::park();
        }
        let pid = self.pid.load(SeqCst);
        match self.state.load(SeqCst) {
            error_code @ ..0 => return Err(io::Error::from_raw_os_error(-error_code)),
            // The reaper's child may still be using the captures of `setup`. PID 1 becomes waitable
            // only after the rest of its namespace has exited.
            EXITED_EARLY => child::wait_without_reaping(pid),
            _ => {}
        }
        Ok(pid)
    }

    fn spawn_host_thread(self: Arc<Self>) -> io::Result<JoinHandle<()>> {
        thread::Builder::new().stack_size(HOST_STACK_BYTES).spawn(move || self.run_host_thread())
    }

    #[inline(never)]
    fn run_host_thread(&self) {
        let sharing_flags = CLONE_VM | CLONE_FILES | CLONE_VFORK | CLONE_PARENT_SETTID;
        let flags = self.preparation.namespaces | sharing_flags | SIGCHLD;
        let stack_top = (&raw const flags as usize - HOST_FRAME_BYTES) & !15;
        // SAFETY: this thread is suspended while the child runs, so the rest of its stack is unused.
        let result = check_errno(unsafe {
            clone(run_child, stack_top as *mut u8, flags, &raw const *self, self.pid.as_ptr())
        });
        self.change_state(IDLE, DISCARDED);
        match result {
            Ok(pid) if self.state.load(SeqCst) == DISCARDED => child::defer_reaping(pid),
            Ok(_) => _ = self.finish_job(EXITED_EARLY),
            Err(error) => _ = self.finish_job(-error.raw_os_error().unwrap_or(1)),
        }
    }
}

/// The entry point of a reaper.
extern "C" fn run_child(launch: *const ()) -> c_int {
    // SAFETY: the argument is the `Launch` that the host thread keeps alive.
    let launch = unsafe { &*launch.cast::<Launch>() };
    let result = launch.preparation.execute_steps();
    if launch.state.load(SeqCst) == IDLE {
        thread::park_timeout(SPARE_TIMEOUT);
    }
    launch.change_state(IDLE, DISCARDED);
    let (ASSIGNED, Some(job)) = (launch.state.load(SeqCst), launch.job.get()) else { return 0 };
    // SAFETY: the call takes no pointer.
    let unshare_result = check_errno(unsafe { syscall(syscall_numbers::UNSHARE, CLONE_FILES) });
    let unshare_result = unshare_result.map(drop).map_err(|error| ("copy the descriptors", error));
    // SAFETY: the state is `ASSIGNED`.
    let task = unsafe { (*job.setup)(result.and(unshare_result)) };
    launch.finish_job(RUNNING);
    reaper::run_reaper(task)
}

/// A reaper that was started for the next call.
struct Spare {
    launch: Arc<Launch>,
    host_thread: JoinHandle<()>,
    /// heddle's mountinfo, opened before the reaper copied the mount table.
    mount_table: File,
}

impl Spare {
    fn start(preparation: &Arc<Preparation>) -> io::Result<Self> {
        let (mount_table, launch) = (File::open("/proc/self/mountinfo")?, Launch::new(preparation));
        Ok(Self { host_thread: launch.clone().spawn_host_thread()?, launch, mount_table })
    }

    /// Assigns `setup` if the reaper is what a new one for `preparation` would be. Otherwise
    /// discards the reaper and returns `None`.
    fn claim(self, preparation: &Preparation, setup: &Setup) -> Option<Arc<Launch>> {
        // The file is never writable, and reports POLLERR after a mount or an unmount.
        let mut poll_fds = [PollFd::for_writing(&self.mount_table)];
        let is_current = *self.launch.preparation == *preparation
            && poll::poll(&mut poll_fds, Some(Duration::ZERO)).is_ok()
            && !poll_fds[0].is_ready();
        if !is_current || !self.launch.assign_job(setup) {
            self.discard();
            return None;
        }
        self.host_thread.thread().unpark();
        Some(self.launch)
    }

    fn discard(self) {
        self.launch.change_state(IDLE, DISCARDED);
        self.host_thread.thread().unpark();
        let _ = self.host_thread.join();
    }
}

static SPARE: Mutex<Option<Spare>> = Mutex::new(None);
static PREVIOUS_CALL: Mutex<Option<(Instant, Arc<Preparation>)>> = Mutex::new(None);

/// Ends the spare reaper, if there is one, and queues it for reaping.
pub fn discard_spare() {
    let spare = crate::lock(&SPARE).take();
    spare.into_iter().for_each(Spare::discard);
}

/// Has a reaper execute `preparation` and then `setup`, which may only make system calls. Returns
/// its PID once it has returned from `setup` or exited. The caller must have all signals blocked.
pub fn spawn_reaper(preparation: &Arc<Preparation>, setup: &Setup) -> io::Result<c_int> {
    let spare = crate::lock(&SPARE).take();
    let launch = match spare.and_then(|spare| spare.claim(preparation, setup)) {
        Some(launch) => launch,
        None => {
            let launch = Launch::new(preparation);
            launch.assign_job(setup);
            launch.clone().spawn_host_thread()?;
            launch
        }
    };
    let previous_call = crate::lock(&PREVIOUS_CALL).replace((Instant::now(), preparation.clone()));
    if previous_call.is_some_and(|(time, it)| time.elapsed() < SPARE_TIMEOUT && it == *preparation)
        && let spare @ None = &mut *crate::lock(&SPARE)
    {
        *spare = Spare::start(preparation).ok();
    }
    launch.wait_for_setup()
}
