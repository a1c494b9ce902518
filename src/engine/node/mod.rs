//! One attempt of one node: its middleware hooks, its workspace, and the dispatch on its type.

mod basic;
mod map;

use std::sync::Mutex;

use serde_json::Value;

use super::checkpoint::{CheckpointFrame, ExecutionResult, Interrupt, Resume};
use super::context::{NodeContext, NodeResult, Scope};
use super::inputs::BranchKeySource;
use super::state::State;
use super::{agent, hooks, parallel, subflow, user_input};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::event::NodeEvent;
use crate::base::json::Object;
use crate::definition::plugin_manifest::Hook;
use crate::definition::spec::NodeKind;
use crate::lock;
use crate::service::middleware::{AfterVerdict, BeforeVerdict};
use crate::service::workspace::Workspace;

pub enum AttemptOutcome {
    Completed(NodeResult),
    /// A middleware requested another attempt.
    Retry,
}

/// Runs the node with its hooks, and emits `node_error` if either fails.
pub fn run_attempt(
    context: NodeContext<'_>,
    key_source: BranchKeySource,
    attempt: u64,
    resume: Option<Resume>,
) -> ExecutionResult<AttemptOutcome> {
    let emit_error = |error: &Error| {
        if !matches!(error.kind(), ErrorKind::Signal(_)) {
            context.emit_event(NodeEvent::Error { attempt, error });
        }
    };
    let tool_calls = &Mutex::default();
    let saves_failure_position = context.scope.saves_failure_position
        && resume.is_some()
        && !matches!(context.node.kind, NodeKind::Catch(_))
        && !hooks::has_subscribers(context, Hook::NodeError)
        && !hooks::has_subscribers(context, Hook::Node);
    let scope = Scope { tool_calls, saves_failure_position, ..context.scope };
    let result = run_with_before_hook(NodeContext { scope, ..context }, key_source, resume);
    // The failure of an attempt is either handled or fails the run, so its failed calls are dropped.
    let has_failed = matches!(result, Err(Interrupt::Failed(_)));
    lock(context.scope.tool_calls).merge(std::mem::take(&mut lock(tool_calls)), !has_failed);

    let result = match result {
        Err(Interrupt::Failed(error)) => Err(error).inspect_err(emit_error),
        Err(interrupt) => {
            interrupt.get_error().inspect(|error| emit_error(error));
            return Err(interrupt);
        }
        Ok(result) => Ok(result),
    };
    let outcome = run_after_hooks(context, result, attempt);
    if let (Err(error), false) = (&outcome, has_failed) {
        emit_error(error);
    }
    Ok(outcome?)
}

/// Runs the `node` before-hook, unless `resume` is inside the node, and then the node.
fn run_with_before_hook(
    context: NodeContext<'_>,
    key_source: BranchKeySource,
    resume: Option<Resume>,
) -> ExecutionResult<NodeResult> {
    if resume.as_ref().is_some_and(|resume| !resume.is_before_node_hook()) {
        let (mut frame, resume) = Resume::pop_frame(resume);
        let modified_view = frame.has_field("view").then(|| frame.take_object("view"));
        let saved_workspace = frame.take_value("workspace");
        return run_in_workspace(context, modified_view, key_source, saved_workspace, resume);
    }
    let mut modified_view = None;
    if hooks::has_subscribers(context, Hook::Node) {
        let (view, answer) = (context.view(), resume.map(|resume| resume.answer));
        match hooks::run_before_hook(context, Hook::Node, None, view.clone(), answer.as_ref())? {
            BeforeVerdict::Proceed(input) => modified_view = Some(input).filter(|it| it != view),
            BeforeVerdict::Replace { by, value } => return Ok(create_replaced_result(by, value)),
            BeforeVerdict::Reject { by, reason } => {
                return Err(hooks::rejection_error(&by, "it", &reason).into());
            }
            BeforeVerdict::Suspend { by, ask } => {
                return Err(user_input::suspend_for_middleware(context, by, "node", ask));
            }
        }
    }
    run_in_workspace(context, modified_view, key_source, Value::Null, None)
}

/// Runs the node, on `modified_view` if a middleware supplied one, in a new workspace or in
/// `saved_workspace`. Saves the workspace if the node suspends, and otherwise closes it.
fn run_in_workspace(
    context: NodeContext<'_>,
    modified_view: Option<Object>,
    mut key_source: BranchKeySource,
    saved_workspace: Value,
    resume: Option<Resume>,
) -> ExecutionResult<NodeResult> {
    let (workspaces, name) = (context.engine().workspaces, &context.node.name);
    let workspace = match context.scope.workspaces_directory {
        Some(directory) if !saved_workspace.is_null() => {
            workspaces.resume_workspace(name, &saved_workspace, directory)?
        }
        _ => workspaces.create_workspace(name),
    };
    let modified_state = modified_view.map(State::from);
    if modified_state.is_some() && key_source == BranchKeySource::EmptyDataEdge {
        key_source = BranchKeySource::DataEdge;
    }
    let state = modified_state.as_ref().unwrap_or(context.state);
    let result = run_node(NodeContext { state, ..context }, &workspace, key_source, resume);
    let modified_view = modified_state.map(State::into_values);

    let warn = |message: &str| context.emit_warning(message);
    if let (Err(Interrupt::Suspended(_)), Some(directory)) =
        (&result, context.scope.workspaces_directory)
    {
        let frame = CheckpointFrame::default()
            .with_field("view", modified_view)
            .with_field("workspace", workspace.suspend(directory, context.scope.cancel, &warn)?);
        return result.map_err(|interrupt| interrupt.push_frame(|| frame));
    }
    let status = match &result {
        Err(Interrupt::Failed(error)) => Err(error.clone()),
        _ => Ok(()),
    };
    workspace.finish(status, context.scope.cancel, &warn)?;
    result.map(|result| NodeResult { output: result.output.or(modified_view), ..result })
}

fn run_node(
    context: NodeContext<'_>,
    workspace: &Workspace,
    key_source: BranchKeySource,
    resume: Option<Resume>,
) -> ExecutionResult<NodeResult> {
    let output = match &context.node.kind {
        NodeKind::Start | NodeKind::End { .. } => return Ok(NodeResult::new(None, None)),
        NodeKind::Branching { mapping } => {
            let branch = basic::select_branch(context, mapping, key_source);
            return Ok(NodeResult::new(None, Some(branch.into())));
        }
        NodeKind::Plugin { component, .. } => {
            return Ok(basic::run_plugin_node(context, workspace, component)?);
        }
        NodeKind::Flow(flow) => return subflow::run_flow_node(context, flow, resume),
        NodeKind::Catch(flow) => return subflow::run_catch_node(context, flow, resume),
        NodeKind::Llm { model, prompt } => basic::run_llm_node(context, model, prompt)?,
        NodeKind::Tool(tool) => basic::run_tool_node(context, workspace, tool, resume)?,
        NodeKind::Api(request) => basic::run_api_node(context, request)?,
        NodeKind::OutputMessage { message } => {
            basic::emit_message(context, message).map(|_| Object::new())?
        }
        NodeKind::InputMessage { message } => {
            basic::run_input_message_node(context, message.as_deref(), resume)?
        }
        NodeKind::Agent(actor) => agent::run_agent_node(context, workspace, actor, resume)?,
        NodeKind::Parallel(flows) => parallel::run_parallel_flow_node(context, flows, resume)?,
        NodeKind::Map { flow, reducers, parallel } => {
            map::run_map_node(context, flow, reducers, *parallel, resume)?
        }
    };
    Ok(output.into())
}

/// Runs the `nodeError` hook if `result` is a recoverable error, then the `node` after-hook.
fn run_after_hooks(
    context: NodeContext<'_>,
    mut result: Result<NodeResult>,
    attempt: u64,
) -> Result<AttemptOutcome> {
    let attempts = (attempt, context.engine().limits.max_node_attempts);
    if let Err(error) = &result {
        if !error.is_recoverable() {
            return result.map(AttemptOutcome::Completed);
        }
        match hooks::run_after_hook(context, Hook::NodeError, None, Err(error), attempts)? {
            AfterVerdict::Pass => {}
            AfterVerdict::Retry => return Ok(AttemptOutcome::Retry),
            AfterVerdict::Replace { by, value } => result = Ok(create_replaced_result(by, value)),
        }
    }
    if hooks::has_subscribers(context, Hook::Node) {
        let output = result.as_ref().map(|it| it.output.as_ref().unwrap_or(context.view()));
        let output = output.map(|output| Value::from(output.clone()));
        let output = output.as_ref().map_err(|error| *error);
        if let AfterVerdict::Replace { by, value } =
            hooks::run_after_hook(context, Hook::Node, None, output, attempts)?
        {
            result = Ok(create_replaced_result(by, value));
        }
    }
    result.map(AttemptOutcome::Completed)
}

fn create_replaced_result(middleware: String, output: Object) -> NodeResult {
    NodeResult { replaced_by: Some(middleware), ..output.into() }
}
