//! Calls in quick succession, for which `native` builds each sandbox during the previous call.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use crate::support::sandbox::{for_each_backend, has_backend};
use crate::support::*;
use crate::workspace::script_flow_command;

const CALL_COUNT: usize = 8;

#[test]
fn consecutive_calls_share_no_temporary_files_or_privileges() {
    let script = "ls -A $HOME; test -e $TMPDIR/mine && echo shared; : >$HOME/mine >$TMPDIR/mine
        grep -E '^(CapEff|NoNewPrivs|Seccomp):' /proc/self/status";
    for_each_backend(|env, safe| {
        let run = script_flow_command(env, &[script; CALL_COUNT]).args(safe);
        let state = run.run().parse_final_state();
        for index in 0..CALL_COUNT {
            assert_eq!(
                state[format!("n{index}")],
                "CapEff: 0000000000000000 NoNewPrivs: 1 Seccomp: 2"
            );
        }
    });
}

#[test]
fn reaper_exposes_nothing_of_heddle() {
    if !has_backend("native") {
        return;
    }
    let script = "cat /proc/1/cmdline /proc/1/task/1/cmdline
        for name in environ mem maps auxv fd/0 exe task/1/environ task/1/mem; do
            (: </proc/1/$name) 2>/dev/null && echo $name
        done";
    for flags in ["--safe --sandbox native", "--safe --sandbox native --deny-net"] {
        let env = TestEnvironment::new();
        let run = script_flow_command(&env, &[script; CALL_COUNT]).args(flags);
        let state = run.run().parse_final_state();
        (0..CALL_COUNT).for_each(|index| assert_eq!(state[format!("n{index}")], "reaper reaper"));
    }
}

/// Runs `script` in each call, as root, with the directory `etc` as /etc. During each call,
/// `host_script` runs unconfined with the index of the next call in `$index`. Returns the outputs.
fn run_with_host_changes(env: &TestEnvironment, script: &str, host_script: &str) -> Vec<Value> {
    let script = format!("{script}; echo >$HERE/fifos/request; read _ <$HERE/fifos/reply");
    _ = script_flow_command(env, &[script.as_str(); CALL_COUNT]);
    let driver = format!(
        "set -e; mkdir -p fifos etc; mkfifo fifos/request fifos/reply; mount --bind etc /etc
        \"$0\" run flow.json --tools-dir tools --safe --sandbox native --allow-write fifos \
            --allow-read $PWD/../granted &
        for index in $(seq {CALL_COUNT}); do
            read _ <fifos/request; {host_script}; echo >fifos/reply
        done; wait $!"
    );
    let run = env.program_command("unshare").args("-rm sh -c").arg(driver).arg(HEDDLE);
    let state = run.run().parse_final_state();
    (0..CALL_COUNT).map(|index| state[format!("n{index}")].clone()).collect()
}

#[test]
fn next_call_sees_a_replaced_grant_and_a_new_mount() {
    if !has_backend("native") {
        return;
    }
    for (path, host_script) in [
        ("../granted", "echo $index >../new; mv ../new ../granted"),
        ("../granted/a/b", "mount -t tmpfs tmpfs ../granted/a; echo $index >../granted/a/b"),
    ] {
        let env = TestEnvironment::new();
        env.write_file(path, "0");
        let outputs = run_with_host_changes(&env, &format!("cat $HERE/{path}"), host_script);
        assert_eq!(outputs, Vec::from_iter((0..CALL_COUNT).map(|index| index.to_string())));
    }
}

#[test]
fn replaced_private_file_is_denied_to_the_next_call() {
    if !has_backend("native") {
        return;
    }
    let env = TestEnvironment::new();
    env.write_file("../granted", "");
    let key_path = env.write_file("etc/app/key", "secret");
    fs::set_permissions(key_path, Permissions::from_mode(0o600)).unwrap();
    let script = "chmod 644 /etc/app/key; cat /etc/app/key || echo denied";
    let host_script = "cp -p etc/app/key etc/app/new; mv etc/app/new etc/app/key";
    assert_eq!(run_with_host_changes(&env, script, host_script), ["denied"; CALL_COUNT]);
}
