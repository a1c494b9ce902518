//! A relative path that cannot escape the directory that it is joined to.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;

use crate::base::error::{Error, Result};
use crate::base::text;

const MAX_PATH_BYTES: usize = 1024;
const MAX_COMPONENT_BYTES: usize = 255;

/// A relative path with no empty, `.` or `..` component, no backslash and no NUL.
///
/// It compares as a string. It may contain control characters, so escape it for a terminal.
#[derive(Clone)]
pub struct ArchivePath {
    /// Shared with the ancestors, so that implied directories allocate no text.
    text: Arc<str>,
    length: usize,
}

impl ArchivePath {
    pub fn new(name: &str) -> Result<Self> {
        match find_violation(name) {
            None => Ok(Self { text: name.into(), length: name.len() }),
            Some(violation) => Err(invalid_name_error(name, &violation)),
        }
    }

    pub fn from_bytes(name: &[u8]) -> Result<Self> {
        let encoding_error = |_| invalid_name_error(&String::from_utf8_lossy(name), "is not UTF-8");
        Self::new(str::from_utf8(name).map_err(encoding_error)?)
    }

    #[inline(always)]
    pub fn as_str(&self) -> &str {
        // Every comparison in a listing calls this, and slicing a string is a function call.
        if self.length == self.text.len() { &self.text } else { &self.text[..self.length] }
    }

    pub fn join(&self, rest: &str) -> Result<Self> {
        Self::new(&format!("{self}/{rest}"))
    }

    /// Returns the parent directory, or `None` for a top-level entry.
    pub fn parent(&self) -> Option<Self> {
        self.rfind('/').map(|length| Self { text: Arc::clone(&self.text), length })
    }

    /// Returns the last component.
    pub fn name(&self) -> &str {
        self.rsplit_once('/').map_or(self, |(_, name)| name)
    }

    /// Returns the path relative to `directory`: empty if they are equal, `None` if it is outside.
    pub fn strip_directory(&self, directory: &str) -> Option<&str> {
        let rest = self.strip_prefix(directory)?;
        if rest.is_empty() { Some(rest) } else { rest.strip_prefix('/') }
    }
}

fn find_violation(name: &str) -> Option<String> {
    let violation = match name {
        "" => "is empty",
        _ if name.len() > MAX_PATH_BYTES => {
            return Some(format!("is longer than {MAX_PATH_BYTES} bytes"));
        }
        _ if name.starts_with('/') => "is absolute",
        _ if name.contains('\\') => "contains a backslash",
        _ if name.contains('\0') => "contains a NUL byte",
        _ => return name.split('/').find_map(find_component_violation),
    };
    Some(violation.into())
}

fn find_component_violation(component: &str) -> Option<String> {
    match component {
        "" => Some("has an empty component".into()),
        "." | ".." => Some(format!("has a \"{component}\" component")),
        _ if component.len() > MAX_COMPONENT_BYTES => {
            Some(format!("has a component longer than {MAX_COMPONENT_BYTES} bytes"))
        }
        _ => None,
    }
}

fn invalid_name_error(name: &str, violation: &str) -> Error {
    let display_name = text::truncate(name, 2 * MAX_PATH_BYTES);
    let ellipsis = if display_name.len() < name.len() { "..." } else { "" };
    Error::new(format!(
        "the name \"{}{ellipsis}\" {violation}",
        text::escape_controls(display_name)
    ))
}

impl Deref for ArchivePath {
    type Target = str;

    fn deref(&self) -> &str {
        self.as_str()
    }
}

impl Borrow<str> for ArchivePath {
    fn borrow(&self) -> &str {
        self
    }
}

impl AsRef<str> for ArchivePath {
    fn as_ref(&self) -> &str {
        self
    }
}

impl AsRef<Path> for ArchivePath {
    fn as_ref(&self) -> &Path {
        Path::new(self.as_str())
    }
}

impl PartialEq for ArchivePath {
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}

impl Eq for ArchivePath {}

impl PartialOrd for ArchivePath {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for ArchivePath {
    fn cmp(&self, other: &Self) -> Ordering {
        self.text.as_bytes()[..self.length].cmp(&other.text.as_bytes()[..other.length])
    }
}

impl Hash for ArchivePath {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.as_str().hash(state);
    }
}

impl fmt::Display for ArchivePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(f)
    }
}

impl fmt::Debug for ArchivePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.as_str(), f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_name_each_violation() {
        let cases: [(&[u8], &str); 11] = [
            (b"", "is empty"),
            (b"/etc", "is absolute"),
            (b"a//b", "empty component"),
            (b"a/", "empty component"),
            (b"./a", "\".\" component"),
            (b"a/../b", "\"..\" component"),
            (b"a\\b", "backslash"),
            (b"a\0b", "NUL"),
            (b"a\xff", "not UTF-8"),
            (&[b'a'; 256], "255"),
            (&[b'a'; 1025], "1024"),
        ];
        for (name, violation) in cases {
            let error = ArchivePath::from_bytes(name).unwrap_err();
            assert!(error.message().contains(violation), "{error}");
        }
    }

    #[test]
    fn unusual_but_safe_names_are_accepted() {
        for name in ["...", "..a/b..", " ", "é/\n", "C:", &"a".repeat(255)] {
            assert_eq!(ArchivePath::new(name).unwrap().as_str(), name);
        }
    }

    #[test]
    fn parent_compares_equal_to_a_parsed_path() {
        let path = ArchivePath::new("a/bc/d").unwrap();
        let parent = path.parent().unwrap();
        assert_eq!((&parent, parent.name()), (&ArchivePath::new("a/bc").unwrap(), "bc"));
        assert_eq!(parent.parent().unwrap().parent(), None);
        assert_eq!((path.strip_directory("a/bc"), path.strip_directory("a/b")), (Some("d"), None));
    }
}
