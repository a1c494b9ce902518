//! `--interactive`.

use crate::agent::{create_model_environment, get_message_texts};
use crate::support::model::Reply;
use crate::support::*;
use crate::user_input::write_payment_tool;

fn build_helper_flow(tools: &[Value]) -> Value {
    build_demo_flow([build_agent_node(build_agent("helper", tools))])
}

#[test]
fn each_line_is_a_turn_and_a_failed_one_leaves_no_history() {
    let (env, model) = create_model_environment([
        Reply::text("first"),
        Reply::error(400, "no"),
        Reply::text("third"),
    ]);
    let chat = env
        .flow_command(&build_helper_flow(&[]))
        .args("-i --set tone=dry")
        .stdin("one\n\n two \r\nthree\n/quit\nnever\n");
    assert_eq!(chat.run().assert_exit_code(1).stdout, "first\nthird\n");
    let expected_inputs = [r#"{"query":"one","tone":"dry"}"#, r#"{"query":"three","tone":"dry"}"#];
    assert_eq!(get_message_texts(&model, 2, "user"), expected_inputs);
    assert_eq!(get_message_texts(&model, 2, "assistant"), ["first"]);
}

#[test]
fn at_a_terminal_the_answer_is_printed_once_and_a_session_history_is_printed() {
    let (env, _model) = create_model_environment([Reply::text("a streamed answer")]);
    for has_history in [false, true] {
        let mut chat = env
            .flow_command(&build_helper_flow(&[]))
            .args("-i --session s")
            .start_with_stdout_on_terminal();
        if !has_history {
            chat.wait_for_output("> ").write_stdin("hello\n");
        }
        let terminal_output = chat
            .wait_for_output("a streamed answer")
            .write_stdin("/exit\n")
            .wait_for_exit()
            .assert_success()
            .stderr;
        assert_eq!(terminal_output.matches("a streamed answer").count(), 1, "{terminal_output}");
    }
}

#[test]
fn the_next_chat_resumes_at_an_unanswered_question() {
    let (env, _model) = create_model_environment([
        Reply::calls(&[("pay", json!({"sum": 2}))]),
        Reply::text("paid"),
    ]);
    let spec = build_helper_flow(&[write_payment_tool(&env)]);
    env.flow_command(&spec)
        .args("-i --session s")
        .stdin("pay up\n")
        .run()
        .assert_exit_code(4)
        .assert_stderr_contains(&["--resume"]);
    assert_eq!(env.read_file("paid"), "");
    let chat = env
        .flow_command(&spec)
        .args("-i --session s")
        .stdin("y\n")
        .run()
        .assert_success()
        .assert_stderr_contains(&[r#"pay {"sum":2}"#]);
    assert_eq!((&*chat.stdout, env.read_file("paid").trim()), ("paid\n", r#"{"sum":2}"#));
}

#[test]
fn a_chat_rejects_the_protocol_flag() {
    TestEnvironment::new()
        .flow_command(&build_demo_flow([]))
        .args("-i --protocol heddle")
        .run()
        .assert_fails_with(&["--protocol"]);
}
