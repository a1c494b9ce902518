//! `inspect`, `validate` and `doctor`, which run nothing from a bundle.

use super::*;
use crate::support::tar::Header;

#[test]
fn the_text_and_the_json_list_all_dependencies() {
    let env = create_author_environment().env("TOKEN", "secret-value");
    let fields = json!({"url": "https://api.invalid/{{query}}", "http_method": "GET",
                        "sensitive_headers": {"X-Key": "$TOKEN"}});
    let transport = json!({"command": "serve-files", "args": ["--all"]});
    let transport = build_component("StdioTransport", "link").with(transport);
    let tool = build_component("MCPTool", "read").with(json!({"client_transport": transport}));
    let steps = [
        build_node("ApiNode", "call").with(fields),
        build_node("ToolNode", "step").with(json!({"tool": tool})),
        build_llm_node("a", "Hi"),
        build_llm_node("b", "Hi"),
    ];
    env.write_json("flow.json", &build_demo_flow(steps));
    env.write_file("kit/plugin.mjs", "");
    env.write_plugin_manifest("kit", json!({"version": "2.5"}));
    let pack = env.heddle_command(PACK).args("--plugin kit/plugin.json");
    pack.flag("--requires", json!([{"env": "EXTRA"}])).run().assert_success();
    let expected = json!({
        "size": read_bytes(&env, "demo.heddle").len(), "standalone": false, "problems": [],
        "tools": [{"name": "look", "plugin": null}],
        "plugins": [{"name": "kit", "version": "2.5", "manifest": "plugins/kit/plugin.json"}],
        "requirements": [{"env": "EXTRA"}, {"binary": ["node"]}, {"binary": ["serve-files"]}],
        "models": [{"type": "OpenAiConfig", "model": "test-model", "url": null,
                    "api_key_env": "OPENAI_API_KEY"}],
        "connections": [{"type": "ApiNode", "name": "call", "target": "https://api.invalid/{{query}}"},
                        {"type": "StdioTransport", "name": "link", "target": "serve-files --all"}],
        "env": ["EXTRA", "OPENAI_API_KEY", "TOKEN"],
    });
    let report = inspect_bundle(&env, "demo.heddle");
    assert_eq!(report.clone().with(expected), report);
    let expected_messages =
        ["tools/look.sh (executable)", "kit 2.5", "binary node", "test-model", "TOKEN"];
    let text = env
        .heddle_command("inspect demo.heddle")
        .run()
        .assert_success()
        .assert_stdout_contains(&expected_messages)
        .assert_output_excludes(&["secret-value"]);
    text.assert_stdout_contains(&[
        "serve-files --all",
        "api.invalid",
        report["sha256"].as_str().unwrap(),
    ]);
}

#[test]
fn a_bundle_that_would_not_run_is_described_with_its_problems() {
    let env = create_author_environment();
    env.write_file(
        "x.heddle",
        build_handmade_bundle(json!({"flow": "bad.yaml"}))
            .add_file("bad.yaml", "a: [")
            .finish_gzip(),
    );
    let report = inspect_bundle(&env, "x.heddle");
    assert!(report["problems"][0].as_str().unwrap().contains("bad.yaml:1"), "{report}");
    assert_eq!(report["models"], json!([]));
    env.heddle_command("validate x.heddle").run().assert_fails_with(&["bad.yaml"]);
    env.heddle_command("inspect flow.json").run().assert_fails_with(&["flow.json", "not a bundle"]);
}

#[test]
fn read_only_commands_start_nothing_and_need_no_temporary_directory() {
    let env = create_author_environment();
    let script = "touch \"$HOME/started\"";
    env.write_tool("look", script);
    env.write_executable("kit/main", format!("#!/bin/sh\n{script}"));
    env.write_plugin_manifest("kit", json!({"command": ["./main"]}));
    let pack = env.heddle_command(PACK).args("--plugin kit/plugin.json");
    pack.flag("--requires", json!([{"binary": "kit/main"}])).run().assert_success();
    for command in ["validate", "doctor", "inspect"] {
        env.heddle_command(command)
            .arg("demo.heddle")
            .env("TMPDIR", env.path("absent"))
            .run()
            .assert_success();
    }
    assert!(env.list_directory(&env.home).is_empty());
    env.heddle_command("run demo.heddle")
        .env("TMPDIR", env.path("absent"))
        .run()
        .assert_fails_with(&["TMPDIR"]);
}

fn add_program(bundle: TarBuilder, name: &str, script: &str) -> TarBuilder {
    bundle.add_entry(Header::new(name, b'0', script.len() as u64).with_mode(0o755), script)
}

#[test]
fn no_text_of_a_bundle_reaches_the_terminal_as_a_control_code() {
    const CODES: &str = "\x1b[2J\x07\r\x7f\u{9b}2J";
    let env = TestEnvironment::new();
    let append_codes = |name: &str| format!("{name}{CODES}");
    let tool = json!({"tool": build_server_tool(&append_codes("t"), &[], &[])});
    let model =
        json!({"llm_config": build_llm_config().with(json!({"model_id": append_codes("m")}))});
    let steps =
        [build_node("ToolNode", "step").with(tool), build_llm_node("ask", "Hi").with(model)];
    let flow = build_demo_flow(steps).with(json!({"name": append_codes("flow")}));
    let fields = json!({"name": append_codes("name"), "summary": append_codes("s"), "version": append_codes("v"),
                        "flow": append_codes("f"), "tools": "tools", append_codes("key"): append_codes("value")});
    let bundle = build_handmade_bundle(fields).add_file(append_codes("f"), flow.to_string());
    let bundle = add_program(bundle, &append_codes("tools/t"), &append_codes("#!/absent"));
    env.write_file(env.library.join("x.heddle"), bundle.finish_gzip());
    for arguments in [
        "inspect x",
        "inspect x --json",
        "doctor x",
        "doctor x --json",
        "validate x --graph",
        "run x",
        "run x --no-preflight --verbose",
        "library",
        "init new --from x",
        "bundle new",
    ] {
        let output = env.heddle_command(arguments).run();
        let mut characters = output.stdout.chars().chain(output.stderr.chars());
        assert!(
            !characters.any(|c| c.is_control() && c != '\n'),
            "{}",
            output.to_string().escape_debug()
        );
    }
    assert_eq!(inspect_bundle(&env, "x")["manifest"]["name"], append_codes("name"));
}

#[test]
fn the_last_of_many_programs_is_checked_too() {
    let env = TestEnvironment::new();
    let flow = build_demo_flow([build_tool_node("last")]).to_string();
    let bundle =
        build_handmade_bundle(json!({"flow": "g.json", "tools": "t"})).add_file("g.json", flow);
    let bundle =
        (0..2000).fold(bundle, |tar, n| add_program(tar, &format!("t/{n}"), "#!/bin/sh\n"));
    let script = format!("#!/absent/shell\n{}", "# filler\n".repeat(999));
    env.write_file("x.heddle", add_program(bundle, "t/last", &script).finish_gzip());
    env.heddle_command("doctor x.heddle")
        .run()
        .assert_exit_code(1)
        .assert_stdout_contains(&["/absent/shell"]);
}
