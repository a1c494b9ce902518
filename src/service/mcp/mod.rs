//! The MCP client: lists and calls the tools of servers over stdio or HTTP.

mod client;
mod connection;
mod content;
mod elicitation;
mod endpoint;
mod http;
mod names;
mod parameter_headers;
pub mod protocol;
mod session;
mod stdio;
mod tool_call;
mod toolbox;

pub use names::{add_name_hash, to_model_name};
pub use tool_call::{ToolCall, ToolCallOutcome};
pub use toolbox::{ListValidity, ListedTool};

use std::sync::{Arc, Mutex};

use crate::base::cancel::CancellationToken;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::event::{Event, EventSink, NodeEvent, NodeRef};
use crate::definition::spec::{Toolbox, Transport};
use crate::definition::validate::ValidatedPlan;
use crate::lock;
use crate::platform::sandbox::Sandbox;
use crate::service::local_service::LocalServices;
use crate::service::workspace::WorkspaceFactory;
use client::Client;

/// A client for each transport, created on first use.
pub struct McpServers {
    environment: Arc<ServerEnvironment>,
    clients: Mutex<Vec<Arc<Client>>>,
}

/// What is needed to start or reach a server.
struct ServerEnvironment {
    plan: Arc<ValidatedPlan>,
    workspaces: WorkspaceFactory,
    sandbox: Option<Arc<Sandbox>>,
    local_services: LocalServices,
    is_bundled: bool,
}

/// The node on whose behalf a request is sent.
#[derive(Clone, Copy)]
pub struct CallContext<'a> {
    pub run_id: &'a str,
    pub node: NodeRef<'a>,
    pub events: EventSink<'a>,
    pub cancel: &'a CancellationToken,
}

impl CallContext<'_> {
    fn emit_warning(&self, message: &str) {
        (self.events)(Event::Node(self.node, NodeEvent::Warning(message)));
    }
}

impl McpServers {
    pub fn new(
        plan: Arc<ValidatedPlan>,
        workspaces: WorkspaceFactory,
        sandbox: Option<Arc<Sandbox>>,
        local_services: LocalServices,
        is_bundled: bool,
    ) -> Self {
        let environment =
            Arc::new(ServerEnvironment { plan, workspaces, sandbox, local_services, is_bundled });
        Self { environment, clients: Mutex::default() }
    }

    /// Returns the tools that `toolbox` offers. Fails if the server cannot list them, or if they do
    /// not match its filter.
    pub fn list_tools(
        &self,
        toolbox: &Toolbox,
        context: &CallContext<'_>,
    ) -> Result<(Vec<ListedTool>, ListValidity)> {
        toolbox::fetch_tools(&self.get_client(&toolbox.transport), context)
            .map_err(|error| add_server_context(error, &toolbox.transport))
            .and_then(|(tools, validity)| Ok((toolbox::select_tools(toolbox, &tools)?, validity)))
            .map_err(|error| {
                let subject = format!("toolbox {:?}", toolbox.name);
                error.with_context(subject).with_default_kind(ErrorKind::Tool)
            })
    }

    /// Whether the server lists the tool `name` with `readOnlyHint`. It may connect to find out.
    pub fn is_tool_read_only(
        &self,
        transport: &Arc<Transport>,
        name: &str,
        context: &CallContext<'_>,
    ) -> bool {
        let tool = toolbox::find_tool(&self.get_client(transport), name, false, context);
        tool.is_some_and(|tool| tool.is_read_only)
    }

    /// Calls a tool. Fails if the request does, or if the tool reports an error.
    pub fn call_tool(
        &self,
        transport: &Arc<Transport>,
        call: &ToolCall<'_>,
        context: &CallContext<'_>,
    ) -> Result<ToolCallOutcome> {
        tool_call::call_tool(&self.get_client(transport), call, context)
            .map_err(|error| add_server_context(error, transport))
    }

    /// Ends every connection, then finishes the workspaces of stdio servers with `result`, as
    /// [`Workspace::finish`] does.
    ///
    /// [`Workspace::finish`]: crate::service::workspace::Workspace::finish
    pub fn close(&self, mut result: Result<()>, warn: &dyn Fn(&str)) -> Result<()> {
        let clients = std::mem::take(&mut *lock(&self.clients));
        clients.iter().for_each(|client| client.request_shutdown());
        for workspace in clients.iter().filter_map(|client| client.close()) {
            result = workspace.finish(result, &CancellationToken::default(), warn);
        }
        result
    }

    fn get_client(&self, transport: &Arc<Transport>) -> Arc<Client> {
        let mut clients = lock(&self.clients);
        if let Some(client) = clients.iter().find(|it| Arc::ptr_eq(&it.transport, transport)) {
            return client.clone();
        }
        let client = Arc::new(Client::new(transport.clone(), self.environment.clone()));
        clients.push(client.clone());
        client
    }
}

fn add_server_context(error: Error, transport: &Transport) -> Error {
    let subject = format!("MCP server {:?}", transport.name);
    error.with_context(subject).with_default_kind(ErrorKind::Tool)
}
