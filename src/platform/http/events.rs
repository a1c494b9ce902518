//! Server-sent events, as the HTML standard defines them.

use std::io::{BufRead, BufReader, Read};

use crate::base::error::{Error, Result};

/// The maximum size of one event or line.
const MAX_EVENT_BYTES: usize = 64 << 20;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SseEvent {
    /// The `event` field; empty if there is none, which means `message`.
    pub name: String,
    pub data: String,
}

/// Iterates over the events of a stream, and yields each as soon as it is complete.
pub struct SseReader<R> {
    source: BufReader<R>,
    line: Vec<u8>,
    /// The last line ended in CR, so an LF that comes next belongs to it.
    after_carriage_return: bool,
    /// The last `id` field of a complete event, from which the stream can be resumed.
    pub last_event_id: Option<String>,
    /// The last `retry` field: the delay before the stream is resumed.
    pub retry_ms: Option<u64>,
}

impl<R: Read> SseReader<R> {
    pub fn new(source: R) -> Self {
        let source = BufReader::with_capacity(32 << 10, source);
        Self {
            source,
            line: Vec::new(),
            after_carriage_return: false,
            last_event_id: None,
            retry_ms: None,
        }
    }

    /// Reads a line into `self.line`, and returns false at end of file. Fails above `max_bytes`.
    fn read_line(&mut self, max_bytes: usize) -> Result<bool> {
        self.line.clear();
        loop {
            let bytes = self.source.fill_buf()?;
            if bytes.is_empty() {
                return Ok(!self.line.is_empty());
            }
            if std::mem::take(&mut self.after_carriage_return) && bytes.starts_with(b"\n") {
                self.source.consume(1);
                continue;
            }
            let end = bytes.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
            let length = end.unwrap_or(bytes.len());
            if self.line.len() + length > max_bytes {
                return Err(Error::new("the server sent an event of over 64 MiB"));
            }
            self.line.extend_from_slice(&bytes[..length]);
            self.after_carriage_return = bytes.get(length) == Some(&b'\r');
            self.source.consume(length + usize::from(end.is_some()));
            if end.is_some() {
                return Ok(true);
            }
        }
    }

    /// Returns the next event. The last one needs no closing blank line, which some servers omit.
    fn read_event(&mut self) -> Result<Option<SseEvent>> {
        let (mut event, mut id) = (SseEvent::default(), None);
        while self.read_line(MAX_EVENT_BYTES.saturating_sub(event.data.len()))? {
            let line = super::decode_utf8(&self.line, None)?;
            let (field, value) = line.split_once(':').unwrap_or((line, ""));
            let value = value.trim_prefix(' ');
            if line.is_empty() && id.is_some() {
                self.last_event_id = id.take();
            }
            match field {
                "id" => id = Some(value.into()),
                "retry" => self.retry_ms = value.parse().ok().or(self.retry_ms),
                "data" => event.data.extend([value, "\n"]),
                "event" => event.name = value.into(),
                // Not in the standard, but it is how older llama.cpp servers report a failure.
                "error" => event = SseEvent { name: field.into(), data: format!("{value}\n") },
                _ if line.is_empty() && event.data.is_empty() => event.name.clear(),
                _ if line.is_empty() => break,
                _ => {}
            }
        }
        Ok(event.data.pop().map(|_| event))
    }
}

impl<R: Read> Iterator for SseReader<R> {
    type Item = Result<SseEvent>;

    fn next(&mut self) -> Option<Result<SseEvent>> {
        self.read_event().transpose()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_split_anywhere_gives_the_same_events() {
        let stream = "\u{feff}data:é\r\n\r\n: ping\n\nevent: lost\n\n\
                      id: 1\revent: e\rdata:  a\r\ndata\ndata: 終\r\rdata: last";
        let expected = [("", "é"), ("e", " a\n\n終"), ("", "last")]
            .map(|(name, data)| SseEvent { name: name.into(), data: data.into() });
        for split_index in 0..stream.len() {
            let (first, second) = stream.as_bytes().split_at(split_index);
            let events: Result<Vec<_>> = SseReader::new(first.chain(second)).collect();
            assert_eq!(events.unwrap(), expected, "{split_index}");
        }
    }

    #[test]
    fn an_unterminated_line_is_rejected() {
        let error = SseReader::new(std::io::repeat(b'x')).next().unwrap().unwrap_err();
        assert!(error.message().contains("64 MiB"));
    }
}
