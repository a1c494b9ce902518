//! `heddle bundle`: validates a flow or a project, and packs it.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::overwrite;
use crate::base::error::{Context, Error, Result};
use crate::base::progress::ProgressReporter;
use crate::base::text;
use crate::bundle::project::{self, Project};
use crate::bundle::source::{LocatedSource, SourceContext, locate_path};
use crate::bundle::{
    self, BundleBuilder, EXTENSION, PackOptions, credentials, programs, standalone,
};
use crate::cli::args::Args;
use crate::cli::{options, terminal};
use crate::definition::input::convert_input_document;
use crate::definition::plan::Plan;
use crate::definition::tool_catalog::list_programs;
use crate::definition::validate;
use crate::definition::validate::{Purpose, merge_documents};
use crate::format::archive::{Digest, HashingWriter, Sha256, UnpackLimits};
use crate::format::document::{self, Document, Format};
use crate::platform::fs::{
    self, ArchiveTree, AtomicFile, FileType, MemoryTree, Metadata, TreePath,
};
use crate::runtime;
use crate::service::preflight;

pub fn run(args: &Args) -> Result<u8> {
    let options = options::parse_source_options(args)?;
    let context = options::create_context(&options);
    let Project { directory, mut plan, name, mut include, .. } = read_inputs(args, context)?;
    let name = project::choose_bundle_name(name, &plan)?;
    let output_path = choose_output_path(args, &name, &plan.flow);
    let output_identity = check_output_path(args, &output_path, &plan, context)?;

    let is_flow = |path: &TreePath| path.is_file() && path.is_inside(&plan.flow);
    let is_flow_included = include.iter().any(is_flow);
    if !plan.components.is_empty() {
        include.retain(|path| !is_flow(path));
        merge_components(&mut plan)?;
    }
    let pack_options = PackOptions {
        name: &name,
        limits: UnpackLimits::MAXIMUM.with_max_bytes(options.max_unpack_bytes),
        project_directory: Some(&directory),
        include: &include,
        output_identity,
    };
    let builder = BundleBuilder::collect_entries(&plan, &pack_options)?;
    builder
        .describe_omitted_paths(args.is_verbose())
        .iter()
        .for_each(|it| terminal::print_notice(it));

    // The settings equal the manifest's, but errors in these name the flag that they came from.
    let packed_plan = Plan { settings: plan.settings, ..builder.build_plan()? };
    let mut problems = find_plan_problems(args, &packed_plan);
    let flow_bytes = plan.flow.read(document::MAX_BYTES as u64)?;
    if let Ok(flow) = Document::from_bytes(&plan.flow.to_string(), &flow_bytes, packed_plan.format)
        && !is_flow_included
    {
        credentials::find_literal_tokens(flow.root(), &mut problems);
        credentials::find_literal_tokens(builder.manifest().root(), &mut problems);
    }
    let (size, digest) = write_output(args, &builder, &output_path, problems, context)?;

    builder.find_warnings().iter().for_each(|warning| terminal::print_warning(warning));
    if let Some(reason) = builder.find_typescript_incompatibility() {
        terminal::print_notice(&format!(
            "The TypeScript heddle cannot open this bundle: {reason}."
        ));
    }
    let listing = builder.listing();
    terminal::print_stdout(&format!(
        "Packed {} into {}: {}, from {} of {}\nSHA-256 {digest}",
        text::format_quoted_list([&name]),
        TreePath::from_disk(&output_path),
        fs::format_size(size),
        text::format_count(listing.iter().filter(|entry| !entry.is_directory).count(), "file"),
        fs::format_size(listing.total_bytes()),
    ))?;
    Ok(0)
}

/// Returns the project that the operand and the flags describe.
fn read_inputs(args: &Args, context: SourceContext<'_>) -> Result<Project> {
    let mut project = match locate_path(Path::new(args.get_operand()), context)? {
        LocatedSource::Project(directory) => project::read_project(&directory, context)?,
        LocatedSource::Flow(flow) => Project {
            directory: TreePath::from_disk("."),
            plan: Plan::from_flow_file(flow),
            name: None,
            include: Vec::new(),
            warnings: Vec::new(),
        },
        _ => {
            let file = text::escape_controls(args.get_operand());
            return Err(Error::new(format!("{file} is already a bundle")).with_hint(format!(
                "to edit it, create a project: heddle init DIR --from {file}"
            )));
        }
    };
    project.include.extend(args.get_values("--include").map(TreePath::from_disk));
    let plan = &mut project.plan;
    plan.apply_overrides(options::parse_plan_overrides(args)?);
    // An invalid spec is reported by the validation that follows.
    let input = options::parse_input_argument(args, &|root| match validate::read_flow(plan) {
        Ok(flow) => convert_input_document(&flow, root),
        Err(_) => root.to_value(),
    })?;
    plan.input = input.or(plan.input.take());
    if let Some(requirements) = options::parse_requires_argument(args)? {
        plan.requires = requirements;
    }
    plan.session |= args.has_flag("--session");
    plan.interactive |= args.has_flag("--interactive");
    Ok(project)
}

fn get_file_stem(file: &TreePath) -> String {
    Path::new(&*file.file_name()).file_stem().unwrap_or_default().to_string_lossy().into()
}

fn choose_output_path(args: &Args, name: &str, flow: &TreePath) -> PathBuf {
    args.get_path("--output").map(PathBuf::from).unwrap_or_else(|| {
        let slug = text::slugify(name);
        let slug = Some(slug.trim_matches('-')).filter(|slug| slug.contains(|c| c != '.'));
        let extension = if args.has_flag("--standalone") { "" } else { EXTENSION };
        (slug.map_or_else(|| get_file_stem(flow), String::from) + extension).into()
    })
}

/// Returns the device and inode of the file at `path`, if any. Fails if it must not be replaced.
fn check_output_path(
    args: &Args,
    path: &Path,
    plan: &Plan,
    context: SourceContext<'_>,
) -> Result<Option<(u64, u64)>> {
    let reject = |problem: &str| {
        let message = format!("the output {} {problem}", TreePath::from_disk(path));
        Err(Error::new(message).with_hint("name another file with -o"))
    };
    let identity = match path.symlink_metadata().map(Metadata::from) {
        Ok(metadata) if metadata.kind == FileType::File => metadata.identity,
        Ok(_) => return reject("is not a regular file"),
        Err(_) if path.file_name().is_none() || path.to_string_lossy().ends_with('/') => {
            return reject("does not name a file");
        }
        Err(_) => return Ok(None),
    };
    let is_bundle = path.to_string_lossy().ends_with(EXTENSION)
        || matches!(locate_path(path, context), Ok(LocatedSource::Bundle(file))
            if matches!(standalone::read_payload_length(&file.bytes), Ok(Some(_)))
                || bundle::read_leading_manifest(&file.bytes).is_some());
    // The default name of a standalone has no extension, and the spec's author chose it.
    if !args.has_flag("--output") && !is_bundle {
        return reject("exists and is not a bundle");
    }
    overwrite::check_output_is_not_input("--output", path, is_bundle, args, plan).map(|()| identity)
}

/// Replaces the spec and its `--components` with one JSON document.
fn merge_components(plan: &mut Plan) -> Result<()> {
    let file_name = format!("{}.json", get_file_stem(&plan.flow));
    let merged = MemoryTree::create_file_path(&file_name, merge_documents(plan)?)?;
    plan.flow = merged.with_display_path(format!("{} (merged with --components)", plan.flow));
    (plan.format, plan.components) = (Format::Json, Vec::new());
    Ok(())
}

/// Returns the reasons why the bundle of `plan` would not run.
fn find_plan_problems(args: &Args, plan: &Plan) -> Vec<Error> {
    let result = options::parse_plugin_options(args).and_then(|plugin_options| {
        runtime::validate_plan(plan, Purpose::Pack, plugin_options, false, &terminal::print_event)
    });
    let validated = match result {
        Ok(validated) => validated,
        Err(error) => return vec![error],
    };
    if let (Some(directory), Some(flow)) = (&plan.tests, &validated.flow) {
        for problem in runtime::testing::find_case_problems(directory, flow) {
            terminal::print_warning(&format!("`heddle test` will fail: {problem}"));
        }
    }
    let mut problems = programs::find_unportable_programs(plan, &validated);
    for program in list_programs(&validated.catalog, &validated.manifests) {
        // The file on disk is the target of a symlink that is packed as a launcher.
        let source = program.as_disk_path().map_or_else(|| program.clone(), TreePath::from_disk);
        let result = preflight::check_portable(&source);
        problems.extend(result.context(|| format!("{program} cannot start")).err());
    }
    problems
}

/// Writes the bundle to `path`, and returns its size and digest. Fails with `problems` and those
/// of the files, if there are any, and leaves `path` as it was.
fn write_output(
    args: &Args,
    builder: &BundleBuilder,
    path: &Path,
    mut problems: Vec<Error>,
    context: SourceContext<'_>,
) -> Result<(u64, Digest)> {
    let is_standalone = args.has_flag("--standalone");
    let mut file = AtomicFile::new(path, 0o666)?;
    if is_standalone {
        file.file.set_permissions(Permissions::from_mode(0o755))?;
    }
    let mut output = HashingWriter { output: &mut file.file, hash: Sha256::default() };
    let mut write_content = || -> Result<u64> {
        if is_standalone {
            standalone::write_executable(&mut output)?;
        }
        let start = output.hash.byte_count();
        let total_bytes = Some(builder.listing().total_bytes());
        let progress = ProgressReporter::new("Packing", total_bytes, context.events);
        builder.write_archive(&mut output, &mut problems, &progress)?;
        let archive_size = output.hash.byte_count() - start;
        if is_standalone {
            standalone::write_trailer(&mut output, archive_size)?;
        }
        Ok(archive_size)
    };
    let result = write_content().context(|| format!("cannot write {}", TreePath::from_disk(path)));
    Error::combine(problems)?;
    check_default_limits(builder, result?, is_standalone, context)?;
    let size_and_digest = (output.hash.byte_count(), output.hash.finish());
    context.cancel.check()?;
    file.commit().map(|()| size_and_digest)
}

/// Fails if a reader with the same flags would reject an archive of `archive_size` bytes as a
/// decompression bomb. Prints a notice if only those flags, or being a standalone, prevent that.
fn check_default_limits(
    builder: &BundleBuilder,
    archive_size: u64,
    is_standalone: bool,
    context: SourceContext<'_>,
) -> Result<()> {
    let (listing, limits) = (builder.listing(), UnpackLimits::from_archive_size(archive_size));
    if !is_standalone {
        let result = listing.check_limits(limits.with_max_bytes(context.options.max_unpack_bytes));
        result.context(|| {
            format!("a bundle that compresses to {} would not open", fs::format_size(archive_size))
        })?;
    }
    if listing.total_bytes() > limits.max_bytes {
        terminal::print_notice(&format!(
            "The files compress so well that heddle opens this file only with --max-unpack-bytes {}.",
            listing.total_bytes()
        ));
    }
    Ok(())
}
