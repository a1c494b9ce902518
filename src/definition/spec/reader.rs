//! The state of one pass over a spec: cached components, diagnostics and the remaining budget.
//!
//! A method that finds an error records it and continues, so that one pass reports every error.
//! Unless a method documents otherwise, `None` means that an error has been recorded.

use std::any::{Any, TypeId};
use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::Arc;

use super::RequestTarget;
use super::budget::ReadBudget;
use super::class::{self, ComponentClass, ExpectedClass};
use super::diagnostics::{ComponentLabel, Diagnostics, quote_names};
use super::field::Field;
use super::references::{REFERENCE_KEY, References};
use crate::base::error::{Error, Result};
use crate::base::setting::Setting;
use crate::base::text;
use crate::definition::plugin_manifest::{self, PluginManifests};
use crate::format::document::DocumentNode;

/// The maximum nesting depth of subflows below the root flow.
const MAX_FLOW_DEPTH: usize = 32;
/// The maximum nesting depth after references are resolved. It bounds stack usage.
const MAX_DEPTH: usize = 250;
/// The cost of classifying a component and reading its common fields.
const COMPONENT_STEPS: usize = 200;
/// The memory of a cached component and its cache entry, excluding text and properties.
const CACHED_COMPONENT_BYTES: usize = 640;

/// A component whose type and name are known, and whose other fields have not been read.
#[derive(Clone, Copy)]
pub struct RawComponent<'a> {
    pub node: DocumentNode<'a>,
    /// The node in the source document: a reference, or `node` itself.
    pub unresolved: DocumentNode<'a>,
    pub label: ComponentLabel<'a>,
    pub id: Option<&'a str>,
    pub class: ComponentClass,
    pub plugin: Option<&'a plugin_manifest::Component>,
}

impl RawComponent<'_> {
    pub fn to_name(self) -> String {
        self.label.name.into()
    }

    /// Returns an error at this component. The message is its label followed by `predicate`.
    pub fn new_error(self, predicate: impl fmt::Display) -> Error {
        self.node.new_error(format!("{} {predicate}", self.label))
    }
}

#[derive(Clone, Copy, Default)]
struct Depth {
    flows: usize,
    total: usize,
}

impl Depth {
    fn combine_with(self, other: Self, combine: fn(usize, usize) -> usize) -> Self {
        Self { flows: combine(self.flows, other.flows), total: combine(self.total, other.total) }
    }
}

type SharedComponent = Arc<dyn Any + Send + Sync>;
/// A document node, and the Rust type that it is read as.
type CacheKey<'a> = (DocumentNode<'a>, TypeId);

pub struct Reader<'a> {
    pub references: References<'a>,
    pub manifests: &'a PluginManifests,
    /// Whether the user redirects every model call to one URL.
    pub has_model_url_override: bool,
    /// Errors in references and fields.
    pub field_errors: Diagnostics,
    /// Errors in the graph. They are reported only if `field_errors` is empty.
    pub graph_errors: Diagnostics,
    pub warnings: Diagnostics,
    /// Each tool that must exist, with the component that names it.
    pub required_tools: Vec<(String, RawComponent<'a>)>,
    pub requests: Vec<(DocumentNode<'a>, RequestTarget)>,
    /// The first transport with each JSON serialization.
    pub transports: HashMap<String, DocumentNode<'a>>,
    /// The YAML numbers and booleans that were read as strings.
    pub stringified_scalars: HashSet<DocumentNode<'a>>,
    /// Every shared component, in the order of reading.
    shared_components: Vec<SharedComponent>,
    /// The result and the nesting height of each shared component.
    cache: HashMap<CacheKey<'a>, (Option<SharedComponent>, Depth)>,
    in_progress: HashSet<CacheKey<'a>>,
    depth: Depth,
    max_depth_reached: Depth,
    pub budget: ReadBudget,
    /// Whether the strings being read are templates.
    pub is_reading_templates: bool,
}

impl<'a> Reader<'a> {
    pub fn new(
        root: DocumentNode<'a>,
        component_files: &[DocumentNode<'a>],
        budget: ReadBudget,
        plugins: &'a PluginManifests,
    ) -> Self {
        let mut errors = Vec::new();
        let mut reader = Self {
            references: References::new(root, component_files, &mut errors),
            manifests: plugins,
            has_model_url_override: false,
            field_errors: Diagnostics::default(),
            graph_errors: Diagnostics::default(),
            warnings: Diagnostics::default(),
            required_tools: Vec::new(),
            requests: Vec::new(),
            transports: HashMap::new(),
            stringified_scalars: HashSet::new(),
            shared_components: Vec::new(),
            cache: HashMap::new(),
            in_progress: HashSet::new(),
            depth: Depth::default(),
            max_depth_reached: Depth::default(),
            budget,
            is_reading_templates: false,
        };
        errors.into_iter().for_each(|error| reader.report_error(error));
        reader.charge_memory(reader.references.estimate_memory_usage(), root);
        reader
    }

    pub fn fail_with<T>(&mut self, error: Error) -> Option<T> {
        self.report_error(error);
        None
    }

    pub fn ok_or_report<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_or_else(|error| self.fail_with(error), Some)
    }

    /// Reads the component in `field`. Reports an error unless `expected_class` includes its class.
    pub fn read_component(
        &mut self,
        field: Field<'a>,
        expected_class: ExpectedClass,
    ) -> Option<RawComponent<'a>> {
        let component = self.read_any_component(field, expected_class.0)?;
        if expected_class.1.contains(&component.class) {
            Some(component)
        } else {
            self.fail_with_wrong_class(component, field, expected_class.0)
        }
    }

    pub fn fail_with_wrong_class<T>(
        &mut self,
        component: RawComponent<'a>,
        field: Field<'a>,
        expected: &str,
    ) -> Option<T> {
        let mut error = component
            .unresolved
            .new_error(format!("{field} must be {expected}, not {}", component.label));
        if let Some(plugin) = component.plugin {
            let kind = plugin.kind.as_str();
            error = error.with_hint(match component.class {
                ComponentClass::RuntimeExtension => {
                    format!("a plugin's {kind} is loaded by {}, not by a spec", Setting::Plugin)
                }
                _ => format!("its plugin gives this type the kind \"{kind}\""),
            });
        }
        self.fail_with(error)
    }

    /// Reads the component in `field`. Reports an error unless heddle or a plugin provides its type.
    pub fn read_any_component(
        &mut self,
        field: Field<'a>,
        expected: &str,
    ) -> Option<RawComponent<'a>> {
        let Field { node, unresolved, .. } = field;
        self.charge_member_search(node)?;
        self.charge_steps(COMPONENT_STEPS, node)?;
        if !node.is_object() {
            return self.fail_with(node.mismatch_error(field, expected));
        }
        let Some(type_field) =
            node.get("component_type").filter(|type_field| !type_field.is_null())
        else {
            let error = node.new_error(format!("{field} lacks the field \"component_type\""));
            return self.fail_with(
                error.with_hint(format!("it must be {expected}, or a \"{REFERENCE_KEY}\"")),
            );
        };
        let type_field = self.resolve_field(field.with_member("component_type", type_field))?;
        let label = ComponentLabel { type_name: self.read_string(type_field)?, name: "" };
        let plugin = self.manifests.find_component(label.type_name);
        let class = plugin
            .map(|it| ComponentClass::from_role(&it.kind))
            .or_else(|| ComponentClass::from_type_name(label.type_name));
        let mut component = RawComponent {
            node,
            unresolved,
            label,
            id: None,
            class: class.unwrap_or(ComponentClass::Data),
            plugin,
        };
        component.label.name = self.read_name(component);
        match class {
            None => return self.fail_with(self.unknown_type_error(component, type_field.node)),
            Some(ComponentClass::Unsupported) => {
                let error =
                    type_field.node.new_error(format!("heddle cannot run {}", component.label));
                return self.fail_with(error.with_hint("only a plugin could provide this type"));
            }
            Some(_) => {}
        }
        component.id = self.get_field(component, "id").and_then(|id| self.read_string(id));
        self.get_field(component, "description").and_then(|text| self.read_string(text));
        self.get_field(component, "metadata").and_then(|metadata| self.expect_object(metadata));
        Some(component)
    }

    fn read_name(&mut self, component: RawComponent<'a>) -> &'a str {
        if component.node.get_field("name").is_none() {
            let type_name = text::escape_controls(component.label.type_name);
            self.report_error(
                component.node.new_error(format!("this {type_name} lacks the field \"name\"")),
            );
            return "";
        }
        self.require_field(component, "name")
            .and_then(|name| self.read_string(name))
            .unwrap_or_default()
    }

    fn unknown_type_error(
        &self,
        component: RawComponent<'a>,
        type_field: DocumentNode<'a>,
    ) -> Error {
        let provided =
            self.manifests.iter_components().map(|component| component.type_name.as_str());
        let known_types = class::list_known_types().map(|(name, _)| name).chain(provided);
        let hint = match text::find_closest_match(component.label.type_name, known_types) {
            Some(suggestion) => format!("did you mean \"{suggestion}\"?"),
            None => format!("if a plugin provides this type, load it with {}", Setting::Plugin),
        };
        let name = quote_names([component.label.name]);
        type_field
            .new_error(format!("the component {name} has the unknown type {type_field}"))
            .with_hint(hint)
    }

    /// Calls `read` on the first reference to `component`, and returns the cached result afterwards.
    pub fn read_cached<T: Any + Send + Sync>(
        &mut self,
        component: RawComponent<'a>,
        read: fn(&mut Self, RawComponent<'a>) -> Option<T>,
    ) -> Option<Arc<T>> {
        let read =
            |reader: &mut Self| read(reader, component).map(|it| Arc::new(it) as SharedComponent);
        self.read_cached_erased(component, TypeId::of::<T>(), &read)?.downcast().ok()
    }

    fn read_cached_erased(
        &mut self,
        component: RawComponent<'a>,
        type_id: TypeId,
        read: &dyn Fn(&mut Self) -> Option<SharedComponent>,
    ) -> Option<SharedComponent> {
        if let Some((cached, height)) = self.cache.get(&(component.node, type_id)).cloned() {
            let cached = cached?;
            self.check_depth(
                self.depth.combine_with(height, usize::saturating_add),
                component.unresolved,
            )?;
            return Some(cached);
        }
        self.charge_memory(CACHED_COMPONENT_BYTES, component.node)?;
        let outer = std::mem::replace(&mut self.max_depth_reached, self.depth);
        let flows = usize::from(component.class == ComponentClass::Flow);
        self.depth.flows += flows;
        let entered = self.enter_nested(component.unresolved, (component.node, type_id));
        let value = entered.and_then(|()| read(self));
        if entered.is_some() {
            self.leave_nested((component.node, type_id));
        }
        self.depth.flows -= flows;
        let height = self.max_depth_reached.combine_with(self.depth, usize::saturating_sub);
        self.max_depth_reached = self.max_depth_reached.combine_with(outer, usize::max);
        self.cache.insert((component.node, type_id), (value.clone(), height));
        self.shared_components.extend(value.clone());
        value
    }

    /// Calls `read` one level deeper. Reports an error on a reference cycle or past `MAX_DEPTH`.
    pub fn read_nested<T: Any>(
        &mut self,
        unresolved: DocumentNode<'a>,
        node: DocumentNode<'a>,
        read: impl FnOnce(&mut Self) -> Option<T>,
    ) -> Option<T> {
        let cache_key = (node, TypeId::of::<T>());
        self.enter_nested(unresolved, cache_key)?;
        let value = read(self);
        self.leave_nested(cache_key);
        value
    }

    fn enter_nested(
        &mut self,
        unresolved: DocumentNode<'a>,
        cache_key: CacheKey<'a>,
    ) -> Option<()> {
        let depth = Depth { total: self.depth.total + 1, ..self.depth };
        self.check_depth(depth, unresolved)?;
        if !self.in_progress.insert(cache_key) {
            let name = get_display_node(unresolved);
            let error = unresolved
                .new_error(format!("{name} contains itself through a cycle of references"));
            return self.fail_with(error.with_hint("to repeat work, loop with a control edge"));
        }
        self.depth = depth;
        Some(())
    }

    fn leave_nested(&mut self, cache_key: CacheKey<'a>) {
        self.in_progress.remove(&cache_key);
        self.depth.total -= 1;
    }

    fn check_depth(&mut self, depth: Depth, location: DocumentNode<'a>) -> Option<()> {
        self.max_depth_reached = self.max_depth_reached.combine_with(depth, usize::max);
        let error = if depth.flows > MAX_FLOW_DEPTH + 1 {
            format!(
                "flows nest more than {MAX_FLOW_DEPTH} deep at the Flow {}",
                get_display_node(location)
            )
        } else if depth.total > MAX_DEPTH {
            format!(
                "references nest the spec more than {MAX_DEPTH} deep at {}",
                get_display_node(location)
            )
        } else {
            return Some(());
        };
        self.fail_with(location.new_error(error).with_hint("flatten some of the levels"))
    }

    /// Returns every cached component of type `T`.
    pub fn collect_shared<T: Any + Send + Sync>(&self) -> Vec<Arc<T>> {
        self.shared_components.iter().filter_map(|shared| shared.clone().downcast().ok()).collect()
    }
}

/// Returns the node that identifies `reference` in messages: its key, or else its name.
fn get_display_node(reference: DocumentNode<'_>) -> DocumentNode<'_> {
    reference.get(REFERENCE_KEY).or(reference.get("name")).unwrap_or(reference)
}
