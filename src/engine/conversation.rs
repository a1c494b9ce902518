//! The messages that the nodes of a flow share: those of message nodes, and agents' answers.

use std::sync::Mutex;

use serde_json::Value;

use crate::base::error::Result;
use crate::lock;
use crate::service::model::{Message, Role};

#[derive(Clone)]
pub struct ConversationEntry {
    message: Message,
    /// Agents' answers are visible only to an AgentNode that has incoming data edges.
    pub is_agent_answer: bool,
}

/// A parallel branch has its own conversation, which extends `parent` and is later merged into it.
pub struct Conversation<'a> {
    parent: Option<&'a Conversation<'a>>,
    entries: Mutex<Vec<ConversationEntry>>,
}

impl<'a> Conversation<'a> {
    pub fn new(parent: Option<&'a Conversation<'a>>, entries: Vec<ConversationEntry>) -> Self {
        Self { parent, entries: Mutex::new(entries) }
    }

    pub fn add_message(&self, role: Role, content: &str) {
        let message = Message::new(role, content);
        lock(&self.entries).push(ConversationEntry { message, is_agent_answer: false });
    }

    pub fn add_agent_answer(&self, content: &str) {
        let message = Message::new(Role::Assistant, content);
        lock(&self.entries).push(ConversationEntry { message, is_agent_answer: true });
    }

    pub fn add_entries(&self, entries: Vec<ConversationEntry>) {
        lock(&self.entries).extend(entries);
    }

    /// Returns the messages of the ancestors, then those of this conversation.
    pub fn list_messages(&self, include_agent_answers: bool) -> Vec<Message> {
        let inherited = self.parent.map(|parent| parent.list_messages(include_agent_answers));
        let mut messages = inherited.unwrap_or_default();
        let entries = lock(&self.entries);
        let visible =
            entries.iter().filter(|entry| include_agent_answers || !entry.is_agent_answer);
        messages.extend(visible.map(|entry| entry.message.clone()));
        messages
    }

    /// Returns the entries of this conversation, without those of its ancestors.
    pub fn into_entries(self) -> Vec<ConversationEntry> {
        std::mem::take(&mut lock(&self.entries))
    }

    /// Returns the stored form of the entries of this conversation, without its ancestors'.
    pub fn to_json(&self) -> Value {
        entries_to_json(&lock(&self.entries))
    }
}

pub fn entries_to_json(entries: &[ConversationEntry]) -> Value {
    let entry_to_json = |entry: &ConversationEntry| {
        let mut fields = entry.message.to_json();
        if entry.is_agent_answer {
            fields["agentAnswer"] = true.into();
        }
        fields
    };
    entries.iter().map(entry_to_json).collect()
}

/// Parses the result of [`entries_to_json`]. Null is an empty list.
pub fn parse_entries(stored: &Value) -> Result<Vec<ConversationEntry>> {
    let messages = Message::parse_list(stored)?.into_iter().enumerate();
    let entries = messages.map(|(index, message)| ConversationEntry {
        message,
        is_agent_answer: stored[index]["agentAnswer"] == true,
    });
    Ok(entries.collect())
}

/// Returns `messages` in the form that checkpoints and plugins use.
pub fn messages_to_json(messages: &[Message]) -> Vec<Value> {
    messages.iter().map(Message::to_json).collect()
}
