//! The fields of each kind of component, and those that heddle cannot run.

use super::*;

fn build_subflow(name: &str, outputs: &[&str]) -> Value {
    build_linear_flow(name, [build_start_node(&[]), build_end_node(outputs)])
}

fn build_member(name: &str) -> Value {
    build_agent(name, &[]).with(json!({"id": name}))
}

fn build_agent_with_transport(transport: Value) -> Value {
    let toolbox = build_component("MCPToolBox", "box").with(json!({"client_transport": transport}));
    build_agent("helper", &[]).with(json!({"toolboxes": [toolbox]}))
}

#[test]
fn titles_are_plain_and_not_reserved() {
    let build_spec =
        |title: &str| build_agent("helper", &[]).with(json!({"inputs": [{"title": title}]}));
    assert_valid(&build_spec("user-name_2é"));
    for bad in ["", "user name", "a.b", "a,b", "{a}", "it's", "_chat_history", "_resume"] {
        assert_invalid(&build_spec(bad), &[&format!("\"{bad}\""), "Agent \"helper\""]);
    }
    assert_invalid(
        &build_agent("helper", &[]).with(json!({"outputs": [{"type": "string"}]})),
        &["\"title\""],
    );
}

#[test]
fn unsupported_types_are_rejected_without_reading_their_fields() {
    for kind in ["A2AAgent", "OciAgent", "RemoteAgent", "InMemoryCollectionDatastore"] {
        let unsupported =
            build_component(kind, "far").with(json!({"url": build_reference("nowhere")}));
        assert_invalid(
            &build_demo_flow([build_agent_node(unsupported)]),
            &[&format!("cannot run {kind} \"far\"")],
        )
        .assert_output_excludes(&["defines"]);
    }
    let credentials = json!({"url": "u", "auth": build_component("OAuthConfig", "login")});
    assert_invalid(
        &build_agent_with_transport(build_component("SSETransport", "link").with(credentials)),
        &["OAuthConfig \"login\""],
    );
}

#[test]
fn a_field_accepts_only_its_component_classes() {
    assert_invalid(
        &build_agent("helper", &[build_llm_config()]),
        &["\"tools\" of Agent \"helper\" must be a tool"],
    );
    assert_invalid(
        &build_agent_with_config(json!("gpt")),
        &["\"llm_config\"", "must be an LLM config, not \"gpt\""],
    );
    assert_invalid(
        &build_agent_with_config(json!({"model_id": "m"})),
        &["\"llm_config\"", "component_type"],
    );
}

#[test]
fn skipped_components_and_fields_get_warnings() {
    let store = json!({"datastore": build_component("InMemoryCollectionDatastore", "cache")});
    let transform = build_component("MessageSummarizationTransform", "shorten").with(store);
    let transform = transform.with(json!({"llm": build_llm_config(), "max_mesage_size": 9}));
    let fields = json!({"tool_type": "search", "configuration": {"depth": 2}});
    let spec = build_agent("helper", &[build_component("BuiltinTool", "web").with(fields)]);
    assert_valid(&spec.with(json!({"transforms": [transform]})))
        .assert_stderr_contains(&["\"max_mesage_size\"", "\"configuration\""]);
}

#[test]
fn unsupported_providers_require_a_model_url() {
    let config = |kind: &str, fields| {
        build_agent_with_config(
            build_llm_config().with(json!({"component_type": kind})).with(fields),
        )
    };
    let gemini = |auth| config("GeminiConfig", json!({"auth": build_component(auth, "auth")}));
    assert_valid(&gemini("GeminiAIStudioAuthConfig"));
    assert_valid(&config("LlmConfig", json!({"url": "u", "provider": "acme"})));
    assert_valid(&config("LlmConfig", json!({"provider": "openai"})));
    for (spec, expected_name) in [
        (gemini("GeminiVertexAIAuthConfig"), "GeminiVertexAIAuthConfig \"auth\""),
        (config("LlmConfig", json!({"provider": "openai", "api_provider": "acme"})), "LlmConfig"),
        (config("OciGenAiConfig", json!({"retry_policy": 7})), "OciGenAiConfig \"llm\""),
        (config("DbmsVectorChainLlmConfig", json!({"url": "u"})), "DbmsVectorChainLlmConfig"),
    ] {
        assert_invalid(&spec, &[expected_name, "--model-url"]);
        validate_spec(&spec, "--model-url http://127.0.0.1:1").assert_success();
    }
}

#[test]
fn numbers_are_checked() {
    let policy =
        json!({"max_attempts": 1.5, "max_retry_delay": -1, "recoverable_statuses": {"x": []}});
    let fields = json!({"retry_policy": policy, "default_generation_parameters": {"topP": "high"}});
    assert_invalid(
        &build_agent_with_config(build_llm_config().with(fields)),
        &["max_attempts", "max_retry_delay", "status code", "top_p"],
    );
    let server = |seconds: f64| {
        let fields =
            json!({"command": "c", "session_parameters": {"read_timeout_seconds": seconds}});
        build_agent_with_transport(build_component("StdioTransport", "link").with(fields))
    };
    assert_valid(&server(1e300));
    assert_invalid(&server(0.0), &["read_timeout_seconds"]);
}

#[test]
fn a_reducer_needs_an_output_of_its_type() {
    let subflow = build_subflow("inner", &["word", "n:integer"]);
    let build_spec = |reducers| {
        build_node("MapNode", "each").with(json!({"subflow": subflow, "reducers": reducers}))
    };
    assert_valid(&build_spec(json!({"word": "append", "n": "average"})));
    assert_invalid(
        &build_spec(json!({"word": "sum", "m": "max", "n": "median"})),
        &["sum of \"word\"", "max of \"m\"", "\"median\""],
    );
}

#[test]
fn a_catch_node_needs_a_default_for_each_output() {
    let build_spec = |output| {
        build_node("CatchExceptionNode", "guard")
            .with(json!({"subflow": build_subflow("inner", &[output])}))
    };
    let with_output =
        |guard: Value, output| guard.with(json!({"outputs": build_properties(&[output])}));
    assert_valid(&with_output(build_spec("n:integer=0"), "n:integer"));
    assert_valid(&with_output(build_spec("n:integer"), "n:integer=null"));
    assert_invalid(&build_spec("n:integer"), &["\"guard\" has no default for its output \"n\""]);
}

#[test]
fn parallel_flows_share_no_output() {
    let flows =
        json!({"subflows": [build_subflow("left", &["a", "b"]), build_subflow("right", &["b"])]});
    assert_invalid(
        &build_node("ParallelFlowNode", "both").with(flows),
        &["\"b\"", "\"left\", \"right\""],
    );
}

#[test]
fn team_members_have_unique_names_and_only_agents_are_callers() {
    let managed = |manager, workers| {
        build_component("ManagerWorkers", "team")
            .with(json!({"group_manager": manager, "workers": workers}))
    };
    assert_valid(&managed(
        build_member("boss"),
        json!([build_member("hand"), build_subflow("job", &[])]),
    ));
    assert_invalid(&managed(build_member("boss"), json!([])), &["\"workers\"", "is empty"]);
    for duplicate in [build_member("boss"), build_agent("boss", &[])] {
        assert_invalid(
            &managed(build_member("boss"), json!([duplicate])),
            &["second member", "\"boss\""],
        );
    }
    assert_invalid(
        &managed(build_subflow("job", &[]), json!([build_member("hand")])),
        &["Flow \"job\" cannot call"],
    );

    let swarm = |pairs, handoff| {
        let fields =
            json!({"first_agent": build_member("a"), "relationships": pairs, "handoff": handoff});
        build_component("Swarm", "team").with(fields)
    };
    assert_valid(&swarm(
        json!([[build_member("a"), build_member("b")], [build_member("b"), build_member("a")]]),
        json!(false),
    ));
    assert_invalid(
        &swarm(json!([[build_member("a")]]), json!("maybe")),
        &["[caller, recipient]", "\"maybe\""],
    );
}

#[test]
fn misplaced_fields_get_warnings_and_extension_fields_do_not() {
    let sampling = json!({"topP": 1, "stream": true, "stop": null});
    let fields = json!({"url": "u", "temperature": 0, "default_generation_parameters": sampling});
    let tool = build_server_tool("wipe", &[], &[]).with(json!({"requires_confirmaton": true}));
    let llm_node =
        build_llm_node("ask", "Hi").with(json!({"llm_config": build_llm_config().with(fields)}));
    let misplaced_fields =
        json!({"tools": [tool], "x-colour": "red", "promptTemplate": "Hi", "message": ""});
    let tool_node =
        build_node("ToolNode", "act").with(json!({"tool": tool, "requires_confirmation": true}));
    assert_valid(&build_demo_flow([llm_node.with(misplaced_fields), tool_node]))
        .assert_stderr_contains(&[
            "\"url\" of OpenAiConfig",
            "\"temperature\" of",
            "\"stream\" in",
            "\"tools\" of Llm",
        ])
        .assert_stderr_contains(&["did you mean \"requires_confirmation\"", "put it on the tool"])
        .assert_output_excludes(&["x-colour", "topP", "stop", "promptTemplate", "\"message\""]);
}

#[test]
fn agent_tools_have_unique_names() {
    let tool = || build_server_tool("look", &[], &[]);
    assert_invalid(
        &build_agent("helper", &[tool(), tool()]),
        &["Agent \"helper\" has two tools named \"look\""],
    );
    assert_valid(&with_definitions(
        build_agent("helper", &[build_reference("t"), build_reference("t")]),
        json!({"t": tool()}),
    ));
}

#[test]
fn a_password_in_a_skipped_component_prevents_packing() {
    let credentials = build_component("TlsPostgresDatabaseConnectionConfig", "db");
    let store = json!({"connection_config": credentials.with(json!({"password": "hunter2"}))});
    let store =
        json!({"datastore": build_component("PostgresDatabaseDatastore", "cache").with(store)});
    let transform = build_component("MessageSummarizationTransform", "shorten").with(store);
    let transform = transform.with(json!({"llm": build_llm_config()}));
    let environment = TestEnvironment::new();
    environment.write_json(
        "flow.json",
        &build_agent("helper", &[]).with(json!({"transforms": [transform]})),
    );
    environment
        .heddle_command("bundle flow.json")
        .run()
        .assert_fails_with(&["\"password\" of"])
        .assert_output_excludes(&["hunter2"]);
}

#[test]
fn a_url_password_packs_only_for_loopback_or_as_a_placeholder() {
    let pack = |url: &str| {
        let environment = TestEnvironment::new();
        let call = build_node("ApiNode", "call").with(json!({"url": url, "http_method": "GET"}));
        environment.write_json("flow.json", &build_demo_flow([call]));
        environment.heddle_command("bundle flow.json").run()
    };
    pack("https://me:hunter2@{{host}}/")
        .assert_fails_with(&["password in \"url\""])
        .assert_output_excludes(&["hunter2"]);
    for url in ["http://me:pw@localhost", "https://me:{{pw}}@a.invalid", "http://a.invalid:1/@me"] {
        pack(url).assert_success();
    }
}

#[test]
fn the_start_node_inherits_defaults_from_the_flow() {
    let inputs = json!({"inputs": build_properties(&["a:integer=1", "b:integer=1"])});
    let spec = build_linear_flow(
        "demo",
        [build_start_node(&["a:integer", "b:integer=2"]), build_end_node(&[])],
    )
    .with(inputs);
    assert_eq!(
        TestEnvironment::new().flow_command(&spec).run().parse_final_state(),
        json!({"a": 1, "b": 2})
    );
}
