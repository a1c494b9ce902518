//! The MCP front end: each agent is a tool, in the stateless and the handshake revisions.

mod call;
mod elicitation;
mod http;
mod stdio;
mod tools;

use std::sync::Mutex;

use serde_json::{Value, json};

pub use http::{delete_session, post_message};

use super::Server;
use crate::base::cancel::CancellationToken;
use crate::base::error::{Error, ErrorKind};
use crate::base::json::{self, Object};
use crate::base::text;
use crate::format::document;
use crate::lock;
use crate::platform::rpc::{self, Peer, PendingRequests};
use crate::service::mcp::protocol::{self, HANDSHAKE_VERSIONS, STATELESS_VERSION};

/// How long a stateless client may cache a list, which only a reload changes.
const LIST_TTL_MS: u64 = 60_000;

/// The state that outlives a request.
#[derive(Default)]
pub struct McpState {
    /// The tool calls that a notification can cancel, each with its session and request id.
    active_calls: Mutex<Vec<(String, Value, CancellationToken)>>,
    /// The questions that await a client's response. Their `run_id` is the client's session id.
    elicitations: Mutex<PendingRequests>,
    suspended_calls: call::SuspendedCalls,
}

/// A request that has been validated.
struct RpcRequest {
    id: Value,
    method: String,
    params: Value,
    is_stateless: bool,
}

struct RpcError {
    code: i64,
    message: String,
    data: Value,
    /// The HTTP status if the server is overloaded or draining.
    retryable_status: Option<u16>,
}

/// The connection on which a request arrived.
struct Client<'a> {
    session_id: &'a str,
    /// Whether the client declared form elicitation in `initialize`.
    has_declared_elicitation: bool,
    /// Sends a notification or a request. `None` if the client accepts only the response.
    send_message: Option<&'a (dyn Fn(Value) + Sync)>,
    /// Called when a run starts, after which the request can no longer be rejected.
    on_run_start: &'a (dyn Fn() + Sync),
    traceparent: Option<&'a str>,
    cancel: &'a CancellationToken,
}

/// Makes a call cancellable by notification until this is dropped.
struct CallRegistration<'a> {
    state: &'a McpState,
    session_id: &'a str,
    request_id: Value,
    cancel: CancellationToken,
}

impl RpcError {
    fn new(code: i64, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), data: Value::Null, retryable_status: None }
    }

    fn unsupported_version(requested: &str) -> Self {
        let data = json!({"supported": list_versions(), "requested": requested});
        Self { data, ..Self::new(protocol::UNSUPPORTED_VERSION, "Unsupported protocol version") }
    }
}

impl RpcRequest {
    fn get_metadata(&self, key: &str) -> &Value {
        &self.params["_meta"][key]
    }

    /// Fails unless a stateless request names a supported version and the client's capabilities.
    fn check_metadata(&self) -> Result<(), RpcError> {
        let has_capabilities = self.get_metadata(protocol::META_CAPABILITIES).is_object();
        match self.get_metadata(protocol::META_VERSION).as_str() {
            Some(STATELESS_VERSION) if has_capabilities => Ok(()),
            Some(STATELESS_VERSION) | None => Err(RpcError::new(
                protocol::INVALID_PARAMS,
                format!(
                    "params._meta needs {} and {}",
                    protocol::META_VERSION,
                    protocol::META_CAPABILITIES
                ),
            )),
            Some(version) => Err(RpcError::unsupported_version(version)),
        }
    }
}

impl McpState {
    /// Parses a message from the session `session_id`. Returns it if it is a request, and applies
    /// it if it is a notification or a response. Fails if it is not a JSON-RPC message.
    fn receive_message(
        &self,
        bytes: &[u8],
        session_id: &str,
    ) -> Result<Option<RpcRequest>, RpcError> {
        let message = document::check_program_output_size(bytes)
            .and_then(|()| document::parse_user_json("message", bytes))
            .map_err(|error| RpcError::new(protocol::PARSE_ERROR, error.message()))?;
        let mut message = json::into_object(message);
        let is_response = message.contains_key("result") || message.contains_key("error");
        let [version, id, method, params] =
            ["jsonrpc", "id", "method", "params"].map(|key| json::take_field(&mut message, key));
        match (method, &id) {
            (Value::String(method), Value::String(_) | Value::Number(_)) if version == "2.0" => {
                let is_stateless = method == protocol::DISCOVER
                    || params["_meta"].get(protocol::META_VERSION).is_some();
                return Ok(Some(RpcRequest { id, method, params, is_stateless }));
            }
            (Value::String(method), Value::Null) if version == "2.0" => {
                if method == protocol::CANCELLED {
                    self.cancel_calls(session_id, Some(&params["requestId"]));
                }
            }
            (Value::Null, _) if is_response => self.deliver_response(session_id, &id, message),
            _ => {
                let message = "expected one JSON-RPC 2.0 request, notification or response";
                return Err(RpcError::new(protocol::INVALID_REQUEST, message));
            }
        }
        Ok(None)
    }

    /// Passes `response` to the question `id`, if that was put to the session `session_id`.
    fn deliver_response(&self, session_id: &str, id: &Value, response: Object) {
        let mut pending = lock(&self.elicitations);
        let id = rpc::parse_request_id(id).unwrap_or_default();
        if pending.entries().iter().any(|entry| entry.id == id && entry.run_id == session_id) {
            drop(pending.deliver_message(id, response, 0));
        }
    }

    fn register_call<'a>(
        &'a self,
        session_id: &'a str,
        request: &RpcRequest,
        parent: &CancellationToken,
    ) -> CallRegistration<'a> {
        let (request_id, cancel) = (request.id.clone(), parent.create_child());
        lock(&self.active_calls).push((session_id.into(), request_id.clone(), cancel.clone()));
        CallRegistration { state: self, session_id, request_id, cancel }
    }

    /// Cancels the call `request_id` of the session `session_id`, or all of its calls.
    fn cancel_calls(&self, session_id: &str, request_id: Option<&Value>) {
        for (session, id, cancel) in lock(&self.active_calls).iter() {
            if session == session_id && request_id.is_none_or(|request_id| request_id == id) {
                cancel.cancel(Error::with_kind(
                    ErrorKind::Cancelled,
                    "the client cancelled the call",
                ));
            }
        }
    }
}

impl Drop for CallRegistration<'_> {
    fn drop(&mut self) {
        let mut calls = lock(&self.state.active_calls);
        let index = calls.iter().position(|it| it.0 == self.session_id && it.1 == self.request_id);
        index.map(|index| calls.swap_remove(index));
    }
}

impl Peer for McpState {
    fn pending_requests(&self) -> &Mutex<PendingRequests> {
        &self.elicitations
    }

    /// A repeated response to a question is ignored.
    fn route_message(&self, _: Object, _: usize) {}
}

/// Returns the result of `request`. A failed run is a result too, with `isError`.
fn handle_request(
    server: &Server<'_>,
    request: &RpcRequest,
    client: &Client<'_>,
) -> Result<Value, RpcError> {
    if request.is_stateless {
        request.check_metadata()?;
    }
    let capabilities = json!({"tools": {}});
    let mut result = match (request.method.as_str(), request.is_stateless) {
        (protocol::DISCOVER, _) => {
            json!({"supportedVersions": list_versions(), "capabilities": capabilities})
        }
        (protocol::INITIALIZE, false) => {
            let mut versions = HANDSHAKE_VERSIONS.into_iter();
            let version = versions.find(|version| request.params["protocolVersion"] == *version);
            json!({
                "protocolVersion": version.unwrap_or(HANDSHAKE_VERSIONS[0]),
                "capabilities": capabilities,
                "serverInfo": protocol::build_implementation_info(),
            })
        }
        ("ping", false) => json!({}),
        (protocol::LIST_TOOLS, _) => json!({"tools": tools::describe_tools(&server.list_agents())}),
        (protocol::CALL_TOOL, _) => call::call_tool(server, request, client)?,
        (method, _) => {
            let message = format!("there is no method {:?}", text::truncate(method, 200));
            return Err(RpcError::new(protocol::METHOD_NOT_FOUND, message));
        }
    };
    if request.is_stateless {
        if result.get("resultType").is_none() {
            result["resultType"] = "complete".into();
        }
        if request.method != protocol::CALL_TOOL {
            (result["ttlMs"], result["cacheScope"]) = (LIST_TTL_MS.into(), "private".into());
        }
        result["_meta"][protocol::META_SERVER_INFO] = protocol::build_implementation_info();
    }
    Ok(result)
}

fn build_response(id: Value, result: Result<Value, RpcError>) -> Value {
    let fields = result.map_or_else(
        |RpcError { code, message, data, .. }| {
            let mut fields = protocol::build_error_fields(code, &message);
            if !data.is_null() {
                fields["error"]["data"] = data;
            }
            fields
        },
        protocol::build_result_fields,
    );
    protocol::build_message(Some(id), fields)
}

fn list_versions() -> Value {
    [STATELESS_VERSION].into_iter().chain(HANDSHAKE_VERSIONS).collect()
}

/// Whether a client's `capabilities` include form elicitation, which an empty object implies.
fn supports_forms(capabilities: &Value) -> bool {
    let modes = capabilities["elicitation"].as_object();
    modes.is_some_and(|modes| modes.is_empty() || modes.contains_key("form"))
}
