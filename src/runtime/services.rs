//! The mutable state of runs: child processes, connections and writable mounts.

use std::sync::Arc;

use crate::base::error::Result;
use crate::base::event::{Event, EventSink};
use crate::engine::ThreadBudget;
use crate::service::mcp::McpServers;
use crate::service::middleware::MiddlewareChain;
use crate::service::plugin::{Encoder, PluginProcesses};
use crate::service::workspace::WorkspaceFactory;

/// Plugin processes, MCP connections, a thread budget and the bundle's writable mounts. Runs share
/// that state only if they use the same `Services`. Children start on first use.
pub struct Services {
    pub(super) plugins: Arc<PluginProcesses>,
    pub(super) middleware: Arc<MiddlewareChain>,
    pub(super) mcp_servers: Arc<McpServers>,
    pub(super) threads: Arc<ThreadBudget>,
    pub(super) workspaces: WorkspaceFactory,
}

impl Services {
    /// Returns services that share these plugins, servers and threads, and in which the bundle's
    /// writable mounts have their original contents.
    pub fn fork_workspaces(&self) -> Self {
        Self {
            plugins: self.plugins.clone(),
            middleware: self.middleware.clone(),
            mcp_servers: self.mcp_servers.clone(),
            threads: self.threads.clone(),
            workspaces: self.workspaces.fork_for_run(),
        }
    }

    /// Returns the event encoder for one run. Fails if no plugin provides `protocol`.
    pub fn create_encoder(&self, protocol: &str, run_id: &str) -> Result<Encoder> {
        self.plugins.create_encoder(protocol, run_id)
    }

    /// Closes the MCP connections. If `result` is `Ok`, the servers' changes to writable mounts are
    /// written back, which may fail; otherwise they are saved, and the error names their directory.
    /// Plugins stop when the last `Services` that shares them is dropped.
    pub fn close(&self, result: Result<()>, events: EventSink<'_>) -> Result<()> {
        self.mcp_servers.close(result, &|warning| events(Event::Warning(warning)))
    }

    /// Returns whether a run changed a writable mount that is part of the bundle.
    pub fn has_changed_bundle_mounts(&self) -> bool {
        self.workspaces.has_changed_bundle_mounts()
    }
}
