//! The MCP front end, over HTTP and stdio.

use super::*;

const VERSION_KEY: &str = "io.modelcontextprotocol/protocolVersion";
const ACCEPT_HEADER: &str = "Accept: application/json, text/event-stream\r\n";

fn build_request(method: &str, params: Value) -> Value {
    json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
}

fn build_stateless_request(method: &str, params: Value, capabilities: Value) -> Value {
    let metadata = json!({VERSION_KEY: "2026-07-28", "io.modelcontextprotocol/clientCapabilities": capabilities});
    build_request(method, json!({"_meta": metadata}).with(params))
}

fn post_stateless(server: &TestServer, request: &Value) -> TestResponse {
    let get_text = |pointer| request.pointer(pointer).and_then(Value::as_str).unwrap_or("none");
    let headers = format!(
        "MCP-Protocol-Version: {}\r\nMcp-Method: {}\r\nMcp-Name: {}\r\n",
        request["params"]["_meta"][VERSION_KEY].as_str().unwrap_or("2026-07-28"),
        get_text("/method"),
        get_text("/params/name"),
    );
    read_response(&server.start_request("POST /mcp", &headers, request))
}

/// Sends `initialize`, and returns the header lines of the session's later requests.
fn start_session(server: &TestServer, capabilities: Value) -> String {
    let params = json!({"protocolVersion": "2025-06-18", "capabilities": capabilities});
    let response = server.send_request("POST /mcp", build_request("initialize", params));
    assert_eq!(response.parse_json(200)["result"]["protocolVersion"], "2025-06-18");
    let session_id = response.head.get_header("mcp-session-id").unwrap();
    format!("{ACCEPT_HEADER}Mcp-Session-Id: {session_id}\r\n")
}

fn build_refund_replies() -> [Reply; 2] {
    [Reply::calls(&[("refund", json!({"order": 7}))]), Reply::text("Refunded.")]
}

#[test]
fn a_tool_has_the_schemas_of_its_flow_and_returns_its_outputs() {
    let env = TestEnvironment::new();
    write_tool_project(&env, "counter", "echo '{\"count\": 2, \"private\": 1}'", json!({}));
    let start = build_start_node(&["text:string", "limit:integer=5"]);
    let nodes = [start, build_tool_node("step"), build_end_node(&["count:integer"])];
    env.write_json("counter/flow.json", &build_linear_flow("count", nodes));
    write_tool_project(&env, "broken", "echo 'disk offline' >&2; exit 1", json!({"name": "a b"}));
    let server = TestServer::start(&env, "counter broken");
    let call = |method, params| {
        post_stateless(&server, &build_stateless_request(method, params, json!({})))
    };
    let tools = call("tools/list", json!({})).parse_json(200)["result"]["tools"].take();
    assert_eq!([&tools[0]["name"], &tools[1]["name"]], ["counter", "a_b"]);
    assert_eq!(tools[0]["inputSchema"]["required"], json!(["text"]));
    assert_eq!(tools[0]["outputSchema"]["properties"], json!({"count": {"type": "integer"}}));

    let get_result = |name, arguments| {
        let params = json!({"name": name, "arguments": arguments});
        call("tools/call", params).parse_json(200)["result"].take()
    };
    let result = get_result("counter", json!({"text": "a"}));
    assert_eq!(result["structuredContent"], json!({"count": 2}));
    assert_eq!(result["content"], json!([{"type": "text", "text": "{\"count\":2}"}]));
    for (name, arguments, expected) in [
        ("a_b", json!({"query": "a"}), "disk offline"),
        ("counter", json!({"text": "a", "limit": "many"}), "limit"),
        ("counter", json!({}), "text"),
    ] {
        let result = get_result(name, arguments);
        assert!(result["isError"] == true && result.to_string().contains(expected), "{result}");
    }
    call("tools/call", json!({"name": "absent"})).assert_error(400, "-32602");
}

#[test]
fn invalid_messages_get_their_codes_and_statuses() {
    let (_env, _model, server) = serve_clerk([], "");
    let request = build_stateless_request("tools/list", json!({}), json!({}));
    server.send_request("POST /mcp", request.clone()).assert_error(400, "-32020");
    let mut future_request = request.clone();
    future_request["params"]["_meta"][VERSION_KEY] = "2099-01-01".into();
    post_stateless(&server, &future_request).assert_error(400, "-32022");
    post_stateless(&server, &build_request("tools/list", json!({}))).assert_error(400, "-32602");
    post_stateless(&server, &request.clone().with(json!({"method": "ping"})))
        .assert_error(404, "-32601");
    server.send_request("POST /mcp", json!([request])).assert_error(400, "-32600");
    server.send_request("POST /mcp", Value::Null).assert_error(400, "-32700");
    server
        .send_request("POST /mcp", build_request("prompts/list", json!(7)))
        .assert_error(200, "-32601");
    assert_eq!(server.send_request("GET /mcp", Value::Null).head.status, 405);
}

#[test]
fn a_stateless_approval_runs_the_tool_once_and_only_if_accepted() {
    for (result, is_approved) in [
        (json!({"action": "accept"}), true),
        (json!({"action": "decline"}), false),
        (json!({"action": "accept", "content": {"approved": false}}), false),
    ] {
        let (env, _model, server) = serve_clerk(build_refund_replies(), "");
        let call = |fields: Value| {
            let params = json!({"name": "demo", "arguments": {"query": "a"}}).with(fields);
            let capabilities = json!({"elicitation": {}});
            post_stateless(&server, &build_stateless_request("tools/call", params, capabilities))
        };
        let pending = call(json!({})).parse_json(200)["result"].take();
        let message = pending["inputRequests"]["question"]["params"]["message"].as_str().unwrap();
        assert!(message.contains("refund {\"order\":7}") && !env.exists("calls"), "{message}");
        let answer = json!({"requestState": pending["requestState"], "inputResponses": {"question": result}});
        call(answer.clone().with(json!({"requestState": "0"}))).assert_error(400, "requestState");
        assert_eq!(
            call(answer.clone()).parse_json(200)["result"]["content"][0]["text"],
            "Refunded."
        );
        call(answer).assert_error(400, "already used");
        assert_eq!(env.exists("calls"), is_approved);
    }
}

#[test]
fn a_client_without_elicitation_cannot_approve() {
    let (env, _model, server) = serve_clerk(build_refund_replies(), "");
    let request = build_request("tools/call", json!({"name": "demo", "arguments": {"query": "a"}}));
    let result = server.send_request("POST /mcp", request).parse_json(200)["result"].take();
    assert!(result["isError"] == true && result.to_string().contains("elicitation"), "{result}");
    assert!(!env.exists("calls"));
}

#[test]
fn a_handshake_approval_is_accepted_only_from_its_own_session() {
    let (env, _model, server) = serve_clerk(build_refund_replies(), "");
    let [session, other_session] =
        [(); 2].map(|()| start_session(&server, json!({"elicitation": {}})));
    let params =
        json!({"name": "demo", "arguments": {"query": "a"}, "_meta": {"progressToken": "p"}});
    let socket = server.start_request("POST /mcp", &session, &build_request("tools/call", params));
    let received = read_until(&socket, "\"id\":1,\"method\":\"elicitation/create\"");
    assert!(received.contains("Calling refund"), "{received}");
    for (headers, action) in [(other_session, "accept"), (session, "decline")] {
        let response = json!({"jsonrpc": "2.0", "id": 1, "result": {"action": action}});
        assert_eq!(
            read_response(&server.start_request("POST /mcp", &headers, &response)).head.status,
            202
        );
    }
    read_until(&socket, "Refunded.");
    assert!(!env.exists("calls"));
}

#[test]
fn a_notification_cancels_only_the_call_of_its_session() {
    let env = TestEnvironment::new();
    write_gated_project(&env, 1);
    let server = TestServer::start(&env, "gated --max-runs 2");
    let call =
        build_request("tools/call", json!({"name": "gated", "arguments": {"query": "block"}}));
    let [(session, cancelled), (_, other)] = [(); 2].map(|()| {
        let session = start_session(&server, json!({}));
        let socket = server.start_request("POST /mcp", &session, &call);
        read_until(&socket, "text/event-stream");
        (session, socket)
    });
    server.send_request("POST /mcp", call).assert_error(429, "concurrent runs");
    let params = json!({"requestId": 1});
    let notification =
        json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": params});
    read_response(&server.start_request("POST /mcp", &session, &notification));
    assert!(!read_until(&cancelled, "\r\n0\r\n\r\n").contains("jsonrpc"));
    open_gate(&env);
    read_until(&other, "\"version\":1");
}

#[test]
fn stdio_answers_during_a_call_and_cancels_it_at_the_end_of_input() {
    let env = TestEnvironment::new();
    write_gated_project(&env, 1);
    let mut process = env.heddle_command("serve gated --stdio --max-body-bytes 1K").start();
    let call =
        build_request("tools/call", json!({"name": "gated", "arguments": {"query": "block"}}));
    let cancel =
        json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}});
    let [second_call, ping] = [(call.clone(), 2), (build_request("ping", json!({})), 3)]
        .map(|(request, id)| request.with(json!({"id": id})));
    let long_line = "x".repeat(200_000);
    process.write_stdin(&format!("{call}\n{cancel}\r\n\n{second_call}\n{long_line}\n{{\n{ping}\n"));
    process.wait_for_output("\"id\":3");
    let messages = process.wait_for_exit().assert_success().parse_stdout_lines();
    let summarize = |it: &Value| json!([it["id"], it["error"]["code"], it["result"]["isError"]]);
    let expected =
        json!([[null, -32600, null], [null, -32700, null], [3, null, null], [2, null, true]]);
    assert_eq!(Value::from_iter(messages.iter().map(summarize)), expected);
}

#[test]
fn stdio_asks_for_text_by_elicitation() {
    let env = TestEnvironment::new();
    env.write_json("flow.json", &build_demo_flow([build_node("InputMessageNode", "ask")]));
    let mut process = env.heddle_command("serve flow.json --stdio").start();
    let initialize = build_request("initialize", json!({"capabilities": {"elicitation": {}}}));
    let call = build_request("tools/call", json!({"name": "demo", "arguments": {"query": "a"}}));
    process.write_stdin(&format!("{initialize}\n{call}\n")).wait_for_output("elicitation/create");
    let result = json!({"action": "accept", "content": {"text": "blue"}});
    process.write_stdin(&format!("{}\n", json!({"jsonrpc": "2.0", "id": 1, "result": result})));
    let output = process.wait_for_output("structuredContent").wait_for_exit().assert_success();
    assert_eq!(output.parse_stdout_lines()[2]["result"]["structuredContent"]["user_input"], "blue");
}
