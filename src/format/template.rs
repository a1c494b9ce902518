//! Finds and fills `{{placeholders}}`.

use std::borrow::Cow;
use std::ops::Range;

use serde_json::Value;

use crate::base::error::Result;

/// Returns each placeholder's range, including its braces, and its trimmed key.
pub fn find_placeholders(text: &str) -> impl Iterator<Item = (Range<usize>, &str)> {
    let mut offset = 0;
    std::iter::from_fn(move || {
        loop {
            let start = offset + text[offset..].find("{{")?;
            let end = start + 2 + text[start + 2..].find(['{', '}'])?;
            let key = text[start + 2..end].trim();
            if text[end..].starts_with("}}") && !key.is_empty() {
                offset = end + 2;
                return Some((start..offset, key));
            }
            // Advance by one byte only, because `{{{a}}}` is a placeholder inside braces.
            offset = start + 1;
        }
    })
}

/// Returns the key of each placeholder in order, including repetitions.
pub fn find_placeholder_keys(text: &str) -> impl Iterator<Item = &str> {
    find_placeholders(text).map(|(_, key)| key)
}

/// Formats `value` for a template: a string unchanged, null as nothing, all else as compact JSON.
pub fn render_value(value: &Value) -> Cow<'_, str> {
    match value {
        Value::String(text) => text.into(),
        Value::Null => "".into(),
        other => other.to_string().into(),
    }
}

/// Fills `text` in one pass. A placeholder is left unchanged if `get_value` returns `None` for it.
pub fn fill_template(
    text: &str,
    mut get_value: impl FnMut(&str) -> Result<Option<String>>,
) -> Result<String> {
    let mut filled = String::with_capacity(text.len());
    let mut copied_end = 0;
    for (span, key) in find_placeholders(text) {
        if let Some(value) = get_value(key)? {
            filled += &text[copied_end..span.start];
            filled += &value;
            copied_end = span.end;
        }
    }
    Ok(filled + &text[copied_end..])
}

/// Returns the range of the first Jinja construct in `text`: a `{% %}` block, or the start of a
/// placeholder that applies a filter, an attribute or an index to a name.
pub fn find_jinja(text: &str) -> Option<Range<usize>> {
    let [last_block_end, last_placeholder_end] = ["%}", "}}"].map(|end| text.rfind(end));
    text.match_indices('{').find_map(|(start, _)| {
        let remaining = &text[start + 1..];
        let length = if let Some(body) = remaining.strip_prefix('%') {
            last_block_end.filter(|end| *end > start + 1).and_then(|_| match_block(body))
        } else {
            let body = remaining.strip_prefix('{')?;
            last_placeholder_end.filter(|end| *end > start).and_then(|_| match_expression(body))
        };
        Some(start..start + 2 + length?)
    })
}

/// Splits `text` after its leading identifier. Returns `None` if it does not start with one.
fn split_identifier(text: &str) -> Option<(&str, &str)> {
    let end = text.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(text.len());
    (end > 0 && !text.starts_with(char::is_numeric)).then(|| text.split_at(end))
}

/// Returns the length of the tag at the start of `body`, the text after `{%`, if it is a block.
fn match_block(body: &str) -> Option<usize> {
    let (tag, remaining) = split_identifier(body.trim_prefix(['-', '+']).trim_start())?;
    // Only a known tag may contain braces. This excludes text such as `{%s} or {5%}`.
    let is_block = matches!(tag, "if" | "elif" | "for" | "set" | "with" | "macro" | "call")
        || remaining.find(['{', '}']).is_some_and(|end| remaining[..=end].ends_with("%}"));
    is_block.then_some(body.len() - remaining.len())
}

/// Returns the length of the name and its operator at the start of `body`, the text after `{{`.
fn match_expression(body: &str) -> Option<usize> {
    let (_, after_name) = split_identifier(body.trim_prefix(['-', '+']).trim_start())?;
    let remaining = if let Some(attribute) = after_name.strip_prefix('.') {
        let after_index = attribute.strip_prefix(|c: char| c.is_ascii_digit());
        after_index.or_else(|| Some(split_identifier(attribute)?.1))?
    } else if let Some(filter) = after_name.trim_start().strip_prefix('|') {
        split_identifier(filter.trim_start())?.1
    } else {
        after_name.strip_prefix('[')?
    };
    Some(body.len() - remaining.len())
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn fill_sample(text: &str) -> String {
        let values = json!({"a": "A", "two words": null, "n": [1, {"é": true}], "again": "{{a}}"});
        fill_template(text, |key| Ok(values.get(key).map(|value| render_value(value).into())))
            .unwrap()
    }

    #[test]
    fn values_are_rendered_as_text() {
        assert_eq!(fill_sample("{{a}}{{ a\t}}|{{two words}}|{{n}}"), r#"AA||[1,{"é":true}]"#);
    }

    #[test]
    fn other_braces_are_unchanged() {
        assert_eq!(fill_sample("{{{a}}} {{{{a}}}} {{ x {{a}}"), "{A} {{A}} {{ x A");
        for text in ["{{ unknown }}", "{{}} {{ }}", "{a}", "{{a}", "{{a} }", "{{a", "é{{"] {
            assert_eq!(fill_sample(text), text);
        }
    }

    #[test]
    fn inserted_text_is_not_expanded() {
        assert_eq!(fill_sample("{{again}}"), "{{a}}");
    }

    #[test]
    fn jinja_is_found_and_other_braces_are_not() {
        for (text, expected) in [
            ("é {%- for a in b %}{{ a }}{% endfor %}", "{%- for"),
            ("{% set a = {'b': 1} %}", "{% set"),
            ("{{a}} {%custom%}", "{%custom"),
            ("{{ city | upper }}", "{{ city | upper"),
            ("{{- a|default({}) }}", "{{- a|default"),
            ("{{{ customer.name }}}", "{{ customer.name"),
            ("{{stops.0}}", "{{stops.0"),
            ("{{ stops[0] }}", "{{ stops["),
        ] {
            assert_eq!(find_jinja(text).map(|range| &text[range]), Some(expected));
        }
        for text in [
            r#"{{"a": [1.5]}} {"a": {"b": "c.d"}} {{ 1.5 }} {{...}} {{ a }} {{ two words. }}"#,
            "{%s} or {5%} {%} {{ a || b }} {{ Mr. Smith }} {a.b} {{ a.b {% if",
        ] {
            assert_eq!(find_jinja(text), None, "{text}");
        }
    }

    #[test]
    fn keys_are_returned_in_order() {
        assert_eq!(
            find_placeholder_keys("{{ b }} {{a}} {{}} {{b}}").collect::<Vec<_>>(),
            ["b", "a", "b"]
        );
    }
}
