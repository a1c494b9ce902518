//! Model calls that a provider plugin serves.

use serde_json::Value;

use super::builder::ResponseBuilder;
use super::{CallContext, ModelRequest, ModelResponse, markup};
use crate::base::error::{Error, Result};
use crate::base::json::field_type_error;
use crate::definition::spec::PluginComponent;

/// Sends `request` to the plugin of `provider`. Fails if the plugin fails or its reply is malformed.
pub(super) fn call_provider(
    provider: &PluginComponent,
    request: &ModelRequest,
    call: CallContext<'_>,
    on_text: &dyn Fn(&str),
) -> Result<ModelResponse> {
    let CallContext { plugins, host, cancel, .. } = call;
    let stream = call.stream && plugins.supports_streaming(provider);
    let mut builder = ResponseBuilder::new(on_text);
    let attribute_error = |error: Error| {
        plugins.attribute_error(&provider.type_name, error.with_context("its reply to chat"))
    };
    let mut add_chunk = |chunk: Value| {
        if !chunk.is_null() && !chunk.is_object() {
            return Err(attribute_error(field_type_error("partial", "an object")));
        }
        builder.set_finish_reason(&chunk["finish_reason"]);
        if chunk["usage"].is_object() {
            builder.response.usage = chunk["usage"].clone();
        }
        builder.add_delta(0, &chunk, true).map_err(attribute_error)
    };
    let result =
        plugins.call_provider(provider, request.to_json(), stream, &mut add_chunk, host, cancel)?;
    let mut response = if stream {
        add_chunk(result)?;
        builder.finish()
    } else {
        ModelResponse::from_json(&result).map_err(attribute_error)?
    };
    markup::extract_think_block(&mut response);
    markup::extract_tool_calls(&mut response, &request.tools)?;
    Ok(response)
}
