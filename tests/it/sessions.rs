//! The session store: its files, crash recovery, and `heddle sessions`.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, UNIX_EPOCH};

use crate::support::model::{MockServer, Reply};
use crate::support::*;

const TURNS: &str = "store/s/turns.jsonl";
const CHECKPOINT: &str = "store/s/checkpoint.json";

/// Returns an environment whose flow outputs the number of answers in its history as `seen`.
fn create_environment() -> TestEnvironment {
    let environment = TestEnvironment::new().env("HEDDLE_SESSION_DIR", "store");
    environment.write_tool(
        "count",
        r#"echo "{\"seen\": $(grep -o '"assistant"' | wc -l), \"result\": \"done\"}""#,
    );
    environment.write_json("flow.json", &build_demo_flow([build_tool_node("count")]));
    environment
}

fn create_turn_command(environment: &TestEnvironment, query: impl ToString) -> TestCommand {
    environment
        .heddle_command("run flow.json --tools-dir tools --session s")
        .input(json!({"query": query.to_string()}))
}

fn format_stored_turn(run_id: &str, query: &str) -> String {
    json!({"runId": run_id, "input": {"query": query}, "output": {"result": "kept"}}).to_string()
        + "\n"
}

fn build_checkpoint(run_id: &str) -> Value {
    json!({"runId": run_id, "node": "count", "carried": {}, "nodeOutputs": {}, "attempt": 1, "input": {}})
}

fn write_session(environment: &TestEnvironment, id: &str, turns: &str) {
    let metadata = json!({"id": id, "flow": "old.json", "createdAt": "2020-01-02T03:04:05.678Z"});
    environment.write_json(format!("store/{id}/meta.json"), &metadata);
    if !turns.is_empty() {
        environment.write_file(format!("store/{id}/turns.jsonl"), turns);
    }
}

/// Returns the query of each stored turn. Panics if a line is incomplete.
fn read_stored_queries(environment: &TestEnvironment) -> Vec<String> {
    let query = |line| serde_json::from_str::<Value>(line).unwrap()["input"]["query"].take();
    let text = environment.read_file(TURNS);
    assert!(text.ends_with('\n'));
    text.lines().map(|line| query(line).as_str().unwrap().into()).collect()
}

#[test]
fn turns_are_private_and_failed_ones_add_no_history() {
    let environment = create_environment();
    assert_eq!(
        create_turn_command(&environment, "one").run().parse_final_state(),
        json!({"query": "one", "seen": 0, "result": "done"})
    );
    environment.write_executable("failing/count", "#!/bin/sh\nexit 3\n");
    environment
        .heddle_command("run flow.json --tools-dir failing --session s")
        .run()
        .assert_fails_with(&["count"]);
    assert_eq!(
        create_turn_command(&environment, "two").run().parse_final_state(),
        json!({"query": "two", "seen": 1, "result": "done"})
    );

    let output = environment.heddle_command("sessions show s --json").run().parse_final_state();
    assert_eq!((&output["flow"], &output["version"]), (&json!("flow.json"), &json!(3)));
    assert_eq!(output["turns"][1]["error"]["name"], "ToolError");
    assert_eq!(environment.list_directory("store/s"), [".turn", "meta.json", "turns.jsonl"]);
    for (path, mode) in
        [("store", 0o700), ("store/s", 0o700), (TURNS, 0o600), ("store/s/meta.json", 0o600)]
    {
        assert_eq!(
            environment.path(path).metadata().unwrap().permissions().mode() & 0o777,
            mode,
            "{path}"
        );
    }
}

#[test]
fn a_rejected_run_modifies_nothing() {
    let environment = create_environment();
    for id in ["../up", "_a", "a b", "é", &"x".repeat(129)] {
        environment
            .heddle_command("run flow.json --tools-dir tools --session")
            .arg(id)
            .run()
            .assert_fails_with(&[id]);
        environment.heddle_command("sessions rm").arg(id).run().assert_fails_with(&[id]);
    }
    environment.write_file("store/notes/workspaces/mine", "not a session's");
    for id in ["s", "notes"] {
        environment
            .heddle_command("run flow.json --tools-dir tools --resume --session")
            .arg(id)
            .run()
            .assert_fails_with(&["resume"]);
    }
    assert_eq!(
        (environment.list_directory("store"), environment.list_directory("store/notes")),
        (vec!["notes".into()], vec!["workspaces".into()])
    );
    environment
        .heddle_command("sessions ls")
        .env_remove("HEDDLE_SESSION_DIR")
        .env_remove("HOME")
        .run()
        .assert_fails_with(&["--session-dir"]);
}

#[test]
fn an_unterminated_last_line_is_removed_unless_it_is_a_turn() {
    let last = format_stored_turn("2", "é");
    for length in [1, last.find('é').unwrap() + 1, last.len() - 2, last.len() - 1] {
        let environment = create_environment();
        write_session(&environment, "s", "");
        environment.write_file(
            TURNS,
            [format_stored_turn("1", "a").as_bytes(), &last.as_bytes()[..length]].concat(),
        );
        let expected_queries =
            if length == last.len() - 1 { vec!["a", "é", "b"] } else { vec!["a", "b"] };
        assert_eq!(
            create_turn_command(&environment, "b").run().parse_final_state()["seen"],
            expected_queries.len() - 1
        );
        assert_eq!(read_stored_queries(&environment), expected_queries);
    }
}

#[test]
fn a_damaged_line_is_reported_and_not_modified() {
    let environment = create_environment();
    for damage in ["{\"runId\"", "[]", "{\"input\": 1}"] {
        let turns = format!("{}\r\n{damage}\n", format_stored_turn("1", "a"));
        write_session(&environment, "s", &turns);
        create_turn_command(&environment, "b").run().assert_fails_with(&["turns.jsonl, line 3"]);
        assert_eq!(environment.read_file(TURNS), turns);
    }
    write_session(&environment, "sound", "");
    environment
        .heddle_command("sessions ls")
        .run()
        .assert_success()
        .assert_stdout_contains(&["sound"])
        .assert_stderr_contains(&["warning", "line 3"]);
}

#[test]
fn a_full_disk_loses_neither_the_output_nor_earlier_turns() {
    let environment = create_environment();
    create_turn_command(&environment, "a").run().assert_success();
    let run_with_size_limit = |flags: &str| {
        let script = format!(
            r#"ulimit -f 2; exec "$0" run flow.json --tools-dir tools --session s {flags} "$@""#
        );
        let shell = environment.program_command("sh").arg("-c").arg(script).arg(HEDDLE);
        shell.input(json!({"query": "x".repeat(5000)})).run()
    };
    assert_eq!(
        run_with_size_limit("").assert_fails_with(&["turns.jsonl"]).parse_stdout()["result"],
        "done"
    );
    run_with_size_limit("--durable").assert_fails_with(&["checkpoint.json"]);
    assert_eq!(environment.list_directory("store/s"), [".turn", "meta.json", "turns.jsonl"]);
    create_turn_command(&environment, "b").run().assert_success();
    assert_eq!(read_stored_queries(&environment), ["a", "b"]);
}

#[test]
fn no_printed_turn_is_lost_to_sigkill() {
    let (environment, mut random) = (create_environment(), SeededRandom(3));
    let start_time = std::time::Instant::now();
    create_turn_command(&environment, "first").arg("--durable").run().assert_success();
    // Kills are spread over the time that a run takes on this machine.
    let (run_duration, mut printed) = (start_time.elapsed(), vec!["first".to_owned()]);
    for round in 0..60 {
        let running = create_turn_command(&environment, round)
            .arg("--durable")
            .stdout(File::create(environment.path("out")).unwrap())
            .start();
        std::thread::sleep(run_duration * random.next_below(120) as u32 / 100);
        drop(running);
        if !environment.read_file("out").is_empty() {
            printed.push(round.to_string());
        }
        if environment
            .heddle_command("sessions ls")
            .run()
            .assert_success()
            .assert_stdout_contains(&["s  "])
            .stdout
            .contains("unfinished")
        {
            let state = create_turn_command(&environment, "ignored")
                .arg("--resume")
                .run()
                .parse_final_state();
            assert_eq!(state["query"], round.to_string());
            printed.push(round.to_string());
        }
    }
    let seen = create_turn_command(&environment, "last").run().parse_final_state()["seen"].take();
    let mut stored = read_stored_queries(&environment);
    assert_eq!(seen, stored.len() - 1);
    assert!(printed.iter().all(|query| stored.contains(query)), "{printed:?} in {stored:?}");
    stored.dedup();
    assert_eq!(stored, read_stored_queries(&environment), "a turn was recorded twice");
}

#[test]
fn twenty_concurrent_runs_are_serialized() {
    let environment = create_environment();
    let mut runs: Vec<_> =
        (0..20).map(|index| create_turn_command(&environment, index).start()).collect();
    let states: Vec<_> =
        runs.iter_mut().map(|run| run.wait_for_exit().parse_final_state()).collect();
    let stored = read_stored_queries(&environment);
    assert_eq!(stored.len(), 20);
    for state in states {
        assert_eq!(state["query"], stored[state["seen"].as_u64().unwrap() as usize]);
    }
}

#[test]
fn the_turn_lock_blocks_runs_and_rm_but_not_readers() {
    let environment = create_environment();
    write_session(&environment, "s", &format_stored_turn("1", "a"));
    let lock = File::create(environment.path("store/s/.turn")).unwrap();
    lock.lock().unwrap();
    environment.heddle_command("sessions rm s").run().assert_fails_with(&["running"]);
    environment
        .heddle_command("sessions show s")
        .run()
        .assert_success()
        .assert_stdout_contains(&["kept"]);
    create_turn_command(&environment, "late")
        .args("--timeout 0.05")
        .run()
        .assert_fails_with(&["--timeout"]);

    // A run that waits while its session is deleted starts a new one.
    let mut waiting = create_turn_command(&environment, "b").start();
    wait_until(|| !waiting.get_stderr().is_empty(), || "the lock notice".into());
    fs::remove_dir_all(environment.path("store/s")).unwrap();
    lock.unlock().unwrap();
    assert_eq!(waiting.wait_for_exit().parse_final_state()["seen"], 0);
    assert_eq!(read_stored_queries(&environment), ["b"]);
}

#[test]
fn a_stale_append_lock_is_removed() {
    let environment = create_environment();
    write_session(&environment, "s", "");
    File::create(environment.path("store/s/.lock")).unwrap().set_modified(UNIX_EPOCH).unwrap();
    create_turn_command(&environment, "a").run().assert_success();
    assert!(!environment.exists("store/s/.lock") && read_stored_queries(&environment) == ["a"]);
}

#[test]
fn a_thousand_turns_all_reach_the_flow() {
    let environment = create_environment();
    write_session(
        &environment,
        "s",
        &(0..1000).map(|index| format_stored_turn(&index.to_string(), "q")).collect::<String>(),
    );
    assert_eq!(create_turn_command(&environment, "next").run().parse_final_state()["seen"], 1000);
    environment.heddle_command("sessions ls").run().assert_stdout_contains(&["1001 turns"]);
}

#[cfg(target_os = "linux")]
#[test]
fn a_turn_reads_the_history_once() {
    use heddle::service::session::SessionStore;
    let environment = create_environment();
    write_session(&environment, "s", &format_stored_turn("1", &"q".repeat(200)).repeat(1000));
    let get_bytes_read = || {
        let counters = fs::read_to_string("/proc/thread-self/io").ok()?;
        counters.split_whitespace().nth(1)?.parse::<usize>().ok()
    };
    let Some(before) = get_bytes_read() else {
        return eprintln!("skipped: the kernel counts no I/O");
    };
    let session = SessionStore::new(Some(&environment.path("store")))
        .unwrap()
        .get_session("s", "flow.json")
        .unwrap();
    assert_eq!(session.load_history().unwrap().0.len(), 2000);
    let empty = heddle::base::serialized_json::SerializedJson::new_object().close_object();
    session.append_turn("run", &empty, Ok(empty.clone())).unwrap();
    assert!(get_bytes_read().unwrap() - before < environment.read_file(TURNS).len() + 1000);
}

#[test]
fn the_checkpoint_of_a_completed_run_is_ignored() {
    let environment = create_environment();
    write_session(&environment, "s", &format_stored_turn("1", "a"));
    environment.write_json(CHECKPOINT, &build_checkpoint("1"));
    environment.heddle_command("sessions ls").run().assert_stdout_contains(&["1 turns"]);
    assert!(
        environment.heddle_command("sessions show s").run().assert_success().stderr.is_empty()
            && environment.exists(CHECKPOINT)
    );
    create_turn_command(&environment, "b").run().assert_success();
    assert!(!environment.exists(CHECKPOINT));
}

#[test]
fn a_checkpoint_can_be_removed_without_the_turns() {
    let environment = create_environment();
    write_session(&environment, "s", &format_stored_turn("1", "a"));
    let suspension =
        json!({"by": "Gate", "seam": "node", "node": "count", "ask": {"q": "Go?"}, "resume": {}});
    environment
        .write_json(CHECKPOINT, &build_checkpoint("2").with(json!({"suspension": suspension})));
    environment.heddle_command("sessions show s").run().assert_success().assert_stderr_contains(&[
        "count",
        "Gate",
        "Go?",
        "--session s --resume --answer",
    ]);

    environment.write_json(CHECKPOINT, &build_checkpoint("2").with(json!({"carried": []})));
    environment.write_file("store/s/workspaces/w/draft", "");
    create_turn_command(&environment, "b")
        .arg("--resume")
        .run()
        .assert_fails_with(&["carried", "sessions rm s --checkpoint"]);
    environment.heddle_command("sessions ls").run().assert_stdout_contains(&["unfinished"]);
    environment.heddle_command("sessions rm s --checkpoint").run().assert_success();
    assert_eq!(environment.list_directory("store/s"), [".turn", "meta.json", "turns.jsonl"]);
    assert_eq!(create_turn_command(&environment, "b").run().parse_final_state()["seen"], 1);
}

#[test]
fn sessions_are_listed_newest_first_and_removed() {
    let environment = create_environment();
    assert!(
        environment
            .heddle_command("sessions ls")
            .run()
            .assert_success()
            .assert_stderr_contains(&["No sessions"])
            .stdout
            .is_empty()
            && !environment.exists("store")
    );
    write_session(&environment, "new", &format_stored_turn("1", "a"));
    let turns =
        File::options().append(true).open(environment.path("store/new/turns.jsonl")).unwrap();
    turns.set_modified(UNIX_EPOCH + Duration::from_secs(1_700_000_000)).unwrap();
    write_session(&environment, "empty", "");
    environment.write_file("store/broken/meta.json", "{");
    environment.write_file("store/stray-file", "");
    let lines = "new  2023-11-14T22:13:20.000Z  1 turns  old.json\nempty  2020-01-02T03:04:05.678Z  0 turns  old.json\n";
    assert_eq!(
        environment
            .heddle_command("sessions ls")
            .run()
            .assert_success()
            .assert_stderr_contains(&["broken"])
            .assert_output_excludes(&["stray"])
            .stdout,
        lines
    );
    assert_eq!(
        environment
            .heddle_command("sessions --session-dir store ls --limit 1")
            .run()
            .stdout
            .lines()
            .count(),
        1
    );

    for id in ["new", "new", "broken"] {
        environment.heddle_command("sessions rm").arg(id).run().assert_success();
    }
    environment.heddle_command("sessions show new").run().assert_fails_with(&["no session new"]);
    assert_eq!(environment.list_directory("store"), ["empty", "stray-file"]);
}

#[test]
fn stored_text_reaches_the_terminal_escaped() {
    let environment = create_environment();
    write_session(
        &environment,
        "s",
        &format!("{}\n", json!({"input": {}, "output": {"result": "a\x1b[2J\n\tb\n"}})),
    );
    environment.write_json("store/s/meta.json", &json!({"flow": "x\x07.json", "createdAt": ""}));
    assert_eq!(
        environment.heddle_command("sessions show s").run().stdout,
        "> {}\n< a\\u{1b}[2J\n\tb\n\n"
    );
    environment.heddle_command("sessions ls").run().assert_stdout_contains(&["x\\u{7}.json"]);
}

/// The files are as the first release wrote them. If this fails, migrate; do not rewrite them.
#[test]
fn a_session_of_format_1_opens_and_resumes() {
    let model = MockServer::with_replies([Reply::text("Published.")]);
    let environment = TestEnvironment::new()
        .env("HEDDLE_SESSION_DIR", "store")
        .env("HEDDLE_MODEL_URL", model.get_base_url());
    let stored = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/session-1/.");
    environment.program_command("cp").args("-R").arg(stored).arg(".").run().assert_success();
    environment.write_tool("draft", "exit 1");
    environment.write_tool("publish", "cat draft.json");

    let output = environment
        .heddle_command("sessions show kept")
        .run()
        .assert_success()
        .assert_stderr_contains(&["publish"]);
    assert_eq!(output.stdout, "> {\"query\":\"one\"}\n< Hello, Zoë.\n");
    let resume =
        environment.heddle_command("run flow.yaml --tools-dir tools --session kept --resume");
    let state = resume.flag("--answer", json!({"approved": true})).run().parse_final_state();
    assert_eq!(state, json!({"query": "three", "result": "Published."}));
    let messages = &model.get_request_bodies()[0]["messages"];
    assert_eq!(messages[2]["content"], "Hello, Zoë.");
    assert_eq!(messages[6]["content"], "\"a saved draft\"");
    environment.heddle_command("sessions ls").run().assert_stdout_contains(&["3 turns  flow.yaml"]);
}
