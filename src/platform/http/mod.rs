//! The HTTP client. It sends http over its own socket and https through the system's curl.
//! Framing, retries, redirects and event streams are shared by both transports.

mod curl;
mod date;
mod events;
mod proxy;
mod request;
mod response;
mod retry;
mod service;
mod tcp;
mod upload;
mod url;
mod wait;
mod wire;

pub use curl::close_idle_connections;
pub use events::{SseEvent, SseReader};
pub use request::{Request, TlsConfig, is_token};
pub use response::{Response, decode_utf8, format_excerpt, read_with_limit};
pub use retry::{Retry, RetryPolicy};
pub use service::ServiceEndpoint;
pub use upload::Upload;
pub use url::{Url, has_dot_segment, percent_decode, percent_encode};
pub use wait::IdleTimeout;
pub use wire::{Body, Framing, ResponseHead};

use std::time::Duration;

use crate::base::cancel::CancellationToken;
use crate::base::environment;
use crate::base::error::{Context, Error, Result};
use crate::base::limit::Limit;
use response::Transport;
use wait::WaitLimits;

const MAX_REDIRECTS: usize = 20;
/// Firewalls drop idle connections silently, and a request on such a connection hangs.
const MAX_IDLE_TIME: Duration = Duration::from_secs(30);
const UNREACHABLE_HINT: &str = "check the URL, and that the server is running";

/// Why an attempt received no response.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum FailureKind {
    /// The server had closed a pooled connection.
    StaleConnection,
    Connection,
    /// Nothing was sent, and the next attempt omits the optimization that failed.
    Fallback,
    /// A retry would fail in the same way.
    Permanent,
}

/// Sends `request`, retries as `request.retry` specifies, and returns the last response whatever
/// its status. Fails if no response arrives. `cancel` also applies to reads of the body.
pub fn send_request(request: &Request<'_>, cancel: &CancellationToken) -> Result<Response> {
    request.validate()?;
    let mut retry_count = 0;
    loop {
        let timeout = request.retry.get_attempt_timeout();
        let attempt_token = cancel.with_timeout(timeout, || {
            let seconds = timeout.unwrap_or_default().as_secs_f64();
            Error::new(format!("timed out after {seconds} s, the request_timeout of retry_policy"))
        });
        let mut outcome =
            attempt_request(request, request.is_idempotent && retry_count == 0, &attempt_token);
        cancel.check()?;
        if let (Err(_), Some(service)) = (&outcome, &request.service) {
            service.check_running(service::EXIT_WAIT)?;
        }
        let delay = match &mut outcome {
            Ok(response) => {
                let delay = request.retry.get_delay(retry_count, Some(&response.head));
                delay.filter(|_| request.retry.has_recoverable_code(response))
            }
            Err((FailureKind::Fallback, _)) => continue,
            Err((FailureKind::StaleConnection, _)) => Some(Duration::ZERO),
            Err((FailureKind::Permanent, _)) if attempt_token.check().is_ok() => None,
            Err(_) => request.retry.get_delay(retry_count, None),
        };
        let Some(delay) = delay else { return outcome.map_err(|(_, error)| error) };
        drop(outcome);
        cancel.sleep(delay)?;
        retry_count += 1;
    }
}

fn attempt_request(
    request: &Request<'_>,
    allow_reuse: bool,
    cancel: &CancellationToken,
) -> Result<Response, (FailureKind, Error)> {
    let limits = WaitLimits { cancel: cancel.clone(), idle_timeout: request.idle_timeout };
    if request.url.service_name().is_some() {
        let socket = tcp::Socket::send_to_service(request, limits);
        let socket = socket.map_err(|error| (FailureKind::Permanent, error))?;
        return Response::read_from(Transport::Socket(socket), request.method);
    }
    let proxy = proxy::select_proxy(&request.url);
    let transport = match proxy.as_deref().map(proxy::parse_http_proxy) {
        // curl also handles SOCKS proxies and proxies that use TLS.
        http_proxy if request.url.is_https() || http_proxy == Some(None) => {
            let curl = curl::CurlTransfer::start(request, proxy.is_some(), allow_reuse, limits);
            Transport::Curl(Box::new(curl.map_err(|error| (FailureKind::Permanent, error))?))
        }
        http_proxy => {
            let proxy = http_proxy.flatten();
            let socket =
                tcp::Socket::open(proxy.as_ref().unwrap_or(&request.url), allow_reuse, limits);
            let socket = if proxy.is_some() { socket.context(|| "the proxy") } else { socket };
            let mut socket = socket.map_err(|error| (FailureKind::Connection, error))?;
            socket
                .write_request(request, proxy.as_ref())
                .map_err(|error| (FailureKind::Permanent, error))?;
            Transport::Socket(socket)
        }
    };
    Response::read_from(transport, request.method)
}

/// Sends GET to `url`, follows redirects, and returns a response with status 2xx. Fails on any other
/// status, or if the server sends nothing for `HEDDLE_FETCH_TIMEOUT` seconds. Errors omit `url`.
pub fn start_download(url: &Url, cancel: &CancellationToken) -> Result<Response> {
    let (response, _) = send_download_request(url, &[], cancel)?;
    match response.is_success() {
        true => Ok(response),
        false => Err(Error::new(format!("the server returned status {}", response.status()))),
    }
}

/// Like [`start_download`], but sends `headers`, and returns the final response and its URL
/// whatever its status.
pub fn send_download_request(
    url: &Url,
    headers: &[(&str, String)],
    cancel: &CancellationToken,
) -> Result<(Response, Url)> {
    let mut request = Request::new("GET", url.clone());
    request.headers.extend(headers.iter().map(|(name, value)| (name.to_string(), value.clone())));
    request.idle_timeout = get_fetch_timeout()?;
    send_following_redirects(request, cancel)
}

/// Returns the idle timeout that `HEDDLE_FETCH_TIMEOUT` sets. Fails if that is malformed.
pub fn get_fetch_timeout() -> Result<Option<IdleTimeout>> {
    const TIMEOUT: &str = "HEDDLE_FETCH_TIMEOUT";
    let seconds =
        environment::get_variable(TIMEOUT).map(|text| Limit::parse_seconds(TIMEOUT, &text));
    let duration = seconds.unwrap_or(Ok(Limit::Max(30.0)))?.to_duration();
    Ok(duration.map(|duration| IdleTimeout { duration, hint: "raise HEDDLE_FETCH_TIMEOUT" }))
}

/// Repeats `request` at each redirect, and returns the final response and its URL. `Authorization`
/// is dropped at the first change of origin. Fails on a redirect from https to http.
pub fn send_following_redirects(
    mut request: Request<'_>,
    cancel: &CancellationToken,
) -> Result<(Response, Url)> {
    for _ in 0..=MAX_REDIRECTS {
        let response = send_request(&request, cancel)?;
        let next_url = match (response.status(), response.get_header("location")) {
            (301..=303 | 307 | 308, Some(location)) => request.url.join(location),
            _ => return Ok((response, request.url)),
        };
        let next_url = next_url.context(|| "invalid redirect")?;
        if request.url.is_https() && !next_url.is_https() {
            return Err(Error::new(format!("refused a redirect from https to http ({next_url})")));
        }
        if !next_url.is_same_origin(&request.url) {
            request.headers.retain(|(name, _)| !name.eq_ignore_ascii_case("authorization"));
        }
        request.url = next_url;
    }
    Err(Error::new(format!("more than {MAX_REDIRECTS} redirects")))
}
