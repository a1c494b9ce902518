//! Spreads a recursive file system operation over a few threads, so that its system calls and
//! their waits for the disk overlap.

use std::io;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

const MAX_HELPER_THREADS: usize = 3;

/// Counts the helper threads of one operation, across all levels of its recursion.
#[derive(Default)]
pub struct HelperThreads(AtomicUsize);

impl HelperThreads {
    /// Calls `work` for each index below `count`, even after an error, and returns the first error.
    /// A free helper joins in while at least `min_shared_count` indices remain.
    pub fn for_each_index(
        &self,
        count: usize,
        min_shared_count: usize,
        work: &(dyn Fn(usize) -> io::Result<()> + Sync),
    ) -> io::Result<()> {
        if count < min_shared_count {
            return (0..count).map(work).fold(Ok(()), Result::and);
        }
        let (next_index, first_error) = (AtomicUsize::new(0), OnceLock::new());
        let run_next = || {
            let index = next_index.fetch_add(1, Relaxed);
            if index < count
                && let Err(error) = work(index)
            {
                first_error.get_or_init(|| error);
            }
            index < count
        };
        let run_helper = || {
            while run_next() {}
            self.0.fetch_sub(1, Relaxed);
        };
        let reserve_helper =
            |active_count| (active_count < MAX_HELPER_THREADS).then_some(active_count + 1);
        thread::scope(|scope| {
            loop {
                while count.saturating_sub(next_index.load(Relaxed)) >= min_shared_count
                    && self.0.try_update(Relaxed, Relaxed, reserve_helper).is_ok()
                {
                    // If the thread cannot start, its reservation stays, so that it is not retried.
                    let _ = thread::Builder::new().spawn_scoped(scope, run_helper);
                }
                if !run_next() {
                    break;
                }
            }
        });
        first_error.into_inner().map_or(Ok(()), Err)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nested_loops_visit_every_index_once_and_report_an_error() {
        let (helpers, sum) = (HelperThreads::default(), AtomicUsize::new(0));
        let result = helpers.for_each_index(30, 2, &|outer_index| {
            helpers.for_each_index(30, 2, &|index| {
                sum.fetch_add(outer_index * 30 + index, Relaxed);
                if index == 7 { Err(io::Error::other("failed")) } else { Ok(()) }
            })
        });
        assert!(result.is_err());
        assert_eq!((sum.into_inner(), helpers.0.into_inner()), (899 * 450, 0));
    }
}
