//! The agent loop and structured outputs.

use crate::support::model::{MockServer, Reply};
use crate::support::*;

pub fn create_model_environment<const N: usize>(
    replies: [Reply; N],
) -> (TestEnvironment, MockServer) {
    let model = MockServer::with_replies(replies);
    (TestEnvironment::new().env("HEDDLE_MODEL_URL", model.get_base_url()), model)
}

/// Returns the content of each message with `role` in the request at index `request`.
pub fn get_message_texts(model: &MockServer, request: usize, role: &str) -> Vec<String> {
    let messages = model.get_request_bodies()[request]["messages"].as_array().unwrap().clone();
    let with_role = messages.iter().filter(|message| message["role"] == role);
    with_role.map(|message| message["content"].as_str().unwrap().into()).collect()
}

fn build_echo_agent(environment: &TestEnvironment) -> Value {
    environment.write_tool("echo", "cat");
    build_demo_flow([build_agent_node(build_agent(
        "helper",
        &[build_server_tool("echo", &["text", "n:integer=3"], &[])],
    ))])
}

#[test]
fn every_call_gets_a_result_and_the_loop_continues() {
    let calls = [
        ("echo", json!({"text": "a"})),
        ("echo", json!("[1")),
        ("echo", json!(" ")),
        ("other", json!({})),
    ];
    let (environment, model) =
        create_model_environment([Reply::calls(&calls), Reply::text("done")]);
    environment.write_tool("other", "touch \"$HOME/ran\"");
    assert_eq!(
        environment.flow_command(&build_echo_agent(&environment)).run().parse_final_state(),
        json!({"result": "done"})
    );
    let results = get_message_texts(&model, 1, "tool");
    assert_eq!((&*results[0], &*results[2]), (r#"{"text":"a","n":3}"#, r#"{"n":3}"#));
    assert!(results[1].starts_with("Error: ") && results[1].contains("not a JSON object"));
    assert!(results[3].starts_with("Error: ") && results[3].contains("\"other\""));
    let sent_calls = &model.get_request_bodies()[1]["messages"][2]["tool_calls"];
    assert_eq!(sent_calls[1]["function"]["arguments"], "{}");
    assert_eq!(sent_calls[2]["function"]["arguments"], "{}");
}

#[test]
fn calls_without_ids_get_distinct_ones() {
    let call = |index| json!({"index": index, "function": {"name": "echo", "arguments": "{}"}});
    let build_two_calls = || Reply::Message(json!({"tool_calls": [call(0), call(1)]}));
    let (environment, model) =
        create_model_environment([build_two_calls(), build_two_calls(), Reply::text("done")]);
    environment.flow_command(&build_echo_agent(&environment)).run().assert_success();
    let messages = model.get_request_bodies()[2]["messages"].as_array().unwrap().clone();
    let ids = messages.iter().filter_map(|message| message["tool_call_id"].as_str());
    assert_eq!(ids.collect::<std::collections::HashSet<_>>().len(), 4);
}

#[test]
fn rounds_are_limited() {
    let build_call = || Reply::calls(&[("echo", json!({}))]);
    let (environment, model) = create_model_environment([build_call(), build_call(), build_call()]);
    environment
        .flow_command(&build_echo_agent(&environment))
        .args("--max-tool-rounds 2")
        .run()
        .assert_fails_with(&["helper", "--max-tool-rounds 2"]);
    assert_eq!(model.get_request_bodies().len(), 2);
}

#[test]
fn a_json_answer_is_merged_without_the_reserved_keys() {
    let answer = r#"{"city":"Oslo","_chat_history":[],"_resume":{}}"#;
    let (environment, _model) = create_model_environment([Reply::text(answer)]);
    let state = environment
        .flow_command(&build_demo_flow([build_agent_node(build_agent("helper", &[]))]))
        .run()
        .parse_final_state();
    assert_eq!(state, json!({"result": answer, "city": "Oslo"}));
}

#[test]
fn a_caller_may_supply_the_history() {
    let (environment, model) = create_model_environment([Reply::text("Ann")]);
    let spec = build_demo_flow([build_agent_node(build_agent("helper", &[]))]);
    let input =
        |role| json!({"query": "who?", "_chat_history": [{"role": role, "content": "I am Ann"}]});
    environment
        .flow_command(&spec)
        .input(input("system"))
        .run()
        .assert_fails_with(&["_chat_history"]);
    environment.flow_command(&spec).input(input("user")).run().assert_success();
    assert_eq!(get_message_texts(&model, 0, "user"), ["I am Ann", r#"{"query":"who?"}"#]);
}

#[test]
fn strict_reports_a_failed_call_although_another_succeeded() {
    let (environment, _model) = create_model_environment([
        Reply::calls(&[("echo", json!({})), ("other", json!({}))]),
        Reply::text("all is well"),
    ]);
    let spec = build_echo_agent(&environment);
    let run = environment
        .flow_command(&spec)
        .arg("--strict")
        .run()
        .assert_exit_code(3)
        .assert_stderr_contains(&["--strict", "other"]);
    assert_eq!(run.parse_stdout()["result"], "all is well");
}

fn build_structured_flow() -> Value {
    let outputs = build_properties(&["bird", "eggs:integer", "rare:boolean=false"]);
    build_demo_flow([build_llm_node("ask", "Name a bird.").with(json!({"outputs": outputs}))])
}

#[test]
fn several_outputs_are_split_from_a_fenced_answer() {
    let (environment, model) = create_model_environment([Reply::text(
        "```json\n{\"bird\": \"wren\", \"eggs\": 6.0}\n```",
    )]);
    let state = environment.flow_command(&build_structured_flow()).run().parse_final_state();
    assert_eq!(
        [&state["bird"], &state["eggs"], &state["rare"]],
        [&json!("wren"), &json!(6), &json!(false)]
    );
    let format = &model.get_request_bodies()[0]["response_format"];
    assert_eq!(format["json_schema"]["schema"]["required"], json!(["bird", "eggs"]));
}

#[test]
fn an_invalid_answer_gets_one_repair_request() {
    let build_invalid_reply = || Reply::text(r#"{"bird": "wren", "eggs": "few"}"#);
    let (environment, model) = create_model_environment([
        build_invalid_reply(),
        Reply::text(r#"{"bird": "wren", "eggs": 2}"#),
        build_invalid_reply(),
        build_invalid_reply(),
    ]);
    assert_eq!(
        environment.flow_command(&build_structured_flow()).run().parse_final_state()["eggs"],
        2
    );
    assert!(get_message_texts(&model, 1, "user")[1].contains("eggs"));
    environment.flow_command(&build_structured_flow()).run().assert_fails_with(&["ask", "eggs"]);
    assert_eq!(model.get_request_bodies().len(), 4);
}

#[test]
fn a_root_agent_requires_its_inputs() {
    let (environment, model) = create_model_environment([Reply::text("hello")]);
    let spec = build_agent("tutor", &[]).with(json!({"system_prompt": "Teach {{pupil}}."}));
    environment.flow_command(&spec).run().assert_fails_with(&["pupil"]);
    assert_eq!(
        environment.flow_command(&spec).args("--set pupil=Mo").run().parse_final_state()["result"],
        "hello"
    );
    assert_eq!(get_message_texts(&model, 0, "system"), ["Teach Mo."]);
}

#[test]
fn an_invalid_tool_name_is_normalized_for_the_model() {
    let (environment, model) = create_model_environment([
        Reply::calls(&[("Get_weather", json!({}))]),
        Reply::text("done"),
    ]);
    environment.write_tool("weather", "echo 21");
    let mut tool = build_component("BuiltinTool", "Get weather");
    tool["tool_type"] = "weather".into();
    environment
        .flow_command(&build_demo_flow([build_agent_node(build_agent("helper", &[tool]))]))
        .run()
        .assert_success();
    assert_eq!(model.get_request_bodies()[0]["tools"][0]["function"]["name"], "Get_weather");
    assert_eq!(get_message_texts(&model, 1, "tool"), ["21"]);
}

#[test]
fn a_fraction_is_neither_an_integer_nor_a_boolean() {
    let lossy = Reply::text(r#"{"bird": "wren", "eggs": 2.9, "rare": 0.2}"#);
    let (environment, model) =
        create_model_environment([lossy, Reply::text(r#"{"bird": "wren", "eggs": 3}"#)]);
    assert_eq!(
        environment.flow_command(&build_structured_flow()).run().parse_final_state()["eggs"],
        3
    );
    let repair_request = &get_message_texts(&model, 1, "user")[1];
    assert!(repair_request.contains("\"eggs\"") && repair_request.contains("\"rare\""));
}

#[test]
fn a_single_string_output_obeys_its_schema() {
    let choice = json!({"enum": ["urgent", "routine"]});
    for (constraint, replies, expected) in [
        (&choice, vec!["\nurgent "], Some("urgent")),
        (&choice, vec![r#"{"kind": "routine"}"#], Some("routine")),
        (&choice, vec!["Urgent.", "\"urgent\""], Some("urgent")),
        (&choice, vec!["Urgent.", "Very."], None),
        (&json!({"pattern": "^[0-9]+$"}), vec!["It is 12", "12\n"], Some("12")),
        (&json!({"maxLength": 3}), vec!["too long", "still too long"], None),
    ] {
        let outputs = json!({"outputs": [json!({"title": "kind", "type": "string"}).with(constraint.clone())]});
        let agent = build_agent_node(build_agent("sort", &[]).with(outputs.clone()));
        for node in [build_llm_node("sort", "Sort it.").with(outputs), agent] {
            let model = MockServer::with_replies(replies.iter().map(|text| Reply::text(text)));
            let environment = TestEnvironment::new().env("HEDDLE_MODEL_URL", model.get_base_url());
            let output =
                environment.flow_command(&build_demo_flow([node])).args("--session s").run();
            match expected {
                Some(expected) => assert_eq!(output.parse_final_state()["kind"], expected),
                None => drop(output.assert_fails_with(&["kind"])),
            }
            assert_eq!(model.get_requests().len(), replies.len());
        }
    }
}

#[test]
fn only_an_agent_with_data_edges_gets_just_its_inputs_and_earlier_answers() {
    let (environment, model) =
        create_model_environment(["draft", "review", "final"].map(Reply::text));
    let inputs = json!({"inputs": build_properties(&["subject", "tone"]), "system_prompt": "Use {{token}}."});
    let nodes = [
        build_start_node(&["topic", "tone", "token"]),
        build_agent_node(build_agent("writer", &[])),
        build_node("InputMessageNode", "ask"),
        build_agent_node(build_agent("reviewer", &[]).with(inputs)),
        build_agent_node(build_agent("editor", &[])),
        build_end_node(&[]),
    ];
    let edges = [
        "start writer",
        "writer ask",
        "ask reviewer",
        "reviewer editor",
        "editor end",
        "start.topic reviewer.subject",
    ];
    let flow = build_flow(nodes, &edges);
    let input = json!({"topic": "cats", "tone": "dry", "token": "private"});
    environment.flow_command(&flow).args("--session s").input(input).run().assert_exit_code(4);
    environment
        .flow_command(&flow)
        .args(r#"--session s --resume --answer {"text":"go"}"#)
        .run()
        .assert_success();
    assert_eq!(get_message_texts(&model, 1, "system"), ["Use private."]);
    assert_eq!(get_message_texts(&model, 1, "assistant"), ["draft"]);
    assert_eq!(get_message_texts(&model, 1, "user"), ["go", r#"{"subject":"cats","tone":"dry"}"#]);
    assert!(
        get_message_texts(&model, 2, "assistant").is_empty()
            && get_message_texts(&model, 2, "user")[1].contains("private")
    );
}

#[test]
fn map_items_do_not_see_each_others_answers() {
    let (environment, model) = create_model_environment(["one", "two"].map(Reply::text));
    let agent = build_agent("helper", &[]).with(json!({"inputs": build_properties(&["item"])}));
    let nodes = [build_start_node(&["item"]), build_agent_node(agent), build_end_node(&[])];
    let subflow =
        build_named_flow("each", nodes, &["start helper", "helper end", "start.item helper.item"]);
    let flow = crate::nested::build_container_flow("MapNode", subflow);
    environment
        .flow_command(&flow)
        .input(json!({"iterated_item": ["a", "b"]}))
        .run()
        .assert_success();
    assert_eq!(get_message_texts(&model, 1, "user"), [r#"{"item":"b"}"#]);
    assert!(get_message_texts(&model, 1, "assistant").is_empty());
}

#[test]
fn the_history_of_an_agent_with_data_edges_has_only_its_inputs() {
    let (environment, model) = create_model_environment(["one", "two"].map(Reply::text));
    let agent = build_agent("helper", &[]).with(json!({"inputs": build_properties(&["subject"])}));
    let nodes =
        [build_start_node(&["topic", "token"]), build_agent_node(agent), build_end_node(&[])];
    let flow = build_flow(nodes, &["start helper", "helper end", "start.topic helper.subject"]);
    for topic in ["cats", "dogs"] {
        let input = json!({"topic": topic, "token": "private"});
        environment.flow_command(&flow).args("--session s").input(input).run().assert_success();
    }
    assert_eq!(
        get_message_texts(&model, 1, "user"),
        [r#"{"topic":"cats"}"#, r#"{"subject":"dogs"}"#]
    );
    assert_eq!(get_message_texts(&model, 1, "assistant"), ["one"]);
}
