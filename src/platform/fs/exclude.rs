//! Exclusion patterns in gitignore syntax.

use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use crate::base::error::{Error, Result};

/// An ordered list of patterns. The last one that matches a path decides whether it is excluded.
#[derive(Clone, Debug, Default)]
pub struct ExcludePatterns(Vec<Pattern>);

#[derive(Clone, Debug)]
struct Pattern {
    /// One glob per path component. `**` matches any number of components.
    globs: Vec<String>,
    /// Whether the globs match the whole relative path, and not only the file name.
    is_anchored: bool,
    is_negated: bool,
    is_directory_only: bool,
}

impl ExcludePatterns {
    /// Appends each line of `text`, except blank lines and `#` comments. Fails on a pattern that
    /// has an unclosed `[`, an unknown character class or a trailing backslash.
    pub fn add(&mut self, text: &str) -> Result<()> {
        for line in text.trim_prefix('\u{feff}').lines().filter(|line| !line.starts_with('#')) {
            self.0.extend(Pattern::parse(line)?);
        }
        Ok(())
    }

    /// Appends the patterns of `other`, which then take precedence.
    pub fn extend(&mut self, other: &Self) {
        self.0.extend_from_slice(&other.0);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the patterns for the tree at `base`, in which `base/x/y` also matches `x/y`.
    pub fn with_base(&self, base: &Path) -> Self {
        let names = || base.components().filter(|component| *component != Component::CurDir);
        let depth = names().count();
        let mut patterns = Vec::new();
        for pattern in &self.0 {
            patterns.push(pattern.clone());
            if depth > 0
                && pattern.globs.len() > depth
                && names().zip(&pattern.globs).all(|(name, glob)| name.as_os_str() == glob.as_str())
            {
                patterns.push(Pattern { globs: pattern.globs[depth..].into(), ..pattern.clone() });
            }
        }
        Self(patterns)
    }

    /// Returns whether the entry at `relative_path` is excluded. Its parents are not tested: the
    /// caller does not enter an excluded directory.
    pub fn is_excluded(&self, relative_path: &Path, is_directory: bool) -> bool {
        if self.is_empty() {
            return false;
        }
        let names: Vec<_> = relative_path.iter().map(OsStrExt::as_bytes).collect();
        let last_match = self.0.iter().rfind(|pattern| pattern.is_match(&names, is_directory));
        last_match.is_some_and(|pattern| !pattern.is_negated)
    }
}

impl Pattern {
    /// Returns `None` for a blank `line`.
    fn parse(line: &str) -> Result<Option<Self>> {
        let mut text = line.trim_end_matches(' ');
        if (text.len() - text.trim_end_matches('\\').len()) % 2 == 1 {
            // The backslash escapes the first trailing space.
            text = line.get(..=text.len()).unwrap_or(text);
        }
        let body = text.trim_prefix('!').trim_suffix('/');
        let names = body.split('/').filter(|glob| !matches!(*glob, "" | "."));
        let mut globs: Vec<String> = names.map(Into::into).collect();
        if !globs.iter().all(|glob| is_valid_glob(glob.as_bytes())) {
            let error = Error::new(format!("pattern {line:?} is not valid gitignore syntax"));
            return Err(error.with_hint("close each [, and escape a literal [ or \\ with \\"));
        }
        let is_anchored = body.contains('/');
        if is_anchored && globs.last().is_some_and(|glob| glob == "**") {
            // `a/**` matches the content of `a`, but not `a` itself.
            globs.push("*".into());
        }
        let (is_negated, is_directory_only) = (text.starts_with('!'), text.ends_with('/'));
        Ok((!globs.is_empty()).then_some(Self {
            globs,
            is_anchored,
            is_negated,
            is_directory_only,
        }))
    }

    fn is_match(&self, names: &[&[u8]], is_directory: bool) -> bool {
        let names = if self.is_anchored { names } else { &names[names.len().saturating_sub(1)..] };
        let is_wildcard = |index: usize| self.globs[index] == "**";
        let match_name = |index: usize, name_index: usize| {
            is_glob_match(self.globs[index].as_bytes(), names[name_index]).then_some(1)
        };
        (is_directory || !self.is_directory_only)
            && is_sequence_match(self.globs.len(), names.len(), &is_wildcard, &match_name)
    }
}

/// Matches a pattern of `pattern_length` tokens against `input_length` items in at most their
/// product of steps. `match_item` returns the number of tokens that matched the item.
fn is_sequence_match(
    pattern_length: usize,
    input_length: usize,
    is_wildcard: &dyn Fn(usize) -> bool,
    match_item: &dyn Fn(usize, usize) -> Option<usize>,
) -> bool {
    let (mut index, mut input_index, mut backtrack) = (0, 0, None);
    while input_index < input_length {
        if index < pattern_length && is_wildcard(index) {
            index += 1;
            backtrack = Some((index, input_index));
        } else if index < pattern_length
            && let Some(token_count) = match_item(index, input_index)
        {
            (index, input_index) = (index + token_count, input_index + 1);
        } else if let Some((wildcard_end, wildcard_input_end)) = &mut backtrack {
            *wildcard_input_end += 1;
            (index, input_index) = (*wildcard_end, *wildcard_input_end);
        } else {
            return false;
        }
    }
    (index..pattern_length).all(is_wildcard)
}

fn is_glob_match(glob: &[u8], name: &[u8]) -> bool {
    let match_byte = |index: usize, name_index: usize| {
        let (length, is_match) = match_token(&glob[index..], name[name_index])?;
        is_match.then_some(length)
    };
    is_sequence_match(glob.len(), name.len(), &|index| glob[index] == b'*', &match_byte)
}

fn is_valid_glob(mut glob: &[u8]) -> bool {
    while let Some((length, _)) = match_token(glob, 0) {
        glob = &glob[length..];
    }
    glob.is_empty()
}

/// Returns the length of the first token of `glob` and whether it matches `byte`, or `None` if
/// the token is missing or malformed.
fn match_token(glob: &[u8], byte: u8) -> Option<(usize, bool)> {
    let mut rest = glob;
    let is_match = match glob {
        [b'?', ..] => return Some((1, true)),
        [b'[', b'!' | b'^', ..] => {
            rest = &glob[2..];
            !match_bracket(&mut rest, byte)?
        }
        [b'[', ..] => {
            rest = &glob[1..];
            match_bracket(&mut rest, byte)?
        }
        _ => take_literal(&mut rest)? == byte,
    };
    Some((glob.len() - rest.len(), is_match))
}

/// Removes one byte, which may be escaped, from the start of `rest`.
fn take_literal(rest: &mut &[u8]) -> Option<u8> {
    match *rest.split_off_first()? {
        b'\\' => rest.split_off_first().copied(),
        literal => Some(literal),
    }
}

/// Removes the members of a bracket expression and its `]` from the start of `rest`, and returns
/// whether `byte` is a member.
fn match_bracket(rest: &mut &[u8], byte: u8) -> Option<bool> {
    let mut is_member = false;
    loop {
        if let Some(class) = rest.strip_prefix(b"[:")
            && let Some(end) = class.windows(2).position(|pair| pair == b":]")
        {
            is_member |= match_class(&class[..end], byte)?;
            *rest = &class[end + 2..];
        } else {
            let first = take_literal(rest)?;
            let mut last = first;
            if matches!(rest, [b'-', next, ..] if *next != b']') {
                *rest = &rest[1..];
                last = take_literal(rest)?;
            }
            is_member |= (first..=last).contains(&byte);
        }
        if let Some(after) = rest.strip_prefix(b"]") {
            *rest = after;
            return Some(is_member);
        }
    }
}

fn match_class(class_name: &[u8], byte: u8) -> Option<bool> {
    Some(match class_name {
        b"alnum" => byte.is_ascii_alphanumeric(),
        b"alpha" => byte.is_ascii_alphabetic(),
        b"blank" => matches!(byte, b' ' | b'\t'),
        b"cntrl" => byte.is_ascii_control(),
        b"digit" => byte.is_ascii_digit(),
        b"graph" => byte.is_ascii_graphic(),
        b"lower" => byte.is_ascii_lowercase(),
        b"print" => byte.is_ascii_graphic() || byte == b' ',
        b"punct" => byte.is_ascii_punctuation(),
        b"space" => byte.is_ascii_whitespace(),
        b"upper" => byte.is_ascii_uppercase(),
        b"xdigit" => byte.is_ascii_hexdigit(),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_patterns(text: &str) -> ExcludePatterns {
        let mut patterns = ExcludePatterns::default();
        patterns.add(text).unwrap();
        patterns
    }

    /// A path that ends in `/` is a directory.
    fn is_excluded(patterns: &ExcludePatterns, path: &str) -> bool {
        patterns.is_excluded(path.as_ref(), path.ends_with('/'))
    }

    #[test]
    fn patterns_follow_gitignore_syntax() {
        let cases: [(&str, &[&str], &[&str]); _] = [
            ("*.log", &["a.log", "x/.log", "x/y.log/"], &["a.log.1", "a.LOG"]),
            ("build/", &["build/", "x/build/"], &["build", "builds/"]),
            ("/build", &["build", "build/"], &["x/build"]),
            ("./doc/*.md", &["doc/a.md"], &["x/doc/a.md", "doc/x/a.md"]),
            ("**/a/b", &["a/b", "x/a/a/b"], &["a/x/b"]),
            ("a/**", &["a/b", "a/b/c/"], &["a/"]),
            ("a/**/b", &["a/b", "a/x/y/b"], &["a/xb"]),
            ("*.log\r\n# comment\n\n!keep.log", &["a.log"], &["keep.log", "# comment"]),
            ("[a-c]?[!0-9][[:digit:]]", &["bxx1"], &["dxx1", "bx11", "bxxx"]),
            ("[]-]", &["]", "-"], &["a"]),
            ("\\!a\\*\\  ", &["!a* "], &["!a*", "!ab "]),
        ];
        for (text, excluded_paths, included_paths) in cases {
            let patterns = parse_patterns(text);
            assert!(excluded_paths.iter().all(|path| is_excluded(&patterns, path)), "{text}");
            assert!(!included_paths.iter().any(|path| is_excluded(&patterns, path)), "{text}");
        }
    }

    #[test]
    fn a_pattern_may_start_with_the_base_directory() {
        let patterns = parse_patterns("app/build\n/app").with_base("./app/".as_ref());
        assert!(is_excluded(&patterns, "build") && !is_excluded(&patterns, "src/build"));
    }

    #[test]
    fn malformed_patterns_are_rejected() {
        for text in ["[a", "a\\", "[[:word:]]", "[]"] {
            assert!(ExcludePatterns::default().add(text).is_err(), "{text}");
        }
    }
}
