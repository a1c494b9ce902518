//! An HTTP response with a streamed body.

use std::io::{self, BufReader, Read};
use std::time::Duration;

use super::curl::CurlTransfer;
use super::service::EXIT_WAIT;
use super::tcp::Socket;
use super::{Body, FailureKind, Framing, ResponseHead};
use crate::base::error::{Error, Result};
use crate::base::redact;
use crate::base::text;

/// How long [`Response::release_connection`] waits for the end of a body.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(5);
/// The maximum length that is read of an error response's body.
const MAX_ERROR_BODY_BYTES: u64 = 64 << 10;
/// The maximum length of a server's text that an error quotes.
const MAX_EXCERPT_BYTES: usize = 1000;

/// The source of a response's bytes.
pub(super) enum Transport {
    Socket(Socket),
    Curl(Box<CurlTransfer>),
}

impl Read for Transport {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self {
            Transport::Socket(socket) => socket.read(buffer),
            Transport::Curl(curl) => curl.read(buffer),
        }
    }
}

/// `Read` yields the body. Dropping the response closes its connection.
pub struct Response {
    pub head: ResponseHead,
    /// The length of the body, if the server declared it.
    pub length: Option<u64>,
    body: Body<BufReader<Transport>>,
    /// The start of the body, if it has been read ahead.
    peeked: io::Cursor<Vec<u8>>,
}

impl Response {
    pub(super) fn read_from(
        transport: Transport,
        method: &str,
    ) -> Result<Self, (FailureKind, Error)> {
        let mut source = BufReader::with_capacity(32 << 10, transport);
        let head = ResponseHead::read(&mut source).map_err(|error| match source.get_ref() {
            Transport::Socket(socket) => (socket.failure, error),
            Transport::Curl(curl) => (curl.classify_failure(), error),
        })?;
        let framing = head.get_framing(method).map_err(|error| (FailureKind::Permanent, error))?;
        let length = if let Framing::Sized(length) = framing { Some(length) } else { None };
        Ok(Self { head, length, body: Body::new(source, framing), peeked: io::Cursor::default() })
    }

    pub fn status(&self) -> u16 {
        self.head.status
    }

    pub fn is_success(&self) -> bool {
        (200..300).contains(&self.status())
    }

    /// Returns the value of the first header called `name`, which must be in lower case.
    pub fn get_header(&self, name: &str) -> Option<&str> {
        self.head.get_header(name)
    }

    pub fn is_event_stream(&self) -> bool {
        let content_type = self.get_header("content-type").unwrap_or_default();
        content_type.to_ascii_lowercase().starts_with("text/event-stream")
    }

    /// Reads the body as text. Fails above `max_mib` MiB, or if the body is not UTF-8.
    pub fn read_text(self, max_mib: u64) -> Result<String> {
        let content_type = self.get_header("content-type").map(String::from);
        Ok(decode_utf8(&self.read_body(max_mib)?, content_type.as_deref())?.into())
    }

    /// Reads the body. Fails above `max_mib` MiB, or if the body is compressed.
    pub fn read_body(mut self, max_mib: u64) -> Result<Vec<u8>> {
        let bytes = read_with_limit(&mut self, max_mib)?;
        if let Some(coding @ ("gzip" | "deflate" | "br" | "zstd")) =
            self.get_header("content-encoding")
            && !bytes.is_empty()
        {
            return Err(Error::new(format!(
                "the server compressed its response ({coding}) despite Accept-Encoding: identity"
            ))
            .with_hint("call it from a tool instead, with curl --compressed"));
        }
        self.release_connection();
        Ok(bytes)
    }

    /// Returns the start of an error response's body, without consuming it.
    pub(super) fn peek_error_body(&mut self) -> &[u8] {
        // A read error recurs when the caller reads the body.
        let _ = self.body.by_ref().take(MAX_ERROR_BODY_BYTES).read_to_end(self.peeked.get_mut());
        self.peeked.get_ref()
    }

    /// Returns an error with the status and the start of the body.
    pub fn into_error(self) -> Error {
        self.into_error_with(&|body| body)
    }

    /// Like [`Response::into_error`], but quotes the result of `extract_message` for the body.
    pub fn into_error_with(mut self, extract_message: &dyn Fn(String) -> String) -> Error {
        let mut body = Vec::new();
        let read = self.by_ref().take(MAX_ERROR_BODY_BYTES).read_to_end(&mut body);
        if let Some(error) = read.err().map(Error::from).filter(Error::is_fatal) {
            return error;
        }
        let mut message = format!("the server returned status {}", self.status());
        if (300..400).contains(&self.status()) {
            message += " (a redirect, which is not followed)";
        }
        match format_excerpt(&extract_message(String::from_utf8_lossy_owned(body))) {
            excerpt if excerpt.is_empty() => Error::new(message),
            excerpt => Error::new(format!("{message}: {excerpt}")),
        }
    }

    /// Discards the rest of the body, and returns the connection to the pool if it is reusable.
    pub fn release_connection(mut self) {
        let Transport::Socket(socket) = self.body.source.get_mut() else {
            if let Transport::Curl(curl) = self.body.source.into_inner() {
                curl.release(self.body.framing == Framing::Sized(0));
            }
            return;
        };
        if !self.head.is_keep_alive() || self.body.framing == Framing::UntilClose {
            return;
        }
        let cancel = &mut socket.limits.cancel;
        *cancel = cancel.with_timeout(Some(DRAIN_TIMEOUT), || Error::new("drain timed out"));
        let is_drained = io::copy(&mut self.body, &mut io::sink()).is_ok();
        if is_drained
            && self.body.source.buffer().is_empty()
            && let Transport::Socket(socket) = self.body.source.into_inner()
        {
            socket.return_to_pool();
        }
    }
}

impl Read for Response {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.peeked.read(buffer)? {
            0 => self.body.read(buffer).or_else(|error| {
                if let Transport::Socket(Socket { service: Some(service), limits, .. }) =
                    self.body.source.get_ref()
                    && limits.cancel.check().is_ok()
                {
                    service.check_running(EXIT_WAIT)?;
                }
                Err(error)
            }),
            byte_count => Ok(byte_count),
        }
    }
}

/// Returns `bytes` as text without a byte-order mark. Fails, naming the charset of `content_type`,
/// if they are not UTF-8.
pub fn decode_utf8<'a>(bytes: &'a [u8], content_type: Option<&str>) -> Result<&'a str> {
    let charset = content_type.and_then(|content_type| {
        let start = content_type.to_ascii_lowercase().find("charset=")? + "charset=".len();
        Some(content_type[start..].split(';').next()?.trim_matches([' ', '"']))
    });
    // Text in these charsets can be valid UTF-8 that means something else.
    let is_incompatible = charset.map(str::to_ascii_lowercase).is_some_and(|charset| {
        ["utf-16", "utf-32", "utf-7", "iso-2022"].iter().any(|prefix| charset.starts_with(prefix))
    });
    match str::from_utf8(bytes) {
        Ok(text) if !is_incompatible => Ok(text.trim_prefix('\u{feff}')),
        _ => Err(Error::new(match charset {
            Some(charset) => format!("the response is not valid UTF-8: its charset is {charset:?}"),
            None => "the response is not valid UTF-8 and declares no charset".into(),
        })
        .with_hint("request UTF-8 from the server, or fetch and convert the response in a tool")),
    }
}

/// Returns the start of `text`. Secrets are masked first, so that truncation cannot split one.
pub fn format_excerpt(text: &str) -> String {
    text::truncate(redact::mask_secrets(text).trim(), MAX_EXCERPT_BYTES).into()
}

/// Reads `body` to its end. Fails above `max_mib` MiB.
pub fn read_with_limit(body: &mut dyn Read, max_mib: u64) -> Result<Vec<u8>> {
    let (mut bytes, max_bytes) = (Vec::new(), max_mib << 20);
    if body.take(max_bytes + 1).read_to_end(&mut bytes)? as u64 > max_bytes {
        return Err(Error::new(format!("the response is over the limit of {max_mib} MiB")));
    }
    Ok(bytes)
}
