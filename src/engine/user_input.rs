//! Requests input from the user, and suspends the run if the input handler has no answer.

use serde_json::Value;

use super::checkpoint::{ExecutionResult, Interrupt, SuspendedState};
use super::context::NodeContext;
use super::input_request::InputRequest;
use crate::base::error::{Error, ErrorKind};
use crate::base::json::Object;
use crate::base::setting::Setting;
use crate::service::session::Suspension;

/// Returns the handler's answer to `request`. Without one, suspends the run if it has a store, and
/// otherwise fails with [`ErrorKind::Unanswered`].
pub fn request_input(
    context: NodeContext<'_>,
    request: InputRequest<'_>,
) -> ExecutionResult<Object> {
    let handler = context.engine().input_handler;
    if let Some(answer) = handler(&context.node.name, &request, context.scope.cancel)? {
        return Ok(answer);
    }
    if context.scope.workspaces_directory.is_some() {
        return Err(suspend_run(request.to_suspension()));
    }
    let (requirement, hint) = match request {
        InputRequest::Text { .. } => {
            ("a reply from the user is required".into(), format!("pass {} TEXT, ", Setting::Reply))
        }
        InputRequest::Approval { tool, .. } => (
            format!("the tool {tool:?} needs approval"),
            format!("pass {} {tool}, ", Setting::Approve),
        ),
        InputRequest::ClientTool { tool, .. } => {
            (format!("the client tool {tool:?} needs its result from the user"), String::new())
        }
    };
    let message = format!("{requirement}, but the run is not interactive");
    let hint = format!("{hint}run at a terminal, or add {} to answer later", Setting::Session);
    Err(Error::with_kind(ErrorKind::Unanswered, message).with_hint(hint).into())
}

/// Returns the text of an answer to [`InputRequest::Text`].
pub fn get_reply_text(answer: &Object) -> &str {
    answer.get("text").and_then(Value::as_str).unwrap_or_default()
}

/// Returns the interrupt for a `suspend` verdict: a failure if the run has no store.
pub fn suspend_for_middleware(
    context: NodeContext<'_>,
    middleware: String,
    seam: &str,
    ask: Object,
) -> Interrupt {
    if context.scope.workspaces_directory.is_none() {
        let message =
            format!("the middleware {middleware} suspended the run, which has no session");
        let hint = format!("add {} to answer later, or answer in a chat", Setting::Session);
        return Error::with_kind(ErrorKind::Unanswered, message).with_hint(hint).into();
    }
    suspend_run(Suspension { by: middleware, seam: seam.into(), ask, ..Suspension::default() })
}

fn suspend_run(suspension: Suspension) -> Interrupt {
    Interrupt::Suspended(Box::new(SuspendedState { suspension, ..SuspendedState::default() }))
}
