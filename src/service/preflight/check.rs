//! Checks one requirement against this machine.

use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::base::cancel::CancellationToken;
use crate::base::environment;
use crate::base::error::{Context, Error, Result};
use crate::base::setting::Setting;
use crate::base::text;
use crate::definition::requirements::{RequirementKind, VersionRange};
use crate::platform::process::{self, Command};
use crate::platform::sandbox::Sandbox;

const VERSION_TIMEOUT: Duration = Duration::from_secs(10);

/// Returns why this machine does not meet `requirement`, or `None` if it does.
pub(super) fn get_failure_reason(
    requirement: &RequirementKind,
    finder: &mut ProgramFinder<'_>,
) -> Option<String> {
    match requirement {
        RequirementKind::Binary { names, version: None } => describe_missing_program(names, finder),
        RequirementKind::Binary { names, version: Some(range) } => {
            let reasons = names.iter().map(|name| finder.describe_version_mismatch(name, range));
            Some(reasons.collect::<Option<Vec<_>>>()?.join("; "))
        }
        RequirementKind::Node(range) => finder.describe_version_mismatch("node", range),
        RequirementKind::Env(name) => match environment::get_raw_variable(name) {
            None => Some("not set".into()),
            Some(value) => value.is_empty().then(|| "set, but empty".into()),
        },
        RequirementKind::File(path) => match expand_home(path) {
            Some(path) => path.metadata().err().map(|error| Error::from(error).to_string()),
            None => Some("HOME is not set".into()),
        },
    }
}

fn describe_missing_program(names: &[String], finder: &ProgramFinder<'_>) -> Option<String> {
    if names.iter().any(|name| finder.find_program(name).is_some()) {
        return None;
    }
    if let Some(reason) = names.iter().find_map(|name| finder.describe_hidden_program(name)) {
        return Some(reason);
    }
    let (paths, bare_names): (Vec<_>, Vec<_>) = names.iter().partition(|name| name.contains('/'));
    let on_path = (!bare_names.is_empty()).then(|| "on PATH".into());
    let locations: Vec<_> =
        on_path.into_iter().chain(paths.iter().map(|p| format!("at {p}"))).collect();
    Some(format!("no such program {}", locations.join(" or ")))
}

/// Returns `path` with a leading `~` replaced by `$HOME`, or `None` if that is needed and unset.
pub(super) fn expand_home(path: &str) -> Option<PathBuf> {
    match Path::new(path).strip_prefix("~") {
        Ok(rest) => Some(Path::new(&environment::get_variable("HOME")?).join(rest)),
        Err(_) => Some(path.into()),
    }
}

/// Finds programs as tools will, and caches their versions so that each starts only once.
pub(super) struct ProgramFinder<'a> {
    pub sandbox: Option<&'a Sandbox>,
    /// The commands of MCP servers, which heddle itself looks up.
    pub server_commands: &'a [&'a str],
    /// Whether a plugin runs on heddle's own `node`, which the sandbox exposes wherever it is.
    pub has_node_plugin: bool,
    /// The result of each command line that has been run.
    pub versions: Vec<(String, Result<String>)>,
    pub cancel: &'a CancellationToken,
}

impl ProgramFinder<'_> {
    /// Returns the path of the executable that `name`, a name or a path, refers to.
    pub fn find_program(&self, name: &str) -> Option<PathBuf> {
        let Some(sandbox) = self.sandbox else { return find_host_program(name) };
        if name.contains('/') {
            return find_host_program(name).filter(|path| sandbox.can_read(path));
        }
        let tool_program = sandbox.find_program(name);
        match name {
            "node" if self.has_node_plugin => tool_program.or_else(|| find_host_program(name)),
            _ if self.server_commands.contains(&name) => sandbox.find_server_program(name),
            _ => tool_program,
        }
    }

    /// Returns why confined tools cannot use `name`, if it is installed.
    pub fn describe_hidden_program(&self, name: &str) -> Option<String> {
        let path = find_host_program(name)?;
        Some(format!(
            "under {}, {} is not readable or not on the tools' PATH; pass {} PATH and {} with its \
             installation directory",
            Setting::Safe,
            path.display(),
            Setting::AllowEnv,
            Setting::AllowRead
        ))
    }

    /// Returns the first number that the program `name` prints when run with `arguments`.
    pub fn query_program(&mut self, name: &str, arguments: &[&str]) -> Result<String> {
        let command_line = format!("{name} {}", arguments.join(" "));
        if let Some((_, result)) = self.versions.iter().find(|(known, _)| *known == command_line) {
            return result.clone();
        }
        let result = match self.find_program(name) {
            Some(path) => {
                query_version(Command::new(path).args(arguments), &command_line, self.cancel)
            }
            None => Err(Error::new(
                self.describe_hidden_program(name).unwrap_or(format!("no {name} on PATH")),
            )),
        };
        self.versions.push((command_line, result.clone()));
        result
    }

    fn describe_version_mismatch(&mut self, program: &str, range: &VersionRange) -> Option<String> {
        match self.query_program(program, &["--version"]) {
            Ok(version) => {
                let parts: Vec<_> =
                    version.split('.').map_while(|part| part.parse().ok()).collect();
                (!range.contains_version(&parts)).then(|| format!("found {program} {version}"))
            }
            Err(error) => Some(error.to_string()),
        }
    }
}

fn find_host_program(name: &str) -> Option<PathBuf> {
    match name.contains('/') {
        true => expand_home(name).filter(|path| process::is_executable(path)),
        false => process::find_program(name),
    }
}

/// Returns the first number that `command` prints, such as `3.11.2`. Fails if it fails, times out
/// or prints no number.
fn query_version(
    command: Command,
    command_line: &str,
    cancel: &CancellationToken,
) -> Result<String> {
    let cancel = cancel.with_timeout(Some(VERSION_TIMEOUT), || Error::new("timed out"));
    let output = command.run_with_input(b"", 1 << 20, &cancel).context(|| command_line)?;
    if !output.status.success() {
        let (exit_status, stderr) =
            (process::describe_exit_status(output.status), text::truncate(&output.stderr, 200));
        return Err(Error::new(format!("{command_line} {exit_status}: {stderr}")));
    }
    // Python 2 prints its version to stderr.
    let printed_text = format!("{} {}", String::from_utf8_lossy(&output.stdout), output.stderr);
    let from_digit = printed_text.trim_start_matches(|c: char| !c.is_ascii_digit());
    let number = from_digit.split(|c: char| !c.is_ascii_digit() && c != '.').next();
    let number = number.filter(|number| !number.is_empty()).map(String::from);
    number.ok_or_else(|| Error::new(format!("{command_line} printed no version")))
}
