//! The backends for Linux.

mod bubblewrap;
mod landlock;
mod layout;
mod native;
mod seccomp_supervisor;

pub use bubblewrap::Bubblewrap;
pub use landlock::Landlock;
pub use native::Native;

use crate::base::error::{Error, Result};

/// Fails unless /proc shows heddle's PID namespace and child lists, which reapers and the seccomp
/// supervisor depend on.
pub(super) fn check_proc() -> Result<()> {
    let self_link = std::fs::read_link("/proc/self").ok();
    let problem = if self_link != Some(std::process::id().to_string().into()) {
        "/proc is not mounted, or belongs to another PID namespace"
    } else if !std::path::Path::new("/proc/thread-self/children").exists() {
        "the kernel was built without CONFIG_PROC_CHILDREN"
    } else {
        return Ok(());
    };
    Err(Error::new(problem))
}
