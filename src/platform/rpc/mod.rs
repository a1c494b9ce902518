//! Requests and responses matched by id, for plugins and MCP servers.
//!
//! Each request has a queue in [`PendingRequests`]. An I/O thread reads the peer's messages and
//! routes them to those queues, and each caller blocks on its own.

mod pending;
mod process;
mod stdin;

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use serde_json::Value;

use crate::base::error::{Error, Result};
use crate::base::json::Object;
pub use pending::{Peer, PendingRequest, PendingRequests};
pub use process::{Protocol, RpcProcess};

/// The limit on one line, and on the unread messages in either direction.
const MAX_BUFFERED_BYTES: usize = 64 << 20;
/// How many times a child is restarted without completing a call in between.
const MAX_CONSECUTIVE_RESTARTS: u32 = 5;

/// What to do with an incoming message.
pub enum Route {
    /// Queue it for the request with this id, if that is still pending.
    Deliver(u64),
    /// Respond immediately with these fields and the message's id.
    Respond(Object),
    Ignore,
    /// Close the connection, and fail every request with this error.
    Fatal(Error),
}

/// Returns the request id in `id`, which a peer may echo as a string or a float.
pub fn parse_request_id(id: &Value) -> Option<u64> {
    let integer = id.as_f64().filter(|number| number.fract() == 0.0 && *number >= 0.0);
    integer.map(|number| number as u64).or_else(|| id.as_str()?.parse().ok())
}

/// Counts the restarts of a child since it last completed a call.
#[derive(Default)]
pub struct RestartCounter(AtomicU32);

impl RestartCounter {
    /// Counts one restart of a child that ended with `exit_error`. Fails with that error if the
    /// limit has been reached.
    pub fn record_restart(&self, exit_error: Error) -> Result<()> {
        if self.0.load(Relaxed) >= MAX_CONSECUTIVE_RESTARTS {
            return Err(exit_error.with_context(format_args!(
                "not started again after {MAX_CONSECUTIVE_RESTARTS} consecutive restarts"
            )));
        }
        self.0.fetch_add(1, Relaxed);
        Ok(())
    }

    pub fn reset(&self) {
        self.0.store(0, Relaxed);
    }
}
