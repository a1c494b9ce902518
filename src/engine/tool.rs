//! Calls a tool of any kind: an executable, a plugin's tool, a URL, an MCP tool or a client tool.

use serde_json::{Value, json};

use super::checkpoint::{ExecutionResult, Interrupt, Resume, checkpoint_mismatch_error};
use super::context::NodeContext;
use super::input_request::InputRequest;
use super::mcp_tool;
use super::plugin_host::{PluginHost, with_tool_timeout};
use super::user_input::request_input;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::event::{NodeEvent, Operation};
use crate::base::json::Object;
use crate::definition::spec::{RequestTemplate, Tool, ToolKind};
use crate::lock;
use crate::service::http_tool::{self, Reply};
use crate::service::workspace::Workspace;

pub enum ToolOutput {
    Value(Value),
    /// From a URL or an MCP server. An agent's model receives its text.
    Reply(Reply),
    /// The user did not approve the call.
    Declined(Error),
}

/// Requests approval if `tool` requires it, then calls it. `resume` holds the answer to an earlier
/// request: for the approval, for the result of a client tool, or from an MCP server.
pub fn call_tool(
    context: NodeContext<'_>,
    workspace: &Workspace,
    tool: &Tool,
    call_id: Option<&str>,
    arguments: &Object,
    resume: Option<Resume>,
) -> ExecutionResult<ToolOutput> {
    let name = tool.name.as_str();
    let mut mcp_resume = None;
    let (approval, client_result) = match resume {
        Some(resume) if mcp_tool::is_resume_for(&resume, name) => {
            mcp_resume = Some(resume);
            (None, None)
        }
        Some(Resume { suspension, answer, .. }) => match InputRequest::from_suspension(&suspension)
        {
            Some(InputRequest::Approval { tool, .. }) if tool == name => (Some(answer), None),
            Some(InputRequest::ClientTool { tool, .. }) if tool == name => (None, Some(answer)),
            _ => {
                let difference = format!("the pending request is for another tool than {name:?}");
                return Err(checkpoint_mismatch_error(&difference).into());
            }
        },
        None if tool.requires_confirmation => {
            (Some(request_input(context, InputRequest::Approval { tool: name, arguments })?), None)
        }
        None => (None, None),
    };
    if let Some(answer) = approval.filter(|answer| answer.get("approved") != Some(&true.into())) {
        let reason = answer.get("reason").and_then(Value::as_str).unwrap_or("it was not approved");
        let message = format!("the call of the tool {name:?} was declined: {reason}");
        return Ok(ToolOutput::Declined(Error::with_kind(ErrorKind::Tool, message)));
    }
    let output = match client_result {
        Some(result) => ToolOutput::Value(result.into()),
        None => {
            context.emit_event(NodeEvent::SpanStart(Operation::ExecuteTool, name));
            let result = execute_tool(context, workspace, tool, arguments, mcp_resume);
            context.end_span(result.as_ref().err(), &|include_content| {
                build_span_attributes(
                    call_id,
                    include_content.then_some((arguments, result.as_ref().ok())),
                )
            });
            result?
        }
    };
    lock(context.scope.tool_calls).record_success();
    Ok(output)
}

/// Returns the attributes of a tool call's span. `content` is its arguments and its output.
fn build_span_attributes(
    call_id: Option<&str>,
    content: Option<(&Object, Option<&ToolOutput>)>,
) -> Value {
    let mut attributes = json!({"gen_ai.tool.type": "function", "gen_ai.tool.call.id": call_id});
    if let Some((arguments, output)) = content {
        attributes["gen_ai.tool.call.arguments"] = arguments.clone().into();
        attributes["gen_ai.tool.call.result"] = match output {
            Some(ToolOutput::Value(value)) => value.to_string().into(),
            Some(ToolOutput::Reply(reply)) => reply.text.as_str().into(),
            _ => Value::Null,
        };
    }
    attributes
}

fn execute_tool(
    context: NodeContext<'_>,
    workspace: &Workspace,
    tool: &Tool,
    arguments: &Object,
    mcp_resume: Option<Resume>,
) -> ExecutionResult<ToolOutput> {
    let reply = match &tool.kind {
        ToolKind::Server { lookup_name } => {
            let host = PluginHost::new(context);
            return Ok(ToolOutput::Value(host.run_catalog_tool(
                workspace,
                lookup_name,
                arguments,
            )?));
        }
        ToolKind::Client => {
            let request = InputRequest::ClientTool { tool: &tool.name, arguments };
            return Ok(ToolOutput::Value(request_input(context, request)?.into()));
        }
        ToolKind::Remote(request) => send_http_request(context, request, arguments),
        ToolKind::Mcp(transport) => {
            match mcp_tool::call_mcp_tool(context, transport, &tool.name, arguments, mcp_resume) {
                Err(Interrupt::Failed(error)) => Err(error),
                result => Ok(result?),
            }
        }
    };
    let add_tool_context = |error: Error| {
        error.with_default_kind(ErrorKind::Tool).with_context(format!("tool {:?}", tool.name))
    };
    Ok(ToolOutput::Reply(reply.map_err(add_tool_context)?))
}

/// Fills `request` from `inputs` and sends it, within the tool timeout.
pub fn send_http_request(
    context: NodeContext<'_>,
    request: &RequestTemplate,
    inputs: &Object,
) -> Result<Reply> {
    let (sandbox, local_services) = (context.engine().sandbox, context.engine().local_services);
    local_services.prestart_for_template(&request.url, context.scope.cancel)?;
    let cancel = with_tool_timeout(context, "the call");
    http_tool::call_endpoint(request, inputs, sandbox, local_services, &cancel)
}
