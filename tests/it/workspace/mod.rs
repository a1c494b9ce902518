//! Workspace directories, and helpers for the tests of mounts and write-back.

mod mounts;
mod random_operations;
mod write_back;

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use crate::support::*;

/// Writes a flow whose nodes `n0`, `n1` and so on run `scripts`, and returns the command that runs
/// it. Each script's output becomes one line under its node's name. `$HERE` is the test's directory.
pub fn script_flow_command(environment: &TestEnvironment, scripts: &[&str]) -> TestCommand {
    let build_node = |(index, script)| {
        let (name, directory) = (format!("n{index}"), environment.work_directory.display());
        let body = format!("HERE='{directory}'; output=$(\n{script}\n)");
        let report = format!("printf '{{\"{name}\": \"%s\"}}' \"$(echo $output)\"");
        environment.write_tool(&name, &format!("{body}\n{report}"));
        build_tool_node(&name)
    };
    let nodes: Vec<_> = scripts.iter().enumerate().map(build_node).collect();
    environment.flow_command(&build_demo_flow(nodes))
}

/// Creates a tree that is large enough to be reused from node to node.
fn write_large_tree(environment: &TestEnvironment, root: &str) {
    for index in 0..40 {
        environment.write_file(format!("{root}/d{}/f{index}", index % 4), "old");
    }
    environment.write_file(format!("{root}/top"), "old");
}

/// Returns a command for `program` that file permissions apply to, even if the test runs as root.
fn unprivileged_command(environment: &TestEnvironment, program: &str) -> TestCommand {
    if environment.work_directory.metadata().unwrap().uid() != 0 {
        return environment.program_command(program);
    }
    let command = environment.program_command("setpriv");
    command.args("--bounding-set=-dac_override,-dac_read_search,-fowner").arg(program)
}

/// Runs the flow of [`script_flow_command`] with `flags`, subject to file permissions.
fn run_unprivileged(environment: &TestEnvironment, scripts: &[&str], flags: &str) -> CommandOutput {
    _ = script_flow_command(environment, scripts);
    unprivileged_command(environment, HEDDLE)
        .args("run flow.json --tools-dir tools")
        .args(flags)
        .run()
}

/// Runs `script` in the test's directory, and returns its stdout.
#[track_caller]
fn run_shell(environment: &TestEnvironment, script: &str) -> String {
    environment.program_command("sh").arg("-ec").arg(script).run().assert_success().stdout
}

/// Returns the only directory in `TMPDIR`, after asserting that stderr names it.
#[track_caller]
fn assert_saved_directory(environment: &TestEnvironment, output: CommandOutput) -> PathBuf {
    let names = environment.list_directory(&environment.temp_directory);
    let [name] = &names[..] else { panic!("TMPDIR has {names:?}\n{output}") };
    output.assert_stderr_contains(&[name]);
    environment.temp_directory.join(name)
}

#[track_caller]
fn assert_no_temporary_files(environment: &TestEnvironment) {
    assert_eq!(environment.list_directory(&environment.temp_directory), [""; 0]);
}

#[test]
fn each_node_gets_a_new_private_directory_that_is_removed_afterwards() {
    let environment = TestEnvironment::new();
    let scripts = [
        "pwd -P | tee $HERE/first; mkdir -p a/b; ln -s $HERE link; chmod 0 a/b a .",
        "ls -A; ls -ld . | cut -c1-10; test -e $(cat $HERE/first) || echo gone",
        "echo $HEDDLE_WORKSPACE ${PATH##*:}",
    ];
    let state = script_flow_command(&environment, &scripts).run().parse_final_state();
    let temp_directory = environment.temp_directory.to_str().unwrap();
    assert!(state["n0"].as_str().unwrap().starts_with(temp_directory));
    assert_eq!(state["n1"], ".heddle drwx------ gone");
    let (workspace, bin_directory) = state["n2"].as_str().unwrap().split_once(' ').unwrap();
    assert_eq!(bin_directory, format!("{workspace}/.heddle/bin"));
    assert_no_temporary_files(&environment);
    assert!(environment.exists("first"));
}

#[test]
fn the_bin_directory_has_every_tool_that_needs_no_confirmation() {
    let environment = TestEnvironment::new();
    environment.write_tool("unlisted", "echo peer");
    environment.write_tool("risky", "echo '{}'");
    environment.write_tool("t", r#"echo "{\"bin\": \"$(echo $(ls .heddle/bin) $(unlisted))\"}""#);
    let tool = build_server_tool("risky", &[], &[]).with(json!({"requires_confirmation": true}));
    let flow = build_demo_flow([
        build_tool_node("risky").with(json!({"tool": tool})),
        build_tool_node("t"),
    ]);
    for (flags, expected) in [("", "t unlisted peer"), ("--no-mount-tools", "")] {
        let output = environment.flow_command(&flow).args("--approve risky").args(flags).run();
        assert_eq!(output.parse_final_state()["bin"], expected);
    }
}

#[test]
fn persistent_workspaces_get_safe_and_unique_names() {
    let environment = TestEnvironment::new();
    environment.write_tool("t", ": >created");
    environment.write_file("out/a-b/earlier", "");
    let build_node = |(id, name)| build_tool_node("t").with(json!({"id": id, "name": name}));
    let flow =
        build_demo_flow([("one", "a / b!"), ("two", ".."), ("three", "a b")].map(build_node));
    environment.flow_command(&flow).args("--workspace out --mount .:all").run().assert_success();
    assert_eq!(environment.list_directory("out"), ["a-b", "a-b-2", "a-b-3", "session"]);
    assert_eq!(environment.list_directory("out/a-b-2"), [".heddle", "all", "created"]);
    assert_eq!(environment.list_directory("out/a-b-3/all"), ["flow.json", "tools"]);
}

#[test]
fn a_later_run_removes_the_directories_of_killed_runs_only() {
    let environment = TestEnvironment::new();
    environment.write_file("data/a", "old");
    environment.write_tool("t", "printf new >data/a; exit 1");
    let output = crate::tools::single_tool_command(&environment).args("--mount data:rw").run();
    let saved_directory = assert_saved_directory(&environment, output);
    let script = ": >$HERE/started; while [ -e $HERE/started ]; do sleep 0.01; done";
    let mut running = script_flow_command(&environment, &[script]).args("--mount data").start();
    wait_until(|| environment.exists("started"), || "the tool to start".into());
    let live_names = environment.list_directory(&environment.temp_directory);
    let run_other_flow = || {
        environment.flow_command(&build_demo_flow([])).run().assert_success();
        environment.list_directory(&environment.temp_directory)
    };
    assert!(live_names.len() > 1 && run_other_flow() == live_names);
    running.send_signal("KILL").wait_for_exit();
    wait_until(|| run_other_flow().len() == 1, || "the stale directories to be removed".into());
    assert_eq!(environment.read_file(saved_directory.join("data/a")), "new");
}
