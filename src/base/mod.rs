//! Types and functions that every layer uses: errors, cancellation, events, text and JSON.

pub mod error;
pub mod json;
pub mod serialized_json;
pub mod base64;
pub mod cancel;
pub mod sort;
pub mod text;
pub mod time;
pub mod progress;
pub mod redact;
pub mod environment;
pub mod setting;
pub mod limit;
pub mod event;
