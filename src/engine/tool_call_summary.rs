//! Counts a run's tool calls, to detect an answer that no working tool supports.

use serde_json::{Value, json};

use crate::base::error::Error;
use crate::base::{redact, text};

const MAX_MESSAGE_BYTES: usize = 500;

/// A call that was declined, or whose failure a catch node or middleware handled, is not counted.
#[derive(Clone, Debug, Default)]
pub struct ToolCallSummary {
    has_success: bool,
    /// Whether a message or handoff reached a team member. That makes up for an invalid call, but
    /// not for a tool that ran and failed.
    has_delegation: bool,
    execution_failure_count: u64,
    /// Calls with an unknown tool or recipient, or with malformed arguments.
    invalid_call_count: u64,
    first_failure: Option<String>,
}

impl ToolCallSummary {
    /// Returns a description of the failures if tool calls failed and none succeeded.
    pub fn get_failure_notice(&self) -> Option<String> {
        let is_failure = self.execution_failure_count > 0 || !self.has_delegation;
        let first_failure =
            self.first_failure.as_ref().filter(|_| is_failure && !self.has_success)?;
        let count = self.execution_failure_count.saturating_add(self.invalid_call_count);
        let calls = text::format_count(count as usize, "tool call");
        Some(format!("{calls} failed and none succeeded; the first error: {first_failure}"))
    }

    pub(super) fn record_success(&mut self) {
        self.has_success = true;
    }

    pub(super) fn record_delegation(&mut self) {
        self.has_delegation = true;
    }

    /// Records a failed call. `was_executed` is false if the call itself was invalid.
    pub(super) fn record_failure(&mut self, error: &Error, was_executed: bool) {
        let first_failure = Some(redact::mask_and_truncate(error.message(), MAX_MESSAGE_BYTES));
        let (execution_failure_count, invalid_call_count) =
            (was_executed.into(), (!was_executed).into());
        let failure =
            Self { execution_failure_count, invalid_call_count, first_failure, ..Self::default() };
        self.merge(failure, true);
    }

    /// Adds the successes of `other`, and its failures if `include_failures` is set.
    pub(super) fn merge(&mut self, other: Self, include_failures: bool) {
        self.has_success |= other.has_success;
        self.has_delegation |= other.has_delegation;
        if include_failures {
            self.execution_failure_count += other.execution_failure_count;
            self.invalid_call_count += other.invalid_call_count;
            self.first_failure = self.first_failure.take().or(other.first_failure);
        }
    }

    /// Returns the form stored in a checkpoint: null if there has been no call.
    pub(crate) fn to_json(&self) -> Value {
        if !self.has_success && !self.has_delegation && self.first_failure.is_none() {
            return Value::Null;
        }
        json!({
            "succeeded": self.has_success,
            "delegated": self.has_delegation,
            "failed": self.execution_failure_count,
            "invalid": self.invalid_call_count,
            "firstFailure": self.first_failure,
        })
    }

    pub(crate) fn from_json(stored: &Value) -> Self {
        let get_count = |key: &str| stored[key].as_u64().unwrap_or(0).min(u32::MAX.into());
        Self {
            has_success: stored["succeeded"] == true,
            has_delegation: stored["delegated"] == true,
            execution_failure_count: get_count("failed"),
            invalid_call_count: get_count("invalid"),
            first_failure: stored["firstFailure"].as_str().map(String::from),
        }
    }
}
