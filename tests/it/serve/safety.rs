//! Authentication, origins, and the limits on requests, connections and runs.

use super::*;

fn serve_gated_project(flags: &str) -> (TestEnvironment, TestServer) {
    let env = TestEnvironment::new();
    write_gated_project(&env, 1);
    let server = TestServer::start(&env, &format!("gated {flags}"));
    (env, server)
}

#[test]
fn only_the_health_checks_need_no_token() {
    let (_env, server) = serve_gated_project("");
    let get_status = |path: &str, header: &str| {
        read_response(&server.send_raw(&format!("GET {path} HTTP/1.1\r\n{header}\r\n"))).head.status
    };
    let wrong_headers = ["", &TOKEN[1..], &TOKEN.repeat(2)]
        .map(|token| format!("Authorization: Bearer {token}\r\n"));
    for header in wrong_headers.iter().map(String::as_str).chain([""]) {
        for path in ["/metrics", "/v1/models", "/v1/bundles", "/absent", "/healthz/../metrics"] {
            assert_eq!(get_status(path, header), 401, "{path} {header}");
        }
        assert_eq!([get_status("/healthz", header), get_status("/readyz", header)], [200, 200]);
    }
    assert_eq!(get_status("/metrics", &format!("authorization: bearer {TOKEN}\r\n")), 200);
}

#[test]
fn a_generated_token_is_printed_and_a_configured_one_reaches_no_tool() {
    let env = TestEnvironment::new();
    write_tool_project(
        &env,
        "probe",
        r#"echo "{\"count\": $(env | grep -c AUTH_TOKEN)}""#,
        json!({}),
    );
    let server = TestServer::start(&env, "probe");
    assert_eq!(server.post_run("a").parse_json(200)["state"]["count"], 0);
    assert!(!server.process.get_stderr().contains(TOKEN));

    let server =
        TestServer::from_command(env.heddle_command("serve probe").env("HEDDLE_AUTH_TOKEN", ""));
    server.post_run("a").assert_error(401, "Unauthorized");
    let stderr = server.process.get_stderr();
    let token = stderr.split_whitespace().find(|word| word.len() == 32).unwrap();
    let socket = server
        .send_raw(&format!("GET /v1/models HTTP/1.1\r\nAuthorization: Bearer {token}\r\n\r\n"));
    read_response(&socket).parse_json(200);
}

#[test]
fn a_foreign_origin_is_refused_and_an_allowed_one_gets_cors_headers() {
    let (_env, server) = serve_gated_project("--allow-origin HTTPS://chat.example:443/");
    let send_from = |route: &str, origin: &str| {
        let headers =
            format!("Origin: {origin}\r\nAccess-Control-Request-Headers: authorization\r\n");
        read_response(&server.start_request(route, &headers, &Value::Null)).head
    };
    for origin in ["https://chat.example.test", "http://chat.example", "null", "http://127.0.0.1:1"]
    {
        assert_eq!(send_from("POST /v1/runs", origin).status, 403, "{origin}");
    }
    assert_eq!(send_from("POST /v1/runs", &format!("http://{}", server.address)).status, 200);
    let head = send_from("OPTIONS /v1/runs", "https://chat.example");
    assert_eq!(head.get_header("access-control-allow-origin"), Some("https://chat.example"));
    assert_eq!(
        (head.status, head.get_header("access-control-allow-headers")),
        (204, Some("authorization"))
    );
    let rebound_request =
        "GET /healthz HTTP/1.1\r\nHost: a.test:1\r\nOrigin: http://a.test:1\r\n\r\n";
    read_response(&server.send_raw(rebound_request)).assert_error(403, "--allow-origin");
}

#[test]
fn an_oversized_body_is_refused_whether_or_not_it_is_sent() {
    let (_env, server) = serve_gated_project("--max-body-bytes 1K");
    server.post_run(&"a".repeat(4 << 20)).assert_error(413, "--max-body-bytes");
    let start_upload = |length: usize| {
        server.send_raw(&format!(
            "POST /v1/runs HTTP/1.1\r\nAuthorization: Bearer {TOKEN}\r\nExpect: 100-continue\r\n\
             Content-Length: {length}\r\n\r\n"
        ))
    };
    assert!(read_until(&start_upload(usize::MAX), "\r\n").contains("413"));
    let mut socket = start_upload(2);
    read_until(&socket, "100 Continue\r\n\r\n");
    socket.write_all(b"{}").unwrap();
    read_response(&socket).parse_json(200);
}

#[test]
fn a_slow_request_gets_408_while_others_are_served() {
    let (_env, server) = serve_gated_project("");
    let slow_body = format!(
        "POST /v1/runs HTTP/1.1\r\nAuthorization: Bearer {TOKEN}\r\nContent-Length: 9\r\n\r\n{{"
    );
    let sockets = [server.send_raw("GET /healthz HTTP/1.1\r\nHo"), server.send_raw(&slow_body)];
    server.post_run("a").parse_json(200);
    sockets.iter().for_each(|socket| read_response(socket).assert_error(408, "RequestTimeout"));
}

#[test]
fn idle_connections_cannot_lock_out_a_caller() {
    let env = TestEnvironment::new();
    write_gated_project(&env, 1);
    let shell =
        env.program_command("sh").flag("-c", r#"ulimit -n 128; exec "$0" "$@""#).arg(HEDDLE);
    let server =
        TestServer::from_command(shell.args("serve gated").env("HEDDLE_AUTH_TOKEN", TOKEN));
    let active_socket = server.start_blocked_run(&env);
    let _idle_sockets: Vec<_> = (0..200).map(|_| server.send_raw("GET")).collect();
    server.post_run("a").parse_json(200);
    open_gate(&env);
    read_response(&active_socket).parse_json(200);
}

#[test]
fn a_run_beyond_the_limit_gets_429_until_a_disconnect_cancels_the_active_run() {
    let (env, server) = serve_gated_project("--max-runs 1 --tool-timeout unlimited");
    let socket = server.start_blocked_run(&env);
    let response = server.post_run("a");
    assert_eq!((response.head.status, response.head.get_header("retry-after")), (429, Some("1")));
    drop(socket);
    wait_until(|| server.post_run("a").head.status == 200, || "the run to be cancelled".into());
    let probe =
        env.program_command("sh").flag("-c", format!("kill -0 {}", env.read_file("pid"))).run();
    assert_ne!(probe.exit_code, 0, "the tool is still running");
}

#[test]
fn a_caller_cannot_reach_the_sessions_of_the_command_line() {
    let (env, server) = serve_gated_project("");
    env.heddle_command("run gated --session monday").run().assert_success();
    for route in
        ["GET /v1/sessions/monday", "DELETE /v1/sessions/monday", "GET /v1/sessions/..%2F.."]
    {
        server.send_request(route, Value::Null).assert_error(404, "NoSuchSession");
    }
    server
        .send_request("POST /v1/runs", json!({"session": "monday"}))
        .assert_error(404, "NoSuchSession");
}

#[test]
fn pipelined_head_and_http_1_0_requests_are_framed_correctly() {
    let (_env, server) = serve_gated_project("");
    let socket = server.send_raw(&format!(
        "HEAD /readyz HTTP/1.1\r\n\r\n\
         POST /v1/runs?stream=true HTTP/1.0\r\nAuthorization: Bearer {TOKEN}\r\n\r\n"
    ));
    let output = std::io::read_to_string(socket).unwrap();
    assert!(output.contains("content-length: 15\r\n\r\nHTTP/1.1 200 OK\r\n"), "{output}");
    assert!(
        output.contains("\r\n\r\nevent: flow_start\n") && output.ends_with("}\n\n"),
        "{output}"
    );
}
