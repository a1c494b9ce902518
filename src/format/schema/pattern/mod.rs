//! Matches `pattern`: ECMAScript regular expressions without lookaround and back-references.
//!
//! The matcher simulates an NFA, so a search takes O(text length * pattern size) time and no stack.

mod parse;

use super::budget::StepBudget;
use super::violation::MAX_QUOTED_BYTES;
use crate::base::error::{Error, Result};
use crate::base::text;
use parse::{Assertion, CharacterSet, Node};

/// The maximum length of a pattern, and its maximum size once counted repetitions are expanded.
const MAX_INSTRUCTIONS: usize = 100_000;

pub struct Pattern {
    /// Reaching the index after the last instruction is a match.
    instructions: Vec<Instruction>,
    sets: Vec<CharacterSet>,
}

#[derive(Clone, Copy)]
enum Instruction {
    /// Consumes one character of the set with this index.
    Consume(usize),
    Assert(Assertion),
    /// Continues both at the next instruction and at this index.
    Fork(usize),
    Jump(usize),
}

impl Pattern {
    /// Compiles `source`. Fails if it is malformed, unsupported or too large for `budget`.
    pub fn new(source: &str, budget: &mut StepBudget) -> Result<Self> {
        Self::compile_source(source, budget).map_err(|reason| {
            let source = text::escape_controls(text::truncate(source, MAX_QUOTED_BYTES));
            Error::new(format!("the pattern {source} is refused: {reason}"))
        })
    }

    fn compile_source(source: &str, budget: &mut StepBudget) -> Result<Self, &'static str> {
        const BUDGET_EXHAUSTED: &str = "the patterns are too large in total";
        if source.len() > MAX_INSTRUCTIONS {
            return Err("it is too long");
        }
        if !budget.try_charge(100 * source.len()) {
            return Err(BUDGET_EXHAUSTED);
        }
        let (root, sets) = parse::parse_pattern(source)?;
        let instruction_count = root.count_instructions();
        if instruction_count > MAX_INSTRUCTIONS {
            return Err("its repetitions are too large; use minLength and maxLength");
        }
        if !budget.try_charge(4 * instruction_count) {
            return Err(BUDGET_EXHAUSTED);
        }
        let mut pattern = Self { instructions: Vec::new(), sets };
        pattern.compile_node(&root);
        Ok(pattern)
    }

    fn compile_node(&mut self, node: &Node) {
        match node {
            Node::CharacterSet(index) => self.instructions.push(Instruction::Consume(*index)),
            Node::Assert(assertion) => self.instructions.push(Instruction::Assert(*assertion)),
            Node::Sequence(children) => children.iter().for_each(|child| self.compile_node(child)),
            Node::Alternation(alternatives) => {
                let Some((last, others)) = alternatives.split_last() else { return };
                let mut jumps = Vec::new();
                for alternative in others {
                    let fork = self.reserve_instruction();
                    self.compile_node(alternative);
                    jumps.push(self.reserve_instruction());
                    self.instructions[fork] = Instruction::Fork(self.instructions.len());
                }
                self.compile_node(last);
                self.patch_targets(&jumps, Instruction::Jump);
            }
            Node::Repeat { body, min_count, max_count } => {
                (0..*min_count).for_each(|_| self.compile_node(body));
                let mut forks = Vec::new();
                for _ in 0..max_count.map_or(1, |max_count| max_count - min_count) {
                    forks.push(self.reserve_instruction());
                    self.compile_node(body);
                }
                if max_count.is_none() {
                    self.instructions.push(Instruction::Jump(forks[0]));
                }
                self.patch_targets(&forks, Instruction::Fork);
            }
        }
    }

    /// Appends an instruction whose target is patched later, and returns its index.
    fn reserve_instruction(&mut self) -> usize {
        self.instructions.push(Instruction::Jump(0));
        self.instructions.len() - 1
    }

    /// Sets the target of each `reserved` instruction to the next instruction to be appended.
    fn patch_targets(&mut self, reserved: &[usize], instruction: fn(usize) -> Instruction) {
        for index in reserved {
            self.instructions[*index] = instruction(self.instructions.len());
        }
    }

    /// Returns whether any substring of `text` matches. Returns `false` if `budget` is exhausted.
    pub fn is_match(&self, text: &str, budget: &mut StepBudget) -> bool {
        let mut visited_at = vec![usize::MAX; self.instructions.len()];
        let (mut pending, mut next_threads) = (Vec::new(), Vec::new());
        let mut previous = None;
        for (position, next) in text.chars().map(Some).chain([None]).enumerate() {
            let mut step_count = 0;
            pending.push(0);
            while let Some(index) = pending.pop() {
                let Some(instruction) = self.instructions.get(index) else { return true };
                if std::mem::replace(&mut visited_at[index], position) == position {
                    continue;
                }
                step_count += match instruction {
                    Instruction::Consume(set) => 4 + self.sets[*set].range_count(),
                    _ => 4,
                };
                match *instruction {
                    Instruction::Consume(set)
                        if next.is_some_and(|c| self.sets[set].contains(c)) =>
                    {
                        next_threads.push(index + 1);
                    }
                    Instruction::Assert(assertion) if assertion.is_satisfied(previous, next) => {
                        pending.push(index + 1)
                    }
                    Instruction::Consume(_) | Instruction::Assert(_) => {}
                    Instruction::Fork(other) => pending.extend([other, index + 1]),
                    Instruction::Jump(target) => pending.push(target),
                }
            }
            if !budget.try_charge(step_count) {
                return false;
            }
            std::mem::swap(&mut pending, &mut next_threads);
            previous = next;
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn searches_as_ecmascript_does() {
        for (pattern, matching, other) in [
            ("b.d", "abcde", "b\nd"),
            (r"^[a-z]+(\.[a-z]{2,3})?$", "a.io", "a.info"),
            ("^(?:ab|c|)+?$", "abcab", "abb"),
            (r"^\d{2,}\s\w\W\D\S$", "123\u{a0}_-xy", "1 _-xy"),
            (r"\bcat\b", "a cat.", "concat"),
            (r"^[^\d-x][\b\]-]$", "é]", "-]"),
            (r"^\x41\u00e9\cJ\0\/\ud83d\ude00$", "Aé\n\0/😀", "A"),
            ("^a{,2}{x}]$", "a{,2}{x}]", "aa"),
            ("^[^]$|[]", "\n", ""),
            ("a$", "a", "a\n"),
        ] {
            let compiled = Pattern::new(pattern, &mut StepBudget::default()).unwrap();
            assert!(
                compiled.is_match(matching, &mut StepBudget::default())
                    && !compiled.is_match(other, &mut StepBudget::default()),
                "{pattern}"
            );
        }
    }

    #[test]
    fn unsupported_and_malformed_patterns_are_rejected() {
        let deep = "(".repeat(100_000);
        for pattern in [
            "(?=a)",
            "(?<!a)",
            "(?<n>a)",
            r"(a)\1",
            r"\p{L}",
            "(",
            ")",
            "[a",
            "*",
            "a**",
            "^*",
            "{2}",
            "a{3,2}",
            "[z-a]",
            "\\",
            "((a{999}){999}){999}",
            "(){99999999999999999999}",
            &deep,
        ] {
            assert!(Pattern::new(pattern, &mut StepBudget::default()).is_err(), "{pattern}");
        }
    }

    #[test]
    fn nested_repetition_does_not_backtrack() {
        let text = "a".repeat(50_000) + "!";
        assert!(["^(a+)+$", "^(a|a?)*$", "^(a*)*b"].iter().all(|pattern| {
            !Pattern::new(pattern, &mut StepBudget::default())
                .unwrap()
                .is_match(&text, &mut StepBudget::default())
        }));
    }
}
