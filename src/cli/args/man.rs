//! `heddle man`: the man page, from the tables of commands and flags.

use super::commands::{self, ALL};
use super::flags::GROUPS;
use super::help;
use crate::cli::VERSION;

/// The environment variables that heddle reads.
#[rustfmt::skip]
pub const VARIABLES: &[(&str, &str)] = &[
    ("HEDDLE_MODEL", "The default of --model."),
    ("HEDDLE_MODEL_URL", "The default of --model-url."),
    ("HEDDLE_MODEL_API", "The default of --model-api."),
    ("HEDDLE_MODEL_KEY", "The key for that server; it is sent nowhere else."),
    ("OPENAI_API_KEY", "The key of an OpenAiConfig that names none."),
    ("OPENAI_BASE_URL", "The server of an OpenAiConfig."),
    ("ANTHROPIC_API_KEY", "The key of an LlmConfig with the provider anthropic that names none."),
    ("ANTHROPIC_BASE_URL", "The server of such an LlmConfig."),
    ("DOCKER_CONFIG", "The directory whose config.json has registry credentials (default: ~/.docker)."),
    ("GEMINI_API_KEY", "The key of a GeminiConfig that names none."),
    ("HEDDLE_LIBRARY", "A directory or URL of bundles that run by name, instead of the built-in ones."),
    ("HEDDLE_FETCH_TIMEOUT", "The idle timeout of a download, in seconds (default: 30)."),
    ("HEDDLE_SIGNERS", "The default of --signers."),
    ("HEDDLE_CACHE_DIR", "The cache directory (default: heddle in XDG_CACHE_HOME or ~/.cache)."),
    ("HEDDLE_CACHE_MAX_BYTES", "The size beyond which cached items are evicted (default: 20G)."),
    ("HEDDLE_SESSION_DIR", "The default of --session-dir."),
    ("HEDDLE_AUTH_TOKEN", "The bearer token that callers of heddle serve must send."),
    ("TMPDIR", "The directory for unpacked bundles and workspaces. It must not be mounted noexec."),
    ("CURL_CA_BUNDLE", "The certificates that https trusts. Proxy variables also work as in curl."),
    ("NO_COLOR", "Disables color."),
];

const EXIT_STATUSES: &[(&str, &str)] = &[
    ("0", "The result is complete."),
    ("1", "Refused or failed, or a requirement is unmet."),
    ("2", "The command line is malformed."),
    ("3", "Tool calls failed and none succeeded; with --strict, any failed call or warning."),
    ("4", "The run is suspended in a session."),
    ("128+N", "Signal N arrived; 141 means that stdout was closed."),
];

pub fn format_man_page() -> String {
    let mut page = format!(".TH HEDDLE 1 \"\" \"heddle {VERSION}\"\n.nh\n.ad l\n");
    page += &format!(".SH NAME\nheddle \\- {}\n", help::ABOUT);
    page += ".SH SYNOPSIS\n.B heddle\n.I COMMAND\n.RI [ FLAGS ]\n.SH COMMANDS\n";
    for command in commands::list_commands(ALL) {
        page += &format_entry(&command.format_usage(), &help::format_description(command));
    }
    page += ".SH OPTIONS\n";
    page += &escape_roff_line(
        "Flags go before or after the argument, as --flag VALUE or --flag=VALUE.",
    );
    page += &escape_roff_line("If a flag is not repeatable, its last value is used.");
    for (heading, flags) in GROUPS {
        page += &format!(".SS {heading}\n");
        for flag in *flags {
            let text = format!(
                "{}.\nFor {}.",
                help::format_flag_help(flag),
                commands::format_command_names(flag.commands)
            );
            page += &format_entry(&flag.format_usage(), &text);
        }
    }
    for (heading, table) in [("ENVIRONMENT", VARIABLES), ("EXIT STATUS", EXIT_STATUSES)] {
        page += &format!(".SH {heading}\n");
        page.extend(table.iter().map(|(term, text)| format_entry(term, text)));
    }
    page += ".SH EXAMPLES\n.nf\n";
    page.extend(
        commands::list_commands(ALL)
            .flat_map(|command| command.examples)
            .map(|line| escape_roff_line(line)),
    );
    page + ".fi\n"
}

fn format_entry(term: &str, text: &str) -> String {
    format!(".TP\n.B {}{}", escape_roff_line(term), escape_roff_line(text))
}

/// Returns `text` as a roff line that renders literally, so it can be pasted into a shell.
fn escape_roff_line(text: &str) -> String {
    text.replace('-', "\\-").replace('\'', "\\(aq").replace('~', "\\(ti") + "\n"
}
