//! The hexadecimal escapes that JSON, YAML and patterns share.

/// Parses the first `digit_count` characters of `text` as a hexadecimal number.
pub fn parse_hex(text: &str, digit_count: usize) -> Option<u32> {
    text.get(..digit_count)?.chars().try_fold(0, |sum, digit| Some(sum << 4 | digit.to_digit(16)?))
}

/// Returns the character of the `\u` escape that starts `text`, and the escape's length in bytes.
/// A surrogate pair is consumed as one escape. An unpaired surrogate becomes U+FFFD.
pub fn parse_utf16_escape(text: &str) -> Option<(char, usize)> {
    let parse_unit = |offset| Some(parse_hex(text.get(offset..)?.strip_prefix("\\u")?, 4)? as u16);
    let units = [parse_unit(0)?].into_iter().chain(parse_unit(6));
    let c = char::decode_utf16(units).next()?.unwrap_or(char::REPLACEMENT_CHARACTER);
    Some((c, 6 * c.len_utf16()))
}
