//! A run's questions as elicitation forms, and their results as answers.

use serde_json::{Value, json};

use crate::base::error::{Error, ErrorKind, Result};
use crate::base::json::{Object, single_entry};
use crate::base::text;
use crate::engine::InputRequest;
use crate::format::document;
use crate::server::ServedAgent;
use crate::service::session::Suspension;

/// The only field of each form but an approval, which has none.
const TEXT_FIELD: &str = "text";

#[derive(Clone, Copy)]
pub enum Question<'a> {
    Input(InputRequest<'a>),
    /// A middleware has suspended the run.
    Middleware(&'a Suspension),
}

impl<'a> Question<'a> {
    pub fn from_suspension(suspension: &'a Suspension) -> Self {
        InputRequest::from_suspension(suspension).map_or(Self::Middleware(suspension), Self::Input)
    }

    /// Returns the params of `elicitation/create`.
    pub fn build_params(self, agent: &ServedAgent) -> Value {
        // Control characters are escaped, not stripped: the user must see the complete arguments.
        let format_json = |object: &Object| {
            text::escape_controls(&Value::from(object.clone()).to_string()).into_owned()
        };
        let name = &agent.name;
        let (message, field_title) = match self {
            Self::Input(InputRequest::Text { question, .. }) => {
                (question.map_or_else(|| format!("{name} needs a reply."), String::from), "Reply")
            }
            Self::Input(InputRequest::Approval { tool, arguments }) => {
                (format!("Allow {name} to run {tool} {}?", format_json(arguments)), "")
            }
            Self::Input(InputRequest::ClientTool { tool, arguments }) => {
                (format!("{name} needs the result of {tool} {}.", format_json(arguments)), "Result")
            }
            Self::Middleware(Suspension { by, ask, .. }) => {
                (format!("{by} asks: {}", format_json(ask)), "Answer, as a JSON object")
            }
        };
        let mut schema = json!({"type": "object", "properties": {}});
        if !field_title.is_empty() {
            schema["properties"][TEXT_FIELD] = json!({"type": "string", "title": field_title});
            schema["required"] = json!([TEXT_FIELD]);
        }
        json!({"mode": "form", "message": message, "requestedSchema": schema})
    }

    /// Returns the run's answer for the elicitation `result`. Anything but an acceptance denies an
    /// approval, and fails for another question.
    pub fn parse_result(self, result: &Value, agent: &ServedAgent) -> Result<Object> {
        let is_accepted = result["action"] == "accept";
        if let Self::Input(InputRequest::Approval { .. }) = self {
            // A host may add a checkbox to a form that has no fields.
            let mut content = result["content"].as_object().into_iter().flatten();
            let is_approved = is_accepted && !content.any(|(_, value)| value == false);
            return Ok(single_entry("approved", is_approved.into()));
        }
        let Some(reply) = result["content"][TEXT_FIELD].as_str().filter(|_| is_accepted) else {
            return Err(Error::with_kind(
                ErrorKind::Unanswered,
                "the user did not answer the question",
            ));
        };
        let key = match (self, document::parse_user_json("the reply", reply.as_bytes())) {
            (Self::Input(InputRequest::Text { .. }), _) => TEXT_FIELD,
            (_, Ok(Value::Object(answer))) => return Ok(answer),
            (Self::Input(InputRequest::ClientTool { tool, .. }), _) => {
                let tools = &agent.bundle.validated_plan().dependencies.tools;
                match tools.iter().find(|it| it.name == tool).map(|it| &it.outputs[..]) {
                    Some([output]) => &output.title,
                    _ => "result",
                }
            }
            _ => {
                return Err(Error::with_kind(
                    ErrorKind::Unanswered,
                    "the answer is not a JSON object",
                ));
            }
        };
        Ok(single_entry(key, reply.into()))
    }
}
