//! Spawning, signalling and reaping child processes.
//!
//! All allocation happens before the fork. Between fork and exec the child only makes system
//! calls, because another thread may have held the allocator's lock.

mod watchdog;

use std::ffi::{CStr, CString, OsStr, OsString, c_char, c_int};
use std::io::{self, PipeReader, Read};
use std::net::TcpStream;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, Once};

use super::crash::PanicCleanup;
use super::dir::to_c_string;
use super::{check_errno, signal};
use watchdog::{GroupRegistration, Watchdog};

pub(super) use watchdog::stop_watchdog;

const LINUX: bool = cfg!(target_os = "linux");
const SIG_SETMASK: c_int = if LINUX { 2 } else { 3 };
const SIGPIPE: c_int = 13;
const F_SETFD: c_int = 2;
const F_GETFL: c_int = 3;
const F_SETFL: c_int = 4;
const F_DUPFD_CLOEXEC: c_int = if LINUX { 1030 } else { 67 };
const O_NONBLOCK: c_int = if LINUX { 0o4000 } else { 4 };
const P_PID: c_int = 1;
const WNOHANG: c_int = 1;
const EXITED_NOWAIT: c_int = 4 | if LINUX { 0x100_0000 } else { 0x20 };
const ENOEXEC: i32 = 8;
#[cfg(target_os = "linux")]
const SYS_CLOSE_RANGE: std::ffi::c_long = 436;
const SHELL: &CStr = c"/bin/sh";

/// A buffer large enough for a `sigset_t` or a `siginfo_t`.
type OpaqueBuffer = [u64; 16];

unsafe extern "C" {
    #[link_name = "signal"]
    fn set_handler(number: c_int, handler: usize) -> usize;
    fn pthread_sigmask(how: c_int, set: *const OpaqueBuffer, old: *mut OpaqueBuffer) -> c_int;
    fn fcntl(fd: c_int, command: c_int, ...) -> c_int;
    pub(super) fn dup2(fd: c_int, to: c_int) -> c_int;
    pub(super) fn chdir(path: *const c_char) -> c_int;
    pub(super) fn setpgid(pid: c_int, has_own_group: c_int) -> c_int;
    fn atexit(handler: extern "C" fn()) -> c_int;
    fn setsid() -> c_int;
    pub(super) fn close(fd: c_int) -> c_int;
    pub(super) fn fork() -> c_int;
    fn getdtablesize() -> c_int;
    fn execve(path: *const c_char, args: *const *const c_char, env: *const *const c_char) -> c_int;
    pub(super) fn _exit(status: c_int) -> !;
    pub(super) fn kill(pid: c_int, number: c_int) -> c_int;
    pub(super) fn waitpid(pid: c_int, status: *mut c_int, options: c_int) -> c_int;
    fn waitid(kind: c_int, id: c_int, info: *mut OpaqueBuffer, options: c_int) -> c_int;
    #[cfg(target_os = "linux")]
    pub(super) fn clone(
        run: extern "C" fn(*const ()) -> c_int,
        stack: *mut u8,
        flags: c_int,
        ...
    ) -> c_int;
    #[cfg(target_os = "linux")]
    pub(super) fn syscall(number: std::ffi::c_long, ...) -> std::ffi::c_long;
}

/// The process group and session of a child.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProcessGroupMode {
    /// heddle's own process group, so that the child can use the terminal.
    Inherit,
    /// A new process group.
    NewGroup,
    /// A new session: no controlling terminal, and no descriptors except [`SpawnOptions::fds`].
    NewSession,
}

#[derive(Debug)]
pub struct SpawnOptions {
    pub program: PathBuf,
    pub args: Vec<OsString>,
    pub env: Vec<(OsString, OsString)>,
    pub working_directory: Option<PathBuf>,
    /// The child's descriptors, starting at 0. `None` inherits heddle's descriptor.
    pub fds: Vec<Option<OwnedFd>>,
    pub group_mode: ProcessGroupMode,
}

/// The reason why spawning failed.
#[derive(Debug)]
pub enum SpawnError {
    /// `execve` failed.
    Exec(io::Error),
    /// A step before `execve` failed. The text completes "failed to".
    Setup(String, io::Error),
}

impl From<io::Error> for SpawnError {
    fn from(error: io::Error) -> Self {
        Self::Setup("create a process".into(), error)
    }
}

/// [`SpawnOptions`] converted to C types, so that the child does not allocate.
pub(super) struct PreparedExec {
    /// The shell, the program, its arguments, null, the environment, null.
    pointers: Vec<*const c_char>,
    env_start: usize,
    _strings: Vec<CString>,
    working_directory: Option<CString>,
    fds: Vec<Option<OwnedFd>>,
    group_mode: ProcessGroupMode,
    /// Closed by a successful exec; otherwise receives `errno` and the name of the failed step.
    error_pipe: OwnedFd,
    #[cfg(target_os = "linux")]
    stack: Box<[std::mem::MaybeUninit<u128>]>,
}

impl PreparedExec {
    fn new(options: SpawnOptions) -> io::Result<(Self, PipeReader)> {
        let env_start = options.args.len() + 3;
        let variables = options.env.into_iter().map(|(mut name, value)| {
            name.extend(["=".as_ref(), &*value]);
            name
        });
        let argv = [options.program.into()].into_iter().chain(options.args).chain(variables);
        let strings = argv.map(to_c_string).collect::<io::Result<Vec<_>>>()?;
        let mut pointers = vec![SHELL.as_ptr()];
        pointers.extend(strings.iter().map(|string| string.as_ptr()));
        pointers.insert(env_start - 1, std::ptr::null());
        pointers.push(std::ptr::null());
        let count = options.fds.len();
        let fds =
            options.fds.into_iter().map(|fd| fd.map(|fd| duplicate_above(fd, count)).transpose());
        let (reader, error_report) = io::pipe()?;
        let exec = Self {
            pointers,
            env_start,
            _strings: strings,
            working_directory: options.working_directory.map(to_c_string).transpose()?,
            fds: fds.collect::<io::Result<_>>()?,
            group_mode: options.group_mode,
            error_pipe: duplicate_above(error_report.into(), count)?,
            #[cfg(target_os = "linux")]
            stack: Box::new_uninit_slice(4096),
        };
        Ok((exec, reader))
    }

    /// In the child: returns the value of `result`, or reports `step` to the parent and exits.
    pub(super) fn unwrap_or_exit<T>(&self, step: &str, result: io::Result<T>) -> T {
        result.unwrap_or_else(|error| {
            let code = error.raw_os_error().unwrap_or(0).to_ne_bytes();
            // SAFETY: the slices are live, and the calls are async-signal-safe.
            unsafe {
                super::write(self.error_pipe.as_raw_fd(), code.as_ptr().cast(), code.len());
                super::write(self.error_pipe.as_raw_fd(), step.as_ptr().cast(), step.len());
                _exit(127)
            }
        })
    }

    /// In the child: applies the options and executes the program.
    fn exec_program(&self) -> ! {
        // SAFETY: every pointer refers to a live C string or a null-terminated array of them, and
        // the calls are async-signal-safe.
        unsafe {
            let group_result = match self.group_mode {
                ProcessGroupMode::Inherit => 0,
                ProcessGroupMode::NewGroup => setpgid(0, 0),
                ProcessGroupMode::NewSession => setsid(),
            };
            self.unwrap_or_exit("create a process group", check_errno(group_result));
            for (number, fd) in (0..).zip(&self.fds) {
                let dup_result = fd.as_ref().map_or(0, |fd| dup2(fd.as_raw_fd(), number));
                self.unwrap_or_exit("pass a descriptor", check_errno(dup_result));
            }
            if self.group_mode == ProcessGroupMode::NewSession {
                set_close_on_exec_from(self.fds.len() as c_int);
            }
            let chdir_result = self.working_directory.as_ref().map_or(0, |dir| chdir(dir.as_ptr()));
            self.unwrap_or_exit("enter its working directory", check_errno(chdir_result));
            for number in [signal::HUP, signal::INT, signal::TERM] {
                // Restore SIG_DFL (0), unless heddle itself inherited SIG_IGN (1).
                if set_handler(number, 0) == 1 {
                    set_handler(number, 1);
                }
            }
            set_handler(SIGPIPE, 0);
            pthread_sigmask(SIG_SETMASK, &[0; 16], std::ptr::null_mut());
            let (argv, env) = (self.pointers.as_ptr(), self.pointers.as_ptr().add(self.env_start));
            execve(*argv.add(1), argv.add(1), env);
            if io::Error::last_os_error().raw_os_error() == Some(ENOEXEC) {
                execve(*argv, argv, env);
            }
        }
        self.unwrap_or_exit("", Err(io::Error::last_os_error()))
    }

    /// Forks a child that calls `pre_exec` and then executes the program; returns its PID.
    /// `pre_exec` may only make system calls. vfork semantics avoid copying the page tables.
    #[cfg(target_os = "linux")]
    pub(super) fn fork_and_exec(&self, pre_exec: &dyn Fn()) -> io::Result<c_int> {
        type Job<'a> = (&'a PreparedExec, &'a dyn Fn());
        extern "C" fn run_child(job: *const ()) -> c_int {
            // SAFETY: the argument is the `job` below.
            let (exec, pre_exec) = unsafe { *job.cast::<Job>() };
            pre_exec();
            exec.exec_program()
        }
        const VM_VFORK_SIGCHLD: c_int = 0x100 | 0x4000 | 17;
        let (job, top): (Job, _) = ((self, pre_exec), self.stack.as_ptr_range().end);
        // SAFETY: this thread is suspended until the exec, so `job` and the stack stay valid.
        check_errno(unsafe { clone(run_child, top as *mut u8, VM_VFORK_SIGCHLD, &job) })
    }

    #[cfg(not(target_os = "linux"))]
    fn fork_and_exec(&self, pre_exec: &dyn Fn()) -> io::Result<c_int> {
        // SAFETY: the child makes only async-signal-safe calls.
        let pid = check_errno(unsafe { fork() })?;
        if pid == 0 {
            pre_exec();
            self.exec_program();
        }
        Ok(pid)
    }
}

/// Returns `fd`, duplicated if necessary so that its number is at least `count`.
fn duplicate_above(fd: OwnedFd, count: usize) -> io::Result<OwnedFd> {
    if fd.as_raw_fd() as usize >= count {
        return Ok(fd);
    }
    // SAFETY: the call takes no pointer, and nothing else owns the new descriptor.
    unsafe {
        let duplicate = check_errno(fcntl(fd.as_raw_fd(), F_DUPFD_CLOEXEC, count as c_int))?;
        Ok(OwnedFd::from_raw_fd(duplicate))
    }
}

/// Closes every descriptor from `first` on. Does not allocate.
///
/// # Safety
/// The process must not use or drop those descriptors afterwards.
pub(super) unsafe fn close_from(first: c_int) {
    // SAFETY: the calls take no pointers, and the caller gives up the descriptors.
    unsafe {
        #[cfg(target_os = "linux")]
        if syscall(SYS_CLOSE_RANGE, first, u32::MAX, 0) == 0 {
            return;
        }
        (first..getdtablesize()).for_each(|fd| _ = close(fd));
    }
}

fn set_close_on_exec_from(first: c_int) {
    // SAFETY: the calls take no pointers and only mark descriptors.
    unsafe {
        // close_range with CLOSE_RANGE_CLOEXEC, from Linux 5.11.
        #[cfg(target_os = "linux")]
        if syscall(SYS_CLOSE_RANGE, first, u32::MAX, 4) == 0 {
            return;
        }
        for fd in first..getdtablesize() {
            fcntl(fd, F_SETFD, 1);
        }
    }
}

/// Sets `O_NONBLOCK` on `fd`.
pub fn set_nonblocking(fd: &impl AsFd) -> io::Result<()> {
    let fd = fd.as_fd().as_raw_fd();
    // SAFETY: the descriptor is open, and the calls take no pointers.
    unsafe {
        check_errno(fcntl(fd, F_SETFL, check_errno(fcntl(fd, F_GETFL))? | O_NONBLOCK)).map(drop)
    }
}

/// A spawned child. Its PID cannot be reused until [`ChildHandle::wait_for_exit`] returns.
#[derive(Debug)]
pub struct ChildHandle {
    pid: c_int,
    has_own_group: bool,
    exit_source: ExitSource,
    /// Whether the status of a reaper has been read.
    has_reported: AtomicBool,
    /// `None` for a reaper, which detects heddle's exit itself.
    _panic_cleanup: Option<PanicCleanup>,
    _group_registration: Option<GroupRegistration>,
    /// Requests sockets from the reaper, if the child has its own network namespace.
    pub(super) socket_channel: Option<UnixStream>,
}

/// A descriptor that becomes readable when the program exits.
#[derive(Debug)]
enum ExitSource {
    PidFd(OwnedFd),
    /// The reaper's control socket: heddle writes signal numbers and reads the wait status.
    Reaper(UnixStream),
}

/// Spawns an unconfined child. Unless it shares heddle's process group, it and its descendants are
/// killed if heddle is.
pub fn spawn_child(options: SpawnOptions) -> Result<ChildHandle, SpawnError> {
    let has_own_group = options.group_mode != ProcessGroupMode::Inherit;
    let get_watchdog = || has_own_group.then(Watchdog::get_or_spawn).flatten();
    let mut handle = spawn_child_with(options, None, &|exec| {
        let watchdog = get_watchdog();
        Ok(exec.fork_and_exec(&|| watchdog.into_iter().for_each(Watchdog::mark_current_process))?)
    })?;
    handle._group_registration =
        get_watchdog().and_then(|watchdog| watchdog.register_group(handle.pid));
    Ok(handle)
}

/// Spawns a child through `fork`, with all signals blocked so that no handler runs in it.
pub(super) fn spawn_child_with(
    options: SpawnOptions,
    reaper: Option<UnixStream>,
    fork: &dyn Fn(&PreparedExec) -> Result<c_int, SpawnError>,
) -> Result<ChildHandle, SpawnError> {
    let has_own_group = options.group_mode != ProcessGroupMode::Inherit;
    let (exec, mut reader) = PreparedExec::new(options)?;
    let mut mask = [0; 16];
    // SAFETY: both sets are live and large enough.
    unsafe { pthread_sigmask(SIG_SETMASK, &[u64::MAX; 16], &mut mask) };
    let fork_result = fork(&exec);
    // SAFETY: as above.
    unsafe { pthread_sigmask(SIG_SETMASK, &mask, std::ptr::null_mut()) };
    let pid = fork_result?;
    drop(exec);
    let has_reaper = reaper.is_some();
    let mut error_report = Vec::new();
    let exit = reader.read_to_end(&mut error_report).and_then(|_| match reaper {
        Some(socket) => Ok(ExitSource::Reaper(socket)),
        None => open_exit_fd(pid).map(ExitSource::PidFd),
    });
    let spawn_error = match (error_report.split_first_chunk(), exit) {
        (None, Ok(exit)) => {
            let _panic_cleanup = matches!(exit, ExitSource::PidFd(_))
                .then(|| register_kill_on_panic(pid, has_own_group));
            return Ok(ChildHandle {
                pid,
                has_own_group,
                exit_source: exit,
                has_reported: AtomicBool::new(false),
                _panic_cleanup,
                _group_registration: None,
                socket_channel: None,
            });
        }
        (None, Err(error)) => error.into(),
        (Some((code, step)), _) => {
            let error = io::Error::from_raw_os_error(i32::from_ne_bytes(*code));
            match step {
                [] => SpawnError::Exec(error),
                _ => SpawnError::Setup(String::from_utf8_lossy(step).into(), error),
            }
        }
    };
    // SAFETY: `pid` is an unreaped child of this process.
    unsafe { kill(pid, signal::KILL) };
    if has_reaper {
        defer_reaping(pid);
    } else {
        wait_for_pid(pid);
    }
    Err(spawn_error)
}

fn register_kill_on_panic(pid: c_int, has_own_group: bool) -> PanicCleanup {
    // SAFETY: the buffer is live and large enough; `waitid` confirms that `pid` is unreaped.
    PanicCleanup::new(Box::new(move || unsafe {
        if waitid(P_PID, pid, &mut [0; 16], EXITED_NOWAIT | WNOHANG) == 0 {
            kill(if has_own_group { -pid } else { pid }, signal::KILL);
        }
    }))
}

/// Returns a pidfd for `pid` or, without pidfd support, a pipe that closes when it exits.
fn open_exit_fd(pid: c_int) -> io::Result<OwnedFd> {
    #[cfg(target_os = "linux")]
    // SAFETY: pidfd_open takes no pointer, and nothing else owns the new descriptor.
    unsafe {
        if let Ok(fd) = check_errno(syscall(434, pid, 0)) {
            return Ok(OwnedFd::from_raw_fd(fd as c_int));
        }
    }
    let (reader, writer) = io::pipe()?;
    std::thread::Builder::new().spawn(move || {
        wait_without_reaping(pid);
        drop(writer);
    })?;
    Ok(reader.into())
}

/// Blocks until the child `pid` has exited, and leaves it a zombie.
pub(super) fn wait_without_reaping(pid: c_int) {
    // SAFETY: the buffer is live and large enough.
    let _ = retry_on_interrupt(|| unsafe { waitid(P_PID, pid, &mut [0; 16], EXITED_NOWAIT) });
}

fn retry_on_interrupt(mut call: impl FnMut() -> c_int) -> io::Result<c_int> {
    loop {
        match check_errno(call()) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}

fn wait_for_pid(pid: c_int) -> c_int {
    let mut status = signal::KILL;
    // SAFETY: the status is live.
    let _ = retry_on_interrupt(|| unsafe { waitpid(pid, &mut status, 0) });
    status
}

impl ChildHandle {
    pub fn id(&self) -> c_int {
        self.pid
    }

    /// Sends the signal `number` to the child, or to its process group if it has its own.
    pub fn send_signal(&self, number: c_int) {
        // SAFETY: the byte is live, and the PID is not reused before the child is reaped.
        unsafe {
            match &self.exit_source {
                ExitSource::Reaper(socket) => {
                    _ = super::write(socket.as_raw_fd(), [number as u8].as_ptr().cast(), 1)
                }
                // A child can leave its group, so SIGKILL is also sent to its PID.
                _ if self.has_own_group
                    && kill(-self.pid, number) == 0
                    && number != signal::KILL => {}
                _ => _ = kill(self.pid, number),
            }
        }
    }

    /// Waits for the exit status. Call it once, and send no signal afterwards.
    pub fn wait_for_exit(&self) -> ExitStatus {
        let ExitSource::Reaper(socket) = &self.exit_source else {
            return ExitStatus::from_raw(wait_for_pid(self.pid));
        };
        // A reaper reports after killing all descendants, and is itself reaped on drop.
        self.has_reported.store(true, Relaxed);
        let mut status_bytes = [0; 4];
        let read = (&*socket).read_exact(&mut status_bytes);
        ExitStatus::from_raw(read.map_or(signal::KILL, |()| c_int::from_ne_bytes(status_bytes)))
    }

    /// Starts a non-blocking connection to the loopback `port` in the child's own network
    /// namespace. Returns `None` if the child shares heddle's network.
    pub fn connect_in_namespace(&self, port: u16) -> Option<io::Result<TcpStream>> {
        let channel = self.socket_channel.as_ref()?;
        cfg_select! {
            target_os = "linux" => Some(super::isolation::connect_in_namespace(channel, port)),
            _ => Some(Err(io::Error::other(format!("cannot reach port {port} through {}", channel.as_raw_fd())))),
        }
    }

    /// Returns whether the process group of a reaped child still has members.
    pub fn has_live_group_members(&self) -> bool {
        // SAFETY: signal 0 only checks for existence.
        matches!(self.exit_source, ExitSource::PidFd(_))
            && self.has_own_group
            && unsafe { kill(-self.pid, 0) } == 0
    }
}

/// Reapers that have reported but may not have exited: the kernel destroys their namespaces first,
/// which takes longer than a short tool call. Later drops collect them without blocking.
static EXITING_REAPERS: Mutex<Vec<c_int>> = Mutex::new(Vec::new());

impl Drop for ChildHandle {
    fn drop(&mut self) {
        if !matches!(self.exit_source, ExitSource::Reaper(_)) {
            return;
        }
        self.send_signal(signal::KILL);
        // The status or EOF arrives after the last descendant has exited.
        if !self.has_reported.load(Relaxed) {
            self.wait_for_exit();
        }
        defer_reaping(self.pid);
    }
}

/// Queues the exiting reaper `reaper_pid`, and collects the queued ones that have exited.
pub(super) fn defer_reaping(reaper_pid: c_int) {
    static AT_EXIT: Once = Once::new();
    // SAFETY: the handler only waits for children of this process.
    AT_EXIT.call_once(|| _ = unsafe { atexit(wait_for_exiting_reapers) });
    let mut pids = crate::lock(&EXITING_REAPERS);
    // SAFETY: each PID is an unreaped child, and the status pointer may be null.
    pids.retain(|pid| unsafe { waitpid(*pid, std::ptr::null_mut(), WNOHANG) } == 0);
    pids.push(reaper_pid);
}

/// Leaves no zombie behind, since the init process of a container may never reap one.
extern "C" fn wait_for_exiting_reapers() {
    #[cfg(target_os = "linux")]
    super::isolation::discard_spare();
    crate::lock(&EXITING_REAPERS).drain(..).for_each(|pid| _ = wait_for_pid(pid));
}

/// The descriptor becomes readable when the program exits.
impl AsFd for ChildHandle {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match &self.exit_source {
            ExitSource::PidFd(fd) => fd.as_fd(),
            ExitSource::Reaper(socket) => socket.as_fd(),
        }
    }
}

/// Returns the absolute path of the program `name` on heddle's `PATH`.
pub fn find_program(name: impl AsRef<OsStr>) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    let mut candidates =
        std::env::split_paths(&path).map(|directory| directory.join(name.as_ref()));
    std::path::absolute(candidates.find(|file| is_executable(file))?).ok()
}

/// Returns whether `path` resolves to a regular file with an execute bit.
pub fn is_executable(path: &Path) -> bool {
    path.metadata()
        .is_ok_and(|metadata| metadata.is_file() && metadata.permissions().mode() & 0o111 != 0)
}
