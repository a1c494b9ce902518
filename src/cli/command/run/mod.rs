//! `heddle run`: opens a bundle, then executes one run, a chat or a batch of input lines.

mod batch;
mod chat;
mod flags;
mod input;
mod once;
mod user_input;

use super::overwrite;
use crate::base::cancel::CancellationToken;
use crate::base::error::{Error, Result};
use crate::base::event::Event;
use crate::base::json::Object;
use crate::base::limit::Limit;
use crate::base::{text, time};
use crate::cli::args::Args;
use crate::cli::options;
use crate::cli::preflight::{self, PreflightOptions};
use crate::cli::terminal::{self, Reporter, Verbosity};
use crate::definition::plan::Plan;
use crate::platform::fs::TempDir;
use crate::runtime::{self, ChatHistory, OpenedBundle, RunOptions, RunStore, Runtime, Services};
use crate::service::session::SessionStore;
use flags::{Mode, RunFlags};

const EXIT_STRICT_VIOLATION: u8 = 3;

/// What all runs of one command share.
#[derive(Clone, Copy)]
struct Runner<'a> {
    flags: &'a RunFlags<'a>,
    bundle: &'a OpenedBundle,
    services: &'a Services,
    options: &'a RunOptions,
    reporter: &'a Reporter,
}

pub fn run(args: &Args) -> Result<u8> {
    let flags = RunFlags::parse(args)?;
    let (source, open_options) = (options::parse_source(args)?, options::parse_open_options(args)?);
    let runtime = Runtime::new(options::parse_runtime_config(args)?)?;
    let reporter = Reporter::new(flags.verbosity);
    let events = |event: Event<'_>| reporter.report_event("", event);

    // A single run shares one timeout with the download. Each turn or line has its own.
    let timeout = options::parse_seconds(args, "--timeout")?.unwrap_or(Limit::Unlimited);
    let cancel = runtime::apply_run_timeout(&CancellationToken::default(), timeout);
    let bundle = runtime.open_bundle(&source, open_options, &events, &cancel)?;
    let mode = flags.select_mode(bundle.plan());
    let mut store = create_store(&flags, bundle.plan(), mode)?;
    let (input, options) = cancel.pause_timeouts_during(|| {
        let input = match mode {
            Mode::Once if flags.is_resume => Object::new(),
            _ => input::read_input(args, bundle.plan(), bundle.flow())?,
        };
        store.validate_input(&input)?;
        overwrite::check_recording_path(args, bundle.plan())?;
        let options = options::parse_run_options(args)?;
        preflight::run_preflight(&bundle, PreflightOptions::from_args(args))
            .inspect_err(|error| bundle.log_refusal(error))?;
        Ok::<_, Error>((input, options))
    })?;
    print_start_notices(&flags, &bundle, mode, &store);

    let services = bundle.create_services();
    let runner = Runner {
        flags: &flags,
        bundle: &bundle,
        services: &services,
        options: &options,
        reporter: &reporter,
    };
    let exit_status = match mode {
        Mode::Once => once::run_once(runner, &mut store, input, &cancel),
        Mode::Chat => chat::run_chat(runner, &mut store, &input),
        Mode::Batch(path) => batch::run_batch(runner, path, &input),
    };
    runtime.flush_traces(&events);
    services.close(exit_status.as_ref().map(drop).map_err(Clone::clone), &events)?;
    if services.has_changed_bundle_mounts() && !flags.keeps_workspaces {
        terminal::print_notice(
            "The run changed files that the bundle contains; --workspace DIR would keep them.",
        );
    }
    match (exit_status?, reporter.describe_strict_violations()) {
        (0, Some(violations)) if flags.is_strict => {
            terminal::print_notice(&format!("--strict: {violations}"));
            Ok(EXIT_STRICT_VIOLATION)
        }
        (exit_status, _) => Ok(exit_status),
    }
}

/// Returns the store for history and checkpoints. Fails if a flag needs a missing session.
fn create_store(flags: &RunFlags<'_>, plan: &Plan, mode: Mode<'_>) -> Result<RunStore> {
    if flags.use_session.unwrap_or(plan.session && !matches!(mode, Mode::Batch(_))) {
        let session_id = flags.session_id.map_or_else(time::generate_uuid, String::from);
        let sessions = SessionStore::new(flags.session_directory)?;
        let session = sessions.get_session(&session_id, flags.source_name)?;
        return Ok(RunStore::Session { session, durable: flags.is_durable || flags.is_resume });
    }
    if flags.is_resume || flags.is_durable {
        let flag = if flags.is_resume { "--resume" } else { "--durable" };
        return Err(Error::new(format!("{flag} needs a session")).with_hint("add --session ID"));
    }
    if mode != Mode::Chat {
        return Ok(RunStore::None);
    }
    // A chat answers built-in questions inline, so only a plugin's middleware can suspend it.
    let workspaces_directory =
        (!plan.plugins.is_empty()).then(|| TempDir::new("chat")).transpose()?;
    Ok(RunStore::InMemory(ChatHistory::new(Vec::new(), workspaces_directory)))
}

/// Prints the decisions that the command line does not show.
fn print_start_notices(
    flags: &RunFlags<'_>,
    bundle: &OpenedBundle,
    mode: Mode<'_>,
    store: &RunStore,
) {
    if let (Some(sandbox), Verbosity::Details) = (bundle.sandbox(), flags.verbosity) {
        let network = if sandbox.denies_net() { "denied" } else { "allowed" };
        terminal::print_notice(&format!("Sandbox: {}, network {network}", sandbox.name()));
    }
    if mode == Mode::Once && flags.is_chat_requested_by(bundle.plan()) {
        terminal::print_notice(&format!(
            "{} is interactive, but there is no terminal: it runs once on its input.",
            text::escape_controls(&bundle.plan().name)
        ));
    }
    if let Some(session) = store.get_session()
        && (mode == Mode::Chat || flags.session_id.is_none())
    {
        terminal::print_notice(&format!("Session: {}", session.id()));
    }
}
