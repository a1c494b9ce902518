//! Executes the runs of every front end: admission, isolation and metrics.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Instant;

use super::metrics::RunStatistics;
use super::{ApiError, ApiResult, ServedAgent, Server};
use crate::base::cancel::CancellationToken;
use crate::base::event::{Event, EventSink};
use crate::base::{json, text};
use crate::engine::{InputHandler, InputRequest};
use crate::lock;
use crate::runtime::{RunContext, RunOutcome, RunRequest, RunStore, Services};
use crate::service::model::{Attachment, TokenUsage};

pub struct AgentRun<'a> {
    pub agent: &'a ServedAgent,
    /// From `OpenedBundle::create_services`. They end with the run, so no other run shares them.
    pub services: Services,
    pub request: RunRequest,
    pub store: &'a mut RunStore,
    pub attachments: Vec<Attachment>,
    /// The caller's W3C trace context.
    pub traceparent: Option<&'a str>,
    /// Receives events unmasked: a front end must mask secrets in what it sends.
    pub events: EventSink<'a>,
    /// Not called for a tool that the user has approved in advance.
    pub input_handler: InputHandler<'a>,
    pub cancel: &'a CancellationToken,
}

pub struct RunReport {
    pub outcome: RunOutcome,
    /// The totals that model servers reported.
    pub usage: TokenUsage,
}

/// One of the `max_runs` slots, which is released on drop.
struct RunPermit<'a>(&'a AtomicUsize);

impl Drop for RunPermit<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

impl Server<'_> {
    /// Executes `run` on the calling thread. Fails, before any node runs, with 429 if `max_runs`
    /// runs are active, with 503 while draining, and with 400 if the runtime rejects the request.
    pub fn execute_run(&self, run: AgentRun<'_>) -> ApiResult<RunReport> {
        let _permit = self.acquire_run_permit()?;
        let AgentRun { agent, services, request, store, attachments, cancel, .. } = run;
        let (started_at, run_id) = (Instant::now(), request.run_id.clone());
        let mut options = self.config.run_options.clone();
        options.traceparent = run.traceparent.map(String::from);
        options.models.attachments = attachments;
        options.models.request_stream_usage = true;
        // A context limit that was estimated from one caller's text must not truncate another's.
        options.models.profiles = Default::default();
        let statistics = Mutex::new(RunStatistics::default());
        let report_event = |event: Event<'_>| (self.config.events)(&run_id, event);
        let context = RunContext {
            options: &options,
            services: &services,
            store,
            events: &|event| {
                lock(&statistics).record_event(event);
                report_event(event);
                (run.events)(event);
            },
            input_handler: &|node_name, request, cancel| match request {
                InputRequest::Approval { tool, .. }
                    if self.config.approved_tools.iter().any(|name| name == tool) =>
                {
                    Ok(Some(json::single_entry("approved", true.into())))
                }
                _ => (run.input_handler)(node_name, request, cancel),
            },
            cancel,
        };
        let result = agent.bundle.run(request, context);
        let run_result = match &result {
            Ok(RunOutcome::Failed { error, .. }) | Err(error) => Err(error.clone()),
            Ok(_) => Ok(()),
        };
        let close_result = services.close(run_result, &report_event);
        drop(services);

        let (mut outcome, statistics) = (result?, *lock(&statistics));
        if let Err(error) = close_result {
            outcome = RunOutcome::Failed { error, resumable: false };
        }
        self.metrics.record_run(&agent.name, &outcome, statistics, started_at.elapsed());
        if let RunOutcome::Failed { error, .. }
        | RunOutcome::Completed { save_error: Some(error), .. } = &outcome
        {
            let name = text::escape_controls(&agent.name);
            report_event(Event::Warning(&format!("run {run_id} of {name} failed: {error}")));
        }
        Ok(RunReport { outcome, usage: statistics.usage })
    }

    fn acquire_run_permit(&self) -> ApiResult<RunPermit<'_>> {
        if self.is_draining() {
            return Err(ApiError::draining());
        }
        let max_runs = self.config.max_runs;
        let increment = |count: usize| (count < max_runs).then_some(count + 1);
        let is_accepted = self.active_run_count.try_update(SeqCst, SeqCst, increment).is_ok();
        self.metrics.record_admission(is_accepted);
        if !is_accepted {
            let message = format!("the server is at its limit of {max_runs} concurrent runs");
            return Err(ApiError::retryable(429, "TooManyRequests", &message));
        }
        Ok(RunPermit(&self.active_run_count))
    }
}
