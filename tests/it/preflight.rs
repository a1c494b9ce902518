//! Requirements: `doctor`, the preflight check of a run, and the terminal prompts.

use crate::model::build_llm_flow;
use crate::support::model::{MockServer, Reply};
use crate::support::*;

const RECHECK_PROMPT: &str = "Press Enter";
const INSTALL_PROMPT: &str = "[y/N]";

/// Returns an environment whose directory is a project with `flow` and `requires`. Its PATH is `bin`.
fn create_project(flow: Value, requires: Value) -> TestEnvironment {
    let env = TestEnvironment::new();
    env.write_json("flow.json", &flow);
    env.write_tool("token", r#"echo "{\"token\": \"$TOKEN\"}""#);
    env.write_json(
        "bundle.json",
        &json!({"flow": "flow.json", "toolsDir": "tools", "requires": requires}),
    );
    let bin = env.path("bin");
    env.env("PATH", bin.display())
}

fn create_project_requiring(requires: Value) -> TestEnvironment {
    create_project(build_demo_flow([build_tool_node("token")]), requires)
}

/// Returns `kind label` for each unmet requirement that `doctor --json` reports.
fn list_unmet(doctor: TestCommand) -> Vec<String> {
    let report = doctor.arg("--json").run().parse_stdout();
    let results = report["requirements"].as_array().unwrap().iter().filter(|f| f["met"] == false);
    results.map(|f| format!("{} {}", f["kind"], f["label"]).replace('"', "")).collect()
}

#[test]
fn everything_unmet_is_reported_at_once_and_nothing_is_started() {
    let env = create_project_requiring(
        json!([{"binary": ["absent", "present"]}, {"binary": "plain", "hint": "see the wiki"},
                           {"env": "SET"}, {"env": "EMPTY"}, {"file": "~"}, {"file": "~/model.bin"}]),
    );
    let env = env.env("SET", "sk-private").env("EMPTY", "");
    env.write_executable("bin/present", "#!/bin/sh\n: >started");
    env.write_file("bin/plain", "");
    assert_eq!(
        list_unmet(env.heddle_command("doctor .")),
        ["binary plain", "env EMPTY", "file ~/model.bin"]
    );
    let expected_texts = ["demo", "see the wiki", "EMPTY", "~/model.bin", "absent or present"];
    env.heddle_command("doctor .")
        .run()
        .assert_exit_code(1)
        .assert_stdout_contains(&expected_texts)
        .assert_output_excludes(&["sk-private"]);
    env.heddle_command("run .").stdin("typed\n\n").run().assert_fails_with(&expected_texts);
    env.heddle_command("run . --no-preflight").run().assert_success();
    assert!(!env.exists("started"));
}

#[test]
fn versions_are_those_of_the_programs_on_path() {
    let build_requirement = |range| json!({"binary": "python3", "version": range});
    let env = create_project_requiring(
        json!([{"node": ">=20.9"}, {"node": ">=20.11.10"}, build_requirement("==3.9"), build_requirement(">=3.11")]),
    );
    assert_eq!(list_unmet(env.heddle_command("doctor .")).len(), 4);
    env.write_executable("bin/node", "#!/bin/sh\necho v20.11.3");
    env.write_executable("bin/python3", "#!/bin/sh\necho Python 3.9.0rc1");
    assert_eq!(
        list_unmet(env.heddle_command("doctor .")),
        ["node node >=20.11.10", "binary python3 >=3.11"]
    );
    env.heddle_command("doctor .")
        .run()
        .assert_stdout_contains(&["found node 20.11.3", "found python3 3.9.0"]);
}

#[test]
fn a_named_tool_must_be_able_to_start() {
    let env = create_project_requiring(json!([]));
    env.write_executable("tools/unused", "#!/no/such/shell");
    env.heddle_command("doctor .").run().assert_success();
    let for_s390x = [b"\x7fELF\x02\x02\x01".as_slice(), &[0; 11], &[0, 22]].concat();
    for (content, expected_text) in [
        (b"#!/usr/bin/env -S ruby9 -w\n".as_slice(), "ruby9"),
        (b"#! /no/such/shell\n", "/no/such/shell"),
        (b"MZ\x90\0", "windows"),
        (&for_s390x, "compiled for"),
    ] {
        env.write_executable("tools/token.sh", content);
        assert_eq!(list_unmet(env.heddle_command("doctor .")), ["tool token"]);
        env.heddle_command("run .").run().assert_fails_with(&["token", expected_text]);
    }
    env.write_executable("tools/token.sh", std::fs::read("/bin/sh").unwrap());
    env.heddle_command("doctor .").run().assert_success();
}

#[test]
fn the_requires_flag_applies_only_to_a_source_without_requirements() {
    let env = create_project_requiring(json!([{"env": "OWN"}]));
    let list = json!([{"env": "TRIED"}]);
    env.heddle_command("doctor flow.json")
        .run()
        .assert_success()
        .assert_stdout_contains(&["--requires"]);
    assert_eq!(
        list_unmet(env.heddle_command("doctor flow.json").flag("--requires", &list)),
        ["env TRIED"]
    );
    env.heddle_command("doctor .")
        .flag("--requires", &list)
        .run()
        .assert_fails_with(&["--requires"]);
}

#[test]
fn a_key_that_the_run_will_not_use_is_not_required() {
    let server = MockServer::with_replies([Reply::text("ok")]);
    let env =
        create_project(build_llm_flow(build_llm_config()), json!([{"env": "OPENAI_API_KEY"}]));
    assert_eq!(list_unmet(env.heddle_command("doctor .")), ["env OPENAI_API_KEY"]);
    env.heddle_command("doctor .")
        .env("HEDDLE_MODEL_URL", server.get_base_url())
        .run()
        .assert_success();
    env.heddle_command("run .")
        .flag("--model-url", server.get_base_url())
        .start_on_terminal()
        .wait_for_exit()
        .assert_success();
}

#[test]
fn a_probe_asks_each_distinct_model_for_one_token() {
    let server = MockServer::with_replies([Reply::text("a"), Reply::error(404, "not pulled")]);
    let build_ask_node = |(name, model)| {
        let config = server.build_llm_config().with(json!({"name": name, "model_id": model}));
        build_llm_node(name, "Hello").with(json!({"llm_config": config}))
    };
    let env = create_project(
        build_demo_flow([("a", "small"), ("b", "small"), ("c", "large")].map(build_ask_node)),
        json!([]),
    );
    env.heddle_command("doctor .").run().assert_success();
    assert_eq!(list_unmet(env.heddle_command("doctor . --probe")), ["model large"]);
    assert_eq!(
        server.get_request_bodies().iter().map(|r| &r["max_tokens"]).collect::<Vec<_>>(),
        [1, 1]
    );
}

#[test]
fn an_mcp_server_program_needs_permission_and_must_exist() {
    let transport =
        build_component("StdioTransport", "link").with(json!({"command": "serve-files"}));
    let tool = build_component("MCPTool", "read").with(json!({"client_transport": transport}));
    let env = create_project(
        build_demo_flow([build_node("ToolNode", "step").with(json!({"tool": tool}))]),
        json!([]),
    );
    assert_eq!(list_unmet(env.heddle_command("doctor .")), ["binary serve-files"]);
    env.heddle_command("run flow.json")
        .run()
        .assert_fails_with(&["serve-files", "--start-servers"]);
    env.heddle_command("run flow.json --start-servers")
        .run()
        .assert_fails_with(&["binary serve-files"]);
    env.write_tool("serve-files", "");
    env.heddle_command("doctor .").run().assert_success();
}

#[test]
fn under_safe_a_variable_is_sent_only_with_allow_env() {
    let proxy = MockServer::with_handler(|_| Reply::text("ok"));
    let env = TestEnvironment::new().env("http_proxy", &proxy.url).env("TOKEN", "private");
    if !crate::support::sandbox::has_backend("native") {
        return;
    }
    let build_api_flow = |url: &str| {
        let fields =
            json!({"url": url, "http_method": "GET", "sensitive_headers": {"X-Key": "$TOKEN"}});
        build_demo_flow([build_node("ApiNode", "call").with(fields)])
    };
    let model = build_llm_flow(
        proxy.build_llm_config().with(json!({"url": "http://away.invalid", "api_key": "$TOKEN"})),
    );
    for flow in [model, build_api_flow("http://away.invalid"), build_api_flow("http://{{host}}")] {
        let run = || env.flow_command(&flow).input(json!({"host": "away.invalid"})).arg("--safe");
        run().run().assert_fails_with(&["--allow-env TOKEN"]);
        run().args("--allow-env TOKEN").run().assert_success();
    }
    env.flow_command(&build_api_flow(&proxy.url))
        .args("--safe --deny-net")
        .run()
        .assert_fails_with(&["call", "--deny-net"]);
    assert_eq!(proxy.get_requests().len(), 3);
    env.flow_command(&build_api_flow(&proxy.url))
        .arg("--safe")
        .run()
        .assert_fails_with(&["--allow-env TOKEN"]);
}

#[test]
fn a_missing_variable_is_asked_for_without_echo_and_reaches_tools() {
    let env = create_project_requiring(json!([{"env": "TOKEN"}]));
    let mut running = env.heddle_command("run .").start_on_terminal();
    let output = running
        .wait_for_output("TOKEN")
        .write_stdin("sk-typeX\x7fd\r")
        .wait_for_exit()
        .assert_output_excludes(&["sk-typeX"]);
    assert!(output.parse_final_state()["token"] == "sk-typed" && running.is_echo_enabled());
    let mut running = env.heddle_command("run . --no-ask-env").start_on_terminal();
    running
        .wait_for_output(RECHECK_PROMPT)
        .write_stdin("Quit\r")
        .wait_for_exit()
        .assert_exit_code(1)
        .assert_output_excludes(&["hidden"]);
}

#[test]
fn ctrl_c_at_the_hidden_prompt_restores_the_terminal() {
    let env = create_project_requiring(json!([{"env": "TOKEN"}]));
    let mut running = env.heddle_command("run .").start_on_terminal();
    running.wait_for_output("TOKEN").write_stdin("sk\x03").wait_for_exit().assert_exit_code(130);
    assert!(running.is_echo_enabled() && env.list_directory(&env.temp_directory).is_empty());
}

#[test]
fn the_prompt_rechecks_until_end_of_input() {
    let env = create_project_requiring(json!([{"file": "model.bin"}]));
    env.heddle_command("run .")
        .start_on_terminal()
        .wait_for_output(RECHECK_PROMPT)
        .write_stdin("\x04")
        .wait_for_exit()
        .assert_exit_code(1);
    let mut running = env.heddle_command("run .").start_on_terminal();
    running
        .wait_for_output(RECHECK_PROMPT)
        .write_stdin("\r")
        .wait_for_output_count(RECHECK_PROMPT, 2);
    env.write_file("model.bin", "");
    running.write_stdin("\r").wait_for_exit().assert_success();
}

/// Returns a project that requires two programs, with a fake brew that logs its arguments.
fn create_brew_project(script: &str) -> TestEnvironment {
    let env = create_project_requiring(
        json!([{"binary": "whisper-cli"}, {"binary": "ffmpeg"}, {"binary": ["ffmpeg"]}]),
    );
    env.write_executable("bin/brew", format!("#!/bin/sh\necho \"$@\" >>brewed\n{script}"));
    env
}

#[test]
fn confirmation_runs_each_installer_once_and_in_order() {
    let env =
        create_brew_project("/bin/cp bin/brew \"bin/${2%-cpp}\"; /bin/cp bin/brew bin/whisper-cli");
    env.heddle_command("run .")
        .stdin("y\n")
        .run()
        .assert_exit_code(1)
        .assert_output_excludes(&["brew"]);
    let mut running = env.heddle_command("run .").start_on_terminal();
    running
        .wait_for_output(INSTALL_PROMPT)
        .write_stdin("yes\r")
        .wait_for_exit()
        .assert_success()
        .assert_stderr_contains(&["brew install whisper-cpp"]);
    assert_eq!(env.read_file("brewed"), "install whisper-cpp\ninstall ffmpeg\n");
}

#[test]
fn a_failed_installer_stops_the_others() {
    let env = create_brew_project("exit 7");
    let mut running = env.heddle_command("run .").start_on_terminal();
    running
        .wait_for_output(INSTALL_PROMPT)
        .write_stdin("y\r")
        .wait_for_output(RECHECK_PROMPT)
        .write_stdin("q\r")
        .wait_for_exit()
        .assert_fails_with(&["status 7"]);
    assert_eq!(env.read_file("brewed"), "install whisper-cpp\n");
}

#[test]
fn a_declined_offer_is_not_repeated() {
    let env = create_brew_project("");
    let mut running = env.heddle_command("run .").start_on_terminal();
    running
        .wait_for_output(INSTALL_PROMPT)
        .write_stdin("yep\r")
        .wait_for_output(RECHECK_PROMPT)
        .write_stdin("\r")
        .wait_for_output_count(RECHECK_PROMPT, 2);
    assert_eq!(
        running.write_stdin("q\r").wait_for_exit().stderr.matches(INSTALL_PROMPT).count(),
        1
    );
    assert!(!env.exists("brewed"));
}

#[test]
fn a_download_is_offered_only_for_its_own_path() {
    let env = create_project_requiring(
        json!([{"file": "~/.heddle/models/ggml-base.en.bin"}, {"binary": "ffmpeg"},
                           {"file": "~/elsewhere/ggml-silero-v5.1.2.bin"}]),
    );
    let mut running = env.heddle_command("run .").start_on_terminal();
    let output = running
        .wait_for_output(INSTALL_PROMPT)
        .write_stdin("n\r")
        .wait_for_output(RECHECK_PROMPT)
        .write_stdin("q\r")
        .wait_for_exit();
    output
        .assert_fails_with(&["ggerganov/whisper.cpp", "148 MB"])
        .assert_output_excludes(&["whisper-vad", "brew"]);
}
