//! Specs and plugin schemas whose naive validation takes exponential or quadratic work.

use super::*;

fn nest_arrays(type_names: Value, innermost: &str) -> Value {
    (0..40).fold(json!({"type": innermost}), |items, _| json!({"type": type_names, "items": items}))
}

fn connect_schemas(source: Value, target: Value) -> Value {
    let [source, target] =
        [source, target].map(|schema| json!([schema.with(json!({"title": "x"}))]));
    let start = build_start_node(&[]).with(json!({"outputs": source}));
    let end = build_end_node(&[]).with(json!({"inputs": target}));
    build_flow([start, end], &["start end", "start.x end.x"])
}

#[test]
fn repeated_type_names_are_compared_and_described_once() {
    let source = |innermost| nest_arrays(json!(["array", "array"]), innermost);
    let target = || nest_arrays(json!("array"), "integer");
    assert_valid(&connect_schemas(source("integer"), target()));
    let output = assert_invalid(&connect_schemas(source("string"), target()), &["array of ..."]);
    assert!(output.stderr.len() < 2000, "{}", output.stderr);
}

#[test]
fn a_quadratic_comparison_exhausts_the_budget() {
    let objects =
        (0..3000).map(|index| json!({"type": "object", "properties": {format!("p{index}"): {}}}));
    let union = json!({"anyOf": objects.collect::<Value>()});
    assert_invalid(&connect_schemas(union.clone(), union), &["limit of validation steps"]);
}

#[test]
fn long_diagnostics_are_truncated() {
    let name = "\u{1}".repeat(1000);
    let output = assert_invalid(
        &build_agent("a", &vec![build_component(&name, &name); 150]),
        &["not listed"],
    );
    assert!(output.stderr.len() < 50_000, "{} bytes", output.stderr.len());
}

#[test]
fn the_listed_dependencies_have_a_total_size_limit() {
    let fields = json!({"url": build_reference("url"), "http_method": "GET"});
    let tools =
        ["a", "b", "c"].map(|name| build_component("RemoteTool", name).with(fields.clone()));
    let spec = with_definitions(build_agent("a", &tools), json!({"url": "u".repeat(1 << 20)}));
    assert_invalid(&spec, &["URLs, commands", "2 MiB"]);
}

#[test]
fn patterns_share_one_budget() {
    let environment = TestEnvironment::new();
    let schema = json!({"properties": {"values": {"items": {"pattern": "a{0,9000}"}}}});
    let components = json!([{"componentType": "Step", "schema": schema}]);
    let manifest =
        json!({"name": "kit", "version": "1", "command": ["false"], "components": components});
    environment.write_json("kit/plugin.json", &manifest);
    let validate = |count| {
        let step = build_node("Step", "step").with(json!({"values": vec![""; count]}));
        validate_in(&environment, &build_demo_flow([step]), "--plugin kit/plugin.json")
    };
    validate(10).assert_success();
    validate(10_000).assert_fails_with(&["limit of steps"]);
}
