//! The runs API: `/v1/runs`, `/v1/bundles` and `/v1/capabilities`.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use super::http::{Exchange, ResponseWriter};
use super::masking::StreamMasker;
use super::{AgentRun, ApiError, ApiResult, ServedAgent, Server, sessions};
use crate::base::error::{Error, ErrorKind};
use crate::base::event::{Event, NodeEvent, NodeRef};
use crate::base::json::Object;
use crate::base::{redact, text, time};
use crate::format::document;
use crate::lock;
use crate::runtime::{RunOutcome, RunRequest, RunStart, RunStore};
use crate::service::plugin::Encoder;

/// The body of `POST /v1/runs`.
#[derive(Default)]
struct RunParameters {
    bundle: Option<String>,
    inputs: Object,
    session_id: Option<String>,
    is_resume: bool,
    is_durable: bool,
    answer: Option<Object>,
}

impl RunParameters {
    /// Fails with 400 on an unknown field, a wrong type or an invalid combination.
    fn parse(body: Object) -> ApiResult<Self> {
        let mut parameters = Self::default();
        for (key, value) in body {
            match (key.as_str(), value) {
                (_, Value::Null) => {}
                ("bundle", Value::String(bundle)) => parameters.bundle = Some(bundle),
                ("inputs", Value::Object(inputs)) => parameters.inputs = inputs,
                ("session", Value::String(id)) => parameters.session_id = Some(id),
                ("resume", Value::Bool(is_resume)) => parameters.is_resume = is_resume,
                ("durable", Value::Bool(is_durable)) => parameters.is_durable = is_durable,
                ("answer", Value::Object(answer)) => parameters.answer = Some(answer),
                (key, value) => return Err(invalid_field_error(key, &value)),
            }
        }
        if parameters.answer.is_some() && !parameters.is_resume {
            return Err(ApiError::bad_request("\"answer\" needs \"resume\": true"));
        }
        if (parameters.is_resume || parameters.is_durable) && parameters.session_id.is_none() {
            return Err(ApiError::bad_request("\"resume\" and \"durable\" need a \"session\""));
        }
        Ok(parameters)
    }
}

fn invalid_field_error(key: &str, value: &Value) -> ApiError {
    let expected = match key {
        "bundle" | "session" => "a string",
        "inputs" | "answer" => "an object",
        "resume" | "durable" => "true or false",
        _ => {
            return ApiError::bad_request(&format!(
                "the field {:?} is not accepted; a run takes \"bundle\" (one that the server was \
                 started with), \"inputs\", \"session\", \"resume\", \"answer\" and \"durable\"",
                text::truncate(key, 80)
            ));
        }
    };
    let actual = document::describe_value_type(value);
    ApiError::bad_request(&format!("{key:?} must be {expected}, not {actual}"))
}

pub fn create_run(server: &Server<'_>, exchange: Exchange<'_>, _: &str) -> ApiResult<()> {
    let parameters = RunParameters::parse(exchange.parse_json_object()?)?;
    let agent = &select_agent(server, parameters.bundle.as_deref())?;
    let (services, run_id) = (agent.bundle.create_services(), time::generate_uuid());
    let protocol = exchange.request.get_query_parameter("protocol");
    let stream = match exchange.request.get_query_parameter("stream") {
        None | Some("false" | "0") if protocol.is_none() => None,
        Some("true" | "1" | "") => {
            let protocol = protocol.filter(|protocol| *protocol != "heddle");
            let encoder =
                protocol.map(|name| services.create_encoder(name, &run_id)).transpose()?;
            Some(Mutex::new(RunStream::new(exchange.response, encoder)))
        }
        _ => {
            return Err(ApiError::bad_request(
                "stream must be true or false, and protocol needs true",
            ));
        }
    };
    let mut store = open_store(server, agent, &parameters)?;
    let is_missing_answer = parameters.is_resume && parameters.answer.is_none();
    let start = match parameters.is_resume {
        true => RunStart::Resume { answer: parameters.answer },
        false => RunStart::Input(agent.merge_inputs(parameters.inputs)),
    };
    exchange.response.add_header("x-heddle-run-id", &run_id);
    let report = server.execute_run(AgentRun {
        agent,
        services,
        request: RunRequest { run_id, start, is_last_turn: false },
        store: &mut store,
        attachments: Vec::new(),
        traceparent: exchange.request.get_header("traceparent"),
        events: &|event| stream.iter().for_each(|stream| lock(stream).send_event(event)),
        input_handler: &|_, _, _| Ok(None),
        cancel: exchange.cancel(),
    });
    let is_new_session = parameters.session_id.is_none();
    let report = report
        .map_err(|error| refine_rejection(error, &store, is_new_session, is_missing_answer))?;
    let (status, body) = format_outcome(report.outcome, agent, &store).or_else(|error| {
        stream.iter().try_for_each(|stream| lock(stream).finish_encoder())?;
        Err(error)
    })?;
    match &stream {
        Some(stream) => lock(stream).finish(body)?,
        None => exchange.response.send_json(status, body),
    }
    Ok(())
}

fn select_agent(server: &Server<'_>, selector: Option<&str>) -> ApiResult<Arc<ServedAgent>> {
    let Some(selector) = selector else {
        if let [agent] = &lock(&server.agents)[..] {
            return Ok(agent.clone());
        }
        let names = server.format_agent_names();
        return Err(ApiError::bad_request(&format!("\"bundle\" must name one of {names}")));
    };
    server.find_agent(selector).ok_or_else(|| {
        let (selector, names) = (text::truncate(selector, 200), server.format_agent_names());
        let message = format!("there is no bundle {selector:?}; the server has {names}");
        ApiError::new(404, "NoSuchBundle", &message)
    })
}

/// Returns the session of the request, or a new one if the bundle requests sessions.
fn open_store(
    server: &Server<'_>,
    agent: &ServedAgent,
    parameters: &RunParameters,
) -> ApiResult<RunStore> {
    let session_id = match &parameters.session_id {
        Some(session_id) => session_id,
        None if agent.bundle.plan().session => &server.create_session()?,
        None => return Ok(RunStore::None),
    };
    let durable = parameters.is_durable || parameters.is_resume || server.config.is_durable;
    Ok(RunStore::Session { session: server.open_session(session_id, &agent.name)?.0, durable })
}

/// Gives a rejection that a session's unfinished run caused its own type. Deletes a session that
/// was created for the rejected run.
fn refine_rejection(
    mut error: ApiError,
    store: &RunStore,
    is_new_session: bool,
    is_missing_answer: bool,
) -> ApiError {
    let Some(session) = store.get_session() else { return error };
    if is_new_session {
        let _ = session.remove(false);
    } else if error.status == 400 {
        error.error_type = match session.read_turns(drop).flatten() {
            Ok(Some(checkpoint)) if is_missing_answer && checkpoint.suspension.is_some() => {
                "AnswerRequired"
            }
            _ => "SessionError",
        };
    }
    error
}

/// Returns the status and body of a buffered response. Fails if the run did.
fn format_outcome(
    outcome: RunOutcome,
    agent: &ServedAgent,
    store: &RunStore,
) -> ApiResult<(u16, Value)> {
    let mut body = Value::from(Object::new());
    if let Some(session) = store.get_session() {
        body["session"] = session.id().into();
    }
    match outcome {
        RunOutcome::Completed { output, save_error: None, tool_calls } => {
            body["flow"] = agent.bundle.validated_plan().name.as_str().into();
            body["state"] = output.into();
            if let Some(notice) = tool_calls.get_failure_notice() {
                body["warning"] = notice.into();
            }
            Ok((200, body))
        }
        RunOutcome::Suspended(suspension) => {
            body["status"] = "suspended".into();
            body["suspended"] = sessions::format_suspension(&suspension);
            Ok((202, body))
        }
        RunOutcome::Failed { error, .. }
        | RunOutcome::Completed { save_error: Some(error), .. } => {
            Err(ApiError::from_run_error(&error))
        }
    }
}

/// Sends a run's events. The stream starts at the first one, so a rejection keeps its status.
struct RunStream<'a> {
    response: &'a ResponseWriter,
    encoder: Option<Encoder>,
    encoder_error: Option<Error>,
    /// The path and name of each node that is streaming text.
    maskers: Vec<(Vec<Value>, String, StreamMasker)>,
}

impl<'a> RunStream<'a> {
    fn new(response: &'a ResponseWriter, encoder: Option<Encoder>) -> Self {
        Self { response, encoder, encoder_error: None, maskers: Vec::new() }
    }

    fn send_event(&mut self, event: Event<'_>) {
        match event {
            // `finish` sends the last event, once the run's outcome is final.
            Event::FlowComplete(_) | Event::Suspended(_) => return,
            Event::Node(node, NodeEvent::Delta(delta)) => {
                let index = self.find_masker(node).unwrap_or_else(|| {
                    self.maskers.push((node.path.into(), node.name.into(), Default::default()));
                    self.maskers.len() - 1
                });
                let text = self.maskers[index].2.push_chunk(delta);
                return self.send_delta(node, &text);
            }
            Event::Node(_, NodeEvent::Log { .. } | NodeEvent::Custom { .. }) => {}
            Event::Node(node, _) => {
                if let Some(index) = self.find_masker(node) {
                    let text = self.maskers.swap_remove(index).2.finish();
                    self.send_delta(node, &text);
                }
            }
            _ => {}
        }
        if let Some((event_type, data)) = event.is_frame().then(|| event.to_json()).flatten() {
            self.send_frame(&event_type, data);
        }
    }

    fn find_masker(&self, node: NodeRef<'_>) -> Option<usize> {
        self.maskers.iter().position(|(path, name, _)| name == node.name && path == node.path)
    }

    fn send_delta(&mut self, node: NodeRef<'_>, masked_text: &str) {
        if masked_text.is_empty() || self.encoder_error.is_some() {
            return;
        }
        let event = Event::Node(node, NodeEvent::Delta(masked_text));
        if self.encoder.is_none() {
            let (event_type, data) = event.to_json_text().unwrap_or_default();
            self.response.send_event(Some(&event_type), &data);
        } else {
            let (event_type, data) = event.to_json().unwrap_or_default();
            self.send_frame(&event_type, data);
        }
    }

    fn send_frame(&mut self, event_type: &str, mut data: Value) {
        let Some(encoder) = &self.encoder else {
            if self.encoder_error.is_none() {
                self.response.send_json_event(Some(event_type), data);
            }
            return;
        };
        redact::mask_json(&mut data);
        match encoder.encode_event(&data) {
            Ok(frames) => self.send_encoded_frames(frames),
            Err(error) => {
                let reason = Error::with_kind(ErrorKind::Cancelled, error.to_string());
                self.response.cancel().cancel(reason);
                (self.encoder, self.encoder_error) = (None, Some(error));
            }
        }
    }

    fn send_encoded_frames(&self, frames: Vec<Value>) {
        self.response.start_event_stream();
        for mut frame in frames {
            let data = frame["data"].take();
            self.response.send_json_event(frame["event"].as_str(), data);
        }
    }

    /// Sends the last event, with the fields of the buffered response's `body`.
    fn finish(&mut self, mut body: Value) -> ApiResult<()> {
        if body.get("state").is_some() {
            body["type"] = "flow_complete".into();
            self.send_frame("flow_complete", body);
        } else {
            let mut data = body["suspended"].take();
            data["session"] = body["session"].take();
            self.send_frame("suspended", data);
        }
        self.finish_encoder()
    }

    /// Sends the encoder's final frames. Fails if the encoder has failed at any point.
    fn finish_encoder(&mut self) -> ApiResult<()> {
        let frames = match (self.encoder.take(), self.encoder_error.take()) {
            (Some(encoder), _) => encoder.finish(),
            (None, Some(error)) => Err(error),
            (None, None) => return Ok(()),
        };
        self.send_encoded_frames(frames.map_err(|error| ApiError::from_run_error(&error))?);
        Ok(())
    }
}

pub fn list_bundles(server: &Server<'_>, exchange: Exchange<'_>, _: &str) -> ApiResult<()> {
    let bundles: Value = server.list_agents().iter().map(|agent| agent.to_json()).collect();
    exchange.response.send_json(200, json!({"bundles": bundles}));
    Ok(())
}

pub fn get_bundle(server: &Server<'_>, exchange: Exchange<'_>, selector: &str) -> ApiResult<()> {
    exchange.response.send_json(200, select_agent(server, Some(selector))?.to_json());
    Ok(())
}

pub fn get_capabilities(server: &Server<'_>, exchange: Exchange<'_>, _: &str) -> ApiResult<()> {
    let (agents, config) = (server.list_agents(), &server.config);
    let capabilities = json!({
        "version": env!("CARGO_PKG_VERSION"),
        "allowRequestCode": false,
        "acceptsFlowPath": false,
        "sandbox": agents.first().and_then(|agent| Some(agent.bundle.sandbox()?.name())),
        "sessions": {"enabled": config.sessions.is_ok(), "store": "file"},
        "bundles": {"enabled": false},
        "limits": {"maxConcurrentRuns": config.max_runs, "maxBodyBytes": config.max_body_bytes},
        "runsInFlight": server.active_run_count.load(SeqCst),
    });
    exchange.response.send_json(200, capabilities);
    Ok(())
}
