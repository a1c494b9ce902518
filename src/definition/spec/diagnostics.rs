//! Collects the errors and warnings of a spec, and formats names for their messages.

use std::collections::HashSet;
use std::fmt;

use super::budget::MAX_ERRORS;
use crate::base::error::{Error, SourceLocation, truncate_errors};
use crate::base::text;
use crate::format::document::DocumentNode;

/// The maximum number of names in one message, and the maximum length of each.
const MAX_NAMES: usize = 20;
const MAX_NAME_BYTES: usize = 200;

/// Returns `names` as a quoted list, truncated to `MAX_NAMES` and `MAX_NAME_BYTES`.
pub fn quote_names<T: AsRef<str>>(names: impl IntoIterator<Item = T>) -> String {
    let names = names.into_iter().take(MAX_NAMES);
    text::format_quoted_list(
        names.map(|name| text::truncate(name.as_ref(), MAX_NAME_BYTES).to_string()),
    )
}

/// Returns an error at `location` without a source excerpt, which could reveal a secret.
pub fn error_without_excerpt(location: DocumentNode<'_>, message: String) -> Error {
    Error::new(message).with_location(SourceLocation { excerpt: None, ..location.get_location() })
}

/// The type and name that identify a component in messages.
#[derive(Clone, Copy)]
pub struct ComponentLabel<'a> {
    pub type_name: &'a str,
    pub name: &'a str,
}

impl fmt::Display for ComponentLabel<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let type_name = text::escape_controls(text::truncate(self.type_name, MAX_NAME_BYTES));
        write!(f, "{type_name} {}", quote_names([self.name]))
    }
}

/// The deduplicated errors or warnings of one validation stage.
#[derive(Default)]
pub struct Diagnostics {
    errors: Vec<Error>,
    seen: HashSet<String>,
    /// Whether the search ended before it found all of them.
    pub is_incomplete: bool,
}

impl Diagnostics {
    pub fn add(&mut self, error: Error) {
        if self.errors.len() == MAX_ERRORS {
            self.is_incomplete = true;
        } else if self.seen.insert(error.to_string()) {
            self.errors.push(error);
        }
    }

    /// Returns the diagnostics in document order, truncated to a printable size.
    pub fn into_sorted(mut self) -> Vec<Error> {
        self.errors.sort_by_cached_key(|error| {
            error.location().map(|location| (location.file.clone(), location.line, location.column))
        });
        let mut errors = truncate_errors(&mut self.errors.iter());
        if self.is_incomplete && !errors.is_empty() {
            errors.push(Error::new(format!("the search stopped after {MAX_ERRORS} problems")));
        }
        errors
    }
}
