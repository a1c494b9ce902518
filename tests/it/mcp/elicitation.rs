//! A server's questions to the user. The tool `elicit` asks for `first`, then for `second`.

use super::*;

fn build_accepted_answers() -> Value {
    json!([
        {"action": "accept", "content": {"first": 1}},
        {"action": "accept", "content": {"second": 2}},
    ])
}

#[test]
fn replies_fill_in_the_forms_on_every_transport() {
    for (mode, paths) in [("handshake", &["/mcp", "/sse"][..]), ("stateless", &["/mcp"])] {
        let Some(environment) = create_server_environment() else { return };
        let environment = environment.env("MODE", mode);
        let servers = Vec::from_iter(paths.iter().map(|it| start_http_server(&environment, it)));
        for transport in servers.iter().map(|server| &server.1).chain([&build_stdio_transport()]) {
            let command = build_call_command(&environment, transport, &["elicit"]);
            let state = command.args("--reply 1 --reply many --reply 2").run().parse_final_state();
            assert_eq!(state["answers"], build_accepted_answers());
        }
    }
}

#[test]
fn a_question_that_no_user_answers_is_cancelled_with_a_warning() {
    let Some(environment) = create_server_environment() else { return };
    // In a handshake revision, resuming would repeat a call that is not marked as idempotent.
    for (mode, flags) in [("stateless", ""), ("handshake", "--session s")] {
        let command = build_call_command(&environment, &build_stdio_transport(), &["elicit"]);
        let output = command.env("MODE", mode).args(flags).run();
        let state = output.assert_stderr_contains(&["Which order?", "--reply"]).parse_final_state();
        assert_eq!(state["answers"], json!([{"action": "cancel"}, {"action": "cancel"}]));
    }
}

#[test]
fn a_question_suspends_a_session_even_if_the_server_then_restarts() {
    for (mode, tool) in [("stateless", "elicit"), ("handshake", "files.elicit")] {
        let Some(environment) = create_server_environment() else { return };
        let environment = environment.env("MODE", mode).env("EXTRA_TOOLS", tool);
        let call = Reply::calls(&[(&tool.replace('.', "_"), json!({"word": "kept"}))]);
        let model = MockServer::with_replies([call, Reply::text("done")]);
        let run = |flags: &str| {
            build_toolbox_command(&environment, &model, json!({}))
                .args("--session s")
                .args(flags)
                .run()
        };
        run("").assert_exit_code(4).assert_stderr_contains(&["Which order?", "first"]);
        let output = run(r#"--resume --answer {"text":"1"}"#);
        output.assert_exit_code(4).assert_stderr_contains(&["second"]);
        run(r#"--resume --answer {"text":"2"}"#).assert_success();
        let result = model.get_request_bodies()[1]["messages"][3]["content"].take();
        let result: Value = serde_json::from_str(result.as_str().unwrap()).unwrap();
        assert_eq!(result["answers"], build_accepted_answers());
        let mut calls = read_server_journal(&environment).into_iter();
        let last_call = calls.rfind(|entry| entry["message"]["method"] == "tools/call").unwrap();
        assert_eq!(last_call["message"]["params"]["arguments"], json!({"word": "kept"}));
    }
}
