//! Starts a server that exchanges one message per line on its stdin and stdout.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::{CallContext, ServerEnvironment, connection};
use crate::base::error::{Context, Error, Result};
use crate::base::event::{Event, NodeEvent};
use crate::base::{environment, text};
use crate::definition::spec::StdioServer;
use crate::platform::process::{self, Command};
use crate::platform::rpc::{Protocol, Route, RpcProcess};
use crate::service::workspace::Workspace;

/// Spawns `server` with the environment and sandbox of a tool. Fails if its command or `cwd` does
/// not exist, or if `env` needs a variable that is unset.
pub fn start_server(
    server: &StdioServer,
    environment: &ServerEnvironment,
    workspace: &Workspace,
    list_version: Arc<AtomicU64>,
    context: &CallContext<'_>,
) -> Result<RpcProcess> {
    let command = build_command(server, environment, workspace)?;
    let command_line =
        server.args.iter().fold(server.command.clone(), |line, arg| line + " " + arg);
    let notice = format!("starting MCP server: {}", text::escape_controls(&command_line));
    (context.events)(Event::Node(context.node, NodeEvent::Notice(&notice)));
    let protocol = Protocol {
        is_json_rpc: true,
        // Many servers log to stdout, and other clients tolerate that.
        route: Box::new(move |line, pending| {
            line.map_or(Route::Ignore, |it| {
                connection::route_message(it, None, pending, &list_version)
            })
        }),
    };
    RpcProcess::start(command, protocol)
}

fn build_command(
    server: &StdioServer,
    environment: &ServerEnvironment,
    workspace: &Workspace,
) -> Result<Command> {
    let starts_in_workspace = environment.is_bundled || environment.sandbox.is_some();
    let base_directory =
        if starts_in_workspace { workspace.get_path()?.into() } else { std::env::current_dir()? };
    let catalog = &environment.plan.catalog;
    let cwd = server.cwd.as_deref().map(|cwd| catalog.expand_tools_path(cwd));
    let directory = cwd.iter().fold(base_directory.clone(), |base, cwd| base.join(cwd));
    if !directory.is_dir() {
        return Err(Error::new(format!("its cwd is not a directory: {}", directory.display())));
    }
    let program = match catalog.expand_tools_path(&server.command) {
        path if path != *server.command => path.into(),
        _ => resolve_program(environment, &server.command, [&directory, &base_directory])?,
    };
    let arguments = server.args.iter().map(|argument| catalog.expand_tools_path(argument));
    let mut command = workspace.create_command(&program)?.args(arguments);
    command.set_env("PWD", &directory);
    command.working_directory = Some(directory);
    for (name, value) in &server.env {
        let expanded_value =
            environment::expand_variables(value).context(|| format!("env {name:?}"))?;
        // A value that comes from a variable is never a path in the bundle.
        match expanded_value == *value {
            true => command.set_env(name, catalog.expand_tools_path(value)),
            false => command.set_env(name, expanded_value),
        }
    }
    Ok(command)
}

/// Returns the executable for `command`: a path relative to one of `directories`, a tool, or a
/// program on `PATH`.
fn resolve_program(
    environment: &ServerEnvironment,
    command: &str,
    directories: [&Path; 2],
) -> Result<PathBuf> {
    if command.contains('/') {
        // A flow file's sandboxed server starts in a workspace, but its file is not copied there.
        let current_directory = (!environment.is_bundled).then_some(Path::new("."));
        let mut paths = directories.into_iter().chain(current_directory).map(|it| it.join(command));
        let error = || Error::new(format!("its command {command:?} does not exist"));
        return paths.find(|path| path.exists()).ok_or_else(error);
    }
    let tool = environment.plan.catalog.get(command);
    if let Some(path) = tool.and_then(|tool| tool.get_program()?.as_disk_path()) {
        return path.canonicalize().context(|| path.display());
    }
    let error = || Error::new(format!("its command {command:?} is neither a tool nor on PATH"));
    let confined_program =
        environment.sandbox.as_ref().and_then(|sandbox| sandbox.find_server_program(command));
    confined_program.or_else(|| process::find_program(command)).ok_or_else(error)
}
