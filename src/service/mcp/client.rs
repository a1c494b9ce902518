//! The client of one MCP server: it connects on first use, and again when the connection is lost.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::time::{Duration, SystemTime};

use serde_json::Value;

use super::connection::{Connection, ElicitationHandler, Request};
use super::endpoint::Endpoint;
use super::http::HttpConnection;
use super::protocol::INITIALIZE;
use super::session::{self, Session};
use super::toolbox::ListedTool;
use super::{CallContext, ServerEnvironment, stdio};
use crate::base::cancel::CancellationToken;
use crate::base::error::{Error, Result};
use crate::base::json::Object;
use crate::definition::spec::{Transport, TransportKind};
use crate::lock;
use crate::platform::http::{ServiceEndpoint, Url};
use crate::platform::rpc::RestartCounter;
use crate::service::workspace::Workspace;

/// How often a caller checks whether another caller's handshake has ended.
const CONNECT_POLL_INTERVAL: Duration = Duration::from_millis(5);

pub struct Client {
    pub transport: Arc<Transport>,
    /// Incremented when the server reports a change of its tool list.
    pub list_version: Arc<AtomicU64>,
    /// The tools as last listed.
    pub known_tools: Mutex<Option<Arc<Vec<ListedTool>>>>,
    pub restarts: RestartCounter,
    environment: Arc<ServerEnvironment>,
    session: Mutex<Option<Arc<Session>>>,
    /// Locked for the duration of a handshake.
    connector: Mutex<Connector>,
    /// The instance of the service that the session is connected to, for a `service://` URL.
    service: Mutex<Option<Arc<dyn ServiceEndpoint>>>,
}

#[derive(Default)]
struct Connector {
    /// A stdio server whose handshake was interrupted, and which may still be starting.
    starting_server: Option<Connection>,
    /// Why the stdio server last exited, until it has been restarted.
    exit_error: Option<Error>,
    /// Whether the stdio server has exited in response to `server/discover`.
    exits_on_discovery: bool,
    workspace: Option<Workspace>,
}

impl Client {
    pub fn new(transport: Arc<Transport>, environment: Arc<ServerEnvironment>) -> Self {
        Self {
            transport,
            list_version: Arc::default(),
            known_tools: Mutex::default(),
            restarts: RestartCounter::default(),
            environment,
            session: Mutex::default(),
            connector: Mutex::default(),
            service: Mutex::default(),
        }
    }

    /// Sends a request and returns the response. It is sent a second time only if the server
    /// rejects it for an expired session. Fails on a timeout or a lost connection.
    pub fn send_request(
        &self,
        method: &'static str,
        params: &Value,
        headers: &[(String, String)],
        elicit: Option<ElicitationHandler<'_>>,
        context: &CallContext<'_>,
    ) -> Result<Object> {
        for _ in 0..2 {
            let session = self.get_session(context)?;
            let (params, headers) = (params.clone(), headers.to_vec());
            let request = Request { method, params, headers, run_id: context.run_id };
            let cancel = self.add_read_timeout(context.cancel, method);
            let start = SystemTime::now();
            let result = session.exchange_request(request, elicit, &cancel);
            if result.is_err()
                && (cancel.check().is_err() || !session.connection.is_open())
                && let Some(workspace) =
                    &self.lock_connector(&CancellationToken::default())?.workspace
            {
                workspace.record_interrupted_call(start);
            }
            if let Some(response) = result? {
                return Ok(response);
            }
        }
        Err(Error::new(format!("it rejected {method} with status 404 in a new session")))
    }

    /// Returns the open session, or connects. No failure is remembered but the count of restarts.
    pub fn get_session(&self, context: &CallContext<'_>) -> Result<Arc<Session>> {
        self.start_service(context.cancel)?;
        let get_open_session = || lock(&self.session).clone().filter(|it| it.connection.is_open());
        if let Some(session) = get_open_session() {
            return Ok(session);
        }
        let mut connector = self.lock_connector(context.cancel)?;
        if let Some(session) = get_open_session() {
            return Ok(session);
        }
        if let Some(closed_session) = lock(&self.session).take() {
            connector.exit_error = closed_session.connection.get_exit_error();
        }
        let session = Arc::new(self.create_session(&mut connector, context)?);
        *lock(&self.session) = Some(session.clone());
        Ok(session)
    }

    /// Starts the service that the transport names, if any. A new instance ends the session.
    fn start_service(&self, cancel: &CancellationToken) -> Result<()> {
        if let TransportKind::Streamable(server) | TransportKind::Sse(server) = &self.transport.kind
            && let Some(name) = Url::find_service_name(&server.url)
        {
            let service = self.environment.local_services.start_service(name, cancel)?;
            let previous = lock(&self.service).replace(service.clone());
            if previous.is_some_and(|previous| !Arc::ptr_eq(&previous, &service)) {
                lock(&self.session).take();
            }
        }
        Ok(())
    }

    fn lock_connector(&self, cancel: &CancellationToken) -> Result<MutexGuard<'_, Connector>> {
        loop {
            match self.connector.try_lock() {
                Ok(connector) => return Ok(connector),
                Err(TryLockError::Poisoned(error)) => return Ok(error.into_inner()),
                Err(TryLockError::WouldBlock) => cancel.sleep(CONNECT_POLL_INTERVAL)?,
            }
        }
    }

    fn create_session(
        &self,
        connector: &mut Connector,
        context: &CallContext<'_>,
    ) -> Result<Session> {
        let is_sse = matches!(self.transport.kind, TransportKind::Sse(_));
        let mut should_discover = !is_sse && !connector.exits_on_discovery;
        // A server that is slow to start gets half of the time. One that hangs is then replaced.
        if let Some(connection) = connector.starting_server.take() {
            let cancel = self.add_read_timeout(context.cancel, INITIALIZE);
            let timeout = cancel.get_remaining_time().map(|time_left| time_left / 2);
            let cancel = cancel.with_timeout(timeout, || Error::new("timed out"));
            match session::negotiate_revision(&connection, should_discover, &cancel) {
                Ok(revision) => return Ok(Session::new(connection, revision)),
                Err(_) => kill_server(connection),
            }
        }
        if let Some(error) = connector.exit_error.clone() {
            self.restarts.record_restart(error)?;
        }
        loop {
            let cancel = self.add_read_timeout(context.cancel, INITIALIZE);
            let connection = self.open_connection(connector, context, &cancel)?;
            let result = session::negotiate_revision(&connection, should_discover, &cancel);
            connector.exit_error = result.as_ref().err().and(connection.get_exit_error());
            match result {
                Ok(revision) => return Ok(Session::new(connection, revision)),
                // Some servers exit unless their first message is `initialize`.
                Err(_) if should_discover && connector.exit_error.is_some() => {
                    (should_discover, connector.exits_on_discovery) = (false, true);
                }
                Err(error) => {
                    let is_stdio = matches!(connection, Connection::Stdio(_));
                    if is_stdio && connection.is_open() && cancel.check().is_err() {
                        connector.starting_server = Some(connection);
                    }
                    return Err(error);
                }
            }
        }
    }

    fn open_connection(
        &self,
        connector: &mut Connector,
        context: &CallContext<'_>,
        cancel: &CancellationToken,
    ) -> Result<Connection> {
        cancel.check()?;
        let list_version = self.list_version.clone();
        let server = match &self.transport.kind {
            TransportKind::Streamable(server) | TransportKind::Sse(server) => server,
            TransportKind::Stdio(server) => {
                let workspace = connector.workspace.get_or_insert_with(|| {
                    self.environment.workspaces.create_workspace(&self.transport.name)
                });
                // Copying the mounts does not count towards the timeouts of the call.
                cancel.pause_timeouts_during(|| workspace.prepare(context.events, cancel))?;
                let process = stdio::start_server(
                    server,
                    &self.environment,
                    workspace,
                    list_version,
                    context,
                );
                return process.map(Connection::Stdio);
            }
        };
        let mut endpoint = Endpoint::new(server, self.environment.sandbox.as_deref())?;
        endpoint.service = lock(&self.service).clone();
        let http = HttpConnection::new(endpoint, list_version);
        if let TransportKind::Sse(_) = self.transport.kind {
            http.open_sse_stream(cancel)?;
        }
        Ok(Connection::Http(http))
    }

    fn add_read_timeout(&self, cancel: &CancellationToken, method: &str) -> CancellationToken {
        cancel.with_timeout(Some(self.transport.read_timeout), || {
            let seconds = self.transport.read_timeout.as_secs_f64();
            Error::new(format!("{method} timed out: no response in {seconds} s"))
                .with_hint("raise session_parameters.read_timeout_seconds")
        })
    }

    /// Closes a stdio server's stdin, without waiting for it to exit.
    pub fn request_shutdown(&self) {
        if let Some(Connection::Stdio(process)) =
            lock(&self.session).as_ref().map(|it| &it.connection)
        {
            process.close_stdin();
        }
    }

    /// Ends the connection, and returns the workspace of a stdio server.
    pub fn close(&self) -> Option<Workspace> {
        lock(&self.session).take();
        let mut connector = lock(&self.connector);
        connector.starting_server.take();
        connector.workspace.take()
    }
}

fn kill_server(connection: Connection) {
    if let Connection::Stdio(process) = connection {
        process.kill();
    }
}
