//! A scripted HTTP server on loopback: a model, or any other endpoint.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::{Value, json};

/// A request that the server received.
#[derive(Clone, Debug)]
pub struct RecordedRequest {
    pub method: String,
    /// Includes the query.
    pub path: String,
    /// Names in lower case.
    pub headers: Vec<(String, String)>,
    pub body: String,
    /// The index of the connection that carried the request.
    pub connection: usize,
}

impl RecordedRequest {
    pub fn get_header(&self, name: &str) -> Option<&str> {
        self.headers
            .iter()
            .find(|(header_name, _)| header_name == name)
            .map(|(_, value)| value.as_str())
    }

    /// Parses the body as JSON, or returns null if it is not JSON.
    pub fn parse_body(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_default()
    }
}

/// The server's response to a request.
pub enum Reply {
    /// An assistant's message, streamed or buffered as the request asks.
    Message(Value),
    /// Writes a complete response, and keeps the connection open.
    KeepAlive(Vec<u8>),
    /// Writes these bytes, and closes the connection.
    Raw(Vec<u8>),
    /// Writes these bytes, and waits until the client closes the connection.
    Stall(Vec<u8>),
}

impl Reply {
    pub fn text(text: &str) -> Self {
        Reply::Message(json!({"content": text}))
    }

    /// Tool calls with the ids `call_0`, `call_1` and so on. String arguments are sent unparsed.
    pub fn calls(calls: &[(&str, Value)]) -> Self {
        let calls = calls.iter().enumerate().map(|(index, (name, arguments))| {
            let arguments = arguments.as_str().map_or(arguments.to_string(), String::from);
            json!({"index": index, "id": format!("call_{index}"), "type": "function",
                   "function": {"name": name, "arguments": arguments}})
        });
        Reply::Message(json!({"content": null, "tool_calls": calls.collect::<Value>()}))
    }

    pub fn http(status: u16, headers: &[(&str, &str)], body: impl AsRef<[u8]>) -> Self {
        let body = body.as_ref();
        let headers: String = headers.iter().map(|(k, v)| format!("{k}: {v}\r\n")).collect();
        let head =
            format!("HTTP/1.1 {status} X\r\n{headers}Content-Length: {}\r\n\r\n", body.len());
        Reply::KeepAlive([head.as_bytes(), body].concat())
    }

    pub fn json(body: Value) -> Self {
        Self::http(200, &[("Content-Type", "application/json")], body.to_string())
    }

    /// A model server's error response, with `Retry-After: 0`.
    pub fn error(status: u16, message: &str) -> Self {
        let body = json!({"error": {"message": message}});
        Self::http(status, &[("Retry-After", "0")], body.to_string())
    }

    /// An event stream with these `data` values.
    pub fn events(events: impl IntoIterator<Item = String>) -> Self {
        let body: String = events.into_iter().map(|data| format!("data: {data}\n\n")).collect();
        Self::http(200, &[("Content-Type", "text/event-stream")], body)
    }
}

/// Returns the `data` of one event of a streamed reply.
pub fn format_delta(delta: Value, finish_reason: Option<&str>) -> String {
    json!({"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}).to_string()
}

pub struct MockServer {
    /// `http://127.0.0.1:PORT`
    pub url: String,
    recorded: Arc<Mutex<Vec<RecordedRequest>>>,
}

impl MockServer {
    /// Starts a server that sends `replies` in order, and then status 400.
    pub fn with_replies(replies: impl IntoIterator<Item = Reply>) -> Self {
        let replies = Mutex::new(VecDeque::from_iter(replies));
        Self::with_handler(move |_| {
            let next = replies.lock().unwrap().pop_front();
            next.unwrap_or_else(|| Reply::error(400, "the script has ended"))
        })
    }

    /// Starts a server that calls `handler` for each request, on a thread per connection.
    pub fn with_handler(
        handler: impl Fn(&RecordedRequest) -> Reply + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let (recorded, handler) = (Arc::new(Mutex::new(Vec::new())), Arc::new(handler));
        let server = Self { url, recorded: recorded.clone() };
        thread::spawn(move || {
            for (connection, stream) in listener.incoming().flatten().enumerate() {
                let (recorded, handler) = (recorded.clone(), handler.clone());
                thread::spawn(move || {
                    while let Some(request) = read_request(&stream, connection) {
                        recorded.lock().unwrap().push(request.clone());
                        if write_reply(&stream, handler(&request), &request).is_none() {
                            break;
                        }
                    }
                });
            }
        });
        server
    }

    /// Returns the URL for a model's `url` field.
    pub fn get_base_url(&self) -> String {
        format!("{}/v1", self.url)
    }

    /// Returns an `llm_config` for this server, with no key.
    pub fn build_llm_config(&self) -> Value {
        json!({"component_type": "OpenAiCompatibleConfig", "name": "scripted",
               "model_id": "test-model", "url": self.get_base_url()})
    }

    pub fn get_requests(&self) -> Vec<RecordedRequest> {
        self.recorded.lock().unwrap().clone()
    }

    /// Returns the `Authorization` header of each request so far, or an empty string.
    pub fn list_authorizations(&self) -> Vec<String> {
        let requests = self.get_requests();
        requests
            .iter()
            .map(|it| it.get_header("authorization").unwrap_or_default().into())
            .collect()
    }

    /// Returns the JSON body of each request so far.
    pub fn get_request_bodies(&self) -> Vec<Value> {
        self.get_requests().iter().map(RecordedRequest::parse_body).collect()
    }
}

fn read_request(stream: &TcpStream, connection: usize) -> Option<RecordedRequest> {
    let mut reader = BufReader::new(stream);
    let mut lines = reader.by_ref().lines().map_while(Result::ok).take_while(|l| !l.is_empty());
    let request_line = lines.next()?;
    let mut words = request_line.split(' ').map(String::from);
    let header = |line: String| {
        line.split_once(':').map(|(name, value)| (name.to_lowercase(), value.trim().to_string()))
    };
    let (method, path, headers) =
        (words.next()?, words.next()?, lines.filter_map(header).collect());
    let mut recorded = RecordedRequest { method, path, headers, body: String::new(), connection };
    let length = recorded.get_header("content-length").map_or(0, |length| length.parse().unwrap());
    reader.take(length).read_to_string(&mut recorded.body).ok()?;
    Some(recorded)
}

/// Writes `reply`, and returns `None` if the connection is then finished.
fn write_reply(mut stream: &TcpStream, reply: Reply, request: &RecordedRequest) -> Option<()> {
    match reply {
        Reply::Message(message) => {
            write_reply(stream, build_completion(message, &request.parse_body()), request)
        }
        Reply::KeepAlive(bytes) => stream.write_all(&bytes).ok(),
        Reply::Raw(bytes) => stream.write_all(&bytes).ok().and(None),
        Reply::Stall(bytes) => stream.write_all(&bytes).and(stream.read(&mut [0])).ok().and(None),
    }
}

fn build_completion(mut message: Value, request: &Value) -> Reply {
    let finish_reason = if message["tool_calls"].is_null() { "stop" } else { "tool_calls" };
    let usage = json!({"total_tokens": 7});
    if request["stream"] != true {
        let choice = json!({"index": 0, "message": message, "finish_reason": finish_reason});
        return Reply::json(json!({"choices": [choice], "usage": usage}));
    }
    let content = message["content"].take();
    let words = content.as_str().unwrap_or_default().split_inclusive(' ');
    let mut events: Vec<_> =
        words.map(|word| format_delta(json!({"content": word}), None)).collect();
    events.push(format_delta(message, Some(finish_reason)));
    if request["stream_options"]["include_usage"] == true {
        events.push(json!({"choices": [], "usage": usage}).to_string());
    }
    Reply::events(events.into_iter().chain(["[DONE]".into()]))
}
