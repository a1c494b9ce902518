//! The request loop of a connection: origin checks, authentication and routing.

use std::io::Read;
use std::sync::atomic::Ordering::SeqCst;

use serde_json::json;

use super::http::{Exchange, Request, RequestReader, ResponseWriter};
use super::{ApiError, ApiResult, Server, mcp, openai, runs, sessions};
use crate::base::setting::Setting;
use crate::base::text;
use crate::platform::http::percent_decode;

/// Handles a request. The string is the decoded rest of the path after a route that ends in `/`.
type Handler = fn(&Server<'_>, Exchange<'_>, &str) -> ApiResult<()>;

/// The method, path and handler of each route that needs the token.
const ROUTES: &[(&str, &str, Handler)] = &[
    ("POST", "/v1/runs", runs::create_run),
    ("POST", "/v1/chat/completions", openai::create_chat_completion),
    ("POST", "/mcp", mcp::post_message),
    ("DELETE", "/mcp", mcp::delete_session),
    ("GET", "/v1/models", openai::list_models),
    ("GET", "/v1/models/", openai::get_model),
    ("GET", "/v1/bundles", runs::list_bundles),
    ("GET", "/v1/bundles/", runs::get_bundle),
    ("GET", "/v1/capabilities", runs::get_capabilities),
    ("POST", "/v1/sessions", sessions::create_session),
    ("GET", "/v1/sessions/", sessions::get_session),
    ("DELETE", "/v1/sessions/", sessions::delete_session),
    ("GET", METRICS_PATH, get_metrics),
];
const METRICS_PATH: &str = "/metrics";

impl Server<'_> {
    /// Answers the requests in `source` until the connection ends. `set_busy` is called with true
    /// once a request has been authorized and read, and with false after its response.
    pub fn serve_connection(
        &self,
        source: &mut dyn Read,
        response: &ResponseWriter,
        set_busy: &dyn Fn(bool),
    ) {
        let mut reader = RequestReader::new(source);
        while let Some(head) = reader.read_head().transpose() {
            response.begin_response(head.as_ref().ok());
            let (result, path) = match &head {
                Ok(request) => {
                    (self.handle_request(request, &mut reader, response, set_busy), &*request.path)
                }
                Err(error) => (Err(error.clone()), ""),
            };
            if let Err(error) = &result {
                send_error(response, error, path);
            }
            let (status, is_reusable) = response.end_response();
            set_busy(false);
            self.metrics.record_response(status.unwrap_or(500));
            if !is_reusable {
                if result.is_err() {
                    response.shut_down();
                    reader.discard_input();
                }
                return;
            }
        }
    }

    fn handle_request(
        &self,
        request: &Request,
        reader: &mut RequestReader<'_>,
        response: &ResponseWriter,
        set_busy: &dyn Fn(bool),
    ) -> ApiResult<()> {
        let route = self.select_route(request, response);
        if request.has_body() && !matches!(route, Ok(Some(_))) {
            // The body of an unauthorized request is never buffered.
            response.close_after_response();
        }
        let Some((handler, parameter)) = route? else {
            return self.send_public_response(request, response);
        };
        let max_bytes = self.config.max_body_bytes;
        let body = request.check_body_length(max_bytes).and_then(|()| {
            if request.expects_continue() {
                response.send_continue();
            }
            reader.read_body(request, max_bytes)
        });
        let body = &body.inspect_err(|_| response.close_after_response())?;
        set_busy(true);
        if self.is_draining() && request.path != METRICS_PATH {
            response.close_after_response();
            return Err(ApiError::draining());
        }
        let parameter = String::from_utf8_lossy_owned(percent_decode(parameter));
        handler(self, Exchange { request, body, response }, &parameter)
    }

    /// Returns the handler and its path parameter, or `None` for a request that needs no token.
    /// Fails with 401, 403, 404 or 405.
    fn select_route<'r>(
        &self,
        request: &'r Request,
        response: &ResponseWriter,
    ) -> ApiResult<Option<(Handler, &'r str)>> {
        self.check_origin(request, response)?;
        let method = if request.method == "HEAD" { "GET" } else { &request.method };
        if is_cors_preflight(request)
            || method == "GET" && matches!(&*request.path, "/healthz" | "/readyz")
        {
            return Ok(None);
        }
        self.check_token(request, response)?;
        let mut allowed_methods = Vec::new();
        for (route_method, route_path, handler) in ROUTES {
            match request.path.strip_prefix(route_path) {
                Some(rest) if rest.is_empty() == route_path.ends_with('/') => {}
                Some(rest) if *route_method == method => return Ok(Some((*handler, rest))),
                Some(_) => allowed_methods.push(*route_method),
                None => {}
            }
        }
        let path = text::truncate(&request.path, 200);
        if allowed_methods.is_empty() {
            return Err(ApiError::new(404, "NotFound", &format!("there is no route {path:?}")));
        }
        let allowed_methods = allowed_methods.join(", ");
        response.add_header("allow", &allowed_methods);
        let message = format!("{path:?} accepts only {allowed_methods}");
        Err(ApiError::new(405, "MethodNotAllowed", &message))
    }

    /// Fails with 403 if a browser sent `request` for a page of a foreign origin.
    fn check_origin(&self, request: &Request, response: &ResponseWriter) -> ApiResult<()> {
        let Some(origin) = request.get_header("origin") else { return Ok(()) };
        if self.config.allowed_origins.iter().any(|allowed| allowed.eq_ignore_ascii_case(origin)) {
            response.add_header("access-control-allow-origin", origin);
            response.add_header("access-control-expose-headers", "*");
            response.add_header("vary", "origin");
            return Ok(());
        }
        // DNS rebinding can make any name match `Host`, except a loopback name.
        let host = request.get_header("host").unwrap_or_default();
        let host_name = host.trim_end_matches(|c: char| c.is_ascii_digit()).strip_suffix(':');
        if matches!(host_name, Some("localhost" | "127.0.0.1" | "[::1]"))
            && origin.strip_prefix("http://") == Some(host)
        {
            return Ok(());
        }
        let (origin, setting) = (text::truncate(origin, 200), Setting::AllowOrigin);
        let message = format!("the origin {origin:?} is not one of the server's {setting} values");
        Err(ApiError::new(403, "Forbidden", &message))
    }

    fn check_token(&self, request: &Request, response: &ResponseWriter) -> ApiResult<()> {
        let credentials = request.get_header("authorization").unwrap_or_default();
        let (scheme, token) = credentials.split_once(' ').unwrap_or_default();
        if scheme.eq_ignore_ascii_case("bearer")
            && is_equal_in_constant_time(token.trim_start(), &self.config.auth_token)
        {
            return Ok(());
        }
        response.add_header("www-authenticate", "Bearer");
        let message = "send the server's token in the header Authorization: Bearer TOKEN";
        Err(ApiError::new(401, "Unauthorized", message))
    }

    /// Answers a health check or a CORS preflight.
    fn send_public_response(&self, request: &Request, response: &ResponseWriter) -> ApiResult<()> {
        let (status, body) = match &*request.path {
            _ if is_cors_preflight(request) => {
                let headers = request.get_header("access-control-request-headers");
                response.add_header("access-control-allow-headers", headers.unwrap_or_default());
                response.add_header("access-control-allow-methods", "GET, POST, DELETE");
                response.add_header("access-control-max-age", "600");
                (204, "")
            }
            "/healthz" => {
                (200, concat!(r#"{"status":"ok","version":""#, env!("CARGO_PKG_VERSION"), "\"}"))
            }
            _ if self.is_draining() => (503, r#"{"status":"draining"}"#),
            _ => (200, r#"{"status":"ok"}"#),
        };
        response.send_text(status, if body.is_empty() { "" } else { "application/json" }, body);
        Ok(())
    }
}

fn get_metrics(server: &Server<'_>, exchange: Exchange<'_>, _: &str) -> ApiResult<()> {
    let active_run_count = server.active_run_count.load(SeqCst);
    let metrics = server.metrics.format_metrics(active_run_count, server.config.max_runs);
    exchange.response.send_text(200, "text/plain; version=0.0.4; charset=utf-8", &metrics);
    Ok(())
}

/// Sends `error` in the format of the front end for `path`, as an event if a stream is open.
pub(super) fn send_error(response: &ResponseWriter, error: &ApiError, path: &str) {
    let is_openai = path.starts_with("/v1/chat/") || path.starts_with("/v1/models");
    let details = if is_openai { openai::format_error(error) } else { error.to_json() };
    if response.is_streaming() {
        return match is_openai {
            true => response.send_json_event(None, json!({"error": details})),
            false => response.send_json_event(Some("error"), details),
        };
    }
    // By default the OpenAI SDKs repeat a request after 408, 409, 429 and 5xx.
    match error.is_retryable {
        true => response.add_header("retry-after", "1"),
        false => response.add_header("x-should-retry", "false"),
    }
    response.send_json(error.status, json!({"error": details}));
}

fn is_cors_preflight(request: &Request) -> bool {
    request.method == "OPTIONS" && request.get_header("origin").is_some()
}

/// Compares in a time that depends only on the length of `actual`.
fn is_equal_in_constant_time(actual: &str, expected: &str) -> bool {
    let byte_pairs = actual.bytes().zip(expected.bytes().cycle());
    let difference = byte_pairs.fold(0, |bits, (a, b)| std::hint::black_box(bits | (a ^ b)));
    (difference == 0) & (actual.len() == expected.len())
}
