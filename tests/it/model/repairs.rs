//! The habits of real servers: irregular replies, and rejections that heddle repairs.

use super::{build_llm_flow, build_weather_flow};
use crate::support::model::{MockServer, Reply};
use crate::support::*;

fn build_call(id: &str, city: &str) -> Value {
    let arguments = json!({"city": city}).to_string();
    json!({"id": id, "type": "function", "function": {"name": "get_weather", "arguments": arguments}})
}

/// Runs an agent whose model sends `replies` and then "done". Returns the last request's messages.
fn run_weather_agent(replies: impl IntoIterator<Item = Reply>) -> Vec<Value> {
    let env = TestEnvironment::new();
    let server = MockServer::with_replies(replies.into_iter().chain([Reply::text("done")]));
    let flow = build_weather_flow(&env, json!({"llm_config": server.build_llm_config()}));
    assert_eq!(env.flow_command(&flow).arg("--strict").run().parse_final_state()["result"], "done");
    server.get_request_bodies().last().unwrap()["messages"].as_array().unwrap().clone()
}

/// Returns `ID CONTENT` for each tool message.
fn list_results(messages: &[Value]) -> Vec<String> {
    let results = messages.iter().filter(|message| message["role"] == "tool");
    results
        .map(|it| format!("{} {}", it["tool_call_id"], it["content"]).replace(['"', '\\'], ""))
        .collect()
}

#[test]
fn repeated_calls_run_once_and_colliding_ids_become_unique() {
    let build_reply =
        |calls: Value| Reply::json(json!({"choices": [{"message": {"tool_calls": calls}}]}));
    let first = json!([build_call("a", "Oslo"), build_call("a", "Oslo"), build_call("a", "Rome")]);
    let messages =
        run_weather_agent([build_reply(first), build_reply(json!([build_call("a", "Bern")]))]);
    assert_eq!(
        list_results(&messages),
        ["a {city:Oslo}", "call00001 {city:Rome}", "call00003 {city:Bern}"]
    );
}

#[test]
fn calls_in_later_choices_run() {
    let messages = [
        json!({"content": "Checking."}),
        json!({"tool_calls": [build_call("a", "Oslo")]}),
        json!({"tool_calls": [build_call("b", "Rome")]}),
    ];
    let chunks = messages.iter().enumerate().map(|(index, delta)| {
        json!({"choices": [{"index": index, "delta": delta, "finish_reason": "tool_calls"}]})
            .to_string()
    });
    let choices: Vec<_> = messages.iter().map(|message| json!({"message": message})).collect();
    for reply in [Reply::events(chunks), Reply::json(json!({"choices": choices}))] {
        assert_eq!(list_results(&run_weather_agent([reply])), ["a {city:Oslo}", "b {city:Rome}"]);
    }
}

#[test]
fn call_markup_runs_and_its_think_block_is_returned() {
    let text = r#"<think>a b</think> <tool_call>{"name": "get_weather", "arguments": {"city": "Oslo"}}</tool_call>"#;
    let messages = run_weather_agent([Reply::text(text)]);
    assert_eq!(messages[2]["content"], "<think>a b</think> ");
    assert_eq!(list_results(&messages), ["call00001 {city:Oslo}"]);
}

#[test]
fn fenced_json_amid_prose_is_an_output_unless_it_is_ambiguous() {
    let node = build_llm_node("ask", "Count")
        .with(json!({"outputs": build_properties(&["count:integer"])}));
    for (text, expected_exit_code) in [
        ("Here:\n```json\n{\"count\": 2}\n```\nRun it with\n```sh\nwc -l\n```", 0),
        ("<think>{\"count\": 1}</think>```{\"count\": 2, \"note\": \"```\"}```", 0),
        ("Either ```{\"count\": 1}``` or ```{\"count\": 2}```", 1),
    ] {
        let (env, server) =
            (TestEnvironment::new(), MockServer::with_handler(move |_| Reply::text(text)));
        let command = env
            .flow_command(&build_demo_flow([node.clone()]))
            .flag("--model-url", server.get_base_url());
        let output = command.args("--print count").run().assert_exit_code(expected_exit_code);
        assert_eq!(output.stdout.trim(), if expected_exit_code == 0 { "2" } else { "" });
    }
}

#[test]
fn a_tool_is_called_by_its_alias_and_reported_by_its_name() {
    let replies = [Reply::calls(&[("weather_get", json!({}))]), Reply::text("done")];
    let (env, server) = (TestEnvironment::new(), MockServer::with_replies(replies));
    env.write_tool("weather.get", "cat");
    let agent = build_agent("helper", &[build_server_tool("weather.get", &[], &[])]);
    let command = env.flow_command(&build_demo_flow([build_agent_node(agent)]));
    let output =
        command.flag("--model-url", server.get_base_url()).args("--protocol heddle --strict").run();
    assert_eq!(output.assert_success().parse_events("tool_call")[0]["toolName"], "weather.get");
    assert!(!server.get_requests()[1].body.contains(r#""name":"weather.get""#));
}

#[test]
fn repairs_are_remembered_for_the_run() {
    let server = MockServer::with_handler(|request| match request.parse_body() {
        _ if request.path.ends_with("completions") => {
            Reply::error(400, "Use /v1/responses for this model.")
        }
        body if body["top_p"].is_number() => Reply::error(400, "Unsupported parameter: 'top_p'"),
        _ => Reply::json(json!({"output": [{"type": "message", "content": [{"text": "ok"}]}]})),
    });
    let config = server
        .build_llm_config()
        .with(json!({"default_generation_parameters": {"top_p": 1, "temperature": 0}}));
    let nodes =
        ["a", "b"].map(|name| build_llm_node(name, "Hello").with(json!({"llm_config": config})));
    let output =
        TestEnvironment::new().flow_command(&build_demo_flow(nodes)).run().assert_success();
    assert_eq!(output.stderr.matches("rejects the parameter \"top_p\"").count(), 1);
    let bodies = server.get_request_bodies();
    assert_eq!((bodies.len(), &bodies[3]["temperature"]), (4, &json!(0)));
}

#[test]
fn a_rejected_reasoning_field_is_removed_from_the_history() {
    let call =
        Reply::Message(json!({"reasoning_content": "hm", "tool_calls": [build_call("a", "Oslo")]}));
    let messages =
        run_weather_agent([call, Reply::error(400, "property 'reasoning_content' is unsupported")]);
    assert_eq!(messages[2].get("reasoning_content"), None);
}

#[test]
fn a_template_without_a_system_role_gets_the_prompt_in_the_user_message() {
    let messages = run_weather_agent([Reply::error(400, "System role not supported")]);
    assert!(messages.len() == 1 && messages[0]["role"] == "user", "{messages:?}");
    assert!(messages[0]["content"].as_str().unwrap().contains("\n\n{"), "{messages:?}");
}

#[test]
fn an_unexplained_rejection_is_resent_only_without_its_schema() {
    let outputs = json!({"outputs": build_properties(&["count:integer"])});
    let structured_flow = build_demo_flow([build_llm_node("ask", "Count").with(outputs)]);
    for (flow, message, expected_count) in [
        (&build_llm_flow(build_llm_config()), "bad request", 1),
        (&structured_flow, "bad request", 2),
        (&structured_flow, "prompt is too long", 1),
    ] {
        let (env, server) =
            (TestEnvironment::new(), MockServer::with_handler(move |_| Reply::error(400, message)));
        env.flow_command(flow)
            .flag("--model-url", server.get_base_url())
            .run()
            .assert_fails_with(&[message]);
        assert_eq!(server.get_requests().len(), expected_count, "{message}");
    }
}

#[test]
fn call_ids_are_renumbered_for_a_server_that_rejects_their_form() {
    let calls = [build_call("call_a", "Oslo"), build_call("call_b", "Rome")];
    let messages = run_weather_agent([
        Reply::json(json!({"choices": [{"message": {"tool_calls": calls}}]})),
        Reply::error(400, "Tool call id was call_a but must be a-z, A-Z, 0-9, with a length of 9."),
    ]);
    assert_eq!(list_results(&messages), ["call00000 {city:Oslo}", "call00001 {city:Rome}"]);
    assert_eq!(messages[2]["tool_calls"][1]["id"], "call00001");
}
