//! An HTTP request, and the validation that prevents header injection.

use std::borrow::Cow;
use std::sync::Arc;

use super::{IdleTimeout, Retry, ServiceEndpoint, Upload, Url};
use crate::base::error::{Error, Result};

/// Headers that control the transfer of bodies. A caller's values for them are ignored.
const FRAMING_HEADERS: [&str; 4] =
    ["content-length", "transfer-encoding", "expect", "accept-encoding"];

/// File paths for curl. Each may reference environment variables as `$NAME`.
#[derive(Clone, Debug, Default)]
pub struct TlsConfig {
    pub key_file: Option<String>,
    pub cert_file: Option<String>,
    pub ca_file: Option<String>,
}

#[derive(Clone)]
pub struct Request<'a> {
    pub method: &'a str,
    pub url: Url,
    pub headers: Vec<(String, String)>,
    pub body: Option<&'a [u8]>,
    /// Replaces `body`.
    pub upload: Option<Upload<'a>>,
    pub tls: Option<&'a TlsConfig>,
    /// A policy's `request_timeout` includes the body, so an endless stream must not have one.
    pub retry: Retry<'a>,
    pub idle_timeout: Option<IdleTimeout>,
    /// Whether the server may receive the request twice. Only such a request uses a pooled
    /// connection, which the server may close at any time.
    pub is_idempotent: bool,
    /// The running service that `url` names. A `service://` URL fails without one.
    pub service: Option<Arc<dyn ServiceEndpoint>>,
}

impl<'a> Request<'a> {
    pub fn new(method: &'a str, url: Url) -> Self {
        Self {
            method,
            url,
            headers: Vec::new(),
            body: None,
            upload: None,
            tls: None,
            retry: Retry::Never,
            idle_timeout: None,
            is_idempotent: matches!(method, "GET" | "HEAD"),
            service: None,
        }
    }

    /// Sets the header `name`, and removes any other of that name.
    pub fn set_header(&mut self, name: &str, value: impl Into<String>) {
        self.headers.retain(|(existing_name, _)| !existing_name.eq_ignore_ascii_case(name));
        self.headers.push((name.into(), value.into()));
    }

    pub fn get_header(&self, name: &str) -> Option<&str> {
        let found =
            self.headers.iter().find(|(existing_name, _)| existing_name.eq_ignore_ascii_case(name));
        found.map(|(_, value)| value.as_str())
    }

    pub(super) fn is_header_missing(&self, name: &str) -> bool {
        self.get_header(name).is_none()
    }

    /// Fails if the method or a header is malformed. The error never quotes a header's value.
    pub(super) fn validate(&self) -> Result<()> {
        if !is_token(self.method) {
            return Err(Error::new(format!("{:?} is not an HTTP method", self.method)));
        }
        for (name, value) in &self.headers {
            if !is_token(name) {
                return Err(Error::new(format!("{name:?} is not a valid header name")));
            }
            if value.contains(char::is_control) {
                return Err(Error::new(format!(
                    "the value of header {name} contains a control character"
                )));
            }
        }
        Ok(())
    }

    /// Returns the default headers and the caller's, without `Host` and `Content-Length`.
    pub(super) fn get_wire_headers(&self) -> impl Iterator<Item = (&str, Cow<'_, str>)> {
        let defaults = [
            ("User-Agent", Some(concat!("heddle/", env!("CARGO_PKG_VERSION")).into())),
            ("Accept", Some("*/*".into())),
            ("Authorization", self.url.format_basic_authorization().map(Cow::from)),
        ];
        let defaults = defaults.into_iter().filter(|(name, _)| self.is_header_missing(name));
        let explicit = self.headers.iter().map(|(name, value)| (name.as_str(), value.into()));
        let explicit = explicit
            .filter(|(name, _)| !FRAMING_HEADERS.iter().any(|f| name.eq_ignore_ascii_case(f)));
        // Without this header, a server may compress the response.
        let encoding = [("Accept-Encoding", "identity".into())];
        defaults.filter_map(|(name, value)| Some((name, value?))).chain(encoding).chain(explicit)
    }

    /// Returns the body. POST, PUT and PATCH always have one, because servers require its length.
    pub(super) fn get_wire_body(&self) -> Option<&[u8]> {
        self.body.or(matches!(self.method, "POST" | "PUT" | "PATCH").then_some(&[]))
    }
}

/// Whether `text` is an HTTP token, as a method or a header name must be.
pub fn is_token(text: &str) -> bool {
    let is_token_byte =
        |byte: u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte);
    !text.is_empty() && text.bytes().all(is_token_byte)
}
