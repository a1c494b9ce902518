//! Reads requests. Whatever a proxy could interpret differently is rejected (RFC 9112, 11.2).

use std::io::{self, BufRead, BufReader, Read};
use std::time::{Duration, Instant};

use crate::base::setting::Setting;
use crate::base::text;
use crate::platform::http::{Body, Framing};
use crate::server::{ApiError, ApiResult};

const MAX_HEAD_BYTES: usize = 32 << 10;
/// The time from the first byte of a request to the end of its headers, and that before the first
/// request of a connection.
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
/// The time between two requests. It exceeds the 60 s for which proxies keep idle connections.
const IDLE_TIMEOUT: Duration = Duration::from_secs(75);
/// A body has `HEAD_TIMEOUT`, and more for each byte: at least 16 KB must arrive per second.
const BODY_TIME_PER_BYTE: Duration = Duration::from_micros(64);
/// How long unread input is discarded before a connection closes.
const LINGER_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Request {
    pub method: String,
    pub path: String,
    query: String,
    /// In order, with names in lower case.
    headers: Vec<(String, String)>,
    pub(super) is_http_1_0: bool,
    framing: Framing,
}

impl Request {
    /// Returns the value of the first header called `name`, which must be in lower case.
    pub fn get_header(&self, name: &str) -> Option<&str> {
        self.list_headers(name).next()
    }

    fn list_headers(&self, name: &str) -> impl Iterator<Item = &str> {
        let headers = self.headers.iter().filter(move |(header_name, _)| header_name == name);
        headers.map(|(_, value)| value.as_str())
    }

    /// Returns the raw value of the query parameter `name`, which is empty if it has no `=`.
    pub fn get_query_parameter(&self, name: &str) -> Option<&str> {
        let mut pairs =
            self.query.split('&').map(|pair| pair.split_once('=').unwrap_or((pair, "")));
        pairs.find(|(key, _)| *key == name).map(|(_, value)| value)
    }

    pub fn has_body(&self) -> bool {
        self.framing != Framing::Sized(0)
    }

    /// Returns whether the client waits for `100 Continue` before it sends the body.
    pub fn expects_continue(&self) -> bool {
        let expectation = self.get_header("expect").unwrap_or_default();
        !self.is_http_1_0 && self.has_body() && expectation.eq_ignore_ascii_case("100-continue")
    }

    pub(super) fn is_keep_alive(&self) -> bool {
        let mut options = self.list_headers("connection").flat_map(|value| value.split(','));
        !self.is_http_1_0 && !options.any(|option| option.trim().eq_ignore_ascii_case("close"))
    }

    /// Fails with 413 if the declared length of the body exceeds `max_bytes`.
    pub fn check_body_length(&self, max_bytes: u64) -> ApiResult<()> {
        match self.framing {
            Framing::Sized(length) if length > max_bytes => Err(body_size_error(max_bytes)),
            _ => Ok(()),
        }
    }

    fn parse_request_line(line: &str) -> ApiResult<Self> {
        let mut parts = line.split(' ');
        let parts: [_; 4] = std::array::from_fn(|_| parts.next());
        let [Some(method), Some(target), Some(version @ ("HTTP/1.0" | "HTTP/1.1")), None] = parts
        else {
            return Err(syntax_error("request line", line));
        };
        // A client that uses a proxy can send the absolute form.
        let target = match target.split_once("://") {
            Some(("http" | "https", rest)) => rest.find('/').map_or("/", |index| &rest[index..]),
            _ => target,
        };
        if !is_token(method) || !target.starts_with(['/', '*']) {
            return Err(syntax_error("request line", line));
        }
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        Ok(Self {
            method: method.into(),
            path: path.into(),
            query: query.into(),
            headers: Vec::new(),
            is_http_1_0: version == "HTTP/1.0",
            framing: Framing::Sized(0),
        })
    }

    fn parse_framing(&self) -> ApiResult<Framing> {
        let (mut codings, mut lengths) =
            (self.list_headers("transfer-encoding"), self.list_headers("content-length"));
        match (codings.next(), lengths.next(), codings.next().or(lengths.next())) {
            (None, None, _) => Ok(Framing::Sized(0)),
            (None, Some(length), None) if length.starts_with(|c: char| c.is_ascii_digit()) => {
                length
                    .parse()
                    .map(Framing::Sized)
                    .map_err(|_| syntax_error("Content-Length", length))
            }
            (Some(coding), None, None)
                if coding.eq_ignore_ascii_case("chunked") && !self.is_http_1_0 =>
            {
                Ok(Framing::NextChunk)
            }
            _ => Err(ApiError::bad_request(
                "a body needs either one numeric Content-Length or Transfer-Encoding: chunked",
            )),
        }
    }
}

/// Reads the requests of one connection.
pub struct RequestReader<'a> {
    source: BufReader<DeadlineReader<'a>>,
    idle_timeout: Duration,
}

impl<'a> RequestReader<'a> {
    /// A read of `source` that blocks must time out regularly, so that deadlines are checked.
    pub fn new(source: &'a mut dyn Read) -> Self {
        let source =
            DeadlineReader { source, deadline: Instant::now(), time_per_byte: Duration::ZERO };
        Self { source: BufReader::new(source), idle_timeout: HEAD_TIMEOUT }
    }

    /// Returns the head of the next request, or `None` if the connection closes or stays idle.
    /// Fails with 400, 408 or 431, after which the connection is unusable.
    pub fn read_head(&mut self) -> ApiResult<Option<Request>> {
        self.set_timeout(self.idle_timeout, Duration::ZERO);
        if self.source.fill_buf().unwrap_or_default().is_empty() {
            return Ok(None);
        }
        self.idle_timeout = IDLE_TIMEOUT;
        self.set_timeout(HEAD_TIMEOUT, Duration::ZERO);
        let (mut budget, mut buffer) = (MAX_HEAD_BYTES, Vec::with_capacity(256));
        let mut request = loop {
            match &*self.read_line(&mut buffer, &mut budget)? {
                "" => {}
                line => break Request::parse_request_line(line)?,
            }
        };
        loop {
            let line = self.read_line(&mut buffer, &mut budget)?;
            match line.split_once(':') {
                Some((name, value)) if is_token(name) => {
                    let value = value.trim_matches([' ', '\t']);
                    request.headers.push((name.to_ascii_lowercase(), value.into()));
                }
                None if line.is_empty() => break,
                // The value is not quoted, because it could be a credential.
                _ => {
                    return Err(syntax_error("header", line.split(':').next().unwrap_or_default()));
                }
            }
        }
        request.framing = request.parse_framing()?;
        Ok(Some(request))
    }

    /// Returns the body of `request`. Fails with 400, 408 or 413, after which the connection is
    /// unusable.
    pub fn read_body(&mut self, request: &Request, max_bytes: u64) -> ApiResult<Vec<u8>> {
        let mut body = Vec::new();
        self.set_timeout(HEAD_TIMEOUT, BODY_TIME_PER_BYTE);
        // The outer limit also bounds chunk extensions and trailers.
        let max_wire_bytes = max_bytes.saturating_mul(2).saturating_add(MAX_HEAD_BYTES as u64);
        let mut source = (&mut self.source).take(max_wire_bytes);
        let reader = Body::new(&mut source, request.framing);
        let result = reader.take(max_bytes.saturating_add(1)).read_to_end(&mut body);
        if body.len() as u64 > max_bytes || source.limit() == 0 {
            return Err(body_size_error(max_bytes));
        }
        result.map(|_| body).map_err(|_| self.incomplete_request_error())
    }

    /// Discards input for a short time. Closing a socket that has unread input resets the
    /// connection, which can destroy the response before the client has read it.
    pub fn discard_input(&mut self) {
        self.set_timeout(LINGER_TIMEOUT, Duration::ZERO);
        let _ = io::copy(&mut self.source, &mut io::sink());
    }

    fn set_timeout(&mut self, timeout: Duration, time_per_byte: Duration) {
        let reader = self.source.get_mut();
        (reader.deadline, reader.time_per_byte) = (Instant::now() + timeout, time_per_byte);
    }

    /// Returns a line of the head without its terminator, and subtracts its size from `budget`.
    fn read_line<'b>(
        &mut self,
        buffer: &'b mut Vec<u8>,
        budget: &mut usize,
    ) -> ApiResult<std::borrow::Cow<'b, str>> {
        buffer.clear();
        let result = (&mut self.source).take(*budget as u64).read_until(b'\n', buffer);
        *budget -= result.map_err(|_| self.incomplete_request_error())?;
        match buffer.strip_suffix(b"\n").map(|line| line.trim_suffix(b"\r")) {
            Some(line) if line.iter().any(|byte| byte.is_ascii_control() && *byte != b'\t') => {
                Err(ApiError::bad_request("the request head contains a control character"))
            }
            Some(line) => Ok(String::from_utf8_lossy(line)),
            None if *budget == 0 => {
                Err(ApiError::new(431, "HeadersTooLarge", "the request head exceeds 32 KiB"))
            }
            None => Err(self.incomplete_request_error()),
        }
    }

    fn incomplete_request_error(&self) -> ApiError {
        if Instant::now() >= self.source.get_ref().deadline {
            return ApiError::retryable(408, "RequestTimeout", "the request arrived too slowly");
        }
        ApiError::bad_request("the request is truncated, or its chunks are malformed")
    }
}

struct DeadlineReader<'a> {
    source: &'a mut dyn Read,
    deadline: Instant,
    /// How much each byte extends the deadline, up to `HEAD_TIMEOUT` from now.
    time_per_byte: Duration,
}

impl Read for DeadlineReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        use io::ErrorKind::{Interrupted, TimedOut, WouldBlock};
        while Instant::now() < self.deadline {
            match self.source.read(buffer) {
                Err(error) if matches!(error.kind(), Interrupted | TimedOut | WouldBlock) => {}
                Ok(count) if !self.time_per_byte.is_zero() => {
                    let extended = self.deadline + self.time_per_byte * count as u32;
                    self.deadline = extended.min(Instant::now() + HEAD_TIMEOUT);
                    return Ok(count);
                }
                result => return result,
            }
        }
        Err(TimedOut.into())
    }
}

fn is_token(text: &str) -> bool {
    let is_token_byte =
        |byte: u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte);
    !text.is_empty() && text.bytes().all(is_token_byte)
}

fn syntax_error(part: &str, actual: &str) -> ApiError {
    ApiError::bad_request(&format!("malformed {part}: {:?}", text::truncate(actual, 80)))
}

fn body_size_error(max_bytes: u64) -> ApiError {
    let setting = Setting::MaxBodyBytes;
    let message = format!("the request body exceeds the server's {setting} of {max_bytes}");
    ApiError::new(413, "PayloadTooLarge", &message)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the path and body of each request in `text`, or the status of the first error.
    fn read_requests(text: &str) -> Result<Vec<(String, String)>, u16> {
        let mut source = text.as_bytes();
        let (mut reader, mut requests) = (RequestReader::new(&mut source), Vec::new());
        while let Some(request) = reader.read_head().map_err(|error| error.status)? {
            let body = reader.read_body(&request, 8).map_err(|error| error.status)?;
            requests.push((request.path, String::from_utf8(body).unwrap()));
        }
        Ok(requests)
    }

    #[test]
    fn pipelined_requests_have_their_own_bodies() {
        let requests = read_requests(
            "POST /a?x=1 HTTP/1.1\r\nCONTENT-length: 2\r\n\r\nhi\r\n\
             POST http://host/b HTTP/1.1\r\nTransfer-Encoding: Chunked\r\n\r\n\
             1;x\r\nh\r\n1\r\no\r\n0\r\n\r\nGET /c HTTP/1.0\n\n",
        );
        let expected = [("/a", "hi"), ("/b", "ho"), ("/c", "")];
        assert_eq!(requests.unwrap(), expected.map(|(path, body)| (path.into(), body.into())));
    }

    #[test]
    fn ambiguous_and_oversized_requests_are_rejected() {
        let long_header = format!("X: {}\r\n\r\n", "a".repeat(MAX_HEAD_BYTES));
        for (rest, expected_status) in [
            ("Content-Length: 1\r\nContent-Length: 1\r\n\r\na", 400),
            ("Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", 400),
            ("Content-Length: +1\r\n\r\na", 400),
            ("Content-Length: 99999999999999999999\r\n\r\n", 400),
            ("Content-Length : 1\r\n\r\na", 400),
            ("Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n", 400),
            ("A: b\r\n folded\r\n\r\n", 400),
            ("A: b\rC: d\r\n\r\n", 400),
            ("Content-Length: 2\r\n\r\na", 400),
            ("Transfer-Encoding: chunked\r\n\r\nzz\r\n", 400),
            ("Transfer-Encoding: chunked\r\n\r\n9\r\n123456789\r\n0\r\n\r\n", 413),
            (&long_header, 431),
        ] {
            let result = read_requests(&format!("POST / HTTP/1.1\r\n{rest}"));
            assert_eq!(result, Err(expected_status), "{}", text::truncate(rest, 80));
        }
        for line in ["GET /", "GET  / HTTP/1.1", "GET / HTTP/2.0", "GET a HTTP/1.1"] {
            assert_eq!(read_requests(&format!("{line}\r\n\r\n")), Err(400), "{line}");
        }
    }
}
