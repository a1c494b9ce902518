//! `heddle serve`: opened bundles behind an HTTP server with several front ends.
//!
//! Each connection has a thread, on which its runs execute. Front ends translate requests, and
//! call [`Server::execute_run`].

mod agent;
mod api_error;
mod executor;
pub mod http;
mod listener;
mod masking;
mod mcp;
mod metrics;
mod openai;
mod router;
mod runs;
mod sessions;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub use agent::ServedAgent;
pub use api_error::{ApiError, ApiResult};
pub use executor::{AgentRun, RunReport};

use crate::base::cancel::CancellationToken;
use crate::base::error::{Error, Result};
use crate::base::event::Event;
use crate::base::text;
use crate::lock;
use crate::runtime::{OpenedBundle, RunOptions, Runtime};
use crate::service::session::SessionStore;

pub const DEFAULT_MAX_RUNS: usize = 256;
pub const DEFAULT_MAX_BODY_BYTES: u64 = 16 << 20;
pub const DEFAULT_DRAIN_TIMEOUT: Duration = Duration::from_secs(30);

/// Opens, verifies and checks the source with the given index.
pub type BundleLoader<'a> = &'a (dyn Fn(usize, &CancellationToken) -> Result<OpenedBundle> + Sync);

pub struct ServerConfig<'a> {
    pub runtime: Runtime,
    /// The bearer token of every route but the health checks.
    pub auth_token: String,
    /// The origins, in lower case, whose pages can call the server.
    pub allowed_origins: Vec<String>,
    pub max_runs: usize,
    pub max_body_bytes: u64,
    /// How long active requests can continue after SIGTERM. `None` is unlimited.
    pub drain_timeout: Option<Duration>,
    pub run_options: RunOptions,
    /// The tools whose calls the user who started the server has approved in advance.
    pub approved_tools: Vec<String>,
    /// The error is the response to each request that needs a session.
    pub sessions: Result<SessionStore>,
    /// Whether runs in a session save a checkpoint after each node.
    pub is_durable: bool,
    /// Called for each source on SIGHUP.
    pub load_bundle: BundleLoader<'a>,
    /// Receives the server's diagnostics and every run's events, with the run's ID.
    pub events: &'a (dyn Fn(&str, Event<'_>) + Sync),
}

pub struct Server<'a> {
    config: ServerConfig<'a>,
    /// In the order of their sources. A reload replaces elements; runs keep the old ones alive.
    agents: Mutex<Vec<Arc<ServedAgent>>>,
    active_run_count: AtomicUsize,
    is_draining: AtomicBool,
    metrics: metrics::Metrics,
    retry_guard: openai::RetryGuard,
    mcp: mcp::McpState,
}

impl<'a> Server<'a> {
    /// Fails if two of `bundles` have the same name.
    pub fn new(config: ServerConfig<'a>, bundles: Vec<OpenedBundle>) -> Result<Self> {
        let mut agents = Vec::new();
        for bundle in bundles {
            let agent = ServedAgent::new(bundle);
            check_name_is_unique(&agent, agents.len(), &agents)?;
            agents.push(Arc::new(agent));
        }
        Ok(Self {
            config,
            metrics: metrics::Metrics::new(&agents),
            agents: Mutex::new(agents),
            active_run_count: AtomicUsize::new(0),
            is_draining: AtomicBool::new(false),
            retry_guard: openai::RetryGuard::default(),
            mcp: mcp::McpState::default(),
        })
    }

    pub fn list_agents(&self) -> Vec<Arc<ServedAgent>> {
        lock(&self.agents).clone()
    }

    /// Returns the agent whose name or SHA-256 is `selector`.
    pub fn find_agent(&self, selector: &str) -> Option<Arc<ServedAgent>> {
        let agents = lock(&self.agents);
        let has_digest = |agent: &&Arc<ServedAgent>| {
            agent.digest.as_ref().is_some_and(|digest| digest.eq_ignore_ascii_case(selector))
        };
        let has_name = |agent: &&Arc<ServedAgent>| agent.name == selector;
        agents.iter().find(has_digest).or_else(|| agents.iter().find(has_name)).cloned()
    }

    fn format_agent_names(&self) -> String {
        text::format_quoted_list(lock(&self.agents).iter().map(|agent| &agent.name))
    }

    /// Opens each source and the event log again. An agent whose source fails keeps its version.
    fn reload_agents(&self, cancel: &CancellationToken) {
        if let Some(Err(error)) = self.config.runtime.event_log().map(|log| log.reopen()) {
            self.report_event(Event::Warning(&error.to_string()));
        }
        for (index, old_agent) in self.list_agents().iter().enumerate() {
            let result = (self.config.load_bundle)(index, cancel).and_then(|bundle| {
                let (agent, mut agents) = (ServedAgent::new(bundle), lock(&self.agents));
                check_name_is_unique(&agent, index, &agents)?;
                agents[index] = Arc::new(agent);
                Ok(agents[index].describe())
            });
            match result {
                Ok(description) => {
                    self.report_event(Event::Notice(&format!("Reloaded {description}")));
                }
                Err(error) => {
                    self.metrics.record_reload_failure();
                    let description = old_agent.describe();
                    let message = format!("cannot reload, so {description} stays in use: {error}");
                    self.report_event(Event::Warning(&message));
                }
            }
        }
    }

    fn is_draining(&self) -> bool {
        self.is_draining.load(SeqCst)
    }

    fn report_event(&self, event: Event<'_>) {
        (self.config.events)("", event);
    }
}

/// Fails if an element of `agents`, other than the one at `index`, has the name of `agent`.
fn check_name_is_unique(
    agent: &ServedAgent,
    index: usize,
    agents: &[Arc<ServedAgent>],
) -> Result<()> {
    let mut indexed_agents = agents.iter().enumerate();
    match indexed_agents
        .find(|(other_index, other)| *other_index != index && other.name == agent.name)
    {
        Some((other_index, _)) => Err(Error::new(format!(
            "sources {} and {} have the same name, {:?}",
            other_index + 1,
            index + 1,
            agent.name
        ))
        .with_hint("give each project its own \"name\" in bundle.json")),
        None => Ok(()),
    }
}
