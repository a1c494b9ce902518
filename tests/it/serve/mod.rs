//! `heddle serve`: a started server, a minimal HTTP client, and test bundles.

mod lifecycle;
mod mcp;
mod openai;
mod runs;
mod safety;

use std::io::{BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use heddle::platform::http::{Body, ResponseHead};

use crate::support::model::{MockServer, Reply};
use crate::support::*;

pub const TOKEN: &str = "test-token-0123456789";

pub struct TestServer {
    pub process: RunningCommand,
    pub address: String,
}

#[derive(Debug)]
pub struct TestResponse {
    pub head: ResponseHead,
    pub body: String,
}

impl TestServer {
    /// Runs `heddle serve` with `arguments` and `TOKEN`.
    pub fn start(env: &TestEnvironment, arguments: &str) -> Self {
        Self::from_command(
            env.heddle_command("serve").args(arguments).env("HEDDLE_AUTH_TOKEN", TOKEN),
        )
    }

    pub fn from_command(command: TestCommand) -> Self {
        let mut process = command.args("--listen 127.0.0.1:0").start();
        let stderr = process.wait_for_output("Listening on http://").get_stderr();
        let address = stderr.rsplit_once("http://").unwrap().1.trim().to_owned();
        Self { process, address }
    }

    /// Opens a connection, and writes `text` to it.
    pub fn send_raw(&self, text: &str) -> TcpStream {
        let mut socket = TcpStream::connect(&self.address).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        socket.write_all(text.as_bytes()).unwrap();
        socket
    }

    /// Sends `route`, such as `GET /metrics`, with the token and the header lines `headers`.
    pub fn start_request(&self, route: &str, headers: &str, body: &Value) -> TcpStream {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        self.send_raw(&format!(
            "{route} HTTP/1.1\r\nHost: {}\r\n{headers}Authorization: Bearer {TOKEN}\r\n\
             Content-Length: {}\r\n\r\n{body}",
            self.address,
            body.len()
        ))
    }

    pub fn send_request(&self, route: &str, body: Value) -> TestResponse {
        read_response(&self.start_request(route, "", &body))
    }

    pub fn post_run(&self, query: &str) -> TestResponse {
        self.send_request("POST /v1/runs", json!({"inputs": {"query": query}}))
    }

    /// Starts a run of `write_gated_project`, and returns once its tool is blocked.
    pub fn start_blocked_run(&self, env: &TestEnvironment) -> TcpStream {
        let socket =
            self.start_request("POST /v1/runs", "", &json!({"inputs": {"query": "block"}}));
        wait_until(
            || env.exists("pid") && env.read_file("pid").ends_with('\n'),
            || self.process.get_stderr(),
        );
        socket
    }
}

pub fn read_response(socket: &TcpStream) -> TestResponse {
    let mut reader = BufReader::with_capacity(1, socket);
    let head = ResponseHead::read(&mut reader).unwrap();
    let body =
        std::io::read_to_string(Body::new(reader, head.get_framing("GET").unwrap())).unwrap();
    TestResponse { head, body }
}

/// Reads from `socket` until `expected` has arrived, and returns all that was read.
pub fn read_until(mut socket: &TcpStream, expected: &str) -> String {
    let (mut received, mut byte) = (Vec::new(), [0]);
    while !received.ends_with(expected.as_bytes()) {
        socket.read_exact(&mut byte).unwrap_or_else(|_| panic!("{}", received.escape_ascii()));
        received.push(byte[0]);
    }
    String::from_utf8(received).unwrap()
}

impl TestResponse {
    /// Asserts that the status is `expected_status`, and parses the body.
    #[track_caller]
    pub fn parse_json(&self, expected_status: u16) -> Value {
        assert_eq!(self.head.status, expected_status, "{}", self.body);
        serde_json::from_str(&self.body).unwrap()
    }

    #[track_caller]
    pub fn assert_error(&self, expected_status: u16, expected_text: &str) {
        assert!(
            self.parse_json(expected_status)["error"].to_string().contains(expected_text),
            "{}",
            self.body
        );
    }

    /// Returns the type and data of each server-sent event. Data that is not JSON is a string.
    pub fn parse_events(&self) -> Vec<(&str, Value)> {
        assert_eq!(self.head.get_header("content-type"), Some("text/event-stream"), "{self:?}");
        let events = self.body.split("\n\n").filter_map(|block| block.split_once("data: "));
        let parse_data = |data: &str| serde_json::from_str(data).unwrap_or(data.into());
        events
            .map(|(head, data)| (head.trim_start_matches("event: ").trim(), parse_data(data)))
            .collect()
    }
}

/// Writes the project `name`, whose flow calls one tool that runs `script`.
pub fn write_tool_project(env: &TestEnvironment, name: &str, script: &str, fields: Value) {
    env.write_executable(format!("{name}/tools/step.sh"), format!("#!/bin/sh\n{script}\n"));
    env.write_json(format!("{name}/flow.json"), &build_demo_flow([build_tool_node("step")]));
    let description = json!({"name": name, "flow": "flow.json", "toolsDir": "tools"});
    env.write_json(format!("{name}/bundle.json"), &description.with(fields));
}

/// Writes the project `gated`. For the query `block`, its tool writes its PID to the file `pid`,
/// and waits until the file `gate` is removed. Its output is `{"version": version}`.
pub fn write_gated_project(env: &TestEnvironment, version: u32) {
    let (gate_path, pid_path) = (env.write_file("gate", ""), env.path("pid"));
    let (gate, pid) = (gate_path.display(), pid_path.display());
    let script = format!(
        "if grep -q block; then echo $$ >{pid}; while [ -e {gate} ]; do sleep 0.02; done; fi\n\
         echo '{{\"version\": {version}}}'"
    );
    write_tool_project(env, "gated", &script, json!({}));
}

pub fn open_gate(env: &TestEnvironment) {
    std::fs::remove_file(env.path("gate")).unwrap();
}

/// Serves the agent `demo`, whose tools `lookup` and `refund` append their input to the file
/// `calls`. `refund` requires confirmation.
pub fn serve_clerk(
    replies: impl IntoIterator<Item = Reply>,
    flags: &str,
) -> (TestEnvironment, MockServer, TestServer) {
    let model = MockServer::with_replies(replies);
    let env = TestEnvironment::new().env("HEDDLE_MODEL_URL", model.get_base_url());
    let tools = [false, true].map(|requires_confirmation| {
        let name = if requires_confirmation { "refund" } else { "lookup" };
        env.write_tool(name, &format!("tee -a {}", env.path("calls").display()));
        build_server_tool(name, &[], &[])
            .with(json!({"requires_confirmation": requires_confirmation}))
    });
    env.write_json("flow.json", &build_demo_flow([build_agent_node(build_agent("clerk", &tools))]));
    let server = TestServer::start(&env, &format!("flow.json --tools-dir tools {flags}"));
    (env, model, server)
}
