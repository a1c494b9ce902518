//! The parsed command line, and the tables that describe it. Parsing accesses no file.

pub mod commands;
pub mod completions;
pub mod flags;
pub mod help;
pub mod man;
mod parser;

use std::path::Path;

use commands::{ALL, Command, CommandSet};
use flags::Flag;
pub use parser::parse_arguments;

use crate::base::error::Result;
use crate::base::limit;

/// The action that a command line requests.
#[derive(Debug)]
pub enum Invocation {
    /// Print the help of these commands.
    Help(CommandSet),
    Version,
    Command(Args),
}

/// A well-formed command line. Flags are looked up by their long names, and a flag that the
/// command does not accept is absent.
#[derive(Debug)]
pub struct Args {
    pub command: &'static Command,
    /// Whether this executable contains the bundle to run. The operand is then its name.
    pub standalone: bool,
    positionals: Vec<String>,
    occurrences: Vec<FlagOccurrence>,
}

pub type FlagOccurrence = (&'static Flag, Option<String>);

impl Args {
    /// Returns a positional argument after the command: `sessions rm ID` has `rm`, then the ID.
    pub fn get_positional(&self, index: usize) -> Option<&str> {
        self.positionals.get(index).map(String::as_str)
    }

    /// Returns the positional argument after the command's name: the SOURCE, FLOW, DIR, ID or BUNDLE.
    pub fn get_operand(&self) -> &str {
        self.get_positional(usize::from(self.command.get_subcommand_name().is_some())).unwrap_or("")
    }

    /// Returns the positional arguments of a command whose operand repeats.
    pub fn list_operands(&self) -> impl Iterator<Item = &str> {
        self.positionals.iter().map(String::as_str)
    }

    /// Returns every flag with its value, in command-line order.
    pub fn occurrences(&self) -> &[FlagOccurrence] {
        &self.occurrences
    }

    fn find_occurrences(&self, name: &'static str) -> impl Iterator<Item = Option<&str>> {
        debug_assert!(flags::list_flags(ALL).any(|flag| flag.name == name), "unknown flag {name}");
        let occurrences = self.occurrences.iter().filter(move |(flag, _)| flag.name == name);
        occurrences.map(|(_, value)| value.as_deref())
    }

    pub fn has_flag(&self, flag: &'static str) -> bool {
        self.find_occurrences(flag).next().is_some()
    }

    /// Returns the value of the last occurrence of `flag`.
    pub fn get_value(&self, flag: &'static str) -> Option<&str> {
        self.find_occurrences(flag).last().flatten()
    }

    pub fn get_values(&self, flag: &'static str) -> impl Iterator<Item = &str> {
        self.find_occurrences(flag).flatten()
    }

    pub fn get_path(&self, flag: &'static str) -> Option<&Path> {
        self.get_value(flag).map(Path::new)
    }

    /// Returns the value of `flag`. Fails unless it is an integer of at least 1.
    pub fn get_positive_integer(&self, flag: &'static str) -> Result<Option<u64>> {
        self.get_value(flag).map(|value| limit::parse_positive_integer(flag, value)).transpose()
    }

    /// Returns the value as a size with an optional suffix `K`, `M` or `G`.
    pub fn get_size(&self, flag: &'static str) -> Result<Option<u64>> {
        self.get_value(flag).map(|value| limit::parse_size(flag, value)).transpose()
    }

    pub fn is_verbose(&self) -> bool {
        self.has_flag("--verbose") || self.has_flag("--trace")
    }
}
