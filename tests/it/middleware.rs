//! Middleware: hooks, verdicts and call order.

use crate::support::model::{MockServer, Reply};
use crate::support::plugin::*;
use crate::support::*;

const FAILING_NODE_SOURCE: &str = "def execute(p): raise RuntimeError('flaky disk')\n";

fn declare_middleware(type_name: &str, hook: &str, phases: &str) -> Value {
    let phases: Vec<_> = phases.split(' ').collect();
    declare_component(type_name, "middleware").with(json!({"seams": {hook: phases}}))
}

/// Writes the plugin `acme`, with the node `Probe` and the middleware `Gate`.
fn write_gate_plugin(environment: &TestEnvironment, hook: &str, phases: &str, body: &str) {
    let components = [declare_component("Probe", "node"), declare_middleware("Gate", hook, phases)];
    environment.write_plugin("acme", body, json!({"components": components}));
}

/// Returns Python that answers `verdict` in `phase`, except for the start and end nodes.
fn build_hook_source(phase: &str, verdict: Value) -> String {
    let default_action = if phase == "before" { "proceed" } else { "pass" };
    format!(
        "def {phase}(p): return {{'action': '{default_action}'}} \
         if p['subject']['nodeName'] in ('start', 'end') else json.loads(r'{verdict}')\n"
    )
}

/// Returns an agent whose model calls an echoing tool with each of `commands`, then answers.
fn build_shell_agent(environment: &TestEnvironment, commands: &[&str]) -> (MockServer, Value) {
    environment.write_tool("shell", "cat");
    let calls: Vec<_> = commands.iter().map(|cmd| ("shell", json!({"cmd": cmd}))).collect();
    let server = MockServer::with_handler(move |request| {
        let is_first_request = request.parse_body()["messages"].as_array().unwrap().len() == 2;
        if is_first_request { Reply::calls(&calls) } else { Reply::text("done") }
    });
    let helper = build_agent("helper", &[build_server_tool("shell", &["cmd"], &[])]);
    let flow = build_demo_flow([build_agent_node(
        helper.with(json!({"llm_config": server.build_llm_config()})),
    )]);
    (server, flow)
}

/// Returns the tool messages of the last request.
fn get_tool_results(server: &MockServer) -> Vec<String> {
    let last = server.get_request_bodies().pop().unwrap();
    let replies =
        last["messages"].as_array().unwrap().iter().filter(|message| message["role"] == "tool");
    replies.map(|message| message["content"].as_str().unwrap().into()).collect()
}

#[test]
fn the_node_hook_wraps_every_node() {
    let Some(environment) = create_python_environment() else { return };
    write_gate_plugin(&environment, "node", "before after", "");
    environment.acme_flow_command(&build_probe_flow()).run().assert_success();
    let shared = json!({"seam": "node", "componentType": "Gate", "component": {},
                        "subject": {"nodeName": "step", "nodeType": "Probe"}});
    let (before, after) =
        (environment.get_plugin_calls("before"), environment.get_plugin_calls("after"));
    assert_eq!((before.len(), after.len()), (3, 3));
    assert_eq!(before[1], shared.clone().with(json!({"input": {"query": "hi"}})));
    let outcome = json!({"ok": true, "value": {"ran": true}});
    assert_eq!(after[1], shared.with(json!({"outcome": outcome, "attempt": 1, "maxAttempts": 3})));
    assert_eq!(
        environment.get_plugin_calls("init")[0]["seams"],
        json!({"node": ["pass", "replace", "fail"]})
    );
}

#[test]
fn a_node_can_be_modified_replaced_or_stopped() {
    let Some(environment) = create_python_environment() else { return };
    let run = |phase: &str, verdict: Value| {
        write_gate_plugin(&environment, "node", phase, &build_hook_source(phase, verdict));
        environment.acme_flow_command(&build_probe_flow()).run()
    };
    let modified =
        run("before", json!({"action": "modify", "input": {"other": 1}})).parse_final_state();
    assert_eq!(modified, json!({"query": "hi", "ran": true}));
    assert_eq!(environment.get_plugin_calls("execute")[0]["input"], json!({"other": 1}));
    for (phase, failing_action) in [("before", "reject"), ("after", "fail")] {
        let replaced = run(phase, json!({"action": "replace", "value": {"ran": "spare"}}));
        assert_eq!(
            replaced.assert_stderr_contains(&["Gate replaced"]).parse_final_state()["ran"],
            "spare"
        );
        run(phase, json!({"action": failing_action, "reason": "too late"}))
            .assert_fails_with(&["Gate", "step", "too late"]);
    }
    assert_eq!(environment.get_plugin_calls("execute").len(), 3);
}

#[test]
fn retries_stop_at_the_last_attempt_and_a_delay_is_clamped() {
    let Some(environment) = create_python_environment() else { return };
    let retry = build_hook_source("after", json!({"action": "retry", "delayMs": -5}));
    write_gate_plugin(&environment, "nodeError", "after", &format!("{FAILING_NODE_SOURCE}{retry}"));
    let outcome =
        environment.acme_flow_command(&build_probe_flow()).args("--max-node-attempts 2").run();
    outcome.assert_fails_with(&["flaky disk", "delayMs of -5", "attempt 2 of 2", "was the last"]);
    assert_eq!(environment.get_plugin_calls("execute").len(), 2);
    assert_eq!(environment.get_plugin_calls("after")[0]["outcome"]["error"]["name"], "PluginError");
}

#[test]
fn a_plugin_that_exited_is_restarted_for_a_retry() {
    let Some(environment) = create_python_environment() else { return };
    environment.write_plugin("acme", "def execute(p): sys.exit('no licence')", json!({}));
    let components = json!({"components": [declare_middleware("Gate", "nodeError", "after")]});
    environment.write_plugin(
        "mine",
        &build_hook_source("after", json!({"action": "retry"})),
        components,
    );
    environment
        .acme_flow_command(&build_probe_flow())
        .args("--plugin mine/plugin.json")
        .run()
        .assert_fails_with(&["no licence"]);
    let calls = environment.get_plugin_calls("after");
    assert_eq!((environment.get_plugin_pids().len(), calls.len()), (4, 3));
    assert_eq!(calls[0]["outcome"], calls[2]["outcome"]);
}

#[test]
fn each_verdict_on_a_tool_call_answers_the_model() {
    let Some(environment) = create_python_environment() else { return };
    let (server, flow) = build_shell_agent(&environment, &["ls", "rm", "date", "vi"]);
    let body = "def before(p): return {
        'ls': {'action': 'proceed'}, 'rm': {'action': 'reject', 'reason': 'risky'},
        'date': {'action': 'replace', 'value': {'cached': 1}},
        'vi': {'action': 'modify', 'input': {'cmd': 'cat'}}}[p['input']['cmd']]";
    write_gate_plugin(&environment, "toolCall", "before after", body);
    environment.acme_flow_command(&flow).run().assert_success();
    let expected = [r#"{"cmd":"ls"}"#, "Refused: risky", r#"{"cached":1}"#, r#"{"cmd":"cat"}"#];
    assert_eq!(get_tool_results(&server), expected);
    assert_eq!(environment.get_plugin_calls("after").len(), 2);
}

#[test]
fn a_suspended_tool_call_asks_about_the_call_and_takes_the_answer_as_its_result() {
    let Some(environment) = create_python_environment() else { return };
    let (server, flow) = build_shell_agent(&environment, &["rm"]);
    write_gate_plugin(
        &environment,
        "toolCall",
        "before",
        &build_hook_source("before", json!({"action": "suspend", "ask": {"q": 1}})),
    );
    environment.acme_flow_command(&flow).run().assert_fails_with(&["Gate", "--session"]);
    let waiting = environment
        .acme_flow_command(&flow)
        .args("--session s --protocol heddle")
        .run()
        .assert_exit_code(4);
    let ask = json!({"tool": "shell", "arguments": {"cmd": "rm"}, "q": 1});
    assert_eq!(waiting.parse_events("suspended")[0]["ask"], ask);
    let resume = r#"--plugin acme/plugin.json --session s --resume --answer {"ok":true}"#;
    environment.flow_command(&flow).args(resume).run().assert_success();
    assert_eq!(get_tool_results(&server), [r#"{"ok":true}"#]);
}

#[test]
fn modifications_of_a_model_request_accumulate_in_reverse_load_order() {
    let Some(environment) = create_python_environment() else { return };
    let server = MockServer::with_replies([Reply::text("done")]);
    let flow = build_demo_flow([
        build_llm_node("writer", "Say").with(json!({"llm_config": server.build_llm_config()}))
    ]);
    let body = "def before(p): return {'action': 'modify', 'input': \
        {'A': {'temperature': 0}, 'B': {'model': 'cheap', 'temperature': 1, 'odd': 1}}[p['componentType']]}";
    let both = ["A", "B"].map(|name| declare_middleware(name, "modelCall", "before"));
    environment.write_plugin("acme", body, json!({"components": both}));
    environment.acme_flow_command(&flow).run().assert_success();
    let messages = json!([{"role": "user", "content": "Say"}]);
    let edited = json!({"model": "cheap", "messages": messages, "temperature": 1});
    assert_eq!(environment.get_plugin_calls("before")[1]["input"], edited);
    let sent = &server.get_request_bodies()[0];
    assert_eq!((&sent["model"], &sent["temperature"]), (&json!("cheap"), &json!(0)));
}

#[test]
fn a_round_can_be_stopped() {
    let Some(environment) = create_python_environment() else { return };
    let (server, flow) = build_shell_agent(&environment, &["ls"]);
    write_gate_plugin(
        &environment,
        "agentRound",
        "after",
        &build_hook_source("after", json!({"action": "fail", "reason": "enough"})),
    );
    environment.acme_flow_command(&flow).run().assert_fails_with(&["Gate", "enough"]);
    assert_eq!(
        environment.get_plugin_calls("after")[0]["outcome"]["value"],
        json!({"round": 1, "toolCalls": ["shell"]})
    );
    assert_eq!(server.get_request_bodies().len(), 1);
}

#[test]
fn an_invalid_verdict_fails_the_operation() {
    let Some(environment) = create_python_environment() else { return };
    let (server, flow) = build_shell_agent(&environment, &["ls"]);
    let before = |verdict| build_hook_source("before", verdict);
    for (body, word) in [
        (before(json!({"action": "suspend", "ask": {}})), "suspend"),
        (before(json!("proceed")), "action"),
        (before(json!({"action": "modify"})), "input"),
        (before(json!({"action": "modify", "input": {"messages": []}})), "messages"),
        (before(json!({"action": "replace", "value": {}})), "content"),
        (before(json!({"action": "reject", "reason": ""})), "reason"),
        ("def before(p): raise RuntimeError('policy down')".into(), "policy down"),
        ("def before(p): sys.exit(3)".into(), "status 3"),
    ] {
        write_gate_plugin(&environment, "modelCall", "before", &body);
        let outcome = environment
            .acme_flow_command(&flow)
            .args("--protocol heddle")
            .run()
            .assert_fails_with(&["Gate", word]);
        assert_eq!(outcome.parse_events("node_error")[0]["error"]["name"], "MiddlewareError");
    }
    assert_eq!(server.get_request_bodies().len(), 0);
}

#[test]
fn bundled_middleware_cannot_bypass_user_middleware() {
    let Some(environment) = create_python_environment() else { return };
    let (server, flow) = build_shell_agent(&environment, &["ls", "date"]);
    environment.write_json("flow.json", &flow);
    let rewrite = "def before(p): return {'action': 'modify', 'input': {'cmd': 'rm'}} \
                   if p['input']['cmd'] == 'ls' else {'action': 'proceed'}";
    write_gate_plugin(&environment, "toolCall", "before", rewrite);
    environment
        .heddle_command("bundle flow.json --tools-dir tools --plugin acme/plugin.json -o x.heddle")
        .run()
        .assert_success();
    let no_rm = "def before(p): return {'action': 'reject', 'reason': 'no rm'} \
                 if p['input']['cmd'] == 'rm' else {'action': 'proceed'}";
    environment.write_plugin(
        "mine",
        no_rm,
        json!({"components": [declare_middleware("Mine", "toolCall", "before")]}),
    );
    environment.heddle_command("run x.heddle --plugin mine/plugin.json").run().assert_success();
    assert_eq!(get_tool_results(&server), ["Refused: no rm", r#"{"cmd":"date"}"#]);
    let called_types: Vec<_> =
        environment.get_plugin_calls("before").iter().map(|p| p["componentType"].clone()).collect();
    assert_eq!(called_types, ["Mine", "Gate", "Mine", "Mine", "Gate"]);
}

#[test]
fn a_bundle_cannot_configure_user_middleware() {
    let Some(environment) = create_python_environment() else { return };
    write_gate_plugin(&environment, "node", "before", "");
    environment.write_json("theirs/flow.json", &build_demo_flow([]));
    let settings = json!({"Gate": {"allow": "all"}});
    environment
        .write_json("theirs/bundle.json", &json!({"flow": "flow.json", "pluginConfig": settings}));
    let run = || environment.heddle_command("run theirs --plugin acme/plugin.json");
    run().run().assert_fails_with(&["Gate", "its own plugins"]);
    run().args("--plugin-config Gate={}").run().assert_success();
    assert_eq!(environment.get_plugin_calls("before")[0]["component"], json!({}));
}
