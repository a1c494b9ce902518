//! The directories and environment variables of one test.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::RwLock;

use serde_json::Value;

use super::TestCommand;

pub const HEDDLE: &str = env!("CARGO_BIN_EXE_heddle");

/// Locked exclusively to write an executable, and shared to spawn. A concurrent fork would inherit
/// the open file, and the kernel refuses to execute a file that is open for writing.
pub static FORK_LOCK: RwLock<()> = RwLock::new(());

/// An empty working directory, home, TMPDIR and library, which are removed on drop.
pub struct TestEnvironment {
    root: PathBuf,
    pub work_directory: PathBuf,
    pub home: PathBuf,
    pub temp_directory: PathBuf,
    pub library: PathBuf,
    variables: Vec<(String, String)>,
}

impl TestEnvironment {
    pub fn new() -> Self {
        let name = format!("heddle-test-{}", &heddle::base::time::generate_uuid()[..8]);
        let root = std::env::temp_dir().canonicalize().unwrap().join(name);
        let [work_directory, home, temp_directory, library] =
            ["work", "home", "tmp", "library"].map(|n| root.join(n));
        [&work_directory, &home, &temp_directory, &library]
            .iter()
            .for_each(|path| fs::create_dir_all(path).unwrap());
        Self { root, work_directory, home, temp_directory, library, variables: Vec::new() }
    }

    /// Sets an environment variable for every command of this test.
    pub fn env(mut self, name: &str, value: impl ToString) -> Self {
        self.variables.push((name.into(), value.to_string()));
        self
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.work_directory.join(name)
    }

    /// Writes a file, and creates its parent directories.
    pub fn write_file(&self, name: impl AsRef<Path>, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    pub fn write_json(&self, name: impl AsRef<Path>, value: &Value) -> PathBuf {
        self.write_file(name, format!("{value:#}\n"))
    }

    pub fn write_executable(&self, name: impl AsRef<Path>, content: impl AsRef<[u8]>) -> PathBuf {
        let _exclusive = FORK_LOCK.write().unwrap();
        let path = self.write_file(name, content);
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        path
    }

    /// Writes `tools/NAME.sh`. The script `cat` returns its input.
    pub fn write_tool(&self, name: &str, script: &str) -> PathBuf {
        self.write_executable(format!("tools/{name}.sh"), format!("#!/bin/sh\n{script}\n"))
    }

    #[track_caller]
    pub fn read_file(&self, name: impl AsRef<Path>) -> String {
        let path = self.path(name);
        fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
    }

    pub fn exists(&self, name: impl AsRef<Path>) -> bool {
        self.path(name).symlink_metadata().is_ok()
    }

    /// Returns the sorted names of the entries of `directory`.
    pub fn list_directory(&self, directory: impl AsRef<Path>) -> Vec<String> {
        let entries = fs::read_dir(self.path(directory)).unwrap();
        let mut names: Vec<String> =
            entries.map(|entry| entry.unwrap().file_name().to_string_lossy().into()).collect();
        names.sort();
        names
    }

    /// Returns a heddle command with `arguments`, split at whitespace.
    pub fn heddle_command(&self, arguments: &str) -> TestCommand {
        self.program_command(HEDDLE).args(arguments)
    }

    /// Writes `flow.json` and returns the command that runs it, with `tools/` if that exists.
    pub fn flow_command(&self, flow: &Value) -> TestCommand {
        self.write_json("flow.json", flow);
        let command = self.heddle_command("run flow.json");
        if self.exists("tools") { command.args("--tools-dir tools") } else { command }
    }

    /// Returns a command for `program` in the working directory, with only this test's variables.
    pub fn program_command(&self, program: impl AsRef<Path>) -> TestCommand {
        let mut command = Command::new(program.as_ref());
        command
            .current_dir(&self.work_directory)
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap());
        command.env("HOME", &self.home).env("TMPDIR", &self.temp_directory);
        // These two keep every default URL on this machine.
        command.env("HEDDLE_LIBRARY", &self.library).env("OPENAI_BASE_URL", "unset://no-model");
        command.envs(self.variables.iter().cloned());
        TestCommand::new(command)
    }
}

impl Drop for TestEnvironment {
    fn drop(&mut self) {
        if fs::remove_dir_all(&self.root).is_err() {
            // A test may have removed permissions.
            let _ = Command::new("chmod").args(["-R", "u+rwx"]).arg(&self.root).output();
            let _ = fs::remove_dir_all(&self.root);
        }
    }
}

/// Returns whether the test must be skipped because `program` is not on PATH.
/// Panics instead under `CI=true`, where no test may be skipped.
#[track_caller]
pub fn is_program_missing(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap();
    let is_missing =
        !std::env::split_paths(&path).any(|directory| directory.join(program).is_file());
    if is_missing {
        assert!(!is_ci(), "{program} is not installed, and CI=true forbids skipping a test");
        eprintln!("skipped: {program} is not installed");
    }
    is_missing
}

/// Returns whether the tests run under `CI=true`.
pub fn is_ci() -> bool {
    std::env::var_os("CI").is_some_and(|value| value == "true")
}
