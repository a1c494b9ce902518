//! Model calls: to servers through three APIs, to provider plugins, and to recordings.

mod api;
mod attachment;
mod body;
mod builder;
mod context;
mod endpoint;
mod fields;
mod markup;
mod message;
mod profile;
mod provider;
mod recording;
mod repair;
mod request;
mod response;
mod span;
mod tools;
mod usage;

pub use api::read_response;
pub use attachment::Attachment;
pub use context::is_context_overflow;
pub use endpoint::{OVERRIDE_KEY_VARIABLE, parse_model_url};
pub use message::{Message, Role, ToolCall, ToolSpec};
pub use profile::ServerProfiles;
pub use recording::{Recorder, Replay};
pub use request::ModelRequest;
pub use response::ModelResponse;
pub use usage::TokenUsage;

use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::base::cancel::CancellationToken;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::event::{Event, EventSink, NodeEvent, NodeRef, Operation, SpanAttributes};
use crate::base::setting::Setting;
use crate::base::text;
use crate::definition::spec::{
    Endpoint, GenerationParameters, LlmConfig, ModelApi, PluginComponent,
};
use crate::lock;
use crate::platform::http::{IdleTimeout, Retry, Url};
use crate::service::local_service::LocalServices;
use crate::service::plugin::{HostCallbacks, PluginProcesses};
use body::{BodyCache, RequestBody};
use endpoint::{Server, ServerCall};
use markup::DeltaFilter;
use response::StopReason;

const DEFAULT_RETRIES: u32 = 2;
const IDLE_TIMEOUT: IdleTimeout = IdleTimeout {
    duration: Duration::from_secs(600),
    hint: "give the run a timeout, which replaces this limit",
};
const PROBE_IDLE_TIMEOUT: IdleTimeout = IdleTimeout {
    duration: Duration::from_secs(60),
    hint: "try again when the server is less busy",
};

/// The settings of a run's model calls. Clones share the recording, the replay and the profiles.
#[derive(Clone, Default)]
pub struct ModelOptions {
    /// Replaces every `model_id`.
    pub model: Option<String>,
    /// Receives every call that would go to a server.
    pub url: Option<Url>,
    /// The API of the server at `url`. By default that is chat completions.
    pub api: Option<ModelApi>,
    /// Overrides each config's `retry_policy`.
    pub retries: Option<u32>,
    /// Whether streamed replies must include their token counts.
    pub request_stream_usage: bool,
    /// Whether the run has a timeout, which then replaces the idle timeout.
    pub has_run_timeout: bool,
    pub recorder: Option<Arc<Recorder>>,
    pub replay: Option<Arc<Replay>>,
    /// No call starts once the run has used this many input and output tokens.
    pub token_budget: Option<u64>,
    /// Sent with the input of every agent and LlmNode.
    pub attachments: Vec<Attachment>,
    pub profiles: ServerProfiles,
    /// The servers that `service://` URLs address.
    pub local_services: LocalServices,
}

impl ModelOptions {
    /// Completes the recording and the replay after the last run that uses them. Fails if the
    /// recording cannot be written or the replay has unused lines.
    pub fn finish(&self) -> Result<()> {
        self.recorder.as_deref().map_or(Ok(()), Recorder::flush)?;
        self.replay.as_deref().map_or(Ok(()), Replay::check_fully_consumed)
    }
}

/// Makes the model calls of one run.
pub struct ModelClient {
    options: ModelOptions,
    token_usage: Mutex<TokenUsage>,
    /// The attachments of the checkpoint that the run resumed from.
    restored_attachments: OnceLock<Vec<Attachment>>,
    bodies: BodyCache,
}

/// The node that makes a call, and the services that the call uses.
#[derive(Clone, Copy)]
pub struct CallContext<'a> {
    pub node: NodeRef<'a>,
    pub sink: EventSink<'a>,
    /// Whether to request a stream and emit its text.
    pub stream: bool,
    pub plugins: &'a PluginProcesses,
    pub host: &'a dyn HostCallbacks,
    pub cancel: &'a CancellationToken,
}

impl CallContext<'_> {
    fn emit_event(&self, event: NodeEvent<'_>) {
        (self.sink)(Event::Node(self.node, event));
    }

    fn emit_text(&self, text: &str) {
        if self.stream && !text.is_empty() {
            self.emit_event(NodeEvent::Delta(text));
        }
    }
}

impl ModelClient {
    pub fn new(options: ModelOptions) -> Self {
        Self {
            options,
            token_usage: Mutex::default(),
            restored_attachments: OnceLock::new(),
            bodies: BodyCache::default(),
        }
    }

    /// Returns the tokens that the run has used, estimated where a server reported none.
    pub fn get_token_usage(&self) -> TokenUsage {
        *lock(&self.token_usage)
    }

    /// Marks the last user message as the current input and adds the run's attachments to it,
    /// unless `messages` already has an input.
    pub fn mark_input(&self, messages: &mut [Message]) {
        if !messages.iter().any(|message| message.is_input)
            && let Some(input) = messages.iter_mut().rfind(|message| message.role == Role::User)
        {
            input.is_input = true;
            input.attachments.extend(self.list_attachments());
        }
    }

    /// Returns the restored attachments, followed by the new ones of the options.
    fn list_attachments(&self) -> Vec<Attachment> {
        let restored = self.restored_attachments.get().map_or(&[][..], Vec::as_slice);
        let added = self.options.attachments.iter().filter(|added| !restored.contains(added));
        restored.iter().chain(added).cloned().collect()
    }

    /// Returns what a checkpoint must hold for a resumed run: the attachments, and the tokens
    /// used if there is a budget. Returns `None` if there is neither.
    pub fn save_state(&self) -> Option<Value> {
        let mut state = Value::Null;
        fields::set_list(&mut state, "attachments", &self.list_attachments(), Attachment::to_json);
        let usage = self.options.token_budget.map(|_| self.get_token_usage().to_json());
        fields::set_optional(&mut state, "usage", usage);
        Some(state).filter(Value::is_object)
    }

    /// Restores the result of [`Self::save_state`], or null. Fails if it is malformed.
    pub fn restore_state(&self, state: &Value) -> Result<()> {
        let attachments =
            fields::parse_list(&state["attachments"], "attachments", Attachment::from_json)?;
        self.restored_attachments.get_or_init(|| attachments);
        let [input_tokens, output_tokens] = ["prompt_tokens", "completion_tokens"]
            .map(|key| state["usage"][key].as_u64().unwrap_or_default());
        *lock(&self.token_usage) = TokenUsage { input_tokens, output_tokens };
        Ok(())
    }

    /// Returns a request to the model of `config`, with its generation parameters and no tools.
    pub fn create_request(&self, config: &LlmConfig, messages: Vec<Message>) -> ModelRequest {
        let model_id = config.model_id.as_deref().map(|id| match config.endpoint {
            Endpoint::Gemini => id.trim_prefix("gemini/"),
            _ => id,
        });
        let model = self.options.model.as_deref().or(model_id).map(String::from);
        ModelRequest {
            model,
            messages,
            generation: config.generation.clone(),
            ..ModelRequest::default()
        }
    }

    /// Makes one call, emits its events and records it. Fails if the token budget is spent or the
    /// call fails. The caller checks the reply with [`ModelResponse::check_complete`].
    pub fn call_model(
        &self,
        config: &LlmConfig,
        request: &ModelRequest,
        call: CallContext<'_>,
    ) -> Result<ModelResponse> {
        let ModelOptions { recorder, replay, .. } = &self.options;
        self.check_token_budget()?;
        let started_at = Instant::now();
        let is_recorded = recorder.is_some() || replay.is_some();
        let recorded_request = if is_recorded {
            recording::to_recorded_request(request, call.stream)
        } else {
            Value::Null
        };
        let model = request.model.as_deref().unwrap_or(&config.name);
        call.emit_event(NodeEvent::SpanStart(Operation::Chat, model));
        let result = match replay {
            Some(replay) => {
                let warn = |message: &str| call.emit_event(NodeEvent::Warning(message));
                replay.replay_call(call.node, &recorded_request, &warn).inspect(|response| {
                    self.count_tokens(request, response);
                    call.emit_text(&response.content);
                })
            }
            None => self.call_live_model(config, request, call),
        };
        let result = result.map_err(|error| error.with_default_kind(ErrorKind::Model));
        let build_attributes = |include_content| {
            let is_remote = replay.is_none() && !matches!(config.endpoint, Endpoint::Plugin(_));
            let server = is_remote.then(|| self.resolve_server(config).ok()).flatten();
            let server = server.as_ref().map(|server| (server.api, &server.base_url));
            span::build_span_attributes(
                config,
                server,
                request,
                result.as_ref().ok(),
                include_content,
            )
        };
        call.emit_event(NodeEvent::SpanEnd(
            result.as_ref().err(),
            SpanAttributes(&build_attributes),
        ));
        if result.as_ref().is_err_and(|error| !error.is_recoverable()) {
            return result;
        }
        call.emit_event(NodeEvent::ModelCall {
            model,
            duration_ms: started_at.elapsed().as_millis() as u64,
            usage: result.as_ref().map_or(&Value::Null, |response| &response.usage),
        });
        if let Some(recorder) = recorder {
            recorder.record_call(call.node, recorded_request, &result)?;
        }
        let mut response = result?;
        if response.get_stop_reason() == StopReason::Truncated
            && let Some(last_call) = response.tool_calls.last_mut()
        {
            // Blank arguments would count as `{}`, and the tool would run without its arguments.
            if last_call.arguments.trim().is_empty() {
                last_call.arguments = "{".into();
            }
            call.emit_event(NodeEvent::Warning(
                "the model's tool calls were truncated: raise max_tokens, or shorten the prompt",
            ));
        }
        Ok(response)
    }

    /// Calls the provider or server of `config`, with the repairs and trimming that it needs.
    fn call_live_model(
        &self,
        config: &LlmConfig,
        request: &ModelRequest,
        call: CallContext<'_>,
    ) -> Result<ModelResponse> {
        let options = &self.options;
        let backend = match &config.endpoint {
            Endpoint::Plugin(provider) => Backend::Provider(provider),
            _ => Backend::Server(Box::new(self.resolve_server(config)?)),
        };
        let identity = match &backend {
            Backend::Provider(provider) => provider.type_name.clone(),
            Backend::Server(server) => server.get_identity(),
        };
        let profile_key = format!("{identity} {}", request.model.as_deref().unwrap_or_default());
        let (mut repairs, mut max_size) = (Vec::new(), None);
        options.profiles.update_profile(&profile_key, &mut |profile| {
            (repairs, max_size) = (profile.repairs.clone(), profile.max_request_size);
        });
        let known_repair_count = repairs.len();
        let mut server_call = ServerCall {
            stream: call.stream,
            request_stream_usage: options.request_stream_usage
                || request.needs_usage
                || options.recorder.is_some()
                || options.token_budget.is_some(),
            repairs,
            body: self.bodies.take_body(&request.messages),
            cancel: call.cancel,
        };

        let warn_once = |warning: &str| {
            if options.profiles.mark_reported(&profile_key, warning) {
                call.emit_event(NodeEvent::Warning(warning));
            }
        };
        let (mut response, is_trimmed) =
            context::send_within_context(request, &mut max_size, &mut |request| {
                self.check_token_budget()?;
                let emit_text = |text: &str| call.emit_text(text);
                let filter = DeltaFilter::new(&emit_text);
                let on_text = |text: &str| filter.push_text(text);
                let response = match &backend {
                    Backend::Provider(provider) => {
                        provider::call_provider(provider, request, call, &on_text)
                    }
                    Backend::Server(server) => {
                        server.send_request(request, &mut server_call, &on_text)
                    }
                }?;
                filter.finish(&response.content);
                self.count_tokens(request, &response);
                if matches!(&backend, Backend::Server(server) if server.truncates_silently) {
                    context::check_prompt_was_read(request, &response, &warn_once)?;
                }
                Ok(response)
            })?;
        tools::make_calls_unique(&mut response.tool_calls, &request.messages);

        let ServerCall { repairs, body, .. } = server_call;
        if !response.tool_calls.is_empty() {
            self.bodies.store_body(body);
        }
        let new_repairs = &repairs[known_repair_count..];
        options.profiles.update_profile(&profile_key, &mut |profile| {
            profile.repairs.retain(|repair| !new_repairs.contains(repair));
            profile.repairs.extend_from_slice(new_repairs);
            profile.max_request_size = max_size.or(profile.max_request_size);
        });
        let trim_warning = "the conversation exceeds the model's context window, so the model \
                            receives shortened tool results or only the latest turns";
        let warnings = new_repairs.iter().filter_map(|repair| repair.format_warning(request));
        warnings
            .chain(is_trimmed.then(|| trim_warning.into()))
            .for_each(|warning| warn_once(&warning));
        if let Backend::Server(server) = &backend
            && let omitted @ [_, ..] = &server.list_omitted_parameters(request, &repairs)[..]
        {
            let notice = format!(
                "not sent, because the model's API lacks them: {}",
                text::format_quoted_list(omitted)
            );
            if options.profiles.mark_reported(&profile_key, &notice) {
                call.emit_event(NodeEvent::Notice(&notice));
            }
        }
        Ok(response)
    }

    fn resolve_server<'a>(&self, config: &'a LlmConfig) -> Result<Server<'a>> {
        let mut server = Server::resolve(config, &self.options)?;
        server.idle_timeout = (!self.options.has_run_timeout).then_some(IDLE_TIMEOUT);
        server.retry = match (self.options.retries, &config.retry) {
            (None, Some(policy)) => Retry::Policy(policy),
            (retries, _) => Retry::Model(retries.unwrap_or(DEFAULT_RETRIES)),
        };
        Ok(server)
    }

    fn count_tokens(&self, request: &ModelRequest, response: &ModelResponse) {
        let usage = TokenUsage::from_call(request, response);
        lock(&self.token_usage).add(usage);
    }

    /// Fails if the token budget is spent. No retry or catch node may handle that error.
    fn check_token_budget(&self) -> Result<()> {
        let used_count = self.get_token_usage().get_total();
        match self.options.token_budget {
            Some(budget) if used_count >= budget => {
                let message = format!(
                    "the run has used {used_count} tokens, and its token budget is {budget}"
                );
                Err(Error::with_kind(ErrorKind::Cancelled, message)
                    .with_hint(format!("raise {}", Setting::TokenBudget)))
            }
            _ => Ok(()),
        }
    }

    /// Requests one token from each distinct server model. Returns each model's name and result.
    pub fn probe_models(
        &self,
        configs: &[Arc<LlmConfig>],
        cancel: &CancellationToken,
    ) -> Vec<(String, Result<()>)> {
        let (mut probed, mut results) = (Vec::new(), Vec::new());
        for config in
            configs.iter().filter(|config| !matches!(config.endpoint, Endpoint::Plugin(_)))
        {
            let mut request = self.create_request(config, vec![Message::new(Role::User, "Hello")]);
            request.generation = GenerationParameters {
                max_tokens: Some(1.into()),
                ..GenerationParameters::default()
            };
            let model = request.model.clone().unwrap_or_default();
            let server = Server::resolve(config, &self.options);
            let key = format!(
                "{} {model}",
                server.as_ref().map_or_else(Error::to_string, Server::get_identity)
            );
            if probed.contains(&key) {
                continue;
            }
            probed.push(key);
            let result = server.and_then(|mut server| {
                server.idle_timeout = Some(PROBE_IDLE_TIMEOUT);
                let (repairs, body) = (Vec::new(), RequestBody::default());
                let mut call = ServerCall {
                    stream: false,
                    request_stream_usage: false,
                    repairs,
                    body,
                    cancel,
                };
                server.send_request(&request, &mut call, &|_| {}).map(drop)
            });
            results.push((model, result));
        }
        results
    }

    /// Calls [`ModelOptions::finish`].
    pub fn finish(&self) -> Result<()> {
        self.options.finish()
    }
}

enum Backend<'a> {
    Provider(&'a PluginComponent),
    Server(Box<Server<'a>>),
}
