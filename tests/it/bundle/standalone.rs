//! heddle and a bundle as one executable.

use super::*;

#[test]
fn a_standalone_is_heddle_then_the_bundle_then_a_trailer() {
    let env = create_packed_environment("--standalone");
    env.heddle_command(PACK).run().assert_success();
    let (heddle, bundle) = (read_bytes(&env, HEDDLE), read_bytes(&env, "demo.heddle"));
    let length = (bundle.len() as u64).to_le_bytes();
    assert!(read_bytes(&env, "demo") == [&heddle, &bundle, &length[..], b"HEDDLE01"].concat());
    // An earlier standalone is replaced.
    env.heddle_command(PACK).arg("--standalone").run().assert_success();
}

#[test]
fn a_standalone_runs_under_any_name_and_takes_the_flags_of_run() {
    let env =
        create_packed_environment(r#"--standalone --mount data --requires [{"env":"NEEDED"}]"#);
    std::fs::rename(env.path("demo"), env.home.join("agent")).unwrap();
    let agent = |arguments: &str| {
        env.program_command(env.home.join("agent")).current_dir(&env.library).args(arguments)
    };
    agent("").run().assert_fails_with(&["NEEDED"]);
    assert_eq!(agent("--print saw").env("NEEDED", "1").run().assert_success().stdout, "packed\n");
    agent("--help").run().assert_success().assert_stdout_contains(&["agent", "--input", "--safe"]);
    agent("inspect").run().assert_exit_code(2);
    assert!(env.list_directory(&env.temp_directory).is_empty());
}

#[test]
fn a_standalone_source_is_read_and_never_started() {
    let env = create_packed_environment("--mount data");
    let bundle = read_bytes(&env, "demo.heddle");
    let write = |bundle: &[u8], length: usize| {
        let program = b"#!/bin/sh\ntouch started; exit\n";
        env.write_executable(
            "x",
            [program, bundle, &(length as u64).to_le_bytes(), b"HEDDLE01"].concat(),
        );
    };
    write(&bundle, bundle.len());
    assert_eq!(env.heddle_command("run x").run().parse_final_state()["saw"], "packed");
    assert!(inspect_bundle(&env, "x")["standalone"] == true && !env.exists("started"));
    write(&bundle[..99], 99);
    env.heddle_command("run x").run().assert_fails_with(&["corrupt"]);
    write(&bundle, usize::MAX);
    env.heddle_command("run x").run().assert_fails_with(&["corrupt"]);
}

#[test]
fn a_spec_alone_needs_no_temporary_directory_home_or_path() {
    let env = TestEnvironment::new();
    env.write_json("flow.json", &build_demo_flow([]));
    env.heddle_command("bundle flow.json --standalone")
        .input(json!({"query": "q"}))
        .run()
        .assert_success();
    let bare = env
        .program_command(env.path("demo"))
        .env_remove("HOME")
        .env_remove("PATH")
        .env("TMPDIR", "/absent");
    assert_eq!(bare.run().parse_final_state(), json!({"query": "q"}));
}
