//! One run of the top flow: the session lock, the history, checkpoints and the outcome.

use std::path::PathBuf;
use std::sync::Mutex;

use serde_json::Value;

use crate::base::cancel::CancellationToken;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::event::Event;
use crate::base::json::Object;
use crate::base::limit::Limit;
use crate::base::serialized_json::SerializedJson;
use crate::base::setting::Setting;
use crate::definition::input::coerce_inputs;
use crate::definition::spec::{CHAT_HISTORY_KEY, RESERVED_KEYS};
use crate::engine::checkpoint::{CheckpointFrame, FAILURE_SEAM, Interrupt, Resume, SuspendedState};
use crate::engine::context::Scope;
use crate::engine::conversation::{self, Conversation};
use crate::engine::flow::{self, FlowExecution};
use crate::engine::state::State;
use crate::engine::summary_cache::SummaryCache;
use crate::engine::{Engine, InputRequest, ToolCallSummary};
use crate::lock;
use crate::platform::fs::TempDir;
use crate::service::session::{self, Checkpoint, SerializedCheckpoint, Session, Suspension};
use crate::service::workspace;

/// The exit status of a run in which tool calls failed and none succeeded.
pub const TOOL_FAILURE_STATUS: u8 = 3;
pub const SUSPENDED_STATUS: u8 = 4;

pub struct RunRequest {
    /// Ignored when resuming, since a run keeps its id.
    pub run_id: String,
    pub start: RunStart,
    /// Whether no later turn shares the replay, so that this one must consume all of it.
    pub is_last_turn: bool,
}

pub enum RunStart {
    Input(Object),
    /// Continues the unfinished run. `answer` is required if that run is suspended.
    Resume {
        answer: Option<Object>,
    },
}

/// The storage for earlier turns and for an unfinished run.
pub enum RunStore {
    None,
    InMemory(ChatHistory),
    /// With `durable`, a checkpoint is saved after each node of the top flow.
    Session {
        session: Session,
        durable: bool,
    },
}

/// The turns of a conversation that has no session.
pub struct ChatHistory {
    messages: Vec<Value>,
    summaries: Object,
    suspended_run: Option<Box<Checkpoint>>,
    workspaces_directory: Option<TempDir>,
}

impl ChatHistory {
    /// `messages` are `{"role", "content"}` objects. A run can suspend only if there is a
    /// `workspaces_directory` for the files of the suspended node.
    pub fn new(messages: Vec<Value>, workspaces_directory: Option<TempDir>) -> Self {
        Self { messages, summaries: Object::new(), suspended_run: None, workspaces_directory }
    }
}

pub enum RunOutcome {
    /// `save_error` is set if the session could not record the turn.
    Completed {
        output: Object,
        save_error: Option<Error>,
        tool_calls: ToolCallSummary,
    },
    Suspended(Suspension),
    /// `resumable` is set if the session has a checkpoint of the run.
    Failed {
        error: Error,
        resumable: bool,
    },
}

impl RunOutcome {
    /// Returns the exit status of a process that performed only this run.
    pub fn get_exit_status(&self) -> u8 {
        match self {
            Self::Failed { .. } | Self::Completed { save_error: Some(_), .. } => 1,
            Self::Completed { tool_calls, .. } => {
                tool_calls.get_failure_notice().map_or(0, |_| TOOL_FAILURE_STATUS)
            }
            Self::Suspended(_) => SUSPENDED_STATUS,
        }
    }
}

/// The state of a run that is not in its [`FlowExecution`].
struct RunState {
    run_id: String,
    /// `None` if there is no store to record it in.
    input: Option<SerializedJson>,
    conversation: Conversation<'static>,
    tool_calls: Mutex<ToolCallSummary>,
}

/// Runs the flow of `engine` as one turn of `store`. Waits for a permit of the thread budget, then
/// applies the timeout to the session lock and the run together.
///
/// `Err` means that no node ran and nothing was recorded, or that a suspension could not be saved.
pub fn execute_run(
    engine: &Engine<'_>,
    mut request: RunRequest,
    store: &mut RunStore,
    cancel: &CancellationToken,
) -> Result<RunOutcome> {
    if let RunStart::Input(input) = &mut request.start {
        store.validate_input(input)?;
        coerce_inputs(engine.flow, input)?;
    }
    let _permit = engine.threads.acquire_permit(cancel)?;
    let cancel = &apply_run_timeout(cancel, engine.limits.timeout);
    let session = store.get_session().cloned();
    let notice = Event::Notice("Another run is using this session; waiting for it to end.");
    let on_wait = &|| (engine.events)(notice);
    let _lock = session.as_ref().map(|it| it.acquire_lock(cancel, on_wait)).transpose()?;

    let (history, checkpoint) = store.load_history()?;
    let mut has_checkpoint = checkpoint.is_some();
    let (run, mut execution, resume) = match (request.start, checkpoint) {
        (RunStart::Input(input), None) => {
            let has_store = !matches!(store, RunStore::None);
            let (run, execution) = start_run(engine, request.run_id, input, history, has_store);
            (run, execution, None)
        }
        (RunStart::Resume { answer }, Some(checkpoint)) => restore_run(engine, checkpoint, answer)?,
        (RunStart::Input(_), Some(checkpoint)) => {
            return Err(store.unfinished_run_error(&checkpoint));
        }
        (RunStart::Resume { .. }, None) => return Err(store.nothing_to_resume_error()),
    };

    let workspaces_directory = store.get_workspaces_directory();
    let summaries = Mutex::new(SummaryCache::new(store.load_summaries()));
    let scope = Scope {
        engine,
        run_id: &run.run_id,
        cancel,
        path: &[],
        history: None,
        conversation: &run.conversation,
        tool_calls: &run.tool_calls,
        summaries: &summaries,
        workspaces_directory: workspaces_directory.as_deref(),
        saves_failure_position: session.is_some() && resume.as_ref().is_some_and(is_after_approval),
        run_flow: flow::run_subflow,
    };
    let is_durable = matches!(store, RunStore::Session { durable: true, .. });
    let mut writer = session.as_ref().filter(|_| is_durable).map(Session::create_checkpoint_writer);
    (engine.events)(Event::FlowStart);
    let result = execution.run_to_end(scope, resume, &mut |execution| {
        if let Some(writer) = &mut writer {
            writer.save_checkpoint(&run.build_checkpoint(engine, execution, None))?;
            has_checkpoint = true;
        }
        Ok(())
    });
    drop(writer);
    let usage = engine.models.get_token_usage();
    let (input_tokens, output_tokens) = (usage.input_tokens, usage.output_tokens);
    (engine.events)(Event::TokenUsage { input_tokens, output_tokens });
    if let Some(summaries) = lock(&summaries).take_updated_entries() {
        store.save_summaries(summaries);
    }

    let result = match result {
        Ok(output) if request.is_last_turn => engine.models.finish().map(|()| output),
        Ok(output) => Ok(output),
        Err(Interrupt::Failed(error)) => Err(error),
        Err(Interrupt::Suspended(mut state)) => {
            state.suspension.node = execution.get_current_node().name.clone();
            let (suspension, error) = (state.suspension.clone(), state.error.take());
            store.save_suspended_run(&run.build_checkpoint(engine, &execution, Some(*state)))?;
            let Some(error) = error else { return Ok(RunOutcome::Suspended(suspension)) };
            Err(error)
        }
    };
    Ok(match result {
        Ok(flow_output) => {
            let mut state = execution.state;
            state.merge_output(flow_output.outputs.into());
            let save_error = store.record_turn(&run, Ok(&state)).err();
            let mut output = state.into_values();
            if run.input.is_some() {
                output.retain(|key, _| !RESERVED_KEYS.contains(&key.as_str()));
            }
            (engine.events)(Event::FlowComplete(&output));
            RunOutcome::Completed { output, save_error, tool_calls: lock(&run.tool_calls).clone() }
        }
        Err(error) if matches!(error.kind(), ErrorKind::Signal(_)) => {
            RunOutcome::Failed { error, resumable: false }
        }
        Err(error) => {
            let save_error = store.record_turn(&run, Err(&error)).err();
            let resumable = has_checkpoint && session.is_some();
            RunOutcome::Failed { error: error.with_others(save_error), resumable }
        }
    })
}

/// Returns whether `resume` answers an approval, or continues after a failure that followed one.
fn is_after_approval(resume: &Resume) -> bool {
    let request = InputRequest::from_suspension(&resume.suspension);
    matches!(request, Some(InputRequest::Approval { .. })) || resume.suspension.seam == FAILURE_SEAM
}

/// Returns a token that also fails once `timeout`, in seconds, has elapsed from now.
pub fn apply_run_timeout(cancel: &CancellationToken, timeout: Limit<f64>) -> CancellationToken {
    cancel.with_timeout(timeout.to_duration(), || {
        let message = format!("the run timed out ({} {timeout})", Setting::Timeout);
        Error::with_kind(ErrorKind::Cancelled, message)
    })
}

/// Returns each restriction that a resumed run must keep: its key in the checkpoint's frame, its
/// setting, and whether `engine` has it.
fn list_restrictions(engine: &Engine<'_>) -> [(&'static str, Setting, bool); 2] {
    [
        ("sandboxed", Setting::Safe, engine.sandbox.is_some()),
        ("networkDenied", Setting::DenyNet, engine.sandbox.is_some_and(|it| it.denies_net())),
    ]
}

fn start_run<'f>(
    engine: &Engine<'f>,
    run_id: String,
    mut input: Object,
    history: Vec<Value>,
    has_store: bool,
) -> (RunState, FlowExecution<'f>) {
    if !history.is_empty() {
        input.insert(CHAT_HISTORY_KEY.into(), history.into());
    }
    let execution = FlowExecution::new(engine.flow, input, has_store);
    let run = RunState {
        run_id,
        input: has_store.then(|| execution.state.serialize(false)),
        conversation: Conversation::new(None, Vec::new()),
        tool_calls: Mutex::default(),
    };
    (run, execution)
}

/// Fails if `checkpoint` does not match the flow or needs the sandbox, or `answer` is not valid.
fn restore_run<'f>(
    engine: &Engine<'f>,
    checkpoint: Checkpoint,
    answer: Option<Object>,
) -> Result<(RunState, FlowExecution<'f>, Option<Resume>)> {
    let Checkpoint { run_id, node, state, node_outputs, attempt, input, suspension, .. } =
        checkpoint;
    let mut frame = CheckpointFrame(checkpoint.frame);
    for (key, setting, is_active) in list_restrictions(engine) {
        if frame.take_value(key) == true && !is_active {
            let message =
                format!("the run started under {setting}, so it cannot resume without it");
            return Err(Error::new(message).with_hint(format!("add {setting}")));
        }
    }
    engine.models.restore_state(&frame.take_value("models"))?;
    let mut execution = FlowExecution::new(engine.flow, state, true);
    execution.restore_position(&node, attempt, node_outputs)?;
    let resume = match (suspension, answer) {
        (None, _) => frame.has_field("failure").then(|| {
            Resume::new(SuspendedState::from_json(frame.take_frame("failure")), Object::new())
        }),
        (Some(Suspension { by, ask, .. }), None) => {
            let message = format!("the run waits for an answer: {by} asks {}", Value::from(ask));
            return Err(Error::new(message).with_hint(format!("add {} JSON", Setting::Answer)));
        }
        (Some(suspension), Some(answer)) => {
            if let Some(request) = InputRequest::from_suspension(&suspension) {
                request.validate_answer(&answer)?;
            }
            Some(Resume { suspension, frame: frame.take_frame("inner"), answer })
        }
    };
    let run = RunState {
        run_id,
        input: Some(State::from(input).serialize(true)),
        conversation: Conversation::new(
            None,
            conversation::parse_entries(&frame.take_value("said"))?,
        ),
        tool_calls: ToolCallSummary::from_json(&frame.take_value("toolCalls")).into(),
    };
    Ok((run, execution, resume))
}

impl RunState {
    fn build_checkpoint<'a>(
        &'a self,
        engine: &Engine<'_>,
        execution: &FlowExecution<'a>,
        mut suspended: Option<SuspendedState>,
    ) -> SerializedCheckpoint<'a> {
        // A failure waits for no answer, so readers of the checkpoint must see no suspension.
        let failure = suspended.take_if(|it| it.is_failure()).map(|it| it.to_json());
        let (suspension, inner) = suspended.map(|it| (it.suspension, it.frame)).unzip();
        let mut frame = CheckpointFrame::default()
            .with_field("inner", inner)
            .with_field("failure", failure)
            .with_field("said", self.conversation.to_json())
            .with_field("toolCalls", lock(&self.tool_calls).to_json())
            .with_field("models", engine.models.save_state());
        for (key, _, is_active) in list_restrictions(engine) {
            frame = frame.with_field(key, is_active.then_some(true));
        }
        SerializedCheckpoint {
            run_id: &self.run_id,
            node: &execution.get_current_node().name,
            attempt: execution.attempt,
            input: self.input.clone().unwrap_or_else(|| String::from("{}").into()),
            state: execution.state.serialize(true),
            node_outputs: execution.outputs.serialize(),
            suspension,
            frame: frame.into(),
        }
    }
}

impl RunStore {
    pub fn get_session(&self) -> Option<&Session> {
        if let Self::Session { session, .. } = self { Some(session) } else { None }
    }

    fn get_session_id(&self) -> &str {
        self.get_session().map_or("", Session::id)
    }

    pub fn unfinished_run_error(&self, checkpoint: &Checkpoint) -> Error {
        let (id, node) = (self.get_session_id(), &checkpoint.node);
        let answer = checkpoint.suspension.as_ref().map(|_| format!(" {} JSON", Setting::Answer));
        let (resume, answer) = (Setting::Resume, answer.unwrap_or_default());
        let discard_command = format!("heddle sessions rm {id} {}", Setting::Checkpoint);
        Error::new(format!("session {id} has an unfinished run, at node {node:?}")).with_hint(
            format!("continue with {resume}{answer}, or discard it with `{discard_command}`"),
        )
    }

    pub fn nothing_to_resume_error(&self) -> Error {
        Error::new(format!("session {} has nothing to resume", self.get_session_id()))
    }

    /// Fails if `input` has a reserved key. A history is allowed only if there is no store.
    pub fn validate_input(&self, input: &Object) -> Result<()> {
        let is_allowed = |key: &str| key == CHAT_HISTORY_KEY && matches!(self, Self::None);
        match RESERVED_KEYS.into_iter().find(|key| input.contains_key(*key) && !is_allowed(key)) {
            Some(key) => Err(Error::new(format!("the input contains the reserved key {key}"))),
            None => Ok(()),
        }
    }

    fn get_workspaces_directory(&self) -> Option<PathBuf> {
        match self {
            Self::None => None,
            Self::InMemory(chat) => chat.workspaces_directory.as_ref().map(|it| it.path().into()),
            Self::Session { session, .. } => Some(session.get_workspaces_directory()),
        }
    }

    fn load_history(&mut self) -> Result<(Vec<Value>, Option<Checkpoint>)> {
        match self {
            Self::None => Ok((Vec::new(), None)),
            Self::InMemory(chat) => {
                Ok((chat.messages.clone(), chat.suspended_run.take().map(|run| *run)))
            }
            Self::Session { session, .. } => session.load_history(),
        }
    }

    fn load_summaries(&self) -> Object {
        match self {
            Self::None => Object::new(),
            Self::InMemory(chat) => chat.summaries.clone(),
            Self::Session { session, .. } => session.read_summaries(),
        }
    }

    fn save_summaries(&mut self, summaries: Object) {
        match self {
            Self::None => {}
            Self::InMemory(chat) => chat.summaries = summaries,
            Self::Session { session, .. } => session.save_summaries(summaries),
        }
    }

    fn save_suspended_run(&mut self, checkpoint: &SerializedCheckpoint<'_>) -> Result<()> {
        match self {
            Self::None => {}
            Self::InMemory(chat) => chat.suspended_run = Some(Box::new(checkpoint.parse()?)),
            Self::Session { session, .. } => {
                session.create_checkpoint_writer().save_checkpoint(checkpoint)?;
            }
        }
        if let Some(directory) = self.get_workspaces_directory() {
            workspace::prune_saved_workspaces(&directory, &checkpoint.frame);
        }
        Ok(())
    }

    fn record_turn(&mut self, run: &RunState, result: Result<&State, &Error>) -> Result<()> {
        match (self, &run.input, result) {
            (Self::InMemory(chat), Some(input), Ok(state)) => {
                chat.messages
                    .extend(session::build_history_messages(input.to_text(), state.values()));
            }
            (Self::Session { session, .. }, Some(input), _) => {
                session.append_turn(&run.run_id, input, result.map(|it| it.serialize(false)))?;
                if result.is_ok() {
                    session.clear_checkpoint()?;
                }
            }
            _ => {}
        }
        Ok(())
    }
}
