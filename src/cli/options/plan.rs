//! Parses the flags that describe a plan, and reads the files that they name.

use std::io::Read;

use serde_json::Value;

use crate::base::cancel;
use crate::base::error::{Context, Error, Result};
use crate::base::json::Object;
use crate::base::limit::Limit;
use crate::base::text;
use crate::cli::args::Args;
use crate::definition::mount::Mount;
use crate::definition::plan::{LimitOverrides, PlanOverrides};
use crate::definition::plugin_manifest::{MiddlewareSettings, PluginSource};
use crate::definition::requirements::{self, Requirement, UnknownKeyPolicy};
use crate::definition::service::{self, ServiceDefinition};
use crate::format::document::{self, Document, DocumentNode, Format};
use crate::platform::fs::{ExcludePatterns, TreePath};

/// Returns the settings that override those of a bundle.
pub fn parse_plan_overrides(args: &Args) -> Result<PlanOverrides> {
    let parse_count =
        |flag| args.get_value(flag).map(|text| Limit::parse_count(flag, text)).transpose();
    let to_plugin_source =
        |path| PluginSource { path: TreePath::from_disk(path), is_bundled: false };
    let mut exclude = ExcludePatterns::default();
    for pattern in args.get_values("--exclude") {
        exclude.add(pattern).context(|| "--exclude")?;
    }
    Ok(PlanOverrides {
        exclude,
        format: args.get_value("--format").map(parse_format).transpose()?,
        components: args.get_values("--components").map(TreePath::from_disk).collect(),
        tools: parse_directory(args, "--tools-dir")?,
        tests: parse_directory(args, "--tests")?,
        plugins: args.get_values("--plugin").map(to_plugin_source).collect(),
        settings: args
            .get_values("--plugin-config")
            .map(parse_plugin_setting)
            .collect::<Result<_>>()?,
        mounts: args.get_values("--mount").map(Mount::parse).collect::<Result<_>>()?,
        services: args.get_value("--services").map_or(Ok(Vec::new()), parse_services_argument)?,
        limits: LimitOverrides {
            token_budget: parse_count("--token-budget")?,
            max_tool_rounds: parse_count("--max-tool-rounds")?,
            max_iterations: parse_count("--max-iterations")?,
            timeout: super::parse_seconds(args, "--timeout")?,
            tool_timeout: super::parse_seconds(args, "--tool-timeout")?,
        },
    })
}

fn parse_format(name: &str) -> Result<Format> {
    match name.to_ascii_lowercase().as_str() {
        "json" => Ok(Format::Json),
        "yaml" | "yml" => Ok(Format::Yaml),
        _ => Err(Error::new(format!("--format takes json or yaml, not {name:?}"))),
    }
}

/// Returns the value of `flag`. Fails unless it is a directory.
fn parse_directory(args: &Args, flag: &'static str) -> Result<Option<TreePath>> {
    let Some(directory) = args.get_value(flag).map(TreePath::from_disk) else { return Ok(None) };
    directory.metadata().context(|| flag)?;
    if !directory.is_directory() {
        return Err(Error::new(format!("{flag}: {directory} is not a directory")));
    }
    Ok(Some(directory))
}

/// Parses the value of `--services`: a JSON list, or `@FILE` in JSON or YAML.
fn parse_services_argument(argument: &str) -> Result<Vec<ServiceDefinition>> {
    const FLAG: &str = "--services";
    let document = match argument.strip_prefix('@') {
        Some(path) => {
            let bytes =
                TreePath::from_disk(path).read(document::MAX_BYTES as u64).context(|| FLAG)?;
            Document::from_bytes(path, &bytes, Format::from_file_name(path))?
        }
        None => Document::from_bytes(FLAG, argument.as_bytes(), Format::Json)?,
    };
    service::parse_services(document.root(), UnknownKeyPolicy::Reject)
}

fn parse_plugin_setting(argument: &str) -> Result<MiddlewareSettings> {
    let Some((type_name, json)) = argument.split_once('=').filter(|(name, _)| !name.is_empty())
    else {
        let message = format!("--plugin-config takes TYPE=JSON or TYPE=@FILE, not {argument:?}");
        return Err(Error::new(message));
    };
    let flag = format!("--plugin-config {}", text::escape_controls(type_name));
    let value = require_object(&flag, parse_json_argument(&flag, json)?)?;
    Ok(MiddlewareSettings { type_name: type_name.into(), value, is_bundled: false })
}

/// Returns the value of `--input`: JSON, `@FILE` or `-`. `convert_yaml` converts the root of a YAML
/// file, whose scalars depend on the declared types. Fails unless the result is an object.
pub fn parse_input_argument(
    args: &Args,
    convert_yaml: &dyn Fn(DocumentNode<'_>) -> Value,
) -> Result<Option<Object>> {
    const FLAG: &str = "--input";
    let value = match args.get_value(FLAG) {
        None => return Ok(None),
        Some("-") => {
            let mut bytes = Vec::new();
            cancel::open_stdin()?.read_to_end(&mut bytes).context(|| "--input: stdin")?;
            document::parse_user_json(FLAG, &bytes)?
        }
        Some(text) if !text.trim_start().starts_with(['{', '@']) => parse_json_argument(FLAG, text)
            .map_err(|error| {
                error.with_hint("it takes a JSON object or @FILE; for text, --set KEY=TEXT")
            })?,
        Some(argument) => parse_document_argument(FLAG, argument, convert_yaml)?,
    };
    require_object(FLAG, value).map(Some)
}

/// Returns the requirements of `--requires`.
pub fn parse_requires_argument(args: &Args) -> Result<Option<Vec<Requirement>>> {
    const FLAG: &str = "--requires";
    let Some(argument) = args.get_value(FLAG) else { return Ok(None) };
    requirements::parse_requirements(
        &parse_json_argument(FLAG, argument)?,
        UnknownKeyPolicy::Reject,
    )
    .context(|| FLAG)
    .map(Some)
}

/// Parses `argument` as JSON, or reads the JSON or YAML file that `@FILE` names.
fn parse_json_argument(flag: &str, argument: &str) -> Result<Value> {
    parse_document_argument(flag, argument, &|root| root.to_value())
}

fn parse_document_argument(
    flag: &str,
    argument: &str,
    convert_yaml: &dyn Fn(DocumentNode<'_>) -> Value,
) -> Result<Value> {
    let Some(path) = argument.strip_prefix('@') else {
        return document::parse_user_json(flag, argument.as_bytes());
    };
    let format = Format::from_file_name(path);
    let result = TreePath::from_disk(path).read(u64::MAX).and_then(|bytes| match format {
        Format::Json => document::parse_user_json(path, &bytes),
        Format::Yaml => Ok(convert_yaml(Document::from_bytes(path, &bytes, format)?.root())),
    });
    result.context(|| flag)
}

/// Fails unless `value`, the argument of `flag`, is an object.
pub fn require_object(flag: &str, value: Value) -> Result<Object> {
    match value {
        Value::Object(object) => Ok(object),
        other => Err(Error::new(format!(
            "{flag} takes an object, not {}",
            document::describe_value_type(&other)
        ))
        .with_hint(r#"write it like '{"key": "value"}'"#)),
    }
}
