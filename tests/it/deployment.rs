//! The restrictions of servers and containers, each reproduced in new namespaces.
#![cfg(target_os = "linux")]

use crate::support::model::*;
use crate::support::*;

const PID_1_FLAGS: &str = "-r --pid --fork --kill-child --mount-proc";

/// Returns an environment with `x.heddle`, whose tool is `script`, or `None` if the kernel does
/// not permit `unshare` with `flags`.
fn create_environment(flags: &str, script: &str) -> Option<TestEnvironment> {
    let env = TestEnvironment::new();
    if is_program_missing("unshare")
        || env.program_command("unshare").args(flags).arg("true").run().exit_code != 0
    {
        eprintln!("skipped: unshare {flags} is not allowed here");
        return None;
    }
    env.write_tool("work", script);
    env.write_json("flow.json", &build_demo_flow([build_tool_node("work")]));
    let pack = env.heddle_command("bundle flow.json --tools-dir tools -o x.heddle");
    pack.input(json!({"query": "hi"})).run().assert_success();
    Some(env)
}

impl TestEnvironment {
    /// Returns a heddle command that runs in new namespaces, after the shell command `setup`.
    fn unshared_command(&self, flags: &str, setup: &str, arguments: &str) -> TestCommand {
        let script = format!(r#"set -e; {setup}; exec "$0" "$@""#);
        self.program_command("unshare")
            .args(flags)
            .arg("sh")
            .flag("-c", script)
            .arg(HEDDLE)
            .args(arguments)
    }
}

#[test]
fn only_sessions_need_a_home() {
    let Some(env) = create_environment("-rm", "cat") else { return };
    for setup in ["unset HOME", "mount -t tmpfs -o ro none $HOME"] {
        for arguments in ["run", "validate", "doctor", "inspect"] {
            env.unshared_command("-rm", setup, arguments).arg("x.heddle").run().assert_success();
        }
        let session = || env.unshared_command("-rm", setup, "run x.heddle --session a");
        assert_eq!(session().run().assert_fails_with(&["--session-dir"]).stdout, "");
        assert_eq!(session().args("--session-dir kept").run().parse_final_state()["query"], "hi");
    }
}

#[test]
fn the_user_needs_no_account() {
    let flags = "--map-user=54321 --map-group=54321";
    let Some(env) = create_environment(flags, r#"echo "{\"uid\": $(id -u)}""#) else { return };
    let run =
        env.unshared_command(flags, "unset HOME", "run x.heddle --session a --session-dir kept");
    assert_eq!(run.run().parse_final_state()["uid"], 54321);
}

#[test]
fn an_unusable_temporary_directory_is_reported_with_a_hint() {
    let Some(env) = create_environment("-rm", "cat") else { return };
    let run_with_mount_option = |option: &str, arguments: &str| {
        env.unshared_command("-rm", &format!("mount -t tmpfs -o {option} none $TMPDIR"), arguments)
            .run()
    };
    run_with_mount_option("noexec", "run x.heddle").assert_fails_with(&["noexec", "set TMPDIR"]);
    run_with_mount_option("noexec", "run flow.json --tools-dir tools --set query=hi")
        .assert_success();
    run_with_mount_option("ro", "run x.heddle").assert_fails_with(&["Read-only", "set TMPDIR"]);
    run_with_mount_option("ro", "validate x.heddle").assert_success();
}

#[test]
fn pid_1_reaps_orphans_and_forwards_the_exit_status() {
    let script = "orphan=$(sh -c 'sleep 0.1 & echo $!')
        while [ -e /proc/$orphan ]; do sleep 0.01; done; cat";
    let Some(env) = create_environment(PID_1_FLAGS, script) else { return };
    assert_eq!(
        env.unshared_command(PID_1_FLAGS, "test $$ = 1", "run x.heddle").run().parse_final_state()
            ["query"],
        "hi"
    );
    env.unshared_command(PID_1_FLAGS, "true", "run").run().assert_exit_code(2);
}

#[test]
fn a_signal_to_pid_1_ends_the_run_and_cleans_up() {
    let Some(env) = create_environment(PID_1_FLAGS, "kill -TERM 1; sleep 600") else { return };
    env.unshared_command(PID_1_FLAGS, "test $$ = 1", "run x.heddle").run().assert_exit_code(143);
    assert!(env.list_directory(&env.temp_directory).is_empty());
}

#[test]
fn a_root_with_only_heddle_and_a_bundle_reaches_a_model_at_localhost() {
    let Some(env) = create_environment("-r --root=/", "cat") else { return };
    env.write_json("flow.json", &build_demo_flow([build_llm_node("writer", "Say {{query}}")]));
    env.write_executable("root/heddle", std::fs::read(HEDDLE).unwrap());
    env.heddle_command("bundle flow.json -o root/x.heddle").run().assert_success();
    // Unlike the one from `make dist`, this binary may need libraries.
    let ldd_output = env.program_command("ldd").arg(HEDDLE).run().stdout;
    for library in ldd_output.split_whitespace().filter(|word| word.starts_with('/')) {
        env.write_executable(format!("root{library}"), std::fs::read(library).unwrap());
    }
    let model = MockServer::with_replies([Reply::text("hello")]);
    let run =
        env.program_command("unshare").args("-r --root=root /heddle run /x.heddle --set query=hi");
    let run = run.flag("--model-url", model.url.replace("127.0.0.1", "localhost"));
    assert_eq!(
        run.env_remove("TMPDIR").env_remove("HOME").run().parse_final_state()["generated_text"],
        "hello"
    );
}
