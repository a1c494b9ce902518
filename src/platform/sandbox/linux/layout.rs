//! The root file system layout and the restrictions that `native` and `bubblewrap` share.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use crate::platform::sandbox::SandboxInstance;
use crate::platform::sandbox::grants::{DEVICES, Grant};
use crate::sys::isolation::landlock::{Abi, Ruleset};
use crate::sys::isolation::mounts::Access;
use crate::sys::isolation::seccomp_filter::{SeccompFilter, SocketPolicy};

pub const DEV_SYMLINKS: [(&str, &str); 5] = [
    ("/dev/ptmx", "pts/ptmx"),
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
];

pub enum LayoutEntry<'a> {
    /// A bind mount of the same path on the host.
    Bind {
        access: Access,
        is_directory: bool,
    },
    Symlink(&'a Path),
    /// An empty, private, writable directory.
    Scratch,
    Directory,
    Proc,
    /// A private instance of devpts.
    Devpts,
}

pub fn get_access(grant: Grant) -> Access {
    if grant.writable { Access::Write } else { Access::Read }
}

/// Returns the entries of the new root, parents first, without read-only and private paths.
pub fn build_layout(instance: &SandboxInstance) -> BTreeMap<PathBuf, LayoutEntry<'_>> {
    let grants = instance.grants();
    let dev_symlinks = DEV_SYMLINKS.iter().map(|(path, target)| (path.as_ref(), target.as_ref()));
    let symlinks =
        grants.symlinks.iter().map(|(path, target)| (&**path, &**target)).chain(dev_symlinks);
    let mut entries = BTreeMap::from([("/proc".into(), LayoutEntry::Proc)]);
    for (path, target) in symlinks.filter(|(path, _)| !grants.allows_path(path, false)) {
        entries.insert(path.into(), LayoutEntry::Symlink(target));
    }
    if !grants.allows_path("/dev/shm".as_ref(), true) {
        entries.insert("/dev/shm".into(), LayoutEntry::Scratch);
    }
    if !grants.allows_path("/dev/pts".as_ref(), false) {
        entries.insert("/dev/pts".into(), LayoutEntry::Devpts);
    }
    if let Some(scratch) = &instance.scratch_directory {
        entries.extend([
            (scratch.clone(), LayoutEntry::Scratch),
            (scratch.join("home"), LayoutEntry::Directory),
        ]);
    }
    for (path, grant) in &grants.paths {
        entries.insert(
            path.clone(),
            LayoutEntry::Bind { access: get_access(*grant), is_directory: grant.is_directory },
        );
    }
    for device in DEVICES.map(Path::new).into_iter().filter(|device| device.exists()) {
        entries.insert(
            device.into(),
            LayoutEntry::Bind { access: Access::Device, is_directory: false },
        );
    }
    entries
}

/// The seccomp filter and, where it is supported, the Landlock socket scope.
#[derive(Debug)]
pub struct Restrictions {
    pub filter: SeccompFilter,
    pub socket_scope: Option<Ruleset>,
}

impl Restrictions {
    /// Abstract sockets belong to the network namespace. If that is the host's, Landlock scopes
    /// them or, before ABI 6, the filter denies all Unix sockets. The Landlock domain is also a
    /// second barrier, after capabilities, against tracing the reaper.
    pub fn new(deny_net: bool) -> io::Result<Self> {
        let scoped = Abi::query_kernel().is_ok_and(Abi::has_scopes);
        let sockets =
            if deny_net || scoped { SocketPolicy::NetworkAndUnix } else { SocketPolicy::Network };
        let socket_scope = scoped.then(Ruleset::scope_abstract_sockets).transpose()?;
        Ok(Self { filter: SeccompFilter::for_namespaces(sockets), socket_scope })
    }
}
