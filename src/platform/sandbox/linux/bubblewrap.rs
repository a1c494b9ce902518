//! The `bubblewrap` backend: the layout of `native`, built by `bwrap`.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use super::layout::{DEV_SYMLINKS, LayoutEntry, Restrictions, build_layout};
use crate::base::error::{Error, Result};
use crate::platform::sandbox::grants::DEVICES;
use crate::platform::sandbox::{Backend, ReadOnlyPath, SandboxInstance};
use crate::sys::child::{self, ChildHandle, SpawnError, SpawnOptions};
use crate::sys::isolation::mounts::{Access, SetupStep};
use crate::sys::isolation::seccomp_filter::create_memory_file;
use crate::sys::isolation::{self, IsolationConfig, NEW_MOUNTS, NEW_USER};

const BASE_ARGUMENTS: [&str; 6] = [
    "--unshare-user-try",
    "--unshare-pid",
    "--unshare-ipc",
    "--die-with-parent",
    "--cap-drop",
    "ALL",
];

#[derive(Debug)]
pub struct Bubblewrap {
    program: PathBuf,
    restrictions: Restrictions,
    deny_net: bool,
}

/// NUL-terminated arguments, the format of `bwrap --args`.
#[derive(Default)]
struct ArgumentBuffer(Vec<u8>);

impl ArgumentBuffer {
    fn add_option(&mut self, flag: &str, values: &[&dyn AsRef<OsStr>]) -> io::Result<()> {
        for argument in [flag.as_ref()].into_iter().chain(values.iter().map(|value| value.as_ref()))
        {
            // A NUL would terminate the argument, and the rest would be parsed as an option.
            if argument.as_encoded_bytes().contains(&0) {
                return Err(io::Error::other("a name or value contains a NUL byte"));
            }
            self.0.extend(argument.as_encoded_bytes().iter().chain(&[0]));
        }
        Ok(())
    }
}

impl Bubblewrap {
    pub fn new(deny_net: bool) -> Result<Self> {
        let program =
            child::find_program("bwrap").ok_or_else(|| Error::new("bwrap is not on PATH"))?;
        super::check_proc()?;
        Ok(Self { program, restrictions: Restrictions::new(deny_net)?, deny_net })
    }

    /// Returns all arguments except the command. The environment is passed with `--setenv`, because
    /// it must not affect `bwrap` itself.
    fn build_options(
        &self,
        instance: &SandboxInstance,
        options: &SpawnOptions,
    ) -> io::Result<ArgumentBuffer> {
        let mut arguments = ArgumentBuffer::default();
        for flag in BASE_ARGUMENTS.into_iter().chain(self.deny_net.then_some("--unshare-net")) {
            arguments.add_option(flag, &[])?;
        }
        // `--dev` is bwrap's only way to mount devpts. It also creates the devices and symlinks.
        let creates_dev = !instance.grants().allows_path("/dev".as_ref(), false);
        if creates_dev {
            arguments.add_option("--dev", &[&"/dev"])?;
        }
        let dev_paths = || DEVICES.into_iter().chain(DEV_SYMLINKS.map(|(path, _)| path));
        for (path, entry) in &build_layout(instance) {
            if creates_dev && dev_paths().any(|dev_path| path == dev_path) {
                continue;
            }
            match entry {
                LayoutEntry::Bind { access: Access::Read, .. } => {
                    arguments.add_option("--ro-bind", &[path, path])
                }
                LayoutEntry::Bind { is_directory: true, .. } => {
                    arguments.add_option("--bind", &[path, path])
                }
                LayoutEntry::Bind { .. } => arguments.add_option("--dev-bind", &[path, path]),
                LayoutEntry::Symlink(target) => arguments.add_option("--symlink", &[target, path]),
                LayoutEntry::Scratch => arguments.add_option("--tmpfs", &[path]),
                LayoutEntry::Devpts => Ok(()),
                LayoutEntry::Directory => arguments.add_option("--dir", &[path]),
                LayoutEntry::Proc => arguments
                    .add_option("--proc", &[path])
                    .and(arguments.add_option("--remount-ro", &[path])),
            }?;
        }
        for ReadOnlyPath { path, source, .. } in instance.read_only_paths() {
            // bwrap resolves the source on the host, where a symlink could point anywhere.
            if path.canonicalize()? != *path {
                return Err(io::Error::other(format!(
                    "{} was replaced with a symlink",
                    path.display()
                )));
            }
            arguments.add_option("--ro-bind", &[source.as_ref().unwrap_or(path), path])?;
        }
        for private in instance.private_paths.iter().filter(|private| private.path.exists()) {
            if private.is_directory {
                arguments.add_option("--tmpfs", &[&private.path])?;
                arguments.add_option("--remount-ro", &[&private.path])?;
            } else {
                // `--ro-bind` sets nodev, so opening the file fails with EACCES.
                arguments.add_option("--ro-bind", &[&"/dev/null", &private.path])?;
            }
        }
        if creates_dev {
            arguments.add_option("--remount-ro", &[&"/dev"])?;
        }
        arguments.add_option("--remount-ro", &[&"/"])?;
        arguments.add_option(
            "--chdir",
            &[&options.working_directory.as_deref().unwrap_or(Path::new("/"))],
        )?;
        options
            .env
            .iter()
            .try_for_each(|(name, value)| arguments.add_option("--setenv", &[name, value]))?;
        arguments.add_option("--seccomp", &[&(options.fds.len() + 1).to_string()])?;
        Ok(arguments)
    }
}

impl Backend for Bubblewrap {
    fn has_own_root(&self) -> bool {
        true
    }

    fn spawn_child(
        &self,
        instance: &SandboxInstance,
        mut options: SpawnOptions,
    ) -> Result<ChildHandle, SpawnError> {
        let arguments = self.build_options(instance, &options)?;
        let command = [
            "--args".into(),
            options.fds.len().to_string().into(),
            "--".into(),
            options.program.into(),
        ];
        for bytes in [arguments.0, self.restrictions.filter.to_bytes()] {
            options.fds.push(Some(create_memory_file(&bytes)?.into()));
        }
        let args = command.into_iter().chain(options.args).collect();
        let options = SpawnOptions {
            program: self.program.clone(),
            args,
            env: Vec::new(),
            working_directory: None,
            ..options
        };
        let mut config = IsolationConfig {
            // A ruleset sets no_new_privs, which disables a setuid bwrap.
            rulesets: self.restrictions.socket_scope.iter().filter(|_| !self.deny_net).collect(),
            ..IsolationConfig::default()
        };
        // Root owns the devices, and bwrap binds one read-only only if its source mount already is.
        if isolation::get_effective_ids().0 == 0 {
            (config.namespaces, config.steps) =
                (NEW_USER | NEW_MOUNTS, SetupStep::initialize_namespace());
            for device in DEVICES.map(Path::new).into_iter().filter(|device| device.exists()) {
                config.steps.push(SetupStep::bind_path(device, device, Access::Device)?);
            }
        }
        config.spawn_isolated(options).map(|(handle, _)| handle)
    }
}
