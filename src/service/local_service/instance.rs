//! One process of a service: its command, readiness checks and failure report.

use std::ffi::OsString;
use std::io::{self, PipeReader, PipeWriter, Read};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use crate::base::cancel::CancellationToken;
use crate::base::error::{Context, Error, ErrorKind, Result};
use crate::base::{redact, text};
use crate::definition::service::{ServiceDefinition, find_tools_paths};
use crate::lock;
use crate::platform::fs::{TempDir, TreePath};
use crate::platform::http::{self, Request, ServiceEndpoint, Url};
use crate::platform::process::{self, Child, Command, Process, TailBuffer};
use crate::platform::sandbox::{Confinement, Sandbox};
use crate::sys::poll::{self, PollFd};

const PORT_PLACEHOLDERS: [&str; 2] = ["{{port}}", "{{ port }}"];
/// The port in a private network namespace, where every port is free.
const PRIVATE_PORT: u16 = 8080;
const POLL_INTERVAL: Duration = Duration::from_millis(10);
const CONNECT_TIMEOUT: Duration = Duration::from_millis(250);
const DOCTOR_HINT: &str = "`heddle doctor` checks its processor, interpreter and shared libraries";
const SIGILL: i32 = 4;

pub struct ServiceInstance {
    definition: ServiceDefinition,
    port: u16,
    process: Process,
    /// Held open, because some servers exit at EOF.
    _stdin: PipeWriter,
    stderr: Arc<Mutex<StderrCollector>>,
    started_at: Instant,
    is_ready: AtomicBool,
    /// Held by the one waiting thread that sends readiness probes.
    probe_lock: Mutex<()>,
    /// The error that requests receive, and when it was first reported.
    failure: OnceLock<(Error, Instant)>,
    /// Declared after `process`, so that it is removed after the process has exited.
    working_directory: Mutex<Option<TempDir>>,
}

impl ServiceInstance {
    /// Starts the process of `definition` without waiting for readiness.
    pub fn spawn(
        definition: &ServiceDefinition,
        tools_directory: Option<&TreePath>,
        sandbox: Option<&Arc<Sandbox>>,
    ) -> Result<Self> {
        let port = match sandbox.filter(|sandbox| sandbox.denies_net()) {
            Some(sandbox) => sandbox.check_confined_ports_reachable().map(|()| PRIVATE_PORT)?,
            None => find_free_port().context(|| "cannot find a free loopback port")?,
        };
        let tools_directory = tools_directory.map(TreePath::canonicalize).transpose()?;
        let working_directory = TempDir::new("service")?;
        let command = build_command(
            definition,
            port,
            tools_directory.as_deref(),
            working_directory.path(),
            sandbox,
        )?;
        let Child { stdin, stdout, stderr, process } = command.spawn()?;
        Ok(Self {
            definition: definition.clone(),
            port,
            process,
            _stdin: stdin,
            stderr: StderrCollector::spawn(stdout, stderr)?,
            started_at: Instant::now(),
            is_ready: AtomicBool::new(false),
            probe_lock: Mutex::default(),
            failure: OnceLock::new(),
            working_directory: Mutex::new(Some(working_directory)),
        })
    }

    /// Terminates the process and removes its working directory.
    pub fn stop_process(&self) {
        self.process.terminate();
        lock(&self.working_directory).take();
    }

    /// Returns whether a failure was reported: after readiness, or at least `start_retry_delay` ago.
    pub fn can_be_replaced(&self, start_retry_delay: Duration) -> bool {
        self.failure.get().is_some_and(|(_, reported_at)| {
            self.is_ready.load(SeqCst) || reported_at.elapsed() >= start_retry_delay
        })
    }

    /// Blocks until the service is ready. Fails if it exits or its start timeout elapses. A
    /// cancellation leaves it starting for other callers.
    pub fn wait_until_ready(self: &Arc<Self>, cancel: &CancellationToken) -> Result<()> {
        let timeout = self.definition.get_start_timeout().to_duration();
        loop {
            self.check_running(Duration::ZERO)?;
            if self.is_ready.load(SeqCst) {
                return Ok(());
            }
            if let Ok(_probing) = self.probe_lock.try_lock() {
                // The service may have become ready while no caller was waiting for it.
                let remaining =
                    timeout.map(|timeout| timeout.saturating_sub(self.started_at.elapsed()));
                let probe_timeout = remaining.map(|remaining| remaining.max(CONNECT_TIMEOUT));
                let probe_token =
                    cancel.with_timeout(probe_timeout, || Error::new("it did not respond"));
                let Err(probe_error) = self.probe_readiness(&probe_token) else {
                    self.is_ready.store(true, SeqCst);
                    return Ok(());
                };
                cancel.check()?;
                if timeout.is_some_and(|timeout| self.started_at.elapsed() >= timeout) {
                    return Err(self.record_failure(&|| self.create_timeout_error(&probe_error)));
                }
            }
            cancel.poll_once(&mut [PollFd::for_reading(&self.process)], Some(POLL_INTERVAL))?;
        }
    }

    fn probe_readiness(self: &Arc<Self>, cancel: &CancellationToken) -> Result<()> {
        // A refused connection is cheaper to detect here than through the HTTP client.
        let stream = self.process.connect_to_port(self.port, CONNECT_TIMEOUT);
        stream.context(|| format!("port {}", self.port))?;
        let Some(ready_path) = &self.definition.ready_path else { return Ok(()) };
        let url = Url::parse(&format!("service://{}{ready_path}", self.definition.name))?;
        let request = Request { service: Some(self.clone()), ..Request::new("GET", url) };
        let response = http::send_request(&request, cancel).context(|| ready_path)?;
        if response.is_success() {
            Ok(())
        } else {
            Err(response.into_error().with_context(ready_path))
        }
    }

    fn create_timeout_error(&self, probe_error: &Error) -> Error {
        self.process.terminate();
        let ServiceDefinition { command, env, .. } = &self.definition;
        let mut values = command.iter().chain(env.iter().map(|(_, value)| value));
        let hint =
            match values.any(|value| PORT_PLACEHOLDERS.iter().any(|port| value.contains(port))) {
                true => "raise its startTimeout, or check that it listens on 127.0.0.1 at {{port}}",
                false => "pass {{port}} in its command or env, and listen on that port",
            };
        let (timeout, cause) = (self.definition.get_start_timeout(), probe_error.message());
        self.create_error(format!("was not ready after its startTimeout of {timeout} s ({cause})"))
            .with_hint(hint)
    }

    fn create_exit_error(&self) -> Error {
        let status = self.process.kill_after(Duration::ZERO);
        let phase = if self.is_ready.load(SeqCst) { "" } else { " before it was ready" };
        let error = self.create_error(process::describe_exit_status(status) + phase);
        let hint = match (status.code(), status.signal()) {
            (_, Some(SIGILL)) => {
                "it uses instructions that this processor lacks; pack a more portable build"
            }
            (Some(126 | 127), _) => DOCTOR_HINT,
            // A binary that the kernel rejects is passed to /bin/sh.
            (Some(2), _) if error.message().contains("Syntax error") => DOCTOR_HINT,
            _ => return error,
        };
        error.with_hint(hint)
    }

    /// Returns the error "service NAME `predicate`", followed by the end of stderr.
    fn create_error(&self, predicate: String) -> Error {
        let mut message = format!("{} {predicate}", self.definition.format_label());
        let stderr = lock(&self.stderr).read_remaining_text();
        if !stderr.is_empty() {
            message += ": ";
            message += &text::escape_controls_except(&redact::mask_secrets(&stderr), &['\n', '\t']);
        }
        Error::with_kind(ErrorKind::Service, message)
    }

    fn record_failure(&self, create_error: &dyn Fn() -> Error) -> Error {
        self.failure.get_or_init(|| (create_error(), Instant::now())).0.clone()
    }
}

impl ServiceEndpoint for ServiceInstance {
    fn port(&self) -> u16 {
        self.port
    }

    fn connect(&self, cancel: &CancellationToken) -> Result<TcpStream> {
        loop {
            match self.process.connect_to_port(self.port, CONNECT_TIMEOUT) {
                // The listen backlog of a busy service is full.
                Err(error) if error.kind() == io::ErrorKind::TimedOut => cancel.check()?,
                result => return Ok(result?),
            }
        }
    }

    fn check_running(&self, max_wait: Duration) -> Result<()> {
        let mut poll_fds = [PollFd::for_reading(&self.process)];
        poll::poll(&mut poll_fds, Some(max_wait))?;
        if poll_fds[0].is_ready() || self.failure.get().is_some() {
            return Err(self.record_failure(&|| self.create_exit_error()));
        }
        Ok(())
    }
}

/// Returns `error` as a failure of the service `definition`.
pub fn to_service_error(error: Error, definition: &ServiceDefinition) -> Error {
    error.with_context(definition.format_label()).with_default_kind(ErrorKind::Service)
}

fn find_free_port() -> io::Result<u16> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port())
}

/// Returns the command of `definition`. It runs in `working_directory`, where the symlink `tools`
/// resolves the paths that are embedded in longer arguments.
fn build_command(
    definition: &ServiceDefinition,
    port: u16,
    tools_directory: Option<&Path>,
    working_directory: &Path,
    sandbox: Option<&Arc<Sandbox>>,
) -> Result<Command> {
    let expand = |value: &String| expand_value(value, port, tools_directory);
    let mut program = expand(&definition.command[0]);
    if !program.as_encoded_bytes().contains(&b'/') {
        let missing_error =
            || Error::new(format!("its program {:?} is not on PATH", definition.command[0]));
        program = process::find_program(&program).ok_or_else(missing_error)?.into();
    }
    let mut command = Command::new(program).args(definition.command[1..].iter().map(expand));
    if let Some(directory) = tools_directory {
        std::os::unix::fs::symlink(directory, working_directory.join("tools"))?;
    }
    if let Some(sandbox) = sandbox {
        command.restrict_environment(sandbox);
        // The sandbox's policy grants the tools directory, unless that would expose too much.
        let confinement = Confinement::for_plugin(sandbox, working_directory, &command.program);
        command.confinement = Some(confinement.with_workspace(working_directory));
    }
    command.kills_descendants = true;
    command.set_env("PWD", working_directory);
    definition.env.iter().for_each(|(name, value)| command.set_env(name, expand(value)));
    command.working_directory = Some(working_directory.into());
    Ok(command)
}

/// Returns `value` with the port filled in and its `tools/...` paths made absolute.
fn expand_value(value: &str, port: u16, tools_directory: Option<&Path>) -> OsString {
    let fill_port = |text: String, placeholder| text.replace(placeholder, &port.to_string());
    let value = PORT_PLACEHOLDERS.into_iter().fold(value.to_owned(), fill_port);
    let (mut expanded, mut offset) = (OsString::new(), 0);
    if let Some(directory) = tools_directory {
        for span in find_tools_paths(&value) {
            expanded.push(&value[offset..span.start]);
            expanded.push(directory);
            expanded.push(value[span.clone()].trim_prefix("./").trim_prefix("tools"));
            offset = span.end;
        }
    }
    expanded.push(&value[offset..]);
    expanded
}

/// Keeps the end of a service's stderr. A thread drains both output pipes, so that they never fill.
struct StderrCollector {
    pipe: Arc<PipeReader>,
    tail: TailBuffer,
}

impl StderrCollector {
    fn spawn(stdout: PipeReader, stderr: PipeReader) -> io::Result<Arc<Mutex<Self>>> {
        crate::sys::child::set_nonblocking(&stderr)?;
        let stderr = Arc::new(stderr);
        let collector =
            Arc::new(Mutex::new(Self { pipe: stderr.clone(), tail: TailBuffer::default() }));
        let thread_collector = collector.clone();
        std::thread::Builder::new().spawn(move || {
            let mut poll_fds = [PollFd::for_reading(&stdout), PollFd::for_reading(&stderr)];
            let (mut is_open, mut buffer) = ([true; 2], [0; 16 << 10]);
            while is_open.contains(&true) && poll::poll(&mut poll_fds, None).is_ok() {
                if poll_fds[0].is_ready() && matches!((&stdout).read(&mut buffer), Ok(0)) {
                    (is_open[0], poll_fds[0]) = (false, PollFd::NONE);
                }
                if poll_fds[1].is_ready() && matches!(lock(&thread_collector).read_chunk(), Ok(0)) {
                    (is_open[1], poll_fds[1]) = (false, PollFd::NONE);
                }
            }
        })?;
        Ok(collector)
    }

    /// Reads from the pipe without blocking, and returns the byte count; 0 means EOF.
    fn read_chunk(&mut self) -> io::Result<usize> {
        let mut buffer = [0; 16 << 10];
        let byte_count = (&*self.pipe).read(&mut buffer)?;
        self.tail.push_bytes(&buffer[..byte_count]);
        Ok(byte_count)
    }

    /// Returns the end of stderr, including what the pipe still holds after the service's exit.
    fn read_remaining_text(&mut self) -> String {
        // The bound is the largest pipe capacity, since a surviving descendant can keep writing.
        (0..64).take_while(|_| matches!(self.read_chunk(), Ok(1..))).for_each(drop);
        self.tail.to_text()
    }
}
