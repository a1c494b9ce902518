//! A bundle's requirements: programs, environment variables and files.

use std::fmt;

use serde_json::{Value, json};

use crate::base::error::{Context, Error, Result};
use crate::base::json::Object;
use crate::base::text;

const KIND_KEYS: [&str; 4] = ["binary", "env", "file", "node"];

/// The only programs that are run to query their version.
const VERSIONED_PROGRAMS: [&str; 2] = ["python3", "node"];

#[derive(Clone, Debug, PartialEq)]
pub struct Requirement {
    pub kind: RequirementKind,
    pub hint: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum RequirementKind {
    /// Met by any of `names`. With a `version`, each name is `python3` or `node`.
    Binary {
        names: Vec<String>,
        version: Option<VersionRange>,
    },
    Env(String),
    File(String),
    Node(VersionRange),
}

/// `>=X.Y.Z`, or `==X.Y` for every version with that prefix. It displays as its source text.
#[derive(Clone, Debug, PartialEq)]
pub struct VersionRange {
    source_text: String,
    is_exact: bool,
    parts: Vec<u64>,
}

impl VersionRange {
    fn parse(key: &str, written: String) -> Result<Self> {
        let exact = key == "version" && written.starts_with("==");
        let number = written.strip_prefix(if exact { "==" } else { ">=" }).and_then(|rest| {
            let rest = rest.trim_start();
            let digits = |part: &str| part.parse().ok().filter(|_| !part.starts_with('+'));
            rest.trim_prefix('v').split('.').map(digits).collect()
        });
        let Some(parts) = number.filter(|parts: &Vec<u64>| parts.len() <= 3) else {
            let examples = if key == "node" { "\">=20.1\"" } else { "\">=3.11\" or \"==3.11\"" };
            return Err(Error::new(format!(
                "{key} takes a range like {examples}, not {written:?}"
            )));
        };
        Ok(Self { source_text: written, is_exact: exact, parts })
    }

    /// Returns whether `version`, such as `[3, 11, 2]`, is in the range.
    pub fn contains_version(&self, version: &[u64]) -> bool {
        let found = version.iter().chain(&[0; 3]).take(self.parts.len());
        if self.is_exact { found.eq(&self.parts) } else { found.ge(&self.parts) }
    }
}

impl fmt::Display for VersionRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.source_text)
    }
}

impl Requirement {
    pub fn from_binary(name: &str) -> Self {
        Self {
            kind: RequirementKind::Binary { names: vec![name.into()], version: None },
            hint: None,
        }
    }

    pub fn get_kind_name(&self) -> &'static str {
        match self.kind {
            RequirementKind::Binary { .. } => "binary",
            RequirementKind::Env(_) => "env",
            RequirementKind::File(_) => "file",
            RequirementKind::Node(_) => "node",
        }
    }

    /// Returns the requirement's name in a report.
    pub fn format_label(&self) -> String {
        match &self.kind {
            RequirementKind::Binary { names, version } => {
                let base_names = names.iter().take(3).map(|n| n.rsplit('/').next().unwrap_or(n));
                let mut label = base_names.collect::<Vec<_>>().join(" or ");
                if names.len() > 3 {
                    label += &format!(" or {} more", names.len() - 3);
                }
                version.iter().fold(label, |label, range| format!("{label} {range}"))
            }
            RequirementKind::Env(name) | RequirementKind::File(name) => name.clone(),
            RequirementKind::Node(range) => format!("node {range}"),
        }
    }

    /// Returns whether every machine that meets this requirement has the program `name`.
    pub fn guarantees_program(&self, name: &str) -> bool {
        match &self.kind {
            RequirementKind::Binary { names, .. } => names.iter().all(|declared| declared == name),
            RequirementKind::Node(_) => name == "node",
            _ => false,
        }
    }

    /// Returns the canonical form, which manifests store.
    pub fn to_json(&self) -> Value {
        let mut entry = match &self.kind {
            RequirementKind::Binary { names, version: None } => json!({"binary": names}),
            RequirementKind::Binary { names, version: Some(range) } => {
                json!({"binary": names, "version": range.source_text})
            }
            RequirementKind::Env(name) => json!({"env": name}),
            RequirementKind::File(path) => json!({"file": path}),
            RequirementKind::Node(range) => json!({"node": range.source_text}),
        };
        if let Some(hint) = &self.hint {
            entry["hint"] = hint.as_str().into();
        }
        entry
    }
}

/// How to handle an unknown key.
#[derive(Clone, Copy, PartialEq)]
pub enum UnknownKeyPolicy {
    /// For a manifest, which a later version may have written.
    Ignore,
    /// For user input, where it is a typo.
    Reject,
}

/// Parses a list of requirements, or the legacy `{"binaries": [...], "env": [...]}`. An error
/// names the index of the invalid entry.
pub fn parse_requirements(value: &Value, policy: UnknownKeyPolicy) -> Result<Vec<Requirement>> {
    let legacy_entries;
    let entries = match value {
        Value::Array(entries) => entries,
        Value::Object(lists) => {
            legacy_entries = parse_legacy_form(lists, policy).context(|| "requires")?;
            &legacy_entries
        }
        _ => return Err(Error::new("requires must be a list").with_hint(SYNTAX_HINT)),
    };
    let parse_indexed =
        |(index, value)| parse_entry(value, policy).context(|| format!("requires[{index}]"));
    entries.iter().enumerate().map(parse_indexed).collect()
}

const SYNTAX_HINT: &str = r#"write it like [{"binary": "git"}, {"env": "API_TOKEN"}]"#;

fn parse_legacy_form(lists: &Object, policy: UnknownKeyPolicy) -> Result<Vec<Value>> {
    check_known_keys(lists, &["binaries", "env"], policy)
        .map_err(|error| error.with_hint(SYNTAX_HINT))?;
    let mut entries = Vec::new();
    for (key, kind) in [("binaries", "binary"), ("env", "env")] {
        match lists.get(key) {
            None | Some(Value::Null) => {}
            Some(Value::Array(names)) => entries.extend(names.iter().map(|n| json!({kind: n}))),
            Some(_) => {
                return Err(Error::new(format!("{key} must be a list")).with_hint(SYNTAX_HINT));
            }
        }
    }
    Ok(entries)
}

fn check_known_keys(object: &Object, known_keys: &[&str], policy: UnknownKeyPolicy) -> Result<()> {
    match object
        .keys()
        .find(|key| policy == UnknownKeyPolicy::Reject && !known_keys.contains(&key.as_str()))
    {
        Some(key) => Err(Error::new(format!("unknown key {key:?}"))
            .with_hint(format!("the keys are {}", text::format_quoted_list(known_keys)))),
        None => Ok(()),
    }
}

fn parse_entry(value: &Value, policy: UnknownKeyPolicy) -> Result<Requirement> {
    let object =
        value.as_object().ok_or_else(|| Error::new("must be an object").with_hint(SYNTAX_HINT))?;
    check_known_keys(object, &["binary", "env", "file", "node", "version", "hint"], policy)?;
    let get_field = |key: &str| object.get(key).filter(|value| !value.is_null());
    let kinds: Vec<_> =
        KIND_KEYS.iter().filter_map(|kind| Some((*kind, get_field(kind)?))).collect();
    let [(kind, value)] = kinds[..] else {
        return Err(Error::new(format!(
            "needs exactly one of {}",
            text::format_quoted_list(KIND_KEYS)
        )));
    };
    let range = |key, value| VersionRange::parse(key, parse_string(key, value)?);
    let version = get_field("version").map(|value| range("version", value)).transpose()?;
    let has_version = version.is_some();
    let requirement_kind = match kind {
        "binary" => RequirementKind::Binary { names: parse_binary_names(value)?, version },
        "env" => RequirementKind::Env(parse_string(kind, value)?),
        "file" => RequirementKind::File(parse_string(kind, value)?),
        _ => RequirementKind::Node(range(kind, value)?),
    };
    let are_all_versioned =
        |names: &[String]| names.iter().all(|name| VERSIONED_PROGRAMS.contains(&name.as_str()));
    if has_version
        && !matches!(&requirement_kind, RequirementKind::Binary { names, .. } if are_all_versioned(names))
    {
        let error = Error::new("version applies only to the binaries python3 and node");
        return Err(error.with_hint("name the version in a hint instead"));
    }
    Ok(Requirement {
        kind: requirement_kind,
        hint: get_field("hint").map(|hint| parse_string("hint", hint)).transpose()?,
    })
}

fn parse_binary_names(value: &Value) -> Result<Vec<String>> {
    let names = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    if names.is_empty() {
        return Err(Error::new("binary must name at least one program"));
    }
    names.iter().map(|name| parse_string("binary", name)).collect()
}

fn parse_string(key: &str, value: &Value) -> Result<String> {
    match value.as_str().map(str::trim) {
        Some(text) if text.contains(char::is_control) => {
            Err(Error::new(format!("{key} must not contain control characters")))
        }
        Some(text) if !text.is_empty() => Ok(text.into()),
        _ => Err(Error::new(format!("{key} must be a non-empty string"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_have_one_canonical_form() {
        let canonicalize = |value| -> Vec<_> {
            parse_requirements(&value, UnknownKeyPolicy::Reject)
                .unwrap()
                .iter()
                .map(Requirement::to_json)
                .collect()
        };
        let expected = [json!({"binary": ["jq"]}), json!({"env": "KEY"})];
        assert_eq!(canonicalize(json!([{"binary": " jq "}, {"env": "KEY"}])), expected);
        assert_eq!(canonicalize(json!({"env": ["KEY"], "binaries": ["jq"]})), expected);
    }

    #[test]
    fn an_invalid_entry_is_named_by_its_index() {
        for invalid_entry in [
            json!({}),
            json!({"env": "A", "file": "b"}),
            json!({"binary": []}),
            json!({"env": "A", "hint": "\u{1b}[2J"}),
            json!({"env": "A", "hnit": "b"}),
            json!({"node": "==20"}),
            json!({"node": ">=1.2.3.4"}),
            json!({"binary": "./python3", "version": ">=3"}),
        ] {
            let error =
                parse_requirements(&json!([{"env": "A"}, invalid_entry]), UnknownKeyPolicy::Reject)
                    .unwrap_err();
            assert!(error.message().starts_with("requires[1]: "), "{error}");
        }
    }

    #[test]
    fn versions_compare_part_by_part() {
        let is_in_range = |range: &str, found| {
            VersionRange::parse("version", range.into()).unwrap().contains_version(found)
        };
        assert!(is_in_range(">= v3.9", &[3, 11, 0]) && is_in_range("==3.11", &[3, 11, 9]));
        assert!(!is_in_range(">=3.11.1", &[3, 11]) && !is_in_range("==3.11", &[3, 12, 0]));
    }
}
