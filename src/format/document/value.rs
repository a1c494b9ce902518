//! A handle to one value of a document, with typed accessors whose errors carry its location.

use std::fmt::{self, Display};
use std::hash::{Hash, Hasher};

use serde_json::Value;

use super::size::{MEMBER_BYTES, OBJECT_BYTES, VALUE_BYTES};
use super::tree::{NodeId, ValueType};
use super::{Document, Format};
use crate::base::error::{Error, Result, SourceLocation};
use crate::base::json::Object;
use crate::format::number;

/// Two handles are equal if they identify the same node, as a YAML alias and its anchor do.
#[derive(Clone, Copy)]
pub struct DocumentNode<'a> {
    document: &'a Document,
    id: NodeId,
}

impl<'a> DocumentNode<'a> {
    pub(super) fn new(document: &'a Document, id: NodeId) -> Self {
        Self { document, id }
    }

    fn with_id(self, id: NodeId) -> Self {
        Self { id, ..self }
    }

    fn get_source_text(self) -> &'a str {
        self.document.tree.get_text(&self.document.source.text, self.id)
    }

    pub fn get_type(self) -> ValueType {
        self.document.tree.get_type(self.id)
    }

    pub fn is_yaml(self) -> bool {
        self.document.format() == Format::Yaml
    }

    pub fn is_null(self) -> bool {
        self.get_type() == ValueType::Null
    }

    pub fn is_list(self) -> bool {
        self.get_type() == ValueType::List
    }

    pub fn is_object(self) -> bool {
        self.get_type() == ValueType::Object
    }

    /// Returns the items of a list, or nothing for another type.
    pub fn items(self) -> impl ExactSizeIterator<Item = DocumentNode<'a>> {
        self.document.tree.get_items(self.id).iter().map(move |id| self.with_id(*id))
    }

    /// Returns the members of an object in order, or nothing for another type.
    pub fn members(self) -> impl ExactSizeIterator<Item = (&'a str, DocumentNode<'a>)> {
        let members = self.document.tree.get_members(self.id).iter();
        members
            .map(move |[key, value]| (self.with_id(*key).get_source_text(), self.with_id(*value)))
    }

    /// Returns the key nodes of an object, in the order of [`Self::members`].
    pub fn keys(self) -> impl ExactSizeIterator<Item = DocumentNode<'a>> {
        self.document.tree.get_members(self.id).iter().map(move |[key, _]| self.with_id(*key))
    }

    /// Returns the member named `key`, even if it is null. The search is linear.
    pub fn get(self, key: &str) -> Option<DocumentNode<'a>> {
        let Document { tree, source, .. } = self.document;
        let mut members = tree.get_members(self.id).iter();
        members
            .find(|[name, _]| tree.has_text(&source.text, *name, key))
            .map(|[_, it]| self.with_id(*it))
    }

    /// Returns the member `snake_name` or its camelCase form, or `None` if absent or null.
    pub fn get_field(self, snake_name: &str) -> Option<DocumentNode<'a>> {
        self.get(snake_name).filter(|value| !value.is_null()).or_else(|| {
            let mut members = snake_name.contains('_').then(|| self.members())?;
            let camel = members.find(|(key, _)| is_camel_case_of(key, snake_name));
            camel.map(|(_, value)| value).filter(|value| !value.is_null())
        })
    }

    /// Returns a string's value, or the source text of a YAML number or boolean.
    pub fn as_text(self) -> Option<&'a str> {
        let text = match self.get_type() {
            ValueType::Number | ValueType::Boolean => self.is_yaml(),
            value_type => value_type == ValueType::String,
        };
        text.then(|| self.get_source_text())
    }

    pub fn as_bool(self) -> Option<bool> {
        (self.get_type() == ValueType::Boolean)
            .then(|| self.get_source_text().eq_ignore_ascii_case("true"))
    }

    pub fn as_f64(self) -> Option<f64> {
        (self.get_type() == ValueType::Number)
            .then(|| number::parse_number(self.get_source_text()).as_ref().map(number::to_f64))?
    }

    pub fn to_value(self) -> Value {
        match self.get_type() {
            ValueType::Null => Value::Null,
            ValueType::Boolean => self.as_bool().into(),
            ValueType::Number => number::parse_number(self.get_source_text()).into(),
            ValueType::String => self.get_source_text().into(),
            ValueType::List => {
                let mut items = Vec::with_capacity(self.items().len());
                items.extend(self.items().map(Self::to_value));
                Value::Array(items)
            }
            ValueType::Object => {
                let mut members = Object::with_capacity(self.members().len());
                for (key, value) in self.members() {
                    members.insert(key.into(), value.to_value());
                }
                members.into()
            }
        }
    }

    /// Returns the approximate size of the result of [`Self::to_value`], in bytes.
    pub fn estimate_size(self) -> usize {
        let mut size = VALUE_BYTES + self.get_source_text().len();
        size += OBJECT_BYTES * usize::from(self.is_object());
        for item in self.items() {
            size += item.estimate_size();
        }
        for (key, value) in self.members() {
            size += MEMBER_BYTES + key.len() + value.estimate_size();
        }
        size
    }

    /// Returns the source location of the byte at `text_offset` in this string's value. Escapes and
    /// indentation shift offsets, so it finds the same occurrence of `marker`, the text at that offset.
    pub fn locate_in_string(self, text_offset: usize, marker: &str) -> SourceLocation {
        let Document { source, tree, .. } = self.document;
        let start = tree.get_offset(self.id);
        let occurrence = self.get_source_text()[..text_offset].matches(marker).count();
        let source_match = source.text[start..].match_indices(marker).nth(occurrence);
        source.get_location(start + source_match.map_or(0, |(offset, _)| offset))
    }

    pub fn get_location(self) -> SourceLocation {
        self.document.source.get_location(self.document.tree.get_offset(self.id))
    }

    /// Returns an error located at this value.
    pub fn new_error(self, message: impl Into<String>) -> Error {
        Error::new(message).with_location(self.get_location())
    }

    /// Returns the error "`subject` must be `expected`, not ...", which quotes a scalar value.
    pub fn mismatch_error(self, subject: impl Display, expected: &str) -> Error {
        self.new_error(format!("{subject} must be {expected}, not {self}"))
    }

    /// Like [`Self::get_field`], but fails with an error that names `owner` if the field is absent.
    pub fn require_field(self, snake_name: &str, owner: impl Display) -> Result<DocumentNode<'a>> {
        let missing_field_error =
            || self.new_error(format!("{owner} lacks the field \"{snake_name}\""));
        self.get_field(snake_name).ok_or_else(missing_field_error)
    }

    /// Like [`Self::as_text`], but fails with [`Self::mismatch_error`].
    pub fn expect_string(self, subject: impl Display) -> Result<&'a str> {
        self.as_text().ok_or_else(|| self.mismatch_error(subject, "a string"))
    }

    pub fn expect_boolean(self, subject: impl Display) -> Result<bool> {
        self.as_bool().ok_or_else(|| self.mismatch_error(subject, "true or false"))
    }

    pub fn expect_number(self, subject: impl Display) -> Result<f64> {
        self.as_f64().ok_or_else(|| self.mismatch_error(subject, "a number"))
    }

    /// Returns this node. Fails unless it is a list.
    pub fn expect_list(self, subject: impl Display) -> Result<Self> {
        if self.is_list() { Ok(self) } else { Err(self.mismatch_error(subject, "a list")) }
    }

    /// Returns this node. Fails unless it is an object.
    pub fn expect_object(self, subject: impl Display) -> Result<Self> {
        if self.is_object() { Ok(self) } else { Err(self.mismatch_error(subject, "an object")) }
    }
}

fn is_camel_case_of(key: &str, snake_name: &str) -> bool {
    let mut after_underscore = false;
    let camel = snake_name.bytes().filter_map(|byte| {
        let is_capital = std::mem::replace(&mut after_underscore, byte == b'_');
        (byte != b'_').then(|| if is_capital { byte.to_ascii_uppercase() } else { byte })
    });
    key.bytes().eq(camel)
}

/// Formats the value for messages: a truncated scalar, or the type of a collection.
impl Display for DocumentNode<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefix = crate::base::text::truncate(self.get_source_text(), 200);
        let ellipsis = if prefix.len() < self.get_source_text().len() { "..." } else { "" };
        match self.get_type() {
            ValueType::String => {
                write!(f, "\"{}{ellipsis}\"", crate::base::text::escape_controls(prefix))
            }
            ValueType::Number | ValueType::Boolean => write!(f, "{prefix}{ellipsis}"),
            value_type => f.write_str(value_type.get_description()),
        }
    }
}

impl fmt::Debug for DocumentNode<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(self, f)
    }
}

impl PartialEq for DocumentNode<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id && std::ptr::eq(self.document, other.document)
    }
}

impl Eq for DocumentNode<'_> {}

impl Hash for DocumentNode<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}
