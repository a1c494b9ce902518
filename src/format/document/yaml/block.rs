//! Parses block collections, whose structure is defined by indentation.

use super::compose::{Key, MappingBuilder};
use super::flow::Context;
use super::properties::Properties;
use super::{Content, ParsedNode, YamlParser};
use crate::base::error::{Error, Result};
use crate::format::document::tree::NodeId;

/// The token that precedes a node. It determines where a block collection may start.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BlockContext {
    /// `- `: on the same line or a later one.
    Item,
    /// `key:` or the start of the document: on a later line. A list may align with the key.
    Value,
    /// `? ` or its matching `: `: the rules of both other variants apply.
    Explicit,
}

impl<'a> YamlParser<'a> {
    /// Parses a node of the collection indented by `parent_indent`, which is -1 at the root.
    pub(super) fn parse_block_node(
        &mut self,
        parent_indent: isize,
        context: BlockContext,
    ) -> Result<ParsedNode<'a>> {
        let start = self.cursor.offset;
        // Properties on their own line belong to the mapping. On a key's line they belong to the key.
        let mut pending_properties = Properties::default();
        loop {
            self.cursor.skip_to_content();
            if self.is_node_omitted(parent_indent, context) {
                return Ok(ParsedNode::new_empty(start, pending_properties));
            }
            let start_cursor = self.cursor;
            let can_open_collection =
                start_cursor.is_at_line_start() || context != BlockContext::Value;
            let first_key = if start_cursor.is_at_indicator(b'-')
                || start_cursor.is_at_indicator(b'?')
            {
                None
            } else {
                let inline_properties = self.parse_properties(Context::Block)?;
                if self.cursor.skip_to_line_end() {
                    pending_properties =
                        self.merge_properties(pending_properties, inline_properties)?;
                    continue;
                }
                let mut node = self.parse_block_content(parent_indent, inline_properties)?;
                if !self.is_at_key_colon(start_cursor.line_start)? {
                    node.properties = self.merge_properties(pending_properties, node.properties)?;
                    return Ok(node);
                }
                Some(node)
            };
            if !can_open_collection {
                return Err(self.inline_collection_error());
            }
            if let Some(tab) = start_cursor.find_preceding_tab() {
                return Err(self.tab_error(tab));
            }
            let collection = match first_key {
                None if start_cursor.is_at_indicator(b'-') => self.parse_block_list()?,
                first_key => self.parse_block_mapping(
                    start_cursor.offset,
                    start_cursor.get_column(),
                    first_key,
                )?,
            };
            let content = Content::Collection(collection);
            return Ok(ParsedNode {
                offset: start_cursor.offset,
                properties: pending_properties,
                content,
            });
        }
    }

    /// Returns whether the next content belongs to an enclosing collection, so this node is empty.
    fn is_node_omitted(&self, parent_indent: isize, context: BlockContext) -> bool {
        let is_aligned_list = context != BlockContext::Item && self.cursor.is_at_indicator(b'-');
        let min_indent = if is_aligned_list { parent_indent } else { parent_indent + 1 };
        self.cursor.is_at_document_end()
            || self.cursor.is_at_line_start() && self.cursor.indent < min_indent
    }

    /// Parses any node except a block collection.
    fn parse_block_content(
        &mut self,
        parent_indent: isize,
        properties: Properties<'a>,
    ) -> Result<ParsedNode<'a>> {
        let offset = self.cursor.offset;
        let content = match self.cursor.peek() {
            Some(b'|' | b'>') => Content::Quoted(self.parse_block_scalar(parent_indent)?.into()),
            _ if self.cursor.is_at_indicator(b':') => {
                return Ok(ParsedNode::new_empty(offset, properties));
            }
            _ => self.parse_flow_content(parent_indent, Context::Block)?,
        };
        Ok(ParsedNode { offset, properties, content })
    }

    /// Returns whether a key's colon follows the node that began on the line at `line_start`.
    fn is_at_key_colon(&mut self, line_start: usize) -> Result<bool> {
        self.cursor.skip_blanks();
        // A block scalar ends at the start of the line after it.
        let after_block_scalar =
            self.cursor.line_start != line_start && self.cursor.is_at_line_start();
        if after_block_scalar || !self.cursor.is_at_indicator(b':') {
            return Ok(false);
        }
        if self.cursor.line_start == line_start {
            return Ok(true);
        }
        Err(self.indentation_error(
            "this key is inside the value that starts on an earlier line",
            "line it up with the keys beside it, or put text that holds `: ` in quotes",
        ))
    }

    fn parse_block_list(&mut self) -> Result<NodeId> {
        let (offset, column) = (self.cursor.offset, self.cursor.get_column());
        self.open_collection(offset)?;
        let mut items = Vec::new();
        while items.is_empty()
            || self.has_next_sibling(column)? && self.cursor.is_at_indicator(b'-')
        {
            self.cursor.offset += 1;
            let item = self.parse_block_node(column, BlockContext::Item)?;
            items.push(self.add_value(item)?);
        }
        Ok(self.close_list(offset, &items))
    }

    /// Parses a block mapping. If `first_key` is given, the cursor is at its colon.
    fn parse_block_mapping(
        &mut self,
        offset: usize,
        column: isize,
        mut first_key: Option<ParsedNode<'a>>,
    ) -> Result<NodeId> {
        self.open_collection(offset)?;
        let mut members = MappingBuilder::default();
        loop {
            let (key, value) = match first_key.take() {
                Some(key) => self.parse_implicit_member(column, key)?,
                None if self.cursor.is_at_indicator(b'?') => self.parse_explicit_member(column)?,
                None => {
                    let key = self.parse_next_key(column)?;
                    self.parse_implicit_member(column, key)?
                }
            };
            members.push(key, self.add_value(value)?);
            if !self.has_next_sibling(column)? {
                return self.close_mapping(offset, members);
            }
        }
    }

    fn parse_next_key(&mut self, column: isize) -> Result<ParsedNode<'a>> {
        let start_cursor = self.cursor;
        if start_cursor.is_at_indicator(b'-') {
            return Err(self.indentation_error(
                "expected a key, found a list item",
                "put it under a key that has no other value, or line it up with its list",
            ));
        }
        let properties = self.parse_properties(Context::Block)?;
        if !self.cursor.skip_to_line_end() {
            let key = self.parse_block_content(column, properties)?;
            if self.cursor.line_start == start_cursor.line_start
                && self.is_at_key_colon(start_cursor.line_start)?
            {
                return Ok(key);
            }
        }
        let error = self
            .source
            .syntax_error(start_cursor.offset, "expected a key, but no `: ` follows on this line");
        Err(error
            .with_hint("write `key: value` with a space, or indent text that continues a value"))
    }

    fn parse_implicit_member(
        &mut self,
        column: isize,
        key: ParsedNode<'a>,
    ) -> Result<(Key, ParsedNode<'a>)> {
        let key = self.add_key(key)?;
        self.cursor.offset += 1;
        Ok((key, self.parse_block_node(column, BlockContext::Value)?))
    }

    fn parse_explicit_member(&mut self, column: isize) -> Result<(Key, ParsedNode<'a>)> {
        let offset = self.cursor.offset;
        self.cursor.offset += 1;
        let key = self.parse_block_node(column, BlockContext::Explicit)?;
        let key = self.add_key(key)?;
        if !(self.has_next_sibling(column)? && self.cursor.is_at_indicator(b':')) {
            return Ok((key, ParsedNode::new_empty(offset, Properties::default())));
        }
        self.cursor.offset += 1;
        Ok((key, self.parse_block_node(column, BlockContext::Explicit)?))
    }

    /// Advances to the next content, and returns whether it is indented by `column`.
    fn has_next_sibling(&mut self, column: isize) -> Result<bool> {
        self.cursor.skip_to_content();
        let cursor = self.cursor;
        if cursor.is_at_document_end() {
            return Ok(false);
        }
        if !cursor.is_at_line_start()
            || cursor.indent > column
            || cursor.find_leading_tab().is_some()
        {
            return Err(self.unexpected_content_error());
        }
        Ok(cursor.indent == column)
    }

    /// Returns the error for content that belongs to no open collection.
    pub(super) fn unexpected_content_error(&self) -> Error {
        if self.cursor.is_at_line_start() {
            let hint = "line it up with the keys or the list items that it belongs with";
            return self
                .indentation_error("this line does not match the indentation above it", hint);
        }
        let error = self.source.expected_token_error(self.cursor.offset, "the end of the line");
        error.with_hint("if the whole value is text, put all of it in quotes")
    }

    /// Returns an error at this line's content, or a tab error if the line is indented with a tab.
    pub(super) fn indentation_error(&self, message: &str, hint: &str) -> Error {
        match self.cursor.find_leading_tab() {
            Some(tab) => self.tab_error(tab),
            None => self.source.syntax_error(self.cursor.content_start, message).with_hint(hint),
        }
    }

    pub(super) fn tab_error(&self, offset: usize) -> Error {
        self.source
            .syntax_error(offset, "a tab is used as indentation")
            .with_hint("indent with spaces")
    }

    fn inline_collection_error(&self) -> Error {
        let indicator = self.cursor.peek().map_or(' ', char::from);
        let message =
            format!("`{indicator} ` cannot start a list or a mapping in the middle of this line");
        let hint = "put text in quotes, or start the collection on a line of its own";
        self.source.syntax_error(self.cursor.offset, message).with_hint(hint)
    }
}
