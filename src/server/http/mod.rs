//! The server side of HTTP/1.1: a strict request parser, and a response writer.

mod request;
mod response;

pub use request::{Request, RequestReader};
pub use response::ResponseWriter;

use serde_json::Value;

use super::{ApiError, ApiResult};
use crate::base::cancel::CancellationToken;
use crate::base::json::Object;
use crate::format::document;

/// An authorized request, and the means to respond to it.
#[derive(Clone, Copy)]
pub struct Exchange<'a> {
    pub request: &'a Request,
    pub body: &'a [u8],
    pub response: &'a ResponseWriter,
}

impl Exchange<'_> {
    /// Returns the token that is cancelled when the client disconnects or the server stops.
    pub fn cancel(&self) -> &CancellationToken {
        self.response.cancel()
    }

    /// Parses the body. An empty one is `{}`. Fails with 400 unless it is a JSON object, and with
    /// 413 if its parsed form would take too much memory.
    pub fn parse_json_object(&self) -> ApiResult<Object> {
        if self.body.trim_ascii().is_empty() {
            return Ok(Object::new());
        }
        if document::check_program_output_size(self.body).is_err() {
            let message = "the request body has too many JSON values";
            return Err(ApiError::new(413, "PayloadTooLarge", message));
        }
        match document::parse_user_json("request body", self.body)? {
            Value::Object(fields) => Ok(fields),
            value => Err(ApiError::bad_request(&format!(
                "the request body must be a JSON object, not {}",
                document::describe_value_type(&value)
            ))),
        }
    }
}
