//! Context overflow recovery and the token budget.

use super::build_weather_flow;
use crate::support::model::{MockServer, Reply, format_delta};
use crate::support::*;

const CONTEXT_BYTES: usize = 8192 * 4;

fn build_overflow_error(size: usize) -> Reply {
    Reply::error(
        400,
        &format!("request ({} tokens) exceeds the available context size (8192 tokens)", size / 4),
    )
}

/// Runs a chat of `turn_count` turns, and returns its output.
fn run_chat(server: &MockServer, turn_count: usize) -> CommandOutput {
    let env = TestEnvironment::new();
    let agent = build_agent("helper", &[]).with(json!({"llm_config": server.build_llm_config()}));
    let lines: String =
        (0..turn_count).map(|index| format!("turn-{index}. {}\n", "word ".repeat(100))).collect();
    env.flow_command(&build_demo_flow([build_agent_node(agent)]))
        .arg("-i")
        .stdin(lines)
        .run()
        .assert_success()
}

#[test]
fn a_long_chat_overflows_once_and_answers_every_turn() {
    let server = MockServer::with_handler(|request| match request.body.len() {
        size if size > CONTEXT_BYTES => build_overflow_error(size),
        _ => Reply::text("answered"),
    });
    let output = run_chat(&server, 300);
    assert_eq!(output.stdout.matches("answered").count(), 300);
    assert_eq!(output.stderr.matches("context window").count(), 1);
    let bodies = server.get_request_bodies();
    assert_eq!((bodies.len(), &bodies[300]["messages"][0]), (301, &bodies[0]["messages"][0]));
    let last_body = bodies[300].to_string();
    assert!(last_body.contains("turn-298.") && last_body.contains("turn-299."));
    // The first kept turn changes rarely, so that a server's prompt cache stays useful.
    let change_count =
        bodies.windows(2).filter(|pair| pair[0]["messages"][1] != pair[1]["messages"][1]).count();
    assert!(change_count < 50, "{change_count}");
}

#[test]
fn a_reply_that_fills_the_context_is_requested_again_with_less_history() {
    let server = MockServer::with_handler(|request| match request.body.len() {
        size if size > CONTEXT_BYTES => build_overflow_error(size),
        size if size > CONTEXT_BYTES - 2000 => {
            Reply::events([format_delta(json!({"content": "cut"}), Some("length"))])
        }
        _ => Reply::text("answered"),
    });
    assert_eq!(run_chat(&server, 80).stdout.matches("answered").count(), 80);
    assert_eq!(server.get_requests().len(), 81);
}

#[test]
fn an_oversized_result_is_shortened_and_recorded_whole() {
    let server = MockServer::with_handler(|request| match request.body.len() {
        size if size > CONTEXT_BYTES => build_overflow_error(size),
        _ if request.body.contains("call_0") => Reply::text("done"),
        _ => Reply::calls(&[("get_weather", json!({"city": "Oslo"}))]),
    });
    let env = TestEnvironment::new();
    let flow = build_weather_flow(&env, json!({"llm_config": server.build_llm_config()}));
    env.write_tool("get_weather", &format!("echo '\"HEAD{}TAIL\"'", "x".repeat(50_000)));
    env.flow_command(&flow).args("--record calls.jsonl").run().assert_success();
    let body = &server.get_requests()[2].body;
    assert!(body.contains("HEAD") && body.contains("TAIL") && body.contains("context window"));
    env.flow_command(&flow).args("--replay calls.jsonl --strict").run().assert_success();
}

/// Starts a server that calls `get_weather` forever, with `usage` in each reply.
fn start_looping_server(usage: Value) -> MockServer {
    MockServer::with_handler(move |_| {
        let call = json!({"function": {"name": "get_weather", "arguments": r#"{"city": "Oslo"}"#}});
        Reply::json(json!({"choices": [{"message": {"tool_calls": [call]}}], "usage": usage}))
    })
}

#[test]
fn a_spent_budget_stops_the_run_even_within_a_catch_node() {
    let (env, server) = (
        TestEnvironment::new(),
        start_looping_server(json!({"prompt_tokens": 400, "completion_tokens": 100})),
    );
    let subflow = build_weather_flow(&env, json!({"llm_config": server.build_llm_config()}));
    let flow = build_linear_flow(
        "outer",
        [
            build_node("StartNode", "outer_start"),
            build_node("CatchExceptionNode", "guard").with(json!({"subflow": subflow})),
            build_node("EndNode", "outer_end"),
        ],
    );
    env.flow_command(&flow)
        .args("--token-budget 1000 --set query=hi")
        .run()
        .assert_fails_with(&["1000 tokens", "--token-budget"]);
    assert_eq!(server.get_requests().len(), 2);
}

#[test]
fn a_bundle_s_budget_applies_with_estimates_and_the_flag_overrides_it() {
    let (env, server) = (TestEnvironment::new(), start_looping_server(Value::Null));
    env.write_json(
        "flow.json",
        &build_weather_flow(&env, json!({"llm_config": server.build_llm_config()})),
    );
    env.write_json(
        "bundle.json",
        &json!({"flow": "flow.json", "toolsDir": "tools", "tokenBudget": 1}),
    );
    env.heddle_command("bundle . -o budget.heddle").run().assert_success();
    env.heddle_command("run budget.heddle").run().assert_fails_with(&["token budget is 1"]);
    assert_eq!(server.get_requests().len(), 1);
    env.heddle_command("run budget.heddle --token-budget 300")
        .run()
        .assert_fails_with(&["token budget is 300"]);
    assert!((3..10).contains(&server.get_requests().len()));
}

#[test]
fn a_resumed_run_continues_its_token_count() {
    let (env, server) =
        (TestEnvironment::new(), start_looping_server(json!({"total_tokens": 500})));
    let tool = build_server_tool("get_weather", &["city"], &[])
        .with(json!({"requires_confirmation": true}));
    let flow =
        build_weather_flow(&env, json!({"llm_config": server.build_llm_config(), "tools": [tool]}));
    let run = || env.flow_command(&flow).args("--session s --token-budget 500");
    run().run().assert_exit_code(4);
    run()
        .arg("--resume")
        .flag("--answer", json!({"approved": true}))
        .run()
        .assert_fails_with(&["token budget"]);
}

#[test]
fn silent_truncation_by_ollama_is_detected_from_its_usage() {
    for (prompt_tokens, expected_exit_code, expected_text) in
        [(2048, 1, "truncated it"), (1900, 3, "dropped"), (7000, 0, "")]
    {
        let server = MockServer::with_handler(move |request| {
            assert_eq!(request.parse_body()["stream_options"]["include_usage"], true);
            let choice = json!({"message": {"content": "ok"}});
            Reply::json(json!({"choices": [choice], "usage": {"prompt_tokens": prompt_tokens}}))
        });
        let config = server.build_llm_config().with(json!({"component_type": "OllamaConfig"}));
        let node = build_llm_node("ask", &"word ".repeat(6000)).with(json!({"llm_config": config}));
        let output =
            TestEnvironment::new().flow_command(&build_demo_flow([node])).arg("--strict").run();
        output.assert_exit_code(expected_exit_code).assert_stderr_contains(&[expected_text]);
    }
}
