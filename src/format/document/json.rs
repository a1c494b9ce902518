//! The JSON parser. Its errors have locations, and hints for common mistakes in hand-written JSON.

use std::borrow::Cow;

use serde_json::Value;

use super::source::Source;
use super::tree::{NodeId, Tree, ValueType};
use super::{MAX_DEPTH, parse_utf16_escape};
use crate::base::error::{Error, Result};
use crate::base::json::Object;
use crate::format::number;

/// Returns the tree and the id of its root. Fails with the first syntax error.
pub fn parse_tree(source: &Source<'_>) -> Result<(Tree, NodeId)> {
    let (mut parser, mut tree) = (JsonParser::new(source, MAX_DEPTH)?, Tree::default());
    let root = parser.build_node(&mut tree, 0)?;
    parser.expect_end().map(|()| (tree, root))
}

/// Returns the value of `source`, without building a tree. Fails with the first syntax error.
pub fn parse_value(source: &Source<'_>, max_depth: usize) -> Result<Value> {
    let mut parser = JsonParser::new(source, max_depth)?;
    let value = parser.build_value(&mut Vec::new(), 0)?;
    parser.expect_end().map(|()| value)
}

/// Returns the number of bytes before the first quote, backslash or control character.
pub fn count_plain_bytes(bytes: &[u8]) -> usize {
    const ONES: u64 = u64::MAX / 255;
    let mut count = 0;
    while let Some(chunk) = bytes[count..].first_chunk() {
        // The subtraction sets the high bit of the first byte that is below the subtrahend.
        let word = u64::from_le_bytes(*chunk);
        let quotes = (word ^ (ONES * b'"' as u64)).wrapping_sub(ONES);
        let backslashes = (word ^ (ONES * b'\\' as u64)).wrapping_sub(ONES);
        let controls = word.wrapping_sub(ONES * b' ' as u64);
        let matches = (quotes | backslashes | controls) & !word & (ONES << 7);
        if matches != 0 {
            return count + matches.trailing_zeros() as usize / 8;
        }
        count += 8;
    }
    while count < bytes.len() && !matches!(bytes[count], b'"' | b'\\' | ..b' ') {
        count += 1;
    }
    count
}

struct JsonParser<'a> {
    source: &'a Source<'a>,
    text: &'a str,
    offset: usize,
    max_depth: usize,
}

/// The start of a value: a whole scalar with its text, or an unconsumed opening bracket.
type Token<'a> = (ValueType, Cow<'a, str>);

impl<'a> JsonParser<'a> {
    /// Fails if `source` contains only whitespace.
    fn new(source: &'a Source<'a>, max_depth: usize) -> Result<Self> {
        let mut parser = Self { source, text: &source.text, offset: 0, max_depth };
        match parser.peek_token() {
            Some(_) => Ok(parser),
            None => Err(source.syntax_error(0, "the text is empty")),
        }
    }

    fn build_node(&mut self, tree: &mut Tree, depth: usize) -> Result<NodeId> {
        self.peek_token();
        let offset = self.offset;
        self.source.check_node_count(tree.node_count(), offset)?;
        match self.parse_token(depth)? {
            (ValueType::List, _) => {
                let mut items = Vec::new();
                while self.has_next_element(items.is_empty(), b']')? {
                    items.push(self.build_node(tree, depth + 1)?);
                }
                Ok(tree.add_list(offset, &items))
            }
            (ValueType::Object, _) => {
                let mut members = Vec::new();
                while self.has_next_element(members.is_empty(), b'}')? {
                    let key_offset = self.offset;
                    let key = self.parse_key()?;
                    let key = tree.add_scalar(self.text, ValueType::String, key_offset, key);
                    members.push([key, self.build_node(tree, depth + 1)?]);
                }
                // A duplicate key keeps its first position and its last value.
                let duplicates = tree.find_duplicate_keys(self.text, &members);
                for (duplicate, first) in &duplicates {
                    members[*first] = members[*duplicate];
                }
                Tree::remove_duplicates(&mut members, &duplicates);
                Ok(tree.add_object(offset, &members))
            }
            (value_type, text) => {
                // Without an exponent, only hundreds of digits can overflow a float.
                if value_type == ValueType::Number
                    && (text.len() > 300 || text.contains(['e', 'E']))
                {
                    self.convert_number(&text)?;
                }
                Ok(tree.add_scalar(self.text, value_type, offset, text))
            }
        }
    }

    /// `pending_members` holds the members of all open objects, so that each object is allocated
    /// once, with its exact capacity.
    fn build_value(
        &mut self,
        pending_members: &mut Vec<(String, Value)>,
        depth: usize,
    ) -> Result<Value> {
        let (value_type, text) = self.parse_token(depth)?;
        Ok(match value_type {
            ValueType::Null => Value::Null,
            ValueType::Boolean => Value::Bool(text == "true"),
            ValueType::Number => self.convert_number(&text)?,
            ValueType::String => Value::String(text.into_owned()),
            ValueType::List => {
                let mut items = Vec::new();
                while self.has_next_element(items.is_empty(), b']')? {
                    items.push(self.build_value(pending_members, depth + 1)?);
                }
                items.shrink_to_fit();
                Value::Array(items)
            }
            ValueType::Object => {
                let start = pending_members.len();
                while self.has_next_element(pending_members.len() == start, b'}')? {
                    let key = self.parse_key()?.into_owned();
                    let value = self.build_value(pending_members, depth + 1)?;
                    pending_members.push((key, value));
                }
                let mut members = Object::with_capacity(pending_members.len() - start);
                for (key, value) in pending_members.drain(start..) {
                    members.insert(key, value);
                }
                Value::Object(members)
            }
        })
    }

    /// Converts the number that was just consumed. Fails if it is a float that overflows.
    fn convert_number(&self, text: &str) -> Result<Value> {
        let overflow_error =
            || self.source.syntax_error(self.offset - text.len(), "this number is too large");
        number::parse_number(text).map(Value::Number).ok_or_else(overflow_error)
    }

    #[inline(always)]
    fn peek_byte(&self) -> Option<u8> {
        let bytes = self.text.as_bytes();
        if self.offset < bytes.len() { Some(bytes[self.offset]) } else { None }
    }

    /// Skips whitespace and returns the next byte without consuming it.
    #[inline(always)]
    fn peek_token(&mut self) -> Option<u8> {
        loop {
            match self.peek_byte() {
                Some(b' ' | b'\t' | b'\n' | b'\r') => self.offset += 1,
                byte => return byte,
            }
        }
    }

    /// Consumes the next byte if it is `expected`, and returns whether it was.
    #[inline(always)]
    fn consume_byte(&mut self, expected: u8) -> bool {
        let is_present = matches!(self.peek_byte(), Some(byte) if byte == expected);
        self.offset += usize::from(is_present);
        is_present
    }

    fn expect_end(&mut self) -> Result<()> {
        match self.peek_token() {
            None => Ok(()),
            Some(_) => Err(self.expected_token_error("the end of the text")),
        }
    }

    fn expected_token_error(&self, expected: &str) -> Error {
        let error = self.source.expected_token_error(self.offset, expected);
        match self.text[self.offset..].chars().next() {
            Some('/' | '#') => error.with_hint("JSON has no comments"),
            Some('\'' | '“' | '”' | '‘' | '’') => {
                error.with_hint("JSON strings require plain double quotes")
            }
            _ => error,
        }
    }

    fn parse_token(&mut self, depth: usize) -> Result<Token<'a>> {
        Ok(match self.peek_token() {
            Some(b'[' | b'{') if depth == self.max_depth => {
                return Err(self.source.depth_error(self.offset, self.max_depth));
            }
            Some(b'[') => (ValueType::List, "".into()),
            Some(b'{') => (ValueType::Object, "".into()),
            Some(b'"') => (ValueType::String, self.parse_string()?),
            Some(b'-' | b'0'..=b'9') => (ValueType::Number, self.parse_number()?.into()),
            _ => self.parse_keyword()?,
        })
    }

    fn parse_keyword(&mut self) -> Result<Token<'a>> {
        let remaining = &self.text[self.offset..];
        let word = &remaining[..remaining.bytes().take_while(u8::is_ascii_alphabetic).count()];
        let value_type = match word {
            "null" => ValueType::Null,
            "true" | "false" => ValueType::Boolean,
            "" => return Err(self.expected_token_error("a value")),
            _ => {
                let hint =
                    "put text in double quotes; JSON's only keywords are true, false and null";
                return Err(self.expected_token_error("a value").with_hint(hint));
            }
        };
        self.offset += word.len();
        Ok((value_type, word.into()))
    }

    /// Consumes the opening bracket or a comma. Returns `false` after `closing_bracket`.
    fn has_next_element(&mut self, is_first: bool, closing_bracket: u8) -> Result<bool> {
        let is_comma = matches!(self.peek_token(), Some(b','));
        let separator_offset = self.offset;
        if is_first || is_comma {
            self.offset += 1;
            if !matches!(self.peek_token(), Some(byte) if byte == closing_bracket) {
                return Ok(true);
            }
            if !is_first {
                let error =
                    self.source.syntax_error(self.offset, "a trailing comma comes before this");
                let line = self.source.get_location(separator_offset).line;
                return Err(error.with_hint(format!("remove the last comma of line {line}")));
            }
        }
        if self.consume_byte(closing_bracket) {
            return Ok(false);
        }
        Err(self.expected_token_error(&format!("`,` or `{}`", char::from(closing_bracket))))
    }

    /// Parses an object key and the colon after it.
    fn parse_key(&mut self) -> Result<Cow<'a, str>> {
        if !matches!(self.peek_token(), Some(b'"')) {
            return Err(self.expected_token_error("a key in double quotes"));
        }
        let key = self.parse_string()?;
        self.peek_token();
        if self.consume_byte(b':') { Ok(key) } else { Err(self.expected_token_error("`:`")) }
    }

    fn parse_number(&mut self) -> Result<&'a str> {
        let start = self.offset;
        self.consume_byte(b'-');
        if !self.consume_byte(b'0') {
            self.expect_digits()?;
        }
        if self.consume_byte(b'.') {
            self.expect_digits()?;
        }
        if self.consume_byte(b'e') || self.consume_byte(b'E') {
            self.offset += usize::from(matches!(self.peek_byte(), Some(b'+' | b'-')));
            self.expect_digits()?;
        }
        Ok(&self.text[start..self.offset])
    }

    fn expect_digits(&mut self) -> Result<()> {
        let start = self.offset;
        while let Some(b'0'..=b'9') = self.peek_byte() {
            self.offset += 1;
        }
        if self.offset > start { Ok(()) } else { Err(self.expected_token_error("a digit")) }
    }

    fn parse_string(&mut self) -> Result<Cow<'a, str>> {
        let quote_offset = self.offset;
        self.offset += 1;
        let mut decoded = String::new();
        loop {
            let start = self.offset;
            self.offset += count_plain_bytes(&self.text.as_bytes()[start..]);
            let segment = &self.text[start..self.offset];
            match self.peek_byte() {
                Some(b'"') => {
                    self.offset += 1;
                    return Ok(if decoded.is_empty() {
                        segment.into()
                    } else {
                        (decoded + segment).into()
                    });
                }
                Some(b'\\') => {
                    decoded.push_str(segment);
                    decoded.push(self.parse_escape()?);
                }
                None | Some(b'\n' | b'\r') => {
                    let error = self
                        .source
                        .syntax_error(quote_offset, "this string is not closed on its line");
                    return Err(
                        error.with_hint("add the closing quote, or write a line break as \\n")
                    );
                }
                Some(_) => {
                    let error = self
                        .source
                        .syntax_error(self.offset, "a string contains a control character");
                    return Err(error.with_hint("write it as an escape, such as \\t for a tab"));
                }
            }
        }
    }

    fn parse_escape(&mut self) -> Result<char> {
        let escape = match self.text.as_bytes().get(self.offset + 1) {
            Some(byte @ (b'"' | b'\\' | b'/')) => Some((char::from(*byte), 2)),
            Some(b'b') => Some(('\x08', 2)),
            Some(b'f') => Some(('\x0c', 2)),
            Some(b'n') => Some(('\n', 2)),
            Some(b'r') => Some(('\r', 2)),
            Some(b't') => Some(('\t', 2)),
            _ => parse_utf16_escape(&self.text[self.offset..]),
        };
        let (c, length) = escape.ok_or_else(|| {
            self.source
                .syntax_error(self.offset, "unknown escape")
                .with_hint("write a backslash as \\\\")
        })?;
        self.offset += length;
        Ok(c)
    }
}

#[cfg(test)]
mod tests {
    use crate::format::document::{self, Document, Format};
    use serde_json::json;

    fn parse_json(text: &str) -> String {
        document::parse_user_json("f", text.as_bytes())
            .map_or_else(|error| error.to_string(), |value| value.to_string())
    }

    #[test]
    fn duplicate_keys_keep_their_first_position_and_last_value() {
        assert_eq!(parse_json(r#"{"7": 1, "a": 2, "7": 3, "1": 4}"#), r#"{"7":3,"a":2,"1":4}"#);
        let many: Vec<_> = (0..40).map(|index| format!("\"k{}\": {index}", index % 2)).collect();
        assert_eq!(parse_json(&format!("{{{}}}", many.join(","))), r#"{"k0":38,"k1":39}"#);
    }

    #[test]
    fn scalars_round_trip() {
        let numbers = "[18446744073709551615,-89014103211118510720,0.1]";
        assert_eq!(parse_json(&format!("\u{feff}{numbers}\r\n")), numbers);
        assert_eq!(parse_json(r#""\ud83d\ude00\/\u00e9\ud800\u0041""#), "\"😀/é\u{fffd}A\"");
    }

    #[test]
    fn an_error_has_its_location_and_cause() {
        for (text, location, cause) in [
            ("", "f:1:1:", "empty"),
            ("{\r\n \"é\": demo}", "f:2:7:", "double quotes"),
            ("[1,\n]", "f:2:1:", "trailing comma"),
            ("{// note\n}", "f:1:2:", "no comments"),
            ("{'a': 1}", "f:1:2:", "double quotes"),
            ("[\"a\nb\"]", "f:1:2:", "not closed"),
            (r#""C:\data""#, "f:1:4:", "backslash"),
            ("[01]", "f:1:3:", "expected `,` or `]`"),
            ("1e999", "f:1:1:", "too large"),
            ("{} {}", "f:1:4:", "the end of the text"),
            (&"[".repeat(100_000), "f:1:101:", "deeper than 100"),
        ] {
            let error = parse_json(text);
            assert!(
                error.starts_with(location) && error.contains(cause) && error.contains("JSON"),
                "{error}"
            );
        }
    }

    #[test]
    fn invalid_program_output_is_replaced() {
        let value = document::parse_json_lossy(b"[\"a\xff\", \"\\udc00\"]").unwrap();
        assert_eq!(value, json!(["a\u{fffd}", "\u{fffd}"]));
        assert!(
            document::parse_json_lossy(b"log\n{}")
                .unwrap_err()
                .message()
                .ends_with("line 1, column 1")
        );
    }

    #[test]
    fn program_output_is_limited_by_memory_rather_than_by_length() {
        let zeros = format!("[{}0]", "0,".repeat(3_000_000));
        let error = document::parse_json_lossy(zeros.as_bytes()).unwrap_err();
        assert!(error.message().contains("limit is 256 MiB"), "{error}");
        let text = json!(format!("\"\\{zeros}"));
        assert_eq!(document::parse_json_lossy(text.to_string().as_bytes()).unwrap(), text);
    }

    #[test]
    fn an_object_is_never_mistaken_for_a_number() {
        let text = r#"{"$serde_json::private::Number":"1"}"#;
        assert!(document::parse_json_lossy(text.as_bytes()).unwrap().is_object());
    }

    #[test]
    fn a_special_byte_is_found_at_every_offset() {
        for special in [b'"', b'\\', 0, 0x1f] {
            for plain in (b' '..=255).filter(|byte| !matches!(byte, b'"' | b'\\')) {
                for offset in 0..20 {
                    let mut bytes = [plain; 20];
                    bytes[offset] = special;
                    assert_eq!(super::count_plain_bytes(&bytes), offset);
                }
            }
        }
    }

    #[test]
    fn a_stored_file_may_nest_deeper_than_what_it_wraps() {
        let deep = "[".repeat(200) + &"]".repeat(200);
        assert!(document::parse_json_lossy(deep.as_bytes()).is_err());
        assert_eq!(document::parse_stored_json(deep.as_bytes()).unwrap().to_string(), deep);
    }

    #[test]
    fn fields_accept_both_spellings_and_locate_their_values() {
        let text = br#"{"model_id": null, "modelId": 3.10, "url": null}"#;
        let document = Document::from_bytes("f", text, Format::Json).unwrap();
        let root = document.root();
        let error = root.get_field("model_id").unwrap().expect_string("model_id").unwrap_err();
        assert_eq!(error.to_string(), "f:1:31: model_id must be a string, not 3.10");
        let error = root.require_field("url", "the model").unwrap_err();
        assert_eq!(error.to_string(), "f:1:1: the model lacks the field \"url\"");
    }
}
