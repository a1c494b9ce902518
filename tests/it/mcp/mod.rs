//! MCP tools and toolboxes, against the scripted server in `tests/data`.

mod elicitation;
mod lifecycle;

use crate::support::model::{MockServer, Reply};
use crate::support::*;

const SERVER: &str = include_str!("../../data/mcp_server.py");

/// Returns an environment that contains the server, or `None` if Python is missing.
fn create_server_environment() -> Option<TestEnvironment> {
    let environment = TestEnvironment::new();
    environment.write_executable("server.py", SERVER);
    let journal = environment.path("journal.jsonl");
    (!is_program_missing("python3")).then(|| environment.env("JOURNAL", journal.display()))
}

fn build_stdio_transport() -> Value {
    build_node("StdioTransport", "link").with(json!({"command": "./server.py", "args": ["stdio"]}))
}

/// Starts the server over HTTP, and returns it with a transport to `path`.
fn start_http_server(environment: &TestEnvironment, path: &str) -> (RunningCommand, Value) {
    let mut server = environment.program_command("python3").args("server.py http").start();
    let url =
        format!("http://127.0.0.1:{}{path}", server.wait_for_output("\n").get_stdout().trim());
    let kind = if path == "/sse" { "SSETransport" } else { "StreamableHTTPTransport" };
    (server, build_node(kind, "link").with(json!({"url": url})))
}

/// Returns a flow that calls each of `tools` in order over one transport, with the input `word`.
fn build_calling_flow(transport: &Value, tools: &[&str]) -> Value {
    let step = |name: &&str| {
        let transport = json!({"$component_ref": "link"});
        let fields = json!({"client_transport": transport, "inputs": build_properties(&["word:string=\"weft\""])});
        build_node("ToolNode", name)
            .with(json!({"tool": build_component("MCPTool", name).with(fields)}))
    };
    let mut flow = build_demo_flow(tools.iter().map(step));
    flow["$referenced_components"]["link"] = transport.clone();
    flow
}

fn build_call_command(
    environment: &TestEnvironment,
    transport: &Value,
    tools: &[&str],
) -> TestCommand {
    environment.flow_command(&build_calling_flow(transport, tools)).arg("--start-servers")
}

fn build_toolbox_command(
    environment: &TestEnvironment,
    model: &MockServer,
    fields: Value,
) -> TestCommand {
    let toolbox = build_component("MCPToolBox", "box")
        .with(json!({"client_transport": build_stdio_transport()}));
    let fields =
        json!({"llm_config": model.build_llm_config(), "toolboxes": [toolbox.with(fields)]});
    environment
        .flow_command(&build_demo_flow([build_agent_node(build_agent("clerk", &[]).with(fields))]))
        .arg("--start-servers")
}

fn read_server_journal(environment: &TestEnvironment) -> Vec<Value> {
    environment
        .read_file("journal.jsonl")
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// Returns the method of each received message, or else its HTTP method.
fn list_received_methods(environment: &TestEnvironment) -> Vec<String> {
    let method = |entry: &Value| {
        entry["message"]["method"].as_str().or(entry["verb"].as_str()).map(String::from)
    };
    read_server_journal(environment).iter().filter_map(method).collect()
}

#[test]
fn a_stdio_server_starts_once_and_ends_with_the_run() {
    let Some(environment) = create_server_environment() else { return };
    let output =
        build_call_command(&environment, &build_stdio_transport(), &["environment", "shout"])
            .input(json!({"private": 1}))
            .run();
    assert_eq!(
        output.assert_stderr_contains(&["./server.py stdio"]).parse_final_state()["result"],
        "WEFT"
    );
    let calls =
        ["server/discover", "initialize", "notifications/initialized", "tools/call", "tools/call"];
    assert_eq!(list_received_methods(&environment), [&calls[..], &["(end of input)"]].concat());
    assert_eq!(
        read_server_journal(&environment)[4]["message"]["params"],
        json!({"name": "shout", "arguments": {"word": "weft"}})
    );
    assert_eq!(environment.list_directory(&environment.temp_directory), [""; 0]);
}

#[test]
fn a_stdio_server_gets_its_env_and_cwd() {
    let Some(environment) = create_server_environment() else { return };
    environment.write_file("sub/file", "");
    let transport =
        build_stdio_transport().with(json!({"cwd": "sub", "env": {"LEVEL": "log-$VERBOSITY"}}));
    let state = build_call_command(&environment, &transport, &["environment"])
        .env("VERBOSITY", "debug")
        .run()
        .parse_final_state();
    assert_eq!(
        (&state["cwd"], &state["level"]),
        (&json!(environment.path("sub")), &json!("log-debug"))
    );
    build_call_command(&environment, &transport, &["environment"])
        .run()
        .assert_fails_with(&["VERBOSITY"]);
    build_call_command(
        &environment,
        &build_stdio_transport().with(json!({"cwd": "absent"})),
        &["environment"],
    )
    .run()
    .assert_fails_with(&["cwd", "absent"]);
}

#[test]
fn a_server_in_the_tools_directory_is_packed_and_starts_in_a_workspace() {
    let Some(environment) = create_server_environment() else { return };
    environment.write_executable("tools/small.py", SERVER);
    environment.write_file("data/file", "");
    let transport = build_stdio_transport().with(json!({"command": "small", "cwd": "data"}));
    environment.write_json("flow.json", &build_calling_flow(&transport, &["environment"]));
    environment
        .heddle_command("bundle flow.json --tools-dir tools --mount data -o a.heddle")
        .run()
        .assert_success();
    let state = environment.heddle_command("run a.heddle").run().parse_final_state();
    let directory = std::path::Path::new(state["cwd"].as_str().unwrap());
    assert!(
        directory.starts_with(&environment.temp_directory)
            && directory.ends_with("data")
            && !directory.exists(),
        "{state}"
    );
}

#[test]
fn a_server_writes_back_only_if_the_run_succeeds_without_a_conflict() {
    for (tool, source_change, exit_code, expected) in [
        ("shout", ":", 0, "new"),
        ("fail", ":", 1, "old"),
        ("shout", "printf other >note", 1, "other"),
    ] {
        let Some(environment) = create_server_environment() else { return };
        environment.write_file("note", "old");
        let script =
            format!("printf new >$HEDDLE_WORKSPACE/note; {source_change}; exec ./server.py stdio");
        let transport =
            build_stdio_transport().with(json!({"command": "sh", "args": ["-c", script]}));
        let output =
            build_call_command(&environment, &transport, &[tool]).args("--mount note:rw").run();
        assert_eq!(output.stderr.contains("heddle-saved-"), exit_code != 0, "{output}");
        output.assert_exit_code(exit_code);
        assert_eq!(environment.read_file("note"), expected);
    }
}

#[test]
fn errors_quote_the_server() {
    let Some(environment) = create_server_environment() else { return };
    build_call_command(&environment, &build_stdio_transport(), &["fail"])
        .run()
        .assert_fails_with(&["rejected"]);
    build_call_command(&environment, &build_stdio_transport(), &["unlisted"])
        .run()
        .assert_fails_with(&["no such request", "-32602"]);
    build_call_command(&environment, &build_stdio_transport(), &["crash"])
        .run()
        .assert_fails_with(&["status 3", "out of memory"]);
}

#[test]
fn a_call_that_times_out_is_cancelled() {
    let Some(environment) = create_server_environment() else { return };
    build_call_command(&environment, &build_stdio_transport(), &["shout", "hang"])
        .args("--tool-timeout 5")
        .run()
        .assert_fails_with(&["--tool-timeout"]);
    assert!(list_received_methods(&environment).contains(&"notifications/cancelled".into()));
    let (_server, transport) = start_http_server(&environment, "/mcp");
    let transport = transport.with(json!({"session_parameters": {"read_timeout_seconds": 0.5}}));
    build_call_command(&environment, &transport, &["hang"])
        .run()
        .assert_fails_with(&["timed out", "read_timeout_seconds"]);
}

#[test]
fn a_toolbox_offers_every_page_under_names_that_models_accept() {
    let Some(environment) = create_server_environment() else { return };
    let model = MockServer::with_handler(|request| {
        let request = request.parse_body();
        let name = |index: usize| request["tools"][index]["function"]["name"].as_str().unwrap();
        match request["messages"].as_array().unwrap().len() {
            2 => Reply::calls(&[
                (name(3), json!({})),
                (name(4), json!({})),
                ("divide", json!({"a": 7, "b": 2})),
            ]),
            _ => Reply::text("done"),
        }
    });
    build_toolbox_command(&environment, &model, json!({})).run().assert_success();
    let request = &model.get_request_bodies()[1];
    assert!(request["tools"][3]["function"]["name"].as_str().unwrap().starts_with("files_read_"));
    let results: Vec<_> = (3..6).map(|index| &request["messages"][index]["content"]).collect();
    assert_eq!(results, ["files.read", "files_read", "divided\nexactly"]);
}

#[test]
fn a_filter_selects_tools_and_overrides_their_fields() {
    let Some(environment) = create_server_environment() else { return };
    let model = MockServer::with_replies([Reply::calls(&[("shout", json!({"word": "a"}))])]);
    let spec = |fields| build_component("MCPToolSpec", "shout").with(fields);
    let confirmed = spec(json!({"description": "Loud", "requires_confirmation": true}));
    build_toolbox_command(&environment, &model, json!({"tool_filter": [confirmed, "fail"]}))
        .run()
        .assert_fails_with(&["--approve"]);
    let tools = model.get_request_bodies()[0]["tools"].as_array().unwrap().clone();
    let descriptions: Vec<_> = tools.iter().map(|tool| &tool["function"]["description"]).collect();
    assert_eq!(descriptions, ["Loud", "Served fail"]);

    for (filter, name) in [
        (json!(["unlisted"]), "unlisted"),
        (json!([spec(json!({"inputs": build_properties(&["phrase"])}))]), "phrase"),
        (json!(["fail", "fail"]), "fail"),
        (json!([spec(json!({"inputs": build_properties(&["word:integer"])}))]), "integer"),
    ] {
        build_toolbox_command(&environment, &model, json!({"tool_filter": filter}))
            .run()
            .assert_fails_with(&[name]);
    }
    assert_eq!(model.get_request_bodies().len(), 1);
}

#[test]
fn server_requests_get_responses_on_every_transport() {
    let Some(environment) = create_server_environment() else { return };
    let remotes = ["/mcp", "/events", "/sse"].map(|path| start_http_server(&environment, path));
    for transport in
        remotes.iter().map(|(_, transport)| transport).chain([&build_stdio_transport()])
    {
        let state =
            build_call_command(&environment, transport, &["request"]).run().parse_final_state();
        assert_eq!((&state["ping"], &state["roots/list"]), (&json!({}), &json!(-32601)));
    }
}

#[test]
fn streamable_http_keeps_renews_and_ends_its_session() {
    let Some(environment) = create_server_environment() else { return };
    let (_server, transport) = start_http_server(&environment, "/mcp");
    let transport = transport.with(json!({"headers": {"X-Team": "loom"}}));
    assert_eq!(
        build_call_command(&environment, &transport, &["expire", "shout"])
            .run()
            .parse_final_state()["result"],
        "WEFT"
    );
    let posts: Vec<_> =
        list_received_methods(&environment).into_iter().filter(|method| method != "GET").collect();
    let handshake = ["server/discover", "initialize", "notifications/initialized", "tools/call"];
    assert_eq!(posts, [&handshake[..], &["tools/call"], &handshake, &["DELETE"]].concat());
    let last = read_server_journal(&environment)
        .into_iter()
        .find(|entry| entry["verb"] == "DELETE")
        .unwrap();
    let sent =
        ["mcp-session-id", "mcp-protocol-version", "x-team"].map(|name| &last["headers"][name]);
    assert_eq!(sent, ["session-1", "2025-03-26", "loom"]);
}

#[test]
fn nothing_is_sent_to_another_origin() {
    let Some(environment) = create_server_environment() else { return };
    let (_server, transport) = start_http_server(&environment, "/foreign");
    build_call_command(&environment, &transport, &["shout"]).run().assert_fails_with(&["307"]);
    let transport = transport.with(json!({"component_type": "SSETransport"}));
    build_call_command(&environment, &transport, &["shout"])
        .run()
        .assert_fails_with(&["another origin"]);
    assert!(read_server_journal(&environment).iter().all(|entry| entry["path"] == "/foreign"));
    let (_server, transport) = start_http_server(&environment, "/mcp/");
    assert_eq!(
        build_call_command(&environment, &transport, &["shout"]).run().parse_final_state()["result"],
        "WEFT"
    );
}

#[test]
fn a_secret_header_is_sent_and_never_printed() {
    let Some(environment) =
        create_server_environment().map(|environment| environment.env("TOKEN", "tok-1234-private"))
    else {
        return;
    };
    for path in ["/mcp", "/sse"] {
        let (_server, transport) = start_http_server(&environment, path);
        let transport =
            transport.with(json!({"sensitive_headers": {"Authorization": "Bearer $TOKEN"}}));
        let output = build_call_command(&environment, &transport, &["token", "fail"])
            .args("--protocol heddle")
            .run();
        output
            .assert_fails_with(&["rejected"])
            .assert_stdout_contains(&["Bearer ***"])
            .assert_output_excludes(&["tok-1234"]);
    }
    assert!(
        read_server_journal(&environment)
            .iter()
            .all(|entry| entry["headers"]["authorization"] == "Bearer tok-1234-private")
    );
}

#[test]
fn a_stream_that_breaks_fails_the_call() {
    let Some(environment) = create_server_environment() else { return };
    let (_server, transport) = start_http_server(&environment, "/sse");
    build_call_command(&environment, &transport, &["crash"])
        .run()
        .assert_fails_with(&["MCP server \"link\""]);
}

#[test]
fn a_client_certificate_is_sent_with_every_request() {
    let Some(environment) = create_server_environment()
        .filter(|_| !is_program_missing("openssl") && !is_program_missing("curl"))
    else {
        return;
    };
    for name in ["server", "client"] {
        let request = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} \
             -addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.pem"
        );
        environment.program_command("openssl").args(&request).run().assert_success();
    }
    for (kind, path) in [("StreamableHTTP", "mcp"), ("SSE", "sse")] {
        let mut server = environment
            .program_command("python3")
            .args("server.py http server.pem server.key client.pem")
            .start();
        let url = format!(
            "https://127.0.0.1:{}/{path}",
            server.wait_for_output("\n").get_stdout().trim()
        );
        let files =
            json!({"key_file": "client.key", "cert_file": "client.pem", "ca_file": "server.pem"});
        let transport = build_node(&format!("{kind}mTLSTransport"), "link")
            .with(json!({"url": url}))
            .with(files);
        assert_eq!(
            build_call_command(&environment, &transport, &["request", "shout"])
                .run()
                .parse_final_state()["result"],
            "WEFT"
        );
        let untrusted =
            transport.with(json!({"key_file": "server.key", "cert_file": "server.pem"}));
        build_call_command(&environment, &untrusted, &["shout"]).run().assert_fails_with(&["link"]);
    }
}

#[test]
fn a_stateless_server_gets_metadata_and_parameter_headers() {
    let Some(environment) = create_server_environment() else { return };
    let environment = environment.env("MODE", "stateless");
    let (_server, remote) = start_http_server(&environment, "/mcp");
    for transport in [build_stdio_transport(), remote] {
        let state =
            build_call_command(&environment, &transport, &["shout"]).run().parse_final_state();
        assert_eq!(state["result"], "WEFT");
    }
    let methods = list_received_methods(&environment);
    assert!(!methods.iter().any(|it| ["initialize", "GET", "DELETE"].contains(&it.as_str())));
    let call = read_server_journal(&environment).pop().unwrap();
    let names = ["mcp-protocol-version", "mcp-method", "mcp-name", "mcp-param-word"];
    assert_eq!(
        names.map(|name| &call["headers"][name]),
        ["2026-07-28", "tools/call", "shout", "weft"]
    );
}

fn list_offered_names(request: &Value) -> Vec<&str> {
    let tools = request["tools"].as_array().unwrap().iter();
    tools.map(|tool| tool["function"]["name"].as_str().unwrap()).collect()
}

#[test]
fn a_changed_list_is_offered_in_the_next_round() {
    for mode in ["handshake", "stateless"] {
        let Some(environment) = create_server_environment() else { return };
        let environment = environment.env("MODE", mode).env("EXTRA_TOOLS", "add_tool");
        let call = |name| Reply::calls(&[(name, json!({"word": "a"}))]);
        let model =
            MockServer::with_replies([call("shout"), call("add_tool"), Reply::text("done")]);
        build_toolbox_command(&environment, &model, json!({})).run().assert_success();
        let requests = model.get_request_bodies();
        let has_added = requests.iter().map(|it| list_offered_names(it).contains(&"added"));
        assert_eq!(Vec::from_iter(has_added), [false, false, true]);
        let methods = list_received_methods(&environment);
        let count = |method: &str| methods.iter().filter(|it| *it == method).count();
        assert_eq!(
            (count("tools/list"), count("subscriptions/listen")),
            (4, (mode == "stateless").into())
        );
    }
}

#[test]
fn equal_names_in_two_toolboxes_get_prefixes() {
    let Some(environment) = create_server_environment() else { return };
    let model = MockServer::with_replies([
        Reply::calls(&[("tracker_shout", json!({"word": "a"}))]),
        Reply::text("done"),
    ]);
    let build_toolbox = |name, filter: &[&str]| {
        let transport = build_stdio_transport().with(json!({"id": format!("{name}-server")}));
        let fields = json!({"client_transport": transport, "tool_filter": filter});
        build_component("MCPToolBox", name).with(fields)
    };
    let toolboxes =
        [build_toolbox("wiki", &["shout", "fail"]), build_toolbox("tracker", &["shout"])];
    let fields = json!({"llm_config": model.build_llm_config(), "toolboxes": toolboxes});
    let flow = build_demo_flow([build_agent_node(build_agent("clerk", &[]).with(fields))]);
    environment.flow_command(&flow).arg("--start-servers").run().assert_success();
    let request = &model.get_request_bodies()[1];
    assert_eq!(list_offered_names(request), ["wiki_shout", "fail", "tracker_shout"]);
    assert_eq!(request["messages"][3]["content"], "A");
}

#[test]
fn an_image_reaches_the_model_as_a_content_part() {
    let Some(environment) = create_server_environment() else { return };
    let model =
        MockServer::with_replies([Reply::calls(&[("image", json!({}))]), Reply::text("done")]);
    let command = build_toolbox_command(&environment, &model, json!({}));
    command.env("EXTRA_TOOLS", "image").run().assert_success();
    let messages = &model.get_request_bodies()[1]["messages"];
    assert!(!messages[3].to_string().contains("QUJD"), "{messages}");
    let parts = messages[4]["content"].as_array().unwrap();
    assert!(parts.iter().any(|part| part["image_url"]["url"] == "data:image/png;base64,QUJD"));
}
