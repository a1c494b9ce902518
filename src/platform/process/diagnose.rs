//! Messages for a child's exit status, and for a failure to start one.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

use super::{find_program, is_executable};
use crate::base::error::Error;
use crate::base::setting::Setting;

/// Returns a phrase such as "exited with status 3" or "was killed by signal 9 (SIGKILL)".
pub fn describe_exit_status(status: ExitStatus) -> String {
    match status.signal() {
        Some(_) => format!("was killed by {}", status.to_string().replace(':', "")),
        None => format!("exited with status {}", status.code().unwrap_or(0)),
    }
}

/// Returns the error for a failed `execve` of `program`, with a hint at the likely cause.
pub fn create_exec_error(program: &Path, error: io::Error, is_confined: bool) -> Error {
    let is_denied = error.kind() == ErrorKind::PermissionDenied;
    let error = Error::from(error).with_context(format_args!("cannot start {}", program.display()));
    let hint = if !program.is_file() {
        None
    } else if !is_executable(program) {
        Some("it has no execute bit; set one with chmod +x".into())
    } else {
        let noexec = "its file system may be mounted noexec; for a bundle, set TMPDIR and \
            HEDDLE_CACHE_DIR to another";
        let loader = "it may be built for another system, whose dynamic loader is not installed";
        let permissions = "; even root needs permission bits for it and for its parent directories";
        let hint = get_start_hint(program, is_confined);
        let hint = hint.unwrap_or(if is_denied { noexec } else { loader }.into());
        Some(hint + if is_denied && is_confined { permissions } else { "" })
    };
    hint.into_iter().fold(error, Error::with_hint)
}

/// Returns the likely cause and fix, based on the first line of `program`, when it failed to start
/// or exited with a shell's "command not found" status.
pub fn get_start_hint(program: &Path, is_confined: bool) -> Option<String> {
    let mut head = Vec::new();
    File::open(program).ok()?.take(512).read_to_end(&mut head).ok()?;
    let text = String::from_utf8_lossy(&head);
    let line = text.split('\n').next().unwrap_or_default();
    let is_binary = head.contains(&0);
    if line.starts_with('\u{feff}') {
        return Some("a byte order mark hides its #! line; save it as UTF-8 without one".into());
    }
    if line.ends_with('\r') && !is_binary {
        return Some(
            "it has Windows line endings (CRLF); save it with LF, as dos2unix does".into(),
        );
    }
    let format_grant_hint = |subject: &str| {
        let (safe, allow_read, allow_env) = (Setting::Safe, Setting::AllowRead, Setting::AllowEnv);
        format!(
            "under {safe}, {subject} outside the readable paths needs {allow_read} for its \
             directory, and {allow_env} PATH to be found by name"
        )
    };
    match line.strip_prefix("#!").and_then(parse_shebang) {
        Some((name, None)) => {
            Some(format!("its interpreter {name} is missing; install it, or correct the #! line"))
        }
        Some((_, Some(path)))
            if is_confined && !path.starts_with("/usr") && !path.starts_with("/bin") =>
        {
            Some(format_grant_hint(&format!("an interpreter such as {}", path.display())))
        }
        None if !is_binary => Some(
            "with no #! line it runs under /bin/sh; for another language, add one such as \
             #!/usr/bin/env python3"
                .into(),
        ),
        _ if is_confined => Some(format_grant_hint("an interpreter, program or library")),
        None => Some("it may be built for another processor or system".into()),
        Some(_) => None,
    }
}

/// Returns the name and, if it exists, the path of the interpreter in a `#!` line; resolves `env`.
pub fn parse_shebang(line: &str) -> Option<(&str, Option<PathBuf>)> {
    let mut tokens = line.split_whitespace();
    let first = tokens.next()?;
    let is_installed = is_executable(first.as_ref());
    match tokens.find(|token| !token.starts_with('-') && !token.contains('=')) {
        Some(name) if is_installed && first.ends_with("/env") => Some((name, find_program(name))),
        _ => Some((first, is_installed.then(|| first.into()))),
    }
}
