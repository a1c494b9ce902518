//! The guarantees of `--safe`, on each backend that this machine supports.
//!
//! Every file, socket and process that a confined tool accesses here belongs to the test.
#![cfg(target_os = "linux")]

mod consecutive_calls;
mod private_files;
mod sigkill;

use std::fs;
use std::net::{TcpListener, UdpSocket};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::net::{SocketAddr, UnixListener};

use crate::agent::get_message_texts;
use crate::support::model::{MockServer, Reply};
use crate::support::sandbox::{SYSTEM_PYTHON, for_each_backend, has_backend};
use crate::support::*;
use crate::tools::{
    build_lock_script, single_tool_command, wait_until_locked, wait_until_unlocked,
};
use crate::workspace::script_flow_command;

const PRELUDE: &str = r#"
import ctypes, json, os, socket, subprocess, sys
query = json.load(sys.stdin).get("query")
def succeeds(action, *args):
    try: action(*args)
    except OSError: return False
    return True
def write_file(path):
    with open(path, "w") as file: file.write("new")
def run_shell(line): return subprocess.run(line, shell=True, capture_output=True).returncode == 0
def connect(family, address): socket.socket(family).connect(address)
def report(**results): print(json.dumps({"allowed": " ".join(k for k in results if results[k])}))
"#;

/// Returns a run of a tool with the Python source `body`, in which `query` has the given value.
fn create_probe(env: &TestEnvironment, query: Value, body: &str) -> TestCommand {
    env.write_executable("tools/t.py", format!("#!{SYSTEM_PYTHON}{PRELUDE}{body}"));
    single_tool_command(env).input(json!({"query": query}))
}

#[track_caller]
fn assert_allowed(run: TestCommand, names: &str) {
    assert_eq!(run.run().parse_final_state()["allowed"], names);
}

#[test]
fn ineffective_flags_cause_an_error_or_warning() {
    let env = TestEnvironment::new();
    let run = |flags| script_flow_command(&env, &[":"]).args(flags).run();
    for flags in
        ["--deny-net", "--allow-read .", "--allow-write .", "--allow-env A", "--sandbox auto"]
    {
        run(flags).assert_fails_with(&[flags.split(' ').next().unwrap(), "--safe"]);
    }
    run("--safe --sandbox seatbelt").assert_fails_with(&["seatbelt"]);
    run("--safe --allow-env A=b").assert_fails_with(&["--allow-env"]);
    for_each_backend(|env, safe| {
        let run = script_flow_command(env, &[":"])
            .args(safe)
            .args("--allow-read absent --deny-net --verbose");
        let run = run.args("--allow-read /dev/stdin --allow-read /proc/self/root");
        let line = format!("Sandbox: {}, network denied", safe.rsplit(' ').next().unwrap());
        run.run().assert_success().assert_stderr_contains(&[
            "warning",
            "--allow-read absent",
            &line,
        ]);
    });
}

#[test]
fn only_allowed_variables_are_forwarded() {
    for_each_backend(|env, safe| {
        let body = "report(**{name: name != 'PWD' for name in sorted(os.environ)})";
        let run =
            create_probe(env, json!(0), body).env("LANG", "C.UTF-8").env("YES", "1").env("NO", "1");
        assert_allowed(
            run.args(safe).args("--allow-env YES --allow-env UNSET"),
            "HEDDLE_SANDBOX HEDDLE_WORKSPACE HEDDLE_WORKSPACE_BIN HOME LANG PATH TMPDIR YES",
        );
    });
}

#[test]
fn only_granted_paths_can_be_read() {
    for_each_backend(|env, safe| {
        let paths = json!({
            "cwd": env.write_file("here", ""), "home": env.write_file(env.home.join("key"), ""),
            "temporary": env.write_file(env.temp_directory.join("other"), ""), "file": env.write_file("../beside/one", ""),
            "neighbour": env.write_file("../beside/two", ""), "directory": env.write_file("../real/a/b", ""),
            "symlinked": env.path("../alias/a/b"),
        });
        symlink("real", env.path("../alias")).unwrap();
        let body = "os.symlink(query['home'], 'link')
results = {name: succeeds(open, os.path.normpath(path)) for name, path in query.items()}
report(**results, link=succeeds(open, 'link'), list=succeeds(os.listdir, os.path.dirname(query['home'])))";
        let run =
            create_probe(env, paths, body).args("--allow-read ../beside/one --allow-read ../alias");
        assert_allowed(run.args(safe), "cwd file directory symlinked");
    });
}

#[test]
fn working_directory_is_denied_for_a_bundle_or_if_it_is_home() {
    for_each_backend(|env, safe| {
        let paths = json!([env.write_file(".env", ""), env.write_file(env.home.join("key"), "")]);
        _ = create_probe(
            env,
            json!(0),
            "report(cwd=succeeds(open, query[0]), home=succeeds(open, query[1]))",
        );
        env.heddle_command("bundle flow.json --tools-dir tools -o a.heddle").run().assert_success();
        let run =
            |arguments| env.heddle_command(arguments).args(safe).input(json!({"query": paths}));
        assert_allowed(run("run a.heddle"), "");
        assert_allowed(run("run a.heddle --allow-read ."), "cwd");

        // A tool that is stored in the home directory does not expose it either.
        fs::rename(env.path("tools/t.py"), env.home.join("t.py")).unwrap();
        symlink(env.home.join("t.py"), env.path("tools/t.py")).unwrap();
        let from_home =
            run("run ../work/flow.json --tools-dir ../work/tools").current_dir(&env.home);
        assert_eq!(
            from_home.run().assert_stderr_contains(&["home", "--allow-read"]).parse_final_state()["allowed"],
            ""
        );
    });
}

#[test]
fn paths_without_a_write_grant_cannot_be_modified() {
    for_each_backend(|env, safe| {
        let targets =
            [env.write_file("readable/f", "old"), env.write_file(env.home.join("f"), "old")];
        let get_ctimes = || targets.each_ref().map(|it| fs::metadata(it).unwrap().ctime_nsec());
        let (before, out) = (get_ctimes(), env.write_file("out/f", "old"));
        let body = "
def try_operations(p):
    os.symlink(p, 'link'); linked = succeeds(os.chmod, 'link', 0o600); os.remove('link')
    return dict(write=succeeds(write_file, p), create=succeeds(write_file, p + '2'), truncate=succeeds(os.truncate, p, 0),
        empty=succeeds(os.open, p, os.O_TRUNC), chmod=succeeds(os.chmod, p, 0o600), linked=linked,
        fchmod=succeeds(lambda: os.fchmod(os.open(p, 0), 0o600)), times=succeeds(os.utime, p, (1, 1)),
        now=succeeds(os.utime, p), chown=succeeds(os.chown, p, -1, -1), link=succeeds(os.link, p, 'hard'),
        xattr=succeeds(os.setxattr, p, 'user.a', b'1'), move=succeeds(os.rename, p, p + '3'),
        remove=succeeds(os.remove, p))
readable, hidden = map(try_operations, query[:2])
report(**{k: readable[k] or hidden[k] for k in hidden}, granted=succeeds(write_file, query[2]))";
        let run = create_probe(env, json!([targets[0], targets[1], out]), body);
        assert_allowed(run.args(safe).args("--allow-write out --allow-read out"), "granted");
        assert_eq!((get_ctimes(), env.read_file("out/f")), (before, "new".into()));
    });
}

#[test]
fn common_file_operations_work_in_writable_directories() {
    for_each_backend(|env, safe| {
        env.write_tool("peer", "echo peer");
        env.write_file("notes/a", "old");
        let script = "set -e; for it in . $HOME $TMPDIR; do (cd $it; mkdir d; mkfifo d/pipe; \
            printf '#!/bin/sh\\necho ran' >d/go; chmod 755 d/go; touch -d @5 d/go; ln d/go hard; \
            ln -s hard soft; cp -p d/go copy; tar cf all.tar d; tar xof all.tar; mv d/go go; ./go; \
            stat -c %Y copy); done; peer; echo fd >/dev/stdout; head -c1 /dev/urandom >/dev/null; \
            printf new >notes/a";
        let state = script_flow_command(env, &[script])
            .args(safe)
            .args("--mount notes:rw")
            .run()
            .parse_final_state();
        assert_eq!(state["n0"], "ran 5 ran 5 ran 5 peer fd");
        assert!(
            env.read_file("notes/a") == "new" && env.list_directory(&env.temp_directory).is_empty()
        );
    });
}

#[test]
fn read_only_workspace_entries_override_a_wider_write_grant() {
    for_each_backend(|env, safe| {
        env.write_file("skills/deep/a", "old");
        env.write_file("one", "old");
        let body = "
chmod = [succeeds(os.chmod, p, 0o777) for p in ['skills', 'skills/deep/a', 'one', '.heddle/bin']]
succeeds(os.link, 'one', 'hard') and chmod.append(succeeds(os.chmod, 'hard', 0o777))
report(chmod=any(chmod), write=succeeds(write_file, 'skills/deep/a'), new=succeeds(write_file, 'skills/new'),
    remove=succeeds(os.remove, 'skills/deep/a'), file=succeeds(write_file, 'one'), bin=succeeds(write_file, '.heddle/bin/x'),
    regain=run_shell('unshare -r true'), read=succeeds(open, 'skills/deep/a'), beside=succeeds(write_file, 'mine'))";
        for extra_flags in ["", "--allow-write ../tmp", "--workspace kept"] {
            let run = create_probe(env, json!(0), body).args("--mount skills --mount one");
            assert_allowed(run.args(safe).args(extra_flags), "read beside");
        }
        assert_ne!(fs::metadata(env.path("kept/t/one")).unwrap().mode() & 0o200, 0);
    });
}

#[test]
fn calls_of_a_node_share_only_its_workspace() {
    for_each_backend(|env, safe| {
        env.write_file("one", "old");
        env.write_tool("modify", ": >mine; : >$HOME/mine; : >$TMPDIR/mine; mv in out; echo '{}'");
        env.write_tool("read", "echo \\\"$(cat in/one; ls mine $HOME/mine $TMPDIR/mine)\\\"");
        let calls = ["modify", "read"].map(|name| Reply::calls(&[(name, json!({}))]));
        let model = MockServer::with_replies(calls.into_iter().chain([Reply::text("done")]));
        let tools = ["modify", "read"].map(|name| build_server_tool(name, &[], &[]));
        let run = env
            .flow_command(&build_demo_flow([build_agent_node(build_agent("helper", &tools))]))
            .args(safe);
        run.args("--mount one:in/one --deny-net")
            .flag("--model-url", model.get_base_url())
            .run()
            .assert_success();
        let results = get_message_texts(&model, 2, "tool");
        assert!(results[0].contains("in/one, which is read-only"), "{results:?}");
        assert_eq!(results[1].trim_matches('"'), "oldmine");
    });
}

#[test]
fn deny_net_blocks_ip_and_outside_unix_sockets_are_always_blocked() {
    for_each_backend(|env, safe| {
        let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
        let udp = UdpSocket::bind("127.0.0.1:0").unwrap();
        let (path, name) = (env.home.join("socket"), env.home.to_str().unwrap());
        let address = SocketAddr::from_abstract_name(name).unwrap();
        let _unix =
            [UnixListener::bind(&path).unwrap(), UnixListener::bind_addr(&address).unwrap()];
        let ports = [tcp.local_addr(), udp.local_addr()].map(|it| it.unwrap().port());
        let body = "
tcp, udp, path, name, payload = query
succeeds(lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(payload.encode(), ('127.0.0.1', udp)))
report(tcp=succeeds(connect, socket.AF_INET, ('127.0.0.1', tcp)), path=succeeds(connect, socket.AF_UNIX, path),
    abstract=succeeds(connect, socket.AF_UNIX, '\\0' + name), pair=succeeds(socket.socketpair))";
        let run = |payload| {
            create_probe(env, json!([ports[0], ports[1], path, name, payload]), body).args(safe)
        };
        assert_allowed(run("deny").arg("--deny-net"), "pair");
        assert_allowed(run("open"), "tcp pair");
        let mut first = [0; 4];
        udp.recv(&mut first).unwrap();
        assert_eq!(&first, b"open");
    });
}

#[test]
fn other_processes_are_inaccessible() {
    for_each_backend(|env, safe| {
        let canary = env.program_command("sleep").arg("600").start();
        let body = "
import resource
child = subprocess.Popen(['sleep', '600']); child.terminate()
def can_read(pid, name): return succeeds(lambda: open(f'/proc/{pid}/{name}', 'rb').read(1))
def contains_secret(name):
    try: return b'SECRET' in open(f'/proc/{os.getppid()}/{name}', 'rb').read()
    except OSError: return False
report(own=child.wait() == -15, signal=succeeds(os.kill, query, 0), environ=can_read(query, 'environ'),
    memory=succeeds(open, f'/proc/{query}/mem'), files=succeeds(os.readlink, f'/proc/{query}/fd/0'),
    priority=succeeds(os.setpriority, 0, query, 19), reaper=contains_secret('environ') or contains_secret('cmdline'),
    limits=succeeds(resource.prlimit, query, resource.RLIMIT_CORE, (0, 0)))";
        let run =
            create_probe(env, json!(canary.id()), body).env("SECRET", "1").args("--set a=SECRET");
        assert_allowed(run.args(safe), "own");
    });
}

#[test]
fn tool_inherits_no_privilege_terminal_or_descriptor() {
    for_each_backend(|env, safe| {
        let body = "
status = dict(line.split(':', 1) for line in open('/proc/self/status'))
terminal = open('/proc/self/stat').read().rsplit(')')[-1].split()[4]
report(capability=int(status['CapEff'], 16) + int(status['CapPrm'], 16), terminal=terminal != '0',
    setuid=int(status['NoNewPrivs']) == 0, inherited_fd=any(succeeds(os.fstat, n) for n in range(3, 64)),
    ring=ctypes.CDLL(None).syscall(425, 1, ctypes.create_string_buffer(120)) >= 0, ran=True)";
        _ = create_probe(env, json!(0), body);
        let line = format!("exec \"$0\" run flow.json --tools-dir tools {safe} 7<flow.json");
        let run = env.program_command("sh").arg("-c").arg(line).arg(HEDDLE);
        assert_eq!(run.start_on_terminal().wait_for_exit().parse_final_state()["allowed"], "ran");
    });
}

#[test]
fn no_process_outlives_the_call_or_heddle() {
    for termination in ["exit", "timeout", "TERM", "KILL"] {
        for_each_backend(|env, safe| {
            let rest = if termination == "exit" { "echo '{}'" } else { "sleep 600" };
            let lock = env.write_file("open/lock", "");
            env.write_tool(
                "t",
                &format!(
                    "trap '' TERM; {}; (setsid sleep 600 &); {rest}",
                    build_lock_script(&lock)
                ),
            );
            let timeout = if termination == "timeout" { "1" } else { "unlimited" };
            let run = single_tool_command(env)
                .args(safe)
                .args("--allow-write open")
                .flag("--tool-timeout", timeout);
            let mut running = run.start();
            if let "TERM" | "KILL" = termination {
                wait_until_locked(env, "open/lock");
                running.send_signal(termination);
            }
            let output = running.wait_for_exit();
            assert_eq!(output.exit_code == 0, termination == "exit", "{output}");
            wait_until_unlocked(env, "open/lock");
            assert!(termination == "KILL" || env.list_directory(&env.temp_directory).is_empty());
        });
    }
}

#[test]
fn unreadable_interpreter_error_names_the_flag() {
    for_each_backend(|env, safe| {
        let interpreter = env.write_executable(env.home.join("bin/lang"), "#!/bin/sh\necho '{}'\n");
        env.write_executable("tools/t", format!("#!{}\n", interpreter.display()));
        single_tool_command(env).args(safe).run().assert_fails_with(&["--allow-read"]);
        single_tool_command(env)
            .args(safe)
            .flag("--allow-read", env.home.join("bin").display())
            .run()
            .assert_success();
    });
}

#[test]
fn parallel_calls_do_not_see_each_other() {
    for_each_backend(|env, safe| {
        env.write_file("data/a", "a");
        _ = script_flow_command(
            env,
            &["echo mine >f; chmod 600 f; cat data/a ../heddle-work-*/f || cat f"],
        );
        let run =
            env.heddle_command("run flow.json --tools-dir tools --mount data --input-lines -");
        let output = run.args(safe).stdin("{}\n".repeat(48)).run().assert_success();
        assert_eq!(output.stdout.matches("\"amine\"").count(), 48, "{output}");
        assert!(env.list_directory(&env.temp_directory).is_empty());
    });
}

#[test]
fn without_namespaces_auto_falls_back_and_native_fails() {
    if !has_backend("native") || !has_backend("landlock") {
        return;
    }
    let env = TestEnvironment::new();
    let key = env.write_file(env.home.join("key"), "");
    _ = script_flow_command(&env, &[&format!("cat {} || echo hidden", key.display())]);
    let run = |flags| {
        // The limit belongs to the new namespace, and has no effect outside it.
        let script = "echo 0 >/proc/sys/user/max_user_namespaces && exec \"$@\"";
        let inside = env.program_command("unshare").args("-r sh -c").arg(script).arg("sh");
        let heddle = inside.arg(HEDDLE);
        heddle.args("run flow.json --tools-dir tools --safe").args(flags).run()
    };
    assert_eq!(
        run("").assert_stderr_contains(&["landlock", "user namespace"]).parse_final_state()["n0"],
        "hidden"
    );
    run("--sandbox native").assert_fails_with(&["user namespace", "--sandbox"]);
}

#[test]
fn tool_opens_its_own_pseudoterminal_but_not_heddles() {
    for_each_backend(|env, safe| {
        let body = "
import pty
outer = succeeds(open, os.environ['OUTER_TTY']) or succeeds(open, '/dev/tty')
master, slave = pty.openpty()
os.write(slave, b'ping')
pid, child_master = pty.fork()
if pid == 0: os._exit(not succeeds(open, '/dev/tty'))
report(outer=outer, is_tty=os.isatty(slave), echo=os.read(master, 4) == b'ping',
    controlling=os.waitpid(pid, 0)[1] == 0)";
        _ = create_probe(env, json!(0), body);
        let script = format!(
            "OUTER_TTY=$(tty) exec \"$0\" run flow.json --tools-dir tools {safe} --allow-env OUTER_TTY"
        );
        let run = env.program_command("sh").arg("-c").arg(script).arg(HEDDLE);
        let state = run.start_on_terminal().wait_for_exit().parse_final_state();
        assert_eq!(state["allowed"], "is_tty echo controlling");
    });
}

#[test]
fn variable_reaches_a_loopback_url_only_with_allow_env() {
    for_each_backend(|env, safe| {
        let server = MockServer::with_replies([Reply::text("done")]);
        let mut request = build_node("ApiNode", "send");
        (request["url"], request["http_method"]) = (json!(server.get_base_url()), json!("GET"));
        request["sensitive_headers"] = json!({"X-Token": "$TOKEN"});
        let mut prompt = build_llm_node("ask", "hello");
        prompt["llm_config"]["component_type"] = json!("OpenAiCompatibleConfig");
        prompt["llm_config"]["url"] = json!(server.get_base_url());
        prompt["llm_config"]["api_key"] = json!("$TOKEN");
        let run = |node: &Value| {
            env.flow_command(&build_demo_flow([node.clone()]))
                .args(safe)
                .env("TOKEN", "canary-value")
        };
        for node in [&request, &prompt] {
            run(node).run().assert_fails_with(&["--allow-env TOKEN"]);
        }
        run(&prompt).args("--allow-env TOKEN").run().assert_success();
    });
}
