//! `heddle.json`: parsing it into a plan, and formatting it from one.

use serde_json::{Value, json};

use super::shared_fields;
use crate::base::error::{Error, Result};
use crate::base::json::Object;
use crate::base::text;
use crate::definition::mount::{Mount, MountOrigin};
use crate::definition::plan::Plan;
use crate::definition::plugin_manifest::PluginSource;
use crate::definition::requirements::UnknownKeyPolicy;
use crate::format::archive::ArchivePath;
use crate::format::document::{self, Document, DocumentNode, Format};
use crate::platform::fs::{self, TreePath};

pub const FILE_NAME: &str = "heddle.json";
const FORMAT_VERSION: u64 = 1;

/// The size limit of the manifest, of the spec, and of all plugin manifests together.
pub const MAX_BYTES: u64 = document::MAX_BYTES as u64;

/// A parsed value takes many times its size in memory, and a few KB of gzip can encode millions.
const MAX_VALUES: usize = 250_000;

/// A manifest with a supported `format`. [`Self::build_plan`] validates the other fields.
pub struct Manifest(Document);

/// The archive paths of a plan's parts.
pub struct ArchiveLayout {
    pub flow: String,
    pub tools: Option<String>,
    pub tests: Option<String>,
    pub plugins: Vec<String>,
    pub mounts: Vec<String>,
}

impl Manifest {
    /// Fails if `bytes` is not a JSON object, has too many values or has an unsupported `format`.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        if estimate_value_count(bytes) > MAX_VALUES {
            let error = Error::new(format!("{FILE_NAME} has more than {MAX_VALUES} values"));
            return Err(error.with_hint("move a large input into a mounted file"));
        }
        let document = Document::from_bytes(FILE_NAME, bytes, Format::Json)?;
        let format =
            document.root().expect_object(FILE_NAME)?.require_field("format", FILE_NAME)?;
        match format.as_f64() {
            Some(number) if number == FORMAT_VERSION as f64 => Ok(Self(document)),
            Some(number) if number > FORMAT_VERSION as f64 && number.fract() == 0.0 => {
                let message = format!(
                    "the bundle has format {number}, but this heddle reads format {FORMAT_VERSION}"
                );
                Err(Error::new(message).with_hint("upgrade heddle to open it"))
            }
            _ => Err(format.mismatch_error("format", "the integer 1")),
        }
    }

    pub fn to_value(&self) -> Value {
        self.root().to_value()
    }

    pub fn root(&self) -> DocumentNode<'_> {
        self.0.root()
    }

    /// Returns the paths of the spec and the plugin manifests, skipping malformed ones.
    pub fn list_document_paths(&self) -> impl Iterator<Item = &str> {
        let root = self.0.root();
        let plugins = root.get("plugins").into_iter().flat_map(DocumentNode::items);
        root.get("flow").into_iter().chain(plugins).filter_map(DocumentNode::as_text)
    }

    /// Returns `version` and `summary`. A non-string is ignored, since other writers may use them.
    pub fn get_version_and_summary(&self) -> (Option<String>, Option<String>) {
        let text =
            |field| self.0.root().get(field).and_then(DocumentNode::as_text).map(String::from);
        (text("version"), text("summary"))
    }

    /// Returns the plan, with each archive path converted by `locate`. Fails on an invalid field.
    pub fn build_plan(&self, locate: &dyn Fn(&str) -> TreePath) -> Result<Plan> {
        let root = self.0.root();
        let name = root.require_field("name", FILE_NAME)?;
        if name.expect_string("name")?.is_empty() {
            return Err(name.new_error("name must not be empty"));
        }
        let mut paths = PathResolver { locate, missing: Vec::new() };
        let flow = paths.resolve_path(root.require_field("flow", FILE_NAME)?, "flow")?;
        let tools =
            root.get_field("tools").map(|tools| paths.resolve_path(tools, "tools")).transpose()?;
        let plugins = shared_fields::parse_list(root, "plugins", |item, field_path| {
            paths.resolve_path(item, field_path)
        })?;
        let mounts = shared_fields::parse_list(root, "mounts", |item, field_path| {
            let path = item.expect_object(field_path)?.require_field("path", field_path)?;
            Ok((
                paths.resolve_path(path, &format!("{field_path}.path"))?,
                item,
                field_path.to_owned(),
            ))
        })?;
        // Other writers may use `tests` for something else, so only a path is interpreted.
        let tests = root.get("tests").and_then(DocumentNode::as_text);
        let tests = tests.filter(|name| ArchivePath::new(name).is_ok()).map(locate);
        paths.check_all_found()?;

        let mut plan = Plan::from_flow_file(flow);
        plan.name = text::escape_controls(name.expect_string("name")?).into();
        plan.is_bundled = true;
        plan.tools = tools;
        plan.tests = tests.filter(TreePath::is_directory);
        plan.plugins =
            plugins.into_iter().map(|path| PluginSource { path, is_bundled: true }).collect();
        let mounts = mounts
            .into_iter()
            .map(|(source, item, field_path)| parse_mount(source, item, &field_path));
        plan.mounts = mounts.collect::<Result<_>>()?;
        (plan.version, plan.summary) = self.get_version_and_summary();
        shared_fields::parse_fields(root, UnknownKeyPolicy::Ignore, &mut plan)?;
        check_file_types(&plan).map(|()| plan)
    }
}

/// Returns the approximate number of values in `json`, without parsing it.
fn estimate_value_count(json: &[u8]) -> usize {
    let (mut count, mut in_string, mut bytes) = (0, false, json.iter());
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => in_string = !in_string,
            b',' | b'[' | b'{' if !in_string => count += 1,
            _ => {}
        }
    }
    count
}

struct PathResolver<'a> {
    locate: &'a dyn Fn(&str) -> TreePath,
    missing: Vec<String>,
}

impl PathResolver<'_> {
    fn resolve_path(&mut self, value: DocumentNode<'_>, field_path: &str) -> Result<TreePath> {
        let name = value.expect_string(field_path)?;
        ArchivePath::new(name)
            .map_err(|error| error.with_context(field_path).with_location(value.get_location()))?;
        let path = (self.locate)(name);
        if !path.exists() {
            self.missing.push(name.into());
        }
        Ok(path)
    }

    fn check_all_found(&self) -> Result<()> {
        if self.missing.is_empty() {
            return Ok(());
        }
        let missing = text::format_quoted_list(&self.missing);
        Err(Error::new(format!("{FILE_NAME} names paths that are not in the bundle: {missing}")))
    }
}

fn parse_mount(source: TreePath, item: DocumentNode<'_>, field_path: &str) -> Result<Mount> {
    let writable = match item.get_field("mode").map(|mode| (mode, mode.as_text())) {
        None | Some((_, Some("ro"))) => false,
        Some((_, Some("rw"))) => true,
        Some((mode, _)) => {
            return Err(mode.mismatch_error(format!("{field_path}.mode"), "\"ro\" or \"rw\""));
        }
    };
    let destination = item.require_field("dest", field_path)?;
    Mount::new(
        source,
        destination.expect_string(format!("{field_path}.dest"))?,
        writable,
        MountOrigin::Bundle,
    )
    .map_err(|error| error.with_context(field_path).with_location(destination.get_location()))
}

fn check_file_types(plan: &Plan) -> Result<()> {
    let type_error = |field, path, expected_type| {
        Err(Error::new(format!("{field}: {path} is not a {expected_type}")))
    };
    if !plan.flow.is_file() {
        return type_error("flow", &plan.flow, "file");
    }
    if let Some(tools) = plan.tools.as_ref().filter(|tools| !tools.is_directory()) {
        return type_error("tools", tools, "directory");
    }
    let mut total_bytes = 0;
    for plugin in &plan.plugins {
        plugin.get_file_stem().map_err(|error| error.with_context("plugins"))?;
        if !plugin.path.is_file() {
            return type_error("plugins", &plugin.path, "file");
        }
        total_bytes += plugin.path.metadata()?.size;
    }
    if total_bytes > MAX_BYTES {
        let limit = fs::format_size(MAX_BYTES);
        return Err(Error::new(format!("plugins: the manifests together exceed {limit}")));
    }
    Ok(())
}

/// Returns the manifest of the bundle `name`, which stores the parts of `plan` at `layout`.
pub fn format_manifest(name: &str, plan: &Plan, layout: &ArchiveLayout) -> String {
    let mounts = plan.mounts.iter().zip(&layout.mounts).map(|(mount, path)| {
        let mode = if mount.writable { "rw" } else { "ro" };
        json!({"path": path, "dest": mount.destination_str(), "mode": mode})
    });
    let mut fields = Object::new();
    fields.insert("format".into(), FORMAT_VERSION.into());
    fields.insert("name".into(), name.into());
    fields.insert("flow".into(), layout.flow.as_str().into());
    fields.extend(layout.tools.as_deref().map(|tools| ("tools".into(), tools.into())));
    fields.extend(layout.tests.as_deref().map(|tests| ("tests".into(), tests.into())));
    fields.insert("plugins".into(), layout.plugins.clone().into());
    fields.insert("mounts".into(), mounts.collect());
    shared_fields::insert_fields(plan, &mut fields);
    format!("{:#}\n", Value::Object(fields))
}
