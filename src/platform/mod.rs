//! Access to the operating system: files, child processes, sandboxes and the network.

pub mod loader;
pub mod fs;
pub mod sandbox;
pub mod process;
pub mod rpc;
pub mod http;
pub mod signature;
