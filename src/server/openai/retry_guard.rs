//! Keeps an SDK's automatic retry from running tools twice.
//!
//! `x-should-retry: false` prevents a retry after an error response. After a timeout or a broken
//! connection the SDK sees no response, but it marks its retry with a header.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hasher};
use std::sync::Mutex;

use crate::lock;
use crate::runtime::OpenedBundle;
use crate::server::http::Exchange;
use crate::server::{ApiError, ApiResult};

const MAX_REMEMBERED_REQUESTS: usize = 16_384;

/// The hashes of the bodies of the latest requests whose runs have started, oldest first.
#[derive(Default)]
pub struct RetryGuard(Mutex<VecDeque<u64>>);

pub struct Attempt<'a> {
    guard: &'a RetryGuard,
    /// `None` if the run has no side effects.
    body_hash: Option<u64>,
}

impl RetryGuard {
    /// Fails with 409 if `exchange` is the retry of a request whose run has started.
    pub fn begin_attempt(
        &self,
        exchange: Exchange<'_>,
        bundle: &OpenedBundle,
    ) -> ApiResult<Attempt<'_>> {
        let retry_count = exchange.request.get_header("x-stainless-retry-count");
        if !has_side_effects(bundle) {
            return Ok(Attempt { guard: self, body_hash: None });
        }
        let mut hasher = DefaultHasher::new();
        hasher.write(exchange.body);
        let body_hash = hasher.finish();
        if retry_count.is_some_and(|count| count != "0") && lock(&self.0).contains(&body_hash) {
            let message = "an earlier attempt of this request has started, so its tools may have \
                           run; send it as a new request to run them again";
            return Err(ApiError::new(409, "DuplicateRequest", message));
        }
        Ok(Attempt { guard: self, body_hash: Some(body_hash) })
    }
}

impl Attempt<'_> {
    pub fn record_start(&self) {
        let mut hashes = lock(&self.guard.0);
        if hashes.len() == MAX_REMEMBERED_REQUESTS {
            hashes.pop_front();
        }
        hashes.extend(self.body_hash);
    }

    /// Permits the retry of a request that did not start, even if an identical one once did.
    pub fn record_rejection(&self) {
        lock(&self.guard.0).retain(|hash| Some(*hash) != self.body_hash);
    }
}

fn has_side_effects(bundle: &OpenedBundle) -> bool {
    let dependencies = &bundle.validated_plan().dependencies;
    !(dependencies.tools.is_empty()
        && dependencies.transports.is_empty()
        && dependencies.requests.is_empty()
        && bundle.plan().plugins.is_empty())
}
