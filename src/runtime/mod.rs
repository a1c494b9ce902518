//! The embeddable runtime: opens a bundle once, then executes any number of concurrent runs.
//!
//! Nothing here prints or reads stdin. Options are plain data, output is a stream of events, and
//! each run has its own cancellation token.

mod audit;
mod event_log;
mod opened_bundle;
mod options;
mod policy;
pub mod run;
mod services;
pub mod testing;
mod trace;
mod validation;

use std::sync::Arc;

use serde_json::{Value, json};

pub use event_log::EventLog;
pub use opened_bundle::{OpenedBundle, RunContext};
pub use options::{OpenOptions, PluginOptions, RunOptions, RuntimeConfig, SandboxOptions};
pub use run::{ChatHistory, RunOutcome, RunRequest, RunStart, RunStore, apply_run_timeout};
pub use services::Services;
pub use validation::validate_plan;

use crate::base::cancel::CancellationToken;
use crate::base::error::{Error, Result};
use crate::base::event::{Event, EventSink, error_to_json};
use crate::base::time;
use crate::bundle::open::OpenMode;
use crate::bundle::source::{BundleSource, SourceContext, SourceOptions};
use trace::TraceExporter;

/// The state that all bundles and runs of a process share. Clones share it too.
#[derive(Clone)]
pub struct Runtime(Arc<SharedState>);

struct SharedState {
    source_options: SourceOptions,
    event_log: Option<EventLog>,
    trace_exporter: Option<TraceExporter>,
    /// Why there is no exporter although a collector is configured.
    trace_error: Option<Error>,
}

impl Runtime {
    /// Fails if the event log cannot be opened.
    pub fn new(config: RuntimeConfig) -> Result<Self> {
        let event_log = config.log_path.map(EventLog::open).transpose()?;
        let (trace_exporter, trace_error) = match TraceExporter::from_environment() {
            Ok(exporter) => (exporter, None),
            Err(error) => (None, Some(error)),
        };
        let source_options = config.source_options;
        Ok(Self(Arc::new(SharedState { source_options, event_log, trace_exporter, trace_error })))
    }

    /// Fetches, verifies and validates `source`, and prepares its sandbox and mounts. Fails if the
    /// bundle is untrusted or invalid, or needs a permission that `options` does not grant.
    pub fn open_bundle(
        &self,
        source: &BundleSource,
        mut options: OpenOptions,
        events: EventSink<'_>,
        cancel: &CancellationToken,
    ) -> Result<OpenedBundle> {
        let mode = OpenMode {
            needs_files: true,
            needs_digest: options.needs_digest || self.is_audited(),
            is_confined: options.sandbox.is_some(),
        };
        let context = SourceContext { options: &self.0.source_options, events, cancel };
        if let Some(error) = &self.0.trace_error {
            events(Event::Notice(&format!("Tracing is disabled: {error}")));
        }
        source
            .open(mode, std::mem::take(&mut options.overrides), context)
            .and_then(|opened| OpenedBundle::new(self.clone(), opened, options, events, cancel))
            .inspect_err(|error| self.log_refusal("source", source.to_string().into(), error))
    }

    /// Sends the last spans to the collector, and reports to `events` if any were lost.
    pub fn flush_traces(&self, events: EventSink<'_>) {
        if let Some(Err(error)) = self.0.trace_exporter.as_ref().map(TraceExporter::shut_down) {
            events(Event::Notice(&format!("Tracing: {}", error.message())));
        }
    }

    fn is_audited(&self) -> bool {
        self.0.event_log.is_some() || self.0.trace_exporter.is_some()
    }

    /// Logs that the bundle that `key` and `value` identify will not run because of `error`.
    fn log_refusal(&self, key: &str, value: Value, error: &Error) {
        if let Some(log) = self.event_log() {
            let data = json!({"type": "bundle_refused", key: value, "error": error_to_json(error)});
            // `error` is the one that the user needs, even if it cannot be logged.
            drop(log.write_entry(&time::generate_uuid(), "bundle_refused", data));
        }
    }

    pub fn event_log(&self) -> Option<&EventLog> {
        self.0.event_log.as_ref()
    }
}
