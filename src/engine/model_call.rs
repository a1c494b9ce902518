//! One request to a model, wrapped in the `modelCall` hook.

use serde_json::Value;

use super::context::NodeContext;
use super::hooks;
use super::plugin_host::PluginHost;
use crate::base::error::Result;
use crate::base::json;
use crate::definition::plugin_manifest::Hook;
use crate::definition::spec::LlmConfig;
use crate::service::middleware::{AfterVerdict, BeforeVerdict};
use crate::service::model::{CallContext, Message, ModelRequest, ModelResponse, ToolSpec};

/// The limit on attempts when middleware requests retries.
const MAX_ATTEMPTS: u64 = 3;

/// Returns the response of the model of `config`. `response_format` applies only if `tools` is
/// empty. `messages` is unchanged on return; it is mutable so that the request need not copy it.
/// Fails if the call fails or the reply, after any middleware, is incomplete.
pub fn call_model(
    context: NodeContext<'_>,
    config: &LlmConfig,
    messages: &mut Vec<Message>,
    tools: Vec<ToolSpec>,
    response_format: Option<Value>,
    stream: bool,
) -> Result<ModelResponse> {
    let mut request = context.engine().models.create_request(config, std::mem::take(messages));
    request.format = response_format.filter(|_| tools.is_empty());
    request.tools = tools;
    let response = if hooks::has_subscribers(context, Hook::ModelCall) {
        request.needs_usage = true;
        send_with_hooks(context, config, request.clone(), stream)
    } else {
        send_request(context, config, &request, stream)
    };
    *messages = request.messages;
    let response = response?;
    response.check_complete()?;
    Ok(response)
}

fn send_request(
    context: NodeContext<'_>,
    config: &LlmConfig,
    request: &ModelRequest,
    stream: bool,
) -> Result<ModelResponse> {
    let engine = context.engine();
    let call = CallContext {
        node: context.get_node_ref(),
        sink: engine.events,
        stream,
        plugins: engine.plugins,
        host: &PluginHost::new(context),
        cancel: context.scope.cancel,
    };
    engine.models.call_model(config, request, call)
}

fn send_with_hooks(
    context: NodeContext<'_>,
    config: &LlmConfig,
    mut request: ModelRequest,
    stream: bool,
) -> Result<ModelResponse> {
    let input = json::into_object(request.to_json());
    match hooks::run_before_hook(context, Hook::ModelCall, None, input, None)? {
        BeforeVerdict::Proceed(overrides) => request.apply_overrides(&overrides)?,
        BeforeVerdict::Replace { value, .. } => return ModelResponse::from_json(&value.into()),
        BeforeVerdict::Reject { by, reason } => {
            return Err(hooks::rejection_error(&by, "the model call", &reason));
        }
        BeforeVerdict::Suspend { by, .. } => {
            return Err(hooks::rejection_error(&by, "the model call", "suspend"));
        }
    }
    let mut attempt = 1;
    loop {
        let result = send_request(context, config, &request, stream);
        if result.as_ref().is_err_and(|error| !error.is_recoverable()) {
            return result;
        }
        let json = result.as_ref().map(ModelResponse::to_json);
        let (json, attempts) = (json.as_ref().map_err(|error| *error), (attempt, MAX_ATTEMPTS));
        match hooks::run_after_hook(context, Hook::ModelCall, None, json, attempts)? {
            AfterVerdict::Pass => return result,
            AfterVerdict::Replace { value, .. } => return ModelResponse::from_json(&value.into()),
            AfterVerdict::Retry => attempt += 1,
        }
    }
}
