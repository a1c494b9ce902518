//! Reads a node, and derives the inputs and outputs that it does not declare.

use serde_json::json;

use super::class::ExpectedClass;
use super::reader::{RawComponent, Reader};
use super::{NEXT_BRANCH, Node, NodeKind, Property};
use crate::definition::plugin_manifest::ComponentKind;

/// The memory of a node and its part of the graph, excluding text and declared properties.
const NODE_BYTES: usize = 800;

/// A component's inputs and outputs. Each is `None` until it is declared or derived.
pub struct Signature {
    pub inputs: Option<Vec<Property>>,
    pub outputs: Option<Vec<Property>>,
}

impl Node {
    /// Creates a node without edges.
    pub(super) fn new(name: &str, type_name: &str, signature: Signature, kind: NodeKind) -> Self {
        Self {
            name: name.into(),
            type_name: type_name.into(),
            inputs: signature.inputs.unwrap_or_default(),
            outputs: signature.outputs.unwrap_or_default(),
            declares_outputs: false,
            outgoing_edges: Vec::new(),
            incoming_data_edges: Vec::new(),
            kind,
        }
    }
}

impl<'a> Reader<'a> {
    /// Reads a node. Nodes are not cached across flows, because each one stores its flow's edges.
    pub fn read_node(&mut self, component: RawComponent<'a>) -> Option<Node> {
        self.charge_memory(NODE_BYTES, component.node)?;
        self.read_nested(component.unresolved, component.node, |reader| {
            let mut signature = reader.read_signature(component);
            let declares_outputs = signature.outputs.as_ref().is_some_and(|list| !list.is_empty());
            let kind = reader.read_node_kind(component, &mut signature)?;
            let node = Node::new(component.label.name, component.label.type_name, signature, kind);
            Some(Node { declares_outputs, ..node })
        })
    }

    pub fn read_signature(&mut self, component: RawComponent<'a>) -> Signature {
        Signature {
            inputs: self.read_declared_properties(component, "inputs"),
            outputs: self.read_declared_properties(component, "outputs"),
        }
    }

    /// Copies the inputs and outputs in `from` into the parts of `signature` that are undeclared.
    pub fn inherit_signature(
        &mut self,
        component: RawComponent<'a>,
        signature: &mut Signature,
        from: [&[Property]; 2],
    ) {
        signature.inputs.get_or_insert_with(|| self.copy_properties(component, from[0]));
        signature.outputs.get_or_insert_with(|| self.copy_properties(component, from[1]));
    }

    fn read_node_kind(
        &mut self,
        component: RawComponent<'a>,
        signature: &mut Signature,
    ) -> Option<NodeKind> {
        match component.label.type_name {
            "StartNode" => {
                self.mirror_signature(component, signature);
                Some(NodeKind::Start)
            }
            "EndNode" => {
                self.mirror_signature(component, signature);
                Some(NodeKind::End {
                    branch: self
                        .read_string_field(component, "branch_name")
                        .unwrap_or(NEXT_BRANCH.into()),
                })
            }
            "LlmNode" => self.read_llm_node(component, signature),
            "ToolNode" => {
                let tool =
                    self.require_field(component, "tool").and_then(|tool| self.read_tool(tool))?;
                self.inherit_signature(component, signature, [&tool.inputs, &tool.outputs]);
                Some(NodeKind::Tool(tool))
            }
            "AgentNode" => {
                let agent = self.require_field(component, "agent")?;
                let actor = self
                    .read_component(agent, ExpectedClass::ACTOR)
                    .and_then(|agent| self.read_actor(agent))?;
                self.inherit_signature(component, signature, [actor.inputs(), actor.outputs()]);
                Some(NodeKind::Agent(actor))
            }
            "BranchingNode" => {
                signature
                    .inputs
                    .get_or_insert_with(|| vec![Property::new_string("branching_mapping_key")]);
                let mapping = self.require_field(component, "mapping");
                Some(NodeKind::Branching { mapping: self.read_string_pairs(mapping) })
            }
            "ApiNode" => {
                signature.outputs.get_or_insert_with(|| vec![Property::new("response", json!({}))]);
                Some(NodeKind::Api(self.read_request(component, &mut signature.inputs)))
            }
            "InputMessageNode" => Some(self.read_input_message_node(component, signature)),
            "OutputMessageNode" => {
                let message = self.require_template_field(component, "message");
                signature
                    .inputs
                    .get_or_insert_with(|| self.derive_placeholder_inputs(component, &[&message]));
                Some(NodeKind::OutputMessage { message })
            }
            "FlowNode" => self.read_flow_node(component, signature).map(NodeKind::Flow),
            "CatchExceptionNode" => self.read_catch_node(component, signature),
            "MapNode" => self.read_map_node(component, signature, false),
            "ParallelMapNode" => self.read_map_node(component, signature, true),
            "ParallelFlowNode" => self.read_parallel_node(component, signature),
            _ => self.read_plugin_node(component, signature),
        }
    }

    fn read_llm_node(
        &mut self,
        component: RawComponent<'a>,
        signature: &mut Signature,
    ) -> Option<NodeKind> {
        let prompt = self.require_template_field(component, "prompt_template");
        signature
            .inputs
            .get_or_insert_with(|| self.derive_placeholder_inputs(component, &[&prompt]));
        signature.outputs.get_or_insert_with(|| vec![Property::new_string("generated_text")]);
        let model = self
            .require_field(component, "llm_config")
            .and_then(|config| self.read_llm_config(config))?;
        Some(NodeKind::Llm { model, prompt })
    }

    fn read_input_message_node(
        &mut self,
        component: RawComponent<'a>,
        signature: &mut Signature,
    ) -> NodeKind {
        let message = self.read_template_field(component, "message");
        let template = message.as_deref().unwrap_or_default();
        signature
            .inputs
            .get_or_insert_with(|| self.derive_placeholder_inputs(component, &[template]));
        let outputs = signature.outputs.get_or_insert_default();
        match outputs.len() {
            0 => outputs.push(Property::new_string("user_input")),
            1 => {}
            count => {
                let error = component.new_error(format_args!("declares {count} \"outputs\""));
                self.report_error(
                    error.with_hint("declare at most one output, which receives the text input"),
                );
            }
        }
        NodeKind::InputMessage { message }
    }

    fn read_plugin_node(
        &mut self,
        component: RawComponent<'a>,
        signature: &mut Signature,
    ) -> Option<NodeKind> {
        let declared_branches =
            self.get_field(component, "branches").map(|list| self.read_string_list(list));
        let plugin_component = self.read_plugin_component(component)?;
        let ComponentKind::Node { inputs, outputs, branches } = &component.plugin?.kind else {
            return None;
        };
        // The serialized component contains the same lists, and has been charged for them.
        for (properties, schemas) in
            [(&mut signature.inputs, inputs), (&mut signature.outputs, outputs)]
        {
            properties.get_or_insert_with(|| {
                schemas.iter().cloned().map(Property::from_titled_schema).collect()
            });
        }
        Some(NodeKind::Plugin {
            component: plugin_component,
            branches: declared_branches.unwrap_or_else(|| branches.clone()),
        })
    }

    /// Copies inputs to empty outputs, or the reverse: a StartNode or an EndNode forwards its values.
    fn mirror_signature(&mut self, component: RawComponent<'a>, signature: &mut Signature) {
        let inputs = signature.inputs.get_or_insert_default();
        let outputs = signature.outputs.get_or_insert_default();
        if inputs.is_empty() {
            *inputs = self.copy_properties(component, outputs);
        } else if outputs.is_empty() {
            *outputs = self.copy_properties(component, inputs);
        }
    }
}
