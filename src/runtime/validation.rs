//! Validation of a plan, including the tool discovery that starts plugins.

use std::sync::Arc;

use super::options::PluginOptions;
use crate::base::cancel::CancellationToken;
use crate::base::error::Result;
use crate::base::event::{Event, EventSink};
use crate::definition::plan::Plan;
use crate::definition::validate::{self, DiscoverTools, Purpose, ValidatedPlan, ValidationOptions};
use crate::platform::sandbox::Sandbox;
use crate::service::plugin::{self, PluginProcesses};

/// Returns the sandbox for the plugins of a plan, or `None` to run them unconfined.
pub(super) type SandboxProvider<'a> = &'a dyn Fn(&ValidatedPlan) -> Result<Option<Arc<Sandbox>>>;

/// Validates `plan` without a sandbox, and reports its warnings to `events`. Fails with every
/// error that it finds.
pub fn validate_plan(
    plan: &Plan,
    purpose: Purpose,
    plugin_options: PluginOptions,
    has_model_override: bool,
    events: EventSink<'_>,
) -> Result<ValidatedPlan> {
    let validation = Validation { purpose, plugin_options, has_model_override, events };
    Ok(validation.run(plan, &|_| Ok(None), &CancellationToken::default())?.0)
}

pub(super) struct Validation<'a> {
    pub purpose: Purpose,
    pub plugin_options: PluginOptions,
    pub has_model_override: bool,
    pub events: EventSink<'a>,
}

impl Validation<'_> {
    /// Returns the validated plan, and the plugin processes if tool discovery started any.
    pub fn run(
        &self,
        plan: &Plan,
        get_sandbox: SandboxProvider<'_>,
        cancel: &CancellationToken,
    ) -> Result<(ValidatedPlan, Option<PluginProcesses>)> {
        let mut started_plugins = None;
        let mut discover_tools = |validated: &mut ValidatedPlan| {
            let plugins = create_plugins(validated, get_sandbox(validated)?, self.plugin_options);
            started_plugins.insert(plugins).discover_tools(&mut validated.catalog, cancel)
        };
        let discover_tools: DiscoverTools<'_> = &mut discover_tools;
        let options = ValidationOptions {
            purpose: self.purpose,
            has_model_url_override: self.has_model_override,
            discover_tools: self.plugin_options.discover_tools.then_some(discover_tools),
        };
        let validated = validate::validate_plan(plan, options)?;
        for warning in &validated.warnings {
            (self.events)(Event::Warning(&warning.to_string()));
        }
        Ok((validated, started_plugins))
    }
}

/// Returns the plugins of `validated`. Each process starts on first use.
pub(super) fn create_plugins(
    validated: &ValidatedPlan,
    sandbox: Option<Arc<Sandbox>>,
    options: PluginOptions,
) -> PluginProcesses {
    let idle_timeout = options.idle_timeout.unwrap_or(plugin::DEFAULT_IDLE_TIMEOUT);
    PluginProcesses::new(validated.manifests.clone(), sandbox, idle_timeout)
}
