//! `heddle test`.

use crate::support::model::{MockServer, Reply};
use crate::support::*;

const ORDER_CASE: &str = "input: {query: Where is order 7?}\nreplay: order.jsonl\n";

fn write_shop_flow(environment: &TestEnvironment, description: &str) {
    let lookup = build_server_tool("lookup", &[], &[]).with(json!({"description": description}));
    let refund = build_server_tool("refund", &[], &[]).with(json!({"requires_confirmation": true}));
    let flow = build_demo_flow([build_agent_node(build_agent("clerk", &[lookup, refund]))]);
    environment.write_json("shop/flow.json", &flow);
}

/// Returns a model that calls `tool_name` once and then answers.
fn start_model(tool_name: &'static str) -> MockServer {
    MockServer::with_handler(move |request| match request.parse_body()["messages"][2].is_null() {
        true => Reply::calls(&[(tool_name, json!({}))]),
        false => Reply::text(r#"{"state": "shipped <today>", "count": 2, "tags": ["a", 1]}"#),
    })
}

/// Writes the project `shop`, and records its case `order` with a call of `tool_name`.
fn create_shop(tool_name: &'static str) -> TestEnvironment {
    let environment = TestEnvironment::new();
    let fields = json!({"flow": "flow.json", "toolsDir": "tools", "tests": "tests"});
    environment.write_json("shop/bundle.json", &fields);
    write_shop_flow(&environment, "Finds an order");
    for name in ["lookup", "refund"] {
        environment.write_executable(format!("shop/tools/{name}"), "#!/bin/sh\necho 1\n");
    }
    environment.write_file("shop/tests/order.yaml", format!("{ORDER_CASE}approve: [refund]\n"));
    let model = start_model(tool_name);
    let update =
        environment.heddle_command("test shop --update").flag("--model-url", model.get_base_url());
    update
        .run()
        .assert_success()
        .assert_stdout_contains(&["recording updated", "1 passed, 0 failed"]);
    environment
}

fn run_case(environment: &TestEnvironment, expect: &str) -> CommandOutput {
    environment.write_file("shop/tests/case.yml", format!("{ORDER_CASE}expect: {expect}\n"));
    environment.heddle_command("test shop case").run()
}

#[test]
fn cases_are_packed_and_unpacked_with_the_bundle() {
    let environment = create_shop("lookup");
    environment.heddle_command("bundle shop -o shop.heddle").run().assert_success();
    let pack_flow =
        "bundle shop/flow.json --tools-dir shop/tools --tests shop/tests -o flow.heddle";
    environment.heddle_command(pack_flow).run().assert_success();
    environment.heddle_command("init copy --from shop.heddle").run().assert_success();
    for source in [
        "shop.heddle",
        "flow.heddle",
        "copy",
        "shop/flow.json --tools-dir shop/tools --tests shop/tests",
    ] {
        let output = environment.heddle_command("test").args(source).run();
        output.assert_success().assert_stdout_contains(&["ok    order", "1 passed"]);
    }
    environment.heddle_command("test shop.heddle --update").run().assert_fails_with(&["project"]);
    environment.write_file("copy/tests/new.yaml", "replay: absent.jsonl");
    environment
        .heddle_command("bundle copy -o copy.heddle")
        .run()
        .assert_success()
        .assert_stderr_contains(&["warning", "absent.jsonl"]);
    environment.heddle_command("test shop odrer").run().assert_fails_with(&["odrer", "\"order\""]);
    let without_tests = environment.heddle_command("test shop/flow.json --tools-dir shop/tools");
    without_tests.run().assert_fails_with(&["no test cases", "--tests"]);
}

#[test]
fn each_expectation_passes_or_shows_both_values() {
    let environment = create_shop("lookup");
    let passing = "{output: {state: {contains: shipped, matches: '^s.+>$'}, count: {equals: 2.0, schema: {type: integer}}, \
        tags: {contains: 1}}, tool_calls: [lookup], never_calls: [refund], max_tokens: 4000}";
    run_case(&environment, passing).assert_success();
    for (expect, expected, actual) in [
        ("{output: {state: {contains: lost}}}", "contains \"lost\"", "\"shipped <today>\""),
        ("{output: {state: {matches: ^today}}}", "^today", "shipped"),
        ("{output: {count: '2'}}", "equals \"2\"", "actual:   2"),
        ("{output: {count: {schema: {minimum: 3}}}}", "minimum", "actual:   2"),
        ("{output: {cuont: {}}}", "cuont", "missing"),
        ("{tool_calls: []}", "expected: []", "[\"lookup\"]"),
        ("{never_calls: [lookup]}", "no call of", "[\"lookup\"]"),
        ("{max_tokens: 1}", "at most 1", "max_tokens"),
        ("{status: failed}", "expected: failed", "completed"),
        ("{output: {tags: {schema: {minItems: 3}}}}", "minItems", "actual:   [\"a\",1]"),
        ("{output: {tags: {schema: {minitems: 3}}}}", "minitems", "not supported"),
        ("{tool_call: []}", "case.yml:3:", "did you mean \"tool_calls\""),
        ("{output: {state: {contain: x}}}", "unknown key \"contain\"", "contains"),
        ("{output: {state: {matches: '('}}}", "case.yml:3:", "matches"),
    ] {
        let output = run_case(&environment, expect).assert_exit_code(1);
        output.assert_stdout_contains(&["FAIL  case", expected, actual, "0 passed, 1 failed"]);
    }
}

#[test]
fn a_replay_difference_or_an_exhausted_recording_fails_the_case() {
    let environment = create_shop("lookup");
    write_shop_flow(&environment, "Never call this");
    run_case(&environment, "{}").assert_exit_code(1).assert_stdout_contains(&["Never call this"]);
    environment.write_file("shop/tests/order.jsonl", "");
    run_case(&environment, "{status: failed}")
        .assert_exit_code(1)
        .assert_stdout_contains(&["no line left"]);
    environment.write_file("shop/tests/order.yaml", "replay: ../flow.json");
    let output =
        environment.heddle_command("test shop order --update --model-url 127.0.0.1:9").run();
    output.assert_exit_code(1).assert_stdout_contains(&["in the tests directory"]);
}

#[test]
fn cases_that_share_a_recording_can_approve_or_suspend() {
    let environment = create_shop("refund");
    run_case(&environment, "{status: suspended, error: {contains: refund}}").assert_success();
    let model = start_model("refund");
    let update =
        environment.heddle_command("test shop --update").flag("--model-url", model.get_base_url());
    update.run().assert_success().assert_stdout_contains(&["2 passed"]);
    assert_eq!(model.get_requests().len(), 2);
    run_case(&environment, "{}")
        .assert_exit_code(1)
        .assert_stdout_contains(&["actual:   suspended"]);
}

#[test]
fn a_failed_update_keeps_the_recording() {
    let environment = create_shop("lookup");
    let recording = environment.read_file("shop/tests/order.jsonl");
    let model = MockServer::with_replies([
        Reply::calls(&[("lookup", json!({}))]),
        Reply::error(401, "bad key"),
    ]);
    let update =
        environment.heddle_command("test shop --update").flag("--model-url", model.get_base_url());
    update.run().assert_exit_code(1).assert_stdout_contains(&["bad key"]);
    assert_eq!(environment.read_file("shop/tests/order.jsonl"), recording);
}

#[test]
fn repeated_live_runs_report_rates_as_json_and_junit() {
    let environment = create_shop("lookup");
    environment.write_file(
        "shop/tests/order.yaml",
        format!("{ORDER_CASE}expect: {{output: {{result: <yes>}}}}"),
    );
    let model = MockServer::with_replies(["<yes>", "no \u{1b}", "<yes>", "<yes>"].map(Reply::text));
    let command =
        environment.heddle_command("test shop --live --repeat 4 --json --junit report.xml");
    let output = command.flag("--model-url", model.get_base_url()).run().assert_exit_code(1);
    let case = &output.parse_stdout()["cases"][0];
    assert_eq!((&case["passRate"], &case["passed"]), (&json!(0.75), &json!(false)));
    assert!(case["meanTokens"].as_u64().unwrap() > 0 && case["meanLatencyMs"].is_u64());
    let xml = environment.read_file("report.xml");
    assert!(
        xml.contains("<testcase name=\"order\"")
            && xml.contains("&lt;yes&gt;")
            && !xml.contains('\u{1b}')
    );
}

#[test]
fn cases_run_concurrently_on_mounts_that_are_never_written_back() {
    let environment = TestEnvironment::new();
    let barrier = crate::nested::build_barrier_script(&environment, 2);
    environment.write_tool("append", &format!("{barrier}; echo line >> data/log"));
    environment.write_tool("count", "wc -l < data/log");
    environment.write_file("data/log", "first\n");
    let nodes = [
        build_node("InputMessageNode", "ask"),
        build_tool_node("append"),
        build_tool_node("count"),
    ];
    environment.write_json("flow.json", &build_demo_flow(nodes));
    let expect =
        json!({"output": {"result": 2, "user_input": "yes"}, "tool_calls": ["append", "count"]});
    for name in ["a", "b"] {
        environment.write_json(
            format!("cases/{name}.json"),
            &json!({"replies": ["yes"], "expect": expect}),
        );
    }
    let command = "test flow.json --tools-dir tools --tests cases --mount data:rw";
    environment
        .heddle_command(command)
        .run()
        .assert_success()
        .assert_stdout_contains(&["2 passed"]);
    assert_eq!(environment.read_file("data/log"), "first\n");
}

#[test]
fn calls_in_a_parallel_node_are_listed_in_index_order() {
    let environment = TestEnvironment::new();
    let marker = environment.path("marker");
    environment
        .write_tool("wait", &format!("until [ -e {} ]; do sleep 0.01; done", marker.display()));
    environment.write_tool("after", "");
    environment.write_tool("release", &format!("touch {}", marker.display()));
    let build_subflow = |names: &[&str]| {
        let tools = names.iter().map(|name| build_tool_node(name));
        build_linear_flow(
            names[0],
            [build_start_node(&[])].into_iter().chain(tools).chain([build_end_node(&[])]),
        )
    };
    let subflows = [build_subflow(&["wait", "after"]), build_subflow(&["release"])];
    let both = build_node("ParallelFlowNode", "both").with(json!({"subflows": subflows}));
    environment.write_json("flow.json", &build_demo_flow([both]));
    environment.write_file("cases/order.yaml", "expect: {tool_calls: [wait, after, release]}");
    environment
        .heddle_command("test flow.json --tools-dir tools --tests cases")
        .run()
        .assert_success();
}
