//! Parses anchors and tags, and resolves the type of a scalar.

use super::YamlParser;
use super::compose::Anchor;
use super::cursor::is_separator;
use super::flow::Context;
use crate::base::error::Result;
use crate::base::text;
use crate::format::document::tree::ValueType;
use crate::format::number;

const CORE_PREFIX: &str = "tag:yaml.org,2002:";

/// A node's anchor and tag, each with its source offset.
#[derive(Clone, Copy, Default)]
pub struct Properties<'a> {
    pub anchor: Option<(usize, &'a str)>,
    pub tag: Option<(usize, Tag)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tag {
    Core(ValueType),
    /// `!!int`, which accepts fewer values than `ValueType::Number`.
    Integer,
    /// An unknown tag. It is ignored, and its scalar is a string.
    Other,
}

impl Tag {
    fn from_name(prefix: &str, suffix: &str) -> Self {
        // Truncation bounds the cost of a long prefix that is used many times.
        let name = [text::truncate(prefix, 64), suffix].concat();
        match name.strip_prefix(CORE_PREFIX) {
            Some("null") => Self::Core(ValueType::Null),
            Some("bool") => Self::Core(ValueType::Boolean),
            Some("int") => Self::Integer,
            Some("float") => Self::Core(ValueType::Number),
            Some("str") => Self::Core(ValueType::String),
            Some("seq") => Self::Core(ValueType::List),
            Some("map") => Self::Core(ValueType::Object),
            _ => Self::Other,
        }
    }

    /// Returns the type of a scalar with this tag, or `None` if `text` is invalid for the tag.
    pub fn resolve_type(self, text: &str) -> Option<ValueType> {
        match self {
            Self::Other | Self::Core(ValueType::String) => Some(ValueType::String),
            Self::Integer => {
                Self::Core(ValueType::Number).resolve_type(text).filter(|_| is_integer(text))
            }
            Self::Core(value_type) => {
                (resolve_plain_type(text) == value_type).then_some(value_type)
            }
        }
    }
}

/// Returns the type that the core schema assigns to the unquoted scalar `text`.
pub fn resolve_plain_type(text: &str) -> ValueType {
    match text {
        "" | "~" | "null" | "Null" | "NULL" => ValueType::Null,
        "true" | "True" | "TRUE" | "false" | "False" | "FALSE" => ValueType::Boolean,
        // A float that overflows is a string: PyYAML leaves a hash such as 12e45678 unquoted.
        _ if (is_integer(text) || is_float(text)) && number::parse_number(text).is_some() => {
            ValueType::Number
        }
        _ => ValueType::String,
    }
}

/// Returns whether `text` is an infinity or NaN, which JSON cannot represent.
pub fn is_not_finite(text: &str) -> bool {
    matches!(strip_sign(text), ".inf" | ".Inf" | ".INF") || matches!(text, ".nan" | ".NaN" | ".NAN")
}

fn strip_sign(text: &str) -> &str {
    text.trim_prefix(['-', '+'])
}

fn is_integer(text: &str) -> bool {
    let (digits, radix) = match text.split_at_checked(2) {
        Some(("0x", digits)) => (digits, 16),
        Some(("0o", digits)) => (digits, 8),
        _ => (strip_sign(text), 10),
    };
    !digits.is_empty() && digits.chars().all(|digit| digit.is_digit(radix))
}

/// Rust's parser accepts the floats of the core schema, but also words such as `inf`.
fn is_float(text: &str) -> bool {
    strip_sign(text).starts_with(|c: char| c == '.' || c.is_ascii_digit())
        && text.parse::<f64>().is_ok()
}

impl<'a> YamlParser<'a> {
    /// Parses the anchor and the tag at the cursor, and the whitespace after them.
    pub(super) fn parse_properties(&mut self, context: Context) -> Result<Properties<'a>> {
        let mut properties = Properties::default();
        loop {
            let (offset, mut next) = (self.cursor.offset, Properties::default());
            match self.cursor.peek() {
                Some(b'&') => {
                    let name = self.parse_anchor_name()?;
                    self.anchors.insert(name, Anchor { offset, node: None });
                    next.anchor = Some((offset, name));
                }
                Some(b'!') => next.tag = Some((offset, self.parse_tag()?)),
                _ => return Ok(properties),
            }
            let after = self.cursor.peek();
            if !context.is_separator(after) || matches!(after, Some(b'[' | b'{')) {
                let error = self
                    .source
                    .expected_token_error(self.cursor.offset, "a space after the anchor or tag");
                return Err(error.with_hint("put text that starts with & or ! in quotes"));
            }
            properties = self.merge_properties(properties, next)?;
            self.cursor.skip_blanks();
        }
    }

    pub(super) fn merge_properties(
        &self,
        first: Properties<'a>,
        second: Properties<'a>,
    ) -> Result<Properties<'a>> {
        let second_anchor = first.anchor.and(second.anchor).map(|(offset, _)| offset);
        if let Some(offset) = second_anchor.or(first.tag.and(second.tag).map(|(offset, _)| offset))
        {
            return Err(self
                .source
                .syntax_error(offset, "a value takes one anchor and one tag at most"));
        }
        Ok(Properties { anchor: first.anchor.or(second.anchor), tag: first.tag.or(second.tag) })
    }

    /// Parses the name after `&` or `*`.
    pub(super) fn parse_anchor_name(&mut self) -> Result<&'a str> {
        self.cursor.offset += 1;
        match self.cursor.consume_while(|byte| !Context::Flow.is_separator(Some(byte))) {
            "" => Err((self
                .source
                .expected_token_error(self.cursor.offset, "the name of an anchor or alias"))
            .with_hint("put text that starts with & or * in quotes")),
            name => Ok(name),
        }
    }

    fn parse_tag(&mut self) -> Result<Tag> {
        let offset = self.cursor.offset;
        if self.cursor.peek_at(1) == Some(b'<') {
            self.cursor.offset += 2;
            let name = self.cursor.consume_while(|byte| byte != b'>' && !is_separator(Some(byte)));
            if name.is_empty() || !self.cursor.consume_byte(b'>') {
                return Err(self
                    .source
                    .expected_token_error(self.cursor.offset, "a tag that ends with `>`"));
            }
            return Ok(Tag::from_name("", name));
        }
        let is_uri_byte =
            |byte: u8| byte.is_ascii_alphanumeric() || b"-#;/?:@&=+$_.!~*'()%".contains(&byte);
        let tag_text = self.cursor.consume_while(is_uri_byte);
        let (handle, suffix) = tag_text.split_at(tag_text[1..].find('!').map_or(1, |end| end + 2));
        let standard =
            [("!", "!"), ("!!", CORE_PREFIX)].into_iter().find(|(known, _)| *known == handle);
        match self.tag_handles.get(handle).copied().or(standard.map(|(_, prefix)| prefix)) {
            _ if tag_text == "!" => Ok(Tag::Other),
            Some(prefix) if !suffix.is_empty() && !suffix.contains('!') => {
                Ok(Tag::from_name(prefix, suffix))
            }
            _ => Err((self
                .source
                .syntax_error(offset, "this tag is malformed, or no %TAG declares its handle"))
            .with_hint("put text that starts with ! in quotes")),
        }
    }
}
