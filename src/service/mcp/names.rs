//! The names under which tools are offered. Sessions, recordings and middleware depend on them, so
//! they must be the same in every run and release.

use crate::base::text;

/// The longest tool name that model APIs accept.
const MAX_NAME_LENGTH: usize = 64;

/// Returns `name` converted to match `[A-Za-z0-9_-]{1,64}`.
pub fn to_model_name(name: &str) -> String {
    let replace = |c: char| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' };
    let sanitized: String = name.chars().map(replace).collect();
    if name.is_ascii() && (1..=MAX_NAME_LENGTH).contains(&sanitized.len()) {
        sanitized
    } else {
        add_name_hash(&sanitized, name)
    }
}

/// Returns `sanitized` with the FNV-1a hash of `name`, which tells it from similar names.
pub fn add_name_hash(sanitized: &str, name: &str) -> String {
    let add_byte = |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    let hash = name.bytes().fold(0x811c_9dc5, add_byte);
    format!("{}_{hash:08x}", text::truncate(sanitized, MAX_NAME_LENGTH - 9))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn model_names_are_valid_and_distinct() {
        assert_eq!(["a-b_1", "files.read"].map(to_model_name), ["a-b_1", "files_read"]);
        let names = [&"x".repeat(70), &"x".repeat(71), "読む", "書く", ""].map(to_model_name);
        for (index, name) in names.iter().enumerate() {
            assert!(to_model_name(name) == *name && !names[..index].contains(name), "{names:?}");
        }
    }
}
