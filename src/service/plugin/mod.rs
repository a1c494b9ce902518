//! Plugin processes, which start on first use, serve every node, and restart if they exit.

mod call;
mod component;
mod encoder;
mod process;
mod route;

use std::sync::Arc;

use serde_json::Value;

pub use component::TransformResult;
pub use encoder::Encoder;

use crate::base::cancel::CancellationToken;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::event::NodeEvent;
use crate::base::json::Object;
use crate::base::limit::Limit;
use crate::definition::plugin_manifest::{Component, PluginManifests};
use crate::platform::sandbox::Sandbox;
use call::PluginCaller;
use process::ProcessSlot;

/// The default for how long a call may go without a message from the plugin, in seconds.
pub const DEFAULT_IDLE_TIMEOUT: Limit<f64> = Limit::Max(30.0);

/// The requests that a plugin can make during one call. They run on the caller's thread with no
/// lock held, so they may call into the same plugin.
pub trait HostCallbacks {
    /// Returns the id of the run that the call belongs to.
    fn get_run_id(&self) -> &str;
    fn run_tool(&self, name: &str, input: Object) -> Result<Value>;
    /// `request` is the params of `callModel`, without `call` and `model`.
    fn call_model(&self, request: &Object) -> Result<Value>;
    /// `event` is a [`NodeEvent::Custom`] or a [`NodeEvent::Log`].
    fn emit_event(&self, event: NodeEvent<'_>);
}

pub struct PluginProcesses {
    manifests: Arc<PluginManifests>,
    sandbox: Option<Arc<Sandbox>>,
    idle_timeout: Limit<f64>,
    /// One for each manifest.
    slots: Vec<ProcessSlot>,
}

impl PluginProcesses {
    pub fn new(
        manifests: Arc<PluginManifests>,
        sandbox: Option<Arc<Sandbox>>,
        idle_timeout: Limit<f64>,
    ) -> Self {
        let slots = manifests.iter().map(|_| ProcessSlot::default()).collect();
        Self { manifests, sandbox, idle_timeout, slots }
    }

    pub fn manifests(&self) -> &PluginManifests {
        &self.manifests
    }

    /// Whether the processes run in a sandbox, and so cannot access a node's workspace.
    pub fn is_sandboxed(&self) -> bool {
        self.sandbox.is_some()
    }

    /// Returns `error` as a failure of the plugin that provides `type_name`.
    pub fn attribute_error(&self, type_name: &str, error: Error) -> Error {
        match self.manifests.find_provider(type_name) {
            Some((plugin_index, _)) => self.attribute_error_to_index(plugin_index, error),
            None => error,
        }
    }

    fn attribute_error_to_index(&self, plugin_index: usize, error: Error) -> Error {
        error
            .with_context(self.manifests[plugin_index].format_label())
            .with_default_kind(ErrorKind::Plugin)
    }

    fn require_provider(&self, type_name: &str) -> Result<(usize, &Component)> {
        let error = || Error::new(format!("no plugin provides the type {type_name}"));
        self.manifests.find_provider(type_name).ok_or_else(error)
    }

    /// Calls `method` of the plugin that provides `type_name`, and returns the result unvalidated.
    pub fn call_method(
        &self,
        type_name: &str,
        method: &'static str,
        params: Value,
        host: &dyn HostCallbacks,
        cancel: &CancellationToken,
    ) -> Result<Value> {
        let (plugin_index, _) = self.require_provider(type_name)?;
        self.create_caller(plugin_index, Some(host), cancel)?.call_method(
            method,
            params,
            &mut |_| Ok(()),
        )
    }

    fn create_caller<'a>(
        &'a self,
        plugin_index: usize,
        host: Option<&'a dyn HostCallbacks>,
        cancel: &'a CancellationToken,
    ) -> Result<PluginCaller<'a>> {
        cancel.check()?;
        let process = self.slots[plugin_index]
            .get_or_start(&self.manifests[plugin_index], self.sandbox.as_ref());
        let process =
            process.map_err(|error| self.attribute_error_to_index(plugin_index, error))?;
        Ok(PluginCaller { plugins: self, plugin_index, process, host, cancel })
    }
}

impl Drop for PluginProcesses {
    /// Notifies every process first, so that their grace periods overlap.
    fn drop(&mut self) {
        self.slots.iter().for_each(ProcessSlot::request_shutdown);
    }
}
