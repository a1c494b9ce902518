//! The three APIs, against the replies in `tests/data/model-apis`, which the official SDKs accept.

use super::{build_llm_flow, build_weather_flow};
use crate::support::model::{MockServer, Reply};
use crate::support::*;

const APIS: [&str; 3] = ["chat", "responses", "anthropic"];
const PNG: &[u8] = b"\x89PNG\r\n\x1a\n";

/// Returns the replies `call` and `answer` of the API that serves `path`.
fn load_replies(path: &str) -> Value {
    let json = match path {
        "/v1/chat/completions" => include_str!("../../data/model-apis/chat.json"),
        "/v1/responses" => include_str!("../../data/model-apis/responses.json"),
        "/v1/messages" => include_str!("../../data/model-apis/anthropic.json"),
        _ => "null",
    };
    serde_json::from_str(json).unwrap()
}

/// Starts a server for all three APIs. It calls a tool if one is offered and has not been called.
/// Each reply's text has `edit.0` replaced by `edit.1`.
fn start_editing_server(edit: (&'static str, &'static str)) -> MockServer {
    MockServer::with_handler(move |request| {
        let body = request.parse_body();
        let should_call = body["tools"].is_array() && !request.body.contains("call_1");
        let reply = &load_replies(&request.path)[if should_call { "call" } else { "answer" }];
        let format = |value: &Value| value.to_string().replace(edit.0, edit.1);
        match reply["events"].as_array() {
            None => Reply::error(404, "not found"),
            Some(events) if body["stream"] == true => Reply::events(events.iter().map(format)),
            Some(_) => Reply::http(200, &[], format(&reply["whole"])),
        }
    })
}

fn start_server() -> MockServer {
    start_editing_server(("", ""))
}

fn create_command(
    env: &TestEnvironment,
    flow: &Value,
    server: &MockServer,
    api: &str,
) -> TestCommand {
    env.flow_command(flow).flag("--model-url", server.get_base_url()).flag("--model-api", api)
}

#[test]
fn tools_outputs_usage_and_replay_work_on_every_api() {
    for (api, flags) in APIS.iter().flat_map(|api| [(api, ""), (api, "--no-stream")]) {
        let (env, server) = (TestEnvironment::new(), start_server());
        let flow = build_weather_flow(
            &env,
            json!({"outputs": build_properties(&["sky", "degrees:integer"])}),
        );
        let output = create_command(&env, &flow, &server, api)
            .args(flags)
            .args("--record calls.jsonl --strict")
            .run();
        let state = output.parse_final_state();
        assert_eq!((&state["sky"], &state["degrees"]), (&json!("clear"), &json!(4)), "{api}");
        assert!(server.get_requests()[1].body.contains(r#"{\"city\":\"Oslo\"}"#), "{api}");
        let line: Value =
            serde_json::from_str(env.read_file("calls.jsonl").lines().last().unwrap()).unwrap();
        assert_eq!(line["response"]["usage"]["prompt_tokens"], 100, "{api}");
        assert_eq!(line["request"]["messages"][3]["role"], "tool", "{api}");
        assert_eq!(
            env.flow_command(&flow).args("--replay calls.jsonl --strict").run().parse_final_state(),
            state
        );
    }
}

#[test]
fn reasoning_is_returned_unchanged_after_a_suspension() {
    for api in APIS {
        let (env, server) = (TestEnvironment::new(), start_server());
        let tool = build_server_tool("get_weather", &["city"], &[])
            .with(json!({"requires_confirmation": true}));
        let flow = build_weather_flow(&env, json!({"tools": [tool]}));
        let run = || create_command(&env, &flow, &server, api).args("--session s");
        run().run().assert_exit_code(4);
        run().arg("--resume").flag("--answer", json!({"approved": true})).run().assert_success();
        let request = &server.get_requests()[1];
        let (body, reply) = (request.parse_body(), &load_replies(&request.path)["call"]["whole"]);
        match api {
            "chat" => assert_eq!(body["messages"][2]["reasoning_content"], "It needs a lookup."),
            "responses" => {
                assert_eq!(json!(body["input"].as_array().unwrap()[1..4]), reply["output"])
            }
            _ => assert_eq!(body["messages"][1]["content"], reply["content"]),
        }
    }
}

#[test]
fn a_spec_selects_its_api_and_parameters_are_translated() {
    let (env, server) =
        (TestEnvironment::new().env("ANTHROPIC_API_KEY", "anthropic-key"), start_server());
    let parameters = json!({"temperature": 0, "max_tokens": 9, "stop": "END", "reasoning_effort": "low", "top_k": 3});
    let common = json!({"default_generation_parameters": parameters, "model_id": "m"});
    let responses = server.build_llm_config().with(json!({"api_type": "responses"}));
    let anthropic = build_component("LlmConfig", "claude").with(json!({"provider": "anthropic"}));
    for config in [responses, anthropic] {
        let command = env.flow_command(&build_llm_flow(config.with(common.clone())));
        command
            .env("ANTHROPIC_BASE_URL", &server.url)
            .args("--no-stream --strict")
            .run()
            .assert_success();
    }
    let messages = json!([{"role": "user", "content": "Hello"}]);
    let expected = [
        json!({"model": "m", "input": messages, "temperature": 0, "top_k": 3, "max_output_tokens": 16,
               "reasoning": {"effort": "low"}, "store": false}),
        json!({"model": "m", "messages": messages, "max_tokens": 9, "stop_sequences": ["END"],
               "output_config": {"effort": "low"}, "cache_control": {"type": "ephemeral"}}),
    ];
    assert_eq!(server.get_request_bodies(), expected);
    let headers = server
        .get_requests()
        .into_iter()
        .map(|request| request.get_header("authorization").map(String::from));
    assert_eq!(headers.collect::<Vec<_>>(), [None, Some("Bearer anthropic-key".into())]);
}

#[test]
fn an_output_schema_is_sent_only_in_a_form_that_allows_every_valid_answer() {
    let (env, server) = (TestEnvironment::new(), start_server());
    let degrees = json!({"title": "degrees", "type": "integer", "minimum": 0});
    let details = json!({"title": "details", "type": "object", "default": {}});
    for (api, outputs) in [
        ("responses", json!([degrees])),
        ("anthropic", json!([degrees])),
        ("anthropic", json!([degrees, details])),
    ] {
        let flow =
            build_demo_flow([build_llm_node("ask", "Hello").with(json!({"outputs": outputs}))]);
        assert_eq!(
            create_command(&env, &flow, &server, api).run().parse_final_state()["degrees"],
            4
        );
    }
    let bodies = server.get_request_bodies();
    let format = &bodies[0]["text"]["format"];
    assert_eq!(
        (&format["strict"], &format["schema"]["required"]),
        (&json!(false), &json!(["degrees"]))
    );
    let expected = json!({"type": "object", "properties": {"degrees": {"type": "integer"}}, "required": ["degrees"], "additionalProperties": false});
    assert_eq!(bodies[1]["output_config"]["format"]["schema"], expected);
    assert_eq!(bodies[2].get("output_config"), None);
}

#[test]
fn an_incomplete_reply_fails_on_every_api() {
    for (api, edit, expected_text) in [
        (
            "responses",
            (
                r#""incomplete_details":null"#,
                r#""incomplete_details":{"reason":"max_output_tokens"}"#,
            ),
            "max_tokens",
        ),
        ("responses", (r#""error":null"#, r#""error":{"message":"overloaded"}"#), "overloaded"),
        ("responses", (r#""type":"output_text""#, r#""type":"refusal""#), "refused"),
        ("responses", ("final_answer", "commentary"), "empty"),
        ("anthropic", ("end_turn", "max_tokens"), "max_tokens"),
        ("anthropic", ("end_turn", "refusal"), "refused"),
        ("anthropic", ("end_turn", "pause_turn"), "aborted"),
    ] {
        let (env, server) = (TestEnvironment::new(), start_editing_server(edit));
        for flags in ["", "--no-stream"] {
            let command = create_command(&env, &build_llm_flow(build_llm_config()), &server, api);
            command.args(flags).run().assert_fails_with(&[expected_text]);
        }
    }
}

#[test]
fn a_stream_without_its_final_event_fails() {
    for (api, edit) in
        [("responses", ("response.completed", "other")), ("anthropic", ("\"message_", "\"other_"))]
    {
        let (env, server) = (TestEnvironment::new(), start_editing_server(edit));
        create_command(&env, &build_llm_flow(build_llm_config()), &server, api)
            .run()
            .assert_fails_with(&["cut short"]);
    }
}

#[test]
fn model_api_needs_a_url_and_a_known_name() {
    let (env, flow) = (TestEnvironment::new(), build_llm_flow(build_llm_config()));
    env.flow_command(&flow)
        .args("--model-api responses")
        .run()
        .assert_stderr_contains(&["--model-url"]);
    create_command(&env, &flow, &start_server(), "gemini")
        .run()
        .assert_stderr_contains(&["anthropic", "gemini"]);
}

#[test]
fn attachments_are_content_parts_on_every_api() {
    let (image, pdf) =
        ("data:image/png;base64,iVBORw0KGgo=", "data:application/pdf;base64,JVBERi0=");
    let source =
        |media_type, data| json!({"type": "base64", "media_type": media_type, "data": data});
    for (api, key, expected) in [
        (
            "chat",
            "messages",
            json!([{"type": "text", "text": "Hello"}, {"type": "image_url", "image_url": {"url": image}},
            {"type": "file", "file": {"filename": "b.pdf", "file_data": pdf}}]),
        ),
        (
            "responses",
            "input",
            json!([{"type": "input_text", "text": "Hello"}, {"type": "input_image", "image_url": image, "detail": "auto"},
            {"type": "input_file", "filename": "b.pdf", "file_data": pdf}]),
        ),
        (
            "anthropic",
            "messages",
            json!([{"type": "text", "text": "Hello"}, {"type": "image", "source": source("image/png", "iVBORw0KGgo=")},
            {"type": "document", "source": source("application/pdf", "JVBERi0=")}]),
        ),
    ] {
        let (env, server) = (TestEnvironment::new(), start_server());
        env.write_file("a.JPG", PNG);
        env.write_file("b.pdf", "%PDF-");
        let command = create_command(&env, &build_llm_flow(build_llm_config()), &server, api);
        command.args("--attach a.JPG --attach b.pdf --record calls.jsonl").run().assert_success();
        assert_eq!(server.get_request_bodies()[0][key][0]["content"], expected);
        assert!(!env.read_file("calls.jsonl").contains("iVBOR"));
        env.write_file("b.pdf", "%PDF-2");
        let replay = env.heddle_command(
            "run flow.json --attach a.JPG --attach b.pdf --replay calls.jsonl --strict",
        );
        replay.run().assert_exit_code(3).assert_stderr_contains(&["file_data"]);
    }
}

#[test]
fn attachments_survive_a_suspension_and_other_files_are_rejected() {
    let (env, server) = (TestEnvironment::new(), start_server());
    env.write_file("a.png", PNG);
    let flow =
        build_demo_flow([build_node("InputMessageNode", "wait"), build_llm_node("ask", "Hello")]);
    let run = || create_command(&env, &flow, &server, "chat").args("--session s");
    run().args("--attach flow.json").run().assert_fails_with(&["flow.json", "PNG"]);
    run().args("--attach a.png").run().assert_exit_code(4);
    run().arg("--resume").flag("--answer", json!({"text": "go"})).run().assert_success();
    assert!(server.get_requests()[0].body.contains("iVBORw0KGgo="));
}
