//! The services, limits and inputs that are available to an executing node.

use std::path::Path;
use std::sync::Mutex;

use serde_json::Value;

use super::checkpoint::{CheckpointFrame, ExecutionResult, Interrupt, Resume};
use super::conversation::Conversation;
use super::input_request::InputHandler;
use super::state::State;
use super::summary_cache::SummaryCache;
use super::thread_budget::ThreadBudget;
use super::tool_call_summary::ToolCallSummary;
use crate::base::cancel::CancellationToken;
use crate::base::error::{Error, Result};
use crate::base::event::{Event, EventSink, NodeEvent, NodeRef, SpanAttributes};
use crate::base::json::Object;
use crate::base::limit::Limit;
use crate::base::setting::Setting;
use crate::base::text;
use crate::definition::spec::{CHAT_HISTORY_KEY, Flow, Node, Property, RESERVED_KEYS};
use crate::definition::validate::ValidatedPlan;
use crate::format::template;
use crate::platform::sandbox::Sandbox;
use crate::service::local_service::LocalServices;
use crate::service::mcp::McpServers;
use crate::service::middleware::MiddlewareChain;
use crate::service::model::ModelClient;
use crate::service::plugin::PluginProcesses;
use crate::service::workspace::WorkspaceFactory;

/// A flow, and the services that one run of it uses.
#[derive(Clone, Copy)]
pub struct Engine<'a> {
    pub plan: &'a ValidatedPlan,
    pub flow: &'a Flow,
    pub limits: &'a Limits,
    /// Whether to request streamed replies from models.
    pub stream: bool,
    pub sandbox: Option<&'a Sandbox>,
    pub workspaces: &'a WorkspaceFactory,
    pub models: &'a ModelClient,
    pub plugins: &'a PluginProcesses,
    pub middleware: &'a MiddlewareChain,
    pub mcp_servers: &'a McpServers,
    pub local_services: &'a LocalServices,
    pub threads: &'a ThreadBudget,
    pub input_handler: InputHandler<'a>,
    pub events: EventSink<'a>,
}

#[derive(Clone, Debug)]
pub struct Limits {
    /// Node executions per execution of a flow. `None` selects 5 per node, and at least 50.
    pub max_iterations: Option<Limit<u64>>,
    pub max_tool_rounds: Limit<u64>,
    /// In seconds, for the session lock and the run together.
    pub timeout: Limit<f64>,
    /// In seconds, for one tool call or HTTP request.
    pub tool_timeout: Limit<f64>,
    /// The size of the [`ThreadBudget`].
    pub max_parallel: usize,
    pub max_node_attempts: u64,
    /// A longer result of an agent's tool call is shortened for the model.
    pub max_tool_result_bytes: Limit<u64>,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_iterations: None,
            max_tool_rounds: Limit::Max(10),
            timeout: Limit::Unlimited,
            tool_timeout: Limit::Max(30.0),
            max_parallel: 16,
            max_node_attempts: 3,
            max_tool_result_bytes: Limit::Max(64 << 10),
        }
    }
}

/// What the execution of a flow inherits from the enclosing nodes.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub engine: &'a Engine<'a>,
    pub run_id: &'a str,
    pub cancel: &'a CancellationToken,
    /// The names of the enclosing nodes, with an index after each map or parallel node.
    pub path: &'a [Value],
    /// The session's earlier turns, which are not in the state of a subflow.
    pub history: Option<&'a Value>,
    pub conversation: &'a Conversation<'a>,
    /// The tool calls of the innermost enclosing node attempt.
    pub tool_calls: &'a Mutex<ToolCallSummary>,
    pub summaries: &'a Mutex<SummaryCache>,
    /// Where the workspaces of suspended nodes are saved. `None` if the run cannot suspend.
    pub workspaces_directory: Option<&'a Path>,
    /// Whether a failure must record its position, because resuming from the session's checkpoint
    /// would repeat an approved call. False wherever a catch node or a hook can handle the failure.
    pub saves_failure_position: bool,
    /// Executes a subflow. A pointer, because `flow.rs` imports the nodes that call it.
    pub run_flow: fn(Scope<'_>, &Flow, FlowStart) -> ExecutionResult<FlowOutput>,
}

pub enum FlowStart {
    Input(Object),
    /// The position of the flow, and the `Resume` for its suspended node.
    Checkpoint(CheckpointFrame, Box<Resume>),
}

/// The result of a flow that has reached an EndNode.
pub struct FlowOutput {
    /// The flow's declared outputs.
    pub outputs: Object,
    /// The `branch_name` of the EndNode.
    pub branch: String,
}

/// The result of one attempt of a node.
pub struct NodeResult {
    /// `None` if the output is the node's view.
    pub output: Option<Object>,
    /// `None` selects the branch `next`.
    pub branch: Option<String>,
    /// The middleware that supplied `output`.
    pub replaced_by: Option<String>,
}

impl NodeResult {
    pub fn new(output: Option<Object>, branch: Option<String>) -> Self {
        Self { output, branch, replaced_by: None }
    }
}

impl From<Object> for NodeResult {
    fn from(output: Object) -> Self {
        Self::new(Some(output), None)
    }
}

/// One execution of one node.
#[derive(Clone, Copy)]
pub struct NodeContext<'a> {
    pub scope: Scope<'a>,
    /// The flow that contains `node`.
    pub flow: &'a Flow,
    pub node: &'a Node,
    /// The flow's state with this node's inputs applied.
    pub state: &'a State,
}

impl<'a> NodeContext<'a> {
    pub fn engine(&self) -> &'a Engine<'a> {
        self.scope.engine
    }

    /// The values of `state`.
    pub fn view(&self) -> &'a Object {
        self.state.values()
    }

    pub fn get_node_ref(&self) -> NodeRef<'a> {
        NodeRef { path: self.scope.path, name: &self.node.name, type_name: &self.node.type_name }
    }

    pub fn emit_event(&self, event: NodeEvent<'_>) {
        (self.engine().events)(Event::Node(self.get_node_ref(), event));
    }

    /// Ends the span that this thread started last. A suspension is not an error.
    pub fn end_span(
        &self,
        interrupt: Option<&Interrupt>,
        build_attributes: &dyn Fn(bool) -> Value,
    ) {
        let error = interrupt.and_then(Interrupt::get_error);
        self.emit_event(NodeEvent::SpanEnd(error, SpanAttributes(build_attributes)));
    }

    pub fn emit_warning(&self, message: &str) {
        self.emit_event(NodeEvent::Warning(message));
    }

    pub fn get_history(&self) -> Option<&'a Value> {
        self.view().get(CHAT_HISTORY_KEY).or(self.scope.history)
    }

    /// Fills `template` from the view, or else from the defaults of `inputs`. Fails if a
    /// placeholder names an input of the top flow that has no value.
    pub fn fill_template(&self, template: &str, inputs: &[Property]) -> Result<String> {
        let flow = self.engine().flow;
        let start_node = &flow.nodes[flow.start];
        template::fill_template(template, |key| {
            let get_default = || inputs.iter().find(|input| input.title == key)?.get_default();
            let mut flow_inputs = start_node.inputs.iter().chain(&start_node.outputs);
            match self.view().get(key).or_else(get_default) {
                Some(value) => Ok(Some(template::render_value(value).into_owned())),
                None if flow_inputs.any(|it| it.title == key) => Err(self.missing_input_error(key)),
                None => Ok(None),
            }
        })
    }

    /// Returns the value of `input` in the view, or else its default.
    pub fn get_input(&self, input: &'a Property) -> Option<&'a Value> {
        self.view().get(&input.title).or(input.get_default())
    }

    /// Returns the values of `inputs`. Fails if one has neither a value nor a default.
    pub fn collect_inputs(&self, inputs: &[Property]) -> Result<Object> {
        let mut values = Object::new();
        for input in inputs {
            let value = self.get_input(input).ok_or_else(|| self.missing_input_error(&input.title));
            values.insert(input.title.clone(), value?.clone());
        }
        Ok(values)
    }

    pub fn missing_input_error(&self, title: &str) -> Error {
        let keys = self.view().keys().filter(|key| !RESERVED_KEYS.contains(&key.as_str()));
        let keys = text::format_quoted_list(keys.take(40));
        Error::new(format!("the input {title:?} has no value (given: {keys})")).with_hint(format!(
            "pass it with {} {title}=... or connect it with a data edge",
            Setting::Set
        ))
    }
}

/// Returns a copy of `object` without the reserved keys.
pub fn without_reserved_keys(object: &Object) -> Object {
    let entries = object.iter().filter(|(key, _)| !RESERVED_KEYS.contains(&key.as_str()));
    entries.map(|(key, value)| (key.clone(), value.clone())).collect()
}
