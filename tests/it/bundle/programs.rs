//! What a bundle's programs need from the machine: server scripts, interpreters and extensions.

use std::env::consts::ARCH;

use super::*;
use crate::support::sandbox::for_each_backend;

/// An MCP server whose one tool returns its arguments, with each file replaced by its content.
const SERVER: &str = r#"#!/bin/sh
text=$(for argument; do cat "${argument#--config=}" 2>/dev/null || printf %s "$argument"; done)
while read -r line; do
  id=${line#*\"id\":}; id=${id%%[,\}]*}
  case $line in
    *'"initialize"'*) result='"result":{"protocolVersion":"2025-06-18","capabilities":{}}' ;;
    *tools/call*) result='"result":{"content":[],"structuredContent":{"saw":"'$text'"}}' ;;
    *'"id"'*) result='"error":{"code":-32601,"message":"unknown"}' ;;
    *) continue ;;
  esac
  echo "{\"jsonrpc\":\"2.0\",\"id\":$id,$result}"
done
"#;

fn write_server_flow(env: &TestEnvironment, transport: Value) {
    let transport = build_component("StdioTransport", "files").with(transport);
    let tool = build_component("MCPTool", "read").with(json!({"client_transport": transport}));
    env.write_json(
        "flow.json",
        &build_demo_flow([build_node("ToolNode", "step").with(json!({"tool": tool}))]),
    );
}

#[test]
fn a_tools_path_names_the_same_file_from_a_flow_a_project_and_a_bundle() {
    let env = TestEnvironment::new();
    env.write_executable("kit/mcp/server.sh", SERVER);
    env.write_file("kit/a", "A");
    env.write_json("bundle.json", &json!({"flow": "flow.json", "toolsDir": "kit"}));
    for transport in [
        json!({"command": "tools/mcp/server.sh", "args": ["./tools/a", "--config=tools/a", "tools"]}),
        json!({"command": "sh", "args": ["server.sh", "../a", "tools/a", "tools"], "cwd": "tools/mcp"}),
    ] {
        write_server_flow(&env, transport);
        env.heddle_command("bundle .").run().assert_success();
        for source in ["flow.json --tools-dir kit --start-servers", ".", "demo.heddle"] {
            assert_eq!(
                env.heddle_command("run").args(source).run().parse_final_state()["saw"],
                "AAtools"
            );
        }
    }
}

#[test]
fn a_server_file_that_is_not_in_the_bundle_does_not_pack() {
    let env = create_author_environment();
    for name in ["server.py", "start", "app/__main__.py"] {
        env.write_executable(name, SERVER);
    }
    for (command, args, missing_file) in [
        ("python3", json!(["-u", "server.py"]), "server.py"),
        ("python3.12", json!([env.path("server.py")]), "server.py"),
        ("python3", json!(["-m", "app"]), "app/__main__.py"),
        ("node", json!(["dist/index.js"]), "dist/index.js"),
        ("uv", json!(["run", "server.py"]), "server.py"),
        ("sh", json!(["start"]), "start"),
        ("./start", json!([]), "./start"),
        (env.path("start").to_str().unwrap(), json!([]), "start"),
        ("serve", json!(["tools/absent"]), "tools/absent"),
    ] {
        write_server_flow(&env, json!({"command": command, "args": args}));
        assert_pack_fails(&env, "", &[missing_file, "not in the bundle"]);
    }
    for (command, args) in [
        ("python3", json!(["mounted/server.py", "--output", "new.py"])),
        ("uv", json!(["--directory", "mounted", "run", "server.py"])),
        ("python3", json!(["-m", "installed_module"])),
        ("npx", json!(["-y", "chart.js"])),
        ("node", json!(["/usr/lib/node_modules/a/index.js"])),
    ] {
        write_server_flow(&env, json!({"command": command, "args": args}));
        env.heddle_command(PACK).args("--mount server.py:mounted/server.py").run().assert_success();
    }
}

#[test]
fn an_interpreter_in_a_virtual_environment_does_not_pack() {
    let env = create_author_environment();
    env.write_file("my env/pyvenv.cfg", "");
    env.write_file("env/pyvenv.cfg", "");
    let [spaced_python, python] =
        ["my env", "env"].map(|name| env.path(name).join("bin/python").display().to_string());
    for script in [
        format!("#!{python} -u\n"),
        format!("#!/usr/bin/env {python}\n"),
        format!("#!/bin/sh\n'''exec' \"{spaced_python}\" \"$0\" \"$@\"\n' '''\n"),
    ] {
        env.write_executable("tools/lib/helper.py", script);
        assert_pack_fails(&env, "", &["tools/lib/helper.py", "virtual environment"]);
    }
    write_server_flow(&env, json!({"command": python}));
    assert_pack_fails(&env, "--exclude lib", &["files", "virtual environment"]);
}

#[test]
#[cfg(target_os = "linux")]
fn compiled_extensions_imply_an_interpreter_version_and_a_platform() {
    let env = create_author_environment();
    env.write_executable("bin/python3", "#!/bin/sh\necho Python 3.98.1");
    env.write_executable("bin/node", "#!/bin/sh\necho 200");
    let path = format!("{}:{}", env.path("bin").display(), std::env::var("PATH").unwrap());
    let env = env.env("PATH", path);
    let check_files = |files: &[(&str, &[u8])], expected_reason: Option<&str>| {
        let _ = std::fs::remove_dir_all(env.path("tools/node_modules"));
        files.iter().for_each(|(name, content)| {
            drop(env.write_file(format!("tools/node_modules/a/{name}"), content))
        });
        env.heddle_command(PACK).run().assert_success();
        let (doctor, run) = (
            env.heddle_command("doctor demo.heddle").run(),
            env.heddle_command("run demo.heddle").run(),
        );
        match expected_reason {
            Some(reason) => drop((
                doctor.assert_exit_code(1).assert_stdout_contains(&[reason]),
                run.assert_fails_with(&[reason]),
            )),
            None => drop((
                doctor.assert_success().assert_stdout_contains(&["extensions"]),
                run.assert_success(),
            )),
        }
    };
    let [matching, older] =
        ["398", "397"].map(|tag| format!("x.cpython-{tag}-{ARCH}-linux-gnu.so"));
    let mach_o: &[u8] = b"\xcf\xfa\xed\xfe\x0c\0\0\x01";
    check_files(&[(&matching, b"")], None);
    check_files(&[(&older, b"")], Some("Python 3.97, and python3 is 3.98.1"));
    check_files(&[(&older, b""), (&matching, b"")], None);
    check_files(&[("x.cpython-398-s390x-linux-gnu.so", b"")], Some("s390x"));
    check_files(&[("x.cpython-398-darwin.so", b"")], Some("macos"));
    check_files(&[("x.abi3.so", mach_o)], Some("macos"));
    check_files(&[("x.node", mach_o)], Some("macos"));
    check_files(
        &[("darwin/x.node", mach_o), ("linux/x.node", b"node_register_module_v200\0")],
        None,
    );
    check_files(&[("x.node", b"node_register_module_v115\0")], Some("NODE_MODULE_VERSION 115"));
}

#[test]
fn under_safe_programs_are_looked_up_on_the_path_of_tools() {
    for_each_backend(|env, safe_flags| {
        env.write_json("flow.json", &build_demo_flow([build_tool_node("look")]));
        env.write_executable("tools/look", "#!/usr/bin/env private-shell\n");
        env.write_executable(env.home.join("bin/private-shell"), "#!/bin/sh\necho {}");
        env.heddle_command(PACK)
            .flag("--requires", json!([{"binary": "private-shell"}]))
            .run()
            .assert_success();
        let bin = env.home.join("bin");
        let path = format!("{}:/usr/bin:/bin", bin.display());
        let run = |arguments: &str| env.heddle_command(arguments).env("PATH", &path);
        let safe_run = || run("run demo.heddle").args(safe_flags);
        run("run demo.heddle").run().assert_success();
        safe_run().run().assert_fails_with(&["binary private-shell", "tool look", "--allow-read"]);
        safe_run().args("--allow-env PATH").run().assert_fails_with(&["binary private-shell"]);
        safe_run().args("--allow-env PATH --allow-read").arg(&bin).run().assert_success();
        run("doctor demo.heddle").run().assert_success();
        run("doctor demo.heddle --safe")
            .run()
            .assert_exit_code(1)
            .assert_stdout_contains(&["tools' PATH"]);
    });
}
