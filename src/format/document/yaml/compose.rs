//! Adds parsed nodes to the tree, resolving types, aliases and merge keys within their limits.

use super::properties::{Tag, is_not_finite, resolve_plain_type};
use super::{Content, ParsedNode, YamlParser};
use crate::base::error::{Error, Result};
use crate::base::text;
use crate::format::document::tree::{Member, NodeId, Tree, ValueType};
use crate::format::document::{MAX_BYTES, MAX_DEPTH};

/// The maximum number of values that all aliases together expand to.
const MAX_ALIASED_VALUES: usize = 100_000;
/// The maximum number of members that all merges copy. Nested merges copy a member repeatedly.
const MAX_MERGED_MEMBERS: usize = 1_000_000;

#[derive(Clone, Copy)]
pub struct Anchor {
    pub offset: usize,
    /// `None` while the anchored node is being parsed.
    pub node: Option<NodeId>,
}

/// The size that aliases and merges add. The tree shares their nodes, but consumers copy them.
#[derive(Default)]
pub struct ExpansionCounts {
    value_count: usize,
    byte_count: usize,
    merged_member_count: usize,
}

pub struct Key {
    node: NodeId,
    offset: usize,
    is_merge: bool,
}

/// A mapping that is being parsed.
#[derive(Default)]
pub struct MappingBuilder {
    entries: Vec<Member>,
    /// The source offset of each key. For an alias it differs from the offset of the anchored node.
    offsets: Vec<u32>,
    /// The index of the member whose key is `<<`.
    merge_index: Option<usize>,
}

impl MappingBuilder {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn push(&mut self, key: Key, value: NodeId) {
        if key.is_merge {
            self.merge_index = Some(self.entries.len());
        }
        self.entries.push([key.node, value]);
        self.offsets.push(key.offset as u32);
    }
}

impl<'a> YamlParser<'a> {
    pub(super) fn add_value(&mut self, node: ParsedNode<'a>) -> Result<NodeId> {
        if let (Content::Plain(text), None) = (&node.content, node.properties.tag)
            && is_not_finite(text)
        {
            let error =
                self.source.syntax_error(node.offset, format!("JSON cannot represent {text}"));
            return Err(error.with_hint("write a finite number, or put the text in quotes"));
        }
        self.add_node(node)
    }

    pub(super) fn add_key(&mut self, key: ParsedNode<'a>) -> Result<Key> {
        let is_string = matches!(key.properties.tag, Some((_, Tag::Core(ValueType::String))));
        let is_merge = matches!(&key.content, Content::Plain(text) if text == "<<") && !is_string;
        let offset = key.offset;
        let node = self.add_node(key)?;
        if !self.tree.get_type(node).is_scalar() {
            let error = self.source.syntax_error(offset, "a list or a mapping cannot be a key");
            return Err(error.with_hint("put text that starts with a bracket or with {{ in quotes"));
        }
        Ok(Key { node, offset, is_merge })
    }

    fn add_node(
        &mut self,
        ParsedNode { offset, properties, content }: ParsedNode<'a>,
    ) -> Result<NodeId> {
        self.source.check_node_count(self.tree.node_count(), offset)?;
        let tag = properties.tag.map(|(_, tag)| tag);
        let tag_mismatch_error = || {
            let offset = properties.tag.map_or(offset, |(offset, _)| offset);
            self.source.syntax_error(offset, "the value is invalid for this tag")
        };
        let source = &self.source.text;
        let node = match (content, tag) {
            (Content::Alias(node), None) if properties.anchor.is_none() => node,
            (Content::Alias(_), _) => {
                return Err(self.source.syntax_error(offset, "an alias takes no anchor or tag"));
            }
            (Content::Collection(node), None | Some(Tag::Other)) => node,
            (Content::Collection(node), Some(tag))
                if tag == Tag::Core(self.tree.get_type(node)) =>
            {
                node
            }
            (Content::Collection(_), Some(_)) => return Err(tag_mismatch_error()),
            (Content::Plain(text), None) => {
                self.tree.add_scalar(source, resolve_plain_type(&text), offset, text)
            }
            (Content::Plain(text) | Content::Quoted(text), tag) => {
                let value_type =
                    tag.unwrap_or(Tag::Other).resolve_type(&text).ok_or_else(tag_mismatch_error)?;
                self.tree.add_scalar(source, value_type, offset, text)
            }
        };
        // If this node contains an anchor of the same name, that later anchor takes precedence.
        if let Some((offset, name)) = properties.anchor
            && let Some(anchor) =
                self.anchors.get_mut(name).filter(|anchor| anchor.offset == offset)
        {
            anchor.node = Some(node);
        }
        Ok(node)
    }

    pub(super) fn parse_alias(&mut self) -> Result<NodeId> {
        let offset = self.cursor.offset;
        let name = self.parse_anchor_name()?;
        let alias_error = |message| {
            self.source.syntax_error(
                offset,
                format!(
                    "the alias {} {message}",
                    text::format_quoted_list([text::truncate(name, 200)])
                ),
            )
        };
        let node = match self.anchors.get(name) {
            Some(Anchor { node: Some(node), .. }) => *node,
            Some(_) => return Err(alias_error("is inside the value that it names")),
            None => {
                return Err(alias_error("has no anchor before it")
                    .with_hint("put text that starts with * in quotes"));
            }
        };
        if self.depth + self.expansion.count_node(&self.tree, &self.source.text, node) > MAX_DEPTH {
            return Err(self.source.depth_error(offset, MAX_DEPTH).with_context("with this alias"));
        }
        if self.expansion.value_count > MAX_ALIASED_VALUES || self.expansion.byte_count > MAX_BYTES
        {
            let limit = format!("{MAX_ALIASED_VALUES} values or {} MiB", MAX_BYTES >> 20);
            let error = Error::new(format!("with this alias, YAML aliases expand to over {limit}"));
            return Err(error.with_location(self.source.get_location(offset)));
        }
        Ok(node)
    }

    /// Increments the nesting depth. Fails if it exceeds `MAX_DEPTH`.
    pub(super) fn open_collection(&mut self, offset: usize) -> Result<()> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            Err(self.source.depth_error(offset, MAX_DEPTH))
        } else {
            Ok(())
        }
    }

    pub(super) fn close_list(&mut self, offset: usize, items: &[NodeId]) -> NodeId {
        self.depth -= 1;
        self.tree.add_list(offset, items)
    }

    pub(super) fn close_mapping(
        &mut self,
        offset: usize,
        mut members: MappingBuilder,
    ) -> Result<NodeId> {
        self.depth -= 1;
        let get_key_offset = |index: usize| members.offsets[index] as usize;
        if let Some((duplicate, first)) =
            self.tree.find_duplicate_keys(&self.source.text, &members.entries).first()
        {
            let key = self.tree.get_text(&self.source.text, members.entries[*duplicate][0]);
            let message = format!("the key {} is repeated", text::format_quoted_list([key]));
            let line = self.source.get_location(get_key_offset(*first)).line;
            let hint = format!("it is also on line {line}; remove one of the two");
            return Err(self
                .source
                .syntax_error(get_key_offset(*duplicate), message)
                .with_hint(hint));
        }
        if let Some(index) = members.merge_index {
            self.apply_merge_key(&mut members.entries, index, get_key_offset(index))?;
        }
        Ok(self.tree.add_object(offset, &members.entries))
    }

    /// Replaces the `<<` member at `index` with the members of the mappings in its value.
    fn apply_merge_key(
        &mut self,
        members: &mut Vec<Member>,
        index: usize,
        offset: usize,
    ) -> Result<()> {
        let (tree, value) = (&self.tree, [members[index][1]]);
        let mappings = if tree.get_type(value[0]) == ValueType::List {
            tree.get_items(value[0])
        } else {
            &value
        };
        if mappings.iter().any(|mapping| tree.get_type(*mapping) != ValueType::Object) {
            return Err(self
                .source
                .syntax_error(offset, "`<<` merges a mapping or a list of mappings"));
        }
        let merged: Vec<Member> =
            mappings.iter().flat_map(|mapping| tree.get_members(*mapping)).copied().collect();
        self.expansion.merged_member_count += merged.len();
        if self.expansion.merged_member_count > MAX_MERGED_MEMBERS {
            return Err(self.source.syntax_error(
                offset,
                format!("`<<` merges over {MAX_MERGED_MEMBERS} keys in all"),
            ));
        }
        let merged_end = index + merged.len();
        members.splice(index..=index, merged);
        // The first occurrence of a key sets its position, and its value unless the mapping defines one.
        let duplicates = tree.find_duplicate_keys(&self.source.text, members);
        for (duplicate, first) in
            duplicates.iter().filter(|(duplicate, _)| *duplicate >= merged_end)
        {
            members[*first] = members[*duplicate];
        }
        Tree::remove_duplicates(members, &duplicates);
        Ok(())
    }
}

impl ExpansionCounts {
    /// Adds the expanded size of `node` to the counts, and returns its nesting depth. Nested aliases
    /// were counted when parsed, so the traversal is bounded by the source size plus the limit.
    fn count_node(&mut self, tree: &Tree, source: &str, node: NodeId) -> usize {
        self.value_count += 1;
        self.byte_count += tree.get_text(source, node).len();
        let mut depth = 0;
        for item in tree.get_items(node) {
            depth = depth.max(self.count_node(tree, source, *item));
        }
        for [key, value] in tree.get_members(node) {
            self.byte_count += tree.get_text(source, *key).len();
            depth = depth.max(self.count_node(tree, source, *value));
        }
        depth + usize::from(!tree.get_type(node).is_scalar())
    }
}
