//! Describes how a value violates a schema, and at which path.

use serde_json::Value;

use super::types::describe_type;
use crate::base::error::Error;
use crate::base::text;
use crate::format::document;

/// The maximum length of a key or a value in a message.
pub const MAX_QUOTED_BYTES: usize = 200;

pub struct Violation {
    /// A path such as `.hosts[1]`. Each enclosing value prepends its segment.
    path: String,
    message: String,
}

pub type CheckResult<T = ()> = Result<T, Violation>;

impl Violation {
    pub fn new(message: String) -> Self {
        Self { path: String::new(), message }
    }

    pub fn from_mismatch(expected: &str, value: &Value) -> Self {
        let actual = match value {
            Value::Array(_) | Value::Object(_) => document::describe_value_type(value).into(),
            Value::String(text) => Value::from(text::truncate(text, MAX_QUOTED_BYTES)).to_string(),
            scalar => scalar.to_string(),
        };
        Self::new(format!("must be {expected}, not {}", text::truncate(&actual, MAX_QUOTED_BYTES)))
    }

    pub fn from_wrong_type(schema: &Value, value: &Value) -> Self {
        Self::from_mismatch(&format!("of type {}", describe_type(schema)), value)
    }

    pub fn in_member(self, key: &str) -> Self {
        let key = text::escape_controls(text::truncate(key, MAX_QUOTED_BYTES));
        Self { path: format!(".{key}{}", self.path), ..self }
    }

    pub fn in_item(self, index: usize) -> Self {
        Self { path: format!("[{index}]{}", self.path), ..self }
    }
}

impl From<Violation> for Error {
    fn from(Violation { path, message }: Violation) -> Self {
        Error::new(match path.trim_prefix('.') {
            "" => format!("the value {message}"),
            path => format!("\"{path}\" {message}"),
        })
    }
}
