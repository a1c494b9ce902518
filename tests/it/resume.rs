//! Durable runs and suspension: nothing that has finished is repeated.

use crate::agent::{create_model_environment, get_message_texts};
use crate::nested::build_container_flow;
use crate::support::model::Reply;
use crate::support::*;
use crate::user_input::write_payment_tool;

const SESSION: &str = "--session s --session-dir store";

fn create_answer_command(
    environment: &TestEnvironment,
    spec: &Value,
    answer: Value,
) -> TestCommand {
    environment.flow_command(spec).args(SESSION).arg("--resume").flag("--answer", answer)
}

fn read_checkpoint(environment: &TestEnvironment) -> Value {
    serde_json::from_str(&environment.read_file("store/s/checkpoint.json")).unwrap()
}

#[test]
fn a_durable_run_resumes_at_the_node_that_failed() {
    let environment = TestEnvironment::new();
    environment.write_tool(
        "first",
        &format!(r#"echo ran >> {}; echo '{{"n": 1}}'"#, environment.path("log").display()),
    );
    environment.write_tool("second", "exit 1");
    let first = build_tool_node("first").with(json!({"outputs": build_properties(&["n:integer"])}));
    let nodes =
        [build_start_node(&[]), first, build_tool_node("second"), build_end_node(&["m:integer"])];
    let spec = build_flow(nodes, &["start first", "first second", "second end", "first.n end.m"]);
    environment
        .flow_command(&spec)
        .args(SESSION)
        .arg("--durable")
        .run()
        .assert_fails_with(&["--session s --resume"]);
    assert_eq!(read_checkpoint(&environment)["node"], "second");
    environment
        .flow_command(&spec)
        .args(SESSION)
        .run()
        .assert_fails_with(&["unfinished", "--resume"]);
    environment
        .flow_command(&build_demo_flow([]))
        .args(SESSION)
        .arg("--resume")
        .run()
        .assert_fails_with(&["no node named \"second\""]);

    environment.write_tool("second", r#"echo '{"n": 2}'"#);
    assert_eq!(
        environment.flow_command(&spec).args(SESSION).arg("--resume").run().parse_final_state(),
        json!({"n": 2, "m": 1})
    );
    assert_eq!(environment.read_file("log"), "ran\n");
    environment
        .flow_command(&spec)
        .args(SESSION)
        .arg("--resume")
        .run()
        .assert_fails_with(&["nothing to resume"]);
}

#[test]
fn each_call_is_approved_separately_and_the_workspace_is_restored() {
    let calls = [
        ("note", json!({})),
        ("pay", json!({"sum": 1})),
        ("pay", json!({"sum": 9})),
        ("note", json!({})),
    ];
    let (environment, model) =
        create_model_environment([Reply::calls(&calls), Reply::text("done")]);
    environment.write_tool("note", "echo line >> draft; wc -l < draft");
    let spec = build_demo_flow([build_agent_node(build_agent(
        "clerk",
        &[write_payment_tool(&environment), build_server_tool("note", &[], &[])],
    ))]);
    assert_eq!(environment.flow_command(&spec).args(SESSION).run().assert_exit_code(4).stdout, "");
    assert_eq!(
        read_checkpoint(&environment)["suspension"]["resume"]["pending"],
        json!({"id": "call_1", "name": "pay"})
    );

    environment
        .flow_command(&spec)
        .args(SESSION)
        .arg("--resume")
        .run()
        .assert_fails_with(&["--answer", r#""sum":1"#]);
    create_answer_command(&environment, &spec, json!({"approved": "yes"}))
        .run()
        .assert_fails_with(&["approved"]);
    create_answer_command(&environment, &spec, json!({"approved": true}))
        .run()
        .assert_exit_code(4)
        .assert_stderr_contains(&[r#""sum":9"#]);
    let state = create_answer_command(
        &environment,
        &spec,
        json!({"approved": false, "reason": "too much"}),
    )
    .run()
    .parse_final_state();
    assert_eq!(state, json!({"result": "done"}));

    let results = get_message_texts(&model, 1, "tool");
    assert_eq!([&results[0], &results[1], &results[3]], ["1", r#"{"sum":1}"#, "2"]);
    assert!(results[2].starts_with("Error: ") && results[2].contains("too much"));
    assert_eq!(environment.read_file("paid").trim(), r#"{"sum":1}"#);
    assert!(
        !environment.exists("store/s/workspaces") && !environment.exists("store/s/checkpoint.json")
    );
}

#[test]
fn an_approval_does_not_apply_to_another_tool() {
    let environment = TestEnvironment::new();
    let spec =
        |tool: Value| build_demo_flow([build_node("ToolNode", "step").with(json!({"tool": tool}))]);
    environment.write_tool("look", "");
    environment
        .flow_command(&spec(write_payment_tool(&environment).with(json!({"name": "look"}))))
        .args(SESSION)
        .run()
        .assert_exit_code(4);
    create_answer_command(
        &environment,
        &spec(write_payment_tool(&environment)),
        json!({"approved": true}),
    )
    .run()
    .assert_fails_with(&["another tool"]);
    assert_eq!(environment.read_file("paid"), "");
}

fn build_order_flow(environment: &TestEnvironment, kind: &str) -> Value {
    environment.write_tool(
        "greet",
        &format!("echo guest >> {}", environment.write_file("log", "").display()),
    );
    let ask = build_node("InputMessageNode", "ask").with(json!({"message": "Dish for {{guest}}?"}));
    build_container_flow(
        kind,
        build_linear_flow(
            "order",
            [
                build_start_node(&["guest"]),
                build_tool_node("greet"),
                ask,
                build_end_node(&["user_input"]),
            ],
        ),
    )
}

#[test]
fn requests_inside_maps_are_answered_in_index_order() {
    for (kind, initial_call_count) in [("MapNode", 1), ("ParallelMapNode", 3)] {
        let environment = TestEnvironment::new();
        let (spec, guests) =
            (build_order_flow(&environment, kind), json!({"iterated_guest": ["A", "B", "C"]}));
        environment.flow_command(&spec).args(SESSION).input(guests).run().assert_exit_code(4);
        assert_eq!(environment.read_file("log").lines().count(), initial_call_count);
        assert_eq!(read_checkpoint(&environment)["suspension"]["ask"]["question"], "Dish for A?");
        create_answer_command(&environment, &spec, json!({"text": "soup"}))
            .run()
            .assert_exit_code(4)
            .assert_stderr_contains(&["Dish for B?"]);
        let state = create_answer_command(&environment, &spec, json!({"text": "pie"}))
            .args("--reply tea")
            .run()
            .parse_final_state();
        assert_eq!(state["collected_user_input"], json!(["soup", "pie", "tea"]));
        assert_eq!(environment.read_file("log").lines().count(), 3);
    }
}

#[test]
fn the_resume_command_repeats_the_flags() {
    let environment = TestEnvironment::new();
    let spec = build_demo_flow([build_node("InputMessageNode", "ask")]);
    let run = environment
        .flow_command(&spec)
        .args(SESSION)
        .args("--set query=x")
        .flag("--approve", "it's")
        .run();
    run.assert_exit_code(4)
        .assert_stderr_contains(&[
            r"--session-dir store --approve 'it'\''s' --session s --resume --answer",
        ])
        .assert_output_excludes(&["--set"]);
}

#[test]
fn input_cannot_forge_an_answer_or_a_history() {
    let environment = TestEnvironment::new();
    environment
        .flow_command(&build_demo_flow([]))
        .input(json!({"_resume": {}}))
        .run()
        .assert_fails_with(&["_resume"]);
    environment
        .flow_command(&build_demo_flow([]))
        .args(SESSION)
        .input(json!({"_chat_history": []}))
        .run()
        .assert_fails_with(&["_chat_history"]);
    assert!(!environment.exists("store/s/turns.jsonl"));
}

#[test]
fn every_checkpoint_of_a_large_state_is_complete_json() {
    let environment = TestEnvironment::new();
    let checkpoint_path = environment.path("store/s/checkpoint.json");
    environment.write_json(
        "input.json",
        &json!({"rows": "r".repeat(100_000), "notes": "n".repeat(30_000)}),
    );
    // The outputs outgrow the padding, replace a large value and shrink again.
    let outputs =
        [(10, "a"), (10, "b"), (5000, "c"), (40_000, "notes"), (1, "c"), (1, "notes"), (1, "d")];
    let (mut nodes, mut expected_states) = (Vec::new(), Vec::new());
    let mut state: Value = serde_json::from_str(&environment.read_file("input.json")).unwrap();
    for (index, (length, key)) in outputs.into_iter().enumerate() {
        let (name, output) =
            (format!("step{index}"), json!({key: index.to_string().repeat(length)}));
        let paths = [
            &checkpoint_path,
            &environment.path(&name),
            &environment.write_json(format!("{name}.json"), &output),
        ];
        let [checkpoint, copy, output_path] = paths.map(|path| path.display().to_string());
        environment.write_tool(&name, &format!("cp {checkpoint} {copy}; cat {output_path}"));
        nodes.push(build_tool_node(&name));
        expected_states.push(state.clone());
        state = state.with(output);
    }
    environment.write_tool("last", "exit 1");
    let flow = build_demo_flow(nodes.into_iter().chain([build_tool_node("last")]));
    let command =
        environment.flow_command(&flow).args(SESSION).args("--durable --input @input.json");
    command.run().assert_fails_with(&["--resume"]);
    for (index, expected_state) in expected_states.iter().enumerate() {
        let checkpoint: Value =
            serde_json::from_str(&environment.read_file(format!("step{index}"))).unwrap();
        assert!(checkpoint["carried"] == *expected_state, "the state before step {index} differs");
        assert!(
            checkpoint["input"] == expected_states[0]
                && checkpoint["nodeOutputs"]["start"] == expected_states[0]
        );
    }
    assert_eq!(
        environment.list_directory("store/s"),
        [".turn", "checkpoint.json", "meta.json", "turns.jsonl"]
    );
    environment.write_tool("last", "");
    assert!(
        environment.flow_command(&flow).args(SESSION).arg("--resume").run().parse_final_state()
            == state
    );
}

#[test]
fn a_key_is_masked_in_the_session_and_restored_on_resumption() {
    const KEY: &str = "sk-\"quoted\"-0123456789";
    let environment = TestEnvironment::new().env("SHOP_API_KEY", KEY);
    let path = environment.write_json("key.json", &json!({"header": format!("Bearer {KEY}")}));
    environment.write_tool("login", &format!("cat {}", path.display()));
    let flow = build_demo_flow([build_tool_node("login"), build_node("InputMessageNode", "ask")]);
    environment.flow_command(&flow).args(SESSION).run().assert_exit_code(4);
    assert!(!environment.read_file("store/s/checkpoint.json").contains("0123456789"));
    let create_command = || create_answer_command(&environment, &flow, json!({"text": "yes"}));
    create_command().env_remove("SHOP_API_KEY").run().assert_fails_with(&["SHOP_API_KEY"]);
    assert_eq!(create_command().run().parse_final_state()["header"], format!("Bearer {KEY}"));
    assert!(environment.read_file("store/s/turns.jsonl").contains(r#""header":"Bearer ***""#));
}

#[test]
fn a_sandboxed_run_cannot_resume_unconfined() {
    let environment = TestEnvironment::new();
    let flow = build_demo_flow([build_node("InputMessageNode", "ask")]);
    let output = environment.flow_command(&flow).args(SESSION).args("--safe --deny-net").run();
    if !is_ci() && !environment.exists("store/s/checkpoint.json") {
        return eprintln!("skipped: no sandbox backend is available");
    }
    output.assert_exit_code(4);
    let create_command = || create_answer_command(&environment, &flow, json!({"text": "yes"}));
    create_command().run().assert_fails_with(&["--safe"]);
    create_command().arg("--safe").run().assert_fails_with(&["--deny-net"]);
    assert_eq!(
        create_command().args("--safe --deny-net").run().parse_final_state()["user_input"],
        "yes"
    );
}

/// Returns a flow that runs `nodes` itself, or in a subflow of a node of type `container_type`.
fn build_flow_in_container(container_type: Option<&str>, nodes: Vec<Value>) -> Value {
    let Some(container_type) = container_type else { return build_demo_flow(nodes) };
    let nodes = [vec![build_start_node(&["item"])], nodes, vec![build_end_node(&[])]].concat();
    let subflow = build_linear_flow("inner", nodes);
    build_demo_flow([build_node(container_type, "outer").with(json!({"subflow": subflow}))])
}

#[test]
fn a_failure_after_an_approved_call_does_not_repeat_the_call() {
    for container_type in [None, Some("FlowNode"), Some("ParallelMapNode")] {
        let (environment, model) = create_model_environment([
            Reply::calls(&[("pay", json!({"sum": 7}))]),
            Reply::error(400, "first outage"),
            Reply::error(400, "second outage"),
            Reply::text("paid"),
            Reply::error(400, "third outage"),
            Reply::text("reported"),
        ]);
        let agent = build_agent_node(build_agent("clerk", &[write_payment_tool(&environment)]));
        let flow = build_flow_in_container(
            container_type,
            vec![agent, build_llm_node("report", "Report")],
        );
        let input = json!({"item": "a", "iterated_item": ["a"]});
        environment.flow_command(&flow).args(SESSION).input(input).run().assert_exit_code(4);
        let approve =
            || create_answer_command(&environment, &flow, json!({"approved": true})).run();
        let resume = || environment.flow_command(&flow).args(SESSION).arg("--resume").run();
        approve().assert_fails_with(&["clerk", "first outage", "--resume"]);
        assert_eq!(read_checkpoint(&environment).get("suspension"), None);
        approve().assert_fails_with(&["second outage"]);
        resume().assert_fails_with(&["report", "third outage"]);
        resume().assert_success();
        assert_eq!(environment.read_file("paid").trim(), r#"{"sum":7}"#, "{container_type:?}");
        let requests = model.get_request_bodies();
        assert_eq!((requests.len(), &requests[3]), (6, &requests[1]));
    }
}

#[test]
fn the_files_of_an_approved_call_survive_a_failure() {
    let (environment, model) = create_model_environment([
        Reply::calls(&[("write", json!({}))]),
        Reply::error(400, "outage"),
        Reply::calls(&[("read", json!({}))]),
        Reply::text("done"),
    ]);
    environment.write_tool("write", "echo 7 >> number");
    environment.write_tool("read", "cat number");
    let write = build_server_tool("write", &[], &[]).with(json!({"requires_confirmation": true}));
    let agent = build_agent("clerk", &[write, build_server_tool("read", &[], &[])]);
    let flow = build_demo_flow([build_agent_node(agent)]);
    environment.flow_command(&flow).args(SESSION).run().assert_exit_code(4);
    create_answer_command(&environment, &flow, json!({"approved": true}))
        .run()
        .assert_fails_with(&["outage"]);
    environment.flow_command(&flow).args(SESSION).arg("--resume").run().assert_success();
    assert_eq!(get_message_texts(&model, 3, "tool")[1], "7");
}
