//! Converts the `messages` of a chat completion to a run's input, history and attachments.

use serde_json::{Value, json};

use crate::base::error::{Context, Error, Result};
use crate::base::json::Object;
use crate::base::text;
use crate::runtime::OpenedBundle;
use crate::service::model::Attachment;

pub struct Conversation {
    pub input: Object,
    pub history: Vec<Value>,
    /// Those of the latest user message that has any, so that a follow-up can refer to them.
    pub attachments: Vec<Attachment>,
}

impl Conversation {
    /// Ignores system, developer and tool messages, since the bundle has its own instructions and
    /// tools. Fails if a message is malformed, or none is from the user.
    pub fn parse(messages: Value, bundle: &OpenedBundle) -> Result<Self> {
        let messages = messages.as_array().map_or(&[][..], Vec::as_slice);
        let Some(input_index) = messages.iter().rposition(|message| message["role"] == "user")
        else {
            return Err(Error::new("\"messages\" must be a list that contains a user message"));
        };
        let mut conversation =
            Self { input: Object::new(), history: Vec::new(), attachments: Vec::new() };
        for (index, message) in messages[..=input_index].iter().enumerate() {
            let result = conversation.add_message(message, index == input_index, bundle);
            result.context(|| format!("messages[{index}]"))?;
        }
        Ok(conversation)
    }

    fn add_message(
        &mut self,
        message: &Value,
        is_input: bool,
        bundle: &OpenedBundle,
    ) -> Result<()> {
        let role = match message["role"].as_str() {
            Some(role @ ("user" | "assistant")) => role,
            Some("system" | "developer" | "tool" | "function") => return Ok(()),
            _ => {
                return Err(Error::new(
                    "\"role\" must be user, assistant, system, developer or tool",
                ));
            }
        };
        let (mut content, attachments) = parse_content(&message["content"])?;
        if role == "user" {
            if !attachments.is_empty() {
                self.attachments = attachments;
            }
            if is_input {
                let recorded_input = bundle.plan().input.as_ref();
                self.input =
                    bundle.build_chat_input(&content, recorded_input.unwrap_or(&Object::new()));
                return Ok(());
            }
            // A chat's history has each earlier input as JSON.
            content = Value::from(bundle.build_chat_input(&content, &Object::new())).to_string();
        }
        if !content.is_empty() {
            self.history.push(json!({"role": role, "content": content}));
        }
        Ok(())
    }
}

/// Returns the text and the attachments of `content`, which is a string, a list of parts or null.
fn parse_content(content: &Value) -> Result<(String, Vec<Attachment>)> {
    let parts = match content {
        Value::Null => return Ok(Default::default()),
        Value::String(text) => return Ok((text.clone(), Vec::new())),
        Value::Array(parts) => parts,
        _ => return Err(Error::new("\"content\" must be a string or a list of parts")),
    };
    let (mut texts, mut attachments) = (Vec::new(), Vec::new());
    for part in parts {
        let part_type = part["type"].as_str().unwrap_or_default();
        let payload = &part[part_type];
        match (part_type, payload) {
            ("text" | "refusal", Value::String(text)) => texts.push(text.as_str()),
            ("image_url", _) => {
                attachments.push(parse_data_url(payload.get("url").unwrap_or(payload), None)?)
            }
            ("file", _) => {
                attachments
                    .push(parse_data_url(&payload["file_data"], payload["filename"].as_str())?);
            }
            _ => {
                return Err(Error::new(format!(
                    "a content part of type {:?} is malformed or unsupported",
                    text::truncate(part_type, 40)
                ))
                .with_hint("send text, image_url and file parts"));
            }
        }
    }
    Ok((texts.join("\n"), attachments))
}

/// Fails unless `url` is a Base64 data URL. The server never fetches a URL for a caller.
fn parse_data_url(url: &Value, filename: Option<&str>) -> Result<Attachment> {
    let parts = url.as_str().and_then(|url| url.strip_prefix("data:")?.split_once(";base64,"));
    let is_base64 = |data: &str| {
        !data.is_empty()
            && data.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+/=".contains(&byte))
    };
    let Some((media_type, data)) = parts.filter(|(_, data)| is_base64(data)) else {
        return Err(Error::new("an attachment must be a URL of the form data:TYPE;base64,DATA"));
    };
    let media_type = media_type.split(';').next().unwrap_or_default();
    Attachment::from_base64(text::truncate(media_type, 80), data, filename)
}
