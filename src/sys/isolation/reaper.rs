//! The reaper process: it relays the program's exit status and kills all its descendants.
//!
//! It is a clone of heddle with all signals blocked, and must not allocate. It reads signal numbers
//! from its control socket and writes the wait status to it; EOF means that heddle has exited.

use std::ffi::{CStr, c_char, c_int, c_ulong};
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::OnceLock;

use super::{PR_SET_PDEATHSIG, SIGCHLD, prctl, sockets};
use crate::sys::child::{_exit, close, close_from, dup2, kill, setpgid, waitpid};
use crate::sys::poll::{self, PollFd};
use crate::sys::signal::{KILL, TERM};
use crate::sys::{read, write};

const PROCESS_NAME: &CStr = c"reaper";
const PR_SET_DUMPABLE: c_int = 4;
const PR_SET_NAME: c_int = 15;
const PR_SET_CHILD_SUBREAPER: c_int = 36;
const WNOHANG: c_int = 1;
const CONTROL_FD: c_int = 0;
const SOCKET_CHANNEL_FD: c_int = 1;

unsafe extern "C" {
    static program_invocation_name: *mut u8;
    pub(super) fn open(path: *const c_char, flags: c_int, ...) -> c_int;
    fn signalfd(fd: c_int, mask: *const [u64; 16], flags: c_int) -> c_int;
    fn getpgid(pid: c_int) -> c_int;
    safe fn getpid() -> c_int;
}

/// The size in bytes of heddle's argument strings, measured before a fork.
pub struct ProcessTitle(usize);

impl ProcessTitle {
    pub fn from_arguments() -> Self {
        static LENGTH: OnceLock<usize> = OnceLock::new();
        Self(*LENGTH.get_or_init(|| std::env::args_os().map(|argument| argument.len() + 1).sum()))
    }

    /// In a forked child: erases the arguments and sets the process name to `name`.
    pub(in crate::sys) fn replace_with(&self, name: &CStr) {
        // SAFETY: the arguments are contiguous from `program_invocation_name`, in this process's
        // private copy of the memory, and are not read again.
        unsafe { program_invocation_name.write_bytes(0, self.0) };
        let _ = prctl(PR_SET_NAME, name.as_ptr() as c_ulong);
    }
}

/// In a forked reaper: leaves heddle's process group, hides its arguments, environment and memory
/// from the program, and becomes a child subreaper.
pub fn prepare_forked_reaper(title: &ProcessTitle) -> io::Result<()> {
    title.replace_with(PROCESS_NAME);
    leave_process_group()?;
    prctl(PR_SET_DUMPABLE, 0).and_then(|()| prctl(PR_SET_CHILD_SUBREAPER, 1))
}

/// In a reaper that shares heddle's memory: leaves heddle's process group, and arranges to die with
/// heddle. The kernel denies the program access to the reaper's environment and memory, because the
/// reaper has capabilities that the program lacks.
pub fn prepare_shared_reaper() -> io::Result<()> {
    prctl(PR_SET_PDEATHSIG, KILL as c_ulong)?;
    prctl(PR_SET_NAME, PROCESS_NAME.as_ptr() as c_ulong)?;
    leave_process_group()
}

fn leave_process_group() -> io::Result<()> {
    // SAFETY: the call takes no pointer.
    crate::sys::check_errno(unsafe { setpgid(0, 0) }).map(drop)
}

/// The arguments of [`run_reaper`].
pub struct ReaperTask {
    pub program: c_int,
    pub control_fd: c_int,
    pub socket_channel: Option<c_int>,
    pub has_pid_namespace: bool,
}

/// Waits until `program` exits or heddle requests a kill, kills all descendants, then reports.
/// Meanwhile it answers socket requests on `socket_channel`.
pub fn run_reaper(task: ReaperTask) -> ! {
    let ReaperTask { program, control_fd, socket_channel, has_pid_namespace } = task;
    let mut reaper = Reaper { program, status: None };
    // SAFETY: nothing in this process uses heddle's descriptors again, and the buffers are live.
    unsafe {
        dup2(control_fd, CONTROL_FD);
        let has_channel = socket_channel.is_some_and(|fd| dup2(fd, SOCKET_CHANNEL_FD) >= 0);
        close_from(SOCKET_CHANNEL_FD + c_int::from(has_channel));
        reaper.wait_for_program(has_channel);
        // Usually no child remains, and therefore no descendant either.
        while reaper.reap_exited_children() {
            // For PID 1 of a namespace, -1 addresses only the processes in that namespace.
            if has_pid_namespace && getpid() == 1 {
                kill(-1, KILL);
            } else if !kill_children() {
                continue;
            }
            reaper.reap_child(0);
        }
        write(CONTROL_FD, reaper.status.unwrap_or(KILL).to_ne_bytes().as_ptr().cast(), 4);
        _exit(0)
    }
}

struct Reaper {
    program: c_int,
    status: Option<c_int>,
}

impl Reaper {
    /// Returns the PID of the reaped child, 0 if none has exited, or -1 if there is no child.
    fn reap_child(&mut self, options: c_int) -> c_int {
        let mut status = 0;
        // SAFETY: the status is live.
        let pid = unsafe { waitpid(-1, &mut status, options) };
        if pid == self.program {
            self.status.get_or_insert(status);
        }
        pid
    }

    /// Reaps all exited children, and returns whether any child remains.
    fn reap_exited_children(&mut self) -> bool {
        loop {
            if let last @ ..=0 = self.reap_child(WNOHANG) {
                return last == 0;
            }
        }
    }

    fn wait_for_program(&mut self, mut has_channel: bool) {
        let (mut mask, mut buffer) = ([0; 16], [0; 128]);
        mask[0] = 1 << (SIGCHLD - 1);
        // SAFETY: the mask and the buffer are live, and the descriptors stay open.
        unsafe {
            let Ok(signal_fd) = crate::sys::check_errno(signalfd(-1, &mask, 0)) else { return };
            let fds =
                [CONTROL_FD, signal_fd, SOCKET_CHANNEL_FD].map(|fd| BorrowedFd::borrow_raw(fd));
            while self.reap_exited_children() && self.status.is_none() {
                let mut ready = fds.each_ref().map(PollFd::for_reading);
                if poll::poll(&mut ready[..2 + usize::from(has_channel)], None).is_err() {
                    return;
                }
                if ready[2].is_ready() {
                    has_channel = sockets::serve_socket_request(SOCKET_CHANNEL_FD);
                }
                if ready[1].is_ready() {
                    read(signal_fd, buffer.as_mut_ptr().cast(), buffer.len());
                }
                if ready[0].is_ready() {
                    if read(CONTROL_FD, buffer.as_mut_ptr().cast(), 1) != 1
                        || c_int::from(buffer[0]) != TERM
                    {
                        return;
                    }
                    kill(-self.program, TERM);
                }
            }
        }
    }
}

/// Kills the children that /proc lists and their process groups; returns whether there were any.
/// Their orphans are then reparented to the reaper.
fn kill_children() -> bool {
    let mut list = [0; 4096];
    // SAFETY: the path is a C string, and the size is the buffer's.
    let length = unsafe {
        let fd = open(c"/proc/thread-self/children".as_ptr(), 0);
        let length = read(fd, list.as_mut_ptr().cast(), list.len());
        close(fd);
        length
    };
    let text = std::str::from_utf8(&list[..length.max(0) as usize]).unwrap_or_default();
    // Each PID is followed by a space, so one that the buffer truncated is skipped.
    let ids = text.split_inclusive(' ').filter_map(|id| id.strip_suffix(' ')?.parse().ok());
    let mut has_children = false;
    for pid in ids.filter(|pid: &c_int| *pid > 1) {
        // SAFETY: `pid` is an unreaped child. Its group belongs to a session that the program or a
        // descendant created, because a process cannot join another session.
        unsafe {
            let group = getpgid(pid);
            if group > 1 && group != getpid() {
                kill(-group, KILL);
            }
            kill(pid, KILL);
        }
        has_children = true;
    }
    has_children
}
