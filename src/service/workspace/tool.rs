//! A tool's process: its environment, its input, and the meaning of its exit status and stdout.

use std::ffi::OsString;
use std::io::{self, BufRead, Read};
use std::path::Path;

use serde_json::Value;

use crate::base::error::{Error, Result};
use crate::base::json::Object;
use crate::base::redact;
use crate::base::text::MAX_EXCERPT_BYTES;
use crate::definition::mount::RESERVED_DIRECTORY;
use crate::format::document;
use crate::platform::process::{self, Command, Output};
use crate::platform::sandbox::Sandbox;

pub const MAX_OUTPUT_BYTES: usize = 64 << 20;

/// Returns the command for `program` in `workspace`, without its confinement.
pub fn create_command(program: &Path, workspace: &Path, sandbox: Option<&Sandbox>) -> Command {
    let mut command = Command::new(program);
    if let Some(sandbox) = sandbox {
        command.restrict_environment(sandbox);
    }
    let bin_directory = workspace.join(RESERVED_DIRECTORY).join("bin");
    let inherited_path =
        command.env.iter().find(|(name, value)| name == "PATH" && !value.is_empty());
    let mut path: OsString =
        inherited_path.map_or(process::CONFINED_PATH.into(), |(_, value)| value.clone());
    path.extend([":".as_ref(), bin_directory.as_os_str()]);
    command.set_env("PATH", path);
    command.set_env("HEDDLE_WORKSPACE", workspace);
    command.set_env("HEDDLE_WORKSPACE_BIN", bin_directory);
    if command.env.iter().any(|(name, _)| name == "PWD") {
        command.set_env("PWD", workspace);
    }
    command.working_directory = Some(workspace.into());
    command
}

/// Returns the JSON value that a tool printed. An error message continues after the tool's name.
pub fn parse_output(output: &Output, program: &Path, is_confined: bool) -> Result<Value> {
    if !output.status.success() {
        let mut message = process::describe_exit_status(output.status);
        if !output.stderr.is_empty() {
            message = format!("{message}: {}", output.stderr);
        }
        // Shells exit with 126 or 127 if a command cannot start, and with 2 on a syntax error.
        let is_start_failure = match output.status.code() {
            Some(126 | 127) => true,
            Some(2) => output.stderr.to_lowercase().contains("syntax error"),
            _ => is_confined && output.stderr.contains("bwrap: execvp"),
        };
        let hint =
            is_start_failure.then(|| process::get_start_hint(program, is_confined)).flatten();
        return Err(hint.into_iter().fold(Error::new(message), Error::with_hint));
    }
    if output.stdout.trim_ascii().is_empty() {
        return Ok(Object::new().into());
    }
    document::check_program_output_size(&output.stdout)?;
    document::parse_json_lossy(&output.stdout)
        .map_err(|error| invalid_json_error(output.stdout.trim_ascii(), &error))
}

fn invalid_json_error(stdout: &[u8], error: &Error) -> Error {
    let is_json = |line: &[u8]| {
        matches!(line.trim_ascii().first(), Some(b'{' | b'['))
            && document::parse_json_lossy(line).is_ok()
    };
    let iter_lines = || stdout.split(|byte| *byte == b'\n');
    let hint = match [iter_lines().next(), iter_lines().next_back()]
        .map(|line| line.is_some_and(is_json))
    {
        [true, true] => "it printed several JSON values; print one, such as a list of them",
        [false, false] if stdout.starts_with(b"{'") || stdout.starts_with(b"['") => {
            "this looks like a Python literal; use print(json.dumps(result))"
        }
        [false, false] => "print one JSON value on stdout, and any other text on stderr",
        _ => "it printed other lines beside its JSON; send log lines to stderr (>&2 in a shell)",
    };
    let excerpt = String::from_utf8_lossy(&stdout[..stdout.len().min(2 * MAX_EXCERPT_BYTES)]);
    let (cause, excerpt) =
        (error.message(), redact::mask_and_truncate(&excerpt, MAX_EXCERPT_BYTES));
    Error::new(format!("printed output that is not JSON ({cause}): {excerpt}")).with_hint(hint)
}

/// Reads the concatenation of several strings.
pub struct InputReader<'a> {
    current: &'a [u8],
    remaining: &'a [&'a str],
}

impl<'a> InputReader<'a> {
    pub fn new(parts: &'a [&'a str]) -> Self {
        Self { current: &[], remaining: parts }
    }
}

impl BufRead for InputReader<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.current.is_empty()
            && let Some(part) = self.remaining.split_off_first()
        {
            self.current = part.as_bytes();
        }
        Ok(self.current)
    }

    fn consume(&mut self, length: usize) {
        self.current.consume(length);
    }
}

impl Read for InputReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?;
        self.current.read(buffer)
    }
}
