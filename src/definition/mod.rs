//! Typed descriptions of an agent, and their validation. Reading one starts no process.

pub mod service;
pub mod input;
pub mod mount;
pub mod requirements;
pub mod plugin_manifest;
pub mod tool_catalog;
pub mod spec;
pub mod plan;
pub mod samples;
pub mod validate;
