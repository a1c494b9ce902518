//! One module for each command. Each `run` function returns the exit status.

mod bundle;
mod cache;
mod doctor;
mod init;
mod inspect;
mod library;
mod overwrite;
mod registry;
mod run;
mod serve;
mod sessions;
mod sign;
mod test;
mod validate;

use super::args::{Args, completions, man};
use super::terminal;
use crate::base::error::{Error, ErrorKind, Result};

/// Runs the command that `args` names, and returns its exit status.
pub fn dispatch_command(args: &Args) -> Result<u8> {
    match args.command.get_group_name() {
        "run" => run::run(args),
        "serve" => serve::run(args),
        "bundle" => bundle::run(args),
        "test" => test::run(args),
        "validate" => validate::run(args),
        "doctor" => doctor::run(args),
        "inspect" => inspect::run(args),
        "library" => library::run(args),
        "init" => init::run(args),
        "sessions" => sessions::run(args),
        "cache" => cache::run(args),
        "push" => registry::run_push(args),
        "pull" => registry::run_pull(args),
        "sign" => sign::run(args),
        "completions" => completions::run(args),
        "man" => terminal::print_stdout(&man::format_man_page()).map(|()| 0),
        other => Err(Error::with_kind(ErrorKind::Usage, format!("unknown command {other:?}"))),
    }
}
