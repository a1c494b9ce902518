//! Subflows, catch, maps and parallel flows.

use crate::support::*;

/// Returns a flow without data edges whose only node calls `tool`.
pub fn build_tool_subflow(tool: &str, inputs: &[&str], outputs: &[&str]) -> Value {
    build_linear_flow(
        tool,
        [build_start_node(inputs), build_tool_node(tool), build_end_node(outputs)],
    )
}

pub fn build_container_flow(kind: &str, subflow: Value) -> Value {
    build_demo_flow([build_node(kind, "outer").with(json!({"subflow": subflow}))])
}

/// Returns a script that blocks until `count` calls of it have started.
pub fn build_barrier_script(environment: &TestEnvironment, count: usize) -> String {
    let barrier_directory = environment.write_file("barrier/.keep", "").with_file_name("");
    format!(
        "touch {0}/$$; until [ $(ls {0} | wc -l) -ge {count} ]; do sleep 0.01; done",
        barrier_directory.display()
    )
}

#[test]
fn a_subflow_shares_only_what_it_declares() {
    let environment = TestEnvironment::new();
    environment.write_tool("peek", r#"printf '{"saw":%s,"scratch":1}' "$(cat)""#);
    let spec =
        build_container_flow("FlowNode", build_tool_subflow("peek", &["word"], &["saw:object"]));
    let state = environment
        .flow_command(&spec)
        .input(json!({"word": "w", "private": 1}))
        .run()
        .parse_final_state();
    assert_eq!(state, json!({"word": "w", "private": 1, "saw": {"word": "w"}}));
    environment.flow_command(&spec).run().assert_fails_with(&["outer", "word"]);
    let run = environment.flow_command(&spec).args("--set word=w --protocol heddle").run();
    assert_eq!(run.parse_events("node_start")[3]["path"], json!(["outer"]));
}

fn build_catch_flow() -> Value {
    let inner = build_tool_subflow("risky", &[], &[r#"value:string="unknown""#]);
    let guard = build_node("CatchExceptionNode", "guard").with(json!({"subflow": inner}));
    build_flow([build_start_node(&[]), guard, build_end_node(&[])], &["start guard", "guard end"])
}

#[test]
fn a_catch_node_turns_a_failure_into_defaults() {
    let environment = TestEnvironment::new();
    environment.write_tool("risky", r#"echo '{"value": "real"}'"#);
    assert_eq!(
        environment.flow_command(&build_catch_flow()).run().parse_final_state(),
        json!({"value": "real", "caught_exception_info": null})
    );
    environment.write_tool("risky", "echo 'out of paper' >&2; exit 1");
    let state = environment.flow_command(&build_catch_flow()).run().parse_final_state();
    assert_eq!(state["value"], "unknown");
    assert!(state["caught_exception_info"].as_str().unwrap().contains("out of paper"));
}

#[test]
fn a_catch_node_does_not_catch_the_run_timeout() {
    let environment = TestEnvironment::new();
    environment.write_tool("risky", "sleep 600");
    assert_eq!(
        environment
            .flow_command(&build_catch_flow())
            .args("--tool-timeout 0.05")
            .run()
            .parse_final_state()["value"],
        "unknown"
    );
    environment
        .flow_command(&build_catch_flow())
        .args("--timeout 0.2")
        .run()
        .assert_fails_with(&["--timeout"]);
}

#[test]
fn a_map_zips_arrays_and_repeats_the_rest() {
    let environment = TestEnvironment::new();
    let properties = ["a", "b", "tail:array"];
    let spec = build_container_flow(
        "MapNode",
        build_linear_flow("copy", [build_start_node(&properties), build_end_node(&properties)]),
    );
    let run = |a| {
        environment
            .flow_command(&spec)
            .input(json!({"iterated_a": a, "iterated_b": ["x", "y"], "iterated_tail": [1]}))
            .run()
    };
    let state = run(json!("-")).parse_final_state();
    assert_eq!(state["collected_a"], json!(["-", "-"]));
    assert_eq!(state["collected_b"], json!(["x", "y"]));
    assert_eq!(state["collected_tail"], json!([[1], [1]]));
    run(json!(["one"])).assert_fails_with(&["outer", "iterated_a", "iterated_b"]);
}

#[test]
fn ten_thousand_items_are_reduced() {
    let environment = TestEnvironment::new();
    let inner = build_linear_flow(
        "copy",
        [build_start_node(&["n:integer"]), build_end_node(&["n:integer"])],
    );
    environment.write_json("input.json", &json!({"iterated_n": (0..10_000).collect::<Vec<_>>()}));
    for kind in ["MapNode", "ParallelMapNode"] {
        let map =
            build_node(kind, "each").with(json!({"subflow": inner, "reducers": {"n": "sum"}}));
        let state = environment
            .flow_command(&build_demo_flow([map]))
            .args("--input @input.json")
            .run()
            .parse_final_state();
        assert_eq!(state["collected_n"], 49_995_000);
    }
}

#[test]
fn a_parallel_map_runs_concurrently_and_keeps_the_order() {
    let environment = TestEnvironment::new();
    environment.write_tool("meet", &format!("{}; cat", build_barrier_script(&environment, 3)));
    let spec = build_container_flow(
        "ParallelMapNode",
        build_tool_subflow("meet", &["n:integer"], &["n:integer"]),
    );
    let state = environment
        .flow_command(&spec)
        .input(json!({"iterated_n": [3, 1, 2]}))
        .run()
        .parse_final_state();
    assert_eq!(state["collected_n"], json!([3, 1, 2]));
}

#[test]
fn no_item_starts_after_a_failure() {
    let environment = TestEnvironment::new();
    let log = environment.write_file("log", "");
    environment.write_tool("step", &format!("tee -a {} | grep -v 2", log.display()));
    let spec =
        build_container_flow("ParallelMapNode", build_tool_subflow("step", &["n:integer"], &[]));
    let run = environment
        .flow_command(&spec)
        .input(json!({"iterated_n": [1, 2, 3]}))
        .args("--max-parallel 1")
        .run();
    run.assert_fails_with(&["outer", "run 1", "step"]);
    assert_eq!(environment.read_file("log").replace('\n', ""), r#"{"n":1}{"n":2}"#);
}

#[test]
fn parallel_flows_join_their_outputs() {
    let environment = TestEnvironment::new();
    for side in ["left", "right"] {
        environment.write_tool(
            side,
            &format!(r#"{}; echo '{{"{side}": "here"}}'"#, build_barrier_script(&environment, 2)),
        );
    }
    let flows =
        [build_tool_subflow("left", &[], &["left"]), build_tool_subflow("right", &[], &["right"])];
    let spec =
        build_demo_flow([build_node("ParallelFlowNode", "both").with(json!({"subflows": flows}))]);
    assert_eq!(
        environment.flow_command(&spec).run().parse_final_state().to_string(),
        r#"{"left":"here","right":"here"}"#
    );
}

#[test]
fn flows_nest_to_the_maximum_depth() {
    let environment = TestEnvironment::new();
    let mut spec = build_linear_flow("level0", [build_start_node(&[]), build_end_node(&[])]);
    let mut definitions = json!({});
    for level in 1..32 {
        let subflow_key = format!("flow{level}");
        definitions[&subflow_key] = spec;
        let both = json!({"subflows": [{"$component_ref": subflow_key}]});
        spec = build_linear_flow(
            &format!("level{level}"),
            [
                build_start_node(&[]),
                build_node("ParallelFlowNode", "in").with(both),
                build_end_node(&[]),
            ],
        );
    }
    let components = spec["$referenced_components"].clone().with(definitions);
    let run = environment
        .flow_command(&spec.with(json!({"$referenced_components": components})))
        .args("--protocol heddle")
        .run();
    assert_eq!(run.assert_success().parse_events("node_start").len(), 31 * 3 + 2);
}
