//! Selects the `content` of a completion, and the deltas that are certain to be part of it.

use serde_json::Value;

use crate::base::event::{Event, NodeEvent};
use crate::base::json::Object;
use crate::base::redact;
use crate::definition::spec::{Actor, Flow, Node, NodeKind};
use crate::engine::is_free_text;
use crate::runtime::OpenedBundle;
use crate::server::masking::StreamMasker;
use crate::server::{ApiError, ApiResult};
use crate::service::session;

const RESULT_KEY: &str = "result";
const LLM_TEXT_KEY: &str = "generated_text";

pub struct AnswerTracker<'a> {
    flow: &'a Flow,
    /// False if the response is buffered, or middleware could replace a model's text.
    can_stream: bool,
    /// Whether the current node of the top flow is producing the answer.
    is_answer_node: bool,
    /// The deltas of that node.
    received_text: String,
    /// The number of bytes of `received_text` that have been passed to `masker`.
    released_length: usize,
    masker: StreamMasker,
    last_message: Option<String>,
}

impl<'a> AnswerTracker<'a> {
    pub fn new(bundle: &'a OpenedBundle, is_streamed: bool) -> Self {
        Self {
            flow: bundle.flow(),
            can_stream: is_streamed && bundle.validated_plan().middleware.is_empty(),
            is_answer_node: false,
            received_text: String::new(),
            released_length: 0,
            masker: StreamMasker::default(),
            last_message: None,
        }
    }

    /// Returns the masked content that can be sent because of `event`, which is usually none.
    pub fn process_event(&mut self, event: Event<'_>) -> String {
        match event {
            Event::Node(_, NodeEvent::Message(content)) => self.last_message = Some(content.into()),
            Event::Node(node, NodeEvent::Start { state, .. })
                if self.can_stream && node.path.is_empty() =>
            {
                let index = self.flow.nodes.iter().position(|it| it.name == node.name);
                self.is_answer_node =
                    index.is_some_and(|index| produces_answer(self.flow, index, state));
            }
            Event::Node(_, NodeEvent::Delta(delta)) if self.is_answer_node => {
                self.received_text += delta;
                // If the text is a JSON object, its "result" field replaces it.
                if self.received_text.trim_start().starts_with(|c| c != '{') {
                    let start =
                        std::mem::replace(&mut self.released_length, self.received_text.len());
                    return self.masker.push_chunk(&self.received_text[start..]);
                }
            }
            _ => {}
        }
        String::new()
    }

    /// Returns the masked content that has not been sent yet, for the run's final `output`. Fails
    /// if the answer does not start with what has been sent.
    pub fn finish(&mut self, output: &Object) -> ApiResult<String> {
        let get_text = |key| output.get(key).and_then(Value::as_str);
        let text = get_text(RESULT_KEY).or_else(|| get_text(find_answer_key(self.flow)?));
        let fallback =
            || self.last_message.take().unwrap_or_else(|| session::format_answer(output));
        let answer = text.map_or_else(fallback, String::from);
        let released_text = &self.received_text[..self.released_length];
        let remainder = match answer.strip_prefix(released_text) {
            Some(_) if released_text.is_empty() => return Ok(redact::mask_secrets(&answer).into()),
            Some(remainder) => remainder,
            None if answer.trim() == released_text.trim() => "",
            None => {
                let message = "the final answer differs from the streamed text; request no stream";
                return Err(ApiError::new(500, "RunError", message));
            }
        };
        Ok(self.masker.push_chunk(remainder) + &self.masker.finish())
    }
}

/// Returns the key of the answer in an output without `result`: that of the flow's only output,
/// or that of the text of the LlmNodes that end a flow without outputs.
fn find_answer_key(flow: &Flow) -> Option<&str> {
    let mut final_nodes =
        flow.nodes.iter().filter(|node| list_successors(flow, node).any(is_end_node));
    match &flow.outputs[..] {
        [output] => Some(&output.title),
        [] if final_nodes.all(|node| matches!(node.kind, NodeKind::Llm { .. })) => {
            Some(LLM_TEXT_KEY)
        }
        _ => None,
    }
}

/// Returns whether the node at `index`, which starts with `state`, makes one model call whose
/// text becomes the answer. No tool call, repair, transform or other node can follow that call.
fn produces_answer(flow: &Flow, index: usize, state: &Object) -> bool {
    let node = &flow.nodes[index];
    let (answer_key, text_key) = match &node.kind {
        NodeKind::Agent(Actor::Agent(agent))
            if agent.tools.is_empty()
                && agent.toolboxes.is_empty()
                && agent.transforms.is_empty()
                && is_free_text(&agent.outputs) =>
        {
            (RESULT_KEY, RESULT_KEY)
        }
        NodeKind::Llm { .. } if !state.contains_key(RESULT_KEY) && is_free_text(&node.outputs) => {
            let Some(answer_key) = find_answer_key(flow) else { return false };
            (answer_key, LLM_TEXT_KEY)
        }
        _ => return false,
    };
    let is_node_output =
        answer_key == text_key || node.outputs.iter().any(|it| it.title == answer_key);
    list_successors(flow, node).all(|end| {
        let mut edges = end.incoming_data_edges.iter();
        let answer_edge =
            edges.rfind(|edge| [RESULT_KEY, answer_key].contains(&&*end.inputs[edge.input].title));
        is_end_node(end) && answer_edge.map_or(is_node_output, |edge| edge.source == index)
    })
}

fn list_successors<'a>(flow: &'a Flow, node: &'a Node) -> impl Iterator<Item = &'a Node> {
    node.outgoing_edges.iter().map(|edge| &flow.nodes[edge.target])
}

fn is_end_node(node: &Node) -> bool {
    matches!(node.kind, NodeKind::End { .. })
}
