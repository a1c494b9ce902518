//! Version negotiation, and the requests of each protocol generation.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use serde_json::{Value, json};

use super::connection::{self, Connection, ElicitationHandler, Request};
use super::protocol::{self, DISCOVER, HANDSHAKE_VERSIONS, INITIALIZE, STATELESS_VERSION};
use crate::base::cancel::CancellationToken;
use crate::base::error::{Error, Result};
use crate::base::json::Object;

/// How long `server/discover` may go unanswered before `initialize` is tried. Some servers of the
/// handshake revisions ignore an unknown method.
const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(3);

/// A connection whose protocol revision has been negotiated.
pub struct Session {
    pub connection: Connection,
    pub revision: Revision,
    is_subscribed: AtomicBool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Revision {
    Handshake,
    Stateless { reports_list_changes: bool },
}

impl Session {
    pub fn new(connection: Connection, revision: Revision) -> Self {
        Self { connection, revision, is_subscribed: false.into() }
    }

    /// Sends a request in the form that the revision requires, and returns as
    /// [`Connection::exchange_request`] does.
    pub fn exchange_request(
        &self,
        mut request: Request<'_>,
        elicit: Option<ElicitationHandler<'_>>,
        cancel: &CancellationToken,
    ) -> Result<Option<Object>> {
        match (self.revision, &self.connection) {
            (Revision::Stateless { .. }, _) => add_stateless_metadata(&mut request),
            (Revision::Handshake, Connection::Http(http)) => http.ensure_listener(None, cancel)?,
            (Revision::Handshake, Connection::Stdio(_)) => {}
        }
        self.connection.exchange_request(request, elicit, cancel)
    }

    /// Asks a stateless server to report changes of its tool list. Other servers do so unasked.
    pub fn subscribe_to_list_changes(&self, cancel: &CancellationToken) -> Result<()> {
        if self.revision != (Revision::Stateless { reports_list_changes: true }) {
            return Ok(());
        }
        let params = json!({"notifications": {"toolsListChanged": true}});
        let mut request = build_request("subscriptions/listen", params);
        add_stateless_metadata(&mut request);
        match &self.connection {
            Connection::Http(http) => http.ensure_listener(Some(request), cancel)?,
            Connection::Stdio(_) if self.is_subscribed.swap(true, Relaxed) => {}
            Connection::Stdio(rpc) => rpc.send_untracked_request(request.method, request.params),
        }
        Ok(())
    }
}

/// Returns the revision that the server speaks. Unless `should_discover` is false,
/// `server/discover` is tried before `initialize`. Fails if neither succeeds.
pub fn negotiate_revision(
    connection: &Connection,
    should_discover: bool,
    cancel: &CancellationToken,
) -> Result<Revision> {
    let mut is_discovery_rejected = false;
    if should_discover {
        let timeout = cancel.get_remaining_time().map(|left| DISCOVERY_TIMEOUT.min(left / 2));
        match discover_revision(connection, &cancel.with_timeout(timeout, || Error::new(""))) {
            Ok(Some(revision)) => return Ok(revision),
            result => is_discovery_rejected = result.is_ok(),
        }
        cancel.check()?;
    }
    let params = json!({
        "protocolVersion": HANDSHAKE_VERSIONS[0],
        "capabilities": build_capabilities(),
        "clientInfo": protocol::build_implementation_info(),
    });
    let response = connection.exchange_request(build_request(INITIALIZE, params), None, cancel)?;
    let response = response.unwrap_or_default();
    // A stateless server that was slow to start has missed the first attempt.
    if let Some(code) = connection::get_error_code(&response)
        && (code == protocol::UNSUPPORTED_VERSION || !is_discovery_rejected)
        && let Ok(Some(revision)) = discover_revision(connection, cancel)
    {
        return Ok(revision);
    }
    let result = connection::into_result(response)?;
    if let Connection::Http(http) = connection {
        let version = result["protocolVersion"].as_str().unwrap_or(HANDSHAKE_VERSIONS[0]);
        http.set_handshake_version(version);
    }
    connection.send_notification("notifications/initialized", None, Some(cancel))?;
    Ok(Revision::Handshake)
}

/// Returns the stateless revision, or `None` if the server's response does not offer it.
fn discover_revision(
    connection: &Connection,
    cancel: &CancellationToken,
) -> Result<Option<Revision>> {
    let mut request = build_request(DISCOVER, json!({}));
    add_stateless_metadata(&mut request);
    let response =
        Value::from(connection.exchange_request(request, None, cancel)?.unwrap_or_default());
    let result = &response["result"];
    let mut versions = result["supportedVersions"].as_array().into_iter().flatten();
    let reports_list_changes = result["capabilities"]["tools"]["listChanged"] == true;
    let is_supported = versions.any(|version| version == STATELESS_VERSION);
    Ok(is_supported.then_some(Revision::Stateless { reports_list_changes }))
}

fn build_request(method: &'static str, params: Value) -> Request<'static> {
    Request { method, params, headers: Vec::new(), run_id: "" }
}

fn build_capabilities() -> Value {
    json!({"elicitation": {"form": {}}})
}

fn add_stateless_metadata(request: &mut Request<'_>) {
    let metadata = &mut request.params["_meta"];
    metadata[protocol::META_VERSION] = STATELESS_VERSION.into();
    metadata[protocol::META_CAPABILITIES] = build_capabilities();
    metadata[protocol::META_CLIENT_INFO] = protocol::build_implementation_info();
    let name = request.params["name"].as_str().map(protocol::encode_header_value);
    request.headers.push(("MCP-Protocol-Version".into(), STATELESS_VERSION.into()));
    request.headers.push(("Mcp-Method".into(), request.method.into()));
    request.headers.extend(name.map(|name| ("Mcp-Name".into(), name)));
}
