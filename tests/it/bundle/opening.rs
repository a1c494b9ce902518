//! Manifest errors, and how flags override the defaults in a manifest.

use super::*;

fn assert_rejected(env: &TestEnvironment, bundle: TarBuilder, messages: &[&str]) {
    env.write_file("x.heddle", bundle.finish_gzip());
    for command in ["run", "validate", "doctor", "inspect"] {
        env.heddle_command(command).arg("x.heddle").run().assert_fails_with(messages);
    }
    assert!(env.list_directory(&env.temp_directory).is_empty());
}

#[test]
fn an_invalid_field_is_rejected_by_name() {
    let env = TestEnvironment::new();
    let mount = |destination, mode| json!({"mounts": [{"path": "f.json", "dest": destination, "mode": mode}]});
    for (fields, message) in [
        (json!({"format": "1"}), "format"),
        (json!({"format": 0}), "format"),
        (json!({"name": ""}), "name"),
        (json!({"flow": null}), "flow"),
        (json!({"flow": "../f.json"}), "../f.json"),
        (json!({"tools": "/bin"}), "/bin"),
        (json!({"tools": "f.json"}), "not a directory"),
        (json!({"plugins": "p.json"}), "plugins"),
        (json!({"pluginConfig": {"A": 1}}), "pluginConfig"),
        (json!({"input": []}), "input"),
        (json!({"maxToolRounds": 1.5}), "maxToolRounds"),
        (json!({"timeout": -1}), "timeout"),
        (json!({"session": "yes"}), "session"),
        (json!({"requires": [{"env": "A"}, {}]}), "requires[1]"),
        (json!({"requires": vec![json!({"env": "A"}); 4097]}), "more than 4096"),
        (json!({"requires": {"env": vec!["A"; 4097]}}), "more than 4096"),
        (json!({"unknown": vec![0; 250_001]}), "more than 250000 values"),
        (json!({"plugins": vec!["f.json"; 4097]}), "more than 4096"),
        (mount("a", "RW"), "mounts[0].mode"),
        (mount("../a", "ro"), "../a"),
        (mount("/a", "ro"), "/a"),
        (mount(".heddle/bin/ls", "ro"), ".heddle"),
    ] {
        assert_rejected(&env, build_handmade_bundle(fields), &[message]);
    }
    let absent = json!({"tools": "no-tools", "mounts": [{"path": "no-data", "dest": "d"}]});
    assert_rejected(&env, build_handmade_bundle(absent), &["no-tools", "no-data"]);
    assert_rejected(
        &env,
        TarBuilder::default().add_file("heddle.json", "[]"),
        &["heddle.json", "object"],
    );
    assert_rejected(
        &env,
        TarBuilder::default().add_file("sub/heddle.json", "{}"),
        &["no heddle.json"],
    );
    assert_rejected(
        &env,
        TarBuilder::default().add_file("heddle.json", vec![b' '; 11 << 20]),
        &["10 MiB"],
    );
}

#[test]
fn a_long_text_is_one_value() {
    let env = TestEnvironment::new();
    let input = json!({"query": "\",".repeat(600_000)});
    env.write_file("x.heddle", build_handmade_bundle(json!({"input": input})).finish_gzip());
    assert!(env.heddle_command("run x.heddle").run().parse_final_state() == input);
}

#[test]
fn a_newer_format_is_rejected_first() {
    let newer =
        build_handmade_bundle(json!({"format": 2, "name": 7})).add_typed_entry("link", b'2', "");
    assert_rejected(&TestEnvironment::new(), newer, &["format 2", "upgrade"]);
}

#[test]
fn unknown_manifest_fields_are_ignored() {
    let env = TestEnvironment::new();
    env.write_json("f.json", &build_demo_flow([]));
    let manifest = json!({"format": 1, "name": "late", "flow": "any/where", "safe": false,
                          "workspace": "kept", "requires": [{"env": "HOME", "since": 2}]});
    let bundle =
        TarBuilder::default().add_file("any/where", env.read_file("f.json")).add_file("stray", "");
    env.write_file(
        "x.heddle",
        bundle.add_file("heddle.json", format!("\u{feff}{manifest}")).finish_gzip(),
    );
    env.heddle_command("validate x.heddle").run().assert_success();
    env.heddle_command("run x.heddle").run().assert_success();
    assert_eq!(env.list_directory("."), ["f.json", "x.heddle"]);
}

#[test]
fn a_flag_replaces_the_input_the_tools_or_a_mount() {
    let env = create_packed_environment(r#"--mount data --input {"query":"recorded","extra":1}"#);
    let run = |flags: &str| env.heddle_command("run demo.heddle").args(flags).run();
    env.write_file("mine/a", "mine");
    env.write_executable("other/look", "#!/bin/sh\necho '{\"saw\": \"other\"}'");
    assert_eq!(run("--input {}").parse_final_state(), json!({"saw": "packed"}));
    assert_eq!(run("--set query=override").parse_final_state()["extra"], 1);
    assert_eq!(run("--tools-dir other").parse_final_state()["saw"], "other");
    assert_eq!(run("--mount mine:./data/").parse_final_state()["saw"], "mine");
    assert_eq!(run("--mount mine").parse_final_state()["saw"], "packed");
    run("--mount mine:data/deeper").assert_fails_with(&["overlaps"]);
}

#[test]
fn a_flag_replaces_a_limit() {
    let env = create_author_environment();
    env.write_tool("look", "[ -e \"$HOME/quick\" ] || sleep 600; sleep 0.3; echo {}");
    env.heddle_command(PACK).args("--tool-timeout 0.1").run().assert_success();
    env.heddle_command("run demo.heddle").run().assert_fails_with(&["timed out"]);
    env.write_file(env.home.join("quick"), "");
    env.heddle_command("run demo.heddle --tool-timeout unlimited").run().assert_success();
    env.heddle_command(PACK).args("--max-iterations 1").run().assert_success();
    env.heddle_command("run demo.heddle").run().assert_fails_with(&["--max-iterations"]);
    env.heddle_command("run demo.heddle --max-iterations 9").run().assert_success();
}

#[test]
fn flags_override_the_session_and_the_chat() {
    let env = create_packed_environment("--session --interactive");
    let run = |flags: &str| {
        env.heddle_command("run demo.heddle --session-dir kept").args(flags).run().assert_success()
    };
    run("--no-session --input {}").assert_output_excludes(&["Session", "interactive"]);
    assert!(!env.exists("kept"));
    run("").assert_stderr_contains(&["Session: ", "demo is interactive"]);
    run("");
    assert_eq!(env.list_directory("kept").len(), 2);
}

#[test]
fn bundled_mounts_obey_mount_limits_only_if_those_are_given() {
    let env = create_author_environment();
    (0..4100).for_each(|n| drop(env.write_file(format!("kit/many/{n}"), "")));
    env.write_plugin_manifest(
        "kit",
        json!({"command": ["cat"], "files": [{"path": "many", "dest": "theirs"}]}),
    );
    env.heddle_command(PACK)
        .args("--mount kit/many --plugin kit/plugin.json")
        .run()
        .assert_success();
    env.heddle_command("run demo.heddle").run().assert_success();
    env.heddle_command("run demo.heddle --mount-max-entries 9")
        .run()
        .assert_fails_with(&["--mount-max-entries"]);
    env.heddle_command("run demo.heddle --max-unpack-bytes 9")
        .run()
        .assert_fails_with(&["--max-unpack-bytes"]);
}

#[test]
fn changes_to_a_writable_mount_last_for_one_run() {
    let env = create_author_environment();
    env.write_json(
        "flow.json",
        &build_demo_flow([build_tool_node("add"), build_tool_node("look")]),
    );
    env.write_tool("add", "printf + >>data/a; echo {}");
    env.write_file("data/a", "1");
    env.heddle_command(PACK).args("--mount data:rw").run().assert_success();
    for _ in 0..2 {
        assert_eq!(
            env.heddle_command("run demo.heddle")
                .run()
                .assert_stderr_contains(&["--workspace"])
                .parse_final_state()["saw"],
            "1+"
        );
    }
}

#[test]
fn a_signal_leaves_nothing_unpacked() {
    let env = create_author_environment();
    env.write_tool("look", "touch \"$HOME/started\"; sleep 600");
    env.heddle_command(PACK).run().assert_success();
    let mut running = env.heddle_command("run demo.heddle").start();
    wait_until(|| env.exists(env.home.join("started")), || "the tool".into());
    running.send_signal("TERM").wait_for_exit().assert_exit_code(143);
    assert!(env.list_directory(&env.temp_directory).is_empty());
}

#[test]
fn a_digest_pins_the_bytes() {
    let env = create_author_environment();
    let summary = env.heddle_command(PACK).run().assert_success().stdout;
    let digest = summary.split_whitespace().last().unwrap();
    if !is_program_missing("sha256sum") {
        env.program_command("sha256sum").arg("demo.heddle").run().assert_stdout_contains(&[digest]);
    }
    let wrong = "0".repeat(64);
    for command in ["run", "validate", "doctor", "inspect", "init new --from"] {
        let pinned =
            |hex: &str| env.heddle_command(command).args("demo.heddle --sha256").arg(hex).run();
        pinned(&wrong).assert_fails_with(&[digest, &wrong]);
        pinned(&digest[1..]).assert_fails_with(&["--sha256", "64"]);
        pinned(&digest.to_uppercase()).assert_success();
    }
    env.heddle_command("run flow.json --sha256")
        .arg(digest)
        .run()
        .assert_fails_with(&["flow.json", digest]);
}

#[test]
fn a_bundle_may_come_through_a_pipe() {
    let env = create_packed_environment("--mount data");
    let piped = env.heddle_command("run /dev/stdin").stdin(read_bytes(&env, "demo.heddle"));
    assert_eq!(piped.run().parse_final_state()["saw"], "packed");
}
