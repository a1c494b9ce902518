//! log-digest: encodings, level fields and compressed files.

use super::*;

fn digest_command(env: &TestEnvironment, arguments: &str) -> TestCommand {
    entry_command(env, "log-digest").args(arguments)
}

#[test]
fn a_log_gives_the_same_digest_however_it_was_saved() {
    let env = TestEnvironment::new();
    let log = "INFO 0 errors\nERROR disk 1 is \"full\"\nERROR disk 22 is \"full\"\nWARN slow\n";
    let counts = json!({"lines": 4, "errors": 2, "warnings": 1, "distinct": 3});
    let utf16 = format!("\u{feff}{log}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts =
        [("\n", "\r\n"), ("\n", "\r"), ("k 1", "k\u{a0}1"), ("ERROR", "\x1b[31mERROR\x1b[0m")];
    let texts = texts.map(|(old, new)| log.replace(old, new));
    for text in &texts {
        let state = digest_command(&env, "--set text=-").stdin(text).run().parse_final_state();
        assert_eq!(state["counts"], counts, "{text:?}");
    }
    let with_nul_bytes = [utf16, log.replace("WARN", "\0\0WARN").into_bytes()];
    for bytes in texts.map(String::into_bytes).into_iter().chain(with_nul_bytes) {
        env.write_file("logs/a=b c.log", &bytes);
        env.write_file("logs/old/wtmp", b"\x07\0\0\0error");
        let state = digest_command(&env, "--mount logs").run().parse_final_state();
        assert_eq!(state["counts"], counts, "{bytes:?}");
        assert_eq!(state["messages"][0]["first"], "logs/a=b c.log:2");
        assert_eq!(state["messages"][0]["example"], "ERROR disk 1 is \"full\"");
        assert!(state["report"].as_str().unwrap().contains("not text: logs/old/wtmp"));
    }
}

#[test]
fn the_sample_is_never_read_when_the_user_supplies_data() {
    let env = TestEnvironment::new();
    env.write_file("app.log", "ERROR disk is full\n");
    for (arguments, line_count) in [("--set text=-", 0), ("--mount app.log", 1)] {
        let state = digest_command(&env, arguments).run().parse_final_state();
        assert_eq!(state["counts"]["lines"], line_count);
    }
}

#[test]
fn a_level_field_overrides_keywords() {
    let env = TestEnvironment::new();
    let late_field = format!(r#"{{"msg":"error {}","level":"info"}}"#, "x".repeat(3000));
    for (line, expected) in [
        ("trace_id=abc level=error msg=down", "error"),
        (r#"msg="level=error failed" lvl="WARN""#, "warning"),
        ("trace_id=abc msg=failed", "error"),
        (r#"{"msg":"done","error":null,"level":"info"}"#, "other"),
        (r#"{"msg": "done", "error": null}"#, "other"),
        (r#"{"request": {"level": "debug"}, "severity": "ERROR"}"#, "error"),
        (r#"{"msg":"got \"level\":\"error\"","log":{"level":"warn"}}"#, "warning"),
        (r#"{"level":50,"msg":"info lost"}"#, "error"),
        (r#"{"level":30,"msg":"0 failed"}"#, "other"),
        (r#"{"__CURSOR":"s=1","PRIORITY":"4","MESSAGE":"error"}"#, "warning"),
        ("ERROR battery level=low", "error"),
        ("ERROR battery level=15", "error"),
        (&late_field, "other"),
    ] {
        let state = digest_command(&env, "--set text=-").stdin(line).run().parse_final_state();
        assert_eq!(state["messages"][0]["level"], expected, "{line}");
    }
}

#[test]
fn rotated_logs_are_decompressed_and_links_are_not_counted_twice() {
    let env = TestEnvironment::new();
    let compressed = tar::gzip_stored(b"ERROR old\nERROR old\n");
    env.write_file("logs/app.log", "ERROR new\n");
    env.write_file("logs/app.log.2.gz", &compressed);
    env.write_file("logs/broken.gz", "ERROR not gzip\n");
    std::os::unix::fs::symlink("app.log", env.path("logs/current")).unwrap();
    let output = digest_command(&env, "--mount logs").run();
    assert_eq!(output.parse_final_state()["counts"]["errors"], 3);
    output.assert_stdout_contains(&["link: logs/current", "on: logs/broken.gz"]);
    let state = digest_command(&env, "--mount logs/app.log.2.gz:logs").run().parse_final_state();
    assert_eq!(state["counts"]["errors"], 2);
}
