//! A YAML 1.2 parser with the core schema, for a single document that is representable as JSON.
//!
//! It is a recursive descent parser without backtracking. A scalar is parsed before it is known to
//! be a key or a value, so it remains a [`ParsedNode`] until the following token decides that.

mod block;
mod compose;
mod cursor;
mod flow;
mod properties;
mod scalars;

use std::borrow::Cow;
use std::collections::HashMap;

use super::source::Source;
use super::tree::{NodeId, Tree};
use crate::base::error::Result;
use block::BlockContext;
use compose::{Anchor, ExpansionCounts};
use cursor::Cursor;
use properties::Properties;

struct YamlParser<'a> {
    source: &'a Source<'a>,
    cursor: Cursor<'a>,
    tree: Tree,
    /// The number of open collections.
    depth: usize,
    /// Each `%TAG` handle's prefix.
    tag_handles: HashMap<&'a str, &'a str>,
    anchors: HashMap<&'a str, Anchor>,
    expansion: ExpansionCounts,
}

/// A node that has been parsed but not yet added to the tree.
struct ParsedNode<'a> {
    offset: usize,
    properties: Properties<'a>,
    content: Content<'a>,
}

enum Content<'a> {
    /// An unquoted scalar, whose text determines its type. An omitted node has empty text.
    Plain(Cow<'a, str>),
    /// A quoted or block scalar.
    Quoted(Cow<'a, str>),
    Collection(NodeId),
    Alias(NodeId),
}

impl<'a> ParsedNode<'a> {
    fn new_empty(offset: usize, properties: Properties<'a>) -> Self {
        Self { offset, properties, content: Content::Plain("".into()) }
    }
}

/// Returns the tree and the id of its root. Fails with the first syntax error.
pub fn parse_yaml(source: &Source<'_>) -> Result<(Tree, NodeId)> {
    let is_forbidden = |byte: u8| byte < b' ' && !matches!(byte, b'\t' | b'\n' | b'\r');
    if let Some(offset) = source.text.bytes().position(is_forbidden) {
        let error = source.expected_token_error(offset, "printable text");
        return Err(error.with_hint("write a control character as an escape in double quotes"));
    }
    let mut parser = YamlParser {
        source,
        cursor: Cursor::new(&source.text),
        tree: Tree::default(),
        depth: 0,
        tag_handles: HashMap::new(),
        anchors: HashMap::new(),
        expansion: ExpansionCounts::default(),
    };
    let root = parser.parse_document()?;
    Ok((parser.tree, root))
}

impl YamlParser<'_> {
    fn parse_document(&mut self) -> Result<NodeId> {
        self.skip_end_markers()?;
        if self.cursor.peek().is_none() {
            return Err(self.source.syntax_error(0, "the file is empty: it contains no document"));
        }
        let has_directives = self.parse_directives()?;
        if !self.cursor.consume_marker("---") && has_directives {
            return Err(self
                .source
                .expected_token_error(self.cursor.offset, "`---` after the directives"));
        }
        let root = self.parse_block_node(-1, BlockContext::Value)?;
        let root = self.add_value(root)?;
        self.cursor.skip_to_content();
        if !self.cursor.is_at_document_end() {
            return Err(self.unexpected_content_error());
        }
        self.skip_end_markers()?;
        if self.cursor.peek().is_some() {
            let error =
                self.source.syntax_error(self.cursor.offset, "a second document starts here");
            return Err(error.with_hint("keep one document in a file"));
        }
        Ok(root)
    }

    /// Skips to the next content that is not `...`.
    fn skip_end_markers(&mut self) -> Result<()> {
        self.cursor.skip_to_content();
        while self.cursor.consume_marker("...") {
            self.expect_line_end()?;
            self.cursor.skip_to_content();
        }
        Ok(())
    }

    /// Parses the lines that start with `%`, and returns whether there were any.
    fn parse_directives(&mut self) -> Result<bool> {
        let (start, mut has_version) = (self.cursor.offset, false);
        while self.cursor.get_column() == 0 && self.cursor.peek() == Some(b'%') {
            let offset = self.cursor.offset;
            let is_valid = match self.cursor.consume_word() {
                "%YAML" => {
                    let minor = self.cursor.consume_word().strip_prefix("1.");
                    let is_supported = minor.is_some_and(|minor| minor.parse::<u32>().is_ok());
                    !std::mem::replace(&mut has_version, true) && is_supported
                }
                "%TAG" => {
                    let (handle, prefix) = (self.cursor.consume_word(), self.cursor.consume_word());
                    let is_well_formed =
                        handle.starts_with('!') && handle.ends_with('!') && !prefix.is_empty();
                    is_well_formed && self.tag_handles.insert(handle, prefix).is_none()
                }
                // The standard reserves other directives and requires parsers to ignore them.
                _ => {
                    self.cursor.consume_line();
                    true
                }
            };
            if !is_valid {
                return Err(self
                    .source
                    .syntax_error(offset, "this directive is malformed or repeated"));
            }
            self.expect_line_end()?;
            self.cursor.skip_to_content();
        }
        Ok(self.cursor.offset > start)
    }

    /// Fails unless only whitespace and a comment remain on this line.
    fn expect_line_end(&mut self) -> Result<()> {
        if self.cursor.skip_to_line_end() {
            return Ok(());
        }
        Err(self.source.expected_token_error(self.cursor.offset, "the end of the line"))
    }
}
