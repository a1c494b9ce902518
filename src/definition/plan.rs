//! The files and settings to validate, pack or run, and how the user's settings override them.

use crate::base::json::Object;
use crate::base::limit::Limit;
use crate::definition::mount::{self, Mount};
use crate::definition::plugin_manifest::{MiddlewareSettings, PluginSource};
use crate::definition::requirements::Requirement;
use crate::definition::service::{self, ServiceDefinition};
use crate::format::document::Format;
use crate::platform::fs::{ExcludePatterns, TreePath};

#[derive(Clone)]
pub struct Plan {
    /// The name in messages: the bundle's name, or the path of the flow file.
    pub name: String,
    /// Whether the source is a bundle or a project, rather than a single flow file.
    pub is_bundled: bool,
    pub flow: TreePath,
    pub format: Format,
    pub components: Vec<TreePath>,
    pub tools: Option<TreePath>,
    /// The directory of test cases.
    pub tests: Option<TreePath>,
    /// In load order.
    pub plugins: Vec<PluginSource>,
    pub settings: Vec<MiddlewareSettings>,
    pub mounts: Vec<Mount>,
    pub services: Vec<ServiceDefinition>,
    /// Patterns for packing the tools and plugins. Each mount has its own.
    pub exclude: ExcludePatterns,
    pub input: Option<Object>,
    pub limits: LimitOverrides,
    pub session: bool,
    pub interactive: bool,
    pub requires: Vec<Requirement>,
    /// The mount destinations and keys of `input` that are sample data.
    pub samples: Vec<String>,
    pub version: Option<String>,
    pub summary: Option<String>,
}

/// The user's settings. The input, session, chat and requirements are absent, because each command
/// applies those differently.
#[derive(Default)]
pub struct PlanOverrides {
    pub format: Option<Format>,
    pub components: Vec<TreePath>,
    pub tools: Option<TreePath>,
    /// The directory of test cases.
    pub tests: Option<TreePath>,
    pub plugins: Vec<PluginSource>,
    pub settings: Vec<MiddlewareSettings>,
    pub mounts: Vec<Mount>,
    pub services: Vec<ServiceDefinition>,
    pub exclude: ExcludePatterns,
    pub limits: LimitOverrides,
}

impl Plan {
    /// Returns a plan that consists of the file `flow` alone.
    pub fn from_flow_file(flow: TreePath) -> Self {
        Self {
            name: flow.to_string(),
            is_bundled: false,
            format: Format::from_file_name(&flow.file_name()),
            flow,
            components: Vec::new(),
            tools: None,
            tests: None,
            plugins: Vec::new(),
            settings: Vec::new(),
            mounts: Vec::new(),
            services: Vec::new(),
            exclude: ExcludePatterns::default(),
            input: None,
            limits: LimitOverrides::default(),
            session: false,
            interactive: false,
            requires: Vec::new(),
            samples: Vec::new(),
            version: None,
            summary: None,
        }
    }

    /// Replaces each setting that `overrides` also has, and appends its other entries.
    pub fn apply_overrides(&mut self, overrides: PlanOverrides) {
        self.format = overrides.format.unwrap_or(self.format);
        self.components.extend(overrides.components);
        self.tools = overrides.tools.or(self.tools.take());
        self.tests = overrides.tests.or(self.tests.take());
        self.plugins.extend(overrides.plugins);
        self.settings.retain(|existing| {
            overrides.settings.iter().all(|other| other.type_name != existing.type_name)
        });
        self.settings.extend(overrides.settings);
        for mount in &mut self.mounts {
            mount.is_sample = self.samples.iter().any(|name| name == mount.destination_str());
        }
        mount::merge_user_mounts(&mut self.mounts, overrides.mounts);
        self.samples.retain(|name| {
            self.mounts.iter().all(|mount| mount.is_sample || mount.destination_str() != name)
        });
        self.services.retain(|existing| {
            service::find_service(&overrides.services, &existing.name).is_none()
        });
        self.services.extend(overrides.services);
        self.mounts.iter_mut().for_each(|mount| mount.add_exclusions(&overrides.exclude));
        self.exclude.extend(&overrides.exclude);
        self.limits = self.limits.merge(overrides.limits);
    }
}

/// The run limits that a bundle or the user sets. `None` leaves a limit at its default.
#[derive(Clone, Copy, Default)]
pub struct LimitOverrides {
    pub token_budget: Option<Limit<u64>>,
    pub max_tool_rounds: Option<Limit<u64>>,
    pub max_iterations: Option<Limit<u64>>,
    pub timeout: Option<Limit<f64>>,
    pub tool_timeout: Option<Limit<f64>>,
}

impl LimitOverrides {
    /// Returns these limits, with each one that `overrides` sets replaced.
    fn merge(self, overrides: Self) -> Self {
        Self {
            token_budget: overrides.token_budget.or(self.token_budget),
            max_tool_rounds: overrides.max_tool_rounds.or(self.max_tool_rounds),
            max_iterations: overrides.max_iterations.or(self.max_iterations),
            timeout: overrides.timeout.or(self.timeout),
            tool_timeout: overrides.tool_timeout.or(self.tool_timeout),
        }
    }
}
