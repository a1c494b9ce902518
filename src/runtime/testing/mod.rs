//! Test cases that are packed with a bundle: reading them, running them and checking the results.

mod case;
mod expectation;
mod observer;
mod runner;

pub use case::{TestCase, find_case_problems, load_cases};
pub use expectation::Failure;
pub use runner::{CaseReport, ModelSource, TestOptions, run_cases};
