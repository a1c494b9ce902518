//! Estimates the memory that JSON values occupy, so that limits apply before it is allocated.

use serde_json::Value;

use super::json::count_plain_bytes;
use crate::base::json::Object;

/// The minimum size of a heap allocation.
const ALLOCATION_BYTES: usize = 32;
/// The size of one value and its allocation, excluding text and children.
pub const VALUE_BYTES: usize = size_of::<Value>() + ALLOCATION_BYTES;
/// What a member adds to its value, excluding the key's text: the key, its hash and its index.
pub const MEMBER_BYTES: usize = 48 + ALLOCATION_BYTES;
/// What an object adds for its hash table.
pub const OBJECT_BYTES: usize = 64;

/// Returns the approximate size of a copy of `value`, in bytes.
pub fn estimate_value_size(value: &Value) -> usize {
    VALUE_BYTES
        + match value {
            Value::String(text) => text.len(),
            Value::Number(number) => number.as_str().len(),
            Value::Array(items) => items.iter().map(estimate_value_size).sum(),
            Value::Object(members) => estimate_object_size(members),
            _ => 0,
        }
}

/// Returns the approximate size of a copy of `members`, in bytes.
pub fn estimate_object_size(members: &Object) -> usize {
    let sizes = members.iter().map(|(key, value)| key.len() + estimate_value_size(value));
    OBJECT_BYTES + MEMBER_BYTES * members.len() + sizes.sum::<usize>()
}

/// Returns the approximate size of the value that `json` would parse to, without parsing it.
pub fn estimate_parsed_size(json: &[u8]) -> usize {
    let (mut size, mut offset, mut is_in_string) = (0, 0, false);
    while let Some(byte) = json.get(offset) {
        offset += 1;
        match byte {
            b'"' => is_in_string = !is_in_string,
            b'\\' => offset += 1,
            b',' | b'[' => size += VALUE_BYTES,
            b'{' => size += VALUE_BYTES + OBJECT_BYTES,
            b':' => size += MEMBER_BYTES,
            _ => {}
        }
        if is_in_string {
            let length = count_plain_bytes(json.get(offset..).unwrap_or_default());
            offset += length;
            size += length;
        }
    }
    size
}
