//! OpenTelemetry spans for a run, named by the GenAI semantic conventions.

mod exporter;

use std::sync::Mutex;
use std::thread::{self, ThreadId};
use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};

pub use exporter::TraceExporter;

use crate::base::error::Error;
use crate::base::event::{Event, NodeEvent, NodeRef, Operation};
use crate::base::redact;
use crate::lock;
use crate::sys::random;

const SPAN_KIND_INTERNAL: u8 = 1;
const SPAN_KIND_CLIENT: u8 = 3;
const STATUS_CODE_ERROR: u8 = 2;

/// Turns the events of one run into spans.
pub struct RunTracer<'a> {
    exporter: &'a TraceExporter,
    trace_id: u128,
    session_id: Option<String>,
    root: Span,
    /// In the order in which they started. Those of one thread are nested.
    open_spans: Mutex<Vec<OpenSpan>>,
}

struct Span {
    id: u64,
    parent_id: Option<u64>,
    operation: Operation,
    /// The name of the flow, agent, model or tool.
    subject: String,
    started_at: SystemTime,
}

struct OpenSpan {
    span: Span,
    thread_id: ThreadId,
    node_path: Vec<Value>,
    node_name: String,
}

impl Span {
    fn start(parent_id: Option<u64>, operation: Operation, subject: &str) -> Self {
        let id = random::generate_u128() as u64 | 1;
        Self { id, parent_id, operation, subject: subject.into(), started_at: SystemTime::now() }
    }
}

impl<'a> RunTracer<'a> {
    /// Starts the root span of the flow `name`, as a child of `traceparent` if that is valid.
    /// Returns `None` if `traceparent` says that the trace is not sampled.
    pub fn start(
        exporter: &'a TraceExporter,
        name: &str,
        session_id: Option<&str>,
        traceparent: Option<&str>,
    ) -> Option<Self> {
        let (trace_id, parent_id) = match traceparent.and_then(parse_traceparent) {
            Some((_, _, false)) => return None,
            Some((trace_id, parent_id, true)) => (trace_id, Some(parent_id)),
            None => (random::generate_u128(), None),
        };
        let root = Span::start(parent_id, Operation::InvokeWorkflow, name);
        let session_id = session_id.map(String::from);
        Some(Self { exporter, trace_id, session_id, root, open_spans: Mutex::default() })
    }

    pub fn record_event(&self, event: Event<'_>) {
        match event {
            Event::Node(node, NodeEvent::SpanStart(operation, subject)) => {
                self.start_span(node, operation, subject);
            }
            Event::Node(node, NodeEvent::SpanEnd(error, attributes)) => {
                let (mut open_spans, thread_id) = (lock(&self.open_spans), thread::current().id());
                let index = open_spans.iter().rposition(|open| open.thread_id == thread_id);
                let Some(open) = index.map(|index| open_spans.remove(index)) else { return };
                drop(open_spans);
                let mut attributes = (attributes.0)(self.exporter.captures_content);
                attributes["heddle.node.name"] = node.name.into();
                self.export_span(&open.span, attributes, error);
            }
            _ => {}
        }
    }

    fn start_span(&self, node: NodeRef<'_>, operation: Operation, subject: &str) {
        let (mut open_spans, thread_id) = (lock(&self.open_spans), thread::current().id());
        // A concurrent tool call runs on another thread than its agent.
        let is_agent_of_node = |open: &&OpenSpan| {
            open.span.operation == Operation::InvokeAgent
                && open.node_name == node.name
                && open.node_path == node.path
        };
        let parent = open_spans.iter().rfind(|open| open.thread_id == thread_id);
        let parent = parent.or_else(|| open_spans.iter().rfind(is_agent_of_node));
        let span =
            Span::start(Some(parent.map_or(self.root.id, |it| it.span.id)), operation, subject);
        let (node_path, node_name) = (node.path.into(), node.name.into());
        open_spans.push(OpenSpan { span, thread_id, node_path, node_name });
    }

    /// Ends the root span, with the object `attributes` and the run's `error`.
    pub fn finish(&self, attributes: Value, error: Option<&Error>) {
        self.export_span(&self.root, attributes, error);
    }

    fn export_span(&self, span: &Span, mut attributes: Value, error: Option<&Error>) {
        let (operation, subject_key) = match span.operation {
            Operation::InvokeWorkflow => ("invoke_workflow", "gen_ai.agent.name"),
            Operation::InvokeAgent => ("invoke_agent", "gen_ai.agent.name"),
            Operation::Chat => ("chat", "gen_ai.request.model"),
            Operation::ExecuteTool => ("execute_tool", "gen_ai.tool.name"),
        };
        attributes["gen_ai.operation.name"] = operation.into();
        attributes[subject_key] = span.subject.as_str().into();
        attributes["gen_ai.conversation.id"] = self.session_id.as_deref().into();
        attributes["error.type"] = error.map(Error::name).into();
        let format_time = |time: SystemTime| {
            time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos().to_string()
        };
        let mut record = json!({
            "traceId": format!("{:032x}", self.trace_id),
            "spanId": format!("{:016x}", span.id),
            "name": format!("{operation} {}", span.subject),
            "kind": if span.operation == Operation::Chat { SPAN_KIND_CLIENT } else { SPAN_KIND_INTERNAL },
            "startTimeUnixNano": format_time(span.started_at),
            "endTimeUnixNano": format_time(SystemTime::now().max(span.started_at)),
        });
        if let Some(parent_id) = span.parent_id {
            record["parentSpanId"] = format!("{parent_id:016x}").into();
        }
        if let Some(error) = error {
            // A message can quote a prompt, a reply or a tool's output.
            let message =
                if self.exporter.captures_content { error.message() } else { error.name() };
            let message = redact::mask_secrets(message);
            record["status"] = json!({"code": STATUS_CODE_ERROR, "message": message});
        }
        redact::mask_json(&mut attributes);
        record["attributes"] = encode_attributes(&attributes);
        self.exporter.enqueue_span(&record.to_string());
    }
}

/// Returns the members of the object `attributes` as OTLP key-value pairs, except for null ones.
fn encode_attributes(attributes: &Value) -> Value {
    let members =
        attributes.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    members.map(|(key, value)| json!({"key": key, "value": encode_value(value)})).collect()
}

/// Returns `value` as an OTLP `AnyValue`. Structured content becomes JSON text.
fn encode_value(value: &Value) -> Value {
    match value {
        Value::String(text) => json!({"stringValue": text}),
        Value::Number(number) if number.is_i64() => json!({"intValue": number.to_string()}),
        Value::Array(items) if items.iter().all(Value::is_string) => {
            json!({"arrayValue": {"values": items.iter().map(encode_value).collect::<Value>()}})
        }
        _ => json!({"stringValue": value.to_string()}),
    }
}

/// Returns the trace id, the parent's span id and the sampled flag of a W3C `traceparent`, or
/// `None` if it is invalid.
fn parse_traceparent(traceparent: &str) -> Option<(u128, u64, bool)> {
    let mut fields = traceparent.trim().split('-');
    let mut parse_field = |length| {
        let is_hex =
            |field: &&str| field.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        let field = fields.next().filter(|field| field.len() == length).filter(is_hex)?;
        u128::from_str_radix(field, 16).ok()
    };
    let [version, trace_id, parent_id, flags] =
        [parse_field(2)?, parse_field(32)?, parse_field(16)?, parse_field(2)?];
    // A later version may append fields.
    let is_version_valid = version != 0xff && (version != 0 || fields.next().is_none());
    (is_version_valid && trace_id != 0 && parent_id != 0).then_some((
        trace_id,
        parent_id as u64,
        flags & 1 == 1,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_traceparent_is_validated() {
        let (trace, parent) = (format!("{:032x}", 10), format!("{:016x}", 11));
        let parse = |text: String| parse_traceparent(&text);
        assert_eq!(parse(format!("00-{trace}-{parent}-03")), Some((10, 11, true)));
        assert_eq!(parse(format!("01-{trace}-{parent}-00-more")), Some((10, 11, false)));
        for invalid in [
            format!("00-{trace}-{parent}-01-more"),
            format!("ff-{trace}-{parent}-01"),
            format!("00-{:032x}-{parent}-01", 0),
            format!("00-{}-{parent}-01", trace.to_uppercase()),
            format!("00-{trace}-{parent}"),
        ] {
            assert_eq!(parse(invalid), None);
        }
    }
}
