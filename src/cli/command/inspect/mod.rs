//! `heddle inspect`: describes a bundle's content, defaults and requirements, and runs nothing.

mod output;

pub use output::escape_json_controls;

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::base::error::{Error, Result};
use crate::base::sort;
use crate::bundle::verify::{VerifiedSource, unpacked_project_error};
use crate::cli::args::Args;
use crate::cli::options;
use crate::definition::plan::Plan;
use crate::definition::plugin_manifest::PluginManifests;
use crate::definition::requirements::{Requirement, RequirementKind};
use crate::definition::service::ServiceDefinition;
use crate::definition::spec::{SpecDependencies, TransportKind};
use crate::definition::tool_catalog::ToolCatalog;
use crate::definition::validate::{self, Purpose, ValidationOptions};
use crate::service::preflight;

/// Each list is sorted, unless its order is significant.
struct BundleReport {
    /// Each tool's name, and the plugin that provides it.
    tools: Vec<(String, Option<String>)>,
    /// Each plugin's name, version and manifest path.
    plugins: Vec<[String; 3]>,
    requirements: Vec<Requirement>,
    /// Each model's type, ID, URL and API key variable.
    models: BTreeSet<[Option<String>; 4]>,
    /// Each connection's type, name, and URL or command line.
    connections: Vec<[String; 3]>,
    env: BTreeSet<String>,
    problems: Vec<String>,
}

pub fn run(args: &Args) -> Result<u8> {
    let options = options::parse_source_options(args)?;
    let bundle = match options::parse_source(args)?
        .verify(true, options::create_context(&options))?
    {
        VerifiedSource::Bundle(bundle) => bundle,
        VerifiedSource::Project(directory) => return Err(unpacked_project_error(&directory)),
        VerifiedSource::Flow(_) | VerifiedSource::Builtin(_) => {
            let flow = crate::base::text::escape_controls(args.get_operand());
            let error = Error::new(format!("{flow} is not a bundle"));
            return Err(error.with_hint(format!("to check a spec file: heddle validate {flow}")));
        }
    };
    let (manifest, files, plan) = bundle.read_metadata()?;
    let report = BundleReport::from_plan(&plan, options::has_model_override(args));
    if !args.has_flag("--json") {
        let file_rows = output::format_file_rows(files.listing(), args.is_verbose());
        return output::print_text(&bundle, &plan, &manifest.to_value(), &report, file_rows)
            .map(|()| 0);
    }
    let members = json!({
        "sha256": bundle.digest.map(|digest| digest.to_string()),
        "size": bundle.file_size,
        "standalone": bundle.is_standalone,
        "manifest": manifest.to_value(),
        "tools": rows_to_json(["name", "plugin"], report.tools.into_iter().map(|(name, plugin)| [Some(name), plugin])),
        "plugins": rows_to_json(["name", "version", "manifest"], report.plugins),
        "requirements": report.requirements.iter().map(Requirement::to_json).collect::<Value>(),
        "models": rows_to_json(["type", "model", "url", "api_key_env"], report.models),
        "services": plan.services.iter().map(ServiceDefinition::to_json).collect::<Value>(),
        "connections": rows_to_json(["type", "name", "target"], report.connections),
        "env": report.env.into_iter().collect::<Value>(),
        "problems": report.problems,
    });
    output::print_json(&members, files.listing().iter().filter(|entry| !entry.is_directory))
        .map(|()| 0)
}

fn rows_to_json<const N: usize, T: Into<Value>>(
    keys: [&str; N],
    rows: impl IntoIterator<Item = [T; N]>,
) -> Value {
    rows.into_iter().map(|row| keys.into_iter().zip(row).collect::<Value>()).collect()
}

impl BundleReport {
    fn from_plan(plan: &Plan, has_model_url_override: bool) -> Self {
        let options = ValidationOptions {
            has_model_url_override,
            ..ValidationOptions::new(Purpose::Validate)
        };
        match validate::validate_plan(plan, options) {
            Ok(validated) => {
                Self::new(plan, &validated.manifests, &validated.catalog, &validated.dependencies)
            }
            Err(error) => {
                let manifests = PluginManifests::load_unchecked(&plan.plugins);
                let (catalog, _) = ToolCatalog::collect_tools(plan.tools.as_ref(), &manifests);
                let dependencies =
                    validate::find_dependencies(plan, &manifests).unwrap_or_default();
                let problems = error.to_truncated_list().iter().map(Error::to_string).collect();
                Self { problems, ..Self::new(plan, &manifests, &catalog, &dependencies) }
            }
        }
    }

    fn new(
        plan: &Plan,
        manifests: &PluginManifests,
        catalog: &ToolCatalog,
        dependencies: &SpecDependencies,
    ) -> Self {
        let plugin_name = |index: usize| manifests[index].name.clone();
        let tools =
            catalog.iter().map(|tool| (tool.name.clone(), tool.plugin_index.map(plugin_name)));
        let mut tools: Vec<_> = tools.collect();
        sort::sort_items(&mut tools);
        let plugins = manifests.iter().map(|plugin| {
            let path = plugin.source.path.entry_name().unwrap_or_default();
            [plugin.name.clone(), plugin.version.clone(), path.into()]
        });
        Self {
            tools,
            plugins: plugins.collect(),
            requirements: preflight::add_implied_requirements(
                &plan.requires,
                manifests,
                catalog,
                dependencies,
            ),
            models: list_models(dependencies),
            connections: list_connections(dependencies),
            env: list_environment_variables(plan, dependencies),
            problems: Vec::new(),
        }
    }
}

fn list_models(dependencies: &SpecDependencies) -> BTreeSet<[Option<String>; 4]> {
    let rows = dependencies.models.iter().map(|model| {
        let url = model.get_declared_url();
        [
            Some(model.type_name.as_str()),
            model.model_id.as_deref(),
            url,
            model.key.get_environment_variable(),
        ]
    });
    rows.map(|row| row.map(|cell| cell.map(String::from))).collect()
}

fn list_connections(dependencies: &SpecDependencies) -> Vec<[String; 3]> {
    let requests =
        dependencies.requests.iter().map(|it| [&it.type_name, &it.name, &it.url].map(Clone::clone));
    let transports = dependencies.transports.iter().map(|transport| {
        let target = match &transport.kind {
            TransportKind::Stdio(server) => {
                server.args.iter().fold(server.command.clone(), |line, arg| line + " " + arg)
            }
            TransportKind::Streamable(server) | TransportKind::Sse(server) => server.url.clone(),
        };
        [transport.type_name.clone(), transport.name.clone(), target]
    });
    // A component that is defined twice is still one connection.
    let mut listed_rows = BTreeSet::new();
    requests.chain(transports).filter(|row| listed_rows.insert(row.clone())).collect()
}

fn list_environment_variables(plan: &Plan, dependencies: &SpecDependencies) -> BTreeSet<String> {
    let declared = plan.requires.iter().filter_map(|requirement| match &requirement.kind {
        RequirementKind::Env(name) => Some(name.as_str()),
        _ => None,
    });
    let models = dependencies.models.iter().flat_map(|it| {
        it.list_environment_variables().into_iter().chain(it.key.get_environment_variable())
    });
    declared
        .chain(models)
        .chain(dependencies.list_environment_variables())
        .map(String::from)
        .collect()
}
