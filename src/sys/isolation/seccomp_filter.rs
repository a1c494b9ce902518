//! Seccomp filters: classic BPF programs that deny system calls or send them to a supervisor.

use std::ffi::{c_int, c_long};
use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::FromRawFd;

use super::landlock::Abi;
use super::syscall_numbers::{self, *};
use crate::sys::check_errno;
use crate::sys::child::syscall;

const KILL_PROCESS: u32 = 0x8000_0000;
const ALLOW: u32 = 0x7fff_0000;
const USER_NOTIFY: u32 = 0x7fc0_0000;
const ERRNO: u32 = 0x5_0000;
const EPERM: u32 = ERRNO | 1;
const EACCES: u32 = ERRNO | 13;
/// Programs treat this as an older kernel and fall back to an older system call.
const ENOSYS: u32 = ERRNO | 38;
/// `cp -p` and similar programs ignore this error.
const EOPNOTSUPP: u32 = ERRNO | 95;

const UNIX: u32 = 1;
/// IPv4, IPv6 and netlink.
const NETWORK: [u32; 3] = [2, 10, 16];
/// The socket pair types that cannot be reconnected: `SOCK_STREAM` and `SOCK_SEQPACKET`.
const CONNECTED_SOCKET_TYPES: [u32; 2] = [1, 5];
/// `TIOCSTI` and `TIOCLINUX`, which inject terminal input.
const INPUT_INJECTION_IOCTLS: [u32; 2] = [0x5412, 0x541c];
/// `FS_IOC_` `SETFLAGS` and `SETVERSION` in both widths, `FSSETXATTR`, `ENABLE_VERITY` and
/// `SET_ENCRYPTION_POLICY`; and ext4's own `SETVERSION`.
const FILE_FLAG_IOCTLS: [u32; 8] = [
    0x4008_6602,
    0x4004_6602,
    0x4008_7602,
    0x4004_7602,
    0x401c_5820,
    0x4080_6685,
    0x800c_6613,
    0x4008_6604,
];
/// `FIOSETOWN` and `SIOCSPGRP`; `F_SETOWN` and `F_SETOWN_EX`. Each directs SIGIO to a process.
const OWNER_IOCTLS: [u32; 2] = [0x8901, 0x8902];
const OWNER_FCNTLS: [u32; 2] = [8, 15];
const TIOCGPTPEER: u32 = 0x5441;
const O_TRUNC: u32 = 0o1000;

/// A `struct sock_filter`: opcode, jump offset if true, jump offset if false, operand.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
struct Instruction(u16, u8, u8, u32);

const LOAD: u16 = 0x20;
const AND: u16 = 0x54;
const JUMP: u16 = 0x05;
const IF_EQUAL: u16 = 0x15;
const IF_AT_LEAST: u16 = 0x35;
const RETURN: u16 = 0x06;

/// The instructions for one system call. Each test returns its action or falls through.
#[derive(Clone, Default)]
struct Rule(Vec<Instruction>);

impl Rule {
    fn from_action(action: u32) -> Self {
        Self::default().return_action(action)
    }

    /// Tests the low 32 bits of an argument; the kernel ignores the rest for these calls.
    fn test_argument(
        mut self,
        argument: u32,
        mask: u32,
        values: &[u32],
        is_match: bool,
        action: u32,
    ) -> Self {
        self.0.push(Instruction(LOAD, 0, 0, 16 + 8 * argument));
        self.0.extend((mask != u32::MAX).then_some(Instruction(AND, 0, 0, mask)));
        for (remaining_count, value) in (0..values.len() as u8).rev().zip(values) {
            let false_offset = u8::from(is_match && remaining_count == 0);
            self.0.push(Instruction(
                IF_EQUAL,
                remaining_count + u8::from(!is_match),
                false_offset,
                *value,
            ));
        }
        self.return_action(action)
    }

    fn match_argument(self, argument: u32, values: &[u32], action: u32) -> Self {
        self.test_argument(argument, u32::MAX, values, true, action)
    }

    fn mismatch_argument(self, argument: u32, values: &[u32], action: u32) -> Self {
        self.test_argument(argument, u32::MAX, values, false, action)
    }

    fn return_action(mut self, action: u32) -> Self {
        self.0.push(Instruction(RETURN, 0, 0, action));
        self
    }
}

/// The sockets that a program may open.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SocketPolicy {
    None,
    Network,
    NetworkAndUnix,
}

#[derive(Default)]
struct Rules(Vec<(c_long, Rule)>);

impl Rules {
    fn add_rule(&mut self, calls: &[c_long], rule: Rule) {
        self.0
            .extend(calls.iter().filter(|call| **call != ABSENT).map(|call| (*call, rule.clone())));
    }

    /// Returns the rules that all backends share. The tests for `ioctl` extend `ioctl_rule`.
    fn create_common(sockets: SocketPolicy, ioctl_rule: Rule) -> Self {
        let (mut rules, rule) = (Self::default(), Rule::default);
        rules.add_rule(IO_URING, Rule::from_action(ENOSYS));
        rules.add_rule(KEYRINGS_AND_BPF, Rule::from_action(EPERM));
        // A new user namespace would restore capabilities, enough to override permission bits or
        // to mount heddle's cgroup. A filter cannot inspect the flags of `clone3`.
        let new_user = super::NEW_USER as u32;
        rules.add_rule(
            &[CLONE, UNSHARE],
            rule().test_argument(0, new_user, &[0], true, ALLOW).return_action(EPERM),
        );
        rules.add_rule(&[CLONE3], Rule::from_action(ENOSYS));
        rules.add_rule(
            &[IOCTL],
            ioctl_rule.match_argument(1, &INPUT_INJECTION_IOCTLS, EPERM).return_action(ALLOW),
        );
        let (mut socket, mut pair) = (rule(), rule().mismatch_argument(0, &[UNIX], EACCES));
        if sockets != SocketPolicy::None {
            socket = socket.match_argument(0, &NETWORK, ALLOW);
        }
        if sockets == SocketPolicy::NetworkAndUnix {
            socket = socket.match_argument(0, &[UNIX], ALLOW);
        } else {
            pair = pair.test_argument(1, 0xf, &CONNECTED_SOCKET_TYPES, false, EACCES);
        }
        rules.add_rule(&[SOCKET], socket.return_action(EACCES));
        rules.add_rule(&[SOCKETPAIR], pair.return_action(ALLOW));
        rules
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct SeccompFilter(Vec<Instruction>);

impl SeccompFilter {
    /// Returns the filter for a program that namespaces confine.
    pub fn for_namespaces(sockets: SocketPolicy) -> Self {
        Self::from_rules(Rules::create_common(sockets, Rule::default()))
    }

    /// Returns the filter for a program that Landlock confines; it covers what `abi` does not.
    pub fn for_landlock(abi: Abi, sockets: SocketPolicy) -> Self {
        let owner_ioctls: &[u32] = if abi.has_scopes() { &[] } else { &OWNER_IOCTLS };
        let ioctl_rule = Rule::default()
            .match_argument(1, &[&FILE_FLAG_IOCTLS, owner_ioctls].concat(), EPERM)
            .match_argument(1, &[TIOCGPTPEER], USER_NOTIFY);
        let (mut rules, rule) = (Rules::create_common(sockets, ioctl_rule), Rule::default);
        rules.add_rule(&[CHMOD, FCHMOD, FCHMODAT, FCHMODAT2], Rule::from_action(USER_NOTIFY));
        rules.add_rule(&[UTIME, UTIMES, FUTIMESAT, UTIMENSAT], Rule::from_action(USER_NOTIFY));
        rules.add_rule(&[OWNERS_AND_NAMESPACES, SHARED_IPC].concat(), Rule::from_action(EPERM));
        rules.add_rule(XATTRS, Rule::from_action(EOPNOTSUPP));
        rules.add_rule(
            LIMITS_AND_SCHEDULING,
            rule().match_argument(0, &[0], ALLOW).return_action(EPERM),
        );
        for (call, process_selector) in [(SETPRIORITY, 0), (IOPRIO_SET, 1)] {
            let self_only = rule().mismatch_argument(0, &[process_selector], EPERM).match_argument(
                1,
                &[0],
                ALLOW,
            );
            rules.add_rule(&[call], self_only.return_action(EPERM));
        }
        if !abi.has_truncate_right() {
            for (call, flags) in [(OPEN, 1), (OPENAT, 2)] {
                let truncating_open =
                    rule().test_argument(flags, O_TRUNC | 3, &[O_TRUNC, O_TRUNC | 3], true, EACCES);
                rules.add_rule(&[call], truncating_open.return_action(ALLOW));
            }
            rules.add_rule(&[TRUNCATE], Rule::from_action(EACCES));
            rules.add_rule(&[OPENAT2], Rule::from_action(ENOSYS));
        }
        if !abi.has_scopes() {
            rules.add_rule(SIGNALS, Rule::from_action(USER_NOTIFY));
            rules.add_rule(&[PIDFD_SEND_SIGNAL], Rule::from_action(ENOSYS));
            rules.add_rule(
                &[FCNTL],
                rule().match_argument(1, &OWNER_FCNTLS, EPERM).return_action(ALLOW),
            );
        }
        Self::from_rules(rules)
    }

    fn from_rules(Rules(mut rules): Rules) -> Self {
        rules.sort_unstable_by_key(|(call, _)| *call);
        let mut program = vec![
            Instruction(LOAD, 0, 0, 4),
            Instruction(IF_EQUAL, 1, 0, ARCHITECTURE),
            Instruction(RETURN, 0, 0, KILL_PROCESS),
            // Deny system calls newer than these rules, which includes the whole x32 range.
            Instruction(LOAD, 0, 0, 0),
            Instruction(IF_AT_LEAST, 0, 1, LAST_KNOWN as u32 + 1),
            Instruction(RETURN, 0, 0, ENOSYS),
        ];
        program.extend(compile_binary_search(&rules));
        Self(program)
    }

    pub(super) fn uses_notifications(&self) -> bool {
        self.0.iter().any(|op| (op.0, op.3) == (RETURN, USER_NOTIFY))
    }

    /// Installs the filter on the calling thread. Returns the listener, if it uses notifications.
    pub(super) fn install_filter(&self) -> io::Result<c_int> {
        #[repr(C)]
        struct Program(u16, *const Instruction);
        const SET_MODE_FILTER: c_int = 1;
        const NEW_LISTENER: c_int = 1 << 3;
        // Since Linux 5.19: signals do not interrupt a call that the supervisor has received.
        const WAIT_KILLABLE: c_int = 1 << 5;
        let program = Program(self.0.len() as u16, self.0.as_ptr());
        let install = |flags: c_int| {
            // SAFETY: `program` points to live instructions and has their count.
            check_errno(unsafe { syscall(SECCOMP, SET_MODE_FILTER, flags, &program) } as c_int)
        };
        if self.uses_notifications() {
            install(NEW_LISTENER | WAIT_KILLABLE).or_else(|_| install(NEW_LISTENER))
        } else {
            install(0)
        }
    }

    /// Returns the program in the format of `bwrap --seccomp`.
    pub fn to_bytes(&self) -> Vec<u8> {
        let bytes = |op: &Instruction| {
            [&op.0.to_ne_bytes()[..], &[op.1, op.2], &op.3.to_ne_bytes()].concat()
        };
        self.0.iter().flat_map(bytes).collect()
    }
}

/// Compiles a binary search for the system call number over the sorted `rules`. The kernel
/// evaluates a new filter for every number, so a linear chain would slow down each spawn.
fn compile_binary_search(rules: &[(c_long, Rule)]) -> Vec<Instruction> {
    let mut program = Vec::new();
    if rules.len() > 16 {
        let (low, high) = rules.split_at(rules.len() / 2);
        let lower = compile_binary_search(low);
        program.extend([
            Instruction(IF_AT_LEAST, 0, 1, high[0].0 as u32),
            Instruction(JUMP, 0, 0, lower.len() as u32),
        ]);
        return [program, lower, compile_binary_search(high)].concat();
    }
    for (call, Rule(rule)) in rules {
        program.push(Instruction(IF_EQUAL, 0, rule.len() as u8, *call as u32));
        program.extend(rule);
    }
    program.push(Instruction(RETURN, 0, 0, ALLOW));
    program
}

/// Returns a memfd that contains `bytes`, positioned at offset 0.
pub fn create_memory_file(bytes: &[u8]) -> io::Result<File> {
    // SAFETY: the name is a C string, 1 is `MFD_CLOEXEC`, and nothing else owns the descriptor.
    let mut file = unsafe {
        File::from_raw_fd(check_errno(syscall(
            syscall_numbers::MEMFD_CREATE,
            c"heddle".as_ptr(),
            1,
        ))? as c_int)
    };
    file.write_all(bytes).and_then(|()| file.rewind()).map(|()| file)
}
