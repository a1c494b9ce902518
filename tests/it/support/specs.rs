//! Builders of Agent Spec components. `.with(json!({..}))` adds any further field.

use serde_json::{Value, json};

pub trait With {
    /// Returns this object with `fields` inserted.
    fn with(self, fields: Value) -> Value;
}

impl With for Value {
    fn with(mut self, fields: Value) -> Value {
        self.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        self
    }
}

/// Properties from `TITLE` (a string), `TITLE:TYPE` and `TITLE:TYPE=JSON` (with a default).
pub fn build_properties(properties: &[&str]) -> Value {
    let property = |declaration: &&str| {
        let (title_and_type, default) = declaration.split_once('=').unzip();
        let title_and_type = title_and_type.unwrap_or(declaration);
        let (title, kind) = title_and_type.split_once(':').unwrap_or((title_and_type, "string"));
        let mut property = json!({"title": title, "type": kind});
        if let Some(default) = default {
            property["default"] = serde_json::from_str(default).unwrap();
        }
        property
    };
    properties.iter().map(property).collect()
}

pub fn build_component(kind: &str, name: &str) -> Value {
    json!({"component_type": kind, "name": name})
}

/// A node, whose name is also its id.
pub fn build_node(kind: &str, name: &str) -> Value {
    build_component(kind, name).with(json!({"id": name}))
}

/// A StartNode named `start`.
pub fn build_start_node(inputs: &[&str]) -> Value {
    build_node("StartNode", "start")
        .with(json!({"inputs": build_properties(inputs), "outputs": build_properties(inputs)}))
}

/// An EndNode named `end`.
pub fn build_end_node(outputs: &[&str]) -> Value {
    build_node("EndNode", "end")
        .with(json!({"inputs": build_properties(outputs), "outputs": build_properties(outputs)}))
}

/// An OpenAiConfig. Point `HEDDLE_MODEL_URL` or `OPENAI_BASE_URL` at a scripted model.
pub fn build_llm_config() -> Value {
    build_component("OpenAiConfig", "llm").with(json!({"model_id": "test-model"}))
}

pub fn build_server_tool(name: &str, inputs: &[&str], outputs: &[&str]) -> Value {
    build_component("ServerTool", name)
        .with(json!({"inputs": build_properties(inputs), "outputs": build_properties(outputs)}))
}

/// A ToolNode that calls the ServerTool of its own name.
pub fn build_tool_node(name: &str) -> Value {
    build_node("ToolNode", name).with(json!({"tool": build_server_tool(name, &[], &[])}))
}

pub fn build_llm_node(name: &str, prompt: &str) -> Value {
    build_node("LlmNode", name)
        .with(json!({"llm_config": build_llm_config(), "prompt_template": prompt}))
}

pub fn build_agent(name: &str, tools: &[Value]) -> Value {
    build_component("Agent", name).with(
        json!({"system_prompt": "You help.", "llm_config": build_llm_config(), "tools": tools}),
    )
}

/// An AgentNode with its agent's name.
pub fn build_agent_node(agent: Value) -> Value {
    build_node("AgentNode", agent["name"].as_str().unwrap()).with(json!({"agent": agent}))
}

/// A flow named `demo` that starts at its first node. An edge is `"FROM TO"`, `"FROM TO BRANCH"`
/// or, for data, `"FROM.OUTPUT TO.INPUT"`.
pub fn build_flow(nodes: impl IntoIterator<Item = Value>, edges: &[&str]) -> Value {
    build_named_flow("demo", nodes, edges)
}

/// Like `build_flow`. Flows with different names can nest, even if their nodes' names are equal.
pub fn build_named_flow(
    name: &str,
    nodes: impl IntoIterator<Item = Value>,
    edges: &[&str],
) -> Value {
    let key = |id: &str| format!("{name}/{id}");
    let build_reference = |id: &str| json!({"$component_ref": key(id)});
    let (mut references, mut definitions) = (Vec::new(), json!({}));
    for node in nodes {
        let id = node["id"].as_str().unwrap().to_owned();
        references.push(build_reference(&id));
        definitions[key(&id)] = node.with(json!({"id": key(&id)}));
    }
    let (mut control, mut data) = (Vec::new(), Vec::new());
    for edge in edges {
        let words: Vec<_> = edge.split(' ').collect();
        match words[0].split_once('.').zip(words[1].split_once('.')) {
            Some(((from, output), (to, input))) => {
                data.push(build_component("DataFlowEdge", edge).with(json!({
                    "source_node": build_reference(from), "source_output": output,
                    "destination_node": build_reference(to), "destination_input": input,
                })));
            }
            None => control.push(build_component("ControlFlowEdge", edge).with(json!({
                "from_node": build_reference(words[0]), "to_node": build_reference(words[1]),
                "from_branch": words.get(2),
            }))),
        }
    }
    build_component("Flow", name).with(json!({
        "start_node": references[0], "nodes": references, "control_flow_connections": control,
        "data_flow_connections": data, "$referenced_components": definitions,
    }))
}

/// A flow through `nodes` in order, from its StartNode to its EndNode.
pub fn build_linear_flow(name: &str, nodes: impl IntoIterator<Item = Value>) -> Value {
    let nodes: Vec<_> = nodes.into_iter().collect();
    let ids: Vec<_> = nodes.iter().map(|node| node["id"].as_str().unwrap()).collect();
    let edges: Vec<_> = ids.windows(2).map(|pair| pair.join(" ")).collect();
    build_named_flow(name, nodes, &edges.iter().map(String::as_str).collect::<Vec<_>>())
}

/// The flow `demo`: `start` with the input `query`, each of `middle`, then `end`.
pub fn build_demo_flow(middle: impl IntoIterator<Item = Value>) -> Value {
    build_linear_flow(
        "demo",
        [build_start_node(&["query"])].into_iter().chain(middle).chain([build_end_node(&[])]),
    )
}
