//! Keeps secrets out of a session's files.
//!
//! A turn has `***` in place of a secret. A checkpoint must reproduce the state, so it has a
//! placeholder for the environment variable that held the secret, which is read again on resume.

use std::borrow::Cow;
use std::sync::Arc;

use serde_json::Value;

use super::files;
use crate::base::error::{Context, Result};
use crate::base::json::{self, Object};
use crate::base::serialized_json::{SerializedJson, serialize_value};
use crate::base::{environment, redact, time};

/// The field of a checkpoint that maps each placeholder to the name of its variable.
const PLACEHOLDERS_KEY: &str = "maskedVariables";

/// Finds registered secrets in serialized JSON, and scans each shared value only once.
#[derive(Default)]
pub struct SecretScanner {
    secret_count: usize,
    clean_values: Vec<Arc<String>>,
}

impl SecretScanner {
    /// Returns the registered secrets that occur in `json`, longest first.
    pub fn find_secrets(&mut self, json: &SerializedJson) -> Vec<String> {
        let mut secrets = redact::list_secrets();
        if secrets.len() != std::mem::replace(&mut self.secret_count, secrets.len()) {
            self.clean_values.clear();
        }
        let (mut parts, mut shared_values) = (vec![json.tail()], Vec::new());
        for (preceding_text, value) in json.shared_values() {
            parts.push(preceding_text);
            if !self.clean_values.iter().chain(&shared_values).any(|it| Arc::ptr_eq(it, value)) {
                parts.push(value);
            }
            shared_values.push(value.clone());
        }
        secrets.retain(|secret| {
            let literal = serialize_value(&secret.as_str().into());
            parts.iter().any(|part| part.contains(&literal[1..literal.len() - 1]))
        });
        self.clean_values = if secrets.is_empty() { shared_values } else { Vec::new() };
        secrets
    }
}

/// Returns the text of `turn` with its secrets masked.
pub fn mask_turn(turn: &SerializedJson) -> Result<String> {
    if SecretScanner::default().find_secrets(turn).is_empty() {
        return Ok(turn.to_text());
    }
    let mut fields = files::parse_object(turn.to_text().as_bytes())?.into();
    redact::mask_json(&mut fields);
    Ok(fields.to_string())
}

/// Returns `checkpoint` with each of `secrets` replaced by a placeholder, or by `***` if no
/// environment variable has that value.
pub fn mask_checkpoint(checkpoint: &SerializedJson, secrets: Vec<String>) -> Result<String> {
    let variables = environment::list_variables();
    let (mut replacements, mut placeholders) = (Vec::new(), Object::new());
    for secret in secrets {
        let variable = variables.iter().find(|(_, value)| value.to_str() == Some(&secret));
        let mut replacement = String::from("***");
        if let Some(name) = variable.and_then(|(name, _)| name.to_str()) {
            // The random part prevents a tool from forging a placeholder.
            replacement = format!("***{}***", time::generate_uuid());
            placeholders.insert(replacement.clone(), name.into());
        }
        replacements.push((secret, replacement));
    }
    let mut fields = files::parse_object(checkpoint.to_text().as_bytes())?.into();
    replace_in_strings(&mut fields, &replacements);
    fields[PLACEHOLDERS_KEY] = placeholders.into();
    Ok(fields.to_string())
}

/// Reverses [`mask_checkpoint`]. Fails if a variable is unset.
pub fn unmask_checkpoint(mut fields: Object) -> Result<Object> {
    let mut replacements = Vec::new();
    for (placeholder, name) in json::into_object(json::take_field(&mut fields, PLACEHOLDERS_KEY)) {
        let secret = environment::require_variable(name.as_str().unwrap_or_default())
            .context(|| "cannot restore a secret in the state of the unfinished run")?;
        redact::register_secret(&secret);
        replacements.push((placeholder, secret));
    }
    let mut fields = fields.into();
    if !replacements.is_empty() {
        replace_in_strings(&mut fields, &replacements);
    }
    Ok(json::into_object(fields))
}

fn replace_in_strings(value: &mut Value, replacements: &[(String, String)]) {
    redact::map_json_strings(value, &|text| {
        replacements.iter().fold(Cow::from(text), |text, (from, to)| {
            if text.contains(from) { text.replace(from, to).into() } else { text }
        })
    });
}
