//! JSON text that is assembled from already serialized values, without copying the large ones.

use std::sync::Arc;

use serde_json::Value;

/// Shorter values are copied into the surrounding text.
const MIN_SHARED_BYTES: usize = 16 << 10;

/// The text of one JSON object.
#[derive(Clone, Debug)]
pub struct SerializedJson {
    /// Each large value, with the text between it and the previous one.
    shared_values: Vec<(String, Arc<String>)>,
    /// The text after the last large value.
    tail: String,
}

pub fn serialize_value(value: &Value) -> Arc<String> {
    Arc::new(serde_json::to_string(value).unwrap_or_default())
}

impl From<String> for SerializedJson {
    fn from(json: String) -> Self {
        Self { shared_values: Vec::new(), tail: json }
    }
}

impl SerializedJson {
    /// Opens an object. Add its fields, then call [`Self::close_object`].
    pub fn new_object() -> Self {
        String::from("{").into()
    }

    fn add_key(&mut self, key: &str) {
        if !self.shared_values.is_empty() || self.tail != "{" {
            self.tail.push(',');
        }
        self.tail += &serialize_value(&key.into());
        self.tail.push(':');
    }

    pub fn add_field(&mut self, key: &str, value: &Value) {
        self.add_shared_field(key, &serialize_value(value));
    }

    pub fn add_shared_field(&mut self, key: &str, json: &Arc<String>) {
        self.add_key(key);
        self.append_value(json);
    }

    pub fn add_serialized_field(&mut self, key: &str, object: &Self) {
        self.add_key(key);
        for (preceding_text, json) in &object.shared_values {
            self.tail += preceding_text;
            self.append_value(json);
        }
        self.tail += &object.tail;
    }

    fn append_value(&mut self, json: &Arc<String>) {
        if json.len() < MIN_SHARED_BYTES {
            self.tail += json;
        } else {
            self.shared_values.push((std::mem::take(&mut self.tail), json.clone()));
        }
    }

    pub fn close_object(mut self) -> Self {
        self.tail.push('}');
        self
    }

    pub fn shared_values(&self) -> &[(String, Arc<String>)] {
        &self.shared_values
    }

    pub fn tail(&self) -> &str {
        &self.tail
    }

    /// Returns the consecutive parts of the text. No part ends inside a JSON token.
    pub fn list_parts(&self) -> Vec<&str> {
        let mut parts = Vec::with_capacity(self.shared_values.len() * 2 + 1);
        for (preceding_text, json) in &self.shared_values {
            parts.extend([preceding_text.as_str(), json]);
        }
        parts.push(&self.tail);
        parts
    }

    pub fn to_text(&self) -> String {
        self.list_parts().concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn nested_objects_with_shared_values_equal_plain_serialization() {
        let large = json!("x".repeat(MIN_SHARED_BYTES));
        let mut inner = SerializedJson::new_object();
        inner.add_field("a\"", &large);
        inner.add_field("b", &json!([1, null]));
        let mut outer = SerializedJson::new_object();
        outer.add_serialized_field("empty", &SerializedJson::new_object().close_object());
        outer.add_serialized_field("inner", &inner.close_object());
        outer.add_field("last", &large);
        let expected = json!({"empty": {}, "inner": {"a\"": large, "b": [1, null]}, "last": large});
        assert_eq!(outer.shared_values().len(), 2);
        assert_eq!(outer.close_object().to_text(), expected.to_string());
    }
}
