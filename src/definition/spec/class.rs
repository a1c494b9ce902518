//! Classifies each `component_type`. The class determines which fields accept a component.

use crate::definition::plugin_manifest::ComponentKind;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ComponentClass {
    Flow,
    Node,
    ControlEdge,
    DataEdge,
    Agent,
    Specialization,
    Team,
    Tool,
    Toolbox,
    ToolSpec,
    Transport,
    Model,
    GeminiAuth,
    /// A plugin's transform.
    Transform,
    /// One of Agent Spec's summarization transforms.
    Summarizer,
    /// Opaque data that heddle passes to a plugin without interpreting it.
    Data,
    /// A plugin's middleware, encoder or store. These are not valid in a spec.
    RuntimeExtension,
    /// Defined by Agent Spec, but not implemented.
    Unsupported,
}

const TYPES_BY_CLASS: [(ComponentClass, &str); 16] = [
    (ComponentClass::ControlEdge, "ControlFlowEdge"),
    (ComponentClass::DataEdge, "DataFlowEdge"),
    (
        ComponentClass::Node,
        "StartNode EndNode LlmNode ToolNode AgentNode BranchingNode FlowNode CatchExceptionNode \
         MapNode ParallelMapNode ParallelFlowNode ApiNode InputMessageNode OutputMessageNode",
    ),
    (ComponentClass::Tool, "ServerTool BuiltinTool RemoteTool MCPTool ClientTool"),
    (
        ComponentClass::Model,
        "OpenAiConfig OpenAiCompatibleConfig VllmConfig OllamaConfig LlmConfig GeminiConfig \
         OciGenAiConfig DbmsVectorChainLlmConfig",
    ),
    (ComponentClass::Flow, "Flow"),
    (ComponentClass::Agent, "Agent SpecializedAgent"),
    (ComponentClass::Specialization, "AgentSpecializationParameters"),
    (ComponentClass::Team, "Swarm ManagerWorkers"),
    (ComponentClass::Toolbox, "MCPToolBox"),
    (ComponentClass::ToolSpec, "MCPToolSpec"),
    (
        ComponentClass::Transport,
        "StdioTransport StreamableHTTPTransport SSETransport StreamableHTTPmTLSTransport \
         SSEmTLSTransport",
    ),
    (ComponentClass::GeminiAuth, "GeminiAIStudioAuthConfig GeminiVertexAIAuthConfig"),
    (
        ComponentClass::Summarizer,
        "MessageSummarizationTransform ConversationSummarizationTransform",
    ),
    (
        ComponentClass::Data,
        "OciClientConfigWithApiKey OciClientConfigWithInstancePrincipal \
         OciClientConfigWithResourcePrincipal OciClientConfigWithSecurityToken \
         A2AConnectionConfig OAuthClientConfig TlsOracleDatabaseConnectionConfig \
         MTlsOracleDatabaseConnectionConfig TlsPostgresDatabaseConnectionConfig",
    ),
    (ComponentClass::Unsupported, "A2AAgent OciAgent RemoteAgent OAuthConfig"),
];

/// Returns every Agent Spec type name except the datastores, with its class.
pub fn list_known_types() -> impl Iterator<Item = (&'static str, ComponentClass)> {
    TYPES_BY_CLASS.iter().flat_map(|(class, names)| names.split(' ').map(|name| (name, *class)))
}

impl ComponentClass {
    pub fn from_type_name(type_name: &str) -> Option<Self> {
        let class_in_table =
            list_known_types().find(|(name, _)| *name == type_name).map(|(_, class)| class);
        class_in_table.or(type_name.ends_with("Datastore").then_some(Self::Unsupported))
    }

    pub fn from_role(role: &ComponentKind) -> Self {
        match role {
            ComponentKind::Node { .. } => Self::Node,
            ComponentKind::Transform { .. } => Self::Transform,
            ComponentKind::Provider { .. } => Self::Model,
            ComponentKind::Data => Self::Data,
            ComponentKind::Middleware { .. }
            | ComponentKind::Encoder { .. }
            | ComponentKind::Store => Self::RuntimeExtension,
        }
    }
}

/// The classes that a field accepts, preceded by their description for error messages.
#[derive(Clone, Copy)]
pub struct ExpectedClass(pub &'static str, pub &'static [ComponentClass]);

impl ExpectedClass {
    pub const FLOW: Self = Self("a Flow", &[ComponentClass::Flow]);
    pub const NODE: Self = Self("a node", &[ComponentClass::Node]);
    pub const CONTROL_EDGE: Self = Self("a ControlFlowEdge", &[ComponentClass::ControlEdge]);
    pub const DATA_EDGE: Self = Self("a DataFlowEdge", &[ComponentClass::DataEdge]);
    pub const ACTOR: Self = Self(
        "an agent, a team or a Flow",
        &[ComponentClass::Agent, ComponentClass::Team, ComponentClass::Flow],
    );
    pub const AGENT: Self = Self("an Agent", &[ComponentClass::Agent]);
    pub const SPECIALIZATION: Self =
        Self("an AgentSpecializationParameters", &[ComponentClass::Specialization]);
    pub const TOOL: Self = Self("a tool", &[ComponentClass::Tool]);
    pub const TOOLBOX: Self = Self("an MCPToolBox", &[ComponentClass::Toolbox]);
    pub const TOOL_SPEC: Self = Self("a name or an MCPToolSpec", &[ComponentClass::ToolSpec]);
    pub const TRANSPORT: Self = Self("an MCP transport", &[ComponentClass::Transport]);
    pub const MODEL: Self = Self("an LLM config", &[ComponentClass::Model]);
    pub const GEMINI_AUTH: Self = Self("a GeminiAIStudioAuthConfig", &[ComponentClass::GeminiAuth]);
    pub const TRANSFORM: Self =
        Self("a transform", &[ComponentClass::Transform, ComponentClass::Summarizer]);
    pub const ROOT: Self = Self(
        "a Flow, an agent, a team, a node, a tool or an LLM config",
        &[
            ComponentClass::Flow,
            ComponentClass::Agent,
            ComponentClass::Team,
            ComponentClass::Node,
            ComponentClass::Tool,
            ComponentClass::Toolbox,
            ComponentClass::Transport,
            ComponentClass::Model,
        ],
    );
}
