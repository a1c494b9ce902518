//! Limits on counts and durations, in the syntax of flags and manifests.

use std::fmt;
use std::time::Duration;

use serde_json::Value;

use crate::base::error::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Limit<T> {
    Max(T),
    Unlimited,
}

/// Parses an integer of 1 or more. The error names the flag or field `name`.
pub fn parse_positive_integer(name: &str, text: &str) -> Result<u64> {
    let number = text.trim().parse().ok().filter(|number| *number >= 1);
    number.ok_or_else(|| invalid_value_error(name, text, "a whole number of 1 or more"))
}

/// Parses a size of 1 or more with an optional suffix `K`, `M` or `G`, which are powers of 1024.
/// `name` is the flag or field, for the error.
pub fn parse_size(name: &str, text: &str) -> Result<u64> {
    let lowercase = text.trim().to_ascii_lowercase();
    let unit = lowercase.trim_start_matches(|character: char| character.is_ascii_digit());
    let factor = match unit.trim_start().trim_suffix('b') {
        "" => 1,
        "k" | "ki" => 1 << 10,
        "m" | "mi" => 1 << 20,
        "g" | "gi" => 1 << 30,
        _ => 0,
    };
    let number = lowercase.trim_suffix(unit).parse::<u64>().ok();
    let size = number.and_then(|number| number.checked_mul(factor)).filter(|size| *size >= 1);
    let expected = "a whole number of 1 or more, optionally followed by K, M or G";
    size.ok_or_else(|| invalid_value_error(name, text, expected))
}

fn invalid_value_error(name: &str, text: &str, expected: &str) -> Error {
    Error::new(format!("{name} takes {expected}, not {text:?}"))
}

fn is_unlimited(text: &str) -> bool {
    ["unlimited", "none", "inf", "infinite"].iter().any(|w| text.trim().eq_ignore_ascii_case(w))
}

impl Limit<u64> {
    /// Parses a positive integer or `unlimited`. The error names the flag or field `name`.
    pub fn parse_count(name: &str, text: &str) -> Result<Self> {
        if is_unlimited(text) {
            return Ok(Self::Unlimited);
        }
        let expected = "a whole number of 1 or more, or \"unlimited\"";
        parse_positive_integer(name, text)
            .map(Self::Max)
            .map_err(|_| invalid_value_error(name, text, expected))
    }

    /// Parses a size with an optional suffix, or `unlimited`, as the value of the setting `name`.
    pub fn parse_size(name: &str, text: &str) -> Result<Self> {
        if is_unlimited(text) { Ok(Self::Unlimited) } else { parse_size(name, text).map(Self::Max) }
    }

    pub fn allows(self, count: u64) -> bool {
        !matches!(self, Self::Max(max) if count > max)
    }
}

impl Limit<f64> {
    /// Parses a positive number of seconds or `unlimited`. The error names the flag or field `name`.
    pub fn parse_seconds(name: &str, text: &str) -> Result<Self> {
        if is_unlimited(text) {
            return Ok(Self::Unlimited);
        }
        let seconds = text.trim().parse().ok().filter(|s: &f64| s.is_finite() && *s > 0.0);
        let expected = "a positive number of seconds, or \"unlimited\"";
        seconds.map(Self::Max).ok_or_else(|| invalid_value_error(name, text, expected))
    }

    /// Returns `None` if the limit is `Unlimited` or overflows a `Duration`.
    pub fn to_duration(self) -> Option<Duration> {
        let Self::Max(seconds) = self else { return None };
        Duration::try_from_secs_f64(seconds).ok()
    }
}

impl<T: fmt::Display> Limit<T> {
    /// Converts through text, so that 30 seconds become `30` and not `30.0`.
    pub fn to_json(self) -> Value {
        let text = self.to_string();
        text.parse().map_or(Value::String(text), Value::Number)
    }
}

impl<T: fmt::Display> fmt::Display for Limit<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Max(max) => max.fmt(f),
            Self::Unlimited => f.write_str("unlimited"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_binary_suffixes() {
        for (text, expected) in [("7", 7), ("2k", 2048), ("1 MiB", 1 << 20), ("16G", 16 << 30)] {
            assert_eq!(parse_size("--n", text).unwrap(), expected);
        }
        for text in ["0K", "-1", "1.5G", "M", "1T", "99999999999G"] {
            assert!(parse_size("--n", text).is_err(), "{text}");
        }
    }

    #[test]
    fn counts_start_at_one() {
        assert_eq!(Limit::parse_count("--n", "3").unwrap(), Limit::Max(3));
        assert_eq!(Limit::parse_count("--n", "Infinite").unwrap(), Limit::Unlimited);
        for invalid in ["0", "-1", "1.5", "", "ten"] {
            assert!(
                Limit::parse_count("--n", invalid).unwrap_err().message().starts_with("--n takes")
            );
        }
    }

    #[test]
    fn seconds_are_positive_and_finite() {
        let quarter = Limit::parse_seconds("--t", "0.25").unwrap();
        assert_eq!(quarter.to_duration(), Some(Duration::from_millis(250)));
        assert!(
            ["0", "-2", "nan", "1s"]
                .iter()
                .all(|invalid| Limit::parse_seconds("--t", invalid).is_err())
        );
    }
}
