//! Renders a flow as a Mermaid flowchart.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use crate::definition::spec::{Actor, Flow, Node, NodeKind, Team};

/// A nested component that is rendered as a subgraph.
#[derive(Clone, Copy)]
enum Subgraph<'a> {
    Flow(&'a Flow),
    Team(&'a Team),
}

#[derive(Default)]
struct Chart<'a> {
    lines: Vec<String>,
    /// Dotted edges to subgraphs. Emitted last, because Mermaid positions a node at its first mention.
    links: Vec<String>,
    /// The id of each subgraph, keyed by the address of its component.
    subgraph_ids: HashMap<*const (), usize>,
    pending_subgraphs: VecDeque<(usize, Subgraph<'a>)>,
}

/// Returns the flowchart source. Each subflow and team is rendered once, however many nodes refer
/// to it, so the output size is linear in the size of the spec.
pub fn render_mermaid(flow: &Flow) -> String {
    let mut chart = Chart { lines: vec!["flowchart TD".into()], ..Chart::default() };
    chart.render_flow(flow, "n", "  ");
    while let Some((subgraph_id, subgraph)) = chart.pending_subgraphs.pop_front() {
        let name = match subgraph {
            Subgraph::Flow(flow) => &flow.name,
            Subgraph::Team(team) => &team.name,
        };
        chart.lines.push(format!("  subgraph s{subgraph_id}[{}]", quote_label(name)));
        let prefix = format!("s{subgraph_id}n");
        match subgraph {
            Subgraph::Flow(flow) => chart.render_flow(flow, &prefix, "    "),
            Subgraph::Team(team) => chart.render_team(team, &prefix),
        }
        chart.lines.push("  end".into());
    }
    chart.lines.append(&mut chart.links);
    chart.lines.join("\n")
}

impl<'a> Chart<'a> {
    fn render_flow(&mut self, flow: &'a Flow, prefix: &str, indent: &str) {
        for (index, node) in flow.nodes.iter().enumerate() {
            let id = format!("{prefix}{index}");
            self.lines.push(format!("{indent}{id}{}", format_node_shape(node)));
            match &node.kind {
                NodeKind::Flow(flow) | NodeKind::Catch(flow) | NodeKind::Map { flow, .. } => {
                    self.link_flow(&id, flow);
                }
                NodeKind::Parallel(flows) => {
                    flows.iter().for_each(|flow| self.link_flow(&id, flow))
                }
                NodeKind::Agent(actor) => self.link_actor(&id, actor),
                _ => {}
            }
        }
        for (index, node) in flow.nodes.iter().enumerate() {
            for exit in &node.outgoing_edges {
                let label = exit.branch.as_ref().map(|branch| format!("|{}|", quote_label(branch)));
                let (label, to) = (label.unwrap_or_default(), exit.target);
                self.lines.push(format!("{indent}{prefix}{index} -->{label} {prefix}{to}"));
            }
        }
    }

    fn render_team(&mut self, team: &'a Team, prefix: &str) {
        for (index, member) in team.members.iter().enumerate() {
            let id = format!("{prefix}{index}");
            self.lines.push(format!("    {id}[{}]", quote_label(member.actor.name())));
            self.link_actor(&id, &member.actor);
        }
        for (index, member) in team.members.iter().enumerate() {
            let edges =
                member.recipients.iter().map(|to| format!("    {prefix}{index} --> {prefix}{to}"));
            self.lines.extend(edges);
        }
    }

    fn link_actor(&mut self, from: &str, actor: &'a Actor) {
        match actor {
            Actor::Agent(_) => {}
            Actor::Flow(flow) => self.link_flow(from, flow),
            Actor::Team(team) => {
                self.link_subgraph(from, Arc::as_ptr(team).cast(), Subgraph::Team(team))
            }
        }
    }

    fn link_flow(&mut self, from: &str, flow: &'a Arc<Flow>) {
        self.link_subgraph(from, Arc::as_ptr(flow).cast(), Subgraph::Flow(flow));
    }

    fn link_subgraph(&mut self, from: &str, address: *const (), subgraph: Subgraph<'a>) {
        let next_id = self.subgraph_ids.len() + 1;
        let subgraph_id = *self.subgraph_ids.entry(address).or_insert(next_id);
        if subgraph_id == next_id {
            self.pending_subgraphs.push_back((subgraph_id, subgraph));
        }
        self.links.push(format!("  {from} -.-> s{subgraph_id}"));
    }
}

fn format_node_shape(node: &Node) -> String {
    let label = format!("\"{}<br>{}\"", escape_label(&node.name), node.type_name);
    match node.kind {
        NodeKind::Start | NodeKind::End { .. } => format!("([{}])", quote_label(&node.name)),
        NodeKind::Branching { .. } => format!("{{{}}}", quote_label(&node.name)),
        NodeKind::Flow(_) | NodeKind::Catch(_) | NodeKind::Map { .. } | NodeKind::Parallel(_) => {
            format!("[[{label}]]")
        }
        _ => format!("[{label}]"),
    }
}

fn quote_label(name: &str) -> String {
    format!("\"{}\"", escape_label(name))
}

/// Encodes special characters as entities, because Mermaid interprets HTML and Markdown in labels.
fn escape_label(name: &str) -> String {
    if name.trim().is_empty() {
        // An empty label is a syntax error.
        return "#32;".into();
    }
    let mut label = String::new();
    for c in name.chars() {
        match c {
            _ if c.is_control() => label.push(' '),
            _ if c.is_alphanumeric() || " -_.,?!'/".contains(c) => label.push(c),
            _ => label += &format!("#{};", u32::from(c)),
        }
    }
    label
}
