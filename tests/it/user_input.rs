//! Requests for user input: answered by a flag, at a terminal, or not at all.

use crate::agent::{create_model_environment, get_message_texts};
use crate::support::model::Reply;
use crate::support::*;

/// Writes the tool `pay`, which requires approval and appends its input to the file `paid`.
pub fn write_payment_tool(environment: &TestEnvironment) -> Value {
    environment
        .write_tool("pay", &format!("tee -a {}", environment.write_file("paid", "").display()));
    build_server_tool("pay", &["sum:integer"], &[]).with(json!({"requires_confirmation": true}))
}

fn build_single_tool_flow(tool: Value) -> Value {
    build_demo_flow([build_node("ToolNode", "step").with(json!({"tool": tool}))])
}

#[test]
fn a_tool_that_needs_approval_never_runs_without_it() {
    let environment = TestEnvironment::new();
    let spec = build_single_tool_flow(write_payment_tool(&environment));
    environment.flow_command(&spec).args("--set sum=1").run().assert_fails_with(&[
        "pay",
        "--approve",
        "--session",
    ]);
    environment
        .flow_command(&spec)
        .args("--set sum=2 --approve other")
        .stdin("y\n")
        .run()
        .assert_fails_with(&["pay"]);
    environment
        .flow_command(&spec)
        .args("--set sum=3")
        .start_on_terminal()
        .wait_for_output("[y/N]")
        .write_stdin("\n")
        .wait_for_exit()
        .assert_exit_code(1);
    assert_eq!(environment.read_file("paid"), "");
    environment
        .flow_command(&spec)
        .args("--set sum=4")
        .start_on_terminal()
        .wait_for_output("[y/N]")
        .write_stdin("yes\n")
        .wait_for_exit()
        .assert_success();
    environment.flow_command(&spec).args("--set sum=5 --approve pay").run().assert_success();
    assert_eq!(environment.read_file("paid").replace('\n', ""), r#"{"sum":"4"}{"sum":"5"}"#);
}

#[test]
fn an_unanswerable_request_is_not_caught() {
    let environment = TestEnvironment::new();
    let inner = build_linear_flow(
        "inner",
        [build_start_node(&[]), build_node("InputMessageNode", "ask"), build_end_node(&[])],
    );
    let spec =
        build_demo_flow(
            [build_node("CatchExceptionNode", "guard").with(json!({"subflow": inner}))],
        );
    environment.flow_command(&spec).run().assert_fails_with(&["ask", "--reply", "--session"]);
}

#[test]
fn an_approval_prompt_escapes_control_characters() {
    let environment = TestEnvironment::new();
    let input = json!({"sum": "1\u{9b}2K\u{1b}[2K"});
    let run = environment
        .flow_command(&build_single_tool_flow(write_payment_tool(&environment)))
        .input(input)
        .start_on_terminal()
        .wait_for_output("[y/N]")
        .write_stdin("n\n")
        .wait_for_exit();
    run.assert_exit_code(1).assert_stderr_contains(&[r"1\u{9b}2K\u001b[2K"]);
}

#[test]
fn messages_and_replies_reach_the_next_agent_in_index_order() {
    let (environment, model) = create_model_environment([Reply::text("noted")]);
    let say = build_node("OutputMessageNode", "say").with(json!({"message": "Hello {{name}}"}));
    let inner = build_linear_flow("greet", [build_start_node(&["name"]), say, build_end_node(&[])]);
    let each = build_node("ParallelMapNode", "each").with(json!({"subflow": inner}));
    let ask = build_node("InputMessageNode", "ask").with(json!({"message": "Wish?"}));
    let spec = build_demo_flow([each, ask, build_agent_node(build_agent("clerk", &[]))]);
    let run = environment
        .flow_command(&spec)
        .input(json!({"iterated_name": ["A", "B", "C"]}))
        .args("--reply wool")
        .run();
    assert_eq!(run.assert_stderr_contains(&["Hello B"]).parse_final_state()["user_input"], "wool");
    assert_eq!(
        get_message_texts(&model, 0, "assistant"),
        ["Hello A", "Hello B", "Hello C", "Wish?"]
    );
    assert_eq!(get_message_texts(&model, 0, "user")[0], "wool");
}

#[test]
fn a_client_tool_result_is_read_from_the_terminal() {
    let environment = TestEnvironment::new();
    let spec = build_single_tool_flow(
        build_component("ClientTool", "count")
            .with(json!({"outputs": build_properties(&["n:integer"])})),
    );
    let mut run = environment.flow_command(&spec).start_on_terminal();
    run.wait_for_output("count")
        .write_stdin("many\n")
        .wait_for_output("JSON object")
        .write_stdin("7\n");
    assert_eq!(run.wait_for_exit().parse_final_state(), json!({"n": 7}));
}

#[test]
fn text_in_place_of_json_is_a_question_for_the_user() {
    let answer = r#"{"urgent": true}"#;
    let (environment, model) =
        create_model_environment([Reply::text("Is it urgent?"), Reply::text(answer)]);
    let spec =
        build_agent("desk", &[]).with(json!({"outputs": build_properties(&["urgent:boolean"])}));
    environment
        .flow_command(&spec)
        .args("--session s")
        .run()
        .assert_exit_code(4)
        .assert_stderr_contains(&["Is it urgent?"]);
    let state = environment
        .flow_command(&spec)
        .args(r#"--session s --resume --answer {"text":"very"}"#)
        .run()
        .parse_final_state();
    assert_eq!(state["urgent"], true);
    assert_eq!(get_message_texts(&model, 1, "assistant"), ["Is it urgent?"]);
    assert_eq!(get_message_texts(&model, 1, "user")[1], "very");
}
