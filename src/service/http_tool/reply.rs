//! Extracts a node's or tool's outputs from a reply.

use serde_json::Value;

use crate::base::error::{Error, Result};
use crate::base::json::Object;
use crate::base::text;
use crate::definition::spec::Property;
use crate::format::document;
use crate::service::model::Attachment;

/// The reply of an HTTP endpoint or an MCP tool.
#[derive(Clone, Debug, Default)]
pub struct Reply {
    pub text: String,
    /// The HTTP status. An MCP reply has none.
    pub status: Option<u16>,
    /// An MCP tool's `structuredContent`.
    pub structured: Option<Value>,
    /// An MCP tool's images and PDFs.
    pub attachments: Vec<Attachment>,
}

impl Reply {
    /// Returns the reply parsed as JSON, or its text if it is not JSON.
    pub fn to_value(&self) -> Value {
        self.to_value_for(&[])
    }

    fn to_value_for(&self, declared: &[Property]) -> Value {
        match &self.structured {
            // MCP servers wrap a value that is not an object as `{"result": ...}`.
            Some(Value::Object(members))
                if members.len() == 1 && declared.iter().all(|output| output.title != "result") =>
            {
                members.get("result").cloned().unwrap_or_else(|| members.clone().into())
            }
            Some(value) => value.clone(),
            None => document::parse_json_lossy(self.text.as_bytes())
                .unwrap_or_else(|_| self.text.as_str().into()),
        }
    }

    fn get_http_output(&self, title: &str) -> Option<Value> {
        match (self.status?, title) {
            (status, "http_status_code") => Some(status.into()),
            (_, "http_response") => Some(self.text.as_str().into()),
            _ => None,
        }
    }
}

/// Returns the `declared` outputs of `reply`. Fails if one has neither a value nor a default.
pub fn extract_outputs(reply: Reply, declared: &[Property]) -> Result<Object> {
    let value = reply.to_value_for(declared);
    let body_output_count =
        declared.iter().filter(|output| reply.get_http_output(&output.title).is_none()).count();
    let get_whole_body = |output: &Property| match &value {
        Value::String(_) if reply.structured.is_some() => value.clone(),
        _ if output.schema["type"] == "string" => reply.text.as_str().into(),
        _ => value.clone(),
    };
    let mut outputs = Object::new();
    for output in declared {
        let found = (value.get(&output.title).cloned())
            .or_else(|| reply.get_http_output(&output.title))
            .or_else(|| (body_output_count == 1).then(|| get_whole_body(output)))
            .or_else(|| output.get_default().cloned());
        outputs.insert(
            output.title.clone(),
            found.ok_or_else(|| missing_output_error(output, &value))?,
        );
    }
    Ok(outputs)
}

fn missing_output_error(output: &Property, value: &Value) -> Error {
    let details = match value {
        Value::Object(members) => {
            format!("its keys: {}", text::format_quoted_list(members.keys().take(20)))
        }
        _ => "it is not a JSON object".into(),
    };
    Error::new(format!("the reply has no value for the output {:?} ({details})", output.title))
        .with_hint("name the output as the reply does, or give it a default")
}
