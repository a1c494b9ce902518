//! References, `--components`, redacted secrets, and the limits on reference expansion.

use super::*;

/// Returns the entries `k0` to `k{count}`. `link` builds each from a reference to the next.
fn build_reference_chain(count: usize, last: Value, link: impl Fn(usize, Value) -> Value) -> Value {
    let entries = (0..count).map(|index| {
        (format!("k{index}"), link(index, build_reference(&format!("k{}", index + 1))))
    });
    entries.chain([(format!("k{count}"), last)]).collect()
}

/// Returns flows nested `depth` levels below the root, each of which runs the next twice.
fn build_nested_flows(depth: usize) -> Value {
    let flows = build_reference_chain(depth, build_demo_flow([]), |index, inner| {
        let twice =
            ["a", "b"].map(|name| build_node("FlowNode", name).with(json!({"subflow": inner})));
        build_linear_flow(
            &format!("f{index}"),
            [&[build_start_node(&[])], &twice[..], &[build_end_node(&[])]].concat(),
        )
    });
    with_definitions(build_reference("k0"), flows)
}

fn build_post_node(data: Value) -> Value {
    build_node("ApiNode", "call").with(json!({"url": "u", "http_method": "POST", "data": data}))
}

#[test]
fn a_reference_resolves_to_any_value_in_any_table() {
    let config = with_definitions(
        build_llm_config().with(json!({"model_id": build_reference("id")})),
        json!({"text": "Hi"}),
    );
    let agent = build_agent_with_config(build_reference("alias"))
        .with(json!({"system_prompt": build_reference("text")}));
    let entries =
        json!({"top": agent, "alias": build_reference("model"), "model": config, "id": "m"});
    assert_valid(&with_definitions(build_reference("top"), entries))
        .assert_stdout_contains(&["helper"]);
}

#[test]
fn undefined_duplicate_and_cyclic_keys_are_named() {
    let build_spec =
        |entries| with_definitions(build_agent_with_config(build_reference("model")), entries);
    assert_invalid(
        &build_spec(json!({"modle": build_llm_config()})),
        &["\"model\"", "did you mean \"modle\""],
    );
    assert_invalid(
        &build_spec(json!({"model": with_definitions(build_llm_config(), json!({"model": 1}))})),
        &["\"model\" is defined twice"],
    );
    let cycle = json!({"model": build_reference("tail"), "tail": build_reference("model")});
    assert_invalid(&build_spec(cycle), &["cycle: \"model\", \"tail\""]);
    let cyclic = build_demo_flow([
        build_node("FlowNode", "again").with(json!({"subflow": build_reference("main")}))
    ]);
    assert_invalid(
        &with_definitions(build_reference("main"), json!({"main": cyclic})),
        &["\"main\" contains itself"],
    );
    let data = with_definitions(
        build_post_node(build_reference("list")),
        json!({"list": [build_reference("list")]}),
    );
    assert_invalid(&data, &["\"list\" contains itself"]);
}

#[test]
fn a_long_chain_of_references_is_followed() {
    assert_valid(&with_definitions(
        build_agent_with_config(build_reference("k0")),
        build_reference_chain(50_000, build_llm_config(), |_, next| next),
    ));
}

#[test]
fn shared_flows_are_read_once_and_nest_32_deep() {
    assert_valid(&build_nested_flows(32));
    assert_invalid(&build_nested_flows(33), &["more than 32 deep"]);
    assert_invalid(&build_nested_flows(1000), &["more than 32 deep"]);
}

#[test]
fn a_cached_flow_still_counts_toward_the_depth_limit() {
    let build_container =
        |name, key| build_node("FlowNode", name).with(json!({"subflow": build_reference(key)}));
    let spec = build_linear_flow(
        "top",
        [
            build_start_node(&[]),
            build_container("near", "k20"),
            build_container("far", "k0"),
            build_end_node(&[]),
        ],
    );
    assert_invalid(
        &with_definitions(spec, build_nested_flows(32)["$referenced_components"].take()),
        &["more than 32 deep"],
    );
}

#[test]
fn excessive_nesting_and_expansion_are_rejected() {
    let deep = build_reference_chain(5000, json!(0), |_, next| json!([next]));
    assert_invalid(
        &with_definitions(build_post_node(build_reference("k0")), deep),
        &["more than 250 deep"],
    );
    let teams = build_reference_chain(5000, build_agent("last", &[]), |_, next| {
        build_component("ManagerWorkers", "team")
            .with(json!({"group_manager": build_agent_with_config(build_llm_config()), "workers": [next]}))
    });
    assert_invalid(&with_definitions(build_reference("k0"), teams), &["more than 250 deep"]);
    let bomb = build_reference_chain(40, json!("x".repeat(10_000)), |_, next| json!([next, next]));
    let output = assert_invalid(
        &with_definitions(build_post_node(build_reference("k0")), bomb),
        &["references expanded"],
    );
    assert_eq!(output.stderr.matches("error").count(), 1);
}

#[test]
fn component_files_supply_only_undefined_references() {
    let environment = TestEnvironment::new();
    let agent = build_agent_with_config(build_reference("model"))
        .with(json!({"system_prompt": build_reference("text")}));
    let spec = with_definitions(agent, json!({"text": "Hi"}));
    environment.write_json(
        "parts.json",
        &with_definitions(json!({}), json!({"model": build_llm_config(), "text": 7})),
    );
    environment.write_file(
        "bad.yaml",
        "$referenced_components:\n  model: {component_type: OpenAiConfig, name: a}",
    );
    validate_in(&environment, &spec, "").assert_fails_with(&["\"model\"", "--components"]);
    validate_in(&environment, &spec, "--components parts.json --components bad.yaml")
        .assert_success();
    validate_in(&environment, &spec, "--components bad.yaml")
        .assert_fails_with(&["bad.yaml:2:10:", "model_id"]);
    environment.write_json("other.json", &build_llm_config());
    validate_in(&environment, &spec, "--components other.json")
        .assert_fails_with(&["other.json", "$referenced_"]);
}

#[test]
fn a_merged_spec_keeps_yaml_text_and_omits_unused_entries() {
    let environment = TestEnvironment::new();
    environment.write_json("flow.json", &build_agent_with_config(build_reference("model")));
    let entries = [
        "$referenced_components:",
        "  model: {component_type: OpenAiConfig, name: a, model_id: 3.10}",
        "  unused: {component_type: OpenAiConfig, name: b, model_id: x, api_key: sk-private}",
    ];
    environment.write_file("parts.yaml", entries.join("\n"));
    environment
        .heddle_command("bundle flow.json --components parts.yaml -o a.heddle")
        .run()
        .assert_success();
    assert_eq!(
        environment.heddle_command("inspect a.heddle --json").run().parse_stdout()["models"][0]["model"],
        "3.10"
    );
}

#[test]
fn a_redacted_secret_becomes_an_environment_variable() {
    let environment = TestEnvironment::new();
    let build_spec = |key: &str| {
        let fields =
            json!({"id": "7f", "model_id": "m", "url": "u", "api_key": build_reference(key)});
        build_agent_with_config(build_component("VllmConfig", "my llm-2").with(fields))
    };
    assert_invalid(&build_spec("other.api_key"), &["other.api_key"]);
    assert_invalid(&build_spec("7f.url"), &["7f.url"]);
    environment.write_json("flow.json", &build_spec("7f.api_key"));
    environment.heddle_command("bundle flow.json -o a.heddle").run().assert_success();
    let report = environment.heddle_command("inspect a.heddle --json").run().parse_stdout();
    assert_eq!(report["env"], json!(["HEDDLE_SECRET_MY_LLM_2_API_KEY"]));
}

#[test]
fn a_literal_secret_validates_but_is_neither_packed_nor_printed() {
    let environment = TestEnvironment::new();
    let config = |kind: &str, url: &str| {
        build_component(kind, "llm")
            .with(json!({"model_id": "m", "url": url, "api_key": "sk-private"}))
    };
    let pack = |spec: &Value| {
        assert_valid(spec);
        environment.write_json("flow.json", spec);
        environment.heddle_command("bundle flow.json").run().assert_output_excludes(&["sk-private"])
    };
    pack(&build_agent_with_config(config("VllmConfig", "127.0.0.2:8000"))).assert_success();
    for exposed in [
        build_agent_with_config(config("VllmConfig", "http://localhost.invalid/")),
        build_agent_with_config(config("OpenAiConfig", "http://localhost/")),
        with_definitions(
            build_agent_with_config(build_llm_config()),
            json!({"unused": config("VllmConfig", "llm.invalid")}),
        ),
    ] {
        pack(&exposed).assert_fails_with(&["api_key", "$NAME"]);
    }
    let build_spec_with_header = |value| {
        build_demo_flow([
            build_post_node(json!({})).with(json!({"sensitive_headers": {"X-Key": value}}))
        ])
    };
    pack(&build_spec_with_header("Bearer ${TOKEN}")).assert_success();
    pack(&build_spec_with_header("sk-private")).assert_fails_with(&["X-Key", "sensitive_headers"]);
}
