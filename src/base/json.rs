//! JSON objects, and typed access to their fields.

use serde_json::Value;

use crate::base::error::{Error, Result};

/// A JSON object that keeps its keys in order of first insertion.
pub type Object = serde_json::Map<String, Value>;

/// Returns the object in `value`, or an empty one if `value` has another type.
pub fn into_object(value: Value) -> Object {
    match value {
        Value::Object(object) => object,
        _ => Object::new(),
    }
}

/// Returns the object `{key: value}`.
pub fn single_entry(key: &str, value: Value) -> Object {
    let mut object = Object::new();
    object.insert(key.into(), value);
    object
}

/// Moves the field `key` out of `object`. Returns null if it is missing.
pub fn take_field(object: &mut Object, key: &str) -> Value {
    object.get_mut(key).map(Value::take).unwrap_or_default()
}

/// Moves the field `key` out of `object`. Fails unless it is a string.
pub fn take_string(object: &mut Object, key: &str) -> Result<String> {
    match take_field(object, key) {
        Value::String(text) => Ok(text),
        _ => Err(field_type_error(key, "a string")),
    }
}

/// Moves the field `key` out of `object`. Fails unless it is an object.
pub fn take_object(object: &mut Object, key: &str) -> Result<Object> {
    match take_field(object, key) {
        Value::Object(field) => Ok(field),
        _ => Err(field_type_error(key, "an object")),
    }
}

pub fn field_type_error(key: &str, expected: &str) -> Error {
    Error::new(format!("\"{key}\" must be {expected}"))
}
