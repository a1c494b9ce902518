//! Cleanup on panic.
//!
//! Unwind tables would be a sixth of the binary, so a panic aborts without running destructors.
//! Resources that would outlive the process register a [`PanicCleanup`] instead.

use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};

type Action = Box<dyn FnOnce() + Send>;

static ACTIONS: Mutex<Vec<(u64, Action)>> = Mutex::new(Vec::new());

fn lock_actions() -> MutexGuard<'static, Vec<(u64, Action)>> {
    crate::lock(&ACTIONS)
}

/// An action that runs if the process panics before this value is dropped.
#[derive(Debug)]
pub struct PanicCleanup(u64);

impl PanicCleanup {
    /// Registers `action`, which must not create or drop a `PanicCleanup`.
    pub fn new(action: Action) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = NEXT.fetch_add(1, Relaxed);
        lock_actions().push((id, action));
        Self(id)
    }
}

impl Drop for PanicCleanup {
    fn drop(&mut self) {
        lock_actions().retain(|(id, _)| *id != self.0);
    }
}

/// Installs a hook that runs the registered actions, newest first, and exits with status 101.
pub fn install_panic_hook() {
    std::panic::set_hook(Box::new(|panic| {
        // The lock stays held, so other threads block when they register a new resource.
        let mut actions = lock_actions();
        let _ = writeln!(io::stderr(), "heddle has a bug; please report it. It {panic}");
        actions.drain(..).rev().for_each(|(_, action)| action());
        std::process::exit(101)
    }));
}
