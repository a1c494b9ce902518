//! Plain HTTP/1.1 over a TCP socket, with a connection pool.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use super::service::{EOF_EXIT_WAIT, ServiceEndpoint};
use super::wait::WaitLimits;
use super::{FailureKind, MAX_IDLE_TIME, Request, UNREACHABLE_HINT, Url};
use crate::base::error::{Context, Error, Result};
use crate::sys::{net, poll::PollFd};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// The connect timeout for an address that is not the host's last one.
const FALLBACK_CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
const MAX_POOLED_CONNECTIONS: usize = 64;

static POOL: Mutex<Vec<PooledConnection>> = Mutex::new(Vec::new());

struct PooledConnection {
    peer: String,
    stream: TcpStream,
    idle_since: Instant,
}

pub(super) struct Socket {
    stream: TcpStream,
    peer: String,
    pub limits: WaitLimits,
    /// How to classify an error that occurs before the response arrives.
    pub failure: FailureKind,
    pub service: Option<Arc<dyn ServiceEndpoint>>,
}

impl Socket {
    /// Takes a pooled connection to `peer` if `allow_reuse` is set, or else connects to it.
    pub fn open(peer: &Url, allow_reuse: bool, limits: WaitLimits) -> Result<Self> {
        let name = format!("{}:{}", peer.host(), peer.port());
        let (stream, failure) = match allow_reuse.then(|| take_pooled_connection(&name)).flatten() {
            Some(stream) => (stream, FailureKind::StaleConnection),
            None => {
                let stream = connect_cancellably(peer, &limits);
                (stream.context(|| format!("cannot connect to {name}"))?, FailureKind::Connection)
            }
        };
        Ok(Self { stream, peer: name, limits, failure, service: None })
    }

    /// Connects to `request.service` and writes `request`. Such connections use no proxy or pool.
    pub fn send_to_service(request: &Request<'_>, limits: WaitLimits) -> Result<Self> {
        let service = request.service.clone();
        let service = service
            .ok_or_else(|| Error::new("a service:// URL is valid only in a spec that is run"))?;
        let stream = service.connect(&limits.cancel).context(|| "cannot connect to the service")?;
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        let peer = format!("127.0.0.1:{}", service.port());
        let failure = FailureKind::Connection;
        let mut socket = Self { stream, peer, limits, failure, service: Some(service) };
        socket.write_request(request, None).map(|()| socket)
    }

    pub fn write_request(&mut self, request: &Request<'_>, proxy: Option<&Url>) -> Result<()> {
        let target = if proxy.is_some() {
            request.url.format_absolute()
        } else {
            request.url.format_target()
        };
        let mut head = format!("{} {target} HTTP/1.1\r\n", request.method);
        let proxy_authorization = proxy
            .and_then(Url::format_basic_authorization)
            .map(|proxy_authorization| ("Proxy-Authorization", proxy_authorization.into()));
        // Servers that guard against DNS rebinding accept only their own address as the host.
        let authority =
            if self.service.is_some() { self.peer.clone() } else { request.url.format_authority() };
        let host = request.is_header_missing("host").then(|| ("Host", authority.into()));
        for (name, value) in
            host.into_iter().chain(request.get_wire_headers()).chain(proxy_authorization)
        {
            head.extend([name, ": ", &value, "\r\n"]);
        }
        let body_length = request.get_wire_body().map(|body| body.len() as u64);
        if let Some(length) = request.upload.map(|upload| upload.source.size()).or(body_length) {
            head += &format!("Content-Length: {length}\r\n");
        }
        // A small body shares the head's packet, and a large one is not copied.
        let body = request.body.unwrap_or_default();
        let (first_part, rest) = body.split_at(body.len().min(16 << 10));
        self.write_bytes(&[head.as_bytes(), b"\r\n", first_part].concat())?;
        match request.upload {
            Some(upload) => upload.write_chunks(&mut |chunk| self.write_bytes(chunk)),
            None => self.write_bytes(rest).map(drop),
        }
    }

    /// Returns false if the server has closed the connection.
    fn write_bytes(&mut self, mut bytes: &[u8]) -> Result<bool> {
        self.limits.cancel.check()?;
        while !bytes.is_empty() {
            match self.stream.write(bytes) {
                Ok(count) => bytes = &bytes[count..],
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.wait_until_ready(true)?
                }
                // A server can respond and close before it has read the body. Otherwise the read fails.
                Err(_) => return Ok(false),
            }
        }
        Ok(true)
    }

    fn wait_until_ready(&mut self, is_write: bool) -> Result<()> {
        let watch = if is_write {
            PollFd::for_writing(&self.stream)
        } else {
            PollFd::for_reading(&self.stream)
        };
        // With delayed ACKs, a server that uses Nagle's algorithm stalls for 40 ms.
        #[cfg(target_os = "linux")]
        let _ = std::os::linux::net::TcpStreamExt::set_quickack(&self.stream, true);
        self.limits.wait_until_ready(watch).inspect_err(|_| self.failure = FailureKind::Permanent)
    }

    /// Adds the connection to the pool, and evicts the oldest one if the pool is full.
    pub fn return_to_pool(self) {
        if self.service.is_some() {
            return;
        }
        let mut pool = crate::lock(&POOL);
        if pool.len() == MAX_POOLED_CONNECTIONS {
            pool.remove(0);
        }
        pool.push(PooledConnection {
            peer: self.peer,
            stream: self.stream,
            idle_since: Instant::now(),
        });
    }
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.limits.cancel.check()?;
        loop {
            match self.stream.read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.wait_until_ready(false)?
                }
                Ok(count @ 1..) => {
                    self.failure = FailureKind::Connection;
                    return Ok(count);
                }
                result => {
                    self.service
                        .iter()
                        .try_for_each(|service| service.check_running(EOF_EXIT_WAIT))?;
                    return result;
                }
            }
        }
    }
}

/// Removes and returns the newest pooled connection to `peer` that is open and has no unread data.
fn take_pooled_connection(peer: &str) -> Option<TcpStream> {
    let mut pool = crate::lock(&POOL);
    loop {
        let index = pool.iter().rposition(|pool| pool.peer == peer)?;
        let PooledConnection { stream, idle_since, .. } = pool.remove(index);
        let is_idle = stream.peek(&mut [0]).is_err_and(|e| e.kind() == ErrorKind::WouldBlock);
        if is_idle && idle_since.elapsed() < MAX_IDLE_TIME {
            return Some(stream);
        }
    }
}

/// Connects on a detached thread, because a name lookup cannot be interrupted.
fn connect_cancellably(peer: &Url, limits: &WaitLimits) -> Result<TcpStream> {
    let (sender, receiver) = mpsc::channel();
    let peer = peer.clone();
    std::thread::Builder::new().spawn(move || drop(sender.send(resolve_and_connect(&peer))))?;
    let stream = limits.create_wait_token().receive(&receiver)?;
    let stream =
        stream.ok_or_else(|| Error::new("the connect thread exited without a result"))??;
    stream.set_nodelay(true)?;
    stream.set_nonblocking(true)?;
    Ok(stream)
}

fn resolve_and_connect(peer: &Url) -> Result<TcpStream> {
    let port = peer.port();
    let addresses: Vec<SocketAddr> = match (peer.ip(), peer.host()) {
        (Some(ip), _) => vec![(ip, port).into()],
        // A minimal container has no /etc/hosts.
        (_, "localhost") => {
            vec![(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()]
        }
        (_, host) => {
            net::use_builtin_lookups();
            let resolved = (host, port).to_socket_addrs();
            resolved.map_err(|error| Error::from(error).with_hint(UNREACHABLE_HINT))?.collect()
        }
    };
    let mut first_error = None;
    for (index, address) in addresses.iter().enumerate() {
        let is_last = index + 1 == addresses.len();
        let timeout = if is_last { CONNECT_TIMEOUT } else { FALLBACK_CONNECT_TIMEOUT };
        match TcpStream::connect_timeout(address, timeout) {
            Ok(stream) => return Ok(stream),
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    let error = first_error.map_or_else(|| Error::new("the host has no IP address"), Error::from);
    Err(error.with_hint(UNREACHABLE_HINT))
}
