//! Flow execution: state, data edges, templates, branches and limits.

use crate::support::model::{MockServer, Reply};
use crate::support::*;

const ECHO: &str = r#"printf '{"saw":%s}' "$(cat)""#;

fn build_typed_tool_node(name: &str, inputs: &[&str], outputs: &[&str]) -> Value {
    build_tool_node(name)
        .with(json!({"inputs": build_properties(inputs), "outputs": build_properties(outputs)}))
}

/// Returns a flow of `start`, `before`, the BranchingNode `route` and an EndNode per branch.
fn build_branching_flow(before: &[Value], route: Value, data_edges: &[&str]) -> Value {
    let route =
        build_node("BranchingNode", "route").with(json!({"mapping": {"a": "left"}})).with(route);
    let first = before.first().map_or("route", |node| node["id"].as_str().unwrap());
    let leading_edges = [format!("start {first}"), format!("{first} route")];
    let mut edges: Vec<_> =
        leading_edges.iter().take(1 + before.len()).map(String::as_str).collect();
    edges.extend(["route left left", "route other default"].iter().chain(data_edges));
    let ends = [build_node("EndNode", "left"), build_node("EndNode", "other")];
    build_flow(
        [build_start_node(&[]), route].into_iter().chain(before.to_vec()).chain(ends),
        &edges,
    )
}

fn run_to_end_node(environment: &TestEnvironment, spec: &Value, input: Value) -> Value {
    let run = environment
        .flow_command(spec)
        .input(input)
        .args("--protocol heddle")
        .run()
        .assert_success();
    run.parse_events("node_complete").last().unwrap()["nodeName"].clone()
}

#[test]
fn outputs_merge_over_the_input_and_keep_their_order() {
    let environment = TestEnvironment::new();
    environment.write_tool("one", r#"echo '{"b": 1, "7": 9007199254740993}'"#);
    environment.write_tool("two", "echo '[2]'");
    let run = environment
        .flow_command(&build_demo_flow([build_tool_node("one"), build_tool_node("two")]))
        .input(json!({"z": 0, "b": 0}))
        .run();
    assert_eq!(
        run.parse_final_state().to_string(),
        r#"{"z":0,"b":1,"7":9007199254740993,"result":[2]}"#
    );
}

#[test]
fn an_edge_value_is_visible_only_to_its_destination() {
    let environment = TestEnvironment::new();
    environment.write_tool("make", r#"echo '{"n": 2.7}'"#);
    environment.write_tool("look", ECHO);
    let nodes = [
        build_start_node(&[]),
        build_typed_tool_node("make", &[], &["n:number"]),
        build_typed_tool_node("look", &["whole:integer", "n"], &[]),
        build_end_node(&[]),
    ];
    let edges = ["start make", "make look", "look end", "make.n look.whole", "make.n look.n"];
    let state = environment.flow_command(&build_flow(nodes, &edges)).run().parse_final_state();
    assert_eq!(state, json!({"n": 2.7, "saw": {"n": "2.7", "whole": 2}}));
}

#[test]
fn the_source_that_ran_last_wins() {
    let environment = TestEnvironment::new();
    environment.write_tool("early", r#"echo '{"a": "early"}'"#);
    environment.write_tool("late", r#"echo '{"b": "late"}'"#);
    let nodes = [
        build_start_node(&[]),
        build_typed_tool_node("early", &[], &["a"]),
        build_typed_tool_node("late", &[], &["b"]),
        build_end_node(&["pick"]),
    ];
    let edges = ["start early", "early late", "late end", "late.b end.pick", "early.a end.pick"];
    assert_eq!(
        environment.flow_command(&build_flow(nodes, &edges)).run().parse_final_state()["pick"],
        "late"
    );
}

#[test]
fn a_default_overrides_only_an_unconnected_output() {
    let environment = TestEnvironment::new();
    environment.write_tool("guess", r#"echo '{"units": "imperial"}'"#);
    environment.write_tool("look", ECHO);
    let look =
        build_typed_tool_node("look", &["city", r#"units:string="metric""#, "zoom:integer=1"], &[]);
    let nodes = [
        build_start_node(&["city"]),
        build_typed_tool_node("guess", &[], &["units"]),
        look,
        build_end_node(&[]),
    ];
    let spec =
        build_flow(nodes, &["start guess", "guess look", "look end", "start.city look.city"]);
    let state = environment
        .flow_command(&spec)
        .input(json!({"city": "Oslo", "zoom": 5}))
        .run()
        .parse_final_state();
    assert_eq!(state["saw"], json!({"city": "Oslo", "zoom": 5, "units": "metric"}));
    assert_eq!(state["units"], "imperial");
}

#[test]
fn a_template_is_filled_once_and_a_missing_input_stops_before_the_model() {
    let (environment, model) =
        (TestEnvironment::new(), MockServer::with_replies([Reply::text("fine")]));
    let environment = environment.env("HEDDLE_MODEL_URL", model.get_base_url());
    let spec = build_demo_flow([build_llm_node("ask", "{{ query }} {{n}} {{other}}")]);
    environment
        .flow_command(&spec)
        .input(json!({"qeury": "x"}))
        .run()
        .assert_fails_with(&["ask", "query", "qeury"]);
    let state = environment
        .flow_command(&spec)
        .input(json!({"query": "{{n}}", "n": [1]}))
        .run()
        .parse_final_state();
    assert_eq!(state["generated_text"], "fine");
    let [request] = &model.get_request_bodies()[..] else { panic!() };
    assert_eq!(request["messages"][0]["content"], "{{n}} [1] {{other}}");
}

#[test]
fn a_branch_reads_its_input_or_the_only_string() {
    let (environment, plain) = (TestEnvironment::new(), build_branching_flow(&[], json!({}), &[]));
    assert_eq!(
        run_to_end_node(&environment, &plain, json!({"x": "b", "branching_mapping_key": "a"})),
        "left"
    );
    assert_eq!(run_to_end_node(&environment, &plain, json!({"n": 1, "x": "a"})), "left");
    assert_eq!(run_to_end_node(&environment, &plain, json!({"x": "a", "y": "a"})), "other");
    let topic = build_branching_flow(&[], json!({"inputs": build_properties(&["topic"])}), &[]);
    assert_eq!(run_to_end_node(&environment, &topic, json!({"x": "b", "topic": "a"})), "left");
    environment
        .flow_command(&topic)
        .run()
        .assert_success()
        .assert_stderr_contains(&["warning", "route", "topic"]);
}

#[test]
fn a_branch_with_a_data_edge_never_reads_an_outdated_value() {
    let environment = TestEnvironment::new();
    environment.write_tool("judge", "");
    let data_edge = "judge.verdict route.branching_mapping_key";
    let spec = build_branching_flow(
        &[build_typed_tool_node("judge", &[], &["verdict"])],
        json!({}),
        &[data_edge],
    );
    assert_eq!(
        run_to_end_node(&environment, &spec, json!({"branching_mapping_key": "a"})),
        "other"
    );
}

#[test]
fn a_loop_ends_at_the_limit() {
    let environment = TestEnvironment::new();
    let route = build_node("BranchingNode", "route").with(json!({"mapping": {"again": "back"}}));
    let spec = build_flow(
        [build_start_node(&[]), route, build_end_node(&[])],
        &["start route", "route route back", "route end default"],
    );
    environment
        .flow_command(&spec)
        .args("--set key=again")
        .run()
        .assert_fails_with(&["--max-iterations 50", "route"]);
    environment
        .flow_command(&spec)
        .args("--set key=stop --max-iterations 3")
        .run()
        .assert_success();
    environment
        .flow_command(&spec)
        .args("--set key=stop --max-iterations 2")
        .run()
        .assert_fails_with(&["--max-iterations 2"]);
}

#[test]
fn a_timeout_names_its_flag_and_the_node() {
    let environment = TestEnvironment::new();
    environment.write_tool("slow", "sleep 600");
    let spec = build_demo_flow([build_tool_node("slow")]);
    environment
        .flow_command(&spec)
        .args("--timeout 0.5")
        .run()
        .assert_fails_with(&["slow", "--timeout 0.5"]);
    environment
        .flow_command(&spec)
        .args("--tool-timeout 0.05")
        .run()
        .assert_fails_with(&["slow", "--tool-timeout 0.05"]);
}

#[test]
fn set_follows_the_declared_type_and_print_gives_bare_text() {
    let environment = TestEnvironment::new();
    environment.write_file("note.txt", "\u{feff}one\r\ntwo\n");
    let spec = build_linear_flow(
        "demo",
        [build_start_node(&["code", "count:integer"]), build_end_node(&[])],
    );
    let flags = "--set code=007 --set count=7 --set note=@note.txt --set at=@@home --set piped=-";
    let state = environment.flow_command(&spec).args(flags).stdin("in").run().parse_final_state();
    let expected =
        json!({"code": "007", "count": 7, "note": "one\r\ntwo\n", "at": "@home", "piped": "in"});
    assert_eq!(state, expected);
    assert_eq!(
        environment
            .flow_command(&spec)
            .args("--set code=x --print code")
            .run()
            .assert_success()
            .stdout,
        "x\n"
    );
    environment
        .flow_command(&spec)
        .args("--set code=x --print cod")
        .run()
        .assert_fails_with(&["\"cod\"", "\"code\""]);
    environment
        .flow_command(&spec)
        .args("--set count=many")
        .run()
        .assert_fails_with(&["--set count", "JSON"]);
    environment.flow_command(&spec).args("--set a=- --set b=-").run().assert_fails_with(&["stdin"]);
}

#[test]
fn a_yaml_input_that_is_one_text_fills_the_first_input() {
    let environment = TestEnvironment::new();
    environment.write_file("text.yaml", "|\n  one\n");
    environment.write_file("list.yaml", "- one\n");
    assert_eq!(
        environment
            .flow_command(&build_demo_flow([]))
            .args("--input @text.yaml")
            .run()
            .parse_final_state(),
        json!({"query": "one\n"})
    );
    environment
        .flow_command(&build_demo_flow([]))
        .args("--input @list.yaml")
        .run()
        .assert_fails_with(&["--input", "object"]);
}

#[test]
fn a_branch_key_is_matched_after_trimming() {
    let (environment, flow) = (TestEnvironment::new(), build_branching_flow(&[], json!({}), &[]));
    assert_eq!(run_to_end_node(&environment, &flow, json!({"key": "\n\na \n"})), "left");
    assert_eq!(run_to_end_node(&environment, &flow, json!({"key": "A"})), "other");
}

#[test]
fn a_tool_result_is_bound_to_the_declared_outputs() {
    let environment = TestEnvironment::new();
    environment.write_tool("find", r#"echo '{"name": "Ada"}'"#);
    let run_tool = |outputs: &[&str]| {
        environment
            .flow_command(&build_demo_flow([build_typed_tool_node("find", &[], outputs)]))
            .run()
    };
    assert_eq!(run_tool(&["record:object"]).parse_final_state()["record"], json!({"name": "Ada"}));
    let output = run_tool(&["name", r#"city:string="Oslo""#, "age:integer"]);
    let output = output
        .assert_stderr_contains(&["warning", "\"age\""])
        .assert_output_excludes(&["output \"city\""]);
    assert_eq!(output.parse_final_state(), json!({"name": "Ada", "city": "Oslo"}));
}

#[test]
fn each_tool_receives_the_current_values_of_a_large_state() {
    let environment = TestEnvironment::new();
    let [old, new] = ["o", "n"].map(|letter| letter.repeat(40_000));
    environment.write_json("input.json", &json!({"text": old}));
    let path = environment.write_json("output.json", &json!({"text": new}));
    environment.write_tool("replace", &format!("cat {}", path.display()));
    for name in ["first", "second"] {
        environment.write_tool(name, &format!("cat > {}", environment.path(name).display()));
    }
    let nodes = [
        build_start_node(&["text"]),
        build_tool_node("replace"),
        build_typed_tool_node("first", &["text", "copy"], &[]),
        build_typed_tool_node("second", &["copy"], &[]),
        build_end_node(&[]),
    ];
    let edges = [
        "start replace",
        "replace first",
        "first second",
        "second end",
        "start.text first.text",
        "start.text first.copy",
        "start.text second.copy",
    ];
    let state = environment
        .flow_command(&build_flow(nodes, &edges))
        .args("--input @input.json")
        .run()
        .parse_final_state();
    assert_eq!(state, json!({"text": new}));
    assert_eq!(
        environment.read_file("first").trim(),
        json!({"text": old, "copy": old}).to_string()
    );
    assert_eq!(
        environment.read_file("second").trim(),
        json!({"text": new, "copy": old}).to_string()
    );
}
