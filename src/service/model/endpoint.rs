//! Resolves a config's server and key, and sends requests to that server.

use super::api::{self, WireFormat, chat_completions};
use super::body::RequestBody;
use super::context::is_context_overflow;
use super::repair::{Rejection, Repair, repair_messages, repair_parameters};
use super::tools::ToolAliases;
use super::{ModelOptions, ModelRequest, ModelResponse};
use crate::base::cancel::CancellationToken;
use crate::base::error::{Context, Error, Result};
use crate::base::setting::Setting;
use crate::base::{environment, redact};
use crate::definition::spec::{ApiKey, Endpoint, LlmConfig, ModelApi};
use crate::platform::http::{self, IdleTimeout, Retry, TlsConfig, Url};
use crate::service::local_service::LocalServices;

const OPENAI_URL: &str = "https://api.openai.com/v1";
const ANTHROPIC_URL: &str = "https://api.anthropic.com";
const GEMINI_URL: &str = "https://generativelanguage.googleapis.com/v1beta/openai";
const OLLAMA_PORT: u16 = 11434;
pub const OVERRIDE_KEY_VARIABLE: &str = "HEDDLE_MODEL_KEY";

pub(super) struct Server<'a> {
    /// Without the path of an API.
    pub base_url: Url,
    /// Whether the URL was given without any path.
    is_bare_host: bool,
    pub api: ModelApi,
    can_switch_api: bool,
    /// Whether the server is Ollama, which shortens a long prompt instead of rejecting it.
    pub truncates_silently: bool,
    key: Option<String>,
    /// The variable or field that supplies the key, for the hint after status 401.
    key_source: &'a str,
    tls: Option<&'a TlsConfig>,
    local_services: LocalServices,
    pub retry: Retry<'a>,
    pub idle_timeout: Option<IdleTimeout>,
}

/// The state of one model call, across the requests that it takes.
pub(super) struct ServerCall<'a> {
    pub stream: bool,
    pub request_stream_usage: bool,
    /// The repairs that the server needs. A rejection can add one.
    pub repairs: Vec<Repair>,
    pub body: RequestBody,
    pub cancel: &'a CancellationToken,
}

impl<'a> Server<'a> {
    /// Returns the server of `options.url` if that is set, and then never reads the spec's key.
    /// Otherwise returns the server of `config`. Fails if its URL is invalid or its key is unset.
    pub fn resolve(config: &'a LlmConfig, options: &ModelOptions) -> Result<Self> {
        let (url, api, (key, key_source), tls) = match &options.url {
            Some(url) => {
                let key = (environment::get_variable(OVERRIDE_KEY_VARIABLE), OVERRIDE_KEY_VARIABLE);
                (url.clone(), options.api.unwrap_or_default(), key, None)
            }
            None => {
                let url = resolve_url(config, !matches!(config.key, ApiKey::None))?;
                (url, config.api, resolve_key(&config.key)?, Some(&config.tls))
            }
        };
        // A variable that was filled from a file often ends in a newline.
        let key = key.map(|key| key.trim().to_owned()).filter(|key| !key.is_empty());
        key.as_deref().into_iter().for_each(redact::register_secret);

        let path = url.path().trim_end_matches('/');
        let api_paths =
            [WireFormat::for_api(api).path, WireFormat::for_api(ModelApi::ChatCompletions).path];
        let base_path = api_paths.iter().find_map(|api_path| path.strip_suffix(api_path));
        // Anthropic's SDKs take a base URL without the version.
        let lacks_version =
            api == ModelApi::Anthropic && options.url.is_none() && !path.ends_with("/v1");
        let base_url = match base_path {
            None if lacks_version => url.with_path(&format!("{path}/v1")),
            _ => url.with_path(base_path.unwrap_or(path)),
        };
        Ok(Self {
            base_url,
            is_bare_host: path.is_empty() && !lacks_version,
            api,
            can_switch_api: options.api.is_none(),
            truncates_silently: url.port() == OLLAMA_PORT
                || (options.url.is_none() && config.type_name == "OllamaConfig"),
            key,
            key_source,
            tls,
            local_services: options.local_services.clone(),
            retry: Retry::Never,
            idle_timeout: None,
        })
    }

    /// Returns a string that is equal for equivalent servers. It contains the key.
    pub fn get_identity(&self) -> String {
        let (api_path, key) =
            (WireFormat::for_api(self.api).path, self.key.as_deref().unwrap_or_default());
        format!("{} {api_path} {key}", self.base_url.format_absolute())
    }

    /// Returns the generation parameters of `request` that this server's API does not have.
    pub fn list_omitted_parameters(
        &self,
        request: &ModelRequest,
        repairs: &[Repair],
    ) -> Vec<&'static str> {
        let parameters = chat_completions::build_parameters(request, &[], false);
        let unsupported =
            WireFormat::for_api(self.select_api(repairs)).list_unsupported_parameters();
        unsupported.filter(|key| parameters.get(key).is_some()).collect()
    }

    fn select_api(&self, repairs: &[Repair]) -> ModelApi {
        if repairs.contains(&Repair::UseResponsesApi) { ModelApi::Responses } else { self.api }
    }

    /// Sends `request`, and again after each rejection that has a new repair.
    pub fn send_request(
        &self,
        request: &ModelRequest,
        call: &mut ServerCall<'_>,
        on_text: &dyn Fn(&str),
    ) -> Result<ModelResponse> {
        let aliases = ToolAliases::new(&request.tools);
        let tools: Vec<_> = request.tools.iter().map(|tool| aliases.adapt_tool(tool)).collect();
        let mut previous_error = None;
        loop {
            let api = self.select_api(&call.repairs);
            let format = WireFormat::for_api(api);
            let mut parameters = chat_completions::build_parameters(request, &tools, call.stream);
            if call.request_stream_usage || self.truncates_silently {
                chat_completions::request_stream_usage(&mut parameters);
            }
            // A repair can name a member of either form.
            repair_parameters(&call.repairs, &mut parameters);
            parameters = format.adapt_parameters(parameters, request);
            repair_parameters(&call.repairs, &mut parameters);
            let messages = repair_messages(&call.repairs, &request.messages);
            let body = call.body.encode(api, &aliases, &messages, &parameters);

            let (url, result) = self.post_body(format, body, call.cancel)?;
            let (status, error) = match result {
                Ok(mut http_response) => {
                    let content_type = http_response.get_header("content-type").map(String::from);
                    let response = api::read_response(
                        api,
                        &parameters,
                        content_type.as_deref(),
                        &mut http_response,
                        on_text,
                    );
                    let mut response = response.context(|| url)?;
                    http_response.release_connection();
                    super::markup::extract_think_block(&mut response);
                    super::markup::extract_tool_calls(&mut response, &tools)?;
                    aliases.restore_names(&mut response.tool_calls);
                    return Ok(response);
                }
                Err(failure) => failure,
            };
            let (message, can_switch_api) = (error.message(), self.can_switch_api);
            let rejection = Rejection {
                status,
                message,
                api,
                can_switch_api,
                request,
                parameters: &parameters,
            };
            match rejection.find_repair(&call.repairs) {
                Some(repair) if !error.is_fatal() && !is_context_overflow(&error) => {
                    call.repairs.push(repair);
                    previous_error = Some(error.with_context(url));
                }
                // The server lacks the API that its previous error named, and that error says more.
                _ if status == 404
                    && let Some(error) = previous_error =>
                {
                    return Err(error);
                }
                _ => return Err(error.with_context(url)),
            }
        }
    }

    /// Posts `body`, and returns the URL with the 2xx response or with the status and its error.
    /// A bare host is tried with `/v1`, and after status 404 without it.
    fn post_body(
        &self,
        format: &WireFormat,
        body: &[u8],
        cancel: &CancellationToken,
    ) -> Result<(Url, PostResult)> {
        let post_under = |base_path: &str| {
            let url = self.base_url.with_path(&format!("{base_path}{}", format.path));
            let mut request = self.build_request(format, &url, body);
            request.service = self.local_services.start_for_url(&url, cancel)?;
            let response = http::send_request(&request, cancel).context(|| &url)?;
            let result = if response.is_success() {
                Ok(response)
            } else {
                Err((response.status(), self.read_error(response)))
            };
            Ok::<_, Error>((url, result))
        };
        if !self.is_bare_host {
            return post_under(self.base_url.path().trim_end_matches('/'));
        }
        let first = post_under("/v1")?;
        if !matches!(first.1, Err((404, _))) {
            return Ok(first);
        }
        // If both are 404 the first is more informative: Ollama answers so for a missing model.
        let second = post_under("")?;
        Ok(if matches!(second.1, Err((404, _))) { first } else { second })
    }

    fn build_request<'r>(
        &'r self,
        format: &WireFormat,
        url: &Url,
        body: &'r [u8],
    ) -> http::Request<'r> {
        let mut request = http::Request {
            body: Some(body),
            tls: self.tls,
            retry: self.retry,
            idle_timeout: self.idle_timeout,
            is_idempotent: true,
            ..http::Request::new("POST", url.clone())
        };
        request.set_header("Content-Type", "application/json");
        format.headers.iter().for_each(|(name, value)| request.set_header(name, *value));
        if let Some(key) = &self.key {
            request.set_header("Authorization", format!("Bearer {key}"));
        }
        request
    }

    fn read_error(&self, response: http::Response) -> Error {
        let (status, key_source) = (response.status(), self.key_source);
        let retry_after = response.get_header("retry-after").map(http::format_excerpt);
        let error = response.into_error_with(&api::extract_error_message);
        let hint = match (status, retry_after) {
            _ if error.is_fatal() => return error,
            (401 | 403, _) if self.key.is_some() => format!("check the key in {key_source}"),
            (401 | 403, _) => format!("no key was sent; give one in {key_source}"),
            (300..=399, _) => "use the URL that it redirects to, which is often https".into(),
            (404, _) => "check the URL and the model name".into(),
            (429 | 503, Some(delay)) => format!("try later; the server sent Retry-After: {delay}"),
            (408 | 429 | 502..=504 | 529, _) => format!("try later, or raise {}", Setting::Retries),
            _ => return error,
        };
        error.with_hint(hint)
    }
}

type PostResult = Result<http::Response, (u16, Error)>;

/// Parses a model server's URL. Without a scheme it is http, unless that would send a key
/// unencrypted to the default port of a domain name, where servers only redirect to https.
pub fn parse_model_url(text: &str, has_key: bool) -> Result<Url> {
    let url = Url::parse_or_http(text)?;
    let is_domain = url.host().contains('.') && url.ip().is_none() && !url.is_loopback();
    let lacks_port =
        text.split(['/', '?']).next().is_some_and(|authority| !authority.contains(':'));
    if has_key && is_domain && lacks_port {
        Url::parse(&format!("https://{}", text.trim()))
    } else {
        Ok(url)
    }
}

fn resolve_url(config: &LlmConfig, has_key: bool) -> Result<Url> {
    let read_variable = |name: &str, default: &str| {
        parse_model_url(environment::get_variable(name).as_deref().unwrap_or(default), has_key)
            .context(|| name)
    };
    let LlmConfig { type_name, name, .. } = config;
    match &config.endpoint {
        Endpoint::OpenAi => read_variable("OPENAI_BASE_URL", OPENAI_URL),
        Endpoint::Anthropic => read_variable("ANTHROPIC_BASE_URL", ANTHROPIC_URL),
        Endpoint::Gemini => Url::parse(GEMINI_URL),
        Endpoint::Url(url) if url.starts_with('$') => {
            Err(Error::new(format!("the url of {name:?} cannot be an environment variable"))
                .with_hint("write a URL there, and override it with HEDDLE_MODEL_URL"))
        }
        Endpoint::Url(url) => {
            parse_model_url(url, has_key).context(|| format!("the url of {name:?}"))
        }
        Endpoint::Override | Endpoint::Plugin(_) => {
            Err(Error::new(format!("{type_name} {name:?} has no URL that heddle can call"))
                .with_hint(format!("give a server with {}", Setting::ModelUrl)))
        }
    }
}

/// Returns the key, if there is one, and the name of its source. Fails if its variable is unset.
fn resolve_key(key: &ApiKey) -> Result<(Option<String>, &str)> {
    let add_hint = |error: Error, variable: &str| {
        error.with_hint(format!(
            "export {variable}=..., or use another server with {}",
            Setting::ModelUrl
        ))
    };
    let variable = match key {
        ApiKey::None => return Ok((None, "api_key")),
        ApiKey::Literal(key) => return Ok((Some(key.clone()), "api_key")),
        ApiKey::Variable { name, fallback: Some(fallback) }
            if environment::get_variable(name).is_none() =>
        {
            if environment::get_variable(fallback).is_none() {
                return Err(add_hint(
                    Error::new(format!("neither {name} nor {fallback} is set")),
                    fallback,
                ));
            }
            fallback
        }
        ApiKey::Variable { name, .. } => name.as_str(),
        ApiKey::Implicit(name) => name,
    };
    let key = environment::require_variable(variable).map_err(|error| add_hint(error, variable))?;
    Ok((Some(key), variable))
}
