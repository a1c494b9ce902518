//! String functions for messages and names.

use std::borrow::Cow;

/// The maximum length of another program's output that an error quotes.
pub const MAX_EXCERPT_BYTES: usize = 4096;

/// Returns `text` with every control character escaped, so that it prints on one line.
pub fn escape_controls(text: &str) -> Cow<'_, str> {
    escape_controls_except(text, &[])
}

/// Returns `text` with control characters escaped, except those in `allowed`.
pub fn escape_controls_except<'a>(text: &'a str, allowed: &[char]) -> Cow<'a, str> {
    let needs_escape = |c: char| c.is_control() && !allowed.contains(&c);
    if !text.contains(needs_escape) {
        return text.into();
    }
    let mut escaped = String::new();
    for c in text.chars() {
        if needs_escape(c) { escaped.extend(c.escape_default()) } else { escaped.push(c) }
    }
    escaped.into()
}

/// Returns the longest prefix of `text` that has at most `max_bytes` bytes.
pub fn truncate(text: &str, max_bytes: usize) -> &str {
    &text[..text.floor_char_boundary(max_bytes)]
}

/// Returns `name` with each run of characters outside `A-Za-z0-9._-` replaced by one hyphen.
pub fn slugify(name: &str) -> String {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    let mut slug = String::new();
    let mut is_previous_allowed = true;
    for c in name.chars() {
        if is_allowed(c) || is_previous_allowed {
            slug.push(if is_allowed(c) { c } else { '-' });
        }
        is_previous_allowed = is_allowed(c);
    }
    slug
}

/// Returns `names` quoted and separated by commas, or "none" if there are no names.
pub fn format_quoted_list<T: AsRef<str>>(names: impl IntoIterator<Item = T>) -> String {
    let quoted: Vec<_> =
        names.into_iter().map(|n| format!("\"{}\"", escape_controls(n.as_ref()))).collect();
    if quoted.is_empty() { "none".into() } else { quoted.join(", ") }
}

/// Returns `count` with `noun`, as in "1 file" and "2 files".
pub fn format_count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Bounds the work of one search, since a bundle can supply any number of candidates.
const MAX_EDIT_DISTANCE_CELLS: usize = 200_000;

/// Returns the one of `candidates` that `input` most likely misspells, if any is close enough.
pub fn find_closest_match<'a>(
    input: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    let input = input.to_lowercase();
    let mut cell_count = 0;
    let max_distance = (input.len() / 3).clamp(1, 3);
    candidates
        .into_iter()
        .filter(|candidate| {
            candidate.len().abs_diff(input.len()) <= max_distance && candidate.len() <= 100
        })
        .take_while(|candidate| {
            cell_count += (input.len() + 10) * (candidate.len() + 10);
            cell_count <= MAX_EDIT_DISTANCE_CELLS
        })
        .map(|candidate| {
            (
                compute_edit_distance(input.as_bytes(), candidate.to_lowercase().as_bytes()),
                candidate,
            )
        })
        .filter(|(distance, _)| *distance <= max_distance)
        .min_by_key(|(distance, _)| *distance)
        .map(|(_, candidate)| candidate)
}

/// Returns the edit distance of `a` and `b`. A transposition counts as one edit.
fn compute_edit_distance(a: &[u8], b: &[u8]) -> usize {
    let mut rows = vec![(0..=b.len()).collect::<Vec<_>>()];
    for i in 0..a.len() {
        let mut row = vec![i + 1];
        for j in 0..b.len() {
            let mut best =
                (rows[i][j] + usize::from(a[i] != b[j])).min(rows[i][j + 1].min(row[j]) + 1);
            if i > 0 && j > 0 && a[i] == b[j - 1] && a[i - 1] == b[j] {
                best = best.min(rows[i - 1][j - 1] + 1);
            }
            row.push(best);
        }
        rows.push(row);
    }
    rows[a.len()][b.len()]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_become_escapes() {
        assert_eq!(escape_controls("a\x1b[2J\u{9b}\né"), "a\\u{1b}[2J\\u{9b}\\né");
        assert_eq!(escape_controls_except("a\n\r", &['\n']), "a\n\\r");
    }

    #[test]
    fn truncate_never_splits_a_character() {
        assert_eq!((truncate("aé", 2), truncate("aé", 3), truncate("aé", 9)), ("a", "aé", "aé"));
    }

    #[test]
    fn slugs_keep_plain_characters() {
        assert_eq!(slugify("(My agent) v1.2!-é"), "-My-agent-v1.2---");
    }

    #[test]
    fn only_a_near_miss_is_suggested() {
        let candidates = ["bundle", "run", "validate"];
        assert_eq!(find_closest_match("bundel", candidates), Some("bundle"));
        assert_eq!(find_closest_match("RUN", candidates), Some("run"));
        assert_eq!(find_closest_match("frobnicate", candidates), None);
    }
}
