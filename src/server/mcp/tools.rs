//! An agent as an MCP tool: its name, its schemas and its result.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::base::json::Object;
use crate::base::redact;
use crate::engine::build_object_schema;
use crate::server::ServedAgent;
use crate::service::mcp::{add_name_hash, to_model_name};

const MAX_NAME_LENGTH: usize = 128;

/// Returns the tool name of `agent`: its own name if MCP allows that, and otherwise a sanitized one
/// that none of `agents` has.
pub fn get_tool_name(agent: &ServedAgent, agents: &[Arc<ServedAgent>]) -> String {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte);
    if (1..=MAX_NAME_LENGTH).contains(&agent.name.len()) && agent.name.bytes().all(is_allowed) {
        return agent.name.clone();
    }
    let name = to_model_name(&agent.name);
    match agents.iter().filter(|other| to_model_name(&other.name) == name).count() {
        0 | 1 => name,
        _ => add_name_hash(&name, &agent.name),
    }
}

/// Returns the entries of `tools/list`.
pub fn describe_tools(agents: &[Arc<ServedAgent>]) -> Vec<Value> {
    let describe_tool = |agent: &Arc<ServedAgent>| {
        let (plan, flow) = (agent.bundle.plan(), agent.bundle.flow());
        let description = match plan.summary.as_deref().unwrap_or(&flow.description) {
            "" => format!("Runs the agent {}.", agent.name),
            description => description.into(),
        };
        let mut tool = json!({
            "name": get_tool_name(agent, agents),
            "description": description,
            "inputSchema": build_input_schema(agent),
        });
        if !flow.outputs.is_empty() {
            // Clients validate results, and a branch of the flow may omit an output.
            let properties = build_object_schema(&flow.outputs)["properties"].take();
            tool["outputSchema"] = json!({"type": "object", "properties": properties});
        }
        tool
    };
    agents.iter().map(describe_tool).collect()
}

/// Returns the schema of the flow's inputs, whose recorded values are defaults unless they are
/// sample data.
fn build_input_schema(agent: &ServedAgent) -> Value {
    let bundle = &agent.bundle;
    let mut schema = build_object_schema(bundle.flow().inputs());
    if bundle.flow().inputs().is_empty() && !bundle.validated_plan().dependencies.models.is_empty()
    {
        // A model gets its request from the input of a chat.
        for key in bundle.build_chat_input("", &Object::new()).keys() {
            schema["properties"][key] = json!({"type": "string", "description": "The request"});
        }
    }
    let recorded_inputs = bundle.plan().input.iter().flatten();
    for (key, value) in recorded_inputs.filter(|(key, _)| !bundle.plan().samples.contains(key)) {
        if let Some(Value::Object(property)) = schema["properties"].get_mut(key) {
            property.insert("default".into(), value.clone());
        }
        if let Value::Array(required) = &mut schema["required"] {
            required.retain(|name| name != key);
        }
    }
    schema
}

/// Returns the result of a run whose final state is `output`. Its text is the JSON of the flow's
/// declared outputs, or `answer` if there are none. `warning` follows that.
pub fn build_run_result(
    agent: &ServedAgent,
    mut output: Object,
    answer: String,
    warning: Option<String>,
) -> Value {
    let declared = &agent.bundle.flow().outputs;
    output.retain(|key, _| declared.is_empty() || declared.iter().any(|it| it.title == *key));
    let mut structured = Value::from(output);
    redact::mask_json(&mut structured);
    let text = if declared.is_empty() { answer } else { structured.to_string() };
    let content: Value = [text].into_iter().chain(warning).map(build_text_block).collect();
    let mut result = json!({"content": content});
    result["structuredContent"] = structured;
    result
}

pub fn build_error_result(message: String) -> Value {
    json!({"content": [build_text_block(message)], "isError": true})
}

fn build_text_block(text: String) -> Value {
    json!({"type": "text", "text": text})
}
