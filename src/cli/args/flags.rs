//! The flag table, which drives parsing, help, the man page and completions.

use super::commands::*;
use ValueKind::*;

/// The kind of a flag's value, with its name in help. Only completions distinguish most kinds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueKind {
    Nothing,
    Text(&'static str),
    File(&'static str),
    Dir(&'static str),
    Choice(&'static str, &'static [&'static str]),
    /// The next argument, unless it starts with a dash.
    Optional(&'static str),
}

#[derive(Debug)]
pub struct Flag {
    pub name: &'static str,
    pub short: Option<char>,
    pub value_kind: ValueKind,
    pub commands: CommandSet,
    pub repeats: bool,
    pub help: &'static str,
}

impl Flag {
    const fn with_short_name(self, letter: char) -> Self {
        Self { short: Some(letter), ..self }
    }

    const fn allow_repeats(self) -> Self {
        Self { repeats: true, ..self }
    }

    /// Returns the name of the value, or `None` if the flag has none.
    pub fn get_value_name(&self) -> Option<&'static str> {
        match self.value_kind {
            Nothing => None,
            Text(value) | File(value) | Dir(value) | Choice(value, _) | Optional(value) => {
                Some(value)
            }
        }
    }

    /// Returns the synopsis, such as `-o, --output FILE`.
    pub fn format_usage(&self) -> String {
        let short = self.short.map_or_default(|letter| format!("-{letter}, "));
        match (self.value_kind, self.get_value_name()) {
            (Optional(value), _) => format!("{short}{} [{value}]", self.name),
            (_, Some(value)) => format!("{short}{} {value}", self.name),
            (_, None) => format!("{short}{}", self.name),
        }
    }
}

const fn define_flag(
    name: &'static str,
    value_kind: ValueKind,
    commands: CommandSet,
    help: &'static str,
) -> Flag {
    Flag { name, short: None, value_kind, commands, repeats: false, help }
}

/// Returns the flags that any command in `set` accepts.
pub fn list_flags(set: CommandSet) -> impl Iterator<Item = &'static Flag> {
    GROUPS.iter().flat_map(|(_, flags)| *flags).filter(move |flag| flag.commands & set != 0)
}

/// The commands that execute runs.
const EXECUTE: CommandSet = RUN | SERVE | TEST;
/// The commands that validate a flow with its tools and plugins.
const CHECK: CommandSet = EXECUTE | BUNDLE | VALIDATE;
/// The commands that open a bundle.
const OPEN: CommandSet = EXECUTE | VALIDATE | DOCTOR | INSPECT | INIT | PULL;

/// Every flag, under its heading in help.
#[rustfmt::skip]
pub static GROUPS: &[(&str, &[Flag])] = &[
    ("Input", &[
        define_flag("--input", Text("JSON"), RUN | BUNDLE,
            "The initial state: an object, @FILE (JSON or YAML), or - for stdin"),
        define_flag("--set", Text("KEY=TEXT"), RUN,
            "Set one key of the input; KEY=@FILE and KEY=- read a file and stdin").allow_repeats(),
        define_flag("--input-lines", File("FILE"), RUN,
            "Run once for each JSON line of FILE (- for stdin), and print a line for each"),
    ]),
    ("Output", &[
        define_flag("--output", File("FILE"), BUNDLE | PULL,
            "The output file (default: NAME.heddle)").with_short_name('o'),
        define_flag("--standalone", Nothing, BUNDLE,
            "Write one executable that contains both heddle and the bundle"),
        define_flag("--print", Text("KEY"), RUN, "Print one key of the final state, a string unquoted"),
        define_flag("--quiet", Nothing, RUN, "Show no progress; warnings and errors remain").with_short_name('q'),
        define_flag("--protocol", Text("NAME"), RUN,
            "Print events as JSON lines, through the encoder heddle or a plugin's"),
        define_flag("--log", File("FILE"), EXECUTE, "Append events, with times and token usage, to FILE"),
        define_flag("--strict", Nothing, RUN,
            "Exit 3 after any failed tool call or warning"),
        define_flag("--graph", Nothing, VALIDATE, "Print the flow as a Mermaid chart"),
        define_flag("--json", Nothing, TEST | DOCTOR | INSPECT | SESSIONS_SHOW | CACHE_LS, "Print JSON instead of text"),
        define_flag("--limit", Text("N"), SESSIONS_LS, "List at most N sessions"),
    ]),
    ("Tools, plugins and files", &[
        define_flag("--tools-dir", Dir("DIR"), CHECK | DOCTOR, "The directory of tool executables"),
        define_flag("--services", Text("JSON"), CHECK | DOCTOR,
            "Servers to start for service:// URLs: a list, or @FILE"),
        define_flag("--plugin", File("PATH"), CHECK, "Load a plugin by its .json manifest").allow_repeats(),
        define_flag("--plugin-config", Text("TYPE=JSON"), CHECK,
            "The settings of a middleware; TYPE=@FILE reads them from a file").allow_repeats(),
        define_flag("--discover-tools", Nothing, CHECK, "Let plugins start in order to list their tools"),
        define_flag("--start-servers", Nothing, EXECUTE, "Let a flow file start the MCP servers it names"),
        define_flag("--mount", File("SRC[:DEST][:ro|:rw]"), CHECK,
            "Put a file or directory in every workspace; rw writes changes back").allow_repeats(),
        define_flag("--exclude", Text("PATTERN"), CHECK,
            "Omit matching paths from mounts and bundles (gitignore syntax)").allow_repeats(),
        define_flag("--include", File("PATH"), BUNDLE,
            "Pack PATH although it is excluded or looks like a credential").allow_repeats(),
        define_flag("--workspace", Dir("DIR"), RUN, "Keep each node's workspace under DIR"),
        define_flag("--no-mount-tools", Nothing, EXECUTE, "Omit the tools from the workspace's PATH"),
    ]),
    ("Source", &[
        define_flag("--from", File("SOURCE"), INIT, "Create the project from a bundle or a library entry"),
        define_flag("--gguf", File("FILE"), INIT, "Create a project that carries this model and its server"),
        define_flag("--llama-server", File("PATH"), INIT, "The llama.cpp server to pack with --gguf"),
        define_flag("--format", Choice("NAME", &["json", "yaml"]), EXECUTE | VALIDATE,
            "Read the spec as json or yaml, whatever its extension"),
        define_flag("--components", File("FILE"), CHECK,
            "Supply components that the spec references but does not define").allow_repeats(),
        define_flag("--sha256", Text("HEX"), OPEN | PUSH, "Refuse SOURCE unless it has this digest"),
        define_flag("--signers", File("FILE"), OPEN | PUSH,
            "Refuse SOURCE unless a key in this allowed-signers file signed it"),
        define_flag("--plain-http", Nothing, OPEN | PUSH, "Use http for a registry that is not on loopback"),
        define_flag("--offline", Nothing, OPEN, "Take a downloaded SOURCE from the cache, with no request"),
        define_flag("--no-cache", Nothing, OPEN, "Neither read nor write the cache of bundles"),
        define_flag("--key", File("FILE"), SIGN, "The private key, or a public key that ssh-agent holds"),
    ]),
    ("Models", &[
        define_flag("--model", Text("ID"), EXECUTE | VALIDATE | DOCTOR, "Use this model in every model call"),
        define_flag("--model-url", Text("URL"), EXECUTE | VALIDATE | DOCTOR,
            "Send every model call to this server, whose URL includes /v1"),
        define_flag("--model-api", Choice("API", &["chat", "responses", "anthropic"]), EXECUTE | DOCTOR,
            "The API of --model-url: chat (default), responses or anthropic"),
        define_flag("--attach", File("FILE"), RUN, "Give an image or PDF to every agent and LlmNode").allow_repeats(),
        define_flag("--no-stream", Nothing, EXECUTE, "Request complete model responses instead of streams"),
        define_flag("--retries", Text("N"), EXECUTE, "Retries of a failed model call (default: 2)"),
        define_flag("--record", File("FILE"), RUN, "Write each model call and its reply to FILE"),
        define_flag("--replay", File("FILE"), RUN, "Answer model calls from a recording, with no model"),
    ]),
    ("Requirements", &[
        define_flag("--requires", Text("JSON"), BUNDLE | DOCTOR,
            "The requirements: a list, or @FILE"),
        define_flag("--probe", Nothing, DOCTOR, "Also send each model a one-token request"),
        define_flag("--no-preflight", Nothing, EXECUTE, "Do not check requirements"),
        define_flag("--no-ask-env", Nothing, EXECUTE, "Never prompt for a missing environment variable"),
    ]),
    ("Sessions and questions", &[
        define_flag("--interactive", Nothing, RUN, "Chat: run once for each input line").with_short_name('i'),
        define_flag("--interactive", Nothing, BUNDLE, "Have the bundle open a chat at a terminal"),
        define_flag("--session", Optional("ID"), RUN, "Store the run in this session, or in a new one"),
        define_flag("--session", Nothing, BUNDLE, "Have each run of the bundle open a new session"),
        define_flag("--no-session", Nothing, RUN, "Store no session, even if the bundle requests one"),
        define_flag("--session-dir", Dir("DIR"), RUN | SERVE | SESSIONS,
            "The session directory (default: ~/.heddle/sessions)"),
        define_flag("--durable", Nothing, RUN | SERVE, "Save the run's position in the session after each node"),
        define_flag("--resume", Nothing, RUN, "Continue the session's unfinished run"),
        define_flag("--answer", Text("JSON"), RUN, "With --resume, the answer to the run's pending question"),
        define_flag("--reply", Text("TEXT"), RUN, "Answer the flow's next question in advance").allow_repeats(),
        define_flag("--approve", Text("TOOL"), RUN | SERVE, "Approve every call of TOOL in advance").allow_repeats(),
        define_flag("--checkpoint", Nothing, SESSIONS_RM, "Delete only the unfinished run; keep the turns"),
    ]),
    ("Tests", &[
        define_flag("--tests", Dir("DIR"), TEST | BUNDLE, "The directory of test cases"),
        define_flag("--live", Nothing, TEST, "Call the model instead of replaying the recordings"),
        define_flag("--repeat", Text("N"), TEST, "Run each case N times; report pass rates, tokens and latency"),
        define_flag("--update", Nothing, TEST, "Call the model, and replace a project's recordings"),
        define_flag("--junit", File("FILE"), TEST, "Also write the results to FILE as JUnit XML"),
    ]),
    ("Sandbox", &[
        define_flag("--safe", Nothing, EXECUTE | DOCTOR, "Confine tools, plugins and MCP servers"),
        define_flag("--sandbox", Choice("BACKEND", &["auto", "native", "landlock", "bubblewrap", "seatbelt"]),
            EXECUTE, "With --safe: auto (default), native, landlock, bubblewrap or seatbelt"),
        define_flag("--allow-read", File("PATH"), EXECUTE | DOCTOR, "With --safe, let tools read PATH").allow_repeats(),
        define_flag("--allow-write", File("PATH"), EXECUTE, "With --safe, let tools write PATH").allow_repeats(),
        define_flag("--allow-env", Text("NAME"), EXECUTE | DOCTOR, "With --safe, pass this environment variable to tools").allow_repeats(),
        define_flag("--deny-net", Nothing, EXECUTE, "With --safe, deny tools network access"),
    ]),
    ("Server", &[
        define_flag("--listen", Text("HOST:PORT"), SERVE,
            "The address to listen on; port 0 picks one (default: 127.0.0.1:4319)"),
        define_flag("--stdio", Nothing, SERVE, "Serve MCP on stdin and stdout instead of HTTP"),
        define_flag("--allow-origin", Text("ORIGIN"), SERVE,
            "Accept requests from web pages of this origin").allow_repeats(),
        define_flag("--max-runs", Text("N"), SERVE, "Concurrent runs; more get 429 (default: 256)"),
        define_flag("--max-body-bytes", Text("SIZE"), SERVE, "Size of a request body (default: 16M)"),
        define_flag("--drain-timeout", Text("SECONDS"), SERVE,
            "How long runs can continue after SIGTERM, or unlimited (default: 30)"),
    ]),
    ("Limits", &[
        define_flag("--timeout", Text("SECONDS"), EXECUTE | BUNDLE, "Timeout of the download and the run (default: unlimited)"),
        define_flag("--tool-timeout", Text("SECONDS"), EXECUTE | BUNDLE,
            "Timeout of one tool call, or unlimited (default: 30)"),
        define_flag("--plugin-timeout", Text("SECONDS"), EXECUTE,
            "Idle timeout of a plugin call, or unlimited (default: 30)"),
        define_flag("--max-tool-rounds", Text("N"), EXECUTE | BUNDLE,
            "Model calls per execution of an agent, or unlimited (default: 10)"),
        define_flag("--max-tool-result", Text("SIZE"), EXECUTE,
            "Bytes of a tool result that a model receives, or unlimited (default: 64K)"),
        define_flag("--max-iterations", Text("N"), EXECUTE | BUNDLE,
            "Nodes per execution of a flow, or unlimited (default: 50, or 5 a node if more)"),
        define_flag("--token-budget", Text("N"), EXECUTE | BUNDLE,
            "Model tokens, input plus output, per run (default: unlimited)"),
        define_flag("--max-parallel", Text("N"), EXECUTE, "Concurrent branches or input lines (default: 16)"),
        define_flag("--max-node-attempts", Text("N"), EXECUTE,
            "Attempts per node when middleware retries (default: 3)"),
        define_flag("--max-unpack-bytes", Text("SIZE"), OPEN | BUNDLE | PUSH,
            "Bytes of files in a bundle (default: 256M, or 20 times its size up to 64G)"),
        define_flag("--mount-max-bytes", Text("SIZE"), EXECUTE,
            "Bytes in one mount; takes K, M or G (default: 16G)"),
        define_flag("--mount-max-entries", Text("N"), EXECUTE,
            "Entries in one mount (default: 1000000)"),
    ]),
    ("General", &[
        define_flag("--verbose", Nothing, ALL, "Show more progress on stderr"),
        define_flag("--trace", Nothing, ALL, "The same as --verbose"),
        define_flag("--help", Nothing, ALL, "Show help").with_short_name('h'),
        define_flag("--version", Nothing, ALL, "Show the version").with_short_name('V'),
    ]),
];

/// Returns the flag for the name of a `Setting` variant: `MaxParallel` gives `--max-parallel`.
pub fn format_setting(variant_name: &str) -> String {
    variant_name.chars().fold("-".into(), |mut flag, character| {
        if character.is_ascii_uppercase() {
            flag.push('-');
        }
        flag.push(character.to_ascii_lowercase());
        flag
    })
}

/// Like [`format_setting`], but names the settings that a server's caller controls by their
/// fields in a request.
pub fn format_server_setting(variant_name: &str) -> String {
    match variant_name {
        "Answer" | "Resume" | "Session" => format!("\"{}\"", variant_name.to_ascii_lowercase()),
        "Input" | "Set" => "\"inputs\"".into(),
        _ => format_setting(variant_name),
    }
}
