//! Removes escape sequences and control characters from untrusted text.

/// A longer control string is treated as unterminated, so that it cannot hide subsequent text.
const MAX_CONTROL_STRING_LENGTH: usize = 4096;

/// The parser state between two chunks of a stream.
#[derive(Clone, Copy, Debug, Default)]
pub enum EscapeFilter {
    #[default]
    Text,
    /// After ESC.
    Escape,
    /// After ESC and an intermediate byte, as in `ESC ( B`.
    Intermediate,
    /// Inside a CSI sequence.
    Control,
    /// Inside an OSC, DCS, SOS, PM or APC string, after this many characters.
    String(usize),
}

/// Returns `text` without escape sequences and control characters, except newline and tab.
pub fn strip_control_sequences(text: &str) -> String {
    EscapeFilter::default().filter_chunk(text)
}

impl EscapeFilter {
    /// Returns the printable part of the next `chunk`.
    pub fn filter_chunk(&mut self, chunk: &str) -> String {
        chunk.chars().filter(|c| self.accept_char(*c)).collect()
    }

    fn accept_char(&mut self, c: char) -> bool {
        *self = match (*self, c) {
            (_, '\x1b') => Self::Escape,
            (Self::String(_), '\x07' | '\u{9c}') => Self::Text,
            (Self::String(length), _) if c != '\n' && length < MAX_CONTROL_STRING_LENGTH => {
                Self::String(length + 1)
            }
            (Self::Escape, '[') | (_, '\u{9b}') => Self::Control,
            (Self::Escape, ']' | 'P' | 'X' | '^' | '_') | (_, '\u{9d}') => Self::String(0),
            (Self::Escape | Self::Intermediate, ' '..='/') => Self::Intermediate,
            (Self::Control, ' '..='?') => Self::Control,
            (Self::Escape | Self::Intermediate | Self::Control, '0'..='~') => Self::Text,
            _ => {
                *self = Self::Text;
                return !c.is_control() || c == '\n' || c == '\t';
            }
        };
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sequences_are_removed_at_every_chunk_boundary() {
        let input =
            "a\x1b[1;31mb\x1b]0;title\x07c\x1b]8;;x\x1b\\d\x1b(Be\u{9b}2Jf\r\x08\x7f\u{85}\té\n";
        for (boundary, _) in input.char_indices() {
            let mut filter = EscapeFilter::default();
            assert_eq!(
                filter.filter_chunk(&input[..boundary]) + &filter.filter_chunk(&input[boundary..]),
                "abcdef\té\n"
            );
        }
    }

    #[test]
    fn an_unfinished_sequence_hides_no_later_line() {
        assert_eq!(strip_control_sequences("a\x1b]0;title\nb\x1b[1\nc\x1bé"), "a\nb\ncé");
    }
}
