//! A fast path for chat completion chunks. Consecutive chunks usually differ only in their text,
//! and comparing the rest costs a fraction of parsing it.

use std::borrow::Cow;

use serde_json::Value;

use crate::format::document;

/// The JSON of a chunk before and after the string literal of its text.
pub struct ChunkTemplate {
    prefix: String,
    suffix: String,
}

impl ChunkTemplate {
    /// Returns the template of `chunk`, whose JSON is `data`, if it only adds text to choice 0.
    pub fn from_chunk(data: &str, chunk: &Value) -> Option<Self> {
        let [choice] = &chunk["choices"].as_array()?[..] else { return None };
        let delta = choice["delta"].as_object()?;
        let text = delta.get("content").filter(|text| text.is_string())?;
        let is_text_only = choice["index"].as_u64().unwrap_or(0) == 0
            && choice["finish_reason"].is_null()
            && delta
                .iter()
                .all(|(key, value)| key == "content" || key == "role" || value.is_null());
        // Without `\u` escapes a key has one spelling, so a unique match is the delta's own key.
        let (before_value, rest) = data.split_once(r#""content":"#).filter(|_| is_text_only)?;
        let suffix = rest.trim_start().strip_prefix(&text.to_string())?;
        let is_unambiguous = !before_value.contains('\\')
            && !suffix.contains('\\')
            && !before_value.contains(r#""content""#)
            && !suffix.contains(r#""content""#);
        let prefix = &data[..data.len() - rest.trim_start().len()];
        is_unambiguous.then(|| Self { prefix: prefix.into(), suffix: suffix.into() })
    }

    /// Returns the text of the chunk `data`, or `None` if it differs elsewhere too.
    pub fn extract_text<'a>(&self, data: &'a str) -> Option<Cow<'a, str>> {
        let literal = data.strip_prefix(&self.prefix)?.strip_suffix(&self.suffix)?;
        let text = literal.strip_circumfix('"', '"')?;
        if text.bytes().all(|byte| byte >= b' ' && byte != b'"' && byte != b'\\') {
            return Some(text.into());
        }
        match document::parse_json_lossy(literal.as_bytes()) {
            Ok(Value::String(text)) => Some(text.into()),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_template(data: &str) -> Option<ChunkTemplate> {
        ChunkTemplate::from_chunk(data, &serde_json::from_str(data).unwrap())
    }

    fn format_chunk(delta_members: &str) -> String {
        format!(r#"{{"id":"1","choices":[{{"delta":{{{delta_members}}},"finish_reason":null}}]}}"#)
    }

    #[test]
    fn only_a_chunk_that_differs_in_its_text_matches() {
        let template = create_template(&format_chunk(r#""content": "a""#)).unwrap();
        for (delta_members, expected) in [
            (r#""content": "é b""#, Some("é b")),
            (r#""content": "\"\n\u00e9""#, Some("\"\né")),
            (r#""content": "a","refusal":"b""#, None),
            (r#""content": "a\""#, None),
            (r#""content": null"#, None),
        ] {
            assert_eq!(template.extract_text(&format_chunk(delta_members)).as_deref(), expected);
        }
    }

    #[test]
    fn a_chunk_with_other_effects_or_an_ambiguous_key_has_no_template() {
        for delta_members in [
            r#""content":"a","reasoning":"b""#,
            r#""content":"a","tool_calls":[]"#,
            r#""role":{"content":"a"},"content":"a""#,
            r#""content" :"a","role":{"content":"a"}"#,
            r#""c\u006fntent":"a","role":{"content":"a"}"#,
        ] {
            assert!(create_template(&format_chunk(delta_members)).is_none(), "{delta_members}");
        }
    }
}
