//! Parses plain, quoted and block scalars.

use std::borrow::Cow;
use std::iter::repeat_n;

use super::YamlParser;
use super::cursor::is_flow_indicator;
use super::flow::Context;
use crate::base::error::{Error, Result};
use crate::format::document::{parse_hex, parse_utf16_escape};

const BLANKS: [char; 2] = [' ', '\t'];

/// Appends a space for a single line break, and otherwise `break_count - 1` newlines.
fn fold_line_breaks(text: &mut String, break_count: usize) {
    if break_count == 1 { text.push(' ') } else { text.extend(repeat_n('\n', break_count - 1)) }
}

/// How a block scalar treats its trailing line breaks.
#[derive(Clone, Copy)]
enum Chomping {
    Strip,
    Clip,
    Keep,
}

impl<'a> YamlParser<'a> {
    /// Parses a plain scalar, which continues on lines indented more than `parent_indent`.
    pub(super) fn parse_plain_scalar(
        &mut self,
        parent_indent: isize,
        context: Context,
    ) -> Result<Cow<'a, str>> {
        let is_reserved = match self.cursor.peek() {
            Some(b'-' | b'?' | b':') => context.is_separator(self.cursor.peek_at(1)),
            first => first.is_none_or(|first| b",[]{}#&*!|>%@`".contains(&first)),
        };
        if is_reserved {
            let error = self.source.expected_token_error(self.cursor.offset, "a value");
            return Err(error.with_hint("put text that starts with this character in quotes"));
        }
        let mut text = Cow::from(self.parse_plain_line(context));
        loop {
            let end = self.cursor;
            let break_count = self.cursor.consume_line_breaks();
            let is_continuation = break_count > 0
                && self.cursor.indent > parent_indent
                && !self.cursor.is_at_document_end();
            let line = if is_continuation { self.parse_plain_line(context) } else { "" };
            if line.is_empty() {
                self.cursor = end;
                return Ok(text);
            }
            fold_line_breaks(text.to_mut(), break_count);
            text.to_mut().push_str(line);
        }
    }

    fn parse_plain_line(&mut self, context: Context) -> &'a str {
        let cursor = &mut self.cursor;
        let start = cursor.offset;
        loop {
            match cursor.peek() {
                None | Some(b'\n' | b'\r') => break,
                Some(b':') if context.is_separator(cursor.peek_at(1)) => break,
                Some(b'#') if cursor.is_at_comment() => break,
                Some(byte) if context == Context::Flow && is_flow_indicator(byte) => break,
                Some(_) => cursor.offset += 1,
            }
        }
        cursor.text[start..cursor.offset].trim_end_matches(BLANKS)
    }

    /// Parses a single-quoted or double-quoted scalar.
    pub(super) fn parse_quoted_scalar(&mut self, parent_indent: isize) -> Result<Cow<'a, str>> {
        let quote_offset = self.cursor.offset;
        let quote = if self.cursor.peek() == Some(b'"') { b'"' } else { b'\'' };
        let is_special =
            |byte| byte == quote || matches!(byte, b'\n' | b'\r') || byte == b'\\' && quote == b'"';
        self.cursor.offset += 1;
        let mut text = String::new();
        loop {
            let segment = self.cursor.consume_while(|byte| !is_special(byte));
            if self.cursor.consume_byte(quote) {
                if !(quote == b'\'' && self.cursor.consume_byte(quote)) {
                    return Ok(if text.is_empty() {
                        segment.into()
                    } else {
                        (text + segment).into()
                    });
                }
                text.extend([segment, "'"]);
            } else if !self.cursor.consume_byte(b'\\') {
                text.push_str(segment.trim_end_matches(BLANKS));
                fold_line_breaks(
                    &mut text,
                    self.consume_quoted_line_breaks(quote_offset, parent_indent)?,
                );
            } else if matches!(self.cursor.peek(), None | Some(b'\n' | b'\r')) {
                text.push_str(segment);
                text.extend(repeat_n(
                    '\n',
                    self.consume_quoted_line_breaks(quote_offset, parent_indent)? - 1,
                ));
            } else {
                text.push_str(segment);
                text.push(self.parse_escape()?);
            }
        }
    }

    /// Advances to the next line of a quoted scalar, and returns the number of breaks (at least 1).
    fn consume_quoted_line_breaks(
        &mut self,
        quote_offset: usize,
        parent_indent: isize,
    ) -> Result<usize> {
        let break_count = self.cursor.consume_line_breaks();
        if self.cursor.is_at_document_end() || self.cursor.indent <= parent_indent {
            let error = self.source.syntax_error(quote_offset, "this quote is not closed");
            return Err(
                error.with_hint("close it, and indent each further line of the text with spaces")
            );
        }
        Ok(break_count)
    }

    /// Parses the escape sequence whose backslash was just consumed.
    fn parse_escape(&mut self) -> Result<char> {
        let offset = self.cursor.offset - 1;
        let text = &self.cursor.text[offset..];
        let parse_code_point =
            |digits| Some((char::from_u32(parse_hex(&text[2..], digits)?)?, 2 + digits));
        let escape = match self.cursor.peek() {
            Some(b'x') => parse_code_point(2),
            Some(b'u') => parse_utf16_escape(text),
            Some(b'U') => parse_code_point(8),
            letter => letter.and_then(decode_short_escape).map(|c| (c, 2)),
        };
        let (c, length) = escape.ok_or_else(|| {
            let hint = "write a backslash as \\\\, or put the text in single quotes";
            self.source.syntax_error(offset, "unknown escape").with_hint(hint)
        })?;
        self.cursor.offset = offset + length;
        Ok(c)
    }

    /// Parses a `|` or `>` scalar, leaving the cursor at the content of the following line.
    pub(super) fn parse_block_scalar(&mut self, parent_indent: isize) -> Result<String> {
        let folded = self.cursor.peek() == Some(b'>');
        let (indent, chomping) = self.parse_block_header(parent_indent)?;
        let indent = indent.map_or_else(|| self.detect_indent(parent_indent), Ok)?;
        let (mut text, mut break_count, mut was_foldable) = (String::new(), 0, false);
        while self.cursor.consume_line_break() {
            let Some(line) = self.parse_block_line(indent)? else { break };
            if !line.is_empty() {
                // Line breaks around more-indented lines are not folded.
                let is_foldable = folded && !line.starts_with(BLANKS);
                if is_foldable && was_foldable {
                    fold_line_breaks(&mut text, break_count)
                } else {
                    text.extend(repeat_n('\n', break_count))
                }
                text.push_str(line);
                (break_count, was_foldable) = (0, is_foldable);
            }
            break_count += 1;
        }
        let kept_break_count = match chomping {
            Chomping::Strip => 0,
            Chomping::Clip => usize::from(!text.is_empty()),
            Chomping::Keep => break_count,
        };
        text.extend(repeat_n('\n', kept_break_count));
        Ok(text)
    }

    /// Returns the explicit indentation, if any, and the chomping mode.
    fn parse_block_header(&mut self, parent_indent: isize) -> Result<(Option<isize>, Chomping)> {
        let (mut indent, mut chomping) = (None, None);
        loop {
            self.cursor.offset += 1;
            match (self.cursor.peek(), indent, chomping) {
                // At the root, emitters count from column 0 rather than -1.
                (Some(digit @ b'1'..=b'9'), None, _) => {
                    indent = Some(parent_indent.max(0) + isize::from(digit - b'0'))
                }
                (Some(b'-'), _, None) => chomping = Some(Chomping::Strip),
                (Some(b'+'), _, None) => chomping = Some(Chomping::Keep),
                _ => break,
            }
        }
        let hint =
            |error: Error| error.with_hint("start the text on the next line, or put it in quotes");
        self.expect_line_end().map_err(hint)?;
        Ok((indent, chomping.unwrap_or(Chomping::Clip)))
    }

    /// Returns the indentation of the block scalar's first non-blank line.
    fn detect_indent(&self, parent_indent: isize) -> Result<isize> {
        let (mut cursor, mut max_blank_indent) = (self.cursor, 0);
        while cursor.consume_line_break()
            && cursor.find_leading_tab().is_none()
            && matches!(cursor.peek(), None | Some(b'\n' | b'\r'))
        {
            max_blank_indent = max_blank_indent.max(cursor.indent);
        }
        let has_text = cursor.line_start != self.cursor.line_start
            && cursor.indent > parent_indent
            && !cursor.is_at_document_end();
        if !has_text {
            return Ok(max_blank_indent.max(parent_indent + 1));
        }
        if max_blank_indent > cursor.indent {
            let error = self.source.syntax_error(
                cursor.offset,
                "a blank line above has more spaces than this first line of text",
            );
            return Err(error.with_hint("remove the spaces from that line"));
        }
        Ok(cursor.indent)
    }

    /// Returns this line without `indent`, or `None` if the block scalar has ended.
    fn parse_block_line(&mut self, indent: isize) -> Result<Option<&'a str>> {
        let cursor = &mut self.cursor;
        if cursor.offset == cursor.line_start && cursor.is_at_document_end() {
            return Ok(None);
        }
        if cursor.indent >= indent {
            cursor.offset = cursor.line_start + indent as usize;
            return Ok(Some(cursor.consume_line()));
        }
        match (cursor.find_leading_tab(), cursor.peek()) {
            (Some(tab), _) => Err(self.tab_error(tab)),
            (None, None | Some(b'\n' | b'\r')) => Ok(Some("")),
            (None, Some(_)) => Ok(None),
        }
    }
}

fn decode_short_escape(letter: u8) -> Option<char> {
    Some(match letter {
        b' ' | b'\t' | b'"' | b'/' | b'\\' => char::from(letter),
        b'0' => '\0',
        b'a' => '\x07',
        b'b' => '\x08',
        b't' => '\t',
        b'n' => '\n',
        b'v' => '\x0b',
        b'f' => '\x0c',
        b'r' => '\r',
        b'e' => '\x1b',
        b'N' => '\u{85}',
        b'_' => '\u{a0}',
        b'L' => '\u{2028}',
        b'P' => '\u{2029}',
        _ => return None,
    })
}
