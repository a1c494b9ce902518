//! A bundle that is ready to run.

use std::sync::{Arc, Mutex, OnceLock};

use super::audit::{self, RunAudit};
use super::options::{OpenOptions, PluginOptions, RunOptions};
use super::run::{self, RunOutcome, RunRequest, RunStart, RunStore};
use super::services::Services;
use super::validation::{self, Validation};
use super::{Runtime, policy};
use crate::base::cancel::CancellationToken;
use crate::base::error::{Error, Result};
use crate::base::event::{Event, EventSink};
use crate::base::json::{self, Object};
use crate::base::limit::Limit;
use crate::base::{environment, redact};
use crate::bundle::open::OpenedSource;
use crate::definition::plan::Plan;
use crate::definition::samples;
use crate::definition::spec::{ApiKey, Flow};
use crate::definition::validate::{Purpose, ValidatedPlan};
use crate::engine::{Engine, InputHandler, Limits, ThreadBudget};
use crate::lock;
use crate::platform::sandbox::Sandbox;
use crate::service::local_service::LocalServices;
use crate::service::mcp::McpServers;
use crate::service::middleware::MiddlewareChain;
use crate::service::model::{ModelClient, ModelOptions};
use crate::service::plugin::PluginProcesses;
use crate::service::preflight::Preflight;
use crate::service::workspace::{WorkspaceFactory, WorkspaceOptions};

/// A verified and validated bundle, with its sandbox and mounts. Any number of threads can call
/// [`Self::run`] at once.
pub struct OpenedBundle {
    runtime: Runtime,
    validated: Arc<ValidatedPlan>,
    flow: Arc<Flow>,
    limits: Limits,
    sandbox: Option<Arc<Sandbox>>,
    workspaces: WorkspaceFactory,
    local_services: LocalServices,
    plugin_options: PluginOptions,
    has_model_override: bool,
    /// The processes that tool discovery started, which the first `Services` takes over.
    started_plugins: Mutex<Option<PluginProcesses>>,
    /// Declared last, so that the files outlive everything that uses them.
    source: OpenedSource,
}

/// What a run needs from its caller.
pub struct RunContext<'a> {
    pub options: &'a RunOptions,
    pub services: &'a Services,
    pub store: &'a mut RunStore,
    pub events: EventSink<'a>,
    /// Answers the run's questions. If it returns `None`, the run is suspended or fails.
    pub input_handler: InputHandler<'a>,
    pub cancel: &'a CancellationToken,
}

impl Drop for OpenedBundle {
    fn drop(&mut self) {
        self.local_services.stop_all();
    }
}

impl OpenedBundle {
    pub(super) fn new(
        runtime: Runtime,
        source: OpenedSource,
        options: OpenOptions,
        events: EventSink<'_>,
        cancel: &CancellationToken,
    ) -> Result<Self> {
        let OpenOptions { plugins: plugin_options, has_model_override, .. } = options;
        let plan = &source.plan;
        let sandbox = OnceLock::new();
        let get_sandbox = |validated: &ValidatedPlan| {
            let create = |options| policy::create_sandbox(options, plan, validated, events);
            sandbox.get_or_init(|| options.sandbox.as_ref().map(create).transpose()).clone()
        };
        let validation =
            Validation { purpose: Purpose::Run, plugin_options, has_model_override, events };
        let (validated, started_plugins) = validation.run(plan, &get_sandbox, cancel)?;
        let (flow, sandbox) = (validated.require_flow()?.clone(), get_sandbox(&validated)?);
        policy::check_permissions(plan, &validated, sandbox.as_deref(), &options)?;
        let limits = resolve_limits(plan, &options);
        let workspaces = WorkspaceFactory::new(
            WorkspaceOptions {
                mounts: validated.mounts.clone(),
                tools: match options.omit_tools_from_path {
                    true => Vec::new(),
                    false => policy::list_path_tools(&validated),
                },
                sandbox: sandbox.clone(),
                unpacked_root: source.unpacked_root().map(Into::into),
                ..options.workspace
            },
            events,
            cancel,
        )?;
        let bundle = Self {
            local_services: LocalServices::new(
                &plan.services,
                plan.tools.as_ref(),
                sandbox.clone(),
            ),
            runtime,
            validated: Arc::new(validated),
            flow,
            limits,
            sandbox,
            workspaces,
            plugin_options,
            has_model_override,
            started_plugins: Mutex::new(started_plugins),
            source,
        };
        bundle.register_secrets();
        Ok(bundle)
    }

    /// Returns the name in the bundle's manifest, or that of a flow file's root component.
    pub fn name(&self) -> &str {
        if self.plan().is_bundled { &self.plan().name } else { &self.validated.name }
    }

    /// Logs that this bundle will not run because of `error`.
    pub fn log_refusal(&self, error: &Error) {
        self.runtime.log_refusal("bundle", audit::describe_bundle(self), error);
    }

    pub fn source(&self) -> &OpenedSource {
        &self.source
    }

    pub fn plan(&self) -> &Plan {
        &self.source.plan
    }

    pub fn validated_plan(&self) -> &ValidatedPlan {
        &self.validated
    }

    pub fn flow(&self) -> &Flow {
        &self.flow
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    pub fn sandbox(&self) -> Option<&Sandbox> {
        self.sandbox.as_deref()
    }

    /// Returns the checker of the bundle's requirements. [`Self::run`] does not check them.
    pub fn create_preflight(&self) -> Preflight<'_> {
        let ValidatedPlan { manifests, catalog, dependencies, .. } = &*self.validated;
        let mut preflight = Preflight::new(self.plan(), manifests, catalog, dependencies);
        preflight.sandbox = self.sandbox.as_deref();
        if self.has_model_override {
            preflight.waive_model_keys(dependencies);
        }
        preflight
    }

    /// Returns the environment variables that a run reads, possibly with duplicates. A model's
    /// key is omitted if its fallback variable is set.
    pub fn list_required_variables(&self) -> Vec<String> {
        let dependencies = &self.validated.dependencies;
        let mut names = Vec::new();
        for model in dependencies.models.iter().filter(|_| !self.has_model_override) {
            let mut model_names = model.list_environment_variables();
            if let ApiKey::Variable { name, fallback: Some(fallback) } = &model.key
                && environment::get_variable(fallback).is_some()
            {
                model_names.retain(|model_name| model_name != name);
            }
            names.extend(model_names);
        }
        names.extend(dependencies.list_environment_variables());
        let preflight = self.create_preflight();
        names.extend(preflight.get_required_variables());
        names.into_iter().map(String::from).collect()
    }

    /// Registers keys before their first use, because a tool can print one before that.
    fn register_secrets(&self) {
        let is_credential_name = |name: &String| {
            ["KEY", "TOKEN", "SECRET", "PASSWORD"].iter().any(|suffix| name.ends_with(suffix))
        };
        let mut names = self.list_required_variables();
        names.retain(is_credential_name);
        for model in &self.validated.dependencies.models {
            names.extend(model.key.get_environment_variable().map(String::from));
            if let ApiKey::Literal(key) = &model.key {
                redact::register_secret(key.trim());
            }
        }
        for (name, value) in environment::list_variables() {
            if let (Some(name), Some(value)) = (name.to_str(), value.to_str())
                && (name.ends_with("_API_KEY")
                    || name == "HEDDLE_MODEL_KEY"
                    || names.iter().any(|key_name| key_name == name))
            {
                redact::register_secret(value);
            }
        }
    }

    /// Returns services that share no state with any others.
    pub fn create_services(&self) -> Services {
        let plugins = Arc::new(lock(&self.started_plugins).take().unwrap_or_else(|| {
            validation::create_plugins(&self.validated, self.sandbox.clone(), self.plugin_options)
        }));
        let components = self.validated.middleware.iter().map(|middleware| &middleware.component);
        let workspaces = self.workspaces.fork_for_run();
        let mcp_servers = McpServers::new(
            self.validated.clone(),
            workspaces.clone(),
            self.sandbox.clone(),
            self.local_services.clone(),
            self.plan().is_bundled,
        );
        Services {
            middleware: Arc::new(MiddlewareChain::new(&plugins, components)),
            plugins,
            mcp_servers: Arc::new(mcp_servers),
            threads: Arc::new(ThreadBudget::new(self.limits.max_parallel)),
            workspaces,
        }
    }

    /// Returns `base_input` with the chat `message` as the flow's first input.
    pub fn build_chat_input(&self, message: &str, base_input: &Object) -> Object {
        let first_input = self.flow.nodes[self.flow.start].outputs.first();
        let key = first_input.map_or("query", |input| &input.title);
        let mut input = json::single_entry(key, message.into());
        let other_inputs = base_input.iter().filter(|(other_key, _)| *other_key != key);
        input.extend(other_inputs.map(|(key, value)| (key.clone(), value.clone())));
        input
    }

    /// Executes one run on the calling thread. `Err` means that the request was rejected before
    /// any node ran. The bundle's timeout covers the wait for the session lock and the run.
    pub fn run(&self, request: RunRequest, context: RunContext<'_>) -> Result<RunOutcome> {
        let Some(audit) = RunAudit::start(&self.runtime, self, &request, &context) else {
            return self.execute(request, context);
        };
        let forward_event = context.events;
        let events = |event: Event<'_>| {
            forward_event(event);
            audit.record_event(event);
        };
        let context = RunContext { events: &events, cancel: &audit.cancel, ..context };
        let result = self.execute(request, context);
        audit.finish(result)
    }

    fn execute(&self, request: RunRequest, context: RunContext<'_>) -> Result<RunOutcome> {
        let RunContext { options, services, store, events, input_handler, cancel } = context;
        if let RunStart::Input(input) = &request.start {
            samples::check_samples_replaced(self.plan(), &self.flow, input)?;
        }
        let models = ModelClient::new(ModelOptions {
            local_services: self.local_services.clone(),
            has_run_timeout: self.plan().limits.timeout.is_some(),
            token_budget: options.models.token_budget.or(match self.plan().limits.token_budget {
                Some(Limit::Max(budget)) => Some(budget),
                _ => None,
            }),
            request_stream_usage: options.models.request_stream_usage || self.runtime.is_audited(),
            ..options.models.clone()
        });
        let engine = Engine {
            plan: &self.validated,
            flow: &self.flow,
            limits: &self.limits,
            stream: !options.disable_streaming,
            sandbox: self.sandbox(),
            workspaces: &services.workspaces,
            models: &models,
            plugins: &services.plugins,
            middleware: &services.middleware,
            mcp_servers: &services.mcp_servers,
            local_services: &self.local_services,
            threads: &services.threads,
            input_handler,
            events,
        };
        let outcome = run::execute_run(&engine, request, store, cancel)?;
        if let (RunOutcome::Suspended(suspension), Some(session)) = (&outcome, store.get_session())
        {
            let mut data = json::single_entry("session", session.id().into());
            data.extend(json::into_object(suspension.to_json()));
            events(Event::Suspended(&data));
        }
        Ok(outcome)
    }
}

fn resolve_limits(plan: &Plan, options: &OpenOptions) -> Limits {
    let defaults = Limits::default();
    Limits {
        max_iterations: plan.limits.max_iterations,
        max_tool_rounds: plan.limits.max_tool_rounds.unwrap_or(defaults.max_tool_rounds),
        timeout: plan.limits.timeout.unwrap_or(defaults.timeout),
        tool_timeout: plan.limits.tool_timeout.unwrap_or(defaults.tool_timeout),
        max_tool_result_bytes: options
            .max_tool_result_bytes
            .unwrap_or(defaults.max_tool_result_bytes),
        max_parallel: options.max_parallel.unwrap_or(defaults.max_parallel),
        max_node_attempts: options.max_node_attempts.unwrap_or(defaults.max_node_attempts),
    }
}
