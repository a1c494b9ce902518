//! Arguments, help, completions and exit statuses.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::support::*;

#[test]
fn help_lists_every_command_or_every_flag_of_one() {
    let env = TestEnvironment::new();
    for arguments in ["--help", "-h", "help"] {
        env.heddle_command(arguments).run().assert_success().assert_stdout_contains(&[
            "run SOURCE",
            "sessions rm ID",
            "Examples:",
        ]);
    }
    for arguments in ["bundle --help", "help bundle", "bundle flow.json -h"] {
        env.heddle_command(arguments)
            .run()
            .assert_success()
            .assert_stdout_contains(&["-o, --output FILE", "--requires"])
            .assert_output_excludes(&["--safe"]);
    }
    env.heddle_command("sessions --help").run().assert_success().assert_stdout_contains(&[
        "sessions show ID",
        "--limit",
        "--checkpoint",
    ]);
    env.heddle_command("library --help")
        .run()
        .assert_success()
        .assert_stdout_contains(&["HEDDLE_LIBRARY"]);
}

#[test]
fn every_command_accepts_the_version_flag() {
    for arguments in ["--version", "-V", "run --version"] {
        let output = TestEnvironment::new().heddle_command(arguments).run().assert_success();
        assert_eq!(output.stdout, format!("heddle {}\n", env!("CARGO_PKG_VERSION")));
    }
}

#[test]
fn a_malformed_command_line_exits_2_with_a_hint() {
    let env = TestEnvironment::new();
    for (arguments, message) in [
        ("", &["run SOURCE", "bundle FLOW"][..]),
        ("--verbose", &["the command is missing"]),
        ("bundel x", &["\"bundel\"", "did you mean bundle?"]),
        ("help bundel", &["did you mean bundle?"]),
        ("agent.heddle", &["did you mean heddle run agent.heddle?"]),
        ("run", &["heddle run needs its SOURCE"]),
        ("run --session x.heddle", &["--session consumed \"x.heddle\""]),
        ("run a b", &["unexpected argument \"b\""]),
        ("run a --tool-dir t", &["--tool-dir", "did you mean --tools-dir?"]),
        ("run a --tools t", &["did you mean --tools-dir?"]),
        ("bundle a -output b", &["did you mean --output?"]),
        ("run a -x", &["unknown flag -x"]),
        ("run a --input", &["--input needs a value"]),
        ("run a --workspace --safe", &["--workspace needs a value"]),
        ("run a --safe=no", &["--safe takes no value"]),
        ("--safe run a", &["--safe goes after the command"]),
        ("bundle a --safe", &["heddle bundle does not take --safe", "a flag of: run"]),
        ("bundle a --session=b", &["--session takes no value"]),
        ("sessions", &["\"ls\", \"show\", \"rm\""]),
        ("sessions list", &["not \"list\""]),
        ("sessions rm", &["needs its ID"]),
        ("sessions --limit 1 rm a", &["heddle sessions rm does not take --limit"]),
    ] {
        assert_eq!(
            env.heddle_command(arguments)
                .run()
                .assert_exit_code(2)
                .assert_stderr_contains(message)
                .stdout,
            ""
        );
    }
}

#[test]
fn an_argument_that_is_not_utf8_is_rejected() {
    TestEnvironment::new()
        .heddle_command("run")
        .arg(OsStr::from_bytes(b"a\xff"))
        .run()
        .assert_exit_code(2)
        .assert_stderr_contains(&["UTF-8"]);
}

#[test]
fn a_closed_stdout_exits_141_without_a_message() {
    let env = TestEnvironment::new();
    env.write_json("flow.json", &build_demo_flow([]));
    env.heddle_command("bundle flow.json -o x.heddle")
        .input(json!({"query": "hi"}))
        .run()
        .assert_success();
    env.heddle_command("run x.heddle --session a").run().assert_success();
    std::fs::copy(env.path("x.heddle"), env.library.join("x.heddle")).unwrap();
    env.write_file("lines", "{}\n".repeat(99));
    let commands = "--help, --version, man, completions zsh, library, validate x.heddle, \
        validate x.heddle --graph, inspect x.heddle, inspect x.heddle --json, doctor x.heddle --json, \
        sessions ls, sessions show a, run x.heddle -q, run x.heddle --protocol heddle, \
        run x.heddle -q --input-lines lines";
    for arguments in commands.split(", ") {
        // The loop ends once the pipe has no reader, not even in another test's child.
        let script =
            r#"(trap '' PIPE; while echo 2>&-; do :; done; "$0" "$@"; echo $? >status) | :"#;
        let shell = env.program_command("sh").flag("-c", script).arg(HEDDLE);
        let output =
            shell.args(arguments).run().assert_output_excludes(&["error", "pipe", "stdout"]);
        assert!(env.read_file("status") == "141\n", "{output}");
        assert!(env.list_directory(&env.temp_directory).is_empty(), "{arguments}");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_stdout_is_a_failure() {
    let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
    TestEnvironment::new()
        .heddle_command("--help")
        .stdout(full)
        .run()
        .assert_fails_with(&["stdout", "No space"]);
}

#[test]
fn color_needs_a_capable_terminal_and_obeys_no_color() {
    let env = TestEnvironment::new().env("TERM", "xterm");
    env.heddle_command("nothing")
        .start_on_terminal()
        .wait_for_exit()
        .assert_stderr_contains(&["\x1b[1;31merror:\x1b[0m unknown"]);
    env.heddle_command("nothing").run().assert_output_excludes(&["\x1b"]);
    env.heddle_command("nothing")
        .env("NO_COLOR", "1")
        .start_on_terminal()
        .wait_for_exit()
        .assert_output_excludes(&["\x1b"]);
    env.heddle_command("nothing")
        .env("TERM", "dumb")
        .start_on_terminal()
        .wait_for_exit()
        .assert_output_excludes(&["\x1b"]);
}

#[test]
fn the_man_page_is_clean_roff() {
    let env = TestEnvironment::new();
    let page = env
        .heddle_command("man")
        .run()
        .assert_success()
        .assert_stdout_contains(&[r"\-\-tools\-dir DIR", "HEDDLE_LIBRARY"])
        .stdout;
    if !is_program_missing("mandoc") {
        // The page has no date, so that equal versions give equal pages.
        let lint = env.program_command("mandoc").args("-T lint -W warning").stdin(page).run();
        assert!(lint.stdout.lines().all(|line| line.contains("missing date")), "{lint}");
    }
}

#[test]
fn bash_completes_commands_flags_and_values() {
    let env = TestEnvironment::new();
    env.write_file("script", env.heddle_command("completions bash").run().assert_success().stdout);
    let complete_line = |line: &str| {
        let call = r#"source ./script; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
            _heddle heddle "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[@]}""#;
        env.program_command("bash")
            .flag("-c", call)
            .arg("bash")
            .args(line)
            .run()
            .assert_success()
            .stdout
    };
    assert_eq!(complete_line("heddle --verbose s"), "serve sessions sign\n");
    assert_eq!(complete_line("heddle bundle x --st"), "--standalone\n");
    assert_eq!(complete_line("heddle run x --sandbox l"), "landlock\n");
    assert_eq!(complete_line("heddle sessions s"), "show\n");
}

#[test]
fn fish_completes_flags_of_the_current_command() {
    if is_program_missing("fish") {
        return;
    }
    let env = TestEnvironment::new();
    env.write_file("script", env.heddle_command("completions fish").run().assert_success().stdout);
    let call = "source script; complete -C 'heddle bundle x --st'; complete -C 'heddle doc'
        complete -C 'heddle --he'";
    let candidates =
        env.program_command("fish").arg("--no-config").flag("-c", call).run().assert_success();
    candidates
        .assert_stdout_contains(&["--standalone", "doctor", "--help"])
        .assert_output_excludes(&["--strict"]);
}

#[test]
fn zsh_completes_at_a_terminal() {
    if is_program_missing("zsh") {
        return;
    }
    let env = TestEnvironment::new();
    env.write_file(
        "functions/_heddle",
        env.heddle_command("completions zsh").run().assert_success().stdout,
    );
    let mut zsh = env
        .program_command("zsh")
        .args("-f -i")
        .env("TERM", "xterm")
        .start_with_stdout_on_terminal();
    zsh.write_stdin("fpath=($PWD/functions $fpath); autoload compinit; compinit -u -D; ");
    zsh.write_stdin("heddle() { echo \"got:${(j:,:)@}\" }; echo rea''dy\n")
        .wait_for_output("ready");
    zsh.write_stdin("heddle ru\t x --sandb\tlandl\t\n")
        .wait_for_output("got:run,x,--sandbox=landlock");
    zsh.write_stdin("heddle sessions l\t --li\t3\n").wait_for_output("got:sessions,ls,--limit=3");
}

#[test]
fn completions_for_another_shell_are_refused() {
    TestEnvironment::new()
        .heddle_command("completions csh")
        .run()
        .assert_exit_code(2)
        .assert_stderr_contains(&["csh", "bash"]);
}

#[test]
fn a_signal_interrupts_a_blocked_read_of_stdin() {
    let env = TestEnvironment::new();
    env.heddle_command("init agent").run().assert_success();
    for flag in ["--input -", "--input @/dev/stdin", "--set query=-", "--set query=@/dev/stdin"] {
        let mut running = env.heddle_command("run agent").args(flag).start();
        wait_until(
            || !env.list_directory(&env.temp_directory).is_empty(),
            || "the project to unpack".into(),
        );
        running.send_signal("TERM");
        wait_until(
            || env.list_directory(&env.temp_directory).is_empty(),
            || format!("cleanup with {flag}"),
        );
        running.wait_for_exit().assert_exit_code(143);
    }
}

#[test]
fn common_mistakes_get_a_hint() {
    let env = TestEnvironment::new();
    env.heddle_command("pack flow.json")
        .run()
        .assert_exit_code(2)
        .assert_stderr_contains(&["did you mean bundle?"]);
    env.flow_command(&build_demo_flow([]))
        .arg("hello")
        .run()
        .assert_exit_code(2)
        .assert_stderr_contains(&["--set KEY=TEXT"]);
    env.flow_command(&build_demo_flow([]))
        .args("--input hello")
        .run()
        .assert_fails_with(&["--set KEY=TEXT"]);
}
