//! Reads a flow's nodes and edges, before the graph is validated.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::class::ExpectedClass;
use super::field::Field;
use super::graph::{ControlEdge, DataEdge, NodeReference, Port, RawFlow};
use super::reader::{RawComponent, Reader};
use super::{Flow, NEXT_BRANCH, Node, NodeKind, Property};
use crate::format::document::DocumentNode;

/// Maps components to list indices. Two components are equal if they share a document node or an id.
#[derive(Default)]
pub struct ComponentIndex<'a> {
    by_node: HashMap<DocumentNode<'a>, usize>,
    by_id: HashMap<&'a str, usize>,
}

impl<'a> ComponentIndex<'a> {
    pub fn find_index(&self, component: RawComponent<'a>) -> Option<usize> {
        self.by_node.get(&component.node).or_else(|| self.by_id.get(component.id?)).copied()
    }

    pub fn insert(&mut self, component: RawComponent<'a>, index: usize) {
        self.by_node.insert(component.node, index);
        self.by_id.extend(component.id.map(|id| (id, index)));
    }
}

impl<'a> Reader<'a> {
    pub fn read_flow(&mut self, component: RawComponent<'a>) -> Option<Arc<Flow>> {
        self.read_cached(component, Self::parse_flow)
    }

    pub fn read_subflow(&mut self, field: Field<'a>) -> Option<Arc<Flow>> {
        self.read_component(field, ExpectedClass::FLOW)
            .and_then(|component| self.read_flow(component))
    }

    fn parse_flow(&mut self, component: RawComponent<'a>) -> Option<Flow> {
        let description = self.read_description(component);
        let inputs = self.read_declared_properties(component, "inputs").unwrap_or_default();
        let outputs = self.read_declared_properties(component, "outputs");
        let mut node_indices = ComponentIndex::default();
        let nodes = self.read_nodes(component, &mut node_indices);
        let start = self.read_node_reference(component, "start_node", &node_indices);
        let control_edges = self.require_field(component, "control_flow_connections");
        let control_edges =
            control_edges.map(|list| self.read_entries(list)).into_iter().flatten().flatten();
        let control_edges =
            control_edges.filter_map(|edge| self.read_control_edge(edge, &node_indices)).collect();
        let data_edges = self.read_list_field(component, "data_flow_connections").into_iter();
        let data_edges: Vec<_> =
            data_edges.filter_map(|edge| self.read_data_edge(edge, &node_indices)).collect();
        let has_data_edges = !data_edges.is_empty();

        let (node_components, nodes) = nodes?.into_iter().unzip();
        let raw_flow =
            RawFlow { component, node_components, start: start?, control_edges, data_edges };
        let (mut nodes, start) = self.build_graph(&raw_flow, nodes)?;
        make_names_unique(&mut nodes);
        // The StartNode defines the inputs, but the flow may also declare their defaults.
        self.inherit_defaults(component, &inputs, &mut nodes[start].inputs);
        let outputs = outputs.unwrap_or_else(|| find_common_outputs(&nodes));
        self.charge_copies(&outputs, 1, component.node)?;
        Some(Flow { name: component.to_name(), description, nodes, start, outputs, has_data_edges })
    }

    fn read_nodes(
        &mut self,
        flow: RawComponent<'a>,
        node_indices: &mut ComponentIndex<'a>,
    ) -> Option<Vec<(RawComponent<'a>, Node)>> {
        let list = self.require_field(flow, "nodes")?;
        let mut nodes = Vec::new();
        for entry in self.read_entries(list) {
            match entry.and_then(|entry| self.read_component(entry, ExpectedClass::NODE)) {
                Some(component) if node_indices.find_index(component).is_some() => {}
                Some(component) => {
                    node_indices.insert(component, nodes.len());
                    nodes.push(self.read_node(component).map(|node| (component, node)));
                }
                None => nodes.push(None),
            }
        }
        nodes.into_iter().collect()
    }

    fn read_node_reference(
        &mut self,
        component: RawComponent<'a>,
        name: &'a str,
        nodes: &ComponentIndex<'a>,
    ) -> Option<NodeReference<'a>> {
        let field = self.require_field(component, name)?;
        if let Some(index) = nodes.by_node.get(&field.node) {
            return Some(NodeReference { unresolved: field.unresolved, node: Ok(*index) });
        }
        let node = self.read_component(field, ExpectedClass::NODE)?;
        Some(NodeReference {
            unresolved: field.unresolved,
            node: nodes.find_index(node).ok_or(node.label),
        })
    }

    fn read_control_edge(
        &mut self,
        entry: Field<'a>,
        nodes: &ComponentIndex<'a>,
    ) -> Option<ControlEdge<'a>> {
        let component = self.read_component(entry, ExpectedClass::CONTROL_EDGE)?;
        let [from, to] = ["from_node", "to_node"]
            .map(|endpoint| self.read_node_reference(component, endpoint, nodes));
        let branch = self
            .get_field(component, "from_branch")
            .and_then(|field| self.read_located_string(field));
        let branch = branch.filter(|(branch, _)| *branch != NEXT_BRANCH);
        Some(ControlEdge { label: component.label, from: from?, to: to?, branch })
    }

    fn read_data_edge(
        &mut self,
        entry: Field<'a>,
        nodes: &ComponentIndex<'a>,
    ) -> Option<DataEdge<'a>> {
        let component = self.read_component(entry, ExpectedClass::DATA_EDGE)?;
        let endpoints =
            [["source_node", "source_output"], ["destination_node", "destination_input"]];
        let [from, to] = endpoints.map(|[node, title]| {
            let node_reference = self.read_node_reference(component, node, nodes);
            let (title, unresolved) = self
                .require_field(component, title)
                .and_then(|field| self.read_located_string(field))?;
            Some(Port { node_reference: node_reference?, title, unresolved })
        });
        Some(DataEdge { component, from: from?, to: to? })
    }

    fn read_located_string(&mut self, field: Field<'a>) -> Option<(&'a str, DocumentNode<'a>)> {
        Some((self.read_string(field)?, field.unresolved))
    }
}

/// Renames the later of nodes that share a name to `NAME#2`, `NAME#3` and so on.
pub fn make_names_unique(nodes: &mut [Node]) {
    let declared_names: HashSet<String> = nodes.iter().map(|node| node.name.clone()).collect();
    if declared_names.len() == nodes.len() {
        return;
    }
    let mut counts = HashMap::new();
    for node in nodes {
        let name = node.name.clone();
        let count = counts.entry(name.clone()).or_insert(0_usize);
        *count += 1;
        while *count > 1 && declared_names.contains(&node.name) {
            node.name = format!("{name}#{count}");
            *count += usize::from(declared_names.contains(&node.name));
        }
    }
}

/// Returns the outputs that every EndNode declares.
fn find_common_outputs(nodes: &[Node]) -> Vec<Property> {
    let mut end_nodes = nodes.iter().filter(|node| matches!(node.kind, NodeKind::End { .. }));
    let mut common = end_nodes.next().map_or_default(|first| first.inputs.clone());
    for end_node in end_nodes {
        let titles: HashSet<_> = end_node.inputs.iter().map(|input| &input.title).collect();
        common.retain(|output| titles.contains(&output.title));
    }
    common
}
