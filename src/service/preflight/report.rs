//! The results of a preflight check, as text and as JSON.

use std::fmt;

use serde_json::{Value, json};

use super::Installer;
use crate::base::error::Result;
use crate::base::redact;
use crate::base::text;

pub struct PreflightReport {
    pub name: String,
    pub results: Vec<CheckResult>,
}

pub struct CheckResult {
    pub kind: &'static str,
    pub label: String,
    /// `None` if the requirement is met.
    pub failure_reason: Option<String>,
    pub hint: Option<String>,
    /// The installer that would meet the requirement.
    pub installer: Option<&'static Installer>,
}

impl CheckResult {
    pub fn new(kind: &'static str, label: String, reason: Option<String>) -> Self {
        Self { kind, label, failure_reason: reason, hint: None, installer: None }
    }

    /// Converts the `outcome` of a check, whose error supplies the reason and the hint.
    pub fn from_outcome(kind: &'static str, label: &str, outcome: Result<()>) -> Self {
        let error = outcome.err();
        let reason = error.as_ref().map(|error| redact::mask_secrets(error.message()).into());
        let hint = error.as_ref().and_then(|error| error.hint()).map(String::from);
        Self { hint, ..Self::new(kind, label.into(), reason) }
    }

    /// Returns the label, after the kind unless the label already starts with it.
    fn format_title(&self) -> String {
        let label = text::escape_controls(&self.label);
        if self.kind == "node" { label.into() } else { format!("{} {label}", self.kind) }
    }
}

impl PreflightReport {
    pub fn iter_unmet(&self) -> impl Iterator<Item = &CheckResult> {
        self.results.iter().filter(|result| result.failure_reason.is_some())
    }

    pub fn is_ok(&self) -> bool {
        self.iter_unmet().next().is_none()
    }

    /// Returns each applicable installer once.
    pub fn list_installers(&self) -> Vec<&'static Installer> {
        let mut installers = Vec::new();
        for installer in self.results.iter().filter_map(|result| result.installer) {
            if !installers.contains(&installer) {
                installers.push(installer);
            }
        }
        installers
    }

    pub fn to_json(&self) -> Value {
        let entries = self.results.iter().map(|CheckResult { kind, label, failure_reason: reason, hint, .. }| {
            json!({"kind": kind, "label": label, "met": reason.is_none(), "reason": reason, "hint": hint})
        });
        json!({"name": self.name, "ok": self.is_ok(), "requirements": entries.collect::<Value>()})
    }
}

impl fmt::Display for PreflightReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, total_count) = (text::escape_controls(&self.name), self.results.len());
        match self.iter_unmet().count() {
            0 if total_count == 0 => write!(f, "{name} requires nothing of this machine.")?,
            0 => write!(f, "{name}: this machine meets every requirement.")?,
            unmet_count => write!(
                f,
                "{name}: {unmet_count} of {} unmet.",
                text::format_count(total_count, "requirement")
            )?,
        }
        for result in self.iter_unmet() {
            let reason =
                text::escape_controls(result.failure_reason.as_deref().unwrap_or_default());
            write!(f, "\n  unmet  {}: {reason}", result.format_title())?;
            if let Some(hint) = &result.hint {
                write!(f, " (hint: {})", text::escape_controls(hint))?;
            }
        }
        let mut met = self.results.iter().filter(|result| result.failure_reason.is_none());
        met.try_for_each(|result| write!(f, "\n  met    {}", result.format_title()))
    }
}
