//! The models, tools, transports and requests that a spec uses, at any depth.

use crate::base::environment;
use crate::base::error::{Error, Result};
use std::collections::BTreeSet;
use std::sync::Arc;

use serde_json::Value;

use super::{
    ApiKey, Endpoint, LlmConfig, SensitiveHeaders, TlsConfig, Tool, Transport, TransportKind,
};

/// Lists each component once, in reading order. Distinct components may have equal contents.
#[derive(Debug, Default)]
pub struct SpecDependencies {
    /// Includes the models of plugin components and middleware settings.
    pub models: Vec<Arc<LlmConfig>>,
    pub tools: Vec<Arc<Tool>>,
    pub transports: Vec<Arc<Transport>>,
    pub requests: Vec<RequestTarget>,
}

/// The destination of an ApiNode or a RemoteTool.
#[derive(Debug)]
pub struct RequestTarget {
    pub type_name: String,
    pub name: String,
    /// The URL template, with its placeholders unfilled.
    pub url: String,
    /// The environment variables that its sensitive headers refer to.
    pub environment_variables: Vec<String>,
}

/// The maximum total size of the names, URLs, commands and variables in a spec's dependencies.
/// `inspect` lists all of them, and references could otherwise multiply one long string.
const MAX_LISTED_BYTES: usize = 2 << 20;
/// What each listed string counts as in addition to its length.
const LISTED_STRING_BYTES: usize = 16;
/// What each transport counts as. It bounds their number, since they are compared pairwise.
const TRANSPORT_BYTES: usize = 1024;

impl SpecDependencies {
    /// Fails if the strings that `inspect` lists exceed `MAX_LISTED_BYTES` in total.
    pub fn check_size(&self) -> Result<()> {
        let mut total_bytes = TRANSPORT_BYTES * self.transports.len();
        let mut add = |text: &str| total_bytes += LISTED_STRING_BYTES + text.len();
        for request in &self.requests {
            [&request.name, &request.url]
                .into_iter()
                .chain(&request.environment_variables)
                .for_each(|it| add(it));
        }
        for transport in &self.transports {
            add(&transport.name);
            transport.list_environment_variables().into_iter().for_each(&mut add);
            match &transport.kind {
                TransportKind::Stdio(server) => {
                    server.args.iter().chain([&server.command]).for_each(|it| add(it))
                }
                TransportKind::Streamable(server) | TransportKind::Sse(server) => add(&server.url),
            }
        }
        for model in &self.models {
            add(&model.type_name);
            add(model.model_id.as_deref().unwrap_or_default());
            add(model.get_declared_url().unwrap_or_default());
            model.list_environment_variables().into_iter().for_each(&mut add);
        }
        if total_bytes <= MAX_LISTED_BYTES {
            return Ok(());
        }
        Err(Error::new(format!(
            "the spec's URLs, commands, models and environment variables total more than {} MiB",
            MAX_LISTED_BYTES >> 20
        )))
    }

    /// Returns the environment variables that requests and transports refer to. Models are excluded.
    pub fn list_environment_variables(&self) -> BTreeSet<&str> {
        let requests = self.requests.iter().flat_map(|request| &request.environment_variables);
        let transports =
            self.transports.iter().flat_map(|transport| transport.list_environment_variables());
        requests.map(String::as_str).chain(transports).collect()
    }
}

impl LlmConfig {
    /// Returns the config's `url` field, if its endpoint uses one.
    pub fn get_declared_url(&self) -> Option<&str> {
        match &self.endpoint {
            Endpoint::Url(url) => Some(url),
            Endpoint::Plugin(provider) => provider.serialized.get("url")?.as_str(),
            _ => None,
        }
    }

    /// Returns the environment variables that the config names, excluding an implicit API key.
    pub fn list_environment_variables(&self) -> Vec<&str> {
        let key = self
            .key
            .get_environment_variable()
            .filter(|_| !matches!(self.key, ApiKey::Implicit(_)));
        key.into_iter().chain(self.tls.iter_environment_variables()).collect()
    }
}

impl ApiKey {
    /// Returns the environment variable that supplies the key, explicitly or implicitly.
    pub fn get_environment_variable(&self) -> Option<&str> {
        match self {
            ApiKey::None | ApiKey::Literal(_) => None,
            ApiKey::Variable { name, .. } => Some(name),
            ApiKey::Implicit(name) => Some(name),
        }
    }
}

impl Transport {
    pub fn list_environment_variables(&self) -> Vec<&str> {
        match &self.kind {
            TransportKind::Stdio(server) => server
                .env
                .iter()
                .flat_map(|(_, value)| environment::find_variable_names(value))
                .collect(),
            TransportKind::Streamable(server) | TransportKind::Sse(server) => {
                let headers = server.sensitive_headers.list_environment_variables();
                headers.into_iter().chain(server.tls.iter_environment_variables()).collect()
            }
        }
    }
}

impl SensitiveHeaders {
    pub fn list_environment_variables(&self) -> Vec<&str> {
        match self {
            SensitiveHeaders::Inline(headers) => headers
                .values()
                .filter_map(Value::as_str)
                .flat_map(environment::find_variable_names)
                .collect(),
            SensitiveHeaders::Variable(name) => vec![name],
        }
    }
}

impl TlsConfig {
    fn iter_environment_variables(&self) -> impl Iterator<Item = &str> {
        let files = [&self.key_file, &self.cert_file, &self.ca_file];
        files.into_iter().flatten().flat_map(|file| environment::find_variable_names(file))
    }
}
