//! The OpenAI front end: each agent is a model of the chat completions API.

mod answer;
mod messages;
mod retry_guard;

use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use serde_json::{Value, json};

pub use answer::AnswerTracker;
pub use retry_guard::RetryGuard;

use super::http::{Exchange, ResponseWriter};
use super::{AgentRun, ApiError, ApiResult, ServedAgent, Server};
use crate::base::event::{Event, push_json_string};
use crate::base::json::take_field;
use crate::base::{text, time};
use crate::lock;
use crate::runtime::{ChatHistory, RunOutcome, RunRequest, RunStart, RunStore};
use messages::Conversation;

pub fn list_models(server: &Server<'_>, exchange: Exchange<'_>, _: &str) -> ApiResult<()> {
    let models: Value = server.list_agents().iter().map(|agent| format_model(agent)).collect();
    exchange.response.send_json(200, json!({"object": "list", "data": models}));
    Ok(())
}

pub fn get_model(server: &Server<'_>, exchange: Exchange<'_>, name: &str) -> ApiResult<()> {
    exchange.response.send_json(200, format_model(&*find_model(server, name)?));
    Ok(())
}

fn format_model(agent: &ServedAgent) -> Value {
    json!({"id": agent.name, "object": "model", "created": agent.opened_at, "owned_by": "heddle"})
}

fn find_model(server: &Server<'_>, name: &str) -> ApiResult<Arc<ServedAgent>> {
    server.find_agent(name).ok_or_else(|| {
        let (name, names) = (text::truncate(name, 200), server.format_agent_names());
        let message = format!("there is no model {name:?}; the server has {names}");
        ApiError::new(404, "model_not_found", &message)
    })
}

/// Returns the `error` object of this API.
pub fn format_error(error: &ApiError) -> Value {
    let error_type = match error.status {
        401 => "authentication_error",
        429 => "rate_limit_error",
        500.. => "server_error",
        _ => "invalid_request_error",
    };
    json!({"message": error.message, "type": error_type, "code": error.error_type, "param": null})
}

pub fn create_chat_completion(
    server: &Server<'_>,
    exchange: Exchange<'_>,
    _: &str,
) -> ApiResult<()> {
    let mut body = exchange.parse_json_object()?;
    let mut take = |key| take_field(&mut body, key);
    let Value::String(model) = take("model") else {
        let names = server.format_agent_names();
        return Err(ApiError::bad_request(&format!("\"model\" must be one of {names}")));
    };
    let agent = &*find_model(server, &model)?;
    if !matches!(take("n").as_u64(), None | Some(1)) {
        return Err(ApiError::bad_request("\"n\" must be 1, because each choice would be a run"));
    }
    let is_streamed = take("stream") == true;
    let include_usage = take("stream_options")["include_usage"] == true;
    let Conversation { input, history, attachments } =
        Conversation::parse(take("messages"), &agent.bundle)?;

    let run_id = time::generate_uuid();
    exchange.response.add_header("x-request-id", &run_id);
    let completion = Completion::new(exchange.response, &run_id, &agent.name, is_streamed);
    let tracker = Mutex::new(AnswerTracker::new(&agent.bundle, is_streamed));
    let attempt = server.retry_guard.begin_attempt(exchange, &agent.bundle)?;
    let report = server.execute_run(AgentRun {
        agent,
        services: agent.bundle.create_services(),
        request: RunRequest { run_id, start: RunStart::Input(input), is_last_turn: false },
        store: &mut RunStore::InMemory(ChatHistory::new(history, None)),
        attachments,
        traceparent: exchange.request.get_header("traceparent"),
        events: &|event| {
            if let Event::FlowStart = event {
                attempt.record_start();
                if is_streamed {
                    completion.send_delta(r#"{"role":"assistant","content":""}"#, "null");
                }
            }
            completion.send_content(&lock(&tracker).process_event(event));
        },
        input_handler: &|_, _, _| Ok(None),
        cancel: exchange.cancel(),
    });
    let report = report.inspect_err(|_| attempt.record_rejection())?;
    let content = match report.outcome {
        RunOutcome::Completed { output, save_error: None, .. } => lock(&tracker).finish(&output)?,
        RunOutcome::Failed { error, .. }
        | RunOutcome::Completed { save_error: Some(error), .. } => {
            return Err(ApiError::from_run_error(&error));
        }
        RunOutcome::Suspended(_) => {
            return Err(ApiError::new(422, "InputRequired", "the run was suspended"));
        }
    };
    let usage = report.usage.to_json().to_string();
    match is_streamed {
        true => completion.finish_stream(&content, include_usage.then_some(&usage)),
        false => completion.send_buffered(&content, &usage),
    }
    Ok(())
}

/// Writes the response of one chat completion. Content must already have its secrets masked.
struct Completion<'a> {
    response: &'a ResponseWriter,
    /// The JSON that starts the response or each chunk, up to the value of `choices`.
    prefix: String,
}

impl<'a> Completion<'a> {
    fn new(response: &'a ResponseWriter, run_id: &str, model: &str, is_streamed: bool) -> Self {
        let object = if is_streamed { "chat.completion.chunk" } else { "chat.completion" };
        let created = time::to_unix_ms(SystemTime::now()) / 1000;
        let mut prefix = format!(
            r#"{{"id":"chatcmpl-{run_id}","object":"{object}","created":{created},"model":"#
        );
        push_json_string(&mut prefix, model);
        Self { response, prefix: prefix + r#","choices":"# }
    }

    fn send_buffered(&self, content: &str, usage_json: &str) {
        let mut body =
            self.prefix.clone() + r#"[{"index":0,"message":{"role":"assistant","content":"#;
        push_json_string(&mut body, content);
        body.extend([r#"},"finish_reason":"stop"}],"usage":"#, usage_json, "}"]);
        self.response.send_text(200, "application/json", &body);
    }

    fn send_delta(&self, delta_json: &str, finish_reason_json: &str) {
        let choice = [r#"[{"index":0,"delta":"#, delta_json, r#","finish_reason":"#];
        let chunk = [&self.prefix, &choice.concat(), finish_reason_json, "}]}"].concat();
        self.response.send_event(None, &chunk);
    }

    fn send_content(&self, content: &str) {
        if !content.is_empty() {
            let mut delta = String::from(r#"{"content":"#);
            push_json_string(&mut delta, content);
            self.send_delta(&(delta + "}"), "null");
        }
    }

    fn finish_stream(&self, remaining_content: &str, usage_json: Option<&String>) {
        self.send_content(remaining_content);
        self.send_delta("{}", r#""stop""#);
        if let Some(usage_json) = usage_json {
            self.response
                .send_event(None, &[&self.prefix, r#"[],"usage":"#, usage_json, "}"].concat());
        }
        self.response.send_event(None, "[DONE]");
    }
}
