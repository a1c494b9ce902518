//! The accept loop, which also watches connections and signals.

use std::io::{self, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use super::http::ResponseWriter;
use super::{ApiError, Server, router};
use crate::base::cancel::{self, CancellationToken};
use crate::base::error::{Context, Error, ErrorKind, Result};
use crate::base::event::Event;
use crate::sys::poll::{self, PollFd};
use crate::sys::signal::{self, SignalDeferral};
use crate::sys::{net, resource};
use crate::{engine, lock};

/// How often signals, disconnects and silent streams are checked.
const MONITOR_INTERVAL: Duration = Duration::from_millis(50);
/// How often a blocked read returns, so that its deadline is checked.
const READ_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a client can accept no byte of a response.
const WRITE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long cancelled runs get to send their errors before their connections are closed.
const CANCELLATION_TIMEOUT: Duration = Duration::from_secs(2);
const MIN_CONNECTION_LIMIT: usize = 1024;
/// A socket, a cancellation pipe, and a connection to a model.
const DESCRIPTORS_PER_CONNECTION: usize = 4;

struct Connection {
    socket: Arc<TcpStream>,
    response: ResponseWriter,
    /// When the connection last had no authorized request. `None` while it has one, during which
    /// its own thread does not read.
    idle_since: Mutex<Option<Instant>>,
}

/// Shuts down the sending side of the socket on drop.
struct SocketWriter(Arc<TcpStream>);

impl Write for SocketWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&*self.0).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for SocketWriter {
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Write);
    }
}

impl Connection {
    fn new(socket: TcpStream) -> io::Result<Self> {
        // On macOS an accepted socket inherits the listener's non-blocking mode.
        socket.set_nonblocking(false)?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(READ_TIMEOUT))?;
        socket.set_write_timeout(Some(WRITE_TIMEOUT))?;
        let socket = Arc::new(socket);
        let response = ResponseWriter::new(Box::new(SocketWriter(socket.clone())));
        Ok(Self { socket, response, idle_since: Mutex::new(Some(Instant::now())) })
    }

    fn is_busy(&self) -> bool {
        lock(&self.idle_since).is_none()
    }

    /// Cancels the active request if its client has disconnected, or else sends a keep-alive.
    fn monitor_request(&self) {
        // Holding the lock keeps the connection's thread from reading, so `peek` cannot block.
        let idle_since = lock(&self.idle_since);
        let mut events = [PollFd::for_reading(&*self.socket), PollFd::for_writing(&*self.socket)];
        if idle_since.is_some() || poll::poll(&mut events, Some(Duration::ZERO)).is_err() {
            return;
        }
        if events[0].is_ready() && !matches!(self.socket.peek(&mut [0]), Ok(1)) {
            self.response.cancel_for_disconnect();
        } else if events[1].is_ready() {
            self.response.send_keep_alive_if_due();
        }
    }
}

struct Acceptor<'s, 'e> {
    server: &'e Server<'e>,
    scope: &'s Scope<'s, 'e>,
    listener: &'e TcpListener,
    connections: &'e Mutex<Vec<Arc<Connection>>>,
    max_connections: usize,
}

impl Server<'_> {
    /// Serves `listener` until SIGTERM has drained the server. SIGHUP reloads the bundles. Calls
    /// `on_ready` once both signals are handled. Fails after SIGINT.
    pub fn serve_http(&self, listener: &TcpListener, on_ready: &dyn Fn()) -> Result<()> {
        let _deferral = SignalDeferral::acquire();
        signal::divert_signal(signal::TERM);
        signal::divert_signal(signal::HUP);
        listener.set_nonblocking(true).context(|| "cannot configure the listening socket")?;
        let descriptor_limit = resource::raise_descriptor_limit() as usize;
        let max_connections = (self.config.max_runs.saturating_mul(4).max(MIN_CONNECTION_LIMIT))
            .min(descriptor_limit / DESCRIPTORS_PER_CONNECTION);
        net::set_listen_backlog(listener, max_connections);
        let (connections, is_reloading) = (&Mutex::default(), &AtomicBool::new(false));
        let reload_cancel = &CancellationToken::default().create_child();
        on_ready();
        thread::scope(|scope| {
            let acceptor = Acceptor { server: self, scope, listener, connections, max_connections };
            while !signal::take_diverted_signal(signal::TERM) && cancel::check_interrupted().is_ok()
            {
                if !is_reloading.load(SeqCst) && signal::take_diverted_signal(signal::HUP) {
                    is_reloading.store(true, SeqCst);
                    let reload = Box::new(|| {
                        self.reload_agents(reload_cancel);
                        is_reloading.store(false, SeqCst);
                    });
                    if !engine::spawn_worker(scope, reload) {
                        is_reloading.store(false, SeqCst);
                    }
                }
                acceptor.run_interval();
            }
            let reason = Error::with_kind(ErrorKind::Cancelled, "the server is shutting down");
            reload_cancel.cancel(reason.clone());
            acceptor.drain_connections(&reason);
        });
        cancel::check_interrupted()
    }
}

impl Acceptor<'_, '_> {
    /// Accepts connections for `MONITOR_INTERVAL`, then checks the active requests.
    fn run_interval(&self) {
        let started_at = Instant::now();
        while let Some(remaining) = MONITOR_INTERVAL.checked_sub(started_at.elapsed()) {
            match self.listener.accept() {
                Ok((socket, _)) => drop(self.start_connection(socket)),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    let _ = poll::poll(&mut [PollFd::for_reading(self.listener)], Some(remaining));
                }
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                // The process is out of descriptors or memory, which other threads will release.
                Err(_) => thread::sleep(remaining),
            }
        }
        let connections = lock(self.connections).clone();
        connections.iter().filter(|it| it.is_busy()).for_each(|it| it.monitor_request());
    }

    fn start_connection(&self, socket: TcpStream) -> io::Result<()> {
        let (server, connections) = (self.server, self.connections);
        let connection = Arc::new(Connection::new(socket)?);
        if self.reserve_connection_slot() {
            lock(connections).push(connection.clone());
            let thread_connection = connection.clone();
            let serve = Box::new(move || {
                let Connection { socket, response, idle_since } = &*thread_connection;
                let set_busy = |is_busy: bool| *lock(idle_since) = (!is_busy).then(Instant::now);
                server.serve_connection(&mut &**socket, response, &set_busy);
                remove_connection(connections, &thread_connection);
            });
            if engine::spawn_worker(self.scope, serve) {
                return Ok(());
            }
            remove_connection(connections, &connection);
        }
        let error =
            ApiError::retryable(429, "TooManyRequests", "the server has too many connections");
        router::send_error(&connection.response, &error, "");
        server.metrics.record_response(error.status);
        Ok(())
    }

    /// Returns whether another connection fits. At the limit, closes the connection that has been
    /// idle longest, so that clients without the token cannot lock out those that have it.
    fn reserve_connection_slot(&self) -> bool {
        let mut connections = lock(self.connections);
        if connections.len() < self.max_connections {
            return true;
        }
        let indexed_connections = connections.iter().enumerate();
        let idle =
            indexed_connections.filter_map(|(index, it)| Some(((*lock(&it.idle_since))?, index)));
        let Some((_, index)) = idle.min() else { return false };
        let _ = connections.swap_remove(index).socket.shutdown(Shutdown::Both);
        true
    }

    /// Rejects new requests, and waits for the active ones. Cancels them with `reason` after the
    /// drain timeout or another signal, then closes every connection.
    fn drain_connections(&self, reason: &Error) {
        self.server.is_draining.store(true, SeqCst);
        let active_run_count = self.server.active_run_count.load(SeqCst);
        self.server
            .report_event(Event::Notice(&format!("Draining; active runs: {active_run_count}")));
        self.wait_until_idle(self.server.config.drain_timeout, &|| {
            signal::take_diverted_signal(signal::TERM) || cancel::check_interrupted().is_err()
        });
        lock(self.connections).iter().for_each(|it| it.response.cancel().cancel(reason.clone()));
        self.wait_until_idle(Some(CANCELLATION_TIMEOUT), &|| false);
        for connection in lock(self.connections).iter() {
            connection.response.cancel().cancel(reason.clone());
            let _ = connection.socket.shutdown(Shutdown::Both);
        }
    }

    fn wait_until_idle(&self, timeout: Option<Duration>, should_stop: &dyn Fn() -> bool) {
        let started_at = Instant::now();
        while lock(self.connections).iter().any(|connection| connection.is_busy())
            && timeout.is_none_or(|timeout| started_at.elapsed() < timeout)
            && !should_stop()
        {
            self.run_interval();
        }
    }
}

fn remove_connection(connections: &Mutex<Vec<Arc<Connection>>>, connection: &Arc<Connection>) {
    lock(connections).retain(|other| !Arc::ptr_eq(other, connection));
}
