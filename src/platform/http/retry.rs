//! Decides whether to retry a request, and after what delay.

use std::time::{Duration, SystemTime};

use super::date::parse_http_date;
use super::{Response, ResponseHead};
use crate::base::time;

/// A server that requests a longer delay gets no retry, as in OpenAI's SDK.
const MAX_RETRY_AFTER_SECONDS: f64 = 120.0;

/// A spec's `retry_policy`.
#[derive(Clone, Debug)]
pub struct RetryPolicy {
    /// The number of attempts after the first.
    pub max_attempts: u32,
    /// Each status with the lowercase error codes that make it recoverable. None means any code.
    pub statuses: Vec<(u16, Vec<String>)>,
    pub any_5xx: bool,
    pub initial_delay: Duration,
    pub backoff_factor: f64,
    pub max_delay: Duration,
    pub request_timeout: Option<Duration>,
}

#[derive(Clone, Copy, Debug, Default)]
pub enum Retry<'a> {
    #[default]
    Never,
    /// This number of retries, with the statuses and delays that suit a model server.
    Model(u32),
    Policy(&'a RetryPolicy),
}

impl<'a> From<Option<&'a RetryPolicy>> for Retry<'a> {
    fn from(policy: Option<&'a RetryPolicy>) -> Self {
        policy.map_or(Retry::Never, Retry::Policy)
    }
}

impl Retry<'_> {
    pub(super) fn get_attempt_timeout(self) -> Option<Duration> {
        let Retry::Policy(policy) = self else { return None };
        policy.request_timeout
    }

    /// Returns the delay before the next attempt, or `None` if there is no further attempt. `head` is
    /// `None` if the connection failed.
    pub(super) fn get_delay(
        self,
        retry_count: u32,
        head: Option<&ResponseHead>,
    ) -> Option<Duration> {
        let status = head.map(|head| head.status);
        let backoff = |initial_delay: f64, factor: f64| {
            initial_delay * factor.powi(retry_count.min(64) as i32)
        };
        let (backoff_delay, max_delay) = match self {
            Retry::Model(max_retries) if retry_count < max_retries => {
                let is_retryable = match head.and_then(|head| head.get_header("x-should-retry")) {
                    Some("true") => status >= Some(400),
                    Some("false") => false,
                    _ => status.is_none_or(|status| matches!(status, 408 | 409 | 429 | 500..600)),
                };
                is_retryable.then(|| (backoff(0.5, 2.0), 30.0))?
            }
            Retry::Policy(policy) if retry_count < policy.max_attempts => {
                status.is_none_or(|status| policy.is_retryable_status(status)).then_some(())?;
                let backoff_delay =
                    backoff(policy.initial_delay.as_secs_f64(), policy.backoff_factor);
                (backoff_delay, policy.max_delay.as_secs_f64())
            }
            _ => return None,
        };
        let seconds = match head.and_then(parse_retry_after) {
            // An earlier retry would be rejected, and can extend a rate limit.
            Some(seconds) if seconds > max_delay.max(MAX_RETRY_AFTER_SECONDS) => return None,
            Some(seconds) => seconds,
            None => backoff_delay.min(max_delay),
        };
        Some(Duration::try_from_secs_f64(seconds).unwrap_or_default())
    }

    /// Returns false if the policy lists error codes for the status of `response`, and its body
    /// contains none of them.
    pub(super) fn has_recoverable_code(self, response: &mut Response) -> bool {
        let Retry::Policy(policy) = self else { return true };
        let status = response.status();
        match policy.statuses.iter().find(|entry| entry.0 == status) {
            Some((_, codes)) if !codes.is_empty() => {
                let body = String::from_utf8_lossy(response.peek_error_body()).to_ascii_lowercase();
                codes.iter().any(|code| body.contains(code))
            }
            _ => true,
        }
    }
}

/// Returns the delay in seconds that `retry-after-ms` or `Retry-After` requests, if there is one.
fn parse_retry_after(head: &ResponseHead) -> Option<f64> {
    let get_number =
        |name| head.get_header(name)?.parse().ok().filter(|number: &f64| *number >= 0.0);
    get_number("retry-after-ms").map(|ms| ms / 1000.0).or(get_number("retry-after")).or_else(|| {
        let retry_time = parse_http_date(head.get_header("retry-after")?)?;
        // The server's own clock makes the delay independent of clock skew.
        let server_time = head.get_header("date").and_then(parse_http_date);
        let now = server_time.unwrap_or_else(|| time::to_unix_ms(SystemTime::now()) / 1000);
        Some(retry_time.checked_sub(now)? as f64)
    })
}

impl RetryPolicy {
    fn is_retryable_status(&self, status: u16) -> bool {
        let service_error = self.any_5xx && status != 501 && (500..600).contains(&status);
        status >= 300 && (service_error || self.statuses.iter().any(|entry| entry.0 == status))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get_delay_seconds(
        retry: Retry<'_>,
        retry_count: u32,
        status: u16,
        after: &str,
    ) -> Option<f64> {
        let head = format!("HTTP/1.1 {status} X\r\nRetry-After: {after}\r\n\r\n");
        let head = ResponseHead::read(&mut head.as_bytes()).unwrap();
        retry.get_delay(retry_count, Some(&head)).map(|time| time.as_secs_f64())
    }

    #[test]
    fn model_delays_double_up_to_30_seconds() {
        let delays: Vec<_> = (0..9)
            .filter_map(|retry_count| get_delay_seconds(Retry::Model(8), retry_count, 501, ""))
            .collect();
        assert_eq!(delays, [0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 30.0, 30.0]);
    }

    #[test]
    fn a_requested_delay_is_never_shortened() {
        for (status, retry_after, expected) in [
            (429, "1.5", Some(1.5)),
            (429, "90", Some(90.0)),
            (429, "121", None),
            (429, "soon", Some(0.5)),
            (429, "9\r\nretry-after-ms: 250", Some(0.25)),
            (
                503,
                "Sun, 06 Nov 1994 08:49:37 GMT\r\nDate: Sun, 06 Nov 1994 08:49:30 GMT",
                Some(7.0),
            ),
            (503, "Sun, 06 Nov 1994 08:49:37 GMT", Some(0.5)),
            (503, "1\r\nx-should-retry: false", None),
            (400, "1\r\nx-should-retry: true", Some(1.0)),
            (400, "1", None),
        ] {
            assert_eq!(
                get_delay_seconds(Retry::Model(2), 0, status, retry_after),
                expected,
                "{retry_after}"
            );
        }
    }

    #[test]
    fn a_policy_selects_statuses_and_caps_the_backoff() {
        let policy = RetryPolicy {
            max_attempts: 3,
            statuses: vec![(404, Vec::new())],
            any_5xx: true,
            initial_delay: Duration::from_secs(1),
            backoff_factor: 3.0,
            max_delay: Duration::from_secs(8),
            request_timeout: None,
        };
        let retry = Retry::Policy(&policy);
        let delays: Vec<_> = (0..4)
            .filter_map(|retry_count| get_delay_seconds(retry, retry_count, 404, ""))
            .collect();
        assert_eq!(delays, [1.0, 3.0, 8.0]);
        assert_eq!(get_delay_seconds(retry, 0, 503, "60"), Some(60.0));
        assert_eq!(
            (get_delay_seconds(retry, 0, 501, ""), get_delay_seconds(retry, 0, 429, "")),
            (None, None)
        );
    }
}
