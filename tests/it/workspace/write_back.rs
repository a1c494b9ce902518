//! Write-back: what reaches the source of a writable mount, and what is saved instead.

use super::*;
use heddle::base::cancel::CancellationToken;
use heddle::definition::mount::Mount;
use heddle::service::workspace::{WorkspaceFactory, WorkspaceOptions};

use crate::support::model::{MockServer, Reply};
use crate::support::sandbox::{for_each_backend, has_backend};

/// Returns one line for each entry under `root`: its path, then its content or link target.
fn describe_tree(environment: &TestEnvironment, root: impl AsRef<std::path::Path>) -> String {
    let script = "find . -mindepth 1 | LC_ALL=C sort | while read -r path; do \
                  echo ${path#./} $(readlink $path || { test -f $path && cat $path; }); done";
    let command = environment.program_command("sh").arg("-c").arg(script);
    command.current_dir(environment.path(root)).run().stdout.trim().replace('\n', ", ")
}

fn create_source(names: &[&str]) -> TestEnvironment {
    let environment = TestEnvironment::new();
    names.iter().for_each(|name| _ = environment.write_file(format!("data/{name}"), "old"));
    environment
}

fn create_factory(environment: &TestEnvironment, discard_changes: bool) -> WorkspaceFactory {
    let mounts = vec![Mount::parse(&format!("{}:rw", environment.path("data").display())).unwrap()];
    let options = WorkspaceOptions { mounts, discard_changes, ..WorkspaceOptions::default() };
    WorkspaceFactory::new(options, &|_| (), &CancellationToken::default()).unwrap()
}

/// Runs an agent that calls one tool for each of `scripts`, in order, with `data` mounted.
fn run_agent(environment: &TestEnvironment, scripts: &[&str], flags: &str) -> CommandOutput {
    let names: Vec<_> = (0..scripts.len()).map(|index| format!("t{index}")).collect();
    names.iter().zip(scripts).for_each(|(name, script)| _ = environment.write_tool(name, script));
    let calls = names.iter().map(|name| Reply::calls(&[(name, json!({}))]));
    let model = MockServer::with_replies(calls.chain([Reply::text("done")]));
    let tools: Vec<_> = names.iter().map(|name| build_server_tool(name, &[], &[])).collect();
    let agent = build_agent("agent", &tools).with(json!({"llm_config": model.build_llm_config()}));
    let command = environment.flow_command(&build_demo_flow([build_agent_node(agent)]));
    command.args("--mount data:rw").args(flags).run()
}

#[test]
fn the_source_equals_what_the_tools_left() {
    let environment = create_source(&["same", "edited", "removed", "renamed", "mode", "tree/a"]);
    let get_metadata = |name| environment.path("data").join(name).metadata().unwrap();
    let unchanged_metadata = get_metadata("same");
    let script = "cd data; touch -r edited ../time; printf new >edited; touch -r ../time edited; \
                  rm -r removed tree; printf file >tree; mv renamed second; chmod 4750 mode; \
                  mkdir -p a/empty; ln -s /etc/nothing link; mkfifo pipe; touch -d @5 mode";
    let output = script_flow_command(&environment, &[script]).args("--mount data:rw").run();
    output.assert_success().assert_output_excludes(&["warning"]);
    let expected =
        "a, a/empty, edited new, link /etc/nothing, mode old, same old, second old, tree file";
    assert_eq!(describe_tree(&environment, "data"), expected);
    assert_eq!((get_metadata("mode").mode() & 0o7777, get_metadata("mode").mtime()), (0o750, 5));
    assert_eq!(get_metadata("same").ctime_nsec(), unchanged_metadata.ctime_nsec());
}

#[test]
fn only_entries_that_were_copied_in_are_deleted() {
    let environment =
        create_source(&["a/copied", "a/x.log", "b/copied", "c/copied", "c/secret", "build/x"]);
    run_shell(&environment, "chmod 0 data/c/secret");
    let script =
        "rm -r data/*; printf late >$HERE/data/b/late; mkdir data/build; printf new >data/build/x";
    let output = run_unprivileged(
        &environment,
        &[script],
        "--mount data:rw --exclude *.log --exclude build/",
    );
    run_shell(&environment, "chmod 600 data/c/secret");
    let expected = "a, a/x.log old, b, b/late late, build, build/x old, c, c/secret old";
    assert_eq!(describe_tree(&environment, "data"), expected);
    let output = output.assert_success().assert_stderr_contains(&["data/build", "excluded"]);
    assert_eq!(
        environment.read_file(assert_saved_directory(&environment, output).join("data/build/x")),
        "new"
    );
}

#[test]
fn a_root_mount_does_not_receive_other_mounts() {
    let environment = create_source(&["a"]);
    environment.write_file("other", "");
    let command = script_flow_command(&environment, &["printf new >b"]);
    command.args("--mount data:.:rw --mount other:in/deep/other").run().assert_success();
    assert_eq!(describe_tree(&environment, "data"), "a old, b new");
    assert_eq!(
        environment.path("data").metadata().unwrap().mode(),
        environment.path("tools").metadata().unwrap().mode()
    );
}

#[test]
fn symlinks_redirect_neither_reads_nor_writes() {
    for script in [
        "rm -r in/data; ln -s $HERE/outside in/data",
        "mv in/data moved; ln -s $HERE/outside in/data",
        "mkdir x; ln -s $HERE/outside x/data; rm -r in; ln -s x in",
        "printf new >in/data/sub/secret; mv $HERE/data/sub $HERE/away; ln -s ../outside $HERE/data/sub",
        "printf new >in/data/late; ln -s ../outside/secret $HERE/data/late",
        "printf new >in/data/secret; mv $HERE/data $HERE/away; ln -s outside $HERE/data",
    ] {
        let environment = create_source(&["sub/a"]);
        environment.write_file("outside/secret", "canary");
        let output =
            script_flow_command(&environment, &[script]).args("--mount data:in/data:rw").run();
        assert_eq!(describe_tree(&environment, "outside"), "secret canary", "{script}");
        if script.starts_with("printf") {
            output.assert_fails_with(&["conflict"]);
        } else {
            output.assert_success().assert_stderr_contains(&["did not write back data"]);
            assert_eq!(describe_tree(&environment, "data"), "sub, sub/a old", "{script}");
        }
    }
}

#[test]
fn a_node_that_fails_times_out_or_is_interrupted_writes_nothing_back() {
    for (ending, flags, exit_code) in [
        ("exit 7", "", 1),
        ("sleep 600", "--tool-timeout 2", 1),
        ("kill -TERM $PPID; sleep 600", "", 143),
    ] {
        let environment = create_source(&["edited", "removed", "same"]);
        environment.write_tool(
            "t",
            &format!("cd data; printf new >edited; rm removed; mkdir a; printf new >a/b; {ending}"),
        );
        let command = crate::tools::single_tool_command(&environment).args("--mount data:rw");
        let output = command.args(flags).run().assert_exit_code(exit_code);
        assert_eq!(describe_tree(&environment, "data"), "edited old, removed old, same old");
        let saved_directory = assert_saved_directory(&environment, output);
        assert_eq!(
            describe_tree(&environment, saved_directory.join("data")),
            "a, a/b new, edited new"
        );
    }
}

#[test]
fn a_file_that_a_killed_call_modified_last_keeps_its_source_version() {
    let environment = create_source(&["earlier", "deleted", "partial", "repaired", "unlinked"]);
    let scripts = [
        "cd data; printf new >earlier; rm deleted",
        "cd data; printf n >partial; printf n >repaired; printf n >created; rm unlinked; kill -KILL $$",
        "printf new >data/repaired",
    ];
    let output = run_agent(&environment, &scripts, "").assert_success();
    let expected = "created n, earlier new, partial old, repaired new, unlinked old";
    assert_eq!(describe_tree(&environment, "data"), expected);
    let output = output.assert_stderr_contains(&["warning", "data/partial, data/unlinked"]);
    assert_eq!(
        describe_tree(&environment, assert_saved_directory(&environment, output)),
        "data, data/partial n"
    );
}

#[test]
fn a_conflict_fails_the_node_and_writes_to_no_mount() {
    for (node_change, source_change) in [
        ("printf ours >a", "printf theirs >a"),
        ("printf same >a", "printf same >a"),
        ("printf ours >a", "rm a"),
        ("printf ours >a", "chmod 700 a"),
        ("rm a", "printf new >a"),
        ("rm -r d", "printf new >d/a"),
        ("rm -r d; : >d", ": >d/b"),
        (": >d/new", "rm -r d"),
        (": >new", "mkdir new"),
    ] {
        let environment = create_source(&["a", "d/a"]);
        environment.write_file("note", "old");
        let script = format!(
            "printf new >note; (cd data; {node_change}); cd $HERE/data; {source_change}; cp -R . ../expected"
        );
        let command =
            script_flow_command(&environment, &[&script]).args("--mount note:rw --mount data:rw");
        let output = command.run().assert_fails_with(&["conflict: data/"]);
        assert_eq!(describe_tree(&environment, "data"), describe_tree(&environment, "expected"));
        assert_eq!(environment.read_file("note"), "old");
        assert_eq!(
            environment.read_file(assert_saved_directory(&environment, output).join("note")),
            "new"
        );
    }
}

#[test]
fn changes_that_do_not_overlap_are_merged() {
    let environment = create_source(&["a", "b", "both", "touched"]);
    let script = "cd data; printf ours >a; touch b; rm both; mkdir d; : >d/ours; printf ours >touched; \
                  cd $HERE/data; printf theirs >b; rm both; mkdir d; : >d/theirs; touch touched";
    script_flow_command(&environment, &[script]).args("--mount data:rw").run().assert_success();
    assert_eq!(
        describe_tree(&environment, "data"),
        "a ours, b theirs, d, d/ours, d/theirs, touched ours"
    );
}

#[test]
fn parallel_processes_lose_no_update() {
    let environment = create_source(&[]);
    environment.write_file("data/inner/count", "0");
    let script =
        "cd data; test -d inner && cd inner; echo $(($(cat count) + 1)) >count; : >marker-$$";
    _ = script_flow_command(&environment, &[script]);
    environment.write_file("lines", "{}\n".repeat(15));
    let start_process = |source| {
        let command =
            environment.heddle_command("run flow.json --tools-dir tools --input-lines lines");
        command.args("--max-parallel 2").flag("--mount", format!("{source}:data:rw")).start()
    };
    let outputs = ["data", "data", "data/inner"]
        .map(start_process)
        .map(|mut process| process.wait_for_exit());
    let success_count: usize =
        outputs.iter().map(|output| output.stdout.matches("\"n0\":").count()).sum();
    assert!(success_count > 0);
    assert_eq!(environment.read_file("data/inner/count").trim(), success_count.to_string());
    assert_eq!(environment.list_directory("data/inner").len(), success_count + 1);
}

#[test]
fn a_write_back_without_permission_leaves_the_source_unchanged() {
    let environment = create_source(&["a", "b", "z/a"]);
    let script = "cd data; printf new >a; rm b; mkdir c; printf new >z/a; chmod 555 $HERE/data/z";
    let output = run_unprivileged(&environment, &[script], "--mount data:rw");
    assert_eq!(describe_tree(&environment, "data"), "a old, b old, z, z/a old");
    let output = output.assert_fails_with(&["data/z/a", "Permission denied"]);
    assert_eq!(
        environment.read_file(assert_saved_directory(&environment, output).join("data/a")),
        "new"
    );
}

#[test]
fn a_catch_node_does_not_handle_a_write_back_without_permission() {
    let environment = create_source(&["z/a"]);
    _ = script_flow_command(&environment, &["printf new >data/z/a; chmod 555 $HERE/data/z"]);
    let nodes = [build_start_node(&[]), build_tool_node("n0"), build_end_node(&[])];
    let subflow = build_linear_flow("inner", nodes);
    let guard = build_node("CatchExceptionNode", "guard").with(json!({"subflow": subflow}));
    _ = environment.flow_command(&build_demo_flow([guard]));
    let command = unprivileged_command(&environment, HEDDLE);
    let output = command.args("run flow.json --tools-dir tools --mount data:rw").run();
    let output = output.assert_fails_with(&["data/z/a", "Permission denied"]);
    assert!(!output.stderr.contains("caught"), "{output}");
}

#[test]
fn a_full_disk_or_a_failed_rename_leaves_the_source_unchanged() {
    if !has_backend("native") {
        return;
    }
    for (script, expected) in
        [("head -c 1000000 /dev/zero >zz", "No space left"), ("rm -r z", "busy")]
    {
        let environment = create_source(&["a", "b", "c", "d/a", "z/a"]);
        let script =
            format!("cd data; printf new >a; rm b; chmod 700 c; rm -r d; : >d; mkdir e; {script}");
        _ = script_flow_command(&environment, &[&script]);
        // `z` is a mount point, which cannot be renamed.
        let wrapper = "mkdir small; mount -t tmpfs -o size=64k none small; cp -R data/. small; mount --bind small/z small/z; \
                       \"$0\" run flow.json --tools-dir tools --mount small:data:rw; status=$?; \
                       diff -r data small && test ! -x small/c && echo unchanged; exit $status";
        let output =
            environment.program_command("unshare").args("-rm sh -c").arg(wrapper).arg(HEDDLE).run();
        output
            .assert_exit_code(1)
            .assert_stderr_contains(&[expected])
            .assert_stdout_contains(&["unchanged"]);
    }
}

#[test]
fn a_mounted_file_in_a_read_only_directory_is_overwritten_in_place() {
    let environment = create_source(&["a"]);
    run_shell(&environment, "chmod 555 data");
    run_unprivileged(&environment, &["printf x >a"], "--mount data/a:rw").assert_success();
    assert_eq!(describe_tree(&environment, "data"), "a x");
}

#[test]
fn the_files_of_a_killed_write_back_are_moved_out_of_the_source() {
    let environment = create_source(&["a", ".heddle-stage-0123456789abcdef"]);
    let output = script_flow_command(&environment, &["ls -A data"]).args("--mount data:rw").run();
    assert_eq!(
        (&output.parse_final_state()["n0"], describe_tree(&environment, "data")),
        (&json!("a"), "a old".into())
    );
    let saved_directory = assert_saved_directory(&environment, output);
    assert_eq!(environment.list_directory(saved_directory.join("data")).len(), 1);
}

#[test]
fn confined_tools_cannot_change_git_hooks_or_add_escaping_symlinks() {
    for_each_backend(|environment, flags| {
        for name in [".git/config", ".git/hooks/a", "linked/.git", "replaced", "sub/.git/config"] {
            environment.write_file(format!("data/{name}"), "old");
        }
        run_shell(environment, "ln -s /etc data/existing");
        let script = "cd data; printf new | tee .git/config .git/hooks/b .git/commondir .git/index linked/.git; \
                      rm .git/hooks/a; mv sub/.git sub/git; ln -s git sub/.git; ln -sf /etc/passwd replaced; \
                      ln -s .. up; ln -s . here; ln -s here/.. chained; ln -s existing/passwd indirect; \
                      ln -s ../replaced linked/via; ln -s ../here sub/inside";
        let output =
            script_flow_command(environment, &[script]).args(flags).args("--mount data:rw").run();
        output.assert_success().assert_stderr_contains(&["data/.git/hooks", "data/chained"]);
        let expected = ".git, .git/config old, .git/hooks, .git/hooks/a old, .git/index new, existing /etc, here ., \
                        linked, linked/.git old, replaced old, sub, sub/.git, sub/.git/config old, sub/git, \
                        sub/git/config old, sub/inside ../here";
        assert_eq!(describe_tree(environment, "data"), expected);
    });
}

#[test]
fn a_suspended_node_writes_back_and_resumes_from_the_source() {
    let environment = create_source(&["a", "b"]);
    let (factory, cancel) = (create_factory(&environment, false), CancellationToken::default());
    let (workspace, store) = (factory.create_workspace("node"), environment.path("store"));
    std::fs::rename(
        workspace.get_path().unwrap().join("data/a"),
        workspace.get_path().unwrap().join("draft"),
    )
    .unwrap();
    let state = workspace.suspend(&store, &cancel, &|warning| panic!("{warning}")).unwrap();
    assert_eq!(describe_tree(&environment, "data"), "b old");
    environment.write_file("data/b", "new");
    let workspace = factory.resume_workspace("node", &state, &store).unwrap();
    assert_eq!(
        describe_tree(&environment, workspace.get_path().unwrap()),
        ".heddle, .heddle/bin, data, data/b new, draft old"
    );
}

#[test]
fn discarded_changes_last_for_one_run_and_never_reach_the_source() {
    let environment = create_source(&["a"]);
    let (factory, cancel) = (create_factory(&environment, true), CancellationToken::default());
    let append_in_node = |run: &WorkspaceFactory| {
        let workspace = run.create_workspace("node");
        let path = workspace.get_path().unwrap().join("data/a");
        let content = environment.read_file(&path) + "+";
        environment.write_file(path, &content);
        workspace.finish(Ok(()), &cancel, &|warning| panic!("{warning}")).unwrap();
        content
    };
    let (first_run, second_run) = (factory.fork_for_run(), factory.fork_for_run());
    assert_eq!(
        [&first_run, &second_run, &first_run].map(append_in_node),
        ["old+", "old+", "old++"]
    );
    assert_eq!(describe_tree(&environment, "data"), "a old");
}
