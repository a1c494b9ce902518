//! A spec's `headers` and `sensitive_headers`, for its requests and its MCP transports.

use std::borrow::Cow;

use serde_json::Value;

use crate::base::environment;
use crate::base::error::{Error, Result};
use crate::base::json::Object;
use crate::base::redact;
use crate::base::setting::Setting;
use crate::base::sort;
use crate::definition::spec::SensitiveHeaders;
use crate::format::document;
use crate::format::template;
use crate::platform::http::{self, Url};
use crate::platform::sandbox::Sandbox;

/// Shorter secrets are not masked in an error, where they would match parts of words.
const MIN_MASKED_LENGTH_IN_ERROR: usize = 4;
/// A reply is data, so only values too long to occur by chance are masked.
const MIN_MASKED_LENGTH_IN_REPLY: usize = 8;

#[derive(Default)]
pub struct Headers {
    entries: Vec<(String, String)>,
    /// The values that came from the environment, longest first.
    secrets: Vec<String>,
    /// The whole value of each sensitive header.
    sensitive_values: Vec<String>,
}

impl Headers {
    /// Expands environment variables, and placeholders if there are `inputs`. Fails if one is missing.
    pub fn new(
        plain: &Object,
        sensitive: &SensitiveHeaders,
        inputs: Option<&Object>,
        url: &Url,
        sandbox: Option<&Sandbox>,
    ) -> Result<Self> {
        check_variables_allowed(&sensitive.list_environment_variables(), url, sandbox)?;
        let fill = |text: &str| {
            inputs.map_or(Ok(text.into()), |inputs| super::fill_template(text, inputs))
        };
        let mut headers = Self::default();
        for (name, value) in render_headers(plain) {
            headers.entries.push((fill(name)?, fill(&value)?));
        }
        let first_sensitive = headers.entries.len();
        match sensitive {
            SensitiveHeaders::Inline(source) => {
                for (name, value) in render_headers(source) {
                    headers.entries.push((fill(name)?, expand_header_value(&value, &fill)?));
                    headers.secrets.extend(
                        environment::find_variable_names(&value)
                            .filter_map(environment::get_variable),
                    );
                }
            }
            SensitiveHeaders::Variable(variable) => {
                for (name, value) in render_headers(&read_headers_variable(variable)?) {
                    headers.secrets.push(extract_credential(&value).into());
                    headers.entries.push((name.into(), value.into()));
                }
            }
        }
        let values = headers.entries[first_sensitive..].iter().map(|(_, value)| value);
        headers.sensitive_values =
            values.flat_map(|value| [value.clone(), extract_credential(value).into()]).collect();
        sort::sort_items_by(&mut headers.secrets, |left, right| right.len().cmp(&left.len()));
        headers.sensitive_values.iter().for_each(|value| redact::register_secret(value));
        Ok(headers)
    }

    /// Sets these headers on `request`, and replaces any of the same name.
    pub fn add_to(&self, request: &mut http::Request<'_>) {
        self.entries.iter().for_each(|(name, value)| request.set_header(name, value));
    }

    /// Masks the sensitive values that the server echoed in the `body` of an error response.
    pub fn mask_error(&self, body: String) -> String {
        mask_values(
            mask_values(body, &self.sensitive_values, MIN_MASKED_LENGTH_IN_ERROR),
            &self.secrets,
            MIN_MASKED_LENGTH_IN_ERROR,
        )
    }

    /// Masks secrets in a reply, which goes on to the state, models and sessions.
    pub fn mask_reply(&self, text: String) -> String {
        mask_values(text, &self.secrets, MIN_MASKED_LENGTH_IN_REPLY)
    }
}

/// Fails if `sandbox` is set and does not allow one of `variables` to be sent to `url`, which the
/// spec chose. Loopback is no exception, because a confined tool can listen there.
pub fn check_variables_allowed(
    variables: &[&str],
    url: &Url,
    sandbox: Option<&Sandbox>,
) -> Result<()> {
    let Some(sandbox) = sandbox else { return Ok(()) };
    Error::combine(variables.iter().filter(|name| !sandbox.allows_env(name)).map(|name| {
        Error::new(format!(
            "under {}, ${name} may not be sent to {}",
            Setting::Safe,
            url.format_authority()
        ))
        .with_hint(format!("grant it with {} {name}", Setting::AllowEnv))
    }))
}

fn render_headers(headers: &Object) -> impl Iterator<Item = (&str, Cow<'_, str>)> {
    let non_null = headers.iter().filter(|(_, value)| !value.is_null());
    non_null.map(|(name, value)| (name.as_str(), template::render_value(value)))
}

/// Expands variables outside placeholders only, so that neither is expanded in the other's value.
fn expand_header_value(source: &str, fill: &dyn Fn(&str) -> Result<String>) -> Result<String> {
    let (mut value, mut offset) = (String::new(), 0);
    for (span, _) in template::find_placeholders(source) {
        value += &environment::expand_variables(&source[offset..span.start])?;
        offset = span.end;
        value += &fill(&source[span])?;
    }
    Ok(value + &environment::expand_variables(&source[offset..])?)
}

fn read_headers_variable(name: &str) -> Result<Object> {
    match document::parse_json_lossy(environment::require_variable(name)?.as_bytes()) {
        Ok(Value::Object(headers)) => Ok(headers),
        _ => Err(Error::new(format!(
            "the environment variable {name} must contain a JSON object of headers"
        ))
        .with_hint(r#"write it like {"Authorization": "Bearer ..."}"#)),
    }
}

/// Returns the token of a `value` such as `Bearer TOKEN`.
fn extract_credential(value: &str) -> &str {
    value.trim().split_once(' ').map_or(value, |(_, token)| token)
}

fn mask_values(text: String, secrets: &[String], min_length: usize) -> String {
    let maskable = secrets.iter().filter(|secret| secret.len() >= min_length);
    maskable.fold(text, |text, secret| text.replace(secret, "***"))
}
