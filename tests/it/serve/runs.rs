//! `/v1/runs`, `/v1/sessions`, `/v1/bundles` and `/metrics`.

use super::*;
use crate::support::model::format_delta;
use crate::support::plugin::{create_python_environment, declare_component};

#[test]
fn a_run_selects_a_bundle_by_name_or_digest_and_overrides_its_recorded_input() {
    let env = TestEnvironment::new();
    write_tool_project(&env, "first", "cat", json!({"input": {"query": "a", "tone": "dry"}}));
    write_tool_project(&env, "second", r#"echo '{"n": 2}'"#, json!({}));
    env.heddle_command("bundle second -o second.heddle").run().assert_success();
    let server = TestServer::start(&env, "first second.heddle");
    let post_run = |bundle: &Value| {
        server.send_request("POST /v1/runs", json!({"bundle": bundle, "inputs": {"query": "b"}}))
    };
    let expected = json!({"flow": "demo", "state": {"query": "b", "tone": "dry"}});
    assert_eq!(post_run(&json!("first")).parse_json(200), expected);
    let listing = server.send_request("GET /v1/bundles", Value::Null).parse_json(200);
    let inspection = env.heddle_command("inspect second.heddle --json").run().parse_stdout();
    assert_eq!(listing["bundles"][1]["id"], inspection["sha256"]);
    assert_eq!(post_run(&inspection["sha256"]).parse_json(200)["state"]["n"], 2);
    assert_eq!(
        server.send_request("GET /v1/bundles/sec%6Fnd", Value::Null).parse_json(200),
        listing["bundles"][1]
    );
    post_run(&json!("second.heddle")).assert_error(404, "NoSuchBundle");
    post_run(&Value::Null).assert_error(400, "second");
}

#[test]
fn an_invalid_request_is_rejected_before_anything_runs() {
    let (_env, model, server) = serve_clerk([], "");
    for (body, expected_text) in [
        (json!([]), "object"),
        (json!({"input": {}}), "not accepted"),
        (json!({"flowPath": "flow.json"}), "not accepted"),
        (json!({"inputs": "text"}), "must be an object"),
        (json!({"inputs": {"_resume": 1}}), "_resume"),
        (json!({"resume": true}), "session"),
        (json!({"answer": {}}), "resume"),
    ] {
        server.send_request("POST /v1/runs?stream=true", body).assert_error(400, expected_text);
    }
    for query in ["stream=yes", "protocol=heddle", "stream=true&protocol=absent"] {
        server
            .send_request(&format!("POST /v1/runs?{query}"), json!({}))
            .assert_error(400, "BadRequest");
    }
    server.send_request("GET /v1/runs", Value::Null).assert_error(405, "POST");
    server.send_request("GET /v1/runs/1", Value::Null).assert_error(404, "NotFound");
    assert!(model.get_requests().is_empty());
}

#[test]
fn a_stream_ends_with_the_state_or_the_error_and_masks_a_split_secret() {
    let deltas = ["it is ", &TOKEN[..5], &TOKEN[5..], " test"]
        .map(|text| format_delta(json!({"content": text}), None));
    let reply = Reply::events(deltas.into_iter().chain([format_delta(json!({}), Some("stop"))]));
    let (_env, _model, server) = serve_clerk([reply], "");
    let post_stream =
        || server.send_request("POST /v1/runs?stream=true", json!({"inputs": {"query": "a"}}));
    let response = post_stream();
    let events = response.parse_events();
    let text: String = events.iter().filter_map(|(_, data)| data["delta"].as_str()).collect();
    let (last_type, last_data) = events.last().unwrap();
    assert_eq!(
        (events[0].0, &*text, *last_type),
        ("flow_start", "it is *** test", "flow_complete")
    );
    assert_eq!(last_data["state"]["result"], text);
    let response = post_stream();
    let (last_type, last_data) = response.parse_events().pop().unwrap();
    assert_eq!((last_type, &last_data["type"]), ("error", &json!("LLMError")));
}

#[test]
fn a_session_suspends_for_a_confirmation_and_resumes_once() {
    let refund = Reply::calls(&[("refund", json!({"order": 7}))]);
    let (env, _model, server) = serve_clerk([refund, Reply::text("refunded")], "");
    let session_id =
        server.send_request("POST /v1/sessions", Value::Null).parse_json(201)["id"].take();
    let session_path = format!("/v1/sessions/{}", session_id.as_str().unwrap());
    let get_session = || server.send_request(&format!("GET {session_path}"), Value::Null);
    let post_run = |fields: Value| {
        server.send_request("POST /v1/runs", json!({"session": session_id}).with(fields))
    };
    let suspension =
        post_run(json!({"inputs": {"query": "a"}})).parse_json(202)["suspended"].take();
    assert_eq!((&suspension["ask"]["tool"], suspension.get("resume")), (&json!("refund"), None));
    assert_eq!(get_session().parse_json(200)["suspended"], suspension);
    post_run(json!({"inputs": {"query": "b"}})).assert_error(400, "SessionError");
    post_run(json!({"resume": true})).assert_error(400, "AnswerRequired");
    post_run(json!({"resume": true, "answer": {"approved": "yes"}})).assert_error(400, "approved");
    assert!(!env.exists("calls"));

    let approval = json!({"resume": true, "answer": {"approved": true}});
    assert_eq!(post_run(approval.clone()).parse_json(200)["state"]["result"], "refunded");
    post_run(approval).assert_error(400, "nothing to resume");
    assert_eq!(env.read_file("calls").trim(), r#"{"order":7}"#);
    assert_eq!(get_session().parse_json(200)["messages"][1]["content"], "refunded");
    server.send_request(&format!("DELETE {session_path}"), Value::Null).parse_json(200);
    get_session().assert_error(404, "NoSuchSession");
}

#[test]
fn without_a_session_only_the_approve_flag_confirms_a_tool() {
    for (flags, expected_status) in [("", 422), ("--approve refund", 200)] {
        let (env, _model, server) =
            serve_clerk([Reply::calls(&[("refund", json!({}))]), Reply::text("done")], flags);
        server.post_run("a").parse_json(expected_status);
        assert_eq!(env.exists("calls"), expected_status == 200);
    }
}

#[test]
fn runs_share_neither_plugin_processes_nor_writable_mounts() {
    let Some(env) = create_python_environment() else { return };
    let script = r#"echo x >>data/count; echo "{\"count\": $(wc -l <data/count)}""#;
    write_tool_project(&env, "counter", script, json!({"mounts": ["data:rw"]}));
    env.write_file("counter/data/count", "");
    let encoder = declare_component("Wire", "encoder")
        .with(json!({"protocol": "wire", "contentType": "text/event-stream"}));
    let methods = "def encode(p): return [{'event': 'e', 'data': p['event'].get('state')}]\n\
                   def finishEncode(p): return [{'data': 'end'}]";
    env.write_plugin("acme", methods, json!({"components": [encoder]}));
    let server = TestServer::start(&env, "counter --plugin acme/plugin.json");
    for _ in 0..2 {
        let response = server.send_request("POST /v1/runs?stream=true&protocol=wire", json!({}));
        let events = response.parse_events();
        assert_eq!(events[events.len() - 2..], [("e", json!({"count": 1})), ("", json!("end"))]);
    }
    assert_eq!(env.get_plugin_pids().len(), 2);
    env.assert_plugins_exited();
}

#[test]
fn metrics_count_runs_tokens_and_errors() {
    let usage = json!({"prompt_tokens": 30, "completion_tokens": 4});
    let choice =
        json!({"message": {"role": "assistant", "content": "hi"}, "finish_reason": "stop"});
    let (_env, _model, server) =
        serve_clerk([Reply::json(json!({"choices": [choice], "usage": usage}))], "");
    server.post_run("a").parse_json(200);
    server.post_run("b").assert_error(500, "LLMError");
    let metrics = server.send_request("GET /metrics", Value::Null).body;
    for expected_line in [
        "heddle_active_runs 0",
        r#"heddle_runs_total{bundle="demo",status="completed"} 1"#,
        r#"heddle_run_errors_total{bundle="demo",type="LLMError"} 1"#,
        r#"heddle_tokens_total{bundle="demo",type="input"} 30"#,
        r#"heddle_run_duration_seconds_bucket{bundle="demo",le="+Inf"} 2"#,
    ] {
        assert!(metrics.lines().any(|line| line == expected_line), "{expected_line}\n{metrics}");
    }
}
