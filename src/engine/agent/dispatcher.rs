//! Executes the tool calls of a model response, with the `toolCall` hook and the events around each.

use std::sync::Mutex;
use std::time::{Instant, SystemTime};

use serde_json::{Value, json};

use super::large_result::shorten_tool_result;
use super::thread::{MessageThread, parse_arguments};
use super::tools::{TeamTools, ToolSet, ToolTarget};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::event::NodeEvent;
use crate::base::json::Object;
use crate::base::{redact, text, time};
use crate::definition::plugin_manifest::Hook;
use crate::definition::spec::{Tool, ToolKind};
use crate::engine::checkpoint::{CheckpointFrame, ExecutionResult, Interrupt, Resume};
use crate::engine::context::NodeContext;
use crate::engine::input_request::InputRequest;
use crate::engine::mcp_tool::{MCP_CALL_FIELD, create_call_context};
use crate::engine::tool::{self, ToolOutput};
use crate::engine::{hooks, user_input};
use crate::lock;
use crate::service::http_tool::Reply;
use crate::service::middleware::{AfterVerdict, BeforeVerdict};
use crate::service::model::{Message, ToolCall};
use crate::service::workspace::Workspace;

pub struct ToolDispatcher<'a> {
    pub context: NodeContext<'a>,
    pub workspace: &'a Workspace,
    pub tools: ToolSet<'a>,
    pub team_tools: Option<&'a TeamTools<'a>>,
    /// The index of the member that takes over the thread after the calls of this round.
    pub handoff_index: Option<usize>,
}

/// A call after its before-hook.
enum PreparedCall {
    Execute {
        arguments: Object,
        resume: Option<Box<Resume>>,
    },
    /// A middleware or the user supplied the result.
    Skip(CallResult),
}

/// The result of one call. An error is reported to the model and does not stop the agent.
enum CallResult {
    /// The value for events and middleware, and the text for the model if it is not that JSON.
    Succeeded(Value, Option<String>),
    /// A value as for `Succeeded`, and a reply whose text and attachments go to the model.
    Replied(Value, Reply),
    Declined(Error),
    /// The call names an unknown tool or recipient, or has malformed arguments.
    Invalid(Error),
    Failed(Error),
}

impl CallResult {
    fn from_text(text: String) -> Self {
        Self::Succeeded(text.as_str().into(), Some(text))
    }

    fn as_result(&self) -> Result<&Value, &Error> {
        match self {
            Self::Succeeded(value, _) | Self::Replied(value, _) => Ok(value),
            Self::Declined(error) | Self::Invalid(error) | Self::Failed(error) => Err(error),
        }
    }
}

impl ToolDispatcher<'_> {
    /// Executes the pending calls of `thread` and appends their results in call order. After an
    /// interrupt, the interrupted call is the first pending one. `resume` is for that call.
    pub fn execute_pending_calls(
        &mut self,
        thread: &mut MessageThread,
        mut resume: Option<Resume>,
    ) -> ExecutionResult<()> {
        let is_concurrent = self.can_execute_concurrently(thread);
        while let Some(call) = thread.pending_calls.front() {
            if is_concurrent && resume.is_none() {
                self.execute_concurrently(thread)?;
                continue;
            }
            let (result, duration_ms) = match self.prepare_call(call, resume.take())? {
                PreparedCall::Skip(result) => (result, None),
                PreparedCall::Execute { arguments, resume } => {
                    let start_time = Instant::now();
                    let result =
                        self.execute_call(call, &arguments, resume.map(|resume| *resume))?;
                    (result, Some(start_time.elapsed().as_millis() as u64))
                }
            };
            self.finish_call(thread, result, duration_ms)?;
        }
        Ok(self.tools.refresh_if_outdated(self.context, self.team_tools)?)
    }

    /// Returns whether several calls are pending, and all calls of their response are read-only and
    /// need no input from the user.
    fn can_execute_concurrently(&self, thread: &MessageThread) -> bool {
        let context = self.context;
        let is_read_only = |call: &ToolCall| {
            let Some(ToolTarget::Tool(tool)) = self.tools.get_target(&call.name) else {
                return false;
            };
            match (&tool.kind, tool.is_read_only) {
                _ if tool.requires_confirmation => false,
                (ToolKind::Client, _) => false,
                (ToolKind::Mcp(transport), None) => {
                    let call_context = create_call_context(context, context.scope.cancel);
                    context.engine().mcp_servers.is_tool_read_only(
                        transport,
                        &tool.name,
                        &call_context,
                    )
                }
                (_, is_read_only) => is_read_only == Some(true),
            }
        };
        let response = thread.messages.iter().rfind(|message| !message.tool_calls.is_empty());
        thread.pending_calls.len() > 1
            && response.is_some_and(|it| it.tool_calls.iter().all(is_read_only))
    }

    /// Executes the pending calls concurrently, up to the first whose before-hook interrupts. Hooks
    /// and events keep the call order. Results after an interrupted call are dropped, and those
    /// calls repeat on resumption, which is harmless because they are read-only.
    fn execute_concurrently(&mut self, thread: &mut MessageThread) -> ExecutionResult<()> {
        let (mut jobs, mut results, mut interrupt) = (Vec::new(), Vec::new(), None);
        for call in &thread.pending_calls {
            let mut result = None;
            match (self.prepare_call(call, None), self.tools.get_target(&call.name).cloned()) {
                (Ok(PreparedCall::Skip(skipped)), _) => result = Some((Ok(skipped), None)),
                (Ok(PreparedCall::Execute { arguments, .. }), Some(ToolTarget::Tool(tool)))
                    if parse_arguments(call).is_some() =>
                {
                    jobs.push((results.len(), tool, arguments));
                }
                (Ok(PreparedCall::Execute { arguments, .. }), _) => {
                    result = Some((self.execute_call(call, &arguments, None), Some(0)));
                }
                (Err(hook_interrupt), _) => {
                    interrupt = Some(hook_interrupt);
                    break;
                }
            }
            results.push(result);
        }
        let (context, workspace, shared_results) =
            (self.context, self.workspace, Mutex::new(&mut results));
        context.engine().threads.run_tasks(jobs.len(), &|job_index| {
            let ((index, tool, arguments), start_time) = (&jobs[job_index], Instant::now());
            let result = call_tool(
                context,
                workspace,
                tool,
                &thread.pending_calls[*index].id,
                arguments,
                None,
            );
            let should_continue = result.is_ok();
            lock(&shared_results)[*index] =
                Some((result, Some(start_time.elapsed().as_millis() as u64)));
            should_continue
        });
        // Jobs start in order, so a job that did not start follows one that was interrupted.
        for (result, duration_ms) in results.into_iter().map_while(|result| result) {
            self.finish_call(thread, result?, duration_ms)?;
        }
        interrupt.map_or(Ok(()), Err)
    }

    /// Runs the before-hook or applies `resume`, and emits `tool_call` if the call is to execute.
    fn prepare_call(
        &self,
        call: &ToolCall,
        resume: Option<Resume>,
    ) -> ExecutionResult<PreparedCall> {
        let context = self.context;
        let skip_with_value = |value: Object| {
            lock(context.scope.tool_calls).record_success();
            Ok(PreparedCall::Skip(CallResult::Succeeded(value.into(), None)))
        };
        let (arguments, resume) = match resume {
            Some(resume) if resume.frame.has_field("inner") => {
                let (mut frame, resume) = Resume::pop_frame(Some(resume));
                (frame.take_object("arguments"), resume)
            }
            Some(mut resume) if resume.frame.has_field(MCP_CALL_FIELD) => {
                (resume.frame.take_object("arguments"), Some(resume))
            }
            Some(resume) => match InputRequest::from_suspension(&resume.suspension) {
                // The tool must receive the arguments that the user approved.
                Some(
                    InputRequest::Approval { arguments, .. }
                    | InputRequest::ClientTool { arguments, .. },
                ) => (arguments.clone(), Some(resume)),
                _ => return skip_with_value(resume.answer),
            },
            None => {
                let arguments = self.get_arguments_with_defaults(call);
                match hooks::run_before_hook(context, Hook::ToolCall, Some(call), arguments, None)?
                {
                    BeforeVerdict::Proceed(arguments) => (arguments, None),
                    BeforeVerdict::Replace { value, .. } => return skip_with_value(value),
                    BeforeVerdict::Reject { by, reason } => {
                        let name = &call.name;
                        context.emit_warning(&format!(
                            "the middleware {by} refused the tool {name:?}: {reason}"
                        ));
                        let value = json!({"refused": true, "reason": reason});
                        let text = format!("Refused: {reason}");
                        return Ok(PreparedCall::Skip(CallResult::Succeeded(value, Some(text))));
                    }
                    BeforeVerdict::Suspend { by, ask } => {
                        return Err(user_input::suspend_for_middleware(
                            context, by, "toolCall", ask,
                        ));
                    }
                }
            }
        };
        let (tool, id, started_at) = (&call.name, &call.id, time::to_unix_ms(SystemTime::now()));
        context.emit_event(NodeEvent::ToolCall { tool, id, arguments: &arguments, started_at });
        Ok(PreparedCall::Execute { arguments, resume: resume.map(Box::new) })
    }

    fn get_arguments_with_defaults(&self, call: &ToolCall) -> Object {
        let Some(mut arguments) = parse_arguments(call) else { return Object::new() };
        if let Some(ToolTarget::Tool(tool)) = self.tools.get_target(&call.name) {
            for input in &tool.inputs {
                if let Some(default) = input.get_default() {
                    arguments.entry(&input.title).or_insert_with(|| default.clone());
                }
            }
        }
        arguments
    }

    fn execute_call(
        &mut self,
        call: &ToolCall,
        arguments: &Object,
        resume: Option<Resume>,
    ) -> ExecutionResult<CallResult> {
        let name = &call.name;
        let reject_call =
            |message: String| Ok(CallResult::Invalid(Error::with_kind(ErrorKind::Tool, message)));
        let delegation = match (self.tools.get_target(name), self.team_tools) {
            (Some(_), _) if parse_arguments(call).is_none() => {
                let excerpt = redact::mask_and_truncate(&call.arguments, 200);
                return reject_call(format!(
                    "the arguments for the tool {name:?} are not a JSON object: {excerpt}"
                ));
            }
            (Some(ToolTarget::Tool(tool)), _) => {
                return call_tool(self.context, self.workspace, tool, &call.id, arguments, resume);
            }
            (Some(ToolTarget::SendMessage), Some(team)) => {
                let create_frame =
                    || CheckpointFrame::default().with_field("arguments", arguments.clone());
                (team.send_message)(arguments, resume).map_err(|it| it.push_frame(create_frame))?
            }
            (Some(ToolTarget::Handoff), _) if self.handoff_index.is_some() => {
                return reject_call("the conversation has already been handed over".into());
            }
            (Some(ToolTarget::Handoff), Some(team)) => {
                (team.find_recipient)(arguments).map(|(index, name)| {
                    self.handoff_index = Some(index);
                    format!("The conversation is now with {name}.")
                })
            }
            _ => {
                let names = text::format_quoted_list(self.tools.specs.iter().map(|it| &it.name));
                return reject_call(format!("there is no tool {name:?}; the tools are {names}"));
            }
        };
        if delegation.is_ok() {
            lock(self.context.scope.tool_calls).record_delegation();
        }
        Ok(delegation.map_or_else(CallResult::Invalid, CallResult::from_text))
    }

    /// Completes the first pending call of `thread`: runs the after-hook, emits `tool_result` and
    /// appends the tool message. `duration_ms` is `None` for a call that was not executed.
    fn finish_call(
        &self,
        thread: &mut MessageThread,
        mut result: CallResult,
        duration_ms: Option<u64>,
    ) -> Result<()> {
        let context = self.context;
        let Some(call) = thread.pending_calls.pop_front() else { return Ok(()) };
        if duration_ms.is_some()
            && let AfterVerdict::Replace { value, .. } = hooks::run_after_hook(
                context,
                Hook::ToolCall,
                Some(&call),
                result.as_result(),
                (1, 1),
            )?
        {
            result = CallResult::Succeeded(value.into(), None);
        }
        if let CallResult::Invalid(error) | CallResult::Failed(error) = &result {
            let was_executed = matches!(result, CallResult::Failed(_));
            lock(context.scope.tool_calls).record_failure(error, was_executed);
        }
        context.emit_event(NodeEvent::ToolResult {
            tool: &call.name,
            id: &call.id,
            duration_ms: duration_ms.unwrap_or(0),
            result: result.as_result(),
        });
        let mut attachments = Vec::new();
        let content = match result {
            CallResult::Replied(_, reply) => {
                attachments = reply.attachments;
                reply.text
            }
            CallResult::Succeeded(value, text) => text.unwrap_or_else(|| value.to_string()),
            CallResult::Declined(error)
            | CallResult::Invalid(error)
            | CallResult::Failed(error) => {
                format!("Error: {}", redact::mask_secrets(error.message()))
            }
        };
        let content = shorten_tool_result(context, self.workspace, content)?;
        thread
            .messages
            .push(Message { attachments, ..Message::from_tool_result(call.id, content) });
        Ok(())
    }
}

/// Calls `tool`. A recoverable error becomes a result, which the model receives.
fn call_tool(
    context: NodeContext<'_>,
    workspace: &Workspace,
    tool: &Tool,
    call_id: &str,
    arguments: &Object,
    resume: Option<Resume>,
) -> ExecutionResult<CallResult> {
    match tool::call_tool(context, workspace, tool, Some(call_id), arguments, resume) {
        Ok(ToolOutput::Value(value)) => Ok(CallResult::Succeeded(value, None)),
        Ok(ToolOutput::Reply(reply)) => Ok(CallResult::Replied(reply.to_value(), reply)),
        Ok(ToolOutput::Declined(error)) => Ok(CallResult::Declined(error)),
        Err(Interrupt::Failed(error)) if error.is_recoverable() => Ok(CallResult::Failed(error)),
        Err(interrupt) => Err(interrupt),
    }
}
