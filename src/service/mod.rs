//! Stateful components that a run uses: workspaces, plugins, model and MCP clients, sessions.

pub mod local_service;
pub mod preflight;
pub mod workspace;
pub mod plugin;
pub mod http_tool;
pub mod mcp;
pub mod model;
pub mod middleware;
pub mod session;
