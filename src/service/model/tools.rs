//! Tool names, schemas and call ids in the forms that servers accept.

use serde_json::{Value, json};

use super::fields::as_items;
use super::{Message, ToolCall, ToolSpec};
use crate::base::text;

const MAX_NAME_LENGTH: usize = 64;

/// Pairs of a tool's name and the alias under which it is offered.
#[derive(Clone, Default, PartialEq)]
pub(super) struct ToolAliases(Vec<(String, String)>);

impl ToolAliases {
    /// Gives a distinct alias to each tool whose name is not 1 to 64 of `A-Za-z0-9_-`.
    pub fn new(tools: &[ToolSpec]) -> Self {
        let mut aliases: Vec<(String, String)> = Vec::new();
        for ToolSpec { name, .. } in tools {
            let sanitized = sanitize_name(name);
            if sanitized == *name {
                continue;
            }
            let (mut alias, mut number) = (sanitized.clone(), 1);
            while tools.iter().any(|tool| tool.name == alias)
                || aliases.iter().any(|pair| pair.1 == alias)
            {
                number += 1;
                alias = format!("{}_{number}", text::truncate(&sanitized, MAX_NAME_LENGTH - 8));
            }
            aliases.push((name.clone(), alias));
        }
        Self(aliases)
    }

    /// Returns the name to send for `name`, which may be that of a tool that is no longer offered.
    pub fn get_alias(&self, name: &str) -> String {
        let pair = self.0.iter().find(|pair| pair.0 == name);
        pair.map_or_else(|| sanitize_name(name), |pair| pair.1.clone())
    }

    /// Replaces each alias in `calls` by the tool's own name.
    pub fn restore_names(&self, calls: &mut [ToolCall]) {
        for call in calls {
            if let Some((name, _)) = self.0.iter().find(|pair| pair.1 == call.name) {
                call.name.clone_from(name);
            }
        }
    }

    /// Returns `tool` under its alias, with a schema that servers accept.
    pub fn adapt_tool(&self, tool: &ToolSpec) -> ToolSpec {
        let mut parameters = json!({"type": "object", "properties": {}});
        for (key, value) in tool.parameters.as_object().into_iter().flatten() {
            if !matches!(key.as_str(), "type" | "anyOf" | "oneOf" | "allOf") && !value.is_null() {
                parameters[key] = value.clone();
            }
        }
        // OpenAI and Anthropic reject a combinator at the root, so its properties move up.
        for keyword in ["anyOf", "oneOf", "allOf"] {
            let variants = as_items(&tool.parameters[keyword]).iter();
            for (name, schema) in
                variants.filter_map(|variant| variant["properties"].as_object()).flatten()
            {
                if let Some(properties) = parameters["properties"].as_object_mut() {
                    properties.entry(name).or_insert_with(|| schema.clone());
                }
            }
        }
        visit_subschemas(&mut parameters, &mut add_missing_keywords);
        ToolSpec {
            name: self.get_alias(&tool.name),
            description: tool.description.clone(),
            parameters,
        }
    }
}

fn sanitize_name(name: &str) -> String {
    let replace = |c: char| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' };
    let sanitized: String = name.chars().map(replace).take(MAX_NAME_LENGTH).collect();
    if sanitized.is_empty() { "_".into() } else { sanitized }
}

/// OpenAI rejects an array schema without `items` and an object schema without `properties`.
fn add_missing_keywords(schema: &mut Value) {
    if has_type(schema, "array") && schema["items"].is_null() {
        schema["items"] = json!({});
    }
    if has_type(schema, "object") && schema["properties"].is_null() {
        schema["properties"] = json!({});
        // A server that builds a grammar would otherwise allow only the empty object.
        if schema["additionalProperties"].is_null() {
            schema["additionalProperties"] = true.into();
        }
    }
}

pub(super) fn has_type(schema: &Value, type_name: &str) -> bool {
    schema["type"] == type_name || as_items(&schema["type"]).iter().any(|name| name == type_name)
}

/// Calls `visit` on each schema object within `schema`, innermost first, and then on `schema`.
pub(super) fn visit_subschemas(schema: &mut Value, visit: &mut dyn FnMut(&mut Value)) {
    let Some(members) = schema.as_object_mut() else { return };
    for (keyword, member) in members {
        match (keyword.as_str(), member) {
            (
                "properties" | "patternProperties" | "$defs" | "definitions",
                Value::Object(schemas),
            ) => {
                schemas.values_mut().for_each(|schema| visit_subschemas(schema, visit));
            }
            ("anyOf" | "oneOf" | "allOf" | "prefixItems" | "items", Value::Array(schemas)) => {
                schemas.iter_mut().for_each(|schema| visit_subschemas(schema, visit));
            }
            ("items" | "additionalProperties", schema) => visit_subschemas(schema, visit),
            _ => {}
        }
    }
    visit(schema);
}

/// Removes each call that repeats the id, name and arguments of an earlier one in `calls`. Then
/// gives a new id to each call whose id is empty or already occurs in `calls` or in `history`.
pub(super) fn make_calls_unique(calls: &mut Vec<ToolCall>, history: &[Message]) {
    for call in std::mem::take(calls) {
        if call.id.is_empty() || !calls.contains(&call) {
            calls.push(call);
        }
    }
    let history_calls = history.iter().flat_map(|message| &message.tool_calls);
    let mut number = history_calls.clone().count();
    for index in 0..calls.len() {
        let mut id = calls[index].id.clone();
        while id.is_empty()
            || history_calls.clone().any(|call| call.id == id)
            || calls[..index].iter().any(|call| call.id == id)
        {
            number += 1;
            id = format_call_id(number);
        }
        calls[index].id = id;
    }
}

/// Returns an id of nine letters and digits, which is all that Mistral accepts.
pub(super) fn format_call_id(number: usize) -> String {
    format!("call{number:05}")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_tool(name: &str, parameters: Value) -> ToolSpec {
        ToolSpec { name: name.into(), description: String::new(), parameters }
    }

    #[test]
    fn aliases_are_valid_and_distinct() {
        let names = ["a.b", "a_b", "a b", "読む", "書く", &"x".repeat(70), &"x".repeat(71)];
        let aliases = ToolAliases::new(&names.map(|name| build_tool(name, json!({}))));
        let offered = names.map(|name| aliases.get_alias(name));
        assert_eq!(offered[..5], ["a_b_2", "a_b", "a_b_3", "__", "___2"]);
        assert_eq!(offered[5..], ["x".repeat(64), "x".repeat(56) + "_2"]);
    }

    #[test]
    fn schemas_gain_the_keywords_that_servers_require() {
        let variant = json!({"properties": {"rows": {"type": ["array", "null"]}, "items": {"type": "object"}}});
        let adapted =
            ToolAliases::default().adapt_tool(&build_tool("a", json!({"oneOf": [variant]})));
        let properties = json!({
            "rows": {"type": ["array", "null"], "items": {}},
            "items": {"type": "object", "properties": {}, "additionalProperties": true},
        });
        assert_eq!(adapted.parameters, json!({"type": "object", "properties": properties}));
    }
}
