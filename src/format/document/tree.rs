//! The tree that both parsers build: flat vectors, 20 bytes per node, with text in the source.

use std::borrow::Cow;

use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueType {
    Null,
    Boolean,
    Number,
    String,
    List,
    Object,
}

impl ValueType {
    pub fn from_value(value: &Value) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Bool(_) => Self::Boolean,
            Value::Number(_) => Self::Number,
            Value::String(_) => Self::String,
            Value::Array(_) => Self::List,
            Value::Object(_) => Self::Object,
        }
    }

    pub fn get_description(self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Boolean => "a boolean",
            Self::Number => "a number",
            Self::String => "a string",
            Self::List => "a list",
            Self::Object => "an object",
        }
    }

    pub(super) fn is_scalar(self) -> bool {
        !matches!(self, Self::List | Self::Object)
    }
}

/// The index of a node. A YAML alias reuses the index of its anchor.
pub type NodeId = u32;

/// An object's key and value.
pub type Member = [NodeId; 2];

#[derive(Clone, Copy, Debug)]
struct Node {
    value_type: ValueType,
    /// The offset of the node in the source.
    offset: u32,
    /// For a collection, a range of `children`. For a scalar, of the source followed by `decoded`.
    start: u32,
    end: u32,
}

#[derive(Debug, Default)]
pub struct Tree {
    nodes: Vec<Node>,
    /// The items of lists, and the alternating keys and values of objects.
    children: Vec<NodeId>,
    /// The text of scalars that differ from their source, because of escapes or folding.
    decoded: String,
}

impl Tree {
    #[inline(always)]
    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    /// Returns the memory that the tree occupies, in bytes.
    pub fn get_memory_usage(&self) -> usize {
        size_of_val(&self.nodes[..]) + size_of_val(&self.children[..]) + self.decoded.len()
    }

    fn add_node(
        &mut self,
        value_type: ValueType,
        offset: usize,
        start: usize,
        end: usize,
    ) -> NodeId {
        self.nodes.push(Node {
            value_type,
            offset: offset as u32,
            start: start as u32,
            end: end as u32,
        });
        self.nodes.len() as NodeId - 1
    }

    pub fn add_scalar(
        &mut self,
        source: &str,
        value_type: ValueType,
        offset: usize,
        text: Cow<'_, str>,
    ) -> NodeId {
        let text_start = text.as_ptr().addr().wrapping_sub(source.as_ptr().addr());
        if text_start < source.len() {
            return self.add_node(value_type, offset, text_start, text_start + text.len());
        }
        let start = source.len() + self.decoded.len();
        self.decoded.push_str(&text);
        self.add_node(value_type, offset, start, start + text.len())
    }

    pub fn add_list(&mut self, offset: usize, items: &[NodeId]) -> NodeId {
        self.add_collection(ValueType::List, offset, items)
    }

    /// Adds an object. The keys of `members` must be unique.
    pub fn add_object(&mut self, offset: usize, members: &[Member]) -> NodeId {
        self.add_collection(ValueType::Object, offset, members.as_flattened())
    }

    fn add_collection(
        &mut self,
        value_type: ValueType,
        offset: usize,
        children: &[NodeId],
    ) -> NodeId {
        let start = self.children.len();
        self.children.extend_from_slice(children);
        self.add_node(value_type, offset, start, self.children.len())
    }

    #[inline(always)]
    fn get_node(&self, id: NodeId) -> &Node {
        &self.nodes[id as usize]
    }

    pub fn get_type(&self, id: NodeId) -> ValueType {
        self.get_node(id).value_type
    }

    pub fn get_offset(&self, id: NodeId) -> usize {
        self.get_node(id).offset as usize
    }

    /// Returns a string's decoded value, or the source text of another scalar.
    pub fn get_text<'a>(&'a self, source: &'a str, id: NodeId) -> &'a str {
        let node = self.get_node(id);
        let (start, end) = (node.start as usize, node.end as usize);
        match start.checked_sub(source.len()) {
            _ if !node.value_type.is_scalar() => "",
            Some(start) => &self.decoded[start..end - source.len()],
            None => &source[start..end],
        }
    }

    /// Returns whether a scalar's text equals `text`, comparing lengths first.
    #[inline(always)]
    pub fn has_text(&self, source: &str, id: NodeId, text: &str) -> bool {
        let node = self.get_node(id);
        (node.end - node.start) as usize == text.len() && self.get_text(source, id) == text
    }

    #[inline(always)]
    fn get_children(&self, id: NodeId, value_type: ValueType) -> &[NodeId] {
        let node = self.get_node(id);
        if node.value_type == value_type {
            &self.children[node.start as usize..node.end as usize]
        } else {
            &[]
        }
    }

    /// Returns the items of a list, or an empty slice for another type.
    pub fn get_items(&self, id: NodeId) -> &[NodeId] {
        self.get_children(id, ValueType::List)
    }

    /// Returns the members of an object, or an empty slice for another type.
    pub fn get_members(&self, id: NodeId) -> &[Member] {
        self.get_children(id, ValueType::Object).as_chunks().0
    }

    /// Returns `(index, first_index)` for each member whose key occurs earlier, in order.
    pub fn find_duplicate_keys(&self, source: &str, members: &[Member]) -> Vec<(usize, usize)> {
        let key = |index: usize| self.get_text(source, members[index][0]);
        let indices = 0..members.len();
        // Most objects are small, and comparing all their keys costs less than hashing them.
        if members.len() <= 16 {
            let first = |index| {
                let key = key(index);
                members[..index]
                    .iter()
                    .position(|[earlier, _]| self.has_text(source, *earlier, key))
            };
            return indices.filter_map(|index| Some((index, first(index)?))).collect();
        }
        let mut seen = std::collections::HashMap::with_capacity(members.len());
        let first_indices = indices.map(|index| (index, *seen.entry(key(index)).or_insert(index)));
        first_indices.filter(|(index, first)| index != first).collect()
    }

    /// Removes the members that [`Tree::find_duplicate_keys`] returned.
    pub fn remove_duplicates(members: &mut Vec<Member>, duplicates: &[(usize, usize)]) {
        let mut duplicates = duplicates.iter().peekable();
        let mut indices = 0..;
        members.retain(|_| {
            let index = indices.next();
            duplicates.next_if(|(duplicate, _)| Some(*duplicate) == index).is_none()
        });
    }
}
