//! The requests that await a response, each with a queue of the messages routed to it.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::MAX_BUFFERED_BYTES;
use crate::base::cancel::CancellationToken;
use crate::base::error::{Error, Result};
use crate::base::json::Object;
use crate::lock;

/// How often a blocked caller checks its cancellation token. A message wakes it immediately.
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(25);
/// An estimate of the memory that a parsed message needs beyond its text.
const MESSAGE_OVERHEAD_BYTES: usize = 1024;
/// The size of one request's queue above which the reader applies backpressure.
const BACKPRESSURE_BYTES: usize = 4 << 20;

/// The other end of a connection.
pub trait Peer: Sync {
    fn pending_requests(&self) -> &Mutex<PendingRequests>;

    /// Handles an incoming `message` whose text had `byte_count` bytes.
    fn route_message(&self, message: Object, byte_count: usize);
}

/// The pending requests of one connection.
#[derive(Default)]
pub struct PendingRequests {
    /// Oldest first.
    entries: Vec<RequestEntry>,
    last_id: u64,
    connection_error: Option<Error>,
}

pub struct RequestEntry {
    pub id: u64,
    pub method: &'static str,
    /// The run that sent the request.
    pub run_id: String,
    /// Each message with the length of its text.
    queue: VecDeque<(Object, usize)>,
    queued_bytes: usize,
    error: Option<Error>,
    /// The caller, while it is blocked on an empty queue.
    waiter: Option<Thread>,
}

impl RequestEntry {
    fn wake_waiter(&mut self) {
        self.waiter.take().inspect(|waiter| waiter.unpark());
    }
}

impl PendingRequests {
    /// Returns the requests, oldest first.
    pub fn entries(&self) -> &[RequestEntry] {
        &self.entries
    }

    /// Returns why the connection was closed, or `None` while it is open.
    pub fn connection_error(&self) -> Option<&Error> {
        self.connection_error.as_ref()
    }

    pub fn allocate_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn find_entry(&mut self, id: u64) -> Option<&mut RequestEntry> {
        self.entries.iter_mut().find(|entry| entry.id == id)
    }

    /// Queues `message` for the request `id`, if that is pending. Fails if its queue is full.
    pub fn deliver_message(&mut self, id: u64, message: Object, byte_count: usize) -> Result<()> {
        let Some(entry) = self.find_entry(id) else { return Ok(()) };
        if entry.queued_bytes > MAX_BUFFERED_BYTES {
            return Err(Error::new(format!(
                "sent over {} MiB of messages while its {} call was busy",
                MAX_BUFFERED_BYTES >> 20,
                entry.method
            )));
        }
        entry.queued_bytes += byte_count + MESSAGE_OVERHEAD_BYTES;
        entry.queue.push_back((message, byte_count));
        entry.wake_waiter();
        Ok(())
    }

    /// Fails the request `id` with `error`, once it has received its queued messages.
    pub fn fail_request(&mut self, id: u64, error: Error) {
        if let Some(entry) = self.find_entry(id) {
            entry.error = Some(error);
            entry.wake_waiter();
        }
    }

    /// Fails pending and later requests with `error`. The first error is kept.
    pub fn close(&mut self, error: Error) {
        self.connection_error.get_or_insert(error);
        self.entries.iter_mut().for_each(RequestEntry::wake_waiter);
    }

    pub(super) fn needs_backpressure(&self) -> bool {
        self.entries.iter().any(|entry| entry.queued_bytes > BACKPRESSURE_BYTES)
    }

    pub(super) fn has_waiter(&self) -> bool {
        self.entries.iter().any(|entry| entry.waiter.is_some())
    }
}

/// The caller's handle on a request. Once it is dropped, a late response is ignored.
pub struct PendingRequest<'a> {
    peer: &'a dyn Peer,
    id: u64,
}

impl<'a> PendingRequest<'a> {
    /// Registers a request, which the caller then sends. Fails if the connection is closed.
    pub fn register(peer: &'a dyn Peer, method: &'static str, run_id: &str) -> Result<Self> {
        let mut pending = lock(peer.pending_requests());
        pending.connection_error.clone().map_or(Ok(()), Err)?;
        let id = pending.allocate_id();
        pending.entries.push(RequestEntry {
            id,
            method,
            run_id: run_id.into(),
            queue: VecDeque::new(),
            queued_bytes: 0,
            error: None,
            waiter: None,
        });
        Ok(Self { peer, id })
    }

    pub fn id(&self) -> u64 {
        self.id
    }

    /// Returns the next message for this request, or `None` if `idle_timeout` elapses first.
    /// Fails if `cancel` does, or if the request or the connection has failed.
    pub fn receive_message(
        &self,
        idle_timeout: Option<Duration>,
        cancel: Option<&CancellationToken>,
    ) -> Result<Option<Object>> {
        let started_at = Instant::now();
        loop {
            cancel.map_or(Ok(()), CancellationToken::check)?;
            if let Some(message) = self.pop_or_register_waiter()? {
                return Ok(Some(message));
            }
            let idle_time_left = idle_timeout.map(|it| it.saturating_sub(started_at.elapsed()));
            if idle_time_left == Some(Duration::ZERO) {
                return Ok(None);
            }
            let limits = [idle_time_left, cancel.and_then(CancellationToken::get_remaining_time)];
            thread::park_timeout(limits.into_iter().flatten().fold(POLL_INTERVAL, Duration::min));
        }
    }

    fn pop_or_register_waiter(&self) -> Result<Option<Object>> {
        let mut pending = lock(self.peer.pending_requests());
        if let Some(entry) = pending.find_entry(self.id) {
            if let Some((message, byte_count)) = entry.queue.pop_front() {
                entry.queued_bytes -= byte_count + MESSAGE_OVERHEAD_BYTES;
                return Ok(Some(message));
            }
            entry.error.clone().map_or(Ok(()), Err)?;
            entry.waiter = Some(thread::current());
        }
        pending.connection_error.clone().map_or(Ok(None), Err)
    }
}

impl Drop for PendingRequest<'_> {
    /// Routes the messages left in the queue again, so that each request of the peer's gets a
    /// response.
    fn drop(&mut self) {
        let mut pending = lock(self.peer.pending_requests());
        let index = pending.entries.iter().position(|entry| entry.id == self.id);
        let Some(entry) = index.map(|index| pending.entries.remove(index)) else { return };
        drop(pending);
        for (message, byte_count) in entry.queue {
            self.peer.route_message(message, byte_count);
        }
    }
}
