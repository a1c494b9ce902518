//! Calls the middleware before and after an operation, and parses the verdicts.
//!
//! The chain fails closed: an error or an invalid verdict fails the operation.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use crate::base::cancel::CancellationToken;
use crate::base::error::{Context, Error, ErrorKind, Result};
use crate::base::event::error_to_json;
use crate::base::json::Object;
use crate::base::text;
use crate::definition::plugin_manifest::{ComponentKind, Hook, HookPhase};
use crate::definition::spec::PluginComponent;
use crate::service::model::{Message, ModelRequest, ModelResponse, Role};
use crate::service::plugin::{HostCallbacks, PluginProcesses};

const MAX_DELAY_MS: f64 = 30_000.0;
/// The fields of a model request that `modify` may replace.
const EDITABLE_FIELDS: [&str; 6] =
    ["model", "messages", "temperature", "maxTokens", "topP", "tools"];

pub struct MiddlewareChain {
    plugins: Arc<PluginProcesses>,
    /// In call order, which is the reverse of load order.
    entries: Vec<ChainEntry>,
}

struct ChainEntry {
    /// Its `serialized` field holds the middleware's settings.
    component: PluginComponent,
    hooks: Vec<(Hook, HookPhase)>,
    is_bundled: bool,
}

/// The operation that a hook applies to, and the services available during the hook.
pub struct HookCall<'a> {
    /// `nodeName` and `nodeType`; for a tool call also `toolName` and `toolCallId`.
    pub subject: Object,
    pub hosts: &'a dyn HostFactory,
    pub warn: &'a dyn Fn(&str),
    pub cancel: &'a CancellationToken,
}

pub trait HostFactory {
    /// Returns the host that serves the requests of `middleware` during a hook.
    fn create_host<'a>(&'a self, middleware: &'a PluginComponent) -> Box<dyn HostCallbacks + 'a>;
}

/// `by` is the middleware's component type.
#[derive(Debug)]
pub enum BeforeVerdict {
    /// Carries the input after all modifications.
    Proceed(Object),
    Replace {
        by: String,
        value: Object,
    },
    Reject {
        by: String,
        reason: String,
    },
    /// For a tool call, `ask` already holds `tool` and `arguments`.
    Suspend {
        by: String,
        ask: Object,
    },
}

#[derive(Debug)]
pub enum AfterVerdict {
    Pass,
    Replace {
        by: String,
        value: Object,
    },
    /// The requested delay has already elapsed.
    Retry,
}

enum Verdict {
    /// `proceed` or `pass`.
    Continue,
    Modify(Object),
    Replace(Object),
    /// `reject` or `fail`, with the reason.
    Reject(String),
    Suspend(Object),
    /// Carries the requested delay in milliseconds.
    Retry(f64),
}

impl MiddlewareChain {
    /// `middleware` is in load order.
    pub fn new<'a>(
        plugins: &Arc<PluginProcesses>,
        middleware: impl IntoIterator<Item = &'a PluginComponent>,
    ) -> Self {
        let manifests = plugins.manifests();
        let entries = middleware.into_iter().filter_map(|component| {
            let (plugin, declared) = manifests.find_provider(&component.type_name)?;
            let ComponentKind::Middleware { hooks } = &declared.kind else { return None };
            Some(ChainEntry {
                component: component.clone(),
                hooks: hooks.clone(),
                is_bundled: manifests[plugin].source.is_bundled,
            })
        });
        let mut entries: Vec<_> = entries.collect();
        entries.reverse();
        Self { plugins: plugins.clone(), entries }
    }

    /// Returns whether any middleware subscribes to either phase of `hook`.
    pub fn has_subscribers(&self, hook: Hook) -> bool {
        HookPhase::ALL.into_iter().any(|phase| self.get_subscribers(hook, phase).next().is_some())
    }

    fn get_subscribers(&self, hook: Hook, phase: HookPhase) -> impl Iterator<Item = &ChainEntry> {
        self.entries.iter().filter(move |entry| entry.hooks.contains(&(hook, phase)))
    }

    /// Calls the before phase of `hook` until a middleware gives a final verdict.
    pub fn run_before(
        &self,
        hook: Hook,
        hook_call: &HookCall<'_>,
        mut input: Object,
        user_answer: Option<&Object>,
    ) -> Result<BeforeVerdict> {
        // After a bundled middleware modifies the input, the user's middleware must see it again.
        let mut is_modified_by_bundle = false;
        let first_pass = self.get_subscribers(hook, HookPhase::Before).map(|entry| (entry, false));
        let user_entries =
            self.get_subscribers(hook, HookPhase::Before).filter(|entry| !entry.is_bundled);
        for (entry, is_second_pass) in first_pass.chain(user_entries.map(|entry| (entry, true))) {
            if is_second_pass && !is_modified_by_bundle {
                break;
            }
            let mut fields = Object::from_iter([("input".into(), input.clone().into())]);
            fields.extend(user_answer.map(|answer| ("answered".into(), answer.clone().into())));
            let by = entry.component.type_name.clone();
            match self.request_verdict(entry, (hook, HookPhase::Before), hook_call, fields)? {
                Verdict::Continue | Verdict::Retry(_) => {}
                Verdict::Modify(modified) => {
                    if hook == Hook::ModelCall {
                        input.extend(modified)
                    } else {
                        input = modified
                    }
                    is_modified_by_bundle |= entry.is_bundled;
                }
                Verdict::Replace(value) => {
                    hook_call.emit_replacement_warning(&by, hook);
                    return Ok(BeforeVerdict::Replace { by, value });
                }
                Verdict::Reject(reason) => return Ok(BeforeVerdict::Reject { by, reason }),
                Verdict::Suspend(ask) => {
                    return Ok(BeforeVerdict::Suspend {
                        by,
                        ask: hook_call.build_suspension_request(hook, input, ask),
                    });
                }
            }
        }
        Ok(BeforeVerdict::Proceed(input))
    }

    /// Calls the after phase of `hook`. A `fail` verdict is an [`ErrorKind::Middleware`] error.
    pub fn run_after(
        &self,
        hook: Hook,
        hook_call: &HookCall<'_>,
        outcome: Result<&Value, &Error>,
        attempt: u64,
        max_attempts: u64,
    ) -> Result<AfterVerdict> {
        for entry in self.get_subscribers(hook, HookPhase::After) {
            let outcome_json = match outcome {
                Ok(value) => json!({"ok": true, "value": value}),
                Err(error) => json!({"ok": false, "error": error_to_json(error)}),
            };
            let fields = Object::from_iter([
                ("outcome".into(), outcome_json),
                ("attempt".into(), attempt.into()),
                ("maxAttempts".into(), max_attempts.into()),
            ]);
            let by = entry.component.type_name.clone();
            match self.request_verdict(entry, (hook, HookPhase::After), hook_call, fields)? {
                Verdict::Continue | Verdict::Modify(_) | Verdict::Suspend(_) => {}
                Verdict::Replace(value) => {
                    hook_call.emit_replacement_warning(&by, hook);
                    return Ok(AfterVerdict::Replace { by, value });
                }
                Verdict::Reject(reason) => {
                    let operation = hook_call.describe_subject(hook);
                    let cause = outcome.err().map(|error| format!(" (after: {})", error.message()));
                    let cause = cause.unwrap_or_default();
                    let message =
                        format!("the middleware {by} failed {operation}: {reason}{cause}");
                    return Err(Error::with_kind(ErrorKind::Middleware, message));
                }
                Verdict::Retry(_) if attempt >= max_attempts => (hook_call.warn)(&format!(
                    "the middleware {by} asked to retry {}, but attempt {attempt} was the last",
                    hook_call.describe_subject(hook)
                )),
                Verdict::Retry(delay) => {
                    hook_call.wait_to_retry(&by, hook, delay, (attempt + 1, max_attempts))?;
                    return Ok(AfterVerdict::Retry);
                }
            }
        }
        Ok(AfterVerdict::Pass)
    }

    fn request_verdict(
        &self,
        entry: &ChainEntry,
        (hook, phase): (Hook, HookPhase),
        hook_call: &HookCall<'_>,
        fields: Object,
    ) -> Result<Verdict> {
        let PluginComponent { type_name, serialized: settings, .. } = &entry.component;
        let mut params = Object::from_iter([
            ("seam".into(), hook.as_str().into()),
            ("componentType".into(), type_name.as_str().into()),
            ("component".into(), settings.clone().into()),
            ("subject".into(), hook_call.subject.clone().into()),
        ]);
        params.extend(fields);
        let host = hook_call.hosts.create_host(&entry.component);
        let result = self.plugins.call_method(
            type_name,
            phase.as_str(),
            params.into(),
            &*host,
            hook_call.cancel,
        );
        let verdict = result.and_then(|result| {
            Verdict::parse(result, hook, phase)
                .map_err(|error| self.plugins.attribute_error(type_name, error))
        });
        verdict.map_err(|error| {
            if error.is_fatal() {
                return error;
            }
            let operation = hook_call.describe_subject(hook);
            let message = format!("the middleware {type_name} gave no verdict on {operation}");
            let middleware_error =
                Error::with_kind(ErrorKind::Middleware, error.message()).with_context(message);
            error.hint().into_iter().fold(middleware_error, Error::with_hint)
        })
    }
}

impl HookCall<'_> {
    /// Returns the name of the operation for messages.
    fn describe_subject(&self, hook: Hook) -> String {
        let quote_field =
            |key: &str| text::format_quoted_list(self.subject.get(key).and_then(Value::as_str));
        let node = quote_field("nodeName");
        match hook {
            Hook::Node | Hook::NodeError => format!("the node {node}"),
            Hook::ModelCall => format!("a model call of {node}"),
            Hook::ToolCall => format!("a call of the tool {}", quote_field("toolName")),
            Hook::AgentRound => format!("a round of {node}"),
        }
    }

    fn emit_replacement_warning(&self, by: &str, hook: Hook) {
        (self.warn)(&format!(
            "the middleware {by} replaced the result of {}",
            self.describe_subject(hook)
        ));
    }

    /// Returns the `ask` of a suspension. For a tool call, `ask` extends the tool and its `input`.
    fn build_suspension_request(&self, hook: Hook, input: Object, ask: Object) -> Object {
        let tool = self.subject.get("toolName").filter(|_| hook == Hook::ToolCall);
        let call =
            tool.map(|tool| [("tool".into(), tool.clone()), ("arguments".into(), input.into())]);
        call.into_iter().flatten().chain(ask).collect()
    }

    fn wait_to_retry(
        &self,
        by: &str,
        hook: Hook,
        requested_ms: f64,
        (next_attempt, max_attempts): (u64, u64),
    ) -> Result<()> {
        let delay_ms = requested_ms.clamp(0.0, MAX_DELAY_MS) as u64;
        if !(0.0..=MAX_DELAY_MS).contains(&requested_ms) {
            let requested_ms = requested_ms as i64;
            (self.warn)(&format!(
                "the middleware {by} returned a delayMs of {requested_ms}; it is clamped to {delay_ms}"
            ));
        }
        let operation = self.describe_subject(hook);
        (self.warn)(&format!(
            "the middleware {by} retries {operation} (attempt {next_attempt} of {max_attempts})"
        ));
        self.cancel.sleep(Duration::from_millis(delay_ms))
    }
}

impl Verdict {
    /// Parses `result`. Fails unless it is a verdict that this `phase` of `hook` allows.
    fn parse(mut result: Value, hook: Hook, phase: HookPhase) -> Result<Self> {
        let allowed_actions = hook.get_allowed_actions(phase);
        let Some(&action) = allowed_actions.iter().find(|action| result["action"] == **action)
        else {
            let actual = result.get("action").map_or("none".into(), Value::to_string);
            let (actual, hook, phase) =
                (text::truncate(&actual, 200), hook.as_str(), phase.as_str());
            let allowed_actions = text::format_quoted_list(allowed_actions);
            return Err(Error::new(format!(
                "the \"action\" of {hook} {phase} must be one of {allowed_actions}, not {actual}"
            )));
        };
        let field_error = |key: &str, expected: &str| {
            Error::new(format!("the action \"{action}\" needs \"{key}\" to be {expected}"))
        };
        let mut take_object = |key: &str| match result.get_mut(key).map(Value::take) {
            Some(Value::Object(object)) => Ok(object),
            _ => Err(field_error(key, "an object")),
        };
        Ok(match action {
            "modify" if hook == Hook::ModelCall => {
                Self::Modify(validate_request_edits(take_object("input")?)?)
            }
            "modify" => Self::Modify(take_object("input")?),
            "replace" if hook == Hook::ModelCall => {
                Self::Replace(validate_response(take_object("value")?)?)
            }
            "replace" => Self::Replace(take_object("value")?),
            "suspend" => Self::Suspend(take_object("ask")?),
            "reject" | "fail" => {
                let reason = result["reason"].as_str().filter(|reason| !reason.is_empty());
                Self::Reject(
                    reason.ok_or_else(|| field_error("reason", "a non-empty string"))?.into(),
                )
            }
            "retry" => Self::Retry(match &result["delayMs"] {
                Value::Null => 0.0,
                delay => delay.as_f64().ok_or_else(|| field_error("delayMs", "a number"))?,
            }),
            _ => Self::Continue,
        })
    }
}

/// Returns the editable fields of `fields`. Validates them here so that an error names the middleware.
fn validate_request_edits(mut fields: Object) -> Result<Object> {
    fields.retain(|key, value| EDITABLE_FIELDS.contains(&key.as_str()) && !value.is_null());
    let mut request =
        ModelRequest { messages: vec![Message::new(Role::User, "")], ..ModelRequest::default() };
    request.apply_overrides(&fields).context(|| "the \"input\" of modify")?;
    Ok(fields)
}

fn validate_response(value: Object) -> Result<Object> {
    ModelResponse::from_json(&value.clone().into()).context(|| "the \"value\" of replace")?;
    Ok(value)
}
