//! The constants and message formats that the MCP client and server share.

use serde_json::{Value, json};

use crate::base::base64::{decode_base64, encode_base64};
use crate::base::json::Object;

/// The revision that has no handshake: each request carries its own metadata.
pub const STATELESS_VERSION: &str = "2026-07-28";
/// The revisions that begin with `initialize`, newest first.
pub const HANDSHAKE_VERSIONS: [&str; 4] = ["2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05"];

pub const META_VERSION: &str = "io.modelcontextprotocol/protocolVersion";
pub const META_CAPABILITIES: &str = "io.modelcontextprotocol/clientCapabilities";
pub const META_CLIENT_INFO: &str = "io.modelcontextprotocol/clientInfo";
pub const META_SERVER_INFO: &str = "io.modelcontextprotocol/serverInfo";

pub const DISCOVER: &str = "server/discover";
pub const INITIALIZE: &str = "initialize";
pub const LIST_TOOLS: &str = "tools/list";
pub const CALL_TOOL: &str = "tools/call";
pub const ELICIT: &str = "elicitation/create";
pub const CANCELLED: &str = "notifications/cancelled";

pub const PARSE_ERROR: i64 = -32700;
pub const INVALID_REQUEST: i64 = -32600;
pub const METHOD_NOT_FOUND: i64 = -32601;
pub const INVALID_PARAMS: i64 = -32602;
pub const SERVER_ERROR: i64 = -32000;
pub const HEADER_MISMATCH: i64 = -32020;
pub const UNSUPPORTED_VERSION: i64 = -32022;

/// Returns heddle's `clientInfo` or `serverInfo`.
pub fn build_implementation_info() -> Value {
    json!({"name": "heddle", "version": env!("CARGO_PKG_VERSION")})
}

/// Returns a request, or a notification if `id` is `None`.
pub fn build_request(id: Option<u64>, method: &str, params: Option<Value>) -> Value {
    let mut fields = Object::new();
    fields.insert("method".into(), method.into());
    fields.extend(params.map(|params| ("params".into(), params)));
    build_message(id.map(Value::from), fields)
}

/// Returns the JSON-RPC message with `id` and `fields`.
pub fn build_message(id: Option<Value>, fields: Object) -> Value {
    let mut message = Object::new();
    message.insert("jsonrpc".into(), "2.0".into());
    message.extend(id.map(|id| ("id".into(), id)));
    message.extend(fields);
    message.into()
}

pub fn build_result_fields(result: Value) -> Object {
    Object::from_iter([("result".into(), result)])
}

pub fn build_error_fields(code: i64, message: &str) -> Object {
    Object::from_iter([("error".into(), json!({"code": code, "message": message}))])
}

fn get_base64_payload(header: &str) -> Option<&str> {
    header.strip_prefix("=?base64?")?.strip_suffix("?=")
}

/// Returns `value` as it is if a header can carry it, and otherwise as `=?base64?DATA?=`.
pub fn encode_header_value(value: &str) -> String {
    let is_printable = value.bytes().all(|byte| matches!(byte, b' '..=b'~'));
    if is_printable && value.trim() == value && get_base64_payload(value).is_none() {
        return value.into();
    }
    format!("=?base64?{}?=", encode_base64(value.as_bytes()))
}

/// Reverses [`encode_header_value`]. Returns `None` if the payload is not Base64 of UTF-8.
pub fn decode_header_value(header: &str) -> Option<String> {
    match get_base64_payload(header) {
        Some(payload) => String::from_utf8(decode_base64(payload)?).ok(),
        None => Some(header.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn header_values_round_trip() {
        assert_eq!(encode_header_value("us west"), "us west");
        for value in [" padded", "é", "a\r\nb", "=?base64?QQ==?="] {
            let header = encode_header_value(value);
            assert_ne!(header, value);
            assert_eq!(decode_header_value(&header).unwrap(), value);
        }
    }
}
