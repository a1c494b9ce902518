//! Messages and tools, and the flat JSON form that plugins, checkpoints and recordings share.

use serde_json::{Value, json};

use super::Attachment;
use super::fields::{get_string, parse_list, require_string, set_list, set_optional};
use crate::base::error::Result;
use crate::base::json::{Object, field_type_error};

/// The members of a chat completions message that hold reasoning.
pub(super) const REASONING_KEYS: [&str; 3] =
    ["reasoning_content", "reasoning", "reasoning_details"];
/// The `<think>` block that preceded the text in `content`.
pub(super) const THINK_BLOCK_KEY: &str = "think_block";
/// The output items of the Responses API.
pub(super) const RESPONSES_ITEMS_KEY: &str = "responses_output";
/// The content blocks of the Messages API.
pub(super) const ANTHROPIC_BLOCKS_KEY: &str = "anthropic_content";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    System,
    #[default]
    User,
    Assistant,
    Tool,
}

impl Role {
    pub fn as_str(self) -> &'static str {
        match self {
            Role::System => "system",
            Role::User => "user",
            Role::Assistant => "assistant",
            Role::Tool => "tool",
        }
    }

    pub fn from_name(name: &str) -> Option<Self> {
        [Role::System, Role::User, Role::Assistant, Role::Tool]
            .into_iter()
            .find(|role| role.as_str() == name)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Message {
    pub role: Role,
    pub content: String,
    /// Content parts of a user or tool message, after its text.
    pub attachments: Vec<Attachment>,
    pub tool_calls: Vec<ToolCall>,
    pub tool_call_id: Option<String>,
    pub provider_data: ProviderData,
    /// Whether this is the current input, which context trimming keeps. It is not serialized.
    pub is_input: bool,
}

/// The parts of a reply that a server needs back unchanged, such as its reasoning, by JSON key.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ProviderData(pub(super) Object);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ToolCall {
    /// Empty if the model gave none.
    pub id: String,
    pub name: String,
    /// The text as received, which need not be JSON.
    pub arguments: String,
    /// Gemini's thought signature, which it needs back.
    pub extra_content: Option<Value>,
}

/// A tool definition for a model.
#[derive(Clone, Debug, PartialEq)]
pub struct ToolSpec {
    pub name: String,
    pub description: String,
    pub parameters: Value,
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), ..Self::default() }
    }

    /// Returns the message that carries the result of the call `call_id`.
    pub fn from_tool_result(call_id: impl Into<String>, content: impl Into<String>) -> Self {
        Self { tool_call_id: Some(call_id.into()), ..Self::new(Role::Tool, content) }
    }

    pub fn to_json(&self) -> Value {
        let mut object = json!({"role": self.role.as_str()});
        set_optional(&mut object, "tool_call_id", self.tool_call_id.as_deref());
        object["content"] = self.content.as_str().into();
        set_list(&mut object, "attachments", &self.attachments, Attachment::to_json);
        set_list(&mut object, "tool_calls", &self.tool_calls, ToolCall::to_json);
        self.provider_data.copy_into(&mut object);
        object
    }

    pub fn from_json(object: &Value) -> Result<Self> {
        let role = object["role"].as_str().and_then(Role::from_name);
        Ok(Self {
            role: role
                .ok_or_else(|| field_type_error("role", "system, user, assistant or tool"))?,
            content: require_string(object, "content")?,
            attachments: parse_list(&object["attachments"], "attachments", Attachment::from_json)?,
            tool_calls: parse_list(&object["tool_calls"], "tool_calls", ToolCall::from_json)?,
            tool_call_id: get_string(object, "tool_call_id")?,
            provider_data: ProviderData::from_json(object),
            is_input: false,
        })
    }

    /// Parses a list of messages. An error names the index.
    pub fn parse_list(value: &Value) -> Result<Vec<Self>> {
        parse_list(value, "messages", Self::from_json)
    }
}

impl ProviderData {
    /// Extracts the provider data from a message or response in the flat form.
    pub(super) fn from_json(object: &Value) -> Self {
        let mut data = Self::default();
        let other_keys = [THINK_BLOCK_KEY, RESPONSES_ITEMS_KEY, ANTHROPIC_BLOCKS_KEY];
        for key in REASONING_KEYS.iter().chain(&other_keys).filter(|key| !object[key].is_null()) {
            data.insert(key, object[key].clone());
        }
        data
    }

    pub(super) fn copy_into(&self, object: &mut Value) {
        for (key, value) in &self.0 {
            object[key] = value.clone();
        }
    }

    /// Returns the member `key`, or null.
    pub(super) fn get(&self, key: &str) -> &Value {
        self.0.get(key).unwrap_or_default()
    }

    pub(super) fn insert(&mut self, key: &str, value: Value) {
        self.0.insert(key.into(), value);
    }
}

impl ToolCall {
    pub fn to_json(&self) -> Value {
        let mut object = json!({"id": self.id, "name": self.name, "arguments": self.arguments});
        set_optional(&mut object, "extra_content", self.extra_content.clone());
        object
    }

    pub fn from_json(object: &Value) -> Result<Self> {
        Ok(Self {
            id: get_string(object, "id")?.unwrap_or_default(),
            name: require_string(object, "name")?,
            arguments: get_string(object, "arguments")?.unwrap_or_default(),
            extra_content: Some(&object["extra_content"]).filter(|extra| !extra.is_null()).cloned(),
        })
    }
}

impl ToolSpec {
    pub fn to_json(&self) -> Value {
        json!({"name": self.name, "description": self.description, "parameters": self.parameters})
    }

    pub(super) fn from_json(object: &Value) -> Result<Self> {
        let parameters = match &object["parameters"] {
            Value::Null => json!({"type": "object", "properties": {}}),
            schema @ Value::Object(_) => schema.clone(),
            _ => return Err(field_type_error("parameters", "an object")),
        };
        let description = get_string(object, "description")?.unwrap_or_default();
        Ok(Self { name: require_string(object, "name")?, description, parameters })
    }
}
