//! The validation that `validate`, `bundle` and `run` share.

use std::sync::Arc;

use crate::base::error::{Error, Result};
use crate::base::text;
use crate::definition::input;
use crate::definition::mount::{self, Mount};
use crate::definition::plan::Plan;
use crate::definition::plugin_manifest::PluginManifests;
use crate::definition::service;
use crate::definition::spec::{
    self, Flow, PluginComponent, ReadOptions, SpecDependencies, SpecDocuments,
};
use crate::definition::tool_catalog::ToolCatalog;
use crate::format::document::size::estimate_object_size;

/// An invalid spec that is larger than this is not read again for its dependencies.
const MAX_REREAD_BYTES: u64 = 2 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A flow file may contain a single node, tool or config, and its tools may be absent.
    Validate,
    /// Literal secrets and programs outside a plugin's directory are errors.
    Pack,
    Run,
}

/// Starts the plugins that list their own tools, and adds those to the catalog.
pub type DiscoverTools<'a> = &'a mut dyn FnMut(&mut ValidatedPlan) -> Result<()>;

pub struct ValidationOptions<'a> {
    pub purpose: Purpose,
    /// Whether the user redirects every model call to one URL.
    pub has_model_url_override: bool,
    /// If `None`, a plugin that must be started to list its tools is an error.
    pub discover_tools: Option<DiscoverTools<'a>>,
}

impl ValidationOptions<'_> {
    pub fn new(purpose: Purpose) -> Self {
        Self { purpose, has_model_url_override: false, discover_tools: None }
    }
}

/// The result of [`validate_plan`].
#[non_exhaustive]
pub struct ValidatedPlan {
    /// The root component's name.
    pub name: String,
    /// The root flow, or a wrapper of the root agent. `None` only for [`Purpose::Validate`].
    pub flow: Option<Arc<Flow>>,
    pub is_root_agent: bool,
    pub manifests: Arc<PluginManifests>,
    pub catalog: ToolCatalog,
    /// In load order.
    pub middleware: Vec<Middleware>,
    /// The plan's mounts, followed by the plugins' files.
    pub mounts: Vec<Mount>,
    pub dependencies: SpecDependencies,
    pub warnings: Vec<Error>,
    /// Whether the flow requires tools whose existence was not checked.
    pub has_unchecked_tools: bool,
}

impl ValidatedPlan {
    pub fn require_flow(&self) -> Result<&Arc<Flow>> {
        let not_runnable = || {
            Error::new(format!(
                "{} is not a flow or an agent",
                text::format_quoted_list([&self.name])
            ))
        };
        self.flow.as_ref().ok_or_else(not_runnable)
    }
}

#[derive(Clone, Debug)]
pub struct Middleware {
    /// The `serialized` field contains the settings.
    pub component: PluginComponent,
    /// Whether the bundle supplied it, rather than the user.
    pub is_bundled: bool,
}

/// Validates `plan`, or fails with all its errors. Only `options.discover_tools` starts processes.
pub fn validate_plan(plan: &Plan, options: ValidationOptions<'_>) -> Result<ValidatedPlan> {
    let ValidationOptions { purpose, has_model_url_override, discover_tools } = options;
    let manifests = Arc::new(PluginManifests::load(&plan.plugins)?);
    if discover_tools.is_none() {
        manifests.check_no_tool_discovery()?;
    }
    let read_options = ReadOptions {
        has_model_url_override,
        is_packing: purpose == Purpose::Pack,
        ..create_read_options(plan, &manifests)
    };
    if read_options.is_packing {
        manifests.check_programs_are_packable()?;
    }
    let mut spec = load_documents(plan)?.read_spec(read_options)?;
    let is_lenient = purpose == Purpose::Validate && !plan.is_bundled;
    let flow = if is_lenient { spec.flow.clone().ok() } else { Some(spec.flow.clone()?) };

    if let (Purpose::Pack, Some(flow), Some(input)) = (purpose, &flow, &plan.input) {
        input::coerce_inputs(flow, &mut input.clone())?;
    }
    let middleware = read_plan_middleware(plan, read_options)?;
    let mut dependencies = std::mem::take(&mut spec.dependencies);
    dependencies.models.extend(middleware.iter().filter_map(|it| it.component.model.clone()));
    dependencies.check_size()?;
    let mounts: Vec<_> = plan.mounts.iter().chain(manifests.iter_mounts()).cloned().collect();
    mount::check_collisions(&mounts)?;
    service::check_services(plan, &dependencies, has_model_url_override)?;

    let has_tools =
        manifests.iter().any(|plugin| plugin.discovers_tools || !plugin.tools.is_empty());
    let should_check_tools = flow.is_some() && (!is_lenient || has_tools || plan.tools.is_some());
    let mut validated = ValidatedPlan {
        name: spec.name.clone(),
        has_unchecked_tools: flow.is_some() && !should_check_tools && spec.requires_tools(),
        flow,
        is_root_agent: spec.is_root_agent,
        catalog: ToolCatalog::new(plan.tools.as_ref(), &manifests)?,
        manifests,
        middleware,
        mounts,
        dependencies,
        warnings: std::mem::take(&mut spec.warnings),
    };
    if let Some(discover_tools) = discover_tools {
        discover_tools(&mut validated)?;
    }
    if should_check_tools {
        spec.check_tools(&validated.catalog)?;
    }
    Ok(validated)
}

/// Returns the default options, with the memory that `plan` and `manifests` occupy.
fn create_read_options<'a>(plan: &Plan, manifests: &'a PluginManifests) -> ReadOptions<'a> {
    let settings = plan.settings.iter().map(|settings| &settings.value);
    let plan_bytes: usize = settings.chain(&plan.input).map(estimate_object_size).sum();
    ReadOptions {
        used_bytes: 2 * plan_bytes + manifests.used_bytes(),
        ..ReadOptions::new(manifests)
    }
}

fn load_documents(plan: &Plan) -> Result<SpecDocuments> {
    SpecDocuments::load(&plan.flow, plan.format, &plan.components)
}

fn read_plan_middleware(plan: &Plan, read_options: ReadOptions<'_>) -> Result<Vec<Middleware>> {
    let manifests = read_options.manifests;
    let configured = manifests.configure_middleware(&plan.settings)?;
    // Each `llm_config` in the settings is read with its share of a small budget.
    let read_options = ReadOptions { budget_divisor: 16 * configured.len(), ..read_options };
    let configured = configured.into_iter().map(|configured| {
        let plugin = manifests.find_provider(&configured.type_name);
        let is_bundled = plugin.is_some_and(|(index, _)| manifests[index].source.is_bundled);
        Ok(Middleware { component: spec::read_middleware(configured, read_options)?, is_bundled })
    });
    configured.collect()
}

/// Returns the dependencies of the spec and settings, even if invalid. Fails on a syntax error.
pub fn find_dependencies(plan: &Plan, manifests: &PluginManifests) -> Result<SpecDependencies> {
    // This pass follows a failed validation, which may have used its whole budget.
    if plan.flow.metadata()?.size > MAX_REREAD_BYTES {
        return Ok(SpecDependencies::default());
    }
    let read_options = ReadOptions {
        has_model_url_override: true,
        budget_divisor: 4,
        ..create_read_options(plan, manifests)
    };
    let mut dependencies = load_documents(plan)?.find_dependencies(read_options);
    let middleware = read_plan_middleware(plan, read_options).unwrap_or_default();
    dependencies.models.extend(middleware.into_iter().filter_map(|it| it.component.model));
    dependencies.check_size().map(|()| dependencies)
}

/// Returns the plan's flow, without validating its plugins, tools and mounts. Fails if the spec is
/// invalid or not runnable.
pub fn read_flow(plan: &Plan) -> Result<Arc<Flow>> {
    let manifests = PluginManifests::load_unchecked(&plan.plugins);
    let read_options =
        ReadOptions { has_model_url_override: true, ..create_read_options(plan, &manifests) };
    load_documents(plan)?.read_spec(read_options)?.flow
}

/// Returns the name of the spec's root component, even if invalid. Fails on a syntax error.
pub fn find_root_name(plan: &Plan) -> Result<Option<String>> {
    Ok(load_documents(plan)?.find_root_name())
}

/// Returns the spec and its external components as one JSON document. Fails if it cannot be packed.
pub fn merge_documents(plan: &Plan) -> Result<Vec<u8>> {
    let manifests = PluginManifests::load(&plan.plugins)?;
    let read_options = ReadOptions { is_packing: true, ..create_read_options(plan, &manifests) };
    Ok(format!("{:#}\n", load_documents(plan)?.merge_documents(read_options)?).into_bytes())
}
