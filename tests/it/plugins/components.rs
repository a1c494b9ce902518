//! Each kind of component, and the requests that it can make.

use crate::support::model::{MockServer, Reply};
use crate::support::plugin::*;
use crate::support::*;

#[test]
fn a_node_picks_a_declared_branch() {
    let Some(environment) = create_python_environment() else { return };
    let fork = declare_component("Fork", "node").with(json!({"branches": ["left", "right"]}));
    let body = "def execute(p): return {'output': {}, 'branch': 'right'}";
    environment.write_plugin("acme", body, json!({"components": [fork]}));
    environment.write_tool("turn", r#"echo '{"turned": true}'"#);
    let nodes = [
        build_start_node(&[]),
        build_node("Fork", "fork"),
        build_tool_node("turn"),
        build_end_node(&[]),
    ];
    let flow = build_flow(nodes, &["start fork", "fork end left", "fork turn right", "turn end"]);
    assert_eq!(environment.acme_flow_command(&flow).run().parse_final_state()["turned"], true);
}

#[test]
fn run_tool_shares_the_workspace_and_reaches_the_plugins_own_tools() {
    let Some(environment) = create_python_environment() else { return };
    environment.write_tool("reader", "cat note");
    let body = "
        def execute(p):
            Path(p['workspace'], 'note').write_text('21')
            n = request_host('runTool', name='reader')['result']
            return {'output': request_host('runTool', call=None, name='double', input={'n': n})['result']}
        def callTool(p): return {'output': {'n': p['input']['n'] * 2}}";
    let tools = json!([{"name": "double", "componentType": "Probe"}]);
    environment.write_plugin("acme", body, json!({"capabilities": ["runTool"], "tools": tools}));
    assert_eq!(
        environment.acme_flow_command(&build_probe_flow()).run().parse_final_state()["n"],
        42
    );
}

#[test]
fn call_model_uses_the_llm_config_of_the_component() {
    let Some(environment) = create_python_environment() else { return };
    let body = "def execute(p): return {'output': request_host('callModel', model='other', temperature=0, \
                responseFormat='json', messages=[{'role': 'user', 'content': 'judge'}])}";
    environment.write_plugin("acme", body, json!({"capabilities": ["callModel"]}));
    let server = MockServer::with_replies([Reply::text("fine")]);
    let flow = build_demo_flow([
        build_node("Probe", "step").with(json!({"llm_config": server.build_llm_config()}))
    ]);
    assert_eq!(
        environment.acme_flow_command(&flow).run().parse_final_state()["result"]["content"],
        "fine"
    );
    let sent = &server.get_request_bodies()[0];
    assert_eq!((&sent["model"], &sent["temperature"]), (&json!("test-model"), &json!(0)));
    assert_eq!(sent["response_format"], json!({"type": "json_object"}));
    let state_without_model =
        environment.acme_flow_command(&build_probe_flow()).run().parse_final_state();
    assert!(
        state_without_model["error"]["message"].as_str().unwrap().contains("llm_config"),
        "{state_without_model}"
    );
}

#[test]
fn plugin_events_and_logs_are_run_events() {
    let Some(environment) = create_python_environment() else { return };
    let body = "
        def execute(p):
            request_host('emitEvent', name='tick', data=[1])
            request_host('log', level='warn', message='running low')
            return {'output': {}}";
    environment.write_plugin("acme", body, json!({"capabilities": ["emitEvent", "log"]}));
    environment
        .acme_flow_command(&build_probe_flow())
        .run()
        .assert_success()
        .assert_stderr_contains(&["[step] warn: running low"]);
    let output = environment
        .acme_flow_command(&build_probe_flow())
        .args("--protocol heddle")
        .run()
        .assert_success();
    assert_eq!(output.parse_events("plugin:Probe:tick")[0]["data"], json!([1]));
    assert_eq!(output.parse_events("plugin_log")[0]["nodeName"], "step");
}

#[test]
fn a_transform_rewrites_or_rejects() {
    let Some(environment) = create_python_environment() else { return };
    let server = MockServer::with_replies([Reply::text("raw")]);
    let fields = json!({"llm_config": server.build_llm_config(), "transforms": [build_component("Scrub", "s")]});
    let flow = build_demo_flow([build_agent_node(build_agent("helper", &[]).with(fields))]);
    let scrub = json!({"components": [declare_component("Scrub", "transform").with(json!({"phase": "both"}))]});
    let run_with_verdict = |verdict: &str| {
        environment.write_plugin("acme", &format!("def apply(p): return {verdict}"), scrub.clone());
        environment.acme_flow_command(&flow).run()
    };
    let rewrite = "{'action': 'modify', 'messages': [{'role': 'user', 'content': p['phase']}]}";
    assert_eq!(run_with_verdict(rewrite).parse_final_state()["result"], "post");
    assert_eq!(
        server.get_request_bodies()[0]["messages"],
        json!([{"role": "user", "content": "pre"}])
    );
    assert_eq!(
        run_with_verdict("{'action': 'reject'}").parse_final_state()["transform_reason"],
        "rejected"
    );
    run_with_verdict("{'action': 'modify'}").assert_fails_with(&["acme", "messages"]);
    run_with_verdict("{'action': 'modify', 'messages': [1]}")
        .assert_fails_with(&["acme", "messages"]);
    run_with_verdict("{'action': 'shrug'}").assert_fails_with(&["acme", "shrug"]);
}

#[test]
fn a_provider_responds_buffered_or_streamed() {
    let Some(environment) = create_python_environment() else { return };
    let body = "
        def chat(p):
            send_message(id=calls[-1], partial={'content': 'one '})
            return {'content': 'two'}";
    let local = json!({"components": [declare_component("Local", "provider").with(json!({"stream": true}))]});
    environment.write_plugin("acme", body, local.clone());
    let config = json!({"llm_config": build_component("Local", "local")});
    let flow = build_demo_flow([build_llm_node("writer", "Say {{query}}").with(config)]);
    assert_eq!(
        environment.acme_flow_command(&flow).run().parse_final_state()["generated_text"],
        "one two"
    );
    assert_eq!(
        environment.acme_flow_command(&flow).arg("--no-stream").run().parse_final_state()["generated_text"],
        "two"
    );
    environment.write_plugin("acme", "def chat(p): return {}", local);
    environment
        .acme_flow_command(&flow)
        .arg("--no-stream")
        .run()
        .assert_fails_with(&["acme", "content"]);
}

fn run_with_encoder(environment: &TestEnvironment, body: &str) -> CommandOutput {
    let lines = declare_component("Lines", "encoder")
        .with(json!({"protocol": "lines", "contentType": "a/b"}));
    let body = format!("def finishEncode(p): return [{{'data': None, 'surplus': 1}}]\n{body}");
    environment.write_plugin(
        "acme",
        &body,
        json!({"components": [lines, declare_component("Probe", "node")]}),
    );
    environment.acme_flow_command(&build_probe_flow()).args("--protocol lines").run()
}

#[test]
fn an_encoder_receives_every_event_of_a_failed_run() {
    let Some(environment) = create_python_environment() else { return };
    let body = "def encode(p): return [{'event': 'e', 'data': p['event']['type']}]\n\
                def execute(p): raise RuntimeError('on fire')";
    let lines =
        run_with_encoder(&environment, body).assert_fails_with(&["on fire"]).parse_stdout_lines();
    let ending = [json!({"event": "e", "data": "node_error"}), json!({"data": null})];
    assert!(lines.ends_with(&ending), "{lines:?}");
    environment
        .acme_flow_command(&build_probe_flow())
        .args("--protocol morse")
        .run()
        .assert_fails_with(&["morse", "lines", "heddle"]);
}

#[test]
fn a_malformed_frame_fails_the_run_and_prints_nothing() {
    let Some(environment) = create_python_environment() else { return };
    for (frames, substring) in [
        ("{}", "list"),
        ("[{'data': 1}, {'event': 'e'}]", "data"),
        ("[{'event': 'a\\nb', 'data': 1}]", "event"),
    ] {
        let output = run_with_encoder(&environment, &format!("def encode(p): return {frames}"));
        assert_eq!(output.assert_fails_with(&["acme", substring]).stdout, "");
    }
    assert_eq!(environment.get_plugin_calls("finishEncode").len(), 0);
}
