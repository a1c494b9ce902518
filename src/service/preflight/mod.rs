//! Checks that this machine meets a bundle's requirements, without running the bundle's code.

mod services;
mod check;
mod extensions;
mod program;
mod installer;
mod report;

pub use installer::Installer;
pub use program::check_portable;
pub use report::{CheckResult, PreflightReport};
pub use services::check_services;

use std::collections::BTreeMap;

use crate::base::cancel::CancellationToken;
use crate::base::error::Result;
use crate::bundle::programs::{is_python_interpreter, list_python_interpreters};
use crate::definition::plan::Plan;
use crate::definition::plugin_manifest::PluginManifests;
use crate::definition::requirements::{Requirement, RequirementKind};
use crate::definition::spec::{ApiKey, SpecDependencies, StdioServer, ToolKind, TransportKind};
use crate::definition::tool_catalog::ToolCatalog;
use crate::platform::fs::TreePath;
use crate::platform::sandbox::Sandbox;

const MAX_SEARCHED_PLUGINS: usize = 64;

/// The requirements and tool programs to check.
pub struct Preflight<'a> {
    name: &'a str,
    /// The declared requirements, followed by the implied ones.
    pub requirements: Vec<Requirement>,
    /// Environment variables that count as set, because the run does not read them.
    pub waived_variables: Vec<&'a str>,
    /// The programs of the tools that the flow names.
    tools: BTreeMap<&'a str, &'a TreePath>,
    catalog: &'a ToolCatalog,
    /// The sandbox whose `PATH` and grants programs are checked against.
    pub sandbox: Option<&'a Sandbox>,
    server_commands: Vec<&'a str>,
    has_node_plugin: bool,
    /// The directories that are searched for compiled extensions.
    code_directories: Vec<TreePath>,
    /// Initially false for a flow file, whose tools directory may be of any size.
    pub checks_extensions: bool,
}

impl<'a> Preflight<'a> {
    pub fn new(
        plan: &'a Plan,
        manifests: &PluginManifests,
        catalog: &'a ToolCatalog,
        dependencies: &'a SpecDependencies,
    ) -> Self {
        let tool_names = dependencies.tools.iter().filter_map(|tool| match &tool.kind {
            ToolKind::Server { lookup_name } => Some(lookup_name.as_str()),
            _ => None,
        });
        let tool_names = tool_names
            .chain(list_stdio_servers(dependencies).map(|server| server.command.as_str()));
        let tools =
            tool_names.filter_map(|name| Some((name, catalog.get(name)?.get_program()?))).collect();
        let requirements =
            add_implied_requirements(&plan.requires, manifests, catalog, dependencies);
        let plugins =
            manifests.iter().take(MAX_SEARCHED_PLUGINS).map(|manifest| &manifest.directory);
        let code_directories = plan.tools.iter().chain(plugins).cloned().collect();
        Self {
            name: &plan.name,
            requirements,
            waived_variables: Vec::new(),
            tools,
            catalog,
            sandbox: None,
            server_commands: list_stdio_servers(dependencies)
                .map(|server| &*server.command)
                .collect(),
            has_node_plugin: manifests.requires_node(),
            code_directories,
            checks_extensions: plan.is_bundled,
        }
    }

    /// Waives the variables of the spec's API keys, for a run that does not call the spec's models.
    pub fn waive_model_keys(&mut self, dependencies: &'a SpecDependencies) {
        for model in &dependencies.models {
            self.waived_variables.extend(model.key.get_environment_variable());
            if let ApiKey::Variable { fallback, .. } = model.key {
                self.waived_variables.extend(fallback);
            }
        }
    }

    /// Returns the required environment variables, except the waived ones.
    pub fn get_required_variables(&self) -> impl Iterator<Item = &str> {
        self.requirements.iter().filter_map(|requirement| match &requirement.kind {
            RequirementKind::Env(name) if !self.waived_variables.contains(&name.as_str()) => {
                Some(name.as_str())
            }
            _ => None,
        })
    }

    /// Returns a result for each requirement and each tool that cannot start. Fails if cancelled.
    pub fn check_requirements(&self, cancel: &CancellationToken) -> Result<PreflightReport> {
        let mut results = Vec::new();
        let mut finder = check::ProgramFinder {
            sandbox: self.sandbox,
            server_commands: &self.server_commands,
            has_node_plugin: self.has_node_plugin,
            versions: Vec::new(),
            cancel,
        };
        for requirement in &self.requirements {
            let reason = match &requirement.kind {
                RequirementKind::Env(name) if self.waived_variables.contains(&name.as_str()) => {
                    None
                }
                kind => check::get_failure_reason(kind, &mut finder),
            };
            let installer =
                reason.as_ref().and_then(|_| Installer::find_for_requirement(&requirement.kind));
            let result =
                CheckResult::new(requirement.get_kind_name(), requirement.format_label(), reason);
            results.push(CheckResult { hint: requirement.hint.clone(), installer, ..result });
        }
        for (name, file) in &self.tools {
            if let Err(error) = program::check_program(file, self.catalog, Some(&finder)) {
                results.push(CheckResult::from_outcome("tool", name, Err(error)));
            }
        }
        let list_interpreters = || {
            let mut names = list_python_interpreters(&mut self.tools.values().copied());
            let commands =
                self.server_commands.iter().filter(|command| is_python_interpreter(command));
            names.extend(commands.take(4).map(|command| command.to_string()));
            names
        };
        if self.checks_extensions {
            results.extend(extensions::check_extensions(
                &self.code_directories,
                &list_interpreters,
                &mut finder,
            ));
        }
        cancel.check()?;
        Ok(PreflightReport { name: self.name.into(), results })
    }
}

/// Returns `declared`, followed by the undeclared programs that plugins and MCP servers need.
pub fn add_implied_requirements(
    declared: &[Requirement],
    manifests: &PluginManifests,
    catalog: &ToolCatalog,
    dependencies: &SpecDependencies,
) -> Vec<Requirement> {
    let commands =
        list_stdio_servers(dependencies).map(|server| server.command.as_str()).filter(|command| {
            command.starts_with('/') || !(command.contains('/') || is_tool(command, catalog))
        });
    let mut requirements = declared.to_vec();
    for program in manifests.requires_node().then_some("node").into_iter().chain(commands) {
        if !requirements.iter().any(|requirement| requirement.guarantees_program(program)) {
            requirements.push(Requirement::from_binary(program));
        }
    }
    requirements
}

/// Returns whether `name` is an executable tool, which is on the `PATH` of every workspace.
pub fn is_tool(name: &str, catalog: &ToolCatalog) -> bool {
    catalog.get(name).is_some_and(|entry| entry.get_program().is_some())
}

fn list_stdio_servers(dependencies: &SpecDependencies) -> impl Iterator<Item = &StdioServer> {
    dependencies.transports.iter().filter_map(|transport| match &transport.kind {
        TransportKind::Stdio(server) => Some(server),
        _ => None,
    })
}
