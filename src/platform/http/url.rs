//! http, https and service URLs.

use std::fmt::{self, Write};
use std::net::{IpAddr, Ipv6Addr};

use crate::base::base64::encode_base64;
use crate::base::error::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Scheme {
    Http,
    Https,
    /// Plain HTTP to a server that heddle starts. The host is the service's name.
    Service,
}

impl Scheme {
    fn as_str(self) -> &'static str {
        match self {
            Scheme::Http => "http",
            Scheme::Https => "https",
            Scheme::Service => "service",
        }
    }

    fn get_default_port(self) -> u16 {
        if self == Scheme::Https { 443 } else { 80 }
    }
}

/// A parsed URL. Every component is encoded, so it is safe to put in a request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Url {
    scheme: Scheme,
    /// `user:password`, still percent-encoded.
    userinfo: Option<String>,
    /// In lower case; an IPv6 address keeps its brackets.
    host: String,
    port: u16,
    path: String,
    query: Option<String>,
}

impl Url {
    /// Returns whether `text` starts with `http://` or `https://`.
    pub fn has_http_scheme(text: &str) -> bool {
        split_scheme(text).is_some_and(|(scheme, _)| scheme != Scheme::Service)
    }

    /// Returns the authority of `text`, which may be a template, if it starts with `service://`.
    pub fn find_service_name(text: &str) -> Option<&str> {
        let (_, rest) =
            split_scheme(text.trim()).filter(|(scheme, _)| *scheme == Scheme::Service)?;
        rest.split(['/', '?', '#']).next()
    }

    /// Returns the name of the service, if this is a `service://` URL.
    pub fn service_name(&self) -> Option<&str> {
        (self.scheme == Scheme::Service).then_some(&self.host)
    }

    /// Parses an absolute URL. Errors do not quote `text`, which may contain a password.
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim_matches([' ', '\t', '\r', '\n']);
        if text.contains(char::is_control) {
            return Err(Error::new("the URL contains a control character"));
        }
        let (scheme, rest) = split_scheme(text)
            .ok_or_else(|| Error::new("the URL must start with http:// or https://"))?;
        let (authority, target) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let (userinfo, host) = match authority.rsplit_once('@') {
            // Browsers end the host at a backslash, so such a URL is ambiguous.
            Some((userinfo, _)) if userinfo.contains('\\') => {
                return Err(invalid_host_error(authority));
            }
            Some((userinfo, host)) => (Some(userinfo.into()), host),
            None => (None, authority),
        };
        let (host, port) = split_port(host, scheme.get_default_port())?;
        let mut url = Self { scheme, userinfo, host, port, path: String::new(), query: None };
        url.set_target(target);
        Ok(url)
    }

    /// Like [`Url::parse`], but the scheme defaults to `http://`.
    pub fn parse_or_http(text: &str) -> Result<Self> {
        let has_scheme = text.split(['?', '#']).next().is_some_and(|start| start.contains("://"));
        if has_scheme { Self::parse(text) } else { Self::parse(&format!("http://{}", text.trim())) }
    }

    fn set_target(&mut self, target: &str) {
        let target = target.split('#').next().unwrap_or_default();
        let (path, query) = target.split_once('?').map_or((target, None), |(p, q)| (p, Some(q)));
        let encode =
            |text| percent_encode_if(text, |b| !b.is_ascii_graphic() || b"\"<>\\`".contains(&b));
        self.path = if path.is_empty() { "/".into() } else { encode(path) };
        self.query = query.map(encode);
    }

    /// Resolves `reference`, such as a `Location` header, against this URL (RFC 3986, 5.2).
    pub fn join(&self, reference: &str) -> Result<Self> {
        let reference = reference.trim().split('#').next().unwrap_or_default();
        let first_segment = reference.split(['/', '?']).next().unwrap_or_default();
        let mut url = self.clone();
        match reference.bytes().next() {
            None => {}
            _ if first_segment.contains(':') => url = Self::parse(reference)?,
            _ if reference.starts_with("//") => {
                url = Self::parse(&format!("{}:{reference}", self.scheme()))?;
            }
            Some(b'/') => url.set_target(reference),
            Some(b'?') => url.set_target(&format!("{}{reference}", self.path)),
            Some(_) => {
                let directory = self.path.rsplit_once('/').map_or("", |(directory, _)| directory);
                url.set_target(&format!("{directory}/{reference}"));
            }
        }
        url.path = remove_dot_segments(&url.path);
        Ok(url)
    }

    pub fn is_https(&self) -> bool {
        self.scheme == Scheme::Https
    }

    pub fn scheme(&self) -> &'static str {
        self.scheme.as_str()
    }

    pub fn host(&self) -> &str {
        &self.host
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// Returns the path, which starts with `/`.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// Returns this URL with `path`, which must start with `/`. The query is kept.
    pub fn with_path(&self, path: &str) -> Self {
        let mut url = self.clone();
        url.set_target(path);
        Self { query: self.query.clone(), ..url }
    }

    /// Adds `key=value&...` pairs to the query.
    pub fn append_query(&mut self, pairs: &str) {
        if pairs.is_empty() {
            return;
        }
        let separator = match self.query.as_deref() {
            None => "?",
            Some("") => "",
            Some(_) => "&",
        };
        self.set_target(&format!("{}{separator}{pairs}", self.format_target()));
    }

    pub fn ip(&self) -> Option<IpAddr> {
        self.host.trim_matches(['[', ']']).parse().ok()
    }

    /// Returns whether the host is `localhost`, `[::1]` or in 127.0.0.0/8.
    pub fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.ip().is_some_and(|ip| ip.is_loopback())
    }

    pub fn is_same_origin(&self, other: &Self) -> bool {
        (self.scheme, &self.host, self.port) == (other.scheme, &other.host, other.port)
    }

    /// Returns the host, with the port unless it is the scheme's default.
    pub fn format_authority(&self) -> String {
        let is_default_port = self.port == self.scheme.get_default_port();
        if is_default_port { self.host.clone() } else { format!("{}:{}", self.host, self.port) }
    }

    /// Returns the path and the query.
    pub fn format_target(&self) -> String {
        self.query.as_ref().map_or(self.path.clone(), |query| format!("{}?{query}", self.path))
    }

    /// Returns the URL without its userinfo.
    pub fn format_absolute(&self) -> String {
        format!("{}://{}{}", self.scheme(), self.format_authority(), self.format_target())
    }

    /// Returns the `Authorization` header value for the URL's userinfo, if it has any.
    pub(super) fn format_basic_authorization(&self) -> Option<String> {
        let userinfo = self.userinfo.as_ref()?;
        let colon = if userinfo.contains(':') { "" } else { ":" };
        Some(format!("Basic {}", encode_base64(&percent_decode(&format!("{userinfo}{colon}")))))
    }
}

/// Formats the URL for messages: without the userinfo and the query, which may contain secrets.
impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}{}", self.scheme(), self.format_authority(), self.path)
    }
}

fn split_scheme(text: &str) -> Option<(Scheme, &str)> {
    let (name, rest) = text.split_once("://")?;
    let mut schemes = [Scheme::Http, Scheme::Https, Scheme::Service].into_iter();
    Some((schemes.find(|scheme| name.eq_ignore_ascii_case(scheme.as_str()))?, rest))
}

fn split_port(authority: &str, default_port: u16) -> Result<(String, u16)> {
    let (host, port) = match authority.rsplit_once(':') {
        Some((host, port)) if !port.contains(']') => (host, port),
        _ => (authority, ""),
    };
    let is_host_byte = |b: u8| b.is_ascii_alphanumeric() || b"-._".contains(&b);
    let valid = match host.strip_circumfix('[', ']') {
        Some(address) => address.parse::<Ipv6Addr>().is_ok(),
        None => !host.is_empty() && host.bytes().all(is_host_byte),
    };
    if !valid {
        return Err(invalid_host_error(host));
    }
    let number = if port.is_empty() { Some(default_port) } else { port.parse().ok() };
    let number = number.ok_or_else(|| Error::new("the URL's port is not a number below 65536"))?;
    Ok((host.to_ascii_lowercase(), number))
}

fn invalid_host_error(authority: &str) -> Error {
    let host = authority.rsplit('@').next().unwrap_or_default();
    Error::new(format!("the URL has an invalid host {host:?}"))
}

fn remove_dot_segments(path: &str) -> String {
    let mut output = Vec::new();
    let mut segments = path.split('/').skip(1).peekable();
    while let Some(segment) = segments.next() {
        if segment == ".." {
            output.pop();
        }
        match segment {
            "." | ".." if segments.peek().is_none() => output.push(""),
            "." | ".." => {}
            _ => output.push(segment),
        }
    }
    format!("/{}", output.join("/"))
}

/// Returns whether a segment of `path` is `.` or `..`, in any encoding that a server might decode.
pub fn has_dot_segment(path: &str) -> bool {
    percent_decode(path)
        .split(|b| b"/\\".contains(b))
        .any(|segment| matches!(segment, b"." | b".."))
}

/// Returns `text` with everything but letters, digits and `-._~` percent-encoded.
pub fn percent_encode(text: &str) -> String {
    percent_encode_if(text, |b| !b.is_ascii_alphanumeric() && !b"-._~".contains(&b))
}

fn percent_encode_if(text: &str, needs_encoding: fn(u8) -> bool) -> String {
    let mut encoded = String::with_capacity(text.len());
    for byte in text.bytes() {
        if needs_encoding(byte) {
            let _ = write!(encoded, "%{byte:02X}");
        } else {
            encoded.push(byte.into());
        }
    }
    encoded
}

pub fn percent_decode(text: &str) -> Vec<u8> {
    let digit = |byte: &u8| char::from(*byte).to_digit(16);
    let (mut rest, mut decoded) = (text.as_bytes(), Vec::new());
    while let [first, after @ ..] = rest {
        rest = after;
        if let (b'%', [high, low, after @ ..]) = (first, after)
            && let Some((high, low)) = digit(high).zip(digit(low))
        {
            decoded.push((high * 16 + low) as u8);
            rest = after;
        } else {
            decoded.push(*first);
        }
    }
    decoded
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_url(text: &str) -> Url {
        Url::parse(text).unwrap()
    }

    #[test]
    fn urls_are_normalized_and_encoded() {
        for (input, expected) in [
            ("HTTP://Host.Test", "http://host.test/"),
            ("https://a:443?x=[1]#top", "https://a/?x=[1]"),
            ("http://me:p@ss@[::1]:8/a b/é%20", "http://[::1]:8/a%20b/%C3%A9%20"),
        ] {
            assert_eq!(parse_url(input).format_absolute(), expected);
        }
        for invalid in ["ftp://a", "http://", "http://a b", "http://a:x", "http://a/\r\nb", "a"] {
            assert!(Url::parse(invalid).is_err(), "{invalid}");
        }
    }

    #[test]
    fn only_the_parsed_host_makes_loopback() {
        let local = ["http://LocalHost:1", "http://127.9.0.1", "https://[::1]/"];
        let other = ["http://localhost@a.test", "http://127.0.0.1.test", "http://a/@localhost"];
        assert!(local.iter().all(|text| parse_url(text).is_loopback()));
        assert!(!other.iter().any(|text| parse_url(text).is_loopback()));
    }

    #[test]
    fn references_resolve_as_in_rfc_3986() {
        for (reference, expected) in [
            ("g", "http://a/b/c/g"),
            ("../g?y/./x", "http://a/b/g?y/./x"),
            ("../../../g", "http://a/g"),
            ("..", "http://a/b/"),
            ("?y", "http://a/b/c/d?y"),
            ("/g", "http://a/g"),
            ("//h/g", "http://h/g"),
            ("https://h", "https://h/"),
            ("", "http://a/b/c/d?q"),
        ] {
            assert_eq!(
                parse_url("http://a/b/c/d?q").join(reference).unwrap().format_absolute(),
                expected
            );
        }
    }

    #[test]
    fn userinfo_becomes_a_header_and_is_never_displayed() {
        let url = parse_url("http://Aladdin:open%20sesame@a/b?key=1");
        assert_eq!(url.format_basic_authorization().unwrap(), "Basic QWxhZGRpbjpvcGVuIHNlc2FtZQ==");
        assert_eq!(url.to_string(), "http://a/b");
    }

    #[test]
    fn dot_segments_are_found_in_every_encoding() {
        assert!(["/a/..", "/./a", "/a/%2e%2E/b", "/a%2F..%5Cb"].into_iter().all(has_dot_segment));
        assert!(!has_dot_segment("/a../.b/.../%252e"));
    }
}
