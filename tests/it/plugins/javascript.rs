//! The `serve` function that a JavaScript entry is given.

use crate::support::plugin::*;
use crate::support::*;

fn create_node_environment() -> Option<TestEnvironment> {
    (!is_program_missing("node")).then(TestEnvironment::new)
}

fn write_module(environment: &TestEnvironment, source: &str, fields: Value) {
    environment.write_file("acme/plugin.mjs", source);
    environment.write_plugin_manifest("acme", fields);
}

#[test]
fn a_module_imports_awaits_and_logs_before_it_serves() {
    let Some(environment) = create_node_environment() else { return };
    environment.write_file("acme/lib.mjs", "export const mark = '!';");
    let source = "import { mark } from './lib.mjs'; console.log('up'); console.table([1]); await 0;
        serve({ Probe: { end: '?', async execute({ query }, ctx) {
          return { output: { text: query + mark + this.end + ctx.node.name, env: process.env } };
        } } });";
    write_module(&environment, source, json!({}));
    let launch = environment.flow_command(&build_probe_flow()).args("--plugin acme/plugin.json");
    let state = launch.input(json!({"query": "a\u{2028}b"})).run().parse_final_state();
    assert_eq!(state["text"], "a\u{2028}b!?step");
    assert!(state["env"]["PATH"].is_null() && state["env"]["NODE_OPTIONS"].is_null(), "{state}");
    assert_eq!(environment.list_directory("acme"), ["lib.mjs", "plugin.json", "plugin.mjs"]);
}

#[test]
fn commonjs_is_the_main_module() {
    let Some(environment) = create_node_environment() else { return };
    let source =
        "serve({ Probe: { execute: () => ({ output: { main: require.main === module } }) } });";
    environment.write_file("acme/plugin.js", source);
    environment.write_plugin_manifest("acme", json!({}));
    assert_eq!(
        environment.acme_flow_command(&build_probe_flow()).run().parse_final_state()["main"],
        true
    );
}

#[test]
fn a_forked_script_keeps_its_stdout() {
    let Some(environment) = create_node_environment() else { return };
    environment.write_file("acme/helper.cjs", "console.log('from the helper')");
    let source = "import { fork } from 'node:child_process'; import { text } from 'node:stream/consumers';
        const execute = async () => ({ output: { text: await text(fork('helper.cjs', { silent: true }).stdout) } });
        serve({ Probe: { execute } });";
    write_module(&environment, source, json!({}));
    assert_eq!(
        environment.acme_flow_command(&build_probe_flow()).run().parse_final_state()["text"],
        "from the helper\n"
    );
}

#[test]
fn an_executable_entry_implements_the_protocol_itself() {
    let environment = TestEnvironment::new();
    environment.write_executable(
        "acme/plugin.js",
        "#!/bin/sh\nread a; read b; echo '{\"id\": 2, \"result\": {\"output\": {\"raw\": 1}}}'",
    );
    environment.write_plugin_manifest("acme", json!({}));
    assert_eq!(
        environment.acme_flow_command(&build_probe_flow()).run().parse_final_state()["raw"],
        1
    );
}

#[test]
fn errors_name_their_cause() {
    let Some(environment) = create_node_environment() else { return };
    let build_source =
        |code: &str| format!("serve({{ Probe: {{ execute(input, ctx) {{ {code} }} }} }});");
    for (source, substring) in [
        (build_source("throw new Error('bad row')"), "bad row"),
        (build_source("throw 'plain text'"), "plain text"),
        (build_source("const output = {}; output.self = output; return { output }"), "circular"),
        (build_source("ctx.log('info', 'x')"), "capabilities"),
        (build_source("ctx.partial({})"), "stream"),
        (build_source("console.log('seen', { n: 1 }); process.exit(4)"), "seen {\"n\":1}"),
        (build_source("console.log('first', new Error('x')); process.exit(4)"), "first Error: x"),
        ("serve({});".into(), "Probe.execute"),
        ("import './absent.mjs';".into(), "absent.mjs"),
        ("export default {};".into(), "serve()"),
    ] {
        write_module(&environment, &source, json!({}));
        environment
            .acme_flow_command(&build_probe_flow())
            .run()
            .assert_fails_with(&["acme", substring])
            .assert_output_excludes(&["data:text"]);
    }
}

#[test]
fn ctx_calls_back_and_options_serve_tools() {
    let Some(environment) = create_node_environment() else { return };
    let source = "serve({ Probe: { async execute(input, ctx) {
          ctx.log('info', 42);
          const all = await Promise.all([1, 2].map((n) => ctx.runTool('twice', { n })));
          const missing = await ctx.runTool('ghost').catch((error) => error.message.includes('ghost'));
          return { output: { all, missing } };
        } } }, {
          listTools: () => ({ tools: [{ name: 'twice', componentType: 'Probe' }] }),
          tools: { twice: ({ n }, { tool }) => ({ output: { [tool]: n * 2 } }) },
        });";
    write_module(
        &environment,
        source,
        json!({"discoverTools": true, "capabilities": ["runTool", "log"]}),
    );
    let state = environment
        .acme_flow_command(&build_probe_flow())
        .arg("--discover-tools")
        .run()
        .assert_stderr_contains(&["info: 42"])
        .parse_final_state();
    assert_eq!(state, json!({"query": "hi", "all": [{"twice": 2}, {"twice": 4}], "missing": true}));
}

#[test]
fn a_hook_receives_its_context_and_settings() {
    let Some(environment) = create_node_environment() else { return };
    let source = "serve({ Gate: { node: { after: ({ subject, outcome }, ctx) => ({ action: 'replace',
        value: { seen: [subject.nodeName, outcome.ok, ctx.admits, ctx.attempt, ctx.component] } }) } } });";
    let gate = declare_component("Gate", "middleware").with(json!({"seams": {"node": ["after"]}}));
    write_module(&environment, source, json!({"components": [gate]}));
    let state = environment
        .acme_flow_command(&build_demo_flow([]))
        .args(r#"--plugin-config Gate={"a_b":1}"#)
        .run()
        .parse_final_state();
    assert_eq!(state["seen"], json!(["end", true, ["pass", "replace", "fail"], 1, {"a_b": 1}]));
}

#[test]
fn cancel_aborts_the_signal_and_suppresses_the_response() {
    let Some(environment) = create_node_environment() else { return };
    let source = "serve({ Probe: { execute: (input, { signal }) =>
        new Promise((done) => signal.addEventListener('abort', done)) } },
        { shutdown: async () => console.log('closed') });
        setInterval(() => {}, 1000);";
    write_module(&environment, source, json!({}));
    let serve_module = concat!(env!("CARGO_MANIFEST_DIR"), "/src/service/plugin/serve.mjs");
    let mut node = environment
        .program_command("node")
        .flag("--import", serve_module)
        .arg("acme/plugin.mjs")
        .start();
    node.write_stdin(
        "{\"id\":2,\"method\":\"execute\",\"params\":{\"componentType\":\"Probe\"}}\n",
    );
    node.write_stdin("{\"id\":3,\"method\":\"cancel\",\"params\":{\"call\":2}}\n");
    wait_until(|| node.get_stdout().ends_with('\n'), || "the answer".into());
    assert_eq!(
        node.wait_for_exit()
            .assert_success()
            .assert_stderr_contains(&["closed"])
            .parse_stdout_lines(),
        [json!({"id": 3, "result": {}})]
    );
}
