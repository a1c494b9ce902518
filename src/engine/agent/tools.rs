//! The tools that are offered to an agent's model, and the target of each name.

use std::collections::HashMap;
use std::sync::Arc;

use crate::base::error::{Error, Result};
use crate::base::json::Object;
use crate::definition::spec::{Agent, Tool, ToolKind};
use crate::engine::checkpoint::{ExecutionResult, Resume};
use crate::engine::context::NodeContext;
use crate::engine::mcp_tool::create_call_context;
use crate::engine::output_schema::build_object_schema;
use crate::service::mcp::{self, ListValidity};
use crate::service::model::ToolSpec;

#[derive(Clone)]
pub enum ToolTarget {
    Tool(Arc<Tool>),
    SendMessage,
    Handoff,
}

/// Returns the recipient's answer. The inner error is a message that could not be delivered.
pub type SendMessage<'a> = &'a dyn Fn(&Object, Option<Resume>) -> ExecutionResult<Result<String>>;

/// The tools that an agent has as a member of a team.
pub struct TeamTools<'a> {
    pub specs: Vec<(ToolSpec, ToolTarget)>,
    pub send_message: SendMessage<'a>,
    /// Returns the index and name of the member that a call's arguments name.
    pub find_recipient: &'a dyn Fn(&Object) -> Result<(usize, String)>,
}

pub struct ToolSet<'a> {
    agent: &'a Agent,
    pub specs: Vec<ToolSpec>,
    targets: HashMap<String, ToolTarget>,
    /// One for each toolbox.
    list_validities: Vec<ListValidity>,
}

impl<'a> ToolSet<'a> {
    /// Collects the tools of `agent`, of its toolboxes and of its team, in that order. A toolbox's
    /// tool whose name is also used outside that toolbox gets the toolbox's name as a prefix. Fails
    /// if a toolbox cannot be listed, or if two tools still have the same name.
    pub fn new(
        context: NodeContext<'_>,
        agent: &'a Agent,
        team_tools: Option<&TeamTools<'_>>,
    ) -> Result<Self> {
        let mut list_validities = Vec::new();
        // Each tool, with the index of its toolbox.
        let mut entries = Vec::new();
        for tool in &agent.tools {
            entries.push((build_tool_spec(context, tool), ToolTarget::Tool(tool.clone()), None));
        }
        let call_context = create_call_context(context, context.scope.cancel);
        for (index, toolbox) in agent.toolboxes.iter().enumerate() {
            let (tools, validity) =
                context.engine().mcp_servers.list_tools(toolbox, &call_context)?;
            list_validities.push(validity);
            for listed in tools {
                let (name, description) = (mcp::to_model_name(&listed.name), listed.description);
                let spec = ToolSpec { name, description, parameters: listed.parameters };
                let tool = Tool {
                    name: listed.name,
                    description: String::new(),
                    inputs: Vec::new(),
                    outputs: Vec::new(),
                    requires_confirmation: listed.requires_confirmation,
                    is_read_only: Some(listed.is_read_only),
                    kind: ToolKind::Mcp(toolbox.transport.clone()),
                };
                entries.push((spec, ToolTarget::Tool(Arc::new(tool)), Some(index)));
            }
        }
        for (spec, target) in team_tools.into_iter().flat_map(|team| &team.specs) {
            entries.push((spec.clone(), target.clone(), None));
        }
        let mut owners: HashMap<String, Vec<Option<usize>>> = HashMap::new();
        for (spec, _, toolbox_index) in &entries {
            owners.entry(spec.name.clone()).or_default().push(*toolbox_index);
        }
        let mut tools = Self { agent, specs: Vec::new(), targets: HashMap::new(), list_validities };
        for (mut spec, target, toolbox_index) in entries {
            if let (Some(index), ToolTarget::Tool(tool)) = (toolbox_index, &target) {
                let name_owners = &owners[&spec.name];
                let own_count = name_owners.iter().filter(|it| **it == toolbox_index).count();
                if own_count > 1 && spec.name != tool.name {
                    spec.name = mcp::add_name_hash(&spec.name, &tool.name);
                } else if own_count < name_owners.len() {
                    let prefixed = format!("{}_{}", agent.toolboxes[index].name, spec.name);
                    spec.name = mcp::to_model_name(&prefixed);
                    if owners.contains_key(&spec.name) || tools.targets.contains_key(&spec.name) {
                        spec.name = mcp::add_name_hash(&spec.name, &format!("{prefixed} {index}"));
                    }
                }
            }
            tools.add_tool(spec, target)?;
        }
        Ok(tools)
    }

    /// Collects the tools again if the list of a toolbox has changed. If that fails recoverably, it
    /// warns and keeps the current tools.
    pub fn refresh_if_outdated(
        &mut self,
        context: NodeContext<'_>,
        team_tools: Option<&TeamTools<'_>>,
    ) -> Result<()> {
        if self.list_validities.iter().any(ListValidity::is_outdated) {
            match Self::new(context, self.agent, team_tools) {
                Ok(tools) => *self = tools,
                Err(error) if error.is_recoverable() => {
                    context
                        .emit_warning(&format!("kept the previous tool list: {}", error.message()));
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn add_tool(&mut self, spec: ToolSpec, target: ToolTarget) -> Result<()> {
        if self.targets.insert(spec.name.clone(), target).is_some() {
            let error = Error::new(format!("the agent has two tools named {:?}", spec.name));
            return Err(error.with_hint("rename one, or exclude it with a tool_filter"));
        }
        self.specs.push(spec);
        Ok(())
    }

    pub fn get_target(&self, name: &str) -> Option<&ToolTarget> {
        self.targets.get(name)
    }
}

/// A description or schema that `tool` omits comes from the plugin that provides the tool.
fn build_tool_spec(context: NodeContext<'_>, tool: &Tool) -> ToolSpec {
    let lookup_name = match &tool.kind {
        ToolKind::Server { lookup_name } => Some(lookup_name),
        _ => None,
    };
    let entry = lookup_name.and_then(|name| context.engine().plan.catalog.get(name));
    // A tool that is named after its file keeps that name, because middleware matches on it.
    let is_file_name = lookup_name == Some(&tool.name);
    let name = if is_file_name { tool.name.clone() } else { mcp::to_model_name(&tool.name) };
    let description = match entry {
        Some(entry) if tool.description.is_empty() => &entry.description,
        _ => &tool.description,
    };
    let schema = entry.filter(|_| tool.inputs.is_empty()).and_then(|it| it.input_schema.clone());
    let parameters = schema.unwrap_or_else(|| build_object_schema(&tool.inputs));
    ToolSpec { name, description: description.clone(), parameters }
}
