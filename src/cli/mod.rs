//! The command line: argument parsing, commands and terminal output.

pub mod args;
mod command;
mod options;
mod preflight;
pub mod terminal;

use std::ffi::OsString;

use crate::base::error::{Error, ErrorKind, Result};
use args::{Invocation, flags, help};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Runs the command in the process's arguments, and returns the exit status.
pub fn run() -> Result<u8> {
    crate::sys::init::fork_if_pid_1();
    let arguments = std::env::args_os().skip(1).map(decode_argument).collect::<Result<Vec<_>>>()?;
    let standalone =
        crate::bundle::standalone::open_current_executable().map(|_| get_executable_name());
    if arguments.is_empty() && standalone.is_none() {
        terminal::print_notice(&help::format_overview());
        return Ok(2);
    }
    let text = match args::parse_arguments(arguments, standalone.as_deref())? {
        Invocation::Command(args) => {
            crate::base::setting::set_formatter(match args.command.id {
                args::commands::SERVE => flags::format_server_setting,
                _ => flags::format_setting,
            });
            return command::dispatch_command(&args);
        }
        Invocation::Version => format!("heddle {VERSION}"),
        Invocation::Help(set) => standalone.map_or_else(
            || help::format_command_help(set),
            |name| help::format_standalone_help(&name, set),
        ),
    };
    terminal::print_stdout(&text).map(|()| 0)
}

/// Returns the file name by which this executable was invoked.
fn get_executable_name() -> String {
    let invoked_path = std::env::args_os().next().unwrap_or_default();
    let name = std::path::Path::new(&invoked_path).file_name().unwrap_or("agent".as_ref());
    crate::base::text::escape_controls(&name.to_string_lossy()).into()
}

fn decode_argument(argument: OsString) -> Result<String> {
    argument.into_string().map_err(|argument| {
        Error::with_kind(ErrorKind::Usage, format!("the argument {argument:?} is not UTF-8"))
    })
}
