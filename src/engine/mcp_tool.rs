//! Calls an MCP tool, and passes the server's questions to the user.

use std::sync::Arc;

use super::checkpoint::{CheckpointFrame, ExecutionResult, Interrupt, Resume, SuspendedState};
use super::context::NodeContext;
use super::input_request::InputRequest;
use super::plugin_host::with_tool_timeout;
use super::user_input::get_reply_text;
use crate::base::cancel::CancellationToken;
use crate::base::json::Object;
use crate::definition::spec::{Transport, TransportKind};
use crate::service::http_tool::Reply;
use crate::service::mcp::{CallContext, ToolCall, ToolCallOutcome};

/// The field of a checkpoint frame that holds the state of a suspended call.
pub const MCP_CALL_FIELD: &str = "mcpCall";

pub fn create_call_context<'a>(
    context: NodeContext<'a>,
    cancel: &'a CancellationToken,
) -> CallContext<'a> {
    let (run_id, events) = (context.scope.run_id, context.engine().events);
    CallContext { run_id, node: context.get_node_ref(), events, cancel }
}

/// Whether `resume` answers a question from the MCP tool `name`.
pub fn is_resume_for(resume: &Resume, name: &str) -> bool {
    resume.frame.has_field(MCP_CALL_FIELD)
        && resume.frame.0.get("tool").is_some_and(|it| it == name)
}

/// Calls the tool `name` within the tool timeout. A question that the input handler does not answer
/// suspends the run if it can.
pub fn call_mcp_tool(
    context: NodeContext<'_>,
    transport: &Arc<Transport>,
    name: &str,
    arguments: &Object,
    resume: Option<Resume>,
) -> ExecutionResult<Reply> {
    let ask_user = |question: &str, cancel: &CancellationToken| {
        let request = InputRequest::Text { question: Some(question), is_displayed: false };
        let answer = (context.engine().input_handler)(&context.node.name, &request, cancel)?;
        Ok(answer.map(|answer| get_reply_text(&answer).into()))
    };
    let call = ToolCall {
        name,
        arguments,
        ask_user: &ask_user,
        can_suspend: context.scope.workspaces_directory.is_some(),
        resume: resume.as_ref().and_then(|resume| {
            Some((resume.frame.0.get(MCP_CALL_FIELD)?, get_reply_text(&resume.answer)))
        }),
    };
    if let TransportKind::Streamable(server) | TransportKind::Sse(server) = &transport.kind {
        context.engine().local_services.prestart_for_template(&server.url, context.scope.cancel)?;
    }
    let cancel = with_tool_timeout(context, "the call");
    let call_context = create_call_context(context, &cancel);
    match context.engine().mcp_servers.call_tool(transport, &call, &call_context)? {
        ToolCallOutcome::Completed(reply) => Ok(reply),
        ToolCallOutcome::Suspended { question, state } => {
            let request = InputRequest::Text { question: Some(&question), is_displayed: false };
            let frame = CheckpointFrame::default()
                .with_field(MCP_CALL_FIELD, state)
                .with_field("tool", name)
                .with_field("arguments", arguments.clone());
            let suspension = request.to_suspension();
            Err(Interrupt::Suspended(Box::new(SuspendedState { suspension, frame, error: None })))
        }
    }
}
