//! Parses flow collections, `[...]` and `{...}`, and the nodes inside them.

use super::compose::{Key, MappingBuilder};
use super::cursor::{is_flow_indicator, is_separator};
use super::properties::Properties;
use super::{Content, ParsedNode, YamlParser};
use crate::base::error::Result;
use crate::format::document::tree::NodeId;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Context {
    Block,
    /// Inside brackets, where commas and brackets end a plain scalar.
    Flow,
}

impl Context {
    /// Returns whether a `:`, `-` or `?` before `byte` is an indicator rather than text.
    pub fn is_separator(self, byte: Option<u8>) -> bool {
        is_separator(byte) || self == Self::Flow && byte.is_some_and(is_flow_indicator)
    }
}

/// A flow collection that is being parsed.
#[derive(Clone, Copy)]
struct FlowCollection {
    offset: usize,
    closing_bracket: u8,
    /// The indentation of the enclosing block collection. Continuation lines must exceed it.
    parent_indent: isize,
}

impl<'a> YamlParser<'a> {
    pub(super) fn parse_flow_content(
        &mut self,
        parent_indent: isize,
        context: Context,
    ) -> Result<Content<'a>> {
        let collection = |closing_bracket| FlowCollection {
            offset: self.cursor.offset,
            closing_bracket,
            parent_indent,
        };
        Ok(match self.cursor.peek() {
            Some(b'[') => Content::Collection(self.parse_flow_list(collection(b']'))?),
            Some(b'{') => Content::Collection(self.parse_flow_mapping(collection(b'}'))?),
            Some(b'*') => Content::Alias(self.parse_alias()?),
            Some(b'"' | b'\'') => Content::Quoted(self.parse_quoted_scalar(parent_indent)?),
            _ => Content::Plain(self.parse_plain_scalar(parent_indent, context)?),
        })
    }

    fn parse_flow_list(&mut self, collection: FlowCollection) -> Result<NodeId> {
        self.open_collection(collection.offset)?;
        let mut items = Vec::new();
        while self.has_next_entry(collection, items.is_empty())? {
            items.push(self.parse_flow_item(collection)?);
        }
        Ok(self.close_list(collection.offset, &items))
    }

    /// Parses a list item, which may be a single-pair mapping without braces.
    fn parse_flow_item(&mut self, collection: FlowCollection) -> Result<NodeId> {
        let start_cursor = self.cursor;
        let explicit = start_cursor.is_at_indicator(b'?');
        let node = self.parse_flow_key(collection)?;
        let implicit =
            self.is_at_flow_colon(&node) && self.cursor.line_start == start_cursor.line_start;
        if !explicit && !implicit {
            return self.add_value(node);
        }
        self.open_collection(start_cursor.offset)?;
        let mut members = MappingBuilder::default();
        let (key, value) = self.parse_flow_member(collection, node)?;
        members.push(key, value);
        self.close_mapping(start_cursor.offset, members)
    }

    fn parse_flow_mapping(&mut self, collection: FlowCollection) -> Result<NodeId> {
        self.open_collection(collection.offset)?;
        let mut members = MappingBuilder::default();
        while self.has_next_entry(collection, members.is_empty())? {
            let key = self.parse_flow_key(collection)?;
            let (key, value) = self.parse_flow_member(collection, key)?;
            members.push(key, value);
        }
        self.close_mapping(collection.offset, members)
    }

    /// Consumes the opening bracket or a comma. Returns `false` after the closing bracket.
    fn has_next_entry(&mut self, collection: FlowCollection, is_first: bool) -> Result<bool> {
        let has_separator = is_first || self.cursor.peek() == Some(b',');
        if has_separator {
            self.cursor.offset += 1;
            self.skip_flow_whitespace(collection)?;
        }
        if self.cursor.consume_byte(collection.closing_bracket) {
            return Ok(false);
        }
        let expected = match self.cursor.peek() {
            _ if !has_separator => format!("`,` or `{}`", char::from(collection.closing_bracket)),
            Some(b',' | b']' | b'}') => {
                format!("a value or `{}`", char::from(collection.closing_bracket))
            }
            _ => return Ok(true),
        };
        Err(self.source.expected_token_error(self.cursor.offset, &expected))
    }

    /// Parses the first node of an entry, skipping an explicit `? `.
    fn parse_flow_key(&mut self, collection: FlowCollection) -> Result<ParsedNode<'a>> {
        self.cursor.offset += usize::from(self.cursor.is_at_indicator(b'?'));
        self.parse_flow_node(collection)
    }

    fn parse_flow_member(
        &mut self,
        collection: FlowCollection,
        key: ParsedNode<'a>,
    ) -> Result<(Key, NodeId)> {
        let (offset, has_value) = (key.offset, self.is_at_flow_colon(&key));
        let key = self.add_key(key)?;
        self.cursor.offset += usize::from(has_value);
        let value = if has_value {
            self.parse_flow_node(collection)?
        } else {
            ParsedNode::new_empty(offset, Properties::default())
        };
        Ok((key, self.add_value(value)?))
    }

    /// Returns whether a colon follows `key`. After a quoted key it needs no space, as in JSON.
    fn is_at_flow_colon(&self, key: &ParsedNode<'_>) -> bool {
        let is_delimited = matches!(key.content, Content::Quoted(_) | Content::Collection(_));
        self.cursor.peek() == Some(b':')
            && (is_delimited || Context::Flow.is_separator(self.cursor.peek_at(1)))
    }

    /// Parses a possibly empty node and the whitespace around it.
    fn parse_flow_node(&mut self, collection: FlowCollection) -> Result<ParsedNode<'a>> {
        let mut properties = Properties::default();
        self.skip_flow_whitespace(collection)?;
        while matches!(self.cursor.peek(), Some(b'&' | b'!')) {
            let next_properties = self.parse_properties(Context::Flow)?;
            properties = self.merge_properties(properties, next_properties)?;
            self.skip_flow_whitespace(collection)?;
        }
        let mut node = ParsedNode::new_empty(self.cursor.offset, properties);
        if !matches!(self.cursor.peek(), Some(b',' | b']' | b'}')) && !self.is_at_flow_colon(&node)
        {
            node.content = self.parse_flow_content(collection.parent_indent, Context::Flow)?;
            self.skip_flow_whitespace(collection)?;
        }
        Ok(node)
    }

    fn skip_flow_whitespace(&mut self, collection: FlowCollection) -> Result<()> {
        self.cursor.skip_to_content();
        let (cursor, closing_bracket) = (self.cursor, char::from(collection.closing_bracket));
        if cursor.is_at_document_end() {
            return Err(self.source.syntax_error(
                collection.offset,
                format!("this is never closed by `{closing_bracket}`"),
            ));
        }
        // The standard requires closing brackets to be indented, but most parsers do not.
        let is_closing = matches!(cursor.peek(), Some(b']' | b'}'));
        if cursor.is_at_line_start() && cursor.indent <= collection.parent_indent && !is_closing {
            let line = self.source.get_location(collection.offset).line;
            let message = format!("the bracket on line {line} is still open");
            return Err(self.indentation_error(
                &message,
                &format!("close it with `{closing_bracket}`, or indent this line"),
            ));
        }
        Ok(())
    }
}
