//! `--input-lines`: one run for each line, executed concurrently and printed in input order.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Condvar, Mutex};

use serde_json::{Value, json};

use super::Runner;
use super::user_input::CliInputHandler;
use crate::base::cancel::{self, CancellationToken};
use crate::base::error::{Context, Error, ErrorKind, Result};
use crate::base::json::Object;
use crate::base::{event, time};
use crate::cli::terminal::{self, prompt};
use crate::engine::{self, ToolCallSummary};
use crate::format::document;
use crate::lock;
use crate::runtime::run::TOOL_FAILURE_STATUS;
use crate::runtime::{RunContext, RunOutcome, RunRequest, RunStart, RunStore};
use crate::sys::poll::PollFd;
use crate::sys::signal::SignalDeferral;

const MAX_LINE_BYTES: u64 = 64 << 20;
/// The number of lines per thread that can start while the earliest one is unprinted.
const LOOKAHEAD_PER_THREAD: usize = 8;

/// Runs each line of the file `path` over `base_input`. Returns 1 if a line failed, and
/// otherwise 3 if a line had failed tool calls and no successful one.
pub fn run_batch(runner: Runner<'_>, path: &str, base_input: &Object) -> Result<u8> {
    let describe_file = || format!("--input-lines {path}");
    let file = match path {
        "-" => cancel::open_stdin()?.0,
        _ => File::open(path).context(describe_file)?,
    };
    // After a signal, the finished results must still be printed.
    let _deferral = SignalDeferral::acquire();
    let cancel = CancellationToken::default().create_child();
    let reader = BufReader::new(InputFile { file, cancel: cancel.clone() });
    let lines = Mutex::new(LineReader { reader, line_count: 0, next_index: 0, error: None });
    let can_prompt = path != "-" && prompt::is_interactive();
    let thread_count = runner.bundle.limits().max_parallel;
    let output = OrderedOutput::default();
    let [has_failed, has_tool_failure] = [false; 2].map(AtomicBool::new);
    engine::run_on_threads(thread_count, &|| {
        let read_next_line = || lock(&lines).next();
        while let Some(InputLine { index, number, bytes }) = read_next_line() {
            output.wait_for_capacity(index, thread_count.saturating_mul(LOOKAHEAD_PER_THREAD));
            let input = bytes.and_then(|bytes| parse_line(&bytes, base_input));
            let result = input.and_then(|input| run_line(runner, input, can_prompt, &cancel));
            let result = result.map(|(output, tool_calls)| {
                if let Some(notice) = tool_calls.get_failure_notice() {
                    terminal::print_warning(&format!("line {number}: {notice}"));
                    has_tool_failure.store(true, Relaxed);
                }
                Value::from(output)
            });
            let is_finished = result.is_ok() || cancel.check().is_ok();
            let value = result.unwrap_or_else(|error| {
                if is_finished {
                    terminal::print_error(&Error::new(format!("line {number}: {error}")));
                }
                has_failed.store(true, Relaxed);
                json!({"error": event::error_to_json(&error)})
            });
            let result = LineResult { json: value.to_string(), is_finished };
            if let Err(error) = output.submit_result(index, result) {
                cancel.cancel(error.with_default_kind(ErrorKind::Cancelled));
            }
        }
    });
    cancel.check()?;
    let read_error = lock(&lines).error.take();
    read_error.map_or(Ok(()), Err).context(describe_file)?;
    Ok(match (has_failed.into_inner(), has_tool_failure.into_inner()) {
        (true, _) => 1,
        (_, true) => TOOL_FAILURE_STATUS,
        _ => 0,
    })
}

/// Returns `base_input` with the fields of `line`. Fails unless `line` is one JSON object.
fn parse_line(line: &[u8], base_input: &Object) -> Result<Object> {
    let cause = match document::parse_user_json("the line", line) {
        Ok(Value::Object(fields)) => {
            let mut input = base_input.clone();
            input.extend(fields);
            return Ok(input);
        }
        Ok(value) => format!("the line is {}", document::describe_value_type(&value)),
        Err(error) => error.message().into(),
    };
    Err(Error::new(format!("{cause}; each line must be one JSON object, ending in LF or CRLF")))
}

fn run_line(
    runner: Runner<'_>,
    input: Object,
    can_prompt: bool,
    cancel: &CancellationToken,
) -> Result<(Object, ToolCallSummary)> {
    cancel.check()?;
    let (run_id, input_handler) =
        (&time::generate_uuid(), CliInputHandler::new(runner, can_prompt));
    let context = RunContext {
        options: runner.options,
        services: &runner.services.fork_workspaces(),
        store: &mut RunStore::None,
        events: &|event| runner.reporter.report_event(run_id, event),
        input_handler: &|node, request, cancel| input_handler.answer_request(node, request, cancel),
        cancel,
    };
    let request =
        RunRequest { run_id: run_id.clone(), start: RunStart::Input(input), is_last_turn: false };
    match runner.bundle.run(request, context)? {
        RunOutcome::Completed { output, save_error, tool_calls } => {
            save_error.map_or(Ok((output, tool_calls)), Err)
        }
        RunOutcome::Failed { error, .. } => Err(error),
        RunOutcome::Suspended(_) => Err(Error::new("the run was suspended")),
    }
}

/// A file whose blocked reads fail when the batch is cancelled.
struct InputFile {
    file: File,
    cancel: CancellationToken,
}

impl Read for InputFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.cancel.poll(&mut [PollFd::for_reading(&self.file)])?;
        self.file.read(buffer)
    }
}

/// Iterates over the lines that are not blank, until end of file or the first read error.
struct LineReader {
    reader: BufReader<InputFile>,
    line_count: u64,
    next_index: usize,
    error: Option<Error>,
}

struct InputLine {
    /// The position among the lines that are not blank, from 0.
    index: usize,
    /// The line number in the file, from 1.
    number: u64,
    bytes: Result<Vec<u8>>,
}

impl Iterator for LineReader {
    type Item = InputLine;

    fn next(&mut self) -> Option<InputLine> {
        if self.error.is_some() {
            return None;
        }
        self.read_line().map_err(|error| self.error = Some(error)).ok()?
    }
}

impl LineReader {
    fn read_line(&mut self) -> Result<Option<InputLine>> {
        loop {
            self.reader.get_ref().cancel.check()?;
            let mut bytes = Vec::new();
            let length = (&mut self.reader).take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes)?;
            self.line_count += 1;
            let bytes = if length == 0 {
                return Ok(None);
            } else if length as u64 == MAX_LINE_BYTES && !bytes.ends_with(b"\n") {
                self.reader.skip_until(b'\n')?;
                Err(Error::new("the line is longer than 64 MiB"))
            } else if bytes.trim_prefix("\u{feff}".as_bytes()).trim_ascii().is_empty() {
                continue;
            } else {
                Ok(bytes)
            };
            let index = self.next_index;
            self.next_index += 1;
            return Ok(Some(InputLine { index, number: self.line_count, bytes }));
        }
    }
}

struct LineResult {
    json: String,
    /// False if the cancellation of the batch interrupted the run.
    is_finished: bool,
}

/// Prints each result once all earlier results have been submitted.
#[derive(Default)]
struct OrderedOutput {
    queue: Mutex<OutputQueue>,
    queue_advanced: Condvar,
}

#[derive(Default)]
struct OutputQueue {
    /// The index of the first element of `results`.
    first_index: usize,
    results: VecDeque<Option<LineResult>>,
    /// Error lines of interrupted runs. They are printed only if a finished result follows, so
    /// the number of output lines tells where to continue.
    interrupted_lines: String,
    /// After a failed write, further output would follow a partial or missing line.
    has_write_failed: bool,
}

impl OrderedOutput {
    /// Blocks until fewer than `capacity` lines before `index` are unprinted. This bounds memory
    /// when one slow line delays the output of many fast ones.
    fn wait_for_capacity(&self, index: usize, capacity: usize) {
        let is_full = |queue: &mut OutputQueue| index - queue.first_index >= capacity;
        drop(self.queue_advanced.wait_while(lock(&self.queue), is_full));
    }

    /// Stores the `result` of line `index`, and prints what is ready. Fails if stdout does.
    fn submit_result(&self, index: usize, result: LineResult) -> Result<()> {
        let OutputQueue { first_index, results, interrupted_lines, has_write_failed } =
            &mut *lock(&self.queue);
        let offset = index - *first_index;
        results.resize_with(results.len().max(offset + 1), || None);
        results[offset] = Some(result);
        let mut ready_lines = String::new();
        while let Some(result) = results.front_mut().and_then(Option::take) {
            results.pop_front();
            *first_index += 1;
            if result.is_finished {
                ready_lines.extend([&std::mem::take(interrupted_lines), &result.json, "\n"]);
            } else {
                interrupted_lines.extend([&result.json, "\n"]);
            }
        }
        self.queue_advanced.notify_all();
        if *has_write_failed {
            return Ok(());
        }
        terminal::print_stdout(&ready_lines).inspect_err(|_| *has_write_failed = true)
    }
}
