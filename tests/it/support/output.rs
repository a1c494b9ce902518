//! The exit code and output of a program, and assertions on them.

use std::fmt;

use serde_json::Value;

pub struct CommandOutput {
    pub arguments: String,
    /// The exit status, or 128 plus the number of the signal that ended it.
    pub exit_code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl CommandOutput {
    #[track_caller]
    pub fn assert_exit_code(self, expected: i32) -> Self {
        assert_eq!(self.exit_code, expected, "{self}");
        self
    }

    #[track_caller]
    pub fn assert_success(self) -> Self {
        self.assert_exit_code(0)
    }

    /// Asserts that the exit code is 1 and that stderr contains each of `substrings`.
    #[track_caller]
    pub fn assert_fails_with(self, substrings: &[&str]) -> Self {
        self.assert_exit_code(1).assert_stderr_contains(substrings)
    }

    /// Asserts that stderr, or the terminal's output, contains each of `substrings`.
    #[track_caller]
    pub fn assert_stderr_contains(self, substrings: &[&str]) -> Self {
        let missing = substrings.iter().find(|substring| !self.stderr.contains(**substring));
        assert!(missing.is_none(), "stderr lacks {missing:?}: {self}");
        self
    }

    /// Asserts that stdout contains each of `substrings`.
    #[track_caller]
    pub fn assert_stdout_contains(self, substrings: &[&str]) -> Self {
        let missing = substrings.iter().find(|substring| !self.stdout.contains(**substring));
        assert!(missing.is_none(), "stdout lacks {missing:?}: {self}");
        self
    }

    /// Asserts that neither stream contains any of `substrings`.
    #[track_caller]
    pub fn assert_output_excludes(self, substrings: &[&str]) -> Self {
        let found = substrings.iter().find(|substring| {
            self.stdout.contains(**substring) || self.stderr.contains(**substring)
        });
        assert!(found.is_none(), "the output contains {found:?}: {self}");
        self
    }

    /// Parses stdout as JSON.
    #[track_caller]
    pub fn parse_stdout(&self) -> Value {
        self.parse_json(&self.stdout)
    }

    /// Asserts that the run succeeded, and returns its final state.
    #[track_caller]
    pub fn parse_final_state(&self) -> Value {
        assert_eq!(self.exit_code, 0, "{self}");
        self.parse_stdout()
    }

    /// Parses each line of stdout as JSON.
    pub fn parse_stdout_lines(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| self.parse_json(line)).collect()
    }

    /// Returns the `data` of each frame of type `kind` that `--protocol heddle` printed.
    pub fn parse_events(&self, kind: &str) -> Vec<Value> {
        let frames = self.parse_stdout_lines().into_iter().filter(|frame| frame["event"] == kind);
        frames.map(|mut frame| frame["data"].take()).collect()
    }

    #[track_caller]
    fn parse_json(&self, text: &str) -> Value {
        serde_json::from_str(text).unwrap_or_else(|error| panic!("invalid JSON ({error}): {self}"))
    }
}

impl fmt::Display for CommandOutput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { arguments, exit_code, stdout, stderr } = self;
        write!(f, "{arguments} exited with {exit_code}\n--- stdout\n{stdout}\n--- stderr\n{stderr}")
    }
}
