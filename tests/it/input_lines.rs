//! `--input-lines`.

use crate::support::*;

#[test]
fn results_are_in_input_order_and_an_invalid_line_fails_alone() {
    let env = TestEnvironment::new();
    let marker_path = env.path("quick-ran").display().to_string();
    env.write_tool(
        "step",
        &format!(
            "if grep -q slow; then until [ -e {marker_path} ]; do sleep 0.01; done; else touch {marker_path}; fi"
        ),
    );
    env.write_file("jobs", "\u{feff}{\"q\":\"slow\"}\r\n \r\nnot json\n[1]\n{\"q\":\"quick\"}");
    let run = env
        .flow_command(&build_demo_flow([build_tool_node("step")]))
        .args("--set all=x --input-lines jobs")
        .run();
    let lines =
        run.assert_exit_code(1).assert_stderr_contains(&["line 3", "line 4"]).parse_stdout_lines();
    assert_eq!(
        [&lines[0], &lines[3]],
        [&json!({"all": "x", "q": "slow"}), &json!({"all": "x", "q": "quick"})]
    );
    assert!(lines[1]["error"]["message"].is_string() && lines[2]["error"]["name"] == "RunError");
}

#[test]
fn every_line_of_a_large_file_has_a_result() {
    let env = TestEnvironment::new();
    let jobs: String = (0..5000).map(|n| format!("{{\"n\":{n}}}\n")).collect();
    env.write_file("jobs", &jobs);
    assert_eq!(
        env.flow_command(&build_demo_flow([]))
            .args("--input-lines jobs")
            .run()
            .assert_success()
            .stdout,
        jobs
    );
}

#[test]
fn a_result_is_printed_before_the_next_line_arrives() {
    let env = TestEnvironment::new();
    let mut run = env.flow_command(&build_demo_flow([])).args("--input-lines -").start();
    run.write_stdin("{\"n\":1}\n");
    wait_until(|| run.get_stdout() == "{\"n\":1}\n", || run.get_stderr());
    assert_eq!(run.send_signal("TERM").wait_for_exit().stdout, "{\"n\":1}\n");
}

#[test]
fn flags_for_a_single_run_are_rejected() {
    let env = TestEnvironment::new();
    for flag in ["--session s", "-i", "--protocol heddle", "--print x", "--record f", "--replay f"]
    {
        env.flow_command(&build_demo_flow([]))
            .args("--input-lines -")
            .args(flag)
            .run()
            .assert_fails_with(&["--input-lines"]);
    }
    env.flow_command(&build_demo_flow([]))
        .args("--input-lines absent")
        .run()
        .assert_fails_with(&["absent"]);
}

#[test]
fn a_file_that_is_not_json_lines_gets_a_description_of_the_format() {
    let env = TestEnvironment::new();
    for lines in ["[\n{}\n]\n", "[{}, {}]", "{}\r{}\r"] {
        let run = env.flow_command(&build_demo_flow([])).args("--input-lines -").stdin(lines).run();
        run.assert_fails_with(&["line 1", "one JSON object"]);
    }
}

#[test]
fn each_line_gets_every_reply() {
    let env = TestEnvironment::new();
    let flow =
        build_demo_flow(["ask", "ask_again"].map(|name| build_node("InputMessageNode", name)));
    let command = env.flow_command(&flow).args("--input-lines - --reply first --reply second");
    let lines = command.stdin("{}\n".repeat(20)).run().assert_success().parse_stdout_lines();
    assert_eq!(lines, vec![json!({"user_input": "second"}); 20]);
}

#[test]
fn sigterm_prints_finished_results_after_an_error_for_each_earlier_unfinished_line() {
    let env = TestEnvironment::new();
    let marker_path = env.write_file("started", "").display().to_string();
    env.write_tool("step", &format!("if grep -q slow; then echo >>{marker_path}; sleep 600; fi"));
    let queries = ["fast", "slow", "fast", "slow", "fast"];
    env.write_file("jobs", queries.map(|query| format!("{}\n", json!({"query": query}))).concat());
    let command = env.flow_command(&build_demo_flow([build_tool_node("step")]));
    let mut run = command.args("--input-lines jobs --max-parallel 2").start();
    // With two threads, the second slow line starts only after the line before it has finished.
    wait_until(|| env.read_file("started") == "\n\n", || "two slow lines to start".into());
    let lines = run.send_signal("TERM").wait_for_exit().assert_exit_code(143).parse_stdout_lines();
    let has_error: Vec<_> = lines.iter().map(|line| line.get("error").is_some()).collect();
    assert_eq!(has_error, [false, true, false]);
}
