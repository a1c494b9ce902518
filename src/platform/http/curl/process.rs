//! A curl process whose stdout is the response as the server sent it. The URL, the headers and the
//! body reach curl through descriptors, never as arguments.

use std::io::{self, ErrorKind, PipeReader, PipeWriter, Read, Write};
use std::os::fd::OwnedFd;
use std::path::Path;

use crate::base::error::{Error, Result};
use crate::platform::http::wait::WaitLimits;
use crate::platform::http::{UNREACHABLE_HINT, Upload, format_excerpt};
use crate::platform::process::{self, Child, Command, Process};
use crate::sys::child::set_nonblocking;
use crate::sys::poll::PollFd;

pub(super) struct CurlProcess {
    process: Process,
    stdout: PipeReader,
    stderr: PipeReader,
    /// The stderr of the current transfer. A reusable process ends each transfer with a NUL byte.
    stderr_bytes: Vec<u8>,
    /// The exit code, once the process has failed. It is -1 if a signal killed it.
    pub failure_code: Option<i32>,
}

impl CurlProcess {
    /// Starts `program` with `arguments`, and with `descriptor` as its descriptor 3. Returns the
    /// process and its stdin.
    pub fn spawn(
        program: &Path,
        arguments: &str,
        descriptor: Option<OwnedFd>,
    ) -> Result<(Self, PipeWriter)> {
        // `-q` skips `~/.curlrc` only if it is the first argument.
        let mut command = Command::new(program).args(["-q", "-sS"]).args(arguments.split(' '));
        command.fds.extend(descriptor);
        let Child { stdin, stdout, stderr, process } = command.spawn()?;
        set_nonblocking(&stdout)?;
        set_nonblocking(&stderr)?;
        Ok((Self { process, stdout, stderr, stderr_bytes: Vec::new(), failure_code: None }, stdin))
    }

    /// Starts a process that performs the one transfer `config`, with `body`.
    pub fn spawn_for_transfer(
        program: &Path,
        config: &str,
        body: Option<&[u8]>,
        limits: &WaitLimits,
    ) -> Result<Self> {
        // /dev/fd needs /proc, so the config goes there only if the body needs stdin.
        let Some(body) = body else {
            let (curl, stdin) = Self::spawn(program, "-K -", None)?;
            return write_and_close(stdin, config.as_bytes(), limits).map(|()| curl);
        };
        let (config_reader, config_writer) = io::pipe()?;
        let arguments = "-K /dev/fd/3 --data-binary @-";
        let (curl, stdin) = Self::spawn(program, arguments, Some(config_reader.into()))?;
        write_and_close(config_writer, config.as_bytes(), limits)?;
        write_and_close(stdin, body, limits).map(|()| curl)
    }

    /// Starts a process that performs the one transfer `config`, and streams `upload` to it.
    pub fn spawn_for_upload(
        program: &Path,
        config: &str,
        upload: Upload<'_>,
        limits: &WaitLimits,
    ) -> Result<Self> {
        // curl would send stdin in chunked encoding, which not every server accepts.
        let length = upload.source.size();
        let config = format!(
            "{config}header = \"Transfer-Encoding:\"\nheader = \"Content-Length: {length}\"\n"
        );
        let (config_reader, config_writer) = io::pipe()?;
        let (curl, mut stdin) =
            Self::spawn(program, "-K /dev/fd/3 -T -", Some(config_reader.into()))?;
        write_and_close(config_writer, config.as_bytes(), limits)?;
        upload.write_chunks(&mut |chunk| write_bytes(&mut stdin, chunk, limits)).map(|()| curl)
    }

    /// Reads the response of the current transfer, and returns 0 at its end. Fails if curl fails.
    pub fn read_response(&mut self, buffer: &mut [u8], limits: &WaitLimits) -> Result<usize> {
        loop {
            // curl flushes stdout before it writes the NUL byte, so check for that byte first.
            let is_finished = self.stderr_bytes.contains(&0);
            match self.stdout.read(buffer) {
                Ok(0) => return self.check_exit_status(limits).map(|()| 0),
                Ok(count) => return Ok(count),
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error.into()),
                Err(_) if is_finished => return Ok(0),
                Err(_) => {}
            }
            // This read ends with `WouldBlock` while curl is running.
            let is_stderr_closed = self.stderr.read_to_end(&mut self.stderr_bytes).is_ok();
            if !self.stderr_bytes.contains(&0) {
                let stderr = (!is_stderr_closed).then(|| PollFd::for_reading(&self.stderr));
                let stdout = PollFd::for_reading(&self.stdout);
                limits.wait_for_either(stdout, stderr.unwrap_or(PollFd::NONE))?;
            }
        }
    }

    /// Discards the rest of the current transfer. Fails unless the process can start another.
    pub fn finish_transfer(&mut self, limits: &WaitLimits) -> Result<()> {
        let mut buffer = [0; 4096];
        while self.read_response(&mut buffer, limits)? > 0 {
            limits.cancel.check()?;
        }
        self.stderr_bytes.clear();
        match self.stdout.read(&mut buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(()),
            _ => Err(Error::new("curl has exited")),
        }
    }

    /// Waits for curl to exit. Fails, with curl's message and a hint, unless it succeeded.
    fn check_exit_status(&mut self, limits: &WaitLimits) -> Result<()> {
        let status = self.process.wait_for_exit(&limits.create_wait_token())?;
        if status.success() {
            return Ok(());
        }
        let code = *self.failure_code.insert(status.code().unwrap_or(-1));
        let _ = self.stderr.read_to_end(&mut self.stderr_bytes);
        let stderr = String::from_utf8_lossy(&self.stderr_bytes);
        let error = Error::new(match stderr.lines().find(|line| line.starts_with("curl: (")) {
            Some(message) => format_excerpt(message),
            None => {
                let status = process::describe_exit_status(status);
                format!("curl {status}: {}", format_excerpt(&stderr))
            }
        });
        Err(error.with_hint(match code {
            5 => "check https_proxy and all_proxy",
            6 | 7 | 28 => UNREACHABLE_HINT,
            35 => "check that this port serves https, and not plain http",
            51 | 60 => {
                "the server's certificate is not trusted; for a private authority, \
                 set CURL_CA_BUNDLE to its certificate file"
            }
            58 => "check cert_file and key_file",
            77 => "check ca_file, CURL_CA_BUNDLE and the system's certificates",
            2 | 26 => "heddle needs curl 7.54 or later, and /dev/fd (/proc)",
            _ => "the manual page of curl lists its exit codes",
        }))
    }
}

/// Writes `bytes` to `pipe` and closes it. curl reads its config and then its stdin completely
/// before it writes, so writing them in turn cannot deadlock.
pub(super) fn write_and_close(
    mut pipe: PipeWriter,
    bytes: &[u8],
    limits: &WaitLimits,
) -> Result<()> {
    write_bytes(&mut pipe, bytes, limits).map(drop)
}

/// Writes `bytes` to `pipe`. Returns false if curl has exited.
fn write_bytes(pipe: &mut PipeWriter, mut bytes: &[u8], limits: &WaitLimits) -> Result<bool> {
    set_nonblocking(&*pipe)?;
    while !bytes.is_empty() {
        match pipe.write(bytes) {
            Ok(count) => bytes = &bytes[count..],
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                limits.wait_until_ready(PollFd::for_writing(&*pipe))?;
            }
            // curl has exited, and its exit status gives the cause.
            Err(_) => return Ok(false),
        }
    }
    Ok(true)
}
