//! A position in YAML text, with the indentation of the current line.

/// Returns whether `byte` is a space, a tab, a line break or the end of the text.
#[inline(always)]
pub fn is_separator(byte: Option<u8>) -> bool {
    matches!(byte, None | Some(b' ' | b'\t' | b'\n' | b'\r'))
}

pub fn is_flow_indicator(byte: u8) -> bool {
    matches!(byte, b',' | b'[' | b']' | b'{' | b'}')
}

#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    pub text: &'a str,
    pub offset: usize,
    /// The offset of the current line.
    pub line_start: usize,
    /// The number of spaces that start the current line. Tabs do not count as indentation.
    pub indent: isize,
    /// The offset of the first character of the current line that is not a space or a tab.
    pub content_start: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(text: &'a str) -> Self {
        let mut cursor = Self { text, offset: 0, line_start: 0, indent: 0, content_start: 0 };
        cursor.enter_line();
        cursor
    }

    fn enter_line(&mut self) {
        self.line_start = self.offset;
        self.skip_while(|byte| byte == b' ');
        self.indent = self.get_column();
        self.skip_blanks();
        self.content_start = self.offset;
    }

    #[inline(always)]
    pub fn peek(&self) -> Option<u8> {
        self.peek_at(0)
    }

    #[inline(always)]
    pub fn peek_at(&self, distance: usize) -> Option<u8> {
        self.text.as_bytes().get(self.offset + distance).copied()
    }

    pub fn consume_byte(&mut self, expected: u8) -> bool {
        let is_present = self.peek() == Some(expected);
        self.offset += usize::from(is_present);
        is_present
    }

    /// Consumes matching bytes. `predicate` must reject line breaks and treat non-ASCII bytes alike.
    pub fn consume_while(&mut self, predicate: impl Fn(u8) -> bool) -> &'a str {
        let start = self.offset;
        self.skip_while(predicate);
        &self.text[start..self.offset]
    }

    fn skip_while(&mut self, predicate: impl Fn(u8) -> bool) {
        self.offset +=
            self.text.as_bytes()[self.offset..].iter().take_while(|byte| predicate(**byte)).count();
    }

    pub fn skip_blanks(&mut self) {
        self.skip_while(|byte| matches!(byte, b' ' | b'\t'));
    }

    /// Consumes and returns the next whitespace-delimited word on this line.
    pub fn consume_word(&mut self) -> &'a str {
        self.skip_blanks();
        self.consume_while(|byte| !is_separator(Some(byte)))
    }

    pub fn consume_line(&mut self) -> &'a str {
        self.consume_while(|byte| !matches!(byte, b'\n' | b'\r'))
    }

    /// Consumes a line break and the indentation after it. Returns whether there was one.
    pub fn consume_line_break(&mut self) -> bool {
        let is_present = self.consume_byte(b'\r') | self.consume_byte(b'\n');
        if is_present {
            self.enter_line();
        }
        is_present
    }

    /// Consumes line breaks and blank lines, and returns the number of breaks.
    pub fn consume_line_breaks(&mut self) -> usize {
        std::iter::from_fn(|| self.consume_line_break().then_some(())).count()
    }

    /// Skips spaces, tabs and a comment, and returns whether the line ends there.
    pub fn skip_to_line_end(&mut self) -> bool {
        self.skip_blanks();
        if self.is_at_comment() {
            self.consume_line();
        }
        matches!(self.peek(), None | Some(b'\n' | b'\r'))
    }

    pub fn skip_to_content(&mut self) {
        while self.skip_to_line_end() && self.consume_line_break() {}
    }

    pub fn is_at_comment(&self) -> bool {
        let before = || self.offset.checked_sub(1).map(|before| self.text.as_bytes()[before]);
        self.peek() == Some(b'#') && is_separator(before())
    }

    /// Returns whether `indicator` is next and is followed by a separator.
    pub fn is_at_indicator(&self, indicator: u8) -> bool {
        self.peek() == Some(indicator) && is_separator(self.peek_at(1))
    }

    /// Returns the column in bytes. Only ASCII can precede a block collection on its line.
    pub fn get_column(&self) -> isize {
        (self.offset - self.line_start) as isize
    }

    /// Returns whether only spaces and tabs precede the cursor on its line.
    pub fn is_at_line_start(&self) -> bool {
        self.offset == self.content_start
    }

    /// Returns the offset of the first tab in this line's leading whitespace.
    pub fn find_leading_tab(&self) -> Option<usize> {
        Some(self.line_start + self.indent as usize).filter(|tab| *tab < self.content_start)
    }

    /// Returns the offset of a tab in the whitespace immediately before the cursor.
    pub fn find_preceding_tab(&self) -> Option<usize> {
        let before = self.text[..self.offset].trim_end_matches(' ');
        before.strip_suffix('\t').map(str::len)
    }

    fn is_at_marker(&self, marker: &str) -> bool {
        self.offset == self.line_start
            && self.text[self.offset..].starts_with(marker)
            && is_separator(self.peek_at(3))
    }

    /// Consumes `marker`, which is `---` or `...`, and returns whether it was present.
    pub fn consume_marker(&mut self, marker: &str) -> bool {
        let is_present = self.is_at_marker(marker);
        self.offset += if is_present { marker.len() } else { 0 };
        is_present
    }

    pub fn is_at_document_end(&self) -> bool {
        self.peek().is_none() || self.is_at_marker("---") || self.is_at_marker("...")
    }
}
