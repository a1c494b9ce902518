//! Parses a pattern. As in browsers, an unmatched `{`, `}` or `]` is a literal character.

use crate::base::sort;
use crate::format::document;

const MAX_NESTING: usize = 100;

type CodePointRange = (u32, u32);
type ParseResult<T> = Result<T, &'static str>;

const DIGITS: &[CodePointRange] = &[(0x30, 0x39)];
const WORD: &[CodePointRange] = &[(0x30, 0x39), (0x41, 0x5a), (0x5f, 0x5f), (0x61, 0x7a)];
const LINE_BREAKS: &[CodePointRange] = &[(0xa, 0xa), (0xd, 0xd), (0x2028, 0x2029)];
#[rustfmt::skip]
const SPACES: &[CodePointRange] = &[
    (0x9, 0xd), (0x20, 0x20), (0xa0, 0xa0), (0x1680, 0x1680), (0x2000, 0x200a), (0x2028, 0x2029),
    (0x202f, 0x202f), (0x205f, 0x205f), (0x3000, 0x3000), (0xfeff, 0xfeff),
];

pub enum Node {
    /// An index into the character sets that are returned with the tree.
    CharacterSet(usize),
    Assert(Assertion),
    Sequence(Vec<Node>),
    Alternation(Vec<Node>),
    Repeat {
        body: Box<Node>,
        min_count: usize,
        max_count: Option<usize>,
    },
}

impl Node {
    /// Returns an upper bound on the work of compiling this node.
    pub fn count_instructions(&self) -> usize {
        match self {
            Node::CharacterSet(_) | Node::Assert(_) => 1,
            Node::Sequence(children) | Node::Alternation(children) => children
                .iter()
                .map(Node::count_instructions)
                .fold(children.len().max(1), usize::saturating_add),
            Node::Repeat { body, min_count, max_count } => {
                let copies = max_count.unwrap_or(min_count.saturating_add(1));
                body.count_instructions().saturating_add(1).saturating_mul(copies)
            }
        }
    }
}

#[derive(Clone, Copy)]
pub enum Assertion {
    Start,
    End,
    /// `\b` if true, and `\B` if false.
    WordBoundary(bool),
}

impl Assertion {
    pub fn is_satisfied(self, before: Option<char>, after: Option<char>) -> bool {
        let is_word_character =
            |c: Option<char>| c.is_some_and(|c| c.is_ascii_alphanumeric() || c == '_');
        match self {
            Self::Start => before.is_none(),
            Self::End => after.is_none(),
            Self::WordBoundary(expected) => {
                (is_word_character(before) != is_word_character(after)) == expected
            }
        }
    }
}

pub struct CharacterSet(Vec<CodePointRange>);

impl CharacterSet {
    fn from_char(c: char) -> Self {
        Self(vec![(c.into(), c.into())])
    }

    pub fn range_count(&self) -> usize {
        self.0.len()
    }

    pub fn contains(&self, c: char) -> bool {
        self.0.iter().any(|(first, last)| (*first..=*last).contains(&c.into()))
    }

    fn as_code_point(&self) -> Option<u32> {
        match self.0[..] {
            [(first, last)] if first == last => Some(first),
            _ => None,
        }
    }

    fn invert_if(mut self, invert: bool) -> Self {
        if !invert {
            return self;
        }
        sort::sort_items(&mut self.0);
        let (mut gaps, mut next_uncovered) = (Vec::new(), 0);
        for (first, last) in self.0 {
            if first > next_uncovered {
                gaps.push((next_uncovered, first - 1));
            }
            next_uncovered = next_uncovered.max(last.saturating_add(1));
        }
        gaps.push((next_uncovered, u32::MAX));
        Self(gaps)
    }
}

pub fn parse_pattern(source: &str) -> ParseResult<(Node, Vec<CharacterSet>)> {
    let mut parser = Parser { rest: source, sets: Vec::new() };
    let root = parser.parse_alternation(0)?;
    if parser.rest.is_empty() { Ok((root, parser.sets)) } else { Err("a `)` has no matching `(`") }
}

struct Parser<'a> {
    rest: &'a str,
    sets: Vec<CharacterSet>,
}

impl Parser<'_> {
    fn consume_prefix(&mut self, expected: &str) -> bool {
        self.rest.strip_prefix(expected).map(|rest| self.rest = rest).is_some()
    }

    fn consume_char(&mut self) -> ParseResult<char> {
        let mut chars = self.rest.chars();
        let next = chars.next().ok_or("it ends unexpectedly")?;
        self.rest = chars.as_str();
        Ok(next)
    }

    fn parse_alternation(&mut self, depth: usize) -> ParseResult<Node> {
        let mut alternatives = Vec::new();
        while alternatives.is_empty() || self.consume_prefix("|") {
            let mut children = Vec::new();
            while !self.rest.is_empty() && !self.rest.starts_with(['|', ')']) {
                children.push(self.parse_term(depth)?);
            }
            alternatives.push(Node::Sequence(children));
        }
        Ok(Node::Alternation(alternatives))
    }

    fn parse_term(&mut self, depth: usize) -> ParseResult<Node> {
        for (text, assertion) in [
            ("^", Assertion::Start),
            ("$", Assertion::End),
            ("\\b", Assertion::WordBoundary(true)),
            ("\\B", Assertion::WordBoundary(false)),
        ] {
            if self.consume_prefix(text) {
                return Ok(Node::Assert(assertion));
            }
        }
        if self.parse_quantifier().is_some() {
            return Err("a repetition has nothing to repeat");
        }
        let body = if self.consume_prefix("(") {
            self.parse_group(depth + 1)?
        } else {
            self.parse_character_set()?
        };
        let Some((min_count, max_count)) = self.parse_quantifier() else { return Ok(body) };
        if max_count.is_some_and(|max_count| max_count < min_count) {
            return Err("the counts of a repetition are out of order");
        }
        // Laziness changes which match is found, never whether there is one.
        self.consume_prefix("?");
        Ok(Node::Repeat { body: body.into(), min_count, max_count })
    }

    /// Parses a quantifier, if there is one, and returns its minimum and maximum counts.
    fn parse_quantifier(&mut self) -> Option<(usize, Option<usize>)> {
        for (quantifier, counts) in [("*", (0, None)), ("+", (1, None)), ("?", (0, Some(1)))] {
            if self.consume_prefix(quantifier) {
                return Some(counts);
            }
        }
        let bounds = self.rest.strip_prefix('{')?;
        let (bounds, rest) = bounds.split_at(bounds.find(|c| !matches!(c, '0'..='9' | ','))?);
        let count = |digits: &str| {
            (!digits.is_empty() && !digits.contains(','))
                .then(|| digits.parse().unwrap_or(usize::MAX))
        };
        let (min_count, max_count) = bounds.split_once(',').unwrap_or((bounds, bounds));
        let counts =
            (count(min_count)?, if max_count.is_empty() { None } else { Some(count(max_count)?) });
        self.rest = rest.strip_prefix('}')?;
        Some(counts)
    }

    fn parse_group(&mut self, depth: usize) -> ParseResult<Node> {
        if depth > MAX_NESTING {
            return Err("its groups are nested too deeply");
        }
        if !self.consume_prefix("?:") && self.consume_prefix("?") {
            return Err("lookaround, named groups and flags are not supported");
        }
        let inner = self.parse_alternation(depth)?;
        if self.consume_prefix(")") { Ok(inner) } else { Err("a `(` is not closed") }
    }

    fn parse_character_set(&mut self) -> ParseResult<Node> {
        let set = if self.consume_prefix(".") {
            CharacterSet(LINE_BREAKS.into()).invert_if(true)
        } else if self.consume_prefix("[") {
            self.parse_bracket_class()?
        } else {
            self.parse_character()?
        };
        self.sets.push(set);
        Ok(Node::CharacterSet(self.sets.len() - 1))
    }

    fn parse_bracket_class(&mut self) -> ParseResult<CharacterSet> {
        let (negated, mut ranges) = (self.consume_prefix("^"), Vec::new());
        while !self.consume_prefix("]") {
            let first = self.parse_character()?;
            if self.rest.starts_with("-]") || !self.consume_prefix("-") {
                ranges.extend(first.0);
                continue;
            }
            let last = self.parse_character()?;
            match first.as_code_point().zip(last.as_code_point()) {
                Some((first, last)) if first > last => return Err("a range is out of order"),
                Some(range) => ranges.push(range),
                None => ranges.extend([first.0, CharacterSet::from_char('-').0, last.0].concat()),
            }
        }
        Ok(CharacterSet(ranges).invert_if(negated))
    }

    /// Parses one literal character, character escape or class escape.
    fn parse_character(&mut self) -> ParseResult<CharacterSet> {
        if let Some((c, length)) = document::parse_utf16_escape(self.rest) {
            self.rest = &self.rest[length..];
            return Ok(CharacterSet::from_char(c));
        }
        if !self.consume_prefix("\\") {
            return self.consume_char().map(CharacterSet::from_char);
        }
        let letter = self.consume_char()?;
        let class = match letter {
            'd' | 'D' => DIGITS,
            'w' | 'W' => WORD,
            's' | 'S' => SPACES,
            _ => return self.parse_escape(letter).map(CharacterSet::from_char),
        };
        Ok(CharacterSet(class.into()).invert_if(letter.is_ascii_uppercase()))
    }

    fn parse_escape(&mut self, letter: char) -> ParseResult<char> {
        Ok(match (letter, self.rest.as_bytes()) {
            ('1'..='9', _) | ('0', [b'0'..=b'9', ..]) | ('k', [b'<', ..]) => {
                return Err("back-references are not supported");
            }
            ('p' | 'P' | 'u', [b'{', ..]) => return Err("\\p{...} and \\u{...} are not supported"),
            ('c', [control, ..]) if control.is_ascii_alphabetic() => {
                char::from(self.consume_char()? as u8 % 32)
            }
            ('x', _) => document::parse_hex(self.rest, 2).map_or('x', |code| {
                self.rest = &self.rest[2..];
                char::from(code as u8)
            }),
            ('0', _) => '\0',
            ('b', _) => '\x08',
            ('t', _) => '\t',
            ('n', _) => '\n',
            ('v', _) => '\x0b',
            ('f', _) => '\x0c',
            ('r', _) => '\r',
            _ => letter,
        })
    }
}
