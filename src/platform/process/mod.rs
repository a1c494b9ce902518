//! Child processes: the only module that spawns, feeds, times out and reaps them.

mod diagnose;
mod pump;

use std::ffi::OsString;
use std::io::{self, BufRead, PipeReader, PipeWriter};
use std::net::{Ipv4Addr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::base::cancel::CancellationToken;
use crate::base::environment;
use crate::base::error::{Error, Result};
use crate::platform::sandbox::{self, Confinement, Sandbox, SandboxInstance};
use crate::sys::child::{self, ChildHandle, ProcessGroupMode, SpawnError, SpawnOptions};
use crate::sys::poll::{self, PollFd};
use crate::sys::signal::{self, SignalDeferral};

pub use crate::sys::child::{find_program, is_executable};
pub use diagnose::{describe_exit_status, get_start_hint, parse_shebang};
pub use pump::{Output, TailBuffer};

/// The time between SIGTERM and SIGKILL when a child is terminated.
const TERMINATION_GRACE_PERIOD: Duration = Duration::from_millis(500);

/// The `PATH` of a confined child, unless the user's is forwarded.
pub const CONFINED_PATH: &str = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin";
const ALWAYS_FORWARDED_VARIABLES: [&str; 4] = ["LANG", "LC_ALL", "TZ", "TERM"];

/// A child to start. A file that the kernel cannot execute runs under `/bin/sh`.
#[derive(Debug)]
pub struct Command {
    /// A bare name is resolved with [`find_program`], a relative path against heddle's directory.
    pub program: PathBuf,
    pub args: Vec<OsString>,
    /// The complete environment; initially heddle's own.
    pub env: Vec<(OsString, OsString)>,
    pub working_directory: Option<PathBuf>,
    pub confinement: Option<Confinement>,
    /// Additional descriptors, which the child receives as 3, 4 and so on.
    pub fds: Vec<OwnedFd>,
    /// Keeps the child in heddle's process group, so that it can prompt on the terminal.
    pub foreground: bool,
    /// Whether even detached descendants end with an unconfined child, as with a confined one.
    pub kills_descendants: bool,
}

impl Command {
    pub fn new(program: impl Into<PathBuf>) -> Self {
        Self {
            program: program.into(),
            args: Vec::new(),
            env: environment::list_variables(),
            working_directory: None,
            confinement: None,
            fds: Vec::new(),
            foreground: false,
            kills_descendants: false,
        }
    }

    pub fn args(mut self, args: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    pub fn set_env(&mut self, name: impl Into<OsString>, value: impl Into<OsString>) {
        let name = name.into();
        self.env.retain(|(existing_name, _)| *existing_name != name);
        self.env.push((name, value.into()));
    }

    /// Reduces the environment to what `sandbox` forwards, with a default `PATH`.
    pub fn restrict_environment(&mut self, sandbox: &Sandbox) {
        let is_forwarded =
            |name: &str| ALWAYS_FORWARDED_VARIABLES.contains(&name) || sandbox.allows_env(name);
        self.env.retain(|(name, _)| name.to_str().is_some_and(is_forwarded));
        if self.env.iter().all(|(name, _)| name != "PATH") {
            self.set_env("PATH", CONFINED_PATH);
        }
        self.set_env("HEDDLE_SANDBOX", "1");
    }

    /// Runs the child with `input` on stdin until it exits. Fails if it cannot start, on cancellation,
    /// or if stdout exceeds `max_stdout_bytes`. Its descendants survive unless it is confined.
    pub fn run_with_input(
        self,
        mut input: &[u8],
        max_stdout_bytes: usize,
        cancel: &CancellationToken,
    ) -> Result<Output> {
        self.run_with_reader(&mut input, max_stdout_bytes, cancel)
    }

    /// Like [`Command::run_with_input`], but streams stdin from `input`, which must not block.
    pub fn run_with_reader(
        self,
        input: &mut dyn BufRead,
        max_stdout_bytes: usize,
        cancel: &CancellationToken,
    ) -> Result<Output> {
        cancel.check()?;
        self.spawn()?.collect_output(input, max_stdout_bytes, cancel)
    }

    /// Runs the child on heddle's own stdin, in the foreground, with all its output on stderr.
    pub fn run_in_foreground(mut self, cancel: &CancellationToken) -> Result<ExitStatus> {
        self.foreground = true;
        let stderr = io::stderr().as_fd().try_clone_to_owned()?;
        self.spawn_with_streams([None, Some(stderr), None])?.wait_for_exit(cancel)
    }

    /// Starts the child with a pipe on each standard stream.
    pub fn spawn(self) -> Result<Child> {
        let ((child_stdin, stdin), (stdout, child_stdout)) = (io::pipe()?, io::pipe()?);
        let (stderr, child_stderr) = io::pipe()?;
        let process = self.spawn_with_streams(
            [child_stdin.into(), child_stdout.into(), child_stderr.into()].map(Some),
        )?;
        Ok(Child { stdin, stdout, stderr, process })
    }

    fn spawn_with_streams(self, streams: [Option<OwnedFd>; 3]) -> Result<Process> {
        let signal_deferral = SignalDeferral::acquire();
        let program = if self.program.as_os_str().as_encoded_bytes().contains(&b'/') {
            std::path::absolute(&self.program)?
        } else {
            let create_error = || Error::new(format!("{} is not on PATH", self.program.display()));
            find_program(&self.program).ok_or_else(create_error)?
        };
        let options = SpawnOptions {
            program: program.clone(),
            args: self.args,
            env: self.env,
            working_directory: self.working_directory,
            fds: streams.into_iter().chain(self.fds.into_iter().map(Some)).collect(),
            group_mode: if self.foreground {
                ProcessGroupMode::Inherit
            } else {
                ProcessGroupMode::NewGroup
            },
        };
        let (spawn_result, instance) = match self.confinement {
            Some(confinement) => {
                let instance = confinement.create_instance()?;
                (instance.spawn_child(options), Some(instance))
            }
            None if self.kills_descendants => (sandbox::spawn_with_reaper(options), None),
            None => (child::spawn_child(options), None),
        };
        let handle = spawn_result.map_err(|spawn_error| match spawn_error {
            SpawnError::Exec(error) => {
                diagnose::create_exec_error(&program, error, instance.is_some())
            }
            SpawnError::Setup(step, error) => Error::from(error)
                .with_context(format_args!("cannot start {}: failed to {step}", program.display())),
        })?;
        Ok(Process {
            handle,
            status: Mutex::new(None),
            sandbox_instance: instance,
            _signal_deferral: signal_deferral,
        })
    }
}

/// A running child and heddle's ends of its pipes, in blocking mode.
#[derive(Debug)]
pub struct Child {
    pub stdin: PipeWriter,
    pub stdout: PipeReader,
    pub stderr: PipeReader,
    pub process: Process,
}

impl Child {
    /// Streams `input` to the child, and returns its output when it exits. Fails on cancellation,
    /// or if stdout exceeds `max_stdout_bytes`.
    pub fn collect_output(
        self,
        input: &mut dyn BufRead,
        max_stdout_bytes: usize,
        cancel: &CancellationToken,
    ) -> Result<Output> {
        pump::collect_output(self, input, max_stdout_bytes, cancel)
    }
}

/// A child process that threads can share. `PollFd::for_reading(&process)` is ready once it has
/// exited. Dropping it kills its process group.
#[derive(Debug)]
pub struct Process {
    handle: ChildHandle,
    status: Mutex<Option<ExitStatus>>,
    sandbox_instance: Option<SandboxInstance>,
    _signal_deferral: SignalDeferral,
}

impl Process {
    /// Waits for the exit, then kills the rest of the process group. On cancellation, terminates
    /// the child and fails.
    pub fn wait_for_exit(&self, cancel: &CancellationToken) -> Result<ExitStatus> {
        match cancel.poll(&mut [PollFd::for_reading(self)]) {
            Ok(()) => Ok(self.reap_child(true)),
            Err(error) => {
                self.terminate();
                Err(error)
            }
        }
    }

    /// Waits up to `timeout` for the exit, ignoring signals, then kills the process group and
    /// returns the status. Further calls return the same status.
    pub fn kill_after(&self, timeout: Duration) -> ExitStatus {
        let (start_time, mut poll_fds) = (Instant::now(), [PollFd::for_reading(self)]);
        while let Some(remaining_time) = timeout.checked_sub(start_time.elapsed()) {
            if poll::poll(&mut poll_fds, Some(remaining_time)).is_err() || poll_fds[0].is_ready() {
                break;
            }
        }
        self.reap_child(true)
    }

    /// Sends SIGTERM to the process group and, after a grace period, SIGKILL; returns the status.
    pub fn terminate(&self) -> ExitStatus {
        let status = crate::lock(&self.status);
        if status.is_none() {
            self.handle.send_signal(signal::TERM);
        }
        drop(status);
        self.kill_after(TERMINATION_GRACE_PERIOD)
    }

    /// Connects to the loopback `port` in the child's network namespace. Fails if the connection is
    /// refused, or is not established within `timeout`.
    pub fn connect_to_port(&self, port: u16, timeout: Duration) -> io::Result<TcpStream> {
        let Some(stream) = self.handle.connect_in_namespace(port).transpose()? else {
            return TcpStream::connect_timeout(&(Ipv4Addr::LOCALHOST, port).into(), timeout);
        };
        let mut poll_fds = [PollFd::for_writing(&stream)];
        poll::poll(&mut poll_fds, Some(timeout))?;
        if !poll_fds[0].is_ready() {
            return Err(io::ErrorKind::TimedOut.into());
        }
        stream.take_error()?.map_or(Ok(stream), Err)
    }

    fn reap_child(&self, kill_group: bool) -> ExitStatus {
        *crate::lock(&self.status).get_or_insert_with(|| {
            if kill_group || self.sandbox_instance.is_some() {
                self.handle.send_signal(signal::KILL);
            }
            self.handle.wait_for_exit()
        })
    }
}

impl AsFd for Process {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.handle.as_fd()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.reap_child(true);
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;
    use std::io::Write;

    fn create_shell_command(script: &str) -> Command {
        Command::new("sh").args(["-c", script])
    }

    #[test]
    fn stdin_stdout_and_stderr_are_transferred_concurrently() {
        let input = vec![b'x'; 1 << 20];
        let script = "head -c 300000 /dev/zero >&2; echo end >&2; cat; exit 3";
        let output = create_shell_command(script)
            .run_with_input(&input, 1 << 20, &CancellationToken::default())
            .unwrap();
        assert!(output.stdout == input && output.stderr.ends_with("end"));
        assert_eq!(describe_exit_status(output.status), "exited with status 3");
    }

    #[test]
    fn stdout_above_the_limit_is_an_error() {
        let error = create_shell_command("yes")
            .run_with_input(b"", 1 << 20, &CancellationToken::default())
            .unwrap_err();
        assert!(error.message().contains("1 MiB"), "{error}");
    }

    #[test]
    fn additional_descriptors_start_at_3() {
        let (reader, mut writer) = io::pipe().unwrap();
        writer.write_all(b"hello").unwrap();
        drop(writer);
        let command = Command { fds: vec![reader.into()], ..create_shell_command("cat <&3") };
        assert_eq!(
            command.run_with_input(b"", 99, &CancellationToken::default()).unwrap().stdout,
            b"hello"
        );
    }

    #[test]
    fn killing_a_child_kills_its_group() {
        let mut child = create_shell_command("sleep 600 & echo up; wait").spawn().unwrap();
        child.stdout.read_exact(&mut [0; 3]).unwrap();
        assert_eq!(
            describe_exit_status(child.process.kill_after(Duration::ZERO)),
            "was killed by signal 9 (SIGKILL)"
        );
        assert_eq!(child.stdout.read(&mut [0]).unwrap(), 0);
    }

    #[test]
    fn error_names_a_missing_program() {
        for program in ["no-such-program", "/no/such-program"] {
            assert!(Command::new(program).spawn().unwrap_err().message().contains(program));
        }
    }
}
