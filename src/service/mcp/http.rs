//! The HTTP transports. Streamable HTTP returns each response on its own POST. The older SSE
//! transport returns them all on one GET stream, whose first event names the URL to POST to.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use serde_json::Value;

use super::connection::{self, Request};
use super::endpoint::Endpoint;
use super::protocol::{self, DISCOVER, INITIALIZE};
use crate::base::cancel::CancellationToken;
use crate::base::error::{Context, Error, Result};
use crate::base::json::Object;
use crate::format::document;
use crate::lock;
use crate::platform::http::{self, Response, SseReader, Url};
use crate::platform::rpc::{Peer, PendingRequest, PendingRequests, Route};

const MAX_BODY_MIB: u64 = 16;
/// The timeout of a request whose outcome does not matter.
const NOTIFICATION_TIMEOUT: Duration = Duration::from_secs(1);
/// The timeout for posting the response to a server's request.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(30);
/// How many times in a row a stream is resumed without a new event.
const MAX_RESUME_ATTEMPTS: usize = 3;
const DEFAULT_RESUME_DELAY_MS: u64 = 1000;

/// Dropping this ends the listener thread and the session.
pub struct HttpConnection {
    peer: Arc<HttpPeer>,
    listener: Mutex<Listener>,
}

/// The thread that reads the stream of server-initiated messages.
#[derive(Default)]
struct Listener {
    thread: Option<JoinHandle<()>>,
    is_unsupported: bool,
}

struct HttpPeer {
    endpoint: Endpoint,
    pending: Mutex<PendingRequests>,
    list_version: Arc<AtomicU64>,
    /// Cancelled when the connection is dropped.
    lifetime: CancellationToken,
    /// Set only for the SSE transport.
    message_url: OnceLock<Url>,
    session_id: OnceLock<String>,
    handshake_version: OnceLock<String>,
    is_session_expired: AtomicBool,
}

impl HttpConnection {
    pub fn new(endpoint: Endpoint, list_version: Arc<AtomicU64>) -> Self {
        let peer = HttpPeer {
            endpoint,
            pending: Mutex::default(),
            list_version,
            lifetime: CancellationToken::default().create_child(),
            message_url: OnceLock::new(),
            session_id: OnceLock::new(),
            handshake_version: OnceLock::new(),
            is_session_expired: false.into(),
        };
        Self { peer: peer.into(), listener: Mutex::default() }
    }

    pub fn is_open(&self) -> bool {
        !self.peer.is_session_expired.load(Relaxed)
            && lock(&self.peer.pending).connection_error().is_none()
    }

    /// Sends `version` as `MCP-Protocol-Version` from now on.
    pub fn set_handshake_version(&self, version: &str) {
        self.peer.handshake_version.get_or_init(|| version.into());
    }

    /// Opens the stream of the SSE transport, and waits for its `endpoint` event.
    pub fn open_sse_stream(&self, cancel: &CancellationToken) -> Result<()> {
        let opened = self.start_listener(
            &mut lock(&self.listener),
            &|peer, id, _| {
                let error = peer.read_sse_stream(id).err().unwrap_or_else(stream_ended_error);
                lock(&peer.pending).close(error);
            },
            None,
        )?;
        opened.receive_message(None, Some(cancel)).map(drop)
    }

    /// Opens the stream of server-initiated messages, unless it is open or the server has none:
    /// with a GET, or by posting `subscription`. A stream that a proxy has closed is reopened.
    pub fn ensure_listener(
        &self,
        subscription: Option<Request<'static>>,
        cancel: &CancellationToken,
    ) -> Result<()> {
        let mut listener = lock(&self.listener);
        let is_running = listener.thread.as_ref().is_some_and(|thread| !thread.is_finished());
        if is_running || listener.is_unsupported || self.peer.message_url.get().is_some() {
            return Ok(());
        }
        let opened =
            self.start_listener(&mut listener, &HttpPeer::read_server_stream, subscription)?;
        // A message sent before the stream opens may be lost. But some servers withhold the
        // response head until their first event, so the wait is short.
        let result = opened.receive_message(Some(NOTIFICATION_TIMEOUT), Some(cancel));
        cancel.check()?;
        listener.is_unsupported = result.is_err();
        Ok(())
    }

    /// Runs `listen` on a new thread. The returned request gets a message once the stream is open.
    fn start_listener(
        &self,
        listener: &mut Listener,
        listen: &'static (dyn Fn(&HttpPeer, u64, Option<Request<'_>>) + Sync),
        subscription: Option<Request<'static>>,
    ) -> Result<PendingRequest<'_>> {
        let opened = PendingRequest::register(&*self.peer, "listen", "")?;
        let (peer, id) = (self.peer.clone(), opened.id());
        let thread = thread::Builder::new().spawn(move || listen(&peer, id, subscription));
        listener.thread = Some(thread.context(|| "cannot start a thread")?);
        Ok(opened)
    }

    /// Posts `request` on another thread, so that `wait` can serve an elicitation from any stream.
    /// Returns as [`connection::Connection::exchange_request`] does.
    pub fn exchange_request(
        &self,
        request: Request<'_>,
        cancel: &CancellationToken,
        wait: &dyn Fn(&PendingRequest<'_>) -> Result<Object>,
    ) -> Result<Option<Object>> {
        let peer = &*self.peer;
        let pending = PendingRequest::register(peer, request.method, request.run_id)?;
        let (id, reader_cancel) = (pending.id(), cancel.create_child());
        let response = thread::scope(|scope| {
            let read_response = || {
                if let Err(error) = peer.post_request(id, request, &reader_cancel) {
                    lock(&peer.pending).fail_request(id, error);
                }
            };
            thread::Builder::new().spawn_scoped(scope, read_response)?;
            let response = wait(&pending);
            reader_cancel.cancel(stream_ended_error());
            response
        })?;
        Ok(Some(response).filter(|response| !response.is_empty()))
    }

    /// Posts a notification. Without `cancel`, it gets one attempt and a short timeout.
    pub fn post_message(&self, message: &Value, cancel: Option<&CancellationToken>) -> Result<()> {
        let default_cancel = create_timeout(&CancellationToken::default(), NOTIFICATION_TIMEOUT);
        let (allows_retry, cancel) = (cancel.is_some(), cancel.unwrap_or(&default_cancel));
        let response =
            self.peer.send_http_request("POST", Some(message), Vec::new(), allows_retry, cancel)?;
        self.peer.endpoint.check_status(response).map(Response::release_connection)
    }

    pub fn send_response(&self, id: Option<&Value>, fields: Object) {
        self.peer.send_response(id, fields);
    }
}

impl Drop for HttpConnection {
    fn drop(&mut self) {
        self.peer.lifetime.cancel(stream_ended_error());
        drop(lock(&self.listener).thread.take().map(JoinHandle::join));
        if self.peer.session_id.get().is_some() && self.is_open() {
            let cancel = create_timeout(&CancellationToken::default(), NOTIFICATION_TIMEOUT);
            drop(self.peer.send_http_request("DELETE", None, Vec::new(), false, &cancel));
        }
    }
}

impl Peer for HttpPeer {
    fn pending_requests(&self) -> &Mutex<PendingRequests> {
        &self.pending
    }

    fn route_message(&self, message: Object, byte_count: usize) {
        if !message.is_empty() {
            self.route_stream_message(message, byte_count, None);
        }
    }
}

impl HttpPeer {
    /// Sends one HTTP request with `headers` and those of the session.
    fn send_http_request(
        &self,
        method: &str,
        message: Option<&Value>,
        headers: Vec<(String, String)>,
        allows_retry: bool,
        cancel: &CancellationToken,
    ) -> Result<Response> {
        let body = message.map(Value::to_string);
        let url = self.message_url.get().unwrap_or(&self.endpoint.url);
        let mut request = http::Request::new(method, url.clone());
        (request.body, request.headers) = (body.as_deref().map(str::as_bytes), headers);
        self.session_id.get().inspect(|id| request.set_header("Mcp-Session-Id", *id));
        self.handshake_version.get().inspect(|it| request.set_header("MCP-Protocol-Version", *it));
        self.endpoint.send_request(request, allows_retry, cancel)
    }

    fn send_response(&self, id: Option<&Value>, fields: Object) {
        let message = protocol::build_message(id.cloned(), fields);
        let cancel = create_timeout(&self.lifetime, RESPONSE_TIMEOUT);
        // If this fails, the call that the server is working on fails or times out.
        drop(self.send_http_request("POST", Some(&message), Vec::new(), true, &cancel));
    }

    /// Wakes the request `id` with an empty message.
    fn signal_request(&self, id: u64) -> Result<()> {
        lock(&self.pending).deliver_message(id, Object::new(), 0)
    }

    /// Posts `request` and routes the messages in the HTTP response, up to the one for `id`. An
    /// empty message reports an expired session. Fails if there is no response for `id`.
    fn post_request(
        &self,
        id: u64,
        request: Request<'_>,
        cancel: &CancellationToken,
    ) -> Result<()> {
        let Request { method, params, headers, .. } = request;
        let is_resumable = headers.is_empty();
        let message = protocol::build_request(Some(id), method, Some(params));
        let response =
            self.send_http_request("POST", Some(&message), headers, method != DISCOVER, cancel)?;
        if response.status() == 404 && self.session_id.get().is_some() {
            self.is_session_expired.store(true, Relaxed);
            return self.signal_request(id);
        }
        if !response.is_success() {
            // The stateless revision reports protocol errors with these statuses.
            let has_rpc_error = matches!(response.status(), 400 | 404);
            let is_routed = Cell::new(false);
            let error = self.endpoint.build_status_error(response, &|body| {
                is_routed.set(has_rpc_error && self.route_body(id, body.as_bytes()));
            });
            return if is_routed.get() { Ok(()) } else { Err(error) };
        }
        if let Some(session_id) = response.get_header("mcp-session-id")
            && method == INITIALIZE
        {
            self.session_id.get_or_init(|| session_id.into());
        }
        if self.message_url.get().is_some() {
            response.release_connection();
            return Ok(());
        }
        if response.is_event_stream() {
            return self.read_response_stream(id, response, is_resumable, cancel);
        }
        let body = response.read_text(MAX_BODY_MIB)?;
        document::check_program_output_size(body.as_bytes())?;
        if self.route_body(id, body.as_bytes()) {
            return Ok(());
        }
        let excerpt = http::format_excerpt(&body);
        Err(Error::new(format!("its HTTP response is not a response to {method}: {excerpt:?}"))
            .with_hint("check that url is that of a streamable HTTP server"))
    }

    /// Routes the response to the request `id` in a JSON `body`, and returns whether there is one.
    fn route_body(&self, id: u64, body: &[u8]) -> bool {
        parse_messages(body).any(|mut message| {
            // An error that the server could not match to a request has no id, or an arbitrary one.
            if connection::get_error_code(&message).is_some() && message.contains_key("jsonrpc") {
                message.insert("id".into(), id.into());
            }
            self.route_stream_message(message, body.len(), Some(id))
        })
    }

    /// Routes events until the response to `id`. If `is_resumable`, a stream that ends earlier is
    /// resumed after its last event, which does not repeat the request.
    fn read_response_stream(
        &self,
        id: u64,
        response: Response,
        is_resumable: bool,
        cancel: &CancellationToken,
    ) -> Result<()> {
        let mut events = SseReader::new(response);
        let (mut last_event_id, mut delay_ms) = (None, DEFAULT_RESUME_DELAY_MS);
        let mut attempt_count = 0;
        loop {
            let error = match self.route_events(&mut events, Some(id)) {
                Ok(true) => return Ok(()),
                result => result.err().unwrap_or_else(stream_ended_error),
            };
            if events.last_event_id.is_some() && events.last_event_id != last_event_id {
                (last_event_id, attempt_count) = (events.last_event_id.take(), 0);
            }
            attempt_count += 1;
            let can_resume = is_resumable && attempt_count <= MAX_RESUME_ATTEMPTS;
            let Some(event_id) = last_event_id.clone().filter(|_| can_resume) else {
                return Err(error);
            };
            delay_ms = events.retry_ms.unwrap_or(delay_ms);
            cancel.sleep(Duration::from_millis(delay_ms))?;
            let headers = vec![("Last-Event-ID".into(), event_id)];
            let response = self.send_http_request("GET", None, headers, true, cancel);
            let response = response.and_then(|response| self.endpoint.check_status(response));
            events = SseReader::new(response.context(|| "cannot resume its stream")?);
        }
    }

    /// Routes events until the response to `origin_id`, and returns whether that arrived.
    fn route_events(
        &self,
        events: &mut SseReader<Response>,
        origin_id: Option<u64>,
    ) -> Result<bool> {
        for event in events {
            let event = event?;
            document::check_program_output_size(event.data.as_bytes())?;
            // Some servers send events without JSON to keep the stream alive.
            if matches!(event.name.as_str(), "" | "message")
                && parse_messages(event.data.as_bytes())
                    .any(|message| self.route_stream_message(message, event.data.len(), origin_id))
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Routes `message`, and returns whether it is the response to the request `origin_id`.
    fn route_stream_message(
        &self,
        mut message: Object,
        byte_count: usize,
        origin_id: Option<u64>,
    ) -> bool {
        self.endpoint.mask_secrets(&mut message);
        let mut pending = lock(&self.pending);
        match connection::route_message(&message, origin_id, &pending, &self.list_version) {
            Route::Deliver(id) => {
                let is_response = origin_id == Some(id) && !message.contains_key("method");
                if let Err(error) = pending.deliver_message(id, message, byte_count) {
                    pending.fail_request(id, error);
                }
                return is_response;
            }
            Route::Respond(fields) => {
                drop(pending);
                self.send_response(message.get("id"), fields);
            }
            Route::Ignore | Route::Fatal(_) => {}
        }
        false
    }

    /// Reads the server-initiated messages of streamable HTTP, and signals `id` once it can.
    fn read_server_stream(&self, id: u64, subscription: Option<Request<'_>>) {
        let is_subscription = subscription.is_some();
        let response = match subscription {
            Some(Request { method, params, headers, .. }) => {
                let message = protocol::build_request(Some(id), method, Some(params));
                self.send_http_request("POST", Some(&message), headers, false, &self.lifetime)
            }
            None => self.send_http_request("GET", None, Vec::new(), false, &self.lifetime),
        };
        match response {
            Ok(response) if response.is_success() && response.is_event_stream() => {
                drop(self.signal_request(id));
                drop(self.route_events(&mut SseReader::new(response), None));
                // Changes go unreported from now on. Listing the tools again renews the subscription.
                self.list_version.fetch_add(is_subscription.into(), Relaxed);
            }
            _ => lock(&self.pending).fail_request(id, stream_ended_error()),
        }
    }

    /// Reads the stream of the SSE transport to its end, and signals `id` after `endpoint`.
    fn read_sse_stream(&self, id: u64) -> Result<()> {
        let response = self.send_http_request("GET", None, Vec::new(), true, &self.lifetime)?;
        let mut events = SseReader::new(self.endpoint.check_status(response)?);
        let event = events.find(|event| event.as_ref().map_or(true, |it| it.name == "endpoint"));
        let event = event.ok_or_else(|| {
            Error::new("its stream has no endpoint event")
                .with_hint("check that url is that of an SSE server")
        })??;
        let url = self.endpoint.url.join(event.data.trim()).context(|| "its endpoint event")?;
        if !url.is_same_origin(&self.endpoint.url) {
            let authority = url.format_authority();
            return Err(Error::new(format!(
                "its endpoint event names another origin, {authority}"
            )));
        }
        self.message_url.get_or_init(|| url);
        self.signal_request(id)?;
        self.route_events(&mut events, None).map(drop)
    }
}

/// Iterates over the messages in a body or an event: one, a batch, or none if it is not JSON.
fn parse_messages(bytes: &[u8]) -> impl Iterator<Item = Object> {
    let batch = match document::parse_json_lossy(bytes).unwrap_or_default() {
        Value::Array(batch) => batch,
        message => vec![message],
    };
    batch.into_iter().filter_map(|mut message| message.as_object_mut().map(std::mem::take))
}

fn create_timeout(parent: &CancellationToken, timeout: Duration) -> CancellationToken {
    parent.with_timeout(Some(timeout), || Error::new("timed out"))
}

fn stream_ended_error() -> Error {
    Error::new("its stream ended before the response")
}
