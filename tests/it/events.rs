//! Progress on stderr, the frames of `--protocol`, the log and `--strict`.

use std::os::unix::fs::PermissionsExt;

use crate::support::model::{MockServer, Reply, format_delta};
use crate::support::*;

/// Returns the command for an agent that calls the tool `lookup`, which runs `script`, then answers.
fn build_lookup_command(env: &TestEnvironment, script: &str) -> TestCommand {
    env.write_tool("lookup", script);
    let model = MockServer::with_replies([
        Reply::calls(&[("lookup", json!({"q": "wool"}))]),
        Reply::text("in stock"),
    ]);
    let helper = build_agent("helper", &[build_server_tool("lookup", &["q"], &[])]);
    env.flow_command(&build_demo_flow([build_agent_node(helper)]))
        .env("HEDDLE_MODEL_URL", model.get_base_url())
}

fn build_agent_command(
    env: &TestEnvironment,
    replies: impl IntoIterator<Item = Reply>,
) -> TestCommand {
    let model = MockServer::with_replies(replies);
    env.flow_command(&build_demo_flow([build_agent_node(build_agent("helper", &[]))]))
        .env("HEDDLE_MODEL_URL", model.get_base_url())
}

fn build_streamed_reply(deltas: &[&str], finish: &str) -> Reply {
    let deltas = deltas.iter().map(|delta| format_delta(json!({"content": delta}), None));
    Reply::events(deltas.chain([format_delta(json!({}), Some(finish))]))
}

fn join_event_types(frames: &[Value]) -> String {
    frames.iter().map(|frame| frame["event"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
}

#[test]
fn progress_has_three_levels() {
    let env = TestEnvironment::new();
    let run = |flags| {
        build_lookup_command(&env, r#"echo '{"n": 12}'"#).args(flags).run().assert_success()
    };
    assert_eq!(run("").stderr, "[helper] calling lookup\n[helper] in stock\n");
    assert_eq!(run("--quiet").stderr, "");
    run("--verbose").assert_stderr_contains(&[
        "[start] started\n",
        r#"{"q":"wool"}"#,
        r#"returned {"n":12}"#,
        "[end] done\n",
    ]);
}

#[test]
fn warnings_are_printed_under_quiet_and_fail_a_strict_run() {
    let env = TestEnvironment::new();
    let run_failing_tool =
        |flags| build_lookup_command(&env, "echo no ledger >&2; exit 1").args(flags).run();
    run_failing_tool("-q")
        .assert_exit_code(3)
        .assert_stderr_contains(&["[helper] lookup failed", "no ledger"]);
    run_failing_tool("--strict")
        .assert_exit_code(3)
        .assert_stdout_contains(&["in stock"])
        .assert_stderr_contains(&["tool call failed"]);
    let replies = [Reply::error(400, "Unsupported parameter: 'seed'"), Reply::text("ok")];
    let server = MockServer::with_replies(replies);
    let config =
        server.build_llm_config().with(json!({"default_generation_parameters": {"seed": 1}}));
    let warned = env.flow_command(&crate::model::build_llm_flow(config)).args("-q --strict").run();
    warned.assert_exit_code(3).assert_stderr_contains(&["[ask] warning:", "there was a warning"]);
    build_lookup_command(&env, "cat").arg("--strict").run().assert_success();
}

#[test]
fn frames_replace_progress_and_the_state() {
    let env = TestEnvironment::new();
    let output = build_lookup_command(&env, "cat")
        .args("--protocol heddle --verbose")
        .run()
        .assert_success();
    assert_eq!(
        join_event_types(&output.parse_stdout_lines()),
        "flow_start node_start node_complete node_start tool_call tool_result token_delta \
         token_delta node_complete node_start node_complete flow_complete"
    );
    let first = json!({"type": "token_delta", "nodeName": "helper", "delta": "in "});
    assert_eq!((&output.parse_events("token_delta")[0], output.stderr.as_str()), (&first, ""));
}

#[test]
fn text_and_frames_appear_before_the_model_response_ends() {
    let env = TestEnvironment::new();
    let head = "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n";
    let early = format!("{head}data: {}\n\n", format_delta(json!({"content": "early"}), None));
    for flags in ["", "--protocol heddle"] {
        let mut run =
            build_agent_command(&env, [Reply::Stall(early.clone().into())]).args(flags).start();
        run.wait_for_output("early").send_signal("TERM").wait_for_exit().assert_exit_code(143);
    }
}

#[test]
fn control_sequences_reach_the_state_but_not_stderr() {
    let env = TestEnvironment::new();
    let deltas = ["one\x1b", "[2Jtwo\x1b]0;ti", "tle\x07three\r\u{9b}m"];
    let output = build_agent_command(&env, [build_streamed_reply(&deltas, "stop")]).run();
    assert_eq!(output.stderr, "[helper] onetwothree\n");
    assert_eq!(output.parse_final_state()["result"], deltas.concat());
    let printed = build_agent_command(&env, [build_streamed_reply(&deltas, "stop")])
        .args("-q --print result");
    assert_eq!(
        printed.start_with_stdout_on_terminal().wait_for_exit().assert_success().stderr,
        "onetwothree\n"
    );
}

#[test]
fn parallel_runs_never_interleave_on_one_line() {
    let model = MockServer::with_handler(|request| {
        let word = request.parse_body()["messages"][0]["content"].as_str().unwrap().to_owned();
        build_streamed_reply(&[word.as_str(); 300], "stop")
    });
    let env = TestEnvironment::new().env("HEDDLE_MODEL_URL", model.get_base_url());
    let jobs: String =
        ('a'..='h').map(|letter| format!("{}\n", json!({"query": letter}))).collect();
    let run = env
        .flow_command(&build_demo_flow([build_llm_node("ask", "{{query}}")]))
        .args("--input-lines -");
    let stderr = run.stdin(jobs).run().assert_success().stderr;
    let texts: Vec<_> = stderr.lines().map(|line| line.strip_prefix("[ask] ").unwrap()).collect();
    assert!(
        texts.iter().all(|text| text.trim_matches(text.as_bytes()[0] as char).is_empty()),
        "{stderr}"
    );
    assert_eq!(texts.concat().len(), 8 * 300);
}

#[test]
fn the_log_has_mode_0600_and_each_run_appends_to_it() {
    let env = TestEnvironment::new();
    for _ in 0..2 {
        let output =
            build_agent_command(&env, [Reply::text("hello there")]).args("--log run.jsonl").run();
        assert_eq!(output.parse_final_state()["result"], "hello there");
    }
    let log = env.read_file("run.jsonl");
    let frames: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let run = "run_start flow_start node_start node_complete node_start model_call node_complete \
               node_start node_complete flow_complete run_end";
    assert_eq!(join_event_types(&frames), [run, run].join(" "));
    assert_eq!(frames[5]["data"]["usage"], json!({"total_tokens": 7}));
    assert!(frames[0]["at"].is_u64() && frames[0]["runId"] == frames[10]["runId"]);
    assert_ne!(frames[0]["runId"], frames[11]["runId"]);
    assert_eq!(env.path("run.jsonl").metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
#[cfg(target_os = "linux")]
fn events_that_cannot_be_written_stop_the_run() {
    let env = TestEnvironment::new();
    env.write_tool("mark", &format!("touch {}", env.path("ran").display()));
    let run = |flags| env.flow_command(&build_demo_flow([build_tool_node("mark")])).args(flags);
    run("--log absent/log").run().assert_fails_with(&["--log absent/log"]);
    run("--log /dev/full").run().assert_fails_with(&["--log", "No space"]);
    let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
    run("--protocol heddle").stdout(full).run().assert_fails_with(&["stdout"]);
    assert!(!env.exists("ran") && env.list_directory(&env.temp_directory).is_empty());
}

#[test]
fn a_blocked_stdout_does_not_delay_a_signal() {
    let env = TestEnvironment::new();
    env.write_tool("large_output", r#"printf '"%01000000d"' 0"#);
    let (mut reader, writer) = std::io::pipe().unwrap();
    let mut run = env
        .flow_command(&build_demo_flow([build_tool_node("large_output")]))
        .args("--protocol heddle")
        .stdout(writer)
        .start();
    std::io::Read::read_exact(&mut reader, &mut [0; 10_000]).unwrap();
    run.send_signal("TERM").wait_for_exit().assert_exit_code(143);
    assert!(env.list_directory(&env.temp_directory).is_empty());
}

#[test]
fn a_chat_answer_is_printed_once() {
    let env = TestEnvironment::new();
    for flags in ["-i", "-i --no-stream", "-i -q"] {
        let mut chat = build_agent_command(&env, [Reply::text("a fine answer")])
            .args(flags)
            .start_with_stdout_on_terminal();
        chat.wait_for_output("> ")
            .write_stdin("hello\n")
            .wait_for_output("answer\n> ")
            .write_stdin("\x04");
        assert_eq!(
            chat.wait_for_exit().assert_success().stderr.matches("a fine answer").count(),
            1
        );
    }
    let mut chat =
        build_agent_command(&env, [Reply::text("a fine answer")]).arg("-i").start_on_terminal();
    assert_eq!(
        chat.write_stdin("hello\n\x04").wait_for_exit().assert_success().stdout,
        "a fine answer\n"
    );
}

#[test]
fn an_error_shows_its_source_line_and_a_caret() {
    let env = TestEnvironment::new();
    env.write_file("flow.json", "{\n\t\"名\": ?\x1b\n}");
    let output = env.heddle_command("validate flow.json").run();
    output.assert_fails_with(&["flow.json:2:7: error:", "   2 |  \"名\": ?\n     |        ^\n"]);
}

#[test]
fn a_burst_of_deltas_is_flushed_while_the_model_is_silent() {
    let env = TestEnvironment::new();
    let mut response = String::from("HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n");
    for index in 0..2000 {
        let delta = format_delta(json!({"content": format!("\"é\n{index};")}), None);
        response += &format!("data: {delta}\n\n");
    }
    let command = build_agent_command(&env, [Reply::Stall(response.into())]);
    let mut run = command.args("--protocol heddle").start();
    let output = run.wait_for_output("1999;").send_signal("TERM").wait_for_exit();
    let events = output.parse_events("token_delta");
    let actual: String = events.iter().map(|event| event["delta"].as_str().unwrap()).collect();
    assert_eq!(actual, (0..2000).map(|index| format!("\"é\n{index};")).collect::<String>());
}

#[test]
fn a_key_is_masked_in_stderr_across_deltas_and_in_the_log() {
    const KEY: &str = r#"sk-"quoted"-0123456789"#;
    let env = TestEnvironment::new().env("OPENAI_API_KEY", KEY);
    let reply = build_streamed_reply(&["it is ", &KEY[..2], &KEY[2..9], &KEY[9..], " sk"], "stop");
    let command = build_agent_command(&env, [reply]).args("--verbose --log run.jsonl");
    let output = command.input(json!({"query": KEY})).run().assert_success();
    assert!(output.stderr.contains("[helper] it is *** sk\n"), "{output}");
    let log = env.read_file("run.jsonl");
    assert!(log.contains("it is *** sk") && !log.contains("0123456789"), "{log}");
}

#[test]
fn a_torn_log_line_does_not_corrupt_the_next_one() {
    let env = TestEnvironment::new();
    env.write_file("run.jsonl", r#"{"event":"node_sta"#);
    env.flow_command(&build_demo_flow([])).args("--log run.jsonl").run().assert_success();
    let log = env.read_file("run.jsonl");
    let (torn_line, rest) = log.split_once('\n').unwrap();
    assert_eq!(torn_line, r#"{"event":"node_sta"#);
    assert!(rest.lines().all(|line| serde_json::from_str::<Value>(line).is_ok()), "{log}");
    assert!(rest.contains("flow_start"), "{log}");
}
