//! HTTP transports: pooled connections, proxies, and https through curl.

use crate::model::build_llm_flow;
use crate::support::model::{MockServer, Reply};
use crate::support::*;

/// A TLS server that relays each connection to a plain port, and exits when its stdin closes.
const TLS_RELAY: &str = r#"
import select, socket, ssl, sys, threading

def relay(client):
    with context.wrap_socket(client, server_side=True) as outer:
        inner = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
        while True:
            source = select.select([outer, inner], [], [])[0][0]
            if not (data := source.recv(65536)):
                return
            (inner if source is outer else outer).sendall(data)

context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("cert.pem", "key.pem")
context.set_alpn_protocols(["h2", "http/1.1"])  # A client that offered h2 would get it, and fail.
if sys.argv[2] == "mutual":
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations("cert.pem")
listener = socket.create_server(("127.0.0.1", 0))
print(f"https://127.0.0.1:{listener.getsockname()[1]}/v1", flush=True)
while listener in select.select([listener, sys.stdin], [], [])[0]:
    threading.Thread(target=relay, args=[listener.accept()[0]], daemon=True).start()
"#;

/// Starts a TLS relay to `server` with a new `cert.pem` and `key.pem`, and returns its model config.
pub fn behind_tls(
    env: &TestEnvironment,
    server: &MockServer,
    mode: &str,
) -> Option<(RunningCommand, Value)> {
    if is_program_missing("curl") || is_program_missing("openssl") || is_program_missing("python3")
    {
        return None;
    }
    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test \
                   -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem";
    env.program_command("openssl").args(request).run().assert_success();
    let port = server.url.rsplit(':').next().unwrap();
    let mut relay =
        env.program_command("python3").flag("-c", TLS_RELAY).arg(port).arg(mode).start();
    let url = relay.wait_for_output("/v1\n").get_stdout();
    Some((relay, server.build_llm_config().with(json!({"url": url.trim()}))))
}

fn build_three_call_flow(server: &MockServer) -> Value {
    build_demo_flow(
        ["a", "b", "c"].map(|n| {
            build_llm_node(n, "Hello").with(json!({"llm_config": server.build_llm_config()}))
        }),
    )
}

fn list_connection_indexes(server: &MockServer) -> Vec<usize> {
    server.get_requests().iter().map(|request| request.connection).collect()
}

#[test]
fn model_calls_share_a_connection() {
    let server = MockServer::with_handler(|_| Reply::text("ok"));
    TestEnvironment::new().flow_command(&build_three_call_flow(&server)).run().assert_success();
    assert_eq!(list_connection_indexes(&server), [0, 0, 0]);
}

#[test]
fn a_pooled_connection_that_the_server_drops_is_replaced() {
    let build_reply = || Reply::text("ok");
    let server = MockServer::with_replies([
        build_reply(),
        Reply::Raw(Vec::new()),
        build_reply(),
        build_reply(),
    ]);
    TestEnvironment::new()
        .flow_command(&build_three_call_flow(&server))
        .args("--retries 0")
        .run()
        .assert_success();
    assert_eq!(list_connection_indexes(&server), [0, 0, 1, 1]);
}

#[test]
fn a_proxy_receives_the_absolute_url_and_its_credentials() {
    let proxy = MockServer::with_replies([Reply::text("ok")]);
    let env = TestEnvironment::new().env("http_proxy", proxy.url.replace("://", "://me:secret@"));
    env.flow_command(&build_llm_flow(
        proxy.build_llm_config().with(json!({"url": "http://model.invalid/v1"})),
    ))
    .run()
    .assert_success();
    let request = &proxy.get_requests()[0];
    assert_eq!(request.path, "http://model.invalid/v1/chat/completions");
    assert_eq!(request.get_header("host"), Some("model.invalid"));
    assert_eq!(request.get_header("proxy-authorization"), Some("Basic bWU6c2VjcmV0"));
}

#[test]
fn loopback_is_never_proxied() {
    let (proxy, server) =
        (MockServer::with_replies([]), MockServer::with_replies([Reply::text("ok")]));
    let env = TestEnvironment::new().env("http_proxy", &proxy.url).env("ALL_PROXY", &proxy.url);
    env.flow_command(&build_llm_flow(server.build_llm_config())).run().assert_success();
    assert!(proxy.get_requests().is_empty());
}

#[test]
fn the_proxy_response_to_connect_is_not_read_as_the_server_response() {
    if is_program_missing("curl") {
        return;
    }
    let proxy = MockServer::with_handler(|_| Reply::Raw(b"HTTP/1.1 200 Connected\r\n\r\n".into()));
    let flow =
        build_llm_flow(proxy.build_llm_config().with(json!({"url": "https://model.invalid/v1"})));
    let env = TestEnvironment::new().env("HTTPS_PROXY", &proxy.url);
    env.flow_command(&flow).args("--retries 1").run().assert_fails_with(&["curl: ("]);
    assert_eq!(
        proxy.get_requests().iter().filter(|request| request.method == "CONNECT").count(),
        2
    );
}

#[test]
fn https_needs_a_trusted_certificate_and_keeps_secrets_out_of_arguments() {
    let (env, server) = (
        TestEnvironment::new(),
        MockServer::with_replies([Reply::error(503, ""), Reply::text("ok")]),
    );
    let Some((_relay, config)) = behind_tls(&env, &server, "plain") else { return };
    let prompt = "confidential \"\\\0 ".repeat(50_000);
    let config = config.with(json!({"api_key": r#"sk-"quoted"\key"#}));
    let flow =
        build_demo_flow([build_llm_node("ask", &prompt).with(json!({"llm_config": config}))]);
    env.flow_command(&flow).run().assert_fails_with(&["certificate", "CURL_CA_BUNDLE"]);
    let path = std::env::var("PATH").unwrap();
    env.write_executable(
        "bin/curl",
        format!("#!/bin/sh\necho \"$@\" >>arguments\nPATH='{path}' exec curl \"$@\""),
    );
    env.flow_command(&flow)
        .env("CURL_CA_BUNDLE", "cert.pem")
        .env("PATH", env.path("bin"))
        .run()
        .assert_success();
    let request = &server.get_requests()[1];
    assert_eq!(request.get_header("authorization"), Some(r#"Bearer sk-"quoted"\key"#));
    assert!(request.parse_body()["messages"][0]["content"] == prompt);
    assert!(
        !["sk-", "confidential", "127.0.0.1"]
            .iter()
            .any(|word| env.read_file("arguments").contains(word))
    );
}

#[test]
fn certificate_files_of_a_config_are_passed_to_curl() {
    let (env, server) = (TestEnvironment::new(), MockServer::with_replies([Reply::text("ok")]));
    let Some((_relay, config)) = behind_tls(&env, &server, "mutual") else { return };
    let trusting_config = config.with(json!({"ca_file": "cert.pem"}));
    env.flow_command(&build_llm_flow(trusting_config.clone()))
        .args("--retries 0")
        .run()
        .assert_fails_with(&["curl"]);
    let authenticated_config =
        trusting_config.with(json!({"cert_file": "cert.pem", "key_file": "$KEY_FILE"}));
    env.flow_command(&build_llm_flow(authenticated_config))
        .env("KEY_FILE", "key.pem")
        .run()
        .assert_success();
}

#[test]
fn every_method_works_over_https() {
    let head = || Reply::KeepAlive(b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\n".into());
    let (env, server) = (
        TestEnvironment::new(),
        MockServer::with_handler(move |request| match request.method.as_str() {
            "HEAD" => head(),
            _ => Reply::json(json!("ok")),
        }),
    );
    let Some((_relay, config)) = behind_tls(&env, &server, "plain") else { return };
    let methods = ["GET", "HEAD", "POST", "DELETE"];
    let fields =
        |method| json!({"url": config["url"], "http_method": method, "headers": {"X-Empty": ""}});
    let flow =
        build_demo_flow(methods.map(|method| build_node("ApiNode", method).with(fields(method))));
    env.flow_command(&flow).env("CURL_CA_BUNDLE", "cert.pem").run().assert_success();
    for (request, method) in server.get_requests().iter().zip(methods) {
        let actual = (
            request.method.as_str(),
            request.get_header("x-empty"),
            request.get_header("content-type"),
        );
        assert_eq!(actual, (method, Some(""), None));
    }
}

#[test]
fn a_missing_curl_is_named() {
    let (env, server) = (TestEnvironment::new(), MockServer::with_replies([]));
    let flow = build_llm_flow(
        server.build_llm_config().with(json!({"url": server.url.replace("http", "https")})),
    );
    env.flow_command(&flow)
        .env("PATH", &env.home)
        .run()
        .assert_fails_with(&["https needs curl", "install curl"]);
}

#[test]
fn https_model_calls_share_a_connection_and_send_their_own_bodies() {
    let (env, server) = (TestEnvironment::new(), MockServer::with_handler(|_| Reply::text("ok")));
    let Some((_relay, config)) = behind_tls(&env, &server, "plain") else { return };
    // The lengths rise and fall, and there are more calls than one curl process serves.
    let prompts: Vec<_> = (0..50).map(|index| "x".repeat(index * 37 % 50 + 1)).collect();
    let nodes = prompts.iter().enumerate().map(|(index, prompt)| {
        build_llm_node(&format!("n{index}"), prompt).with(json!({"llm_config": config}))
    });
    let command = env.flow_command(&build_demo_flow(nodes)).args("--max-iterations 99");
    command.env("CURL_CA_BUNDLE", "cert.pem").run().assert_success();
    let bodies = server.get_request_bodies();
    let sent_prompts: Vec<_> = bodies.iter().map(|body| &body["messages"][0]["content"]).collect();
    assert_eq!(sent_prompts, prompts.iter().collect::<Vec<_>>());
    assert_eq!(list_connection_indexes(&server), [vec![0; 48], vec![1; 2]].concat());
}

#[test]
fn https_reuses_a_connection_for_repeated_gets_but_never_for_an_api_post() {
    for (method, expected) in [("GET", [0, 1, 1]), ("POST", [0, 1, 2])] {
        let server = MockServer::with_handler(|_| Reply::json(json!("ok")));
        let env = TestEnvironment::new().env("CURL_CA_BUNDLE", "cert.pem");
        let Some((_relay, config)) = behind_tls(&env, &server, "plain") else { return };
        let fields = json!({"url": config["url"], "http_method": method});
        let nodes = ["a", "b", "c"].map(|name| build_node("ApiNode", name).with(fields.clone()));
        env.flow_command(&build_demo_flow(nodes)).run().assert_success();
        assert_eq!(list_connection_indexes(&server), expected);
    }
}

#[test]
fn a_truncated_https_reply_on_a_reused_connection_fails() {
    let truncated = Reply::Raw(b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{".into());
    let server = MockServer::with_replies([Reply::text("ok"), truncated]);
    let env = TestEnvironment::new().env("CURL_CA_BUNDLE", "cert.pem");
    let Some((_relay, config)) = behind_tls(&env, &server, "plain") else { return };
    let nodes =
        ["a", "b"].map(|name| build_llm_node(name, "Hi").with(json!({"llm_config": config})));
    let command = env.flow_command(&build_demo_flow(nodes)).args("--retries 0");
    command.run().assert_fails_with(&["curl: ("]);
}

#[test]
fn https_falls_back_to_one_curl_per_request() {
    let server = MockServer::with_handler(|_| Reply::text("ok"));
    let env = TestEnvironment::new().env("CURL_CA_BUNDLE", "cert.pem");
    let Some((_relay, config)) = behind_tls(&env, &server, "plain") else { return };
    let path = std::env::var("PATH").unwrap();
    let reject_reuse = "case $* in *--fail-early*) exit 2; esac";
    env.write_executable(
        "bin/curl",
        format!("#!/bin/sh\n{reject_reuse}\nPATH='{path}' exec curl \"$@\""),
    );
    let nodes =
        ["a", "b"].map(|name| build_llm_node(name, "Hi").with(json!({"llm_config": config})));
    let command = env.flow_command(&build_demo_flow(nodes)).args("--retries 0");
    command.env("PATH", env.path("bin")).run().assert_success();
    assert_eq!(list_connection_indexes(&server), [0, 1]);
}
