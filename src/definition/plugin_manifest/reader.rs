//! Reads a manifest's top-level fields, and collects every error.

use std::collections::HashMap;

use super::{LaunchCommand, PluginManifest, PluginSource, format_plugin_label, is_identifier};
use crate::base::error::{Context, Error, Result};
use crate::base::setting::Setting;
use crate::base::text;
use crate::definition::mount::{Mount, MountOrigin};
use crate::format::document::{self, Document, DocumentNode, Format};
use crate::format::schema::StepBudget;
use crate::platform::fs::TreePath;

const CAPABILITIES: [&str; 4] = ["runTool", "callModel", "emitEvent", "log"];
const MAX_FILES: usize = 64;
/// Reports repeat the name for each of the plugin's tools.
const MAX_NAME_BYTES: usize = 255;
/// After this many errors, the remaining entries of a list are skipped.
const MAX_ERRORS: usize = 50;
/// The memory that all manifests together may occupy once parsed.
const MAX_MEMORY_BYTES: usize = 24 << 20;
/// What each manifest counts as in addition to its values. It bounds the number of manifests.
const MANIFEST_BYTES: usize = 16 << 10;
/// The maximum number of components in all manifests together.
pub(super) const MAX_COMPONENTS: usize = 2000;

/// Reads manifests in sequence, so that it detects a name that two of them declare.
#[derive(Default)]
pub(super) struct ManifestReader {
    pub errors: Vec<Error>,
    /// The name of the current plugin, as error messages quote it.
    pub label: String,
    /// Each name that must be unique, with the label of the plugin that declares it.
    name_owners: HashMap<String, String>,
    /// The approximate memory of the manifests read so far.
    pub used_bytes: usize,
    pub component_count: usize,
    /// Bounds the compilation of all schemas' patterns.
    pub steps: StepBudget,
}

impl ManifestReader {
    /// Returns the valid parts of each manifest, and adds every error to `self.errors`.
    pub fn read_manifests(&mut self, sources: &[PluginSource]) -> Vec<PluginManifest> {
        let mut manifests = Vec::new();
        for source in sources {
            match self.read_manifest(source) {
                Ok(manifest) => manifests.push(manifest),
                Err(error) => self.errors.push(error),
            }
            if self.errors.len() >= MAX_ERRORS || self.used_bytes > MAX_MEMORY_BYTES {
                break;
            }
        }
        manifests
    }

    /// Fails only if the file is not a JSON object or is too large. Other errors are added to `self.errors`.
    pub fn read_manifest(&mut self, source: &PluginSource) -> Result<PluginManifest> {
        let stem = source.get_file_stem()?;
        let bytes =
            source.path.read(document::MAX_BYTES as u64).context(|| "cannot read a plugin")?;
        let document = Document::from_bytes(&source.path.to_string(), &bytes, Format::Json)?;
        let root = document.root().expect_object("a plugin's manifest")?;
        self.used_bytes += MANIFEST_BYTES + root.estimate_size();
        if self.used_bytes > MAX_MEMORY_BYTES {
            let message = format!(
                "the plugin manifests together need more than {} MiB of memory",
                MAX_MEMORY_BYTES >> 20
            );
            return Err(root
                .new_error(message)
                .with_hint("move large values into the plugin's own files"));
        }
        self.label = format!("plugin {}", source.path);
        let name = self.record_result(require_nonempty_string(root, "name", "the manifest"));
        if name.is_some_and(|name| name.len() > MAX_NAME_BYTES) {
            return Err(
                root.new_error(format!("the plugin's name is longer than {MAX_NAME_BYTES} bytes"))
            );
        }
        self.label = name.map_or(self.label.clone(), format_plugin_label);
        let discovers_tools =
            root.get_field("discoverTools").map(|flag| flag.expect_boolean("discoverTools"));
        let mut manifest = PluginManifest {
            name: name.unwrap_or_default().into(),
            version: self
                .record_result(require_nonempty_string(root, "version", "the manifest"))
                .unwrap_or_default()
                .into(),
            source: source.clone(),
            directory: source.path.parent(),
            launch: None,
            capabilities: self.read_list(root, "capabilities", |_, item| read_capability(item)),
            components: self.read_list(root, "components", Self::read_component),
            tools: Vec::new(),
            files: Vec::new(),
            discovers_tools: discovers_tools
                .and_then(|flag| self.record_result(flag))
                .unwrap_or(false),
        };
        manifest.tools = self.read_tools(root, &manifest);
        manifest.files = self.read_files(root, &manifest.directory);
        let needs_process = manifest.discovers_tools || has_entries(root, "components");
        if !needs_process && !has_entries(root, "tools") {
            self.record_error(empty_manifest_error(root));
        }
        manifest.launch = match root.get_field("command") {
            Some(arguments) => self.record_result(read_command(arguments, &manifest.directory)),
            None if needs_process => {
                self.record_result(find_entry_script(root, &manifest.directory, &stem))
            }
            None => None,
        };
        Ok(manifest)
    }

    fn record_error(&mut self, error: Error) {
        self.errors.push(error.with_context(&self.label));
    }

    pub fn record_result<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.record_error(error)).ok()
    }

    /// Returns the valid items of the optional list `field`, and records the errors of the others.
    pub fn read_list<T>(
        &mut self,
        owner: DocumentNode<'_>,
        field: &str,
        mut read: impl FnMut(&mut Self, DocumentNode<'_>) -> Result<T>,
    ) -> Vec<T> {
        let list =
            owner.get_field(field).and_then(|list| self.record_result(list.expect_list(field)));
        let mut valid_items = Vec::new();
        for item in list.into_iter().flat_map(DocumentNode::items) {
            if self.errors.len() >= MAX_ERRORS {
                break;
            }
            let value = read(self, item);
            valid_items.extend(self.record_result(value));
        }
        valid_items
    }

    /// Reserves `name` for the current plugin. Fails at `node` if it is already reserved.
    pub fn reserve_name(&mut self, name: String, node: DocumentNode<'_>) -> Result<()> {
        if let Some(owner) = self.name_owners.get(&name) {
            return Err(node.new_error(format!("{name} is already provided by {owner}")));
        }
        self.name_owners.insert(name, self.label.clone());
        Ok(())
    }

    fn read_files(&mut self, root: DocumentNode<'_>, directory: &TreePath) -> Vec<Mount> {
        if let Some(list) = root.get_field("files").filter(|list| list.items().len() > MAX_FILES) {
            let error = list.new_error(format!("files has more than {MAX_FILES} entries"));
            self.record_error(error.with_hint("list the directory that contains them"));
            return Vec::new();
        }
        self.read_list(root, "files", |_, item| read_file_entry(item, directory))
    }
}

fn has_entries(root: DocumentNode<'_>, field: &str) -> bool {
    root.get_field(field).is_some_and(|list| !list.is_list() || list.items().len() > 0)
}

fn empty_manifest_error(root: DocumentNode<'_>) -> Error {
    let error =
        root.new_error("it provides nothing: a manifest needs components, tools or discoverTools");
    if has_entries(root, "files") {
        error.with_hint(format!("to provide only files, use {}", Setting::Mount))
    } else {
        error
    }
}

/// Returns the string `field` of `object`. Fails if it is missing, empty or of another type.
pub(super) fn require_nonempty_string<'a>(
    object: DocumentNode<'a>,
    field: &str,
    owner: &str,
) -> Result<&'a str> {
    let value = object.require_field(field, owner)?;
    let text = value.as_text().filter(|text| !text.is_empty());
    text.ok_or_else(|| {
        value.mismatch_error(format_args!("{field} of {owner}"), "a non-empty string")
    })
}

pub(super) fn read_identifier<'a>(value: DocumentNode<'a>, description: &str) -> Result<&'a str> {
    let expected = "an identifier (letters, digits and _, with no digit first)";
    value
        .as_text()
        .filter(|name| is_identifier(name))
        .ok_or_else(|| value.mismatch_error(description, expected))
}

/// Returns the entry of `keywords` that equals `value`. Fails if there is none.
pub(super) fn read_keyword(
    value: DocumentNode<'_>,
    description: &str,
    keywords: &[&'static str],
) -> Result<&'static str> {
    let item = keywords.iter().copied().find(|item| value.as_text() == Some(item));
    item.ok_or_else(|| {
        value.mismatch_error(description, &format!("one of {}", text::format_quoted_list(keywords)))
    })
}

fn read_capability(item: DocumentNode<'_>) -> Result<&'static str> {
    read_keyword(item, "an entry of capabilities", &CAPABILITIES)
}

/// Returns the path in the field `path`. Fails unless it exists inside `directory`.
pub(super) fn resolve_plugin_path(
    object: DocumentNode<'_>,
    owner: &str,
    directory: &TreePath,
) -> Result<TreePath> {
    let path = directory.join(require_nonempty_string(object, "path", owner)?);
    if path.is_inside(directory) {
        return Ok(path);
    }
    let node = object.require_field("path", owner)?;
    let reason = if path.exists() { "is outside" } else { "does not exist in" };
    Err(node
        .new_error(format!("the path {node} of {owner} {reason} the plugin directory {directory}")))
}

/// Returns `path`, or fails at `node` if it is not an executable file.
pub(super) fn require_executable(
    path: TreePath,
    description: &str,
    node: DocumentNode<'_>,
) -> Result<TreePath> {
    if path.is_executable() {
        return Ok(path);
    }
    let error = node.new_error(format!("{description} is not an executable file"));
    Err(error.with_hint(if path.is_file() {
        format!("run chmod +x {path}")
    } else {
        format!("{path} is not a file; the path is relative to the manifest's directory")
    }))
}

fn read_file_entry(item: DocumentNode<'_>, directory: &TreePath) -> Result<Mount> {
    let owner = "an entry of files";
    let source = resolve_plugin_path(item.expect_object(owner)?, owner, directory)?;
    let path = require_nonempty_string(item, "path", owner)?;
    let dest = item.get_field("dest").map(|dest| dest.expect_string("dest")).transpose()?;
    let last_component = path.trim_end_matches('/').rsplit('/').next().unwrap_or(path);
    let dest = dest.filter(|dest| !dest.is_empty()).unwrap_or(last_component);
    let get_location = || item.get_field("dest").unwrap_or(item).get_location();
    Mount::new(source, dest, false, MountOrigin::Plugin)
        .map_err(|error| error.with_context("dest in files").with_location(get_location()))
}

fn read_command(list: DocumentNode<'_>, directory: &TreePath) -> Result<LaunchCommand> {
    let expected = "a non-empty list of strings, such as [\"./main.py\"]";
    let arguments =
        list.items().map(|item| item.expect_string("each word of command").map(String::from));
    let mut args = arguments.collect::<Result<Vec<_>>>()?;
    if args.first().is_none_or(String::is_empty) {
        return Err(list.new_error(format!("command must be {expected}")));
    }
    let program = args.remove(0);
    if program.starts_with('/') || !program.contains('/') {
        return Ok(LaunchCommand::SystemProgram { program, args });
    }
    let description = format!("the command {}", text::format_quoted_list([&program]));
    Ok(LaunchCommand::File {
        path: require_executable(directory.join(program), &description, list)?,
        args,
    })
}

/// Returns the command for a manifest without one: `STEM.mjs` or `STEM.js` in `directory`.
fn find_entry_script(
    root: DocumentNode<'_>,
    directory: &TreePath,
    stem: &str,
) -> Result<LaunchCommand> {
    let names = [format!("{stem}.mjs"), format!("{stem}.js")];
    let Some(path) = names.iter().map(|name| directory.join(name)).find(TreePath::is_file) else {
        let [module, script] = names.each_ref().map(|name| text::escape_controls(name));
        let error = format!("it has no \"command\", and its directory has no {module} or {script}");
        return Err(root
            .new_error(error)
            .with_hint("name its program: \"command\": [\"./main.py\"]"));
    };
    if path.is_executable() && path.read_prefix(2)? == b"#!" {
        return Ok(LaunchCommand::File { path, args: Vec::new() });
    }
    Ok(LaunchCommand::Node(path))
}
