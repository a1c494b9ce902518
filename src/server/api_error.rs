//! An error response.

use serde_json::{Value, json};

use crate::base::error::{Error, ErrorKind};
use crate::base::redact;

pub type ApiResult<T> = Result<T, ApiError>;

#[derive(Clone, Debug)]
pub struct ApiError {
    pub status: u16,
    /// The `type` in the response body.
    pub error_type: &'static str,
    /// Has its secrets masked.
    pub message: String,
    /// Whether nothing ran, and the same request can succeed later.
    pub is_retryable: bool,
}

impl ApiError {
    pub fn new(status: u16, error_type: &'static str, message: &str) -> Self {
        let message = redact::mask_secrets(message).into();
        Self { status, error_type, message, is_retryable: false }
    }

    pub fn bad_request(message: &str) -> Self {
        Self::new(400, "BadRequest", message)
    }

    pub(super) fn retryable(status: u16, error_type: &'static str, message: &str) -> Self {
        Self { is_retryable: true, ..Self::new(status, error_type, message) }
    }

    pub(super) fn draining() -> Self {
        Self::retryable(503, "Draining", "the server is shutting down")
    }

    /// Returns the response for a run that started, and failed with `error`.
    pub fn from_run_error(error: &Error) -> Self {
        let (status, error_type) = match error.kind() {
            ErrorKind::Unanswered => (422, "InputRequired"),
            ErrorKind::Cancelled if error.message().contains("timed out") => (504, "Timeout"),
            ErrorKind::Cancelled | ErrorKind::Signal(_) => (503, "Cancelled"),
            _ => (500, error.name()),
        };
        Self::new(status, error_type, &error.to_string())
    }

    pub fn to_json(&self) -> Value {
        json!({"type": self.error_type, "message": self.message})
    }
}

/// Converts the error of an invalid request.
impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        if error.is_fatal() {
            return Self::from_run_error(&error);
        }
        Self::bad_request(&error.iter().map(Error::to_string).collect::<Vec<_>>().join("; "))
    }
}
