//! The sandbox: the user's policy as a list of grants, and the backends that enforce it.

mod confinement;
mod grants;
#[cfg(target_os = "linux")]
mod linux;
mod private_files;
#[cfg(any(target_os = "macos", test))]
mod seatbelt;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::base::environment;
use crate::base::error::{Error, Result};
use crate::base::setting::Setting;
use crate::sys::child::{ChildHandle, SpawnError, SpawnOptions};
use grants::Grants;
use private_files::PrivateFileScanner;

pub use confinement::{Confinement, ReadOnlyPath, SandboxInstance};
pub use grants::find_exposed_directory;

/// The backends that `auto` tries, in order.
const AUTO_BACKENDS: &[&str] =
    if cfg!(target_os = "macos") { &["seatbelt"] } else { &["native", "landlock", "bubblewrap"] };

/// The access that every confined process has in addition to the system directories.
#[derive(Clone, Debug, Default)]
pub struct SandboxPolicy {
    pub read_paths: Vec<PathBuf>,
    pub write_paths: Vec<PathBuf>,
    /// Read grants that the user did not name, such as the directories of tools. Unlike
    /// `read_paths`, they do not expose the private files beneath them.
    pub implicit_read_paths: Vec<PathBuf>,
    /// The environment variables to forward.
    pub allowed_variables: Vec<String>,
    pub deny_net: bool,
}

/// A mechanism that enforces grants.
trait Backend: std::fmt::Debug + Send + Sync {
    /// Returns whether each process gets its own root file system, with a private `/tmp`.
    fn has_own_root(&self) -> bool {
        false
    }

    /// Returns whether heddle executes the program directly, without a wrapper program.
    fn is_built_in(&self) -> bool {
        false
    }

    fn spawn_child(
        &self,
        instance: &SandboxInstance,
        options: SpawnOptions,
    ) -> Result<ChildHandle, SpawnError>;
}

fn create_backend(name: &str, deny_net: bool) -> Result<Box<dyn Backend>> {
    Ok(match name {
        #[cfg(target_os = "linux")]
        "native" => Box::new(linux::Native::new(deny_net)?),
        #[cfg(target_os = "linux")]
        "landlock" => Box::new(linux::Landlock::new(deny_net)?),
        #[cfg(target_os = "linux")]
        "bubblewrap" => Box::new(linux::Bubblewrap::new(deny_net)?),
        #[cfg(target_os = "macos")]
        "seatbelt" => Box::new(seatbelt::Seatbelt { deny_net }),
        _ => return Err(Error::new(format!("it is not available on {}", std::env::consts::OS))),
    })
}

/// A policy and a backend that can enforce it on this machine.
#[derive(Debug)]
pub struct Sandbox {
    name: String,
    backend: Box<dyn Backend>,
    grants: Grants,
    private_files: PrivateFileScanner,
    policy: SandboxPolicy,
}

impl Sandbox {
    /// Probes `backend_name` or, if it is `None`, each default backend in order. Returns the first
    /// that works and the failures of those before it. Fails if none works.
    pub fn new(
        policy: SandboxPolicy,
        backend_name: Option<&str>,
    ) -> Result<(Arc<Self>, Vec<String>)> {
        let mut reasons = Vec::new();
        for name in backend_name.as_ref().map_or(AUTO_BACKENDS, std::slice::from_ref) {
            match create_backend(name, policy.deny_net)
                .and_then(|backend| Self::from_backend(name, backend, &policy))
            {
                Ok(sandbox) => return Ok((sandbox, reasons)),
                Err(error) => reasons.push(format!("{name}: {error}")),
            }
        }
        let error = Error::new(format!(
            "{} cannot confine tools on this machine: {}",
            Setting::Safe,
            reasons.join("; ")
        ));
        Err(error.with_hint(match backend_name {
            Some(_) => format!("omit {} to try every backend", Setting::Sandbox),
            None => {
                "allow user namespaces, or use Linux 5.13 or later with Landlock enabled".into()
            }
        }))
    }

    fn from_backend(
        name: &str,
        backend: Box<dyn Backend>,
        policy: &SandboxPolicy,
    ) -> Result<Arc<Self>> {
        let mut grants = Grants::for_system();
        policy.write_paths.iter().for_each(|path| grants.add_path(path, true));
        for path in policy.read_paths.iter().chain(&policy.implicit_read_paths) {
            grants.add_path(path, false);
        }
        let private_files = PrivateFileScanner::new(policy);
        let sandbox = Arc::new(Self {
            name: name.into(),
            backend,
            grants,
            private_files,
            policy: policy.clone(),
        });
        // The first scan overlaps the probe and the rest of start-up; a call waits for its lock.
        let scanned_sandbox = sandbox.clone();
        let _ = std::thread::Builder::new()
            .spawn(move || drop(scanned_sandbox.private_files.list_paths(&[])));
        Confinement::new(&sandbox).allocate_resources()?.probe_backend()?;
        Ok(sandbox)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns whether read-only workspace files are protected by clearing their write bits.
    pub fn needs_write_bits_dropped(&self) -> bool {
        self.name == "landlock"
    }

    /// Returns whether the backend has a mount namespace, and so honours [`ReadOnlyPath::source`].
    pub fn supports_bind_mounts(&self) -> bool {
        self.backend.has_own_root()
    }

    /// Returns whether a write grant contains the canonical `path` or is inside it. A tool can
    /// modify such a path or replace it with a symlink, so it must not be a bind source.
    pub fn overlaps_writable_grant(&self, path: &Path) -> bool {
        let mut writable_grants = self.grants.paths.iter().filter(|(_, grant)| grant.writable);
        writable_grants.any(|(granted, _)| path.starts_with(granted) || granted.starts_with(path))
    }

    /// Fails unless heddle can connect to a loopback port that a confined process listens on.
    pub fn check_confined_ports_reachable(&self) -> Result<()> {
        if !self.policy.deny_net || self.name == "native" {
            return Ok(());
        }
        let (name, deny_net) = (&self.name, Setting::DenyNet);
        Err(Error::new(format!("the {name} backend cannot run a service under {deny_net}"))
            .with_hint(format!(
                "use {} native, which needs user namespaces, or omit {deny_net}",
                Setting::Sandbox
            )))
    }

    /// Returns whether confined processes can read `path`.
    pub fn can_read(&self, path: &Path) -> bool {
        let directory = path.parent().and_then(|directory| directory.canonicalize().ok());
        [directory, path.canonicalize().ok()].iter().all(|real_path| {
            real_path.as_ref().is_some_and(|real_path| self.grants.allows_path(real_path, false))
        }) || self.policy.read_paths.iter().any(|granted_path| granted_path == path)
    }

    /// Returns the program that a confined process finds for `name` on its `PATH`.
    pub fn find_program(&self, name: &str) -> Option<PathBuf> {
        let forwarded_path =
            crate::base::environment::get_raw_variable("PATH").filter(|_| self.allows_env("PATH"));
        let search_path = forwarded_path.unwrap_or_else(|| super::process::CONFINED_PATH.into());
        let mut candidates =
            std::env::split_paths(&search_path).map(|directory| directory.join(name));
        candidates.find(|path| super::process::is_executable(path) && self.can_read(path))
    }

    /// Returns the program `name` on heddle's `PATH` if confined processes can read it, or else
    /// the one on theirs.
    pub fn find_server_program(&self, name: &str) -> Option<PathBuf> {
        let host_program = super::process::find_program(name).filter(|path| self.can_read(path));
        host_program.or_else(|| self.find_program(name))
    }

    pub fn denies_net(&self) -> bool {
        self.policy.deny_net
    }

    pub fn allows_env(&self, name: &str) -> bool {
        self.policy.allowed_variables.iter().any(|allowed| allowed == name)
    }

    /// Returns the allowed environment variables that are set.
    pub fn get_forwarded_variables(&self) -> Vec<(OsString, OsString)> {
        let allowed = |name: &OsString| name.to_str().is_some_and(|name| self.allows_env(name));
        environment::list_variables().into_iter().filter(|(name, _)| allowed(name)).collect()
    }
}

/// Spawns an unconfined child under a reaper, which kills all its descendants when it ends. Where
/// reapers cannot work, only its process group is killed.
pub fn spawn_with_reaper(options: SpawnOptions) -> Result<ChildHandle, SpawnError> {
    #[cfg(target_os = "linux")]
    if linux::check_proc().is_ok() {
        let options =
            SpawnOptions { group_mode: crate::sys::child::ProcessGroupMode::NewSession, ..options };
        return Ok(crate::sys::isolation::IsolationConfig::default().spawn_isolated(options)?.0);
    }
    crate::sys::child::spawn_child(options)
}
