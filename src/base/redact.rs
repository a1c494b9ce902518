//! Masks secrets in text that leaves the process.

use std::borrow::Cow;
use std::sync::{PoisonError, RwLock};

use serde_json::Value;

/// Shorter values, such as the key `none` that local servers accept, would mask ordinary words.
const MIN_SECRET_LENGTH: usize = 8;

/// Longest first, so that a secret which contains another is masked whole.
static SECRETS: RwLock<Vec<String>> = RwLock::new(Vec::new());

/// Makes [`mask_secrets`] replace `value`, unless it is shorter than `MIN_SECRET_LENGTH`.
pub fn register_secret(value: &str) {
    let mut secrets = SECRETS.write().unwrap_or_else(PoisonError::into_inner);
    if value.len() >= MIN_SECRET_LENGTH && !secrets.iter().any(|secret| secret == value) {
        let index = secrets.partition_point(|secret| secret.len() > value.len());
        secrets.insert(index, value.into());
    }
}

/// Returns `text` with every registered secret replaced by `***`.
pub fn mask_secrets(text: &str) -> Cow<'_, str> {
    if text.len() < MIN_SECRET_LENGTH {
        return text.into();
    }
    let secrets = SECRETS.read().unwrap_or_else(PoisonError::into_inner);
    secrets.iter().fold(text.into(), |text, secret| {
        if text.len() >= secret.len() && text.contains(secret) {
            text.replace(secret, "***").into()
        } else {
            text
        }
    })
}

/// Returns at most `max_bytes` of the masked `text`. Truncating first could split a secret.
pub fn mask_and_truncate(text: &str, max_bytes: usize) -> String {
    super::text::truncate(&mask_secrets(text), max_bytes).into()
}

/// Applies [`mask_secrets`] to every string and key in `value`. Masking serialized JSON instead
/// would miss secrets that contain escaped characters, and could corrupt numbers.
pub fn mask_json(value: &mut Value) {
    map_json_strings(value, &mask_secrets);
}

/// Replaces every string and key in `value` by the result of `map_text`.
pub fn map_json_strings(value: &mut Value, map_text: &dyn Fn(&str) -> Cow<'_, str>) {
    match value {
        Value::String(text) => {
            if let Cow::Owned(mapped) = map_text(text) {
                *text = mapped;
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|item| map_json_strings(item, map_text)),
        Value::Object(members) => {
            if members.keys().any(|key| matches!(map_text(key), Cow::Owned(_))) {
                for (key, member) in std::mem::take(members) {
                    members.insert(map_text(&key).into(), member);
                }
            }
            members.values_mut().for_each(|member| map_json_strings(member, map_text));
        }
        _ => {}
    }
}

/// Returns the registered secrets, longest first.
pub fn list_secrets() -> Vec<String> {
    SECRETS.read().unwrap_or_else(PoisonError::into_inner).clone()
}

/// Returns the length of the longest prefix of the streamed `text` that can be masked now. The
/// remainder could be the start of a secret that the next chunk completes.
pub fn find_maskable_length(text: &str) -> usize {
    let secrets = SECRETS.read().unwrap_or_else(PoisonError::into_inner);
    let max_secret_length = secrets.first().map_or(0, String::len);
    let mut length = text.len();
    // Scanning backwards also holds back a complete secret that overlaps the remainder.
    for start in (0..text.len()).rev() {
        if length - start >= max_secret_length {
            break;
        }
        let Some(suffix) = text.get(start..) else { continue };
        let is_split = |secret: &String| {
            start + secret.len() > length
                && (secret.starts_with(suffix) || suffix.starts_with(secret))
        };
        if secrets.iter().any(is_split) {
            length = start;
        }
    }
    length
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_secrets_are_masked_whole() {
        ["none", "abcdefgh", "abcdefgh-and-more"].into_iter().for_each(register_secret);
        assert_eq!(mask_secrets("none abcdefgh-and-more abcdefgh"), "none *** ***");
    }

    #[test]
    fn a_streamed_secret_is_masked_at_every_chunk_boundary() {
        ["sk-stream-é-key", "key-overlapping"].into_iter().for_each(register_secret);
        let text = "a sk-stream-é-key b sk-s";
        for (boundary, _) in text.char_indices() {
            let (first, rest) = text.split_at(find_maskable_length(&text[..boundary]));
            assert_eq!([mask_secrets(first), mask_secrets(rest)].concat(), "a *** b sk-s");
        }
        assert_eq!(find_maskable_length("no secret."), 10);
    }

    #[test]
    fn json_is_masked_in_strings_and_keys_but_not_in_numbers() {
        ["quo\"ted-secret", "12345678"].into_iter().for_each(register_secret);
        let mut value = serde_json::json!({"12345678": ["a quo\"ted-secret", 12345678]});
        mask_json(&mut value);
        assert_eq!(value.to_string(), r#"{"***":["a ***",12345678]}"#);
    }
}
