//! Registry credentials from Docker's `config.json` and its credential helpers.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::base::base64::{decode_base64, encode_base64};
use crate::base::error::{Context, Error, Result};
use crate::base::event::Event;
use crate::base::{environment, redact, text};
use crate::bundle::source::SourceContext;
use crate::format::document;
use crate::platform::process::{self, Command};

/// The key under which `docker login` stores Docker Hub's credentials.
const DOCKER_HUB_KEY: &str = "https://index.docker.io/v1/";
const MAX_HELPER_OUTPUT_BYTES: usize = 1 << 20;

pub enum Credentials {
    None,
    /// `user:password` in Base64.
    Basic(String),
    /// An OAuth refresh token, which the token service exchanges for a bearer token.
    IdentityToken(String),
}

/// Returns whether `host` is one of Docker Hub's names.
pub fn is_docker_hub(host: &str) -> bool {
    matches!(host, "docker.io" | "index.docker.io" | "registry-1.docker.io")
}

/// Returns the credentials for `host` from `credHelpers`, `credsStore` or `auths`, in that order,
/// and registers them as secrets. Fails if the file is unreadable or malformed.
pub fn find_credentials(host: &str, context: SourceContext<'_>) -> Result<Credentials> {
    let Some(path) = get_config_path().filter(|path| path.exists()) else {
        return Ok(Credentials::None);
    };
    let config = read_config(&path).context(|| format!("cannot read {}", path.display()))?;
    let server = if is_docker_hub(host) { DOCKER_HUB_KEY } else { host };
    let helper =
        find_entry(&config["credHelpers"], server).as_str().or(config["credsStore"].as_str());
    if let Some(helper) = helper.filter(|helper| !helper.is_empty()) {
        match run_helper(helper, server, context) {
            Ok(Credentials::None) => {}
            // A broken helper must not prevent an anonymous pull.
            Err(error) if !error.is_fatal() => (context.events)(Event::Warning(error.message())),
            result => return result,
        }
    }
    let entry = find_entry(&config["auths"], server);
    let get_field = |key: &str| entry[key].as_str().filter(|value| !value.is_empty());
    if let Some(token) = get_field("identitytoken") {
        return Ok(create_credentials("<token>", token));
    }
    let Some(encoded) = get_field("auth") else {
        let pair = get_field("username").zip(get_field("password"));
        return Ok(
            pair.map_or(Credentials::None, |(user, password)| create_credentials(user, password))
        );
    };
    let pair = decode_base64(encoded.trim()).and_then(|bytes| String::from_utf8(bytes).ok());
    match pair.as_deref().and_then(|pair| pair.split_once(':')) {
        // `echo user:password | base64` encodes a newline too.
        Some((user, password)) => {
            Ok(create_credentials(user, password.trim_end_matches(['\r', '\n'])))
        }
        None => Err(Error::new(format!(
            "{}: the auth of {server} is not user:password in Base64",
            path.display()
        ))),
    }
}

fn get_config_path() -> Option<PathBuf> {
    let default_directory = || Some(environment::get_variable("HOME")? + "/.docker");
    Some(
        Path::new(&environment::get_variable("DOCKER_CONFIG").or_else(default_directory)?)
            .join("config.json"),
    )
}

/// Errors give a position but no excerpt, since the file holds secrets.
fn read_config(path: &Path) -> Result<Value> {
    let bytes = std::fs::read(path)?;
    if bytes.trim_ascii().is_empty() { Ok(Value::Null) } else { document::parse_json_lossy(&bytes) }
}

/// Returns the entry of `table` for `server`, or null. A key may be a host or a URL.
fn find_entry<'a>(table: &'a Value, server: &str) -> &'a Value {
    let get_host = |key: &str| {
        let key = key.trim_prefix("https://").trim_prefix("http://").trim_end_matches('/');
        let host = key.trim_suffix("/v1").trim_suffix("/v2").to_ascii_lowercase();
        if is_docker_hub(&host) { "docker.io".into() } else { host }
    };
    let mut entries = table.as_object().into_iter().flatten();
    let equivalent = entries.find(|(key, _)| get_host(key) == get_host(server));
    table.get(server).or(equivalent.map(|entry| entry.1)).unwrap_or_default()
}

/// Runs `docker-credential-HELPER get` with `server` on stdin.
fn run_helper(helper: &str, server: &str, context: SourceContext<'_>) -> Result<Credentials> {
    let name = format!("docker-credential-{}", text::escape_controls(helper));
    let program = process::find_program(&name).filter(|_| !helper.contains('/'));
    let program = program
        .ok_or_else(|| Error::new(format!("the credential helper {name} is not on PATH")))?;
    let output = Command::new(program).args(["get"]).run_with_input(
        server.as_bytes(),
        MAX_HELPER_OUTPUT_BYTES,
        context.cancel,
    );
    let output = output.context(|| &name)?;
    let reply = document::parse_json_lossy(&output.stdout).unwrap_or_default();
    match (reply["Username"].as_str(), reply["Secret"].as_str()) {
        (_, Some("")) => Ok(Credentials::None),
        (Some(user), Some(secret)) if output.status.success() => {
            Ok(create_credentials(user, secret))
        }
        _ if String::from_utf8_lossy(&output.stdout).contains("not found") => Ok(Credentials::None),
        // Its stdout is not quoted, because that may hold a secret.
        _ => {
            let (status, stderr) = (
                process::describe_exit_status(output.status),
                text::truncate(output.stderr.trim(), 200),
            );
            Err(Error::new(format!("{name} {status} and printed no credentials: {stderr}")))
        }
    }
}

fn create_credentials(user: &str, secret: &str) -> Credentials {
    redact::register_secret(secret);
    if user == "<token>" {
        return Credentials::IdentityToken(secret.into());
    }
    let encoded = encode_base64(format!("{user}:{secret}").as_bytes());
    redact::register_secret(&encoded);
    Credentials::Basic(encoded)
}
