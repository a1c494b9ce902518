//! Reads one entry of a manifest's `components`.

use serde_json::Value;

use super::reader::{
    MAX_COMPONENTS, ManifestReader, read_identifier, read_keyword, require_nonempty_string,
};
use super::{Component, ComponentKind, Hook, HookPhase};
use crate::base::error::{Context, Result};
use crate::format::document::DocumentNode;
use crate::format::schema::{self, StepBudget};

const KINDS: [&str; 7] =
    ["node", "transform", "provider", "component", "middleware", "encoder", "store"];

/// The fields that only one kind may have, each with that kind.
const KIND_SPECIFIC_FIELDS: [(&str, &str); 5] = [
    ("phase", "transform"),
    ("stream", "provider"),
    ("seams", "middleware"),
    ("protocol", "encoder"),
    ("contentType", "encoder"),
];

/// The Agent Spec types that heddle implements, which no plugin may redefine.
const BUILT_IN_TYPES: &str = "Agent AgentNode AgentSpecializationParameters ApiNode BranchingNode \
    BuiltinTool CatchExceptionNode ClientTool ControlFlowEdge DataFlowEdge EndNode Flow FlowNode \
    GeminiAIStudioAuthConfig GeminiConfig InputMessageNode LlmConfig LlmNode MCPTool MCPToolBox \
    MCPToolSpec ManagerWorkers MapNode OllamaConfig OpenAiCompatibleConfig OpenAiConfig \
    OutputMessageNode ParallelFlowNode ParallelMapNode RemoteTool SSETransport SSEmTLSTransport \
    ServerTool SpecializedAgent StartNode StdioTransport StreamableHTTPTransport \
    StreamableHTTPmTLSTransport Swarm ToolNode VllmConfig";

impl ManifestReader {
    pub(super) fn read_component(&mut self, item: DocumentNode<'_>) -> Result<Component> {
        self.component_count += 1;
        if self.component_count > MAX_COMPONENTS {
            return Err(item
                .new_error(format!("the plugins declare more than {MAX_COMPONENTS} components")));
        }
        let name_node = item
            .expect_object("an entry of components")?
            .require_field("componentType", "a component")?;
        let type_name = read_identifier(name_node, "componentType")?;
        if BUILT_IN_TYPES.split(' ').any(|name| name == type_name) {
            let error = name_node.new_error(format!("{name_node} is a built-in type"));
            return Err(error.with_hint("choose another componentType"));
        }
        self.reserve_name(format!("the component type {name_node}"), name_node)?;
        let describe = || format!("component {name_node}");
        let kind = self.read_kind(item).context(describe)?;
        let schema = item
            .get_field("schema")
            .map(|node| read_schema(node, &mut self.steps))
            .transpose()
            .context(describe)?;
        Ok(Component { type_name: type_name.into(), schema, kind })
    }

    fn read_kind(&mut self, item: DocumentNode<'_>) -> Result<ComponentKind> {
        let kind =
            item.get_field("kind").map_or(Ok("node"), |kind| read_keyword(kind, "kind", &KINDS))?;
        check_kind_specific_fields(item, kind)?;
        // These lists are validated on every kind, although only a node uses them.
        let node = ComponentKind::Node {
            inputs: read_optional_list(item, "inputs", read_property)?,
            outputs: read_optional_list(item, "outputs", read_property)?,
            branches: read_optional_list(item, "branches", |name, description| {
                Ok(name.expect_string(description)?.into())
            })?,
        };
        Ok(match kind {
            "transform" => {
                let phase = |phase| read_keyword(phase, "phase", &["pre", "post", "both"]);
                let phase = item.get_field("phase").map_or(Ok("pre"), phase)?;
                ComponentKind::Transform { pre: phase != "post", post: phase != "pre" }
            }
            "provider" => {
                let stream = item.get_field("stream").map(|flag| flag.expect_boolean("stream"));
                ComponentKind::Provider { stream: stream.unwrap_or(Ok(false))? }
            }
            "component" => ComponentKind::Data,
            "middleware" => ComponentKind::Middleware {
                hooks: read_hooks(item.require_field("seams", "a middleware")?)?,
            },
            "encoder" => self.read_encoder(item)?,
            "store" => self.reserve_name("a store".into(), item).map(|()| ComponentKind::Store)?,
            _ => node,
        })
    }

    fn read_encoder(&mut self, item: DocumentNode<'_>) -> Result<ComponentKind> {
        let name_node = item.require_field("protocol", "an encoder")?;
        let protocol = name_node.expect_string("protocol")?;
        let is_allowed =
            |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
        if !protocol.starts_with(|first| first != '-') || !protocol.bytes().all(is_allowed) {
            return Err(
                name_node.mismatch_error("protocol", "made of a-z, 0-9 and -, with no - first")
            );
        }
        if protocol == "heddle" {
            return Err(name_node
                .new_error("the protocol \"heddle\" is built in")
                .with_hint("choose another protocol name"));
        }
        require_nonempty_string(item, "contentType", "an encoder")?;
        self.reserve_name(format!("the protocol {name_node}"), name_node)?;
        Ok(ComponentKind::Encoder { protocol: protocol.into() })
    }
}

fn check_kind_specific_fields(item: DocumentNode<'_>, kind: &str) -> Result<()> {
    if let Some(files) = item.get_field("files") {
        let error = files.new_error("\"files\" is not a field of a component");
        return Err(error.with_hint("move it to the top level of the manifest"));
    }
    for (field, owner) in KIND_SPECIFIC_FIELDS {
        if let Some(value) = item.get_field(field).filter(|_| kind != owner) {
            let error = format!("\"{field}\" belongs to the kind \"{owner}\", not \"{kind}\"");
            return Err(value.new_error(error).with_hint("remove it, or correct \"kind\""));
        }
    }
    Ok(())
}

fn read_optional_list<T>(
    item: DocumentNode<'_>,
    field: &str,
    read: fn(DocumentNode<'_>, &str) -> Result<T>,
) -> Result<Vec<T>> {
    let Some(list) = item.get_field(field) else { return Ok(Vec::new()) };
    let description = format!("an entry of {field}");
    list.expect_list(field)?.items().map(|entry| read(entry, &description)).collect()
}

fn read_property(entry: DocumentNode<'_>, description: &str) -> Result<Value> {
    require_nonempty_string(entry.expect_object(description)?, "title", description)?;
    require_nonempty_string(entry, "type", description)?;
    if let Some(description) = entry.get_field("description") {
        description.expect_string(format_args!("description of {description}"))?;
    }
    Ok(entry.to_value())
}

fn read_schema(node: DocumentNode<'_>, budget: &mut StepBudget) -> Result<Value> {
    let schema = node.expect_object("schema")?.to_value();
    schema::validate_schema(&schema, budget)
        .map_err(|error| error.with_context("schema").with_location(node.get_location()))?;
    Ok(schema)
}

fn read_hooks(hooks_node: DocumentNode<'_>) -> Result<Vec<(Hook, HookPhase)>> {
    if hooks_node.expect_object("seams")?.members().len() == 0 {
        return Err(hooks_node
            .new_error("seams is empty")
            .with_hint("for example, {\"toolCall\": [\"before\"]}"));
    }
    let mut hooks = Vec::new();
    for (key, (_, phases)) in hooks_node.keys().zip(hooks_node.members()) {
        let name = read_keyword(key, "a key of seams", &Hook::ALL.map(Hook::as_str))?;
        let available = Hook::ALL.into_iter().filter(|hook| hook.as_str() == name);
        let available = available.flat_map(|hook| HookPhase::ALL.map(|phase| (hook, phase)));
        let available: Vec<_> = available
            .filter(|(hook, phase)| !hook.get_allowed_actions(*phase).is_empty())
            .collect();
        let names: Vec<_> = available.iter().map(|(_, phase)| phase.as_str()).collect();
        if phases.items().len() == 0 {
            return Err(
                phases.new_error(format!("seams.{name} must be a non-empty list of phases"))
            );
        }
        for phase in phases.items() {
            let phase = read_keyword(phase, &format!("an entry of seams.{name}"), &names)?;
            hooks.extend(available.iter().filter(|(_, other)| other.as_str() == phase));
        }
    }
    Ok(hooks)
}
