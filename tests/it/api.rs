//! The requests of ApiNode and RemoteTool.

use crate::support::model::{MockServer, Reply};
use crate::support::*;

fn build_api_flow(url: impl Into<Value>, fields: Value) -> Value {
    let node =
        build_node("ApiNode", "call").with(json!({"url": url.into(), "http_method": "POST"}));
    build_demo_flow([node.with(fields)])
}

fn start_server() -> MockServer {
    MockServer::with_handler(|_| Reply::json(json!({"boxes": 2})))
}

#[test]
fn an_input_is_encoded_for_its_part_of_the_request() {
    let (env, server) = (TestEnvironment::new(), start_server());
    let fields = json!({"query_params": {"k{{n}}": ["{{v}}", true]}, "headers": {"X-N": "{{n}}"},
                        "data": {"note": ["{{v}}"]}});
    let input = json!({"base": server.url, "v": "a b/c?d&\"#", "n": 7});
    env.flow_command(&build_api_flow("{{base}}/x/{{v}}?q={{v}}", fields))
        .input(input)
        .run()
        .assert_success();
    let (request, encoded) = (&server.get_requests()[0], "a%20b%2Fc%3Fd%26%22%23");
    assert_eq!(request.path, format!("/x/a%20b/c%3Fd%26%22%23?q={encoded}&k7={encoded}&k7=true"));
    assert_eq!(
        (request.get_header("x-n"), request.parse_body()),
        (Some("7"), json!({"note": ["a b/c?d&\"#"]}))
    );
}

#[test]
fn an_input_that_would_change_the_request_structure_is_rejected() {
    let (env, server) = (TestEnvironment::new(), start_server());
    let fields = json!({"http_method": "{{method}}", "headers": {"{{name}}": "{{value}}"}});
    let flow = build_api_flow(format!("{}/files/{{{{file}}}}", server.url), fields);
    let valid_input = json!({"file": "a", "method": "get", "name": "X-A", "value": "b"});
    for (invalid_input, expected) in [
        (json!({"file": "../admin"}), "\"file\""),
        (json!({"method": "GET /admin"}), "method"),
        (json!({"name": "@file"}), "header name"),
        (json!({"value": "b\r\nX-Admin: 1"}), "control character"),
    ] {
        env.flow_command(&flow)
            .input(valid_input.clone().with(invalid_input))
            .run()
            .assert_fails_with(&[expected]);
    }
    env.flow_command(&flow).run().assert_fails_with(&["no value"]);
    assert!(server.get_requests().is_empty());
}

#[test]
fn data_decides_the_body_and_its_type() {
    let (env, server) = (TestEnvironment::new(), start_server());
    let form = "application/x-www-form-urlencoded";
    for (data, header, expected_type, body) in [
        (json!({}), None, None, ""),
        (json!("[1]"), None, Some("application/json"), "[1]"),
        (json!("<a>"), None, Some("text/plain"), "<a>"),
        (json!("<a>"), Some("text/xml"), Some("text/xml"), "<a>"),
        (json!([]), None, Some("application/json"), "[]"),
        (json!({"a": "b&c", "d": 1}), Some(form), Some(form), "a=b%26c&d=1"),
    ] {
        let fields = json!({"data": data, "headers": {"content-type": header}});
        env.flow_command(&build_api_flow(server.get_base_url(), fields)).run().assert_success();
        let request = server.get_requests().pop().unwrap();
        assert_eq!(
            (request.get_header("content-type"), request.body.as_str()),
            (expected_type, body)
        );
    }
}

#[test]
fn outputs_come_from_keys_the_status_the_body_or_defaults() {
    let (env, server) = (TestEnvironment::new(), start_server());
    let run = |outputs: &[&str]| {
        env.flow_command(&build_api_flow(
            server.get_base_url(),
            json!({"outputs": build_properties(outputs)}),
        ))
        .run()
    };
    assert_eq!(
        env.flow_command(&build_api_flow(server.get_base_url(), json!({})))
            .run()
            .parse_final_state(),
        json!({"response": {"boxes": 2}})
    );
    let state = run(&["page", "http_status_code:integer"]).parse_final_state();
    assert_eq!(state, json!({"page": r#"{"boxes":2}"#, "http_status_code": 200}));
    let state = run(&["boxes:integer", "late:boolean=false"]).parse_final_state();
    assert_eq!(state, json!({"boxes": 2, "late": false}));
    run(&["boxes:integer", "late"]).assert_fails_with(&["\"late\"", "\"boxes\""]);
}

#[test]
fn the_allow_list_checks_origin_and_path() {
    let (env, server, other) = (TestEnvironment::new(), start_server(), start_server());
    let flow =
        build_api_flow("{{to}}", json!({"url_allow_list": [format!("{}/open/", server.url)]}));
    for (server, path) in [(&server, "/shut"), (&server, "/open/%2e%2e/shut"), (&other, "/open/")] {
        let input = json!({"to": format!("{}{path}", server.url)});
        env.flow_command(&flow).input(input).run().assert_fails_with(&["url_allow_list"]);
    }
    env.flow_command(&flow)
        .input(json!({"to": format!("{}/open/a", server.url)}))
        .run()
        .assert_success();
    assert_eq!((server.get_requests().len(), other.get_requests().len()), (1, 0));
}

#[test]
fn an_echoed_sensitive_value_is_masked() {
    let token = "tok-{{q}}-private";
    let server = MockServer::with_replies([
        Reply::http(401, &[], token),
        Reply::json(json!({"saw": token})),
    ]);
    let env = TestEnvironment::new().env("TOKEN", token);
    let flow = build_api_flow(
        server.get_base_url(),
        json!({"sensitive_headers": {"X-Key": "$$ ${TOKEN} {{q}}"}}),
    );
    let run =
        || env.flow_command(&flow).input(json!({"q": "$TOKEN"})).args("--protocol heddle").run();
    run().assert_fails_with(&["401", "***"]).assert_output_excludes(&["private"]);
    run().assert_success().assert_output_excludes(&["private"]);
    assert_eq!(server.get_requests()[0].get_header("x-key"), Some("$ tok-{{q}}-private $TOKEN"));
}

#[test]
fn a_request_is_retried_only_with_a_retry_policy() {
    let drop_connection = || Reply::Raw(Vec::new());
    let replies = [
        drop_connection(),
        drop_connection(),
        Reply::Stall(Vec::new()),
        Reply::error(429, ""),
        Reply::error(501, "no"),
    ];
    let (env, server) = (TestEnvironment::new(), MockServer::with_replies(replies));
    env.flow_command(&build_api_flow(server.get_base_url(), json!({})))
        .run()
        .assert_fails_with(&["truncated"]);
    assert_eq!(server.get_requests().len(), 1);
    let policy = json!({"max_attempts": 9, "initial_retry_delay": 0.001, "request_timeout": 2});
    env.flow_command(&build_api_flow(server.get_base_url(), json!({"retry_policy": policy})))
        .run()
        .assert_fails_with(&["501"]);
    assert_eq!(server.get_requests().len(), 5);
}

#[test]
fn a_reply_is_bounded_in_size_and_time() {
    let huge = Reply::http(200, &[], vec![b'x'; (16 << 20) + 1]);
    let (env, server) =
        (TestEnvironment::new(), MockServer::with_replies([huge, Reply::Stall(Vec::new())]));
    let flow = build_api_flow(server.get_base_url(), json!({}));
    env.flow_command(&flow).run().assert_fails_with(&["16 MiB"]);
    env.flow_command(&flow).args("--tool-timeout 0.2").run().assert_fails_with(&["--tool-timeout"]);
}

#[test]
fn a_reply_that_is_not_utf8_fails_naming_its_charset() {
    let run = |content_type: &str, body: &[u8]| {
        let server =
            MockServer::with_replies([Reply::http(200, &[("Content-Type", content_type)], body)]);
        TestEnvironment::new().flow_command(&build_api_flow(server.url.as_str(), json!({}))).run()
    };
    run("text/plain; Charset=\"ISO-8859-1\"", b"Troms\xf8").assert_fails_with(&["ISO-8859-1"]);
    run("text/plain; charset=utf-16le", b"o\0k\0").assert_fails_with(&["utf-16le"]);
    run("text/plain", b"Troms\xf8").assert_fails_with(&["UTF-8", "no charset"]);
    assert_eq!(
        run("text/plain; charset=ISO-8859-1", b"Oslo").parse_final_state()["response"],
        "Oslo"
    );
    assert_eq!(
        run("text/plain", "\u{feff}Tromsø".as_bytes()).parse_final_state()["response"],
        "Tromsø"
    );
}

#[test]
fn a_compressed_reply_is_never_requested_and_is_rejected() {
    let server =
        MockServer::with_replies([Reply::http(200, &[("Content-Encoding", "gzip")], b"\x1f\x8b")]);
    let flow = build_api_flow(server.url.as_str(), json!({"headers": {"Accept-Encoding": "gzip"}}));
    TestEnvironment::new().flow_command(&flow).run().assert_fails_with(&["compressed", "gzip"]);
    assert_eq!(server.get_requests()[0].get_header("accept-encoding"), Some("identity"));
}
