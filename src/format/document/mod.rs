//! Parses JSON and YAML, either to a tree whose nodes have source locations or to a plain `Value`.

mod escape;
mod json;
pub mod size;
mod source;
mod tree;
mod value;
mod yaml;

use serde_json::Value;

use crate::base::error::{Error, Result};
pub use escape::{parse_hex, parse_utf16_escape};
use source::Source;
pub use tree::ValueType;
use tree::{NodeId, Tree};
pub use value::DocumentNode;

/// The maximum size of a document.
pub const MAX_BYTES: usize = 10 << 20;
/// The maximum nesting depth of lists and objects in a document.
pub const MAX_DEPTH: usize = 100;
/// The maximum number of values and keys in a document.
const MAX_NODES: usize = 2_000_000;
/// The maximum nesting depth of another program's output.
const MAX_PROGRAM_OUTPUT_DEPTH: usize = 127;
/// The maximum memory that another program's output may occupy once it is parsed.
const MAX_PROGRAM_OUTPUT_MEMORY: usize = 256 << 20;
/// The maximum nesting depth of heddle's own files, which wrap documents and program output.
const MAX_STORED_DEPTH: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Json,
    Yaml,
}

impl Format {
    /// Returns YAML for the extensions `.yaml` and `.yml`, in any case, and otherwise JSON.
    pub fn from_file_name(file_name: &str) -> Self {
        let extension = file_name.rsplit_once('.').map_or("", |(_, extension)| extension);
        let is_yaml = ["yaml", "yml"].iter().any(|known| extension.eq_ignore_ascii_case(known));
        if is_yaml { Self::Yaml } else { Self::Json }
    }

    /// Returns `JSON` or `YAML`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Json => "JSON",
            Self::Yaml => "YAML",
        }
    }
}

#[derive(Debug)]
pub struct Document {
    source: Source<'static>,
    tree: Tree,
    root: NodeId,
}

impl Document {
    /// Parses a user's file, or fails with its first syntax error. Errors refer to it as `file`.
    pub fn from_bytes(file: &str, bytes: &[u8], format: Format) -> Result<Self> {
        if bytes.len() > MAX_BYTES {
            let message =
                format!("{file} is over {} MiB, the limit of a document", MAX_BYTES >> 20);
            return Err(Error::new(message).with_hint("move large text into a mounted file"));
        }
        let source = Source::new(file, bytes, format)?.into_owned();
        let result = match format {
            Format::Json => json::parse_tree(&source),
            Format::Yaml => yaml::parse_yaml(&source),
        };
        let (tree, root) = result.map_err(|error| source.add_paste_hint(error))?;
        Ok(Self { source, tree, root })
    }

    pub fn root(&self) -> DocumentNode<'_> {
        DocumentNode::new(self, self.root)
    }

    pub fn file(&self) -> &str {
        &self.source.file
    }

    pub fn format(&self) -> Format {
        self.source.format
    }

    /// Returns the memory that the source text and the tree occupy, in bytes.
    pub fn get_memory_usage(&self) -> usize {
        self.source.text.len() + self.tree.get_memory_usage()
    }
}

/// Parses a user's JSON, such as a flag's value. An error has `name`, the line and the column.
/// Unlike [`Document::from_bytes`], it leaves the size limit to the caller.
pub fn parse_user_json(name: &str, bytes: &[u8]) -> Result<Value> {
    let source = Source::new(name, bytes, Format::Json)?;
    json::parse_value(&source, MAX_DEPTH).map_err(|error| source.add_paste_hint(error))
}

/// Parses another program's JSON. Invalid UTF-8 and unpaired surrogates become U+FFFD. Fails on a
/// syntax error or in [`check_program_output_size`]. The caller adds the program's name to the error.
pub fn parse_json_lossy(bytes: &[u8]) -> Result<Value> {
    check_program_output_size(bytes)?;
    parse_lossy_with_depth(bytes, MAX_PROGRAM_OUTPUT_DEPTH)
}

/// Fails if the parsed value of the JSON in `bytes` would exceed `MAX_PROGRAM_OUTPUT_MEMORY`.
pub fn check_program_output_size(bytes: &[u8]) -> Result<()> {
    // No byte adds more than `2 * VALUE_BYTES`, so short input needs no scan.
    if bytes.len() < MAX_PROGRAM_OUTPUT_MEMORY / (2 * size::VALUE_BYTES) {
        return Ok(());
    }
    let size = size::estimate_parsed_size(bytes);
    if size <= MAX_PROGRAM_OUTPUT_MEMORY {
        return Ok(());
    }
    let message = format!(
        "the JSON has too many values: they need about {} MiB of memory, and the limit is {} MiB",
        size >> 20,
        MAX_PROGRAM_OUTPUT_MEMORY >> 20
    );
    Err(Error::new(message).with_hint("write bulk data to a file, or return it as one string"))
}

/// Like [`parse_json_lossy`], for a file that heddle wrote. There is no memory limit.
pub fn parse_stored_json(bytes: &[u8]) -> Result<Value> {
    parse_lossy_with_depth(bytes, MAX_STORED_DEPTH)
}

fn parse_lossy_with_depth(bytes: &[u8], max_depth: usize) -> Result<Value> {
    let replaced_text;
    let source = match Source::new("", bytes, Format::Json) {
        Err(_) => {
            replaced_text = String::from_utf8_lossy(bytes);
            Source::new("", replaced_text.as_bytes(), Format::Json)
        }
        source => source,
    };
    source.and_then(|source| json::parse_value(&source, max_depth)).map_err(|error| {
        let suffix = error.location().map_or_default(|location| {
            format!(" at line {}, column {}", location.line, location.column)
        });
        Error::new(format!("{}{suffix}", error.message()))
    })
}

/// Returns the type of `value` for use in messages: "a string", "a list", "null".
pub fn describe_value_type(value: &Value) -> &'static str {
    ValueType::from_value(value).get_description()
}
