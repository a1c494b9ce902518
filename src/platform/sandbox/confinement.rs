//! The sandbox's rules for one process, and the resources that the process holds while it runs.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Sandbox;
use super::grants::{self, Grant, Grants};
use super::private_files::PrivatePaths;
use crate::base::error::{Context, Error, Result};
use crate::base::text;
use crate::platform::fs::TempDir;
use crate::sys::child::{self, ChildHandle, ProcessGroupMode, SpawnError, SpawnOptions};

const WRITABLE_DIRECTORY: Grant = Grant { writable: true, is_directory: true };

/// A workspace entry that a confined process must not modify.
#[derive(Clone, Debug)]
pub struct ReadOnlyPath {
    pub path: PathBuf,
    /// A canonical host path to bind over the placeholder at `path`, or `None` if the content is
    /// at `path`. Requires [`Sandbox::supports_bind_mounts`].
    pub source: Option<PathBuf>,
    /// The device and inode of each entry, for a backend that relies on cleared write bits.
    pub inodes: Arc<[(u64, u64)]>,
}

/// The rules for one confined process.
#[derive(Clone, Debug)]
pub struct Confinement {
    sandbox: Arc<Sandbox>,
    pub(super) grants: Grants,
    pub(super) read_only_paths: Vec<ReadOnlyPath>,
    /// The paths granted to this process alone, which stay reachable inside private directories.
    pub(super) own_paths: Vec<PathBuf>,
    /// Whether the process gets its own `HOME` and `TMPDIR`.
    has_private_home: bool,
}

impl Confinement {
    pub(super) fn new(sandbox: &Arc<Sandbox>) -> Self {
        Self {
            sandbox: sandbox.clone(),
            grants: sandbox.grants.clone(),
            read_only_paths: Vec::new(),
            own_paths: Vec::new(),
            has_private_home: false,
        }
    }

    /// Returns the rules for a plugin, which can read `directory` and the installation of `program`.
    pub fn for_plugin(sandbox: &Arc<Sandbox>, directory: &Path, program: &Path) -> Self {
        let mut confinement = Self::new(sandbox);
        confinement.grants.add_path(directory, false);
        // A manifest can name any file as its program; only an executable grants its installation.
        if child::is_executable(program)
            && !program.canonicalize().is_ok_and(|path| path.starts_with(directory))
        {
            for path in grants::get_installation_paths(program) {
                confinement.grants.add_path(&path, false);
                confinement.own_paths.extend(path.canonicalize());
            }
        }
        confinement
    }

    /// Returns the rules for a tool or an MCP server, which can write to `workspace` except for
    /// `read_only_paths`.
    pub fn for_tool(
        sandbox: &Arc<Sandbox>,
        workspace: &Path,
        read_only_paths: Vec<ReadOnlyPath>,
    ) -> Self {
        Self { read_only_paths, ..Self::new(sandbox) }.with_workspace(workspace)
    }

    /// Grants write access to the canonical directory `workspace`, and a private home directory.
    pub fn with_workspace(mut self, workspace: &Path) -> Self {
        self.has_private_home = true;
        self.allow_writing(workspace);
        self
    }

    fn allow_writing(&mut self, directory: &Path) {
        self.grants.add_canonical_path(directory.into(), WRITABLE_DIRECTORY);
        self.own_paths.push(directory.into());
    }

    /// Allocates the resources of one process. Fails if a bind source is writable by the process,
    /// which could replace it with a symlink, or if the temporary directory cannot be created.
    pub fn create_instance(self) -> Result<SandboxInstance> {
        let mut instance = self.allocate_resources()?;
        let Self { sandbox, own_paths, .. } = &instance.confinement;
        instance.private_paths = sandbox.private_files.list_paths(own_paths);
        Ok(instance)
    }

    /// Like [`Self::create_instance`], but without denying private files.
    pub(super) fn allocate_resources(mut self) -> Result<SandboxInstance> {
        for source in self.read_only_paths.iter().filter_map(|entry| entry.source.as_ref()) {
            if self.grants.allows_path(source, true) {
                let source = source.display();
                return Err(Error::new(format!("cannot bind {source}: tools can write to it")));
            }
        }
        let mut temp_directory = None;
        let scratch_directory = if self.sandbox.backend.has_own_root() {
            let home = Path::new("/tmp/home");
            let overlaps_home = |path: &PathBuf| path.starts_with(home) || home.starts_with(path);
            let Grants { paths, symlinks } = &self.grants;
            let is_granted = paths.keys().chain(symlinks.keys()).any(overlaps_home);
            Some(PathBuf::from(if is_granted { "/.tmp" } else { "/tmp" }))
        } else if self.has_private_home {
            let path = temp_directory.insert(TempDir::new("call")?).path();
            std::fs::create_dir(path.join("home")).context(|| path.display())?;
            self.allow_writing(path);
            Some(path.into())
        } else {
            None
        };
        Ok(SandboxInstance {
            private_paths: PrivatePaths::default(),
            confinement: self,
            scratch_directory,
            _temp_directory: temp_directory,
        })
    }
}

/// The rules and resources of one confined process.
#[derive(Debug)]
pub struct SandboxInstance {
    pub(super) confinement: Confinement,
    /// The paths inside the grants that the process must not read.
    pub(super) private_paths: PrivatePaths,
    /// The directory for temporary files, which contains `home`.
    pub(super) scratch_directory: Option<PathBuf>,
    _temp_directory: Option<TempDir>,
}

impl SandboxInstance {
    pub(super) fn grants(&self) -> &Grants {
        &self.confinement.grants
    }

    pub(super) fn read_only_paths(&self) -> &[ReadOnlyPath] {
        &self.confinement.read_only_paths
    }

    /// Spawns the confined process in a new session.
    pub fn spawn_child(&self, mut options: SpawnOptions) -> Result<ChildHandle, SpawnError> {
        if let Some(scratch) = &self.scratch_directory
            && self.confinement.has_private_home
        {
            for (name, path) in [("HOME", scratch.join("home")), ("TMPDIR", scratch.clone())] {
                if options.env.iter().all(|(existing_name, _)| existing_name != name) {
                    options.env.push((name.into(), path.into()));
                }
            }
        }
        options.group_mode = ProcessGroupMode::NewSession;
        self.confinement.sandbox.backend.spawn_child(self, options)
    }

    /// Fails unless the backend can confine a trivial process. A built-in backend has finished its
    /// setup when `execve` is reached, so it is given a program that cannot be executed.
    pub(super) fn probe_backend(&self) -> Result<()> {
        let is_built_in = self.confinement.sandbox.backend.is_built_in();
        let (mut stderr_reader, stderr_writer) = io::pipe()?;
        let options = SpawnOptions {
            program: if is_built_in { "/" } else { "/bin/sh" }.into(),
            args: vec!["-c".into(), ":".into()],
            env: Vec::new(),
            working_directory: Some("/".into()),
            fds: vec![None, None, Some(stderr_writer.into())],
            group_mode: ProcessGroupMode::NewSession,
        };
        let handle = match self.spawn_child(options) {
            Ok(handle) => handle,
            Err(SpawnError::Exec(_)) if is_built_in => return Ok(()),
            Err(SpawnError::Exec(error)) => return Err(error).context(|| "cannot execute it"),
            Err(SpawnError::Setup(step, error)) => {
                return Err(error).context(|| format!("failed to {step}"));
            }
        };
        let mut stderr = String::new();
        let read_result = stderr_reader.read_to_string(&mut stderr);
        if handle.wait_for_exit().success() {
            return Ok(());
        }
        read_result?;
        let excerpt = text::truncate(stderr.trim(), text::MAX_EXCERPT_BYTES);
        Err(Error::new(format!("the probe process failed: {excerpt}")))
    }
}
