//! Records a run's model calls as JSON lines, and replays them.

use std::collections::{BTreeMap, VecDeque};
use std::fs::{File, Permissions};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::sync::Mutex;

use serde_json::{Value, json};

use super::api::{chat_completions, group_messages};
use super::fields::as_items;
use super::{ModelRequest, ModelResponse};
use crate::base::error::{Context, Error, ErrorKind, Result};
use crate::base::event::{NodeRef, error_to_json};
use crate::base::json::field_type_error;
use crate::base::setting::Setting;
use crate::base::{redact, text};
use crate::format::archive::Sha256;
use crate::format::document;
use crate::lock;

/// Returns `request` as recordings hold it: a chat completions body, before any repair or
/// trimming, with secrets masked and a digest instead of each attachment's data.
pub(super) fn to_recorded_request(request: &ModelRequest, stream: bool) -> Value {
    let mut body = chat_completions::build_parameters(request, &request.tools, stream);
    let mut items = Vec::new();
    for group in group_messages(&request.messages) {
        let mut group = group.to_vec();
        for attachment in group.iter_mut().flat_map(|message| &mut message.attachments) {
            attachment.data =
                format!("sha256:{}", Sha256::hash_bytes(attachment.data.as_bytes())).into();
        }
        items.extend(chat_completions::encode_messages(&group));
    }
    body["messages"] = items.into();
    redact::mask_json(&mut body);
    body
}

pub struct Recorder {
    /// The context of a write error.
    error_context: String,
    state: Mutex<RecorderState>,
}

struct RecorderState {
    file: File,
    /// Whether the file's previous content has been discarded.
    is_truncated: bool,
    /// Lines of failed calls, which are written only if the run continues.
    pending_lines: String,
}

impl Recorder {
    /// Opens or creates the file at `path`. An existing recording stays until the first write.
    pub fn create(path: &Path) -> Result<Self> {
        let error_context = format!("cannot write {} {}", Setting::Record, path.display());
        let file = File::options().append(true).create(true).mode(0o600).open(path);
        let file = file.context(|| &error_context)?;
        let state = RecorderState { file, is_truncated: false, pending_lines: String::new() };
        Ok(Self { error_context, state: Mutex::new(state) })
    }

    /// Appends the line of one call of `node`. Fails if the file cannot be written.
    pub(super) fn record_call(
        &self,
        node: NodeRef<'_>,
        request: Value,
        result: &Result<ModelResponse>,
    ) -> Result<()> {
        let mut line = json!({"path": node.path, "nodeName": node.name});
        line["request"] = request;
        match result {
            Ok(response) => {
                line["response"] = response.to_json();
                redact::mask_json(&mut line["response"]);
            }
            Err(error) => line["error"] = error_to_json(error),
        }
        lock(&self.state).pending_lines.extend([&line.to_string(), "\n"]);
        if result.is_ok() { self.flush() } else { Ok(()) }
    }

    pub(super) fn flush(&self) -> Result<()> {
        // A recording with a gap is useless, so no retry or catch node may handle this error.
        let result = lock(&self.state).write_pending_lines().context(|| &self.error_context);
        result.map_err(|error| error.with_default_kind(ErrorKind::Cancelled))
    }
}

impl RecorderState {
    fn write_pending_lines(&mut self) -> std::io::Result<()> {
        if !std::mem::replace(&mut self.is_truncated, true) && self.file.metadata()?.is_file() {
            self.file.set_permissions(Permissions::from_mode(0o600))?;
            self.file.set_len(0)?;
        }
        self.file.write_all(std::mem::take(&mut self.pending_lines).as_bytes())
    }
}

pub struct Replay {
    display_name: String,
    /// The unused lines, by the key of their node.
    calls: Mutex<BTreeMap<String, VecDeque<RecordedCall>>>,
    differences: Mutex<Vec<String>>,
}

struct RecordedCall {
    line_number: usize,
    /// Null in a line that was written without one.
    request: Value,
    result: Result<ModelResponse>,
}

impl Replay {
    /// Reads the recording at `path`. Fails if it is unreadable or has a malformed line.
    pub fn open(path: &Path) -> Result<Self> {
        let file =
            File::open(path).context(|| format!("cannot read the recording {}", path.display()));
        Self::from_reader(path.display().to_string(), &mut file?)
    }

    /// Like [`Self::open`], for a recording that messages call `display_name`.
    pub fn from_reader(display_name: String, reader: &mut dyn std::io::Read) -> Result<Self> {
        let describe_failure = || format!("cannot read the recording {display_name}");
        let mut calls = BTreeMap::<_, VecDeque<_>>::new();
        let file = BufReader::new(reader);
        for (line_number, line) in (1..).zip(file.lines()) {
            let line = line.context(describe_failure)?;
            let line = line.trim_start_matches('\u{feff}').trim();
            if !line.is_empty() {
                let (key, call) = RecordedCall::parse(line_number, line).map_err(|error| {
                    error
                        .with_context(format!("{display_name}, line {line_number}"))
                        .with_hint(format!("give a file that {} wrote", Setting::Record))
                })?;
                calls.entry(key).or_default().push_back(call);
            }
        }
        Ok(Self { display_name, calls: Mutex::new(calls), differences: Mutex::default() })
    }

    /// Returns a message for each request so far that differed from its recorded one.
    pub fn list_differences(&self) -> Vec<String> {
        lock(&self.differences).clone()
    }

    /// Returns the next recorded result of `node`, and calls `warn` if `request` differs from the
    /// recorded one. Fails if `node` has no line left.
    pub(super) fn replay_call(
        &self,
        node: NodeRef<'_>,
        request: &Value,
        warn: &dyn Fn(&str),
    ) -> Result<ModelResponse> {
        let (name, key) = (&self.display_name, format_node_key(node.path, node.name));
        let Some(mut call) = lock(&self.calls).get_mut(&key).and_then(VecDeque::pop_front) else {
            let message =
                format!("the recording {name} has no line left for a model call of {key}");
            return Err(add_record_hint(Error::with_kind(ErrorKind::Unanswered, message)));
        };
        // Version 0.1 did not mask recordings.
        redact::mask_json(&mut call.request);
        if let Some(difference) = compare_requests(&call.request, request) {
            let line_number = call.line_number;
            let message = format!(
                "the request differs from line {line_number} of the recording {name}: {difference}"
            );
            warn(&message);
            lock(&self.differences).push(message);
        }
        call.result
    }

    /// Fails if a line is unused.
    pub(super) fn check_fully_consumed(&self) -> Result<()> {
        let calls = lock(&self.calls);
        let next_lines =
            calls.iter().filter_map(|(key, calls)| Some((calls.front()?.line_number, key)));
        let Some((line_number, key)) = next_lines.min() else { return Ok(()) };
        let line_count = text::format_count(calls.values().map(VecDeque::len).sum(), "line");
        Err(add_record_hint(Error::new(format!(
            "the recording {} has {line_count} left over; the first is line {line_number}, of {key}",
            self.display_name
        ))))
    }
}

impl RecordedCall {
    /// Parses `line` into its node's key and its call.
    fn parse(line_number: usize, line: &str) -> Result<(String, Self)> {
        let mut line = document::parse_stored_json(line.as_bytes())?;
        let node_name =
            line["nodeName"].as_str().ok_or_else(|| field_type_error("nodeName", "a string"))?;
        let key = format_node_key(as_items(&line["path"]), node_name);
        let result = match (&line["response"], line["error"]["message"].as_str()) {
            (Value::Null, Some(message)) => {
                let is_plugin_error = line["error"]["name"] == "PluginError";
                Err(Error::with_kind(
                    if is_plugin_error { ErrorKind::Plugin } else { ErrorKind::Model },
                    message,
                ))
            }
            (response, _) => Ok(ModelResponse::from_json(response).context(|| "response")?),
        };
        Ok((key, Self { line_number, request: line["request"].take(), result }))
    }
}

fn add_record_hint(error: Error) -> Error {
    error.with_hint(format!(
        "if the flow or its input has changed, record again with {}",
        Setting::Record
    ))
}

/// Returns a name for a node that is unique within a run.
fn format_node_key(path: &[Value], name: &str) -> String {
    if path.is_empty() { format!("{name:?}") } else { format!("{name:?} in {}", json!(path)) }
}

/// Describes the first difference in what the model reads: messages, tools or the output format.
fn compare_requests(recorded: &Value, sent: &Value) -> Option<String> {
    let member_count = recorded.as_object()?.len();
    ["messages", "tools", "response_format"].iter().find_map(|key| {
        let is_compared = recorded.get(key).is_some()
            || match *key {
                "messages" => false,
                // A line that was written by hand may have nothing but messages.
                _ if member_count == 1 => false,
                // Version 0.1 recorded a request without the schema that its server had rejected.
                _ => sent[key]["type"] != "json_schema",
            };
        find_difference(&recorded[key], &sent[key])
            .filter(|_| is_compared)
            .map(|difference| format!("{key}{difference}"))
    })
}

/// Returns the path to the first difference between two values, followed by an excerpt of each.
fn find_difference(recorded: &Value, sent: &Value) -> Option<String> {
    if recorded == sent {
        return None;
    }
    match (recorded, sent) {
        (Value::Array(first), Value::Array(second)) => {
            (0..first.len().max(second.len())).find_map(|index| {
                Some(format!("[{index}]{}", find_difference(&recorded[index], &sent[index])?))
            })
        }
        (Value::Object(first), Value::Object(second)) => {
            first.keys().chain(second.keys()).find_map(|key| {
                Some(format!(
                    ".{}{}",
                    text::escape_controls(key),
                    find_difference(&recorded[key], &sent[key])?
                ))
            })
        }
        _ => {
            let [before, after] = [recorded, sent]
                .map(|value| value.as_str().map_or_else(|| value.to_string(), String::from));
            let shared_count =
                before.chars().zip(after.chars()).take_while(|pair| pair.0 == pair.1).count();
            let skipped_count = shared_count.saturating_sub(40);
            let format_excerpt = |value: &Value, text: &str| {
                let excerpt: String = text.chars().skip(skipped_count).take(200).collect();
                let ellipsis = if skipped_count > 0 { "..." } else { "" };
                if value.is_null() {
                    "absent".into()
                } else {
                    format!("`{ellipsis}{}`", text::escape_controls(&excerpt))
                }
            };
            Some(format!(
                " was {} and is now {}",
                format_excerpt(recorded, &before),
                format_excerpt(sent, &after)
            ))
        }
    }
}
