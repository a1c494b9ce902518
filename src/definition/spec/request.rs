//! Reads an HTTP request, and the fields that all HTTP connections share.

use std::time::Duration;

use serde_json::Value;

use super::diagnostics::error_without_excerpt;
use super::field::{Field, SensitiveField};
use super::reader::{RawComponent, Reader};
use super::{Property, RequestTarget, RequestTemplate, RetryPolicy, SensitiveHeaders, TlsConfig};
use crate::base::json::Object;

/// A duration that exceeds any run, but cannot overflow a deadline.
const MAX_DURATION_SECONDS: f64 = 1e9;
/// The memory of a request and of its entry in the dependencies, excluding text.
const REQUEST_BYTES: usize = 1024;

impl<'a> Reader<'a> {
    /// Reads the request of an ApiNode or a RemoteTool. Derives `inputs` from its placeholders if `None`.
    pub fn read_request(
        &mut self,
        component: RawComponent<'a>,
        inputs: &mut Option<Vec<Property>>,
    ) -> Box<RequestTemplate> {
        let [query, headers] = ["query_params", "headers"].map(|name| {
            let table = self.get_field(component, name);
            self.read_as_templates(|reader| reader.read_stringified_object(table))
        });
        let request = RequestTemplate {
            url: self.require_template_field(component, "url"),
            method: self.require_template_field(component, "http_method"),
            query,
            headers,
            sensitive_headers: self
                .read_as_templates(|reader| reader.read_sensitive_headers(component)),
            data: self
                .get_field(component, "data")
                .and_then(|data| self.read_as_templates(|reader| reader.read_value(data)))
                .unwrap_or_default(),
            allow_list: self
                .get_field(component, "url_allow_list")
                .map(|list| self.read_string_list(list)),
            retry: self.read_retry_policy(component),
        };
        inputs.get_or_insert_with(|| {
            self.derive_placeholder_inputs(component, &collect_templates(&request))
        });
        self.charge_memory(REQUEST_BYTES + request.url.len(), component.node);
        let environment_variables = request
            .sensitive_headers
            .list_environment_variables()
            .into_iter()
            .map(String::from)
            .collect();
        let (type_name, url) = (component.label.type_name.into(), request.url.clone());
        self.requests.push((
            component.node,
            RequestTarget { type_name, name: component.to_name(), url, environment_variables },
        ));
        Box::new(request)
    }

    pub fn read_sensitive_headers(&mut self, component: RawComponent<'a>) -> SensitiveHeaders {
        match self.get_sensitive_field(component, "sensitive_headers") {
            SensitiveField::Absent => SensitiveHeaders::Inline(Object::new()),
            SensitiveField::Redacted(variable) => SensitiveHeaders::Variable(variable),
            SensitiveField::Present(other) if !other.node.is_object() => {
                self.report_error(error_without_excerpt(
                    other.node,
                    format!("{other} must be an object"),
                ));
                SensitiveHeaders::Inline(Object::new())
            }
            SensitiveField::Present(table) => {
                SensitiveHeaders::Inline(self.read_stringified_object(Some(table)))
            }
        }
    }

    pub fn read_tls(&mut self, component: RawComponent<'a>) -> TlsConfig {
        let [key_file, cert_file, ca_file] = ["key_file", "cert_file", "ca_file"].map(|name| {
            match self.get_sensitive_field(component, name) {
                SensitiveField::Absent => None,
                SensitiveField::Redacted(variable) => Some(format!("${variable}")),
                SensitiveField::Present(file) => self.read_string(file).map(String::from),
            }
        });
        TlsConfig { key_file, cert_file, ca_file }
    }

    pub fn read_retry_policy(&mut self, component: RawComponent<'a>) -> Option<RetryPolicy> {
        let policy = self
            .get_field(component, "retry_policy")
            .and_then(|field| self.expect_object(field))?;
        let is_whole_number = |number: f64| number >= 0.0 && number.fract() == 0.0;
        let attempts = self.read_number(
            policy,
            "max_attempts",
            "a whole number of 0 or more",
            is_whole_number,
        );
        let [initial_delay, max_delay] = [("initial_retry_delay", 1.0), ("max_retry_delay", 8.0)]
            .map(|(name, default)| {
                let delay =
                    self.read_number(policy, name, "0 or more seconds", |delay| delay >= 0.0);
                to_duration(delay.unwrap_or(default))
            });
        let factor = self.read_number(policy, "backoff_factor", "a positive number", |it| it > 0.0);
        let any_5xx = self.get_member(policy, "service_error_retry_on_any_5xx");
        let statuses = self.get_member(policy, "recoverable_statuses");
        Some(RetryPolicy {
            max_attempts: attempts.map_or(2, |attempts| attempts as u32),
            statuses: statuses.map_or(vec![(409, Vec::new()), (429, Vec::new())], |table| {
                self.read_status_codes(table)
            }),
            any_5xx: any_5xx
                .and_then(|flag| self.ok_or_report(flag.node.expect_boolean(flag)))
                .unwrap_or(true),
            initial_delay,
            backoff_factor: factor.unwrap_or(2.0),
            max_delay,
            request_timeout: self.read_timeout(policy, "request_timeout"),
        })
    }

    fn read_status_codes(&mut self, table: Field<'a>) -> Vec<(u16, Vec<String>)> {
        self.expect_object(table);
        let statuses = table.node.keys().map_while(|key| {
            let status = self.read_string(table.with_entry(key))?.parse().ok();
            status.or_else(|| {
                self.fail_with(
                    key.mismatch_error(format_args!("a key of {table}"), "an HTTP status code"),
                )
            })
        });
        let error_codes = table.node.members().map(|(_, codes)| {
            codes.items().filter_map(|code| code.as_text()).map(str::to_ascii_lowercase).collect()
        });
        statuses.zip(error_codes).collect()
    }

    pub fn read_timeout(&mut self, object: Field<'a>, name: &'a str) -> Option<Duration> {
        self.read_number(object, name, "a positive number of seconds", |it| it > 0.0)
            .map(to_duration)
    }

    /// Returns the optional member `name`. Reports an error unless it is a number that `is_valid`.
    fn read_number(
        &mut self,
        object: Field<'a>,
        name: &'a str,
        expected: &str,
        is_valid: fn(f64) -> bool,
    ) -> Option<f64> {
        let field = self.get_member(object, name)?;
        let number = field.node.as_f64().filter(|number| is_valid(*number));
        number.or_else(|| self.fail_with(field.node.mismatch_error(field, expected)))
    }
}

fn to_duration(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds.min(MAX_DURATION_SECONDS).abs())
}

/// Returns every string in `request` that may contain placeholders.
fn collect_templates(request: &RequestTemplate) -> Vec<&str> {
    fn collect_from_object<'v>(members: &'v Object, texts: &mut Vec<&'v str>) {
        for (key, value) in members {
            texts.push(key);
            collect_from_value(value, texts);
        }
    }
    fn collect_from_value<'v>(value: &'v Value, texts: &mut Vec<&'v str>) {
        match value {
            Value::String(text) => texts.push(text),
            Value::Array(items) => items.iter().for_each(|item| collect_from_value(item, texts)),
            Value::Object(members) => collect_from_object(members, texts),
            _ => {}
        }
    }
    let mut texts = vec![request.url.as_str(), &request.method];
    collect_from_object(&request.query, &mut texts);
    collect_from_object(&request.headers, &mut texts);
    if let SensitiveHeaders::Inline(headers) = &request.sensitive_headers {
        collect_from_object(headers, &mut texts);
    }
    collect_from_value(&request.data, &mut texts);
    texts
}
