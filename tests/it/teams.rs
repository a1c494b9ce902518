//! ManagerWorkers and Swarm.

use crate::agent::{create_model_environment, get_message_texts};
use crate::nested::build_tool_subflow;
use crate::support::model::Reply;
use crate::support::*;

fn build_member(name: &str, tools: &[Value]) -> Value {
    build_agent(name, tools).with(json!({"id": name, "system_prompt": format!("You are {name}.")}))
}

fn build_manager_workers(workers: &[Value]) -> Value {
    build_component("ManagerWorkers", "team")
        .with(json!({"group_manager": build_member("boss", &[]), "workers": workers}))
}

fn build_swarm(pairs: &[[&str; 2]]) -> Value {
    let build_reference = |name: &str| json!({"$component_ref": name});
    let definitions =
        pairs.iter().flatten().map(|name| (name.to_string(), build_member(name, &[])));
    build_component("Swarm", "team").with(json!({
        "first_agent": build_reference(pairs[0][0]),
        "relationships": pairs.iter().map(|pair| pair.map(build_reference)).collect::<Vec<_>>(),
        "$referenced_components": definitions.collect::<Value>(),
    }))
}

fn build_send_message_reply(recipient: &str, message: &str) -> Reply {
    Reply::calls(&[("send_message", json!({"recipient": recipient, "message": message}))])
}

#[test]
fn a_worker_remembers_its_exchanges_with_the_caller() {
    let (first, second) =
        (build_send_message_reply("dyer", "Which?"), build_send_message_reply("dyer", "How much?"));
    let (environment, model) = create_model_environment([
        first,
        Reply::text("Woad"),
        second,
        Reply::text("Two"),
        Reply::text("Order"),
    ]);
    assert_eq!(
        environment
            .flow_command(&build_manager_workers(&[build_member("dyer", &[])]))
            .run()
            .parse_final_state()["result"],
        "Order"
    );
    assert_eq!(get_message_texts(&model, 3, "system"), ["You are dyer."]);
    assert_eq!(get_message_texts(&model, 3, "user"), ["Which?", "How much?"]);
    assert_eq!(get_message_texts(&model, 4, "tool"), ["Woad", "Two"]);
}

#[test]
fn a_flow_can_be_a_worker() {
    let (environment, model) =
        create_model_environment([build_send_message_reply("copy", "ping"), Reply::text("done")]);
    environment.write_tool("copy", "cat");
    environment
        .flow_command(&build_manager_workers(&[build_tool_subflow("copy", &["word"], &["word"])]))
        .run()
        .assert_success();
    assert_eq!(get_message_texts(&model, 1, "tool"), [r#"{"word":"ping"}"#]);
}

#[test]
fn a_handoff_keeps_the_messages_and_changes_the_prompt() {
    let handoff = Reply::calls(&[("handoff_conversation", json!({"recipient": "nurse"}))]);
    let (environment, model) = create_model_environment([handoff, Reply::text("Rest it")]);
    let state = environment
        .flow_command(&build_swarm(&[["desk", "nurse"]]))
        .args("--set query=sore")
        .run()
        .parse_final_state();
    assert_eq!(state["result"], "Rest it");
    assert_eq!(get_message_texts(&model, 1, "system"), ["You are nurse."]);
    assert_eq!(get_message_texts(&model, 1, "user"), [r#"{"query":"sore"}"#]);
}

#[test]
fn a_member_that_is_waiting_takes_no_message() {
    let replies = [
        build_send_message_reply("b", "Well?"),
        build_send_message_reply("a", "And you?"),
        Reply::text("Fine"),
        Reply::text("done"),
    ];
    let (environment, model) = create_model_environment(replies);
    environment.flow_command(&build_swarm(&[["a", "b"], ["b", "a"]])).run().assert_success();
    assert!(get_message_texts(&model, 2, "tool")[0].starts_with("Error: \"a\" is waiting"));
}

#[test]
fn a_worker_suspends_the_whole_team_and_nothing_repeats() {
    let pay = build_server_tool("pay", &[], &[]).with(json!({"requires_confirmation": true}));
    let pay_call = Reply::calls(&[("pay", json!({"sum": 3}))]);
    let (environment, model) = create_model_environment([
        build_send_message_reply("clerk", "Pay"),
        pay_call,
        Reply::text("Paid"),
        Reply::text("done"),
    ]);
    environment.write_tool("pay", "cat");
    let spec = build_manager_workers(&[build_member("clerk", &[pay])]);
    environment
        .flow_command(&spec)
        .args("--session s --strict")
        .run()
        .assert_exit_code(4)
        .assert_stderr_contains(&["pay"]);
    let resumed = environment
        .flow_command(&spec)
        .args(r#"--session s --resume --answer {"approved":true}"#)
        .run();
    assert_eq!(resumed.parse_final_state()["result"], "done");
    assert_eq!(get_message_texts(&model, 2, "tool"), [r#"{"sum":3}"#]);
    assert_eq!(get_message_texts(&model, 3, "tool"), ["Paid"]);
}
