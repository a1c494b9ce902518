//! `heddle init`: creates a project from the template, a bundle, skills or a local model.

mod directory;
mod local_model;
mod skill;

use std::path::Path;

use crate::base::error::{Error, Result};
use crate::base::text;
use crate::bundle::source::BundleSource;
use crate::bundle::verify::{VerifiedBundle, VerifiedSource};
use crate::bundle::{self, builtin, manifest, project};
use crate::cli::args::Args;
use crate::cli::options;
use crate::cli::terminal;
use crate::format::archive::{self, Entry};
use crate::platform::fs::{ArchiveTree, MemoryTree};
use directory::{create_entries, create_from_tree, list_file_names};
use local_model::LocalModelProject;

const TEMPLATE: [(&str, &str); 5] = [
    (project::FILE_NAME, include_str!("bundle.json")),
    ("flow.yaml", include_str!("flow.yaml")),
    ("tests/example.jsonl", include_str!("example.jsonl")),
    ("tests/example.yaml", include_str!("example.yaml")),
    ("tools/example_tool.sh", include_str!("example_tool.sh")),
];

/// The maximum number of file names that are printed.
const MAX_LISTED_FILES: usize = 20;

pub fn run(args: &Args) -> Result<u8> {
    let directory = Path::new(args.get_operand());
    if args.get_operand().is_empty() {
        return Err(Error::new("the directory name is empty")
            .with_hint("for the current directory, write ."));
    }
    let argument = quote_directory_argument(args.get_operand());
    let local_model = collect_local_model(args)?;
    let (files, setup_steps) = match args.get_value("--from") {
        Some(source_name) => (create_from_source(args, source_name, directory)?, String::new()),
        None if let Some(project) = local_model => {
            create_entries(directory, &local_model::TOP_LEVEL_NAMES, &|| {
                project.write_files(directory)
            })?;
            (project.list_file_names(), String::new())
        }
        None => {
            let setup_steps = format!(
                "  heddle test {argument}\n  export OPENAI_API_KEY=...   # or pass --model-url\n"
            );
            (create_from_template(directory)?, setup_steps)
        }
    };
    let mut report = String::from("Created:\n");
    for name in files.iter().take(MAX_LISTED_FILES) {
        report +=
            &format!("  {}\n", text::escape_controls(&directory.join(name).to_string_lossy()));
    }
    if files.len() > MAX_LISTED_FILES {
        report += &format!("  and {} more\n", files.len() - MAX_LISTED_FILES);
    }
    terminal::print_stdout(&format!(
        "{report}\nNext:\n{setup_steps}  heddle run {argument}\n  heddle bundle {argument}"
    ))?;
    Ok(0)
}

/// Writes the template into `directory`, and returns the names of its files.
fn create_from_template(directory: &Path) -> Result<Vec<String>> {
    // An existing repository often has a tests directory of its own.
    let tests_name = if directory.join("tests").exists() { "agent-tests" } else { "tests" };
    let files = TEMPLATE.map(|(name, text)| {
        let text = text.replace(r#": "tests""#, &format!(": {tests_name:?}"));
        (name.replace("tests", tests_name), text.into_bytes())
    });
    let files = files.iter().map(|(name, bytes)| (name.as_str(), bytes.clone().into()));
    create_from_tree(directory, &MemoryTree::new(files.collect())?)
}

/// Creates the project for `source_name` in `directory`, and returns the names of its files.
fn create_from_source(args: &Args, source_name: &str, directory: &Path) -> Result<Vec<String>> {
    let options = options::parse_source_options(args)?;
    let skill_directories = skill::find_skill_directories(Path::new(source_name));
    if let [first, others @ ..] = &skill_directories[..] {
        if options.trust.expected_digest.is_some() || options.trust.signers_path.is_some() {
            return Err(Error::new(format!(
                "--from: {source_name} is a skill directory, which has no digest or signature to verify"
            )));
        }
        let name = first.file_name().filter(|_| others.is_empty()).unwrap_or("skills".as_ref());
        return skill::create_from_skills(&skill_directories, &name.to_string_lossy(), directory);
    }
    let source =
        BundleSource::parse(source_name)?.verify(false, options::create_context(&options))?;
    match source {
        VerifiedSource::Bundle(verified_bundle) => create_from_bundle(&verified_bundle, directory),
        // This includes the README and the other files that are not packed.
        VerifiedSource::Builtin(name) => {
            create_from_tree(directory, &*builtin::open_directory(&name)?)
        }
        VerifiedSource::Flow(path) | VerifiedSource::Project(path) => {
            Err(Error::new(format!("--from: {path} is not a bundle, a library entry or a skill")))
        }
    }
}

/// Unpacks `verified_bundle` into `directory` as a project, and returns the names of its files.
fn create_from_bundle(verified_bundle: &VerifiedBundle, directory: &Path) -> Result<Vec<String>> {
    let (_, files, plan) = verified_bundle.read_metadata()?;
    let project_file = MemoryTree::new(vec![(
        project::FILE_NAME,
        project::format_project(&plan)?.into_bytes().into(),
    )])?;
    let is_included = |entry: &&Entry| is_project_entry(&entry.path);
    let plugins = plan.plugins.iter().map(|plugin| &plugin.path);
    let referenced_paths =
        plan.mounts.iter().map(|mount| &mount.source).chain(plugins).chain(&plan.tools);
    if let Some(path) = referenced_paths
        .chain([&plan.flow])
        .find(|entry| !entry.entry_name().is_some_and(is_project_entry))
    {
        let message =
            format!("{} needs {path}, which init does not write", verified_bundle.display_name);
        return Err(Error::new(message).with_hint("unpack the bundle with tar to examine it"));
    }
    for entry in files
        .listing()
        .list_children("")
        .iter()
        .filter(|entry| entry.path.starts_with('.'))
        .take(MAX_LISTED_FILES)
    {
        terminal::print_notice(&format!("Not unpacked: {}", text::escape_controls(&entry.path)));
    }
    // Only new top-level names are created, so the bundle's files never enter a user's directory.
    let top_level_names =
        files.listing().list_children("").into_iter().filter(is_included).map(|e| e.path.as_str());
    let top_level_names: Vec<_> = top_level_names.chain([project::FILE_NAME]).collect();
    create_entries(directory, &top_level_names, &|| {
        archive::read_archive(
            &verified_bundle.archive,
            verified_bundle.limits,
            &mut |entry, contents| {
                if is_included(&entry) {
                    archive::unpack_entry(directory, entry, contents, &|_| Ok(()))
                } else {
                    Ok(())
                }
            },
        )?;
        bundle::write_entries(&project_file, directory)
    })?;
    Ok(list_file_names(
        project_file.listing().iter().chain(files.listing().iter().filter(is_included)),
    ))
}

/// Returns whether the bundle's entry `name` is written to the project. Hidden top-level names,
/// such as `.git` and `.profile`, are not, because other programs execute them.
fn is_project_entry(name: &str) -> bool {
    let top_level_name = name.split('/').next().unwrap_or(name);
    !top_level_name.starts_with('.')
        && ![manifest::FILE_NAME, project::FILE_NAME].contains(&top_level_name)
}

/// Returns `directory` as one shell argument that cannot be mistaken for a flag.
fn quote_directory_argument(directory: &str) -> String {
    let directory =
        if directory.starts_with('-') { format!("./{directory}") } else { directory.into() };
    if directory.chars().all(|c| c.is_alphanumeric() || "._-/".contains(c)) {
        return directory;
    }
    format!("'{}'", text::escape_controls(&directory).replace('\'', r"'\''"))
}

/// Returns the project of `--gguf` and `--llama-server`, if they are given. Fails if only one is.
fn collect_local_model(args: &Args) -> Result<Option<LocalModelProject>> {
    match (args.get_value("--gguf"), args.get_value("--llama-server")) {
        (None, None) => Ok(None),
        _ if args.has_flag("--from") => {
            Err(Error::new("--from cannot be combined with --gguf or --llama-server"))
        }
        (Some(model), Some(server)) => {
            LocalModelProject::collect_files(model.as_ref(), server.as_ref()).map(Some)
        }
        _ => Err(Error::new("--gguf FILE and --llama-server PATH must be given together")),
    }
}
