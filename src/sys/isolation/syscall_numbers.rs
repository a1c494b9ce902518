//! System call numbers, from `asm/unistd_64.h` (x86-64) and `asm-generic/unistd.h` (aarch64).

use std::ffi::c_long;

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
compile_error!("heddle knows the system calls of x86-64 and aarch64 only");

/// A system call that this architecture does not have.
pub const ABSENT: c_long = -1;

const fn select_by_arch(x86_64: c_long, aarch64: c_long) -> c_long {
    if cfg!(target_arch = "x86_64") { x86_64 } else { aarch64 }
}

/// `AUDIT_ARCH_X86_64` or `AUDIT_ARCH_AARCH64`.
pub const ARCHITECTURE: u32 = select_by_arch(0xc000_003e, 0xc000_00b7) as u32;
/// The highest system call that the filters account for: `file_setattr`, from Linux 6.17.
pub const LAST_KNOWN: c_long = 469;

pub const CAPGET: c_long = select_by_arch(125, 90);
pub const CAPSET: c_long = select_by_arch(126, 91);
pub const CLONE: c_long = select_by_arch(56, 220);
pub const CLONE3: c_long = 435;
pub const FCNTL: c_long = select_by_arch(72, 25);
pub const IOCTL: c_long = select_by_arch(16, 29);
pub const LANDLOCK_CREATE_RULESET: c_long = 444;
pub const LANDLOCK_ADD_RULE: c_long = 445;
pub const LANDLOCK_RESTRICT_SELF: c_long = 446;
pub const MEMFD_CREATE: c_long = select_by_arch(319, 279);
pub const MKNODAT: c_long = select_by_arch(259, 33);
pub const MOUNT_SETATTR: c_long = 442;
pub const OPEN: c_long = select_by_arch(2, ABSENT);
pub const OPENAT: c_long = select_by_arch(257, 56);
pub const OPENAT2: c_long = 437;
pub const PIVOT_ROOT: c_long = select_by_arch(155, 41);
pub const SECCOMP: c_long = select_by_arch(317, 277);
pub const SOCKET: c_long = select_by_arch(41, 198);
pub const SOCKETPAIR: c_long = select_by_arch(53, 199);
pub const TRUNCATE: c_long = select_by_arch(76, 45);
pub const UNSHARE: c_long = select_by_arch(272, 97);

pub const CHMOD: c_long = select_by_arch(90, ABSENT);
pub const FCHMOD: c_long = select_by_arch(91, 52);
pub const FCHMODAT: c_long = select_by_arch(268, 53);
pub const FCHMODAT2: c_long = 452;
pub const UTIME: c_long = select_by_arch(132, ABSENT);
pub const UTIMES: c_long = select_by_arch(235, ABSENT);
pub const FUTIMESAT: c_long = select_by_arch(261, ABSENT);
pub const UTIMENSAT: c_long = select_by_arch(280, 88);

pub const KILL: c_long = select_by_arch(62, 129);
pub const PIDFD_SEND_SIGNAL: c_long = 424;
/// `kill`, `tkill`, `tgkill`, `rt_sigqueueinfo` and `rt_tgsigqueueinfo`: each takes an id first.
pub const SIGNALS: &[c_long] = &[
    KILL,
    select_by_arch(200, 130),
    select_by_arch(234, 131),
    select_by_arch(129, 138),
    select_by_arch(297, 240),
];

pub const SETPRIORITY: c_long = select_by_arch(141, 140);
pub const IOPRIO_SET: c_long = select_by_arch(251, 30);
/// `prlimit64`, and `sched_set` with `param`, `scheduler`, `affinity` and `attr`.
pub const LIMITS_AND_SCHEDULING: &[c_long] = &[
    select_by_arch(302, 261),
    select_by_arch(142, 118),
    select_by_arch(144, 119),
    select_by_arch(203, 122),
    select_by_arch(314, 274),
];

/// `io_uring_setup`, `_enter` and `_register`, whose operations bypass seccomp.
pub const IO_URING: &[c_long] = &[425, 426, 427];
/// `add_key`, `request_key`, `keyctl` and `bpf`.
pub const KEYRINGS_AND_BPF: &[c_long] = &[
    select_by_arch(248, 217),
    select_by_arch(249, 218),
    select_by_arch(250, 219),
    select_by_arch(321, 280),
];
/// `chown`, `fchown`, `lchown`, `fchownat`, `file_setattr` and `setns`.
pub const OWNERS_AND_NAMESPACES: &[c_long] = &[
    select_by_arch(92, ABSENT),
    select_by_arch(93, 55),
    select_by_arch(94, ABSENT),
    select_by_arch(260, 54),
    469,
    select_by_arch(308, 268),
];
/// Each with its `l`, `f` and `at` forms.
#[rustfmt::skip]
pub const XATTRS: &[c_long] = &[
    select_by_arch(188, 5), select_by_arch(189, 6), select_by_arch(190, 7), 463,    // setxattr
    select_by_arch(191, 8), select_by_arch(192, 9), select_by_arch(193, 10), 464,   // getxattr
    select_by_arch(194, 11), select_by_arch(195, 12), select_by_arch(196, 13), 465, // listxattr
    select_by_arch(197, 14), select_by_arch(198, 15), select_by_arch(199, 16), 466, // removexattr
];
#[rustfmt::skip]
pub const SHARED_IPC: &[c_long] = &[
    select_by_arch(29, 194), select_by_arch(30, 196), select_by_arch(31, 195),               // shmget, shmat, shmctl
    select_by_arch(64, 190), select_by_arch(65, 193), select_by_arch(66, 191), select_by_arch(220, 192), // semget, semop, semctl, semtimedop
    select_by_arch(68, 186), select_by_arch(69, 189), select_by_arch(70, 188), select_by_arch(71, 187),  // msgget, msgsnd, msgrcv, msgctl
    select_by_arch(240, 180), select_by_arch(241, 181),                          // mq_open, mq_unlink
];
