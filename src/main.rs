//! The entry point, which converts a command's result to an exit status.

use std::process::ExitCode;

use heddle::base::error::ErrorKind;
use heddle::cli;
use heddle::cli::terminal;
use heddle::platform::http;
use heddle::sys::{crash, signal};

/// The status that a shell reports for a process terminated by SIGPIPE.
const EXIT_CLOSED_PIPE: u8 = 141;

fn main() -> ExitCode {
    signal::install_handlers();
    crash::install_panic_hook();
    let result = cli::run();
    http::close_idle_connections();
    // Cleanup is complete. Terminating by the signal makes a calling script stop too.
    if let Some(number) = signal::get_received_signal() {
        terminal::end_line();
        signal::exit_by_signal(number);
    }
    ExitCode::from(result.unwrap_or_else(|error| {
        let status = match error.kind() {
            ErrorKind::ClosedPipe => return EXIT_CLOSED_PIPE,
            ErrorKind::Signal(number) => signal::exit_by_signal(number),
            ErrorKind::Usage => 2,
            _ => 1,
        };
        terminal::print_error(&error);
        status
    }))
}
