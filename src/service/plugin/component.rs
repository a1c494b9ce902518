//! The calls for nodes, transforms, providers and tools, and the validation of their results.

use std::path::Path;

use serde_json::{Value, json};

use super::{HostCallbacks, PluginProcesses};
use crate::base::cancel::CancellationToken;
use crate::base::error::{Error, Result};
use crate::base::json::Object;
use crate::base::text;
use crate::definition::plugin_manifest::ComponentKind;
use crate::definition::plugin_manifest::ToolKind;
use crate::definition::spec::PluginComponent;
use crate::definition::tool_catalog::{CatalogEntry, ToolCatalog};
use crate::format::document;

/// A transform's decision about the messages.
#[derive(Debug)]
pub enum TransformResult {
    Pass,
    Modify(Vec<Value>),
    /// `messages` is empty if the transform returned none.
    Reject {
        messages: Vec<Value>,
        reason: String,
    },
}

impl PluginProcesses {
    /// Executes `node`, and returns its output and the branch that it chose, if any. `workspace`
    /// is ignored in a sandbox. Fails if the call fails or its result is malformed.
    pub fn execute_node(
        &self,
        node: &PluginComponent,
        input: &Object,
        workspace: Option<&Path>,
        host: &dyn HostCallbacks,
        cancel: &CancellationToken,
    ) -> Result<(Object, Option<String>)> {
        let type_name = &node.type_name;
        let mut params =
            json!({"componentType": type_name, "node": node.serialized, "input": input});
        match workspace.filter(|_| !self.is_sandboxed()) {
            Some(path) => params["workspace"] = path.to_string_lossy().into(),
            None => params["workspaceUnavailable"] = "confined".into(),
        }
        let mut result = self.call_method(type_name, "execute", params, host, cancel)?;
        take_output(&mut result, "execute")
            .and_then(|output| Ok((output, read_branch(&result, node)?)))
            .map_err(|error| self.attribute_error(type_name, error))
    }

    /// Applies `transform` to `messages` in `phase`. Fails as [`Self::execute_node`] does.
    pub fn apply_transform(
        &self,
        transform: &PluginComponent,
        phase: &str,
        messages: &[Value],
        host: &dyn HostCallbacks,
        cancel: &CancellationToken,
    ) -> Result<TransformResult> {
        let PluginComponent { type_name, serialized, .. } = transform;
        let params = json!({
            "componentType": type_name,
            "component": serialized,
            "phase": phase,
            "messages": messages,
        });
        parse_transform_result(self.call_method(type_name, "apply", params, host, cancel)?)
            .map_err(|error| self.attribute_error(type_name, error))
    }

    /// Whether the manifest of `provider` declares that it can stream.
    pub fn supports_streaming(&self, provider: &PluginComponent) -> bool {
        let component = self.manifests.find_component(&provider.type_name);
        component.is_some_and(|it| matches!(it.kind, ComponentKind::Provider { stream: true }))
    }

    /// Sends `request` to `provider`, and returns the result unvalidated. With `stream`, each
    /// partial goes to `on_chunk`, and the result is the last chunk or null.
    pub fn call_provider(
        &self,
        provider: &PluginComponent,
        request: Value,
        stream: bool,
        on_chunk: &mut dyn FnMut(Value) -> Result<()>,
        host: &dyn HostCallbacks,
        cancel: &CancellationToken,
    ) -> Result<Value> {
        let PluginComponent { type_name, serialized, .. } = provider;
        let mut params =
            json!({"componentType": type_name, "config": serialized, "stream": stream});
        params["request"] = request;
        let caller = self.create_caller(self.require_provider(type_name)?.0, Some(host), cancel)?;
        caller.call_method("chat", params, &mut |partial| {
            if stream { on_chunk(partial) } else { Ok(()) }
        })
    }

    /// Calls a tool that a plugin's process serves, and returns its output object.
    pub fn call_tool(
        &self,
        tool: &CatalogEntry,
        input: &Object,
        host: &dyn HostCallbacks,
        cancel: &CancellationToken,
    ) -> Result<Value> {
        let ToolKind::Served { component_type } = &tool.kind else {
            return Err(Error::new(format!("no plugin serves the tool {}", tool.name)));
        };
        let params = json!({"componentType": component_type, "tool": tool.name, "input": input});
        let mut result = self.call_method(component_type, "callTool", params, host, cancel)?;
        let output = take_output(&mut result, &format!("the tool \"{}\"", tool.name));
        output.map(Value::from).map_err(|error| self.attribute_error(component_type, error))
    }

    /// Starts each plugin that has `discoverTools`, and adds the tools that it lists to `catalog`.
    pub fn discover_tools(
        &self,
        catalog: &mut ToolCatalog,
        cancel: &CancellationToken,
    ) -> Result<()> {
        for (plugin_index, manifest) in self.manifests.iter().enumerate() {
            if manifest.discovers_tools {
                let caller = self.create_caller(plugin_index, None, cancel)?;
                let result = caller.call_method("listTools", json!({}), &mut |_| Ok(()))?;
                catalog.add_plugin_tools(
                    &self.manifests,
                    plugin_index,
                    &manifest.parse_listed_tools(&result)?,
                )?;
            }
        }
        Ok(())
    }
}

/// Returns the error for a result of `call` whose member `key` has the value `actual`.
fn invalid_result_error(call: &str, key: &str, expected: &str, actual: &Value) -> Error {
    let actual = match actual {
        Value::Null => "missing".into(),
        Value::String(actual) => text::format_quoted_list([text::truncate(actual, 200)]),
        actual => document::describe_value_type(actual).into(),
    };
    Error::new(format!("\"{key}\" in the result of {call} must be {expected}, but is {actual}"))
}

fn take_field(result: &mut Value, key: &str) -> Value {
    result.get_mut(key).map(Value::take).unwrap_or_default()
}

fn take_output(result: &mut Value, call: &str) -> Result<Object> {
    match take_field(result, "output") {
        Value::Object(output) => Ok(output),
        other => Err(invalid_result_error(call, "output", "an object", &other)
            .with_hint("respond with {\"output\": {...}}")),
    }
}

fn read_branch(result: &Value, node: &PluginComponent) -> Result<Option<String>> {
    let branches = node.serialized.get("branches").and_then(Value::as_array).into_iter().flatten();
    let branches = branches.filter_map(Value::as_str);
    match &result["branch"] {
        Value::Null => Ok(None),
        Value::String(name) if name.is_empty() => Ok(None),
        Value::String(name) if branches.clone().any(|branch| branch == name) => {
            Ok(Some(name.clone()))
        }
        other => {
            let expected =
                format!("one of the node's branches ({})", text::format_quoted_list(branches));
            Err(invalid_result_error("execute", "branch", &expected, other))
        }
    }
}

fn parse_transform_result(mut result: Value) -> Result<TransformResult> {
    let invalid =
        |key, expected, actual: &Value| Err(invalid_result_error("apply", key, expected, actual));
    let messages = take_field(&mut result, "messages");
    let reason = match &result["reason"] {
        Value::Null => "rejected",
        Value::String(reason) => reason,
        other => return invalid("reason", "a string", other),
    };
    let reject = |messages| Ok(TransformResult::Reject { messages, reason: reason.into() });
    match (result["action"].as_str(), messages) {
        (Some("pass"), _) => Ok(TransformResult::Pass),
        (Some("modify"), Value::Array(messages)) => Ok(TransformResult::Modify(messages)),
        (Some("reject"), Value::Array(messages)) => reject(messages),
        (Some("reject"), Value::Null) => reject(Vec::new()),
        (Some("modify" | "reject"), other) => invalid("messages", "a list", &other),
        _ => invalid("action", "pass, modify or reject", &result["action"]),
    }
}
