//! The first and last records of `--log`, and OpenTelemetry spans.

use std::net::TcpListener;

use crate::serve::{TOKEN, TestServer, read_response};
use crate::support::model::{MockServer, Reply};
use crate::support::*;

const TRACE_ID: &str = "0af7651916cd43dd8448eb211c80319c";
const PARENT_ID: &str = "b7ad6b7169203331";

/// Returns an environment with the project `clerk`, whose model calls `lookup` and then answers.
fn create_clerk_environment() -> (TestEnvironment, MockServer) {
    let model = MockServer::with_handler(|request| {
        let body = request.parse_body();
        let (text, usage) =
            (body.to_string(), json!({"prompt_tokens": 100, "completion_tokens": 7}));
        let call = json!({"id": "call_1", "function": {"name": "lookup", "arguments": "{}"}});
        let message = match body["messages"].as_array().unwrap().len() {
            _ if text.contains("fail") => return Reply::error(400, "rejected: private question"),
            2 => json!({"tool_calls": [call]}),
            _ => json!({"content": "private answer"}),
        };
        Reply::json(
            json!({"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage}),
        )
    });
    let env = TestEnvironment::new().env("HEDDLE_MODEL_URL", model.get_base_url());
    env.write_executable("clerk/tools/lookup", "#!/bin/sh\necho '\"private result\"'\n");
    let agent = build_agent("helper", &[build_server_tool("lookup", &[], &[])]);
    env.write_json("clerk/flow.json", &build_demo_flow([build_agent_node(agent)]));
    let project =
        json!({"name": "clerk", "version": "1.2", "flow": "flow.json", "toolsDir": "tools"});
    env.write_json("clerk/bundle.json", &project);
    (env, model)
}

fn read_log(env: &TestEnvironment, name: &str) -> Vec<Value> {
    env.read_file(name).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn start_collector() -> MockServer {
    MockServer::with_handler(|_| Reply::json(json!({})))
}

/// Returns the spans that `collector` has received, once one of them is a run's root.
fn wait_for_spans(collector: &MockServer) -> Vec<Value> {
    let list_spans = || -> Vec<Value> {
        let bodies = collector.get_request_bodies().into_iter();
        let lists =
            bodies.map(|mut body| body["resourceSpans"][0]["scopeSpans"][0]["spans"].take());
        lists.flat_map(|spans| spans.as_array().unwrap().clone()).collect()
    };
    let has_root = || list_spans().iter().any(|span| span["name"] == "invoke_workflow clerk");
    wait_until(has_root, || "the root span".into());
    list_spans()
}

fn get_attribute<'a>(span: &'a Value, key: &str) -> &'a Value {
    let attribute = span["attributes"].as_array().unwrap().iter().find(|it| it["key"] == key);
    attribute.map_or(&Value::Null, |it| it["value"].as_object().unwrap().values().next().unwrap())
}

#[test]
fn the_log_identifies_the_bundle_and_ends_with_the_outcome() {
    let (env, _model) = create_clerk_environment();
    env.heddle_command("bundle clerk -o clerk.heddle").run().assert_success();
    for (query, status, input_tokens) in [("hello", "completed", 200), ("fail", "failed", 0)] {
        let arguments =
            format!("run clerk.heddle --set query={query} --log {query}.jsonl --protocol heddle");
        env.heddle_command(&arguments).run().assert_output_excludes(&["run_start", "run_end"]);
        let log = read_log(&env, &format!("{query}.jsonl"));
        let (bundle, end) = (&log[0]["data"]["bundle"], &log.last().unwrap()["data"]);
        assert_eq!([&bundle["name"], &bundle["version"]], ["clerk", "1.2"]);
        assert_eq!(bundle["sha256"].as_str().unwrap().len(), 64);
        assert_eq!([&end["type"], &end["status"]], ["run_end", status]);
        assert_eq!(end["usage"]["prompt_tokens"], input_tokens);
        assert_eq!(end["error"].is_object(), status == "failed");
    }
}

#[test]
fn a_suspended_run_and_a_refused_bundle_are_logged() {
    let env = TestEnvironment::new();
    let flow = build_demo_flow([build_node("InputMessageNode", "ask")]);
    env.flow_command(&flow).args("--session s --log log").run().assert_exit_code(4);
    assert_eq!(read_log(&env, "log").pop().unwrap()["data"]["status"], "suspended");
    let command = env.flow_command(&flow).args("--log log").flag("--sha256", "0".repeat(64));
    command.run().assert_exit_code(1);
    let refusal = read_log(&env, "log").pop().unwrap();
    assert_eq!([&refusal["event"], &refusal["data"]["source"]], ["bundle_refused", "flow.json"]);
}

#[test]
fn spans_nest_and_omit_content_unless_asked() {
    let (env, _model) = create_clerk_environment();
    let run = |query: &str, captures_content: &str| {
        let collector = start_collector();
        let command = env.heddle_command("run clerk").input(json!({"query": query}));
        command
            .env("OTEL_EXPORTER_OTLP_ENDPOINT", collector.get_base_url().trim_end_matches("v1"))
            .env("OTEL_EXPORTER_OTLP_HEADERS", "x-team=a%20b, x-api-key=collector-secret")
            .env("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", captures_content)
            .run();
        let (spans, request) = (wait_for_spans(&collector), &collector.get_requests()[0]);
        assert_eq!(
            (request.path.as_str(), request.get_header("x-team")),
            ("/v1/traces", Some("a b"))
        );
        spans
    };
    let spans = run("private question", "");
    let names = Vec::from_iter(
        spans.iter().map(|span| span["name"].as_str().unwrap().split(' ').next().unwrap()),
    );
    assert_eq!(names, ["chat", "execute_tool", "chat", "invoke_agent", "invoke_workflow"]);
    for (child, parent) in [(0, 3), (1, 3), (2, 3), (3, 4)] {
        assert_eq!(spans[child]["parentSpanId"], spans[parent]["spanId"]);
    }
    assert_eq!(get_attribute(&spans[0], "gen_ai.usage.input_tokens"), "100");
    assert_eq!(get_attribute(&spans[0], "server.address"), "127.0.0.1");
    assert_eq!(get_attribute(&spans[1], "gen_ai.tool.call.id"), "call_1");
    let failed_spans = run("fail", "false");
    assert!(failed_spans.iter().all(|span| span["status"]["code"] == 2));
    assert!(!json!([spans, failed_spans]).to_string().contains("private"));
    let text = json!(run("private question", "true")).to_string();
    assert!(
        ["question", "result", "answer"].iter().all(|it| text.contains(&format!("private {it}")))
    );
}

#[test]
fn each_front_end_continues_an_incoming_trace() {
    let (env, _model) = create_clerk_environment();
    let traceparent = format!("00-{TRACE_ID}-{PARENT_ID}-01");
    let header = format!("traceparent: {traceparent}\r\n");
    let params = json!({"name": "clerk", "arguments": {"query": "a"}, "_meta": {"traceparent": traceparent}});
    for (route, headers, body) in [
        ("POST /v1/runs", &*header, json!({"inputs": {"query": "a"}})),
        (
            "POST /v1/chat/completions",
            &header,
            json!({"model": "clerk", "messages": [{"role": "user", "content": "a"}]}),
        ),
        (
            "POST /mcp",
            "",
            json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}),
        ),
    ] {
        let collector = start_collector();
        let command = env.heddle_command("serve clerk").env("HEDDLE_AUTH_TOKEN", TOKEN);
        let server = TestServer::from_command(
            command.env("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", collector.get_base_url()),
        );
        read_response(&server.start_request(route, headers, &body)).parse_json(200);
        let spans = wait_for_spans(&collector);
        assert!(spans.iter().all(|span| span["traceId"] == TRACE_ID), "{route}");
        assert_eq!(spans.last().unwrap()["parentSpanId"], PARENT_ID);
    }
}

#[test]
fn an_unusable_collector_does_not_fail_a_run() {
    let (env, _model) = create_clerk_environment();
    // It accepts connections, and never reads from them.
    let unresponsive = TcpListener::bind("127.0.0.1:0").unwrap();
    let rejecting = MockServer::with_handler(|_| Reply::error(503, "overloaded"));
    let unresponsive_url = format!("http://{}", unresponsive.local_addr().unwrap());
    for endpoint in [unresponsive_url, rejecting.get_base_url(), "ftp://127.0.0.1".into()] {
        let command = env.heddle_command("run clerk --set query=a --strict");
        let output = command.env("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint).run();
        assert_eq!(output.assert_success().parse_final_state()["result"], "private answer");
    }
}
