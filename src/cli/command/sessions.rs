//! `heddle sessions`: lists, prints and deletes stored sessions.

use serde_json::Value;

use crate::base::error::{Error, Result};
use crate::base::text;
use crate::cli::args::Args;
use crate::cli::args::commands::{SESSIONS_LS, SESSIONS_SHOW};
use crate::cli::terminal;
use crate::service::session::{self, Checkpoint, Session, SessionStore, SessionSummary};

pub fn run(args: &Args) -> Result<u8> {
    let store = SessionStore::new(args.get_path("--session-dir"))?;
    let get_session = || store.get_session(args.get_operand(), "");
    match args.command.id {
        SESSIONS_LS => {
            list_sessions(&store, args.get_positive_integer("--limit")?.unwrap_or(u64::MAX))?
        }
        SESSIONS_SHOW => show_session(&store, &get_session()?, args.has_flag("--json"))?,
        _ => remove_session(&get_session()?, args.has_flag("--checkpoint"))?,
    }
    Ok(0)
}

fn list_sessions(store: &SessionStore, limit: u64) -> Result<()> {
    let warn_skipped = |session: &Session, error: Error| {
        terminal::print_warning(&format!(
            "skipped the session {}: {}",
            session.id(),
            error.message()
        ));
    };
    let summaries = store.list_sessions(&warn_skipped)?;
    if summaries.is_empty() {
        terminal::print_notice(&format!(
            "No sessions in {}. `heddle run --session` starts one.",
            store.path().display()
        ));
    }
    let mut lines = summaries
        .iter()
        .filter_map(|summary| {
            format_summary_line(summary).map_err(|error| warn_skipped(&summary.session, error)).ok()
        })
        .take(usize::try_from(limit).unwrap_or(usize::MAX));
    lines.try_for_each(|line| terminal::print_stdout(&line))
}

fn format_summary_line(
    SessionSummary { session, updated_at, flow }: &SessionSummary,
) -> Result<String> {
    let mut turn_count = 0;
    let state = match session.read_turns(|_| turn_count += 1)? {
        Ok(None) => format!("{turn_count} turns"),
        // An unreadable checkpoint also blocks new turns.
        Ok(Some(_)) | Err(_) => "unfinished".into(),
    };
    let flow = flow.as_ref().map(|flow| format!("  {flow}")).unwrap_or_default();
    Ok(text::escape_controls(&format!("{}  {updated_at}  {state}{flow}", session.id())).into())
}

fn show_session(store: &SessionStore, session: &Session, as_json: bool) -> Result<()> {
    let Some(mut metadata) = session.read_metadata()? else {
        let message = format!("there is no session {} in {}", session.id(), store.path().display());
        return Err(Error::new(message).with_hint("`heddle sessions ls` lists them"));
    };
    let (mut turns, mut history) = (Vec::new(), Vec::new());
    let checkpoint = session.read_turns(|turn| match as_json {
        true => turns.push(Value::from(turn)),
        false => history.extend(session::get_turn_messages(&turn).into_iter().flatten()),
    })?;
    if as_json {
        metadata.extend([("version".into(), turns.len().into()), ("turns".into(), turns.into())]);
        terminal::print_stdout(&format!("{:#}", Value::from(metadata)))?;
    } else {
        terminal::print_stdout(&format_transcript(&history))?;
    }
    match checkpoint {
        Ok(None) => {}
        Ok(Some(checkpoint)) => {
            terminal::print_notice(&describe_unfinished_run(session.id(), &checkpoint))
        }
        Err(error) => terminal::print_warning(&error.to_string()),
    }
    Ok(())
}

/// Formats `history` with `> ` before each user message and `< ` before each response.
pub fn format_transcript(history: &[Value]) -> String {
    let mut transcript = String::new();
    for message in history {
        let prefix = if message["role"] == "user" { "> " } else { "< " };
        let content = message["content"].as_str().unwrap_or_default();
        transcript.extend([prefix, &text::escape_controls_except(content, &['\n', '\t']), "\n"]);
    }
    transcript
}

fn describe_unfinished_run(id: &str, checkpoint: &Checkpoint) -> String {
    let node = text::format_quoted_list([&checkpoint.node]);
    let resume = format!("Continue it: heddle run SOURCE --session {id} --resume");
    let Some(suspension) = &checkpoint.suspension else {
        return format!("A run is unfinished; its next node is {node}.\n{resume}");
    };
    let question = format!("{} asks {}", suspension.by, Value::from(suspension.ask.clone()));
    format!(
        "A run is unfinished; it waits at the node {node}.\n{}\n{resume} --answer JSON",
        text::escape_controls(&question)
    )
}

fn remove_session(session: &Session, checkpoint_only: bool) -> Result<()> {
    let id = session.id();
    terminal::print_notice(&match (session.remove(checkpoint_only)?, checkpoint_only) {
        (true, false) => format!("Deleted the session {id}."),
        (true, true) => format!("Dropped the unfinished run of the session {id}."),
        (false, false) => format!("There is no session {id}."),
        (false, true) => format!("The session {id} has no unfinished run."),
    });
    Ok(())
}
