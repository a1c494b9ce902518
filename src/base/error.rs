//! The error type. Its kind determines the exit status and the error name in JSON.

use std::{fmt, io};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// A malformed command line.
    Usage,
    /// Invalid input, or a failure that no other kind describes.
    Failed,
    Tool,
    Model,
    Plugin,
    /// A middleware rejected the call or failed. Retries and catch nodes do not handle it.
    Middleware,
    /// The run needs user input and none is available. Retries and catch nodes do not handle it.
    Unanswered,
    /// A service exited or never became ready. Retries and catch nodes do not handle it.
    Service,
    /// An I/O error prevented a write-back. Retries and catch nodes do not handle it.
    WriteBack,
    /// The run was cancelled, timed out, or cannot write its output.
    Cancelled,
    /// The process received SIGINT, SIGTERM or SIGHUP.
    Signal(i32),
    /// The reader of stdout has closed the pipe.
    ClosedPipe,
}

/// A location in a document. `line` and `column` start at 1, and columns count characters.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceLocation {
    pub file: String,
    pub line: usize,
    pub column: usize,
    /// The text around the location, and the number of its characters that precede the location.
    pub excerpt: Option<(String, usize)>,
}

#[derive(Clone, Debug)]
pub struct Error(Box<ErrorDetails>);

#[derive(Clone, Debug)]
struct ErrorDetails {
    kind: ErrorKind,
    message: String,
    location: Option<SourceLocation>,
    hint: Option<String>,
    others: Vec<Error>,
}

impl Error {
    pub fn with_kind(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into();
        Self(Box::new(ErrorDetails {
            kind,
            message,
            location: None,
            hint: None,
            others: Vec::new(),
        }))
    }

    pub fn new(message: impl Into<String>) -> Self {
        Self::with_kind(ErrorKind::Failed, message)
    }

    /// Fails with all of `errors` as one error, unless there are none.
    pub fn combine(errors: impl IntoIterator<Item = Error>) -> Result<()> {
        let mut errors = errors.into_iter();
        errors.next().map_or(Ok(()), |first| Err(first.with_others(errors)))
    }

    /// Appends `others` to the errors that are reported together with this one.
    pub fn with_others(mut self, others: impl IntoIterator<Item = Error>) -> Self {
        for mut error in others {
            let nested = std::mem::take(&mut error.0.others);
            self.0.others.push(error);
            self.0.others.extend(nested);
        }
        self
    }

    /// Returns this error and those reported with it, limited by [`truncate_errors`].
    pub fn to_truncated_list(&self) -> Vec<Error> {
        truncate_errors(&mut self.iter())
    }

    /// Sets the hint, which tells the user how to fix the error.
    pub fn with_hint(mut self, hint: impl Into<String>) -> Self {
        self.0.hint = Some(hint.into());
        self
    }

    pub fn with_location(mut self, location: SourceLocation) -> Self {
        self.0.location = Some(location);
        self
    }

    /// Prefixes the message with `subject: `, unless the error is fatal.
    pub fn with_context(mut self, subject: impl fmt::Display) -> Self {
        if !self.is_fatal() {
            self.0.message = format!("{subject}: {}", self.0.message);
        }
        self
    }

    /// Appends `note` to the message, even to that of a fatal error.
    pub fn with_note(mut self, note: &str) -> Self {
        self.0.message.extend(["; ", note]);
        self
    }

    /// Sets `kind` if the current kind is `Failed`.
    pub fn with_default_kind(mut self, kind: ErrorKind) -> Self {
        if self.0.kind == ErrorKind::Failed {
            self.0.kind = kind;
        }
        self
    }

    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    pub fn message(&self) -> &str {
        &self.0.message
    }

    pub fn location(&self) -> Option<&SourceLocation> {
        self.0.location.as_ref()
    }

    pub fn hint(&self) -> Option<&str> {
        self.0.hint.as_deref()
    }

    /// Iterates over this error and the ones that are reported together with it.
    pub fn iter(&self) -> impl Iterator<Item = &Error> {
        std::iter::once(self).chain(&self.0.others)
    }

    /// Returns whether the error ends the run. A fatal error is never handled or retried.
    pub fn is_fatal(&self) -> bool {
        matches!(self.0.kind, ErrorKind::Cancelled | ErrorKind::Signal(_) | ErrorKind::ClosedPipe)
    }

    /// Returns whether a retry, a catch node or a model may handle this error.
    pub fn is_recoverable(&self) -> bool {
        !self.is_fatal()
            && !matches!(
                self.0.kind,
                ErrorKind::Middleware
                    | ErrorKind::Unanswered
                    | ErrorKind::Service
                    | ErrorKind::WriteBack
            )
    }

    /// Returns the error name that events, sessions and plugin calls use.
    pub fn name(&self) -> &'static str {
        match self.0.kind {
            ErrorKind::Tool => "ToolError",
            ErrorKind::Model => "LLMError",
            ErrorKind::Plugin => "PluginError",
            ErrorKind::Middleware => "MiddlewareError",
            _ => "RunError",
        }
    }
}

/// Formats this error alone, with its location and its hint.
impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(SourceLocation { file, line, column, .. }) = self.location() {
            write!(f, "{file}:{line}:{column}: ")?;
        }
        f.write_str(self.message())?;
        self.hint().map_or(Ok(()), |hint| write!(f, " (hint: {hint})"))
    }
}

impl std::error::Error for Error {}

/// Returns copies of the first `errors`, with long messages shortened, so that they print in about
/// `MAX_LIST_BYTES`. A final entry counts the omitted ones.
pub fn truncate_errors(errors: &mut dyn Iterator<Item = &Error>) -> Vec<Error> {
    const MAX_LIST_BYTES: usize = 24 << 10;
    const MAX_MESSAGE_BYTES: usize = 8 << 10;
    const MAX_HINT_BYTES: usize = 2 << 10;
    // Counts a control character as the escape sequence that it is printed as.
    let get_width = |c: char| if c.is_control() && c != '\n' { 6 } else { c.len_utf8() };
    let mut total_bytes = 0;
    let mut listed = Vec::new();
    while total_bytes < MAX_LIST_BYTES
        && let Some(Error(details)) = errors.next()
    {
        let mut shorten = |text: &str, max_bytes: usize| {
            let end = total_bytes + max_bytes;
            let mut prefix = String::new();
            for c in text.chars() {
                if total_bytes >= end {
                    return prefix + "...";
                }
                total_bytes += get_width(c);
                prefix.push(c);
            }
            prefix
        };
        let mut copy = Error::with_kind(details.kind, shorten(&details.message, MAX_MESSAGE_BYTES));
        copy.0.hint = details.hint.as_ref().map(|hint| shorten(hint, MAX_HINT_BYTES));
        if let Some(location) = &details.location {
            let excerpt = location.excerpt.as_ref().map_or("", |(excerpt, _)| excerpt);
            total_bytes += location.file.len() + 2 * excerpt.chars().map(get_width).sum::<usize>();
            copy.0.location = Some(location.clone());
        }
        total_bytes += 32;
        listed.push(copy);
    }
    let omitted_count = errors.count();
    if omitted_count > 0 {
        listed.push(Error::new(format!("{omitted_count} more are not listed")));
    }
    listed
}

/// Wraps an `Error` for `Read` and `Write` implementations. The reverse conversion unwraps it.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        io::Error::other(error)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        error.downcast().unwrap_or_else(|error: io::Error| {
            let text = error.to_string();
            Self::new(text.split(" (os error ").next().unwrap_or(&text))
        })
    }
}

/// Adds the operation that failed to an error's message.
pub trait Context<T> {
    fn context<S: fmt::Display>(self, subject: impl FnOnce() -> S) -> Result<T>;
}

impl<T, E: Into<Error>> Context<T> for Result<T, E> {
    fn context<S: fmt::Display>(self, subject: impl FnOnce() -> S) -> Result<T> {
        self.map_err(|error| error.into().with_context(subject()))
    }
}
