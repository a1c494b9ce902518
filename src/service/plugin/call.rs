//! One call to a plugin, from request to response, with the requests that it makes meanwhile.

use std::sync::Arc;
use std::time::Instant;

use serde_json::{Value, json};

use super::process::PluginProcess;
use super::{HostCallbacks, PluginProcesses, route};
use crate::base::cancel::CancellationToken;
use crate::base::error::{Context, Error, Result};
use crate::base::event::NodeEvent;
use crate::base::json::Object;
use crate::base::setting::Setting;
use crate::base::{redact, text};
use crate::definition::plugin_manifest::is_identifier;
use crate::platform::rpc::PendingRequest;

const LOG_LEVELS: [&str; 4] = ["debug", "info", "warn", "error"];

pub(super) struct PluginCaller<'a> {
    pub plugins: &'a PluginProcesses,
    pub plugin_index: usize,
    pub process: Arc<PluginProcess>,
    /// `None` for a method during which the plugin can make no requests.
    pub host: Option<&'a dyn HostCallbacks>,
    pub cancel: &'a CancellationToken,
}

/// Why a call ended without a response.
enum Interruption {
    IdleTimeout,
    ProcessExit(Error),
    /// The result is no longer needed.
    Cancelled(Error),
}

impl PluginCaller<'_> {
    pub fn attribute_error(&self, error: Error) -> Error {
        self.plugins.attribute_error_to_index(self.plugin_index, error)
    }

    /// Sends a request and returns its result, passing each partial to `on_partial`. Fails on an
    /// error response, a timeout, a cancellation or the process's exit. It is never resent.
    pub fn call_method(
        &self,
        method: &'static str,
        params: Value,
        on_partial: &mut dyn FnMut(Value) -> Result<()>,
    ) -> Result<Value> {
        let slot = &self.plugins.slots[self.plugin_index];
        let run_id = self.host.map_or("", HostCallbacks::get_run_id);
        let request = self.process.rpc.send_request(method, params, run_id);
        let request = request.map_err(|error| self.attribute_error(error))?;
        let error = match self.wait_for_response(&request, on_partial) {
            Ok(response) => {
                slot.restarts.reset();
                return into_result(method, response).map_err(|error| self.attribute_error(error));
            }
            Err(Interruption::ProcessExit(error)) => return Err(self.attribute_error(error)),
            Err(Interruption::Cancelled(error)) => error,
            Err(Interruption::IdleTimeout) => {
                let (seconds, setting) = (self.plugins.idle_timeout, Setting::PluginTimeout);
                let error = Error::new(format!("{method} timed out: no message for {seconds} s"))
                    .with_hint(format!("flush stdout after each message, or raise {setting}"));
                self.attribute_error(self.process.rpc.append_stderr(error))
            }
        };
        slot.cancel_request(&self.process, request);
        Err(error)
    }

    fn wait_for_response(
        &self,
        request: &PendingRequest<'_>,
        on_partial: &mut dyn FnMut(Value) -> Result<()>,
    ) -> Result<Object, Interruption> {
        let idle_timeout = self.plugins.idle_timeout.to_duration();
        let mut last_activity = Instant::now();
        loop {
            let time_left = idle_timeout.map(|it| it.saturating_sub(last_activity.elapsed()));
            if time_left.is_some_and(|time_left| time_left.is_zero()) {
                return Err(Interruption::IdleTimeout);
            }
            let received = request.receive_message(time_left, Some(self.cancel)).map_err(|error| {
                match self.cancel.check() {
                    Ok(()) => Interruption::ProcessExit(error),
                    Err(error) => Interruption::Cancelled(error),
                }
            });
            let mut message = received?.ok_or(Interruption::IdleTimeout)?;
            if message.get("method").is_some_and(Value::is_string) {
                // A malformed request does not reset the idle timeout.
                if !self.serve_host_request(message).map_err(Interruption::Cancelled)? {
                    continue;
                }
            } else if let Some(chunk) = message.get_mut("partial") {
                on_partial(chunk.take())
                    .map_err(|error| Interruption::Cancelled(self.attribute_error(error)))?;
            } else {
                return Ok(message);
            }
            last_activity = Instant::now();
        }
    }

    /// Responds to a request of the plugin's, and returns whether it was well formed. Fails if
    /// serving it ends the run.
    fn serve_host_request(&self, message: Object) -> Result<bool> {
        let mut message = Value::from(message);
        let mut params = message["params"].take();
        let method = message["method"].as_str().unwrap_or_default();
        let respond = |result| {
            self.process.rpc.send_response(message.get("id"), route::build_response(result));
        };
        let host = self.host.ok_or_else(|| Error::new("it is not served during this call"));
        let request = host.and_then(|host| Ok((host, HostRequest::parse(method, &mut params)?)));
        let result = match request.context(|| method) {
            Ok((host, HostRequest::RunTool(name, input))) => host.run_tool(name, input),
            Ok((host, HostRequest::CallModel(request))) => host.call_model(&request),
            Ok((host, HostRequest::EmitEvent(event))) => {
                // The response goes first: the same process may be the encoder of this event.
                respond(Ok(json!({})));
                host.emit_event(event);
                return Ok(true);
            }
            Err(error) => {
                respond(Err(error));
                return Ok(false);
            }
        };
        let fatal_error = result.as_ref().err().filter(|error| error.is_fatal()).cloned();
        // A plugin that blocks on this response could not otherwise acknowledge the cancellation.
        respond(result.context(|| match params["name"].as_str() {
            Some(name) if method == "runTool" => {
                format!("{method} {}", text::format_quoted_list([name]))
            }
            _ => method.into(),
        }));
        fatal_error.map_or(Ok(true), Err)
    }
}

/// Returns the result in `response`, or fails with its error.
fn into_result(method: &str, mut response: Object) -> Result<Value> {
    if let Some(error) = response.get("error").filter(|error| !error.is_null()) {
        let message = error["message"].as_str().or(error.as_str());
        let message = message.map_or_else(|| error.to_string(), String::from);
        let excerpt = redact::mask_and_truncate(&message, text::MAX_EXCERPT_BYTES);
        return Err(Error::new(format!("{method} failed: {excerpt}")));
    }
    Ok(response.get_mut("result").map(Value::take).unwrap_or_default())
}

enum HostRequest<'a> {
    RunTool(&'a str, Object),
    CallModel(Object),
    EmitEvent(NodeEvent<'a>),
}

impl<'a> HostRequest<'a> {
    fn parse(method: &str, params: &'a mut Value) -> Result<Self> {
        let type_error =
            |key: &str, expected: &str| Error::new(format!("\"{key}\" must be {expected}"));
        let params = params.as_object_mut().ok_or_else(|| type_error("params", "an object"))?;
        if method == "callModel" {
            let messages = params.get("messages").and_then(Value::as_array);
            if messages.is_none_or(Vec::is_empty) {
                return Err(type_error("messages", "a non-empty list"));
            }
            params.retain(|key, _| key != "call" && key != "model");
            return Ok(Self::CallModel(std::mem::take(params)));
        }
        let input = params.get_mut("input").map(Value::take).unwrap_or_default();
        let params = &*params;
        let require_string = |key: &str, is_valid: fn(&str) -> bool, expected: &str| {
            let value = params.get(key).and_then(Value::as_str);
            value.filter(|text| is_valid(text)).ok_or_else(|| type_error(key, expected))
        };
        Ok(match method {
            "runTool" => Self::RunTool(
                require_string("name", |name| !name.is_empty(), "a tool's name")?,
                match input {
                    Value::Object(input) => input,
                    Value::Null => Object::new(),
                    _ => return Err(type_error("input", "an object")),
                },
            ),
            "emitEvent" => Self::EmitEvent(NodeEvent::Custom {
                name: require_string("name", is_identifier, "an identifier")?,
                data: params.get("data"),
            }),
            _ => Self::EmitEvent(NodeEvent::Log {
                level: require_string(
                    "level",
                    |level| LOG_LEVELS.contains(&level),
                    "debug, info, warn or error",
                )?,
                message: require_string("message", |_| true, "a string")?,
            }),
        })
    }
}
