//! Prepares a spec for packing: finds literal secrets and merges external components.

use serde_json::Value;

use super::class::ComponentClass;
use super::diagnostics::{ComponentLabel, Diagnostics, error_without_excerpt, quote_names};
use super::model;
use super::reader::Reader;
use super::references::{COMPONENT_TABLE_KEY, is_verbatim};
use crate::base::environment;
use crate::base::error::Error;
use crate::base::json::Object;
use crate::format::document::DocumentNode;
use crate::format::schema::{self, StepBudget};
use crate::platform::http::Url;

impl<'a> Reader<'a> {
    /// Returns an error for each literal secret that would be packed, including unreachable ones.
    pub fn find_literal_secrets(&mut self, root: DocumentNode<'a>) -> Vec<Error> {
        let mut components = Vec::new();
        self.visit_source_components(root, &mut |component| components.push(component));
        let mut errors = Diagnostics::default();
        for component in components {
            if errors.is_incomplete {
                break;
            }
            let [type_name, name] = ["component_type", "name"].map(|name| {
                self.peek_field(component, name).and_then(DocumentNode::as_text).unwrap_or_default()
            });
            let label = ComponentLabel { type_name, name };
            let key = self.find_literal_api_key(component, label);
            key.into_iter()
                .chain(self.find_literal_header(component, label))
                .chain(self.find_literal_password(component, label))
                .chain(self.find_literal_url_password(component, label))
                .for_each(|it| errors.add(it));
        }
        errors.into_sorted()
    }

    /// Returns the field `name` of `component`. An undefined reference gives `None` and no error.
    fn peek_field(&mut self, component: DocumentNode<'a>, name: &str) -> Option<DocumentNode<'a>> {
        self.peek_resolved(component.get_field(name)?)
    }

    fn peek_resolved(&mut self, value_node: DocumentNode<'a>) -> Option<DocumentNode<'a>> {
        let value =
            self.references.resolve_reference(value_node).ok().filter(|value| !value.is_null())?;
        self.charge_memory(value.as_text().map_or(0, str::len), value)?;
        self.charge_member_search(value).map(|()| value)
    }

    fn find_literal_api_key(
        &mut self,
        config: DocumentNode<'a>,
        label: ComponentLabel<'a>,
    ) -> Option<Error> {
        let value_node = self.peek_field(config, "api_key").filter(is_literal)?;
        let plugin = self
            .manifests
            .find_component(label.type_name)
            .map(|it| ComponentClass::from_role(&it.kind));
        // An unknown type might be an LLM config, so it is treated as one.
        let class = plugin
            .or(ComponentClass::from_type_name(label.type_name))
            .unwrap_or(ComponentClass::Model);
        let ignores_url =
            label.type_name == "OpenAiConfig" || label.type_name.starts_with("Gemini");
        let url =
            self.peek_field(config, "url").and_then(DocumentNode::as_text).filter(|_| !ignores_url);
        let is_loopback = url.is_some_and(is_loopback_url);
        let hint = "write \"$NAME\" there, and set that environment variable where the bundle runs";
        (matches!(class, ComponentClass::Model | ComponentClass::GeminiAuth) && !is_loopback).then(
            || literal_secret_error(value_node, format!("\"api_key\" of {label}")).with_hint(hint),
        )
    }

    /// Finds a database or OAuth password, which would be packed although heddle ignores it.
    fn find_literal_password(
        &mut self,
        component: DocumentNode<'a>,
        label: ComponentLabel<'a>,
    ) -> Option<Error> {
        let (name, value_node) = ["password", "wallet_password", "client_secret"]
            .into_iter()
            .find_map(|name| Some((name, self.peek_field(component, name).filter(is_literal)?)))?;
        (ComponentClass::from_type_name(label.type_name) == Some(ComponentClass::Data)).then(|| {
            literal_secret_error(value_node, format!("\"{name}\" of {label}"))
                .with_hint("export the spec without it")
        })
    }

    fn find_literal_url_password(
        &mut self,
        component: DocumentNode<'a>,
        label: ComponentLabel<'a>,
    ) -> Option<Error> {
        let value_node = self.peek_field(component, "url")?;
        let url = value_node.as_text()?;
        let authority = url.split_once("://").map_or(url, |(_, rest)| rest);
        let (user_info, _) = authority.split(['/', '?', '#']).next()?.rsplit_once('@')?;
        let (_, password) = user_info.split_once(':')?;
        let hint = "write \"$NAME\" in \"api_key\" or \"sensitive_headers\" instead";
        (!password.is_empty() && !password.starts_with("{{") && !is_loopback_url(url)).then(|| {
            literal_secret_error(value_node, format!("the password in \"url\" of {label}"))
                .with_hint(hint)
        })
    }

    fn find_literal_header(
        &mut self,
        component: DocumentNode<'a>,
        label: ComponentLabel<'a>,
    ) -> Option<Error> {
        let headers = self.peek_field(component, "sensitive_headers")?;
        let literal = headers.members().filter_map(|(name, value)| {
            let value = self.peek_resolved(value)?;
            value
                .as_text()
                .and_then(|text| environment::find_variable_names(text).next())
                .is_none()
                .then_some(name)
        });
        let names: Vec<_> = literal.collect();
        let hint =
            "write it with a variable, as in \"Bearer $TOKEN\", and set that where the bundle runs";
        (!names.is_empty()).then(|| {
            let description = format!("{} in \"sensitive_headers\" of {label}", quote_names(names));
            literal_secret_error(headers, description).with_hint(hint)
        })
    }

    /// Returns the spec as JSON, including the entries that it uses from component files.
    pub fn merge_external_components(&self, root: DocumentNode<'a>) -> Value {
        let mut merged = self.convert_to_json(root, true);
        let mut table = match merged[COMPONENT_TABLE_KEY].take() {
            Value::Object(table) => table,
            _ => Object::new(),
        };
        let external_entries = self.references.used_external_entries.iter();
        table.extend(
            external_entries
                .map(|(key, entry)| (key.to_string(), self.convert_to_json(*entry, false))),
        );
        merged[COMPONENT_TABLE_KEY] = table.into();
        merged
    }

    /// Converts `node` to JSON. External entries omit their own tables, which are merged separately.
    fn convert_to_json(&self, node: DocumentNode<'a>, keep_tables: bool) -> Value {
        if node.is_list() {
            return node.items().map(|item| self.convert_to_json(item, keep_tables)).collect();
        }
        if !node.is_object() {
            return self.convert_scalar(node);
        }
        let members = node.members().filter(|(key, _)| keep_tables || *key != COMPONENT_TABLE_KEY);
        let mut object = members
            .map(|(key, value)| (key, self.convert_to_json(value, keep_tables || is_verbatim(key))))
            .collect();
        if node.is_yaml() && node.get("title").is_some() {
            schema::restore_yaml_strings_in_schema(node, &mut object, &mut StepBudget::default());
        }
        object
    }
}

fn is_loopback_url(url: &str) -> bool {
    Url::parse_or_http(url).is_ok_and(|url| url.is_loopback())
}

fn is_literal(secret: &DocumentNode<'_>) -> bool {
    secret
        .as_text()
        .is_some_and(|text| !text.is_empty() && model::parse_variable_reference(text).is_none())
}

fn literal_secret_error(location: DocumentNode<'_>, description: String) -> Error {
    error_without_excerpt(
        location,
        format!("{description} is a literal secret, which anyone with the bundle could read"),
    )
}
