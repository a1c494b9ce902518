//! The interface to a server that heddle started, which `service://` URLs address.

use std::net::TcpStream;
use std::time::Duration;

use crate::base::cancel::CancellationToken;
use crate::base::error::Result;

/// How long a failed request waits for the service's exit, which explains the failure better.
pub(super) const EXIT_WAIT: Duration = Duration::from_millis(500);
/// The same at EOF, which may also be the regular end of a response.
pub(super) const EOF_EXIT_WAIT: Duration = Duration::from_millis(5);

pub trait ServiceEndpoint: Send + Sync {
    /// Returns the loopback port that the service listens on.
    fn port(&self) -> u16;

    /// Opens a connection, which may be in another network namespace.
    fn connect(&self, cancel: &CancellationToken) -> Result<TcpStream>;

    /// Fails with the end of the service's stderr if it has exited, or exits within `max_wait`.
    fn check_running(&self, max_wait: Duration) -> Result<()>;
}
