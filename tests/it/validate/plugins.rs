//! Components whose types plugins provide.

use super::*;

fn validate_with_plugin(spec: &Value, flags: &str) -> CommandOutput {
    let environment = TestEnvironment::new();
    let schema = json!({"properties": {"maxRows": {"type": "integer"}}});
    let components = json!([
        {"componentType": "Query", "schema": schema, "outputs": build_properties(&["rows"]), "branches": ["none"]},
        {"componentType": "Scrub", "kind": "transform"},
        {"componentType": "Part", "kind": "component"},
        {"componentType": "OciGenAiConfig", "kind": "provider"},
        {"componentType": "Gate", "kind": "middleware", "seams": {"node": ["before"]}},
    ]);
    let manifest =
        json!({"name": "kit", "version": "1", "command": ["false"], "components": components});
    environment.write_json("kit/plugin.json", &manifest);
    validate_in(&environment, spec, &format!("--plugin kit/plugin.json {flags}"))
}

fn build_query_flow(fields: Value) -> Value {
    build_demo_flow([build_node("Query", "step").with(fields)])
}

#[test]
fn each_kind_is_accepted_only_in_its_fields() {
    let client = json!({"client_config": build_component("OciClientConfigWithApiKey", "client")});
    let provider = build_component("OciGenAiConfig", "oci").with(client);
    let agent = build_agent_with_config(provider.clone())
        .with(json!({"transforms": [build_component("Scrub", "scrub")]}));
    let fields =
        json!({"parts": [build_component("Part", "p")], "llm_config": provider, "helper": agent});
    validate_with_plugin(&build_query_flow(fields), "").assert_success();
    for kind in ["Scrub", "Part", "Gate", "Unheard"] {
        validate_with_plugin(&build_demo_flow([build_node(kind, "step")]), "")
            .assert_fails_with(&[kind, "\"step\""]);
    }
    for kind in ["Query", "Scrub", "Gate", "OciGenAiConfig", "Unheard"] {
        validate_with_plugin(&build_query_flow(json!({"part": build_component(kind, "p")})), "")
            .assert_fails_with(&[kind]);
    }
}

#[test]
fn the_schema_applies_to_the_serialized_component() {
    validate_with_plugin(
        &with_definitions(
            build_query_flow(json!({"max_rows": build_reference("n")})),
            json!({"n": 3}),
        ),
        "",
    )
    .assert_success();
    validate_with_plugin(&build_query_flow(json!({"max_rows": "three"})), "")
        .assert_fails_with(&["\"step\"", "maxRows"]);
}

#[test]
fn built_in_components_inside_plugin_components_are_validated() {
    validate_with_plugin(
        &build_query_flow(json!({"second": build_component("VllmConfig", "v")})),
        "",
    )
    .assert_fails_with(&["\"url\""]);
    let cyclic = json!({"part": build_component("Part", "p").with(json!({"next": build_reference("part")}))});
    validate_with_plugin(
        &with_definitions(build_query_flow(json!({"part": build_reference("part")})), cyclic),
        "",
    )
    .assert_fails_with(&["\"part\" contains itself"]);
}

#[test]
fn the_manifest_supplies_omitted_node_fields() {
    let edges = ["start step", "step end none", "step.rows end.found"];
    let build_spec = |fields| {
        build_flow(
            [
                build_start_node(&[]),
                build_node("Query", "step").with(fields),
                build_end_node(&["found"]),
            ],
            &edges,
        )
    };
    validate_with_plugin(&build_spec(json!({})), "").assert_success();
    validate_with_plugin(&build_spec(json!({"branches": ["some"], "outputs": []})), "")
        .assert_fails_with(&["no branch \"none\"", "no output \"rows\""]);
}

#[test]
fn a_middleware_llm_config_is_validated() {
    let settings = |config| format!("--plugin-config Gate={}", json!({"llm_config": config}));
    validate_with_plugin(&build_demo_flow([]), &settings(build_llm_config())).assert_success();
    validate_with_plugin(&build_demo_flow([]), &settings(build_component("OpenAiConfig", "llm")))
        .assert_fails_with(&["Gate", "model_id"]);
}
