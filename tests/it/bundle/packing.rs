//! `heddle bundle`: which files are packed, which inputs are rejected, and the output file.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::time::SystemTime;

use super::*;
use crate::model::build_llm_flow;

#[test]
fn a_bundle_runs_without_its_sources() {
    let env = create_packed_environment(r#"--mount data --input {"query":"recorded"}"#);
    let other_machine = TestEnvironment::new();
    other_machine.write_file("copy", read_bytes(&env, "demo.heddle"));
    drop(env);
    assert_eq!(
        other_machine.heddle_command("run copy").run().parse_final_state(),
        json!({"query": "recorded", "saw": "packed"})
    );
    assert!(
        other_machine.list_directory(".") == ["copy"]
            && other_machine.list_directory(&other_machine.temp_directory).is_empty()
    );
}

#[test]
fn entries_come_in_a_fixed_order_and_the_manifest_contains_the_flags() {
    let env = create_author_environment();
    for name in ["tools/lib/z", "tools/lib.txt", "data/b", "data/B2"] {
        env.write_file(name, "");
    }
    fs::create_dir(env.path("data/empty")).unwrap();
    env.write_executable("kit/extra", "#!/bin/sh");
    let tools = json!([{"name": "extra", "path": "extra"}]);
    env.write_json("kit/p.json", &json!({"name": "@my/kit", "version": "2", "tools": tools}));
    env.write_file("input.yaml", "query: hi");
    let flags = "--plugin kit/p.json --mount data:in/put:rw --mount input.yaml --input @input.yaml \
                 --session --interactive --timeout 1.5 --tool-timeout NONE --max-tool-rounds 3";
    env.heddle_command(PACK)
        .args(flags)
        .flag("--requires", json!({"binaries": ["sh"]}))
        .run()
        .assert_success();
    let listed = env.program_command("tar").args("-tzf demo.heddle").run().assert_success().stdout;
    let order = "heddle.json flow/flow.json tools/ tools/lib/ tools/lib/z tools/lib.txt tools/look.sh \
                 plugins/-my-kit/ plugins/-my-kit/extra plugins/-my-kit/p.json \
                 mounts/0/ mounts/0/B2 mounts/0/b mounts/0/empty/ mounts/1";
    assert_eq!(listed.lines().collect::<Vec<_>>().join(" "), order);
    let manifest = json!({
        "format": 1, "name": "demo", "flow": "flow/flow.json", "tools": "tools",
        "plugins": ["plugins/-my-kit/p.json"], "pluginConfig": {}, "input": {"query": "hi"},
        "mounts": [{"path": "mounts/0", "dest": "in/put", "mode": "rw"},
                   {"path": "mounts/1", "dest": "input.yaml", "mode": "ro"}],
        "session": true, "interactive": true, "timeout": 1.5, "toolTimeout": "unlimited",
        "maxToolRounds": 3, "requires": [{"binary": ["sh"]}],
    });
    assert_eq!(inspect_bundle(&env, "demo.heddle")["manifest"], manifest);
}

#[test]
fn equal_files_give_equal_bytes_whatever_their_order_times_and_modes() {
    let mut names: Vec<_> = (0..40).map(|n| format!("data/{}/é{n}", n % 7)).collect();
    let (first, second) = (
        create_author_environment(),
        create_author_environment().env("LC_ALL", "sv_SE.UTF-8").env("TZ", "Asia/Tokyo"),
    );
    names.iter().for_each(|name| drop(first.write_file(name, name)));
    names.reverse();
    for name in &names {
        File::open(second.write_file(name, name))
            .unwrap()
            .set_modified(SystemTime::UNIX_EPOCH)
            .unwrap();
    }
    second.program_command("chmod").args("-R go-rwx .").run().assert_success();
    first.heddle_command(PACK).args("--mount data").run().assert_success();
    second
        .heddle_command("bundle ./flow.json --tools-dir tools/ --mount")
        .arg(second.path("data"))
        .run()
        .assert_success();
    assert!(read_bytes(&first, "demo.heddle") == read_bytes(&second, "demo.heddle"));
}

#[test]
fn the_default_output_is_a_plain_name_in_this_directory() {
    let env = create_author_environment();
    for (name, output) in [("../My agent!", "..-My-agent"), ("日本", "flow"), ("..", "flow")] {
        env.write_json("flow.json", &build_demo_flow([]).with(json!({"name": name})));
        env.heddle_command(PACK)
            .run()
            .assert_success()
            .assert_stdout_contains(&[&format!("into {output}.heddle")]);
        fs::remove_file(env.path(format!("{output}.heddle"))).unwrap();
    }
}

#[test]
fn what_would_not_run_does_not_pack() {
    let env = create_author_environment();
    env.write_file("data/a", "");
    assert_pack_fails(&env, "--mount absent", &["absent"]);
    assert_pack_fails(&env, "--mount data:../up", &["../up"]);
    assert_pack_fails(&env, "--mount data:.heddle/bin", &[".heddle"]);
    assert_pack_fails(&env, "--mount data:a --mount data:a/b", &["overlaps"]);
    assert_pack_fails(&env, "--max-tool-rounds 0", &["--max-tool-rounds"]);
    assert_pack_fails(&env, "--input [1]", &["--input", "object"]);
    assert_pack_fails(&env, r#"--requires [{"bin":"x"}]"#, &["requires[0]", "bin"]);
    assert_pack_fails(&env, "--plugin-config Nobody={}", &["Nobody"]);
    assert_pack_fails(&env, "--max-unpack-bytes 100", &["100", "--max-unpack-bytes"]);
    assert_pack_fails(&env, "--tools-dir data", &["look"]);
    env.write_file("data/back\\slash", "");
    assert_pack_fails(&env, "--mount data", &["data/back\\slash", "backslash"]);
    env.heddle_command("bundle flow.json").run().assert_fails_with(&["look", "--tools-dir"]);
    env.heddle_command(PACK).run().assert_success();
    env.heddle_command("bundle demo.heddle")
        .run()
        .assert_fails_with(&["demo.heddle", "already a bundle"]);
}

#[test]
fn a_script_with_crlf_or_a_byte_order_mark_does_not_pack() {
    let env = create_author_environment();
    for (script, message) in [
        ("#!/bin/sh\r\ncat\r\n", "CRLF"),
        ("\u{feff}#!/bin/sh\r\ncat\r\n", "CRLF"),
        ("\u{feff}#!/usr/bin/env python3\n", "byte order mark"),
    ] {
        env.write_executable("tools/look.sh", script);
        assert_pack_fails(&env, "", &["tools/look.sh", message]);
    }
}

#[test]
fn a_pipe_and_a_partial_output_are_skipped() {
    let env = create_author_environment();
    env.program_command("mkfifo").arg("tools/pipe").run().assert_success();
    env.write_file("tools/.heddle-part-0123456789abcdef", "");
    env.heddle_command(PACK).run().assert_success();
    assert_eq!(
        list_packed_files(&env, "demo.heddle"),
        ["flow/flow.json", "heddle.json", "tools/look.sh"]
    );
}

#[test]
fn caches_and_dotenv_files_are_omitted_from_tools_but_not_from_mounts() {
    let env = create_author_environment();
    let omitted_paths =
        ["tools/.env.local", "tools/lib/__pycache__", "tools/.git", "tools/.DS_Store"];
    for name in omitted_paths {
        env.write_file(format!("{name}/x"), "");
    }
    env.write_file("data/.git/HEAD", "");
    env.heddle_command(PACK)
        .args("--mount data")
        .run()
        .assert_success()
        .assert_stderr_contains(&omitted_paths)
        .assert_stderr_contains(&["data/.git is packed"]);
    let expected = ["flow/flow.json", "heddle.json", "mounts/0/.git/HEAD", "tools/look.sh"];
    assert_eq!(list_packed_files(&env, "demo.heddle"), expected);
}

#[test]
fn a_plugin_cannot_depend_on_omitted_files() {
    let env = create_author_environment();
    env.write_executable("kit/.env-setup", "#!/bin/sh");
    env.write_plugin_manifest("kit", json!({"command": ["./.env-setup"]}));
    assert_pack_fails(&env, "--plugin kit/plugin.json", &[".env-setup"]);
    env.write_plugin_manifest("kit", json!({"command": ["../tools/look.sh"]}));
    assert_pack_fails(&env, "--plugin kit/plugin.json", &["../tools/look.sh"]);
}

#[test]
fn names_that_differ_only_in_case_get_a_warning() {
    let env = create_author_environment();
    for name in ["data/Readme", "data/readme"] {
        env.write_file(name, name);
    }
    let output = env.heddle_command(PACK).args("--mount data").run().assert_success();
    assert_eq!(
        output.stderr.contains("data/readme differs"),
        env.list_directory("data").len() == 2
    );
}

#[test]
fn a_literal_key_is_rejected_without_its_value_and_a_variable_stays_a_reference() {
    let env = create_author_environment().env("MY_KEY", "sk-from-the-environment");
    env.write_json(
        "flow.json",
        &build_llm_flow(build_llm_config().with(json!({"api_key": "sk-written-out"}))),
    );
    assert_pack_fails(&env, "", &["api_key"]).assert_output_excludes(&["sk-written-out"]);
    env.write_json(
        "flow.json",
        &build_llm_flow(build_llm_config().with(json!({"api_key": "$MY_KEY"}))),
    );
    env.heddle_command(PACK).run().assert_success();
    env.program_command("tar")
        .args("-xzOf demo.heddle")
        .run()
        .assert_stdout_contains(&["$MY_KEY"])
        .assert_output_excludes(&["sk-from"]);
}

#[test]
fn components_are_merged_into_the_spec() {
    let env = create_author_environment();
    let tool = json!({"tool": {"$component_ref": "elsewhere"}});
    env.write_json("flow.json", &build_demo_flow([build_node("ToolNode", "step").with(tool)]));
    let table = json!({"elsewhere": build_server_tool("look", &[], &[])});
    env.write_json("parts.json", &json!({"$referenced_components": table}));
    assert_pack_fails(&env, "", &["elsewhere"]);
    env.heddle_command(PACK).args("--components parts.json").run().assert_success();
    assert_eq!(env.heddle_command("run demo.heddle").run().parse_final_state()["saw"], "");
}

#[test]
fn the_output_is_never_packed_into_itself() {
    let env = create_author_environment();
    env.write_file("data/a", "");
    symlink("data", env.path("alias")).unwrap();
    let pack = |output| {
        env.heddle_command(PACK).args("--mount data -o").arg(output).run().assert_success()
    };
    pack("data/out.heddle");
    let first = read_bytes(&env, "data/out.heddle");
    pack("alias/../data/out.heddle");
    assert!(
        read_bytes(&env, "data/out.heddle") == first
            && env.list_directory("data") == ["a", "out.heddle"]
    );
}

#[test]
fn the_output_replaces_no_source_and_nothing_but_a_file() {
    let env = create_author_environment();
    env.write_file("notes", "kept");
    symlink("notes", env.path("link")).unwrap();
    assert_pack_fails(&env, "-o ./flow.json", &["would replace flow.json"]);
    assert_pack_fails(&env, "--mount notes -o notes", &["would replace notes"]);
    assert_pack_fails(&env, "-o tools/look.sh", &["look"]);
    for output in ["tools", "link", "new/", "absent/out.heddle"] {
        assert_pack_fails(&env, &format!("-o {output}"), &[output]);
    }
    // The spec chooses this name, and the user has not seen it.
    env.write_json("flow.json", &build_demo_flow([]).with(json!({"name": "notes"})));
    assert_pack_fails(&env, "--standalone", &["notes", "-o"]);
    assert_eq!(env.read_file("notes"), "kept");
}

#[test]
fn an_interrupted_pack_leaves_the_earlier_output_and_no_temporary_file() {
    let env = create_packed_environment("");
    // Sparse, and much too large to be packed before the signal comes.
    File::create(env.path("data/zeros")).unwrap().set_len(7 << 30).unwrap();
    let (names, earlier) = (env.list_directory("."), read_bytes(&env, "demo.heddle"));
    for (signal, status) in [("INT", 130), ("TERM", 143), ("HUP", 129)] {
        let mut running =
            env.heddle_command(PACK).args("--mount data --max-unpack-bytes 9999999999").start();
        wait_until(|| env.list_directory(".") != names, || "the unfinished output".into());
        running.send_signal(signal).wait_for_exit().assert_exit_code(status);
        assert!(env.list_directory(".") == names && read_bytes(&env, "demo.heddle") == earlier);
    }
}

#[test]
fn a_failure_to_write_leaves_the_earlier_output_and_no_temporary_file() {
    let env = create_packed_environment("");
    let mut random = SeededRandom(1);
    env.write_file(
        "data/noise",
        (0..200_000).map(|_| random.next_below(256) as u8).collect::<Vec<_>>(),
    );
    let (names, earlier) = (env.list_directory("."), read_bytes(&env, "demo.heddle"));
    let limited = format!("trap '' XFSZ; ulimit -f 8; exec \"$0\" {PACK} --mount data");
    let command = env.program_command("sh").flag("-c", limited).arg(HEDDLE);
    command.run().assert_fails_with(&["cannot write demo.heddle"]);
    assert!(env.list_directory(".") == names && read_bytes(&env, "demo.heddle") == earlier);
}

#[test]
fn no_output_replaces_a_file_in_an_input_directory() {
    let env = create_author_environment();
    env.write_file("data/sales.csv", "a,b");
    env.write_file("data/old.gz", crate::support::tar::gzip_stored(b"text"));
    env.write_file("input.json", "{}");
    env.write_json(
        "bundle.json",
        &json!({"flow": "flow.json", "toolsDir": "tools", "mounts": ["data"]}),
    );
    let flags = "--tools-dir tools --mount data --input @input.json";
    for path in ["data/sales.csv", "data/old.gz", "tools/look.sh", "flow.json", "input.json"] {
        let original = read_bytes(&env, path);
        for command in [
            format!("bundle flow.json {flags} -o"),
            format!("run flow.json {flags} --record"),
            "run . --input @input.json --record".into(),
        ] {
            env.heddle_command(&command)
                .arg(path)
                .run()
                .assert_fails_with(&["would replace", path]);
        }
        assert!(read_bytes(&env, path) == original);
    }
    env.heddle_command(PACK).run().assert_success();
    env.heddle_command("run demo.heddle --record demo.heddle")
        .run()
        .assert_fails_with(&["would replace"]);
    std::fs::hard_link(env.path("data/sales.csv"), env.path("hard-link")).unwrap();
    env.heddle_command("run flow.json --record hard-link")
        .args(flags)
        .run()
        .assert_fails_with(&["would replace hard-link"]);
    env.write_tool("look", "echo {}");
    env.write_file("data/calls.jsonl", r#"{"path":[],"nodeName":"ask"}"#);
    env.heddle_command("run flow.json --record data/calls.jsonl")
        .args(flags)
        .run()
        .assert_success();
}

#[test]
fn exclude_and_include_select_the_packed_files() {
    let env = create_author_environment();
    for name in ["a.log", "keep.log", "raw/x", "deep/raw/y", "b"] {
        env.write_file(format!("data/{name}"), "");
    }
    env.write_file("tools/tests/t", "");
    env.write_file("tools/.env", "");
    env.write_json(
        "bundle.json",
        &json!({"flow": "flow.json", "toolsDir": "tools", "mounts": ["data"],
        "exclude": ["*.log", "/data/raw", "tests/"], "include": ["data/keep.log", "tools/.env"]}),
    );
    let command = env.heddle_command("bundle").arg(&env.work_directory).args("--exclude b -o");
    command.arg(env.path("demo.heddle")).current_dir(&env.home).run().assert_success();
    let expected =
        "flow/flow.json heddle.json mounts/0/deep/raw/y mounts/0/keep.log tools/.env tools/look.sh";
    assert_eq!(list_packed_files(&env, "demo.heddle").join(" "), expected);
    env.write_tool("look", r#"echo "{\"saw\": \"$(echo data/*)\"}""#);
    assert_eq!(
        env.heddle_command("run . --exclude b").run().parse_final_state()["saw"],
        "data/deep data/keep.log"
    );
    assert_pack_fails(&env, "--include absent", &["--include", "absent"]);
    assert_pack_fails(&env, "--include data/b", &["data/b", "not in a packed directory"]);
}

#[test]
fn many_omitted_paths_and_files_are_summarized() {
    let env = create_author_environment();
    for index in 0..200 {
        env.write_file(format!("tools/lib/package{index}/__pycache__/a.pyc"), "");
        env.write_file(format!("tools/lib/package{index}/a.py"), "pass");
    }
    let output =
        env.heddle_command(PACK).run().assert_stderr_contains(&["__pycache__ and 199 more"]);
    assert_eq!(output.stderr.lines().count(), 1);
    assert_eq!(env.heddle_command(PACK).arg("--verbose").run().stderr.lines().count(), 200);
    let summary = env.heddle_command("inspect demo.heddle").run();
    summary
        .assert_stdout_contains(&["800  tools/lib/ (200 files)", "tools/look.sh"])
        .assert_output_excludes(&["a.py"]);
    env.heddle_command("inspect demo.heddle --verbose")
        .run()
        .assert_stdout_contains(&["package199/a.py"]);
    assert_eq!(list_packed_files(&env, "demo.heddle").len(), 203);
}

#[test]
fn a_bundle_that_would_look_like_a_bomb_packs_only_with_a_limit_or_as_a_standalone() {
    let env = create_author_environment();
    File::create(env.path("zeros")).unwrap().set_len(257 << 20).unwrap();
    assert_pack_fails(&env, "--mount zeros", &["would not open", "--max-unpack-bytes"]);
    let notices = ["--max-unpack-bytes", "TypeScript heddle", "256 MiB"];
    env.heddle_command(PACK)
        .args("--mount zeros --standalone")
        .run()
        .assert_success()
        .assert_stderr_contains(&notices);
    env.program_command(env.path("demo")).run().assert_success();
    env.heddle_command("validate demo").run().assert_fails_with(&["268435456"]);
    env.heddle_command("validate demo --max-unpack-bytes 258M").run().assert_success();
}
