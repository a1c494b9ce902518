//! What is checked before a plugin starts: manifests, tools and settings.

use crate::support::plugin::*;
use crate::support::*;

fn build_validate_command(environment: &TestEnvironment) -> TestCommand {
    environment.write_json("flow.json", &build_probe_flow());
    environment.heddle_command("validate flow.json --plugin acme/plugin.json")
}

/// Writes a manifest whose program does not exist.
fn write_unstartable_manifest(environment: &TestEnvironment, name: &str, fields: Value) {
    environment.write_plugin_manifest(name, json!({"command": ["no-such-program"]}).with(fields));
}

fn build_components_with_probe(kind: &str, fields: Value) -> Value {
    json!({"components": [declare_component("Probe", "node"), declare_component("Odd", kind).with(fields)]})
}

fn build_served_tool(fields: Value) -> Value {
    json!({"tools": [json!({"name": "look", "componentType": "Probe"}).with(fields)]})
}

#[test]
fn each_manifest_error_names_its_location_and_field() {
    let environment = TestEnvironment::new();
    environment.write_executable("outside.sh", "");
    environment.write_file("acme/plain.txt", "");
    std::os::unix::fs::symlink("../outside.sh", environment.path("acme/link.sh")).unwrap();
    write_unstartable_manifest(&environment, "acme", json!({"unknown": 1}));
    build_validate_command(&environment).run().assert_success();
    let deep = (0..16).fold(json!({}), |inner, _| json!({"items": inner}));
    let encoder = |protocol| {
        build_components_with_probe("encoder", json!({"protocol": protocol, "contentType": "a"}))
    };
    for (fields, substring) in [
        (json!({"version": 1}), "version"),
        (json!({"command": "./main.py"}), "command"),
        (json!({"command": null}), "plugin.mjs"),
        (json!({"command": ["./plain.txt"]}), "chmod +x"),
        (json!({"capabilities": ["readSecrets"]}), "readSecrets"),
        (json!({"discoverTools": "yes"}), "discoverTools"),
        (json!({"components": [], "files": [{"path": "plain.txt"}]}), "--mount"),
        (json!({"files": [{"path": "link.sh"}]}), "outside"),
        (json!({"files": [{"path": "plain.txt", "dest": "../up"}]}), "../up"),
        (json!({"files": vec![json!({"path": "plain.txt"}); 65]}), "64"),
        (build_components_with_probe("gadget", json!({})), "gadget"),
        (build_components_with_probe("node", json!({"componentType": "has-dash"})), "has-dash"),
        (build_components_with_probe("node", json!({"componentType": "MapNode"})), "MapNode"),
        (build_components_with_probe("node", json!({"componentType": "Probe"})), "already"),
        (build_components_with_probe("node", json!({"stream": true})), "stream"),
        (build_components_with_probe("node", json!({"files": []})), "files"),
        (build_components_with_probe("node", json!({"inputs": [{"title": "a"}]})), "type"),
        (build_components_with_probe("node", json!({"schema": {"pattern": "(?=a)"}})), "(?="),
        (build_components_with_probe("transform", json!({"phase": "during"})), "during"),
        (build_components_with_probe("middleware", json!({"seams": {}})), "seams"),
        (
            build_components_with_probe("middleware", json!({"seams": {"onStart": ["before"]}})),
            "onStart",
        ),
        (
            build_components_with_probe("middleware", json!({"seams": {"nodeError": ["before"]}})),
            "nodeError",
        ),
        (encoder("Big_Name"), "Big_Name"),
        (encoder("heddle"), "built in"),
        (
            json!({"components": [declare_component("A", "store"), declare_component("B", "store")]}),
            "store",
        ),
        (build_served_tool(json!({"path": "plain.txt"})), "exactly one"),
        (build_served_tool(json!({"componentType": "Absent"})), "Absent"),
        (build_served_tool(json!({"componentType": null, "path": "../outside.sh"})), "outside"),
        (build_served_tool(json!({"inputSchema": {"type": "string"}})), "inputSchema"),
        (build_served_tool(json!({"outputSchema": deep})), "16"),
        (build_served_tool(json!({"inputSchema": {"title": "x".repeat(70_000)}})), "64 KiB"),
    ] {
        write_unstartable_manifest(&environment, "acme", fields);
        build_validate_command(&environment).run().assert_fails_with(&[
            "acme/plugin.json:",
            "\"acme\"",
            substring,
        ]);
    }
}

#[test]
fn errors_of_all_manifests_are_reported_together() {
    let environment = TestEnvironment::new();
    write_unstartable_manifest(
        &environment,
        "acme",
        json!({"version": "", "capabilities": ["fly"]}),
    );
    write_unstartable_manifest(&environment, "second", json!({}));
    let output = build_validate_command(&environment).args("--plugin second/plugin.json").run();
    output.assert_fails_with(&["version", "fly", "second/plugin.json:", "already provided"]);
}

#[test]
fn a_manifest_saved_on_windows_loads() {
    let environment = TestEnvironment::new();
    write_unstartable_manifest(&environment, "acme", json!({}));
    let saved =
        format!("\u{feff}{}", environment.read_file("acme/plugin.json").replace('\n', "\r\n"));
    environment.write_file("acme/plugin.json", saved);
    build_validate_command(&environment).run().assert_success();
}

#[test]
fn an_in_process_module_is_rejected() {
    let environment = TestEnvironment::new();
    environment
        .flow_command(&build_probe_flow())
        .args("--plugin kit.mjs")
        .run()
        .assert_fails_with(&["kit.mjs", "manifest"]);
}

#[test]
fn a_program_outside_the_plugin_directory_runs_but_does_not_pack() {
    let environment = TestEnvironment::new();
    environment.write_executable("shared.sh", "#!/bin/sh\n");
    environment.write_plugin_manifest("acme", json!({"command": ["../shared.sh"]}));
    build_validate_command(&environment).run().assert_success();
    environment
        .heddle_command("bundle flow.json --plugin acme/plugin.json")
        .run()
        .assert_fails_with(&["acme", "shared.sh"]);
}

#[test]
fn path_tools_and_files_are_packed_and_need_no_process() {
    let environment = TestEnvironment::new();
    environment.write_executable("acme/bin/reader", "#!/bin/sh\ncat data/a.json\n");
    environment.write_file("acme/data/a.json", r#"{"text": "shipped"}"#);
    let tools = json!([{"name": "peek", "path": "bin/reader"}]);
    environment.write_plugin_manifest(
        "acme",
        json!({"components": [], "tools": tools, "files": [{"path": "data/"}]}),
    );
    environment.write_json("flow.json", &build_demo_flow([build_tool_node("peek")]));
    environment
        .heddle_command("bundle flow.json --plugin acme/plugin.json -o x.heddle")
        .run()
        .assert_success();
    std::fs::remove_dir_all(environment.path("acme")).unwrap();
    assert_eq!(
        environment.heddle_command("run x.heddle").run().parse_final_state()["text"],
        "shipped"
    );
}

#[test]
fn a_file_shadows_a_served_tool_only_with_shadows() {
    let environment = TestEnvironment::new();
    environment.write_tool("look", r#"echo '{"from": "file"}'"#);
    let flow = build_demo_flow([build_tool_node("look")]);
    write_unstartable_manifest(&environment, "acme", build_served_tool(json!({})));
    environment.acme_flow_command(&flow).run().assert_fails_with(&["look", "shadows"]);
    write_unstartable_manifest(&environment, "acme", build_served_tool(json!({"shadows": true})));
    assert_eq!(environment.acme_flow_command(&flow).run().parse_final_state()["from"], "file");
}

#[test]
fn a_missing_tool_is_explained() {
    let environment = TestEnvironment::new();
    environment.write_file("tools/unset.py", "");
    environment.write_tool("search", "cat");
    for (name, hint) in [("unset", "chmod +x tools/unset.py"), ("serach", "\"search\"")] {
        environment
            .flow_command(&build_demo_flow([build_tool_node(name)]))
            .run()
            .assert_fails_with(&[name, hint]);
    }
    environment.write_executable("tools/search.py", "");
    environment
        .flow_command(&build_demo_flow([]))
        .run()
        .assert_fails_with(&["search.py", "search.sh"]);
}

#[test]
fn discovery_needs_the_flag_and_its_process_serves_the_run() {
    let Some(environment) = create_python_environment() else { return };
    let body = |name: &str| {
        format!(
            "def listTools(p): return {{'tools': [{{'name': '{name}', 'componentType': 'Probe'}}]}}\n\
             def callTool(p): return {{'output': {{'by': p['tool']}}}}"
        )
    };
    environment.write_plugin("acme", &body("late"), json!({"discoverTools": true}));
    environment.write_json("flow.json", &build_demo_flow([build_tool_node("late")]));
    environment
        .heddle_command("bundle flow.json --plugin acme/plugin.json --discover-tools -o x.heddle")
        .run()
        .assert_success();
    environment
        .heddle_command("run x.heddle")
        .run()
        .assert_fails_with(&["acme", "--discover-tools"]);
    assert_eq!(
        environment.heddle_command("run x.heddle --discover-tools").run().parse_final_state()["by"],
        "late"
    );
    assert_eq!(environment.get_plugin_pids().len(), 2);
    for name in ["bad name", "look"] {
        environment.write_plugin(
            "acme",
            &body(name),
            build_served_tool(json!({})).with(json!({"discoverTools": true})),
        );
        build_validate_command(&environment)
            .arg("--discover-tools")
            .run()
            .assert_fails_with(&["acme", name]);
    }
}

#[test]
fn settings_must_match_a_loaded_middleware() {
    let environment = TestEnvironment::new();
    let schema = json!({"required": ["mode"], "properties": {"mode": {"enum": ["fast"]}}});
    let gate = json!({"seams": {"node": ["before"]}, "schema": schema});
    write_unstartable_manifest(
        &environment,
        "acme",
        build_components_with_probe("middleware", gate),
    );
    let fast = r#"--plugin-config Odd={"mode":"fast"}"#;
    build_validate_command(&environment).args(fast).run().assert_success();
    build_validate_command(&environment).run().assert_fails_with(&["Odd", "mode"]);
    build_validate_command(&environment)
        .args(fast)
        .args(fast)
        .run()
        .assert_fails_with(&["Odd", "twice"]);
    for (setting, name) in [("Probe={}", "Probe"), ("Od={}", "\"Od\"")] {
        build_validate_command(&environment)
            .args(fast)
            .flag("--plugin-config", setting)
            .run()
            .assert_fails_with(&[name]);
    }
}
