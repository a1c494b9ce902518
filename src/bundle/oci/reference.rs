//! References to a manifest in a registry: `oci://HOST/NAME:TAG` or `oci://HOST/NAME@sha256:HEX`.

use std::fmt;

use crate::base::error::{Error, Result};
use crate::format::archive::Digest;
use crate::platform::http::Url;

pub const SCHEME: &str = "oci://";
const MAX_TAG_LENGTH: usize = 128;

#[derive(Clone)]
pub struct OciReference {
    /// The host, with its port if the reference has one.
    pub host: String,
    pub repository: String,
    pub tag: String,
    /// The manifest's digest, which takes precedence over `tag`.
    pub digest: Option<Digest>,
}

impl OciReference {
    /// Parses `text`. The tag defaults to `latest`. Errors never quote credentials.
    pub fn parse(text: &str) -> Result<Self> {
        let syntax_error = |problem: String| {
            Error::new(format!("invalid registry reference: {problem}"))
                .with_hint("write oci://HOST/NAME:TAG or oci://HOST/NAME@sha256:HEX")
        };
        let Some(rest) = text.strip_prefix(SCHEME) else {
            return Err(syntax_error(format!("it does not start with {SCHEME}")));
        };
        let (host, path) = rest.split_once('/').unwrap_or((rest, ""));
        let (name, digest) =
            path.split_once('@').map_or((path, None), |parts| (parts.0, Some(parts.1)));
        if host.contains('@') || digest.is_some_and(|digest| digest.contains('/')) {
            return Err(Error::new("a registry reference cannot contain credentials")
                .with_hint(super::LOGIN_HINT));
        }
        if host.contains(['?', '#']) || Url::parse(&format!("https://{host}")).is_err() {
            return Err(syntax_error(format!("{host:?} is not a host")));
        }
        let (repository, tag) = name.split_once(':').unwrap_or((name, "latest"));
        if !repository.split('/').all(is_name_component) {
            return Err(syntax_error(format!(
                "the name {repository:?} must be lowercase letters and digits, joined by / . _ or -"
            )));
        }
        let is_tag_character = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
        if !(1..=MAX_TAG_LENGTH).contains(&tag.len())
            || tag.starts_with(['.', '-'])
            || !tag.chars().all(is_tag_character)
        {
            return Err(syntax_error(format!(
                "the tag {tag:?} must be 1 to {MAX_TAG_LENGTH} of A-Za-z0-9_.- and not start with . or -"
            )));
        }
        let digest = digest.map(|digest| {
            parse_digest(digest)
                .ok_or_else(|| syntax_error(format!("{digest:?} is not sha256: and 64 hex digits")))
        });
        let (host, digest) = (host.to_ascii_lowercase(), digest.transpose()?);
        Ok(Self { host, repository: repository.into(), tag: tag.into(), digest })
    }

    /// Returns the last component of the repository's name.
    pub fn get_base_name(&self) -> &str {
        self.repository.rsplit('/').next().unwrap_or_default()
    }

    pub fn with_digest(&self, digest: Digest) -> Self {
        Self { digest: Some(digest), ..self.clone() }
    }
}

impl fmt::Display for OciReference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{SCHEME}{}/{}", self.host, self.repository)?;
        match self.digest {
            Some(digest) => write!(f, "@sha256:{digest}"),
            None => write!(f, ":{}", self.tag),
        }
    }
}

/// Parses `sha256:HEX`.
pub(super) fn parse_digest(text: &str) -> Option<Digest> {
    Digest::parse(text.strip_prefix("sha256:")?)
}

fn is_name_component(component: &str) -> bool {
    let is_alphanumeric = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_separator =
        |text: &str| matches!(text, "." | "_" | "__") || text.chars().all(|c| c == '-');
    component.starts_with(is_alphanumeric)
        && component.ends_with(is_alphanumeric)
        && component.split(is_alphanumeric).all(is_separator)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn valid_references_are_normalized() {
        let digest = format!("@sha256:{}", "ab".repeat(32));
        for (text, expected) in [
            ("oci://Registry.test/a".into(), "oci://registry.test/a:latest".into()),
            ("oci://[::1]:5000/a/b--c__d:V1.0".into(), "oci://[::1]:5000/a/b--c__d:V1.0".into()),
            (format!("oci://h:1/a:v1{digest}"), format!("oci://h:1/a{digest}")),
        ] {
            assert_eq!(OciReference::parse(&text).unwrap().to_string(), expected);
        }
    }

    #[test]
    fn invalid_references_are_rejected_without_quoting_credentials() {
        for rest in [
            "h",
            "/a",
            "h/A",
            "h/a/../b",
            "h/a?b",
            "h/a:",
            "h/a:-x",
            "h/a:b/c",
            "h/a@md5:0",
            "u:secret@h/a",
            "u:secret/x@h/a",
        ] {
            let error = OciReference::parse(&format!("{SCHEME}{rest}")).err().expect(rest);
            assert!(!error.message().contains("secret"), "{error}");
        }
    }
}
