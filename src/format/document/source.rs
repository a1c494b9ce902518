//! A document's source text, and the conversion of offsets to lines and columns.

use std::borrow::Cow;
use std::fmt::Display;
use std::sync::OnceLock;

use super::{Format, MAX_NODES};
use crate::base::error::{Error, Result, SourceLocation};

/// Offsets are 32 bits wide, and must also address the decoded text that follows the source.
const MAX_SOURCE_BYTES: usize = 1 << 30;
/// The interval between indexed positions, in bytes. It bounds the cost of finding a location.
const INDEX_STRIDE: usize = 512;
/// The number of characters in an excerpt on each side of its position.
const EXCERPT_RADIUS: usize = 60;

#[derive(Debug)]
pub struct Source<'a> {
    pub file: String,
    pub format: Format,
    /// The source text, without a byte order mark.
    pub text: Cow<'a, str>,
    /// The position of every `INDEX_STRIDE`th byte, computed on first use.
    position_index: OnceLock<Vec<Position>>,
}

#[derive(Clone, Copy, Debug)]
struct Position {
    line: usize,
    column: usize,
}

impl<'a> Source<'a> {
    /// Fails unless `bytes` is UTF-8.
    pub fn new(file: &str, bytes: &'a [u8], format: Format) -> Result<Self> {
        if bytes.len() > MAX_SOURCE_BYTES {
            return Err(Error::new(format!("{file} is over {} GiB", MAX_SOURCE_BYTES >> 30)));
        }
        let bytes = bytes.trim_prefix("\u{feff}".as_bytes());
        let source =
            |text| Self { file: file.into(), format, text, position_index: OnceLock::new() };
        // A document starts with an ASCII character or a byte order mark, which identifies UTF-16.
        if let [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [1..=127, 0, _, 0, ..] | [0, 1..=127, 0, ..] =
            bytes
        {
            let error = source(Cow::from("")).syntax_error(0, "the text is UTF-16, not UTF-8");
            return Err(error.with_hint("save the file as UTF-8"));
        }
        match str::from_utf8(bytes) {
            Ok(text) => Ok(source(text.into())),
            Err(error) => Err(source(String::from_utf8_lossy(bytes))
                .syntax_error(error.valid_up_to(), "the text is not UTF-8")
                .with_hint("save the file as UTF-8")),
        }
    }

    pub fn into_owned(self) -> Source<'static> {
        let Self { file, format, text, position_index } = self;
        Source { file, format, text: text.into_owned().into(), position_index }
    }

    /// Fails at `offset` if `node_count` exceeds `MAX_NODES`.
    #[inline(always)]
    pub fn check_node_count(&self, node_count: usize, offset: usize) -> Result<()> {
        if node_count < MAX_NODES { Ok(()) } else { Err(self.node_count_error(offset)) }
    }

    fn node_count_error(&self, offset: usize) -> Error {
        Error::new(format!("the document has more than {MAX_NODES} values and keys"))
            .with_location(self.get_location(offset))
            .with_hint("move large data into a mounted file")
    }

    /// Returns a syntax error located at `offset`.
    pub fn syntax_error(&self, offset: usize, message: impl Display) -> Error {
        Error::new(format!("invalid {}: {message}", self.format.name()))
            .with_location(self.get_location(offset))
    }

    /// Returns the error "expected `expected`, found ..." for the character at `offset`.
    pub fn expected_token_error(&self, offset: usize, expected: &str) -> Error {
        let found = match self.text.get(offset..).and_then(|rest| rest.chars().next()) {
            None => "the end of the text".into(),
            Some('\n' | '\r') => "the end of the line".into(),
            Some(c) if c.is_ascii_graphic() => format!("`{c}`"),
            Some(c) if c.is_control() || c.is_whitespace() => format!("U+{:04X}", c as u32),
            Some(c) => format!("`{c}` (U+{:04X})", c as u32),
        };
        self.syntax_error(offset, format!("expected {expected}, found {found}"))
    }

    /// Adds a hint to `error` if its likely cause is text pasted from a chat or a web page.
    pub fn add_paste_hint(&self, error: Error) -> Error {
        if self.text.trim_start().starts_with("```") {
            return error.with_hint("remove the Markdown fence (```) around the text");
        }
        let has_no_break_space = |line: &str| {
            let before = line.split_once('\u{a0}').map(|(before, _)| before);
            before.is_some_and(|before| before.trim().is_empty() || before.ends_with([':', '-']))
        };
        // The parser may only detect the error on the following line.
        let line = error.location().map_or(0, |location| location.line);
        let mut nearby_lines = self.text.lines().zip(1..=line).skip(line.saturating_sub(2));
        match nearby_lines.find(|(text, _)| has_no_break_space(text)) {
            Some((_, line)) => error.with_hint(format!(
                "replace the no-break space (U+00A0) on line {line} by a space"
            )),
            None => error,
        }
    }

    pub fn depth_error(&self, offset: usize, limit: usize) -> Error {
        let message = format!("the {} is nested deeper than {limit} levels", self.format.name());
        Error::new(message).with_location(self.get_location(offset))
    }

    pub fn get_location(&self, offset: usize) -> SourceLocation {
        let offset = offset.min(self.text.len());
        let positions = self.position_index.get_or_init(|| {
            let mut positions = vec![Position { line: 1, column: 1 }];
            for index in 0..self.text.len() / INDEX_STRIDE {
                positions.push(self.advance_position(
                    positions[index],
                    index * INDEX_STRIDE,
                    (index + 1) * INDEX_STRIDE,
                ));
            }
            positions
        });
        let Position { line, column } = self.advance_position(
            positions[offset / INDEX_STRIDE],
            offset - offset % INDEX_STRIDE,
            offset,
        );
        SourceLocation { file: self.file.clone(), line, column, excerpt: self.get_excerpt(offset) }
    }

    /// Returns the position of the offset `to`, given the `position` of the offset `from`.
    fn advance_position(&self, mut position: Position, from: usize, to: usize) -> Position {
        let bytes = self.text.as_bytes();
        for offset in from..to {
            match bytes[offset] {
                b'\r' if bytes.get(offset + 1) == Some(&b'\n') => {}
                b'\r' | b'\n' => position = Position { line: position.line + 1, column: 1 },
                // UTF-8 continuation bytes.
                0x80..0xc0 => {}
                _ => position.column += 1,
            }
        }
        position
    }

    fn get_excerpt(&self, offset: usize) -> Option<(String, usize)> {
        let (before, after) = self.text.split_at_checked(offset)?;
        let is_in_line = |c: &char| !matches!(c, '\n' | '\r');
        let before: Vec<char> =
            before.chars().rev().take_while(is_in_line).take(EXCERPT_RADIUS).collect();
        let after = after.chars().take_while(is_in_line).take(EXCERPT_RADIUS);
        let excerpt: String = before.iter().rev().copied().chain(after).collect();
        (!excerpt.trim().is_empty()).then_some((excerpt, before.len()))
    }
}
