//! The options of a runtime, a bundle and a run. The default of each is a usable configuration.

use std::path::PathBuf;

use crate::base::limit::Limit;
use crate::bundle::source::SourceOptions;
use crate::definition::plan::PlanOverrides;
use crate::platform::sandbox::SandboxPolicy;
use crate::service::model::ModelOptions;
use crate::service::workspace::WorkspaceOptions;

#[derive(Clone, Default)]
pub struct RuntimeConfig {
    pub source_options: SourceOptions,
    /// The file to which the events of every run are appended.
    pub log_path: Option<PathBuf>,
}

#[derive(Default)]
pub struct OpenOptions {
    pub overrides: PlanOverrides,
    pub plugins: PluginOptions,
    /// `None` runs tools, plugins and MCP servers unconfined.
    pub sandbox: Option<SandboxOptions>,
    /// The runtime fills in the mounts, the tools and the sandbox.
    pub workspace: WorkspaceOptions,
    /// Whether to omit the tools from the `PATH` of a workspace.
    pub omit_tools_from_path: bool,
    /// Whether a flow file can start the programs of its stdio MCP servers.
    pub allow_server_start: bool,
    /// Whether every run replaces the spec's model endpoints and keys, by a URL or a replay.
    pub has_model_override: bool,
    /// Whether the bundle's SHA-256 must be computed.
    pub needs_digest: bool,
    /// The number of threads that the runs of one `Services` can use together.
    pub max_parallel: Option<usize>,
    pub max_node_attempts: Option<u64>,
    pub max_tool_result_bytes: Option<Limit<u64>>,
}

#[derive(Clone, Copy, Default)]
pub struct PluginOptions {
    /// Whether validation can start a plugin in order to list its tools.
    pub discover_tools: bool,
    /// The idle timeout of a plugin call, in seconds.
    pub idle_timeout: Option<Limit<f64>>,
}

#[derive(Clone, Default)]
pub struct SandboxOptions {
    /// The user's grants. The runtime adds read access to the tools and plugins.
    pub policy: SandboxPolicy,
    /// `None` selects the first backend that works.
    pub backend_name: Option<String>,
}

/// The settings of one run.
#[derive(Clone, Default)]
pub struct RunOptions {
    /// Whether to request complete model responses instead of streams.
    pub disable_streaming: bool,
    pub models: ModelOptions,
    /// The W3C trace context that the run's spans continue.
    pub traceparent: Option<String>,
}
