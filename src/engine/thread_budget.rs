//! One limit on the threads that execute nodes, shared by concurrent runs and all that they nest.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Condvar, Mutex};
use std::thread;
use std::time::Duration;

use crate::base::cancel::CancellationToken;
use crate::base::error::Result;
use crate::lock;

/// Flows and teams recurse, so a worker needs a stack as large as the main thread's.
const STACK_BYTES: usize = 8 << 20;
/// More threads would only consume the process limit that tools need.
const MAX_THREADS: usize = 1024;
const CANCELLATION_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// A counting semaphore. A run waits for one permit, and parallel work inside a run uses only the
/// permits that are free, so nesting neither multiplies threads nor deadlocks.
pub struct ThreadBudget {
    free_permit_count: Mutex<usize>,
    permit_released: Condvar,
    waiting_run_count: AtomicUsize,
}

/// Returns its permit to the budget when dropped.
pub struct ThreadPermit<'a>(&'a ThreadBudget);

impl Drop for ThreadPermit<'_> {
    fn drop(&mut self) {
        *lock(&self.0.free_permit_count) += 1;
        // Notifying is a system call, even if no thread waits.
        if self.0.has_waiting_runs() {
            self.0.permit_released.notify_one();
        }
    }
}

struct TaskQueue<'a> {
    budget: &'a ThreadBudget,
    task_count: usize,
    next_index: AtomicUsize,
    run_task: &'a (dyn Fn(usize) -> bool + Sync),
}

impl ThreadBudget {
    pub fn new(max_threads: usize) -> Self {
        Self {
            free_permit_count: Mutex::new(max_threads.clamp(1, MAX_THREADS)),
            permit_released: Condvar::new(),
            waiting_run_count: AtomicUsize::new(0),
        }
    }

    /// Waits for a permit. Fails if `cancel` is cancelled first.
    pub fn acquire_permit(&self, cancel: &CancellationToken) -> Result<ThreadPermit<'_>> {
        loop {
            if let Some(permit) = self.try_acquire_permit() {
                return Ok(permit);
            }
            cancel.check()?;
            self.waiting_run_count.fetch_add(1, Relaxed);
            let free_count = lock(&self.free_permit_count);
            if *free_count == 0 {
                drop(self.permit_released.wait_timeout(free_count, CANCELLATION_POLL_INTERVAL));
            }
            self.waiting_run_count.fetch_sub(1, Relaxed);
        }
    }

    fn try_acquire_permit(&self) -> Option<ThreadPermit<'_>> {
        let mut free_count = lock(&self.free_permit_count);
        *free_count = free_count.checked_sub(1)?;
        Some(ThreadPermit(self))
    }

    fn has_waiting_runs(&self) -> bool {
        self.waiting_run_count.load(Relaxed) > 0
    }

    /// Calls `run_task` with each index below `task_count`, on the calling thread and on one more
    /// thread per free permit. Tasks start in index order, and none starts after one returns false.
    pub fn run_tasks(&self, task_count: usize, run_task: &(dyn Fn(usize) -> bool + Sync)) {
        let queue = TaskQueue { budget: self, task_count, next_index: 0.into(), run_task };
        thread::scope(|scope| queue.run_worker(scope, None));
    }
}

impl TaskQueue<'_> {
    /// Runs tasks until none is left. A worker with its own `permit` gives way to a waiting run.
    fn run_worker<'s>(
        &'s self,
        scope: &'s thread::Scope<'s, '_>,
        permit: Option<ThreadPermit<'_>>,
    ) {
        loop {
            let index = self.next_index.fetch_add(1, Relaxed);
            if index >= self.task_count {
                return;
            }
            if index + 1 < self.task_count
                && !self.budget.has_waiting_runs()
                && let Some(permit) = self.budget.try_acquire_permit()
            {
                spawn_worker(scope, Box::new(move || self.run_worker(scope, Some(permit))));
            }
            if !(self.run_task)(index) {
                self.next_index.store(self.task_count, Relaxed);
            }
            if permit.is_some() && self.budget.has_waiting_runs() {
                return;
            }
        }
    }
}

/// Returns false if the system refuses another thread.
pub fn spawn_worker<'s>(
    scope: &'s thread::Scope<'s, '_>,
    worker: Box<dyn FnOnce() + Send + 's>,
) -> bool {
    thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, worker).is_ok()
}

/// Calls `worker` on `thread_count` threads, the calling one included, or on as many as the system
/// allows. Returns when all calls have returned.
pub fn run_on_threads(thread_count: usize, worker: &(dyn Fn() + Sync)) {
    thread::scope(|scope| {
        (1..thread_count.min(MAX_THREADS)).all(|_| spawn_worker(scope, Box::new(worker)));
        worker();
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nested_tasks_of_concurrent_runs_share_the_budget() {
        let budget = ThreadBudget::new(4);
        let [active_count, peak_count, completed_count] = [0, 0, 0].map(AtomicUsize::new);
        let run_leaf_task = |_| {
            peak_count.fetch_max(active_count.fetch_add(1, Relaxed) + 1, Relaxed);
            thread::sleep(Duration::from_micros(200));
            active_count.fetch_sub(1, Relaxed);
            completed_count.fetch_add(1, Relaxed);
            true
        };
        run_on_threads(6, &|| {
            let _permit = budget.acquire_permit(&CancellationToken::default()).unwrap();
            budget.run_tasks(5, &|_| {
                budget.run_tasks(5, &run_leaf_task);
                true
            });
        });
        assert_eq!(completed_count.into_inner(), 6 * 5 * 5);
        assert!(peak_count.into_inner() <= 4);
        assert_eq!(*lock(&budget.free_permit_count), 4);
    }
}
