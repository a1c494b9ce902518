//! A request to a model, independent of the API that carries it.

use serde_json::{Value, json};

use super::fields::{parse_list, set_list, set_optional};
use super::{Message, ToolSpec};
use crate::base::error::Result;
use crate::base::json::{Object, field_type_error};
use crate::definition::spec::GenerationParameters;

#[derive(Clone, Debug, Default)]
pub struct ModelRequest {
    pub model: Option<String>,
    pub messages: Vec<Message>,
    pub tools: Vec<ToolSpec>,
    pub generation: GenerationParameters,
    /// The `response_format` of chat completions, which the other APIs translate.
    pub format: Option<Value>,
    /// Whether the caller reads the response's `usage`, which a stream reports only on request.
    pub needs_usage: bool,
}

impl ModelRequest {
    /// Returns the form that plugins and middleware receive.
    pub fn to_json(&self) -> Value {
        let mut object = json!({});
        set_optional(&mut object, "model", self.model.as_deref());
        object["messages"] = self.messages.iter().map(Message::to_json).collect();
        set_list(&mut object, "tools", &self.tools, ToolSpec::to_json);
        set_optional(&mut object, "temperature", self.generation.temperature.clone());
        set_optional(&mut object, "maxTokens", self.generation.max_tokens.clone());
        set_optional(&mut object, "topP", self.generation.top_p.clone());
        if self.format.as_ref().is_some_and(|format| format["type"] == "json_object") {
            object["responseFormat"] = "json".into();
        }
        object
    }

    /// Replaces the members that a plugin's `overrides` give, ignoring null and unknown ones.
    /// Fails if one has the wrong type, or if the request is left without messages.
    pub fn apply_overrides(&mut self, overrides: &Object) -> Result<()> {
        for (key, value) in overrides.iter().filter(|(_, value)| !value.is_null()) {
            let get_number =
                || value.as_number().cloned().ok_or_else(|| field_type_error(key, "a number"));
            match key.as_str() {
                "model" => {
                    let model = value.as_str().ok_or_else(|| field_type_error(key, "a string"))?;
                    self.model = Some(model.into());
                }
                "messages" => self.messages = Message::parse_list(value)?,
                "tools" => self.tools = parse_list(value, key, ToolSpec::from_json)?,
                "temperature" => self.generation.temperature = Some(get_number()?),
                "maxTokens" => self.generation.max_tokens = Some(get_number()?),
                "topP" => self.generation.top_p = Some(get_number()?),
                "responseFormat" => {
                    self.format = match value.as_str() {
                        Some("json") => Some(json!({"type": "json_object"})),
                        Some("text") => None,
                        _ => return Err(field_type_error(key, "\"text\" or \"json\"")),
                    }
                }
                _ => {}
            }
        }
        if self.messages.is_empty() {
            return Err(field_type_error("messages", "a non-empty list"));
        }
        Ok(())
    }

    /// Returns the limit on output tokens, under whichever name the spec gives it.
    pub(super) fn get_max_tokens(&self) -> Option<u64> {
        let GenerationParameters { max_tokens, extra, .. } = &self.generation;
        let alias = || extra.get("max_completion_tokens").or(extra.get("max_output_tokens"));
        Some(max_tokens.as_ref().or_else(|| alias()?.as_number())?.as_f64()? as u64)
    }

    /// Returns a copy of this request that has `messages` instead of its own.
    pub(super) fn with_messages(&self, messages: Vec<Message>) -> Self {
        Self {
            model: self.model.clone(),
            messages,
            tools: self.tools.clone(),
            generation: self.generation.clone(),
            format: self.format.clone(),
            needs_usage: self.needs_usage,
        }
    }
}
