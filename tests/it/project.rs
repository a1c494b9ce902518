//! Projects, and `heddle init`.

use std::os::unix::fs::symlink;

use crate::bundle::{
    PACK, build_handmade_bundle, create_author_environment, create_packed_environment,
    inspect_bundle, read_bytes,
};
use crate::support::model::{MockServer, Reply};
use crate::support::*;

/// Writes the `bundle.json` of the work directory, with `fields` merged into the defaults.
fn write_project_file(env: &TestEnvironment, fields: Value) {
    env.write_json("bundle.json", &json!({"flow": "flow.json", "toolsDir": "tools"}).with(fields));
}

#[test]
fn a_project_packs_to_the_bytes_that_its_flags_would() {
    let env =
        create_packed_environment(r#"--mount data:rw --input {"query":"q"} --session --timeout 5"#);
    let fields = json!({"mounts": ["data:rw"], "input": {"query": "q"},
                        "session": true, "timeout": 5});
    write_project_file(&env, fields);
    env.heddle_command("bundle")
        .arg(&env.work_directory)
        .current_dir(&env.home)
        .run()
        .assert_success();
    assert!(read_bytes(&env, "../home/demo.heddle") == read_bytes(&env, "demo.heddle"));
}

#[test]
fn the_name_of_a_project_names_the_bundle_and_its_file() {
    let env = create_author_environment();
    write_project_file(&env, json!({"name": "My Title"}));
    env.heddle_command("bundle .").run().assert_success();
    assert_eq!(inspect_bundle(&env, "My-Title.heddle")["manifest"]["name"], "My Title");
    env.heddle_command("init copy --from My-Title.heddle").run().assert_success();
    assert!(env.read_file("copy/bundle.json").contains("My Title"));
}

#[test]
fn a_skill_or_an_mcp_bundle_is_identified_with_the_next_step() {
    let env = TestEnvironment::new();
    env.write_file("pdf/SKILL.md", "---\nname: pdf\ndescription: Reads PDF files\n---\nText");
    env.write_file("files.mcpb", b"PK\x03\x04");
    for command in ["run", "validate", "bundle", "doctor", "inspect"] {
        let run = |source| env.heddle_command(command).arg(source).run();
        run("pdf/SKILL.md").assert_fails_with(&["Agent Skill", "heddle init DIR --from pdf"]);
        run("files.mcpb").assert_fails_with(&["MCP bundle", "unzip"]);
    }
    env.heddle_command("run pdf").run().assert_fails_with(&["Agent Skill"]);
}

#[test]
fn flags_override_a_project() {
    let env = create_author_environment();
    for name in ["data/a", "mine/a"] {
        env.write_file(name, name);
    }
    write_project_file(&env, json!({"mounts": ["data"], "input": {"query": "q"}, "timeout": 5}));
    assert_eq!(
        env.heddle_command("run .").run().parse_final_state(),
        json!({"query": "q", "saw": "data/a"})
    );
    assert_eq!(
        env.heddle_command("run . --mount mine:data").run().parse_final_state()["saw"],
        "mine/a"
    );
    env.heddle_command("bundle . --mount mine:data --input {} --timeout 7").run().assert_success();
    assert_eq!(
        env.heddle_command("run demo.heddle").run().parse_final_state(),
        json!({"saw": "mine/a"})
    );
    assert_eq!(inspect_bundle(&env, "demo.heddle")["manifest"]["timeout"], 7);
}

#[test]
fn a_run_sees_what_would_be_packed_and_never_alters_the_directory() {
    let env = create_author_environment();
    env.write_tool(
        "look",
        r#"echo new >data/a; cd "${0%/*}"; touch created; echo "{\"saw\": \"$(cat .env)\"}""#,
    );
    for name in ["data/a", "tools/.env"] {
        env.write_file(name, "old");
    }
    write_project_file(&env, json!({"mounts": ["data:rw"]}));
    assert_eq!(env.heddle_command("run .").run().parse_final_state()["saw"], "");
    assert!(
        env.read_file("data/a") == "old"
            && !env.exists("tools/created")
            && env.list_directory(&env.temp_directory).is_empty()
    );
}

#[test]
fn no_path_leaves_the_directory() {
    let env = create_author_environment();
    env.write_json(env.home.join("plugin.json"), &json!({}));
    symlink(&env.home, env.path("out")).unwrap();
    symlink(env.path("flow.json"), env.home.join("back.json")).unwrap();
    for fields in [
        json!({"flow": "../work/flow.json"}),
        json!({"flow": "out/plugin.json"}),
        json!({"toolsDir": env.home}),
        json!({"toolsDir": "out"}),
        json!({"mounts": ["../home:data"]}),
        json!({"mounts": ["out/.:data"]}),
        json!({"mounts": ["out/..:data"]}),
        json!({"plugins": ["out/plugin.json"]}),
        json!({"plugins": ["out/back.json"]}),
    ] {
        write_project_file(&env, fields);
        for command in ["run", "validate", "doctor", "bundle"] {
            env.heddle_command(command)
                .arg(".")
                .run()
                .assert_fails_with(&["leaves the project", "bundle.json:"]);
        }
    }
}

#[test]
fn a_misspelled_field_gets_a_warning() {
    let env = create_author_environment();
    write_project_file(&env, json!({"Mounts": [], "tool_timeout": 1, "license": "MIT"}));
    let expected_messages = ["Mounts", "\"mounts\"", "\"toolTimeout\""];
    env.heddle_command("validate .")
        .run()
        .assert_success()
        .assert_stderr_contains(&expected_messages)
        .assert_output_excludes(&["license"]);
    write_project_file(&env, json!({"excludes": ["private"]}));
    env.heddle_command("bundle .").run().assert_fails_with(&["excludes", "\"exclude\""]);
    write_project_file(&env, json!({"version": 1.2}));
    env.heddle_command("validate .").run().assert_fails_with(&["version", "string"]);
}

#[test]
fn a_project_file_may_have_crlf_and_a_byte_order_mark() {
    let env = create_packed_environment("");
    write_project_file(&env, json!({}));
    env.write_file(
        "bundle.json",
        format!("\u{feff}{}", env.read_file("bundle.json").replace('\n', "\r\n")),
    );
    env.heddle_command("bundle . -o again.heddle").run().assert_success();
    assert!(read_bytes(&env, "again.heddle") == read_bytes(&env, "demo.heddle"));
}

#[test]
fn a_directory_has_no_digest_and_needs_a_project_file() {
    let env = create_author_environment();
    env.heddle_command("run tools").run().assert_fails_with(&["tools", "bundle.json"]);
    write_project_file(&env, json!({}));
    env.heddle_command("inspect .").run().assert_fails_with(&["heddle bundle ."]);
    env.heddle_command("run . --sha256").arg("0".repeat(64)).run().assert_fails_with(&["--sha256"]);
    env.heddle_command("run . --signers any").run().assert_fails_with(&["no signature"]);
}

#[test]
fn init_makes_a_project_that_packs_and_runs() {
    let message = "a \"quote\", a \\, a\nbreak, \"message\": \"é\" and $(id)";
    let call = Reply::calls(&[("example_tool", json!({"message": message}))]);
    let server = MockServer::with_replies([call, Reply::text("done")]);
    let env = TestEnvironment::new().env("HEDDLE_MODEL_URL", server.get_base_url());
    env.heddle_command("init")
        .arg("a/new one")
        .run()
        .assert_success()
        .assert_stdout_contains(&["flow.yaml", "heddle run 'a/new one'"]);
    env.heddle_command("bundle").arg("a/new one").run().assert_success();
    assert_eq!(
        env.heddle_command("run assistant.heddle --strict").run().parse_final_state()["result"],
        "done"
    );
    let messages = server.get_request_bodies()[1]["messages"].take();
    let answer = messages.as_array().unwrap().last().unwrap()["content"].as_str().unwrap();
    let answer: Value = serde_json::from_str(answer).unwrap();
    assert_eq!(answer["response"], format!("You said: {message}"));
}

#[test]
fn init_overwrites_nothing() {
    for existing_path in ["flow.yaml", "bundle.json", "tools"] {
        let env = TestEnvironment::new();
        env.write_file(existing_path, "mine");
        env.heddle_command("init .").run().assert_fails_with(&[existing_path]);
        assert!(env.list_directory(".").len() == 1 && env.read_file(existing_path) == "mine");
    }
    TestEnvironment::new().heddle_command("init").arg("").run().assert_fails_with(&["empty"]);
}

#[test]
fn a_project_made_from_a_bundle_packs_to_that_bundle() {
    let env = create_author_environment();
    env.write_file("data/deep/a", "");
    env.write_plugin_manifest("kit", json!({"command": ["cat"]}));
    let fields = json!({"version": "1.2", "summary": "Looks", "plugins": ["kit/plugin.json"],
                        "mounts": ["data:rw", "flow.json:ro:ro"], "input": {"query": "q"},
                        "requires": [{"binary": "sh", "hint": "any"}], "maxIterations": "unlimited"});
    write_project_file(&env, fields);
    env.heddle_command("bundle .").run().assert_success();
    env.heddle_command("init copy --from demo.heddle")
        .run()
        .assert_success()
        .assert_stdout_contains(&["copy/tools/look.sh"]);
    env.heddle_command("bundle copy -o again.heddle").run().assert_success();
    assert!(read_bytes(&env, "again.heddle") == read_bytes(&env, "demo.heddle"));
}

#[test]
fn init_never_merges_into_an_existing_directory() {
    let env = create_author_environment();
    env.heddle_command(PACK).run().assert_success();
    env.write_file("mine/tools/other", "");
    env.heddle_command("init mine --from demo.heddle").run().assert_fails_with(&["mine/tools"]);
    env.heddle_command("init new --from flow.json").run().assert_fails_with(&["flow.json"]);
    env.write_file("cut.heddle", &read_bytes(&env, "demo.heddle")[..300]);
    env.heddle_command("init new --from cut.heddle").run().assert_fails_with(&["corrupt"]);
    assert!(env.list_directory("mine") == ["tools"] && !env.exists("new"));
}

#[test]
fn init_skips_hidden_top_level_entries() {
    let env = TestEnvironment::new();
    let build_bundle = |fields| {
        build_handmade_bundle(fields)
            .add_file(".git/config", "")
            .add_file(".profile", "")
            .finish_gzip()
    };
    env.write_file("x.heddle", build_bundle(json!({"mounts": [{"path": ".git", "dest": "d"}]})));
    env.heddle_command("init new --from x.heddle").run().assert_fails_with(&[".git"]);
    env.write_file("x.heddle", build_bundle(json!({})));
    env.heddle_command("init new --from x.heddle")
        .run()
        .assert_success()
        .assert_stderr_contains(&["Not unpacked: .git"]);
    assert_eq!(env.list_directory("new"), ["bundle.json", "f.json"]);
}
