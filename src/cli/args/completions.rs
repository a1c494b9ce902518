//! `heddle completions`: scripts for bash, zsh and fish, from the tables of commands and flags.

use super::Args;
use super::commands::{self, ALL, Command, CommandSet, SHELLS};
use super::flags::{self, Flag, ValueKind};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::text;
use crate::cli::terminal;

pub fn run(args: &Args) -> Result<u8> {
    let script = match args.get_operand() {
        "bash" => generate_bash_script(),
        "zsh" => generate_zsh_script(),
        "fish" => generate_fish_script(),
        other => {
            let message =
                format!("SHELL must be one of {}, not {other:?}", text::format_quoted_list(SHELLS));
            return Err(Error::with_kind(ErrorKind::Usage, message));
        }
    };
    terminal::print_stdout(&script).map(|()| 0)
}

/// Returns the first word of each command, with a summary.
fn list_command_groups() -> Vec<(&'static str, &'static str)> {
    let summary = |command: &Command| match command.get_subcommand_name() {
        Some(_) => "List, print or delete stored sessions",
        None => command.summary,
    };
    let mut groups: Vec<_> =
        commands::list_commands(ALL).map(|c| (c.get_group_name(), summary(c))).collect();
    groups.dedup();
    groups
}

/// How the argument after a command's first word is completed.
enum OperandCompletion {
    OneOf(String),
    File,
    Nothing,
}

fn get_operand_completion(set: CommandSet) -> OperandCompletion {
    let build_word_list = |words: Vec<&str>| OperandCompletion::OneOf(words.join(" "));
    match set {
        commands::HELP => {
            build_word_list(list_command_groups().iter().map(|(name, _)| *name).collect())
        }
        commands::COMPLETIONS => build_word_list(SHELLS.into()),
        commands::SESSIONS => build_word_list(
            commands::list_commands(set).filter_map(Command::get_subcommand_name).collect(),
        ),
        commands::LIBRARY | commands::MAN => OperandCompletion::Nothing,
        _ => OperandCompletion::File,
    }
}

fn list_flag_names(flag: &Flag) -> Vec<String> {
    flag.short.iter().map(|letter| format!("-{letter}")).chain([flag.name.into()]).collect()
}

/// Quotes `text` as one word, for all three shells.
fn quote_word(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// Returns the bash script. If it yields no candidates, `-o default` completes file names.
fn generate_bash_script() -> String {
    let mut values = String::new();
    for flag in flags::list_flags(ALL) {
        let action = match flag.value_kind {
            ValueKind::Nothing | ValueKind::Optional(_) => continue,
            ValueKind::Choice(_, words) => format!("words='{}'", words.join(" ")),
            ValueKind::Text(_) | ValueKind::File(_) | ValueKind::Dir(_) => "return".into(),
        };
        values += &format!("    {}) {action} ;;\n", list_flag_names(flag).join("|"));
    }
    let names = |set| flags::list_flags(set).map(|flag| flag.name).collect::<Vec<_>>().join(" ");
    let mut arms = String::new();
    for (name, _) in list_command_groups() {
        let set = commands::find_commands(name);
        let words = if let OperandCompletion::OneOf(words) = get_operand_completion(set) {
            words
        } else {
            String::new()
        };
        arms += &format!("    {name}) words='{words}' flags='{}' ;;\n", names(set));
    }
    let all: Vec<_> = list_command_groups().iter().map(|(name, _)| *name).collect();
    format!(
        r#"_heddle() {{
  local current=$2 previous=$3 command= word words flags
  [[ $previous == = ]] && previous=${{COMP_WORDS[COMP_CWORD - 2]}}
  for word in "${{COMP_WORDS[@]:1:COMP_CWORD-1}}"; do
    [[ $word == -* ]] || {{ command=$word; break; }}
  done
  case $command in
{arms}    *) words='{}' flags='{}' ;;
  esac
  [[ $current == -* ]] && words=$flags
  case $previous in
{values}  esac
  COMPREPLY=($(compgen -W "$words" -- "$current"))
}}
complete -o default -F _heddle heddle
"#,
        all.join(" "),
        names(commands::HELP),
    )
}

fn generate_zsh_script() -> String {
    let specs = |set| flags::list_flags(set).flat_map(format_zsh_specs).collect::<String>();
    let mut arms = String::new();
    for (name, _) in list_command_groups() {
        let set = commands::find_commands(name);
        let argument = match get_operand_completion(set) {
            OperandCompletion::OneOf(words) => format!(" '1:word:({words})' '*: :()'"),
            OperandCompletion::File => " '1:file:_files'".into(),
            OperandCompletion::Nothing => String::new(),
        };
        arms += &format!("  {name}) _arguments -s -S{argument}{} ;;\n", specs(set));
    }
    let describe = |(name, summary): &(&str, &str)| quote_word(&format!("{name}:{summary}"));
    format!(
        r#"#compdef heddle
local context state state_descr line
local -A opt_args
local -a names=({})
_arguments '1: :{{_describe command names}}' '*:: :->rest'{} && return
[[ $state == rest ]] || return
case $words[1] in
{arms}esac
"#,
        list_command_groups().iter().map(describe).collect::<Vec<_>>().join("\n  "),
        specs(commands::HELP),
    )
}

fn format_zsh_specs(flag: &Flag) -> Vec<String> {
    let name = flag.get_value_name().unwrap_or_default().replace(':', r"\:");
    let value = match flag.value_kind {
        ValueKind::Nothing => String::new(),
        ValueKind::Optional(_) => format!("::{name}: "),
        ValueKind::Text(_) => format!(":{name}: "),
        ValueKind::File(_) => format!(":{name}:_files"),
        ValueKind::Dir(_) => format!(":{name}:_files -/"),
        ValueKind::Choice(_, words) => format!(":{name}:({})", words.join(" ")),
    };
    let repeats = if flag.repeats { "*" } else { "" };
    let spec = |flag_name: &String| {
        let joined = if value.is_empty() { "" } else { "=" };
        let spec = format!("{repeats}{flag_name}{joined}[{}]{value}", flag.help);
        format!(" \\\n    {}", quote_word(&spec))
    };
    list_flag_names(flag).iter().map(spec).collect()
}

fn generate_fish_script() -> String {
    let mut script = String::from(
        "function __heddle_is
    set -l words (string match -v -- '-*' (commandline -opc))
    test \"$words[2]\" = \"$argv[1]\"
end
complete -c heddle -f\n",
    );
    let general = flags::list_flags(commands::HELP).map(format_fish_flag);
    script.extend(general.map(|flag| format!("complete -c heddle -n __heddle_is {flag}\n")));
    for (name, summary) in list_command_groups() {
        let set = commands::find_commands(name);
        let start = format!("complete -c heddle -n '__heddle_is {name}'");
        script +=
            &format!("complete -c heddle -n __heddle_is -a {name} -d {}\n", quote_word(summary));
        match get_operand_completion(set) {
            OperandCompletion::OneOf(words) => script += &format!("{start} -a '{words}'\n"),
            OperandCompletion::File => script += &format!("{start} -F\n"),
            OperandCompletion::Nothing => {}
        }
        script.extend(
            flags::list_flags(set).map(|flag| format!("{start} {}\n", format_fish_flag(flag))),
        );
    }
    script
}

fn format_fish_flag(flag: &Flag) -> String {
    let short = flag.short.map_or_default(|letter| format!("-s {letter} "));
    let value = match flag.value_kind {
        ValueKind::Nothing | ValueKind::Optional(_) => String::new(),
        ValueKind::Text(_) => " -x".into(),
        ValueKind::File(_) => " -r -F".into(),
        ValueKind::Dir(_) => " -x -a '(__fish_complete_directories)'".into(),
        ValueKind::Choice(_, words) => format!(" -x -a '{}'", words.join(" ")),
    };
    format!("{short}-l {}{value} -d {}", &flag.name[2..], quote_word(flag.help))
}
