//! Agent Spec's two summarization transforms.

use crate::agent::get_message_texts;
use crate::support::model::{MockServer, Reply};
use crate::support::*;

/// Returns an agent that uses `model`, with one transform of `type_name` that uses `summarizer`.
fn build_summarizing_agent(
    model: &MockServer,
    summarizer: &MockServer,
    type_name: &str,
    fields: Value,
) -> Value {
    let transform = build_component(type_name, "shorten")
        .with(json!({"llm": summarizer.build_llm_config()}))
        .with(fields);
    build_agent("helper", &[build_server_tool("dump", &[], &[])])
        .with(json!({"llm_config": model.build_llm_config(), "transforms": [transform]}))
}

#[test]
fn a_long_message_is_summarized_once_in_chunks_that_fit() {
    let dump = || Reply::calls(&[("dump", json!({}))]);
    let model = MockServer::with_replies([
        dump(),
        Reply::calls(&[("other", json!({}))]),
        Reply::text("done"),
    ]);
    let summarizer =
        MockServer::with_handler(|request| match request.parse_body().to_string().len() {
            ..2500 => Reply::text("a summary that is longer than the limit"),
            _ => Reply::error(400, "This model's maximum context length is 600 tokens"),
        });
    let fields = json!({"max_message_size": 45, "summarized_message_template": "In short, the result is {{summary}}"});
    let agent =
        build_summarizing_agent(&model, &summarizer, "MessageSummarizationTransform", fields);
    let environment = TestEnvironment::new();
    environment.write_tool("dump", &format!("echo '\"{}\"'", "x".repeat(2998)));
    environment.flow_command(&agent).run().assert_success();
    let expected = "In short, the result is a summary that is longer than the limit";
    assert_eq!(get_message_texts(&model, 1, "tool"), [expected]);
    assert_eq!(get_message_texts(&model, 2, "tool")[0], expected);
    // The overflow, the two halves, and the error message of the unknown tool.
    assert_eq!(summarizer.get_requests().len(), 4);
    assert!(get_message_texts(&summarizer, 2, "user")[0].contains("a summary that"));
}

#[test]
fn a_conversation_summary_never_separates_a_result_from_its_call() {
    let calls = || Reply::calls(&[("dump", json!({})), ("dump", json!({}))]);
    let model = MockServer::with_replies([calls(), calls(), Reply::text("done")]);
    let summarizer = MockServer::with_replies([Reply::text("EARLIER")]);
    let fields = json!({"max_num_messages": 5, "min_num_messages": 1});
    let agent =
        build_summarizing_agent(&model, &summarizer, "ConversationSummarizationTransform", fields);
    let environment = TestEnvironment::new();
    environment.write_tool("dump", "echo 7");
    environment.flow_command(&agent).args("--set query=orders").run().assert_success();
    let messages = model.get_request_bodies()[2]["messages"].take();
    let roles: Vec<_> = messages.as_array().unwrap().iter().map(|it| it["role"].clone()).collect();
    assert_eq!(roles, ["system", "user", "assistant", "tool", "tool"]);
    assert_eq!(messages[1]["content"], "Summarized conversation: EARLIER");
    assert!(get_message_texts(&summarizer, 0, "user")[0].contains("orders"));
}

#[test]
fn a_session_reuses_its_summaries_and_keeps_its_history() {
    let model = MockServer::with_handler(|_| Reply::text("answer"));
    let summarizer = MockServer::with_handler(|_| Reply::text("EARLIER"));
    let fields = json!({"max_num_messages": 6, "min_num_messages": 1});
    let agent =
        build_summarizing_agent(&model, &summarizer, "ConversationSummarizationTransform", fields);
    let environment = TestEnvironment::new();
    environment.write_tool("dump", "");
    for turn in 0..10 {
        let command = environment.flow_command(&agent).args("--session s");
        command.input(json!({"query": format!("question {turn}")})).run().assert_success();
    }
    let sizes: Vec<_> = model
        .get_request_bodies()
        .iter()
        .map(|it| it["messages"].as_array().unwrap().len() - 1)
        .collect();
    assert_eq!(sizes, [1, 3, 5, 2, 4, 6, 2, 4, 6, 2]);
    assert_eq!(summarizer.get_requests().len(), 3);
    let history = environment.heddle_command("sessions show s").run();
    history.assert_stdout_contains(&["question 0"]).assert_output_excludes(&["EARLIER"]);
}

#[test]
fn invalid_thresholds_are_rejected() {
    let server = MockServer::with_replies([]);
    for (fields, word) in [
        (json!({"max_num_messages": 20, "max_num_characters": 900}), "max_num_characters"),
        (json!({"max_num_messages": 10}), "min_num_messages"),
        (json!({"min_num_messages": 0}), "a positive integer"),
        (json!({"llm": null}), "llm"),
    ] {
        let agent =
            build_summarizing_agent(&server, &server, "ConversationSummarizationTransform", fields);
        TestEnvironment::new().flow_command(&agent).run().assert_fails_with(&[word]);
    }
}
