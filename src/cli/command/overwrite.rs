//! Keeps a flag that names an output file from replacing one of the command's inputs.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::base::error::{Error, Result};
use crate::bundle::project::{self, Project};
use crate::cli::args::Args;
use crate::cli::args::flags::ValueKind;
use crate::definition::plan::Plan;
use crate::platform::fs::TreePath;

/// Fails if `output`, the value of `flag`, is an existing file that the command reads: one that an
/// argument names, or one in a tools, plugin or mount directory of `plan`. A file in such a
/// directory may be replaced if it `is_previous_output`.
pub fn check_output_is_not_input(
    flag: &str,
    output: &Path,
    is_previous_output: bool,
    args: &Args,
    plan: &Plan,
) -> Result<()> {
    let output = TreePath::from_disk(output);
    if !output.is_file() {
        return Ok(());
    }
    let named_files = args.occurrences().iter().filter_map(|(other_flag, value)| {
        let value = value.as_deref().filter(|_| other_flag.name != flag)?;
        match other_flag.value_kind {
            _ if value == "-" => Some("/dev/stdin"),
            ValueKind::File(_) if !value.contains('@') => Some(value),
            _ => value.split_once('@').map(|(_, path)| path),
        }
    });
    let operand = TreePath::from_disk(args.get_operand());
    let mut inputs: Vec<_> = named_files.map(TreePath::from_disk).collect();
    inputs.extend([operand.join(project::FILE_NAME), operand, plan.flow.clone()]);
    inputs.retain(TreePath::is_file);
    inputs.extend(plan.components.iter().chain(&plan.tools).chain(&plan.tests).cloned());
    inputs.extend(plan.plugins.iter().map(|plugin| plugin.path.parent()));
    inputs.extend(plan.mounts.iter().map(|mount| mount.source.clone()));

    let identity = output.metadata()?.identity;
    let is_replaced = |input: &&TreePath| match input.is_directory() {
        true => !is_previous_output && output.is_inside(input),
        false => input.metadata().is_ok_and(|metadata| metadata.identity == identity),
    };
    let Some(input) = inputs.iter().find(is_replaced) else { return Ok(()) };
    let message = match input.is_directory() {
        true => format!("{flag} would replace {output}, a file in the input directory {input}"),
        false => format!("{flag} would replace {input}, which is an input of this command"),
    };
    Err(Error::new(message).with_hint("name another file"))
}

/// Fails if `--record` would replace an input of a run of `plan`.
pub fn check_recording_path(args: &Args, plan: &Plan) -> Result<()> {
    let Some(path) = args.get_path("--record").filter(|path| path.is_file()) else { return Ok(()) };
    let prefix = TreePath::from_disk(path).read_prefix(4096).unwrap_or_default();
    let is_recording = prefix.is_empty()
        || prefix.starts_with(b"{") && String::from_utf8_lossy(&prefix).contains(",\"nodeName\":");
    // A project runs from a copy, so `plan` does not name its files.
    let project = Project::read_directory(&TreePath::from_disk(args.get_operand())).ok();
    let mut plans = project.iter().map(|project| &project.plan).chain([plan]);
    plans.try_for_each(|plan| {
        check_output_is_not_input("--record", path, is_recording, args, plan)
    })?;
    // A recording is written in place, and another link to the file may be in an input directory.
    if !is_recording && path.metadata().is_ok_and(|metadata| metadata.nlink() > 1) {
        let message = format!("--record would replace {} and its other hard links", path.display());
        return Err(Error::new(message).with_hint("name another file"));
    }
    Ok(())
}
