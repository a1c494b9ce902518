//! Input values: long integers, YAML text, type conversion and misspelled keys. Also Jinja.

use crate::support::*;

const LONG_INTEGER: &str = "89014103211118510720123456789012345678901";

fn build_passthrough_flow(inputs: &[&str]) -> Value {
    build_linear_flow("demo", [build_start_node(inputs), build_end_node(&[])])
}

#[test]
fn a_long_integer_keeps_its_digits_through_a_tool_and_a_session() {
    let environment = TestEnvironment::new();
    environment.write_tool("echo", "sed 's/\"id\"/\"copy\"/'");
    let nodes = [build_start_node(&["id:integer"]), build_tool_node("echo"), build_end_node(&[])];
    environment.write_json("flow.json", &build_linear_flow("demo", nodes));
    environment.write_file("input.yaml", format!("id: {LONG_INTEGER}"));
    for input in [format!("--set id={LONG_INTEGER}"), "--input @input.yaml".into()] {
        let command =
            "run flow.json --tools-dir tools --session s --session-dir sessions --print copy";
        let output = environment.heddle_command(command).args(&input).run().assert_success();
        assert_eq!(output.stdout.trim(), LONG_INTEGER);
    }
    environment
        .heddle_command("sessions show s --session-dir sessions --json")
        .run()
        .assert_stdout_contains(&[LONG_INTEGER]);
}

#[test]
fn a_long_integer_keeps_its_digits_through_a_javascript_plugin() {
    if is_program_missing("node") {
        return;
    }
    let environment = TestEnvironment::new();
    let manifest =
        json!({"name": "kit", "version": "1", "components": [{"componentType": "Copy"}]});
    environment.write_json("kit/plugin.json", &manifest);
    let handler = "execute: (input) => ({output: {copy: input.id, next: input.small + 1}})";
    environment.write_file("kit/plugin.mjs", format!("serve({{Copy: {{{handler}}}}});"));
    environment.write_json("flow.json", &build_demo_flow([build_node("Copy", "copy")]));
    let command = environment.heddle_command("run flow.json --plugin kit/plugin.json");
    let state = command
        .arg("--input")
        .arg(format!(r#"{{"id":-{LONG_INTEGER},"small":1}}"#))
        .run()
        .parse_final_state();
    assert_eq!(
        (state["copy"].to_string(), &state["next"]),
        (format!("-{LONG_INTEGER}"), &json!(2))
    );
}

#[test]
fn yaml_keeps_its_text_where_a_string_is_declared() {
    let environment = TestEnvironment::new();
    let inputs = "[{title: zip, type: string}, {title: count, type: integer}, \
                  {title: tags, type: array, items: {type: [string, 'null']}}, \
                  {title: version, type: string, default: 1.10}]";
    let flow = format!(
        "component_type: Flow\nname: demo\n\
         start_node: &start {{component_type: StartNode, name: start, inputs: {inputs}}}\n\
         nodes: [*start, &end {{component_type: EndNode, name: end}}]\n\
         control_flow_connections: [{{component_type: ControlFlowEdge, name: e, from_node: *start, to_node: *end}}]"
    );
    environment.write_file("flow.yaml", flow);
    environment
        .write_file("input.yaml", "zip: 02134\ncount: 012\ntags: [1.50, True, ~]\nother: 1.10");
    environment.write_file("zip.yaml", "02134");
    let run = |arguments| environment.heddle_command(arguments).run().parse_final_state();
    let expected = json!({"zip": "02134", "count": 12, "tags": ["1.50", "True", null], "other": 1.1, "version": "1.10"});
    assert_eq!(run("run flow.yaml --input @input.yaml"), expected);
    assert_eq!(run("run flow.yaml --input @zip.yaml")["zip"], "02134");
    environment
        .heddle_command("bundle flow.yaml --input @input.yaml -o a.heddle")
        .run()
        .assert_success();
    assert_eq!(run("run a.heddle"), expected);
}

#[test]
fn an_input_is_converted_without_loss_or_refused() {
    let environment = TestEnvironment::new();
    let mut flow = build_passthrough_flow(&[]);
    let inputs = json!([
        {"title": "count", "type": "integer"},
        {"title": "flag", "type": "boolean"},
        {"title": "rows", "type": "array", "items": {"type": "object", "properties": {"n": {"type": "number"}}}},
    ]);
    flow["$referenced_components"]["demo/start"]["inputs"] = inputs;
    environment.write_json("flow.json", &flow);
    let run = |command, input: Value| {
        environment.heddle_command(command).arg("--input").arg(input.to_string()).run()
    };
    let state = run("run flow.json", json!({"count": "3", "flag": 1, "rows": [{"n": "2.5"}]}))
        .parse_final_state();
    assert_eq!(state, json!({"count": 3, "flag": true, "rows": [{"n": 2.5}]}));
    let accepted = json!({"count": null, "undeclared": "x"});
    assert_eq!(run("run flow.json", accepted.clone()).parse_final_state(), accepted);
    for (input, message) in [
        (json!({"count": "abc"}), r#"input "count" must be of type integer, not "abc""#),
        (json!({"count": 2.9}), "not 2.9"),
        (json!({"flag": 2}), "\"flag\" must be of type boolean"),
        (json!({"rows": [{"n": 1}, {"n": []}]}), "\"rows[1].n\""),
    ] {
        run("run flow.json", input.clone()).assert_fails_with(&[message]);
        run("bundle flow.json", input).assert_fails_with(&[message]);
    }
}

#[test]
fn a_misspelled_set_key_is_refused() {
    let environment = TestEnvironment::new();
    let message = build_node("OutputMessageNode", "say").with(json!({"message": "{{texts}}"}));
    let nodes = [build_start_node(&["text=\"sample\"", "a=\"\""]), message, build_end_node(&[])];
    environment.write_json("flow.json", &build_linear_flow("demo", nodes));
    let run = |arguments: &str| {
        environment.heddle_command("run flow.json --set texts=1").args(arguments).run()
    };
    for key in ["txt", "Text", "tetx"] {
        run(&format!("--set {key}=x")).assert_fails_with(&[key, "did you mean \"text\""]);
    }
    for arguments in ["--set unrelated=x", "--set b=x", "--set text=x --set text2=y"] {
        run(arguments).assert_success();
    }
}

#[test]
fn parallel_subflows_must_agree_on_input_types() {
    let validate = |types: [&str; 2]| {
        let subflows = [("left", types[0]), ("right", types[1])].map(|(name, type_name)| {
            build_linear_flow(
                name,
                [build_start_node(&[&format!("value:{type_name}")]), build_end_node(&[])],
            )
        });
        let environment = TestEnvironment::new();
        environment.write_json(
            "flow.json",
            &build_node("ParallelFlowNode", "both").with(json!({"subflows": subflows})),
        );
        environment.heddle_command("validate flow.json").run()
    };
    validate(["array", "array"]).assert_success();
    validate(["string", "array"])
        .assert_fails_with(&["\"value\": string in \"left\" and array in \"right\""]);
}

#[test]
fn jinja_is_refused_at_its_position() {
    let environment = TestEnvironment::new();
    let validate = |fields: &str| {
        let header = "component_type: Agent\nname: a\nllm_config: {component_type: OpenAiConfig, name: m, model_id: m}";
        environment.write_file("a.yaml", format!("{header}\n{fields}"));
        environment.heddle_command("validate a.yaml").run()
    };
    validate("system_prompt: |\n  Reply {\"a\": {{x}}}\n  to {{ customer.name }}")
        .assert_fails_with(&["a.yaml:6:6:", "Jinja", "{{ customer.name"]);
    validate("system_prompt: \"\\n{% if x %}\"").assert_fails_with(&["a.yaml:4:19:"]);
    let tool =
        "{component_type: RemoteTool, name: t, url: u, http_method: POST, data: {q: ['{{a|b}}']}}";
    validate(&format!("system_prompt: Hi\ntools: [{tool}]"))
        .assert_fails_with(&["a.yaml:5:", "\"data\""]);
    validate("system_prompt: '{{\"a\": 1.5}} {x.y} 5%}'\ndescription: '{{ a.b }}'")
        .assert_success();
}
