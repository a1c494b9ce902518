//! Environment variables, and `$NAME` references to them.
//!
//! The process environment is never modified, because `setenv` is not thread-safe. Changes go
//! into an overlay, which every function here and every child process sees.

use std::ffi::OsString;
use std::sync::Mutex;

use crate::base::error::{Error, Result};
use crate::base::redact;
use crate::lock;

/// Names with their replacement values, latest last. `None` hides a variable.
static OVERLAY: Mutex<Vec<(String, Option<OsString>)>> = Mutex::new(Vec::new());

/// Returns the value of the variable `name`, or `None` if it is unset.
pub fn get_raw_variable(name: &str) -> Option<OsString> {
    let overlay = lock(&OVERLAY);
    let entry = overlay.iter().rfind(|(overlay_name, _)| overlay_name == name);
    entry.map_or_else(|| std::env::var_os(name), |(_, value)| value.clone())
}

/// Returns the value of the variable `name`, or `None` if it is unset, empty or not UTF-8.
pub fn get_variable(name: &str) -> Option<String> {
    get_raw_variable(name)?.into_string().ok().filter(|value| !value.is_empty())
}

/// Returns the value of the variable `name`. Fails where [`get_variable`] returns `None`.
pub fn require_variable(name: &str) -> Result<String> {
    get_variable(name).ok_or_else(|| {
        Error::new(format!("the environment variable {name} is not set"))
            .with_hint(format!("export {name}=..."))
    })
}

/// Returns every variable, for the environment of a child process.
pub fn list_variables() -> Vec<(OsString, OsString)> {
    let mut variables: Vec<_> = std::env::vars_os().collect();
    for (name, value) in lock(&OVERLAY).iter() {
        variables.retain(|(existing_name, _)| existing_name != name.as_str());
        variables.extend(value.clone().map(|value| (name.into(), value)));
    }
    variables
}

/// Sets the variable `name`. Fails if `name` is empty or contains `=`, or either contains NUL.
pub fn set_variable(name: &str, value: &str) -> Result<()> {
    if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
        return Err(Error::new(format!("invalid name or value of environment variable {name:?}")));
    }
    lock(&OVERLAY).push((name.into(), Some(value.into())));
    Ok(())
}

/// Hides the variable `name` from this module and from child processes.
pub fn remove_variable(name: &str) {
    lock(&OVERLAY).push((name.into(), None));
}

/// Splits `text` at each `$NAME` and `${NAME}` into (preceding text, name). `$$` is a literal `$`.
fn split_at_references(mut text: &str) -> impl Iterator<Item = (&str, Option<&str>)> {
    std::iter::from_fn(move || {
        let Some((before, after)) = text.split_once('$') else {
            return Some((std::mem::take(&mut text), None)).filter(|(rest, _)| !rest.is_empty());
        };
        let unbraced = after.trim_prefix('{');
        let length = unbraced.find(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let (name, rest) = unbraced.split_at(length.unwrap_or(unbraced.len()));
        let rest = if unbraced.len() < after.len() { rest.strip_prefix('}') } else { Some(rest) };
        let (segment, rest) = match rest.filter(|_| name.starts_with(|c: char| !c.is_numeric())) {
            Some(rest) => ((before, Some(name)), rest),
            None => ((&text[..=before.len()], None), after.trim_prefix('$')),
        };
        text = rest;
        Some(segment)
    })
}

/// Returns the names of the variables that `text` references.
pub fn find_variable_names(text: &str) -> impl Iterator<Item = &str> {
    split_at_references(text).filter_map(|(_, name)| name)
}

/// Returns `text` with each reference replaced by its value, which is registered as a secret.
/// Fails if a variable is unset.
pub fn expand_variables(text: &str) -> Result<String> {
    let mut expanded = String::new();
    for (before, name) in split_at_references(text) {
        expanded += before;
        if let Some(name) = name {
            let value = require_variable(name)?;
            redact::register_secret(&value);
            expanded += &value;
        }
    }
    Ok(expanded)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_have_two_syntaxes() {
        let names: Vec<_> = find_variable_names("$A-${B_1}x $$C $5 ${D $").collect();
        assert_eq!(names, ["A", "B_1"]);
    }

    #[test]
    fn other_dollar_signs_are_literal() {
        assert_eq!(expand_variables("$$C costs $5 ${D $").unwrap(), "$C costs $5 ${D $");
    }

    #[test]
    fn the_overlay_sets_and_removes_variables() {
        const NAME: &str = "HEDDLE_OVERLAY_TEST";
        let is_listed = || list_variables().iter().any(|(name, _)| name == NAME);
        set_variable(NAME, "1").unwrap();
        assert!(get_variable(NAME).unwrap() == "1" && is_listed());
        remove_variable(NAME);
        assert!(get_variable(NAME).is_none() && !is_listed());
    }
}
