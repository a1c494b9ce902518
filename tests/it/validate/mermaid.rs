//! `validate --graph`.

use super::*;

#[test]
fn a_shared_subflow_is_rendered_once() {
    let build_container =
        |kind, name| build_node(kind, name).with(json!({"subflow": build_reference("inner")}));
    let route = build_node("BranchingNode", "route").with(json!({"mapping": {"1": "one"}}));
    let nodes = [
        build_start_node(&[]),
        route,
        build_container("FlowNode", "once"),
        build_container("MapNode", "each"),
        build_end_node(&[]),
    ];
    let edges = ["start route", "route once one", "route each", "once end", "each end"];
    let spec = with_definitions(
        build_flow(nodes, &edges),
        json!({"inner": build_linear_flow("inner", [build_start_node(&[]), build_end_node(&[])])}),
    );
    let chart = r#"flowchart TD
  n0(["start"])
  n1{"route"}
  n2[["once<br>FlowNode"]]
  n3[["each<br>MapNode"]]
  n4(["end"])
  n0 --> n1
  n1 -->|"one"| n2
  n1 --> n3
  n2 --> n4
  n3 --> n4
  subgraph s1["inner"]
    s1n0(["start"])
    s1n1(["end"])
    s1n0 --> s1n1
  end
  n2 -.-> s1
  n3 -.-> s1
"#;
    assert_eq!(
        validate_spec(&spec, "--graph")
            .assert_success()
            .assert_stderr_contains(&["is valid"])
            .stdout,
        chart
    );
}

#[test]
fn labels_are_escaped() {
    let special_node = build_llm_node("odd", "").with(json!({"name": "é\"]<b>`#1;\n%%"}));
    validate_spec(&build_demo_flow([special_node]), "--graph")
        .assert_success()
        .assert_stdout_contains(&["n1[\"é#34;#93;#60;b#62;#96;#35;1#59; #37;#37;<br>"]);
}

#[test]
fn duplicate_names_get_unused_suffixes() {
    let nodes = [
        (build_llm_node("a", ""), "x"),
        (build_tool_node("b"), "x"),
        (build_tool_node("c"), "x#2"),
    ];
    let spec = build_demo_flow(nodes.map(|(node, name)| node.with(json!({"name": name}))));
    validate_spec(&spec, "--graph").assert_success().assert_stdout_contains(&[
        "n1[\"x<",
        "n2[\"x#35;3<",
        "n3[\"x#35;2<",
    ]);
}

#[test]
fn a_root_team_renders_its_relationships() {
    let fields =
        json!({"group_manager": build_agent("boss", &[]), "workers": [build_agent("hand", &[])]});
    validate_spec(&build_component("ManagerWorkers", "crew").with(fields), "--graph")
        .assert_success()
        .assert_stdout_contains(&[
            "n1[\"crew<br>AgentNode\"]",
            "s1n0[\"boss\"]",
            "s1n0 --> s1n1",
            "n1 -.-> s1",
        ]);
}
