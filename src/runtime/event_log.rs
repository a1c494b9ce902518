//! The event log: a JSON line for each event, in a file that several processes can share.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use crate::base::error::{Context, ErrorKind, Result};
use crate::base::event::{Event, NodeEvent};
use crate::base::setting::Setting;
use crate::base::{redact, time};
use crate::lock;

/// An unterminated last line that does not grow for this long was left by a writer that died.
const TORN_LINE_TIMEOUT: Duration = Duration::from_millis(50);

pub struct EventLog {
    path: PathBuf,
    file: Mutex<LogFile>,
}

struct LogFile {
    writer: File,
    /// `None` unless the log is a readable regular file.
    reader: Option<File>,
    /// The file size after this process's last write, if no other process wrote concurrently.
    expected_size: u64,
}

impl EventLog {
    /// Opens `path` for appending, and creates it with mode 0600 if it does not exist.
    pub fn open(path: PathBuf) -> Result<Self> {
        Ok(Self { file: Mutex::new(LogFile::open(&path)?), path })
    }

    /// Opens the path again, as log rotation requires. On failure the old file stays in use.
    pub fn reopen(&self) -> Result<()> {
        LogFile::open(&self.path).map(|file| *lock(&self.file) = file)
    }

    /// Appends `event`, unless it is a streamed delta or has no JSON form. Errors are fatal.
    pub fn write_event(&self, run_id: &str, event: Event<'_>) -> Result<()> {
        if matches!(event, Event::Node(_, NodeEvent::Delta(_))) {
            return Ok(());
        }
        let Some((event_type, data)) = event.to_json() else { return Ok(()) };
        self.write_entry(run_id, &event_type, data)
    }

    /// Appends one line, with the secrets in `data` masked. Errors are fatal.
    pub fn write_entry(&self, run_id: &str, event_type: &str, mut data: Value) -> Result<()> {
        redact::mask_json(&mut data);
        let mut entry = json!({"event": event_type});
        entry["data"] = data;
        entry["at"] = time::to_unix_ms(SystemTime::now()).into();
        entry["runId"] = run_id.into();
        let line = entry.to_string() + "\n";
        let result = lock(&self.file).append_line(line).context(|| describe_write(&self.path));
        result.map_err(|error| error.with_default_kind(ErrorKind::Cancelled))
    }
}

impl LogFile {
    fn open(path: &Path) -> Result<Self> {
        let writer = File::options().append(true).create(true).mode(0o600).open(path);
        let writer = writer.context(|| describe_write(path))?;
        let reader = path.is_file().then(|| File::open(path).ok()).flatten();
        Ok(Self { writer, reader, expected_size: 0 })
    }

    /// Appends `line` with one write, so that the lines of several processes never interleave.
    fn append_line(&mut self, mut line: String) -> io::Result<()> {
        let (size, has_torn_line) = self.inspect_end()?;
        if has_torn_line {
            line.insert(0, '\n');
        }
        self.writer.write_all(line.as_bytes())?;
        self.expected_size = size + line.len() as u64;
        Ok(())
    }

    /// Returns the file size, and whether the file ends in a line that will never be completed.
    fn inspect_end(&self) -> io::Result<(u64, bool)> {
        let Some(reader) = &self.reader else { return Ok((0, false)) };
        let mut previous_size = None;
        loop {
            let (size, mut last_byte) = (reader.metadata()?.len(), *b"\n");
            if size != 0 && size != self.expected_size {
                reader.read_at(&mut last_byte, size - 1)?;
            }
            if last_byte == *b"\n" || previous_size.replace(size) == Some(size) {
                return Ok((size, last_byte != *b"\n"));
            }
            // Another process could be in the middle of a write.
            std::thread::sleep(TORN_LINE_TIMEOUT);
        }
    }
}

fn describe_write(path: &Path) -> String {
    format!("cannot write {} {}", Setting::Log, path.display())
}
