//! Runs test cases concurrently, each with its own plugins, MCP servers and mounts.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use serde_json::Value;

use super::case::{CaseDefinition, TestCase, check_recording_exists};
use super::expectation::{Failure, RunResult, RunStatus};
use super::observer::RunObserver;
use crate::base::cancel::CancellationToken;
use crate::base::error::{Context, Error, ErrorKind, Result};
use crate::base::event::Event;
use crate::base::json::single_entry;
use crate::base::time;
use crate::definition::spec::CHAT_HISTORY_KEY;
use crate::engine::{self, InputRequest, ThreadBudget};
use crate::lock;
use crate::platform::fs::{AtomicFile, TempDir, TreePath};
use crate::runtime::opened_bundle::{OpenedBundle, RunContext};
use crate::runtime::options::RunOptions;
use crate::runtime::run::{ChatHistory, RunOutcome, RunRequest, RunStart, RunStore};
use crate::service::model::{Recorder, Replay};

const NO_REPLY_MESSAGE: &str = "the case has no item of \"replies\" left for this question";

/// What answers the model calls of a case that names a recording.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ModelSource {
    Recording,
    Live,
    /// The live model, whose calls then replace the recording.
    UpdateRecording,
}

pub struct TestOptions<'a> {
    pub run_options: RunOptions,
    pub model_source: ModelSource,
    pub repeat_count: usize,
    /// Receives the events of every run, with its run id.
    pub events: &'a (dyn Fn(&str, Event<'_>) + Sync),
    /// Receives each report as soon as it and all earlier ones are complete.
    pub on_report: &'a (dyn Fn(&CaseReport) -> Result<()> + Sync),
}

/// The results of all runs of one case.
#[derive(Default)]
pub struct CaseReport {
    pub name: String,
    pub run_count: usize,
    pub passed_count: usize,
    /// The distinct failures of all runs.
    pub failures: Vec<Failure>,
    /// The first error of an agent's tool call in a run that failed the case.
    pub tool_error: Option<String>,
    pub total_token_count: u64,
    pub total_duration_ms: u64,
    pub max_duration_ms: u64,
    pub is_recording_updated: bool,
}

impl CaseReport {
    pub fn has_passed(&self) -> bool {
        self.passed_count == self.run_count
    }

    fn add_run(&mut self, run: Self) {
        self.run_count += 1;
        self.passed_count += usize::from(run.failures.is_empty());
        if !run.failures.is_empty() && self.tool_error.is_none() {
            self.tool_error = run.tool_error;
        }
        for failure in run.failures {
            if !self.failures.contains(&failure) {
                self.failures.push(failure);
            }
        }
        self.total_token_count = self.total_token_count.saturating_add(run.total_token_count);
        self.total_duration_ms += run.total_duration_ms;
        self.max_duration_ms = self.max_duration_ms.max(run.total_duration_ms);
        self.is_recording_updated |= run.is_recording_updated;
    }
}

struct TestRunner<'a> {
    bundle: &'a OpenedBundle,
    options: &'a TestOptions<'a>,
    /// Shared by all cases, so that cases and their parallel nodes do not multiply.
    threads: Arc<ThreadBudget>,
    cancel: CancellationToken,
}

/// Runs `cases` and returns their reports in the same order. `bundle` must discard changes to its
/// mounts. Fails only if `cancel` fires or `on_report` fails.
pub fn run_cases(
    bundle: &OpenedBundle,
    cases: &[TestCase],
    options: &TestOptions<'_>,
    cancel: &CancellationToken,
) -> Result<Vec<CaseReport>> {
    let max_parallel = bundle.limits().max_parallel;
    let threads = Arc::new(ThreadBudget::new(max_parallel));
    let runner = TestRunner { bundle, options, threads, cancel: cancel.create_child() };
    let create_report =
        |case: &TestCase| CaseReport { name: case.name.clone(), ..CaseReport::default() };
    // The reports, and how many of them have been passed to `on_report`.
    let progress = Mutex::new((cases.iter().map(create_report).collect::<Vec<_>>(), 0));
    let job_count = cases.len().saturating_mul(options.repeat_count);
    // One case updates a shared recording in the first phase. The others replay it in the second.
    for is_second_phase in [false, true] {
        let next_job_index = AtomicUsize::new(0);
        engine::run_on_threads(max_parallel.min(job_count), &|| {
            while let index = next_job_index.fetch_add(1, Relaxed) / options.repeat_count
                && index < cases.len()
                && runner.cancel.check().is_ok()
            {
                let is_deferred = options.model_source == ModelSource::UpdateRecording
                    && is_recorded_by_other_case(cases, index);
                if is_deferred != is_second_phase {
                    continue;
                }
                let source =
                    if is_deferred { ModelSource::Recording } else { options.model_source };
                let run_report = runner.run_case(&cases[index], source);
                let (reports, reported_count) = &mut *lock(&progress);
                reports[index].add_run(run_report);
                while let Some(report) = reports.get(*reported_count)
                    && report.run_count == options.repeat_count
                    && runner.cancel.check().is_ok()
                {
                    *reported_count += 1;
                    if let Err(error) = (options.on_report)(report) {
                        runner.cancel.cancel(error);
                    }
                }
            }
        });
        if options.model_source != ModelSource::UpdateRecording {
            break;
        }
    }
    runner.cancel.check()?;
    Ok(std::mem::take(&mut lock(&progress).0))
}

/// Returns whether another case records the file that the case at `index` names. That is the first
/// case that expects to complete, because it makes every call, or else the first case.
fn is_recorded_by_other_case(cases: &[TestCase], index: usize) -> bool {
    let get_recording = |index: usize| {
        let definition = cases[index].definition.as_ref().ok()?;
        let path = definition.replay.as_ref()?.as_disk_path()?;
        Some((path, (definition.expectation.status != RunStatus::Completed, index)))
    };
    let Some((path, rank)) = get_recording(index) else { return false };
    let mut recordings = (0..cases.len()).filter_map(get_recording);
    recordings.any(|(other_path, other_rank)| other_path == path && other_rank < rank)
}

impl TestRunner<'_> {
    fn run_case(&self, case: &TestCase, source: ModelSource) -> CaseReport {
        let mut report = CaseReport::default();
        let result = match &case.definition {
            Ok(definition) => self.execute_and_check(definition, source, &mut report),
            Err(error) => Err(error.clone()),
        };
        if let Err(error) = result {
            report.failures.push(Failure::new("setup", "a case that can run", &error.to_string()));
        }
        report
    }

    /// Runs the case once and fills in `report`. Fails if the run could not decide the case.
    fn execute_and_check(
        &self,
        case: &CaseDefinition,
        source: ModelSource,
        report: &mut CaseReport,
    ) -> Result<()> {
        let directory = TempDir::new("test")?;
        let new_recording_path = directory.path().join("recording.jsonl");
        let mut options = self.options.run_options.clone();
        let models = &mut options.models;
        models.request_stream_usage = true;
        match (&case.replay, source) {
            (Some(path), ModelSource::Recording) => models.replay = Some(open_replay(path)?.into()),
            (Some(_), ModelSource::UpdateRecording) => {
                models.recorder = Some(Recorder::create(&new_recording_path)?.into());
            }
            _ => {}
        }
        let observer = Mutex::default();
        let mut input = (case.input.as_ref().or(self.bundle.plan().input.as_ref()))
            .map_or_default(Clone::clone);
        let history = match input.shift_remove(CHAT_HISTORY_KEY) {
            Some(Value::Array(messages)) => messages,
            other => Vec::from_iter(other),
        };
        // The store owns `directory`, so it must outlive the use of the new recording.
        let mut store = RunStore::InMemory(ChatHistory::new(history, Some(directory)));
        let outcome =
            self.execute_run(case, RunStart::Input(input), &options, &mut store, &observer);
        let observer: RunObserver = std::mem::take(&mut lock(&observer));
        report.total_token_count = observer.token_count;
        report.total_duration_ms =
            observer.start_time.map_or(0, |it| it.elapsed().as_millis() as u64);

        let is_live = options.models.replay.is_none();
        let differences = options.models.replay.as_ref().map_or_default(|it| it.list_differences());
        if let Some(difference) = differences.first() {
            report.failures.push(Failure::new("replay", "the recorded requests", difference));
        }
        let (status, output, message) = match outcome {
            Ok(RunOutcome::Completed { save_error: Some(error), .. }) => return Err(error),
            Ok(RunOutcome::Completed { output, tool_calls, .. }) => {
                (RunStatus::Completed, Some(output), tool_calls.get_failure_notice())
            }
            Ok(RunOutcome::Suspended(suspension)) => {
                let (node, request) = (suspension.node, Value::from(suspension.ask));
                (RunStatus::Suspended, None, Some(format!("node {node:?} asks {request}")))
            }
            Ok(RunOutcome::Failed { error, .. }) | Err(error) => {
                let status = match error.kind() {
                    _ if error.message().ends_with(NO_REPLY_MESSAGE) => RunStatus::Suspended,
                    // An exhausted recording or an unusable model must not pass as `failed`.
                    ErrorKind::Unanswered => return Err(error),
                    ErrorKind::Model if is_live => return Err(error),
                    _ => RunStatus::Failed,
                };
                (status, None, Some(error.to_string()))
            }
        };
        // In a replay, the comparison of the requests detects a tool that has started to fail.
        if let (RunStatus::Completed, Some(notice), None, true) =
            (status, &message, &case.expectation.error, is_live)
        {
            report.failures.push(Failure::new("tools", "a successful tool call", notice));
        }
        let (tool_calls, token_count) = (observer.list_tool_calls(), observer.token_count);
        let result = RunResult { status, output, message, tool_calls, token_count };
        case.expectation.check_result(&result, &mut report.failures);
        report.tool_error = observer.first_call_error;

        if let Some(path) = case.replay.as_ref().filter(|_| options.models.recorder.is_some()) {
            if status == RunStatus::Completed || status == case.expectation.status {
                options.models.finish()?;
                replace_recording(path, &new_recording_path)?;
                report.is_recording_updated = true;
            }
        } else if let (RunStatus::Completed, Err(error)) = (status, options.models.finish()) {
            report.failures.push(Failure::new("replay", "every recorded call", error.message()));
        }
        Ok(())
    }

    fn execute_run(
        &self,
        case: &CaseDefinition,
        start: RunStart,
        options: &RunOptions,
        store: &mut RunStore,
        observer: &Mutex<RunObserver>,
    ) -> Result<RunOutcome> {
        let (run_id, next_reply_index) = (&time::generate_uuid(), AtomicUsize::new(0));
        let events = &|event: Event<'_>| {
            lock(observer).observe_event(event);
            (self.options.events)(run_id, event);
        };
        let input_handler =
            &|_: &str, request: &InputRequest<'_>, _: &CancellationToken| match request {
                InputRequest::Approval { tool, .. }
                    if case.approved_tools.iter().any(|it| it == tool) =>
                {
                    Ok(Some(single_entry("approved", true.into())))
                }
                InputRequest::Text { .. } => {
                    match case.replies.get(next_reply_index.fetch_add(1, Relaxed)) {
                        Some(reply) => Ok(Some(single_entry("text", reply.as_str().into()))),
                        None if case.expectation.status == RunStatus::Suspended => Ok(None),
                        // As in a run without a session, an agent then repairs its answer instead of asking.
                        None => Err(Error::with_kind(ErrorKind::Unanswered, NO_REPLY_MESSAGE)),
                    }
                }
                _ => Ok(None),
            };
        let mut services = self.bundle.create_services();
        services.threads = self.threads.clone();
        let request = RunRequest { run_id: run_id.clone(), start, is_last_turn: false };
        let cancel = &self.cancel.create_child();
        let context =
            RunContext { options, services: &services, store, events, input_handler, cancel };
        let outcome = self.bundle.run(request, context);
        let close_result = services.close(Ok(()), events);
        outcome.and_then(|outcome| close_result.map(|()| outcome))
    }
}

fn open_replay(path: &TreePath) -> Result<Replay> {
    check_recording_exists(path)?;
    Replay::from_reader(path.to_string(), &mut path.open(u64::MAX)?)
}

fn replace_recording(destination: &TreePath, new_recording_path: &Path) -> Result<()> {
    let replace_file = |path: &Path| {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let mut output = AtomicFile::new(path, 0o644)?;
        io::copy(&mut File::open(new_recording_path)?, &mut output.file)?;
        output.commit()
    };
    let path = destination.as_disk_path().ok_or_else(|| Error::new("it is not on disk"));
    path.and_then(replace_file).context(|| format!("cannot write the recording {destination}"))
}
