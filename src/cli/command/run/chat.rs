//! `--interactive`: one turn for each line of stdin.

use std::io::{self, IsTerminal};

use serde_json::Value;

use super::user_input::{self, CliInputHandler};
use super::{Runner, once};
use crate::base::cancel::{self, CancellationToken};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::json::Object;
use crate::base::time;
use crate::cli::command::sessions;
use crate::cli::terminal::{self, Verbosity, prompt};
use crate::engine::InputRequest;
use crate::format::document;
use crate::runtime::run::{SUSPENDED_STATUS, TOOL_FAILURE_STATUS};
use crate::runtime::{RunContext, RunOutcome, RunRequest, RunStart, RunStore};
use crate::service::session::{self, Checkpoint, Suspension};

const APPROVAL_WORDS: [&str; 6] = ["y", "yes", "ok", "allow", "approve", "approved"];

enum ChatState {
    ReadMessage,
    ReadAnswer(Suspension),
    RunTurn(RunStart),
}

struct Chat<'a> {
    runner: Runner<'a>,
    store: &'a mut RunStore,
    input_handler: CliInputHandler<'a>,
    has_failed: bool,
    /// Whether a turn had failed tool calls and no successful one.
    has_tool_failure: bool,
}

/// Runs turns until stdin ends, and returns the exit status. Each message overrides one key of
/// `base_input`.
pub fn run_chat(runner: Runner<'_>, store: &mut RunStore, base_input: &Object) -> Result<u8> {
    let input_handler = CliInputHandler::new(runner, true);
    let mut chat =
        Chat { runner, store, input_handler, has_failed: false, has_tool_failure: false };
    let mut state = chat.restore_state()?;
    loop {
        state = match state {
            ChatState::ReadMessage => match chat.read_message(base_input)? {
                Some(input) => ChatState::RunTurn(RunStart::Input(input)),
                None => return runner.options.models.finish().map(|()| chat.get_exit_status(0)),
            },
            ChatState::ReadAnswer(suspension) => match chat.read_answer(&suspension)? {
                None => return Ok(chat.abandon_question(&suspension)),
                answer => ChatState::RunTurn(RunStart::Resume { answer }),
            },
            ChatState::RunTurn(start) => {
                chat.run_turn(start).or_else(|error| chat.recover_from_error(error))?
            }
        };
    }
}

impl Chat<'_> {
    /// Prints the session's history, and returns the state in which it stopped.
    fn restore_state(&self) -> Result<ChatState> {
        let (flags, is_interactive) = (self.runner.flags, prompt::is_interactive());
        let checkpoint = self.read_checkpoint(&mut |turn| {
            if let Some(messages) = session::get_turn_messages(&turn).filter(|_| is_interactive) {
                terminal::print_notice(&sessions::format_transcript(&messages));
            }
        })?;
        if is_interactive && flags.verbosity >= Verbosity::Progress {
            terminal::print_notice("Type a message; /exit or Ctrl-D ends the chat.");
        }
        match (checkpoint, flags.is_resume) {
            (Some(Checkpoint { suspension: Some(suspension), .. }), _)
                if flags.answer.is_none() =>
            {
                Ok(ChatState::ReadAnswer(suspension))
            }
            (Some(_), true) => {
                Ok(ChatState::RunTurn(RunStart::Resume { answer: flags.answer.clone() }))
            }
            (Some(checkpoint), false) => Err(self.store.unfinished_run_error(&checkpoint)),
            (None, true) => Err(self.store.nothing_to_resume_error()),
            (None, false) => Ok(ChatState::ReadMessage),
        }
    }

    fn read_checkpoint(&self, visit_turn: &mut dyn FnMut(Object)) -> Result<Option<Checkpoint>> {
        self.store.get_session().map_or(Ok(None), |session| session.read_turns(visit_turn)?)
    }

    /// Returns the input of the next turn, or `None` if the user ends the chat.
    fn read_message(&self, base_input: &Object) -> Result<Option<Object>> {
        while let Some(line) = prompt::prompt_line("> ", &CancellationToken::default())? {
            match line.trim() {
                "" => {}
                "/exit" | "/quit" => break,
                message => {
                    return Ok(Some(self.runner.bundle.build_chat_input(message, base_input)));
                }
            }
        }
        Ok(None)
    }

    /// Returns the user's answer to `suspension`, or `None` at end of file.
    fn read_answer(&self, suspension: &Suspension) -> Result<Option<Object>> {
        let cancel = CancellationToken::default();
        if let Some(request) = InputRequest::from_suspension(suspension) {
            return self.input_handler.answer_request(&suspension.node, &request, &cancel);
        }
        once::print_question(suspension);
        let line = prompt::prompt_line("Answer (y, n or a JSON object): ", &cancel)?;
        Ok(line.map(|line| match document::parse_user_json("the answer", line.as_bytes()) {
            Ok(Value::Object(answer)) => answer,
            _ => user_input::build_approval(APPROVAL_WORDS.contains(&&*line.trim().to_lowercase())),
        }))
    }

    fn run_turn(&mut self, start: RunStart) -> Result<ChatState> {
        let Runner { flags, bundle, services, options, reporter } = self.runner;
        let run_id = &time::generate_uuid();
        let context = RunContext {
            options,
            services,
            store: self.store,
            events: &|event| reporter.report_event(run_id, event),
            input_handler: &|node, request, cancel| {
                self.input_handler.answer_request(node, request, cancel)
            },
            cancel: &CancellationToken::default(),
        };
        match bundle
            .run(RunRequest { run_id: run_id.clone(), start, is_last_turn: false }, context)?
        {
            RunOutcome::Completed { output, save_error, tool_calls } => {
                match flags.print_key {
                    Some(key) => once::print_output_key(&output, key)?,
                    None => reporter.print_answer(&session::format_answer(&output))?,
                }
                if let Some(notice) = tool_calls.get_failure_notice() {
                    terminal::print_warning(&notice);
                    self.has_tool_failure = true;
                }
                save_error.map_or(Ok(ChatState::ReadMessage), Err)
            }
            RunOutcome::Failed { error, .. } => Err(error),
            RunOutcome::Suspended(suspension) => Ok(ChatState::ReadAnswer(suspension)),
        }
    }

    /// Prints the `error` of a turn and returns the next state. Fails after a signal or if stdout
    /// is closed; a timeout ends only the turn.
    fn recover_from_error(&mut self, error: Error) -> Result<ChatState> {
        cancel::check_interrupted()?;
        if error.kind() == ErrorKind::ClosedPipe {
            return Err(error);
        }
        terminal::print_error(&error);
        self.has_failed = true;
        // A resumed run that fails stays suspended.
        let checkpoint = self.read_checkpoint(&mut drop).ok().flatten();
        let suspension = checkpoint.and_then(|checkpoint| checkpoint.suspension);
        Ok(suspension.map_or(ChatState::ReadMessage, ChatState::ReadAnswer))
    }

    /// Ends the chat with `suspension` unanswered, and returns the exit status.
    fn abandon_question(&mut self, suspension: &Suspension) -> u8 {
        if let Some(session) = self.store.get_session() {
            once::print_resume_command(self.runner.flags, session.id(), suspension);
            return self.get_exit_status(SUSPENDED_STATUS);
        }
        let error = Error::new("the chat ended with a question unanswered");
        terminal::print_error(&error.with_hint("add --session to answer later"));
        self.has_failed = true;
        self.get_exit_status(0)
    }

    /// Returns `final_status`, unless stdin is not a terminal and an earlier turn failed.
    fn get_exit_status(&self, final_status: u8) -> u8 {
        match final_status {
            _ if io::stdin().is_terminal() => final_status,
            _ if self.has_failed => 1,
            0 if self.has_tool_failure => TOOL_FAILURE_STATUS,
            _ => final_status,
        }
    }
}
