//! The input as one client's MCP messages, one per line. They go over stdio if the first line is
//! empty. Otherwise each is posted with the headers that its body requires, and `STATE` stands for
//! the last `requestState` that the server issued.
#![no_main]

use heddle_fuzz::server::{assert_valid_responses, format_request, serve_input, serve_stdio_input};
use serde_json::Value;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if bytes.starts_with(b"\n") {
        for line in String::from_utf8(serve_stdio_input(bytes)).unwrap().split_terminator('\n') {
            assert!(line.starts_with(r#"{"jsonrpc":"2.0","#) && line.ends_with('}'), "{line}");
        }
        return;
    }
    let mut request_state = String::new();
    for line in String::from_utf8_lossy(bytes).lines().take(4) {
        let body = line.replace("STATE", &request_state);
        let message: Value = serde_json::from_str(&body).unwrap_or_default();
        let mut headers = String::from("Accept: text/event-stream\n");
        for (name, pointer) in [
            ("MCP-Protocol-Version", "/params/_meta/io.modelcontextprotocol~1protocolVersion"),
            ("Mcp-Method", "/method"),
            ("Mcp-Name", "/params/name"),
        ] {
            if let Some(value) = message.pointer(pointer).and_then(Value::as_str) {
                headers += &format!("{name}: {}\n", value.escape_default());
            }
        }
        let output = serve_input(&format_request("POST /mcp", headers.as_bytes(), body.as_bytes()));
        assert_valid_responses(&output);
        if let Some((_, rest)) = String::from_utf8_lossy(&output).split_once(r#""requestState":""#)
        {
            request_state = rest.chars().take(32).collect();
        }
    }
});
