//! Executes a validated flow. The engine never prints and never reads stdin: it reports through
//! an event sink, and requests user input through a callback.
//!
//! No two files import each other. Only two recursions exist, and both go through a callback: a
//! node executes a subflow (`Scope::run_flow`), and an agent messages a team member (`TeamTools`).

mod agent;
pub(crate) mod checkpoint;
pub(crate) mod context;
pub(crate) mod conversation;
pub(crate) mod flow;
mod hooks;
mod input_request;
mod inputs;
mod mcp_tool;
mod model_call;
mod node;
mod output_schema;
mod parallel;
mod plugin_host;
pub(crate) mod state;
mod subflow;
pub(crate) mod summary_cache;
mod thread_budget;
mod tool;
mod tool_call_summary;
mod user_input;

pub use context::{Engine, Limits};
pub use input_request::{InputHandler, InputRequest};
pub use output_schema::{build_object_schema, is_free_text};
pub use thread_budget::{ThreadBudget, run_on_threads, spawn_worker};
pub use tool_call_summary::ToolCallSummary;
