//! Services: their lifecycle, confinement and validation, and projects that carry a model server.
#![cfg(target_os = "linux")]

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::{Path, PathBuf};

use crate::support::model::{MockServer, Reply};
use crate::support::sandbox::{SYSTEM_PYTHON, for_each_backend, has_backend};
use crate::support::*;

/// Makes the service hold a lock on its file `weights` for as long as it runs.
const LOCK_SETUP: &str = "import fcntl; lock = open(sys.argv[2]); fcntl.flock(lock, fcntl.LOCK_EX)";

fn create_environment() -> Option<TestEnvironment> {
    (!is_program_missing(SYSTEM_PYTHON)).then(TestEnvironment::new)
}

/// Writes the service's files and returns its declaration. It runs the Python source `setup` first.
fn write_service(env: &TestEnvironment, setup: &str) -> Value {
    let source = include_str!("../data/service.py");
    env.write_executable("tools/llm/server.py", format!("#!{SYSTEM_PYTHON}\n{source}"));
    env.write_file("tools/llm/weights", "packed");
    let command = ["tools/llm/server.py", "{{port}}", "tools/llm/weights", setup];
    json!({"name": "llm", "command": command, "readyPath": "/health"})
}

fn build_request_node(name: &str, url: &str) -> Value {
    let mut node = build_node("ApiNode", name);
    (node["url"], node["http_method"]) = (json!(url), json!("GET"));
    node
}

fn build_model_node() -> Value {
    let mut node = build_llm_node("ask", "hello");
    node["llm_config"]["component_type"] = json!("OpenAiCompatibleConfig");
    node["llm_config"]["url"] = json!("service://llm/v1");
    node
}

fn create_run(env: &TestEnvironment, service: &Value, nodes: &[Value]) -> TestCommand {
    env.flow_command(&build_demo_flow(nodes.to_vec())).flag("--services", json!([service]))
}

/// Returns the service's report from the final state of a run of [`build_model_node`].
fn parse_report(state: &Value) -> Value {
    serde_json::from_str(state["generated_text"].as_str().unwrap()).unwrap()
}

fn is_service_running(env: &TestEnvironment) -> bool {
    File::open(env.path("tools/llm/weights")).unwrap().try_lock_shared().is_err()
}

#[test]
fn models_mcp_and_api_nodes_of_all_input_lines_share_one_instance() {
    let Some(env) = create_environment() else { return };
    let service =
        write_service(&env, &format!("{LOCK_SETUP}; open(os.environ['LOG'], 'a').write('start ')"));
    let mut mcp_node = build_tool_node("report");
    mcp_node["tool"]["component_type"] = json!("MCPTool");
    mcp_node["tool"]["client_transport"] = build_component("StreamableHTTPTransport", "mcp");
    mcp_node["tool"]["client_transport"]["url"] = json!("service://LLM/mcp");
    let nodes =
        [mcp_node, build_request_node("status", "service://llm/report"), build_model_node()];
    let run = create_run(&env, &service, &nodes).env("LOG", env.path("log"));
    // A proxy must not receive requests to a service.
    let run = run.env("http_proxy", MockServer::with_replies([]).get_base_url());
    let states = run
        .args("--input-lines -")
        .stdin("{}\n".repeat(8))
        .run()
        .assert_success()
        .parse_stdout_lines();
    assert_eq!(states.len(), 8);
    assert!(states.iter().all(|state| parse_report(state) == parse_report(&states[0])));
    assert_eq!(env.read_file("log"), "start ");
    assert!(!is_service_running(&env) && env.list_directory(&env.temp_directory).is_empty());
}

#[test]
fn packed_service_resolves_tools_paths_in_arguments_and_environment() {
    let Some(env) = create_environment() else { return };
    let setup = "report['read'] = [open(path).read() for path in [*os.environ['FILES'].split(':'), 'tools/llm/weights']]";
    let mut service = write_service(&env, setup);
    service["env"] = json!({"FILES": "tools/llm/weights:./tools/llm/weights", "NO_PROBE": 1});
    service.as_object_mut().unwrap().remove("readyPath");
    env.write_json("flow.json", &build_demo_flow([build_model_node()]));
    env.write_json("services.json", &json!([service]));
    let pack = "bundle flow.json --tools-dir tools --services @services.json -o a.heddle";
    env.heddle_command(pack).run().assert_success();
    fs::remove_dir_all(env.path("tools")).unwrap();
    let state = env.heddle_command("run a.heddle").run().parse_final_state();
    assert_eq!(parse_report(&state)["read"], json!(["packed", "packed", "packed"]));
    let report = env.heddle_command("inspect a.heddle --json").run().parse_stdout();
    assert_eq!(report["services"][0]["command"], service["command"]);
    env.heddle_command("inspect a.heddle")
        .run()
        .assert_stdout_contains(&["llm: tools/llm/server.py {{port}}"]);
}

#[test]
fn project_run_uses_a_large_service_file_in_place() {
    for_each_backend(|env, safe| {
        let mut service = write_service(
            env,
            "report['model'] = [os.path.realpath(os.environ['MODEL']), len(open(os.environ['MODEL']).read())]",
        );
        service["env"] = json!({"MODEL": "tools/model.gguf"});
        let model_path = env.write_file("tools/model.gguf", vec![b'w'; 2 << 20]);
        env.write_json("flow.json", &build_demo_flow([build_model_node()]));
        env.write_json(
            "bundle.json",
            &json!({"flow": "flow.json", "toolsDir": "tools", "services": [service]}),
        );
        let state = env.heddle_command("run .").args(safe).run().parse_final_state();
        assert_eq!(parse_report(&state)["model"], json!([model_path, 2 << 20]));
    });
}

#[test]
fn exit_or_start_timeout_fails_the_run_with_the_end_of_stderr() {
    let Some(env) = create_environment() else { return };
    let service = write_service(&env, "print('x' * 300000); sys.exit('y' * 300000 + 'bad tensor')");
    let output = create_run(&env, &service, &[build_model_node()]).run();
    output.assert_fails_with(&[
        "service \"llm\" exited with status 1 before it was ready",
        "bad tensor",
    ]);

    let service = write_service(&env, "");
    let output =
        create_run(&env, &service, &[build_request_node("crash", "service://llm/crash")]).run();
    output.assert_fails_with(&["exited with status 3", "out of memory"]);

    let service = json!({"name": "llm", "command": ["sleep", 600], "startTimeout": 0.1});
    let output = create_run(&env, &service, &[build_model_node()]).run();
    output.assert_fails_with(&["startTimeout of 0.1 s", "pass {{port}}"]);
}

#[test]
fn input_line_after_a_crash_gets_a_new_instance() {
    let Some(env) = create_environment() else { return };
    let mut node = build_request_node("get", "service://llm/{{query}}");
    node["inputs"] = build_properties(&["query"]);
    let run = create_run(&env, &write_service(&env, ""), &[node])
        .args("--input-lines - --max-parallel 1");
    let output =
        run.stdin("{\"query\": \"crash\"}\n{\"query\": \"report\"}\n").run().assert_exit_code(1);
    let lines: Vec<_> = output.stdout.lines().collect();
    assert!(lines[0].contains("out of memory") && lines[1].contains("packed"), "{output}");
}

#[test]
fn service_ends_when_heddle_is_terminated_or_killed() {
    let Some(env) = create_environment() else { return };
    let service = write_service(&env, &format!("{LOCK_SETUP}; import time; time.sleep(60)"));
    for signal in ["TERM", "KILL"] {
        let mut heddle = create_run(&env, &service, &[build_model_node()]).start();
        wait_until(|| is_service_running(&env), || "the service to start".into());
        heddle.send_signal(signal).wait_for_exit();
        wait_until(|| !is_service_running(&env), || format!("the service to end after {signal}"));
    }
}

#[test]
fn detached_child_of_a_service_ends_after_a_normal_exit() {
    let Some(env) = create_environment() else { return };
    let spawn_child =
        "import subprocess; subprocess.Popen(['sleep', '60'], stdin=lock, start_new_session=True)";
    let service = write_service(&env, &format!("{LOCK_SETUP}; {spawn_child}"));
    create_run(&env, &service, &[build_model_node()]).run().assert_success();
    assert!(!is_service_running(&env));
}

#[test]
fn only_a_run_that_uses_the_service_starts_it() {
    let Some(env) = create_environment() else { return };
    let service = write_service(&env, &format!("open({:?}, 'w')", env.path("started")));
    let model = MockServer::with_replies([Reply::text("other")]);
    let run = || create_run(&env, &service, &[build_model_node()]);
    run()
        .flag("--model-url", model.get_base_url())
        .args("--record calls.jsonl")
        .run()
        .assert_success();
    run().args("--replay calls.jsonl").run().assert_success();
    for command in ["validate", "doctor --probe"] {
        let check = env.heddle_command(command).args("flow.json --tools-dir tools");
        check.flag("--services", json!([service])).run().assert_success();
    }
    assert!(!env.exists("started"));
}

#[test]
fn confined_service_is_reachable_and_reaches_only_what_is_granted() {
    for_each_backend(|env, safe| {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (port, key_path) =
            (listener.local_addr().unwrap().port(), env.write_file(env.home.join("key"), ""));
        let setup = format!(
            "report['access'] = [can_connect({port}), succeeds(open, {key_path:?}), 'SECRET' in os.environ, \
             succeeds(open, sys.argv[2], 'a')]"
        );
        let service = write_service(env, &setup);
        let run = || {
            create_run(
                env,
                &service,
                &[build_model_node(), build_request_node("status", "service://llm/")],
            )
            .args(safe)
            .env("SECRET", "1")
        };
        assert_eq!(
            parse_report(&run().run().parse_final_state())["access"],
            json!([true, false, false, false])
        );
        let output = run().arg("--deny-net").run();
        if safe.ends_with("native") {
            assert_eq!(
                parse_report(&output.parse_final_state())["access"],
                json!([false, false, false, false])
            );
        } else {
            output
                .assert_fails_with(&["cannot run a service under --deny-net", "--sandbox native"]);
        }

        let mut node = build_model_node();
        node["llm_config"]["api_key"] = json!("$SECRET");
        create_run(env, &service, &[node])
            .args(safe)
            .env("SECRET", "1")
            .run()
            .assert_fails_with(&["--allow-env SECRET"]);
    });
}

#[test]
fn validate_names_each_invalid_declaration() {
    let env = TestEnvironment::new();
    let service = write_service(&env, "");
    env.write_json("flow.json", &build_demo_flow([build_model_node()]));
    for (field, value, expected) in [
        ("name", json!("other"), "the service \"llm\" is not declared"),
        ("name", json!("a/b"), "services[0].name"),
        ("command", json!("tools/llm/server.py --port 1"), "services[0].command"),
        ("command", json!(["tools/llm/weights"]), "not executable"),
        (
            "command",
            json!(["sh", "--model=tools/absent.gguf"]),
            "\"tools/absent.gguf\" is not in the tools",
        ),
        ("command", json!(["tools/../flow.json"]), "is not in the tools directory"),
        ("command", json!(["bin/server"]), "relative path outside tools/"),
        ("env", json!({"A": ["b"]}), "services[0].env"),
        ("readyPath", json!("health"), "starts with /"),
        ("startTimeout", json!(0), "positive number"),
        ("ready", json!("/"), "no field \"ready\""),
    ] {
        let mut service = service.clone();
        service[field] = value;
        let validate = env.heddle_command("validate flow.json --tools-dir tools");
        validate.flag("--services", json!([service])).run().assert_fails_with(&[expected]);
    }
}

/// Compiles `llama/bin/llama-server`, which needs `llama/lib/libouter.so.1`, which needs
/// `libinner.so`, and which executes the Python service.
fn compile_server(env: &TestEnvironment) {
    env.write_file("inner.c", "int inner(void) { return 0; }");
    env.write_file("outer.c", "int inner(void); int outer(void) { return inner(); }");
    let source = json!(include_str!("../data/service.py"));
    let exec = format!(
        "execl({SYSTEM_PYTHON:?}, {SYSTEM_PYTHON:?}, \"-c\", {source}, argv[6], argv[2], NULL)"
    );
    let declarations = "#include <unistd.h>
int outer(void);";
    env.write_file(
        "main.c",
        format!("{declarations} int main(int argc, char **argv) {{ return outer() || {exec}; }}"),
    );
    let build = "mkdir -p llama/bin llama/lib && cc -shared -fPIC inner.c -o llama/lib/libinner.so && \
        cc -shared -fPIC outer.c -Lllama/lib -linner -Wl,-soname,libouter.so.1,-rpath,'$ORIGIN' -o llama/lib/libouter.so.1.0 && \
        ln -s libouter.so.1.0 llama/lib/libouter.so.1 && \
        cc main.c llama/lib/libouter.so.1 -Wl,-rpath,'$ORIGIN/../lib',-rpath-link,llama/lib -o llama/bin/llama-server";
    env.program_command("sh").arg("-c").arg(build).run().assert_success();
}

#[test]
fn init_collects_libraries_and_doctor_reports_what_the_machine_lacks() {
    let Some(env) = create_environment().filter(|_| !is_program_missing("cc")) else { return };
    compile_server(&env);
    let init = |arguments| {
        env.heddle_command("init site --llama-server llama/bin/llama-server").args(arguments).run()
    };
    init("").assert_fails_with(&["--gguf"]);
    init("--gguf main.c").assert_fails_with(&["main.c is not a GGUF file"]);
    env.write_file("model.gguf", "GGUF weights");
    init("--gguf model.gguf").assert_success();
    assert_eq!(
        env.list_directory("site/tools/llama"),
        ["libinner.so", "libouter.so.1", "llama-server"]
    );
    fs::remove_dir_all(env.path("llama")).unwrap();
    env.heddle_command("run site").run().assert_success().assert_stdout_contains(&["GGUF weights"]);

    let pack_and_check = || {
        env.heddle_command("bundle site -o site.heddle").run().assert_success();
        env.heddle_command("doctor site.heddle").run()
    };
    pack_and_check().assert_success().assert_stdout_contains(&["service llm"]);
    fs::remove_file(env.path("site/tools/llama/libinner.so")).unwrap();
    pack_and_check()
        .assert_exit_code(1)
        .assert_stdout_contains(&["libinner.so is missing", "libouter.so.1"]);
    env.heddle_command("run site.heddle")
        .run()
        .assert_fails_with(&["libinner.so", "heddle doctor"]);

    const EM_RISCV: u8 = 243;
    let mut program = fs::read(env.path("site/tools/llama/llama-server")).unwrap();
    program[18] = EM_RISCV;
    env.write_executable("site/tools/llama/llama-server", program);
    pack_and_check()
        .assert_exit_code(1)
        .assert_stdout_contains(&["riscv64", std::env::consts::ARCH]);
    env.heddle_command("run site.heddle").run().assert_fails_with(&["heddle doctor"]);
}

/// Uses a stub server, or a real one if `LLAMA_SERVER` and `GGUF` are set.
#[test]
fn air_gapped_walkthrough_runs_in_a_network_namespace() {
    if !has_backend("native") || ["cc", "ssh-keygen"].into_iter().any(is_program_missing) {
        return;
    }
    let env = TestEnvironment::new();
    compile_server(&env);
    let get_path = |variable, stub: PathBuf| std::env::var_os(variable).map_or(stub, PathBuf::from);
    let server = get_path("LLAMA_SERVER", env.path("llama/bin/llama-server"));
    let model = get_path("GGUF", env.write_file("stub.gguf", "GGUF"));
    let blocks =
        include_str!("../../docs/guides/air-gapped.md").split("```sh walkthrough\n").skip(1);
    let scripts: Vec<_> = blocks.map(|block| block.split("```").next().unwrap()).collect();
    let (site_script, build_scripts) = scripts.split_last().unwrap();
    let binary_directory = Path::new(HEDDLE).parent().unwrap().display();
    let path = format!("{binary_directory}:{}", std::env::var("PATH").unwrap());
    let build = env.program_command("sh").arg("-ec").arg(build_scripts.concat());
    build.env("PATH", path).env("LLAMA_SERVER", server).env("GGUF", model).run().assert_success();

    ["assistant", "llama"].iter().for_each(|name| fs::remove_dir_all(env.path(name)).unwrap());
    let output =
        env.program_command("unshare").args("-cn sh -ec").arg(site_script).run().assert_success();
    assert!(!output.stdout.trim().is_empty(), "{output}");
}
