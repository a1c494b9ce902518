//! Parses and validates plugin manifests. Nothing here starts a process.

mod component;
mod hook;
mod reader;
mod set;
mod tool;

use serde_json::Value;

pub use hook::{Hook, HookPhase};
pub use set::{ConfiguredMiddleware, PluginManifests};

use crate::base::error::{Error, Result};
use crate::base::json::Object;
use crate::base::text;
use crate::definition::mount::Mount;
use crate::platform::fs::TreePath;

/// The location of a manifest.
#[derive(Clone, Debug)]
pub struct PluginSource {
    pub path: TreePath,
    /// Whether the plugin comes from a bundle or a project, rather than from the user.
    pub is_bundled: bool,
}

impl PluginSource {
    /// Returns the file name without `.json`. Fails for any other extension.
    pub fn get_file_stem(&self) -> Result<String> {
        let name = self.path.file_name();
        match name.rsplit_once('.') {
            Some((stem, extension)) if extension.eq_ignore_ascii_case("json") => Ok(stem.into()),
            _ => Err(Error::new(format!(
                "{} is not a plugin's .json manifest, and heddle loads no in-process module",
                self.path
            ))
            .with_hint("pass a manifest, such as plugin.json, from the directory of its program")),
        }
    }
}

/// The settings of one middleware, from a bundle or from the user.
#[derive(Clone, Debug)]
pub struct MiddlewareSettings {
    pub type_name: String,
    pub value: Object,
    pub is_bundled: bool,
}

#[derive(Debug)]
pub struct PluginManifest {
    pub name: String,
    pub version: String,
    pub source: PluginSource,
    /// The directory that contains the manifest.
    pub directory: TreePath,
    /// `None` for a plugin that has only `path` tools and files.
    pub launch: Option<LaunchCommand>,
    pub capabilities: Vec<&'static str>,
    pub components: Vec<Component>,
    pub tools: Vec<PluginTool>,
    pub files: Vec<Mount>,
    /// Whether the process lists additional tools.
    pub discovers_tools: bool,
}

impl PluginManifest {
    /// Returns the valid parts of the manifest. Fails only if the file is not a JSON object.
    pub fn read_unchecked(source: &PluginSource) -> Result<Self> {
        reader::ManifestReader::default().read_manifest(source)
    }

    /// Returns the plugin's name as error messages quote it.
    pub fn format_label(&self) -> String {
        format_plugin_label(&self.name)
    }

    /// Returns the tools in the `result` of `listTools`. Fails unless each is a valid declaration.
    pub fn parse_listed_tools(&self, result: &Value) -> Result<Vec<PluginTool>> {
        reader::ManifestReader::default().read_listed_tools(self, result)
    }
}

fn format_plugin_label(name: &str) -> String {
    format!("plugin {}", text::format_quoted_list([text::truncate(name, 200)]))
}

/// Whether `name` matches `[A-Za-z_][A-Za-z0-9_]*`.
pub fn is_identifier(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

/// How a plugin's process starts.
#[derive(Debug)]
pub enum LaunchCommand {
    /// An executable file, relative to the plugin directory.
    File { path: TreePath, args: Vec<String> },
    /// A bare name or an absolute path, which is resolved only when the process starts.
    SystemProgram { program: String, args: Vec<String> },
    /// A script that `node` runs with `serve` defined.
    Node(TreePath),
}

#[derive(Debug)]
pub struct Component {
    pub type_name: String,
    /// Validates the serialized form of a spec's component, or a middleware's settings.
    pub schema: Option<Value>,
    pub kind: ComponentKind,
}

/// A component's `kind`, with the fields that belong to it.
#[derive(Debug)]
pub enum ComponentKind {
    /// Each list is the default for a node that omits it.
    Node {
        inputs: Vec<Value>,
        outputs: Vec<Value>,
        branches: Vec<String>,
    },
    Transform {
        pre: bool,
        post: bool,
    },
    Provider {
        stream: bool,
    },
    /// The kind `component`: plain data inside another plugin component.
    Data,
    Middleware {
        hooks: Vec<(Hook, HookPhase)>,
    },
    Encoder {
        protocol: String,
    },
    Store,
}

impl ComponentKind {
    /// Returns the value of `kind` in a manifest.
    pub fn as_str(&self) -> &'static str {
        match self {
            Self::Node { .. } => "node",
            Self::Transform { .. } => "transform",
            Self::Provider { .. } => "provider",
            Self::Data => "component",
            Self::Middleware { .. } => "middleware",
            Self::Encoder { .. } => "encoder",
            Self::Store => "store",
        }
    }
}

/// A tool that a manifest declares or a process lists.
#[derive(Clone, Debug)]
pub struct PluginTool {
    pub name: String,
    pub description: String,
    pub input_schema: Option<Value>,
    pub shadows: bool,
    pub kind: ToolKind,
}

#[derive(Clone, Debug)]
pub enum ToolKind {
    Program(TreePath),
    /// The plugin's process handles `callTool`.
    Served {
        component_type: String,
    },
}
