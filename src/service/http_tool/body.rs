//! Fills a request's string `data`, escaping each value for the format of the body.

use serde_json::Value;

use super::{FORM_CONTENT_TYPE, render_input};
use crate::base::error::Result;
use crate::base::json::Object;
use crate::format::{document, template};
use crate::platform::http;

/// Returns `text` with its placeholders filled from `inputs`, so that no value can alter the
/// structure of a JSON, form or XML body. A body that is one placeholder is sent unchanged.
/// Fails if an input is missing.
pub fn fill_text_body(text: &str, inputs: &Object, content_type: &str) -> Result<String> {
    let skeleton = template::fill_template(text, |_| Ok(Some("0".into())))?;
    let is_whole_body = skeleton.trim() == "0";
    let is_json = document::parse_json_lossy(skeleton.as_bytes()).is_ok();
    let (mut body, mut offset, mut is_in_string) = (String::new(), 0, false);
    for (range, key) in template::find_placeholders(text) {
        let literal = &text[offset..range.start];
        let quote_count = literal.replace("\\\\", "").replace("\\\"", "").matches('"').count();
        is_in_string ^= quote_count % 2 == 1;
        let value = render_input(key, inputs)?;
        body += literal;
        body += &if is_whole_body {
            value
        } else if is_json {
            escape_json(value, is_in_string)
        } else if content_type.starts_with(FORM_CONTENT_TYPE) {
            http::percent_encode(&value)
        } else if content_type.contains("xml") {
            escape_xml(value)
        } else {
            value
        };
        offset = range.end;
    }
    Ok(body + &text[offset..])
}

/// Outside a string, `value` is inserted as it is if it is JSON, and otherwise as a string.
fn escape_json(value: String, is_in_string: bool) -> String {
    if !is_in_string && document::parse_user_json("", value.as_bytes()).is_ok() {
        return value;
    }
    let quoted = Value::from(value).to_string();
    if is_in_string { quoted[1..quoted.len() - 1].into() } else { quoted }
}

fn escape_xml(value: String) -> String {
    let entities =
        [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&quot;"), ('\'', "&apos;")];
    entities.iter().fold(value, |text, (c, entity)| text.replace(*c, entity))
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn a_value_cannot_alter_the_structure_of_the_body() {
        let inputs = json!({"text": "a\",\"b\":<&\n", "number": 2, "list": [1]});
        for (text, content_type, expected) in [
            (r#"{"q": "\"{{text}}", "n": {{number}}}"#, "", r#"{"q": "\"a\",\"b\":<&\n", "n": 2}"#),
            ("[{{list}}, {{text}}]", "", r#"[[1], "a\",\"b\":<&\n"]"#),
            ("q={{text}}", FORM_CONTENT_TYPE, "q=a%22%2C%22b%22%3A%3C%26%0A"),
            ("<q>{{text}}</q>", "text/xml", "<q>a&quot;,&quot;b&quot;:&lt;&amp;\n</q>"),
            ("{{text}}", "text/xml", "a\",\"b\":<&\n"),
            ("Say {{text}}", "", "Say a\",\"b\":<&\n"),
        ] {
            let body = fill_text_body(text, inputs.as_object().unwrap(), content_type);
            assert_eq!(body.unwrap(), expected);
        }
    }
}
