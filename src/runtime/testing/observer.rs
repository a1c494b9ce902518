//! Collects what a test case can assert on from the events of its run.

use std::time::Instant;

use serde_json::Value;

use crate::base::event::{Event, NodeEvent, NodeRef};

#[derive(Default)]
pub struct RunObserver {
    /// The tool calls with their node paths. `None` marks the start of a parallel node.
    calls: Vec<(Vec<Value>, Option<String>)>,
    pub first_call_error: Option<String>,
    pub token_count: u64,
    /// When the run started, after it had waited for a thread.
    pub start_time: Option<Instant>,
}

impl RunObserver {
    pub fn observe_event(&mut self, event: Event<'_>) {
        match event {
            Event::FlowStart => self.start_time = Some(Instant::now()),
            Event::TokenUsage { input_tokens, output_tokens } => {
                self.token_count = input_tokens.saturating_add(output_tokens);
            }
            Event::Node(
                node,
                NodeEvent::ToolCall { tool, .. } | NodeEvent::DirectToolCall(tool),
            ) => {
                self.insert_call(node, Some(tool.into()));
            }
            Event::Node(node, NodeEvent::Start { .. })
                if node.type_name.starts_with("Parallel") =>
            {
                self.insert_call(node, None);
            }
            Event::Node(_, NodeEvent::ToolResult { result: Err(error), .. }) => {
                self.first_call_error.get_or_insert_with(|| error.to_string());
            }
            _ => {}
        }
    }

    /// Inserts a call before those of parallel executions with a higher index, so that the order
    /// does not depend on timing.
    fn insert_call(&mut self, node: NodeRef<'_>, tool_name: Option<String>) {
        let has_higher_index = |path: &[Value]| {
            let difference = path.iter().zip(node.path).find(|(other, own)| other != own);
            let indices = difference.and_then(|(other, own)| other.as_u64().zip(own.as_u64()));
            indices.is_some_and(|(other_index, own_index)| other_index > own_index)
        };
        let later_count =
            self.calls.iter().rev().take_while(|(path, _)| has_higher_index(path)).count();
        self.calls.insert(self.calls.len() - later_count, (node.path.to_vec(), tool_name));
    }

    pub fn list_tool_calls(&self) -> Vec<String> {
        self.calls.iter().filter_map(|(_, tool_name)| tool_name.clone()).collect()
    }
}
