//! The agent loop: call the model and execute its tool calls, until it answers or hands off.

use serde_json::json;

use super::dispatcher::ToolDispatcher;
use super::summarization::apply_summarizers;
use super::thread::{AgentAnswer, MessageThread, TurnOutcome};
use super::tools::{TeamTools, ToolSet};
use super::transform::{self, POST_PHASE, PRE_PHASE};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::json;
use crate::base::limit::Limit;
use crate::base::setting::Setting;
use crate::definition::plugin_manifest::Hook;
use crate::definition::spec::Agent;
use crate::engine::checkpoint::{CheckpointFrame, ExecutionResult, Interrupt, Resume};
use crate::engine::context::{NodeContext, without_reserved_keys};
use crate::engine::input_request::InputRequest;
use crate::engine::model_call::call_model;
use crate::engine::output_schema::{self, AnswerFormat, OutputSchema};
use crate::engine::{hooks, user_input};
use crate::format::document;
use crate::service::middleware::BeforeVerdict;
use crate::service::model::{Message, ModelResponse, Role};
use crate::service::workspace::Workspace;

/// Runs `agent` on the thread in `resume`, or else on `thread`, which has no system prompt yet.
pub fn run_agent(
    context: NodeContext<'_>,
    workspace: &Workspace,
    agent: &Agent,
    team_tools: Option<&TeamTools<'_>>,
    mut thread: MessageThread,
    resume: Option<Resume>,
) -> ExecutionResult<TurnOutcome> {
    let schema = OutputSchema::new(&agent.outputs);
    let (mut frame, mut resume) = Resume::pop_frame(resume);
    if let Some(resume) = &mut resume {
        thread = MessageThread::restore(&mut frame, resume)?;
    } else {
        let prompt =
            schema.append_instructions(context.fill_template(&agent.prompt, &agent.inputs)?);
        let messages = &mut thread.messages;
        messages.insert(0, Message::new(Role::System, prompt));
        if let Some(rejection) = transform::apply_transforms(context, agent, PRE_PHASE, messages)? {
            return Ok(TurnOutcome::Answered(rejection));
        }
        context.engine().models.mark_input(messages);
    }
    resume.take_if(|resume| resume.is_at_failure());
    let tools = ToolSet::new(context, agent, team_tools)?;
    let handoff_index = frame.take_index("handoff");
    let dispatcher = ToolDispatcher { context, workspace, tools, team_tools, handoff_index };
    // A post transform can reject the answer, so no part of it may be streamed.
    let has_post_transform =
        transform::list_transforms(context, agent, POST_PHASE).next().is_some();
    let stream = context.engine().stream && !has_post_transform;
    let mut turn =
        AgentTurn { context, agent, schema, stream, dispatcher, thread, summarized_count: 0 };
    turn.run_rounds(resume).map_err(|interrupt| {
        let frame = CheckpointFrame::default().with_field("handoff", turn.dispatcher.handoff_index);
        turn.thread.save(interrupt, frame)
    })
}

struct AgentTurn<'a> {
    context: NodeContext<'a>,
    agent: &'a Agent,
    schema: OutputSchema<'a>,
    stream: bool,
    dispatcher: ToolDispatcher<'a>,
    thread: MessageThread,
    /// The length of the thread when the summarizers were last applied.
    summarized_count: usize,
}

impl AgentTurn<'_> {
    fn run_rounds(&mut self, mut resume: Option<Resume>) -> ExecutionResult<TurnOutcome> {
        let is_user_reply = |resume: &mut Resume| {
            let request = InputRequest::from_suspension(&resume.suspension);
            self.thread.pending_calls.is_empty()
                && matches!(request, Some(InputRequest::Text { .. }))
        };
        if let Some(Resume { answer, .. }) = resume.take_if(is_user_reply) {
            self.thread
                .messages
                .push(Message::new(Role::User, user_input::get_reply_text(&answer)));
        }
        loop {
            if !self.thread.pending_calls.is_empty() {
                self.dispatcher.execute_pending_calls(&mut self.thread, resume.take())?;
                self.run_round_after_hook()?;
                if let Some(member_index) = self.dispatcher.handoff_index {
                    let mut thread = std::mem::take(&mut self.thread);
                    if thread.messages.first().is_some_and(|first| first.role == Role::System) {
                        thread.messages.remove(0);
                    }
                    return Ok(TurnOutcome::HandedOff(member_index, thread));
                }
            }
            let round = self.thread.round;
            let response = self
                .request_next_response()
                .map_err(|error| self.fail_after_round(round, error))?;
            let message_count = self.thread.messages.len();
            if !response.tool_calls.is_empty() {
                self.thread.push_tool_calls(response);
            } else if !self.request_user_reply(&response.content)? {
                return self.build_answer(response.content).map(TurnOutcome::Answered).map_err(
                    |error| {
                        self.thread.messages.truncate(message_count);
                        self.fail_after_round(round, error)
                    },
                );
            }
        }
    }

    /// Returns the interrupt for `error`, from which the run resumes after `round` if it can.
    fn fail_after_round(&mut self, round: u64, error: Error) -> Interrupt {
        self.thread.round = round;
        let interrupt = Interrupt::Failed(error);
        if self.context.scope.saves_failure_position {
            interrupt.save_position()
        } else {
            interrupt
        }
    }

    /// Starts a round and calls the model. Fails if the round exceeds the limit or is rejected.
    fn request_next_response(&mut self) -> Result<ModelResponse> {
        let (context, round) = (self.context, self.thread.round.saturating_add(1));
        let limit = context.engine().limits.max_tool_rounds;
        if !limit.allows(round) {
            let (name, setting) = (&self.agent.name, Setting::MaxToolRounds);
            let message = format!("the agent {name:?} gave no answer within {setting} {limit}");
            return Err(Error::new(message).with_hint("raise the limit, or set it to unlimited"));
        }
        let max_rounds = if let Limit::Max(max_rounds) = limit { Some(max_rounds) } else { None };
        let input = json::into_object(json!({"round": round, "maxRounds": max_rounds}));
        if let BeforeVerdict::Reject { by, reason } =
            hooks::run_before_hook(context, Hook::AgentRound, None, input, None)?
        {
            return Err(hooks::rejection_error(&by, &format!("round {round}"), &reason));
        }
        self.thread.round = round;
        let (summarizers, messages) = (&self.agent.summarizers, &mut self.thread.messages);
        apply_summarizers(context, summarizers, messages, self.summarized_count)?;
        self.summarized_count = messages.len();
        let (tools, format) =
            (self.dispatcher.tools.specs.clone(), self.schema.build_response_format());
        call_model(
            context,
            &self.agent.model,
            &mut self.thread.messages,
            tools,
            format,
            self.stream,
        )
    }

    fn run_round_after_hook(&self) -> Result<()> {
        if hooks::has_subscribers(self.context, Hook::AgentRound) {
            let response = self.thread.messages.iter().rfind(|it| it.role == Role::Assistant);
            let calls = response.iter().flat_map(|message| &message.tool_calls);
            let names: Vec<_> = calls.map(|call| &call.name).collect();
            let value = json!({"round": self.thread.round, "toolCalls": names});
            hooks::run_after_hook(self.context, Hook::AgentRound, None, Ok(&value), (1, 1))?;
        }
        Ok(())
    }

    /// Treats `text` as a question for the user if a JSON object was expected and it is not JSON.
    /// Returns whether a reply was appended to the thread.
    fn request_user_reply(&mut self, text: &str) -> ExecutionResult<bool> {
        if self.schema.format != AnswerFormat::JsonObject
            || !self.agent.human_in_the_loop
            || output_schema::parse_json_answer(text).is_some()
        {
            return Ok(false);
        }
        let request = InputRequest::Text { question: Some(text), is_displayed: false };
        let answer = match user_input::request_input(self.context, request) {
            Err(Interrupt::Failed(error)) if error.kind() == ErrorKind::Unanswered => {
                return Ok(false);
            }
            answer => answer,
        };
        // The question precedes `?`, so that a suspended thread includes it.
        self.thread.messages.push(Message::new(Role::Assistant, text));
        self.thread.messages.push(Message::new(Role::User, user_input::get_reply_text(&answer?)));
        Ok(true)
    }

    /// Validates `text`, applies the post transforms and builds the node's output.
    fn build_answer(&mut self, mut text: String) -> Result<AgentAnswer> {
        let (context, agent, messages) = (self.context, self.agent, &mut self.thread.messages);
        self.schema.parse_or_repair_output(
            context,
            &agent.model,
            messages,
            &mut text,
            self.stream,
        )?;
        messages.push(Message::new(Role::Assistant, text));
        if let Some(rejection) = transform::apply_transforms(context, agent, POST_PHASE, messages)?
        {
            return Ok(rejection);
        }
        let text = messages.pop().map(|last| last.content).unwrap_or_default();

        let mut output = json::single_entry("result", text.as_str().into());
        let fields =
            json::into_object(document::parse_json_lossy(text.as_bytes()).unwrap_or_default());
        output.extend(without_reserved_keys(&fields));
        let mut declared = self.schema.parse_output(&text)?;
        if self.schema.format == AnswerFormat::FreeText {
            // A field of a JSON answer takes priority over the whole text.
            declared.retain(|title, _| !output.contains_key(title));
        } else {
            output.insert("result".into(), text.as_str().into());
        }
        output.extend(declared);
        if !agent.transforms.is_empty() {
            output.insert("transform_status".into(), "ok".into());
        }
        Ok(AgentAnswer { text, output })
    }
}
