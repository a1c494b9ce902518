//! Calls the middleware chain on behalf of a node.

use serde_json::Value;

use super::context::NodeContext;
use super::plugin_host::PluginHost;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::json::{self, Object};
use crate::definition::plugin_manifest::Hook;
use crate::definition::spec::PluginComponent;
use crate::service::middleware::{AfterVerdict, BeforeVerdict, HookCall, HostFactory};
use crate::service::model::ToolCall;
use crate::service::plugin::HostCallbacks;

impl HostFactory for NodeContext<'_> {
    fn create_host<'a>(&'a self, middleware: &'a PluginComponent) -> Box<dyn HostCallbacks + 'a> {
        Box::new(PluginHost::for_component(*self, middleware, None))
    }
}

pub fn has_subscribers(context: NodeContext<'_>, hook: Hook) -> bool {
    context.engine().middleware.has_subscribers(hook)
}

/// Returns the chain's verdict on `input`. `answer` is the reply to an earlier suspension.
pub fn run_before_hook(
    context: NodeContext<'_>,
    hook: Hook,
    tool_call: Option<&ToolCall>,
    input: Object,
    answer: Option<&Object>,
) -> Result<BeforeVerdict> {
    if !has_subscribers(context, hook) {
        return Ok(BeforeVerdict::Proceed(input));
    }
    let chain = context.engine().middleware;
    with_hook_call(context, tool_call, |call| chain.run_before(hook, call, input, answer))
}

/// Returns the chain's verdict on `result`. Fails if a middleware fails the operation.
pub fn run_after_hook(
    context: NodeContext<'_>,
    hook: Hook,
    tool_call: Option<&ToolCall>,
    result: Result<&Value, &Error>,
    (attempt, max_attempts): (u64, u64),
) -> Result<AfterVerdict> {
    if !has_subscribers(context, hook) {
        return Ok(AfterVerdict::Pass);
    }
    let chain = context.engine().middleware;
    with_hook_call(context, tool_call, |call| {
        chain.run_after(hook, call, result, attempt, max_attempts)
    })
}

fn with_hook_call<T>(
    context: NodeContext<'_>,
    tool_call: Option<&ToolCall>,
    run_hook: impl FnOnce(&HookCall<'_>) -> T,
) -> T {
    let mut subject = json::single_entry("nodeName", context.node.name.as_str().into());
    subject.insert("nodeType".into(), context.node.type_name.as_str().into());
    if let Some(call) = tool_call {
        subject.insert("toolName".into(), call.name.as_str().into());
        subject.insert("toolCallId".into(), call.id.as_str().into());
    }
    let warn = &|message: &str| context.emit_warning(message);
    run_hook(&HookCall { subject, hosts: &context, warn, cancel: context.scope.cancel })
}

pub fn rejection_error(middleware: &str, operation: &str, reason: &str) -> Error {
    let message = format!("the middleware {middleware} rejected {operation}: {reason}");
    Error::with_kind(ErrorKind::Middleware, message)
}
