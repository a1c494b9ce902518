//! Test support. A test starts with `use crate::support::*`:
//!
//! ```text
//! let env = TestEnvironment::new();
//! env.write_tool("count", r#"echo '{"n": 1}'"#);
//! let flow = build_demo_flow([build_tool_node("count")]);
//! let state = env.flow_command(&flow).arg("--strict").run().parse_final_state();
//! env.heddle_command("validate missing.json").run().assert_fails_with(&["missing.json"]);
//! ```

mod command;
mod environment;
mod output;
mod pty;
mod random;
mod specs;

pub mod model;
pub mod plugin;
pub mod sandbox;
pub mod tar;

pub use command::{RunningCommand, TestCommand, wait_until};
pub use environment::{HEDDLE, TestEnvironment, is_ci, is_program_missing};
pub use output::CommandOutput;
pub use random::SeededRandom;
pub use serde_json::{Value, json};
pub use specs::*;
