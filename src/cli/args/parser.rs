//! The argument parser.

use std::iter::Peekable;
use std::vec::IntoIter;

use super::commands::{self, ALL, Command, CommandSet, HELP, RUN, SERVE};
use super::flags::{self, Flag, ValueKind};
use super::{Args, FlagOccurrence, Invocation};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::text;

/// Parses the `arguments` after the program name. Fails with a usage error. A standalone executable
/// passes its name as `standalone`, and accepts the flags of `run`, or `--serve` and the flags of
/// `serve`.
pub fn parse_arguments(mut arguments: Vec<String>, standalone: Option<&str>) -> Result<Invocation> {
    let serve_flag_index =
        standalone.and(arguments.iter().position(|argument| argument == "--serve"));
    let commands = match serve_flag_index.map(|index| arguments.remove(index)) {
        Some(_) => SERVE,
        None if standalone.is_some() => RUN,
        None => ALL,
    };
    let mut parser = Parser {
        remaining: arguments.into_iter().peekable(),
        commands,
        positionals: standalone.into_iter().map(String::from).collect(),
        occurrences: Vec::new(),
        standalone,
    };
    let mut flags_ended = false;
    while let Some(argument) = parser.remaining.next() {
        if flags_ended || argument == "-" || !argument.starts_with('-') {
            parser.parse_positional(argument)?;
        } else if argument == "--" {
            flags_ended = true;
        } else if argument.starts_with("--") {
            parser.parse_long_flag(&argument)?;
        } else {
            parser.parse_short_flags(&argument)?;
        }
    }
    parser.finish()
}

struct Parser<'a> {
    remaining: Peekable<IntoIter<String>>,
    /// The commands that are consistent with the arguments so far.
    commands: CommandSet,
    positionals: Vec<String>,
    occurrences: Vec<FlagOccurrence>,
    standalone: Option<&'a str>,
}

impl Parser<'_> {
    fn get_command(&self) -> Option<&'static Command> {
        commands::list_commands(self.commands).find(|command| command.id == self.commands)
    }

    /// Returns the program name, followed by the part of the command name that has been parsed.
    fn format_command_name(&self) -> String {
        let first = commands::list_commands(self.commands).next().filter(|_| self.commands != ALL);
        match (self.standalone, self.get_command(), first) {
            (Some(name), ..) => name.into(),
            (None, Some(command), _) => format!("heddle {}", command.name),
            (None, None, Some(first)) => format!("heddle {}", first.get_group_name()),
            (None, None, None) => "heddle".into(),
        }
    }

    fn usage_error(&self, message: String, suggestion: Option<&str>) -> Error {
        Error::with_kind(ErrorKind::Usage, message).with_hint(match suggestion {
            Some(argument) => format!("did you mean {argument}?"),
            None => format!("see {} --help", self.format_command_name()),
        })
    }

    fn parse_positional(&mut self, argument: String) -> Result<()> {
        if self.commands == ALL {
            self.commands = self.parse_command_name(&argument)?;
            return Ok(());
        }
        if self.get_command().is_none() {
            let mut candidates = commands::list_commands(self.commands);
            let Some(command) =
                candidates.find(|command| command.get_subcommand_name() == Some(&argument))
            else {
                return Err(self.missing_subcommand_error(&format!(", not {argument:?}")));
            };
            self.commands = command.id;
        }
        self.positionals.push(argument);
        Ok(())
    }

    fn parse_command_name(&self, argument: &str) -> Result<CommandSet> {
        Some(commands::find_commands(argument)).filter(|set| *set != 0).ok_or_else(|| {
            let run = format!("heddle run {}", text::escape_controls(argument));
            let closest_match = text::find_closest_match(
                argument,
                commands::list_commands(ALL).map(Command::get_group_name),
            );
            let closest_match =
                ["pack", "build"].contains(&argument).then_some("bundle").or(closest_match);
            let file = argument.contains(['.', '/']).then_some(run.as_str());
            self.usage_error(format!("unknown command {argument:?}"), closest_match.or(file))
        })
    }

    fn missing_subcommand_error(&self, message_suffix: &str) -> Error {
        let names = text::format_quoted_list(
            commands::list_commands(self.commands).filter_map(Command::get_subcommand_name),
        );
        self.usage_error(
            format!("{} takes one of {names}{message_suffix}", self.format_command_name()),
            None,
        )
    }

    fn parse_long_flag(&mut self, argument: &str) -> Result<()> {
        let (name, value) =
            argument.split_once('=').map_or((argument, None), |(name, value)| (name, Some(value)));
        let flag = flags::list_flags(self.commands).find(|flag| flag.name == name);
        self.record_flag(flag.ok_or_else(|| self.unknown_flag_error(name))?, value)
    }

    /// Short flags can share a dash, and the last can have an attached value: `-qi`, `-oFILE`.
    fn parse_short_flags(&mut self, argument: &str) -> Result<()> {
        // Parsing the typo `-output` as `-o utput` would write the wrong file.
        let long = format!("-{}", argument.split('=').next().unwrap_or(argument));
        if flags::list_flags(self.commands).any(|flag| flag.name == long) {
            return Err(self.usage_error(format!("unknown flag {}", &long[1..]), Some(&long)));
        }
        let mut letters = argument[1..].chars();
        while let Some(letter) = letters.next() {
            let flag = flags::list_flags(self.commands).find(|flag| flag.short == Some(letter));
            let flag = flag.ok_or_else(|| self.unknown_flag_error(argument))?;
            let rest = letters.as_str();
            if flag.value_kind != ValueKind::Nothing && !rest.is_empty() {
                return self.record_flag(flag, Some(rest.trim_prefix('=')));
            }
            self.record_flag(flag, None)?;
        }
        Ok(())
    }

    fn unknown_flag_error(&self, name: &str) -> Error {
        let accepting_commands = flags::list_flags(ALL).filter(|flag| flag.name == name);
        let accepting_commands = accepting_commands.fold(0, |set, flag| set | flag.commands);
        if accepting_commands != 0 {
            return Error::with_kind(
                ErrorKind::Usage,
                format!("{} does not take {name}", self.format_command_name()),
            )
            .with_hint(format!(
                "it is a flag of: {}",
                commands::format_command_names(accepting_commands)
            ));
        }
        let list_names = || flags::list_flags(self.commands).map(|flag| flag.name);
        let completion =
            list_names().find(|flag_name| name.len() > 3 && flag_name.starts_with(name));
        let message = format!("unknown flag {}", text::escape_controls(name));
        self.usage_error(
            message,
            completion.or_else(|| text::find_closest_match(name, list_names())),
        )
    }

    fn record_flag(&mut self, flag: &'static Flag, attached: Option<&str>) -> Result<()> {
        if self.commands == ALL && flag.commands != ALL {
            return Err(self.usage_error(format!("{} goes after the command", flag.name), None));
        }
        let value = match (flag.value_kind, attached) {
            (ValueKind::Nothing, None) => None,
            (ValueKind::Nothing, Some(_)) => {
                return Err(self.usage_error(format!("{} takes no value", flag.name), None));
            }
            (_, Some(value)) => Some(value.into()),
            (ValueKind::Optional(_), None) => self.remaining.next_if(|next| !next.starts_with('-')),
            (_, None) => Some(self.take_flag_value(flag)?),
        };
        // These two flags override each other.
        let session_flags = ["--session", "--no-session"];
        if session_flags.contains(&flag.name) {
            self.occurrences.retain(|(earlier, _)| !session_flags.contains(&earlier.name));
        }
        self.occurrences.push((flag, value));
        Ok(())
    }

    /// Returns the next argument, and fails if that is a flag: `--workspace $UNSET --safe` must not
    /// consume `--safe`.
    fn take_flag_value(&mut self, flag: &Flag) -> Result<String> {
        let commands = self.commands;
        let value = self
            .remaining
            .next_if(|next| flags::list_flags(commands).all(|flag| flag.name != next));
        value.ok_or_else(|| {
            Error::with_kind(ErrorKind::Usage, format!("{} needs a value", flag.name)).with_hint(
                format!("write {}={}", flag.name, flag.get_value_name().unwrap_or_default()),
            )
        })
    }

    fn finish(self) -> Result<Invocation> {
        let has_flag = |name| self.occurrences.iter().any(|(flag, _)| flag.name == name);
        if has_flag("--help") {
            return Ok(Invocation::Help(self.commands));
        }
        if has_flag("--version") {
            return Ok(Invocation::Version);
        }
        if self.commands == HELP {
            return self
                .positionals
                .first()
                .map_or(Ok(ALL), |argument| self.parse_command_name(argument))
                .map(Invocation::Help);
        }
        let command = match self.get_command() {
            Some(command) => command,
            None if self.commands == ALL => {
                return Err(self.usage_error("the command is missing".into(), None));
            }
            None => return Err(self.missing_subcommand_error("")),
        };
        self.validate_arguments(command)?;
        let Self { positionals, occurrences, standalone, .. } = self;
        Ok(Invocation::Command(Args {
            command,
            standalone: standalone.is_some(),
            positionals,
            occurrences,
        }))
    }

    fn validate_arguments(&self, command: &Command) -> Result<()> {
        // A flag before the subcommand was only checked against the whole group.
        if let Some((flag, _)) =
            self.occurrences.iter().find(|(flag, _)| flag.commands & command.id == 0)
        {
            return Err(self.unknown_flag_error(flag.name));
        }
        let usage = command.format_usage();
        let required_usage = usage.trim_suffix(" [NAME...]");
        let expected_count = required_usage.matches(' ').count();
        if required_usage != usage && self.positionals.len() >= expected_count {
            return Ok(());
        }
        if command.argument.ends_with("...") && self.positionals.len() >= expected_count {
            return Ok(());
        }
        if let Some(extra_argument) = self.positionals.get(expected_count) {
            let error = self.usage_error(format!("unexpected argument {extra_argument:?}"), None);
            let input_hint =
                "to pass it to the flow, write --set KEY=TEXT; quote text that has spaces";
            return Err(if command.id == RUN { error.with_hint(input_hint) } else { error });
        }
        if self.positionals.len() == expected_count {
            return Ok(());
        }
        let message = format!(
            "{} needs its {}",
            self.format_command_name(),
            command.argument.trim_suffix(" [NAME...]")
        );
        let optional_flag = self
            .occurrences
            .iter()
            .find(|(flag, _)| matches!(flag.value_kind, ValueKind::Optional(_)));
        Err(match optional_flag {
            Some((flag, Some(value))) => Error::with_kind(ErrorKind::Usage, message).with_hint(
                format!("{} consumed {value:?} as its value; put the flag last", flag.name),
            ),
            _ => self.usage_error(message, None),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_line(line: &str) -> Args {
        match parse_arguments(line.split(' ').map(String::from).collect(), None).unwrap() {
            Invocation::Command(args) => args,
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn flags_are_accepted_at_any_position_and_the_last_value_wins() {
        let args =
            parse_line("--verbose run --input=a=b x.heddle --mount a --input - --mount=b -qi");
        assert_eq!((args.get_operand(), args.get_value("--input")), ("x.heddle", Some("-")));
        assert_eq!(args.get_values("--mount").collect::<Vec<_>>(), ["a", "b"]);
        assert!(args.is_verbose() && args.has_flag("--quiet") && args.has_flag("--interactive"));
    }

    #[test]
    fn two_dashes_end_the_flags() {
        assert_eq!(parse_line("run -- --safe").get_operand(), "--safe");
    }

    #[test]
    fn a_short_flag_accepts_an_attached_value() {
        for line in ["bundle f -o out", "bundle f -oout", "bundle f -o=out"] {
            assert_eq!(parse_line(line).get_value("--output"), Some("out"));
        }
    }

    #[test]
    fn a_session_id_is_optional_for_run_and_absent_for_bundle() {
        assert_eq!(parse_line("run f --session a").get_value("--session"), Some("a"));
        assert_eq!(parse_line("run f --session a --session -q").get_value("--session"), None);
        assert!(!parse_line("run f --session a --no-session").has_flag("--session"));
        assert_eq!(parse_line("bundle --session f").get_operand(), "f");
    }

    #[test]
    fn a_flag_may_precede_the_subcommand() {
        let args = parse_line("sessions --session-dir d rm a");
        assert_eq!(
            (args.command.name, args.get_positional(0), args.get_operand()),
            ("sessions rm", Some("rm"), "a")
        );
    }
}
