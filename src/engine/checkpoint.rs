//! Interruptions of a run, and the frames that record its position for resumption.
//!
//! While a suspension propagates, each level of nesting wraps the inner frame in its own. On
//! resumption each level pops its frame, so completed work never repeats.

use serde_json::{Value, json};

use crate::base::error::{Error, Result};
use crate::base::json::{self, Object};
use crate::base::setting::Setting;
use crate::service::session::Suspension;

/// The `seam` of a suspension that records the position of a failure, and needs no answer.
pub const FAILURE_SEAM: &str = "failure";

pub type ExecutionResult<T> = Result<T, Interrupt>;

/// The reason why execution stopped before it produced a result.
#[derive(Debug)]
pub enum Interrupt {
    Failed(Error),
    Suspended(Box<SuspendedState>),
}

impl From<Error> for Interrupt {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl Interrupt {
    /// Turns a failure into a suspension that carries its error, so that it collects frames and the
    /// run can resume at this position. Only valid under `Scope::saves_failure_position`.
    pub fn save_position(self) -> Self {
        let Self::Failed(error) = self else { return self };
        let suspension = Suspension { seam: FAILURE_SEAM.into(), ..Suspension::default() };
        let state = SuspendedState { suspension, error: Some(error), ..SuspendedState::default() };
        Self::Suspended(Box::new(state))
    }

    /// Returns the error of a failure, whether or not it has a position.
    pub fn get_error(&self) -> Option<&Error> {
        match self {
            Self::Failed(error) => Some(error),
            Self::Suspended(state) => state.error.as_ref(),
        }
    }

    /// Replaces the result of [`Self::get_error`], if there is one.
    pub fn map_error(self, map: &dyn Fn(Error) -> Error) -> Self {
        match self {
            Self::Failed(error) => Self::Failed(map(error)),
            Self::Suspended(mut state) => {
                state.error = state.error.take().map(map);
                Self::Suspended(state)
            }
        }
    }

    /// Wraps the frame of a suspension in the one from `create_frame`. A failure is unchanged.
    pub fn push_frame(mut self, create_frame: impl FnOnce() -> CheckpointFrame) -> Self {
        if let Self::Suspended(state) = &mut self {
            let inner = std::mem::take(&mut state.frame);
            state.frame = create_frame().with_field("inner", inner);
        }
        self
    }
}

/// A pending request, and the position of the levels that it has propagated through.
#[derive(Clone, Debug, Default)]
pub struct SuspendedState {
    pub suspension: Suspension,
    pub frame: CheckpointFrame,
    /// Set by [`Interrupt::save_position`]. It is not stored.
    pub error: Option<Error>,
}

impl SuspendedState {
    /// Returns whether this is the position of a failure.
    pub fn is_failure(&self) -> bool {
        self.suspension.seam == FAILURE_SEAM
    }

    pub fn to_json(&self) -> Value {
        let Suspension { by, seam, ask, resume, .. } = &self.suspension;
        json!({"by": by, "seam": seam, "ask": ask, "resume": resume, "frame": self.frame.0})
    }

    pub fn from_json(mut fields: CheckpointFrame) -> Self {
        let suspension = Suspension {
            by: fields.take_string("by"),
            seam: fields.take_string("seam"),
            node: String::new(),
            ask: fields.take_object("ask"),
            resume: fields.take_object("resume"),
        };
        Self { suspension, frame: fields.take_frame("frame"), error: None }
    }
}

/// The answer to a suspension, with the frames that lead to the level that suspended.
#[derive(Clone, Debug)]
pub struct Resume {
    pub suspension: Suspension,
    pub frame: CheckpointFrame,
    pub answer: Object,
}

impl Resume {
    pub fn new(SuspendedState { suspension, frame, .. }: SuspendedState, answer: Object) -> Self {
        Self { suspension, frame, answer }
    }

    /// Returns whether the receiving node was suspended by its before-hook, and has not started.
    pub fn is_before_node_hook(&self) -> bool {
        self.suspension.seam == "node" && !self.frame.has_field("inner")
    }

    /// Returns whether the caller is the level that failed, so that no level below it resumes.
    pub fn is_at_failure(&self) -> bool {
        self.suspension.seam == FAILURE_SEAM && !self.frame.has_field("inner")
    }

    /// Splits `resume` into the caller's frame, empty for `None`, and the next level's `Resume`.
    pub fn pop_frame(resume: Option<Self>) -> (CheckpointFrame, Option<Self>) {
        let Some(mut resume) = resume else { return (CheckpointFrame::default(), None) };
        let inner = resume.frame.take_frame("inner");
        (std::mem::replace(&mut resume.frame, inner), Some(resume))
    }
}

/// The position of one level. The TypeScript heddle stores no frames, so the `take_*` methods
/// return an empty value for a missing field.
#[derive(Clone, Debug, Default)]
pub struct CheckpointFrame(pub Object);

impl CheckpointFrame {
    /// Adds the field `key`, unless `value` is null or an empty array.
    pub fn with_field(self, key: &str, value: impl Into<Value>) -> Self {
        self.with_value(key, value.into())
    }

    fn with_value(mut self, key: &str, value: Value) -> Self {
        if !value.is_null() && !value.as_array().is_some_and(Vec::is_empty) {
            self.0.insert(key.into(), value);
        }
        self
    }

    pub fn has_field(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    pub fn take_value(&mut self, key: &str) -> Value {
        self.0.shift_remove(key).unwrap_or_default()
    }

    pub fn take_frame(&mut self, key: &str) -> Self {
        self.take_value(key).into()
    }

    pub fn take_object(&mut self, key: &str) -> Object {
        self.take_frame(key).0
    }

    pub fn take_array(&mut self, key: &str) -> Vec<Value> {
        match self.take_value(key) {
            Value::Array(items) => items,
            _ => Vec::new(),
        }
    }

    pub fn take_string(&mut self, key: &str) -> String {
        self.take_value(key).as_str().unwrap_or_default().into()
    }

    pub fn take_index(&mut self, key: &str) -> Option<usize> {
        self.take_value(key).as_u64().and_then(|number| number.try_into().ok())
    }
}

impl From<Value> for CheckpointFrame {
    fn from(value: Value) -> Self {
        Self(json::into_object(value))
    }
}

impl From<CheckpointFrame> for Value {
    fn from(frame: CheckpointFrame) -> Self {
        Value::Object(frame.0)
    }
}

/// Returns the error for a checkpoint that was written by a different flow.
pub fn checkpoint_mismatch_error(difference: &str) -> Error {
    Error::new(format!("the checkpoint does not match the flow: {difference}")).with_hint(format!(
        "resume with the flow that started the run, or discard the run with `heddle sessions rm ID {}`",
        Setting::Checkpoint
    ))
}
