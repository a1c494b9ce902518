//! HTTP requests to a remote MCP server, with the headers and TLS files of its transport.

use serde_json::Value;

use std::sync::Arc;

use crate::base::cancel::CancellationToken;
use crate::base::error::{Error, Result};
use crate::base::json::Object;
use crate::definition::spec::RemoteServer;
use crate::platform::http::{
    self, Request, Response, RetryPolicy, ServiceEndpoint, TlsConfig, Url,
};
use crate::platform::sandbox::Sandbox;
use crate::service::http_tool::Headers;

const MAX_REDIRECTS: usize = 5;

pub struct Endpoint {
    pub url: Url,
    /// The running service, if `url` names one.
    pub service: Option<Arc<dyn ServiceEndpoint>>,
    headers: Headers,
    tls: TlsConfig,
    retry_policy: Option<RetryPolicy>,
}

impl Endpoint {
    /// Fails if the URL is invalid, or a header needs a variable that is unset or not allowed.
    pub fn new(server: &RemoteServer, sandbox: Option<&Sandbox>) -> Result<Self> {
        let url = Url::parse(&server.url)?;
        let headers =
            Headers::new(&server.headers, &server.sensitive_headers, None, &url, sandbox)?;
        Ok(Self {
            url,
            service: None,
            headers,
            tls: server.tls.clone(),
            retry_policy: server.retry.clone(),
        })
    }

    /// Sends `request` with the transport's headers, and its retry policy if `allows_retry`.
    /// Headers may be secret, so a redirect is followed only within the origin.
    pub fn send_request(
        &self,
        request: Request<'_>,
        allows_retry: bool,
        cancel: &CancellationToken,
    ) -> Result<Response> {
        let is_stream = request.method == "GET";
        // A stream lasts as long as the run, so no per-request timeout applies to it.
        let retry_policy = self.retry_policy.clone().filter(|_| allows_retry).map(|policy| {
            RetryPolicy { request_timeout: policy.request_timeout.filter(|_| !is_stream), ..policy }
        });
        let mut request = Request { tls: Some(&self.tls), ..request };
        request.retry = retry_policy.as_ref().into();
        let protocol_headers = std::mem::take(&mut request.headers);
        self.headers.add_to(&mut request);
        protocol_headers.into_iter().for_each(|(name, value)| request.set_header(&name, value));
        let media_types = "application/json, text/event-stream";
        request.set_header("Accept", if is_stream { "text/event-stream" } else { media_types });
        if request.body.is_some() {
            request.set_header("Content-Type", "application/json");
        }
        request.service = self.service.clone();
        for _ in 0..=MAX_REDIRECTS {
            let response = http::send_request(&request, cancel)?;
            let location =
                response.get_header("location").filter(|_| matches!(response.status(), 307 | 308));
            match location.and_then(|location| request.url.join(location).ok()) {
                Some(url) if url.is_same_origin(&self.url) => request.url = url,
                _ => return Ok(response),
            }
        }
        Err(Error::new(format!("more than {MAX_REDIRECTS} redirects")))
    }

    /// Returns the error for an unsuccessful `response`, whose body is passed to `inspect_body`.
    pub fn build_status_error(&self, response: Response, inspect_body: &dyn Fn(&str)) -> Error {
        let status = response.status();
        let error = response.into_error_with(&|body| {
            inspect_body(&body);
            self.headers.mask_error(body)
        });
        match status {
            _ if error.is_fatal() => error,
            401 | 403 => error.with_hint("check the credentials in sensitive_headers"),
            404..=406 => {
                error.with_hint("check url, and whether the server uses SSE or streamable HTTP")
            }
            _ => error,
        }
    }

    /// Returns `response`, or fails unless its status is 2xx.
    pub fn check_status(&self, response: Response) -> Result<Response> {
        if response.is_success() {
            return Ok(response);
        }
        Err(self.build_status_error(response, &|_| {}))
    }

    /// Masks each secret header value that `message` echoes.
    pub fn mask_secrets(&self, message: &mut Object) {
        let is_error = message.get("result").is_none_or(|result| result["isError"] == true);
        let mask = if is_error { Headers::mask_error } else { Headers::mask_reply };
        let content =
            message.iter_mut().filter(|(key, _)| !matches!(key.as_str(), "id" | "method"));
        let mut stack: Vec<_> = content.map(|(_, value)| value).collect();
        while let Some(value) = stack.pop() {
            match value {
                Value::String(text) => *text = mask(&self.headers, std::mem::take(text)),
                Value::Array(items) => stack.extend(items),
                Value::Object(members) => stack.extend(members.values_mut()),
                _ => {}
            }
        }
    }
}
