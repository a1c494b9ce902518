//! The directory that contains the sessions.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::Session;
use super::files::{self, TURNS_FILE};
use crate::base::environment;
use crate::base::error::{Context, Error, Result};
use crate::base::setting::Setting;
use crate::base::sort;
use crate::base::text;
use crate::base::time;

#[derive(Clone, Debug)]
pub struct SessionStore {
    directory: PathBuf,
}

/// The properties of a session that are available without reading its turns.
#[derive(Debug)]
pub struct SessionSummary {
    pub session: Session,
    /// When the last turn ended, or else when the session was created.
    pub updated_at: String,
    pub flow: Option<String>,
}

impl SessionStore {
    /// Selects `directory`, else `HEDDLE_SESSION_DIR`, else a directory in HOME. Creates nothing.
    pub fn new(directory: Option<&Path>) -> Result<Self> {
        let get_path = |name| {
            environment::get_raw_variable(name).filter(|path| !path.is_empty()).map(PathBuf::from)
        };
        let directory = (directory.map(PathBuf::from).or_else(|| get_path("HEDDLE_SESSION_DIR")))
            .or_else(|| Some(get_path("HOME")?.join(".heddle/sessions")));
        let setting = Setting::SessionDir;
        match directory {
            Some(directory) if directory.as_os_str().is_empty() => {
                Err(Error::new(format!("{setting} is empty")))
            }
            Some(directory) => Ok(Self { directory }),
            None => Err(Error::new("there is no session directory, since HOME is not set")
                .with_hint(format!("choose one with {setting} or HEDDLE_SESSION_DIR"))),
        }
    }

    pub fn path(&self) -> &Path {
        &self.directory
    }

    /// Returns the session `id` without accessing it. Fails if `id` is not a valid session ID.
    pub fn get_session(&self, id: &str, flow_name: &str) -> Result<Session> {
        let is_alphanumeric = |c: char| c.is_ascii_alphanumeric();
        if id.len() > 128
            || !id.starts_with(is_alphanumeric)
            || !id.chars().all(|c| is_alphanumeric(c) || "_-".contains(c))
        {
            return Err(Error::new(format!(
                "{} is not a session ID",
                text::format_quoted_list([id])
            ))
            .with_hint(
                "use at most 128 letters, digits, _ and -, starting with a letter or a digit",
            ));
        }
        Ok(Session {
            id: id.into(),
            flow_name: flow_name.into(),
            directory: self.directory.join(id),
        })
    }

    /// Returns the sessions, newest first. Calls `on_unreadable` for each with invalid metadata.
    pub fn list_sessions(
        &self,
        on_unreadable: &dyn Fn(&Session, Error),
    ) -> Result<Vec<SessionSummary>> {
        let format_context = || files::format_read_error(&self.directory);
        let entries =
            files::ignore_not_found(fs::read_dir(&self.directory)).context(format_context)?;
        let mut summaries = Vec::new();
        for entry in entries.into_iter().flatten() {
            let name = entry.context(format_context)?.file_name();
            let Ok(session) = self.get_session(&name.to_string_lossy(), "") else { continue };
            match read_summary(&session) {
                Ok(summary) => summaries.extend(summary),
                Err(error) => on_unreadable(&session, error),
            }
        }
        sort::sort_items_by(&mut summaries, |a, b| {
            b.updated_at.cmp(&a.updated_at).then(a.session.id.cmp(&b.session.id))
        });
        Ok(summaries)
    }
}

fn read_summary(session: &Session) -> Result<Option<SessionSummary>> {
    let Some(metadata) = session.read_metadata()? else { return Ok(None) };
    let get_string = |key| metadata.get(key).and_then(Value::as_str).map(String::from);
    let modified_time =
        fs::metadata(session.directory.join(TURNS_FILE)).and_then(|turns| turns.modified());
    let updated_at =
        modified_time.ok().map(time::format_iso8601).or_else(|| get_string("createdAt"));
    let updated_at = updated_at.ok_or_else(|| Error::new("its meta.json has no \"createdAt\""))?;
    Ok(Some(SessionSummary { session: session.clone(), updated_at, flow: get_string("flow") }))
}
