//! An Agent Spec document as typed components, with references resolved.
//!
//! `component`, `connection` and `dependencies` define the types. Each other file extends `Reader`
//! with the methods that read one group of components.

mod agent;
mod budget;
mod class;
mod component;
mod connection;
mod field;
mod flow;
pub mod mermaid;
mod model;
mod subflow;
mod summarization;
mod node;
mod packing;
mod diagnostics;
mod property;
mod reader;
mod references;
mod request;
mod template;
mod tool;
mod root;
mod unused;
mod dependencies;
mod serialize;
mod graph;

pub use component::*;
pub use connection::*;
pub use dependencies::*;
pub use root::{ReadOptions, Spec, SpecDocuments, read_middleware};
pub use summarization::{Summarizer, SummaryTrigger};
