//! `turns.jsonl`, which has one line per turn, and the history that is derived from it.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde_json::{Value, json};

use super::{files, secrets};
use crate::base::error::{Context, Error, Result};
use crate::base::json::{self, Object};
use crate::base::serialized_json::SerializedJson;
use crate::base::{redact, text};
use crate::definition::spec::RESERVED_KEYS;

const MAX_ERROR_MESSAGE_BYTES: usize = 16 << 10;
const READ_BUFFER_BYTES: usize = 64 << 10;

/// Returns `output.result` if it is a string, else `output` without reserved keys as compact JSON.
pub fn format_answer(output: &Object) -> String {
    if let Some(Value::String(result)) = output.get("result") {
        return result.clone();
    }
    let mut json = SerializedJson::new_object();
    for (key, value) in output.iter().filter(|(key, _)| !RESERVED_KEYS.contains(&key.as_str())) {
        json.add_field(key, value);
    }
    json.close_object().to_text()
}

/// Returns the user and assistant messages that a successful turn adds to the history.
pub fn build_history_messages(input_json: String, output: &Object) -> [Value; 2] {
    let build_message = |role: &str, content: String| {
        Value::from_iter([("role", role.to_owned()), ("content", content)])
    };
    [build_message("user", input_json), build_message("assistant", format_answer(output))]
}

/// Returns the history messages of a stored turn, or `None` if it failed.
pub fn get_turn_messages(turn: &Object) -> Option<[Value; 2]> {
    let output = get_output(turn)?;
    Some(build_history_messages(serde_json::to_string(turn.get("input")?).ok()?, output))
}

fn get_output(turn: &Object) -> Option<&Object> {
    turn.get("output")?.as_object()
}

/// Returns whether `turn` is the successful end of the run that `checkpoint` belongs to.
pub fn completes_run(turn: &Object, checkpoint: &Object) -> bool {
    let run_id = turn.get("runId");
    get_output(turn).is_some() && run_id.is_some() && run_id == checkpoint.get("runId")
}

pub fn format_turn_line(
    run_id: &str,
    flow_name: &str,
    input: &SerializedJson,
    result: Result<SerializedJson, &Error>,
) -> Result<String> {
    let mut turn = SerializedJson::new_object();
    turn.add_field("runId", &run_id.into());
    turn.add_field("at", &files::format_current_time().into());
    turn.add_field("flow", &flow_name.into());
    turn.add_serialized_field("input", input);
    match result {
        Ok(output) => turn.add_serialized_field("output", &output),
        Err(error) => {
            let message = redact::mask_secrets(error.message());
            let message = text::truncate(&message, MAX_ERROR_MESSAGE_BYTES);
            turn.add_field("error", &json!({"name": error.name(), "message": message}));
        }
    }
    Ok(secrets::mask_turn(&turn.close_object())? + "\n")
}

fn parse_turn(line: &[u8]) -> Result<Object> {
    let turn = files::parse_object(line)?;
    match turn.get("input") {
        Some(Value::Object(_)) => Ok(turn),
        _ => Err(json::field_type_error("input", "an object")),
    }
}

/// Calls `visit` with each turn, oldest first. Fails at a complete line that is not a turn.
pub fn read_turns(path: &Path, visit: &mut dyn FnMut(Object)) -> Result<()> {
    let format_context = || files::format_read_error(path);
    let Some(file) = files::ignore_not_found(File::open(path)).context(format_context)? else {
        return Ok(());
    };
    let mut lines = BufReader::with_capacity(READ_BUFFER_BYTES, file);
    let (mut line, mut line_number) = (Vec::new(), 0);
    loop {
        line.clear();
        line_number += 1;
        lines.read_until(b'\n', &mut line).context(format_context)?;
        let is_terminated = line.ends_with(b"\n");
        let text = line.trim_ascii_end();
        match (!text.is_empty()).then(|| parse_turn(text)) {
            Some(Ok(turn)) => visit(turn),
            Some(Err(error)) if is_terminated => {
                let error = error.with_context(format_args!(
                    "{}, line {line_number}, is not a turn",
                    path.display()
                ));
                return Err(error.with_hint("repair or delete that line"));
            }
            // A blank line, or an incomplete last line.
            _ => {}
        }
        if !is_terminated {
            return Ok(());
        }
    }
}

/// Appends `line` after the last complete turn and syncs it. A failure leaves no partial line.
pub fn append_line(path: &Path, mut line: String) -> io::Result<()> {
    let mut file = files::private_file_options().append(true).open(path)?;
    let mut length = file.metadata()?.len();
    let tail = read_unterminated_line(&file, length)?;
    if parse_turn(&tail).is_ok() {
        line.insert(0, '\n');
    } else if !tail.is_empty() {
        length -= tail.len() as u64;
        file.set_len(length)?;
    }
    let result = file.write_all(line.as_bytes()).and_then(|()| file.sync_data());
    match result {
        Ok(()) if length == 0 => files::sync_parent(path),
        Ok(()) => {}
        Err(_) => drop(file.set_len(length)),
    }
    result
}

/// Returns the bytes after the last newline, reading from the end in windows that double in size.
fn read_unterminated_line(file: &File, length: u64) -> io::Result<Vec<u8>> {
    let mut window_size = 1;
    loop {
        let start = length.saturating_sub(window_size);
        let mut bytes = vec![0; (length - start) as usize];
        file.read_exact_at(&mut bytes, start)?;
        match bytes.iter().rposition(|byte| *byte == b'\n') {
            Some(newline) => return Ok(bytes.split_off(newline + 1)),
            None if start == 0 => return Ok(bytes),
            None => window_size *= 2,
        }
    }
}
