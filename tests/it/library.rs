//! The entries of `library/`, with their real tools and scripted replies.

mod coding;
mod csv;
mod documents;
mod logs;
mod skills;
mod speech;

use std::path::{Path, PathBuf};

use heddle::bundle::builtin;

use crate::support::*;

/// Each entry, and a substring of the final state of its replay.
const ENTRIES: [(&str, &str); 9] = [
    ("changelog-writer", "419e683 Rename --dir to --notebook"),
    ("coding-agent", "both tests pass"),
    ("csv-analyst", "| West | 3438.3 | 38.761499 |"),
    ("docs-qa", "> 1. Stop the checkout service."),
    ("issue-triage", r#""kind": "bug""#),
    ("local-notetaker", "## Action items"),
    ("log-digest", "Lines: 60. Errors: 13. Warnings: 9."),
    ("meeting-notes", "## Open questions"),
    ("skills", "with 2 occurrences"),
];

fn get_entry_directory(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("library").join(name)
}

fn prepend_to_path(binary_directory: &Path) -> String {
    format!("{}:{}", binary_directory.display(), std::env::var("PATH").unwrap())
}

fn entry_command(env: &TestEnvironment, name: &str) -> TestCommand {
    env.heddle_command("run").arg(get_entry_directory(name))
}

/// Returns the command that runs the entry `name` with `lines` as its recording.
fn scripted_entry_command(env: &TestEnvironment, name: &str, lines: &[Value]) -> TestCommand {
    env.write_file(
        "script.jsonl",
        lines.iter().map(|line| format!("{line}\n")).collect::<String>(),
    );
    entry_command(env, name).args("--replay script.jsonl")
}

fn build_text_reply(node: &str, text: impl ToString) -> Value {
    json!({"nodeName": node, "response": {"content": text.to_string()}})
}

fn build_tool_call_reply(node: &str, calls: &[(&str, Value)]) -> Value {
    let call =
        |(name, input): &(&str, Value)| json!({"name": name, "arguments": input.to_string()});
    let calls: Vec<_> = calls.iter().map(call).collect();
    json!({"nodeName": node, "response": {"content": "", "tool_calls": calls}})
}

/// Runs `command`, and returns the result or the error of each tool call as JSON text.
fn collect_tool_results(command: TestCommand) -> Vec<String> {
    let events =
        command.args("--protocol heddle").run().assert_success().parse_events("tool_result");
    events
        .iter()
        .map(|event| event.get("error").unwrap_or(&event["toolResult"]).to_string())
        .collect()
}

#[track_caller]
fn assert_each_contains(texts: &[String], substrings: &[&str]) {
    assert_eq!(texts.len(), substrings.len(), "{texts:#?}");
    for (text, substring) in texts.iter().zip(substrings) {
        assert!(text.contains(substring), "{text} does not contain {substring}");
    }
}

/// Returns a heddle command with the built-in library, in a network namespace without a route.
fn offline_command(env: &TestEnvironment, arguments: &str) -> TestCommand {
    let command = env.program_command("unshare").arg("-rn").arg(HEDDLE);
    command.args(arguments).env_remove("HEDDLE_LIBRARY")
}

fn is_network_namespace_unavailable(env: &TestEnvironment) -> bool {
    let is_unavailable = is_program_missing("unshare")
        || env.program_command("unshare").args("-rn true").run().exit_code != 0;
    if is_unavailable {
        eprintln!("skipped: the kernel does not allow a network namespace");
    }
    is_unavailable
}

/// Adds the flags that run the entry `name` on the recording in its directory `project`.
fn add_replay_flags(command: TestCommand, name: &str, project: &Path) -> TestCommand {
    let command = match name {
        "log-digest" => return command.arg("--strict"),
        "local-notetaker" => command
            .arg("--no-preflight")
            .flag("--set", "transcript=We decided to move the launch to Thursday."),
        "skills" => command.args("--approve run_skill_script"),
        _ => command,
    };
    command.args("--strict --replay").arg(project.join("replay.jsonl"))
}

#[test]
fn every_entry_packs_and_validates() {
    assert_eq!(builtin::list_names().collect::<Vec<_>>(), ENTRIES.map(|(name, _)| name));
    let env = TestEnvironment::new();
    for (name, _) in ENTRIES {
        env.heddle_command("bundle")
            .arg(get_entry_directory(name))
            .current_dir(&env.library)
            .run()
            .assert_success();
        env.heddle_command("validate")
            .arg(name)
            .run()
            .assert_success()
            .assert_output_excludes(&["warning"]);
        assert!(get_entry_directory(name).join("README.md").is_file());
    }
}

#[test]
fn a_builtin_entry_equals_its_directory_and_runs_by_name_offline() {
    let env = TestEnvironment::new();
    if is_network_namespace_unavailable(&env) {
        return;
    }
    for (name, expected) in ENTRIES {
        env.heddle_command("bundle -o packed.heddle")
            .arg(get_entry_directory(name))
            .run()
            .assert_success();
        let packed = env.heddle_command("inspect packed.heddle --json").run().parse_final_state();
        assert_eq!(
            offline_command(&env, "inspect --json").arg(name).run().parse_final_state()["sha256"],
            packed["sha256"]
        );
        offline_command(&env, &format!("init {name}-demo --from {name}")).run().assert_success();
        let project = env.path(format!("{name}-demo"));
        add_replay_flags(offline_command(&env, "run").arg(name), name, &project)
            .run()
            .assert_success()
            .assert_stdout_contains(&[expected]);
    }
}

#[test]
fn every_entry_and_a_new_project_pass_their_own_tests() {
    let env = TestEnvironment::new();
    env.heddle_command("init new").run().assert_success();
    env.heddle_command("test new").run().assert_success().assert_stdout_contains(&["example"]);
    env.write_file("repository/tests/data.json", "{}");
    env.heddle_command("init repository").run().assert_stdout_contains(&["agent-tests"]);
    env.heddle_command("test repository").run().assert_success();
    for (name, _) in ENTRIES {
        let command = env.heddle_command("test --no-preflight").arg(get_entry_directory(name));
        command.run().assert_success().assert_stdout_contains(&["sample"]);
    }
}

/// These examples need the built-in entries, so they run without `HEDDLE_LIBRARY`.
#[test]
fn the_examples_that_need_only_the_binary_run() {
    let binary_directory = Path::new(HEDDLE).parent().unwrap();
    let env = TestEnvironment::new().env("PATH", prepend_to_path(binary_directory));
    if is_network_namespace_unavailable(&env) {
        return;
    }
    let readmes = ENTRIES.iter().map(|(name, _)| get_entry_directory(name).join("README.md"));
    for page in readmes
        .chain([get_entry_directory("../docs/guides/library.md")])
        .map(|path| env.read_file(path))
    {
        let blocks = page.split("```sh offline").skip(1);
        let script: String = blocks.filter_map(|rest| rest.split("```").next()).collect();
        assert!(script.contains("heddle run"), "{page}");
        env.program_command("unshare")
            .args("-rn sh -ec")
            .arg(script)
            .env_remove("HEDDLE_LIBRARY")
            .run()
            .assert_success();
    }
}

#[test]
fn every_entry_runs_confined_with_no_grants() {
    let env = TestEnvironment::new();
    // The sandbox exposes only system directories.
    if !["python3", "git"].iter().all(|name| Path::new("/usr/bin").join(name).exists()) {
        assert!(!is_ci(), "/usr/bin has no python3 or no git");
        return eprintln!("skipped: /usr/bin has no python3 or no git");
    }
    for (name, expected) in ENTRIES {
        let command = entry_command(&env, name).args("--safe --deny-net");
        add_replay_flags(command, name, &get_entry_directory(name))
            .run()
            .assert_success()
            .assert_stdout_contains(&[expected]);
    }
}

#[test]
fn issue_triage_takes_the_branch_of_the_kind_and_rejects_other_kinds() {
    let env = TestEnvironment::new();
    let build_sort_reply = |kind| build_text_reply("sort", json!({"title": "t", "kind": kind}));
    for kind in ["bug", "feature", "question"] {
        let lines = [
            build_sort_reply("praise"),
            build_sort_reply(kind),
            build_text_reply(kind, "the draft"),
        ];
        let state = scripted_entry_command(&env, "issue-triage", &lines).run().parse_final_state();
        assert_eq!((&state["kind"], &state["result"]), (&json!(kind), &json!("the draft")));
    }
}

#[test]
fn release_notes_cover_the_range_since_the_last_tag() {
    let env = TestEnvironment::new();
    let run_git = |arguments: &str| {
        let identity = "-c user.name=Maintainer -c user.email=maintainer@example.com";
        env.program_command("git").args(identity).args(arguments).run().assert_success()
    };
    run_git("init");
    for (subject, tag) in [("first", "v1"), ("second", ""), ("third", "v2")] {
        run_git(&format!("commit --allow-empty -m {subject}"));
        if !tag.is_empty() {
            run_git(&format!("tag {tag}"));
        }
    }
    let run_with_replay = |arguments: &str| {
        scripted_entry_command(&env, "changelog-writer", &[build_text_reply("write", "Done.")])
            .args(arguments)
    };
    let run_in_repository = |arguments: &str| {
        run_with_replay(arguments)
            .flag("--set", format!("repo={}", env.work_directory.display()))
            .run()
    };
    run_in_repository("")
        .assert_success()
        .assert_stdout_contains(&["v1..HEAD", "second", "third"])
        .assert_output_excludes(&["first"]);
    let mounted = run_with_replay("--mount .git:repo --set range=v1 --print commits").run();
    mounted.assert_success().assert_stdout_contains(&["first"]).assert_output_excludes(&["second"]);

    run_in_repository("--set range=v2..v1").assert_fails_with(&["no commits"]);
    run_in_repository("--set range=v9..HEAD").assert_fails_with(&["v9..HEAD"]);
    run_in_repository("--set range=--output=written").assert_fails_with(&["is an option"]);
    assert!(!env.exists("written"));
    run_with_replay("--set repo=.").run().assert_fails_with(&["absolute path"]);
    // The workspace is inside the repository here, and git must not discover that one.
    env.write_file("plain/file", "");
    run_with_replay("--mount plain:repo --workspace kept")
        .run()
        .assert_fails_with(&["not a git repository"]);
    env.write_file("worktree", "gitdir: /elsewhere/.git/worktrees/a\n");
    run_with_replay("--mount worktree:repo").run().assert_fails_with(&["is a file", "--set repo="]);
}

#[test]
fn an_entry_fails_instead_of_using_its_sample_beside_unused_data() {
    let env = TestEnvironment::new();
    env.write_file("data.txt", "ERROR disk is full\n");
    for (name, arguments, sample) in [
        ("meeting-notes", "--mount data.txt", "transcript"),
        ("meeting-notes", "--set notes=@data.txt", "transcript"),
        ("log-digest", "--set content=@data.txt --set top=9", "logs"),
        ("log-digest", "--mount data.txt:other", "logs"),
        ("docs-qa", "--set question=Why --set docs=@data.txt", "docs"),
    ] {
        let command = scripted_entry_command(&env, name, &[]).args(arguments);
        command.run().assert_fails_with(&["sample", sample]);
    }
    let command = entry_command(&env, "log-digest").args("--set text=@data.txt --set ticket=7");
    assert_eq!(command.run().parse_final_state()["counts"]["lines"], 1);
}
