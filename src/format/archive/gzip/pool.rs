//! Transforms chunks on worker threads and returns them in submission order.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use crate::base::error::Result;
use crate::lock;

/// With the queued chunks, this bounds memory to about 12 MiB on any machine.
const MAX_THREADS: usize = 8;
/// Chunks in flight beyond one per thread, so that no worker waits for the caller.
const EXTRA_QUEUED_CHUNKS: usize = 2;

/// One chunk in both forms. Callers recycle the buffers.
#[derive(Default)]
pub struct Chunk {
    pub uncompressed: Vec<u8>,
    pub compressed: Vec<u8>,
    /// See [`super::Deflater::prefers_speed`].
    pub prefers_speed: bool,
}

pub type ChunkTransform = fn(&mut Chunk) -> Result<()>;

enum Job {
    Queued(Chunk),
    Running,
    Finished(Result<Chunk>),
}

#[derive(Default)]
struct Queue {
    jobs: VecDeque<Job>,
    /// The numbers of jobs that have been started, and removed from the front of `jobs`.
    started_count: usize,
    removed_count: usize,
    is_closed: bool,
}

struct SharedState {
    transform: ChunkTransform,
    queue: Mutex<Queue>,
    queue_changed: Condvar,
}

pub struct Pool {
    shared: Arc<SharedState>,
    threads: Vec<JoinHandle<()>>,
}

impl Pool {
    /// Returns a pool that works on the caller's thread until [`Self::start_threads`].
    pub fn new(transform: ChunkTransform) -> Self {
        let shared =
            SharedState { transform, queue: Mutex::default(), queue_changed: Condvar::new() };
        Self { shared: Arc::new(shared), threads: Vec::new() }
    }

    /// Starts one worker per core, or as many as the system permits. One core gets none.
    pub fn start_threads(&mut self) {
        let core_count = thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
        let spawn_worker = |_| {
            let shared = Arc::clone(&self.shared);
            thread::Builder::new().spawn(move || shared.run_worker()).ok()
        };
        if core_count > 1 {
            self.threads = (0..core_count).map_while(spawn_worker).collect();
        }
    }

    pub fn has_capacity(&self) -> bool {
        let thread_count = self.threads.len();
        let capacity = if thread_count > 0 { thread_count + EXTRA_QUEUED_CHUNKS } else { 1 };
        lock(&self.shared.queue).jobs.len() < capacity
    }

    pub fn submit_chunk(&mut self, chunk: Chunk) {
        lock(&self.shared.queue).jobs.push_back(Job::Queued(chunk));
        self.shared.queue_changed.notify_all();
    }

    /// Waits for the oldest submitted chunk and returns it, or `None` if there is none.
    pub fn take_oldest(&mut self) -> Option<Result<Chunk>> {
        let mut queue = lock(&self.shared.queue);
        while !matches!(queue.jobs.front()?, Job::Finished(_)) {
            queue = match self.threads.is_empty() {
                true => self.shared.run_job_or_wait(queue),
                false => self.shared.wait_for_change(queue),
            };
        }
        queue.removed_count += 1;
        let Job::Finished(result) = queue.jobs.pop_front()? else { return None };
        Some(result)
    }
}

impl SharedState {
    fn run_worker(&self) {
        let mut queue = lock(&self.queue);
        while !queue.is_closed {
            queue = self.run_job_or_wait(queue);
        }
    }

    /// Runs the oldest queued job with the lock released. Waits for a change if there is none.
    fn run_job_or_wait<'a>(&'a self, mut queue: MutexGuard<'a, Queue>) -> MutexGuard<'a, Queue> {
        let (job_number, index) = (queue.started_count, queue.started_count - queue.removed_count);
        let job = queue.jobs.get_mut(index).map(|job| std::mem::replace(job, Job::Running));
        let Some(Job::Queued(mut chunk)) = job else { return self.wait_for_change(queue) };
        queue.started_count += 1;
        drop(queue);
        let result = (self.transform)(&mut chunk).map(|()| chunk);
        let mut queue = lock(&self.queue);
        let index = job_number - queue.removed_count;
        queue.jobs[index] = Job::Finished(result);
        self.queue_changed.notify_all();
        queue
    }

    fn wait_for_change<'a>(&self, queue: MutexGuard<'a, Queue>) -> MutexGuard<'a, Queue> {
        self.queue_changed.wait(queue).unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        lock(&self.shared.queue).is_closed = true;
        self.shared.queue_changed.notify_all();
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}
