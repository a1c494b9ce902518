//! Graph validation, and the type compatibility of data edges.

use super::*;

fn build_prompt_node(name: &str) -> Value {
    build_llm_node(name, "About {{topic}}")
}

fn build_branching_node(mapping: Value) -> Value {
    build_node("BranchingNode", "route").with(json!({"mapping": mapping}))
}

#[test]
fn the_start_node_is_unique_and_has_one_outgoing_edge() {
    let build_spec = |edges: &[&str]| {
        build_flow([build_start_node(&[]), build_prompt_node("ask"), build_end_node(&[])], edges)
    };
    assert_valid(&build_spec(&["start ask next", "ask ask", "ask end"]));
    assert_invalid(
        &build_spec(&["start ask", "start end", "ask end"]),
        &["a StartNode has one outgoing edge"],
    );
    assert_invalid(&build_spec(&["start ask", "ask start", "ask end"]), &["no edge may enter"]);
    assert_invalid(&build_spec(&["start end", "end ask", "ask end"]), &["no edge may leave"]);
    assert_invalid(&build_spec(&["start ask", "ask ask"]), &["reaches no EndNode"]);
    let two = build_flow(
        [build_start_node(&[]), build_node("StartNode", "again"), build_end_node(&[])],
        &["start end", "again end"],
    );
    assert_invalid(&two, &["\"again\" is the second"]);
    assert_invalid(
        &build_linear_flow("demo", [build_prompt_node("ask"), build_end_node(&[])]),
        &["start_node", "LlmNode \"ask\""],
    );
    assert_invalid(&build_demo_flow([]).with(json!({"name": ""})), &["\"name\" is empty"]);
}

#[test]
fn unreachable_nodes_and_missing_edges_are_listed_together() {
    let nodes = [
        build_start_node(&[]),
        build_branching_node(json!({"x": "x"})),
        build_prompt_node("stuck"),
        build_prompt_node("island"),
        build_end_node(&[]),
    ];
    let edges = ["start route", "route stuck x", "route end default", "island end"];
    assert_invalid(
        &build_flow(nodes, &edges),
        &["\"stuck\" has no outgoing edge", "\"island\" is unreachable"],
    );
}

#[test]
fn an_edge_joins_nodes_that_the_flow_lists() {
    let mut spec = build_demo_flow([build_prompt_node("ask")]);
    spec["nodes"].as_array_mut().unwrap().remove(1);
    assert_invalid(&spec, &["LlmNode \"ask\", which is not in \"nodes\""]);
}

#[test]
fn nodes_are_identified_by_id_and_share_a_name_only_across_types() {
    let mut spec = build_demo_flow([]);
    spec["start_node"] = spec["$referenced_components"]["demo/start"].clone();
    spec["nodes"].as_array_mut().unwrap().push(build_reference("demo/end"));
    assert_valid(&spec);
    let named = |node: Value| node.with(json!({"name": "twin"}));
    assert_valid(&build_demo_flow([named(build_prompt_node("a")), named(build_tool_node("b"))]));
    assert_invalid(
        &build_demo_flow([named(build_prompt_node("a")), named(build_prompt_node("b"))]),
        &["LlmNode \"twin\"", "twice"],
    );
}

#[test]
fn labels_and_branches_agree() {
    let build_spec = |edges: &[&str]| {
        let nodes = [
            build_start_node(&[]),
            build_branching_node(json!({"a": "left", "b": "right"})),
            build_end_node(&[]),
        ];
        build_flow(nodes, &[&["start route"], edges].concat())
    };
    assert_valid(&build_spec(&["route end left", "route end right", "route end default"]));
    assert_valid(&build_spec(&["route end left", "route end next"]));
    assert_invalid(
        &build_spec(&["route end left"]),
        &["\"route\" has no edge for its branch \"right\""],
    );
    assert_invalid(
        &build_spec(&["route end", "route end up"]),
        &["no branch \"up\"", "\"left\", \"right\""],
    );
    assert_invalid(
        &build_flow([build_start_node(&[]), build_end_node(&[])], &["start end aside"]),
        &["no branch \"aside\""],
    );
}

#[test]
fn subflow_end_nodes_define_the_branches() {
    let inner = build_linear_flow(
        "inner",
        [build_start_node(&[]), build_end_node(&[]).with(json!({"branch_name": "done"}))],
    );
    let build_spec = |kind: &str, branch: &str| {
        let build_container = build_node(kind, "holder").with(json!({"subflow": inner}));
        build_flow(
            [build_start_node(&[]), build_container, build_end_node(&[])],
            &["start holder", &format!("holder end {branch}")],
        )
    };
    assert_valid(&build_spec("FlowNode", "done"));
    assert_valid(&build_spec("CatchExceptionNode", "caught_exception_branch"));
    assert_invalid(&build_spec("FlowNode", "caught_exception_branch"), &["its branches: \"done\""]);
    assert_invalid(&build_spec("MapNode", "done"), &["its branches: \"next\""]);
}

#[test]
fn a_data_edge_requires_existing_compatible_properties() {
    let build_spec = |edge: &str| {
        build_flow(
            [build_start_node(&["words", "count:integer"]), build_end_node(&["amount:number"])],
            &["start end", edge],
        )
    };
    assert_valid(&build_spec("start.count end.amount"));
    assert_invalid(
        &build_spec("start.words end.amount"),
        &["\"words\"", "incompatible", "\"amount\""],
    );
    assert_invalid(
        &build_spec("start.nil end.void"),
        &["no output \"nil\"", "no input \"void\"", "\"count\""],
    );
}

#[test]
fn each_node_derives_what_it_does_not_declare() {
    let build_subflow = |name: &str, output: &str| {
        build_linear_flow(name, [build_start_node(&["x"]), build_end_node(&[output])])
    };
    let build_container = |kind| {
        build_node(kind, "it").with(json!({"subflow": build_subflow("inner", "y:integer=0")}))
    };
    let request = json!({"url": "u", "http_method": "GET", "data": [{"{{key}}": 1}]});
    let both = json!({"subflows": [build_subflow("left", "y"), build_subflow("right", "z")]});
    let agent = build_agent("it", &[])
        .with(json!({"system_prompt": "{{ who }}", "outputs": build_properties(&["y"])}));
    let cases = [
        (build_prompt_node("it"), "topic", "generated_text"),
        (
            build_node("ToolNode", "it")
                .with(json!({"tool": build_server_tool("t", &["x"], &["y"])})),
            "x",
            "y",
        ),
        (build_agent_node(agent), "who", "y"),
        (build_node("ApiNode", "it").with(request), "key", "response"),
        (build_node("InputMessageNode", "it").with(json!({"message": "{{q}}"})), "q", "user_input"),
        (build_container("FlowNode"), "x", "y"),
        (build_container("CatchExceptionNode"), "x", "caught_exception_info"),
        (build_container("ParallelMapNode"), "iterated_x", "collected_y"),
        (build_node("ParallelFlowNode", "it").with(both), "x", "z"),
    ];
    for (node, input, output) in cases {
        let edges =
            ["start it", "it end", &format!("start.a it.{input}"), &format!("it.{output} end.b")];
        let endpoints = [("StartNode", "start", "inputs", "a"), ("EndNode", "end", "outputs", "b")];
        let [start, end] = endpoints.map(|(kind, name, field_name, title)| {
            build_node(kind, name).with(json!({field_name: build_properties(&[title])}))
        });
        assert_valid(&build_flow([start.clone(), node.clone(), end.clone()], &edges));
        assert_invalid(
            &build_flow([start, node.with(json!({"inputs": []})), end], &edges),
            &[input],
        );
    }
}

#[test]
fn thousands_of_connected_nodes_are_valid() {
    let names: Vec<_> = (0..2000).map(|index| format!("n{index}")).collect();
    let mut edges = vec!["start n0".to_string(), "n1999 end".into()];
    for pair in names.windows(2) {
        edges.extend([pair.join(" "), format!("{}.generated_text {}.topic", pair[0], pair[1])]);
    }
    let nodes = [build_start_node(&[]), build_end_node(&[])]
        .into_iter()
        .chain(names.iter().map(|name| build_prompt_node(name)));
    assert_valid(&build_flow(nodes, &edges.iter().map(String::as_str).collect::<Vec<_>>()));
}
