//! coding-agent: edits are confined to the project, and a declined command blocks further changes.

use super::*;

const AGENT: &str = "coding-agent";

fn agent_command(env: &TestEnvironment, lines: &[Value]) -> TestCommand {
    scripted_entry_command(env, AGENT, lines).args("--mount project:rw")
}

fn build_edit_call(path: &str, old: &str, new: &str) -> (&'static str, Value) {
    ("edit_file", json!({"path": path, "old": old, "new": new}))
}

fn build_command_call(text: &str) -> (&'static str, Value) {
    ("run_command", json!({"command": text}))
}

#[test]
fn the_scripted_fix_is_written_back_and_passes_its_tests() {
    let env = TestEnvironment::new();
    for name in ["project/stats.py", "project/test_stats.py"] {
        env.write_file(name, std::fs::read(get_entry_directory(AGENT).join(name)).unwrap());
    }
    let run = add_replay_flags(
        entry_command(&env, AGENT).args("--mount project:rw"),
        AGENT,
        &get_entry_directory(AGENT),
    );
    let (failed, passed) = (r#""status":1"#, r#""status":0"#);
    assert_each_contains(
        &collect_tool_results(run),
        &["test_stats.py", failed, "stats.py:1", "sorted", "written", passed],
    );
    assert!(env.read_file("project/stats.py").contains("middle"));
    assert_eq!(env.list_directory("project"), ["stats.py", "test_stats.py"]);
}

#[test]
fn the_file_tools_are_confined_to_the_project() {
    let env = TestEnvironment::new();
    let outside = env.write_file("outside", "secret").display().to_string();
    env.write_file("project/.env", "secret");
    env.write_file("project/a.txt", "one\r\ntwo\r\ntwo\r\n");
    let (attempts, expected): (Vec<_>, Vec<_>) = [
        (build_command_call(&format!("ln -s '{outside}' link")), r#""status":0"#),
        (("read_file", json!({"path": "link"})), "outside the project"),
        (("read_file", json!({"path": "./.ENV"})), "protected"),
        (("search", json!({"text": "secret"})), r#""text":"""#),
        (("list_files", json!({"path": ".."})), "outside the project"),
        (build_edit_call(&outside, "secret", ""), "outside the project"),
        (build_edit_call(".git/hooks/pre-commit", "", "x"), "protected"),
        (build_edit_call("a.txt", "", "x"), "exists"),
        (build_edit_call("a.txt", "two", "x"), "2 times"),
        (build_edit_call("a.txt", "one\ntwo", "1\n2"), "written"),
        (build_edit_call("new/b.txt", "", "$(b)"), "written"),
    ]
    .into_iter()
    .unzip();
    let run = agent_command(
        &env,
        &[build_tool_call_reply(AGENT, &attempts), build_text_reply(AGENT, "Done.")],
    )
    .args("--approve run_command");
    assert_each_contains(&collect_tool_results(run), &expected);
    assert_eq!(env.read_file("project/a.txt"), "1\r\n2\r\ntwo\r\n");
    assert_eq!([env.read_file("project/new/b.txt"), env.read_file("outside")], ["$(b)", "secret"]);
}

/// Returns replies that try each way around a declined command, then make a read-only call.
fn build_retry_replies() -> [Value; 2] {
    let attempts = [
        build_command_call("touch ./made"),
        build_edit_call("Makefile", "", "test:\n\ttouch made\n"),
        ("run_tests", json!({})),
        ("list_files", json!({})),
    ];
    [build_tool_call_reply(AGENT, &attempts), build_text_reply(AGENT, "Stopped.")]
}

#[test]
fn a_decline_applies_until_the_next_chat_message() {
    let env = TestEnvironment::new();
    env.write_file("project/a.txt", "");
    let build_request = |text| [build_tool_call_reply(AGENT, &[build_command_call(text)])];
    let script = [
        &build_request("touch made")[..],
        &build_retry_replies(),
        &build_request("touch allowed"),
        &[build_text_reply(AGENT, "Done.")],
    ];
    let chat = agent_command(&env, &script.concat())
        .arg("-i")
        .stdin("first\nno\nsecond\nyes\n")
        .run()
        .assert_success();
    assert_eq!(chat.stderr.matches("wants to run").count(), 2, "{chat}");
    assert_eq!(env.list_directory("project"), ["a.txt", "allowed"]);
}

#[test]
fn a_decline_applies_when_it_resumes_a_session() {
    let env = TestEnvironment::new();
    env.write_file("project/a.txt", "");
    let first =
        agent_command(&env, &[build_tool_call_reply(AGENT, &[build_command_call("touch made")])]);
    first
        .args("--session s --strict")
        .run()
        .assert_exit_code(4)
        .assert_stderr_contains(&["touch made"]);
    let resumed = agent_command(&env, &build_retry_replies())
        .args(r#"--session s --resume --answer {"approved":false}"#);
    assert_each_contains(
        &collect_tool_results(resumed),
        &["was declined", "refused", "refused", "refused", "a.txt"],
    );
    assert_eq!(env.list_directory("project"), ["a.txt"]);
}
