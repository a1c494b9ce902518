//! The cache of unpacked bundles.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use super::*;
use crate::support::sandbox::for_each_backend;

/// Prints the tool's directory and `lib/text`, after running the input `query` as a command there.
const TOOL: &str = r#"cd "${0%/*}"; query=$(sed 's/.*"query":"\([^"]*\)".*/\1/;t;d'); text=$(cat lib/*.txt)
eval "$query" >&2; echo "{\"directory\": \"$PWD\", \"text\": \"$text\"}""#;

/// Packs `output`, a bundle that is large enough to be cached.
fn pack_large_bundle(env: &TestEnvironment, output: &str, text: &str) {
    let mut random = SeededRandom(1);
    env.write_json("flow.json", &build_demo_flow([build_tool_node("look")]));
    env.write_tool("look", TOOL);
    env.write_file(
        "tools/lib/data",
        (0..600_000).map(|_| random.next_below(256) as u8).collect::<Vec<_>>(),
    );
    env.write_file("tools/lib/a.txt", text);
    env.heddle_command(PACK).flag("-o", output).run().assert_success();
}

fn create_environment() -> TestEnvironment {
    let env = TestEnvironment::new();
    pack_large_bundle(&env, "demo.heddle", "original");
    env
}

/// Asserts that `command` read the packed text, and returns the directory that the tool ran from.
#[track_caller]
fn assert_original_text(command: TestCommand) -> PathBuf {
    let state = command.run().parse_final_state();
    assert_eq!(state["text"], "original");
    state["directory"].as_str().unwrap().into()
}

fn list_cached_items(env: &TestEnvironment) -> Vec<Value> {
    let mut items = env.heddle_command("cache ls --json").run().assert_success().parse_stdout();
    std::mem::take(items.as_array_mut().unwrap())
}

#[test]
fn only_run_fills_the_cache_and_clean_empties_it() {
    let env = create_environment();
    for command in [
        "validate demo.heddle",
        "doctor demo.heddle",
        "inspect demo.heddle",
        "cache ls",
        "cache clean",
    ] {
        env.heddle_command(command).run().assert_success();
    }
    assert!(
        assert_original_text(env.heddle_command("run demo.heddle --no-cache"))
            .starts_with(&env.temp_directory)
    );
    assert!(env.list_directory(&env.home).is_empty());

    let directory = assert_original_text(env.heddle_command("run demo.heddle"));
    assert!(directory.starts_with(env.home.join(".cache/heddle")));
    fs::copy(env.path("demo.heddle"), env.path("copy.heddle")).unwrap();
    assert_eq!(assert_original_text(env.heddle_command("run copy.heddle")), directory);
    let digest = inspect_bundle(&env, "demo.heddle")["sha256"].take();
    env.heddle_command("cache ls")
        .run()
        .assert_stdout_contains(&[digest.as_str().unwrap(), "demo"]);
    env.heddle_command("cache clean").run().assert_stdout_contains(&["Removed 1 item"]);
    assert!(list_cached_items(&env).is_empty() && !directory.exists());
}

#[test]
#[cfg(target_os = "linux")]
fn a_second_run_does_not_read_the_bundle() {
    let env = create_environment();
    let measure_read_bytes = || {
        let command = env
            .heddle_command("run demo.heddle")
            .input(json!({"query": "cat /proc/$PPID/io >$HOME/io"}));
        assert_original_text(command);
        let counters = env.read_file(env.home.join("io"));
        counters.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap()
    };
    assert!(measure_read_bytes() > 1_200_000);
    let is_tmpfs = heddle::sys::file::is_on_memory_file_system(&env.home);
    assert!(measure_read_bytes() < if is_tmpfs { 800_000 } else { 200_000 });
}

#[test]
fn an_entry_that_a_tool_modified_is_rebuilt() {
    let env = create_environment();
    for command in [
        "cp -p lib/a.txt $HOME; printf modified >lib/a.txt; touch -r $HOME/a.txt lib/a.txt",
        "echo more >lib/b.txt",
        "rm lib/a.txt",
        "mv lib other",
        "chmod 0 lib",
        "chmod -x look.sh",
        "mkdir __pycache__; touch __pycache__/other.txt",
        "echo x >../heddle.json",
    ] {
        let modified = assert_original_text(
            env.heddle_command("run demo.heddle").input(json!({"query": command})),
        );
        assert_ne!(
            assert_original_text(env.heddle_command("run demo.heddle")),
            modified,
            "{command}"
        );
        assert_eq!(list_cached_items(&env).len(), 1);
    }
}

#[test]
fn limits_digests_and_signatures_apply_to_a_cached_bundle() {
    let env = create_environment();
    let digest = inspect_bundle(&env, "demo.heddle")["sha256"].take();
    let pinned_run =
        || env.heddle_command("run demo.heddle").flag("--sha256", digest.as_str().unwrap());
    assert_original_text(pinned_run());
    env.heddle_command("run demo.heddle --max-unpack-bytes 100K")
        .run()
        .assert_fails_with(&["102400"]);
    let has_keygen = !is_program_missing("ssh-keygen");
    let signed_run = || env.heddle_command("run demo.heddle --signers allowed");
    if has_keygen {
        env.program_command("ssh-keygen")
            .args("-t ed25519 -f key")
            .flag("-N", "")
            .run()
            .assert_success();
        env.heddle_command("sign demo.heddle --key key").run().assert_success();
        for allowed in
            [format!("release {}", env.read_file("key.pub")), String::new()].iter().cycle().take(3)
        {
            env.write_file("allowed", allowed);
            assert_eq!(
                signed_run().run().stderr.contains("signed by release"),
                !allowed.is_empty()
            );
        }
    }

    // The replacement has the same inode, size and modification time.
    let modified_time = env.path("demo.heddle").metadata().unwrap().modified().unwrap();
    pack_large_bundle(&env, "new.heddle", "replaced");
    let file =
        fs::File::open(env.write_file("demo.heddle", read_bytes(&env, "new.heddle"))).unwrap();
    file.set_modified(modified_time).unwrap();
    assert_eq!(env.heddle_command("run demo.heddle").run().parse_final_state()["text"], "replaced");
    pinned_run().run().assert_fails_with(&["SHA-256"]);
    if has_keygen {
        signed_run().run().assert_fails_with(&["signature is not valid"]);
    }
}

#[test]
fn concurrent_first_runs_share_one_entry_and_replace_an_incomplete_one() {
    let env = create_environment();
    let directory = assert_original_text(env.heddle_command("run demo.heddle"));
    // This is the state that SIGKILL leaves while unpacking.
    fs::remove_file(directory.join("../../info.json")).unwrap();
    let runs: Vec<_> = (0..8).map(|_| env.heddle_command("run demo.heddle").start()).collect();
    let states: Vec<_> =
        runs.into_iter().map(|mut run| run.wait_for_exit().parse_final_state()).collect();
    assert!(states.iter().all(|state| *state == states[0]) && states[0]["text"] == "original");
    assert!(!directory.exists());
    assert_eq!(env.list_directory(env.home.join(".cache/heddle/unpacked-v1")).len(), 1);
}

#[test]
fn the_least_recently_used_entry_that_is_not_in_use_is_evicted() {
    let env = TestEnvironment::new().env("HEDDLE_CACHE_MAX_BYTES", "2M");
    let names = ["busy", "a", "b", "c"];
    names.iter().for_each(|name| pack_large_bundle(&env, &format!("{name}.heddle"), name));
    let query =
        "touch $HOME/started; until [ -e $HOME/done ]; do sleep 0.05; done; cat lib/a.txt || exit";
    let mut busy_run = env.heddle_command("run busy.heddle").input(json!({"query": query})).start();
    wait_until(|| env.exists(env.home.join("started")), || "the tool".into());
    for name in ["a", "b", "a", "c"] {
        env.heddle_command(&format!("run {name}.heddle")).run().assert_success();
    }
    let cached_digests: Vec<_> =
        list_cached_items(&env).iter().map(|item| item["sha256"].clone()).collect();
    let expected = ["c", "a", "busy"]
        .map(|name| inspect_bundle(&env, &format!("{name}.heddle"))["sha256"].take());
    assert_eq!(cached_digests, expected);
    env.heddle_command("cache clean").run().assert_stderr_contains(&["Kept 1 item in use"]);
    env.write_file(env.home.join("done"), "");
    busy_run.wait_for_exit().assert_success();
}

#[test]
fn a_run_works_without_a_usable_cache() {
    let env = create_environment();
    let run = || env.heddle_command("run demo.heddle");
    env.write_file("shared/other", "");
    fs::set_permissions(env.path("shared"), fs::Permissions::from_mode(0o777)).unwrap();
    for command in [
        run().env_remove("HOME"),
        run().env("HOME", env.path("absent")),
        run().env("HEDDLE_CACHE_DIR", env.path("flow.json/cache")),
        run().env("HEDDLE_CACHE_DIR", env.path("shared")),
    ] {
        assert!(assert_original_text(command).starts_with(&env.temp_directory));
    }
    assert!(!env.exists("absent") && env.list_directory("shared") == ["other"]);
    run()
        .env("HEDDLE_CACHE_MAX_BYTES", "much")
        .run()
        .assert_fails_with(&["HEDDLE_CACHE_MAX_BYTES"]);
}

#[test]
fn python_bytecode_is_kept_and_a_confined_tool_cannot_supply_it() {
    for_each_backend(|env, safe_flags| {
        pack_large_bundle(env, "demo.heddle", "original");
        fs::remove_file(env.path("tools/look.sh")).unwrap();
        env.write_file("tools/lib/module.py", "");
        let script = "#!/usr/bin/python3\nimport json, os, sys\nsys.path.insert(0, os.path.dirname(__file__) + '/lib')\n\
            compiled = []\nsys.addaudithook(lambda event, args: event == 'compile' and compiled.append(args[1]))\n\
            import module\nprint(json.dumps({'compiled': len(compiled), 'file': module.__file__}))";
        env.write_executable("tools/look.py", script);
        env.heddle_command(PACK).run().assert_success();
        let run = |flags: &str| {
            env.heddle_command("run demo.heddle").args(flags).run().parse_final_state()
        };
        let (first, second) = (run(""), run(""));
        assert!(
            first["compiled"] == 1 && second["compiled"] == 0 && first["file"] == second["file"]
        );
        let confined = run(safe_flags);
        assert!(confined["compiled"] == 0 && confined["file"] != first["file"], "{confined}");
        assert_eq!(run(safe_flags), confined);
    });
}

#[test]
fn a_bundle_that_writes_beside_its_tools_gets_an_entry_for_each_process() {
    let env = create_environment();
    let run = |query: &str| env.heddle_command("run demo.heddle").input(json!({"query": query}));
    assert_original_text(run("touch scratch; rm scratch"));
    let mut busy_run =
        run("touch $HOME/started; until [ -e $HOME/done ]; do sleep 0.05; done").start();
    wait_until(|| env.exists(env.home.join("started")), || "the tool".into());
    let directory = assert_original_text(run("touch $HOME/done"));
    assert_ne!(busy_run.wait_for_exit().parse_final_state()["directory"], json!(directory));
}
