//! Reads an LLM config: its endpoint, API key and generation parameters.

use crate::base::environment;
use crate::base::json::Object;
use crate::base::setting::Setting;
use crate::format::document::size::MEMBER_BYTES;
use std::sync::Arc;

use serde_json::Number;

use super::class::ExpectedClass;
use super::field::{Field, SensitiveField};
use super::reader::{RawComponent, Reader};
use super::{ApiKey, Endpoint, GenerationParameters, LlmConfig, ModelApi, TlsConfig};

const OPENAI_KEY: &str = "OPENAI_API_KEY";
const GEMINI_KEY: &str = "GEMINI_API_KEY";
const ANTHROPIC_KEY: &str = "ANTHROPIC_API_KEY";
/// The members of a request body that a generation parameter cannot replace.
const RESERVED_PARAMETERS: [&str; 7] =
    ["model", "messages", "input", "instructions", "system", "tools", "stream"];
/// The generation parameters that Agent Spec defines.
const GENERATION_PARAMETERS: [&str; 3] = ["temperature", "max_tokens", "top_p"];

impl<'a> Reader<'a> {
    pub fn read_llm_config(&mut self, field: Field<'a>) -> Option<Arc<LlmConfig>> {
        self.read_component(field, ExpectedClass::MODEL)
            .and_then(|component| self.read_cached(component, Self::parse_llm_config))
    }

    fn parse_llm_config(&mut self, component: RawComponent<'a>) -> Option<LlmConfig> {
        let model_id = match component.plugin {
            Some(_) => self.read_string_field(component, "model_id"),
            None => Some(self.require_string_field(component, "model_id")),
        };
        let generation = self.read_generation_parameters(component);
        let (endpoint, key) = self.read_endpoint(component)?;
        let api = self.read_api(component, &endpoint);
        let (retry, tls) = match endpoint {
            Endpoint::Override | Endpoint::Plugin(_) => (None, TlsConfig::default()),
            _ => (self.read_retry_policy(component), self.read_tls(component)),
        };
        let (type_name, name) = (component.label.type_name.into(), component.to_name());
        Some(LlmConfig { type_name, name, model_id, endpoint, api, key, generation, retry, tls })
    }

    fn read_api(&mut self, component: RawComponent<'a>, endpoint: &Endpoint) -> ModelApi {
        if !matches!(endpoint, Endpoint::OpenAi | Endpoint::Anthropic | Endpoint::Url(_)) {
            return ModelApi::default();
        }
        match self.get_field(component, "api_type").and_then(|field| field.node.as_text()) {
            Some("responses") => ModelApi::Responses,
            Some("chat_completions") => ModelApi::ChatCompletions,
            _ if self.read_provider(component) == "anthropic" => ModelApi::Anthropic,
            _ => ModelApi::ChatCompletions,
        }
    }

    /// Returns the lowercase name of whoever serves a generic `LlmConfig`, or an empty string.
    fn read_provider(&mut self, component: RawComponent<'a>) -> String {
        if component.label.type_name != "LlmConfig" {
            return String::new();
        }
        self.read_string_field(component, "api_provider")
            .or_else(|| self.read_string_field(component, "provider"))
            .map_or_default(|provider| provider.to_ascii_lowercase())
    }

    fn read_endpoint(&mut self, component: RawComponent<'a>) -> Option<(Endpoint, ApiKey)> {
        if component.plugin.is_some() {
            return Some((
                Endpoint::Plugin(Box::new(self.read_plugin_component(component)?)),
                ApiKey::None,
            ));
        }
        let url = match component.label.type_name {
            "GeminiConfig" => return self.read_gemini_endpoint(component),
            "OciGenAiConfig" | "DbmsVectorChainLlmConfig" => {
                return Some(self.require_model_url_override(component, ""));
            }
            "LlmConfig" => {
                let provider = self.read_provider(component);
                match self.read_string_field(component, "url") {
                    None if provider == "anthropic" => {
                        return Some((
                            Endpoint::Anthropic,
                            self.read_api_key(component, Some(ANTHROPIC_KEY)),
                        ));
                    }
                    None if provider != "openai" => {
                        return Some(self.require_model_url_override(component, ""));
                    }
                    url => url,
                }
            }
            type_name => {
                if let Some(api_type) = self.get_field(component, "api_type") {
                    self.read_choice(api_type, &["chat_completions", "responses"]);
                }
                (type_name != "OpenAiConfig").then(|| self.require_string_field(component, "url"))
            }
        };
        Some(match url {
            Some(url) => (Endpoint::Url(url), self.read_api_key(component, None)),
            None => (Endpoint::OpenAi, self.read_api_key(component, Some(OPENAI_KEY))),
        })
    }

    fn read_gemini_endpoint(&mut self, component: RawComponent<'a>) -> Option<(Endpoint, ApiKey)> {
        let auth = self.require_field(component, "auth")?;
        let auth = self.read_component(auth, ExpectedClass::GEMINI_AUTH)?;
        if auth.label.type_name != "GeminiAIStudioAuthConfig" {
            return Some(
                self.require_model_url_override(component, &format!(" with {}", auth.label)),
            );
        }
        let key_owner = if auth.node.get_field("api_key").is_some() { auth } else { component };
        Some((Endpoint::Gemini, self.read_api_key(key_owner, Some(GEMINI_KEY))))
    }

    /// Reports an unsupported provider unless the model URL is overridden. `detail` extends the message.
    fn require_model_url_override(
        &mut self,
        component: RawComponent<'a>,
        detail: &str,
    ) -> (Endpoint, ApiKey) {
        if !self.has_model_url_override {
            let error =
                component.node.new_error(format!("heddle cannot call {}{detail}", component.label));
            self.report_error(error.with_hint(format!(
                "use a config with the \"url\" of a supported model API, or set {}",
                Setting::ModelUrl
            )));
        }
        (Endpoint::Override, ApiKey::None)
    }

    fn read_api_key(
        &mut self,
        component: RawComponent<'a>,
        implicit: Option<&'static str>,
    ) -> ApiKey {
        let declared_key = match self.get_sensitive_field(component, "api_key") {
            SensitiveField::Redacted(name) => return ApiKey::Variable { name, fallback: implicit },
            SensitiveField::Present(field) => self.read_string(field).filter(|key| !key.is_empty()),
            SensitiveField::Absent => None,
        };
        match declared_key.map(|key| (key, parse_variable_reference(key))) {
            Some((_, Some(name))) => ApiKey::Variable { name: name.into(), fallback: None },
            Some((key, None)) => ApiKey::Literal(key.into()),
            None => implicit.map_or(ApiKey::None, ApiKey::Implicit),
        }
    }

    fn read_generation_parameters(&mut self, component: RawComponent<'a>) -> GenerationParameters {
        let parameters = self.get_field(component, "default_generation_parameters");
        let Some(parameters) = parameters.and_then(|field| self.expect_object(field)) else {
            return GenerationParameters::default();
        };
        let [temperature, max_tokens, top_p] =
            GENERATION_PARAMETERS.map(|name| self.read_numeric_parameter(parameters, name));
        let standard_values = GENERATION_PARAMETERS.map(|name| parameters.node.get_field(name));
        let mut extra = Object::new();
        for (key, (name, value)) in parameters.node.keys().zip(parameters.node.members()) {
            if component.plugin.is_some()
                || value.is_null()
                || standard_values.contains(&Some(value))
            {
                continue;
            }
            if RESERVED_PARAMETERS.contains(&name) {
                let warning = key.new_error(format!("{key} in {parameters} is not sent"));
                self.warnings
                    .add(warning.with_hint("heddle sets that member of the request itself"));
            } else {
                let size = MEMBER_BYTES + name.len() + value.estimate_size();
                if self.charge_memory(2 * size, value).is_none() {
                    break;
                }
                extra.insert(name.into(), value.to_value());
            }
        }
        GenerationParameters { temperature, max_tokens, top_p, extra }
    }

    fn read_numeric_parameter(&mut self, parameters: Field<'a>, name: &'a str) -> Option<Number> {
        let field = self.get_member(parameters, name)?;
        self.ok_or_report(field.node.expect_number(field))?;
        field.node.to_value().as_number().cloned()
    }
}

/// Returns `NAME` if `key` is exactly `$NAME` or `${NAME}`.
pub fn parse_variable_reference(key: &str) -> Option<&str> {
    environment::find_variable_names(key)
        .next()
        .filter(|name| key == format!("${name}") || key == format!("${{{name}}}"))
}
