//! One request and its response over any transport, and the routing of a server's messages.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde_json::{Value, json};

use super::http::HttpConnection;
use super::protocol::{self, CALL_TOOL, CANCELLED, DISCOVER, ELICIT, INITIALIZE};
use crate::base::cancel::CancellationToken;
use crate::base::error::{Error, Result};
use crate::base::json::Object;
use crate::base::{redact, text};
use crate::platform::rpc::{self, PendingRequest, PendingRequests, Route, RpcProcess};

pub enum Connection {
    Stdio(RpcProcess),
    Http(HttpConnection),
}

/// Returns the response fields for the params of an `elicitation/create` request.
pub type ElicitationHandler<'a> = &'a dyn Fn(&Value, &CancellationToken) -> Result<Object>;

pub struct Request<'a> {
    pub method: &'static str,
    pub params: Value,
    /// The HTTP headers of the stateless revision. Empty for a handshake revision.
    pub headers: Vec<(String, String)>,
    pub run_id: &'a str,
}

impl Connection {
    /// Sends `request` and returns the response, or `None` if the server did not process it
    /// because the session has expired. Fails if `cancel` does or the connection breaks.
    pub fn exchange_request(
        &self,
        request: Request<'_>,
        elicit: Option<ElicitationHandler<'_>>,
        cancel: &CancellationToken,
    ) -> Result<Option<Object>> {
        // The stateless revision cancels an HTTP request by closing its response stream.
        let is_cancellable = !matches!(request.method, INITIALIZE | DISCOVER)
            && (request.headers.is_empty() || matches!(self, Self::Stdio(_)));
        let wait = |pending: &PendingRequest<'_>| {
            let response = self.wait_for_response(pending, elicit, cancel);
            if let Err(error) = &response
                && is_cancellable
                && (cancel.check().is_err() || !error.is_recoverable())
            {
                let params = json!({"requestId": pending.id(), "reason": "no longer needed"});
                // The request has failed already, whether or not the server learns of it.
                drop(self.send_notification(CANCELLED, Some(params), None));
            }
            response
        };
        match self {
            Self::Http(http) => http.exchange_request(request, cancel, &wait),
            Self::Stdio(process) => {
                let pending =
                    process.send_request(request.method, request.params, request.run_id)?;
                wait(&pending).map(Some).map_err(|error| match cancel.check() {
                    Err(_) if !error.is_fatal() => process.append_stderr(error),
                    _ => error,
                })
            }
        }
    }

    fn wait_for_response(
        &self,
        request: &PendingRequest<'_>,
        elicit: Option<ElicitationHandler<'_>>,
        cancel: &CancellationToken,
    ) -> Result<Object> {
        loop {
            let message = request.receive_message(None, Some(cancel))?.unwrap_or_default();
            if !message.contains_key("method") {
                return Ok(message);
            }
            let params = message.get("params").unwrap_or_default();
            let cancelled = || protocol::build_result_fields(json!({"action": "cancel"}));
            let result = elicit.map_or_else(|| Ok(cancelled()), |elicit| elicit(params, cancel));
            let fields = result.clone().unwrap_or_else(|_| cancelled());
            match self {
                Self::Stdio(process) => process.send_response(message.get("id"), fields),
                Self::Http(http) => http.send_response(message.get("id"), fields),
            }
            result?;
        }
    }

    /// Sends a notification. Without `cancel`, an HTTP server gets one attempt and a short timeout.
    pub fn send_notification(
        &self,
        method: &str,
        params: Option<Value>,
        cancel: Option<&CancellationToken>,
    ) -> Result<()> {
        match self {
            Self::Stdio(process) => process.send_notification(method, params),
            Self::Http(http) => {
                http.post_message(&protocol::build_request(None, method, params), cancel)?;
            }
        }
        Ok(())
    }

    /// Returns why a stdio server exited, or `None` if it runs or the server is remote.
    pub fn get_exit_error(&self) -> Option<Error> {
        match self {
            Self::Stdio(process) => process.get_exit_error(),
            Self::Http(_) => None,
        }
    }

    /// Whether new requests can be sent.
    pub fn is_open(&self) -> bool {
        match self {
            Self::Stdio(process) => process.get_exit_error().is_none(),
            Self::Http(http) => http.is_open(),
        }
    }
}

/// Routes a server's `message`, which arrived on the response stream of the request `origin_id` if
/// that is known. A change of the tool list increments `list_version`.
pub fn route_message(
    message: &Object,
    origin_id: Option<u64>,
    pending: &PendingRequests,
    list_version: &AtomicU64,
) -> Route {
    let id = message.get("id").filter(|id| !id.is_null());
    // A server's own requests may reuse the client's ids, so `method` is examined first.
    match (message.get("method").and_then(Value::as_str), id) {
        (Some("notifications/tools/list_changed"), None) => {
            list_version.fetch_add(1, Relaxed);
            Route::Ignore
        }
        (_, None) => Route::Ignore,
        (None, Some(id)) => rpc::parse_request_id(id).map_or(Route::Ignore, Route::Deliver),
        (Some("ping"), _) => Route::Respond(protocol::build_result_fields(json!({}))),
        (Some(ELICIT), _) => origin_id.map_or_else(|| route_elicitation(pending), Route::Deliver),
        _ => Route::Respond(protocol::build_error_fields(
            protocol::METHOD_NOT_FOUND,
            "Method not found",
        )),
    }
}

/// Routes an elicitation that does not name its tool call, and never to another run's call.
fn route_elicitation(pending: &PendingRequests) -> Route {
    let mut calls = pending.entries().iter().filter(|entry| entry.method == CALL_TOOL);
    let reason = match calls.next() {
        Some(oldest) if calls.all(|call| call.run_id == oldest.run_id) => {
            return Route::Deliver(oldest.id);
        }
        Some(_) => "heddle cannot tell which of several concurrent runs this elicitation is for",
        None => "heddle accepts an elicitation only during a tool call",
    };
    Route::Respond(protocol::build_error_fields(protocol::INVALID_REQUEST, reason))
}

/// Returns the code of the error in `response`, if it has one.
pub fn get_error_code(response: &Object) -> Option<i64> {
    response.get("error")?["code"].as_i64()
}

/// Returns the result object of `response`, or fails with its error.
pub fn into_result(mut response: Object) -> Result<Value> {
    if let Some(error) = response.get("error").filter(|error| !error.is_null()) {
        let mut message = match (error["message"].as_str(), error.get("code")) {
            (Some(message), Some(code)) => format!("{message} (error {code})"),
            _ => error.to_string(),
        };
        if error["code"] == protocol::UNSUPPORTED_VERSION {
            message += &format!("; it supports {}", error["data"]["supported"]);
        }
        return Err(build_server_error(&message));
    }
    let result = response.get_mut("result").map(Value::take).filter(Value::is_object);
    result.ok_or_else(|| Error::new("its response has neither a result object nor an error"))
}

/// Returns an error with a server's `message`. Models and sessions receive it too, so secrets are
/// masked here, before truncation can split one.
pub fn build_server_error(message: &str) -> Error {
    Error::new(redact::mask_and_truncate(message, text::MAX_EXCERPT_BYTES))
}
