//! The node types that contain no flow and no agent.

use serde_json::Value;

use crate::base::error::{ErrorKind, Result};
use crate::base::event::NodeEvent;
use crate::base::json::{self, Object};
use crate::definition::spec::{
    DEFAULT_BRANCH, LlmConfig, PluginComponent, Property, RequestTemplate, Tool, ToolKind,
};
use crate::engine::checkpoint::{ExecutionResult, Resume};
use crate::engine::context::{NodeContext, NodeResult, without_reserved_keys};
use crate::engine::input_request::InputRequest;
use crate::engine::inputs::BranchKeySource;
use crate::engine::model_call::call_model;
use crate::engine::output_schema::OutputSchema;
use crate::engine::plugin_host::PluginHost;
use crate::engine::tool::{self, ToolOutput};
use crate::engine::user_input;
use crate::format::template;
use crate::service::http_tool;
use crate::service::model::{Message, Role};
use crate::service::workspace::Workspace;

const DEFAULT_BRANCH_INPUT: &str = "branching_mapping_key";

/// Returns the branch that `mapping` gives the node's first input. An exact match takes priority
/// over one that ignores surrounding whitespace.
pub fn select_branch<'a>(
    context: NodeContext<'_>,
    mapping: &'a [(String, String)],
    key_source: BranchKeySource,
) -> &'a str {
    let view = context.view();
    let title = context.node.inputs.first().map_or(DEFAULT_BRANCH_INPUT, |input| &input.title);
    let input = view.get(title).or_else(|| view.get(DEFAULT_BRANCH_INPUT));
    let find_only_string = || {
        let mut strings = view.values().filter(|value| value.is_string());
        strings.next().filter(|_| strings.next().is_none())
    };
    let key = match key_source {
        BranchKeySource::State => input.or_else(find_only_string),
        BranchKeySource::DataEdge => input,
        BranchKeySource::EmptyDataEdge => None,
    };
    let find_branch = |key: &str| {
        let exact = mapping.iter().find(|(candidate, _)| candidate == key);
        let find_trimmed = || mapping.iter().find(|(candidate, _)| candidate.trim() == key.trim());
        exact.or_else(find_trimmed).map(|(_, branch)| branch.as_str())
    };
    let fallback = find_branch("DEFAULT_BRANCH").unwrap_or(DEFAULT_BRANCH);
    let Some(key) = key else {
        context.emit_warning(&format!(
            "node {:?} has no value for its input {title:?}, so it takes the branch {fallback:?}",
            context.node.name
        ));
        return fallback;
    };
    find_branch(&template::render_value(key)).unwrap_or(fallback)
}

pub fn run_llm_node(context: NodeContext<'_>, model: &LlmConfig, prompt: &str) -> Result<Object> {
    let schema = OutputSchema::new(&context.node.outputs);
    let prompt = schema.append_instructions(context.fill_template(prompt, &[])?);
    let mut messages = vec![Message::new(Role::User, prompt)];
    context.engine().models.mark_input(&mut messages);
    let (format, stream) = (schema.build_response_format(), context.engine().stream);
    let mut text = call_model(context, model, &mut messages, Vec::new(), format, stream)?.content;
    let declared = schema.parse_or_repair_output(context, model, &messages, &mut text, stream)?;
    let mut output = json::single_entry("generated_text", text.into());
    output.extend(declared);
    Ok(output)
}

pub fn run_tool_node(
    context: NodeContext<'_>,
    workspace: &Workspace,
    tool: &Tool,
    resume: Option<Resume>,
) -> ExecutionResult<Object> {
    let arguments = match tool.kind {
        ToolKind::Server { .. } if !tool.requires_confirmation => context.view(),
        // The user must be shown all that the tool receives, and the history is too long to show.
        ToolKind::Server { .. } => &without_reserved_keys(context.view()),
        _ => &context.collect_inputs(&tool.inputs)?,
    };
    context.emit_event(NodeEvent::DirectToolCall(&tool.name));
    let declared = &context.node.outputs;
    let value = match tool::call_tool(context, workspace, tool, None, arguments, resume)? {
        ToolOutput::Declined(error) => return Err(error.into()),
        ToolOutput::Value(value) => value,
        ToolOutput::Reply(reply) if declared.is_empty() => reply.to_value(),
        ToolOutput::Reply(reply) => {
            let outputs = http_tool::extract_outputs(reply, declared);
            return Ok(outputs.map_err(|error| error.with_default_kind(ErrorKind::Tool))?);
        }
    };
    Ok(bind_tool_outputs(context, &tool.name, value))
}

/// Returns the node's output for the `value` that the tool returned. An omitted output takes its
/// default, or else causes a warning.
fn bind_tool_outputs(context: NodeContext<'_>, tool_name: &str, value: Value) -> Object {
    let declared = context.node.outputs.as_slice();
    let mut output = match value {
        Value::Object(output) => output,
        other => json::single_entry(get_only_title(declared).unwrap_or("result"), other),
    };
    for property in declared {
        let title = &property.title;
        if output.contains_key(title) {
            continue;
        }
        if declared.len() == 1 && declares_type(&property.schema, "object") {
            output.insert(title.clone(), output.clone().into());
        } else if let Some(default) = property.get_default() {
            output.insert(title.clone(), default.clone());
        } else {
            context.emit_warning(&format!(
                "the tool {tool_name:?} returned no value for its output {title:?}, which has no default"
            ));
        }
    }
    output
}

/// Returns whether `type_name` is the type of `schema` or one of its alternatives.
pub fn declares_type(schema: &Value, type_name: &str) -> bool {
    let list_items = |key: &str| schema[key].as_array().into_iter().flatten();
    schema["type"] == type_name
        || list_items("type").any(|alternative| alternative == type_name)
        || list_items("anyOf").any(|alternative| declares_type(alternative, type_name))
}

pub fn run_api_node(context: NodeContext<'_>, request: &RequestTemplate) -> Result<Object> {
    let reply = tool::send_http_request(context, request, context.view())?;
    if !context.node.declares_outputs {
        return Ok(json::single_entry("response", reply.to_value()));
    }
    http_tool::extract_outputs(reply, &context.node.outputs)
}

/// Fills `template`, emits it as a message, adds it to the conversation and returns it.
pub fn emit_message(context: NodeContext<'_>, template: &str) -> Result<String> {
    let message = context.fill_template(template, &[])?;
    context.emit_event(NodeEvent::Message(&message));
    context.scope.conversation.add_message(Role::Assistant, &message);
    Ok(message)
}

pub fn run_input_message_node(
    context: NodeContext<'_>,
    template: Option<&str>,
    resume: Option<Resume>,
) -> ExecutionResult<Object> {
    let answer = match resume {
        Some(resume) => resume.answer,
        None => {
            let question = template.map(|text| emit_message(context, text)).transpose()?;
            // In a map or parallel node, another execution may have emitted an event since.
            let is_displayed = !context.scope.path.iter().any(Value::is_number);
            let request = InputRequest::Text { question: question.as_deref(), is_displayed };
            user_input::request_input(context, request)?
        }
    };
    let reply = user_input::get_reply_text(&answer);
    context.scope.conversation.add_message(Role::User, reply);
    let title = get_only_title(&context.node.outputs).unwrap_or("user_input");
    Ok(json::single_entry(title, reply.into()))
}

pub fn run_plugin_node(
    context: NodeContext<'_>,
    workspace: &Workspace,
    component: &PluginComponent,
) -> Result<NodeResult> {
    let (engine, cancel) = (context.engine(), context.scope.cancel);
    let host = PluginHost::for_component(context, component, Some(workspace));
    let get_directory =
        || workspace.prepare(engine.events, cancel).and_then(|()| workspace.get_path());
    let directory = engine.sandbox.is_none().then(get_directory).transpose()?;
    let (output, branch) =
        engine.plugins.execute_node(component, context.view(), directory, &host, cancel)?;
    Ok(NodeResult::new(Some(output), branch))
}

fn get_only_title(outputs: &[Property]) -> Option<&str> {
    if let [only] = outputs { Some(&only.title) } else { None }
}
