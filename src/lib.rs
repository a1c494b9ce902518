//! heddle packs an AI agent into one file, and checks and runs such bundles.
//!
//! The modules are layers: each imports only the ones listed above it. The library serves the
//! binary, the tests and the fuzzers, and its interface is not stable.

pub mod sys;
pub mod base;
pub mod format;
pub mod platform;
pub mod definition;
pub mod bundle;
pub mod service;
pub mod engine;
pub mod runtime;
pub mod server;
pub mod cli;

/// Locks `mutex` and ignores poisoning, so that cleanup continues after a panic.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
