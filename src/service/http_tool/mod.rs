//! Builds and sends the HTTP request of an ApiNode or a RemoteTool.

mod body;
mod headers;
mod reply;
mod url;

pub use headers::{Headers, check_variables_allowed};
pub use reply::{Reply, extract_outputs};

use serde_json::Value;

use crate::base::cancel::CancellationToken;
use crate::base::error::{Context, Error, Result};
use crate::base::json::Object;
use crate::base::setting::Setting;
use crate::definition::spec;
use crate::format::document;
use crate::format::template;
use crate::platform::http;
use crate::platform::sandbox::Sandbox;
use crate::service::local_service::LocalServices;

const MAX_REPLY_MIB: u64 = 16;
const FORM_CONTENT_TYPE: &str = "application/x-www-form-urlencoded";

/// Sends `request` with its placeholders filled from `inputs`. Fails on a status other than 2xx.
pub fn call_endpoint(
    request: &spec::RequestTemplate,
    inputs: &Object,
    sandbox: Option<&Sandbox>,
    local_services: &LocalServices,
    cancel: &CancellationToken,
) -> Result<Reply> {
    let url = url::build_url(request, inputs)?;
    if sandbox.is_some_and(Sandbox::denies_net) && url.service_name().is_none() {
        return Err(Error::new(format!(
            "{url} is on the network, which {} forbids",
            Setting::DenyNet
        )));
    }
    let method = fill_template(&request.method, inputs)?.to_ascii_uppercase();
    let subject = format!("{method} {url}");
    let sensitive = &request.sensitive_headers;
    let headers = Headers::new(&request.headers, sensitive, Some(inputs), &url, sandbox)?;
    let mut http_request = http::Request::new(&method, url);
    http_request.retry = request.retry.as_ref().into();
    http_request.service = local_services.start_for_url(&http_request.url, cancel)?;
    headers.add_to(&mut http_request);
    let content_type_header = http_request.get_header("content-type").map(str::to_ascii_lowercase);
    let data = match &request.data {
        Value::String(text) => {
            body::fill_text_body(text, inputs, content_type_header.as_deref().unwrap_or_default())?
                .into()
        }
        data => fill_value(data, inputs)?,
    };
    let body = encode_body(data, content_type_header.as_deref());
    if let Some((content_type, text)) = &body {
        http_request.body = Some(text.as_bytes());
        if content_type_header.is_none() {
            http_request.set_header("Content-Type", *content_type);
        }
    }
    fetch_reply(&http_request, &headers, cancel).context(|| subject)
}

fn fetch_reply(
    request: &http::Request<'_>,
    headers: &Headers,
    cancel: &CancellationToken,
) -> Result<Reply> {
    let response = http::send_request(request, cancel)?;
    if !response.is_success() {
        return Err(response.into_error_with(&|body| headers.mask_error(body)));
    }
    let status = Some(response.status());
    let text = response.read_text(MAX_REPLY_MIB)?;
    Ok(Reply { text: headers.mask_reply(text), status, ..Reply::default() })
}

/// Returns the default content type and the body for `data`, or `None` if `data` is empty.
fn encode_body(data: Value, content_type_header: Option<&str>) -> Option<(&'static str, String)> {
    match data {
        Value::Null => None,
        Value::Object(members) if members.is_empty() => None,
        Value::String(text) if text.is_empty() => None,
        Value::String(text) => {
            let is_json = document::parse_json_lossy(text.as_bytes()).is_ok();
            Some((if is_json { "application/json" } else { "text/plain" }, text))
        }
        Value::Object(members)
            if content_type_header.is_some_and(|header| header.starts_with(FORM_CONTENT_TYPE)) =>
        {
            Some((FORM_CONTENT_TYPE, url::encode_form(&members)))
        }
        data => Some(("application/json", data.to_string())),
    }
}

/// Returns the text for the placeholder `key`. Fails if `inputs` has no such key.
fn render_input(key: &str, inputs: &Object) -> Result<String> {
    let missing = || {
        Error::new(format!("the request needs the input {key:?}, which has no value"))
            .with_hint("supply it, or give it a default")
    };
    Ok(template::render_value(inputs.get(key).ok_or_else(missing)?).into())
}

fn fill_template(text: &str, inputs: &Object) -> Result<String> {
    template::fill_template(text, |key| render_input(key, inputs).map(Some))
}

fn fill_value(value: &Value, inputs: &Object) -> Result<Value> {
    match value {
        Value::String(text) => fill_template(text, inputs).map(Value::from),
        Value::Array(items) => items.iter().map(|item| fill_value(item, inputs)).collect(),
        Value::Object(members) => fill_object(members, inputs).map(Value::from),
        other => Ok(other.clone()),
    }
}

fn fill_object(members: &Object, inputs: &Object) -> Result<Object> {
    members
        .iter()
        .map(|(key, value)| Ok((fill_template(key, inputs)?, fill_value(value, inputs)?)))
        .collect()
}
