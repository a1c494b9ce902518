//! A project: a directory whose `bundle.json` stores the flags of `heddle bundle`.

use std::sync::Arc;

use serde_json::Value;

use super::manifest::MAX_BYTES;
use super::source::{self, SourceContext};
use super::{BundleBuilder, PackOptions, shared_fields};
use crate::base::error::{Error, Result};
use crate::base::event::Event;
use crate::base::json::Object;
use crate::base::setting::Setting;
use crate::base::text;
use crate::definition::mount::{Mount, MountOrigin};
use crate::definition::plan::Plan;
use crate::definition::plugin_manifest::PluginSource;
use crate::definition::requirements::UnknownKeyPolicy;
use crate::definition::validate;
use crate::format::archive::UnpackLimits;
use crate::format::document::{Document, DocumentNode, Format};
use crate::platform::fs::TreePath;

pub const FILE_NAME: &str = "bundle.json";

const FIELDS: &[&str] = &[
    "flow", "name", "version", "summary", "toolsDir", "tests", "plugins", "mounts", "exclude",
    "include",
];
const MAX_WARNINGS: usize = 20;

pub struct Project {
    pub directory: TreePath,
    /// The plan over the project's own files.
    pub plan: Plan,
    pub name: Option<String>,
    /// See [`PackOptions::include`].
    pub include: Vec<TreePath>,
    pub warnings: Vec<String>,
}

impl Project {
    /// Fails if `directory` has no valid `bundle.json`, or if a path in it leaves `directory`.
    pub fn read_directory(directory: &TreePath) -> Result<Self> {
        if !directory.join(FILE_NAME).is_file() {
            let skill = directory.join("SKILL.md");
            if skill.is_file() {
                source::check_foreign_format(&skill)?;
            }
            return Err(Error::new(format!("{directory} is a directory without a {FILE_NAME}"))
                .with_hint(
                    "name a flow file or a bundle, or create a project with `heddle init`",
                ));
        }
        let file = resolve_project_path(directory, FILE_NAME)?;
        let file_name = file.to_string();
        let document = Document::from_bytes(&file_name, &file.read(MAX_BYTES)?, Format::Json)?;
        let root = document.root().expect_object(FILE_NAME)?;
        let parse_path = |value: DocumentNode<'_>, field_path: &str| {
            resolve_project_path(directory, value.expect_string(field_path)?)
                .map_err(|error| locate_error(error, value, field_path))
        };
        let parse_text = |field| {
            let value = root.get_field(field);
            value.map(|value| value.expect_string(field).map(String::from)).transpose()
        };

        let flow = parse_path(root.require_field("flow", FILE_NAME)?, "flow")?;
        if !flow.is_file() {
            return Err(Error::new(format!("{file_name}: the flow {flow} is not a file")));
        }
        let mut plan = Plan::from_flow_file(flow);
        let tools = root.get_field("toolsDir");
        plan.tools = tools.map(|tools| parse_path(tools, "toolsDir")).transpose()?;
        if let Some(value) = root.get_field("tests")
            && !plan.tests.insert(parse_path(value, "tests")?).is_directory()
        {
            return Err(value.mismatch_error("tests", "the path of a directory"));
        }
        plan.plugins = shared_fields::parse_list(root, "plugins", |item, field_path| {
            let path = parse_path(item, field_path)?;
            // The whole directory is packed, and it could be a symlink to the outside.
            check_inside_project(directory, path.parent())
                .map_err(|error| locate_error(error, item, field_path))?;
            Ok(PluginSource { path, is_bundled: true })
        })?;
        plan.mounts = shared_fields::parse_list(root, "mounts", |item, field_path| {
            let resolve_source = |source: &str| resolve_project_path(directory, source);
            let mount = Mount::parse_with(item.expect_string(field_path)?, &resolve_source);
            let mount = mount.map_err(|error| locate_error(error, item, field_path))?;
            Ok(Mount { origin: MountOrigin::Bundle, ..mount })
        })?;
        shared_fields::parse_list(root, "exclude", |item, field_path| {
            let result = plan.exclude.add(item.expect_string(field_path)?);
            result.map_err(|error| locate_error(error, item, field_path))
        })?;
        (plan.version, plan.summary) = (parse_text("version")?, parse_text("summary")?);
        shared_fields::parse_fields(root, UnknownKeyPolicy::Reject, &mut plan)?;
        Ok(Self {
            directory: directory.clone(),
            plan,
            name: parse_text("name")?,
            include: shared_fields::parse_list(root, "include", parse_path)?,
            warnings: find_misspelled_fields(root, &file_name)?,
        })
    }

    /// Returns the entries that this project packs to.
    pub fn collect_entries(&self, context: SourceContext<'_>) -> Result<Arc<BundleBuilder>> {
        let options = PackOptions {
            name: &choose_bundle_name(self.name.clone(), &self.plan)?,
            limits: UnpackLimits::MAXIMUM.with_max_bytes(context.options.max_unpack_bytes),
            project_directory: Some(&self.directory),
            include: &self.include,
            output_identity: None,
        };
        BundleBuilder::collect_entries(&self.plan, &options)
    }
}

/// Reads the project in `directory` and reports its warnings. Fails if `bundle.json` is invalid.
pub fn read_project(directory: &TreePath, context: SourceContext<'_>) -> Result<Project> {
    let project = Project::read_directory(directory)?;
    project.warnings.iter().for_each(|warning| (context.events)(Event::Warning(warning)));
    Ok(project)
}

/// Returns the `name` for `heddle.json`: `project_name`, else the name of the spec's root
/// component, else the spec's file name. Fails if the spec is needed and cannot be parsed.
pub fn choose_bundle_name(project_name: Option<String>, plan: &Plan) -> Result<String> {
    if let Some(name) = project_name.filter(|name| !name.is_empty()) {
        return Ok(name);
    }
    let root_name = validate::find_root_name(plan)?.filter(|name| !name.is_empty());
    Ok(root_name.unwrap_or_else(|| plan.flow.file_name().into()))
}

fn locate_error(error: Error, value: DocumentNode<'_>, field_path: &str) -> Error {
    error.with_context(field_path).with_location(value.get_location())
}

/// Returns `path` in `directory`. Fails if it is missing or outside, so that a cloned project
/// cannot read its user's other files.
fn resolve_project_path(directory: &TreePath, path: &str) -> Result<TreePath> {
    let depth = path.split('/').try_fold(0_usize, |depth, component| match component {
        "" | "." => Some(depth),
        ".." => depth.checked_sub(1),
        _ => Some(depth + 1),
    });
    if path.is_empty() {
        return Err(Error::new("the path is empty"));
    }
    if depth.is_none() || path.starts_with('/') {
        return Err(outside_project_error(&text::format_quoted_list([path])));
    }
    check_inside_project(directory, directory.join(path))
}

fn check_inside_project(directory: &TreePath, path: TreePath) -> Result<TreePath> {
    path.metadata()?;
    match path.is_inside(directory) {
        true => Ok(path),
        false => Err(outside_project_error(&format!("the link in {path}"))),
    }
}

fn outside_project_error(subject: &str) -> Error {
    Error::new(format!("{subject} leaves the project directory"))
        .with_hint(format!("copy it into the project, or pass it with {}", Setting::Mount))
}

/// Returns a warning for each unknown field that resembles a known one. Fails if one resembles
/// `exclude`, since ignoring that would pack what the author meant to keep private.
fn find_misspelled_fields(root: DocumentNode<'_>, file_name: &str) -> Result<Vec<String>> {
    let list_fields = || FIELDS.iter().copied().chain(shared_fields::FIELDS);
    let mut warnings = Vec::new();
    for (key, value) in root.members().filter(|(key, _)| list_fields().all(|field| field != *key)) {
        let closest_field = match key {
            // This is the field's name in heddle.json.
            "tools" => Some("toolsDir"),
            "ignore" => Some("exclude"),
            _ => text::find_closest_match(key, list_fields()),
        };
        match closest_field {
            Some("exclude") => {
                return Err(value
                    .new_error(format!("unknown field {key:?}"))
                    .with_hint("did you mean \"exclude\"?"));
            }
            Some(field) if warnings.len() < MAX_WARNINGS => warnings.push(format!(
                "{file_name}: the field {key:?} is ignored; did you mean \"{field}\"?"
            )),
            _ => {}
        }
    }
    Ok(warnings)
}

/// Returns the `bundle.json` that makes a project of the unpacked bundle of `plan`.
pub fn format_project(plan: &Plan) -> Result<String> {
    let get_name = |path: &TreePath| path.entry_name().unwrap_or_default().to_owned();
    let mounts = plan.mounts.iter().map(|mount| {
        let (path, destination) = (get_name(&mount.source), mount.destination_str());
        if destination.contains(':') {
            let message = format!("{FILE_NAME} cannot express the destination {destination:?}");
            return Err(Error::new(message));
        }
        Ok(format!("{path}:{destination}:{}", if mount.writable { "rw" } else { "ro" }))
    });
    let mut fields = Object::new();
    fields.insert("name".into(), plan.name.as_str().into());
    fields.insert("flow".into(), get_name(&plan.flow).into());
    fields.extend(plan.tools.as_ref().map(|tools| ("toolsDir".into(), get_name(tools).into())));
    fields.extend(plan.tests.as_ref().map(|tests| ("tests".into(), get_name(tests).into())));
    let plugins = plan.plugins.iter().map(|plugin| get_name(&plugin.path));
    fields.insert("plugins".into(), plugins.collect());
    fields.insert("mounts".into(), mounts.collect::<Result<_>>()?);
    shared_fields::insert_fields(plan, &mut fields);
    Ok(format!("{:#}\n", Value::Object(fields)))
}
