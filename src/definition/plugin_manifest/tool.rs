//! Reads the tools that a manifest declares or a process lists.

use serde_json::Value;

use super::reader::{ManifestReader, read_identifier, require_executable, resolve_plugin_path};
use super::{PluginManifest, PluginTool, ToolKind};
use crate::base::error::{Context, Error, Result};
use crate::base::text;
use crate::format::document::{Document, DocumentNode, Format};

const MAX_SCHEMA_BYTES: usize = 64 << 10;
const MAX_SCHEMA_DEPTH: usize = 16;

impl ManifestReader {
    pub(super) fn read_tools(
        &mut self,
        owner: DocumentNode<'_>,
        manifest: &PluginManifest,
    ) -> Vec<PluginTool> {
        self.read_list(owner, "tools", |reader, item| reader.read_tool(item, manifest))
    }

    pub(super) fn read_listed_tools(
        mut self,
        manifest: &PluginManifest,
        result: &Value,
    ) -> Result<Vec<PluginTool>> {
        self.label = manifest.format_label();
        let name = "the result of listTools";
        let document = Document::from_bytes(name, result.to_string().as_bytes(), Format::Json);
        let document = document.context(|| &self.label)?;
        document.root().require_field("tools", name).context(|| &self.label)?;
        let tools = self.read_tools(document.root(), manifest);
        Error::combine(self.errors).map(|()| tools)
    }

    fn read_tool(
        &mut self,
        item: DocumentNode<'_>,
        manifest: &PluginManifest,
    ) -> Result<PluginTool> {
        let name_node = item.expect_object("an entry of tools")?.require_field("name", "a tool")?;
        let name = read_identifier(name_node, "the name of a tool")?;
        let owner = format!("the tool {name_node}");
        self.reserve_name(owner.clone(), name_node)?;
        let field =
            |key: &str| item.get_field(key).map(|value| (value, format!("{key} of {owner}")));
        let description = field("description").map(|(value, subject)| value.expect_string(subject));
        let shadows = field("shadows").map(|(value, subject)| value.expect_boolean(subject));
        let [input_schema, output_schema] = ["inputSchema", "outputSchema"].map(|key| {
            field(key).map(|(value, subject)| read_tool_schema(value, &subject)).transpose()
        });
        output_schema?;
        Ok(PluginTool {
            name: name.into(),
            description: description.unwrap_or(Ok(""))?.into(),
            input_schema: input_schema?,
            shadows: shadows.unwrap_or(Ok(false))?,
            kind: read_tool_kind(item, &owner, manifest)?,
        })
    }
}

fn read_tool_kind(
    item: DocumentNode<'_>,
    owner: &str,
    manifest: &PluginManifest,
) -> Result<ToolKind> {
    match (item.get_field("path"), item.get_field("componentType")) {
        (Some(path), None) => {
            let file = resolve_plugin_path(item, owner, &manifest.directory)?;
            require_executable(file, &format!("the path {path} of {owner}"), path)
                .map(ToolKind::Program)
        }
        (None, Some(name_node)) => {
            let expected = name_node.expect_string(format_args!("componentType of {owner}"))?;
            let mut types = manifest.components.iter().map(|component| &component.type_name);
            let all_types = types.clone();
            let type_name = types.find(|type_name| *type_name == expected).ok_or_else(|| {
                let message =
                    format!("{owner} names {name_node}, which is not a component of this plugin");
                name_node
                    .new_error(message)
                    .with_hint(format!("its components: {}", text::format_quoted_list(all_types)))
            })?;
            Ok(ToolKind::Served { component_type: type_name.clone() })
        }
        _ => {
            Err(item
                .new_error(format!("{owner} needs exactly one of \"path\" and \"componentType\"")))
        }
    }
}

fn read_tool_schema(node: DocumentNode<'_>, subject: &str) -> Result<Value> {
    let kind = node.expect_object(subject)?.get_field("type");
    if let Some(kind) = kind.filter(|kind| kind.as_text() != Some("object")) {
        return Err(kind.mismatch_error(format_args!("the type in {subject}"), "\"object\""));
    }
    if get_nesting_depth(node) > MAX_SCHEMA_DEPTH {
        return Err(
            node.new_error(format!("{subject} is nested over {MAX_SCHEMA_DEPTH} levels deep"))
        );
    }
    let schema = node.to_value();
    if schema.to_string().len() > MAX_SCHEMA_BYTES {
        return Err(node.new_error(format!("{subject} is over {} KiB", MAX_SCHEMA_BYTES >> 10)));
    }
    Ok(schema)
}

/// Returns how many levels of lists and objects `value` has, including its own.
fn get_nesting_depth(value: DocumentNode<'_>) -> usize {
    let children = value.items().chain(value.members().map(|(_, member)| member));
    usize::from(value.is_list() || value.is_object())
        + children.map(get_nesting_depth).max().unwrap_or(0)
}
