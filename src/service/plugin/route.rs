//! Routes each line that a plugin writes to the call that it belongs to.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde_json::Value;

use crate::base::error::{Error, Result};
use crate::base::event::error_to_json;
use crate::base::json::Object;
use crate::base::text;
use crate::platform::rpc::{self, PendingRequests, Route};

pub const PROTOCOL_VERSION: u32 = 1;
/// The id of `init`, which is every process's first request.
const INIT_REQUEST_ID: u64 = 1;
/// How many characters of an invalid line an error quotes.
const MAX_QUOTED_CHARS: usize = 200;

/// The routing state of one plugin process.
pub struct PluginRouter {
    capabilities: Vec<&'static str>,
    /// Whether the process has sent a `runTool` without `call`.
    omits_call_id: AtomicBool,
    /// Whether the process may still be working on a call that was cancelled.
    pub has_cancelled_call: AtomicBool,
}

impl PluginRouter {
    pub fn new(capabilities: Vec<&'static str>) -> Self {
        Self { capabilities, omits_call_id: false.into(), has_cancelled_call: false.into() }
    }

    /// Whether a request from the process may belong to a cancelled call without saying so.
    pub fn has_ambiguous_requests(&self) -> bool {
        self.omits_call_id.load(Relaxed) && self.has_cancelled_call.load(Relaxed)
    }

    pub fn route_message(&self, line: Result<&Object, &[u8]>, pending: &PendingRequests) -> Route {
        let message = match line {
            Ok(message) => message,
            Err(line) => return Route::Fatal(invalid_line_error(line)),
        };
        if let Some(method) = message.get("method").and_then(Value::as_str) {
            let call_id = &message.get("params").unwrap_or_default()["call"];
            return match self.find_serving_request(method, call_id, pending) {
                Ok(id) => Route::Deliver(id),
                Err(error) => Route::Respond(build_response(Err(error))),
            };
        }
        match message.get("id").and_then(rpc::parse_request_id) {
            Some(INIT_REQUEST_ID) => check_init_response(message),
            Some(id) => Route::Deliver(id),
            None => Route::Ignore,
        }
    }

    /// Returns the id of the pending call that serves the plugin's request for `method`. Fails if
    /// the request is not allowed, or if `call_id` does not identify such a call.
    fn find_serving_request(
        &self,
        method: &str,
        call_id: &Value,
        pending: &PendingRequests,
    ) -> Result<u64> {
        let serving_methods: &[&str] = match method {
            "runTool" => &["execute", "apply", "before", "after", "chat", "callTool"],
            "callModel" | "emitEvent" | "log" => &["execute", "apply", "before", "after"],
            _ => {
                let method = text::format_quoted_list([text::truncate(method, MAX_QUOTED_CHARS)]);
                return Err(Error::new(format!("heddle has no method {method}")));
            }
        };
        let reject = |reason: &str| Err(Error::new(format!("{method} {reason}")));
        if !self.capabilities.contains(&method) {
            return reject("is not among the manifest's capabilities");
        }
        let mut calls = pending.entries().iter();
        if method == "runTool" && call_id.is_null() {
            self.omits_call_id.store(true, Relaxed);
            let mut calls = calls.filter(|call| serving_methods.contains(&call.method));
            let Some(oldest) = calls.next() else {
                return reject("needs a pending call that serves it");
            };
            if self.has_ambiguous_requests() || calls.clone().any(|it| it.run_id != oldest.run_id) {
                return reject("needs \"call\", because the plugin is serving several runs");
            }
            // An older call may be blocked on a nested tool or model call, which is the active one.
            let nested = calls.rfind(|call| ["callTool", "chat"].contains(&call.method));
            return Ok(nested.unwrap_or(oldest).id);
        }
        match calls.find(|call| Some(call.id) == rpc::parse_request_id(call_id)) {
            Some(call) if serving_methods.contains(&call.method) => Ok(call.id),
            Some(call) => reject(&format!("is not served during {}", call.method)),
            None => reject("needs \"call\" to be the id of a pending request"),
        }
    }
}

/// Returns the fields of the response to a plugin's request.
pub fn build_response(result: Result<Value>) -> Object {
    Object::from_iter([match result {
        Ok(value) => ("result".into(), value),
        Err(error) => ("error".into(), error_to_json(&error)),
    }])
}

fn invalid_line_error(line: &[u8]) -> Error {
    let prefix = String::from_utf8_lossy(&line[..line.len().min(4 * MAX_QUOTED_CHARS)]);
    let prefix: String = prefix.chars().take(MAX_QUOTED_CHARS).collect();
    Error::new(format!(
        "wrote a line that is not a JSON object: {}",
        text::escape_controls(&prefix)
    ))
    .with_hint("write one JSON message per line to stdout, and everything else to stderr")
}

fn check_init_response(response: &Object) -> Route {
    let version = response.get("result").and_then(|result| result["protocol"].as_f64());
    match version.filter(|version| version.fract() == 0.0).map(|version| version as i64) {
        Some(version) if version != i64::from(PROTOCOL_VERSION) => Route::Fatal(
            Error::new(format!("uses protocol version {version}, expected {PROTOCOL_VERSION}"))
                .with_hint("use matching releases of the plugin and heddle"),
        ),
        _ => Route::Ignore,
    }
}
