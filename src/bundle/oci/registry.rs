//! Authenticated requests to one repository of a registry.

use std::cell::{OnceCell, RefCell};

use super::docker_config::{self, Credentials};
use super::{LOGIN_HINT, OciReference};
use crate::base::error::{Context, Error, Result};
use crate::base::redact;
use crate::base::setting::Setting;
use crate::bundle::cache::Cache;
use crate::bundle::source::SourceContext;
use crate::format::document;
use crate::platform::http::{self, Request, Response, Retry, Url, percent_encode};

const RETRY_COUNT: u32 = 2;

pub struct Registry<'a> {
    /// `/v2/NAME/`, against which the API's paths resolve.
    base_url: Url,
    host: &'a str,
    /// The access that tokens are requested for.
    scope: String,
    context: SourceContext<'a>,
    pub cache: Option<Cache>,
    credentials: OnceCell<Result<Credentials>>,
    /// The `Authorization` header. The outer `None` means that no request has been sent.
    authorization: RefCell<Option<Option<String>>>,
}

impl<'a> Registry<'a> {
    /// `actions` is `pull` or `pull,push`. Sends no request.
    pub fn new(
        reference: &'a OciReference,
        actions: &str,
        context: SourceContext<'a>,
    ) -> Result<Self> {
        let (mut host, mut repository) = (reference.host.as_str(), reference.repository.clone());
        if docker_config::is_docker_hub(host) {
            host = "registry-1.docker.io";
            repository.insert_str(0, if repository.contains('/') { "" } else { "library/" });
        }
        let mut base_url = Url::parse(&format!("http://{host}/v2/{repository}/"))?;
        if !base_url.is_loopback() && !context.options.is_plain_http {
            base_url = Url::parse(&format!("https://{host}/v2/{repository}/"))?;
        }
        Ok(Self {
            base_url,
            host,
            scope: format!("repository:{repository}:{actions}"),
            context,
            cache: context.open_cache(),
            credentials: OnceCell::new(),
            authorization: RefCell::default(),
        })
    }

    /// Returns a request for `path`, which is relative to the repository.
    pub fn create_request<'r>(&self, method: &'r str, path: &str) -> Result<Request<'r>> {
        create_request(method, self.base_url.join(path)?)
    }

    /// Sends `request`, follows redirects and answers one authentication challenge. Returns the
    /// response and its URL. Fails on a status of 400 or more that is not in `allowed_statuses`.
    pub fn send_request(
        &self,
        request: &Request<'_>,
        allowed_statuses: &[u16],
    ) -> Result<(Response, Url)> {
        // Remembering the challenge saves a rejected request in every later run.
        let challenge_key = format!("oci-challenge {}", self.base_url.with_path("/"));
        if self.authorization.borrow().is_none() {
            let challenge = self.cache.as_ref().and_then(|cache| cache.read_record(&challenge_key));
            let authorization =
                challenge.and_then(|challenge| self.answer_challenge(&challenge).ok()?);
            self.authorization.replace(Some(authorization));
        }
        let (mut response, mut url) = self.send_authorized(request)?;
        if response.status() == 401 && url.is_same_origin(&self.base_url) {
            let challenge = select_challenge(&response);
            if let Some(authorization) = self.answer_challenge(&challenge)? {
                self.cache.iter().for_each(|cache| cache.write_record(&challenge_key, &challenge));
                self.authorization.replace(Some(Some(authorization)));
                (response, url) = self.send_authorized(request)?;
            }
        }
        if response.status() < 400 || allowed_statuses.contains(&response.status()) {
            return Ok((response, url));
        }
        Err(self.read_error(response))
    }

    fn send_authorized(&self, request: &Request<'_>) -> Result<(Response, Url)> {
        let mut request = request.clone();
        if self.base_url.is_https() && !request.url.is_https() {
            return Err(Error::new(format!(
                "the registry gave an upload URL without https ({})",
                request.url
            ))
            .with_hint("its reverse proxy must set X-Forwarded-Proto"));
        }
        if let Some(Some(authorization)) = &*self.authorization.borrow()
            && request.url.is_same_origin(&self.base_url)
        {
            request.set_header("Authorization", authorization);
        }
        http::send_following_redirects(request, self.context.cancel).map_err(|error| {
            // curl's exit code 35 is a failed TLS handshake.
            match error.message().contains("curl: (35)") {
                true => error
                    .with_hint(format!("if the registry has no TLS, add {}", Setting::PlainHttp)),
                false => error,
            }
        })
    }

    fn get_credentials(&self) -> Result<&Credentials> {
        let credentials = self
            .credentials
            .get_or_init(|| docker_config::find_credentials(self.host, self.context));
        credentials.as_ref().map_err(Error::clone)
    }

    /// Returns the `Authorization` header for `challenge`, or `None` if there is none to send.
    fn answer_challenge(&self, challenge: &str) -> Result<Option<String>> {
        let scheme = challenge.split(' ').next().unwrap_or_default().to_ascii_lowercase();
        Ok(match (scheme.as_str(), self.get_credentials()?) {
            ("basic", Credentials::Basic(encoded)) => Some(format!("Basic {encoded}")),
            ("bearer", credentials) => {
                let token = self
                    .request_token(challenge, credentials)
                    .context(|| "the registry's token service")?;
                redact::register_secret(&token);
                Some(format!("Bearer {token}"))
            }
            _ => None,
        })
    }

    fn request_token(&self, challenge: &str, credentials: &Credentials) -> Result<String> {
        let mut realm =
            Url::parse(&get_challenge_parameter(challenge, "realm").unwrap_or_default())?;
        let allows_http = self.context.options.is_plain_http
            || (realm.is_loopback() && self.base_url.is_loopback());
        if !realm.is_https() && !allows_http {
            return Err(Error::new(format!("{realm} does not use https"))
                .with_hint(format!("{} allows that", Setting::PlainHttp)));
        }
        // The first challenge of a push names only `pull`, so the scope does not come from it.
        let mut parameters = format!("scope={}", percent_encode(&self.scope));
        if let Some(service) = get_challenge_parameter(challenge, "service") {
            parameters += &format!("&service={}", percent_encode(&service));
        }
        let response = if let Credentials::IdentityToken(token) = credentials {
            parameters += &format!(
                "&grant_type=refresh_token&client_id=heddle&refresh_token={}",
                percent_encode(token)
            );
            let mut request =
                Request { body: Some(parameters.as_bytes()), ..create_request("POST", realm)? };
            request.set_header("Content-Type", "application/x-www-form-urlencoded");
            // A redirect is not followed, because the body holds the secret.
            http::send_request(&request, self.context.cancel)?
        } else {
            realm.append_query(&parameters);
            let mut request = create_request("GET", realm)?;
            if let Credentials::Basic(encoded) = credentials {
                request.set_header("Authorization", format!("Basic {encoded}"));
            }
            http::send_following_redirects(request, self.context.cancel)?.0
        };
        if !response.is_success() {
            return Err(self.read_error(response));
        }
        let reply = document::parse_json_lossy(&response.read_body(1)?).unwrap_or_default();
        let get_field =
            |key: &str| reply[key].as_str().filter(|token| !token.is_empty()).map(String::from);
        get_field("token")
            .or(get_field("access_token"))
            .ok_or_else(|| Error::new("its reply has no token"))
    }

    fn read_error(&self, response: Response) -> Error {
        let status = response.status();
        let error = response.into_error_with(&|body| {
            let reply = document::parse_json_lossy(body.as_bytes()).unwrap_or_default();
            reply["errors"][0]["message"].as_str().map_or(body, String::from)
        });
        let hint = match (status, self.credentials.get()) {
            _ if error.is_fatal() => return error,
            (401 | 403, None | Some(Ok(Credentials::None))) => {
                format!("there are no credentials for {}: {LOGIN_HINT}", self.host)
            }
            (401 | 403, _) => {
                format!("check that the credentials for {} are valid for {}", self.host, self.scope)
            }
            (404, _) => "check the name and the tag".into(),
            _ => return error,
        };
        error.with_hint(hint)
    }
}

/// Returns a request with the idle timeout of downloads, which is retried if it is idempotent.
pub fn create_request(method: &str, url: Url) -> Result<Request<'_>> {
    let mut request = Request::new(method, url);
    request.idle_timeout = http::get_fetch_timeout()?;
    if request.is_idempotent {
        request.retry = Retry::Model(RETRY_COUNT);
    }
    Ok(request)
}

/// Returns the Bearer challenge of `response` if it has one, or else the Basic one.
fn select_challenge(response: &Response) -> String {
    let challenges = response.head.list_headers("www-authenticate").collect::<Vec<_>>().join(", ");
    let lowercase = format!(" {}", challenges.to_ascii_lowercase().replace(',', " "));
    let start = lowercase.find(" bearer ").or(lowercase.find(" basic"));
    challenges[start.unwrap_or_default()..].into()
}

/// Returns the first parameter `name` of `challenge`. A quoted value can contain commas.
fn get_challenge_parameter(challenge: &str, name: &str) -> Option<String> {
    let (mut key, mut value, mut is_in_value, mut is_quoted) =
        (String::new(), String::new(), false, false);
    let mut characters = challenge.split_once(' ')?.1.chars().chain([',']);
    while let Some(character) = characters.next() {
        match character {
            '"' => is_quoted = !is_quoted,
            '\\' if is_quoted => value.extend(characters.next()),
            _ if is_quoted => value.push(character),
            ',' if key.eq_ignore_ascii_case(name) => return Some(value),
            ',' => (key, value, is_in_value) = (String::new(), String::new(), false),
            '=' if !is_in_value => is_in_value = true,
            ' ' | '\t' => {}
            _ if is_in_value => value.push(character),
            _ => key.push(character),
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn challenge_parameters_may_be_quoted() {
        let challenge =
            r#"Bearer scope="a:pull,service=x", Realm="https://h/t?a=\"b\"",service=registry"#;
        assert_eq!(get_challenge_parameter(challenge, "realm").unwrap(), r#"https://h/t?a="b""#);
        assert_eq!(get_challenge_parameter(challenge, "service").unwrap(), "registry");
        assert_eq!(get_challenge_parameter(challenge, "error"), None);
    }
}
