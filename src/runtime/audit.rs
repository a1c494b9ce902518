//! The record of one run: its entries in the event log, and its spans.

use std::sync::{Mutex, OnceLock};
use std::time::Instant;

use serde_json::{Value, json};

use super::trace::RunTracer;
use super::{EventLog, OpenedBundle, RunContext, RunOutcome, RunRequest, RunStart, Runtime};
use crate::base::cancel::CancellationToken;
use crate::base::error::{Error, Result};
use crate::base::event::{Event, NodeEvent, error_to_json};
use crate::lock;
use crate::service::model::TokenUsage;

pub struct RunAudit<'a> {
    run_id: String,
    /// The bundle's name, version, SHA-256 and signer.
    identity: Value,
    log: Option<&'a EventLog>,
    /// The first failed write, which has cancelled the run.
    log_error: OnceLock<Error>,
    tracer: Option<RunTracer<'a>>,
    usage: Mutex<TokenUsage>,
    started_at: Instant,
    pub cancel: CancellationToken,
}

impl<'a> RunAudit<'a> {
    /// Writes `run_start` and starts the root span. Returns `None` if there is neither a log nor a
    /// collector.
    pub fn start(
        runtime: &'a Runtime,
        bundle: &OpenedBundle,
        request: &RunRequest,
        context: &RunContext<'_>,
    ) -> Option<Self> {
        if !runtime.is_audited() {
            return None;
        }
        let session_id = context.store.get_session().map(|session| session.id());
        let traceparent = context.options.traceparent.as_deref();
        let audit = Self {
            run_id: request.run_id.clone(),
            identity: describe_bundle(bundle),
            log: runtime.event_log(),
            log_error: OnceLock::new(),
            tracer: runtime.0.trace_exporter.as_ref().and_then(|exporter| {
                RunTracer::start(exporter, bundle.name(), session_id, traceparent)
            }),
            usage: Mutex::default(),
            started_at: Instant::now(),
            cancel: context.cancel.create_child(),
        };
        let data = json!({
            "type": "run_start",
            "bundle": audit.identity,
            "session": session_id,
            "resumed": matches!(request.start, RunStart::Resume { .. }),
        });
        audit.write_to_log(&|log| log.write_entry(&audit.run_id, "run_start", data.clone()));
        Some(audit)
    }

    pub fn record_event(&self, event: Event<'_>) {
        if let Event::Node(_, NodeEvent::ModelCall { usage, .. }) = event {
            lock(&self.usage).add(TokenUsage::from_json(usage));
        }
        self.tracer.iter().for_each(|tracer| tracer.record_event(event));
        self.write_to_log(&|log| log.write_event(&self.run_id, event));
    }

    /// Writes `run_end` and ends the root span. A failed write becomes the `save_error` of a
    /// completed run.
    pub fn finish(self, mut result: Result<RunOutcome>) -> Result<RunOutcome> {
        let (status, error) = match &result {
            Ok(RunOutcome::Completed { save_error: None, .. }) => ("completed", None),
            Ok(RunOutcome::Suspended(_)) => ("suspended", None),
            Ok(
                RunOutcome::Completed { save_error: Some(error), .. }
                | RunOutcome::Failed { error, .. },
            )
            | Err(error) => ("failed", Some(error)),
        };
        let usage = *lock(&self.usage);
        let duration_ms = self.started_at.elapsed().as_millis() as u64;
        let mut data = json!({"type": "run_end", "status": status, "duration": duration_ms, "usage": usage.to_json()});
        if let Some(error) = error {
            data["error"] = error_to_json(error);
        }
        self.write_to_log(&|log| log.write_entry(&self.run_id, "run_end", data.clone()));
        if let Some(tracer) = &self.tracer {
            let attributes = json!({
                "gen_ai.agent.version": self.identity["version"],
                "heddle.bundle.sha256": self.identity["sha256"],
                "heddle.run.id": self.run_id,
                "heddle.run.status": status,
            });
            tracer.finish(attributes, error);
        }
        if let Ok(RunOutcome::Completed { save_error: save_error @ None, .. }) = &mut result {
            *save_error = self.log_error.into_inner();
        }
        result
    }

    /// Calls `write`, unless a write has failed. A run that cannot be logged is cancelled.
    fn write_to_log(&self, write: &dyn Fn(&EventLog) -> Result<()>) {
        if let Some(Err(error)) = self.log.filter(|_| self.log_error.get().is_none()).map(write) {
            self.cancel.cancel(self.log_error.get_or_init(|| error).clone());
        }
    }
}

/// Returns the name, version, SHA-256 and signer of `bundle`, each null if it has none.
pub fn describe_bundle(bundle: &OpenedBundle) -> Value {
    json!({
        "name": bundle.name(),
        "version": bundle.plan().version,
        "sha256": bundle.source().digest.map(|digest| digest.to_string()),
        "signer": bundle.source().signer,
    })
}
