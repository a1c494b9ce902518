//! Cancellation tokens and timeouts, which nested work inherits and every blocking call checks.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read};
use std::os::fd::AsFd;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use crate::base::error::{Context, Error, ErrorKind, Result};
use crate::lock;
use crate::sys::poll::{self, PollFd};
use crate::sys::signal;

/// How often a wait on a channel checks for cancellation. A message wakes it immediately.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Fails if the process has received a terminating signal. For loops that have no token.
pub fn check_interrupted() -> Result<()> {
    match signal::get_received_signal() {
        Some(number) => Err(Error::with_kind(ErrorKind::Signal(number), "interrupted")),
        None => Ok(()),
    }
}

/// A file whose blocked reads fail when the process receives a terminating signal.
pub struct CancellableReader(pub File);

impl Read for CancellableReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        CancellationToken::default().poll(&mut [PollFd::for_reading(&self.0)])?;
        self.0.read(buffer)
    }
}

/// Returns an unbuffered reader of stdin. Fails if the descriptor cannot be duplicated.
pub fn open_stdin() -> Result<CancellableReader> {
    let descriptor = io::stdin().as_fd().try_clone_to_owned().context(|| "cannot read stdin")?;
    Ok(CancellableReader(descriptor.into()))
}

/// The conditions under which a piece of work must stop: its own and those of its ancestors.
///
/// The default token has no timeout and cannot be cancelled. Like every token, it fails once the
/// process has received a terminating signal. Clones share their state.
#[derive(Clone, Default)]
pub struct CancellationToken(Option<Arc<Scope>>);

struct Scope {
    condition: Condition,
    parent: CancellationToken,
}

enum Condition {
    Timeout(Timeout),
    Manual(Trigger),
}

struct Timeout {
    timer: Mutex<Timer>,
    error: Error,
}

struct Timer {
    duration: Duration,
    started_at: Instant,
    /// When the timer was paused, and by how many callers.
    paused: Option<(Instant, usize)>,
}

/// The state behind [`CancellationToken::cancel`].
#[derive(Default)]
struct Trigger {
    reason: OnceLock<Error>,
    /// Reaches end of file on cancellation. The first `poll` creates the pipe.
    wake_reader: OnceLock<PipeReader>,
    wake_writer: Mutex<Option<PipeWriter>>,
}

impl Timeout {
    fn get_remaining_time(&self) -> Duration {
        let timer = lock(&self.timer);
        let now = timer.paused.map_or_else(Instant::now, |(paused_at, _)| paused_at);
        timer.duration.saturating_sub(now - timer.started_at)
    }
}

impl Trigger {
    fn get_wake_reader(&self) -> io::Result<&PipeReader> {
        let mut wake_writer = lock(&self.wake_writer);
        if let Some(reader) = self.wake_reader.get() {
            return Ok(reader);
        }
        let (reader, writer) = io::pipe()?;
        *wake_writer = Some(writer);
        Ok(self.wake_reader.get_or_init(|| reader))
    }
}

impl std::fmt::Debug for CancellationToken {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("CancellationToken")
    }
}

impl CancellationToken {
    /// Returns a token that [`Self::cancel`] can cancel without affecting this one.
    pub fn create_child(&self) -> Self {
        self.with_condition(Condition::Manual(Trigger::default()))
    }

    /// Returns a token that also fails with `build_error()` once `timeout` has elapsed from now.
    pub fn with_timeout(
        &self,
        timeout: Option<Duration>,
        build_error: impl FnOnce() -> Error,
    ) -> Self {
        let Some(duration) = timeout else { return self.clone() };
        let timer = Mutex::new(Timer { duration, started_at: Instant::now(), paused: None });
        self.with_condition(Condition::Timeout(Timeout { timer, error: build_error() }))
    }

    fn with_condition(&self, condition: Condition) -> Self {
        Self(Some(Arc::new(Scope { condition, parent: self.clone() })))
    }

    /// Cancels the nearest token that [`Self::create_child`] returned, and its descendants: their
    /// waits wake and fail with `reason`. The first reason is kept. Does nothing if there is no
    /// such token.
    pub fn cancel(&self, reason: Error) {
        if let Some(trigger) = self.iter_triggers().next() {
            trigger.reason.get_or_init(|| reason);
            lock(&trigger.wake_writer).take();
        }
    }

    /// Iterates from this token's condition to that of its outermost ancestor.
    fn iter_conditions(&self) -> impl Iterator<Item = &Condition> {
        let scopes = std::iter::successors(self.0.as_deref(), |scope| scope.parent.0.as_deref());
        scopes.map(|scope| &scope.condition)
    }

    fn iter_timeouts(&self) -> impl Iterator<Item = &Timeout> {
        self.iter_conditions().filter_map(|condition| match condition {
            Condition::Timeout(timeout) => Some(timeout),
            Condition::Manual(_) => None,
        })
    }

    fn iter_triggers(&self) -> impl Iterator<Item = &Trigger> {
        self.iter_conditions().filter_map(|condition| match condition {
            Condition::Manual(trigger) => Some(trigger),
            Condition::Timeout(_) => None,
        })
    }

    /// Fails after a signal, a cancellation or a timeout, with the outermost one's error.
    pub fn check(&self) -> Result<()> {
        check_interrupted()?;
        let errors = self.iter_conditions().filter_map(|condition| match condition {
            Condition::Timeout(timeout) => {
                timeout.get_remaining_time().is_zero().then_some(&timeout.error)
            }
            Condition::Manual(trigger) => trigger.reason.get(),
        });
        errors.last().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Fails after a signal or a cancellation. Unlike [`Self::check`], it ignores timeouts.
    pub fn check_cancelled(&self) -> Result<()> {
        check_interrupted()?;
        let reason = self.iter_triggers().filter_map(|trigger| trigger.reason.get()).last();
        reason.map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Returns the time until the earliest timeout, or `None` if there is no timeout.
    pub fn get_remaining_time(&self) -> Option<Duration> {
        self.iter_timeouts().map(Timeout::get_remaining_time).min()
    }

    /// Runs `wait` without counting its duration against any timeout, as for a user prompt.
    pub fn pause_timeouts_during<T>(&self, wait: impl FnOnce() -> T) -> T {
        for timeout in self.iter_timeouts() {
            lock(&timeout.timer).paused.get_or_insert((Instant::now(), 0)).1 += 1;
        }
        let result = wait();
        for timeout in self.iter_timeouts() {
            let mut timer = lock(&timeout.timer);
            match timer.paused.take() {
                Some((paused_at, 1)) => timer.started_at += paused_at.elapsed(),
                paused => timer.paused = paused.map(|(paused_at, count)| (paused_at, count - 1)),
            }
        }
        result
    }

    /// Blocks until one of `watched` is ready. Fails as [`Self::check`] does.
    pub fn poll(&self, watched: &mut [PollFd<'_>]) -> Result<()> {
        while !self.poll_once(watched, None)? {}
        Ok(())
    }

    /// Blocks for at most `max_wait`, and returns whether one of `watched` is ready. It can
    /// return `false` early. Fails if [`Self::check`] fails before the wait.
    pub fn poll_once(
        &self,
        watched: &mut [PollFd<'_>],
        max_wait: Option<Duration>,
    ) -> Result<bool> {
        let mut descriptors = watched.to_vec();
        descriptors.push(PollFd::for_reading(signal::get_wake_pipe()?));
        for trigger in self.iter_triggers() {
            descriptors.push(PollFd::for_reading(trigger.get_wake_reader()?));
        }
        // Checking after the pipes exist ensures that no cancellation is missed.
        self.check()?;
        poll::poll(&mut descriptors, self.get_remaining_time().into_iter().chain(max_wait).min())?;
        for (watch, polled) in watched.iter_mut().zip(&descriptors) {
            watch.copy_events_from(polled);
        }
        Ok(watched.iter().any(PollFd::is_ready))
    }

    /// Blocks for `duration`. Fails as [`Self::check`] does.
    pub fn sleep(&self, duration: Duration) -> Result<()> {
        let started_at = Instant::now();
        while let Some(remaining) = duration.checked_sub(started_at.elapsed()) {
            self.poll_once(&mut [], Some(remaining))?;
        }
        self.check()
    }

    /// Returns the next message of `channel`, or `None` once every sender has been dropped. Fails
    /// as [`Self::check`] does.
    pub fn receive<T>(&self, channel: &Receiver<T>) -> Result<Option<T>> {
        loop {
            self.check()?;
            let remaining = self.get_remaining_time().unwrap_or(POLL_INTERVAL);
            match channel.recv_timeout(remaining.min(POLL_INTERVAL)) {
                Err(RecvTimeoutError::Timeout) => {}
                received => return Ok(received.ok()),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    #[test]
    fn the_outermost_expired_timeout_gives_the_error() {
        let root = CancellationToken::default();
        let run = root.with_timeout(Some(Duration::ZERO), || Error::new("run"));
        let call = run.with_timeout(Some(Duration::ZERO), || Error::new("call"));
        assert_eq!(call.check().unwrap_err().message(), "run");
        assert!(call.check_cancelled().is_ok());
    }

    #[test]
    fn a_timeout_interrupts_sleep() {
        let timeout = Some(Duration::from_millis(1));
        let token = CancellationToken::default().with_timeout(timeout, || Error::new("expired"));
        assert_eq!(token.sleep(HOUR).unwrap_err().message(), "expired");
    }

    #[test]
    fn a_paused_timeout_does_not_advance() {
        let token = CancellationToken::default().with_timeout(Some(HOUR), || Error::new("expired"));
        token.pause_timeouts_during(|| {
            let nested = token.pause_timeouts_during(|| token.get_remaining_time());
            assert_eq!(token.get_remaining_time(), nested);
        });
    }

    #[test]
    fn cancel_wakes_descendants_and_spares_parents_and_siblings() {
        let parent = CancellationToken::default().create_child();
        let (token, sibling) = (parent.create_child(), parent.create_child());
        let descendant = token.with_timeout(Some(HOUR), || Error::new("expired")).create_child();
        let sleeper = std::thread::spawn(move || descendant.sleep(HOUR));
        token.cancel(Error::new("first"));
        token.cancel(Error::new("second"));
        assert_eq!(sleeper.join().unwrap().unwrap_err().message(), "first");
        assert!(parent.check().is_ok() && sibling.check().is_ok());
    }
}
