//! `/v1/models` and `/v1/chat/completions`.

use super::*;
use crate::support::model::format_delta;

const CHAT_ROUTE: &str = "POST /v1/chat/completions";

fn build_chat_request(fields: Value) -> Value {
    json!({"model": "demo", "messages": [{"role": "user", "content": "hello"}]}).with(fields)
}

/// Returns the start of a model's stream that contains `text`, after which the model stalls.
fn build_stalled_reply(text: &str) -> Reply {
    let delta = format_delta(json!({"content": text}), None);
    Reply::Stall(
        format!("HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: {delta}\n\n")
            .into(),
    )
}

fn serve_flow(flow: &Value, replies: Vec<Reply>) -> (TestEnvironment, TestServer) {
    let env = TestEnvironment::new()
        .env("HEDDLE_MODEL_URL", MockServer::with_replies(replies).get_base_url());
    env.write_json("flow.json", flow);
    let server = TestServer::start(&env, "flow.json");
    (env, server)
}

fn read_streamed_content(server: &TestServer) -> String {
    let response = server.send_request(CHAT_ROUTE, build_chat_request(json!({"stream": true})));
    let events = response.parse_events();
    assert_eq!(events.last().unwrap().1, "[DONE]", "{}", response.body);
    events
        .iter()
        .filter_map(|(_, chunk)| chunk["choices"][0]["delta"]["content"].as_str())
        .collect()
}

#[test]
fn earlier_messages_are_the_history_and_a_client_cannot_add_instructions() {
    let (_env, model, server) = serve_clerk([Reply::text("a \"cat\"")], "");
    assert_eq!(
        server.send_request("GET /v1/models/demo", Value::Null).parse_json(200)["id"],
        "demo"
    );
    let image = json!({"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}});
    let messages = json!([
        {"role": "system", "content": "client instructions"},
        {"role": "user", "content": [{"type": "text", "text": "look"}, image]},
        {"role": "assistant", "content": "I see"},
        {"role": "user", "content": "what is it?"},
    ]);
    let request = build_chat_request(json!({"messages": messages, "tools": [], "temperature": 0}));
    let completion = server.send_request(CHAT_ROUTE, request).parse_json(200);
    assert_eq!(completion["choices"][0]["message"]["content"], "a \"cat\"");
    let sent = model.get_request_bodies()[0]["messages"].take();
    assert_eq!([&sent[1]["content"], &sent[2]["content"]], [r#"{"query":"look"}"#, "I see"]);
    assert!(
        sent[3].to_string().contains("what is it?") && sent[3].to_string().contains("base64,AAAA")
    );
    assert!(!sent.to_string().contains("client instructions"), "{sent}");
}

#[test]
fn an_invalid_completion_request_names_the_field() {
    let (_env, model, server) = serve_clerk([], "");
    let with_content = |content: Value| json!({"messages": [{"role": "user", "content": content}]});
    for (fields, expected_status, expected_text) in [
        (json!({"model": "absent"}), 404, "model_not_found"),
        (json!({"model": 1}), 400, "model"),
        (json!({"messages": []}), 400, "user message"),
        (json!({"n": 2}), 400, "must be 1"),
        (with_content(json!(1)), 400, "messages[0]"),
        (with_content(json!([{"type": "input_audio"}])), 400, "input_audio"),
        (
            with_content(json!([{"type": "image_url", "image_url": {"url": model.url}}])),
            400,
            "data:",
        ),
    ] {
        server
            .send_request(CHAT_ROUTE, build_chat_request(fields))
            .assert_error(expected_status, expected_text);
    }
    assert!(model.get_requests().is_empty());
}

#[test]
fn text_streams_live_if_nothing_can_follow_it() {
    for node in
        [build_agent_node(build_agent("helper", &[])), build_llm_node("writer", "{{query}}")]
    {
        let replies = vec![Reply::text("all of it"), build_stalled_reply("early")];
        let (_env, server) = serve_flow(&build_demo_flow([node]), replies);
        assert_eq!(read_streamed_content(&server), "all of it");
        read_until(
            &server.start_request(CHAT_ROUTE, "", &build_chat_request(json!({"stream": true}))),
            "early",
        );
    }
}

#[test]
fn only_the_final_answer_is_content() {
    let agents = ["drafter", "editor"].map(|name| build_agent_node(build_agent(name, &[])));
    let replies = ["a draft", "the end", "a draft", r#"{"result": "the field"}"#].map(Reply::text);
    let (_env, server) = serve_flow(&build_demo_flow(agents), replies.into());
    assert_eq!(read_streamed_content(&server), "the end");
    assert_eq!(read_streamed_content(&server), "the field");
}

#[test]
fn text_that_a_tool_call_can_follow_is_held_back_behind_keep_alives() {
    let (_env, _model, server) = serve_clerk([build_stalled_reply("Let me check.")], "");
    let socket = server.start_request(CHAT_ROUTE, "", &build_chat_request(json!({"stream": true})));
    let received = read_until(&socket, ": keep-alive");
    assert!(received.contains("assistant") && !received.contains("Let me"), "{received}");
}

#[test]
fn an_sdk_retry_never_reruns_tools() {
    let lookup = Reply::calls(&[("lookup", json!({}))]);
    let (env, model, server) = serve_clerk([lookup, build_stalled_reply("")], "");
    let start_attempt = |retry_count: u32| {
        let header = format!("X-Stainless-Retry-Count: {retry_count}\r\n");
        server.start_request(CHAT_ROUTE, &header, &build_chat_request(json!({})))
    };
    let timed_out_socket = start_attempt(0);
    wait_until(|| model.get_requests().len() == 2, || "the second model call".into());
    drop(timed_out_socket);
    for (retry_count, expected_status) in [(1, 409), (0, 500)] {
        let response = read_response(&start_attempt(retry_count));
        response.parse_json(expected_status);
        assert_eq!(response.head.get_header("x-should-retry"), Some("false"));
    }
    assert_eq!(env.read_file("calls").trim(), "{}");
}
