//! Generates help from the command and flag tables.

use super::commands::{self, ALL, Command, CommandSet};
use super::flags::{Flag, GROUPS};

pub const ABOUT: &str = "pack an AI agent into one file, and check and run such bundles";
const WIDTH: usize = 80;

/// Returns the help that lists every command.
pub fn format_overview() -> String {
    let mut help = format!("heddle: {ABOUT}\n\nUsage: heddle COMMAND [FLAGS]\n\nCommands:\n");
    for command in commands::list_commands(ALL) {
        help += &format_entry(&command.format_usage(), command.summary, 22);
    }
    help += "\nGeneral:\n";
    help.extend(
        super::flags::list_flags(ALL)
            .filter(|flag| flag.commands == ALL)
            .map(|flag| format_flag_row(flag, 22)),
    );
    help + "\nExamples:
  heddle init my-agent
  heddle bundle my-agent -o agent.heddle
  heddle run agent.heddle --set query=hello

heddle help COMMAND lists the flags of a command.\n"
}

/// Returns the help for `set`, which is one command or a group of subcommands.
pub fn format_command_help(set: CommandSet) -> String {
    if set == ALL {
        return format_overview();
    }
    let mut help = String::new();
    for command in commands::list_commands(set) {
        help += &format!("Usage: heddle {} [FLAGS]\n", command.format_usage());
        help += &format_entry("", &format_description(command), 2);
        help += "\n";
    }
    help += &format_flag_groups(set);
    help += "Examples:\n";
    let examples = commands::list_commands(set).flat_map(|command| command.examples);
    help.extend(examples.map(|example| format!("  {example}\n")));
    help
}

/// Returns the help of the standalone executable `name`, for `run` or `serve` as `set` selects.
pub fn format_standalone_help(name: &str, set: CommandSet) -> String {
    format!(
        "Usage: {name} [FLAGS]\n  Run the agent that this executable contains.\n\
         Usage: {name} --serve [FLAGS]\n  Serve it over HTTP. Add --help for these flags.\n\n{}",
        format_flag_groups(set).trim()
    )
}

pub fn format_description(command: &Command) -> String {
    format!("{}. {}", command.summary, command.details).trim_end().into()
}

/// Returns the description of `flag`, noting whether it is repeatable.
pub fn format_flag_help(flag: &Flag) -> String {
    format!("{}{}", flag.help, if flag.repeats { " (repeatable)" } else { "" })
}

fn format_flag_groups(set: CommandSet) -> String {
    let mut help = String::new();
    for (heading, flags) in GROUPS {
        let accepted_flags = flags.iter().filter(|flag| flag.commands & set != 0);
        let rows: String = accepted_flags.map(|flag| format_flag_row(flag, 29)).collect();
        if !rows.is_empty() {
            help += &format!("{heading}:\n{rows}\n");
        }
    }
    help
}

fn format_flag_row(flag: &Flag, column: usize) -> String {
    format_entry(&flag.format_usage(), &format_flag_help(flag), column)
}

/// Returns the indented `term`, followed by `text` wrapped in a column that starts at `column`.
fn format_entry(term: &str, text: &str, column: usize) -> String {
    let mut lines = String::new();
    let mut line = format!("  {term}");
    let mut is_line_full = !term.is_empty() && line.len() + 2 > column;
    for word in text.split(' ') {
        is_line_full |= line.len() + 1 + word.len() > WIDTH;
        if std::mem::take(&mut is_line_full) {
            lines += &(std::mem::take(&mut line) + "\n");
        }
        line = format!("{:1$} {word}", line.trim_end(), column - 1);
    }
    lines + &line + "\n"
}
