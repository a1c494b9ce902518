//! Parses an HTTP/1.1 message: its head, and its body without the framing.

use std::io::{self, BufRead, Read};

use crate::base::error::{Error, Result};
use crate::base::text;

/// The maximum size of all heads of a response, and of a chunk's size line or the trailers.
const MAX_HEAD_BYTES: usize = 256 << 10;

#[derive(Clone, Debug)]
pub struct ResponseHead {
    pub status: u16,
    /// In order, with names in lower case.
    pub headers: Vec<(String, String)>,
    version: String,
}

impl ResponseHead {
    /// Reads the first head whose status is not 1xx. Fails if it is malformed, too long or truncated.
    pub fn read(source: &mut dyn BufRead) -> Result<Self> {
        let mut budget = MAX_HEAD_BYTES;
        loop {
            let mut head = Self::from_status_line(&read_line(source, &mut budget)?)?;
            head.headers = read_headers(source, &mut budget)?;
            if head.status >= 200 {
                return Ok(head);
            }
        }
    }

    fn from_status_line(line: &str) -> Result<Self> {
        let mut words = line.split(' ');
        let version = words.next().and_then(|word| word.strip_prefix("HTTP/"));
        let status = words.next().and_then(|word| word.parse().ok());
        match (version, status) {
            (Some(version), Some(status @ 100..=999)) => {
                Ok(Self { status, headers: Vec::new(), version: version.into() })
            }
            _ => {
                Err(malformed_error("status line", line)
                    .with_hint("check the URL's scheme and port"))
            }
        }
    }

    /// Returns the value of the first header called `name`, which must be in lower case.
    pub fn get_header(&self, name: &str) -> Option<&str> {
        self.list_headers(name).next()
    }

    /// Iterates over the values of all headers called `name`, which must be in lower case.
    pub fn list_headers<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a str> {
        let headers = self.headers.iter().filter(move |(header_name, _)| header_name == name);
        headers.map(|(_, value)| value.as_str())
    }

    /// Iterates over the comma-separated values of all headers called `name`.
    fn get_list_header<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.list_headers(name).flat_map(|value| value.split(',')).map(str::trim)
    }

    /// Returns whether the server accepts another request on this connection.
    pub(super) fn is_keep_alive(&self) -> bool {
        self.version == "1.1"
            && !self.get_list_header("connection").any(|w| w.eq_ignore_ascii_case("close"))
    }

    /// Returns how the body of a response to `method` ends (RFC 9112, 6.3). Fails on an invalid length.
    pub fn get_framing(&self, method: &str) -> Result<Framing> {
        if method == "HEAD" || matches!(self.status, 204 | 304) {
            return Ok(Framing::Sized(0));
        }
        // curl prints a head of this form for HTTP/2 and 3, whose bodies are never chunked.
        if let Some(coding) = self.get_list_header("transfer-encoding").last()
            && self.version.starts_with('1')
        {
            let chunked = coding.eq_ignore_ascii_case("chunked");
            return Ok(if chunked { Framing::NextChunk } else { Framing::UntilClose });
        }
        let mut lengths = self.get_list_header("content-length");
        let Some(length) = lengths.next() else { return Ok(Framing::UntilClose) };
        let unique_length = length.parse().ok().filter(|_| lengths.all(|other| other == length));
        unique_length.map(Framing::Sized).ok_or_else(|| malformed_error("Content-Length", length))
    }
}

/// The state of a body reader.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    /// This many bytes remain. A body that has ended is always `Sized(0)`.
    Sized(u64),
    UntilClose,
    NextChunk,
    InChunk(u64),
}

/// A message body. Reading a truncated one fails instead of reaching end of file.
pub struct Body<R> {
    pub(super) source: R,
    pub(super) framing: Framing,
}

impl<R: BufRead> Body<R> {
    pub fn new(source: R, framing: Framing) -> Self {
        Self { source, framing }
    }

    /// Reads the end of the previous chunk and the size of the next one.
    fn read_chunk_header(&mut self) -> Result<Framing> {
        let mut budget = MAX_HEAD_BYTES;
        if self.framing == Framing::InChunk(0) {
            let end = read_line(&mut self.source, &mut budget)?;
            if !end.is_empty() {
                return Err(malformed_error("end of a chunk", &end));
            }
        }
        let line = read_line(&mut self.source, &mut budget)?;
        match u64::from_str_radix(line.split(';').next().unwrap_or_default().trim(), 16) {
            Ok(0) => read_headers(&mut self.source, &mut budget).map(|_| Framing::Sized(0)),
            Ok(size) => Ok(Framing::InChunk(size)),
            Err(_) => Err(malformed_error("chunk size", &line)),
        }
    }
}

impl<R: BufRead> Read for Body<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match &mut self.framing {
                _ if buffer.is_empty() => return Ok(0),
                Framing::Sized(0) => return Ok(0),
                Framing::UntilClose => return self.source.read(buffer),
                Framing::NextChunk | Framing::InChunk(0) => {
                    self.framing = self.read_chunk_header()?
                }
                Framing::Sized(remaining) | Framing::InChunk(remaining) => {
                    let count = self.source.by_ref().take(*remaining).read(buffer)?;
                    *remaining -= count as u64;
                    return if count == 0 { Err(truncated_error().into()) } else { Ok(count) };
                }
            }
        }
    }
}

/// Reads headers up to an empty line, and subtracts their size from `budget`.
fn read_headers(source: &mut dyn BufRead, budget: &mut usize) -> Result<Vec<(String, String)>> {
    let mut fields: Vec<(String, String)> = Vec::new();
    loop {
        let line = read_line(source, budget)?;
        match (fields.last_mut(), line.split_once(':')) {
            _ if line.is_empty() => return Ok(fields),
            (Some((_, value)), _) if line.starts_with([' ', '\t']) => {
                value.push(' ');
                value.push_str(line.trim());
            }
            (_, Some((name, value))) => {
                fields.push((name.trim().to_ascii_lowercase(), value.trim().into()));
            }
            (_, None) => return Err(malformed_error("header", &line)),
        }
    }
}

fn read_line(source: &mut dyn BufRead, budget: &mut usize) -> Result<String> {
    let mut bytes = Vec::new();
    *budget -= source.take(*budget as u64).read_until(b'\n', &mut bytes)?;
    match bytes.strip_suffix(b"\n") {
        Some(line) => Ok(String::from_utf8_lossy(line.trim_suffix(b"\r")).into()),
        None if *budget == 0 => Err(Error::new("the response has over 256 KiB of headers")),
        None => Err(truncated_error()),
    }
}

fn truncated_error() -> Error {
    Error::new("the response is truncated: the connection closed before its end")
}

fn malformed_error(part: &str, found: &str) -> Error {
    Error::new(format!(
        "the response is not valid HTTP: bad {part} {:?}",
        text::truncate(found, 80)
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(mut bytes: &[u8]) -> Result<(u16, String)> {
        let head = ResponseHead::read(&mut bytes)?;
        Ok((head.status, io::read_to_string(Body::new(bytes, head.get_framing("GET")?))?))
    }

    #[test]
    fn each_framing_gives_the_body() {
        for response in [
            "HTTP/1.1 200 OK\r\nCONTENT-length: 5\r\n\r\nhello, and more",
            "HTTP/1.0 200\nFolded: a\n b\n\nhello",
            "HTTP/1.1 100 Continue\r\n\r\nHTTP/2 200 \r\n\r\nhello",
            "HTTP/1.1 200 OK\r\nContent-Length: 1\r\nTransfer-Encoding: Chunked\r\n\r\n\
             2;x=y\r\nhe\r\n03\r\nllo\r\n0\r\nTrailer: 1\r\n\r\n",
        ] {
            assert_eq!(read(response.as_bytes()).unwrap(), (200, "hello".into()), "{response}");
        }
    }

    #[test]
    fn a_response_truncated_anywhere_is_an_error() {
        for complete in [
            "HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello",
            "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nhello\r\n0\r\n\r\n",
        ] {
            for end in 0..complete.len() {
                let error = read(&complete.as_bytes()[..end]).unwrap_err();
                assert!(error.message().contains("truncated"), "{end}: {error}");
            }
        }
    }

    #[test]
    fn malformed_and_endless_responses_are_rejected() {
        let endless = "HTTP/1.1 100 Continue\r\n\r\n".repeat(20_000);
        for (response, word) in [
            ("SSH-2.0-OpenSSH\r\n", "status line"),
            ("HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab", "Length"),
            ("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n", "chunk size"),
            ("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nab\r\n", "end of a chunk"),
            (&endless, "256 KiB"),
        ] {
            assert!(read(response.as_bytes()).unwrap_err().message().contains(word), "{word}");
        }
    }
}
