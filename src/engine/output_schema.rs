//! Structured outputs: requesting them from a model, validating them, and one repair request.

use serde_json::{Value, json};

use super::context::NodeContext;
use super::model_call::call_model;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::json::{self, Object};
use crate::base::{redact, text};
use crate::definition::spec::{LlmConfig, Property};
use crate::format::{document, schema};
use crate::service::model::{Message, Role};

/// The keywords that restrict a string to listed values, and those that restrict it otherwise.
const CHOICE_KEYWORDS: [&str; 2] = ["enum", "const"];
const STRING_KEYWORDS: [&str; 3] = ["pattern", "minLength", "maxLength"];

/// Returns the JSON Schema of an object that has `properties`.
pub fn build_object_schema(properties: &[Property]) -> Value {
    let schemas: Object = properties.iter().map(|p| (p.title.clone(), p.schema.clone())).collect();
    let required = properties.iter().filter(|property| property.get_default().is_none());
    let required: Vec<_> = required.map(|property| property.title.as_str()).collect();
    json!({"type": "object", "properties": schemas, "required": required})
}

/// Returns `answer` as JSON, or else the JSON in its Markdown code fence, which may have prose
/// around it. Returns `None` if there is no JSON, or if two fences hold different values.
pub fn parse_json_answer(answer: &str) -> Option<Value> {
    let parse_json = |text: &str| document::parse_json_lossy(text.as_bytes()).ok();
    let parse_fenced = |body: &str| parse_json(body.trim_start_matches(char::is_alphanumeric));
    // A string in the JSON may itself contain a fence, so the outermost pair is tried first.
    let outer_body = || Some(answer.split_once("```")?.1.rsplit_once("```")?.0);
    parse_json(answer.trim()).or_else(|| parse_fenced(outer_body()?)).or_else(|| {
        let mut values = answer.split("```").skip(1).step_by(2).filter_map(parse_fenced);
        let first = values.next()?;
        values.all(|value| value == first).then_some(first)
    })
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AnswerFormat {
    /// No output, or one output that accepts any text.
    FreeText,
    /// One string output with a pattern or a length limit, which the text must satisfy.
    ConstrainedText,
    /// One output with an `enum` or `const`. JSON is requested, and the bare value is accepted.
    Choice,
    JsonObject,
}

/// Returns whether any text satisfies `outputs`, so that a model's answer needs no repair.
pub fn is_free_text(outputs: &[Property]) -> bool {
    OutputSchema::new(outputs).format == AnswerFormat::FreeText
}

/// The declared outputs of an LlmNode or an agent.
pub struct OutputSchema<'a> {
    outputs: &'a [Property],
    pub format: AnswerFormat,
}

impl<'a> OutputSchema<'a> {
    pub fn new(outputs: &'a [Property]) -> Self {
        let accepts_text = |schema: &Value| match schema.get("type") {
            Some(type_name) => type_name == "string",
            None => schema.get("anyOf").is_none(),
        };
        let has_keyword = |keywords: &[&str]| {
            keywords.iter().any(|keyword| outputs[0].schema.get(keyword).is_some())
        };
        let format = match outputs {
            [] => AnswerFormat::FreeText,
            [only] if !accepts_text(&only.schema) => AnswerFormat::JsonObject,
            [_] if has_keyword(&CHOICE_KEYWORDS) => AnswerFormat::Choice,
            [_] if has_keyword(&STRING_KEYWORDS) => AnswerFormat::ConstrainedText,
            [_] => AnswerFormat::FreeText,
            _ => AnswerFormat::JsonObject,
        };
        Self { outputs, format }
    }

    fn requests_json(&self) -> bool {
        matches!(self.format, AnswerFormat::Choice | AnswerFormat::JsonObject)
    }

    /// Returns `prompt`, followed by the request for JSON if the outputs need it.
    pub fn append_instructions(&self, prompt: String) -> String {
        if !self.requests_json() {
            return prompt;
        }
        let schema = build_object_schema(self.outputs);
        format!(
            "{prompt}\n\nAnswer with one JSON object and nothing else. Its JSON Schema: {schema}"
        )
    }

    pub fn build_response_format(&self) -> Option<Value> {
        self.requests_json().then(|| {
            let schema = json!({"name": "outputs", "schema": build_object_schema(self.outputs)});
            json!({"type": "json_schema", "json_schema": schema})
        })
    }

    /// Returns the outputs in `answer`. If it is invalid, requests one correction from `model`,
    /// and fails if that is invalid too. `answer` becomes the accepted text, or the chosen string.
    pub fn parse_or_repair_output(
        &self,
        context: NodeContext<'_>,
        model: &LlmConfig,
        messages: &[Message],
        answer: &mut String,
        stream: bool,
    ) -> Result<Object> {
        let outputs = match self.extract_outputs(answer) {
            Ok(outputs) => outputs,
            Err(violations) => {
                let expected = if self.requests_json() { "JSON object" } else { "corrected text" };
                let request =
                    format!("That will not do: {violations}. Answer with the {expected} alone.");
                let mut messages = messages.to_vec();
                messages.push(Message::new(Role::Assistant, answer.as_str()));
                messages.push(Message::new(Role::User, request));
                let format = self.build_response_format();
                let response =
                    call_model(context, model, &mut messages, Vec::new(), format, stream);
                *answer = response?.content;
                self.parse_output(answer)?
            }
        };
        if self.format == AnswerFormat::Choice
            && let Some(Value::String(choice)) = outputs.values().next()
        {
            answer.clone_from(choice);
        }
        Ok(outputs)
    }

    /// Returns the outputs in `answer`. Fails if one is missing or violates its schema.
    pub fn parse_output(&self, answer: &str) -> Result<Object> {
        self.extract_outputs(answer).map_err(|violations| {
            let excerpt = redact::mask_and_truncate(answer, 200);
            let message = format!(
                "the model's answer does not match the declared outputs: {violations}. It began {excerpt:?}"
            );
            Error::with_kind(ErrorKind::Model, message)
        })
    }

    /// Returns the outputs in `answer`, or a description of the violations for the model.
    fn extract_outputs(&self, answer: &str) -> Result<Object, String> {
        let as_only_output = |value: Value| json::single_entry(&self.outputs[0].title, value);
        let mut fields = match (self.format, self.outputs) {
            (_, []) => return Ok(Object::new()),
            (AnswerFormat::FreeText, _) => return Ok(as_only_output(answer.into())),
            (AnswerFormat::ConstrainedText, [only, ..]) => {
                let is_valid = conform_output(&only.schema, answer.into()).is_ok();
                as_only_output(if is_valid { answer } else { answer.trim() }.into())
            }
            (format, [first, ..]) => match parse_json_answer(answer) {
                Some(Value::Object(fields)) => fields,
                value if format == AnswerFormat::Choice => {
                    let is_valid =
                        |value: &Value| conform_output(&first.schema, value.clone()).is_ok();
                    as_only_output(value.filter(is_valid).unwrap_or_else(|| answer.trim().into()))
                }
                _ => {
                    let titles = text::format_quoted_list(self.outputs.iter().map(|it| &it.title));
                    return Err(format!("it must be a JSON object with {titles}"));
                }
            },
        };
        let (mut outputs, mut violations) = (Object::new(), Vec::new());
        for output in self.outputs {
            let value = match (fields.swap_remove(&output.title), output.get_default()) {
                (None, Some(default)) => Ok(default.clone()),
                (Some(Value::Null), Some(Value::Null)) => Ok(Value::Null),
                (Some(value), _) => conform_output(&output.schema, value),
                (None, None) => Err(Error::new("it is missing")),
            };
            match value {
                Ok(value) => drop(outputs.insert(output.title.clone(), value)),
                Err(error) => violations.push(format!("{:?}: {}", output.title, error.message())),
            }
        }
        if violations.is_empty() { Ok(outputs) } else { Err(violations.join("; ")) }
    }
}

/// Converts `value` to the type of `schema` without loss. Fails if it violates a constraint.
fn conform_output(schema: &Value, value: Value) -> Result<Value> {
    let value = schema::conform_value(schema, value)?;
    // No answer could satisfy a pattern that does not compile, so it is left to the model.
    if schema::validate_schema(schema, &mut schema::StepBudget::default()).is_ok() {
        schema::validate_value_fully(schema, &value)?;
    }
    Ok(value)
}
