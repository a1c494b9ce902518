//! Resolves `$component_ref` against the single namespace of `$referenced_components`.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use super::budget::MAX_ERRORS;
use super::diagnostics::quote_names;
use crate::base::error::{Error, Result};
use crate::base::setting::Setting;
use crate::base::sort;
use crate::base::text;
use crate::format::document::DocumentNode;

pub const REFERENCE_KEY: &str = "$component_ref";
pub const COMPONENT_TABLE_KEY: &str = "$referenced_components";

/// The maximum number of entries in all tables of one document.
const MAX_ENTRIES: usize = 200_000;
/// A suggestion sorts all keys, so it is made only if there are at most this many.
const MAX_SUGGESTION_KEYS: usize = 1000;

#[derive(Default)]
pub struct References<'a> {
    entries: HashMap<&'a str, DocumentNode<'a>>,
    /// The keys that only a component file defines.
    external_keys: HashSet<&'a str>,
    /// The final target of each key, so that a chain of references is traversed once.
    resolved: HashMap<&'a str, Result<DocumentNode<'a>, Rc<Error>>>,
    /// The entries of component files that the spec refers to, in order of first use.
    pub used_external_entries: Vec<(&'a str, DocumentNode<'a>)>,
}

impl<'a> References<'a> {
    /// Collects the entries of `spec`, then those of `component_files`. The first definition wins.
    pub fn new(
        spec: DocumentNode<'a>,
        component_files: &[DocumentNode<'a>],
        errors: &mut Vec<Error>,
    ) -> Self {
        let mut references =
            Self { entries: collect_table_entries(spec, errors), ..Self::default() };
        for component_file in component_files {
            if component_file.get(COMPONENT_TABLE_KEY).is_none() {
                let error = component_file.new_error(format!(
                    "this {} file has no \"{COMPONENT_TABLE_KEY}\"",
                    Setting::Components
                ));
                errors.push(error.with_hint("it must be an object of components by their ids"));
            }
            for (key, value) in collect_table_entries(*component_file, errors) {
                if let Entry::Vacant(vacant_entry) = references.entries.entry(key) {
                    vacant_entry.insert(value);
                    references.external_keys.insert(key);
                }
            }
        }
        references
    }

    pub fn is_defined(&self, key: &str) -> bool {
        self.entries.contains_key(key)
    }

    /// Returns the approximate memory of the tables, once every key has been resolved.
    pub fn estimate_memory_usage(&self) -> usize {
        200 * self.entries.len()
    }

    /// Returns the target of `node`, or `node` if it is not a reference. Fails on an undefined key or a cycle.
    pub fn resolve_reference(&mut self, mut node: DocumentNode<'a>) -> Result<DocumentNode<'a>> {
        if !node.is_object() {
            return Ok(node);
        }
        let mut chain = Vec::new();
        let mut visited_keys = HashSet::new();
        let target = loop {
            let Some(unresolved) = node.get(REFERENCE_KEY) else { break Ok(node) };
            let Some(key) = unresolved.as_text() else {
                let subject = format_args!("\"{REFERENCE_KEY}\"");
                break Err(unresolved.mismatch_error(subject, "a string").into());
            };
            if let Some(target) = self.resolved.get(key) {
                break target.clone();
            }
            let Some(entry) = self.entries.get(key).copied() else {
                break Err(self.undefined_reference_error(unresolved, key).into());
            };
            if !visited_keys.insert(key) {
                let cycle = chain.iter().copied().skip_while(|other| *other != key);
                break Err(cycle_error(unresolved, cycle).into());
            }
            if self.external_keys.contains(key) {
                self.used_external_entries.push((key, entry));
            }
            chain.push(key);
            node = entry;
        };
        self.resolved.extend(chain.into_iter().map(|key| (key, target.clone())));
        target.map_err(Rc::unwrap_or_clone)
    }

    fn undefined_reference_error(&self, unresolved: DocumentNode<'a>, key: &str) -> Error {
        let mut keys = Vec::new();
        if self.entries.len() <= MAX_SUGGESTION_KEYS {
            keys.extend(self.entries.keys().filter(|key| key.len() <= 100));
            sort::sort_items(&mut keys);
        }
        let hint = match text::find_closest_match(key, keys) {
            Some(suggestion) => format!("did you mean {}?", quote_names([suggestion])),
            None => {
                format!(
                    "add it to \"{COMPONENT_TABLE_KEY}\", or supply it with {} FILE",
                    Setting::Components
                )
            }
        };
        unresolved.new_error(format!("nothing defines the reference {unresolved}")).with_hint(hint)
    }
}

fn cycle_error<'a>(location: DocumentNode<'_>, keys: impl Iterator<Item = &'a str>) -> Error {
    location
        .new_error(format!("these references form a cycle: {}", quote_names(keys)))
        .with_hint("replace one of them with the component definition")
}

/// Calls `visit` on `root` and on every component nested in it, without resolving references.
pub fn visit_components<'a>(root: DocumentNode<'a>, visit: &mut dyn FnMut(DocumentNode<'a>)) {
    fn visit_recursively<'a>(
        node: DocumentNode<'a>,
        is_root: bool,
        visit: &mut dyn FnMut(DocumentNode<'a>),
    ) {
        let is_component = is_root || node.get("component_type").is_some();
        if is_component {
            visit(node);
        }
        let children = node.members().filter(|(key, _)| !(is_component && is_verbatim(key)));
        for value in children.map(|(_, value)| value).chain(node.items()) {
            visit_recursively(value, false, visit);
        }
    }
    visit_recursively(root, true, visit);
}

/// Returns whether the component field `field` contains opaque data.
pub fn is_verbatim(field: &str) -> bool {
    matches!(field, "metadata" | "config")
}

fn collect_table_entries<'a>(
    root: DocumentNode<'a>,
    errors: &mut Vec<Error>,
) -> HashMap<&'a str, DocumentNode<'a>> {
    let mut entries = HashMap::new();
    let mut seen = HashSet::new();
    visit_components(root, &mut |component| {
        // A YAML alias of a component repeats its table.
        let table = component
            .get(COMPONENT_TABLE_KEY)
            .filter(|table| !table.is_null() && seen.insert(*table));
        let Some(table) = table.filter(|_| errors.len() < MAX_ERRORS) else { return };
        if entries.len() + table.members().len() > MAX_ENTRIES {
            let message = format!("\"{COMPONENT_TABLE_KEY}\" has more than {MAX_ENTRIES} entries");
            return errors.push(table.new_error(message));
        }
        errors.extend(table.expect_object(format_args!("\"{COMPONENT_TABLE_KEY}\"")).err());
        for (unresolved, (key, value)) in table.keys().zip(table.members()) {
            let first = *entries.entry(key).or_insert(value);
            if first != value && errors.len() < MAX_ERRORS {
                let line = first.get_location().line;
                let error =
                    format!("the reference {unresolved} is defined twice, also at line {line}");
                errors
                    .push(unresolved.new_error(error).with_hint("remove or rename one of the two"));
            }
        }
    });
    entries
}
