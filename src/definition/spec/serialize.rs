//! Serializes a plugin's component to the JSON that the plugin receives.

use serde_json::Value;

use super::class::ComponentClass;
use super::field::{Field, SensitiveField};
use super::reader::{RawComponent, Reader};
use super::references::is_verbatim;
use super::{PluginComponent, Property};
use crate::base::json::Object;
use crate::base::time;
use crate::definition::plugin_manifest::ComponentKind;
use crate::format::document::size::{MEMBER_BYTES, estimate_object_size};
use crate::format::schema;

const OMITTED_KEYS: [&str; 5] = [
    "componentPluginName",
    "componentPluginVersion",
    "agentspecVersion",
    "airVersion",
    "$referencedComponents",
];
const SENSITIVE_FIELDS: [&str; 5] =
    ["api_key", "sensitive_headers", "key_file", "cert_file", "ca_file"];

impl<'a> Reader<'a> {
    pub fn read_plugin_component(
        &mut self,
        component: RawComponent<'a>,
    ) -> Option<PluginComponent> {
        let plugin_component = self.read_cached(component, Self::parse_plugin_component)?;
        self.charge_memory(estimate_object_size(&plugin_component.serialized), component.node)?;
        Some(PluginComponent::clone(&plugin_component))
    }

    fn parse_plugin_component(&mut self, component: RawComponent<'a>) -> Option<PluginComponent> {
        let declared = component.plugin?;
        let model =
            self.get_field(component, "llm_config").and_then(|config| self.read_llm_config(config));
        let mut serialized = self.serialize_component(component)?;
        if let ComponentKind::Node { inputs, outputs, branches } = &declared.kind {
            for (field_name, properties) in [("inputs", inputs), ("outputs", outputs)] {
                let properties = properties.iter().cloned().map(Property::from_titled_schema);
                serialized
                    .entry(field_name)
                    .or_insert_with(|| properties.map(serialize_property).collect());
            }
            serialized.entry("branches").or_insert_with(|| branches.clone().into());
        }
        self.charge_memory(estimate_object_size(&serialized), component.node)?;
        let mut serialized = Value::Object(serialized);
        if let Some(schema) = &declared.schema
            && let Err(error) =
                schema::validate_value_within(schema, &serialized, &mut self.budget.steps)
        {
            let predicate = format_args!("does not match the plugin schema: {}", error.message());
            let hint = error.hint().unwrap_or("the schema is applied to camelCase keys");
            self.report_error(component.new_error(predicate).with_hint(hint));
        }
        let serialized = std::mem::take(serialized.as_object_mut()?);
        let type_name = component.label.type_name.into();
        Some(PluginComponent { type_name, name: component.to_name(), serialized, model })
    }

    fn serialize_component(&mut self, component: RawComponent<'a>) -> Option<Object> {
        let mut serialized = Object::new();
        let mut is_complete = true;
        for (name, value_node) in component.node.members() {
            self.charge_memory(2 * MEMBER_BYTES + name.len(), value_node)?;
            self.charge_steps(200 + 8 * name.len(), value_node)?;
            let key = to_camel_case(name);
            if OMITTED_KEYS.contains(&key.as_str()) {
                continue;
            }
            match self
                .serialize_field(component, Field::from_component(component, name, value_node))
            {
                Some(Value::Null) => {}
                Some(value) => drop(serialized.insert(key, value)),
                None => is_complete = false,
            }
        }
        serialized.entry("id").or_insert_with(|| time::generate_uuid().into());
        serialized.entry("metadata").or_insert_with(|| Object::new().into());
        is_complete.then_some(serialized)
    }

    fn serialize_field(&mut self, component: RawComponent<'a>, field: Field<'a>) -> Option<Value> {
        let key = to_camel_case(field.name);
        if let Some(name) = SENSITIVE_FIELDS.iter().find(|name| to_camel_case(name) == key)
            && let SensitiveField::Redacted(variable) = self.get_sensitive_field(component, name)
        {
            return Some(format!("${variable}").into());
        }
        let field = self.resolve_field(field)?;
        if is_verbatim(field.name) {
            self.charge_memory(field.node.estimate_size(), field.node)?;
            return Some(field.node.to_value());
        }
        if matches!(field.name, "inputs" | "outputs") {
            let properties = self.read_declared_properties(component, field.name);
            self.charge_copies(properties.as_deref().unwrap_or_default(), 3, field.node)?;
            return Some(
                properties
                    .map(|all| Value::from_iter(all.into_iter().map(serialize_property)))
                    .into(),
            );
        }
        self.serialize_value(component, field)
    }

    fn serialize_value(&mut self, owner: RawComponent<'a>, field: Field<'a>) -> Option<Value> {
        if field.node.get("component_type").is_none() {
            return self.copy_value_with(
                field,
                &mut |reader, inner| reader.serialize_value(owner, inner),
                false,
            );
        }
        let expected = "one of Agent Spec's components, or a plugin's of the kind \"component\"";
        let component = self.read_any_component(field, expected)?;
        // The fields of a built-in component were validated when that component was read.
        let in_plugin = owner.plugin.is_some();
        if component.plugin.is_some() {
            let is_provider = component.class == ComponentClass::Model
                && to_camel_case(field.name) == "llmConfig";
            let is_allowed = component.class == ComponentClass::Data || is_provider || !in_plugin;
            if !is_allowed || component.class == ComponentClass::RuntimeExtension {
                return self.fail_with_wrong_class(component, field, expected);
            }
            return self
                .read_plugin_component(component)
                .map(|plugin_component| plugin_component.serialized.into());
        }
        if in_plugin {
            self.validate_component(component, field)?;
        }
        self.read_nested(component.unresolved, component.node, |reader| {
            reader.serialize_component(component)
        })
        .map(Value::from)
    }
}

fn serialize_property(Property { title, schema }: Property) -> Value {
    let mut serialized = Object::from_iter([("title".into(), title.into())]);
    let mut json_schema = serialized.clone();
    for key in ["type", "description", "default"] {
        let value = schema.get(key).filter(|value| key == "default" || !value.is_null());
        serialized.extend(value.map(|value| (key.into(), value.clone())));
    }
    if let Value::Object(members) = schema {
        json_schema.extend(members);
    }
    serialized.insert("jsonSchema".into(), json_schema.into());
    serialized.into()
}

/// Returns `key` in camelCase: `_` before a lowercase letter or a digit is removed.
pub fn to_camel_case(key: &str) -> String {
    let mut camel = String::new();
    let mut chars = key.chars().peekable();
    while let Some(c) = chars.next() {
        let capitalized =
            chars.next_if(|next| c == '_' && (next.is_ascii_lowercase() || next.is_ascii_digit()));
        camel.push(capitalized.map_or(c, |next| next.to_ascii_uppercase()));
    }
    camel
}

/// Returns a copy of `value` with its keys in camelCase at every depth.
pub fn copy_with_camel_case_keys(value: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(copy_with_camel_case_keys).collect(),
        Value::Object(members) => {
            let copy = |key: &str, value: &Value| {
                if is_verbatim(key) { value.clone() } else { copy_with_camel_case_keys(value) }
            };
            members.iter().map(|(key, value)| (to_camel_case(key), copy(key, value))).collect()
        }
        scalar => scalar.clone(),
    }
}
