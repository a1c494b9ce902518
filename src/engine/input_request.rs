//! The requests that the engine makes of the user, and their form in a stored suspension.

use serde_json::{Value, json};

use crate::base::cancel::CancellationToken;
use crate::base::error::{Error, Result};
use crate::base::json::{self, Object};
use crate::base::setting::Setting;
use crate::service::session::Suspension;

const TEXT_SEAM: &str = "input";
const APPROVAL_SEAM: &str = "confirmation";
const CLIENT_TOOL_SEAM: &str = "client_tool";

/// Answers a request of the named node. `None` suspends the run, or fails it if it has no store.
pub type InputHandler<'a> =
    &'a (dyn Fn(&str, &InputRequest<'_>, &CancellationToken) -> Result<Option<Object>> + Sync);

#[derive(Clone, Copy, Debug)]
pub enum InputRequest<'a> {
    /// Answered by `{"text": STRING}`. `is_displayed` is set if `question` was the last event.
    Text { question: Option<&'a str>, is_displayed: bool },
    /// Answered by `{"approved": BOOLEAN}`, with an optional `reason`.
    Approval { tool: &'a str, arguments: &'a Object },
    /// Answered by the tool's result.
    ClientTool { tool: &'a str, arguments: &'a Object },
}

impl<'a> InputRequest<'a> {
    /// Returns the request that `suspension` waits on, or `None` if a middleware suspended the
    /// run. The test uses `seam`, because a middleware can have any name in `by`.
    pub fn from_suspension(Suspension { seam, ask, .. }: &'a Suspension) -> Option<Self> {
        let get_string = |key| ask.get(key).and_then(Value::as_str);
        let get_call = || Some((get_string("tool")?, ask.get("arguments")?.as_object()?));
        match seam.as_str() {
            TEXT_SEAM => Some(Self::Text { question: get_string("question"), is_displayed: false }),
            APPROVAL_SEAM => get_call().map(|(tool, arguments)| Self::Approval { tool, arguments }),
            CLIENT_TOOL_SEAM => {
                get_call().map(|(tool, arguments)| Self::ClientTool { tool, arguments })
            }
            _ => None,
        }
    }

    /// Returns this request as a suspension whose `node` and `resume` are still empty.
    pub fn to_suspension(self) -> Suspension {
        let (seam, details) = match self {
            Self::Text { question, .. } => (TEXT_SEAM, json!({"question": question})),
            Self::Approval { tool, arguments } | Self::ClientTool { tool, arguments } => {
                let is_approval = matches!(self, Self::Approval { .. });
                let seam = if is_approval { APPROVAL_SEAM } else { CLIENT_TOOL_SEAM };
                (seam, json!({"tool": tool, "arguments": arguments}))
            }
        };
        let mut ask = json::single_entry("kind", seam.into());
        ask.extend(json::into_object(details));
        Suspension { by: "heddle".into(), seam: seam.into(), ask, ..Suspension::default() }
    }

    /// Fails if `answer` lacks a field that this request needs, or has one of the wrong type.
    pub fn validate_answer(self, answer: &Object) -> Result<()> {
        let get_field = |key| answer.get(key).unwrap_or_default();
        let (requirement, example) = match self {
            Self::Text { .. } if !get_field("text").is_string() => {
                ("a string \"text\"", r#"{"text": "..."}"#)
            }
            Self::Approval { .. } if !get_field("approved").is_boolean() => {
                ("\"approved\", true or false", r#"{"approved": true}"#)
            }
            Self::Approval { .. }
                if !matches!(get_field("reason"), Value::String(_) | Value::Null) =>
            {
                ("its \"reason\" to be a string", r#"{"approved": false, "reason": "..."}"#)
            }
            _ => return Ok(()),
        };
        let setting = Setting::Answer;
        Err(Error::new(format!("{setting} needs {requirement}"))
            .with_hint(format!("{setting} '{example}'")))
    }
}
