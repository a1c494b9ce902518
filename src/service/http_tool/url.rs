//! Builds a request's URL from its template, so that no input can change the URL's structure.

use super::{fill_object, render_input};
use crate::base::error::{Context, Error, Result};
use crate::base::json::Object;
use crate::definition::spec;
use crate::format::template;
use crate::platform::http::{self, Url};

pub(super) fn build_url(request: &spec::RequestTemplate, inputs: &Object) -> Result<Url> {
    let mut url = Url::parse(&fill_url_template(&request.url, inputs)?).context(|| "url")?;
    url.append_query(&encode_form(&fill_object(&request.query, inputs)?));
    match &request.allow_list {
        Some(entries) if !entries.iter().any(|entry| matches_allow_list_entry(entry, &url)) => {
            Err(Error::new(format!("{url} is not in url_allow_list, so nothing was sent")))
        }
        _ => Ok(url),
    }
}

/// Encodes `members` as `key=value&...`. An array repeats its key, and null members are omitted.
pub(super) fn encode_form(members: &Object) -> String {
    let mut pairs = Vec::new();
    for (key, value) in members.iter().filter(|(_, value)| !value.is_null()) {
        for value in value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice) {
            pairs.push(format!(
                "{}={}",
                http::percent_encode(key),
                http::percent_encode(&template::render_value(value))
            ));
        }
    }
    pairs.join("&")
}

/// Fills `url_template`. The literal text before a placeholder determines how its value is encoded.
fn fill_url_template(url_template: &str, inputs: &Object) -> Result<String> {
    let (mut filled, mut offset) = (String::new(), 0);
    let (mut in_path, mut in_query) = (false, false);
    for (span, key) in template::find_placeholders(url_template) {
        let literal = &url_template[offset..span.start];
        in_path |= literal.replacen("://", "", 1).contains('/');
        in_query |= literal.contains(['?', '#']);
        let value = render_input(key, inputs)?;
        filled += literal;
        filled += &match (in_query, in_path) {
            (true, _) => http::percent_encode(&value),
            (_, true) => encode_path_value(key, &value)?,
            _ => value,
        };
        offset = span.end;
    }
    Ok(filled + &url_template[offset..])
}

fn encode_path_value(key: &str, value: &str) -> Result<String> {
    let encoded = value.split('/').map(http::percent_encode).collect::<Vec<_>>().join("/");
    if http::has_dot_segment(&encoded) {
        return Err(Error::new(format!("the input {key:?} would put . or .. in the URL's path")));
    }
    Ok(encoded)
}

fn matches_allow_list_entry(entry: &str, url: &Url) -> bool {
    let is_prefix = |entry: Url| entry.is_same_origin(url) && url.path().starts_with(entry.path());
    Url::parse(entry).is_ok_and(is_prefix) && !http::has_dot_segment(url.path())
}
