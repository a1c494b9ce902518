//! Fills in a server's elicitation form by asking the user for one line of text per field.

use serde_json::{Value, json};

use crate::base::cancel::CancellationToken;
use crate::base::error::{Error, Result};
use crate::base::json::Object;
use crate::base::text;
use crate::format::{document, schema};

/// The reply that declines a form.
const DECLINE_REPLY: &str = "/decline";
/// How many invalid replies to one field cancel the form.
const MAX_ATTEMPTS: usize = 3;

/// Returns the user's reply to a question, or `None` if no user is available.
pub type AskUser<'a> = &'a dyn Fn(&str, &CancellationToken) -> Result<Option<String>>;

/// The questions of one tool call, with the replies so far.
pub struct FormFiller<'a> {
    pub server_name: &'a str,
    pub ask_user: AskUser<'a>,
    /// `[question, reply]` pairs. A resumed call replays those from `next_index` on.
    pub replies: Vec<Value>,
    pub next_index: usize,
}

pub enum FormOutcome {
    /// The result of the `elicitation/create` request.
    Completed(Value),
    /// No user was available for this question.
    Unanswered(String),
}

impl FormFiller<'_> {
    /// Asks for each field of the form in `params`. If `can_suspend` is false, an optional field
    /// that no user answers is skipped. Fails if it is not a form, or if asking fails.
    pub fn fill_form(
        &mut self,
        params: &Value,
        can_suspend: bool,
        cancel: &CancellationToken,
    ) -> Result<FormOutcome> {
        if params.get("mode").is_some_and(|mode| mode != "form") {
            return Err(Error::new(format!(
                "elicitation mode {} is not supported",
                params["mode"]
            )));
        }
        let complete = |action: &str| Ok(FormOutcome::Completed(json!({"action": action})));
        let message = params["message"].as_str().unwrap_or_default();
        let mut heading = format!("MCP server {:?} asks: {message}\n", self.server_name);
        let form = &params["requestedSchema"];
        let mut fields = form["properties"].as_object().cloned().unwrap_or_default();
        let is_confirmation = fields.is_empty();
        if is_confirmation {
            fields.insert("accept".into(), json!({"type": "boolean"}));
        }
        let required_names = form["required"].as_array().map_or(&[][..], Vec::as_slice);
        let (mut content, mut object_reply) = (Object::new(), None::<Object>);
        for (name, field) in &fields {
            let is_required = is_confirmation || required_names.iter().any(|it| it == name);
            let mut attempt_count = 0;
            let value = loop {
                let reply = match &mut object_reply {
                    Some(members) if attempt_count == 0 => members.remove(name).unwrap_or_default(),
                    _ => {
                        let question = heading.clone() + &describe_field(name, field, is_required);
                        let question = text::escape_controls_except(&question, &['\n']);
                        match self.get_reply(&question, cancel)? {
                            Some(reply) if reply.trim() == DECLINE_REPLY => {
                                return complete("decline");
                            }
                            Some(reply) => match parse_object_reply(&reply, &fields) {
                                Some(members) if object_reply.is_none() => {
                                    (object_reply, attempt_count) = (Some(members), 0);
                                    continue;
                                }
                                _ => reply.into(),
                            },
                            None if can_suspend || is_required || content.is_empty() => {
                                return Ok(FormOutcome::Unanswered(question.into()));
                            }
                            None => Value::Null,
                        }
                    }
                };
                attempt_count += 1;
                match parse_field(reply, field, is_required) {
                    Ok(value) => break value,
                    Err(_) if attempt_count == MAX_ATTEMPTS => return complete("cancel"),
                    Err(error) => heading = format!("Invalid {name}: {}\n", error.message()),
                }
            };
            heading.clear();
            content.extend(value.map(|value| (name.clone(), value)));
        }
        if is_confirmation && content.remove("accept") != Some(true.into()) {
            return complete("decline");
        }
        Ok(FormOutcome::Completed(json!({"action": "accept", "content": content})))
    }

    fn get_reply(&mut self, question: &str, cancel: &CancellationToken) -> Result<Option<String>> {
        if self.replies.get(self.next_index).is_none_or(|pair| pair[0] != question) {
            self.replies.truncate(self.next_index);
            let Some(reply) = (self.ask_user)(question, cancel)? else { return Ok(None) };
            self.replies.push(json!([question, reply]));
            self.next_index = self.replies.len() - 1;
        }
        self.next_index += 1;
        Ok(self.replies[self.next_index - 1][1].as_str().map(String::from))
    }
}

/// Returns `reply` as an object if it is JSON that fills in several `fields` at once.
fn parse_object_reply(reply: &str, fields: &Object) -> Option<Object> {
    match document::parse_json_lossy(reply.as_bytes()) {
        Ok(Value::Object(members)) if members.keys().all(|key| fields.contains_key(key)) => {
            Some(members)
        }
        _ => None,
    }
}

/// Returns the values that `field` allows, or that its items allow. Empty means any value.
fn list_choices(field: &Value) -> Vec<&str> {
    let field = field.get("items").unwrap_or(field);
    let lists = ["enum", "oneOf", "anyOf"].into_iter().filter_map(|key| field[key].as_array());
    lists.flatten().filter_map(|choice| choice.get("const").unwrap_or(choice).as_str()).collect()
}

fn describe_field(name: &str, field: &Value, is_required: bool) -> String {
    let mut details = Vec::from_iter(field["description"].as_str().map(String::from));
    let choices = list_choices(field);
    details.extend(match field["type"].as_str() {
        Some("boolean") => Some("yes or no".into()),
        Some("array") => Some(format!("a comma-separated list of {}", choices.join(", "))),
        _ if !choices.is_empty() => Some(format!("one of {}", choices.join(", "))),
        Some("string") | None => field["format"].as_str().map(String::from),
        Some(type_name) => Some(type_name.into()),
    });
    match field.get("default").filter(|default| !default.is_null()) {
        Some(default) => details.push(format!("default {default}")),
        None if !is_required => details.push("optional".into()),
        None => {}
    }
    details.push(format!("or {DECLINE_REPLY}"));
    format!("{} ({})", field["title"].as_str().unwrap_or(name), details.join("; "))
}

/// Returns the value that `reply` gives `field`: the default or none if it is empty. Fails if it
/// does not match the field's schema.
fn parse_field(reply: Value, field: &Value, is_required: bool) -> Result<Option<Value>> {
    let value = match (reply.as_str().map(str::trim), field["type"].as_str()) {
        (text, _) if reply.is_null() || text == Some("") => {
            return match field.get("default").filter(|default| !default.is_null()) {
                None if is_required => Err(Error::new("a value is required")),
                default => Ok(default.cloned()),
            };
        }
        (Some(text), Some("boolean")) => match text.to_ascii_lowercase().as_str() {
            "y" | "yes" | "true" => true.into(),
            "n" | "no" | "false" => false.into(),
            _ => return Err(Error::new("expected yes or no")),
        },
        (Some(text), Some("array")) if !text.starts_with('[') => {
            text.split(',').map(str::trim).collect()
        }
        (Some(text), Some("array" | "integer" | "number")) => {
            document::parse_json_lossy(text.as_bytes()).unwrap_or_else(|_| text.into())
        }
        _ => reply,
    };
    schema::validate_value(field, &value)?;
    let choices = list_choices(field);
    let items = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice);
    if choices.is_empty() || items.iter().all(|item| choices.iter().any(|choice| item == choice)) {
        return Ok(Some(value));
    }
    Err(Error::new(format!("expected one of {}", text::format_quoted_list(choices))))
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    /// Returns the result for a form with `properties`, or the question that got no reply.
    fn fill_form(properties: Value, replies: &[&str]) -> Value {
        let replies = RefCell::new(replies.iter());
        let ask_user = |_: &str, _: &CancellationToken| {
            Ok(replies.borrow_mut().next().map(|reply| reply.to_string()))
        };
        let mut filler = FormFiller {
            server_name: "s",
            ask_user: &ask_user,
            replies: Vec::new(),
            next_index: 0,
        };
        let form = json!({"properties": properties, "required": ["count"]});
        let params = json!({"message": "Order?", "requestedSchema": form});
        match filler.fill_form(&params, false, &CancellationToken::default()).unwrap() {
            FormOutcome::Completed(result) => result,
            FormOutcome::Unanswered(question) => question.into(),
        }
    }

    #[test]
    fn replies_are_converted_validated_and_defaulted() {
        let fields = json!({
            "count": {"type": "integer", "minimum": 1},
            "gift": {"type": "boolean", "default": false},
            "sizes": {"type": "array", "items": {"anyOf": [{"const": "s"}, {"const": "m"}]}},
        });
        let get_content = |replies: &[&str]| fill_form(fields.clone(), replies)["content"].take();
        let expected = json!({"count": 2, "gift": true, "sizes": ["s", "m"]});
        assert_eq!(get_content(&["two", "0", "2", "Yes", "xl", "s, m"]), expected);
        assert_eq!(get_content(&[&expected.to_string()]), expected);
        for replies in [&["3"][..], &["3", "", ""], &["{}", "3"]] {
            assert_eq!(get_content(replies), json!({"count": 3, "gift": false}));
        }
        assert_eq!(fill_form(fields.clone(), &["1", "/decline"]), json!({"action": "decline"}));
        assert_eq!(fill_form(fields.clone(), &["a", "b", "c"]), json!({"action": "cancel"}));
        let question = "MCP server \"s\" asks: Order?\ncount (integer; or /decline)";
        assert_eq!(fill_form(fields, &[]), question);
    }

    #[test]
    fn a_form_without_fields_is_a_confirmation() {
        assert_eq!(fill_form(json!({}), &["y"]), json!({"action": "accept", "content": {}}));
        assert_eq!(fill_form(json!({}), &["no"]), json!({"action": "decline"}));
    }
}
