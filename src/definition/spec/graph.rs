//! Validates a flow's graph, and attaches the control and data edges to their nodes.

use std::collections::{HashMap, HashSet};

use super::budget::MAX_ERRORS;
use super::diagnostics::{ComponentLabel, quote_names};
use super::reader::{RawComponent, Reader};
use super::{
    CAUGHT_BRANCH, DEFAULT_BRANCH, Flow, IncomingDataEdge, NEXT_BRANCH, Node, NodeKind,
    OutgoingEdge, Property,
};
use crate::base::error::Error;
use crate::base::sort;
use crate::format::document::DocumentNode;
use crate::format::schema;

/// A flow whose graph has not been validated.
pub struct RawFlow<'a> {
    pub component: RawComponent<'a>,
    /// The component of each node.
    pub node_components: Vec<RawComponent<'a>>,
    pub start: NodeReference<'a>,
    pub control_edges: Vec<ControlEdge<'a>>,
    pub data_edges: Vec<DataEdge<'a>>,
}

#[derive(Clone, Copy)]
pub struct NodeReference<'a> {
    pub unresolved: DocumentNode<'a>,
    /// The node's index, or the label of a node that is missing from the flow's `nodes`.
    pub node: Result<usize, ComponentLabel<'a>>,
}

pub struct ControlEdge<'a> {
    pub label: ComponentLabel<'a>,
    pub from: NodeReference<'a>,
    pub to: NodeReference<'a>,
    pub branch: Option<(&'a str, DocumentNode<'a>)>,
}

pub struct DataEdge<'a> {
    pub component: RawComponent<'a>,
    pub from: Port<'a>,
    pub to: Port<'a>,
}

/// One endpoint of a data edge.
pub struct Port<'a> {
    pub node_reference: NodeReference<'a>,
    pub title: &'a str,
    pub unresolved: DocumentNode<'a>,
}

struct GraphBuilder<'w, 'a> {
    reader: &'w mut Reader<'a>,
    flow: &'w RawFlow<'a>,
    nodes: &'w [Node],
}

impl<'a> Reader<'a> {
    /// Returns `nodes` with their edges, and the index of the StartNode. Records errors in `graph_errors`.
    pub fn build_graph(
        &mut self,
        flow: &RawFlow<'a>,
        mut nodes: Vec<Node>,
    ) -> Option<(Vec<Node>, usize)> {
        let mut builder = GraphBuilder { reader: self, flow, nodes: &nodes };
        builder.check_names();
        let start = builder.find_start_node();
        let outgoing_edges = builder.build_outgoing_edges();
        let incoming_data_edges = builder.build_incoming_data_edges();
        if let Some(start) = start {
            builder.check_reachability(start, &outgoing_edges);
        }
        for (node, (outgoing_edges, incoming_data_edges)) in
            nodes.iter_mut().zip(outgoing_edges.into_iter().zip(incoming_data_edges))
        {
            (node.outgoing_edges, node.incoming_data_edges) = (outgoing_edges, incoming_data_edges);
        }
        Some((nodes, start?))
    }
}

impl<'w, 'a> GraphBuilder<'w, 'a> {
    fn report_error(&mut self, error: Error, hint: impl Into<String>) {
        self.reader.report_graph_error(error.with_hint(hint));
    }

    fn get_node_label(&self, node: usize) -> ComponentLabel<'a> {
        self.flow.node_components[node].label
    }

    fn check_names(&mut self) {
        if self.flow.component.label.name.is_empty() {
            self.report_error(
                self.flow.component.node.new_error("the flow's \"name\" is empty"),
                "set a non-empty name",
            );
        }
        let mut seen = HashSet::new();
        for component in &self.flow.node_components {
            if self.reader.is_stopped() {
                return;
            }
            if !seen.insert((component.label.type_name, component.label.name)) {
                let error =
                    component.new_error(format_args!("is in {} twice", self.flow.component.label));
                self.report_error(error, "rename one; if they are one node, give both the same id");
            }
        }
    }

    /// Returns the index of the node that `reference` identifies. Reports an error if it is not listed.
    fn resolve_node(
        &mut self,
        reference: NodeReference<'a>,
        referrer: ComponentLabel<'a>,
    ) -> Option<usize> {
        if let Err(node) = reference.node {
            let flow = self.flow.component.label;
            let error = format!("{referrer} names {node}, which is not in \"nodes\" of {flow}");
            let hint = "list it there, and refer to it by \"$component_ref\" or with the same id";
            self.report_error(reference.unresolved.new_error(error), hint);
        }
        reference.node.ok()
    }

    fn find_start_node(&mut self) -> Option<usize> {
        let RawFlow { component: flow, node_components, start: reference, .. } = self.flow;
        let nodes = self.nodes;
        let is_start = |node: &usize| matches!(nodes[*node].kind, NodeKind::Start);
        let declared_start = self.resolve_node(*reference, flow.label);
        if let Some(other) = declared_start.filter(|node| !is_start(node)) {
            let error =
                format!("\"start_node\" of {} is {}", flow.label, self.get_node_label(other));
            self.report_error(
                reference.unresolved.new_error(error),
                "it must be the flow's StartNode",
            );
        }
        let start = declared_start.filter(is_start).or_else(|| (0..nodes.len()).find(is_start))?;
        for other in
            (0..nodes.len()).filter(|node| is_start(node) && *node != start).take(MAX_ERRORS)
        {
            let error =
                node_components[other].new_error(format_args!("is the second in {}", flow.label));
            self.report_error(error, "a flow has exactly one StartNode");
        }
        Some(start)
    }

    fn build_outgoing_edges(&mut self) -> Vec<Vec<OutgoingEdge>> {
        let mut outgoing_edges: Vec<Vec<OutgoingEdge>> =
            self.nodes.iter().map(|_| Vec::new()).collect();
        let mut labels = vec![Vec::new(); outgoing_edges.len()];
        for edge in &self.flow.control_edges {
            if self.reader.is_stopped() {
                break;
            }
            let [from, to] = [edge.from, edge.to].map(|end| self.resolve_node(end, edge.label));
            let (Some(from), Some(to)) = (from, to) else { continue };
            self.check_edge_endpoints(edge, from, to, outgoing_edges[from].len());
            labels[from].extend(edge.branch);
            outgoing_edges[from].push(OutgoingEdge {
                branch: edge.branch.map(|(branch, _)| branch.into()),
                target: to,
            });
        }
        for (node, labels) in labels.iter().enumerate() {
            if self.reader.is_stopped() {
                break;
            }
            self.check_branch_labels(node, labels);
            self.check_mapping(node, &outgoing_edges[node]);
        }
        outgoing_edges
    }

    fn check_edge_endpoints(
        &mut self,
        edge: &ControlEdge<'a>,
        from: usize,
        to: usize,
        previous_edge_count: usize,
    ) {
        let (source, target) = (self.get_node_label(from), self.get_node_label(to));
        let error = |endpoint: NodeReference<'a>| {
            endpoint.unresolved.new_error(format!("{} leads from {source} to {target}", edge.label))
        };
        match self.nodes[from].kind {
            NodeKind::End { .. } => {
                self.report_error(error(edge.from), "no edge may leave an EndNode")
            }
            NodeKind::Start if previous_edge_count > 0 => {
                let hint =
                    "a StartNode has one outgoing edge; follow it with a BranchingNode to choose";
                self.report_error(error(edge.from), hint);
            }
            _ => {}
        }
        if matches!(self.nodes[to].kind, NodeKind::Start) {
            self.report_error(
                error(edge.to),
                "no edge may enter a StartNode; connect the edge to the node after it",
            );
        }
    }

    /// Reports each of `labels` that is not a branch of `node`.
    fn check_branch_labels(&mut self, node: usize, labels: &[(&'a str, DocumentNode<'a>)]) {
        let Some((_, first)) = labels.first() else { return };
        let kind = &self.nodes[node].kind;
        if let NodeKind::Flow(flow) | NodeKind::Catch(flow) = kind
            && self.reader.charge_steps(flow.nodes.len(), *first).is_none()
        {
            return;
        }
        let mut branches = list_branches(kind);
        let sort_steps = branches.iter().map(|branch| 40 + branch.len()).sum();
        if self.reader.charge_steps(sort_steps, *first).is_none() {
            return;
        }
        sort::sort_items(&mut branches);
        branches.dedup();
        for (branch, unresolved) in labels {
            if branches.binary_search(branch).is_err() && !self.reader.is_stopped() {
                let error = format!("{} has no branch {unresolved}", self.get_node_label(node));
                let hint = format!("its branches: {}", quote_names(branches.iter()));
                self.report_error(unresolved.new_error(error), hint);
            }
        }
    }

    fn check_mapping(&mut self, node: usize, outgoing_edges: &[OutgoingEdge]) {
        let NodeKind::Branching { mapping } = &self.nodes[node].kind else { return };
        let labels: Option<HashSet<_>> =
            outgoing_edges.iter().map(|edge| edge.branch.as_ref()).collect();
        // An unlabelled edge handles every branch that has no labelled edge.
        let Some(labels) = labels else { return };
        for (_, branch) in
            mapping.iter().filter(|(_, branch)| !labels.contains(branch)).take(MAX_ERRORS)
        {
            let branch = quote_names([branch]);
            let error = self.flow.node_components[node]
                .new_error(format_args!("has no edge for its branch {branch}"));
            self.report_error(
                error,
                format!("add a ControlFlowEdge whose \"from_branch\" is {branch}"),
            );
        }
    }

    fn check_reachability(&mut self, start: usize, outgoing_edges: &[Vec<OutgoingEdge>]) {
        let mut reached = vec![false; outgoing_edges.len()];
        let mut pending = vec![start];
        while let Some(node) = pending.pop() {
            if !std::mem::replace(&mut reached[node], true) {
                pending.extend(outgoing_edges[node].iter().map(|edge| edge.target));
            }
        }
        let mut reaches_end = false;
        for (node, component) in self.flow.node_components.iter().enumerate() {
            if self.reader.is_stopped() {
                return;
            }
            let is_end = matches!(self.nodes[node].kind, NodeKind::End { .. });
            reaches_end |= is_end && reached[node];
            if !reached[node] {
                let error = component
                    .new_error(format_args!("is unreachable from {}", self.get_node_label(start)));
                self.report_error(error, "add a ControlFlowEdge that leads to it, or remove it");
            }
            if !is_end && outgoing_edges[node].is_empty() {
                let hint = "add a ControlFlowEdge from it; only an EndNode has none";
                self.report_error(component.new_error("has no outgoing edge"), hint);
            }
        }
        if !reaches_end {
            self.report_error(
                self.flow.component.new_error("reaches no EndNode"),
                "add one, with an edge to it",
            );
        }
    }

    fn build_incoming_data_edges(&mut self) -> Vec<Vec<IncomingDataEdge>> {
        let nodes = self.nodes;
        let mut incoming_data_edges: Vec<Vec<IncomingDataEdge>> =
            nodes.iter().map(|_| Vec::new()).collect();
        if self.flow.data_edges.is_empty() {
            return incoming_data_edges;
        }
        let outputs = PropertyIndex::new("output", nodes, |node| &node.outputs);
        let inputs = PropertyIndex::new("input", nodes, |node| &node.inputs);
        for edge in &self.flow.data_edges {
            if self.reader.is_stopped() {
                break;
            }
            let from = self.resolve_port(&edge.from, edge.component.label, &outputs);
            let to = self.resolve_port(&edge.to, edge.component.label, &inputs);
            if let (Some((source, output)), Some((target, input))) = (from, to) {
                let endpoints = [&nodes[source].outputs[output], &nodes[target].inputs[input]];
                self.check_types(edge.component, [source, target], endpoints);
                incoming_data_edges[target].push(IncomingDataEdge { source, output, input });
            }
        }
        incoming_data_edges
    }

    /// Returns the node index and the property index of `port`. Reports an error if either is unknown.
    fn resolve_port(
        &mut self,
        port: &Port<'a>,
        edge: ComponentLabel<'a>,
        property_index: &PropertyIndex<'_>,
    ) -> Option<(usize, usize)> {
        let node = self.resolve_node(port.node_reference, edge)?;
        let property = property_index.indices.get(&(node, port.title));
        if property.is_none() {
            let titles = (property_index.get_properties)(&self.nodes[node])
                .iter()
                .map(|property| &property.title);
            let hint = format!("its {}s: {}", property_index.direction, quote_names(titles));
            let error = format!(
                "{} has no {} {}",
                self.get_node_label(node),
                property_index.direction,
                quote_names([port.title])
            );
            self.report_error(port.unresolved.new_error(error), hint);
        }
        property.map(|index| (node, *index))
    }

    fn check_types(
        &mut self,
        edge: RawComponent<'a>,
        nodes: [usize; 2],
        [from, to]: [&Property; 2],
    ) {
        let is_compatible =
            schema::is_compatible(&from.schema, &to.schema, &mut self.reader.budget.steps);
        if self.reader.charge_steps(1, edge.node).is_some() && !is_compatible {
            let [from, to] = [(from, nodes[0]), (to, nodes[1])].map(|(property, node)| {
                let (title, kind) = (&property.title, schema::describe_type(&property.schema));
                format!("{} of {} ({kind})", quote_names([title]), self.get_node_label(node))
            });
            let error = edge
                .node
                .new_error(format!("the output {from} is incompatible with the input {to}"));
            self.report_error(error, "declare the same type at both ends");
        }
    }
}

/// Maps a node index and a title to the index of that input or output.
struct PropertyIndex<'n> {
    direction: &'static str,
    get_properties: fn(&Node) -> &[Property],
    indices: HashMap<(usize, &'n str), usize>,
}

impl<'n> PropertyIndex<'n> {
    fn new(
        direction: &'static str,
        nodes: &'n [Node],
        get_properties: fn(&Node) -> &[Property],
    ) -> Self {
        let mut indices = HashMap::new();
        for (node, properties) in nodes.iter().map(get_properties).enumerate() {
            for (index, property) in properties.iter().enumerate() {
                indices.entry((node, property.title.as_str())).or_insert(index);
            }
        }
        Self { direction, get_properties, indices }
    }
}

/// Returns the branches that a node can select.
fn list_branches(kind: &NodeKind) -> Vec<&str> {
    fn list_end_branches(flow: &Flow) -> impl Iterator<Item = &str> {
        flow.nodes.iter().filter_map(|node| match &node.kind {
            NodeKind::End { branch } => Some(branch.as_str()),
            _ => None,
        })
    }
    match kind {
        NodeKind::Branching { mapping } => {
            mapping.iter().map(|(_, branch)| branch.as_str()).chain([DEFAULT_BRANCH]).collect()
        }
        NodeKind::Flow(flow) => list_end_branches(flow).collect(),
        NodeKind::Catch(flow) => list_end_branches(flow).chain([CAUGHT_BRANCH]).collect(),
        NodeKind::Plugin { branches, .. } => {
            branches.iter().map(String::as_str).chain([NEXT_BRANCH]).collect()
        }
        _ => vec![NEXT_BRANCH],
    }
}
