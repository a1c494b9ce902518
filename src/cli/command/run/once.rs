//! A single run, and the output for each outcome.

use std::mem::ManuallyDrop;

use serde_json::Value;

use super::Runner;
use super::flags::RunFlags;
use super::user_input::CliInputHandler;
use crate::base::cancel::CancellationToken;
use crate::base::error::{Error, Result};
use crate::base::event::Event;
use crate::base::json::Object;
use crate::base::{text, time};
use crate::cli::terminal::{self, FrameWriter, prompt};
use crate::engine::InputRequest;
use crate::runtime::{RunContext, RunOutcome, RunRequest, RunStart, RunStore};
use crate::service::session::{Session, Suspension};

/// Executes or resumes one run, prints its result, and returns the exit status.
pub fn run_once(
    runner: Runner<'_>,
    store: &mut RunStore,
    input: Object,
    cancel: &CancellationToken,
) -> Result<u8> {
    let (flags, run_id) = (runner.flags, &time::generate_uuid());
    let (frames, cancel) = match flags.protocol {
        Some(protocol) => {
            let create_encoder = || runner.services.create_encoder(protocol, run_id);
            let encoder = (protocol != "heddle").then(create_encoder).transpose()?;
            let cancel = cancel.create_child();
            (Some(FrameWriter::new(encoder, cancel.clone())), cancel)
        }
        None => (None, cancel.clone()),
    };
    let start = match flags.is_resume {
        true => RunStart::Resume { answer: flags.answer.clone() },
        false => RunStart::Input(input),
    };
    let input_handler = CliInputHandler::new(runner, frames.is_none() && prompt::is_interactive());
    let context = RunContext {
        options: runner.options,
        services: runner.services,
        store,
        events: &|event: Event<'_>| {
            runner.reporter.report_event(run_id, event);
            if let Some(frames) = &frames {
                frames.write_event(event);
            }
        },
        input_handler: &|node, request, cancel| input_handler.answer_request(node, request, cancel),
        cancel: &cancel,
    };
    let request = RunRequest { run_id: run_id.clone(), start, is_last_turn: true };
    let outcome = runner.bundle.run(request, context);
    frames.map_or(Ok(()), FrameWriter::finish)?;
    print_outcome(outcome?, flags, store.get_session().map_or("", Session::id))
}

fn print_outcome(outcome: RunOutcome, flags: &RunFlags<'_>, session_id: &str) -> Result<u8> {
    let exit_status = outcome.get_exit_status();
    match outcome {
        RunOutcome::Completed { output, save_error, tool_calls } => {
            // The process is about to exit, and freeing a large state takes longer than printing it.
            let output = ManuallyDrop::new(Value::from(output));
            match (flags.print_key, output.as_object()) {
                (Some(key), Some(output)) => print_output_key(output, key)?,
                _ if flags.protocol.is_some() => {}
                _ => terminal::print_stdout(&format!("{:#}\n", *output))?,
            }
            if let Some(notice) = tool_calls.get_failure_notice() {
                terminal::print_warning(&notice);
            }
            save_error.map_or(Ok(exit_status), Err)
        }
        RunOutcome::Failed { error, resumable } => Err(error.with_others(resumable.then(|| {
            let command = flags.format_resume_command(session_id);
            Error::new("the run is unfinished").with_hint(format!("resume it with: {command}"))
        }))),
        RunOutcome::Suspended(suspension) => {
            print_question(&suspension);
            print_resume_command(flags, session_id, &suspension);
            Ok(exit_status)
        }
    }
}

/// Prints the value of `key`: a string unquoted, and otherwise JSON. Fails if the key is missing.
pub fn print_output_key(output: &Object, key: &str) -> Result<()> {
    match output.get(key) {
        Some(Value::String(text)) if text.is_empty() => terminal::print_stdout("\n"),
        Some(Value::String(text)) => terminal::print_stdout(text),
        Some(value) => terminal::print_stdout(&value.to_string()),
        None => {
            let keys = text::format_quoted_list(output.keys());
            Err(Error::new(format!("--print: the result has no {key:?}; its keys are {keys}")))
        }
    }
}

pub fn print_question(Suspension { by, node, ask, .. }: &Suspension) {
    let question = format!("[{node}] {by} asks: {}", Value::from(ask.clone()));
    terminal::print_notice(&text::escape_controls(&question));
}

/// Prints the command that answers `suspension`.
pub fn print_resume_command(flags: &RunFlags<'_>, session_id: &str, suspension: &Suspension) {
    let example_answer = match InputRequest::from_suspension(suspension) {
        Some(InputRequest::Text { .. }) => r#"{"text": "..."}"#,
        Some(InputRequest::ClientTool { .. }) => "{...}",
        _ => r#"{"approved": true}"#,
    };
    terminal::print_notice(&format!(
        "The run is suspended. To answer:\n  {} --answer '{example_answer}'",
        flags.format_resume_command(session_id)
    ));
}
