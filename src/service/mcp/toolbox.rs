//! Lists a server's tools, and selects those that a toolbox offers.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::CallContext;
use super::client::Client;
use super::connection::{self, Connection};
use super::parameter_headers::{ParameterHeader, find_parameter_headers};
use super::protocol::LIST_TOOLS;
use super::session::Revision;
use crate::base::error::{Error, Result};
use crate::base::json::Object;
use crate::base::text;
use crate::definition::spec::{ToolFilter, Toolbox};
use crate::lock;

const MAX_PAGES: usize = 1000;
const MAX_TOOLS: usize = 10_000;
/// How many levels of references, unions and arrays a type comparison follows.
const MAX_TYPE_DEPTH: usize = 4;

#[derive(Clone, Debug)]
pub struct ListedTool {
    pub name: String,
    pub description: String,
    pub parameters: Value,
    pub requires_confirmation: bool,
    pub is_read_only: bool,
    pub(super) is_idempotent: bool,
    pub(super) parameter_headers: Vec<ParameterHeader>,
}

/// Tells when a list of tools must be fetched again.
pub struct ListValidity {
    server_version: Arc<AtomicU64>,
    listed_version: u64,
    expires_at: Option<Instant>,
}

impl ListValidity {
    /// Whether the server has reported a change, or the list's `ttlMs` has elapsed.
    pub fn is_outdated(&self) -> bool {
        self.server_version.load(Relaxed) != self.listed_version
            || self.expires_at.is_some_and(|expires_at| expires_at <= Instant::now())
    }
}

/// Returns every tool of the server. Fails if a request does, or if the list is malformed.
pub fn fetch_tools(
    client: &Client,
    context: &CallContext<'_>,
) -> Result<(Arc<Vec<ListedTool>>, ListValidity)> {
    let session = client.get_session(context)?;
    let listed_version = client.list_version.load(Relaxed);
    let (entries, ttl_ms) = collect_pages(&|params| {
        connection::into_result(client.send_request(LIST_TOOLS, &params, &[], None, context)?)
    })?;
    let is_stateless = session.revision != Revision::Handshake;
    let uses_headers = is_stateless && matches!(session.connection, Connection::Http(_));
    let mut tools = Vec::new();
    for (name, mut entry) in entries {
        let schema = entry.get_mut("inputSchema").map(Value::take).filter(Value::is_object);
        let parameters = schema.unwrap_or_else(|| json!({"type": "object", "properties": {}}));
        let headers =
            if uses_headers { find_parameter_headers(&parameters) } else { Ok(Vec::new()) };
        let is_read_only = entry["annotations"]["readOnlyHint"] == true;
        match headers {
            Ok(parameter_headers) => tools.push(ListedTool {
                name,
                description: entry["description"].as_str().unwrap_or_default().into(),
                parameters,
                requires_confirmation: false,
                is_read_only,
                is_idempotent: is_read_only || entry["annotations"]["idempotentHint"] == true,
                parameter_headers,
            }),
            Err(reason) => {
                context.emit_warning(&format!("ignored the MCP tool {name:?}: {reason}"))
            }
        }
    }
    if ttl_ms > 0 {
        session.subscribe_to_list_changes(context.cancel)?;
    }
    let expires_at = Instant::now().checked_add(Duration::from_millis(ttl_ms));
    let validity = ListValidity {
        server_version: client.list_version.clone(),
        listed_version,
        expires_at: expires_at.filter(|_| is_stateless),
    };
    Ok((lock(&client.known_tools).insert(tools.into()).clone(), validity))
}

/// Returns the tool `name` as last listed, or `None` if the server does not list it. The list is
/// fetched if there is none yet, or if `should_refresh`.
pub fn find_tool(
    client: &Client,
    name: &str,
    should_refresh: bool,
    context: &CallContext<'_>,
) -> Option<ListedTool> {
    let known_tools = lock(&client.known_tools).clone().filter(|_| !should_refresh);
    let tools = known_tools.or_else(|| Some(fetch_tools(client, context).ok()?.0))?;
    tools.iter().find(|tool| tool.name == name).cloned()
}

/// Returns the entries of all pages by name, and the shortest `ttlMs`.
fn collect_pages(fetch_page: &dyn Fn(Value) -> Result<Value>) -> Result<(Object, u64)> {
    let (mut entries, mut ttl_ms, mut params) = (Object::new(), u64::MAX, json!({}));
    for _ in 0..MAX_PAGES {
        // An empty cursor is valid, but some servers send one after their last page. They then
        // reject it, or start over.
        let is_cursor_empty = params["cursor"] == "";
        let mut page = match fetch_page(params) {
            Err(error) if is_cursor_empty && error.is_recoverable() => {
                return Ok((entries, ttl_ms));
            }
            page => page?,
        };
        let previous_count = entries.len();
        let Value::Array(tools) = page["tools"].take() else {
            return Err(Error::new("the result of tools/list has no list \"tools\""));
        };
        for tool in tools {
            let name =
                tool["name"].as_str().ok_or_else(|| Error::new("a listed tool has no name"))?;
            entries.entry(name.to_owned()).or_insert(tool);
        }
        ttl_ms = ttl_ms.min(page["ttlMs"].as_u64().unwrap_or_default());
        match page["nextCursor"].as_str() {
            _ if entries.len() > MAX_TOOLS => break,
            Some(cursor) if !is_cursor_empty || entries.len() > previous_count => {
                params = json!({"cursor": cursor});
            }
            _ => return Ok((entries, ttl_ms)),
        }
    }
    Err(Error::new(format!("tools/list exceeds {MAX_TOOLS} tools or {MAX_PAGES} pages")))
}

/// Returns the `listed` tools that pass the filter of `toolbox`, with its overrides. Fails if the
/// filter names a tool that is missing or has other inputs.
pub fn select_tools(toolbox: &Toolbox, listed: &[ListedTool]) -> Result<Vec<ListedTool>> {
    let mut tools = match &toolbox.filter {
        Some(filter) => filter.iter().map(|it| select_tool(it, listed)).collect::<Result<_>>()?,
        None => listed.to_vec(),
    };
    tools.iter_mut().for_each(|tool| tool.requires_confirmation |= toolbox.requires_confirmation);
    Ok(tools)
}

fn select_tool(filter: &ToolFilter, listed: &[ListedTool]) -> Result<ListedTool> {
    let name = &filter.name;
    let Some(tool) = listed.iter().find(|tool| tool.name == *name) else {
        let names = text::format_quoted_list(listed.iter().take(50).map(|tool| &tool.name));
        return Err(Error::new(format!(
            "tool_filter names {name:?}, which the server does not list"
        ))
        .with_hint(format!("it lists {names}")));
    };
    if !filter.inputs.is_empty() {
        check_inputs(filter, &tool.parameters)?;
    }
    Ok(ListedTool {
        description: filter.description.as_ref().unwrap_or(&tool.description).clone(),
        requires_confirmation: filter.requires_confirmation,
        ..tool.clone()
    })
}

/// Fails unless the inputs of `filter` have the names and types of the properties of `schema`.
fn check_inputs(filter: &ToolFilter, schema: &Value) -> Result<()> {
    let (name, inputs) = (&filter.name, &filter.inputs);
    let properties = schema["properties"].as_object().cloned().unwrap_or_default();
    if inputs.len() != properties.len()
        || inputs.iter().any(|it| !properties.contains_key(&it.title))
    {
        return Err(Error::new(format!(
            "tool_filter declares the inputs {} for {name:?}, but the server has {}",
            text::format_quoted_list(inputs.iter().map(|input| &input.title)),
            text::format_quoted_list(properties.keys()),
        )));
    }
    for input in inputs {
        let declared = list_types(&input.schema, &input.schema, MAX_TYPE_DEPTH);
        let served = list_types(&properties[&input.title], schema, MAX_TYPE_DEPTH);
        // An empty name is any type, and a server that takes numbers takes integers.
        let is_served = |declared: &String| {
            served.iter().any(|served| {
                declared.starts_with(served)
                    || served.starts_with(declared)
                    || declared.replace("integer", "number") == *served
            })
        };
        if !declared.iter().all(is_served) {
            return Err(Error::new(format!(
                "tool_filter declares the input {:?} of {name:?} as {}, but the server has {}",
                input.title,
                declared.join(" or "),
                served.join(" or "),
            )));
        }
    }
    Ok(())
}

/// Returns the types that `schema` allows but null, such as `array of string`. An empty name
/// stands for any type. `root` resolves references.
fn list_types(schema: &Value, root: &Value, max_depth: usize) -> Vec<String> {
    let Some(max_depth) = max_depth.checked_sub(1) else { return vec![String::new()] };
    if let Some(target) = schema["$ref"].as_str().and_then(|it| root.pointer(it.strip_prefix('#')?))
    {
        return list_types(target, root, max_depth);
    }
    if let Some(variants) = schema["anyOf"].as_array().or(schema["oneOf"].as_array()) {
        return variants.iter().take(16).flat_map(|it| list_types(it, root, max_depth)).collect();
    }
    let names =
        schema["type"].as_array().map_or(std::slice::from_ref(&schema["type"]), Vec::as_slice);
    let mut types = Vec::new();
    for name in names.iter().take(8).map(|name| name.as_str().unwrap_or_default()) {
        match name {
            "null" => {}
            "array" => {
                let item_types = list_types(&schema["items"], root, max_depth);
                types.extend(item_types.iter().map(|item| format!("array of {item}")));
            }
            _ => types.push(name.into()),
        }
    }
    types
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::definition::spec::Property;

    #[test]
    fn an_endless_list_is_rejected() {
        let error =
            collect_pages(&|_| Ok(json!({"tools": [], "nextCursor": "again"}))).unwrap_err();
        assert!(error.message().contains("1000 pages"));
    }

    #[test]
    fn an_empty_cursor_ends_the_list_only_if_it_yields_nothing_new() {
        let count_tools = |second_page: Result<Value>| {
            let first_page = json!({"tools": [{"name": "a"}], "nextCursor": ""});
            let pages = collect_pages(&|params| match params.get("cursor") {
                Some(_) => second_page.clone(),
                None => Ok(first_page.clone()),
            });
            pages.unwrap().0.len()
        };
        assert_eq!(count_tools(Ok(json!({"tools": [{"name": "b"}]}))), 2);
        assert_eq!(count_tools(Ok(json!({"tools": [{"name": "a"}], "nextCursor": ""}))), 1);
        assert_eq!(count_tools(Err(Error::new("invalid cursor"))), 1);
    }

    #[test]
    fn input_types_are_compared_through_unions_references_and_arrays() {
        let is_match = |declared: Value, served: Value| {
            let inputs = vec![Property { title: "x".into(), schema: declared }];
            let filter = ToolFilter {
                name: "t".into(),
                description: None,
                inputs,
                requires_confirmation: false,
            };
            let schema = json!({"properties": {"x": served}, "$defs": {"S": {"type": "string"}}});
            check_inputs(&filter, &schema).is_ok()
        };
        let scalar = |name: &str| json!({"type": name});
        let array = |items: Value| json!({"type": "array", "items": items});
        let optional = json!({"anyOf": [{"$ref": "#/$defs/S"}, {"type": "null"}]});
        assert!(is_match(scalar("string"), optional.clone()));
        assert!(is_match(scalar("integer"), scalar("number")));
        assert!(is_match(array(scalar("string")), scalar("array")));
        assert!(is_match(scalar("boolean"), json!({})));
        assert!(!is_match(scalar("integer"), optional));
        assert!(!is_match(scalar("number"), scalar("integer")));
        assert!(!is_match(array(scalar("string")), array(scalar("integer"))));
    }
}
