//! A server without a socket, whose agents start no process and call a model in this process.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, LazyLock, Mutex};
use std::{fs, thread};

use heddle::base::cancel::CancellationToken;
use heddle::base::error::Error;
use heddle::bundle::source::BundleSource;
use heddle::platform::http::{Body, ResponseHead};
use heddle::runtime::{OpenOptions, RunOptions, Runtime, RuntimeConfig};
use heddle::server::http::ResponseWriter;
use heddle::server::{Server, ServerConfig};
use heddle::service::session::SessionStore;
use serde_json::{Value, json};

use crate::specs::*;

pub const TOKEN: &str = "fuzz-token";
/// A session that exists at the start of each input.
pub const SESSION_ID: &str = "s";

/// The routes of the target `serve`. The first byte of its input selects one.
pub const ROUTES: [&str; 7] = [
    "POST /v1/runs",
    "POST /v1/runs?stream=true",
    "POST /v1/chat/completions",
    "POST /mcp",
    "DELETE /mcp",
    "GET /v1/sessions/s",
    "GET /metrics",
];

static SERVER: LazyLock<(Server<'static>, SessionStore)> = LazyLock::new(create_server);

fn create_server() -> (Server<'static>, SessionStore) {
    let directory = std::env::temp_dir().join(format!("heddle-fuzz-{}", std::process::id()));
    fs::create_dir_all(&directory).unwrap();
    let runtime = Runtime::new(RuntimeConfig::default()).unwrap();
    let typed_inputs = ["query", "n:integer=1", "items:array=[]"];
    let flows = [
        build_linear_flow("echo", [build_start_node(&typed_inputs), build_end_node(&[])]),
        build_demo_flow([build_node("InputMessageNode", "ask")]).with(json!({"name": "ask"})),
        build_demo_flow([build_agent_node(build_agent("helper", &[]))]),
    ];
    let bundles = flows.map(|flow| {
        let path = directory.join(format!("{}.json", flow["name"].as_str().unwrap()));
        fs::write(&path, flow.to_string()).unwrap();
        let (source, cancel) = (BundleSource::Path(path), CancellationToken::default());
        runtime.open_bundle(&source, OpenOptions::default(), &|_| {}, &cancel).unwrap()
    });
    let mut run_options = RunOptions::default();
    run_options.models.url = Some(heddle::platform::http::Url::parse(&start_model()).unwrap());
    let sessions = SessionStore::new(Some(&directory.join("sessions"))).unwrap();
    let config = ServerConfig {
        runtime,
        auth_token: TOKEN.into(),
        allowed_origins: vec!["https://chat.example".into()],
        max_runs: 4,
        max_body_bytes: 1 << 16,
        drain_timeout: None,
        run_options,
        approved_tools: Vec::new(),
        sessions: Ok(sessions.clone()),
        is_durable: false,
        load_bundle: &|_, _| Err(Error::new("reloading is not fuzzed")),
        events: &|_, _| {},
    };
    (Server::new(config, bundles.into()).unwrap(), sessions)
}

/// Starts a loopback model whose answer contains the token, and returns its URL.
fn start_model() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/v1", listener.local_addr().unwrap());
    thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            thread::spawn(move || answer_model_requests(&socket));
        }
    });
    url
}

fn answer_model_requests(mut socket: &TcpStream) -> io::Result<()> {
    let choice = json!({"delta": {"content": format!("é {TOKEN} f")}, "finish_reason": "stop"});
    let body = format!("data: {}\n\ndata: [DONE]\n\n", json!({"choices": [choice]}));
    let response = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    let (mut reader, mut line, mut length) = (BufReader::new(socket), String::new(), 0);
    while reader.read_line(&mut line)? > 0 {
        if let Some(value) = line.to_ascii_lowercase().strip_prefix("content-length:") {
            length = value.trim().parse().unwrap();
        } else if line == "\r\n" {
            io::copy(&mut reader.by_ref().take(length), &mut io::sink())?;
            socket.write_all(response.as_bytes())?;
        }
        line.clear();
    }
    Ok(())
}

#[derive(Clone, Default)]
struct SharedBuffer(Arc<Mutex<Vec<u8>>>);

impl Write for SharedBuffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Serves `input` as one connection, and returns the server's output.
pub fn serve_input(mut input: &[u8]) -> Vec<u8> {
    let (server, sessions) = &*SERVER;
    let session = sessions.get_session(SESSION_ID, "heddle serve").unwrap();
    if fs::read_dir(sessions.path().join(SESSION_ID)).map_or(true, |entries| entries.count() > 2) {
        session.remove(false).unwrap();
        session.create().unwrap();
    }
    let output = SharedBuffer::default();
    server.serve_connection(&mut input, &ResponseWriter::new(Box::new(output.clone())), &|_| {});
    std::mem::take(&mut output.0.lock().unwrap())
}

/// Serves the first 16 KiB of `input` as `--stdio` does, and returns the server's output.
pub fn serve_stdio_input(input: &[u8]) -> Vec<u8> {
    let (reader, mut writer) = io::pipe().unwrap();
    writer.write_all(&input[..input.len().min(16 << 10)]).unwrap();
    drop(writer);
    let mut output = Vec::new();
    SERVER.0.serve_stdio(&std::os::fd::OwnedFd::from(reader).into(), &mut output).unwrap();
    output
}

/// Asserts that `output` is a sequence of well-formed responses whose JSON bodies and events parse.
pub fn assert_valid_responses(mut output: &[u8]) {
    assert!(!output.is_empty(), "the request got no response");
    while !output.is_empty() {
        let head = ResponseHead::read(&mut output).unwrap();
        let body = Body::new(&mut output, head.get_framing("POST").unwrap());
        let body = io::read_to_string(body).unwrap();
        let documents = match head.get_header("content-type") {
            Some("application/json") if !body.is_empty() => vec![&*body],
            Some("text/event-stream") => {
                body.split('\n').filter_map(|line| line.strip_prefix("data: ")).collect()
            }
            _ => Vec::new(),
        };
        // serde_json's own recursion limit is below the nesting that heddle accepts.
        for document in documents.into_iter().filter(|document| *document != "[DONE]") {
            let error = serde_json::from_str::<Value>(document).err();
            assert!(
                error.is_none_or(|error| error.to_string().contains("recursion")),
                "{document}"
            );
        }
    }
}

/// Returns an authorized request for `route`.
pub fn format_request(route: &str, header_lines: &[u8], body: &[u8]) -> Vec<u8> {
    let length = body.len();
    let head = format!(
        "{route} HTTP/1.1\r\nAuthorization: Bearer {TOKEN}\r\nContent-Length: {length}\r\n"
    );
    [head.as_bytes(), header_lines, b"\r\n", body].concat()
}

/// Returns seed requests: an index in `ROUTES`, header lines and a body.
pub fn list_seed_requests() -> Vec<(u8, String, Value)> {
    let image = json!({"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}});
    let file = json!({"type": "file", "file": {"filename": "a", "file_data": "data:application/pdf;base64,AA=="}});
    let messages = json!([
        {"role": "system", "content": "a"},
        {"role": "user", "content": [{"type": "text", "text": "b"}, image, file]},
        {"role": "assistant", "content": null},
        {"role": "user", "content": "c"},
    ]);
    let mut seeds = vec![
        (0, json!({"bundle": "echo", "inputs": {"query": "a", "n": "2", "items": [1.5e3, null]}})),
        (0, json!({"bundle": "ask", "session": SESSION_ID, "durable": true})),
        (1, json!({"bundle": "ask", "session": SESSION_ID, "resume": true, "answer": {"text": "a"}})),
        (1, json!({"bundle": "demo", "inputs": {"_chat_history": [{"role": "user", "content": "a"}]}})),
        (2, json!({"model": "echo", "messages": messages, "n": 1})),
        (2, json!({"model": "demo", "messages": messages, "stream": true, "stream_options": {"include_usage": true}})),
        (3, json!({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": {"protocolVersion": "2025-06-18", "capabilities": {}}})),
        (3, json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "demo", "arguments": {"query": "a"}}})),
        (3, json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}})),
        (3, json!({"jsonrpc": "2.0", "id": "a", "result": {"action": "accept", "content": {}}})),
        (5, json!({})),
    ]
    .into_iter()
    .map(|(route_index, body)| (route_index, String::from("Origin: https://chat.example\n"), body))
    .collect::<Vec<_>>();
    for (method, name) in
        [("server/discover", ""), ("tools/list", ""), ("tools/call", "echo"), ("tools/call", "ask")]
    {
        let meta = json!({
            "io.modelcontextprotocol/protocolVersion": "2026-07-28",
            "io.modelcontextprotocol/clientCapabilities": {"elicitation": {}},
            "io.modelcontextprotocol/clientInfo": {"name": "a", "version": "1"},
            "progressToken": 1,
            "traceparent": format!("00-{:032x}-{:016x}-01", 1, 1),
        });
        let params = json!({"name": name, "arguments": {"query": "a"}, "_meta": meta});
        let headers =
            format!("MCP-Protocol-Version: 2026-07-28\nMcp-Method: {method}\nMcp-Name: {name}\n");
        seeds.push((
            3,
            headers,
            json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}),
        ));
    }
    seeds
}
