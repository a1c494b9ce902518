//! What a mount puts into a workspace.

use std::path::Path;

use super::*;
use crate::support::sandbox::{for_each_backend, has_backend};

#[test]
fn an_invalid_mount_fails_before_the_first_node() {
    let environment = TestEnvironment::new();
    environment.write_file("data/a", "x".repeat(1025));
    environment.write_file("data/sub/b", "");
    let run_flow = |flags| script_flow_command(&environment, &[": >$HERE/ran"]).args(flags).run();
    for (flags, expected) in [
        ("--mount absent", "absent"),
        ("--mount /dev/null", "/dev/null"),
        ("--mount data:../up", "../up"),
        ("--mount data:.heddle/x", ".heddle"),
        ("--mount data/a:.", "data/a"),
        ("--mount data --mount data/a:data/x", "overlaps"),
        ("--mount data --mount-max-bytes 1K", "--mount-max-bytes"),
        ("--mount data/a --mount-max-bytes 1K", "--mount-max-bytes"),
        ("--mount data:rw --mount-max-entries 2", "--mount-max-entries"),
        ("--mount-max-entries 0", "--mount-max-entries"),
        ("--mount data --exclude [a", "[a"),
    ] {
        let output = run_flow(flags).assert_stderr_contains(&[expected]);
        assert!(output.exit_code != 0 && !environment.exists("ran"), "{output}");
        assert_no_temporary_files(&environment);
    }
    run_flow("--mount data --mount data:again --mount-max-bytes 1025 --mount-max-entries 3")
        .assert_success();
    run_flow("--mount data --mount-max-bytes 1 --exclude data/a").assert_success();
}

#[test]
fn too_little_temporary_space_fails_before_the_first_node() {
    let environment = TestEnvironment::new();
    if !has_backend("native") {
        return;
    }
    environment.write_file("data/a", "x".repeat(2 << 20));
    _ = script_flow_command(&environment, &[": >$HERE/ran"]);
    let script = "mount -t tmpfs -o size=1m none \"$TMPDIR\" && \"$0\" run flow.json --tools-dir tools --mount data:rw";
    let output =
        environment.program_command("unshare").args("-rm sh -c").arg(script).arg(HEDDLE).run();
    output.assert_fails_with(&["TMPDIR", "2 MiB", "1 MiB"]).assert_output_excludes(&["n0"]);
}

#[test]
fn symlinks_are_reproduced_and_special_and_unreadable_entries_are_skipped() {
    let check_mounts = |environment: &TestEnvironment, flags: &str| {
        run_shell(
            environment,
            "mkdir -p data/locked; cd data; : >a; : >secret; : >locked/b; : >x.log; mkfifo pipe; \
             ln -s /etc/passwd outside; ln -s missing dangling; ln -s . cycle; chmod 0 secret locked",
        );
        for (mount, root) in [("data", "data"), ("data:rw", "data"), ("data:.", ".")] {
            let script = format!("cd {root}; ls; readlink outside dangling cycle");
            let flags = format!("{flags} --mount {mount} --exclude *.log");
            let output = run_unprivileged(environment, &[":", &script], &flags);
            assert_eq!(
                output
                    .stderr
                    .matches("skipped 2 unreadable entries: data/locked, data/secret")
                    .count(),
                1,
                "{output}"
            );
            assert_eq!(
                output.parse_final_state()["n1"],
                "a cycle dangling outside /etc/passwd missing ."
            );
        }
        assert_eq!(environment.list_directory("data").len(), 8);
    };
    check_mounts(&TestEnvironment::new(), "");
    for_each_backend(check_mounts);
}

#[test]
fn a_sparse_file_keeps_its_content_and_its_holes() {
    let environment = TestEnvironment::new();
    run_shell(
        &environment,
        "printf a >image; truncate -s 4M image; printf b >>image; truncate -s 8M image",
    );
    let script = "cmp image $HERE/image && test $(du -k image | cut -f1) -lt 1024 && echo sparse";
    let output = script_flow_command(&environment, &[script]).args("--mount image").run();
    assert_eq!(output.parse_final_state()["n0"], "sparse");
}

#[test]
fn a_read_only_mount_is_the_same_in_every_workspace() {
    let inspection = "cat data/top data/d1/f1; ls data data/d1 | wc -l; ls -l data/top | cut -c1-4";
    let modifications = [
        "touch -r data/d1/f1 time; printf new >data/d1/f1; touch -r time data/d1/f1",
        "rm data/d1/f1",
        ": >data/extra",
        "chmod 700 data/top",
        "mv data moved; ln -s moved data; printf new >data/top",
        "printf new >$HERE/data/top; rm -r data",
    ];
    let scripts: Vec<_> = modifications.iter().flat_map(|script| [*script, inspection]).collect();
    for source in ["flow.json --tools-dir tools --mount data", "a.heddle"] {
        let environment = TestEnvironment::new();
        write_large_tree(&environment, "data");
        _ = script_flow_command(&environment, &scripts);
        environment
            .heddle_command("bundle flow.json --tools-dir tools --mount data -o a.heddle")
            .run()
            .assert_success();
        let state = environment.heddle_command("run").args(source).run().parse_final_state();
        for index in (1..scripts.len()).step_by(2) {
            assert_eq!(state[format!("n{index}")], "oldold18 -rw-", "{source}: {state}");
        }
    }
}

#[test]
fn a_mount_namespace_binds_a_read_only_mount_unless_entries_must_be_hidden() {
    for_each_backend(|environment, flags| {
        environment.write_file("data/a", "old");
        environment.write_file("data/hidden", "");
        let inode = environment.path("data/a").metadata().unwrap().ino();
        let script = format!(
            "printf new >data/a; cat data/a; echo; ls data; test $(stat -c %i data/a) = {inode} && echo bound"
        );
        let run_flow = |extra_flags| {
            let command = script_flow_command(environment, &[":", &script]).args(flags);
            command.args("--mount data").args(extra_flags).run().parse_final_state()
        };
        let expected =
            if flags.ends_with("landlock") { "old a hidden" } else { "old a hidden bound" };
        assert_eq!(run_flow("")["n1"], expected);
        assert_eq!(run_flow("--exclude hidden")["n1"], "old a");
        assert_eq!(run_flow("--allow-write data")["n1"], "old a hidden");
        assert_no_temporary_files(environment);
    });
}

#[test]
fn a_write_through_mmap_on_a_tmpfs_is_detected() {
    let environment = TestEnvironment::new();
    if is_program_missing("python3") || !Path::new("/dev/shm").is_dir() {
        return;
    }
    write_large_tree(&environment, "ro");
    write_large_tree(&environment, "rw");
    let script = "for root in ro rw; do python3 -c \"import mmap; file = open('$root/top', 'r+b'); \
                  data = mmap.mmap(file.fileno(), 0); data[0] = data[0] - 32\"; done";
    let command = script_flow_command(
        &environment,
        &[":", script, "cat ro/top rw/top", script, "cat rw/top"],
    );
    let output = command.env("TMPDIR", "/dev/shm").args("--mount ro --mount rw:rw").run();
    let state = output.parse_final_state();
    assert_eq!([&state["n2"], &state["n4"]], ["oldOld", "/ld"]);
}

#[test]
fn unmodified_files_are_not_copied_for_each_node() {
    let environment = TestEnvironment::new();
    write_large_tree(&environment, "data");
    // A new file can get an old inode's number, but not its change time.
    let inspection = "stat -c '%i %z' data/d1/f1";
    for (mount, script) in [("data", ":"), ("data:rw", "printf new >data/d1/f5")] {
        let command = script_flow_command(&environment, &[inspection, script, inspection]);
        let state = command.flag("--mount", mount).run().parse_final_state();
        assert_eq!(state["n0"], state["n2"]);
    }
}

#[test]
fn a_writable_mount_equals_its_source_at_the_start_of_every_node() {
    let listing = "find . -name .heddle -prune -o ! -name . -exec ls -ld {} + | cut -c1-10 | sort; \
                   find . -name .heddle -prune -o -type f -exec cksum {} + | sort";
    let changes = [
        "printf new >@; : >d0/created",
        "rm -rf @",
        "rm -rf @; ln -s nowhere @",
        "chmod u+x @",
        "ln @ hard; rm hard",
        "mkfifo d2/pipe; mkdir d3/empty",
        "cd $HERE/data; touch -r @ ../time; printf NEW >@; touch -r ../time @",
        "cd $HERE/data; rm -rf @; mkdir @; : >@/inner",
        "cd $HERE/data; rm -rf @; : >@",
    ];
    let mut random = SeededRandom(7);
    for (mount, root) in [("data:in/here:rw", "in/here"), ("data:.:rw", ".")] {
        let environment = TestEnvironment::new();
        write_large_tree(&environment, "data");
        let mut generate_script = || {
            let change = random
                .choose(&changes)
                .replace('@', random.choose(&["top", "d1/f1", "d2/f2", "d0"]));
            format!(
                "cd {root}; [ \"$({listing})\" = \"$(cd $HERE/data; {listing})\" ] && echo same; {change}"
            )
        };
        let scripts: Vec<_> = (0..30).map(|_| generate_script()).collect();
        let scripts: Vec<_> = scripts.iter().map(String::as_str).collect();
        let command = script_flow_command(&environment, &scripts).flag("--mount", mount);
        let state = command.run().parse_final_state();
        assert!((0..30).all(|index| state[format!("n{index}")] == "same"), "{state}");
        assert_no_temporary_files(&environment);
    }
}

#[test]
fn a_bundled_writable_mount_starts_from_its_source_for_each_input_line() {
    let environment = TestEnvironment::new();
    write_large_tree(&environment, "data");
    _ = script_flow_command(
        &environment,
        &["printf + >>data/top; rm data/d1/f1", "cat data/d1/f1 data/top"],
    );
    environment
        .heddle_command("bundle flow.json --tools-dir tools --mount data:rw -o a.heddle")
        .run()
        .assert_success();
    let command = environment.heddle_command("run a.heddle --input-lines - --max-parallel 3");
    let output = command
        .stdin("{}\n".repeat(12))
        .run()
        .assert_success()
        .assert_stderr_contains(&["--workspace"]);
    assert_eq!(output.stdout.matches("\"old+\"").count(), 12, "{output}");
    assert_no_temporary_files(&environment);
}

#[test]
fn a_write_to_a_read_only_mount_is_reported() {
    let environment = TestEnvironment::new();
    write_large_tree(&environment, "data");
    let run_script =
        |script| script_flow_command(&environment, &[script]).args("--mount data").run();
    run_script("mkdir data/__pycache__; : >data/__pycache__/a.pyc")
        .assert_output_excludes(&["warning"]);
    run_script("echo new >data/top; : >data/d1/new")
        .assert_success()
        .assert_stderr_contains(&["data/d1/new, data/top", ":rw"]);
}
