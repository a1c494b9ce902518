//! Executable tools: pipes, timeouts, signals and common mistakes.

use std::fs::File;

use crate::support::*;

/// Returns the command for a flow that calls the tool `t` once.
pub fn single_tool_command(environment: &TestEnvironment) -> TestCommand {
    environment.flow_command(&build_demo_flow([build_tool_node("t")]))
}

fn run_script(script: &str) -> CommandOutput {
    let environment = TestEnvironment::new();
    environment.write_tool("t", script);
    single_tool_command(&environment).run()
}

/// Returns shell code that locks `file` until the shell and all its descendants exit.
pub fn build_lock_script(file: &std::path::Path) -> String {
    format!("exec 9>'{0}'; flock 9; : >'{0}.held'", file.display())
}

pub fn wait_until_locked(environment: &TestEnvironment, file: &str) {
    wait_until(|| environment.exists(format!("{file}.held")), || "the tool to start".into());
}

pub fn wait_until_unlocked(environment: &TestEnvironment, file: &str) {
    let is_unlocked = || File::open(environment.path(file)).unwrap().try_lock().is_ok();
    wait_until(is_unlocked, || "the tool's processes to end".into());
}

#[test]
fn stdin_is_one_compact_object_and_there_are_no_arguments() {
    let environment = TestEnvironment::new();
    environment.write_tool(
        "t",
        &format!("cat >'{}'; echo \"{{\\\"count\\\": $#}}\"", environment.path("stdin").display()),
    );
    assert_eq!(
        single_tool_command(&environment).input(json!({"query": "é\n"})).run().parse_final_state()
            ["count"],
        0
    );
    assert_eq!(environment.read_file("stdin"), r#"{"query":"é\n"}"#);
}

#[test]
fn blank_output_is_an_empty_object_and_invalid_utf8_is_replaced() {
    assert_eq!(
        run_script("printf ' \\n'; echo chatter >&2")
            .assert_output_excludes(&["chatter"])
            .parse_final_state(),
        json!({})
    );
    let output = run_script(r#"printf '{"a": "\377", "b": "\\ud800"}\r\n'"#);
    let state = output.assert_stderr_contains(&["t.sh is not UTF-8 at byte 7"]).parse_final_state();
    assert_eq!(state, json!({"a": "\u{fffd}", "b": "\u{fffd}"}));
}

#[test]
fn large_data_on_any_pipe_does_not_deadlock() {
    let environment = TestEnvironment::new();
    environment.write_json("big.json", &json!({"query": "x".repeat(2 << 20)}));
    for script in ["head -c 2000000 /dev/zero >&2; cat", "exec 0<&-; echo '{}'"] {
        environment.write_tool("t", script);
        single_tool_command(&environment).args("--input @big.json -q").run().assert_success();
    }
}

#[test]
fn a_failure_reports_the_exit_status_and_the_tail_of_stderr() {
    let output =
        run_script("seq 100000 >&2; echo '{}'; exit 7").assert_fails_with(&["status 7", "100000"]);
    assert!(output.stderr.len() < 10_000 && output.stdout.is_empty(), "{output}");
    run_script("kill -KILL $$").assert_fails_with(&["\"t\"", "SIGKILL"]);
    run_script("cat /dev/zero").assert_fails_with(&["64 MiB"]);
}

#[test]
fn output_that_is_not_json_reports_the_likely_cause() {
    run_script("echo starting; echo '{}'").assert_fails_with(&[
        "not JSON",
        "starting",
        "log lines to stderr",
    ]);
    run_script("echo '{}'; echo '{}'").assert_fails_with(&["several JSON values"]);
    run_script("echo \"{'a': 1}\"").assert_fails_with(&["json.dumps"]);
}

#[test]
fn a_script_that_cannot_start_reports_the_likely_cause() {
    let environment = TestEnvironment::new();
    environment.write_file("tools/t.sh", "#!/bin/sh\necho '{}'\n");
    single_tool_command(&environment).run().assert_fails_with(&["chmod +x", "t.sh"]);
    for (text, cause) in [
        ("#!/bin/sh\r\necho '{}'\r\n", "CRLF"),
        ("#!/usr/bin/env sh\r\necho '{}'\r\n", "CRLF"),
        ("#!/no/such/python\n", "/no/such/python"),
        ("#!/usr/bin/env no-such-python\n", "no-such-python"),
        ("print('{}')\n", "#! line"),
        ("\u{feff}#!/usr/bin/env python3\nprint('{}')\n", "byte order mark"),
    ] {
        environment.write_executable("tools/t.sh", text);
        single_tool_command(&environment).arg("--no-preflight").run().assert_fails_with(&[cause]);
    }
    environment.write_executable("tools/t.sh", "echo '{\"shell\": true}'\n");
    assert_eq!(single_tool_command(&environment).run().parse_final_state()["shell"], true);
}

#[test]
fn a_noexec_temporary_directory_stops_only_a_bundle() {
    let environment = TestEnvironment::new();
    environment.write_tool("t", "echo '{\"ran\": true}'");
    let run_on_noexec = |arguments: &str| {
        let script = format!("mount -t tmpfs -o noexec none \"$TMPDIR\" && \"$0\" {arguments}");
        environment.program_command("unshare").args("-rm sh -c").arg(script).arg(HEDDLE).run()
    };
    if is_program_missing("unshare") || run_on_noexec("--version").exit_code != 0 {
        return eprintln!("skipped: no mount namespace can be made here");
    }
    single_tool_command(&environment).run().assert_success();
    environment
        .heddle_command("bundle flow.json --tools-dir tools -o a.heddle")
        .run()
        .assert_success();
    assert_eq!(run_on_noexec("run flow.json --tools-dir tools").parse_final_state()["ran"], true);
    run_on_noexec("run a.heddle").assert_fails_with(&["noexec", "TMPDIR"]);
}

#[test]
fn a_timeout_kills_the_process_group_even_if_it_ignores_sigterm() {
    if is_program_missing("flock") {
        return;
    }
    for flag in ["--tool-timeout", "--timeout"] {
        let environment = TestEnvironment::new();
        environment.write_file("lock", "");
        environment.write_tool(
            "t",
            &format!(
                "trap '' TERM; {}; sleep 600 & wait",
                build_lock_script(&environment.path("lock"))
            ),
        );
        single_tool_command(&environment).flag(flag, 0.5).run().assert_fails_with(&[flag]);
        wait_until_unlocked(&environment, "lock");
        assert!(environment.list_directory(&environment.temp_directory).is_empty());
    }
}

#[test]
fn a_signal_leaves_no_child_and_no_temporary_file() {
    if is_program_missing("flock") {
        return;
    }
    for (signal, code) in [("TERM", 143), ("HUP", 129), ("Ctrl-C", 130)] {
        let environment = TestEnvironment::new();
        environment.write_file("data/a", "a");
        environment.write_tool(
            "t",
            &format!("{}; sleep 600 & wait", build_lock_script(&environment.path("lock"))),
        );
        environment.write_json("flow.json", &build_demo_flow([build_tool_node("t")]));
        environment
            .heddle_command("bundle flow.json --tools-dir tools --mount data -o a.heddle")
            .run()
            .assert_success();
        let mut running =
            environment.heddle_command("run a.heddle --mount data:more").start_on_terminal();
        wait_until_locked(&environment, "lock");
        _ = if signal == "Ctrl-C" {
            running.write_stdin("\x03")
        } else {
            running.send_signal(signal)
        };
        assert_eq!(running.wait_for_exit().assert_exit_code(code).stdout, "");
        wait_until_unlocked(&environment, "lock");
        assert!(environment.list_directory(&environment.temp_directory).is_empty());
    }
}

#[test]
fn a_run_under_nohup_outlives_a_hangup() {
    let environment = TestEnvironment::new();
    environment.write_tool("t", r#"kill -HUP $PPID; echo '{"survived": true}'"#);
    environment.write_json("flow.json", &build_demo_flow([build_tool_node("t")]));
    let build_command = |launcher| {
        environment.program_command(launcher).arg(HEDDLE).args("run flow.json --tools-dir tools")
    };
    build_command("env").run().assert_exit_code(129);
    assert_eq!(build_command("nohup").run().parse_final_state()["survived"], true);
}

#[test]
fn a_background_process_of_a_tool_is_neither_awaited_nor_killed() {
    let environment = TestEnvironment::new();
    let wait = "while [ ! -e go ] && [ -e tools ]; do sleep 0.01; done";
    environment.write_tool(
        "t",
        &format!("cd '{}'; ({wait}; : >alive) & echo '{{}}'", environment.work_directory.display()),
    );
    single_tool_command(&environment).run().assert_success();
    environment.write_file("go", "");
    wait_until(|| environment.exists("alive"), || "the process that the tool left".into());
}
