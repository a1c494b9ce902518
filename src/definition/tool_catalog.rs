//! The tools that a run can call by name: those in the tools directory and those of plugins.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use serde_json::Value;

use crate::base::error::{Context, Error, Result};
use crate::base::setting::Setting;
use crate::base::text;
use crate::definition::plugin_manifest::{LaunchCommand, PluginManifests, PluginTool, ToolKind};
use crate::platform::fs::TreePath;

#[derive(Clone, Debug)]
pub struct CatalogEntry {
    pub name: String,
    /// Empty unless a plugin provides the tool.
    pub description: String,
    pub input_schema: Option<Value>,
    /// An index into the manifests; `None` for a file in the tools directory.
    pub plugin_index: Option<usize>,
    pub kind: ToolKind,
}

impl CatalogEntry {
    /// Returns the executable, or `None` if a plugin's process serves this tool.
    pub fn get_program(&self) -> Option<&TreePath> {
        match &self.kind {
            ToolKind::Program(path) => Some(path),
            ToolKind::Served { .. } => None,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct ToolCatalog {
    entries: BTreeMap<String, CatalogEntry>,
    tools_directory: Option<TreePath>,
    /// The other entries of the tools directory, for the hint about a missing tool.
    non_executable_files: Vec<TreePath>,
    /// The index of the plugin that declares each name, even if a file shadows that tool.
    declaring_plugins: BTreeMap<String, usize>,
}

impl ToolCatalog {
    /// Returns the path in the tools directory that `argument` names if it starts with `tools/`,
    /// wherever that directory is. The path may not exist.
    pub fn resolve_tools_path(&self, argument: &str) -> Option<TreePath> {
        super::service::resolve_tools_path(argument, self.tools_directory.as_ref()?)
    }

    /// Returns `argument` with each `tools/...` path that exists replaced by its absolute path.
    /// Symlinks below the tools directory are not resolved.
    pub fn expand_tools_path(&self, argument: &str) -> OsString {
        let (mut expanded, mut offset) = (OsString::new(), 0);
        for span in super::service::find_tools_paths(argument) {
            let root =
                self.tools_directory.as_ref().and_then(|directory| directory.canonicalize().ok());
            let path = root.and_then(|root| {
                super::service::resolve_tools_path(
                    &argument[span.clone()],
                    &TreePath::from_disk(root),
                )
            });
            if let Some(path) =
                path.as_ref().filter(|path| path.exists()).and_then(TreePath::as_disk_path)
            {
                expanded.extend([argument[offset..span.start].as_ref(), path.as_os_str()]);
                offset = span.end;
            }
        }
        expanded.push(&argument[offset..]);
        expanded
    }

    /// Returns the tools in `tools_directory` and `manifests`. Fails with every error found.
    pub fn new(tools_directory: Option<&TreePath>, manifests: &PluginManifests) -> Result<Self> {
        let (catalog, errors) = Self::collect_tools(tools_directory, manifests);
        Error::combine(errors).map(|()| catalog)
    }

    /// Returns the valid tools, and an error for each of the others.
    pub fn collect_tools(
        tools_directory: Option<&TreePath>,
        manifests: &PluginManifests,
    ) -> (Self, Vec<Error>) {
        let mut catalog = Self { tools_directory: tools_directory.cloned(), ..Self::default() };
        let mut errors = Vec::new();
        match tools_directory
            .map(TreePath::list_children)
            .transpose()
            .context(|| "cannot read the tools directory")
        {
            Ok(files) => {
                let files = files.into_iter().flatten();
                errors.extend(files.filter_map(|file| catalog.add_file(file).err()));
            }
            Err(error) => {
                errors.push(
                    error.with_hint(format!("{} takes a directory of programs", Setting::ToolsDir)),
                );
            }
        }
        for (plugin_index, manifest) in manifests.iter().enumerate() {
            errors.extend(catalog.add_plugin_tools(manifests, plugin_index, &manifest.tools).err());
        }
        (catalog, errors)
    }

    fn add_file(&mut self, file: TreePath) -> Result<()> {
        if !file.is_executable() {
            self.non_executable_files.push(file);
            return Ok(());
        }
        let name = get_tool_name(&file);
        if let Some(first) = self.get(&name).and_then(CatalogEntry::get_program) {
            let name = text::format_quoted_list([name]);
            let error = Error::new(format!("{first} and {file} are both the tool {name}"));
            return Err(error.with_hint("rename one, or clear its execute bit"));
        }
        let (description, kind) = (String::new(), ToolKind::Program(file));
        let entry = CatalogEntry {
            name: name.clone(),
            description,
            input_schema: None,
            plugin_index: None,
            kind,
        };
        self.entries.insert(name, entry);
        Ok(())
    }

    /// Adds the `tools` of the plugin at `plugin_index`. Fails for each name that is already taken,
    /// unless a file in the tools directory may shadow that tool.
    pub fn add_plugin_tools(
        &mut self,
        manifests: &PluginManifests,
        plugin_index: usize,
        tools: &[PluginTool],
    ) -> Result<()> {
        let results = tools.iter().map(|tool| self.add_tool(manifests, plugin_index, tool));
        let add_label = |error: Error| error.with_context(manifests[plugin_index].format_label());
        Error::combine(results.filter_map(Result::err).map(add_label))
    }

    fn add_tool(
        &mut self,
        manifests: &PluginManifests,
        plugin_index: usize,
        tool: &PluginTool,
    ) -> Result<()> {
        let PluginTool { name, description, input_schema, shadows, kind } = tool.clone();
        if let Some(owner) = self.declaring_plugins.insert(name.clone(), plugin_index) {
            let owner = manifests[owner].format_label();
            return Err(Error::new(format!("the tool \"{name}\" is already provided by {owner}")));
        }
        match self.get(&name).and_then(CatalogEntry::get_program) {
            Some(file) if !shadows && matches!(kind, ToolKind::Served { .. }) => {
                Err(Error::new(format!("its tool \"{name}\" has the same name as {file}"))
                    .with_hint("rename one, or set \"shadows\": true to use the file"))
            }
            Some(_) => Ok(()),
            None => {
                let entry = CatalogEntry {
                    name: name.clone(),
                    description,
                    input_schema,
                    plugin_index: Some(plugin_index),
                    kind,
                };
                self.entries.insert(name, entry);
                Ok(())
            }
        }
    }

    pub fn get(&self, name: &str) -> Option<&CatalogEntry> {
        self.entries.get(name)
    }

    /// Iterates over the tools in order of name.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &CatalogEntry> {
        self.entries.values()
    }

    /// Returns the tool `name`, or fails with a hint about the likely cause.
    pub fn find_tool(&self, name: &str) -> Result<&CatalogEntry> {
        self.get(name).ok_or_else(|| {
            Error::new(format!("there is no tool {}", text::format_quoted_list([name])))
                .with_hint(self.get_missing_tool_hint(name))
        })
    }

    fn get_missing_tool_hint(&self, name: &str) -> String {
        let has_name = |file: &&TreePath| get_tool_name(file) == name || file.file_name() == name;
        let mut non_executables = self.non_executable_files.iter().filter(has_name);
        if let Some(file) = non_executables.clone().find(|file| file.is_file()) {
            return format!("{file} is not executable: run chmod +x {file}");
        }
        if let Some(other) = non_executables.next() {
            let reason = if other.exists() { "not a file" } else { "a broken link" };
            return format!(
                "{other} is {reason}; a tool is an executable file in the tools directory"
            );
        }
        if let Some(file) = self.iter().filter_map(CatalogEntry::get_program).find(has_name) {
            return format!(
                "{file} is the tool {}",
                text::format_quoted_list([get_tool_name(file)])
            );
        }
        match (
            text::find_closest_match(name, self.entries.keys().map(String::as_str)),
            &self.tools_directory,
        ) {
            (Some(closest), _) => format!("did you mean {}?", text::format_quoted_list([closest])),
            (None, Some(directory)) => {
                format!("add an executable file of that name to {directory}")
            }
            (None, None) => format!("pass the directory that contains it to {}", Setting::ToolsDir),
        }
    }
}

/// Returns the file name without its last extension.
fn get_tool_name(file: &TreePath) -> String {
    Path::new(&*file.file_name()).file_stem().unwrap_or_default().to_string_lossy().into()
}

/// Returns the files that a run may execute: the program of each tool and of each plugin.
pub fn list_programs<'a>(
    catalog: &'a ToolCatalog,
    manifests: &'a PluginManifests,
) -> impl Iterator<Item = &'a TreePath> {
    let plugins = manifests.iter().filter_map(|manifest| match &manifest.launch {
        Some(LaunchCommand::File { path, .. }) => Some(path),
        _ => None,
    });
    catalog.iter().filter_map(|tool| tool.get_program()).chain(plugins)
}
