//! The events that a run emits, and their JSON form.

use std::borrow::Cow;

use serde_json::{Value, json};

use crate::base::error::Error;
use crate::base::json::Object;
use crate::base::redact;

/// Receives each event on the thread that emits it. Events borrow, so an ignored one costs nothing.
pub type EventSink<'a> = &'a (dyn Fn(Event<'_>) + Sync);

/// Identifies the node that emits an event.
#[derive(Clone, Copy, Debug)]
pub struct NodeRef<'a> {
    /// The enclosing nodes' names, each map or parallel node followed by an index.
    pub path: &'a [Value],
    pub name: &'a str,
    pub type_name: &'a str,
}

#[derive(Clone, Copy, Debug)]
pub enum Event<'a> {
    FlowStart,
    FlowComplete(&'a Object),
    /// The run is suspended. The keys are `session`, `by`, `seam`, `ask`, `node` and `resume`.
    Suspended(&'a Object),
    Node(NodeRef<'a>, NodeEvent<'a>),
    /// A warning that belongs to no node.
    Warning(&'a str),
    /// The tokens that a run has used, estimated where necessary. Emitted when the run ends.
    TokenUsage {
        input_tokens: u64,
        output_tokens: u64,
    },
    /// An informational line that belongs to no node.
    Notice(&'a str),
    /// The state of a long transfer. It has ended once `completed_bytes` equals `total_bytes`.
    Progress {
        label: &'a str,
        completed_bytes: u64,
        total_bytes: Option<u64>,
    },
}

#[derive(Clone, Copy, Debug)]
pub enum NodeEvent<'a> {
    Start {
        attempt: u64,
        state: &'a Object,
    },
    Complete {
        attempt: u64,
        output: &'a Object,
    },
    Error {
        attempt: u64,
        error: &'a Error,
    },
    Delta(&'a str),
    /// A model call has completed. This event goes only to the log.
    ModelCall {
        model: &'a str,
        duration_ms: u64,
        usage: &'a Value,
    },
    ToolCall {
        tool: &'a str,
        id: &'a str,
        arguments: &'a Object,
        started_at: u64,
    },
    /// A ToolNode or a plugin's node calls the named tool. This has no frame.
    DirectToolCall(&'a str),
    ToolResult {
        tool: &'a str,
        id: &'a str,
        duration_ms: u64,
        result: Result<&'a Value, &'a Error>,
    },
    Warning(&'a str),
    /// The message of an OutputMessageNode or InputMessageNode to the user.
    Message(&'a str),
    /// An operation on the named agent, model or tool starts. It has no JSON form.
    SpanStart(Operation, &'a str),
    /// The operation that this thread started last ends, with an error if it failed.
    SpanEnd(Option<&'a Error>, SpanAttributes<'a>),
    /// A progress line that has no JSON form, such as the command line of an MCP server.
    Notice(&'a str),
    /// A plugin's event. Here and in `Log`, `NodeRef::type_name` is the plugin's component type.
    Custom {
        name: &'a str,
        data: Option<&'a Value>,
    },
    Log {
        level: &'a str,
        message: &'a str,
    },
}

/// What a trace span measures.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    InvokeWorkflow,
    InvokeAgent,
    Chat,
    ExecuteTool,
}

/// Builds a span's attributes as an object, with prompts and results only if passed `true`.
#[derive(Clone, Copy)]
pub struct SpanAttributes<'a>(pub &'a dyn Fn(bool) -> Value);

impl std::fmt::Debug for SpanAttributes<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("SpanAttributes")
    }
}

/// Returns `error` in the JSON form of events, sessions and middleware, with secrets masked.
pub fn error_to_json(error: &Error) -> Value {
    json!({"name": error.name(), "message": redact::mask_secrets(&error.to_string())})
}

/// Appends `text` to `json` as a JSON string.
pub fn push_json_string(json: &mut String, text: &str) {
    if text.bytes().any(|byte| byte < 0x20 || byte == b'"' || byte == b'\\') {
        json.push_str(&Value::from(text).to_string());
    } else {
        json.extend(["\"", text, "\""]);
    }
}

impl Event<'_> {
    /// Returns whether this event belongs in a client's stream of frames, and not only in the log.
    pub fn is_frame(&self) -> bool {
        !matches!(self, Event::Node(_, NodeEvent::ModelCall { .. }))
    }

    /// Like [`Self::to_json`], with `data` serialized. Deltas, the most frequent events, are
    /// serialized without building a `Value`.
    pub fn to_json_text(&self) -> Option<(Cow<'static, str>, String)> {
        let Event::Node(node, NodeEvent::Delta(delta)) = self else {
            return self.to_json().map(|(kind, data)| (kind.into(), data.to_string()));
        };
        let mut data = String::with_capacity(64 + node.name.len() + delta.len());
        data += r#"{"type":"token_delta","nodeName":"#;
        push_json_string(&mut data, node.name);
        if !node.path.is_empty() {
            data.extend([r#","path":"#, &Value::from(node.path).to_string()]);
        }
        data += r#","delta":"#;
        push_json_string(&mut data, delta);
        Some(("token_delta".into(), data + "}"))
    }

    /// Returns the event's type and its `data`, or `None` if it has no JSON form.
    pub fn to_json(&self) -> Option<(String, Value)> {
        let (kind, fields) = match *self {
            Event::FlowStart => ("flow_start".into(), json!({})),
            Event::FlowComplete(state) => ("flow_complete".into(), json!({"state": state})),
            Event::Suspended(data) => return Some(("suspended".into(), data.clone().into())),
            Event::Node(node, event) => event.to_json(node)?,
            Event::Warning(_)
            | Event::Notice(_)
            | Event::Progress { .. }
            | Event::TokenUsage { .. } => return None,
        };
        let mut data = Object::from_iter([("type".into(), kind.as_str().into())]);
        if let Event::Node(node, _) = self {
            data.insert("nodeName".into(), node.name.into());
            if !node.path.is_empty() {
                data.insert("path".into(), node.path.into());
            }
        }
        if let Value::Object(fields) = fields {
            data.extend(fields);
        }
        Some((kind, data.into()))
    }
}

impl NodeEvent<'_> {
    fn to_json(self, node: NodeRef<'_>) -> Option<(String, Value)> {
        let build_attempt_fields = |attempt: u64, key: &str, value: Value| {
            let mut fields = json!({"nodeType": node.type_name, "attempt": attempt});
            fields[key] = value;
            fields
        };
        let (kind, fields) = match self {
            NodeEvent::Start { attempt, state } => {
                ("node_start", build_attempt_fields(attempt, "state", json!(state)))
            }
            NodeEvent::Complete { attempt, output } => {
                ("node_complete", build_attempt_fields(attempt, "state", json!(output)))
            }
            NodeEvent::Error { attempt, error } => {
                ("node_error", build_attempt_fields(attempt, "error", error_to_json(error)))
            }
            NodeEvent::Delta(delta) => ("token_delta", json!({"delta": delta})),
            NodeEvent::ModelCall { model, duration_ms, usage } => {
                ("model_call", json!({"model": model, "duration": duration_ms, "usage": usage}))
            }
            NodeEvent::ToolCall { tool, id, arguments, started_at } => (
                "tool_call",
                json!({"toolName": tool, "toolCallId": id, "toolArgs": arguments, "startedAt": started_at}),
            ),
            NodeEvent::ToolResult { tool, id, duration_ms, result } => {
                let mut fields =
                    json!({"toolName": tool, "toolCallId": id, "duration": duration_ms});
                match result {
                    Ok(value) => fields["toolResult"] = value.clone(),
                    Err(error) => fields["error"] = error_to_json(error),
                }
                ("tool_result", fields)
            }
            NodeEvent::Warning(message) => (
                "warning",
                json!({"nodeType": node.type_name, "message": redact::mask_secrets(message)}),
            ),
            NodeEvent::Message(content) => {
                ("message", json!({"role": "assistant", "content": content}))
            }
            NodeEvent::SpanStart(..)
            | NodeEvent::SpanEnd(..)
            | NodeEvent::Notice(_)
            | NodeEvent::DirectToolCall(_) => return None,
            NodeEvent::Custom { name, data } => {
                let mut fields = json!({"nodeType": node.type_name});
                if let Some(data) = data {
                    fields["data"] = data.clone();
                }
                return Some((format!("plugin:{}:{name}", node.type_name), fields));
            }
            NodeEvent::Log { level, message } => (
                "plugin_log",
                json!({"nodeType": node.type_name, "level": level, "message": message}),
            ),
        };
        Some((kind.into(), fields))
    }
}
