//! `heddle validate`: valid specs, and the cause, location and hint of each error.

mod components;
mod limits;
mod mermaid;
mod graph;
mod plugins;
mod references;

use crate::support::*;

fn validate_spec(spec: &Value, flags: &str) -> CommandOutput {
    validate_in(&TestEnvironment::new(), spec, flags)
}

fn validate_in(environment: &TestEnvironment, spec: &Value, flags: &str) -> CommandOutput {
    environment.write_file("flow.json", format!("{spec:#}"));
    environment.heddle_command(format!("validate flow.json {flags}").trim_end()).run()
}

#[track_caller]
fn assert_valid(spec: &Value) -> CommandOutput {
    validate_spec(spec, "").assert_success()
}

#[track_caller]
fn assert_invalid(spec: &Value, expected_messages: &[&str]) -> CommandOutput {
    validate_spec(spec, "").assert_fails_with(expected_messages)
}

fn build_reference(key: &str) -> Value {
    json!({"$component_ref": key})
}

/// Returns `spec` with `entries` added to its `$referenced_components`.
fn with_definitions(mut spec: Value, entries: Value) -> Value {
    let table = spec.get("$referenced_components").cloned().unwrap_or(json!({}));
    spec["$referenced_components"] = table.with(entries);
    spec
}

/// Returns a root agent whose `llm_config` is `config`.
fn build_agent_with_config(config: Value) -> Value {
    build_agent("helper", &[]).with(json!({"llm_config": config}))
}

#[test]
fn a_valid_spec_is_named_and_nothing_runs() {
    let environment = TestEnvironment::new();
    environment.write_tool("mark", "touch \"$HOME/ran\"");
    let config = build_llm_config().with(json!({"api_key": "$ABSENT"}));
    let spec = build_demo_flow([
        build_tool_node("mark"),
        build_agent_node(build_agent_with_config(config)),
    ]);
    let output = validate_in(&environment, &spec, "--tools-dir tools").assert_success();
    assert_eq!((&*output.stdout, &*output.stderr), ("flow.json: \"demo\" is valid\n", ""));
    assert!(environment.list_directory(&environment.home).is_empty());
}

#[test]
fn errors_are_listed_in_document_order_with_locations() {
    let environment = TestEnvironment::new();
    let lines = [
        "component_type: Agent",
        "name: helper",
        "system_prompt: [Be, kind]",
        "llm_config:",
        "  component_type: VllmConfig",
        "  name: local",
        "  model_id: 3.10",
        "  api_type: telepathy",
        "inputs: [{title: é, type: strng}]",
    ];
    environment.write_file("agent.yaml", lines.join("\r\n"));
    let output = environment.heddle_command("validate agent.yaml").run().assert_fails_with(&[
        "\"url\"",
        "telepathy",
        "strng",
    ]);
    let errors = output.stderr.lines().filter_map(|line| line.strip_prefix("agent.yaml:"));
    let locations: Vec<_> = errors.filter_map(|line| line.split(": ").next()).collect();
    assert_eq!(locations, ["3:16", "5:3", "8:13", "9:27"]);
}

#[test]
fn field_errors_suppress_graph_errors() {
    let spec = |prompt: Value| {
        let ask = build_llm_node("ask", "").with(json!({"prompt_template": prompt}));
        build_flow(
            [build_start_node(&[]), ask, build_tool_node("island"), build_end_node(&[])],
            &["start ask", "ask end"],
        )
    };
    assert_invalid(&spec(json!(7)), &["prompt_template"]).assert_output_excludes(&["island"]);
    assert_invalid(&spec(json!("hi")), &["island"]);
}

#[test]
fn the_error_list_is_truncated() {
    let spec = build_agent("helper", &vec![json!(7); 3000]);
    let output = assert_invalid(&spec, &["stopped after 100 problems"]);
    assert_eq!(output.stderr.matches("must be a tool").count(), 100);
}

#[test]
fn nulls_unknown_fields_and_camel_case_are_tolerated() {
    let config =
        build_component("VllmConfig", "").with(json!({"modelId": "m", "url": "u", "hue": 1}));
    let metadata = json!({"component_type": "Nonsense", "a": build_reference("nowhere")});
    assert_valid(
        &build_agent_with_config(config)
            .with(json!({"inputs": null, "id": null, "metadata": metadata})),
    );
}

#[test]
fn a_misspelling_gets_a_suggestion() {
    assert_invalid(
        &build_demo_flow([build_node("LlmNod", "ask")]),
        &["\"ask\"", "did you mean \"LlmNode\""],
    );
    let ask = build_node("LlmNode", "ask")
        .with(json!({"llm_config": build_llm_config(), "prompt_templte": "hi"}));
    assert_invalid(
        &build_demo_flow([ask]),
        &["\"prompt_template\"", "is \"prompt_templte\" a misspelling"],
    );
}

#[test]
fn versions_pass_warn_or_are_refused() {
    let version = |field: &str, version: &str| build_demo_flow([]).with(json!({field: version}));
    for known in ["25.3.0", "25.10.2", "26.3.1"] {
        assert_valid(&version("agentspec_version", known)).assert_output_excludes(&[known]);
    }
    assert_valid(&version("agentspec_version", "26.3.2"))
        .assert_stderr_contains(&["warning", "26.3.2"]);
    for bad in ["25.2.9", "26.1", "26.+1.0", "2026.1.0", "newest"] {
        assert_invalid(&version("air_version", bad), &[bad, "25.3.0"]);
    }
    assert_valid(&build_agent_with_config(
        build_llm_config().with(json!({"agentspec_version": "1"})),
    ));
}

#[test]
fn tools_are_checked_only_if_a_tools_directory_is_given() {
    let environment = TestEnvironment::new();
    environment.write_tool("present", "cat");
    let builtin =
        build_component("BuiltinTool", "search").with(json!({"tool_type": "lost_builtin"}));
    let tools = [
        build_server_tool("lost_inner", &[], &[]),
        builtin,
        build_component("ClientTool", "person"),
    ];
    let inner = build_linear_flow(
        "inner",
        [
            build_start_node(&[]),
            build_agent_node(build_agent("helper", &tools)),
            build_end_node(&[]),
        ],
    );
    let nested = build_node("FlowNode", "nested").with(json!({"subflow": inner}));
    let spec = build_demo_flow([build_tool_node("present"), build_tool_node("presnet"), nested]);
    validate_in(&environment, &spec, "").assert_success().assert_stdout_contains(&["--tools-dir"]);
    validate_in(&environment, &spec, "--tools-dir tools")
        .assert_fails_with(&["lost_inner", "lost_builtin", "did you mean \"present\""])
        .assert_output_excludes(&["person"]);
}

#[test]
fn a_single_component_validates_but_neither_runs_nor_packs() {
    let environment = TestEnvironment::new();
    for component in [
        build_llm_node("lone", "hi"),
        build_server_tool("lone", &[], &[]),
        build_llm_config().with(json!({"name": "lone"})),
    ] {
        validate_in(&environment, &component, "")
            .assert_success()
            .assert_stdout_contains(&["lone"]);
        for command in ["run flow.json", "bundle flow.json"] {
            environment
                .heddle_command(command)
                .run()
                .assert_fails_with(&["\"lone\" cannot run by itself"]);
        }
    }
    assert_invalid(&build_component("VllmConfig", "lone"), &["model_id", "url"]);
    assert_invalid(&json!([]), &["the spec must be a Flow"]);
    assert_invalid(
        &with_definitions(json!({}), json!({"a": build_llm_config()})),
        &["component_type", "--components"],
    );
}
