//! Reusable curl processes, which keep their https connection between requests.
//!
//! curl reads all its transfers from its config at start-up, so a reusable process repeats one
//! request, with a new body each time. Each repetition is three transfers:
//!
//! 1. Read one byte from a trigger pipe, which blocks until heddle has a request.
//! 2. Send the request. The body is a memory file that curl opens through heddle's `/proc` entry.
//!    If heddle dies, that open fails and curl exits instead of sending the last body again.
//! 3. Write a NUL byte to stderr. `--fail-early` ensures that this follows only a success.

use std::fs::File;
use std::io::{self, PipeWriter, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::process::{CurlProcess, write_and_close};
use crate::base::error::Error;
use crate::lock;
use crate::platform::http::MAX_IDLE_TIME;
use crate::platform::http::wait::WaitLimits;
use crate::sys::resource;

/// The number of requests that one process serves. Each adds about 0.05 ms to curl's start-up.
const REQUESTS_PER_PROCESS: usize = 48;
/// How long a request waits for the end of a response that its previous user did not read.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(250);
/// The number of reusable processes that fit in the default limit of 1,024 descriptors.
const BASE_PROCESS_LIMIT: u64 = 32;
const MAX_RECENT_CONFIGS: usize = 16;

static POOL: Mutex<Pool> =
    Mutex::new(Pool { idle: Vec::new(), recent_configs: Vec::new(), has_evictor: false });
static IS_DISABLED: AtomicBool = AtomicBool::new(false);
/// The number of `RequestChannel` values.
static PROCESS_COUNT: AtomicU64 = AtomicU64::new(0);

struct Pool {
    /// Oldest first.
    idle: Vec<IdleProcess>,
    /// The configs of the latest requests without a body.
    recent_configs: Vec<String>,
    has_evictor: bool,
}

struct IdleProcess {
    process: CurlProcess,
    channel: RequestChannel,
    idle_since: Instant,
    is_body_complete: bool,
}

/// heddle's side of a reusable process.
pub(super) struct RequestChannel {
    config: String,
    trigger: PipeWriter,
    body_file: File,
    pub request_count: usize,
}

impl Drop for RequestChannel {
    fn drop(&mut self) {
        PROCESS_COUNT.fetch_sub(1, Relaxed);
    }
}

/// Sends the transfer `config` with `body` through a reusable process. Returns `None` if the
/// caller must use a single-use process instead.
pub(super) fn start_request(
    program: &Path,
    config: &str,
    body: Option<&[u8]>,
    limits: &WaitLimits,
) -> Option<(CurlProcess, RequestChannel)> {
    // Most URLs are fetched once, and their processes would only fill the pool.
    if IS_DISABLED.load(Relaxed) || (body.is_none() && !record_config(config)) {
        return None;
    }
    // A tuple drops in order, so an early return kills curl before it closes the trigger pipe.
    let mut reusable = take_idle_process(config, limits)
        .or_else(|| spawn_process(program, config, body.is_some(), limits))?;
    let channel = &mut reusable.1;
    channel.body_file.set_len(0).ok()?;
    channel.body_file.write_all_at(body.unwrap_or_default(), 0).ok()?;
    // If curl has exited, reading the response reports the cause.
    let _ = channel.trigger.write_all(b"!");
    channel.request_count += 1;
    Some(reusable)
}

/// Returns whether `config` is one of the recent configs, and adds it if it is not.
fn record_config(config: &str) -> bool {
    let recent_configs = &mut lock(&POOL).recent_configs;
    let is_recent = recent_configs.iter().any(|recent| recent == config);
    if !is_recent {
        recent_configs.insert(0, config.into());
        recent_configs.truncate(MAX_RECENT_CONFIGS);
    }
    is_recent
}

/// Removes and returns an idle process for `config` that is ready for another request.
fn take_idle_process(config: &str, limits: &WaitLimits) -> Option<(CurlProcess, RequestChannel)> {
    loop {
        let mut pool = lock(&POOL);
        let index = pool.idle.iter().position(|idle| idle.channel.config == config)?;
        let mut idle = pool.idle.remove(index);
        drop(pool);
        let mut limits = limits.clone();
        let timeout = (!idle.is_body_complete).then_some(DRAIN_TIMEOUT);
        limits.cancel = limits.cancel.with_timeout(timeout, || Error::new("drain timed out"));
        if idle.process.finish_transfer(&limits).is_ok() {
            return Some((idle.process, idle.channel));
        }
        if !idle.is_body_complete && limits.cancel.check().is_err() {
            return None;
        }
    }
}

/// Starts a reusable process. Returns `None` without `/proc`, or if descriptors are scarce.
fn spawn_process(
    program: &Path,
    config: &str,
    has_body: bool,
    limits: &WaitLimits,
) -> Option<(CurlProcess, RequestChannel)> {
    // A reusable process needs five descriptors, and a single-use one three.
    if let Some(extra_count) = PROCESS_COUNT.load(Relaxed).checked_sub(BASE_PROCESS_LIMIT)
        && extra_count >= resource::raise_descriptor_limit().saturating_sub(1024) / 5
    {
        return None;
    }
    let process_id = std::fs::read_link("/proc/self").ok()?;
    let body_file = resource::create_memory_file().ok()?;
    let body_path = format!("/proc/{}/fd/{}", process_id.display(), body_file.as_raw_fd());
    let copy_byte = |source: &str, target: &str| {
        format!("url = \"file://{source}\"\nrange = 0-0\noutput = \"{target}\"\n")
    };
    let request = if has_body {
        format!("{config}upload-file = \"{body_path}\"\n")
    } else {
        format!("url = \"file://{body_path}\"\nnext\n{config}")
    };
    let transfers =
        [copy_byte("/dev/fd/3", "/dev/null"), request, copy_byte("/dev/zero", "/dev/fd/2")];
    let all_transfers = vec![transfers.join("next\n"); REQUESTS_PER_PROCESS].join("next\n");
    let (trigger_reader, trigger) = io::pipe().ok()?;
    let (process, stdin) =
        CurlProcess::spawn(program, "--fail-early -K -", Some(trigger_reader.into())).ok()?;
    write_and_close(stdin, all_transfers.as_bytes(), limits).ok()?;
    PROCESS_COUNT.fetch_add(1, Relaxed);
    Some((process, RequestChannel { config: config.into(), trigger, body_file, request_count: 0 }))
}

/// Makes `process` available to later requests. `is_body_complete` tells whether the caller read
/// the response to its end.
pub(super) fn release_process(
    process: CurlProcess,
    channel: RequestChannel,
    is_body_complete: bool,
) {
    if channel.request_count == REQUESTS_PER_PROCESS {
        return;
    }
    let mut pool = lock(&POOL);
    pool.idle.push(IdleProcess { process, channel, idle_since: Instant::now(), is_body_complete });
    if !pool.has_evictor {
        pool.has_evictor = std::thread::Builder::new().spawn(evict_idle_processes).is_ok();
    }
}

/// Ends each process that has been idle for `MAX_IDLE_TIME`, and returns once the pool is empty.
fn evict_idle_processes() {
    loop {
        let mut pool = lock(&POOL);
        pool.idle.retain(|idle| idle.idle_since.elapsed() < MAX_IDLE_TIME);
        let Some(oldest) = pool.idle.first() else { return pool.has_evictor = false };
        let delay = MAX_IDLE_TIME.saturating_sub(oldest.idle_since.elapsed());
        drop(pool);
        std::thread::sleep(delay);
    }
}

/// Makes later requests use single-use processes.
pub(super) fn disable_pool() {
    IS_DISABLED.store(true, Relaxed);
}

/// Ends and reaps every idle curl process.
pub fn close_idle_connections() {
    lock(&POOL).idle.clear();
}
