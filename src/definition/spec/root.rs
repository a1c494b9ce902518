//! Entry points that read a whole spec: its version and its root component.

use std::collections::HashSet;
use std::sync::Arc;

use serde_json::Value;

use super::budget::ReadBudget;
use super::class::{ComponentClass, ExpectedClass};
use super::field::Field;
use super::flow::make_names_unique;
use super::node::Signature;
use super::reader::{RawComponent, Reader};
use super::references::{COMPONENT_TABLE_KEY, REFERENCE_KEY};
use super::{
    Actor, Flow, LlmConfig, NEXT_BRANCH, Node, NodeKind, OutgoingEdge, PluginComponent,
    SpecDependencies, serialize,
};
use crate::base::error::{Error, Result, SourceLocation};
use crate::base::setting::Setting;
use crate::definition::plugin_manifest::{ConfiguredMiddleware, PluginManifests};
use crate::definition::tool_catalog::ToolCatalog;
use crate::format::document::{self, Document, DocumentNode, Format};
use crate::platform::fs::TreePath;

const MIN_VERSION: [u32; 3] = [25, 3, 0];
const MAX_VERSION: [u32; 3] = [26, 3, 1];
/// The hint for a missing tool searches the whole catalog, so only this many are reported.
const MAX_MISSING_TOOLS: usize = 10;

/// A parsed spec and the files that supply components to it.
pub struct SpecDocuments {
    spec: Document,
    component_files: Vec<Document>,
}

/// The options for reading a spec.
#[derive(Clone, Copy)]
pub struct ReadOptions<'a> {
    pub manifests: &'a PluginManifests,
    /// Whether the user redirects every model call to one URL.
    pub has_model_url_override: bool,
    /// Whether the spec will be packed, in which case literal secrets are errors.
    pub is_packing: bool,
    /// The memory that the plan and the manifests already occupy, which reduces the budget.
    pub used_bytes: usize,
    /// Divides the budget, for a pass that follows other passes.
    pub budget_divisor: usize,
}

impl<'a> ReadOptions<'a> {
    pub fn new(manifests: &'a PluginManifests) -> Self {
        Self {
            manifests,
            has_model_url_override: false,
            is_packing: false,
            used_bytes: 0,
            budget_divisor: 1,
        }
    }
}

pub struct Spec {
    pub name: String,
    /// The root flow, or a flow that wraps the root agent or team. `Err` if the root is not runnable.
    pub flow: Result<Arc<Flow>>,
    pub is_root_agent: bool,
    pub dependencies: SpecDependencies,
    pub warnings: Vec<Error>,
    /// The name of each required tool, with the label and location of its first component.
    required_tools: Vec<(String, String, SourceLocation)>,
}

impl Spec {
    pub fn requires_tools(&self) -> bool {
        !self.required_tools.is_empty()
    }

    /// Fails with one error for each of the first `MAX_MISSING_TOOLS` tools that `catalog` lacks.
    pub fn check_tools(&self, catalog: &ToolCatalog) -> Result<()> {
        Error::combine(
            self.required_tools
                .iter()
                .filter_map(|(name, label, location)| {
                    Some(
                        catalog
                            .find_tool(name)
                            .err()?
                            .with_context(label)
                            .with_location(location.clone()),
                    )
                })
                .take(MAX_MISSING_TOOLS),
        )
    }
}

impl SpecDocuments {
    pub fn load(spec: &TreePath, format: Format, component_files: &[TreePath]) -> Result<Self> {
        let load = |file: &TreePath, format| {
            // The extra byte lets the parser detect an oversized file.
            let bytes = file.read_prefix(document::MAX_BYTES as u64 + 1)?;
            Document::from_bytes(&file.to_string(), &bytes, format)
        };
        let spec = load(spec, format)?;
        let component_files = component_files
            .iter()
            .map(|file| load(file, Format::from_file_name(&file.file_name())));
        Ok(Self { spec, component_files: component_files.collect::<Result<_>>()? })
    }

    fn create_reader<'a>(&'a self, options: ReadOptions<'a>) -> Reader<'a> {
        let component_files: Vec<_> = self.component_files.iter().map(Document::root).collect();
        let documents = self.component_files.iter().chain([&self.spec]);
        let document_bytes: usize = documents.map(Document::get_memory_usage).sum();
        let budget = ReadBudget::new(options.used_bytes + document_bytes, options.budget_divisor);
        let mut reader = Reader::new(self.spec.root(), &component_files, budget, options.manifests);
        reader.has_model_url_override = options.has_model_url_override;
        reader
    }

    /// Returns the validated spec. Fails with the reference and field errors, or else the graph errors.
    pub fn read_spec(&self, options: ReadOptions<'_>) -> Result<Spec> {
        self.create_reader(options).read_spec(self.spec.root(), options.is_packing)
    }

    /// Returns the dependencies that can be determined, even if the spec is invalid.
    pub fn find_dependencies(&self, options: ReadOptions<'_>) -> SpecDependencies {
        let mut reader = self.create_reader(options);
        reader.read_root(self.spec.root());
        reader.take_dependencies()
    }

    /// Returns the root component's name, if it can be determined.
    pub fn find_root_name(&self) -> Option<String> {
        let manifests = PluginManifests::default();
        let mut reader = self.create_reader(ReadOptions::new(&manifests));
        let root_component =
            reader.resolve_field(Field::from_root("the spec", self.spec.root()))?;
        reader.get_member(root_component, "name")?.node.as_text().map(String::from)
    }

    /// Validates the spec, and returns it as one document that includes its external components.
    pub fn merge_documents(&self, options: ReadOptions<'_>) -> Result<Value> {
        let mut reader = self.create_reader(options);
        reader.read_spec(self.spec.root(), options.is_packing)?;
        Ok(reader.merge_external_components(self.spec.root()))
    }
}

/// Converts middleware settings to a component. Fails if their `llm_config` is invalid.
pub fn read_middleware(
    configured: ConfiguredMiddleware,
    options: ReadOptions<'_>,
) -> Result<PluginComponent> {
    let ConfiguredMiddleware { type_name, mut settings } = configured;
    let mut model = None;
    if let Some(config) = settings.get("llm_config").filter(|config| !config.is_null()) {
        let read = read_settings_llm_config(config, options).map_err(|errors| {
            let without_locations = errors.iter().map(|error| {
                let copy = Error::new(error.message());
                error.hint().into_iter().fold(copy, Error::with_hint)
            });
            let subject = format!("the settings of middleware \"{type_name}\"");
            Error::combine(without_locations.map(|error| error.with_context(&subject)))
                .err()
                .unwrap_or(errors.clone())
        });
        model = read?;
        settings.insert("llmConfig".into(), serialize::copy_with_camel_case_keys(config));
    }
    Ok(PluginComponent { name: type_name.clone(), type_name, serialized: settings, model })
}

fn read_settings_llm_config(
    config: &Value,
    options: ReadOptions<'_>,
) -> Result<Option<Arc<LlmConfig>>> {
    let text = config.to_string();
    let spec = Document::from_bytes("", text.as_bytes(), Format::Json)?;
    let documents = SpecDocuments { spec, component_files: Vec::new() };
    let (root, mut reader) = (documents.spec.root(), documents.create_reader(options));
    let field = reader.resolve_field(Field::from_root("\"llm_config\"", root));
    let model = field.and_then(|field| reader.read_llm_config(field));
    reader.check_diagnostics(root, options.is_packing).map(|()| model)
}

impl<'a> Reader<'a> {
    fn read_spec(&mut self, root: DocumentNode<'a>, is_packing: bool) -> Result<Spec> {
        let root_component = self.read_root(root);
        if let Some((_, Some(actor @ (Actor::Agent(_) | Actor::Team(_))))) = &root_component {
            // The copies that `wrap_in_flow` makes.
            self.charge_copies(actor.inputs(), 3, root);
            self.charge_copies(actor.outputs(), 1, root);
        }
        self.check_diagnostics(root, is_packing)?;
        let (component, actor) =
            root_component.ok_or_else(|| root.new_error("the spec cannot be read"))?;
        let is_root_agent = matches!(actor, Some(Actor::Agent(_) | Actor::Team(_)));
        let flow = match actor {
            Some(Actor::Flow(flow)) => Ok(flow),
            Some(actor) => Ok(Arc::new(wrap_in_flow(actor))),
            None => Err(component
                .new_error("cannot run by itself")
                .with_hint("put it in a Flow or an Agent")),
        };
        let mut seen = HashSet::new();
        let required_tools = self.required_tools.iter().filter(|(name, _)| seen.insert(name));
        let required_tools = required_tools.map(|(name, component)| {
            (name.clone(), component.label.to_string(), component.node.get_location())
        });
        let required_tools = required_tools.collect();
        self.find_unused_fields(root).into_iter().for_each(|warning| self.warnings.add(warning));
        let warnings = std::mem::take(&mut self.warnings).into_sorted();
        Ok(Spec {
            name: component.to_name(),
            flow,
            is_root_agent,
            dependencies: self.take_dependencies(),
            warnings,
            required_tools,
        })
    }

    /// Fails with the errors of the first validation stage that has any.
    fn check_diagnostics(&mut self, root: DocumentNode<'a>, is_packing: bool) -> Result<()> {
        if is_packing {
            // Secrets are reported first, because another error's source excerpt could reveal one.
            Error::combine(self.find_literal_secrets(root))?;
        }
        Error::combine(std::mem::take(&mut self.field_errors).into_sorted())?;
        Error::combine(std::mem::take(&mut self.graph_errors).into_sorted())
    }

    fn take_dependencies(&mut self) -> SpecDependencies {
        let mut seen = HashSet::new();
        let requests = self.requests.drain(..).filter(|(node, _)| seen.insert(*node));
        let requests = requests.map(|(_, target)| target).collect();
        SpecDependencies {
            models: self.collect_shared(),
            tools: self.collect_shared(),
            transports: self.collect_shared(),
            requests,
        }
    }

    /// Returns the root component, and its actor if it is runnable.
    fn read_root(&mut self, root: DocumentNode<'a>) -> Option<(RawComponent<'a>, Option<Actor>)> {
        let field = Field::from_root("the spec", root);
        if root.get(COMPONENT_TABLE_KEY).is_some()
            && root.get(REFERENCE_KEY).or(root.get("component_type")).is_none()
        {
            let error =
                root.new_error("the spec has no root component: it lacks \"component_type\"");
            return self.fail_with(error.with_hint(format!(
                "pass a file of components to {} instead",
                Setting::Components
            )));
        }
        let root_component = self.resolve_field(field);
        self.check_version(
            root_component.filter(|_| find_version_key(root).is_none()).unwrap_or(field),
        );
        let component = self.read_component(root_component?, ExpectedClass::ROOT)?;
        match component.class {
            ComponentClass::Flow | ComponentClass::Agent | ComponentClass::Team => {
                Some((component, Some(self.read_actor(component)?)))
            }
            _ => self.validate_component(component, root_component?).map(|()| (component, None)),
        }
    }

    /// Reads `component`, the value of `field`, only to report its errors.
    pub fn validate_component(
        &mut self,
        component: RawComponent<'a>,
        field: Field<'a>,
    ) -> Option<()> {
        match component.class {
            ComponentClass::Flow | ComponentClass::Agent | ComponentClass::Team => {
                self.read_actor(component).map(drop)
            }
            ComponentClass::Node => self.read_node(component).map(drop),
            ComponentClass::Tool => self.read_tool(field).map(drop),
            ComponentClass::Toolbox => self.read_toolbox(field).map(drop),
            ComponentClass::Transport => self.read_transport(field).map(drop),
            ComponentClass::Model => self.read_llm_config(field).map(drop),
            _ => Some(()),
        }
    }

    fn check_version(&mut self, root_component: Field<'a>) -> Option<()> {
        let version = self.get_member(root_component, find_version_key(root_component.node)?)?.node;
        let numbers = version.as_text().and_then(|text| {
            let is_digits = |segment: &str| segment.bytes().all(|byte| byte.is_ascii_digit());
            let parts =
                text.split('.').map(|segment| segment.parse().ok().filter(|_| is_digits(segment)));
            <[u32; 3]>::try_from(parts.collect::<Option<Vec<_>>>()?).ok()
        });
        let [min_version, max_version] =
            [MIN_VERSION, MAX_VERSION].map(|[y, q, p]| format!("{y}.{q}.{p}"));
        match numbers {
            Some(numbers) if numbers > MAX_VERSION && numbers[0] < 100 => {
                let error = format!(
                    "Agent Spec {version} is later than {max_version}, the latest supported version"
                );
                self.warnings.add(version.new_error(error));
            }
            Some(numbers) if (MIN_VERSION..=MAX_VERSION).contains(&numbers) => {}
            _ => {
                let error = version
                    .new_error(format!("heddle cannot read the agentspec_version {version}"));
                self.report_error(error.with_hint(format!(
                    "the supported versions are {min_version} to {max_version}"
                )));
            }
        }
        Some(())
    }
}

/// Returns the name of the version field that `root_component` has, if any.
fn find_version_key(root_component: DocumentNode<'_>) -> Option<&'static str> {
    ["agentspec_version", "air_version"]
        .into_iter()
        .find(|name| root_component.get_field(name).is_some())
}

/// Returns the flow that runs a root agent or team: a StartNode, an AgentNode and an EndNode.
fn wrap_in_flow(actor: Actor) -> Flow {
    let (name, description) = (actor.name().to_string(), actor.description().into());
    let (inputs, outputs) = (Some(actor.inputs().to_vec()), Some(actor.outputs().to_vec()));
    let start = Signature { inputs: inputs.clone(), outputs: inputs.clone() };
    let end = Signature { inputs: None, outputs: None };
    // The agent comes first, so that it keeps its name even if that is "start".
    let mut nodes = vec![
        Node::new(&name, "AgentNode", Signature { inputs, outputs }, NodeKind::Agent(actor)),
        Node::new("start", "StartNode", start, NodeKind::Start),
        Node::new("end", "EndNode", end, NodeKind::End { branch: NEXT_BRANCH.into() }),
    ];
    make_names_unique(&mut nodes);
    nodes.swap(0, 1);
    nodes[0].outgoing_edges.push(OutgoingEdge { branch: None, target: 1 });
    nodes[1].outgoing_edges.push(OutgoingEdge { branch: None, target: 2 });
    Flow { name, description, nodes, start: 0, outputs: Vec::new(), has_data_edges: false }
}
