//! Tool arguments that the stateless revision copies to `Mcp-Param-*` headers.

use serde_json::Value;

use super::protocol::encode_header_value;
use crate::base::json::Object;
use crate::platform::http::is_token;

const ANNOTATION: &str = "x-mcp-header";

/// An argument whose schema has `x-mcp-header`.
#[derive(Clone, Debug)]
pub struct ParameterHeader {
    /// The property names that lead to the argument.
    path: Vec<String>,
    name: String,
}

/// Returns the annotated arguments of `input_schema`, or the reason why an annotation is invalid.
pub fn find_parameter_headers(input_schema: &Value) -> Result<Vec<ParameterHeader>, String> {
    let mut headers: Vec<ParameterHeader> = Vec::new();
    // A path is `None` once a keyword other than `properties` has been crossed.
    let mut stack = vec![(Some(Vec::new()), input_schema)];
    while let Some((path, schema)) = stack.pop() {
        for (keyword, value) in schema.as_object().into_iter().flatten() {
            let members = value.as_object().into_iter().flatten();
            match keyword.as_str() {
                "properties" => stack.extend(members.map(|(name, property)| {
                    let path = path.as_ref().map(|path| [path, &[name.clone()][..]].concat());
                    (path, property)
                })),
                "$defs" | "definitions" | "patternProperties" | "dependentSchemas" => {
                    stack.extend(members.map(|(_, subschema)| (None, subschema)));
                }
                "default" | "const" | "enum" | "examples" => {}
                ANNOTATION => {
                    let name = value.as_str().unwrap_or_default();
                    let type_name = schema["type"].as_str().unwrap_or_default();
                    let path = path.clone().unwrap_or_default();
                    let reason = if path.is_empty() {
                        "is not reached through properties alone"
                    } else if !is_token(name) {
                        "is not a header name"
                    } else if !matches!(type_name, "string" | "integer" | "boolean") {
                        "is not on a string, integer or boolean"
                    } else if headers.iter().any(|other| other.name.eq_ignore_ascii_case(name)) {
                        "is used twice"
                    } else {
                        headers.push(ParameterHeader { path, name: name.into() });
                        continue;
                    };
                    return Err(format!("its {ANNOTATION} {value} {reason}"));
                }
                _ => match value {
                    Value::Array(subschemas) => {
                        stack.extend(subschemas.iter().map(|it| (None, it)))
                    }
                    subschema => stack.push((None, subschema)),
                },
            }
        }
    }
    Ok(headers)
}

impl ParameterHeader {
    /// Returns the header's name and value, or `None` if the argument is absent or not a scalar.
    pub fn format_header(&self, arguments: &Object) -> Option<(String, String)> {
        let (first, rest) = self.path.split_first()?;
        let text = match rest.iter().fold(arguments.get(first)?, |value, name| &value[name]) {
            Value::String(text) => encode_header_value(text),
            scalar @ (Value::Number(_) | Value::Bool(_)) => scalar.to_string(),
            _ => return None,
        };
        Some((format!("Mcp-Param-{}", self.name), text))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn nested_scalar_arguments_become_headers() {
        let annotate = |name: &str, kind: &str| json!({"type": kind, ANNOTATION: name});
        let inner =
            json!({"properties": {"n": annotate("N", "integer"), "b": annotate("B", "boolean")}});
        let schema = json!({"properties": {"s": annotate("S", "string"), "inner": inner}});
        let arguments = json!({"s": "é", "inner": {"n": 7, "b": null}});
        let headers = find_parameter_headers(&schema).unwrap();
        let headers = headers.iter().filter_map(|it| it.format_header(arguments.as_object()?));
        let mut lines: Vec<_> = headers.map(|(name, value)| format!("{name}: {value}")).collect();
        lines.sort();
        assert_eq!(lines, ["Mcp-Param-N: 7", "Mcp-Param-S: =?base64?w6k=?="]);

        for (properties, reason) in [
            (json!({"a": annotate("A B", "string")}), "header name"),
            (json!({"a": annotate("A", "number")}), "integer"),
            (json!({"a": annotate("A", "string"), "b": annotate("a", "string")}), "twice"),
            (json!({"a": {"anyOf": [annotate("A", "string")]}}), "properties alone"),
        ] {
            let error = find_parameter_headers(&json!({"properties": properties})).unwrap_err();
            assert!(error.contains(reason), "{error}");
        }
    }
}
