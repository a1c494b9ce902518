//! What a bundle is permitted to do: its sandbox grants, and the checks of its spec against them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use super::options::{OpenOptions, SandboxOptions};
use crate::base::error::{Error, Result};
use crate::base::event::{Event, EventSink};
use crate::base::setting::Setting;
use crate::base::text;
use crate::definition::plan::Plan;
use crate::definition::service;
use crate::definition::spec::{Endpoint, SpecDependencies, ToolKind, Transport, TransportKind};
use crate::definition::tool_catalog::ToolCatalog;
use crate::definition::validate::ValidatedPlan;
use crate::platform::http::Url;
use crate::platform::sandbox::{self, Sandbox, SandboxPolicy};
use crate::service::{http_tool, preflight};

/// Returns a sandbox with the grants of `options` and read access to the plan's code. Fails if no
/// backend works on this machine.
pub fn create_sandbox(
    options: &SandboxOptions,
    plan: &Plan,
    validated: &ValidatedPlan,
    events: EventSink<'_>,
) -> Result<Arc<Sandbox>> {
    let mut policy = options.policy.clone();
    remove_missing_paths(&mut policy.read_paths, Setting::AllowRead, events);
    remove_missing_paths(&mut policy.write_paths, Setting::AllowWrite, events);
    let mut directories = list_code_directories(plan, validated);
    directories.extend(std::env::current_dir().ok().filter(|_| !plan.is_bundled));
    for directory in directories {
        grant_read_unless_private(directory, &mut policy, events);
    }
    policy.implicit_read_paths.extend(list_tool_programs(validated));
    // These can be symlinks to files outside the tools directory.
    let service_files = service::list_service_files(plan);
    policy
        .implicit_read_paths
        .extend(service_files.iter().filter_map(|file| file.canonicalize().ok()));
    let (sandbox, skipped_backends) = Sandbox::new(policy, options.backend_name.as_deref())?;
    report_backend_limitations(&sandbox, &skipped_backends, events);
    Ok(sandbox)
}

fn remove_missing_paths(paths: &mut Vec<PathBuf>, setting: Setting, events: EventSink<'_>) {
    paths.retain(|path| {
        let Err(error) = path.metadata().map_err(Error::from) else { return true };
        let path = path.to_string_lossy();
        let path = text::escape_controls(&path);
        events(Event::Warning(&format!("{setting} {path} grants nothing: {error}")));
        false
    });
}

/// Returns the canonical path of each tool that is an executable.
fn list_tool_programs(validated: &ValidatedPlan) -> impl Iterator<Item = PathBuf> {
    validated.catalog.iter().filter_map(|tool| tool.get_program()?.canonicalize().ok())
}

/// Returns the canonical directories that contain tools and plugins.
fn list_code_directories(plan: &Plan, validated: &ValidatedPlan) -> BTreeSet<PathBuf> {
    let plugin_directories = validated.manifests.iter().map(|manifest| &manifest.directory);
    let declared = plan.tools.iter().chain(plugin_directories);
    let parents = list_tool_programs(validated).filter_map(|path| path.parent().map(Into::into));
    declared.filter_map(|directory| directory.canonicalize().ok()).chain(parents).collect()
}

/// Grants read access to `directory`, unless that would expose the home or temporary directory.
fn grant_read_unless_private(
    directory: PathBuf,
    policy: &mut SandboxPolicy,
    events: EventSink<'_>,
) {
    let Some(exposed) = sandbox::find_exposed_directory(&directory) else {
        return policy.implicit_read_paths.push(directory);
    };
    let granted_paths = policy.read_paths.iter().chain(&policy.write_paths);
    if !granted_paths.flat_map(|path| path.canonicalize()).any(|path| directory.starts_with(path)) {
        events(Event::Notice(&format!(
            "Under {}, tools cannot read {}, because that would expose {exposed}; \
             grant what they need with {}.",
            Setting::Safe,
            directory.display(),
            Setting::AllowRead
        )));
    }
}

fn report_backend_limitations(
    sandbox: &Sandbox,
    skipped_backends: &[String],
    events: EventSink<'_>,
) {
    match sandbox.name() {
        "landlock" if !skipped_backends.is_empty() => events(Event::Notice(&format!(
            "{} uses landlock, where tools can see that hidden paths exist, must keep \
             temporary files in $TMPDIR and can open no Unix socket ({}).",
            Setting::Safe,
            skipped_backends.join("; ")
        ))),
        "seatbelt" => events(Event::Notice(
            "Under seatbelt, tools can read the metadata of hidden files, and a process that \
             leaves its tool's process group is not terminated.",
        )),
        _ => {}
    }
}

/// Returns the tools on a workspace's `PATH`, each with its executable if it has one. Tools that
/// require confirmation are omitted, because a call through `PATH` would bypass it.
pub fn list_path_tools(validated: &ValidatedPlan) -> Vec<(String, Option<PathBuf>)> {
    let tools = &validated.dependencies.tools;
    let remote_tools = tools.iter().filter(|tool| !matches!(tool.kind, ToolKind::Server { .. }));
    let mut entries = BTreeMap::new();
    entries.extend(remote_tools.map(|tool| (tool.name.clone(), None)));
    for tool in validated.catalog.iter() {
        let program = tool.get_program().and_then(|program| program.canonicalize().ok());
        entries.insert(tool.name.clone(), program);
    }
    for tool in tools.iter().filter(|tool| tool.requires_confirmation) {
        entries.remove(match &tool.kind {
            ToolKind::Server { lookup_name } => lookup_name,
            _ => &tool.name,
        });
    }
    entries.into_iter().collect()
}

/// Fails with every operation of the spec that `sandbox` or `options` forbids.
pub fn check_permissions(
    plan: &Plan,
    validated: &ValidatedPlan,
    sandbox: Option<&Sandbox>,
    options: &OpenOptions,
) -> Result<()> {
    let ValidatedPlan { catalog, dependencies, .. } = validated;
    let mut errors = sandbox.map_or_default(|sandbox| {
        find_sandbox_violations(dependencies, options.has_model_override, sandbox)
    });
    if !plan.is_bundled && !options.allow_server_start {
        let transports = dependencies.transports.iter();
        errors.extend(transports.filter_map(|transport| find_server_start(transport, catalog)));
    }
    Error::combine(errors)
}

/// Returns an error if `transport` starts a program that is not one of the plan's tools.
fn find_server_start(transport: &Transport, catalog: &ToolCatalog) -> Option<Error> {
    let TransportKind::Stdio(server) = &transport.kind else { return None };
    let Transport { type_name, name, .. } = transport;
    (!preflight::is_tool(&server.command, catalog)).then(|| {
        Error::new(format!("{type_name} {name:?} would start the program {:?}", server.command))
            .with_hint(format!("a flow file starts programs only with {}", Setting::StartServers))
    })
}

fn find_sandbox_violations(
    dependencies: &SpecDependencies,
    has_model_override: bool,
    sandbox: &Sandbox,
) -> Vec<Error> {
    let mut errors = Vec::new();
    let mut record_result = |type_name: &str, name: &str, result: Result<()>| {
        for error in result.as_ref().err().into_iter().flat_map(Error::iter) {
            errors.push(error.clone().with_context(format_args!("{type_name} {name:?}")));
        }
    };
    // A URL that depends on inputs is checked when its request is sent.
    let check_variables = |variables: &[&str], url: Result<Url>| {
        url.map_or(Ok(()), |url| http_tool::check_variables_allowed(variables, &url, Some(sandbox)))
    };
    let check_connection = |variables: &[&str], url: &str| {
        if Url::find_service_name(url).is_some() {
            sandbox.check_confined_ports_reachable()?;
        } else if sandbox.denies_net() {
            return Err(Error::new(format!(
                "it uses the network, which {} forbids",
                Setting::DenyNet
            )));
        }
        check_variables(variables, Url::parse(url))
    };
    for model in dependencies.models.iter().filter(|_| !has_model_override) {
        let Endpoint::Url(url) = &model.endpoint else { continue };
        let key_names = Vec::from_iter(model.key.get_environment_variable());
        let result = match Url::find_service_name(url) {
            Some(_) => check_connection(&key_names, url),
            None => check_variables(&key_names, Url::parse_or_http(url)),
        };
        record_result(&model.type_name, &model.name, result);
    }
    for request in &dependencies.requests {
        let variables: Vec<_> = request.environment_variables.iter().map(String::as_str).collect();
        let result = check_connection(&variables, &request.url);
        record_result(&request.type_name, &request.name, result);
    }
    for transport in &dependencies.transports {
        let result = match &transport.kind {
            TransportKind::Stdio(_) => {
                check_forwarded_variables(&transport.list_environment_variables(), sandbox)
            }
            TransportKind::Streamable(server) | TransportKind::Sse(server) => {
                let variables = server.sensitive_headers.list_environment_variables();
                check_connection(&variables, &server.url)
            }
        };
        record_result(&transport.type_name, &transport.name, result);
    }
    errors
}

fn check_forwarded_variables(variables: &[&str], sandbox: &Sandbox) -> Result<()> {
    Error::combine(variables.iter().filter(|name| !sandbox.allows_env(name)).map(|name| {
        Error::new(format!("under {}, its env may not read ${name}", Setting::Safe))
            .with_hint(format!("grant it with {} {name}", Setting::AllowEnv))
    }))
}
