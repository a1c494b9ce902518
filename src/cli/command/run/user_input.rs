//! Answers a run's questions from `--reply` and `--approve`, or from stdin.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use serde_json::Value;

use super::Runner;
use crate::base::cancel::CancellationToken;
use crate::base::error::Result;
use crate::base::json::{Object, single_entry};
use crate::base::text;
use crate::cli::terminal::{self, prompt};
use crate::definition::spec::ToolKind;
use crate::engine::InputRequest;
use crate::format::{document, schema};

/// Each handler starts from the first `--reply` value.
pub struct CliInputHandler<'a> {
    runner: Runner<'a>,
    next_reply_index: AtomicUsize,
    can_prompt: bool,
}

impl<'a> CliInputHandler<'a> {
    /// With `can_prompt`, questions that no flag answers are answered from stdin.
    pub fn new(runner: Runner<'a>, can_prompt: bool) -> Self {
        Self { runner, next_reply_index: AtomicUsize::new(0), can_prompt }
    }

    /// Returns the answer to `request`, or `None` if neither a flag nor stdin provides one.
    pub fn answer_request(
        &self,
        node_name: &str,
        request: &InputRequest<'_>,
        cancel: &CancellationToken,
    ) -> Result<Option<Object>> {
        /// Keeps each question adjacent to its prompt when runs are concurrent.
        static PROMPT_LOCK: Mutex<()> = Mutex::new(());
        let flags = self.runner.flags;
        let preset_answer = match request {
            InputRequest::Approval { tool, .. } => {
                flags.approved_tools.contains(tool).then(|| build_approval(true))
            }
            InputRequest::Text { .. } => {
                let reply = flags.replies.get(self.next_reply_index.fetch_add(1, Relaxed));
                reply.map(|reply| single_entry("text", (*reply).into()))
            }
            InputRequest::ClientTool { .. } => None,
        };
        if preset_answer.is_some() || !self.can_prompt {
            return Ok(preset_answer);
        }
        cancel.pause_timeouts_during(|| {
            let _guard = crate::lock(&PROMPT_LOCK);
            self.prompt_for_answer(node_name, request, cancel)
        })
    }

    /// Prints the question and reads its answer. Returns `None` at end of file.
    fn prompt_for_answer(
        &self,
        node_name: &str,
        request: &InputRequest<'_>,
        cancel: &CancellationToken,
    ) -> Result<Option<Object>> {
        let print_line = |line: &str| {
            terminal::print_notice(&format!("[{}] {line}", text::escape_controls(node_name)))
        };
        // Control characters are escaped, not stripped: the user must see the complete arguments.
        let format_call = |tool_name: &str, arguments: &Object| {
            let call = format!("{tool_name} {}", Value::from(arguments.clone()));
            text::escape_controls(&call).into_owned()
        };
        match *request {
            InputRequest::Text { question, is_displayed } => {
                if question.is_none() || !is_displayed {
                    print_line(question.unwrap_or("waits for your reply"));
                }
                Ok(prompt::prompt_line("> ", cancel)?.map(|line| single_entry("text", line.into())))
            }
            InputRequest::Approval { tool, arguments } => {
                print_line(&format!("wants to run {}", format_call(tool, arguments)));
                let is_yes = |line: String| matches!(&*line.trim().to_lowercase(), "y" | "yes");
                let line = prompt::prompt_line("Allow it? [y/N] ", cancel)?;
                Ok(line.map(is_yes).map(build_approval))
            }
            InputRequest::ClientTool { tool, arguments } => {
                print_line(&format!("needs the result of {}", format_call(tool, arguments)));
                self.prompt_for_tool_result(tool, cancel)
            }
        }
    }

    /// Reads the result of a client tool: a JSON object, or the value of its only output.
    fn prompt_for_tool_result(
        &self,
        tool_name: &str,
        cancel: &CancellationToken,
    ) -> Result<Option<Object>> {
        let mut tools = self.runner.bundle.validated_plan().dependencies.tools.iter();
        let tool =
            tools.find(|tool| tool.name == tool_name && matches!(tool.kind, ToolKind::Client));
        let outputs = tool.map_or(&[][..], |tool| &tool.outputs);
        while let Some(line) = prompt::prompt_line("> ", cancel)? {
            let value = match (document::parse_user_json("the result", line.as_bytes()), outputs) {
                (Ok(Value::Object(result)), _) => return Ok(Some(result)),
                (_, []) => return Ok(Some(single_entry("result", line.into()))),
                (_, [output]) if schema::accepts_type_of(&output.schema, &"".into()) => {
                    Some(line.into())
                }
                (Ok(value), [output]) => schema::conform_value(&output.schema, value).ok(),
                _ => None,
            };
            if let Some(value) = value {
                return Ok(Some(single_entry(&outputs[0].title, value)));
            }
            let titles = text::format_quoted_list(outputs.iter().map(|output| &output.title));
            terminal::print_notice(&format!("Type a JSON object with {titles}."));
        }
        Ok(None)
    }
}

pub fn build_approval(is_approved: bool) -> Object {
    single_entry("approved", is_approved.into())
}
