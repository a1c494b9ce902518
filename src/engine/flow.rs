//! Executes one flow, node by node.

use serde_json::Value;

use super::checkpoint::{CheckpointFrame, ExecutionResult, Resume, checkpoint_mismatch_error};
use super::context::{FlowOutput, FlowStart, NodeContext, NodeResult, Scope};
use super::inputs::InputOverlay;
use super::node::{self, AttemptOutcome};
use super::state::{NodeOutputs, State};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::event::NodeEvent;
use crate::base::json::Object;
use crate::base::limit::Limit;
use crate::base::setting::Setting;
use crate::base::text;
use crate::definition::spec::{Flow, NEXT_BRANCH, Node, NodeKind};

pub struct FlowExecution<'f> {
    flow: &'f Flow,
    /// The index of the node to execute next.
    node_index: usize,
    /// The number of that node's next attempt, from 1.
    pub attempt: u64,
    pub state: State,
    pub outputs: NodeOutputs<'f>,
    /// Whether `outputs` keeps whole outputs, which the checkpoint of a top flow lists.
    keeps_output_json: bool,
}

/// The implementation of [`Scope::run_flow`]. A suspension gets the flow's position as a frame.
pub fn run_subflow(scope: Scope<'_>, flow: &Flow, start: FlowStart) -> ExecutionResult<FlowOutput> {
    let (mut execution, resume) = match start {
        FlowStart::Input(input) => (FlowExecution::new(flow, input, false), None),
        FlowStart::Checkpoint(mut position, resume) => {
            let mut execution = FlowExecution::new(flow, position.take_object("carried"), false);
            let attempt = position.take_value("attempt").as_u64().unwrap_or(1);
            let node_outputs = position.take_object("nodeOutputs");
            execution.restore_position(&position.take_string("node"), attempt, node_outputs)?;
            (execution, Some(*resume))
        }
    };
    let result = execution.run_to_end(scope, resume, &mut |_| Ok(()));
    result.map_err(|interrupt| {
        interrupt.push_frame(|| {
            CheckpointFrame::default()
                .with_field("node", execution.get_current_node().name.as_str())
                .with_field("carried", execution.state.into_values())
                .with_field("nodeOutputs", execution.outputs.into_json())
                .with_field("attempt", execution.attempt)
        })
    })
}

impl<'f> FlowExecution<'f> {
    pub fn new(flow: &'f Flow, state: Object, keeps_output_json: bool) -> Self {
        let (state, outputs) = (state.into(), NodeOutputs::new(flow));
        Self { flow, node_index: flow.start, attempt: 1, state, outputs, keeps_output_json }
    }

    /// Moves to the position stored in a checkpoint. Fails if the flow has no node `node_name`.
    pub fn restore_position(
        &mut self,
        node_name: &str,
        attempt: u64,
        node_outputs: Object,
    ) -> Result<()> {
        let find_node = |name: &str| self.flow.nodes.iter().position(|node| node.name == name);
        self.node_index = find_node(node_name).ok_or_else(|| {
            checkpoint_mismatch_error(&format!("the flow has no node named {node_name:?}"))
        })?;
        self.attempt = attempt;
        for (name, output) in node_outputs {
            if let (Some(index), Value::Object(output)) = (find_node(&name), output) {
                self.outputs.record_output(index, &output.into(), self.keeps_output_json);
            }
        }
        Ok(())
    }

    pub fn get_current_node(&self) -> &'f Node {
        &self.flow.nodes[self.node_index]
    }

    /// Executes nodes until an EndNode completes, and calls `after_node` after every other node.
    /// After an interrupt, `self` is positioned before the interrupted node.
    pub fn run_to_end(
        &mut self,
        scope: Scope<'_>,
        mut resume: Option<Resume>,
        after_node: &mut dyn FnMut(&Self) -> Result<()>,
    ) -> ExecutionResult<FlowOutput> {
        let default_limit = Limit::Max((5 * self.flow.nodes.len() as u64).max(50));
        let limit = scope.engine.limits.max_iterations.unwrap_or(default_limit);
        let (mut iteration_count, mut has_completed_node) = (0, false);
        resume.take_if(|resume| resume.is_at_failure());
        loop {
            let node = self.get_current_node();
            iteration_count += 1;
            if !limit.allows(iteration_count) {
                return Err(iteration_limit_error(limit, node).into());
            }
            scope.cancel.check()?;
            // An answer to a node's before-hook also applies to the retries of that node.
            let hook_answer = resume.as_ref().filter(|it| it.is_before_node_hook()).cloned();
            let outcome = self.run_attempt(scope, resume.take());
            let outcome = outcome.map_err(|interrupt| {
                let interrupt = interrupt.map_error(&|error| add_node_context(scope, node, error));
                let has_advanced = scope.saves_failure_position && has_completed_node;
                if has_advanced { interrupt.save_position() } else { interrupt }
            })?;
            let AttemptOutcome::Completed(result) = outcome else {
                (self.attempt, resume) = (self.attempt.saturating_add(1), hook_answer);
                continue;
            };
            if let NodeKind::End { branch } = &node.kind {
                return Ok(FlowOutput { outputs: self.collect_outputs(), branch: branch.clone() });
            }
            (self.node_index, self.attempt) = (select_next_node(node, &result)?, 1);
            has_completed_node = true;
            after_node(self)?;
        }
    }

    /// Runs one attempt of the current node, and moves its output into the state.
    fn run_attempt(
        &mut self,
        scope: Scope<'_>,
        resume: Option<Resume>,
    ) -> ExecutionResult<AttemptOutcome> {
        let (node, attempt) = (self.get_current_node(), self.attempt);
        let context = NodeContext { scope, flow: self.flow, node, state: &self.state };
        context.emit_event(NodeEvent::Start { attempt, state: context.view() });

        let overlay = InputOverlay::apply(&mut self.state, self.flow, node, &mut self.outputs);
        let context = NodeContext { scope, flow: self.flow, node, state: &self.state };
        let outcome = node::run_attempt(context, overlay.branch_key_source, attempt, resume);
        if !matches!(outcome, Ok(AttemptOutcome::Completed(NodeResult { output: None, .. }))) {
            overlay.revert(&mut self.state, &mut self.outputs);
        }
        let AttemptOutcome::Completed(mut result) = outcome? else {
            return Ok(AttemptOutcome::Retry);
        };

        let own_output = result.output.take().map(State::from);
        let output = own_output.as_ref().unwrap_or(&self.state);
        let context = NodeContext { scope, flow: self.flow, node, state: output };
        context.emit_event(NodeEvent::Complete { attempt, output: output.values() });
        let is_end = matches!(node.kind, NodeKind::End { .. });
        if !is_end {
            self.outputs.record_output(self.node_index, output, self.keeps_output_json);
        }
        match own_output {
            Some(output) if is_end => self.state = output,
            Some(output) => self.state.merge_output(output),
            None => {}
        }
        Ok(AttemptOutcome::Completed(result))
    }

    /// Returns each flow output from the current EndNode if that declares it, else its default.
    fn collect_outputs(&self) -> Object {
        let (end_node, mut outputs) = (self.get_current_node(), Object::new());
        for output in &self.flow.outputs {
            let is_declared = end_node.inputs.iter().any(|input| input.title == output.title);
            let value = self.state.values().get(&output.title).filter(|_| is_declared);
            if let Some(value) = value.or(output.get_default()) {
                outputs.insert(output.title.clone(), value.clone());
            }
        }
        outputs
    }
}

/// Returns the target of the edge for the selected branch, or else of the first unlabelled edge.
fn select_next_node(node: &Node, result: &NodeResult) -> Result<usize> {
    let edges = &node.outgoing_edges;
    let find_edge = |branch: &Option<String>| edges.iter().find(|edge| edge.branch == *branch);
    let edge = find_edge(&result.branch).or_else(|| find_edge(&None));
    edge.map(|edge| edge.target).ok_or_else(|| {
        let (name, branch) = (&node.name, result.branch.as_deref().unwrap_or(NEXT_BRANCH));
        let cause = match &result.replaced_by {
            Some(middleware) => {
                format!("was replaced by the middleware {middleware}, so it selects")
            }
            None => "selected".into(),
        };
        let branches = text::format_quoted_list(edges.iter().filter_map(|it| it.branch.as_ref()));
        Error::new(format!("node {name:?} {cause} the branch {branch:?}, which has no edge"))
            .with_hint(format!("add a ControlFlowEdge with that from_branch; there are {branches}"))
    })
}

fn iteration_limit_error(limit: Limit<u64>, next_node: &Node) -> Error {
    let (setting, name) = (Setting::MaxIterations, &next_node.name);
    Error::new(format!("the flow exceeded {setting} {limit} before node {name:?}"))
        .with_hint("look for an infinite loop, or raise the limit")
}

fn add_node_context(scope: Scope<'_>, node: &Node, error: Error) -> Error {
    let subject = format!("node {:?}", node.name);
    // `with_context` skips fatal errors, but a timeout should name the node that it interrupted.
    if error.kind() == ErrorKind::Cancelled && scope.cancel.check_cancelled().is_ok() {
        return Error::with_kind(ErrorKind::Cancelled, format!("{subject}: {error}"));
    }
    error.with_context(subject)
}
