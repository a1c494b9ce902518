//! Reads Agent Spec's two summarization transforms. Their `datastore` is only a cache, so it and
//! the other cache fields are ignored.

use std::sync::Arc;

use super::LlmConfig;
use super::reader::{RawComponent, Reader};

const MESSAGE_INSTRUCTIONS: &str = "Summarize this message briefly, and keep the facts that may \
    be needed later. Your reply replaces the message, so reply with the summary alone.";
const CONVERSATION_INSTRUCTIONS: &str = "Summarize this conversation briefly, and keep the \
    requests, facts and decisions that may be needed later. Your reply replaces the messages, so \
    reply with the summary alone.";

/// A MessageSummarizationTransform or a ConversationSummarizationTransform.
#[derive(Debug)]
pub struct Summarizer {
    pub name: String,
    pub model: Arc<LlmConfig>,
    pub instructions: String,
    /// The replacement text, with the placeholder `summary`.
    pub template: String,
    pub trigger: SummaryTrigger,
}

#[derive(Clone, Copy, Debug)]
pub enum SummaryTrigger {
    /// Each message that has more characters than this is replaced.
    MessageSize(usize),
    /// Above either maximum, all but the last `min_messages` messages are replaced.
    ConversationSize { max_messages: usize, max_characters: usize, min_messages: usize },
}

impl<'a> Reader<'a> {
    pub fn parse_summarizer(&mut self, component: RawComponent<'a>) -> Option<Summarizer> {
        let model = self.require_field(component, "llm").and_then(|it| self.read_llm_config(it));
        let (trigger, template_field, default_template, default_instructions) =
            if component.label.type_name == "MessageSummarizationTransform" {
                let max_size = self.read_positive_integer(component, "max_message_size");
                (
                    SummaryTrigger::MessageSize(max_size.unwrap_or(20_000)),
                    "summarized_message_template",
                    "Summarized message: {{summary}}",
                    MESSAGE_INSTRUCTIONS,
                )
            } else {
                (
                    self.read_conversation_trigger(component)?,
                    "summarized_conversation_template",
                    "Summarized conversation: {{summary}}",
                    CONVERSATION_INSTRUCTIONS,
                )
            };
        let template = match self.get_field(component, template_field) {
            Some(_) => self.require_template_field(component, template_field),
            None => default_template.into(),
        };
        let instructions = self.read_string_field(component, "summarization_instructions");
        let instructions = instructions.unwrap_or_else(|| default_instructions.into());
        Some(Summarizer {
            name: component.to_name(),
            model: model?,
            instructions,
            template,
            trigger,
        })
    }

    fn read_conversation_trigger(&mut self, component: RawComponent<'a>) -> Option<SummaryTrigger> {
        let max_messages = self.read_positive_integer(component, "max_num_messages");
        let max_characters = self.read_positive_integer(component, "max_num_characters");
        let min_messages = self.read_positive_integer(component, "min_num_messages").unwrap_or(10);
        let (max_messages, max_characters) = match (max_messages, max_characters) {
            (Some(_), Some(_)) => {
                let error = component.new_error("has both max_num_messages and max_num_characters");
                return self.fail_with(error.with_hint("set one of them to null"));
            }
            (_, Some(max_characters)) => (usize::MAX, max_characters),
            (max_messages, None) => (max_messages.unwrap_or(50), usize::MAX),
        };
        if max_messages <= min_messages {
            return self.fail_with(component.new_error(format_args!(
                "has max_num_messages {max_messages}, which must exceed min_num_messages {min_messages}"
            )));
        }
        Some(SummaryTrigger::ConversationSize { max_messages, max_characters, min_messages })
    }

    fn read_positive_integer(
        &mut self,
        component: RawComponent<'a>,
        name: &'a str,
    ) -> Option<usize> {
        let field = self.get_field(component, name)?;
        match field.node.as_f64().filter(|number| *number >= 1.0 && number.fract() == 0.0) {
            Some(number) => Some(number as usize),
            None => self.fail_with(field.node.mismatch_error(field, "a positive integer")),
        }
    }
}
