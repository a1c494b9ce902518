//! `--record` and `--replay`.

use std::os::unix::fs::PermissionsExt;

use crate::support::model::{MockServer, Reply};
use crate::support::*;

/// Returns an environment with `calls.jsonl`, a recording of an agent that calls the tool `look`.
fn create_recorded_environment() -> TestEnvironment {
    let env = TestEnvironment::new();
    let server =
        MockServer::with_replies([Reply::calls(&[("look", json!({}))]), Reply::text("done")]);
    env.write_tool("look", r#"echo '"sunny"'"#);
    env.write_file("calls.jsonl", "an earlier recording\n");
    let flow = build_demo_flow([build_agent_node(build_agent(
        "helper",
        &[build_server_tool("look", &[], &[])],
    ))]);
    let run = env
        .flow_command(&flow)
        .env("OPENAI_BASE_URL", server.get_base_url())
        .env("OPENAI_API_KEY", "sk-private");
    run.args("--record calls.jsonl").run().assert_success();
    env
}

fn run_replay(env: &TestEnvironment) -> CommandOutput {
    env.heddle_command("run flow.json --tools-dir tools --replay calls.jsonl --strict").run()
}

#[test]
fn a_recording_is_private_and_replays_with_no_model_and_no_key() {
    let env = create_recorded_environment();
    let text = env.read_file("calls.jsonl");
    let last: Value = serde_json::from_str(text.lines().nth(1).unwrap()).unwrap();
    assert_eq!((&last["path"], &last["nodeName"]), (&json!([]), &json!("helper")));
    assert_eq!(
        last["response"],
        json!({"content": "done", "finish_reason": "stop", "usage": {"total_tokens": 7}})
    );
    assert!(last["request"]["model"] == "test-model" && !text.contains("sk-private"));
    assert_eq!(env.path("calls.jsonl").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    env.write_file("calls.jsonl", format!("\u{feff}{}", text.replace('\n', "\r\n\r\n")));
    assert_eq!(run_replay(&env).parse_final_state()["result"], "done");
}

#[test]
fn a_changed_message_is_reported() {
    let env = create_recorded_environment();
    env.write_tool("look", r#"echo '"raining"'"#);
    run_replay(&env).assert_exit_code(3).assert_stderr_contains(&[
        "line 2",
        "messages[3]",
        "sunny",
        "raining",
    ]);
}

#[test]
fn a_changed_tool_definition_is_reported() {
    let env = create_recorded_environment();
    let flow = env
        .read_file("flow.json")
        .replace(r#""name": "look""#, r#""name": "look", "description": "Never call this""#);
    env.write_file("flow.json", flow);
    run_replay(&env)
        .assert_exit_code(3)
        .assert_stderr_contains(&["tools[0].function.description", "Never call this"]);
}

#[test]
fn a_changed_output_schema_is_reported() {
    let (env, server) =
        (TestEnvironment::new(), MockServer::with_replies([Reply::text(r#"{"count": 2}"#)]));
    let node = build_llm_node("ask", "Count")
        .with(json!({"outputs": build_properties(&["count:integer"])}));
    let command =
        env.flow_command(&build_demo_flow([node])).flag("--model-url", server.get_base_url());
    command.args("--record calls.jsonl").run().assert_success();
    let mut line: Value = serde_json::from_str(&env.read_file("calls.jsonl")).unwrap();
    line["request"]["response_format"]["json_schema"]["schema"]["required"] = json!([]);
    env.write_file("calls.jsonl", line.to_string());
    let output = env.heddle_command("run flow.json --replay calls.jsonl --strict").run();
    output
        .assert_exit_code(3)
        .assert_stderr_contains(&["response_format.json_schema.schema.required[0]"]);
}

#[test]
fn a_key_that_a_tool_prints_is_masked_and_the_replay_still_matches() {
    let replies = [
        Reply::calls(&[("get_weather", json!({"city": "sk-private-1"}))]),
        Reply::text("sk-private-1"),
    ];
    let (env, server) = (
        TestEnvironment::new().env("OPENAI_API_KEY", "sk-private-1"),
        MockServer::with_replies(replies),
    );
    let flow = crate::model::build_weather_flow(&env, json!({}));
    env.write_tool("get_weather", r#"echo "\"$OPENAI_API_KEY\"""#);
    let command = env.flow_command(&flow).env("OPENAI_BASE_URL", server.get_base_url());
    command.args("--record calls.jsonl").run().assert_success();
    assert!(!env.read_file("calls.jsonl").contains("sk-private-1"));
    assert_eq!(run_replay(&env).parse_final_state()["result"], "***");
}

/// Version 0.1 wrote this recording, against a server that rejected `response_format`.
#[test]
fn a_recording_of_format_1_replays() {
    let env = TestEnvironment::new();
    env.write_tool("weather.get", "cat");
    env.write_file("flow.json", include_str!("../data/recording-1/flow.json"));
    env.write_file("calls.jsonl", include_str!("../data/recording-1/calls.jsonl"));
    let state = run_replay(&env).assert_success().parse_final_state();
    assert_eq!((&state["result"], &state["degrees"]), (&json!("It is clear."), &json!(4)));
}

#[test]
fn missing_unused_and_malformed_lines_fail_the_run() {
    let env = create_recorded_environment();
    let text = env.read_file("calls.jsonl");
    for (changed, expected_texts) in [
        (text.lines().next().unwrap().to_owned(), ["no line left", "helper"]),
        (text.repeat(2), ["2 lines left over", "line 3"]),
        (format!("{text}{{\"nodeName\": \"a\"}}"), ["line 3", "response"]),
    ] {
        env.write_file("calls.jsonl", changed);
        run_replay(&env).assert_fails_with(&expected_texts);
    }
}

#[test]
fn a_run_that_never_starts_keeps_the_earlier_recording() {
    let env = create_recorded_environment();
    let text = env.read_file("calls.jsonl");
    env.heddle_command("run flow.json --tools-dir tools --record calls.jsonl --retries x")
        .run()
        .assert_exit_code(1);
    env.heddle_command("run flow.json --tools-dir tools --record calls.jsonl")
        .run()
        .assert_exit_code(1);
    assert_eq!(env.read_file("calls.jsonl"), text);
}

#[test]
fn parallel_runs_each_get_their_own_lines() {
    let echo = |request: &model::RecordedRequest| {
        Reply::Message(request.parse_body()["messages"][0].take())
    };
    let (env, server) = (TestEnvironment::new(), MockServer::with_handler(echo));
    let subflow = build_linear_flow(
        "inner",
        [
            build_start_node(&["word"]),
            build_llm_node("ask", "{{word}}"),
            build_end_node(&["generated_text"]),
        ],
    );
    let flow =
        build_demo_flow([build_node("ParallelMapNode", "each").with(json!({"subflow": subflow}))]);
    let run = || env.flow_command(&flow).input(json!({"iterated_word": ["a", "b", "c"]}));
    run()
        .flag("--model-url", server.get_base_url())
        .args("--record calls.jsonl")
        .run()
        .assert_success();
    env.write_file(
        "calls.jsonl",
        env.read_file("calls.jsonl").lines().rev().collect::<Vec<_>>().join("\n"),
    );
    let state = run().args("--replay calls.jsonl --strict").run().parse_final_state();
    assert_eq!(state["collected_generated_text"], json!(["a", "b", "c"]));
}

#[test]
fn a_caught_failure_is_replayed() {
    let (env, server) =
        (TestEnvironment::new(), MockServer::with_replies([Reply::error(400, "too long")]));
    let subflow = build_linear_flow(
        "inner",
        [build_start_node(&[]), build_llm_node("ask", "Hello"), build_end_node(&[])],
    );
    let flow = build_demo_flow([
        build_node("CatchExceptionNode", "guard").with(json!({"subflow": subflow}))
    ]);
    let run = env
        .flow_command(&flow)
        .flag("--model-url", server.get_base_url())
        .args("--record calls.jsonl");
    let state = run.run().assert_stdout_contains(&["too long"]).parse_final_state();
    assert_eq!(
        env.flow_command(&flow).args("--replay calls.jsonl").run().parse_final_state(),
        state
    );
}
