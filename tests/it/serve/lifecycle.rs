//! Start-up, SIGHUP and SIGTERM.

use super::*;

#[test]
fn sigterm_lets_an_active_run_finish_and_refuses_new_requests() {
    let env = TestEnvironment::new();
    write_gated_project(&env, 1);
    let mut server = TestServer::start(&env, "gated");
    let socket = server.start_blocked_run(&env);
    server.process.send_signal("TERM").wait_for_output("Draining");
    server.post_run("a").assert_error(503, "Draining");
    assert_eq!(
        server.send_request("GET /readyz", Value::Null).parse_json(503)["status"],
        "draining"
    );
    server.send_request("GET /healthz", Value::Null).parse_json(200);
    open_gate(&env);
    read_response(&socket).parse_json(200);
    server.process.wait_for_exit().assert_success();
    assert!(env.list_directory(&env.temp_directory).is_empty());
}

#[test]
fn the_drain_timeout_and_sigint_cancel_an_active_run() {
    for (signal, expected_exit_code) in [("TERM", 0), ("INT", 130)] {
        let env = TestEnvironment::new();
        write_gated_project(&env, 1);
        let mut server = TestServer::start(&env, "gated --drain-timeout 0.1");
        let socket = server.start_blocked_run(&env);
        server.process.send_signal(signal);
        read_response(&socket).assert_error(503, "Cancelled");
        server.process.wait_for_exit().assert_exit_code(expected_exit_code);
        assert!(env.list_directory(&env.temp_directory).is_empty());
    }
}

#[test]
fn sighup_replaces_a_bundle_unless_the_new_one_is_invalid() {
    let env = TestEnvironment::new();
    let pack_version = |version| {
        write_gated_project(&env, version);
        env.heddle_command("bundle gated -o gated.heddle").run().assert_success();
    };
    pack_version(1);
    let mut server = TestServer::start(&env, "gated.heddle --log runs.jsonl");
    let old_run_socket = server.start_blocked_run(&env);
    pack_version(2);
    std::fs::rename(env.path("runs.jsonl"), env.path("rotated.jsonl")).unwrap();
    server.process.send_signal("HUP").wait_for_output("Reloaded");
    assert_eq!(server.post_run("a").parse_json(200)["state"]["version"], 2);
    open_gate(&env);
    assert_eq!(read_response(&old_run_socket).parse_json(200)["state"]["version"], 1);
    assert_eq!(env.read_file("runs.jsonl").matches(r#""event":"flow_complete""#).count(), 2);

    env.write_file("gated.heddle", "corrupt");
    server.process.send_signal("HUP").wait_for_output("stays in use");
    assert_eq!(server.post_run("a").parse_json(200)["state"]["version"], 2);
}

#[test]
fn an_invalid_configuration_fails_before_the_server_listens() {
    let env = TestEnvironment::new();
    write_gated_project(&env, 1);
    write_tool_project(&env, "unmet", "cat", json!({"requires": [{"binary": "absent-program"}]}));
    for (arguments, expected_text) in [
        ("gated gated", "same name"),
        ("gated unmet", "absent-program"),
        ("gated --listen 4319", "HOST:PORT"),
        ("gated --allow-origin *", "SCHEME://HOST"),
        ("gated --max-runs 0", "--max-runs"),
    ] {
        let command = env.heddle_command("serve --listen 127.0.0.1:0").args(arguments);
        command.run().assert_fails_with(&[expected_text]).assert_output_excludes(&["Listening"]);
    }
}

#[test]
fn a_standalone_serves_itself() {
    let env = TestEnvironment::new();
    write_gated_project(&env, 1);
    env.heddle_command("bundle gated --standalone -o agent").run().assert_success();
    let command = env.program_command(env.path("agent")).args("--max-runs 1 --serve");
    let server = TestServer::from_command(command.env("HEDDLE_AUTH_TOKEN", TOKEN));
    assert_eq!(server.post_run("a").parse_json(200)["state"]["version"], 1);
}
