//! Resolves a node's inputs by temporarily setting edge values and defaults in the state.

use super::state::{CachedValue, NodeOutputs, State};
use crate::definition::spec::{Flow, IncomingDataEdge, Node, NodeKind};
use crate::format::schema;

/// How the first input of a BranchingNode is supplied.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BranchKeySource {
    State,
    DataEdge,
    /// The source of the data edge completed without a value, so one in the state is outdated.
    EmptyDataEdge,
}

/// The changes that turn the state into a node's view. Nothing else in the state is copied.
pub struct InputOverlay<'f> {
    changes: Vec<StateChange<'f>>,
    pub branch_key_source: BranchKeySource,
}

struct StateChange<'f> {
    title: &'f str,
    previous: Option<CachedValue>,
    /// The edge that the new value was moved from, and must be moved back to.
    borrowed_from: Option<&'f IncomingDataEdge>,
}

impl<'f> InputOverlay<'f> {
    /// Sets the inputs of `node` in `state`. The caller must [`revert`](Self::revert) the overlay,
    /// unless the node's type outputs its view.
    pub fn apply(
        state: &mut State,
        flow: &Flow,
        node: &'f Node,
        outputs: &mut NodeOutputs<'_>,
    ) -> Self {
        let mut overlay = Self { changes: Vec::new(), branch_key_source: BranchKeySource::State };
        let edges = select_edges(node, outputs);
        let is_branching = matches!(node.kind, NodeKind::Branching { .. });
        let outputs_view = is_branching || matches!(node.kind, NodeKind::End { .. });
        for (index, edge) in edges.iter().enumerate() {
            let Some(edge) = *edge else { continue };
            let (from, to) = (&flow.nodes[edge.source].outputs[edge.output], &node.inputs[index]);
            let mut later_edges = edges[index + 1..].iter().flatten();
            let is_movable = !outputs_view
                && schema::is_subtype(&from.schema, &to.schema)
                && !later_edges.any(|it| (it.source, it.output) == (edge.source, edge.output));
            let stored = outputs.get_edge_value(edge);
            let entry = if is_movable {
                stored.take()
            } else {
                let value = stored.as_ref().map(|entry| entry.value.clone());
                value.map(|value| schema::convert_value(value, &from.schema, &to.schema).into())
            };
            overlay.set_input(state, &to.title, entry, is_movable.then_some(edge));
        }

        let mut has_key_source_run = false;
        for edge in node.incoming_data_edges.iter().filter(|edge| is_branching && edge.input == 0) {
            overlay.branch_key_source = BranchKeySource::DataEdge;
            has_key_source_run |= outputs.get_sequence_number(edge.source) > 0;
        }
        for (index, input) in node.inputs.iter().enumerate().filter(|(i, _)| edges[*i].is_none()) {
            let (title, is_outdated) = (input.title.as_str(), index == 0 && has_key_source_run);
            // An output of this title that has no edge to this node is deliberately unconnected.
            let is_unconnected = || flow.has_data_edges && outputs.has_completed_producer(title);
            match input.get_default() {
                Some(default)
                    if is_outdated || !state.values().contains_key(title) || is_unconnected() =>
                {
                    overlay.set_input(state, title, Some(default.clone().into()), None);
                }
                None if is_outdated => overlay.branch_key_source = BranchKeySource::EmptyDataEdge,
                _ => {}
            }
        }
        overlay
    }

    fn set_input(
        &mut self,
        state: &mut State,
        title: &'f str,
        entry: Option<CachedValue>,
        borrowed_from: Option<&'f IncomingDataEdge>,
    ) {
        let previous = state.replace_entry(title, entry);
        self.changes.push(StateChange { title, previous, borrowed_from });
    }

    /// Restores `state` and `outputs` to what they were before [`Self::apply`].
    pub fn revert(self, state: &mut State, outputs: &mut NodeOutputs<'_>) {
        for StateChange { title, previous, borrowed_from } in self.changes.into_iter().rev() {
            let entry = state.replace_entry(title, previous);
            if let Some(edge) = borrowed_from {
                *outputs.get_edge_value(edge) = entry;
            }
        }
    }
}

/// Returns, for each input of `node`, the edge with a value whose source completed last.
fn select_edges<'f>(
    node: &'f Node,
    outputs: &mut NodeOutputs<'_>,
) -> Vec<Option<&'f IncomingDataEdge>> {
    let mut selected: Vec<Option<&IncomingDataEdge>> = vec![None; node.inputs.len()];
    for edge in &node.incoming_data_edges {
        let latest = selected[edge.input].map_or(0, |it| outputs.get_sequence_number(it.source));
        if outputs.get_sequence_number(edge.source) >= latest
            && outputs.get_edge_value(edge).is_some()
        {
            selected[edge.input] = Some(edge);
        }
    }
    selected
}
