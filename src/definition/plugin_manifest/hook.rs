//! The hooks at which middleware is called (`seams` in a manifest), and the actions of each.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    Node,
    NodeError,
    ModelCall,
    ToolCall,
    AgentRound,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HookPhase {
    Before,
    After,
}

impl Hook {
    pub const ALL: [Self; 5] =
        [Self::Node, Self::NodeError, Self::ModelCall, Self::ToolCall, Self::AgentRound];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Node => "node",
            Self::NodeError => "nodeError",
            Self::ModelCall => "modelCall",
            Self::ToolCall => "toolCall",
            Self::AgentRound => "agentRound",
        }
    }

    /// Returns the actions that a verdict may have in `phase`: none if the hook lacks that phase.
    pub fn get_allowed_actions(self, phase: HookPhase) -> &'static [&'static str] {
        match (phase, self) {
            (HookPhase::Before, Self::Node | Self::ToolCall) => {
                &["proceed", "modify", "replace", "reject", "suspend"]
            }
            (HookPhase::Before, Self::NodeError) => &[],
            (HookPhase::Before, Self::ModelCall) => &["proceed", "modify", "replace", "reject"],
            (HookPhase::Before, Self::AgentRound) => &["proceed", "reject"],
            (HookPhase::After, Self::Node | Self::ToolCall) => &["pass", "replace", "fail"],
            (HookPhase::After, Self::NodeError | Self::ModelCall) => {
                &["pass", "replace", "retry", "fail"]
            }
            (HookPhase::After, Self::AgentRound) => &["pass", "fail"],
        }
    }
}

impl HookPhase {
    pub const ALL: [Self; 2] = [Self::Before, Self::After];

    /// Returns the phase's name in a manifest, which is also the method that heddle calls.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Before => "before",
            Self::After => "after",
        }
    }
}
