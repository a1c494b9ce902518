//! Converts flags and environment variables to the runtime's typed options.

mod plan;

pub use plan::{
    parse_input_argument, parse_plan_overrides, parse_requires_argument, require_object,
};

use std::sync::LazyLock;

use super::args::Args;
use super::terminal;
use crate::base::cancel::CancellationToken;
use crate::base::environment;
use crate::base::error::{Context, Error, Result};
use crate::base::limit::Limit;
use crate::bundle::cache::Cache;
use crate::bundle::open::{OpenMode, OpenedSource};
use crate::bundle::source::{BundleSource, SourceContext, SourceOptions};
use crate::bundle::verify::TrustPolicy;
use crate::definition::spec::ModelApi;
use crate::format::archive::Digest;
use crate::platform::sandbox::SandboxPolicy;
use crate::runtime::{OpenOptions, PluginOptions, RunOptions, RuntimeConfig, SandboxOptions};
use crate::service::model::{self, Attachment, ModelOptions, Recorder, Replay};
use crate::service::workspace::WorkspaceOptions;

/// The flags that have no effect without `--safe`.
const SANDBOX_FLAGS: [&str; 5] =
    ["--sandbox", "--allow-read", "--allow-write", "--allow-env", "--deny-net"];

/// Returns the source that the operand names, or the payload of a standalone executable.
pub fn parse_source(args: &Args) -> Result<BundleSource> {
    match args.standalone {
        true => Ok(BundleSource::CurrentExecutable),
        false => BundleSource::parse(args.get_operand()),
    }
}

/// Returns the trust policy and the limits that the flags and the environment select.
pub fn parse_source_options(args: &Args) -> Result<SourceOptions> {
    let expected_digest = args.get_value("--sha256").map(|hex| {
        Digest::parse(hex)
            .ok_or_else(|| Error::new(format!("--sha256 takes 64 hex digits, not {hex:?}")))
    });
    let signers_path = get_flag_or_variable(args, "--signers", "HEDDLE_SIGNERS");
    let writes_cache = ["run", "serve", "test", "pull"].contains(&args.command.get_group_name());
    Ok(SourceOptions {
        cache: Cache::from_environment(writes_cache)?.filter(|_| !args.has_flag("--no-cache")),
        is_plain_http: args.has_flag("--plain-http"),
        is_offline: args.has_flag("--offline"),
        trust: TrustPolicy {
            expected_digest: expected_digest.transpose()?,
            signers_path: signers_path.map(|(_, path)| path.into()),
        },
        max_unpack_bytes: args.get_size("--max-unpack-bytes")?,
    })
}

/// Returns a context that prints its events and has no timeout.
pub fn create_context(options: &SourceOptions) -> SourceContext<'_> {
    static NO_TIMEOUT: LazyLock<CancellationToken> = LazyLock::new(Default::default);
    SourceContext { options, events: &terminal::print_event, cancel: &NO_TIMEOUT }
}

/// Opens the operand for a command that does not run it. Creates files only for tool discovery.
pub fn open_source(args: &Args) -> Result<OpenedSource> {
    let mode = OpenMode { needs_files: args.has_flag("--discover-tools"), ..OpenMode::default() };
    let options = parse_source_options(args)?;
    parse_source(args)?.open(mode, parse_plan_overrides(args)?, create_context(&options))
}

pub fn parse_runtime_config(args: &Args) -> Result<RuntimeConfig> {
    Ok(RuntimeConfig {
        source_options: parse_source_options(args)?,
        log_path: args.get_path("--log").map(Into::into),
    })
}

pub fn parse_open_options(args: &Args) -> Result<OpenOptions> {
    Ok(OpenOptions {
        sandbox: parse_sandbox_options(args)?,
        overrides: parse_plan_overrides(args)?,
        plugins: parse_plugin_options(args)?,
        workspace: WorkspaceOptions {
            persistent_root: args.get_path("--workspace").map(Into::into),
            max_bytes: args.get_size("--mount-max-bytes")?,
            max_entries: args.get_size("--mount-max-entries")?,
            ..WorkspaceOptions::default()
        },
        omit_tools_from_path: args.has_flag("--no-mount-tools"),
        allow_server_start: args.has_flag("--start-servers"),
        has_model_override: has_model_override(args),
        needs_digest: false,
        max_tool_result_bytes: (args.get_value("--max-tool-result"))
            .map(|text| Limit::parse_size("--max-tool-result", text))
            .transpose()?,
        max_parallel: args.get_positive_integer("--max-parallel")?.map(|count| count as usize),
        max_node_attempts: args.get_positive_integer("--max-node-attempts")?,
    })
}

pub fn parse_plugin_options(args: &Args) -> Result<PluginOptions> {
    Ok(PluginOptions {
        discover_tools: args.has_flag("--discover-tools"),
        idle_timeout: parse_seconds(args, "--plugin-timeout")?,
    })
}

pub fn parse_sandbox_options(args: &Args) -> Result<Option<SandboxOptions>> {
    if !args.has_flag("--safe") {
        return match SANDBOX_FLAGS.into_iter().find(|flag| args.has_flag(flag)) {
            Some(flag) => Err(Error::new(format!("{flag} has no effect without --safe"))
                .with_hint("add --safe to confine tools and plugins")),
            None => Ok(None),
        };
    }
    let allowed_variables = args.get_values("--allow-env").map(parse_variable_name);
    let policy = SandboxPolicy {
        read_paths: args.get_values("--allow-read").map(Into::into).collect(),
        write_paths: args.get_values("--allow-write").map(Into::into).collect(),
        implicit_read_paths: Vec::new(),
        allowed_variables: allowed_variables.collect::<Result<_>>()?,
        deny_net: args.has_flag("--deny-net"),
    };
    let backend_name = args.get_value("--sandbox").filter(|name| *name != "auto");
    Ok(Some(SandboxOptions { policy, backend_name: backend_name.map(Into::into) }))
}

fn parse_variable_name(name: &str) -> Result<String> {
    if name.is_empty() || name.contains(['=', ',', '$']) {
        // The argument is not quoted, because it could contain a key.
        return Err(Error::new("--allow-env takes the name of one variable")
            .with_hint("export the variable, and pass --allow-env NAME for each one"));
    }
    Ok(name.into())
}

/// Returns the options of each run. Opens the files of `--replay` and `--record`.
pub fn parse_run_options(args: &Args) -> Result<RunOptions> {
    Ok(RunOptions {
        disable_streaming: args.has_flag("--no-stream"),
        models: parse_model_options(args)?,
        traceparent: environment::get_variable("TRACEPARENT"),
    })
}

/// Returns the model options. Opens the files of `--replay` and `--record`.
pub fn parse_model_options(args: &Args) -> Result<ModelOptions> {
    let has_key = environment::get_variable(model::OVERRIDE_KEY_VARIABLE).is_some();
    let url = get_model_url(args)
        .map(|(name, url)| model::parse_model_url(&url, has_key).context(|| name));
    Ok(ModelOptions {
        model: get_flag_or_variable(args, "--model", "HEDDLE_MODEL").map(|(_, model)| model),
        url: url.transpose()?,
        api: parse_model_api(args)?,
        attachments: args
            .get_values("--attach")
            .map(|path| Attachment::from_file(path.as_ref()))
            .collect::<Result<_>>()?,
        retries: args.get_value("--retries").map(parse_retry_count).transpose()?,
        replay: args.get_path("--replay").map(Replay::open).transpose()?.map(Into::into),
        recorder: args.get_path("--record").map(Recorder::create).transpose()?.map(Into::into),
        ..ModelOptions::default()
    })
}

/// Returns the API of the model URL. Fails if it is unknown, or if its flag is given without a URL.
fn parse_model_api(args: &Args) -> Result<Option<ModelApi>> {
    let Some((name, api)) = get_flag_or_variable(args, "--model-api", "HEDDLE_MODEL_API") else {
        return Ok(None);
    };
    match api.as_str() {
        _ if get_model_url(args).is_none() && args.has_flag("--model-api") => {
            Err(Error::new("--model-api needs --model-url")
                .with_hint("for a spec's own server, set api_type in its llm_config"))
        }
        _ if get_model_url(args).is_none() => Ok(None),
        "chat" => Ok(Some(ModelApi::ChatCompletions)),
        "responses" => Ok(Some(ModelApi::Responses)),
        "anthropic" => Ok(Some(ModelApi::Anthropic)),
        _ => Err(Error::new(format!("{name} takes chat, responses or anthropic, not {api:?}"))),
    }
}

/// Returns whether a URL or a replay replaces the spec's model endpoints and keys.
pub fn has_model_override(args: &Args) -> bool {
    get_model_url(args).is_some() || args.has_flag("--replay")
}

fn get_model_url(args: &Args) -> Option<(&'static str, String)> {
    get_flag_or_variable(args, "--model-url", "HEDDLE_MODEL_URL")
}

/// Returns the name and value of `flag` if it is present, and otherwise those of `variable`.
fn get_flag_or_variable(
    args: &Args,
    flag: &'static str,
    variable: &'static str,
) -> Option<(&'static str, String)> {
    let argument = args.get_value(flag).map(|value| (flag, value.into()));
    argument.or_else(|| Some((variable, environment::get_variable(variable)?)))
}

fn parse_retry_count(argument: &str) -> Result<u32> {
    argument.trim().parse().map_err(|_| {
        Error::new(format!("--retries takes a whole number of 0 or more, not {argument:?}"))
    })
}

/// Returns the value of `flag`. Fails unless it is a positive number or `unlimited`.
pub fn parse_seconds(args: &Args, flag: &'static str) -> Result<Option<Limit<f64>>> {
    args.get_value(flag).map(|argument| Limit::parse_seconds(flag, argument)).transpose()
}
