//! Executes `tools/call`: one run, with its progress and its questions.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::elicitation::Question;
use super::{Client, RpcError, RpcRequest, supports_forms, tools};
use crate::base::cancel::CancellationToken;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::event::{Event, NodeEvent};
use crate::base::json::Object;
use crate::base::{text, time};
use crate::lock;
use crate::platform::fs::TempDir;
use crate::platform::rpc::PendingRequest;
use crate::runtime::{ChatHistory, RunOutcome, RunRequest, RunStart, RunStore};
use crate::server::openai::AnswerTracker;
use crate::server::{AgentRun, ServedAgent, Server};
use crate::service::mcp::protocol::{self, ELICIT};
use crate::service::session::Suspension;
use crate::sys::random;

/// How long a question waits for its answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3600);
/// Beyond this many suspended calls, the oldest is discarded.
const MAX_SUSPENDED_CALLS: usize = 1024;
/// The key of the question in `inputRequests` and of its result in `inputResponses`.
const INPUT_KEY: &str = "question";

/// The calls that await a stateless client's answer, oldest first.
pub type SuspendedCalls = Mutex<Vec<SuspendedCall>>;

pub struct SuspendedCall {
    /// A random `requestState`, which resumes the call once.
    token: String,
    suspended_at: Instant,
    suspension: Suspension,
    run: ToolRun,
}

struct ToolRun {
    tool_name: String,
    agent: Arc<ServedAgent>,
    run_id: String,
    store: RunStore,
}

struct CallHandler<'a> {
    server: &'a Server<'a>,
    request: &'a RpcRequest,
    client: &'a Client<'a>,
    can_elicit: bool,
    progress_count: Mutex<u64>,
}

/// Returns the result of the call. Fails if the tool, the arguments or `requestState` are invalid,
/// or if the server cannot accept a run.
pub(super) fn call_tool(
    server: &Server<'_>,
    request: &RpcRequest,
    client: &Client<'_>,
) -> Result<Value, RpcError> {
    let can_elicit = match request.is_stateless {
        true => supports_forms(request.get_metadata(protocol::META_CAPABILITIES)),
        false => client.has_declared_elicitation && client.send_message.is_some(),
    };
    let handler = CallHandler { server, request, client, can_elicit, progress_count: 0.into() };
    match &request.params["requestState"] {
        Value::Null => handler.start_call(),
        token => handler.resume_call(token),
    }
}

fn invalid_params_error(message: impl Into<String>) -> RpcError {
    RpcError::new(protocol::INVALID_PARAMS, message)
}

impl CallHandler<'_> {
    fn start_call(&self) -> Result<Value, RpcError> {
        let (params, agents) = (&self.request.params, self.server.list_agents());
        let tool_name = params["name"].as_str().unwrap_or_default();
        let Some(agent) = agents.iter().find(|it| tools::get_tool_name(it, &agents) == tool_name)
        else {
            let names = agents.iter().map(|agent| tools::get_tool_name(agent, &agents));
            let (name, names) = (text::truncate(tool_name, 200), text::format_quoted_list(names));
            return Err(invalid_params_error(format!(
                "there is no tool {name:?}; the server has {names}"
            )));
        };
        let arguments = match &params["arguments"] {
            Value::Object(arguments) => arguments.clone(),
            Value::Null => Object::new(),
            _ => return Err(invalid_params_error("\"arguments\" must be an object")),
        };
        let input = agent.merge_inputs(arguments);
        let required = agent.bundle.flow().inputs().iter().filter(|it| it.get_default().is_none());
        if let Some(title) = required.map(|it| &it.title).find(|title| !input.contains_key(*title))
        {
            return Ok(tools::build_error_result(format!("the argument {title:?} is required")));
        }
        // A handshake client is asked while the run waits, unless a middleware suspends it.
        let has_middleware = !agent.bundle.validated_plan().middleware.is_empty();
        let store = match (self.can_elicit && (self.request.is_stateless || has_middleware))
            .then(|| TempDir::new("mcp"))
        {
            Some(Ok(directory)) => {
                RunStore::InMemory(ChatHistory::new(Vec::new(), Some(directory)))
            }
            Some(Err(error)) => return Err(RpcError::new(protocol::SERVER_ERROR, error.message())),
            None => RunStore::None,
        };
        let (tool_name, run_id) = (tool_name.into(), time::generate_uuid());
        let run = ToolRun { tool_name, agent: agent.clone(), run_id, store };
        self.execute_run(run, RunStart::Input(input)).map_err(|it| it.0)
    }

    fn resume_call(&self, token: &Value) -> Result<Value, RpcError> {
        let (params, calls) = (&self.request.params, &self.server.mcp.suspended_calls);
        let is_match = |call: &mut SuspendedCall| {
            *token == call.token
                && params["name"] == call.run.tool_name
                && call.suspended_at.elapsed() < ANSWER_TIMEOUT
        };
        let Some(call) = lock(calls).extract_if(.., is_match).next() else {
            return Err(invalid_params_error("requestState is unknown, expired or already used"));
        };
        let result = &params["inputResponses"][INPUT_KEY];
        if result.is_null() {
            return Ok(self.suspend_call(call.run, call.suspension));
        }
        match Question::from_suspension(&call.suspension).parse_result(result, &call.run.agent) {
            Ok(answer) => {
                let start = RunStart::Resume { answer: Some(answer) };
                self.execute_run(call.run, start).map_err(|(error, run)| {
                    // Nothing has run, so the client can repeat the request.
                    lock(calls).push(SuspendedCall { run: *run, ..call });
                    error
                })
            }
            Err(error) => Ok(tools::build_error_result(error.to_string())),
        }
    }

    /// Executes `run` until it ends or awaits a stateless client, and returns the call's result.
    /// Fails, and returns `run`, if the server is overloaded or draining.
    fn execute_run(
        &self,
        mut run: ToolRun,
        mut start: RunStart,
    ) -> Result<Value, (RpcError, Box<ToolRun>)> {
        let (agent, client) = (&*run.agent.clone(), self.client);
        let tracker = Mutex::new(AnswerTracker::new(&agent.bundle, false));
        let traceparent = self.request.get_metadata("traceparent").as_str().or(client.traceparent);
        let error = loop {
            let report = self.server.execute_run(AgentRun {
                agent,
                services: agent.bundle.create_services(),
                request: RunRequest { run_id: run.run_id.clone(), start, is_last_turn: false },
                store: &mut run.store,
                attachments: Vec::new(),
                traceparent,
                events: &|event| {
                    lock(&tracker).process_event(event);
                    self.report_progress(event);
                },
                input_handler: &|_, request, cancel| {
                    let can_ask = self.can_elicit && !self.request.is_stateless;
                    can_ask
                        .then(|| self.ask_client(Question::Input(*request), agent, cancel))
                        .transpose()
                },
                cancel: client.cancel,
            });
            match report.map(|report| report.outcome) {
                Ok(RunOutcome::Completed { output, save_error: None, tool_calls }) => {
                    let answer = lock(&tracker).finish(&output).unwrap_or_default();
                    let warning = tool_calls.get_failure_notice();
                    return Ok(tools::build_run_result(agent, output, answer, warning));
                }
                Ok(RunOutcome::Suspended(suspension)) if self.request.is_stateless => {
                    return Ok(self.suspend_call(run, suspension));
                }
                Ok(RunOutcome::Suspended(suspension)) => {
                    match self.ask_client(
                        Question::from_suspension(&suspension),
                        agent,
                        client.cancel,
                    ) {
                        Ok(answer) => start = RunStart::Resume { answer: Some(answer) },
                        Err(error) => break error,
                    }
                }
                Ok(
                    RunOutcome::Failed { error, .. }
                    | RunOutcome::Completed { save_error: Some(error), .. },
                ) => break error,
                Err(rejection) if rejection.is_retryable => {
                    let error = RpcError::new(protocol::SERVER_ERROR, &rejection.message);
                    return Err((
                        RpcError { retryable_status: Some(rejection.status), ..error },
                        run.into(),
                    ));
                }
                Err(rejection) => return Ok(tools::build_error_result(rejection.message)),
            }
        };
        let error = match error.kind() {
            ErrorKind::Unanswered if !self.can_elicit => {
                error.with_hint("use an MCP client that supports elicitation")
            }
            _ => error,
        };
        Ok(tools::build_error_result(error.to_string()))
    }

    /// Sends a progress notification for each node and tool call, if the request has a token.
    fn report_progress(&self, event: Event<'_>) {
        let (prefix, name) = match event {
            Event::FlowStart => return (self.client.on_run_start)(),
            Event::Node(node, NodeEvent::Start { .. }) => ("Running ", node.name),
            Event::Node(_, NodeEvent::ToolCall { tool, .. }) => ("Calling ", tool),
            Event::Node(_, NodeEvent::Message(content)) => ("", content),
            _ => return,
        };
        let token = self.request.get_metadata("progressToken");
        if let Some(send_message) = self.client.send_message
            && (token.is_string() || token.is_number())
            && self.client.cancel.check_cancelled().is_ok()
        {
            // The lock is held while sending, because `progress` must increase.
            let mut count = lock(&self.progress_count);
            *count += 1;
            let message = [prefix, name].concat();
            let params = json!({"progressToken": token, "progress": *count, "message": message});
            send_message(protocol::build_request(None, "notifications/progress", Some(params)));
        }
    }

    /// Sends `question` to a handshake client, and waits for the answer.
    fn ask_client(
        &self,
        question: Question<'_>,
        agent: &ServedAgent,
        cancel: &CancellationToken,
    ) -> Result<Object> {
        let pending = PendingRequest::register(&self.server.mcp, ELICIT, self.client.session_id)?;
        let params = Some(question.build_params(agent));
        let request = protocol::build_request(Some(pending.id()), ELICIT, params);
        self.client.send_message.inspect(|send_message| send_message(request));
        let response = cancel.pause_timeouts_during(|| {
            pending.receive_message(Some(ANSWER_TIMEOUT), Some(cancel))
        })?;
        let response = response.ok_or_else(|| {
            Error::with_kind(ErrorKind::Unanswered, "the question got no answer within an hour")
        })?;
        question.parse_result(response.get("result").unwrap_or_default(), agent)
    }

    /// Stores `run`, and returns the `input_required` result for its `suspension`.
    fn suspend_call(&self, run: ToolRun, suspension: Suspension) -> Value {
        let params = Question::from_suspension(&suspension).build_params(&run.agent);
        let token = format!("{:032x}", random::generate_u128());
        let result = json!({
            "resultType": "input_required",
            "inputRequests": {INPUT_KEY: {"method": ELICIT, "params": params}},
            "requestState": token,
        });
        let mut calls = lock(&self.server.mcp.suspended_calls);
        calls.retain(|call| call.suspended_at.elapsed() < ANSWER_TIMEOUT);
        if calls.len() >= MAX_SUSPENDED_CALLS {
            calls.remove(0);
        }
        calls.push(SuspendedCall { token, suspended_at: Instant::now(), suspension, run });
        result
    }
}
