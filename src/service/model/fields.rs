//! Reads and writes optional members of JSON objects.

use serde_json::Value;

use crate::base::error::{Context, Result};
use crate::base::json::field_type_error;

/// Sets `object[key]` unless `value` is `None`.
pub fn set_optional(object: &mut Value, key: &str, value: Option<impl Into<Value>>) {
    if let Some(value) = value {
        object[key] = value.into();
    }
}

/// Sets `object[key]` to the serialized `items`, unless there are none.
pub fn set_list<T>(object: &mut Value, key: &str, items: &[T], serialize: fn(&T) -> Value) {
    if !items.is_empty() {
        object[key] = items.iter().map(serialize).collect();
    }
}

/// Returns `object[key]`, or `None` if it is null or absent. Fails if it is not a string.
pub fn get_string(object: &Value, key: &str) -> Result<Option<String>> {
    match &object[key] {
        Value::Null => Ok(None),
        Value::String(text) => Ok(Some(text.clone())),
        _ => Err(field_type_error(key, "a string")),
    }
}

/// Returns `object[key]`. Fails if it is not a string.
pub fn require_string(object: &Value, key: &str) -> Result<String> {
    get_string(object, key)?.ok_or_else(|| field_type_error(key, "a string"))
}

/// Parses each item of the list `value`; null is an empty list. An error names `key` and the index.
pub fn parse_list<T>(value: &Value, key: &str, parse: fn(&Value) -> Result<T>) -> Result<Vec<T>> {
    let items = match value {
        Value::Null => return Ok(Vec::new()),
        Value::Array(items) => items.iter().enumerate(),
        _ => return Err(field_type_error(key, "a list")),
    };
    items.map(|(index, item)| parse(item).context(|| format!("{key}[{index}]"))).collect()
}

/// Returns the string `value`, or an empty string for any other type.
pub fn as_text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Returns the items of the list `value`, or no items for any other type.
pub fn as_items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Appends `suffix` to the string `target`, or replaces a `target` of any other type.
pub fn append_text(target: &mut Value, suffix: &str) {
    match target {
        Value::String(text) => *text += suffix,
        _ => *target = suffix.into(),
    }
}

/// Returns a tool call's `arguments` as text. Some servers send an object instead of a string.
pub fn format_arguments(arguments: &Value) -> String {
    match arguments {
        Value::Null | Value::String(_) => as_text(arguments).into(),
        other => other.to_string(),
    }
}

pub fn contains_any(text: &str, substrings: &[&str]) -> bool {
    substrings.iter().any(|substring| text.contains(substring))
}
