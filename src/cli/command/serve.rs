//! `heddle serve`: opens the sources, and serves them until SIGTERM.

use std::net::TcpListener;

use crate::base::cancel::{self, CancellationToken};
use crate::base::error::{Context, Error, ErrorKind, Result};
use crate::base::event::{Event, NodeEvent};
use crate::base::{environment, redact};
use crate::bundle::source::BundleSource;
use crate::cli::args::Args;
use crate::cli::options;
use crate::cli::preflight::{self, PreflightOptions};
use crate::cli::terminal::{self, Reporter, Verbosity};
use crate::runtime::{OpenOptions, OpenedBundle, Runtime};
use crate::server::{self, Server, ServerConfig};
use crate::service::session::SessionStore;
use crate::sys;

const DEFAULT_ADDRESS: &str = "127.0.0.1:4319";
const TOKEN_VARIABLE: &str = "HEDDLE_AUTH_TOKEN";

pub fn run(args: &Args) -> Result<u8> {
    if args.has_flag("--stdio") && args.has_flag("--listen") {
        return Err(Error::with_kind(ErrorKind::Usage, "--stdio and --listen cannot be combined"));
    }
    let configured_token = take_auth_token()?;
    let sources = match args.standalone {
        true => vec![BundleSource::CurrentExecutable],
        false => args.list_operands().map(BundleSource::parse).collect::<Result<_>>()?,
    };
    let runtime = Runtime::new(options::parse_runtime_config(args)?)?;
    let is_verbose = args.is_verbose();
    let reporter = Reporter::new(if is_verbose { Verbosity::Details } else { Verbosity::Warnings });
    let events = |run_id: &str, event: Event<'_>| match event {
        // A flow's messages, and its waits for a session, concern only the caller.
        Event::Node(_, NodeEvent::Message(_)) | Event::Notice(_) if !run_id.is_empty() => {}
        Event::Node(_, NodeEvent::Start { .. } | NodeEvent::Complete { .. }) if !is_verbose => {}
        event => reporter.report_event(run_id, event),
    };
    let load_bundle = |index: usize, preflight_options, cancel: &CancellationToken| {
        let options = OpenOptions { needs_digest: true, ..options::parse_open_options(args)? };
        let bundle =
            runtime.open_bundle(&sources[index], options, &terminal::print_event, cancel)?;
        preflight::run_preflight(&bundle, preflight_options)
            .inspect_err(|error| bundle.log_refusal(error))?;
        Ok::<OpenedBundle, Error>(bundle)
    };
    let preflight_options = PreflightOptions::from_args(args);
    let reload_options = PreflightOptions {
        prompt_for_variables: false,
        is_interactive: false,
        ..preflight_options
    };
    let auth_token = configured_token.clone().unwrap_or_else(generate_auth_token);
    let config = ServerConfig {
        runtime: runtime.clone(),
        auth_token: auth_token.clone(),
        allowed_origins: args
            .get_values("--allow-origin")
            .map(parse_origin)
            .collect::<Result<_>>()?,
        max_runs: args
            .get_positive_integer("--max-runs")?
            .map_or(server::DEFAULT_MAX_RUNS, |count| count as usize),
        max_body_bytes: args
            .get_size("--max-body-bytes")?
            .unwrap_or(server::DEFAULT_MAX_BODY_BYTES),
        drain_timeout: options::parse_seconds(args, "--drain-timeout")?
            .map_or(Some(server::DEFAULT_DRAIN_TIMEOUT), |timeout| timeout.to_duration()),
        run_options: options::parse_run_options(args)?,
        approved_tools: args.get_values("--approve").map(String::from).collect(),
        sessions: SessionStore::new(args.get_path("--session-dir")),
        is_durable: args.has_flag("--durable"),
        load_bundle: &|index, cancel| load_bundle(index, reload_options, cancel),
        events: &events,
    };
    let is_stdio = args.has_flag("--stdio");
    // With --stdio, stdin carries protocol messages and cannot answer a prompt.
    let preflight_options = if is_stdio { reload_options } else { preflight_options };
    let load_initial_bundle = |index| load_bundle(index, preflight_options, &Default::default());
    let server =
        Server::new(config, (0..sources.len()).map(load_initial_bundle).collect::<Result<_>>()?)?;

    for agent in server.list_agents() {
        terminal::print_notice(&format!("Serving {}", agent.describe()));
    }
    if is_stdio {
        return server.serve_stdio(&cancel::open_stdin()?.0, &mut std::io::stdout()).map(|()| 0);
    }
    let listener = bind_listener(args.get_value("--listen").unwrap_or(DEFAULT_ADDRESS))?;
    let address = listener.local_addr().context(|| "--listen")?;
    if configured_token.is_none() {
        terminal::print_notice(&format!(
            "Bearer token (set {TOKEN_VARIABLE} to choose one): {auth_token}"
        ));
        redact::register_secret(&auth_token);
    }
    server.serve_http(&listener, &|| {
        terminal::print_notice(&format!("Listening on http://{address}"))
    })?;
    runtime.flush_traces(&terminal::print_event);
    Ok(0)
}

/// Returns the configured token, and removes it from the environment of tools and specs.
fn take_auth_token() -> Result<Option<String>> {
    let value = environment::get_raw_variable(TOKEN_VARIABLE).unwrap_or_default();
    environment::remove_variable(TOKEN_VARIABLE);
    // A secret that was read from a file often ends in a newline.
    match value.to_str().map(str::trim) {
        Some("") => Ok(None),
        Some(token) if token.bytes().all(|byte| byte.is_ascii_graphic()) => {
            redact::register_secret(token);
            Ok(Some(token.into()))
        }
        _ => Err(Error::new(format!("{TOKEN_VARIABLE} must be printable ASCII without spaces"))),
    }
}

fn generate_auth_token() -> String {
    format!("{:032x}", sys::random::generate_u128())
}

fn parse_origin(argument: &str) -> Result<String> {
    let origin = argument.trim_suffix('/').to_ascii_lowercase();
    match origin.split_once("://") {
        Some((_, host)) if !host.is_empty() && !host.contains(['/', '*', ',', ' ']) => {
            // Browsers omit a default port.
            let default_port = if origin.starts_with("https:") { ":443" } else { ":80" };
            Ok(origin.trim_suffix(default_port).into())
        }
        _ => {
            Err(Error::new(format!("--allow-origin takes SCHEME://HOST[:PORT], not {argument:?}"))
                .with_hint("name each origin, as in --allow-origin https://chat.example.com"))
        }
    }
}

fn bind_listener(address: &str) -> Result<TcpListener> {
    let parts = address.rsplit_once(':').filter(|(host, _)| !host.is_empty());
    let Some((host, Ok(port))) = parts.map(|(host, port)| (host, port.parse::<u16>())) else {
        return Err(Error::new(format!("--listen takes HOST:PORT, not {address:?}")).with_hint(
            "write 127.0.0.1:4319 for this machine, or 0.0.0.0:4319 for every interface",
        ));
    };
    sys::net::use_builtin_lookups();
    let host = host.trim_prefix('[').trim_suffix(']');
    TcpListener::bind((host, port)).context(|| format!("cannot listen on {address}"))
}
