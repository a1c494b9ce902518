//! The processes that remain after heddle exits or is killed. A file lock shows whether one runs.

use std::fs::File;
use std::path::Path;

use crate::support::sandbox::for_each_backend;
use crate::support::*;

/// Returns a script that starts two descendants, which hold `lock_path` while `release_path` is
/// missing: one in the caller's process group, and an orphan in a new session with no environment.
fn build_descendants_script(lock_path: &Path, release_path: &Path) -> String {
    let wait = format!(
        "sh -c 'while [ -e {} -a ! -e {} ]; do sleep 0.05; done'",
        lock_path.display(),
        release_path.display()
    );
    format!(
        "exec 9<{}; flock 9; ({wait} &) >/dev/null 2>&1; (setsid env -i {wait} &) >/dev/null 2>&1",
        lock_path.display()
    )
}

fn is_locked(path: &Path) -> bool {
    File::open(path).unwrap().try_lock_shared().is_err()
}

/// Kills heddle once `script` has run in a child, and asserts that all descendants die.
fn assert_sigkill_kills_descendants(
    env: &TestEnvironment,
    create_command: impl Fn(&str) -> TestCommand,
) {
    let (lock_path, started_path) = (env.write_file("shared/lock", ""), env.path("shared/started"));
    let script = build_descendants_script(&lock_path, &env.path("never"));
    let mut heddle =
        create_command(&format!("{script}; : >{}; sleep 30", started_path.display())).start();
    wait_until(|| started_path.exists(), || "the child to start".into());
    assert!(is_locked(&lock_path));
    heddle.send_signal("KILL").wait_for_exit();
    wait_until(|| !is_locked(&lock_path), || "all descendants to die".into());
}

fn create_tool_command(env: &TestEnvironment, script: &str) -> TestCommand {
    env.write_tool("step", script);
    env.flow_command(&build_demo_flow([build_tool_node("step")]))
}

#[test]
fn sigkill_kills_a_tool_and_its_detached_descendants() {
    let env = TestEnvironment::new();
    assert_sigkill_kills_descendants(&env, |script| create_tool_command(&env, script));
    for_each_backend(|env, safe| {
        assert_sigkill_kills_descendants(env, |script| {
            create_tool_command(env, script).args(safe).args("--allow-write shared")
        });
    });
}

#[test]
fn sigkill_kills_a_plugin() {
    let env = TestEnvironment::new();
    assert_sigkill_kills_descendants(&env, |script| {
        let components = [plugin::declare_component("Probe", "node")];
        env.write_plugin_manifest(
            "acme",
            json!({"command": ["/bin/sh", "-c", script], "components": components}),
        );
        env.acme_flow_command(&plugin::build_probe_flow())
    });
}

#[test]
fn sigkill_kills_an_mcp_server() {
    let env = TestEnvironment::new();
    assert_sigkill_kills_descendants(&env, |script| {
        let mut transport = build_component("StdioTransport", "server");
        (transport["command"], transport["args"]) = (json!("/bin/sh"), json!(["-c", script]));
        let mut node = build_tool_node("step");
        (node["tool"]["component_type"], node["tool"]["client_transport"]) =
            (json!("MCPTool"), transport);
        env.flow_command(&build_demo_flow([node])).arg("--start-servers")
    });
}

#[test]
fn background_children_of_an_unconfined_tool_survive_a_normal_exit() {
    let env = TestEnvironment::new();
    let (lock_path, release_path) = (env.write_file("lock", ""), env.path("release"));
    create_tool_command(&env, &build_descendants_script(&lock_path, &release_path))
        .run()
        .assert_success();
    // A second run takes long enough for a watchdog of the first to have acted.
    create_tool_command(&env, ":").run().assert_success();
    assert!(is_locked(&lock_path));
    env.write_file(&release_path, "");
    wait_until(|| !is_locked(&lock_path), || "the children to exit".into());
}
