//! MCP over streamable HTTP, at `/mcp`.

use serde_json::Value;

use super::{Client, RpcError, RpcRequest, build_response, handle_request, supports_forms};
use crate::server::http::{Exchange, Request};
use crate::server::{ApiError, ApiResult, Server};
use crate::service::mcp::protocol::{self, HANDSHAKE_VERSIONS, STATELESS_VERSION};
use crate::sys::random;

/// Ends the session id of a client that supports elicitation. The id holds all of a session's
/// state, so it needs no memory and is valid on every replica.
const ELICITATION_SUFFIX: &str = "-e";

pub fn post_message(server: &Server<'_>, exchange: Exchange<'_>, _: &str) -> ApiResult<()> {
    let Exchange { request: head, response, .. } = exchange;
    let session_id = head.get_header("mcp-session-id").unwrap_or_default();
    let mut request = match server.mcp.receive_message(exchange.body, session_id) {
        Ok(Some(request)) => request,
        Ok(None) => {
            response.send_text(202, "", "");
            return Ok(());
        }
        Err(error) => {
            response.send_json(400, build_response(Value::Null, Err(error)));
            return Ok(());
        }
    };
    request.is_stateless |= head.get_header("mcp-protocol-version") == Some(STATELESS_VERSION);
    if let Err(error) = check_headers(head, &request) {
        response.send_json(400, build_response(request.id, Err(error)));
        return Ok(());
    }
    if request.method == protocol::INITIALIZE && !request.is_stateless {
        let suffix = supports_forms(&request.params["capabilities"]).then_some(ELICITATION_SUFFIX);
        let session_id = format!("{:032x}{}", random::generate_u128(), suffix.unwrap_or_default());
        response.add_header("mcp-session-id", &session_id);
    }
    // A stateless client cancels a call by disconnecting.
    let registration = (request.method == protocol::CALL_TOOL && !request.is_stateless)
        .then(|| server.mcp.register_call(session_id, &request, exchange.cancel()));
    let can_stream = head.get_header("accept").is_some_and(|it| it.contains("text/event-stream"));
    let send_message = |message| response.send_json_event(Some("message"), message);
    let client = Client {
        session_id,
        has_declared_elicitation: session_id.ends_with(ELICITATION_SUFFIX),
        send_message: can_stream.then_some(&send_message),
        on_run_start: &|| {
            if can_stream {
                response.start_event_stream();
            }
        },
        traceparent: head.get_header("traceparent"),
        cancel: registration.as_ref().map_or(exchange.cancel(), |it| &it.cancel),
    };
    let result = handle_request(server, &request, &client);
    let status = match &result {
        // A call that the client has cancelled gets no response.
        _ if client.cancel.check_cancelled().is_err()
            && exchange.cancel().check_cancelled().is_ok() =>
        {
            response.start_event_stream();
            return Ok(());
        }
        _ if response.is_streaming() => {
            send_message(build_response(request.id, result));
            return Ok(());
        }
        Err(RpcError { retryable_status: Some(status), .. }) => {
            response.add_header("retry-after", "1");
            *status
        }
        Err(error) if request.is_stateless && error.code == protocol::METHOD_NOT_FOUND => 404,
        Err(_) if request.is_stateless => 400,
        _ => 200,
    };
    response.send_json(status, build_response(request.id, result));
    Ok(())
}

/// Cancels the calls of a session, which has no other state.
pub fn delete_session(server: &Server<'_>, exchange: Exchange<'_>, _: &str) -> ApiResult<()> {
    let session_id = exchange.request.get_header("mcp-session-id").filter(|id| !id.is_empty());
    let error = || ApiError::bad_request("the header Mcp-Session-Id is missing");
    server.mcp.cancel_calls(session_id.ok_or_else(error)?, None);
    exchange.response.send_text(204, "", "");
    Ok(())
}

/// Fails if a header that a proxy may route by is missing or differs from the body.
fn check_headers(head: &Request, request: &RpcRequest) -> Result<(), RpcError> {
    let version = request.get_metadata(protocol::META_VERSION);
    if !request.is_stateless {
        return match head.get_header("mcp-protocol-version") {
            Some(version)
                if !HANDSHAKE_VERSIONS.contains(&version)
                    && request.method != protocol::INITIALIZE =>
            {
                Err(RpcError::unsupported_version(version))
            }
            _ => Ok(()),
        };
    }
    let tool_name =
        request.params["name"].as_str().filter(|_| request.method == protocol::CALL_TOOL);
    let Some(version) = version.as_str() else { return request.check_metadata() };
    for (name, expected) in [
        ("mcp-protocol-version", Some(version)),
        ("mcp-method", Some(&request.method)),
        ("mcp-name", tool_name),
    ] {
        let actual = head.get_header(name).and_then(protocol::decode_header_value);
        if expected.is_some() && actual.as_deref() != expected {
            let message = format!("the header {name} is missing, or differs from the body");
            return Err(RpcError::new(protocol::HEADER_MISMATCH, message));
        }
    }
    Ok(())
}
