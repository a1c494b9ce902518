//! One plugin shared by several input lines: restarts, and the isolation of their calls.

use crate::support::plugin::*;
use crate::support::*;

/// Returns the command that runs the probe flow on one input line for each of `queries`.
fn build_lines_command(environment: &TestEnvironment, body: &str, queries: &[&str]) -> TestCommand {
    environment.write_plugin("acme", body, json!({"capabilities": ["runTool"]}));
    let lines: String =
        queries.iter().map(|query| format!("{}\n", json!({"query": query}))).collect();
    environment.write_file("lines.jsonl", lines);
    let command = environment.flow_command(&build_probe_flow());
    command.args("--plugin acme/plugin.json --input-lines lines.jsonl")
}

fn list_failures(output: &CommandOutput) -> Vec<bool> {
    output.parse_stdout_lines().iter().map(|line| line.get("error").is_some()).collect()
}

const EXITS_OR_BLOCKS: &str = "
    def execute(p):
        if p['input']['query'] == 'exit': sys.exit(3)
        if p['input']['query'] == 'block': block_forever()
        return {'output': {}}";

#[test]
fn a_plugin_is_restarted_and_the_interrupted_call_is_not_resent() {
    let Some(environment) = create_python_environment() else { return };
    let queries = ["a", "exit", "b", "block", "c"];
    let command = build_lines_command(&environment, EXITS_OR_BLOCKS, &queries);
    let output = command.args("--max-parallel 1 --plugin-timeout 3").run();
    assert_eq!(list_failures(&output), [false, true, false, true, false]);
    let calls = environment.get_plugin_calls("execute");
    assert_eq!(Vec::from_iter(calls.iter().map(|call| &call["input"]["query"])), queries);
    assert_eq!(environment.get_plugin_pids().len(), 3);
    environment.assert_plugins_exited();
}

#[test]
fn only_consecutive_restarts_count_against_the_limit() {
    let Some(environment) = create_python_environment() else { return };
    let queries = [&["exit"; 4][..], &["a"], &["exit"; 9]].concat();
    let command = build_lines_command(&environment, EXITS_OR_BLOCKS, &queries);
    let output = command.args("--max-parallel 1").run();
    assert!(!list_failures(&output)[4]);
    output.assert_stdout_contains(&["5 consecutive restarts", "status 3"]);
    assert_eq!(environment.get_plugin_pids().len(), 4 + 1 + 5);
}

#[test]
fn an_unresponsive_plugin_finishes_the_calls_of_other_lines() {
    let Some(environment) = create_python_environment() else { return };
    // The plugin ignores `cancel`. Its other call ends only after a new process has started.
    let body = "
        import threading, time
        def cancel(p): return NO_RESPONSE
        def finish(call):
            while not Path('../released').exists():
                send_message(id=call, partial=None)
                time.sleep(0.05)
            send_message(id=call, result={'output': {}})
        def execute(p):
            if p['input']['query'] == 'release':
                Path('../released').touch()
                return {'output': {}}
            if p['input']['query'] == 'long':
                threading.Thread(target=finish, args=[calls[-1]]).start()
            return NO_RESPONSE";
    let command = build_lines_command(&environment, body, &["idle", "long", "release"]);
    let output = command.args("--max-parallel 2 --plugin-timeout 3").run();
    assert_eq!(list_failures(&output), [true, false, false]);
    environment.assert_plugins_exited();
}

#[test]
fn run_tool_without_call_is_rejected_while_two_runs_are_pending() {
    let Some(environment) = create_python_environment() else { return };
    environment.write_tool("mark", "echo '{}'");
    let body = "
        pending_calls = []
        def execute(p):
            pending_calls.append(calls[-1])
            if len(pending_calls) == 2:
                response = request_host('runTool', call=None, name='mark')
                for call in pending_calls:
                    send_message(id=call, result={'output': {'response': response}})
            return NO_RESPONSE";
    let output =
        build_lines_command(&environment, body, &["a", "b"]).args("--max-parallel 2").run();
    output.assert_success().assert_stdout_contains(&["serving several runs"]);
}
