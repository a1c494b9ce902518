//! A component's fields, with references followed and types checked.

use std::fmt;

use serde_json::Value;

use super::diagnostics::{ComponentLabel, quote_names};
use super::reader::{RawComponent, Reader};
use super::references::REFERENCE_KEY;
use crate::base::json::Object;
use crate::base::text;
use crate::format::document::size::{MEMBER_BYTES, OBJECT_BYTES, VALUE_BYTES};
use crate::format::document::{DocumentNode, ValueType};

/// The memory of one list entry while it is read, and of what it becomes.
const ENTRY_BYTES: usize = 160;
/// The cost of looking up a reference, or of copying one value.
const LOOKUP_STEPS: usize = 30;

#[derive(Clone, Copy)]
pub struct Field<'a> {
    /// The field's value. After [`Reader::resolve_field`] it is never a reference.
    pub node: DocumentNode<'a>,
    /// The node in the source document: a reference, or `node` itself.
    pub unresolved: DocumentNode<'a>,
    pub name: &'a str,
    owner: Option<ComponentLabel<'a>>,
    is_entry: bool,
}

impl<'a> Field<'a> {
    /// Wraps the root of a document. Error messages refer to it as `name`.
    pub fn from_root(name: &'a str, node: DocumentNode<'a>) -> Self {
        Self { node, unresolved: node, name, owner: None, is_entry: false }
    }

    pub fn from_component(
        component: RawComponent<'a>,
        name: &'a str,
        node: DocumentNode<'a>,
    ) -> Self {
        Self { owner: Some(component.label), ..Self::from_root(name, node) }
    }

    /// Returns the member `name` of this plain object, whose value is `node`.
    pub fn with_member(self, name: &'a str, node: DocumentNode<'a>) -> Self {
        Self { owner: self.owner, ..Self::from_root(name, node) }
    }

    /// Returns the element `node` of this list or object.
    pub fn with_entry(self, node: DocumentNode<'a>) -> Self {
        Self { node, unresolved: node, is_entry: true, ..self }
    }
}

impl fmt::Display for Field<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entry = if self.is_entry { "an entry of " } else { "" };
        match self.owner {
            Some(owner) => write!(f, "{entry}{} of {owner}", quote_names([self.name])),
            None => write!(f, "{entry}{}", self.name),
        }
    }
}

/// A secret field, which an exporter may replace with an undefined reference.
pub enum SensitiveField<'a> {
    Absent,
    Present(Field<'a>),
    /// The exporter removed the value. Contains the environment variable that supplies it.
    Redacted(String),
}

impl<'a> Reader<'a> {
    pub fn resolve_field(&mut self, field: Field<'a>) -> Option<Field<'a>> {
        self.charge_member_search(field.unresolved)?;
        let resolved = self.references.resolve_reference(field.unresolved);
        let node = self.ok_or_report(resolved)?;
        if let Some(key) = field.unresolved.get(REFERENCE_KEY) {
            self.charge_steps(LOOKUP_STEPS + key.as_text().map_or(0, str::len), key)?;
            if key.get_type() != ValueType::String {
                self.stringified_scalars.insert(key);
            }
        }
        Some(Field { node, ..field })
    }

    /// Returns the optional field `name`, or `None` if it is absent or null.
    pub fn get_field(&mut self, component: RawComponent<'a>, name: &'a str) -> Option<Field<'a>> {
        self.resolve_field(Field::from_component(component, name, component.node.get_field(name)?))
            .filter(|it| !it.node.is_null())
    }

    /// Returns the optional member `name` of a plain object, or `None` if it is absent or null.
    pub fn get_member(&mut self, object: Field<'a>, name: &'a str) -> Option<Field<'a>> {
        self.charge_member_search(object.node)?;
        self.resolve_field(object.with_member(name, object.node.get_field(name)?))
            .filter(|it| !it.node.is_null())
    }

    pub fn require_field(
        &mut self,
        component: RawComponent<'a>,
        name: &'a str,
    ) -> Option<Field<'a>> {
        if let Some(unresolved) = component.node.get_field(name) {
            let field = self.resolve_field(Field::from_component(component, name, unresolved))?;
            if !field.node.is_null() {
                return Some(field);
            }
        }
        let mut error = component.new_error(format_args!("lacks the field \"{name}\""));
        let keys =
            component.node.members().filter(|(_, value)| !value.is_null()).map(|(key, _)| key);
        if let Some(suggestion) =
            text::find_closest_match(name, keys).filter(|suggestion| *suggestion != name)
        {
            error =
                error.with_hint(format!("is {} a misspelling of it?", quote_names([suggestion])));
        }
        self.fail_with(error)
    }

    pub fn get_sensitive_field(
        &mut self,
        component: RawComponent<'a>,
        name: &'a str,
    ) -> SensitiveField<'a> {
        let key = component
            .node
            .get_field(name)
            .and_then(|unresolved| unresolved.get(REFERENCE_KEY)?.as_text());
        let undefined_key = key.filter(|key| !self.references.is_defined(key));
        let owner = undefined_key.and_then(|key| key.strip_suffix(name)?.strip_suffix('.'));
        if owner.is_some() && (component.id.is_none() || component.id == owner) {
            return SensitiveField::Redacted(format_secret_variable_name(
                component.label.name,
                name,
            ));
        }
        self.get_field(component, name).map_or(SensitiveField::Absent, SensitiveField::Present)
    }

    pub fn read_string(&mut self, field: Field<'a>) -> Option<&'a str> {
        self.charge_memory(field.node.as_text().map_or(0, str::len), field.node)?;
        let text = self.ok_or_report(field.node.expect_string(field))?;
        if field.node.get_type() != ValueType::String {
            self.stringified_scalars.insert(field.node);
        }
        self.check_template(field).map(|()| text)
    }

    /// Returns the index of the field's string in `allowed`. Reports an error if it is not listed.
    pub fn read_choice(&mut self, field: Field<'a>, allowed: &[&str]) -> Option<usize> {
        let chosen = self.read_string(field)?;
        allowed.iter().position(|word| *word == chosen).or_else(|| {
            self.fail_with(
                field.node.mismatch_error(field, &format!("one of {}", quote_names(allowed))),
            )
        })
    }

    pub fn expect_object(&mut self, field: Field<'a>) -> Option<Field<'a>> {
        self.charge_steps(1, field.node)?;
        self.ok_or_report(field.node.expect_object(field)).map(|_| field)
    }

    /// Returns the entries of `list`. An entry that cannot be resolved is `None`.
    pub fn read_entries(&mut self, list: Field<'a>) -> Vec<Option<Field<'a>>> {
        let is_list = self.ok_or_report(list.node.expect_list(list)).is_some();
        if !is_list
            || self.charge_memory(ENTRY_BYTES * list.node.items().len(), list.node).is_none()
        {
            return vec![None];
        }
        list.node.items().map(|item| self.resolve_field(list.with_entry(item))).collect()
    }

    /// Returns the resolvable entries of the optional list field `name`.
    pub fn read_list_field(
        &mut self,
        component: RawComponent<'a>,
        name: &'a str,
    ) -> Vec<Field<'a>> {
        let entries = self.get_field(component, name).map(|list| self.read_entries(list));
        entries.into_iter().flatten().flatten().collect()
    }

    /// Returns the non-null members of an optional plain object.
    pub fn read_members(&mut self, table: Option<Field<'a>>) -> Vec<(&'a str, Field<'a>)> {
        let Some(table) = table.and_then(|table| self.expect_object(table)) else {
            return Vec::new();
        };
        let members = table.node.members().map_while(|(key, value)| {
            self.charge_memory(ENTRY_BYTES + MEMBER_BYTES + key.len(), value)?;
            Some(self.resolve_field(table.with_entry(value)).map(|value| (key, value)))
        });
        members.flatten().filter(|(_, value)| !value.node.is_null()).collect()
    }

    pub fn read_string_field(
        &mut self,
        component: RawComponent<'a>,
        name: &'a str,
    ) -> Option<String> {
        self.get_field(component, name).and_then(|field| self.read_string(field)).map(String::from)
    }

    pub fn require_string_field(&mut self, component: RawComponent<'a>, name: &'a str) -> String {
        self.require_field(component, name)
            .and_then(|field| self.read_string(field))
            .unwrap_or_default()
            .into()
    }

    pub fn read_description(&mut self, component: RawComponent<'a>) -> String {
        self.read_string_field(component, "description").unwrap_or_default()
    }

    pub fn read_boolean_field(
        &mut self,
        component: RawComponent<'a>,
        name: &'a str,
    ) -> Option<bool> {
        self.get_field(component, name)
            .and_then(|field| self.ok_or_report(field.node.expect_boolean(field)))
    }

    pub fn read_string_list(&mut self, list: Field<'a>) -> Vec<String> {
        let entries = self.read_entries(list).into_iter().flatten();
        entries.filter_map(|entry| self.read_string(entry).map(String::from)).collect()
    }

    /// Returns the members of an optional object. Reports an error for each non-string value.
    pub fn read_string_pairs(&mut self, table: Option<Field<'a>>) -> Vec<(String, String)> {
        let members = self.read_members(table).into_iter();
        members
            .filter_map(|(key, value)| Some((key.into(), self.read_string(value)?.into())))
            .collect()
    }

    /// Returns an optional object, with YAML numbers and booleans converted to their source text.
    pub fn read_stringified_object(&mut self, table: Option<Field<'a>>) -> Object {
        let members = self.read_members(table).into_iter().filter_map(|(key, value)| {
            let value = match value.node.as_text() {
                Some(_) => self.read_string(value)?.into(),
                None => self.read_value(value)?,
            };
            Some((key.into(), value))
        });
        members.collect()
    }

    /// Converts `field` to JSON, resolving references at every depth.
    pub fn read_value(&mut self, field: Field<'a>) -> Option<Value> {
        self.copy_value_with(field, &mut |reader, child| reader.read_value(child), true)
    }

    /// Converts one level of `field` to JSON, calling `convert_child` on each resolved child.
    pub fn copy_value_with(
        &mut self,
        field: Field<'a>,
        convert_child: &mut dyn FnMut(&mut Self, Field<'a>) -> Option<Value>,
        keep_nulls: bool,
    ) -> Option<Value> {
        let node = field.node;
        if !node.is_list() && !node.is_object() {
            self.charge_memory(node.estimate_size(), node)?;
            return self.check_template(field).map(|()| self.convert_scalar(node));
        }
        self.charge_steps(LOOKUP_STEPS, node)?;
        let member_bytes = MEMBER_BYTES * node.members().len();
        self.charge_memory(VALUE_BYTES + OBJECT_BYTES + member_bytes, node)?;
        self.read_nested(field.unresolved, node, |reader| {
            let mut copy = |reader: &mut Self, value| {
                reader
                    .resolve_field(field.with_entry(value))
                    .and_then(|value| convert_child(reader, value))
            };
            if node.is_list() {
                let mut items = Vec::with_capacity(node.items().len());
                for item in node.items() {
                    items.push(copy(reader, item)?);
                }
                return Some(Value::Array(items));
            }
            let mut members = Object::with_capacity(node.members().len());
            for (key, value) in node.members() {
                reader.charge_memory(key.len(), value)?;
                let value = copy(reader, value)?;
                if keep_nulls || !value.is_null() {
                    members.insert(key.into(), value);
                }
            }
            Some(members.into())
        })
    }

    /// Converts a scalar to JSON. A YAML number or boolean in a string field becomes its source text.
    pub fn convert_scalar(&self, node: DocumentNode<'a>) -> Value {
        match node.as_text().filter(|_| {
            node.get_type() != ValueType::String && self.stringified_scalars.contains(&node)
        }) {
            Some(text) => text.into(),
            None => node.to_value(),
        }
    }
}

fn format_secret_variable_name(component: &str, field: &str) -> String {
    let mut variable = String::from("HEDDLE_SECRET_");
    let mut is_after_alphanumeric = true;
    for c in component.chars() {
        let is_alphanumeric = c.is_ascii_alphanumeric();
        if is_alphanumeric || is_after_alphanumeric {
            variable.push(if is_alphanumeric { c } else { '_' });
        }
        is_after_alphanumeric = is_alphanumeric;
    }
    format!("{variable}_{field}").to_ascii_uppercase()
}
