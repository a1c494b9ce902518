//! The external endpoints of a spec: models, HTTP requests and MCP servers.

use std::time::Duration;

use serde_json::{Number, Value};

use super::PluginComponent;
use crate::base::json::Object;
pub use crate::platform::http::{RetryPolicy, TlsConfig};

#[derive(Debug)]
pub struct LlmConfig {
    pub type_name: String,
    pub name: String,
    /// `None` only for a provider that a plugin implements.
    pub model_id: Option<String>,
    pub endpoint: Endpoint,
    pub api: ModelApi,
    pub key: ApiKey,
    pub generation: GenerationParameters,
    pub retry: Option<RetryPolicy>,
    pub tls: TlsConfig,
}

#[derive(Debug)]
pub enum Endpoint {
    /// `$OPENAI_BASE_URL`, or else OpenAI's URL.
    OpenAi,
    /// `$ANTHROPIC_BASE_URL`, or else Anthropic's URL.
    Anthropic,
    Gemini,
    /// The `url` field of the config, unmodified.
    Url(String),
    /// An unsupported provider, which requires the user's model URL override.
    Override,
    Plugin(Box<PluginComponent>),
}

/// The wire protocol of a model server.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ModelApi {
    #[default]
    ChatCompletions,
    Responses,
    Anthropic,
}

#[derive(Debug)]
pub enum ApiKey {
    None,
    Literal(String),
    /// Read from the environment variable `name`, or from `fallback` if `name` is unset.
    Variable {
        name: String,
        fallback: Option<&'static str>,
    },
    /// Read from the provider's default environment variable, which the spec does not name.
    Implicit(&'static str),
}

#[derive(Clone, Debug, Default)]
pub struct GenerationParameters {
    pub temperature: Option<Number>,
    pub max_tokens: Option<Number>,
    pub top_p: Option<Number>,
    /// The other parameters, which are copied into the request body.
    pub extra: Object,
}

/// Headers whose values are excluded from messages, events and sessions.
#[derive(Debug)]
pub enum SensitiveHeaders {
    /// Values may contain `$NAME`.
    Inline(Object),
    /// The name of an environment variable that contains the headers as a JSON object.
    Variable(String),
}

/// The request of an ApiNode or a RemoteTool, with its placeholders unfilled.
#[derive(Debug)]
pub struct RequestTemplate {
    pub url: String,
    pub method: String,
    pub query: Object,
    pub headers: Object,
    pub sensitive_headers: SensitiveHeaders,
    pub data: Value,
    pub allow_list: Option<Vec<String>>,
    pub retry: Option<RetryPolicy>,
}

/// An MCP transport. References to one component share one `Arc`, and therefore one connection.
#[derive(Debug)]
pub struct Transport {
    pub type_name: String,
    pub name: String,
    pub read_timeout: Duration,
    pub kind: TransportKind,
}

#[derive(Debug)]
pub enum TransportKind {
    Stdio(StdioServer),
    Streamable(RemoteServer),
    Sse(RemoteServer),
}

#[derive(Debug)]
pub struct StdioServer {
    pub command: String,
    pub args: Vec<String>,
    /// Values may contain `$NAME`.
    pub env: Vec<(String, String)>,
    pub cwd: Option<String>,
}

#[derive(Debug)]
pub struct RemoteServer {
    pub url: String,
    pub headers: Object,
    pub sensitive_headers: SensitiveHeaders,
    pub tls: TlsConfig,
    pub retry: Option<RetryPolicy>,
}
