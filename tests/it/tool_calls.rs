//! An agent's tool calls: their effect on the exit status, concurrency, and large results.

use crate::agent::{create_model_environment, get_message_texts};
use crate::nested::{build_barrier_script, build_container_flow, build_tool_subflow};
use crate::support::model::{MockServer, Reply};
use crate::support::*;

fn build_agent_flow(tools: &[Value]) -> Value {
    build_demo_flow([build_agent_node(build_agent("helper", tools))])
}

fn build_read_only_tool(name: &str) -> Value {
    build_server_tool(name, &[], &[]).with(json!({"metadata": {"read_only": true}}))
}

#[test]
fn the_status_is_3_only_if_calls_failed_and_none_succeeded() {
    for (calls, expected_status) in [
        (vec![("broken", json!({}))], 3),
        (vec![("unknown", json!({}))], 3),
        (vec![("working", json!("[1"))], 3),
        (vec![("broken", json!({})), ("working", json!({}))], 0),
    ] {
        let (environment, _model) =
            create_model_environment([Reply::calls(&calls), Reply::text("done")]);
        environment.write_tool("broken", "exit 1");
        environment.write_tool("working", "");
        let tools = ["broken", "working"].map(|name| build_server_tool(name, &[], &[]));
        let output = environment.flow_command(&build_agent_flow(&tools)).run();
        assert_eq!(output.assert_exit_code(expected_status).parse_stdout()["result"], "done");
    }
}

#[test]
fn a_failure_counts_after_a_suspension_and_a_declined_call_does_not() {
    for (names, expected_status) in [(vec!["broken", "pay"], 3), (vec!["pay"], 0)] {
        let calls: Vec<_> = names.iter().map(|name| (*name, json!({}))).collect();
        let (environment, _model) =
            create_model_environment([Reply::calls(&calls), Reply::text("done")]);
        environment.write_tool("broken", "exit 1");
        environment.write_tool("pay", "");
        let pay = build_server_tool("pay", &[], &[]).with(json!({"requires_confirmation": true}));
        let flow = build_agent_flow(&[build_server_tool("broken", &[], &[]), pay]);
        environment.flow_command(&flow).args("--session s").run().assert_exit_code(4);
        let resume = r#"--session s --resume --answer {"approved":false}"#;
        environment.flow_command(&flow).args(resume).run().assert_exit_code(expected_status);
    }
}

#[test]
fn failed_calls_of_a_caught_agent_do_not_count() {
    let (environment, _model) = create_model_environment([Reply::calls(&[("unknown", json!({}))])]);
    let agent = build_agent_node(build_agent("helper", &[]));
    let subflow = build_linear_flow("inner", [build_start_node(&[]), agent, build_end_node(&[])]);
    let flow = build_container_flow("CatchExceptionNode", subflow);
    let state =
        environment.flow_command(&flow).args("--max-tool-rounds 1").run().parse_final_state();
    assert!(state["caught_exception_info"].is_string());
}

#[test]
fn read_only_calls_run_concurrently_and_keep_their_order() {
    let calls = [1, 2, 3].map(|number| ("fetch", json!({"n": number})));
    let calls = [&calls[..2], &[("fetch", json!("malformed"))], &calls[2..]].concat();
    let (environment, model) =
        create_model_environment([Reply::calls(&calls), Reply::text("done")]);
    environment.write_tool("fetch", &format!("{}; cat", build_barrier_script(&environment, 3)));
    let flow = build_agent_flow(&[build_read_only_tool("fetch")]);
    let output = environment.flow_command(&flow).args("--protocol heddle").run().assert_success();
    let results = get_message_texts(&model, 1, "tool");
    assert_eq!([&results[0], &results[1], &results[3]], [r#"{"n":1}"#, r#"{"n":2}"#, r#"{"n":3}"#]);
    assert!(results[2].contains("not a JSON object"));
    let ids: Vec<_> =
        output.parse_events("tool_result").iter().map(|it| it["toolCallId"].clone()).collect();
    assert_eq!(ids, ["call_0", "call_1", "call_2", "call_3"]);
}

#[test]
fn one_other_call_makes_the_whole_response_sequential() {
    let calls = ["store", "fetch", "fetch"].map(|name| (name, json!({})));
    let (environment, model) =
        create_model_environment([Reply::calls(&calls), Reply::text("done")]);
    let script = "mkdir lock && sleep 0.05 && rmdir lock && echo 1";
    environment.write_tool("store", script);
    environment.write_tool("fetch", script);
    let flow =
        build_agent_flow(&[build_server_tool("store", &[], &[]), build_read_only_tool("fetch")]);
    environment.flow_command(&flow).run().assert_success();
    assert_eq!(get_message_texts(&model, 1, "tool"), ["1", "1", "1"]);
}

#[test]
fn input_lines_and_map_items_share_one_limit() {
    let environment = TestEnvironment::new();
    let active = environment.write_file("active/.keep", "").with_file_name("");
    let log = environment.path("log");
    let (active, log_path) = (active.display(), log.display());
    let script =
        format!("touch {active}/$$; ls {active} | wc -l >> {log_path}; sleep 0.02; rm {active}/$$");
    environment.write_tool("step", &script);
    environment.write_file("lines.jsonl", "{\"iterated_n\": [1, 2, 3, 4]}\n".repeat(4));
    let flow =
        build_container_flow("ParallelMapNode", build_tool_subflow("step", &["n:integer"], &[]));
    let flags = "--input-lines lines.jsonl --max-parallel 3";
    environment.flow_command(&flow).args(flags).run().assert_success();
    let counts: Vec<u32> =
        environment.read_file("log").lines().map(|it| it.trim().parse().unwrap()).collect();
    assert!(counts.len() == 16 && counts.iter().all(|count| *count <= 3), "{counts:?}");
}

#[test]
fn a_large_result_is_shortened_and_saved_in_the_workspace() {
    let calls = [("dump", json!({})), ("measure", json!({}))];
    let text = format!("FIRST{}MIDDLE{}LAST", "é".repeat(20_000), "é".repeat(20_000));
    for (flags, max_bytes) in [("", 65_536), ("--max-tool-result 1K", 1024)] {
        let (environment, model) =
            create_model_environment([Reply::calls(&calls), Reply::text("done")]);
        let path = environment.write_json("result.json", &json!(text));
        environment.write_tool("dump", &format!("cat {}", path.display()));
        environment.write_tool(
            "measure",
            r#"echo "[\"$(ls .heddle-results/*)\", $(cat .heddle-results/* | wc -c)]""#,
        );
        let tools = ["dump", "measure"].map(|name| build_server_tool(name, &[], &[]));
        environment.flow_command(&build_agent_flow(&tools)).args(flags).run().assert_success();
        let [shortened, measured] = &get_message_texts(&model, 1, "tool")[..] else { panic!() };
        let (saved_path, saved_size): (String, usize) = serde_json::from_str(measured).unwrap();
        assert!(shortened.starts_with("\"FIRST") && shortened.ends_with("LAST\""));
        assert!(!shortened.contains("MIDDLE") && shortened.contains(&saved_path));
        assert!(shortened.len() <= max_bytes && saved_size == text.len() + 2);
    }
}

#[test]
fn a_key_is_masked_where_an_excerpt_cuts_it_and_in_a_saved_result() {
    let calls = ["fail", "dump", "search"].map(|name| (name, json!({})));
    let (environment, model) =
        create_model_environment([Reply::calls(&calls), Reply::text("done")]);
    environment.write_tool("fail", r#"printf '%s%04080d' "$SHOP_API_KEY" 0 >&2; exit 1"#);
    environment.write_tool("dump", r#"printf '"%09000d%s"' 0 "$SHOP_API_KEY""#);
    environment.write_tool("search", "cat .heddle-results/* | tr -d 0");
    let tools = calls.map(|(name, _)| build_server_tool(name, &[], &[]));
    let command = environment.flow_command(&build_agent_flow(&tools)).args("--max-tool-result 8K");
    let output = command.env("SHOP_API_KEY", "sk-a-long-key-with-private-suffix").run();
    output.assert_success().assert_output_excludes(&["private-suffix"]);
    assert_eq!(get_message_texts(&model, 1, "tool")[2], r#""***""#);
}

#[test]
fn get_requests_and_mcp_calls_with_a_read_only_hint_run_concurrently() {
    let barrier = std::sync::Barrier::new(2);
    let server = MockServer::with_handler(move |request| {
        let message = if request.method == "GET" { Value::Null } else { request.parse_body() };
        let result = match message["method"].as_str() {
            Some("server/discover") => {
                json!({"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}})
            }
            Some("tools/list") => json!({"tools": [
                {"name": "search", "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": true}},
            ]}),
            _ => {
                barrier.wait();
                json!({"content": [{"type": "text", "text": "found"}]})
            }
        };
        Reply::json(json!({"jsonrpc": "2.0", "id": message["id"], "result": result}))
    });
    let url = server.get_base_url();
    let transport = build_component("StreamableHTTPTransport", "link").with(json!({"url": url}));
    let tools = [
        build_component("MCPTool", "search").with(json!({"client_transport": transport})),
        build_component("RemoteTool", "fetch").with(json!({"url": url, "http_method": "GET"})),
    ];
    let calls = ["search", "fetch"].map(|name| (name, json!({})));
    let (environment, model) =
        create_model_environment([Reply::calls(&calls), Reply::text("done")]);
    environment.flow_command(&build_agent_flow(&tools)).arg("--strict").run().assert_success();
    assert_eq!(get_message_texts(&model, 1, "tool")[0], "found");
}
