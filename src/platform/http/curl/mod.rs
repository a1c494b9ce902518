//! The transport through the system's curl, for https and for proxies other than plain HTTP ones.

mod config;
mod pool;
mod process;

pub use pool::close_idle_connections;

use std::io::{self, Read};

use super::wait::WaitLimits;
use super::{FailureKind, Request};
use crate::base::error::{Error, Result};
use crate::platform::process::find_program;
use config::TransferConfig;
use pool::RequestChannel;
use process::CurlProcess;

/// One request in progress. `Read` yields the response's head and its framed body.
pub(super) struct CurlTransfer {
    /// Declared before `channel`, so that curl is killed before its trigger pipe closes.
    process: CurlProcess,
    /// `None` for a single-use process.
    channel: Option<RequestChannel>,
    limits: WaitLimits,
    uses_lazy_ca: bool,
}

impl CurlTransfer {
    /// Sends `request`, through a reusable process if `allow_reuse` is set and one can serve it.
    /// Fails if curl is missing or cannot start.
    pub fn start(
        request: &Request<'_>,
        uses_proxy: bool,
        allow_reuse: bool,
        limits: WaitLimits,
    ) -> Result<Self> {
        let program = find_program("curl").ok_or_else(|| curl_missing_error(request))?;
        let TransferConfig { text, uses_lazy_ca } =
            TransferConfig::new(request, &program, uses_proxy)?;
        if let Some(upload) = request.upload {
            let process = CurlProcess::spawn_for_upload(&program, &text, upload, &limits)?;
            return Ok(Self { process, channel: None, limits, uses_lazy_ca });
        }
        let body = request.get_wire_body();
        // curl appends the name of an uploaded file to a path that ends in a slash.
        let is_reusable = allow_reuse && (body.is_none() || !request.url.path().ends_with('/'));
        let reused = is_reusable.then(|| pool::start_request(&program, &text, body, &limits));
        let (process, channel) = match reused.flatten() {
            Some((process, channel)) => (process, Some(channel)),
            None => (CurlProcess::spawn_for_transfer(&program, &text, body, &limits)?, None),
        };
        Ok(Self { process, channel, limits, uses_lazy_ca })
    }

    /// Classifies a failure that occurred before the response's head arrived. If an optimization
    /// may have caused it, disables that optimization.
    pub fn classify_failure(&self) -> FailureKind {
        let request_count = self.channel.as_ref().map_or(0, |channel| channel.request_count);
        match self.process.failure_code {
            Some(60 | 77) if self.uses_lazy_ca => {
                config::disable_lazy_ca();
                FailureKind::Fallback
            }
            // This curl lacks an option or the file protocol, or cannot open heddle's descriptors.
            Some(1 | 2 | 4 | 23 | 26 | 36 | 37) if request_count > 0 => {
                pool::disable_pool();
                FailureKind::Fallback
            }
            Some(-1) if request_count > 1 => FailureKind::StaleConnection,
            Some(5..=7 | 16 | 18 | 28 | 35 | 52 | 55 | 56 | 92) => FailureKind::Connection,
            _ => FailureKind::Permanent,
        }
    }

    /// Returns a reusable process to the pool, and ends a single-use one.
    pub fn release(self, is_body_complete: bool) {
        if let Some(channel) = self.channel {
            pool::release_process(self.process, channel, is_body_complete);
        }
    }
}

impl Read for CurlTransfer {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.limits.cancel.check()?;
        Ok(self.process.read_response(buffer, &self.limits)?)
    }
}

fn curl_missing_error(request: &Request<'_>) -> Error {
    let feature = if request.url.is_https() { "https" } else { "this kind of proxy" };
    Error::new(format!("{feature} needs curl, and there is no curl on PATH"))
        .with_hint("install curl, or use a plain http URL")
}
