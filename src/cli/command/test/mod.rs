//! `heddle test`: runs the test cases of a bundle, a project or a flow file.

mod report;

use std::path::Path;

use super::overwrite::check_output_is_not_input;
use crate::base::cancel::CancellationToken;
use crate::base::error::{Context, Error, ErrorKind, Result};
use crate::base::event::Event;
use crate::base::text;
use crate::bundle::project::{self, Project};
use crate::cli::args::Args;
use crate::cli::options;
use crate::cli::preflight::{self, PreflightOptions};
use crate::cli::terminal::{self, Reporter, Verbosity};
use crate::platform::fs::TreePath;
use crate::runtime::testing::{self, CaseReport, ModelSource, TestCase, TestOptions};
use crate::runtime::{OpenedBundle, Runtime};

pub fn run(args: &Args) -> Result<u8> {
    let model_source = match (args.has_flag("--update"), args.has_flag("--live")) {
        (true, _) => ModelSource::UpdateRecording,
        (_, true) => ModelSource::Live,
        _ => ModelSource::Recording,
    };
    if model_source == ModelSource::UpdateRecording && args.has_flag("--repeat") {
        return Err(Error::with_kind(
            ErrorKind::Usage,
            "--update cannot be combined with --repeat",
        ));
    }
    let repeat_count = args.get_positive_integer("--repeat")?.map_or(1, |count| count as usize);
    let project_tests_directory = match model_source {
        ModelSource::UpdateRecording => find_writable_tests_directory(args)?,
        _ => None,
    };
    let runtime = Runtime::new(options::parse_runtime_config(args)?)?;
    let (source, cancel) = (options::parse_source(args)?, CancellationToken::default());
    let open_bundle = |is_replayed: bool| {
        let mut open_options = options::parse_open_options(args)?;
        open_options.has_model_override |= is_replayed;
        open_options.workspace.discard_changes = true;
        runtime.open_bundle(&source, open_options, &terminal::print_event, &cancel)
    };
    let bundle = open_bundle(model_source == ModelSource::Recording)?;
    let cases = select_cases(args, &bundle, project_tests_directory)?;
    let junit_path = args.get_path("--junit");
    if let Some(path) = junit_path {
        check_output_is_not_input("--junit", path, false, args, bundle.plan())?;
    }
    preflight::run_preflight(&bundle, PreflightOptions::from_args(args))?;

    // A case without a recording uses the spec's endpoints and keys, which opening did not check.
    let has_live_case =
        cases.iter().any(|case| case.definition.as_ref().is_ok_and(|it| it.replay.is_none()));
    let needs_model_checks = has_live_case
        && model_source == ModelSource::Recording
        && !options::has_model_override(args)
        && !bundle.validated_plan().dependencies.models.is_empty();
    let checked_bundle = needs_model_checks.then(|| open_bundle(false)).transpose()?;

    let (is_json, reporter) = (args.has_flag("--json"), Reporter::new(Verbosity::Details));
    let test_options = TestOptions {
        run_options: options::parse_run_options(args)?,
        model_source,
        repeat_count,
        events: &|run_id, event: Event<'_>| {
            if args.is_verbose() {
                reporter.report_event(run_id, event);
            }
        },
        on_report: &|report| match is_json {
            true => Ok(()),
            false => terminal::print_stdout(&report::format_case(report)),
        },
    };
    let reports = testing::run_cases(
        checked_bundle.as_ref().unwrap_or(&bundle),
        &cases,
        &test_options,
        &cancel,
    )?;
    let name = &bundle.plan().name;
    terminal::print_stdout(&match is_json {
        true => format!("{:#}\n", report::build_json(name, &reports)),
        false => report::format_summary(&reports),
    })?;
    if let Some(path) = junit_path {
        std::fs::write(path, report::format_junit(name, &reports))
            .context(|| format!("cannot write --junit {}", path.display()))?;
    }
    Ok(u8::from(!reports.iter().all(CaseReport::has_passed)))
}

/// Returns the tests directory of the project itself, since the project runs from a copy. Fails if
/// the source is neither a project nor accompanied by `--tests`.
fn find_writable_tests_directory(args: &Args) -> Result<Option<TreePath>> {
    let directory = TreePath::from_disk(args.get_operand());
    if args.has_flag("--tests") {
        return Ok(None);
    }
    let is_project_file = directory.is_file() && directory.file_name() == project::FILE_NAME;
    let directory = if is_project_file { directory.parent() } else { directory };
    if !directory.is_directory() {
        return Err(Error::new(format!("--update needs a project directory, and {directory} is not one"))
            .with_hint("pass --tests DIR with a flow file, or unpack a bundle with `heddle init DIR --from SOURCE`"));
    }
    Ok(Project::read_directory(&directory)?.plan.tests)
}

/// Returns the cases that the arguments name, or else all. Fails if there are none.
fn select_cases(
    args: &Args,
    bundle: &OpenedBundle,
    directory: Option<TreePath>,
) -> Result<Vec<TestCase>> {
    let directory = directory.as_ref().or(bundle.plan().tests.as_ref());
    let mut cases =
        directory.map_or(Ok(Vec::new()), |it| testing::load_cases(it, bundle.flow()))?;
    if cases.is_empty() {
        let hint = match directory {
            Some(directory) => format!("add a YAML or JSON file to {directory}"),
            None => "name their directory as \"tests\" in bundle.json, or with --tests DIR".into(),
        };
        return Err(Error::new(format!("{} has no test cases", bundle.plan().name)).with_hint(hint));
    }
    let mut selected_names = Vec::new();
    for argument in (1..).map_while(|index| args.get_positional(index)) {
        // Shell completion yields the path of a case file.
        let stem = Path::new(argument).file_stem().and_then(|stem| stem.to_str());
        let mut candidates = [Some(argument), stem].into_iter().flatten();
        match candidates.find(|name| cases.iter().any(|case| case.name == *name)) {
            Some(name) => selected_names.push(name),
            None => {
                let names = text::format_quoted_list(cases.iter().take(50).map(|case| &case.name));
                return Err(Error::new(format!("there is no test case {argument:?}"))
                    .with_hint(format!("the cases are {names}")));
            }
        }
    }
    cases.retain(|case| selected_names.is_empty() || selected_names.contains(&case.name.as_str()));
    Ok(cases)
}
