//! The flags of `run` that only the command line interprets.

use std::io::{self, IsTerminal};
use std::path::Path;

use super::input;
use crate::base::error::{Error, Result};
use crate::base::json::Object;
use crate::cli::args::Args;
use crate::cli::options;
use crate::cli::terminal::Verbosity;
use crate::definition::plan::Plan;
use crate::format::document;

/// Each flag, and the flags that cannot be combined with it.
const CONFLICTS: [(&str, &[&str]); 2] = [
    (
        "--input-lines",
        &["--session", "--interactive", "--protocol", "--print", "--record", "--replay"],
    ),
    ("--protocol", &["--interactive", "--print"]),
];

/// The flags that make an interactive bundle run once instead of starting a chat.
const SINGLE_RUN_FLAGS: [&str; 7] =
    ["--input", "--protocol", "--resume", "--answer", "--set", "--print", "--input-lines"];

/// The flags that the command to resume a run omits.
const NON_RESUME_FLAGS: [&str; 9] = [
    "--input",
    "--set",
    "--session",
    "--resume",
    "--answer",
    "--durable",
    "--reply",
    "--record",
    "--replay",
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode<'a> {
    Once,
    Chat,
    /// With the path of the input file, or `-`.
    Batch(&'a str),
}

pub struct RunFlags<'a> {
    /// The mode that a flag selects. `None` leaves the choice to the bundle.
    mode: Option<Mode<'a>>,
    pub source_name: &'a str,
    pub verbosity: Verbosity,
    pub protocol: Option<&'a str>,
    pub print_key: Option<&'a str>,
    pub is_strict: bool,
    pub keeps_workspaces: bool,
    /// `None` leaves the choice to the bundle.
    pub use_session: Option<bool>,
    pub session_id: Option<&'a str>,
    pub session_directory: Option<&'a Path>,
    pub is_durable: bool,
    pub is_resume: bool,
    pub answer: Option<Object>,
    pub replies: Vec<&'a str>,
    pub approved_tools: Vec<&'a str>,
    /// The command line, less `NON_RESUME_FLAGS`. A session stores no flags, so the resume
    /// command must repeat them.
    resume_arguments: Vec<&'a str>,
}

impl<'a> RunFlags<'a> {
    /// Fails if flags conflict, or if `--answer` is malformed.
    pub fn parse(args: &'a Args) -> Result<Self> {
        check_conflicts(args)?;
        let mode = match args.get_value("--input-lines") {
            Some(path) => Some(Mode::Batch(path)),
            None if args.has_flag("--interactive") => Some(Mode::Chat),
            None => SINGLE_RUN_FLAGS.iter().any(|flag| args.has_flag(flag)).then_some(Mode::Once),
        };
        let has_session = args.has_flag("--session");
        Ok(Self {
            mode,
            source_name: args.get_operand(),
            verbosity: parse_verbosity(args),
            protocol: args.get_value("--protocol"),
            print_key: args.get_value("--print"),
            is_strict: args.has_flag("--strict"),
            keeps_workspaces: args.has_flag("--workspace"),
            use_session: (has_session || args.has_flag("--no-session")).then_some(has_session),
            session_id: args.get_value("--session"),
            session_directory: args.get_path("--session-dir"),
            is_durable: args.has_flag("--durable"),
            is_resume: args.has_flag("--resume"),
            answer: parse_answer(args)?,
            replies: args.get_values("--reply").collect(),
            approved_tools: args.get_values("--approve").collect(),
            resume_arguments: list_resume_arguments(args),
        })
    }

    pub fn select_mode(&self, plan: &Plan) -> Mode<'a> {
        let has_terminal = || io::stdin().is_terminal() && io::stdout().is_terminal();
        match self.mode {
            Some(mode) => mode,
            None if plan.interactive && has_terminal() => Mode::Chat,
            None => Mode::Once,
        }
    }

    /// Returns whether `plan` requests a chat, and no flag overrides that.
    pub fn is_chat_requested_by(&self, plan: &Plan) -> bool {
        plan.interactive && self.mode.is_none()
    }

    /// Returns the shell command that resumes the unfinished run of `session_id`.
    pub fn format_resume_command(&self, session_id: &str) -> String {
        let session_arguments = ["--session", session_id, "--resume"];
        let arguments = self.resume_arguments.iter().copied().chain(session_arguments);
        arguments.map(quote_shell_word).collect::<Vec<_>>().join(" ")
    }
}

fn check_conflicts(args: &Args) -> Result<()> {
    for (flag, other_flags) in CONFLICTS.into_iter().filter(|(flag, _)| args.has_flag(flag)) {
        if let Some(other_flag) = other_flags.iter().find(|other_flag| args.has_flag(other_flag)) {
            return Err(Error::new(format!("{flag} cannot be used with {other_flag}")));
        }
    }
    input::check_single_stdin_reader(args)
}

fn parse_verbosity(args: &Args) -> Verbosity {
    if args.has_flag("--protocol") {
        Verbosity::Messages
    } else if args.has_flag("--quiet") {
        Verbosity::Warnings
    } else if args.is_verbose() {
        Verbosity::Details
    } else {
        Verbosity::Progress
    }
}

fn parse_answer(args: &Args) -> Result<Option<Object>> {
    let Some(argument) = args.get_value("--answer") else { return Ok(None) };
    if !args.has_flag("--resume") {
        return Err(Error::new("--answer needs --resume and --session ID"));
    }
    let value = document::parse_user_json("--answer", argument.as_bytes())?;
    options::require_object("--answer", value).map(Some)
}

fn list_resume_arguments(args: &Args) -> Vec<&str> {
    let mut arguments = if args.standalone { Vec::new() } else { vec!["heddle", "run"] };
    arguments.push(args.get_operand());
    for (flag, value) in args.occurrences() {
        if !NON_RESUME_FLAGS.contains(&flag.name) {
            arguments.push(flag.name);
            arguments.extend(value.as_deref());
        }
    }
    arguments
}

fn quote_shell_word(word: &str) -> String {
    let is_literal = |c: char| c.is_ascii_alphanumeric() || "-_./:=@,+".contains(c);
    if !word.is_empty() && word.chars().all(is_literal) {
        return word.into();
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}
