//! Validated flows, nodes, agents and tools, in the form that the engine executes.

use std::sync::Arc;

use serde_json::Value;

use super::{LlmConfig, RequestTemplate, Transport};
use crate::base::json::Object;

/// The state key that holds a session's earlier turns.
pub const CHAT_HISTORY_KEY: &str = "_chat_history";
/// State keys that no node may declare and no model may set.
pub const RESERVED_KEYS: [&str; 2] = [CHAT_HISTORY_KEY, "_resume"];

/// The branch that a node selects unless its type defines others.
pub const NEXT_BRANCH: &str = "next";
/// The branch that a BranchingNode takes for a key that it does not map.
pub const DEFAULT_BRANCH: &str = "default";
/// The branch that a CatchExceptionNode takes after a failure, and the output that describes it.
pub const CAUGHT_BRANCH: &str = "caught_exception_branch";
pub const CAUGHT_INFO_OUTPUT: &str = "caught_exception_info";

/// An input or an output.
#[derive(Clone, Debug)]
pub struct Property {
    pub title: String,
    /// The declared JSON Schema, without its `title`.
    pub schema: Value,
}

impl Property {
    /// Returns the `default` value. Any default, including null, makes the property optional.
    pub fn get_default(&self) -> Option<&Value> {
        self.schema.get("default")
    }
}

#[derive(Debug)]
pub struct Flow {
    pub name: String,
    pub description: String,
    pub nodes: Vec<Node>,
    /// The StartNode's index in `nodes`.
    pub start: usize,
    /// The declared outputs, or else the outputs common to all EndNodes.
    pub outputs: Vec<Property>,
    pub has_data_edges: bool,
}

impl Flow {
    pub fn inputs(&self) -> &[Property] {
        &self.nodes[self.start].inputs
    }
}

#[derive(Debug)]
pub struct Node {
    /// Unique in its flow: the later of two nodes with one name is `NAME#2`.
    pub name: String,
    pub type_name: String,
    /// The declared inputs, or else those derived from the node's type.
    pub inputs: Vec<Property>,
    pub outputs: Vec<Property>,
    /// Whether `outputs` were declared.
    pub declares_outputs: bool,
    /// The control edges that leave this node, in document order.
    pub outgoing_edges: Vec<OutgoingEdge>,
    /// The data edges that enter this node, in document order.
    pub incoming_data_edges: Vec<IncomingDataEdge>,
    pub kind: NodeKind,
}

#[derive(Debug)]
pub struct OutgoingEdge {
    /// `None` for an unlabelled edge and for `next`.
    pub branch: Option<String>,
    /// An index into the flow's `nodes`.
    pub target: usize,
}

#[derive(Debug)]
pub struct IncomingDataEdge {
    /// An index into the flow's `nodes`.
    pub source: usize,
    /// An index into the source's `outputs`.
    pub output: usize,
    /// An index into this node's `inputs`.
    pub input: usize,
}

#[derive(Debug)]
pub enum NodeKind {
    Start,
    End {
        branch: String,
    },
    Llm {
        model: Arc<LlmConfig>,
        prompt: String,
    },
    Tool(Arc<Tool>),
    Agent(Actor),
    Branching {
        mapping: Vec<(String, String)>,
    },
    Flow(Arc<Flow>),
    Catch(Arc<Flow>),
    /// `reducers` names each subflow output that is collected.
    Map {
        flow: Arc<Flow>,
        reducers: Vec<(String, Reducer)>,
        parallel: bool,
    },
    Parallel(Vec<Arc<Flow>>),
    Api(Box<RequestTemplate>),
    InputMessage {
        message: Option<String>,
    },
    OutputMessage {
        message: String,
    },
    Plugin {
        component: PluginComponent,
        branches: Vec<String>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reducer {
    Append,
    Sum,
    Average,
    Max,
    Min,
}

/// A component that can be the agent of an AgentNode or a member of a team.
#[derive(Clone, Debug)]
pub enum Actor {
    /// An Agent, or a SpecializedAgent with its parameters applied.
    Agent(Arc<Agent>),
    Team(Arc<Team>),
    Flow(Arc<Flow>),
}

impl Actor {
    pub fn name(&self) -> &str {
        match self {
            Actor::Agent(agent) => &agent.name,
            Actor::Team(team) => &team.name,
            Actor::Flow(flow) => &flow.name,
        }
    }

    pub fn description(&self) -> &str {
        match self {
            Actor::Agent(agent) => &agent.description,
            Actor::Team(team) => &team.description,
            Actor::Flow(flow) => &flow.description,
        }
    }

    pub fn inputs(&self) -> &[Property] {
        match self {
            Actor::Agent(agent) => &agent.inputs,
            Actor::Team(team) => &team.inputs,
            Actor::Flow(flow) => flow.inputs(),
        }
    }

    pub fn outputs(&self) -> &[Property] {
        match self {
            Actor::Agent(agent) => &agent.outputs,
            Actor::Team(team) => &team.outputs,
            Actor::Flow(flow) => &flow.outputs,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Agent {
    pub name: String,
    pub description: String,
    pub model: Arc<LlmConfig>,
    pub prompt: String,
    pub inputs: Vec<Property>,
    pub outputs: Vec<Property>,
    pub tools: Vec<Arc<Tool>>,
    pub toolboxes: Vec<Arc<Toolbox>>,
    pub transforms: Vec<PluginComponent>,
    pub summarizers: Vec<Arc<super::Summarizer>>,
    pub human_in_the_loop: bool,
}

/// A Swarm or a ManagerWorkers.
#[derive(Debug)]
pub struct Team {
    pub name: String,
    pub description: String,
    /// The declared inputs, or else those of the first member.
    pub inputs: Vec<Property>,
    pub outputs: Vec<Property>,
    /// The manager or first agent comes first.
    pub members: Vec<TeamMember>,
    /// Whether members with recipients get `send_message`.
    pub can_send_messages: bool,
    /// Whether the active agent gets `handoff_conversation`.
    pub can_hand_off: bool,
}

#[derive(Debug)]
pub struct TeamMember {
    pub actor: Actor,
    /// Indices into the team's `members`. Only an agent has any.
    pub recipients: Vec<usize>,
}

#[derive(Debug)]
pub struct Tool {
    pub name: String,
    pub description: String,
    pub inputs: Vec<Property>,
    pub outputs: Vec<Property>,
    pub requires_confirmation: bool,
    /// `None` for an MCPTool without `metadata.read_only`, whose server has to be asked.
    pub is_read_only: Option<bool>,
    pub kind: ToolKind,
}

#[derive(Debug)]
pub enum ToolKind {
    /// An executable or a plugin's tool. `lookup_name` is its name, or a BuiltinTool's `tool_type`.
    Server {
        lookup_name: String,
    },
    Remote(Box<RequestTemplate>),
    Mcp(Arc<Transport>),
    Client,
}

#[derive(Debug)]
pub struct Toolbox {
    pub name: String,
    pub transport: Arc<Transport>,
    pub requires_confirmation: bool,
    /// `None` selects every tool of the server.
    pub filter: Option<Vec<ToolFilter>>,
}

#[derive(Debug)]
pub struct ToolFilter {
    pub name: String,
    pub description: Option<String>,
    pub inputs: Vec<Property>,
    pub requires_confirmation: bool,
}

/// A component whose type a plugin provides.
#[derive(Clone, Debug)]
pub struct PluginComponent {
    pub type_name: String,
    pub name: String,
    /// The component as the plugin receives it.
    pub serialized: Object,
    /// The component's `llm_config`, used for `callModel` requests.
    pub model: Option<Arc<LlmConfig>>,
}
