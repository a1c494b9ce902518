//! Model calls. This file covers URLs, keys, retries and malformed or incomplete replies.

mod apis;
mod context;
mod repairs;

use crate::support::model::{MockServer, Reply, format_delta};
use crate::support::*;

/// Returns a flow whose node `ask` calls the model of `config` once.
pub fn build_llm_flow(config: Value) -> Value {
    build_demo_flow([build_llm_node("ask", "Hello").with(json!({"llm_config": config}))])
}

/// Returns a flow whose agent `helper` has the tool `get_weather`, and writes that tool.
pub fn build_weather_flow(env: &TestEnvironment, agent_fields: Value) -> Value {
    env.write_tool("get_weather", "cat");
    let agent = build_agent("helper", &[build_server_tool("get_weather", &["city"], &[])]);
    build_demo_flow([build_agent_node(agent.with(agent_fields))])
}

fn create_ask_command(env: &TestEnvironment, server: &MockServer) -> TestCommand {
    env.flow_command(&build_llm_flow(server.build_llm_config()))
}

fn list_paths(server: &MockServer) -> Vec<String> {
    server.get_requests().into_iter().map(|request| request.path).collect()
}

#[test]
fn the_request_body_follows_the_spec_and_the_flags() {
    let (env, server) =
        (TestEnvironment::new(), MockServer::with_handler(|_| Reply::text("Hi there")));
    let parameters = json!({"temperature": 0, "max_tokens": 9, "top_k": 5});
    let flow = build_llm_flow(
        server.build_llm_config().with(json!({"default_generation_parameters": parameters})),
    );
    for flags in ["--no-stream", "", "--log run.jsonl"] {
        assert_eq!(
            env.flow_command(&flow).args(flags).run().parse_final_state()["generated_text"],
            "Hi there"
        );
    }
    let buffered = json!({"model": "test-model", "messages": [{"role": "user", "content": "Hello"}],
                          "temperature": 0, "max_tokens": 9, "top_k": 5});
    let streamed = buffered.clone().with(json!({"stream": true}));
    let logged = streamed.clone().with(json!({"stream_options": {"include_usage": true}}));
    assert_eq!(server.get_request_bodies(), [buffered, streamed, logged]);
    assert!(env.read_file("run.jsonl").contains(r#""usage":{"total_tokens":7}"#));
}

#[test]
fn a_base_url_has_several_forms() {
    let (env, server) = (TestEnvironment::new(), MockServer::with_handler(|_| Reply::text("ok")));
    let host = server.url.replace("http://127.0.0.1", "localhost");
    for (suffix, path) in [
        ("", "/v1/chat/completions"),
        ("/api/", "/api/chat/completions"),
        ("/chat/completions", "/chat/completions"),
        ("/blue?api-version=1", "/blue/chat/completions?api-version=1"),
    ] {
        env.flow_command(&build_llm_flow(
            server.build_llm_config().with(json!({"url": format!("{host}{suffix}")})),
        ))
        .run()
        .assert_success();
        assert_eq!(list_paths(&server).last().unwrap(), path);
    }
}

#[test]
fn a_bare_host_is_retried_without_v1_and_the_first_404_is_reported() {
    let build_404 = |message| Reply::error(404, message);
    let replies =
        [build_404(""), Reply::text("ok"), build_404("no such model"), build_404("no page")];
    let (env, server) = (TestEnvironment::new(), MockServer::with_replies(replies));
    let flow = build_llm_flow(server.build_llm_config().with(json!({"url": server.url})));
    env.flow_command(&flow).run().assert_success();
    assert_eq!(list_paths(&server), ["/v1/chat/completions", "/chat/completions"]);
    env.flow_command(&flow).run().assert_fails_with(&["404", "no such model"]);
}

#[test]
fn each_key_is_sent_only_to_its_own_server() {
    let server = MockServer::with_handler(|_| Reply::text("ok"));
    let env = TestEnvironment::new()
        .env("OPENAI_API_KEY", "openai\n")
        .env("HEDDLE_MODEL_KEY", "override");
    let keyed_flow = build_llm_flow(server.build_llm_config().with(json!({"api_key": "$OWN"})));
    env.flow_command(&build_llm_flow(build_llm_config()))
        .env("OPENAI_BASE_URL", server.get_base_url())
        .run()
        .assert_success();
    create_ask_command(&env, &server).run().assert_success();
    env.flow_command(&keyed_flow).env("OWN", "own").run().assert_success();
    env.flow_command(&keyed_flow).run().assert_fails_with(&["OWN", "ask"]);
    env.flow_command(&keyed_flow)
        .flag("--model-url", server.get_base_url())
        .args("--model other")
        .run()
        .assert_success();
    assert_eq!(
        server.list_authorizations(),
        ["Bearer openai", "", "Bearer own", "Bearer override"]
    );
    assert_eq!(server.get_request_bodies()[3]["model"], "other");
}

#[test]
fn an_echoed_key_is_masked_before_truncation() {
    let padded = format!("{}sk-private-0123456789", "x".repeat(985));
    let (env, server) =
        (TestEnvironment::new(), MockServer::with_replies([Reply::error(401, &padded)]));
    let flow = build_llm_flow(server.build_llm_config().with(json!({"api_key": "$KEY"})));
    let output = env.flow_command(&flow).env("KEY", "sk-private-0123456789").run();
    output
        .assert_fails_with(&["401", "check the key in KEY"])
        .assert_output_excludes(&["sk-private"]);
}

#[test]
fn transient_errors_are_retried_up_to_the_limit() {
    for (status, flags, attempts) in
        [(503, "", 3), (429, "--retries 4", 5), (500, "--retries 0", 1), (400, "", 1), (307, "", 1)]
    {
        let server = MockServer::with_handler(move |_| Reply::error(status, "not now"));
        create_ask_command(&TestEnvironment::new(), &server)
            .args(flags)
            .run()
            .assert_fails_with(&[&status.to_string(), "not now"]);
        assert_eq!(server.get_requests().len(), attempts, "{status}");
    }
    let server = MockServer::with_replies([]);
    create_ask_command(&TestEnvironment::new(), &server)
        .args("--retries many")
        .run()
        .assert_fails_with(&["--retries"]);
}

#[test]
fn the_retries_flag_overrides_a_retry_policy() {
    let (env, server) =
        (TestEnvironment::new(), MockServer::with_handler(|_| Reply::error(503, "busy")));
    let flow = build_llm_flow(
        server.build_llm_config().with(json!({"retry_policy": {"max_attempts": 4}})),
    );
    env.flow_command(&flow).run().assert_fails_with(&["busy"]);
    env.flow_command(&flow).args("--retries 1").run().assert_fails_with(&["busy"]);
    assert_eq!(server.get_requests().len(), 5 + 2);
}

#[test]
fn a_connection_lost_before_the_head_is_retried_but_not_one_lost_after_it() {
    let partial_response = format!(
        "HTTP/1.0 200 OK\r\n\r\ndata: {}\n\n",
        format_delta(json!({"content": "ha"}), None)
    );
    let server =
        MockServer::with_replies([Reply::Raw(Vec::new()), Reply::Raw(partial_response.into())]);
    create_ask_command(&TestEnvironment::new(), &server).run().assert_fails_with(&["cut short"]);
    assert_eq!(server.get_requests().len(), 2);
}

#[test]
fn a_malformed_reply_is_quoted() {
    let error_body = json!({"error": {"message": "no credit"}});
    for (reply, expected_text) in [
        (Reply::json(error_body.clone()), "no credit"),
        (Reply::events([error_body.to_string()]), "no credit"),
        (Reply::json(json!({"choices": []})), "choices"),
        (Reply::http(200, &[], "<html>Sign in</html>"), "Sign in"),
        (Reply::http(200, &[], "pong"), "pong"),
    ] {
        create_ask_command(&TestEnvironment::new(), &MockServer::with_replies([reply]))
            .run()
            .assert_fails_with(&[expected_text]);
    }
}

#[test]
fn an_incomplete_reply_fails_its_node() {
    for (delta, finish_reason, expected_text) in [
        (json!({"content": "a"}), "length", "max_tokens"),
        (json!({"content": "a"}), "model_length", "truncated"),
        (json!({"content": "a"}), "content_filter", "content filter"),
        (json!({"content": "a"}), "abort", "aborted"),
        (json!({"refusal": "I cannot."}), "stop", "I cannot."),
        (json!({"content": " \n"}), "stop", "empty"),
        (json!({"content": "<think>a</think>"}), "stop", "empty"),
    ] {
        let server =
            MockServer::with_replies([Reply::events([format_delta(delta, Some(finish_reason))])]);
        let output = create_ask_command(&TestEnvironment::new(), &server).run();
        assert_eq!(output.assert_fails_with(&["ask", expected_text]).stdout, "");
    }
}

#[test]
fn a_call_that_is_truncated_before_its_arguments_does_not_run() {
    let call = json!({"index": 0, "id": "a", "function": {"name": "wipe", "arguments": ""}});
    let truncated = Reply::events([format_delta(json!({"tool_calls": [call]}), Some("length"))]);
    let (env, server) =
        (TestEnvironment::new(), MockServer::with_replies([truncated, Reply::text("ok")]));
    env.write_tool("wipe", &format!("touch {}", env.path("wiped").display()));
    let flow = build_demo_flow([build_agent_node(build_agent(
        "helper",
        &[build_server_tool("wipe", &[], &[])],
    ))]);
    let output = env.flow_command(&flow).flag("--model-url", server.get_base_url()).run();
    output.assert_exit_code(3).assert_stderr_contains(&["max_tokens"]);
    assert!(!env.exists("wiped"));
}

#[test]
fn a_policy_retries_a_status_only_with_a_listed_code() {
    let server =
        MockServer::with_replies([Reply::error(429, "SlowDown"), Reply::error(429, "no credit")]);
    let policy =
        json!({"retry_policy": {"max_attempts": 5, "recoverable_statuses": {"429": ["slowdown"]}}});
    let flow = build_llm_flow(server.build_llm_config().with(policy));
    TestEnvironment::new().flow_command(&flow).run().assert_fails_with(&["429", "no credit"]);
    assert_eq!(server.get_requests().len(), 2);
}

#[test]
fn a_long_retry_after_fails_without_a_retry() {
    let server = MockServer::with_handler(|_| Reply::http(429, &[("Retry-After", "3600")], ""));
    create_ask_command(&TestEnvironment::new(), &server)
        .run()
        .assert_fails_with(&["Retry-After: 3600"]);
    assert_eq!(server.get_requests().len(), 1);
}

#[test]
fn reasoning_and_signatures_are_returned_with_their_calls() {
    let call = json!({"id": "a", "type": "function", "extra_content": {"signature": "x"},
                      "function": {"name": "echo", "arguments": "{}"}});
    let message = json!({"content": "", "tool_calls": [call], "reasoning_content": "I need it."});
    let (env, server) = (
        TestEnvironment::new(),
        MockServer::with_replies([Reply::Message(message.clone()), Reply::text("done")]),
    );
    env.write_tool("echo", "cat");
    let flow = build_demo_flow([build_agent_node(build_agent(
        "helper",
        &[build_server_tool("echo", &[], &[])],
    ))]);
    env.flow_command(&flow).flag("--model-url", &server.url).run().assert_success();
    assert_eq!(
        server.get_request_bodies()[1]["messages"][2],
        message.with(json!({"role": "assistant"}))
    );
}

#[test]
fn a_long_stream_arrives_whole() {
    let deltas = (0..50_000).map(|_| format_delta(json!({"content": "é "}), None));
    let server = MockServer::with_replies([Reply::events(deltas.chain(["[DONE]".into()]))]);
    let state =
        create_ask_command(&TestEnvironment::new(), &server).arg("-q").run().parse_final_state();
    assert!(state["generated_text"] == "é ".repeat(50_000));
}

#[test]
fn a_timeout_or_a_signal_cancels_a_stalled_call() {
    let (env, server) =
        (TestEnvironment::new(), MockServer::with_handler(|_| Reply::Stall(Vec::new())));
    let mut running = create_ask_command(&env, &server).start();
    wait_until(|| !server.get_requests().is_empty(), || "a request".into());
    running.send_signal("TERM").wait_for_exit().assert_exit_code(143);
    create_ask_command(&env, &server).args("--timeout 0.2").run().assert_fails_with(&["--timeout"]);
}

#[test]
fn max_tokens_is_renamed_once_and_never_removed() {
    let build_rejection = || Reply::error(400, "Unsupported. Use 'max_completion_tokens' instead.");
    let server = MockServer::with_replies([
        build_rejection(),
        Reply::text("ok"),
        build_rejection(),
        build_rejection(),
    ]);
    let limit = json!({"default_generation_parameters": {"max_tokens": 9}});
    let (env, flow) =
        (TestEnvironment::new(), build_llm_flow(server.build_llm_config().with(limit)));
    env.flow_command(&flow).run().assert_success();
    let second = &server.get_request_bodies()[1];
    assert_eq!((second.get("max_tokens"), &second["max_completion_tokens"]), (None, &json!(9)));
    env.flow_command(&flow).run().assert_fails_with(&["400", "Unsupported"]);
}

#[test]
fn an_error_within_a_stream_fails_the_call() {
    let run_after_text = |lines: &str| {
        let start = format_delta(json!({"content": "No."}), None);
        let body = format!("data: {start}\n\n{lines}\n\ndata: [DONE]\n\n");
        create_ask_command(
            &TestEnvironment::new(),
            &MockServer::with_replies([Reply::http(200, &[], body)]),
        )
        .run()
    };
    for lines in [
        r#"error: {"message": "context full"}"#,
        "event: error\ndata: context full",
        r#"data: {"object": "error", "message": "context full"}"#,
    ] {
        run_after_text(lines).assert_fails_with(&["the server reports", "context full"]);
    }
    run_after_text(&format!("data: {}", format_delta(json!({}), Some("error"))))
        .assert_fails_with(&["aborted"]);
    assert_eq!(
        run_after_text("event: ping\ndata: ping").parse_final_state()["generated_text"],
        "No."
    );
}

#[test]
fn a_key_is_not_sent_unencrypted_to_a_domain_without_a_scheme() {
    if is_program_missing("curl") {
        return;
    }
    let proxy = MockServer::with_handler(|_| Reply::error(403, "denied"));
    let env = TestEnvironment::new().env("all_proxy", &proxy.url);
    for (url, key) in
        [("model.invalid/v1", "key"), ("model.invalid/v1", ""), ("model.invalid:8000", "key")]
    {
        let command =
            env.flow_command(&build_llm_flow(build_llm_config())).env("HEDDLE_MODEL_KEY", key);
        command.flag("--model-url", url).args("--retries 0").run().assert_exit_code(1);
    }
    let methods: Vec<_> = proxy.get_requests().into_iter().map(|request| request.method).collect();
    assert_eq!(methods, ["CONNECT", "POST", "POST"]);
}

#[test]
fn a_reply_that_is_not_utf8_fails_naming_its_charset() {
    let body = b"{\"choices\": [{\"message\": {\"content\": \"caf\xe9\"}}]}";
    let reply = Reply::http(200, &[("Content-Type", "application/json; charset=latin1")], body);
    let server = MockServer::with_replies([reply]);
    let flow = build_llm_flow(server.build_llm_config());
    TestEnvironment::new().flow_command(&flow).run().assert_fails_with(&["UTF-8", "latin1"]);
}

#[test]
fn a_literal_key_is_masked_before_the_first_model_call() {
    let (env, server) = (TestEnvironment::new(), MockServer::with_replies([Reply::text("done")]));
    let config = server.build_llm_config().with(json!({"api_key": "sk-literal-0123456789"}));
    let command = env.flow_command(&build_llm_flow(config));
    command.args("--set note=sk-literal-0123456789 --log log.jsonl").run().assert_success();
    let log = env.read_file("log.jsonl");
    assert!(log.contains(r#""note":"***""#) && !log.contains("sk-literal"), "{log}");
}
