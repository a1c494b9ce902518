//! Compares the result of a run with the `expect` section of a test case.

use serde_json::Value;

use crate::base::json::{self, Object};
use crate::base::{redact, text};
use crate::format::{schema, template};

const MAX_VALUE_BYTES: usize = 2000;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum RunStatus {
    #[default]
    Completed,
    Failed,
    Suspended,
}

impl RunStatus {
    pub const ALL: [Self; 3] = [Self::Completed, Self::Failed, Self::Suspended];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Completed => "completed",
            Self::Failed => "failed",
            Self::Suspended => "suspended",
        }
    }
}

pub enum Matcher {
    Equals(Value),
    /// The operand, and its source text if it is a scalar.
    Contains(Value, Option<String>),
    /// A schema that has only a `pattern`.
    Matches(Value),
    Schema(Value),
}

#[derive(Default)]
pub struct Expectation {
    pub status: RunStatus,
    pub output: Vec<(String, Vec<Matcher>)>,
    pub error: Option<Vec<Matcher>>,
    pub tool_calls: Option<Vec<String>>,
    pub never_calls: Vec<String>,
    pub max_tokens: Option<u64>,
}

/// The observed result of a run.
pub struct RunResult {
    pub status: RunStatus,
    pub output: Option<Object>,
    /// The error of a failed run, the request of a suspended one, or the failure notice of a
    /// completed one whose tool calls all failed.
    pub message: Option<String>,
    pub tool_calls: Vec<String>,
    pub token_count: u64,
}

/// One check that did not hold. Its texts have secrets masked and control characters escaped.
#[derive(Clone, PartialEq)]
pub struct Failure {
    pub check: String,
    pub expected: String,
    pub actual: String,
}

impl Failure {
    pub(super) fn new(check: &str, expected: &str, actual: &str) -> Self {
        let [check, expected, actual] = [check, expected, actual].map(|text| {
            let masked = redact::mask_secrets(text);
            let excerpt = text::truncate(&masked, MAX_VALUE_BYTES);
            let ellipsis = if excerpt.len() < masked.len() { "..." } else { "" };
            format!("{}{ellipsis}", text::escape_controls(excerpt))
        });
        Self { check, expected, actual }
    }
}

impl Expectation {
    /// Appends a failure for each expectation that `result` does not meet.
    pub fn check_result(&self, result: &RunResult, failures: &mut Vec<Failure>) {
        let has_expected_status = result.status == self.status;
        if !has_expected_status {
            let detail = result.message.as_ref().map_or_default(|message| format!(": {message}"));
            let actual = format!("{}{detail}", result.status.as_str());
            failures.push(Failure::new("status", self.status.as_str(), &actual));
        }
        // A missing output is reported separately only if the status does not explain it.
        for (key, matchers) in
            self.output.iter().filter(|_| has_expected_status || result.output.is_some())
        {
            let check = format!("output.{key}");
            match result.output.as_ref().map(|output| output.get(key).ok_or(output)) {
                Some(Ok(actual)) => check_matchers(&check, matchers, actual, failures),
                Some(Err(output)) => {
                    let keys = text::format_quoted_list(output.keys());
                    let actual = format!("missing; the output has {keys}");
                    failures.push(Failure::new(&check, "a value", &actual));
                }
                None => failures.push(Failure::new(&check, "a value", "the run has no output")),
            }
        }
        match (&self.error, &result.message) {
            (Some(matchers), Some(message)) => {
                check_matchers("error", matchers, &message.as_str().into(), failures);
            }
            (Some(_), None) => failures.push(Failure::new("error", "an error", "none")),
            (None, _) => {}
        }
        let format_names = |names: &[String]| Value::from(names).to_string();
        let calls = &result.tool_calls;
        if let Some(expected) = self.tool_calls.as_ref().filter(|expected| *expected != calls) {
            failures.push(Failure::new(
                "tool_calls",
                &format_names(expected),
                &format_names(calls),
            ));
        }
        for name in self.never_calls.iter().filter(|name| calls.contains(name)) {
            let expected = format!("no call of {name:?}");
            failures.push(Failure::new("never_calls", &expected, &format_names(calls)));
        }
        if let Some(max_tokens) = self.max_tokens.filter(|limit| result.token_count > *limit) {
            let expected = format!("at most {max_tokens} tokens");
            failures.push(Failure::new("max_tokens", &expected, &result.token_count.to_string()));
        }
    }
}

fn check_matchers(check: &str, matchers: &[Matcher], actual: &Value, failures: &mut Vec<Failure>) {
    let is_equal = |expected: &Value, actual: &Value| {
        schema::validate_value(&json::single_entry("const", expected.clone()).into(), actual)
            .is_ok()
    };
    for matcher in matchers {
        let expected = match matcher {
            Matcher::Equals(expected) if !is_equal(expected, actual) => {
                format!("equals {expected}")
            }
            Matcher::Contains(expected, source_text) => {
                let is_contained = match (actual, expected, source_text) {
                    (Value::Array(items), ..) => items.iter().any(|item| is_equal(expected, item)),
                    (Value::Object(fields), Value::Object(expected), _) => expected
                        .iter()
                        .all(|(key, value)| fields.get(key).is_some_and(|it| is_equal(value, it))),
                    (_, _, Some(text)) => template::render_value(actual).contains(text),
                    _ => false,
                };
                if is_contained {
                    continue;
                }
                format!("contains {expected}")
            }
            Matcher::Matches(schema)
                if schema::validate_value(schema, &template::render_value(actual).into())
                    .is_err() =>
            {
                format!("matches {}", schema["pattern"])
            }
            Matcher::Schema(schema) => match schema::validate_value_fully(schema, actual) {
                Ok(()) => continue,
                Err(violation) => format!("schema {schema} ({})", violation.message()),
            },
            _ => continue,
        };
        failures.push(Failure::new(check, &expected, &actual.to_string()));
    }
}
