//! Decides when a change time proves that a file is unchanged.
//!
//! A file system's clock advances in ticks, of a few milliseconds before Linux 6.13. A write in
//! the same tick as the previous one leaves the change time as it was.

use std::path::Path;
use std::time::{Duration, SystemTime};

use crate::sys::dir::{Dir, Stat};
use crate::sys::file;

const MAX_WAIT_MILLISECONDS: usize = 12;
/// The resolution of the coarsest timestamps, those of FAT.
const MAX_TICK: Duration = Duration::from_secs(2);

/// Returns a time that the file system of `directory` has reached, in nanoseconds. If the clock
/// ticks, every earlier change there has a smaller change time; `waits` allows up to 12 ms for that.
pub fn advance_clock(directory: &Dir, waits: bool) -> i64 {
    let read_clock = || {
        let _ = directory.as_file().set_modified(SystemTime::now());
        Stat::from_file(directory.as_file()).map_or(i64::MIN, |stat| stat.ctime)
    };
    let (start_time, mut time) = (read_clock(), read_clock());
    for _ in 0..if waits { MAX_WAIT_MILLISECONDS } else { 0 } {
        if time > start_time {
            break;
        }
        std::thread::sleep(Duration::from_millis(1));
        time = read_clock();
    }
    time
}

/// Returns a time such that a later write to a file under `path` alters a smaller change time.
/// Unlike [`advance_clock`], it writes nothing.
pub fn get_settled_time(path: &Path) -> i64 {
    let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let time = since_epoch.saturating_sub(MAX_TICK).as_nanos() as i64;
    if file::is_on_memory_file_system(path) { i64::MIN } else { time }
}

/// Returns the smallest change time that a write at `time` can get from a clock that lags by a tick.
pub fn to_earliest_ctime(time: SystemTime) -> i64 {
    let since_epoch = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    since_epoch.saturating_sub(Duration::from_millis(MAX_WAIT_MILLISECONDS as u64)).as_nanos()
        as i64
}

/// The time at which a copy was complete, and no tool had seen it.
#[derive(Clone, Copy)]
pub struct CopyTime {
    time: i64,
    is_in_memory: bool,
}

impl CopyTime {
    /// Returns the current time for a copy in `directory`, whose path is `path`.
    pub fn now(directory: &Dir, path: &Path) -> Self {
        let is_in_memory = file::is_on_memory_file_system(path);
        let hides_accesses = is_in_memory && file::is_on_noatime_mount(path);
        Self {
            time: if hides_accesses { i64::MIN } else { advance_clock(directory, true) },
            is_in_memory,
        }
    }

    /// Returns whether `stat` proves that a file has not been written since this time.
    pub fn is_unmodified(self, stat: &Stat) -> bool {
        // On a tmpfs, a write through `mmap` can leave the change time, but `mmap` is an access.
        stat.ctime < self.time && (!self.is_in_memory || stat.atime <= stat.ctime)
    }
}
