//! The timeouts and cancellation that apply to each blocking call of a request.

use std::time::Duration;

use crate::base::cancel::CancellationToken;
use crate::base::error::{Error, Result};
use crate::sys::poll::PollFd;

#[derive(Clone)]
pub(super) struct WaitLimits {
    pub cancel: CancellationToken,
    pub idle_timeout: Option<IdleTimeout>,
}

/// How long a server may send nothing, and the hint for the error when it does.
#[derive(Clone, Copy, Debug)]
pub struct IdleTimeout {
    pub duration: Duration,
    pub hint: &'static str,
}

impl WaitLimits {
    /// Returns the token for one blocking call that starts now.
    pub fn create_wait_token(&self) -> CancellationToken {
        let Some(IdleTimeout { duration, hint }) = self.idle_timeout else {
            return self.cancel.clone();
        };
        self.cancel.with_timeout(Some(duration), || {
            let seconds = duration.as_secs_f64();
            Error::new(format!("timed out: the server sent nothing for {seconds} s"))
                .with_hint(hint)
        })
    }

    /// Blocks until `descriptor` is ready. Fails on a timeout or a cancellation.
    pub fn wait_until_ready(&self, descriptor: PollFd<'_>) -> Result<()> {
        self.wait_for_either(descriptor, PollFd::NONE)
    }

    /// Like [`Self::wait_until_ready`], for two descriptors.
    pub fn wait_for_either(&self, first: PollFd<'_>, second: PollFd<'_>) -> Result<()> {
        self.create_wait_token().poll(&mut [first, second])
    }
}
