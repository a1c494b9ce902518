//! Runs a program on pipes or on a pseudoterminal, and interacts with it.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, Once};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use heddle::sys::terminal;
use serde_json::Value;

use super::environment::FORK_LOCK;
use super::{CommandOutput, pty};

/// Turns a hang into a test failure. No test depends on its value.
const HANG_TIMEOUT: Duration = Duration::from_secs(120);

/// Polls `condition` until it is true. Panics with `describe()` after `HANG_TIMEOUT`.
#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool, describe: impl FnOnce() -> String) {
    let started_at = Instant::now();
    while !condition() {
        assert!(started_at.elapsed() < HANG_TIMEOUT, "still waiting for {}", describe());
        thread::sleep(Duration::from_millis(2));
    }
}

#[must_use]
pub struct TestCommand {
    command: Command,
    stdin: Vec<u8>,
    stdout: Option<Stdio>,
}

impl TestCommand {
    pub fn new(command: Command) -> Self {
        Self { command, stdin: Vec::new(), stdout: None }
    }

    pub fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.command.arg(argument);
        self
    }

    /// Adds `arguments`, split at whitespace.
    pub fn args(self, arguments: &str) -> Self {
        arguments.split_whitespace().fold(self, Self::arg)
    }

    /// Adds a flag whose value is JSON or contains whitespace.
    pub fn flag(self, name: &str, value: impl ToString) -> Self {
        self.arg(name).arg(value.to_string())
    }

    pub fn input(self, input: Value) -> Self {
        self.flag("--input", input)
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn env_remove(mut self, name: &str) -> Self {
        self.command.env_remove(name);
        self
    }

    pub fn current_dir(mut self, directory: impl AsRef<Path>) -> Self {
        self.command.current_dir(directory);
        self
    }

    /// Sets the bytes that `run` writes to the program's stdin.
    pub fn stdin(self, bytes: impl AsRef<[u8]>) -> Self {
        Self { stdin: bytes.as_ref().into(), ..self }
    }

    /// Redirects stdout to `sink` instead of collecting it.
    pub fn stdout(self, sink: impl Into<Stdio>) -> Self {
        Self { stdout: Some(sink.into()), ..self }
    }

    #[track_caller]
    pub fn run(mut self) -> CommandOutput {
        let stdin = std::mem::take(&mut self.stdin);
        let mut running = self.start();
        let mut stdin_pipe = running.stdin.take().unwrap();
        // The program may exit without reading its stdin.
        thread::spawn(move || stdin_pipe.write_all(&stdin));
        running.wait_for_exit()
    }

    /// Starts the program on pipes. Its stdin stays open until `wait_for_exit`.
    pub fn start(mut self) -> RunningCommand {
        self.command.stdin(Stdio::piped()).stderr(Stdio::piped());
        self.spawn(None)
    }

    /// Starts the program with a terminal on stdin and stderr, whose output is collected as stderr.
    pub fn start_on_terminal(mut self) -> RunningCommand {
        let (pty_master, pty_slave) = pty::open_pty().unwrap();
        self.attach_terminal(&pty_slave);
        self.spawn(Some(pty_master))
    }

    /// Like `start_on_terminal`, with stdout on the terminal too.
    pub fn start_with_stdout_on_terminal(mut self) -> RunningCommand {
        let (pty_master, pty_slave) = pty::open_pty().unwrap();
        self.attach_terminal(&pty_slave);
        self.stdout(pty_slave).spawn(Some(pty_master))
    }

    fn attach_terminal(&mut self, terminal: &File) {
        self.command.stdin(terminal.try_clone().unwrap()).stderr(terminal.try_clone().unwrap());
        pty::set_controlling_terminal(&mut self.command);
    }

    fn spawn(mut self, pty_master: Option<File>) -> RunningCommand {
        static SIGNALS: Once = Once::new();
        SIGNALS.call_once(pty::reset_signals_for_children);
        self.command.stdout(self.stdout.unwrap_or_else(Stdio::piped));
        let spawned = FORK_LOCK.read().map(|_shared| self.command.spawn()).unwrap();
        let mut child = spawned.unwrap_or_else(|error| panic!("{:?}: {error}", self.command));
        let select_file = |pipe: Option<OwnedFd>| {
            pipe.map(File::from)
                .or_else(|| pty_master.as_ref().map(|select_file| select_file.try_clone().unwrap()))
        };
        RunningCommand {
            stdin: select_file(child.stdin.take().map(Into::into)),
            stderr: OutputCollector::start(select_file(child.stderr.take().map(Into::into))),
            stdout: OutputCollector::start(child.stdout.take().map(OwnedFd::from).map(File::from)),
            arguments: format!("{:?}", self.command.get_args().collect::<Vec<_>>()),
            pty_master,
            child,
        }
    }
}

/// Reads a stream to its end on a thread.
struct OutputCollector(Arc<Mutex<Vec<u8>>>, Option<JoinHandle<()>>);

impl OutputCollector {
    fn start(source: Option<File>) -> Self {
        let bytes = Arc::new(Mutex::new(Vec::new()));
        let collected = bytes.clone();
        let collect = move |mut source: File| {
            let mut buffer = [0; 16384];
            while let Ok(count @ 1..) = source.read(&mut buffer) {
                collected.lock().unwrap().extend(&buffer[..count]);
            }
        };
        Self(bytes, source.map(|source| thread::spawn(move || collect(source))))
    }

    fn get_text(&self) -> String {
        String::from_utf8_lossy(&self.0.lock().unwrap()).into()
    }

    fn is_finished(&self) -> bool {
        self.1.as_ref().is_none_or(JoinHandle::is_finished)
    }
}

/// A running program. Dropping it kills the program.
pub struct RunningCommand {
    child: Child,
    arguments: String,
    stdin: Option<File>,
    pty_master: Option<File>,
    stdout: OutputCollector,
    stderr: OutputCollector,
}

impl RunningCommand {
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Returns the stdout collected so far.
    pub fn get_stdout(&self) -> String {
        self.stdout.get_text()
    }

    /// Returns the stderr collected so far. A terminal's CRLF is converted to LF.
    pub fn get_stderr(&self) -> String {
        let text = self.stderr.get_text();
        if self.pty_master.is_some() { text.replace("\r\n", "\n") } else { text }
    }

    /// Waits until `text` has appeared on stdout, stderr or the terminal.
    #[track_caller]
    pub fn wait_for_output(&mut self, text: &str) -> &mut Self {
        self.wait_for_output_count(text, 1)
    }

    #[track_caller]
    pub fn wait_for_output_count(&mut self, text: &str, count: usize) -> &mut Self {
        let get_output = || self.get_stdout() + &self.get_stderr();
        let is_found = || get_output().matches(text).count() >= count;
        let describe = || format!("{text:?} in:\n{}", get_output());
        wait_until(
            || is_found() || (self.stdout.is_finished() && self.stderr.is_finished()),
            describe,
        );
        assert!(is_found(), "the program exited without printing {}", describe());
        self
    }

    /// Writes `input` to stdin or the terminal, where `\x03` is Ctrl-C and `\x04` is Ctrl-D.
    pub fn write_stdin(&mut self, input: &str) -> &mut Self {
        self.stdin.as_ref().unwrap().write_all(input.as_bytes()).unwrap();
        self
    }

    /// Returns whether the terminal echoes its input.
    pub fn is_echo_enabled(&self) -> bool {
        terminal::is_echo_enabled(self.pty_master.as_ref().unwrap().as_fd()).unwrap()
    }

    /// Sends a signal by its name, such as `TERM`.
    pub fn send_signal(&mut self, name: &str) -> &mut Self {
        let kill = format!("kill -{name} {}", self.id());
        let _shared = FORK_LOCK.read().unwrap();
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
        self
    }

    /// Closes a piped stdin, and waits until the program exits and its output ends.
    #[track_caller]
    pub fn wait_for_exit(&mut self) -> CommandOutput {
        self.stdin = None;
        let describe = || format!("the end of {}:\n{}", self.arguments, self.stderr.get_text());
        let mut exited = || self.child.try_wait().unwrap().is_some();
        wait_until(|| exited() && self.stdout.is_finished() && self.stderr.is_finished(), describe);
        let status = self.child.wait().unwrap();
        let exit_code = status.code().unwrap_or_else(|| 128 + status.signal().unwrap());
        CommandOutput {
            arguments: self.arguments.clone(),
            exit_code,
            stdout: self.get_stdout(),
            stderr: self.get_stderr(),
        }
    }
}

impl Drop for RunningCommand {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
