//! MCP over a pair of pipes, with one message per line.

use std::fs::File;
use std::io::{BufRead, ErrorKind as IoErrorKind, Read, Write};
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use serde_json::Value;

use super::{Client, RpcError, RpcRequest, build_response, handle_request, supports_forms};
use crate::base::cancel::{self, CancellationToken};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::redact;
use crate::server::Server;
use crate::service::mcp::protocol;
use crate::sys::poll::PollFd;
use crate::sys::signal::{self, SignalDeferral};
use crate::{engine, lock};

/// How often signals and the end of draining are checked.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How long active calls can continue after the end of input.
const END_OF_INPUT_TIMEOUT: Duration = Duration::from_secs(1);

struct StdioConnection<'a> {
    server: &'a Server<'a>,
    output: Mutex<&'a mut (dyn Write + Send)>,
    cancel: CancellationToken,
}

/// The state of the thread that reads the input.
struct LineHandler<'s, 'e> {
    connection: &'e StdioConnection<'e>,
    scope: &'s Scope<'s, 'e>,
    /// The incomplete line. It stops growing once it exceeds the size limit.
    line: Vec<u8>,
    has_declared_elicitation: bool,
}

impl Server<'_> {
    /// Serves one MCP client until `input` ends or SIGTERM has drained the server. SIGHUP reloads
    /// the bundles. Fails after SIGINT.
    pub fn serve_stdio(&self, mut input: &File, output: &mut (dyn Write + Send)) -> Result<()> {
        let _deferral = SignalDeferral::acquire();
        signal::divert_signal(signal::TERM);
        signal::divert_signal(signal::HUP);
        let cancel = CancellationToken::default().create_child();
        let connection = &StdioConnection { server: self, output: Mutex::new(output), cancel };
        let cancel = &connection.cancel;
        thread::scope(|scope| {
            let mut handler = LineHandler {
                connection,
                scope,
                line: Vec::new(),
                has_declared_elicitation: false,
            };
            let (mut chunk, mut is_input_open) = (vec![0; 64 << 10], true);
            let mut stop_timer: Option<(Instant, Option<Duration>)> = None;
            while stop_timer.is_none_or(|(started_at, timeout)| {
                !lock(&self.mcp.active_calls).is_empty()
                    && timeout.is_none_or(|timeout| started_at.elapsed() < timeout)
            }) {
                let descriptor =
                    if is_input_open { PollFd::for_reading(input) } else { PollFd::NONE };
                let Ok(is_readable) = cancel.poll_once(&mut [descriptor], Some(POLL_INTERVAL))
                else {
                    break;
                };
                match is_readable.then(|| input.read(&mut chunk).map_err(|error| error.kind())) {
                    None | Some(Err(IoErrorKind::Interrupted | IoErrorKind::WouldBlock)) => {}
                    Some(Ok(byte_count @ 1..)) => handler.push_bytes(&chunk[..byte_count]),
                    Some(_) => {
                        handler.push_bytes(b"\n");
                        is_input_open = false;
                        stop_timer = Some((Instant::now(), Some(END_OF_INPUT_TIMEOUT)));
                    }
                }
                if signal::take_diverted_signal(signal::HUP) {
                    self.reload_agents(cancel);
                }
                if signal::take_diverted_signal(signal::TERM) {
                    if stop_timer.is_some() {
                        break;
                    }
                    self.is_draining.store(true, SeqCst);
                    stop_timer = Some((Instant::now(), self.config.drain_timeout));
                }
            }
            cancel.cancel(Error::with_kind(ErrorKind::Cancelled, "the server is shutting down"));
        });
        cancel::check_interrupted()
    }
}

impl StdioConnection<'_> {
    fn send_message(&self, mut message: Value) {
        redact::mask_json(&mut message);
        let (line, mut output) = (message.to_string() + "\n", lock(&self.output));
        if output.write_all(line.as_bytes()).and_then(|()| output.flush()).is_err() {
            self.cancel.cancel(Error::with_kind(ErrorKind::Cancelled, "the client disconnected"));
        }
    }

    fn respond_to_request(
        &self,
        request: &RpcRequest,
        has_declared_elicitation: bool,
        cancel: &CancellationToken,
    ) {
        let client = Client {
            session_id: "",
            has_declared_elicitation,
            send_message: Some(&|message| self.send_message(message)),
            on_run_start: &|| {},
            traceparent: None,
            cancel,
        };
        let result = handle_request(self.server, request, &client);
        // A call that the client has cancelled gets no response.
        if cancel.check_cancelled().is_ok() || self.cancel.check_cancelled().is_err() {
            self.send_message(build_response(request.id.clone(), result));
        }
    }
}

impl LineHandler<'_, '_> {
    /// Handles each line that `bytes` completes.
    fn push_bytes(&mut self, mut bytes: &[u8]) {
        let max_bytes = self.connection.server.config.max_body_bytes;
        while let Ok(1..) = bytes.read_until(b'\n', &mut self.line) {
            let is_complete = self.line.pop_if(|byte| *byte == b'\n').is_some();
            self.line.truncate(max_bytes.saturating_add(1) as usize);
            if is_complete && let Err(error) = self.handle_line(max_bytes) {
                self.connection.send_message(build_response(Value::Null, Err(error)));
            }
        }
    }

    fn handle_line(&mut self, max_bytes: u64) -> Result<(), RpcError> {
        let (connection, line) = (self.connection, std::mem::take(&mut self.line));
        if line.len() as u64 > max_bytes {
            let message = format!("the message exceeds the limit of {max_bytes} bytes");
            return Err(RpcError::new(protocol::INVALID_REQUEST, message));
        }
        if line.trim_ascii().is_empty() {
            return Ok(());
        }
        let state = &connection.server.mcp;
        let Some(request) = state.receive_message(&line, "")? else { return Ok(()) };
        if request.method == protocol::INITIALIZE {
            self.has_declared_elicitation = supports_forms(&request.params["capabilities"]);
        }
        let can_elicit = self.has_declared_elicitation;
        if request.method != protocol::CALL_TOOL {
            connection.respond_to_request(&request, can_elicit, &connection.cancel);
            return Ok(());
        }
        // Registering before the thread starts ensures that the next line can cancel the call.
        let (id, call) =
            (request.id.clone(), state.register_call("", &request, &connection.cancel));
        let respond = Box::new(move || {
            let call = call;
            connection.respond_to_request(&request, can_elicit, &call.cancel);
        });
        if !engine::spawn_worker(self.scope, respond) {
            let error = RpcError::new(protocol::SERVER_ERROR, "cannot start a thread");
            connection.send_message(build_response(id, Err(error)));
        }
        Ok(())
    }
}
