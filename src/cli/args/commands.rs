//! The command table, which drives parsing, help, the man page and completions.

/// A set of commands, one bit each.
pub type CommandSet = u32;

pub const RUN: CommandSet = 1;
pub const BUNDLE: CommandSet = 1 << 1;
pub const VALIDATE: CommandSet = 1 << 2;
pub const DOCTOR: CommandSet = 1 << 3;
pub const INSPECT: CommandSet = 1 << 4;
pub const LIBRARY: CommandSet = 1 << 5;
pub const INIT: CommandSet = 1 << 6;
pub const SESSIONS_LS: CommandSet = 1 << 7;
pub const SESSIONS_SHOW: CommandSet = 1 << 8;
pub const SESSIONS_RM: CommandSet = 1 << 9;
pub const SIGN: CommandSet = 1 << 10;
pub const COMPLETIONS: CommandSet = 1 << 11;
pub const MAN: CommandSet = 1 << 12;
pub const HELP: CommandSet = 1 << 13;
pub const CACHE_LS: CommandSet = 1 << 20;
pub const CACHE_CLEAN: CommandSet = 1 << 21;
pub const SERVE: CommandSet = 1 << 14;
pub const PUSH: CommandSet = 1 << 24;
pub const PULL: CommandSet = 1 << 25;
pub const TEST: CommandSet = 1 << 15;
pub const SESSIONS: CommandSet = SESSIONS_LS | SESSIONS_SHOW | SESSIONS_RM;
pub const ALL: CommandSet = CommandSet::MAX;

#[derive(Debug)]
pub struct Command {
    pub id: CommandSet,
    /// One word, or two for a subcommand.
    pub name: &'static str,
    /// The name of the operand, in brackets if it is optional, and ending in `...` if it repeats.
    pub argument: &'static str,
    pub summary: &'static str,
    pub details: &'static str,
    pub examples: &'static [&'static str],
}

impl Command {
    /// Returns the first word of the name.
    pub fn get_group_name(&self) -> &'static str {
        self.name.split_once(' ').map_or(self.name, |(family, _)| family)
    }

    /// Returns the second word of the name of a subcommand.
    pub fn get_subcommand_name(&self) -> Option<&'static str> {
        self.name.split_once(' ').map(|(_, subcommand)| subcommand)
    }

    pub fn format_usage(&self) -> String {
        format!("{} {}", self.name, self.argument).trim_end().into()
    }
}

/// Returns the commands in `set`.
pub fn list_commands(set: CommandSet) -> impl Iterator<Item = &'static Command> {
    COMMANDS.iter().filter(move |command| command.id & set != 0)
}

/// Returns the commands whose first word is `word`, or the empty set.
pub fn find_commands(word: &str) -> CommandSet {
    list_commands(ALL)
        .filter(|command| command.get_group_name() == word)
        .fold(0, |set, command| set | command.id)
}

/// Returns the names of the commands in `set`, separated by commas.
pub fn format_command_names(set: CommandSet) -> String {
    if set == ALL {
        return "every command".into();
    }
    list_commands(set).map(|command| command.name).collect::<Vec<_>>().join(", ")
}

pub const SHELLS: [&str; 3] = ["bash", "zsh", "fish"];

pub static COMMANDS: &[Command] = &[
    Command {
        id: RUN,
        name: "run",
        argument: "SOURCE",
        summary: "Run a bundle, a project or a flow file",
        details: "SOURCE is a .heddle bundle, a project directory, a JSON or YAML flow file, the \
            http or https URL of a bundle, or the name of a library entry. Flags override the \
            bundle's settings. The final state goes to stdout as JSON, and progress to stderr.",
        examples: &[
            r#"heddle run agent.heddle --input '{"query": "hello"}'"#,
            "heddle run flow.yaml --tools-dir tools --model-url http://localhost:8080",
            "cat talk.txt | heddle run notes.heddle --set transcript=- --print notes -q",
            "heddle run agent.heddle --safe --deny-net --mount work:rw",
            "heddle run agent.heddle -i --session monday",
        ],
    },
    Command {
        id: SERVE,
        name: "serve",
        argument: "SOURCE...",
        summary: "Serve bundles over HTTP, as OpenAI models and as MCP tools",
        details: "Each SOURCE is as for run, and is opened and checked once. Callers send the \
            bearer token HEDDLE_AUTH_TOKEN, or a random one that is printed at start. SIGHUP \
            reloads the sources, and SIGTERM drains the server.",
        examples: &[
            "heddle serve agent.heddle --safe",
            "heddle serve a.heddle b.heddle --listen 0.0.0.0:4319 --log runs.jsonl",
        ],
    },
    Command {
        id: BUNDLE,
        name: "bundle",
        argument: "FLOW",
        summary: "Pack a flow, its tools, plugins and files into one bundle",
        details: "FLOW is a JSON or YAML flow file, or a project directory. It is validated \
            first, so a bundle that packs also runs. Inputs and limits are recorded as the bundle's \
            defaults. Equal inputs give equal bytes.",
        examples: &[
            "heddle bundle flow.yaml --tools-dir tools --mount skills -o agent.heddle",
            r#"heddle bundle flow.yaml --requires '[{"binary": "git"}]'"#,
            "heddle bundle my-project --standalone",
        ],
    },
    Command {
        id: VALIDATE,
        name: "validate",
        argument: "SOURCE",
        summary: "Validate a bundle or a flow without running it",
        details: "Checks the archive, the spec, its graph, the plugins and the tools that it \
            names. It needs no key and writes no file. SOURCE is as for run.",
        examples: &[
            "heddle validate flow.yaml --tools-dir tools",
            "heddle validate agent.heddle --graph",
        ],
    },
    Command {
        id: TEST,
        name: "test",
        argument: "SOURCE [NAME...]",
        summary: "Run the test cases of a bundle or a project",
        details: "Runs every case, or those named, in parallel and with real tools. Recordings \
            answer the model calls, and mounts are never written back. Exits 1 if a case fails \
            or there is none. SOURCE is as for run.",
        examples: &[
            "heddle test agent.heddle --safe",
            "heddle test my-project --update",
            "heddle test my-project order_status --live --repeat 10 --model gpt-5.4",
        ],
    },
    Command {
        id: DOCTOR,
        name: "doctor",
        argument: "SOURCE",
        summary: "Check a bundle's requirements on this machine",
        details: "Reports on each program, variable and file that SOURCE requires, and exits 1 if \
            one is missing. SOURCE is as for run.",
        examples: &[
            "heddle doctor agent.heddle",
            "heddle doctor agent.heddle --probe --model-url http://localhost:8080",
        ],
    },
    Command {
        id: INSPECT,
        name: "inspect",
        argument: "SOURCE",
        summary: "Describe a bundle without running it",
        details: "Shows a bundle's digest, files, tools, plugins, models, connections and \
            requirements. SOURCE is a bundle, its URL or the name of a library entry.",
        examples: &["heddle inspect agent.heddle", "heddle inspect agent.heddle --json"],
    },
    Command {
        id: LIBRARY,
        name: "library",
        argument: "",
        summary: "List the bundles that run by name",
        details: "Lists the entries built into heddle or, if HEDDLE_LIBRARY names a directory, the \
            .heddle files in it.",
        examples: &["heddle library", "HEDDLE_LIBRARY=/srv/bundles heddle library"],
    },
    Command {
        id: INIT,
        name: "init",
        argument: "DIR",
        summary: "Create a project",
        details: "Creates DIR with a flow, a tool and a bundle.json, which pack and run \
            unchanged. It never overwrites a file.",
        examples: &["heddle init my-agent", "heddle init my-agent --from agent.heddle"],
    },
    Command {
        id: SESSIONS_LS,
        name: "sessions ls",
        argument: "",
        summary: "List stored sessions, newest first",
        details: "",
        examples: &["heddle sessions ls --limit 10"],
    },
    Command {
        id: SESSIONS_SHOW,
        name: "sessions show",
        argument: "ID",
        summary: "Print a session",
        details: "",
        examples: &["heddle sessions show monday --json"],
    },
    Command {
        id: SESSIONS_RM,
        name: "sessions rm",
        argument: "ID",
        summary: "Delete a session",
        details: "",
        examples: &["heddle sessions rm monday --checkpoint"],
    },
    Command {
        id: CACHE_LS,
        name: "cache ls",
        argument: "",
        summary: "List cached bundles and downloads, most recently used first",
        details: "",
        examples: &["heddle cache ls"],
    },
    Command {
        id: CACHE_CLEAN,
        name: "cache clean",
        argument: "",
        summary: "Remove everything from the cache that is not in use",
        details: "",
        examples: &["heddle cache clean"],
    },
    Command {
        id: SIGN,
        name: "sign",
        argument: "BUNDLE",
        summary: "Sign a bundle with an SSH key",
        details: "Writes BUNDLE.sig through ssh-keygen. Recipients check it with --signers.",
        examples: &["heddle sign agent.heddle --key ~/.ssh/id_ed25519"],
    },
    Command {
        id: PUSH,
        name: "push",
        argument: "BUNDLE REFERENCE",
        summary: "Store a bundle in an OCI registry",
        details: "Uploads BUNDLE, and BUNDLE.sig if it exists, to oci://HOST/NAME:TAG, and prints the \
                  manifest's digest. Credentials come from Docker's config.json.",
        examples: &["heddle push agent.heddle oci://registry.example/team/agent:v1"],
    },
    Command {
        id: PULL,
        name: "pull",
        argument: "REFERENCE",
        summary: "Download a bundle from an OCI registry",
        details: "Writes the bundle at oci://HOST/NAME:TAG or oci://HOST/NAME@sha256:HEX, and its \
                  signature if it has one. Other commands take such a reference as their SOURCE.",
        examples: &["heddle pull oci://registry.example/team/agent:v1 -o agent.heddle"],
    },
    Command {
        id: COMPLETIONS,
        name: "completions",
        argument: "SHELL",
        summary: "Print completions for bash, zsh or fish",
        details: "",
        examples: &[
            "heddle completions bash > ~/.local/share/bash-completion/completions/heddle",
            r#"heddle completions zsh > "${fpath[1]}/_heddle""#,
            "heddle completions fish > ~/.config/fish/completions/heddle.fish",
        ],
    },
    Command {
        id: MAN,
        name: "man",
        argument: "",
        summary: "Print the man page",
        details: "",
        examples: &["heddle man > heddle.1 && man ./heddle.1"],
    },
    Command {
        id: HELP,
        name: "help",
        argument: "[COMMAND]",
        summary: "Show every command, or every flag of one",
        details: "",
        examples: &["heddle help run"],
    },
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_command_has_its_own_bit() {
        for command in COMMANDS {
            assert_eq!(list_commands(command.id).count(), 1, "{}", command.name);
        }
    }
}
