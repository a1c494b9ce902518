//! One `tools/call`, with the rounds of user input that the server asks for.

use std::cell::RefCell;
use std::time::Duration;

use serde_json::{Value, json};

use super::client::Client;
use super::connection::{self, Connection};
use super::content;
use super::elicitation::{AskUser, FormFiller, FormOutcome};
use super::protocol::{self, CALL_TOOL, ELICIT};
use super::session::Revision;
use super::{CallContext, toolbox};
use crate::base::cancel::CancellationToken;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::json::Object;
use crate::base::setting::Setting;
use crate::service::http_tool::Reply;

/// How many times one call may return `input_required`, as in the official SDKs.
const MAX_INPUT_ROUNDS: usize = 10;
/// The delay before a call is repeated for a server that asked for nothing but that.
const POLL_DELAY: Duration = Duration::from_millis(250);

pub struct ToolCall<'a> {
    pub name: &'a str,
    pub arguments: &'a Object,
    pub ask_user: AskUser<'a>,
    /// Whether a question that no user answers may suspend the run.
    pub can_suspend: bool,
    /// The `state` of the suspension that this call resumes, and the user's reply.
    pub resume: Option<(&'a Value, &'a str)>,
}

pub enum ToolCallOutcome {
    Completed(Reply),
    Suspended { question: String, state: Value },
}

struct CallState<'a> {
    client: &'a Client,
    call: &'a ToolCall<'a>,
    context: &'a CallContext<'a>,
    filler: RefCell<FormFiller<'a>>,
    unanswered_question: RefCell<Option<String>>,
}

/// Calls the tool. Fails if the call does, or if the tool reports an error.
pub fn call_tool(
    client: &Client,
    call: &ToolCall<'_>,
    context: &CallContext<'_>,
) -> Result<ToolCallOutcome> {
    let server_name = &client.transport.name;
    let mut filler =
        FormFiller { server_name, ask_user: call.ask_user, replies: Vec::new(), next_index: 0 };
    // The last `input_required` result, and the index of the first reply to it.
    let (mut input_required, mut round_start) = (Value::Null, 0);
    if let Some((saved, reply)) = call.resume {
        filler.replies = saved["replies"].as_array().cloned().unwrap_or_default();
        filler.replies.push(json!([saved["question"], reply]));
        filler.next_index = saved["roundStart"].as_u64().unwrap_or_default() as usize;
        input_required = saved["inputRequired"].clone();
    }
    let unanswered_question = RefCell::default();
    let state = CallState { client, call, context, filler: filler.into(), unanswered_question };
    let mut run_rounds = || {
        for round in 0..=MAX_INPUT_ROUNDS {
            round_start = state.filler.borrow().next_index;
            let response = state.send_call(&state.build_params(&input_required)?)?;
            // The state of a suspended call may have expired, or died with a stdio server.
            if round == 0
                && input_required["requestState"].is_string()
                && connection::get_error_code(&response) == Some(protocol::INVALID_PARAMS)
            {
                (input_required, state.filler.borrow_mut().next_index) = (Value::Null, 0);
                continue;
            }
            let result = connection::into_result(response)?;
            match result["resultType"].as_str() {
                None | Some("complete") => return content::parse_tool_result(result),
                Some("input_required") => input_required = result,
                Some(other) => return Err(Error::new(format!("unsupported resultType {other:?}"))),
            }
        }
        Err(Error::new(format!("it required input more than {MAX_INPUT_ROUNDS} times")))
    };
    let output = run_rounds();
    let Some(question) = state.unanswered_question.take() else {
        return output.map(ToolCallOutcome::Completed);
    };
    let state = json!({
        "inputRequired": input_required,
        "replies": state.filler.borrow().replies,
        "roundStart": round_start,
        "question": question,
    });
    Ok(ToolCallOutcome::Suspended { question, state })
}

impl CallState<'_> {
    /// Returns the params of the call that follows the result `input_required`, which may be null.
    fn build_params(&self, input_required: &Value) -> Result<Value> {
        let mut params = json!({"name": self.call.name, "arguments": self.call.arguments});
        for (key, request) in input_required["inputRequests"].as_object().into_iter().flatten() {
            if request["method"] != ELICIT {
                return Err(Error::new(format!(
                    "its request {} is not supported",
                    request["method"]
                )));
            }
            params["inputResponses"][key] = self.answer_elicitation(
                &request["params"],
                self.call.can_suspend,
                self.context.cancel,
            )?;
        }
        if let Some(request_state) = input_required.get("requestState").filter(|it| !it.is_null()) {
            params["requestState"] = request_state.clone();
            if params.get("inputResponses").is_none() {
                self.context.cancel.sleep(POLL_DELAY)?;
            }
        }
        Ok(params)
    }

    /// Returns the result of an elicitation. If the run is to be suspended, it records the question
    /// and fails.
    fn answer_elicitation(
        &self,
        params: &Value,
        can_suspend: bool,
        cancel: &CancellationToken,
    ) -> Result<Value> {
        let outcome = self.filler.borrow_mut().fill_form(params, can_suspend, cancel)?;
        match outcome {
            FormOutcome::Completed(result) => Ok(result),
            FormOutcome::Unanswered(question) if can_suspend => {
                self.unanswered_question.replace(Some(question));
                Err(Error::with_kind(ErrorKind::Unanswered, "the call is suspended"))
            }
            FormOutcome::Unanswered(question) => {
                self.context.emit_warning(&format!(
                    "cancelled a question that no user answered (pass {} TEXT): {}",
                    Setting::Reply,
                    question.replace('\n', " ")
                ));
                Ok(json!({"action": "cancel"}))
            }
        }
    }

    /// Sends one `tools/call` and returns the response.
    fn send_call(&self, params: &Value) -> Result<Object> {
        let Self { client, call, context, .. } = self;
        // In a handshake revision the question ends with its call, so resuming repeats the call.
        let elicit = |params: &Value, cancel: &CancellationToken| {
            let context = CallContext { cancel, ..**context };
            let is_repeatable = || {
                toolbox::find_tool(client, call.name, false, &context)
                    .is_some_and(|it| it.is_idempotent)
            };
            let result =
                self.answer_elicitation(params, call.can_suspend && is_repeatable(), cancel);
            result.map(protocol::build_result_fields)
        };
        let session = client.get_session(context)?;
        let needs_headers = session.revision != Revision::Handshake
            && matches!(session.connection, Connection::Http(_));
        let send = |should_refresh| {
            let tool = needs_headers
                .then(|| toolbox::find_tool(client, call.name, should_refresh, context));
            let parameters = tool.iter().flatten().flat_map(|tool| &tool.parameter_headers);
            let headers: Vec<_> =
                parameters.filter_map(|it| it.format_header(call.arguments)).collect();
            client.send_request(CALL_TOOL, params, &headers, Some(&elicit), context)
        };
        let mut response = send(false)?;
        // The server has rejected the call unprocessed, so the tool's schema may have changed.
        if needs_headers && connection::get_error_code(&response) == Some(protocol::HEADER_MISMATCH)
        {
            response = send(true)?;
        }
        client.restarts.reset();
        Ok(response)
    }
}
