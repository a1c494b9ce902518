//! `heddle sign` and `--signers`, against the system's ssh-keygen.

use std::fs;

use crate::support::*;

const RUN: &str = "run a.heddle --signers allowed";

/// Returns an environment with a bundle, the keys `ours` and `theirs`, and a list that allows `ours`.
fn create_signing_environment() -> Option<TestEnvironment> {
    if is_program_missing("ssh-keygen") {
        return None;
    }
    let env = TestEnvironment::new();
    for key in ["ours", "theirs"] {
        keygen_command(&env, "-t ed25519 -f").arg(key).flag("-N", "").run().assert_success();
    }
    env.write_file("allowed", format!("release@example.org {}", env.read_file("ours.pub")));
    pack_bundle(&env, "a.heddle", "genuine");
    Some(env)
}

fn pack_bundle(env: &TestEnvironment, output: &str, mark: &str) {
    env.write_json("flow.json", &build_demo_flow([build_tool_node("mark")]));
    env.write_tool("mark", &format!("touch '{}'; echo '{{}}'", env.path(mark).display()));
    env.heddle_command("bundle flow.json --tools-dir tools -o").arg(output).run().assert_success();
}

fn keygen_command(env: &TestEnvironment, arguments: &str) -> TestCommand {
    env.program_command("ssh-keygen").arg("-q").args(arguments)
}

fn sign_bundle(env: &TestEnvironment, key: &str) {
    env.heddle_command("sign a.heddle --key")
        .arg(key)
        .run()
        .assert_success()
        .assert_stdout_contains(&["a.heddle.sig"]);
}

#[track_caller]
fn assert_rejected(env: &TestEnvironment, messages: &[&str]) {
    env.heddle_command(RUN).run().assert_fails_with(messages).assert_stderr_contains(&["a.heddle"]);
    assert!(!env.exists("genuine") && env.list_directory(&env.temp_directory).is_empty());
}

#[test]
fn ssh_keygen_accepts_our_signature_which_replaces_an_earlier_one() {
    let Some(env) = create_signing_environment() else { return };
    sign_bundle(&env, "theirs");
    sign_bundle(&env, "ours");
    let verify = keygen_command(
        &env,
        "-Y verify -n heddle -f allowed -I release@example.org -s a.heddle.sig",
    );
    verify.stdin(fs::read(env.path("a.heddle")).unwrap()).run().assert_success();
}

#[test]
fn we_accept_the_signature_of_ssh_keygen() {
    let Some(env) = create_signing_environment() else { return };
    keygen_command(&env, "-Y sign -n heddle -f ours a.heddle").run().assert_success();
    for command in ["validate", "doctor", "inspect", "run"] {
        let command = env.heddle_command(command).arg("a.heddle").env("HEDDLE_SIGNERS", "allowed");
        command.run().assert_success().assert_stderr_contains(&["signed by release@example.org"]);
    }
    assert!(env.exists("genuine"));
}

#[test]
fn a_changed_byte_is_rejected() {
    let Some(env) = create_signing_environment() else { return };
    sign_bundle(&env, "ours");
    // The time in the gzip header, which nothing else checks.
    let mut bytes = fs::read(env.path("a.heddle")).unwrap();
    bytes[4] = 1;
    env.write_file("a.heddle", bytes);
    env.heddle_command("validate a.heddle").run().assert_success();
    assert_rejected(&env, &["signature is not valid"]);
}

#[test]
fn another_namespace_is_rejected() {
    let Some(env) = create_signing_environment() else { return };
    keygen_command(&env, "-Y sign -n git -f ours a.heddle").run().assert_success();
    assert_rejected(&env, &["signature is not valid", "namespace"]);
}

#[test]
fn an_unlisted_key_is_rejected() {
    let Some(env) = create_signing_environment() else { return };
    sign_bundle(&env, "theirs");
    assert_rejected(&env, &["allowed does not list"]);
    // A key in a comment is not listed either.
    let (ours, theirs) = (env.read_file("allowed"), env.read_file("theirs.pub"));
    env.write_file("allowed", format!("#old {theirs}{} was {theirs}", ours.trim()));
    assert_rejected(&env, &["signature is not valid"]);
}

#[test]
fn a_missing_or_malformed_signature_is_rejected() {
    let Some(env) = create_signing_environment() else { return };
    assert_rejected(&env, &["a.heddle.sig"]);
    env.write_file("a.heddle.sig", "<html>");
    assert_rejected(&env, &["does not contain an SSH signature"]);
}

#[test]
fn a_file_swapped_after_the_check_is_never_used() {
    let Some(env) = create_signing_environment() else { return };
    sign_bundle(&env, "ours");
    pack_bundle(&env, "other.heddle", "swapped");
    fs::copy(env.path("a.heddle"), env.path("signed.heddle")).unwrap();
    let path = std::env::var("PATH").unwrap();
    let run_and = |swap: &str| {
        let script = format!("#!/bin/sh\nPATH='{path}'\nssh-keygen \"$@\" && {swap}\n");
        env.write_executable("bin/ssh-keygen", script);
        fs::copy(env.path("signed.heddle"), env.path("a.heddle")).unwrap();
        env.heddle_command(RUN).env("PATH", format!("{}:{path}", env.path("bin").display())).run()
    };
    // The verified bytes run if they are still in memory, and otherwise the run fails.
    let output = run_and("cat other.heddle > a.heddle");
    assert!(env.exists("genuine") || output.stderr.contains("the file changed"), "{output}");
    assert!(!env.exists("swapped"));
    run_and("mv other.heddle a.heddle").assert_success();
    assert!(env.exists("genuine") && !env.exists("swapped"));
}

#[test]
fn the_options_of_a_line_apply_and_a_later_line_still_counts() {
    let Some(env) = create_signing_environment() else { return };
    sign_bundle(&env, "ours");
    let key = env.read_file("ours.pub");
    let restricted_lines = format!("a namespaces=\"git\" {key}b valid-before=\"20010101\" {key}");
    env.write_file("allowed", &restricted_lines);
    assert_rejected(&env, &["line 2 of allowed"]);
    env.write_file("allowed", format!("{restricted_lines}!x@example.org,*@example.org {key}"));
    env.heddle_command(RUN).run().assert_success().assert_stderr_contains(&["*@example.org"]);
}

#[test]
fn line_endings_and_whitespace_at_the_ends_of_lines_do_not_matter() {
    let Some(env) = create_signing_environment() else { return };
    sign_bundle(&env, "ours");
    let files = ["allowed", "a.heddle.sig"].map(|file| (file, env.read_file(file)));
    for ending in ["\r\n", "\r", " \t\n  "] {
        for (file, text) in &files {
            env.write_file(file, format!("\u{feff}\n{text}\n").replace('\n', ending));
        }
        env.heddle_command(RUN)
            .run()
            .assert_success()
            .assert_stderr_contains(&["signed by release@example.org"]);
    }
}

#[test]
fn a_list_in_the_wrong_form_is_rejected_with_the_cause() {
    let Some(env) = create_signing_environment() else { return };
    sign_bundle(&env, "ours");
    let wide: Vec<_> = env.read_file("allowed").encode_utf16().flat_map(u16::to_le_bytes).collect();
    env.write_file("allowed", wide);
    assert_rejected(&env, &["allowed", "UTF-16"]);
    env.write_file("allowed", env.read_file("ours.pub"));
    assert_rejected(&env, &["line 1 of allowed", "no name"]);
}

#[test]
fn a_certificate_gives_the_name() {
    let Some(env) = create_signing_environment() else { return };
    keygen_command(&env, "-s ours -I id -n build@example.org theirs.pub").run().assert_success();
    env.write_file(
        "allowed",
        format!("*@example.org cert-authority {}", env.read_file("ours.pub")),
    );
    sign_bundle(&env, "theirs-cert.pub");
    env.heddle_command(RUN)
        .run()
        .assert_success()
        .assert_stderr_contains(&["signed by build@example.org"]);
}

#[test]
fn a_passphrase_is_asked_on_the_terminal() {
    let Some(env) = create_signing_environment() else { return };
    keygen_command(&env, "-p -f ours -a 1 -N sesame").run().assert_success();
    let mut signing = env.heddle_command("sign a.heddle --key ours").start_on_terminal();
    signing.wait_for_output("passphrase").write_stdin("sesame\n").wait_for_exit().assert_success();
    env.heddle_command(RUN).run().assert_success();
}

#[test]
fn a_failure_to_sign_keeps_the_earlier_signature() {
    let Some(env) = create_signing_environment() else { return };
    env.write_file("a.heddle.sig", "earlier");
    env.heddle_command("sign a.heddle --key absent").run().assert_fails_with(&["absent"]);
    env.heddle_command("sign a.heddle")
        .run()
        .assert_exit_code(2)
        .assert_stderr_contains(&["--key"]);
    env.heddle_command("sign flow.json --key ours")
        .run()
        .assert_fails_with(&["flow.json", "not a bundle"]);
    assert_eq!(env.read_file("a.heddle.sig"), "earlier");
}

#[test]
fn without_ssh_keygen_nothing_is_signed_or_accepted() {
    let Some(env) = create_signing_environment() else { return };
    sign_bundle(&env, "ours");
    for arguments in ["sign a.heddle --key ours", RUN] {
        env.heddle_command(arguments)
            .env("PATH", &env.home)
            .run()
            .assert_fails_with(&["ssh-keygen", "OpenSSH"]);
    }
}
