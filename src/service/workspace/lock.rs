//! A readers-writer lock on directory trees that holds across processes.
//!
//! The holder flags each locked directory and its ancestors, so a lock on a tree also excludes
//! locks on the trees inside it. No lock file is created.

use std::path::Path;
use std::time::Duration;

use crate::base::cancel::CancellationToken;
use crate::base::error::Result;
use crate::sys::dir::Dir;
use crate::sys::dir_lock::DirectoryFlag;
use crate::sys::random;

const MIN_BACKOFF_MICROSECONDS: u64 = 250;
const MAX_BACKOFF_MICROSECONDS: u64 = 20_000;

/// The flag for a locked directory, and the flag for its ancestors.
type FlagPair = [DirectoryFlag; 2];

const READ_FLAGS: FlagPair = [DirectoryFlag::Reading, DirectoryFlag::ReadingDescendant];
const WRITE_FLAGS: FlagPair = [DirectoryFlag::Writing, DirectoryFlag::WritingDescendant];

/// Dropping it releases the lock.
pub struct TreeLock {
    /// One handle per directory, because a handle does not see its own flags, and whether the
    /// directory is locked itself or is only an ancestor.
    directories: Vec<(Dir, bool)>,
    flags: FlagPair,
}

impl TreeLock {
    /// Waits until no writer holds one of the canonical `directories`. Fails only if cancelled.
    pub fn acquire_shared(directories: &[&Path], cancel: &CancellationToken) -> Result<Self> {
        Self::acquire(directories, READ_FLAGS, cancel)
    }

    /// Waits until no reader or writer holds one of `directories`. Fails only if cancelled.
    pub fn acquire_exclusive(directories: &[&Path], cancel: &CancellationToken) -> Result<Self> {
        let lock = Self::acquire(directories, WRITE_FLAGS, cancel)?;
        // New readers now wait, so the current ones drain.
        let mut backoff = MIN_BACKOFF_MICROSECONDS;
        while lock.has_other_holder(READ_FLAGS) {
            sleep_with_backoff(&mut backoff, cancel)?;
        }
        Ok(lock)
    }

    /// Sets `flags` and then tests for writers, so that of two contenders at least one retries.
    fn acquire(directories: &[&Path], flags: FlagPair, cancel: &CancellationToken) -> Result<Self> {
        let mut paths = Vec::new();
        for path in directories.iter().flat_map(|directory| directory.ancestors()) {
            if !paths.contains(&path) {
                paths.push(path);
            }
        }
        let mut backoff = MIN_BACKOFF_MICROSECONDS;
        loop {
            let open_directory =
                |path: &&Path| Some((Dir::open(path).ok()?, directories.contains(path)));
            let lock =
                Self { directories: paths.iter().filter_map(open_directory).collect(), flags };
            while lock.has_other_holder(WRITE_FLAGS) {
                sleep_with_backoff(&mut backoff, cancel)?;
            }
            for (directory, is_locked) in &lock.directories {
                // This fails on an unreadable ancestor and on a file system without locks.
                let _ = directory.set_flag(flags[usize::from(!is_locked)]);
            }
            if !lock.has_other_holder(WRITE_FLAGS) {
                return Ok(lock);
            }
            drop(lock);
            sleep_with_backoff(&mut backoff, cancel)?;
        }
    }

    fn has_other_holder(&self, [flag, descendant_flag]: FlagPair) -> bool {
        self.directories.iter().any(|(directory, is_locked)| {
            let is_set = |flag| directory.is_flag_set(flag).unwrap_or(false);
            is_set(flag) || *is_locked && is_set(descendant_flag)
        })
    }
}

impl Drop for TreeLock {
    fn drop(&mut self) {
        for (directory, is_locked) in &self.directories {
            let _ = directory.clear_flag(self.flags[usize::from(!is_locked)]);
        }
    }
}

/// Sleeps for a random time below `backoff` microseconds, and doubles `backoff` up to its maximum.
fn sleep_with_backoff(backoff: &mut u64, cancel: &CancellationToken) -> Result<()> {
    std::thread::sleep(Duration::from_micros(random::generate_u128() as u64 % *backoff));
    *backoff = MAX_BACKOFF_MICROSECONDS.min(*backoff * 2);
    cancel.check()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::error::Error;
    use crate::platform::fs::TempDir;

    #[test]
    fn a_writer_excludes_nested_and_enclosing_trees_only() {
        let root = TempDir::new("test").unwrap();
        let [locked, nested, sibling] = ["a", "a/b", "c"].map(|name| root.path().join(name));
        [&nested, &sibling].map(std::fs::create_dir_all).into_iter().for_each(Result::unwrap);
        // A cancelled token turns every wait into an error.
        let cancel = CancellationToken::default().create_child();
        cancel.cancel(Error::new("blocked"));
        let writer = TreeLock::acquire_exclusive(&[&locked, &nested], &cancel).unwrap();
        for path in [root.path(), &locked, &nested] {
            assert!(TreeLock::acquire_shared(&[path], &cancel).is_err(), "{path:?}");
            assert!(TreeLock::acquire_exclusive(&[path], &cancel).is_err(), "{path:?}");
        }
        assert!(TreeLock::acquire_exclusive(&[&sibling], &cancel).is_ok());
        drop(writer);
        let waiting = CancellationToken::default();
        let _readers =
            [&locked, &nested].map(|path| TreeLock::acquire_shared(&[path], &waiting).unwrap());
        assert!(TreeLock::acquire_exclusive(&[root.path()], &cancel).is_err());
    }
}
