//! Process isolation on Linux: namespaces, Landlock, seccomp and the reaper process.
//!
//! An isolated program is the child of a reaper, which is heddle's child. All rules are built
//! before the fork; the reaper and the program's pre-exec code only make system calls.
#![cfg(target_os = "linux")]

pub mod seccomp_filter;
mod reaper;
pub mod landlock;
pub mod mounts;
pub mod seccomp_notify;
mod prepared_reaper;
mod sockets;
mod syscall_numbers;

use std::ffi::{c_int, c_ulong};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use super::check_errno;
use super::child::{self, ChildHandle, PreparedExec, SpawnError, SpawnOptions, syscall};
use landlock::Ruleset;
use mounts::SetupStep;
use prepared_reaper::PreparationResult;
use reaper::ReaperTask;
use seccomp_filter::SeccompFilter;

pub use prepared_reaper::Preparation;
pub(super) use prepared_reaper::discard_spare;
pub(super) use reaper::ProcessTitle;
pub(super) use sockets::connect_in_namespace;

pub const NEW_MOUNTS: c_int = 0x2_0000;
pub const NEW_IPC: c_int = 0x800_0000;
pub const NEW_USER: c_int = 0x1000_0000;
pub const NEW_PIDS: c_int = 0x2000_0000;
pub const NEW_NETWORK: c_int = 0x4000_0000;

const SIGCHLD: c_int = 17;
const PR_SET_PDEATHSIG: c_int = 1;
const PR_CAPBSET_DROP: c_int = 24;
const PR_SET_NO_NEW_PRIVS: c_int = 38;

unsafe extern "C" {
    #[link_name = "prctl"]
    fn c_prctl(option: c_int, ...) -> c_int;
    safe fn geteuid() -> u32;
    safe fn getegid() -> u32;
}

/// Returns the effective user ID and group ID.
pub fn get_effective_ids() -> (u32, u32) {
    (geteuid(), getegid())
}

fn prctl(option: c_int, value: c_ulong) -> io::Result<()> {
    let unused: c_ulong = 0;
    // SAFETY: `value` is a number or, for PR_SET_NAME, the address of a live C string.
    check_errno(unsafe { c_prctl(option, value, unused, unused, unused) }).map(drop)
}

/// Drops all capabilities of the calling thread except those in `retained_mask` (bits 0 to 31).
pub fn drop_capabilities(retained_mask: u32) -> io::Result<()> {
    const VERSION_3: u32 = 0x2008_0522;
    // Effective, permitted and inheritable sets for capabilities 0 to 31, then 32 to 63.
    let (header, mut sets) = ([VERSION_3, 0], [0u32; 6]);
    // SAFETY: `header` and `sets` have the layout of capability version 3.
    unsafe {
        check_errno(syscall(syscall_numbers::CAPGET, &header, &mut sets))?;
        check_errno(syscall(
            syscall_numbers::CAPSET,
            &header,
            &[sets[0] & retained_mask, sets[1] & retained_mask, 0, 0, 0, 0],
        ))
        .map(drop)
    }
}

/// Converts the error of the reaper's `clone` call.
fn describe_clone_error(namespaces: c_int, error: io::Error) -> SpawnError {
    if namespaces == 0 {
        return error.into();
    }
    // ENOSPC means that a limit in /proc/sys/user is exhausted.
    let is_limit_reached = error.kind() == io::ErrorKind::StorageFull;
    let error =
        if is_limit_reached { io::Error::other("the namespace limit is reached") } else { error };
    SpawnError::Setup("create a user namespace".into(), error)
}

/// Empties the capability bounding set, if the calling thread has `CAP_SETPCAP`.
fn clear_bounding_set() {
    // The call fails after the last capability.
    let _ = (0..64).try_for_each(|capability| prctl(PR_CAPBSET_DROP, capability));
}

/// Forks a reaper in `namespaces`, which calls `setup` first; returns its PID.
fn fork_reaper(namespaces: c_int, setup: &dyn Fn() -> ReaperTask) -> io::Result<c_int> {
    let (flags, unused) = (namespaces | SIGCHLD, 0usize);
    // SAFETY: `clone` without a stack is a fork. The child only makes system calls.
    let pid = unsafe { syscall(syscall_numbers::CLONE, flags, unused, unused, unused, unused) };
    match check_errno(pid)? {
        0 => reaper::run_reaper(setup()),
        pid => Ok(pid as c_int),
    }
}

/// The restrictions to apply to one program.
#[derive(Default)]
pub struct IsolationConfig<'a> {
    /// Replaces `namespaces` and `filter`, and precedes `steps`. The reaper then shares heddle's
    /// memory instead of being forked.
    pub preparation: Option<Arc<Preparation>>,
    /// The `NEW_` flags of the reaper's namespaces.
    pub namespaces: c_int,
    /// The steps that the reaper executes in those namespaces before it spawns the program.
    pub steps: Vec<SetupStep>,
    /// Landlock layers, all of which must allow an access.
    pub rulesets: Vec<&'a Ruleset>,
    /// With a filter, the program also loses all capabilities.
    pub filter: Option<&'a SeccompFilter>,
}

impl IsolationConfig<'_> {
    /// Spawns the program under a reaper. Also returns the seccomp listener, if the filter has one.
    pub fn spawn_isolated(
        &self,
        options: SpawnOptions,
    ) -> Result<(ChildHandle, Option<OwnedFd>), SpawnError> {
        let (control_socket, reaper_socket) = UnixStream::pair()?;
        let listener_sockets = self
            .filter
            .filter(|it| it.uses_notifications())
            .map(|_| UnixStream::pair())
            .transpose()?;
        let namespaces = self.preparation.as_ref().map_or(self.namespaces, |it| it.namespaces);
        let (socket_channel, reaper_channel) =
            (namespaces & NEW_NETWORK != 0).then(UnixStream::pair).transpose()?.unzip();
        let title = ProcessTitle::from_arguments();
        let fork = |exec: &PreparedExec| {
            let start_program = |preparation_result: PreparationResult| {
                if let Err((description, error)) = preparation_result {
                    exec.unwrap_or_exit::<()>(description, Err(error));
                }
                for step in &self.steps {
                    exec.unwrap_or_exit(&step.description, step.execute_action());
                }
                if self.preparation.is_none() {
                    exec.unwrap_or_exit("start the reaper", reaper::prepare_forked_reaper(&title));
                }
                let listener_channel = listener_sockets.as_ref().map(|(sender, _)| sender);
                let pre_exec = || self.restrict_child(exec, listener_channel);
                ReaperTask {
                    program: exec.unwrap_or_exit("create a process", exec.fork_and_exec(&pre_exec)),
                    control_fd: reaper_socket.as_raw_fd(),
                    socket_channel: reaper_channel.as_ref().map(AsRawFd::as_raw_fd),
                    has_pid_namespace: namespaces & NEW_PIDS != 0,
                }
            };
            match &self.preparation {
                Some(preparation) => prepared_reaper::spawn_reaper(preparation, &start_program),
                None => fork_reaper(namespaces, &|| start_program(Ok(()))),
            }
            .map_err(|error| describe_clone_error(namespaces, error))
        };
        let mut handle = child::spawn_child_with(options, Some(control_socket), &fork)?;
        handle.socket_channel = socket_channel;
        let listener = listener_sockets
            .map(|(_, receiver)| sockets::receive_descriptor(&receiver, sockets::MSG_DONTWAIT));
        // On error, dropping `handle` kills the program.
        Ok((handle, listener.transpose()?))
    }

    /// Applies the restrictions in the program's process, immediately before the exec.
    fn restrict_child(&self, exec: &PreparedExec, listener_channel: Option<&UnixStream>) {
        exec.unwrap_or_exit("set the parent-death signal", prctl(PR_SET_PDEATHSIG, 9));
        let drops_capabilities = self.filter.is_some() || self.preparation.is_some();
        if drops_capabilities || !self.rulesets.is_empty() {
            exec.unwrap_or_exit("set no_new_privs", prctl(PR_SET_NO_NEW_PRIVS, 1));
        }
        for ruleset in &self.rulesets {
            exec.unwrap_or_exit("apply the Landlock rules", ruleset.restrict_self());
        }
        if self.filter.is_some() {
            clear_bounding_set();
        }
        if drops_capabilities {
            exec.unwrap_or_exit("drop capabilities", drop_capabilities(0));
        }
        let Some(filter) = self.filter else { return };
        let listener = exec.unwrap_or_exit("install the seccomp filter", filter.install_filter());
        if let Some(sender) = listener_channel {
            exec.unwrap_or_exit(
                "send the seccomp listener",
                sockets::send_descriptor(sender.as_raw_fd(), listener),
            );
        }
    }
}
