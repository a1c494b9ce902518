//! Serves the requests that a plugin makes during a call: running tools and calling models.

use serde_json::Value;

use super::context::NodeContext;
use crate::base::cancel::CancellationToken;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::event::{Event, NodeEvent, NodeRef};
use crate::base::json::Object;
use crate::base::setting::Setting;
use crate::definition::spec::{LlmConfig, PluginComponent, Tool, ToolKind};
use crate::lock;
use crate::service::model::CallContext;
use crate::service::plugin::HostCallbacks;
use crate::service::workspace::Workspace;

/// The limit on plugins calling tools and models that are themselves provided by plugins.
const MAX_CALL_DEPTH: usize = 32;

/// The host side of one call to one plugin component.
#[derive(Clone, Copy)]
pub struct PluginHost<'a> {
    context: NodeContext<'a>,
    type_name: &'a str,
    model: Option<&'a LlmConfig>,
    /// Set only for a plugin's node. Other components run each tool in a new workspace.
    workspace: Option<&'a Workspace>,
    depth: usize,
}

impl<'a> PluginHost<'a> {
    /// Creates a host that only runs tools, for a provider or a plugin's tool.
    pub fn new(context: NodeContext<'a>) -> Self {
        Self { context, type_name: &context.node.type_name, model: None, workspace: None, depth: 0 }
    }

    /// Creates a host that also calls the model of `component`.
    pub fn for_component(
        context: NodeContext<'a>,
        component: &'a PluginComponent,
        workspace: Option<&'a Workspace>,
    ) -> Self {
        let (type_name, model) = (&component.type_name, component.model.as_deref());
        Self { context, type_name, model, workspace, depth: 0 }
    }

    fn create_nested_host(&self) -> Result<Self> {
        if self.depth == MAX_CALL_DEPTH {
            return Err(Error::new(format!("plugin calls nest more than {MAX_CALL_DEPTH} deep")));
        }
        Ok(Self { depth: self.depth + 1, ..Self::new(self.context) })
    }

    /// Runs the executable or plugin tool `name`, with this host serving the plugin's requests.
    /// Fails if the tool is unknown, fails or exceeds the tool timeout.
    pub fn run_catalog_tool(
        &self,
        workspace: &Workspace,
        name: &str,
        input: &Object,
    ) -> Result<Value> {
        let engine = self.context.engine();
        let entry = engine.plan.catalog.find_tool(name);
        let entry = entry.map_err(|error| error.with_default_kind(ErrorKind::Tool))?;
        if entry.get_program().is_some() {
            // Copying the mounts does not count towards the tool timeout.
            workspace.prepare(engine.events, self.context.scope.cancel)?;
        }
        let cancel = with_tool_timeout(self.context, &format!("tool {name:?}"));
        match entry.get_program() {
            // A ToolNode passes the whole state, most of which is already serialized.
            Some(program) if std::ptr::eq(input, self.context.view()) => {
                let json = self.context.state.serialize(true);
                workspace.run_tool_with_json(
                    name,
                    &program.canonicalize()?,
                    &json.list_parts(),
                    &cancel,
                )
            }
            Some(program) => workspace.run_tool(name, &program.canonicalize()?, input, &cancel),
            None => engine.plugins.call_tool(entry, input, self, &cancel),
        }
    }
}

impl HostCallbacks for PluginHost<'_> {
    fn get_run_id(&self) -> &str {
        self.context.scope.run_id
    }

    fn run_tool(&self, name: &str, input: Object) -> Result<Value> {
        let (context, engine) = (self.context, self.context.engine());
        let is_named = |tool: &Tool| match &tool.kind {
            ToolKind::Server { lookup_name } => lookup_name == name,
            _ => false,
        };
        if engine.plan.dependencies.tools.iter().any(|it| it.requires_confirmation && is_named(it))
        {
            let message =
                format!("the tool {name:?} requires confirmation, so no plugin may run it");
            return Err(Error::new(message));
        }
        let host = self.create_nested_host()?;
        if self.workspace.is_some() {
            context.emit_event(NodeEvent::DirectToolCall(name));
        }
        let value = match self.workspace {
            Some(workspace) => host.run_catalog_tool(workspace, name, &input)?,
            None => {
                let workspace = engine.workspaces.create_workspace(&context.node.name);
                let result = host.run_catalog_tool(&workspace, name, &input);
                let (status, cancel) = (result.as_ref().map(drop), context.scope.cancel);
                workspace.finish(status.map_err(Error::clone), cancel, &|text| {
                    context.emit_warning(text)
                })?;
                return result;
            }
        };
        lock(context.scope.tool_calls).record_success();
        Ok(value)
    }

    fn call_model(&self, fields: &Object) -> Result<Value> {
        let engine = self.context.engine();
        let config = self.model.ok_or_else(|| {
            Error::new(format!("{} has no llm_config to serve callModel", self.type_name))
        })?;
        let mut request = engine.models.create_request(config, Vec::new());
        let model = request.model.clone();
        request.apply_overrides(fields)?;
        request.model = model;
        // A plugin's model call emits no deltas or warnings, but still appears in logs and traces.
        let sink = |event: Event<'_>| {
            if let Event::Node(
                _,
                NodeEvent::ModelCall { .. } | NodeEvent::SpanStart(..) | NodeEvent::SpanEnd(..),
            ) = event
            {
                (engine.events)(event);
            }
        };
        let call = CallContext {
            node: self.context.get_node_ref(),
            sink: &sink,
            stream: false,
            plugins: engine.plugins,
            host: &self.create_nested_host()?,
            cancel: self.context.scope.cancel,
        };
        let response = engine.models.call_model(config, &request, call)?;
        // The plugin receives `finish_reason`, and may have asked for a short reply on purpose.
        if let Err(error) = response.check_complete() {
            self.context.emit_warning(error.message());
        }
        Ok(response.to_json())
    }

    fn emit_event(&self, event: NodeEvent<'_>) {
        let node = NodeRef { type_name: self.type_name, ..self.context.get_node_ref() };
        (self.context.engine().events)(Event::Node(node, event));
    }
}

/// Returns the node's token with the tool timeout added. The timeout's error names `subject`.
pub fn with_tool_timeout(context: NodeContext<'_>, subject: &str) -> CancellationToken {
    let limit = context.engine().limits.tool_timeout;
    context.scope.cancel.with_timeout(limit.to_duration(), || {
        let message = format!("{subject} timed out ({} {limit})", Setting::ToolTimeout);
        Error::with_kind(ErrorKind::Tool, message)
            .with_hint("raise the limit, or set it to unlimited")
    })
}
