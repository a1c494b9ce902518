//! The `landlock` backend, for machines without user namespaces. Landlock restricts paths; a seccomp
//! filter and its supervisor restrict the rest.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::{Arc, Mutex};

use super::layout::get_access;
use super::seccomp_supervisor::SeccompSupervisor;
use crate::base::error::{Context, Error, Result};
use crate::platform::sandbox::grants::DEVICES;
use crate::platform::sandbox::private_files::{PrivatePath, PrivatePaths};
use crate::platform::sandbox::{Backend, SandboxInstance};
use crate::sys::child::{ChildHandle, SpawnError, SpawnOptions};
use crate::sys::isolation::landlock::{Abi, Ruleset};
use crate::sys::isolation::mounts::Access;
use crate::sys::isolation::seccomp_filter::{SeccompFilter, SocketPolicy};
use crate::sys::isolation::seccomp_notify::NotifyListener;
use crate::sys::isolation::{self, IsolationConfig};

#[derive(Debug)]
pub struct Landlock {
    abi: Abi,
    filter: SeccompFilter,
    deny_net: bool,
    /// The layer that denies private files, and the list that it was built from.
    private_file_layer: Mutex<Option<(PrivatePaths, Arc<Ruleset>)>>,
}

impl Landlock {
    pub fn new(deny_net: bool) -> Result<Self> {
        let abi = Abi::query_kernel().context(|| "the kernel offers no Landlock")?;
        super::check_proc()?;
        // The supervisor reads path arguments from the caller's memory, which Yama can forbid.
        let yama =
            std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
        if yama.trim() == "3" || yama.trim() == "2" && isolation::get_effective_ids().0 != 0 {
            return Err(Error::new("it needs kernel.yama.ptrace_scope to be 0 or 1"));
        }
        Ok(Self::from_abi(abi, deny_net))
    }

    fn from_abi(abi: Abi, deny_net: bool) -> Self {
        let sockets = if deny_net { SocketPolicy::None } else { SocketPolicy::Network };
        Self {
            abi,
            filter: SeccompFilter::for_landlock(abi, sockets),
            deny_net,
            private_file_layer: Mutex::default(),
        }
    }

    fn build_ruleset(&self, instance: &SandboxInstance) -> io::Result<Ruleset> {
        let ruleset = Ruleset::deny_all(self.abi, self.deny_net)?;
        let allow_if_exists = |path: &Path, access, is_directory| match ruleset.allow_path(
            path,
            access,
            is_directory,
        ) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            result => result,
        };
        for (path, grant) in &instance.grants().paths {
            allow_if_exists(path, get_access(*grant), grant.is_directory)?;
        }
        // In a container, /dev/ptmx is usually a symlink to /dev/pts/ptmx.
        for device in DEVICES.into_iter().chain(["/dev/ptmx", "/dev/pts/ptmx"]) {
            allow_if_exists(device.as_ref(), Access::Device, false)?;
        }
        allow_if_exists("/proc".as_ref(), Access::Read, true)?;
        Ok(ruleset)
    }

    /// Returns a layer that allows reading every file except `private_paths`. Landlock has no deny
    /// rules, so it needs hundreds of rules and is cached.
    fn get_private_file_layer(&self, private_paths: &PrivatePaths) -> io::Result<Arc<Ruleset>> {
        let mut cache = crate::lock(&self.private_file_layer);
        if let Some((_, layer)) =
            cache.as_ref().filter(|(paths, _)| Arc::ptr_eq(paths, private_paths))
        {
            return Ok(layer.clone());
        }
        let layer = Arc::new(Ruleset::deny_file_reads(self.abi)?);
        allow_except(&layer, "/".as_ref(), true, private_paths);
        *cache = Some((private_paths.clone(), layer.clone()));
        Ok(layer)
    }
}

/// Allows everything beneath `path` except `private_paths`. An entry that cannot be added stays denied.
fn allow_except(layer: &Ruleset, path: &Path, is_directory: bool, private_paths: &[PrivatePath]) {
    match private_paths.iter().find(|private| private.path.starts_with(path)) {
        None => _ = layer.allow_path(path, Access::Write, is_directory),
        Some(private) if private.path == path => {}
        Some(_) => {
            for entry in path.read_dir().into_iter().flatten().flatten() {
                if let Ok(file_type) = entry.file_type()
                    && !file_type.is_symlink()
                {
                    allow_except(layer, &entry.path(), file_type.is_dir(), private_paths);
                }
            }
        }
    }
}

impl Backend for Landlock {
    fn is_built_in(&self) -> bool {
        true
    }

    fn spawn_child(
        &self,
        instance: &SandboxInstance,
        options: SpawnOptions,
    ) -> Result<ChildHandle, SpawnError> {
        let to_spawn_error = |error| SpawnError::Setup("create the Landlock rules".into(), error);
        let ruleset = self.build_ruleset(instance).map_err(to_spawn_error)?;
        let layer = self.get_private_file_layer(&instance.private_paths).map_err(to_spawn_error)?;
        let config = IsolationConfig {
            // Each layer copies the rules of those before it, so the large one comes last.
            rulesets: vec![&ruleset, &layer],
            filter: Some(&self.filter),
            ..IsolationConfig::default()
        };
        let (handle, listener) = config.spawn_isolated(options)?;
        if let Some(listener) = listener {
            SeccompSupervisor::new(NotifyListener(listener), instance, handle.id())
                .spawn_thread()?;
        }
        Ok(handle)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::platform::fs::TempDir;
    use crate::platform::sandbox::{Confinement, Sandbox, SandboxPolicy};
    use crate::sys::child::ProcessGroupMode;
    use std::io::Read;
    use std::process::{Command, Stdio};

    const PYTHON: &str = "/usr/bin/python3";
    const PROBE: &str = "
import fcntl, os, subprocess, sys
protected_file, canary = sys.argv[1], int(sys.argv[2])
def succeeds(action, *args):
    try: action(*args)
    except OSError: return False
    return True
child, group = [subprocess.Popen(['/bin/sleep', '600'], start_new_session=True) for _ in 'ab']
open('own', 'w').write('long')
print([succeeds(os.truncate, protected_file, 0), succeeds(os.open, protected_file, os.O_TRUNC), succeeds(os.kill, canary, 0),
       succeeds(os.kill, os.getppid(), 0), succeeds(fcntl.fcntl, 1, fcntl.F_SETOWN, canary)],
      [succeeds(open, 'own', 'w'), succeeds(os.kill, child.pid, 15), succeeds(os.killpg, group.pid, 15)])";

    /// A newer kernel accepts an older ABI's rules, which exercises the filter and the supervisor.
    #[test]
    fn older_abis_deny_truncation_and_outside_signals() {
        let Ok(newest) = Abi::query_kernel() else {
            return eprintln!("skipped: the kernel lacks Landlock");
        };
        if !Path::new(PYTHON).exists() {
            assert!(std::env::var("CI").as_deref() != Ok("true"), "{PYTHON} is missing");
            return eprintln!("skipped: {PYTHON} is missing");
        }
        let (readable, workspace) = (TempDir::new("test").unwrap(), TempDir::new("test").unwrap());
        let protected_file = readable.path().join("protected_file");
        std::fs::write(&protected_file, "whole").unwrap();
        let mut canary = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        for version in 1..=newest.0.min(5) {
            let policy = SandboxPolicy {
                read_paths: vec![readable.path().into()],
                ..SandboxPolicy::default()
            };
            let backend = Box::new(Landlock::from_abi(Abi(version), false));
            let sandbox = Sandbox::from_backend("landlock", backend, &policy).unwrap();
            let instance = Confinement::for_tool(&sandbox, workspace.path(), Vec::new())
                .create_instance()
                .unwrap();
            let ((mut output, writer), mut stdout) = (io::pipe().unwrap(), String::new());
            let id = canary.id().to_string();
            let options = SpawnOptions {
                program: PYTHON.into(),
                args: vec!["-c".into(), PROBE.into(), protected_file.clone().into(), id.into()],
                env: Vec::new(),
                working_directory: Some(workspace.path().into()),
                fds: vec![None, Some(writer.into())],
                group_mode: ProcessGroupMode::NewSession,
            };
            let _handle = instance.spawn_child(options).unwrap();
            output.read_to_string(&mut stdout).unwrap();
            assert_eq!(
                stdout, "[False, False, False, False, False] [True, True, True]\n",
                "{version}"
            );
        }
        assert!(canary.wait().unwrap().success());
        assert_eq!(std::fs::read(protected_file).unwrap(), b"whole");
    }
}
