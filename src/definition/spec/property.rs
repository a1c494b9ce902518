//! Reads declared inputs and outputs, and derives undeclared ones.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::field::Field;
use super::reader::{RawComponent, Reader};
use super::{Property, RESERVED_KEYS};
use crate::base::json::Object;
use crate::base::text;
use crate::format::document::size::estimate_value_size;
use crate::format::{schema, template};

const JSON_TYPES: [&str; 7] = ["string", "number", "integer", "boolean", "array", "object", "null"];

impl Property {
    pub(super) fn new(title: &str, schema: Value) -> Self {
        Self { title: title.into(), schema }
    }

    pub(super) fn new_string(title: &str) -> Self {
        let mut schema = Object::with_capacity(1);
        schema.insert("type".into(), "string".into());
        Self::new(title, schema.into())
    }

    /// Splits the title from a JSON Schema.
    pub(super) fn from_titled_schema(mut schema: Value) -> Self {
        let title = schema.as_object_mut().and_then(|members| members.shift_remove("title"));
        Self::new(title.as_ref().and_then(Value::as_str).unwrap_or_default(), schema)
    }

    pub(super) fn estimate_size(&self) -> usize {
        size_of::<Self>() + self.title.len() + estimate_value_size(&self.schema)
    }
}

impl<'a> Reader<'a> {
    /// Reads the `inputs` or `outputs` of a component. Returns `None` if the field is absent or null.
    pub fn read_declared_properties(
        &mut self,
        component: RawComponent<'a>,
        field_name: &'a str,
    ) -> Option<Vec<Property>> {
        let list = self.get_field(component, field_name)?;
        let entries = self.read_entries(list).into_iter().flatten();
        Some(entries.filter_map(|entry| self.read_property(entry)).collect())
    }

    fn read_property(&mut self, entry: Field<'a>) -> Option<Property> {
        self.expect_object(entry)?;
        if let Some(type_field) = self.get_member(entry, "type") {
            let names = if type_field.node.is_list() {
                self.read_entries(type_field)
            } else {
                vec![Some(type_field)]
            };
            for name in names.into_iter().flatten() {
                self.read_choice(name, &JSON_TYPES);
            }
        }
        let Some(title_field) = self.get_member(entry, "title") else {
            return self
                .fail_with(entry.node.new_error(format!("{entry} lacks the field \"title\"")));
        };
        if let Some(reason) = find_title_error(self.read_string(title_field)?) {
            let error = format!("the title {} in {entry} {reason}", title_field.node);
            self.report_error(
                title_field.node.new_error(error).with_hint("choose a title such as user_name"),
            );
        }
        let mut schema = self.read_value(entry)?;
        if entry.node.is_yaml() {
            schema::restore_yaml_strings_in_schema(entry.node, &mut schema, &mut self.budget.steps);
        }
        self.charge_steps(1, entry.node).map(|()| Property::from_titled_schema(schema))
    }

    /// Returns a copy of `properties`, charged to the budget at `component`.
    pub fn copy_properties(
        &mut self,
        component: RawComponent<'a>,
        properties: &[Property],
    ) -> Vec<Property> {
        let copies = properties.iter().map_while(|property| {
            self.charge_memory(property.estimate_size(), component.node).map(|()| property.clone())
        });
        copies.collect()
    }

    /// Gives each property in `to` that has no default the default of the same title in `from`.
    pub fn inherit_defaults(
        &mut self,
        component: RawComponent<'a>,
        from: &[Property],
        to: &mut [Property],
    ) {
        if self.charge_steps(20 * (from.len() + to.len()), component.node).is_none() {
            return;
        }
        let from = index_by_title(from);
        for Property { title, schema } in to {
            if let Some(default) = from.get(title.as_str()).and_then(|it| it.get_default())
                && let Some(schema) = schema.as_object_mut()
                && self.charge_memory(estimate_value_size(default), component.node).is_some()
            {
                schema.entry("default").or_insert_with(|| default.clone());
            }
        }
    }

    /// Returns a string input for each distinct placeholder in `templates` that is a valid title.
    pub fn derive_placeholder_inputs(
        &mut self,
        component: RawComponent<'a>,
        templates: &[&str],
    ) -> Vec<Property> {
        let keys = templates.iter().flat_map(|text| template::find_placeholder_keys(text));
        let mut seen = HashSet::new();
        let titles = keys.filter(|key| find_title_error(key).is_none() && seen.insert(*key));
        let properties = titles.map(Property::new_string).map_while(|property| {
            self.charge_memory(property.estimate_size(), component.node).map(|()| property)
        });
        properties.collect()
    }
}

fn find_title_error(title: &str) -> Option<String> {
    if title.is_empty() {
        return Some("is empty".into());
    }
    if RESERVED_KEYS.contains(&title) {
        return Some("is reserved for sessions".into());
    }
    let forbidden = title.matches([' ', '\n', '"', '\'', '{', '}', ',', '.']).next()?;
    Some(format!("may not contain `{}`", text::escape_controls(forbidden)))
}

pub fn index_by_title(properties: &[Property]) -> HashMap<&str, &Property> {
    properties.iter().rev().map(|property| (property.title.as_str(), property)).collect()
}

/// Concatenates `lists`, keeping the first property of each title.
pub fn deduplicate_by_title(lists: impl IntoIterator<Item = Vec<Property>>) -> Vec<Property> {
    let mut seen = HashSet::new();
    lists.into_iter().flatten().filter(|property| seen.insert(property.title.clone())).collect()
}
