//! The lifecycle of a plugin's process, and the framing of its messages.

use crate::support::plugin::*;
use crate::support::*;

fn build_probe_command(environment: &TestEnvironment, body: &str) -> TestCommand {
    environment.write_plugin("acme", body, json!({"capabilities": ["log", "runTool"]}));
    environment.acme_flow_command(&build_probe_flow())
}

/// Returns a flow that runs `Probe` on each of the numbers in `iterated_query`, concurrently.
fn build_parallel_flow() -> Value {
    let inner = build_linear_flow(
        "inner",
        [
            build_start_node(&["query:integer"]),
            build_node("Probe", "step"),
            build_end_node(&["n:integer"]),
        ],
    );
    build_demo_flow([build_node("ParallelMapNode", "all").with(json!({"subflow": inner}))])
}

#[test]
fn one_process_starts_on_first_use_and_serves_from_init_to_shutdown() {
    let Some(environment) = create_python_environment() else { return };
    environment.write_plugin("acme", "", json!({"capabilities": ["log"]}));
    environment.acme_flow_command(&build_demo_flow([])).run().assert_success();
    assert_eq!(environment.read_journal().len(), 0);
    environment
        .acme_flow_command(&build_demo_flow([
            build_node("Probe", "one"),
            build_node("Probe", "two"),
        ]))
        .run()
        .assert_success();
    let frames: Vec<_> =
        environment.read_journal()[1..].iter().map(|f| json!([f["id"], f["method"]])).collect();
    assert_eq!(
        json!(frames),
        json!([[1, "init"], [2, "execute"], [3, "execute"], [4, "shutdown"]])
    );
    assert_eq!(
        environment.get_plugin_calls("init"),
        [json!({"protocol": 1, "events": 1, "capabilities": ["log"]})]
    );
}

#[test]
fn a_plugin_starts_in_its_directory_with_an_empty_environment() {
    let Some(environment) = create_python_environment() else { return };
    let body = "def execute(p): return {'output': {'cwd': os.getcwd(), 'env': dict(os.environ)}}";
    let state =
        build_probe_command(&environment, body).env("SECRET", "x").run().parse_final_state();
    assert_eq!(state["cwd"], json!(environment.path("acme")));
    assert!(["SECRET", "HOME"].iter().all(|name| state["env"][name].is_null()), "{state}");
}

#[test]
fn framing_tolerates_a_bom_blank_lines_and_unknown_messages() {
    let Some(environment) = create_python_environment() else { return };
    let body = r#"
        def init(p): return NO_RESPONSE
        def execute(p):
            write_stdout('\ufeff{"id": 99, "result": 1}\r\n\n  \r\n{"chatter": true}\n')
            send_message(id=calls[-1], partial=None)
            write_stdout(json.dumps({"id": str(calls[-1]), "error": None, "result": {"output": {"s": "\ud800"}}}))
            sys.exit(0)"#;
    assert_eq!(build_probe_command(&environment, body).run().parse_final_state()["s"], "\u{fffd}");
}

#[test]
fn each_failure_names_the_plugin_and_leaves_no_process() {
    let Some(environment) = create_python_environment() else { return };
    let print_stderr =
        "def execute(p): print('chatter\\n' * 50_000 + 'the cause', file=sys.stderr, flush=True); ";
    for (body, substrings) in [
        ("def execute(p): raise RuntimeError('on fire')".into(), &["on fire"][..]),
        ("def execute(p): return {'answer': 1}".into(), &["output"]),
        ("def execute(p): return {'output': {}, 'branch': 'sideways'}".into(), &["sideways"]),
        ("def init(p): return {'protocol': 77}".into(), &["77"]),
        (format!("{print_stderr}sys.exit(3)"), &["status 3", "the cause"]),
        (
            format!("{print_stderr}write_stdout('Loading\\n'); block_forever()"),
            &["Loading", "the cause"],
        ),
        (
            format!("{print_stderr}os.close(1); block_forever()"),
            &["closed its stdout", "the cause"],
        ),
        ("def execute(p):\n while True: write_stdout('x' * 2**20)".into(), &["64 MiB"]),
    ] {
        let output = build_probe_command(&environment, &body)
            .run()
            .assert_fails_with(&["acme"])
            .assert_stderr_contains(substrings);
        assert!(output.stderr.len() < 10_000, "{output}");
    }
    environment.assert_plugins_exited();
}

#[test]
fn a_program_that_cannot_start_is_explained() {
    let environment = TestEnvironment::new();
    environment.write_executable("acme/main.sh", "#!/bin/sh\r\n");
    for (program, substring) in [("no-such-program", "PATH"), ("./main.sh", "CRLF")] {
        environment.write_plugin_manifest("acme", json!({"command": [program]}));
        environment
            .acme_flow_command(&build_probe_flow())
            .run()
            .assert_fails_with(&["acme", substring]);
    }
}

#[test]
fn an_exit_is_detected_while_a_grandchild_holds_the_pipes() {
    let Some(environment) = create_python_environment() else { return };
    let body = "def execute(p): write_journal({'pid': os.fork() or block_forever()}); os._exit(3)";
    build_probe_command(&environment, body)
        .args("--plugin-timeout unlimited")
        .run()
        .assert_fails_with(&["status 3"]);
    environment.assert_plugins_exited();
}

#[test]
fn an_idle_call_times_out_and_an_unresponsive_plugin_is_killed() {
    let Some(environment) = create_python_environment() else { return };
    let substrings = ["acme", "execute", "timed out"];
    build_probe_command(&environment, "def execute(p): block_forever()")
        .args("--plugin-timeout 0.2")
        .run()
        .assert_fails_with(&substrings);
    let empty_messages = "def execute(p):\n while True: write_stdout('{}\\n' * 9999)";
    build_probe_command(&environment, empty_messages)
        .args("--plugin-timeout 0.2")
        .run()
        .assert_fails_with(&substrings);
    environment.write_plugin_manifest("acme", json!({"command": ["yes", ""]}));
    environment
        .acme_flow_command(&build_probe_flow())
        .args("--plugin-timeout 0.2")
        .run()
        .assert_fails_with(&substrings);
}

#[test]
fn a_signal_cancels_the_call_and_ends_the_plugin() {
    let Some(environment) = create_python_environment() else { return };
    let mut running = build_probe_command(
        &environment,
        "def execute(p): return NO_RESPONSE\ndef shutdown(p): block_forever()",
    )
    .start();
    wait_until(|| !environment.get_plugin_calls("execute").is_empty(), || "the call".into());
    running.send_signal("TERM").wait_for_exit().assert_exit_code(143);
    environment.assert_plugins_exited();
}

#[test]
fn large_messages_and_unread_responses_block_neither_side() {
    let Some(environment) = create_python_environment() else { return };
    let body = "
        def execute(p):
            for n in range(5000):
                send_message(id=n, method='log', params={'call': calls[-1], 'level': 'debug', 'message': 'x'})
            return {'output': {'blob': len(p['input'].get('blob', '')) or 'é' * 2_000_000}}";
    environment.write_plugin(
        "acme",
        body,
        json!({"capabilities": ["log"], "command": ["python3", "main.py"]}),
    );
    let flow = build_demo_flow([build_node("Probe", "make"), build_node("Probe", "measure")]);
    assert_eq!(environment.acme_flow_command(&flow).run().parse_final_state()["blob"], 2_000_000);
}

#[test]
fn stderr_is_drained_between_calls() {
    let Some(environment) = create_python_environment() else { return };
    // The tool ends only after the plugin has written far more than a pipe holds.
    environment.program_command("mkfifo").arg("fifo").run().assert_success();
    environment.write_tool("wait", &format!("cat {}", environment.path("fifo").display()));
    let body = "
        def execute(p):
            send_message(id=calls[-1], result={'output': {}})
            sys.stderr.write('x' * 1_000_000)
            Path('../fifo').write_text('{\"drained\": true}')
            return NO_RESPONSE";
    environment.write_plugin("acme", body, json!({}));
    let flow = build_demo_flow([build_node("Probe", "step"), build_tool_node("wait")]);
    assert_eq!(environment.acme_flow_command(&flow).run().parse_final_state()["drained"], true);
}

#[test]
fn parallel_calls_share_the_process_and_may_be_answered_in_any_order() {
    let Some(environment) = create_python_environment() else { return };
    let body = "
        pending_calls = []
        def execute(p):
            pending_calls.append((calls[-1], p['input']['query']))
            if len(pending_calls) == 4:
                while pending_calls:
                    call, n = pending_calls.pop()
                    send_message(id=call, result={'output': {'n': n * 2}})
            return NO_RESPONSE";
    environment.write_plugin("acme", body, json!({}));
    let launch = environment
        .flow_command(&build_parallel_flow())
        .args("--plugin acme/plugin.json --max-parallel 4");
    let state =
        launch.input(json!({"iterated_query": Vec::from_iter(0..4)})).run().parse_final_state();
    assert_eq!(state["collected_n"], json!([0, 2, 4, 6]));
    assert_eq!(environment.get_plugin_pids().len(), 1);
}

#[test]
fn an_exit_fails_all_pending_calls() {
    let Some(environment) = create_python_environment() else { return };
    environment.write_plugin(
        "acme",
        "def execute(p): return NO_RESPONSE if calls[-1] < 5 else sys.exit(3)",
        json!({}),
    );
    let launch = environment
        .flow_command(&build_parallel_flow())
        .args("--plugin acme/plugin.json --max-parallel 4");
    let launch = launch.args("--plugin-timeout unlimited");
    launch
        .input(json!({"iterated_query": [1, 2, 3, 4]}))
        .run()
        .assert_fails_with(&["acme", "status 3"]);
}

#[test]
fn an_invalid_request_gets_an_error_and_the_run_continues() {
    let Some(environment) = create_python_environment() else { return };
    let body = "
        def execute(p):
            responses = [request_host('readFile'), request_host('emitEvent', name='x'), request_host('log', level='loud', message=''),
                     request_host('log', call=99, level='info', message=''), request_host('runTool', name='ghost'),
                     request_host('runTool', name='ghost', input=[])]
            return {'output': {'errors': [reply['error']['message'] for reply in responses]}}";
    let state = build_probe_command(&environment, body).run().parse_final_state();
    let substrings = ["readFile", "capabilities", "level", "\"call\"", "ghost", "input"];
    for (index, substring) in substrings.iter().enumerate() {
        assert!(
            state["errors"][index].as_str().unwrap().contains(substring),
            "{substring}: {state}"
        );
    }
}

#[test]
fn a_sandboxed_plugin_reads_its_directory_but_not_the_home_directory() {
    let Some(environment) = create_python_environment() else { return };
    let private = environment.write_file(environment.home.join("private"), "mine");
    let body = "
        def execute(p):
            return {'output': {'private': readable(p['input']['query']),
                               'granted': os.environ.get('GRANTED'), 'why': p.get('workspaceUnavailable')}}
        def readable(path):
            try: return bool(open(path).read())
            except OSError: return False";
    // The one on PATH may be a version manager's script.
    let python = environment
        .program_command("python3")
        .flag("-c", "import sys; print(sys.executable)")
        .run()
        .stdout;
    environment.write_plugin("acme", body, json!({"command": [python.trim(), "main.py"]}));
    let launch = environment
        .flow_command(&build_probe_flow())
        .args("--plugin acme/plugin.json --safe --allow-env GRANTED");
    let output = launch.input(json!({"query": private})).env("GRANTED", "yes").run();
    if output.exit_code != 0
        && environment.flow_command(&build_demo_flow([])).arg("--safe").run().exit_code != 0
    {
        return eprintln!("skipped: no sandbox works here");
    }
    let expected = json!({"query": private, "private": false, "granted": "yes", "why": "confined"});
    assert_eq!(output.parse_final_state(), expected);
}
