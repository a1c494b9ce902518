//! Sends spans to an OTLP collector as JSON, from a background thread.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use serde_json::json;

use super::encode_attributes;
use crate::base::cancel::CancellationToken;
use crate::base::error::{Context, Error, Result};
use crate::base::{environment, redact};
use crate::lock;
use crate::platform::http::{self, Request, TlsConfig, Url};

/// How long spans are collected into one request.
const BATCH_DELAY: Duration = Duration::from_millis(200);
/// A batch ends with the span that exceeds this size. Collectors limit a request to a few MiB.
const MAX_BATCH_BYTES: usize = 1 << 20;
/// While this many batches await the collector, new spans are dropped.
const MAX_QUEUED_BATCHES: usize = 8;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_DELAYS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(4)];
/// How long the last spans can delay the process's exit, over http and over https.
const FLUSH_TIMEOUTS: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(1)];

pub struct TraceExporter {
    /// Whether spans contain prompts, replies, tool arguments and error messages.
    pub(super) captures_content: bool,
    state: Arc<SharedState>,
}

struct SharedState {
    url: Url,
    headers: Vec<(String, String)>,
    tls: TlsConfig,
    /// The request body up to the first span.
    body_prefix: String,
    queue: Mutex<Queue>,
    queue_changed: Condvar,
    cancel: CancellationToken,
}

#[derive(Default)]
struct Queue {
    /// Each is a comma-separated list of spans.
    batches: Vec<String>,
    is_closed: bool,
    has_thread_exited: bool,
    last_error: Option<Error>,
}

impl TraceExporter {
    /// Returns the exporter that the `OTEL_*` variables configure, or `None` if they name no
    /// endpoint or disable tracing. Fails if the endpoint is not a URL.
    pub fn from_environment() -> Result<Option<Self>> {
        let get_variable = |name: &str| environment::get_variable(name).unwrap_or_default();
        let get_keyword = |name: &str| get_variable(name).trim().to_ascii_lowercase();
        let get_setting = |suffix: &str| {
            let get =
                |signal| environment::get_variable(&format!("OTEL_EXPORTER_OTLP_{signal}{suffix}"));
            get("TRACES_").or_else(|| get(""))
        };
        let Some(endpoint) = get_setting("ENDPOINT") else { return Ok(None) };
        if get_keyword("OTEL_SDK_DISABLED") == "true"
            || get_keyword("OTEL_TRACES_EXPORTER") == "none"
        {
            return Ok(None);
        }
        let mut url = Url::parse_or_http(endpoint.trim()).context(|| "the OTLP endpoint")?;
        if get_variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT").is_empty() {
            url = url.with_path(&format!("{}/v1/traces", url.path().trim_end_matches('/')));
        }
        let headers = parse_pairs(&get_setting("HEADERS").unwrap_or_default());
        for (name, value) in &headers {
            if ["auth", "key", "token"].iter().any(|it| name.to_ascii_lowercase().contains(it)) {
                redact::register_secret(value.rsplit(' ').next().unwrap_or_default());
            }
        }
        let mut resource = json!({"service.name": "heddle"});
        for (key, value) in parse_pairs(&get_variable("OTEL_RESOURCE_ATTRIBUTES")) {
            resource[key] = value.into();
        }
        if let Some(name) = environment::get_variable("OTEL_SERVICE_NAME") {
            resource["service.name"] = name.into();
        }
        let body_prefix = format!(
            r#"{{"resourceSpans":[{{"resource":{{"attributes":{}}},"scopeSpans":[{{"scope":{},"spans":["#,
            encode_attributes(&resource),
            json!({"name": "heddle", "version": env!("CARGO_PKG_VERSION")}),
        );
        let tls = TlsConfig {
            key_file: get_setting("CLIENT_KEY"),
            cert_file: get_setting("CLIENT_CERTIFICATE"),
            ca_file: get_setting("CERTIFICATE"),
        };
        let state = Arc::new(SharedState {
            url,
            headers,
            tls,
            body_prefix,
            queue: Mutex::default(),
            queue_changed: Condvar::new(),
            cancel: CancellationToken::default().create_child(),
        });
        let thread_state = state.clone();
        thread::Builder::new().spawn(move || thread_state.export_batches())?;
        let capture = get_keyword("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT");
        let captures_content = matches!(capture.as_str(), "true" | "span_only" | "span_and_event");
        Ok(Some(Self { captures_content, state }))
    }

    /// Queues the JSON of a span, or drops it if the queue is full. It never waits for the network.
    pub(super) fn enqueue_span(&self, span: &str) {
        let queue = &mut *lock(&self.state.queue);
        let is_full = queue.batches.len() >= MAX_QUEUED_BATCHES;
        match queue.batches.last_mut() {
            Some(batch) if batch.len() < MAX_BATCH_BYTES => batch.extend([",", span]),
            _ if is_full => queue.last_error = Some(Error::new("its queue was full")),
            _ => {
                queue.batches.push(span.into());
                self.state.queue_changed.notify_all();
            }
        }
    }

    /// Sends the queued spans, waits briefly for that, and stops. Fails if spans were lost.
    pub fn shut_down(&self) -> Result<()> {
        let state = &self.state;
        if std::mem::replace(&mut lock(&state.queue).is_closed, true) {
            return Ok(());
        }
        state.queue_changed.notify_all();
        let timeout = FLUSH_TIMEOUTS[usize::from(state.url.is_https())];
        drop(state.wait_for_queue(timeout, &|queue| queue.has_thread_exited));
        // The thread may be in a name lookup, which cannot be cancelled, so it is not joined.
        state.cancel.cancel(Error::new("it did not respond in time"));
        let mut queue = state.wait_for_queue(timeout / 10, &|queue| queue.has_thread_exited);
        let error = queue.last_error.take();
        error.map_or(Ok(()), Err).context(|| format!("spans may not have reached {}", state.url))
    }
}

impl Drop for TraceExporter {
    fn drop(&mut self) {
        drop(self.shut_down());
    }
}

impl SharedState {
    /// Locks the queue once `is_done` holds for it or `timeout` has elapsed.
    fn wait_for_queue(
        &self,
        timeout: Duration,
        is_done: &dyn Fn(&Queue) -> bool,
    ) -> MutexGuard<'_, Queue> {
        let result =
            self.queue_changed.wait_timeout_while(lock(&self.queue), timeout, |it| !is_done(it));
        result.unwrap_or_else(PoisonError::into_inner).0
    }

    /// Sends batches until the queue is closed and empty.
    fn export_batches(&self) {
        loop {
            drop(self.wait_for_queue(Duration::MAX, &|it| it.is_closed || !it.batches.is_empty()));
            let mut queue =
                self.wait_for_queue(BATCH_DELAY, &|it| it.is_closed || it.batches.len() > 1);
            if queue.batches.is_empty() {
                queue.has_thread_exited = true;
                return self.queue_changed.notify_all();
            }
            let body = [&self.body_prefix, &queue.batches.remove(0), "]}]}]}"].concat();
            drop(queue);
            if let Err(error) = self.send_batch(&body) {
                lock(&self.queue).last_error = Some(error);
            }
        }
    }

    /// Posts `body`, and retries what OTLP calls a transient failure unless the queue is closed.
    fn send_batch(&self, body: &str) -> Result<()> {
        let mut request = Request::new("POST", self.url.clone());
        (request.headers, request.body) = (self.headers.clone(), Some(body.as_bytes()));
        request.tls = Some(&self.tls);
        request.set_header("Content-Type", "application/json");
        let mut delays = RETRY_DELAYS.into_iter();
        loop {
            let cancel =
                self.cancel.with_timeout(Some(REQUEST_TIMEOUT), || Error::new("timed out"));
            let (is_transient, error) = match http::send_request(&request, &cancel) {
                Ok(response) if response.is_success() => {
                    response.release_connection();
                    return Ok(());
                }
                Ok(response) => {
                    (matches!(response.status(), 408 | 429 | 502..=504), response.into_error())
                }
                Err(error) => (true, error),
            };
            match delays.next().filter(|_| is_transient) {
                Some(delay) if !self.wait_for_queue(delay, &|queue| queue.is_closed).is_closed => {}
                _ => return Err(error),
            }
        }
    }
}

/// Parses `key=value,key=value`, whose values are percent-encoded.
fn parse_pairs(text: &str) -> Vec<(String, String)> {
    let decode = |text: &str| String::from_utf8_lossy_owned(http::percent_decode(text.trim()));
    let pairs = text.split(',').filter_map(|pair| pair.split_once('='));
    pairs.map(|(key, value)| (decode(key), decode(value))).collect()
}
