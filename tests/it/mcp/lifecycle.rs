//! Negotiation, restarts, shutdown and stream resumption.

use super::*;

/// Returns the command that calls `tool` once for each of `line_count` input lines, in order.
fn build_lines_command(
    environment: &TestEnvironment,
    tool: &str,
    line_count: usize,
) -> TestCommand {
    environment.write_file("lines.jsonl", "{}\n".repeat(line_count));
    let command = build_call_command(environment, &build_stdio_transport(), &[tool]);
    command.args("--input-lines lines.jsonl --max-parallel 1")
}

#[test]
fn a_server_that_exits_on_discovery_or_ignores_it_gets_the_handshake() {
    let Some(environment) = create_server_environment() else { return };
    for mode in ["exit-on-discovery", "ignore-discovery"] {
        let command = build_call_command(&environment, &build_stdio_transport(), &["shout"]);
        assert_eq!(command.env("MODE", mode).run().parse_final_state()["result"], "WEFT");
    }
}

#[test]
fn a_handshake_timeout_is_not_remembered() {
    let Some(environment) = create_server_environment() else { return };
    let command = build_lines_command(&environment, "shout", 2).env("MODE", "hang-on-first-start");
    let lines = command.args("--tool-timeout 5").run().parse_stdout_lines();
    assert!(lines[0]["error"]["message"].as_str().unwrap().contains("timed out"));
    assert_eq!(lines[1]["result"], "WEFT");
}

#[test]
fn a_server_that_keeps_exiting_is_restarted_five_times_and_no_call_is_resent() {
    let Some(environment) = create_server_environment() else { return };
    let output = build_lines_command(&environment, "crash", 9).run();
    output.assert_stdout_contains(&["5 consecutive restarts", "out of memory"]);
    let methods = list_received_methods(&environment);
    let count = |method: &str| methods.iter().filter(|it| *it == method).count();
    assert_eq!((count("initialize"), count("tools/call")), (6, 6));
}

#[test]
fn a_server_that_outlives_its_stdin_gets_sigterm() {
    let Some(environment) = create_server_environment() else { return };
    let script = "trap ': > terminated; exit' TERM; ./server.py stdio; sleep 600 & wait";
    let transport = build_stdio_transport().with(json!({"command": "sh", "args": ["-c", script]}));
    build_call_command(&environment, &transport, &["shout"]).run().assert_success();
    assert!(environment.exists("terminated"));
}

#[test]
fn a_closed_response_stream_is_resumed_without_repeating_the_call() {
    let Some(environment) = create_server_environment() else { return };
    let (_server, transport) = start_http_server(&environment, "/resumed");
    let state = build_call_command(&environment, &transport, &["shout"]).run().parse_final_state();
    assert_eq!(state["result"], "WEFT");
    let journal = read_server_journal(&environment);
    assert!(journal.iter().any(|entry| entry["headers"]["last-event-id"] == "41"));
    assert_eq!(journal.iter().filter(|it| it["message"]["method"] == "tools/call").count(), 1);
}
