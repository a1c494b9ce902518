//! The directory in which the user keeps workspaces, each named after its node.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use super::directory::WorkspaceDirectory;
use crate::base::error::{Context, Result};
use crate::base::setting::Setting;
use crate::base::text;
use crate::platform::fs::DirEntryRef;
use crate::sys::dir::Dir;

const MAX_NAME_BYTES: usize = 40;

pub struct PersistentRoot {
    /// Canonical.
    pub path: PathBuf,
    handle: Arc<Dir>,
    /// The last suffix that was tried for each name.
    last_suffixes: Mutex<HashMap<String, u64>>,
}

impl PersistentRoot {
    /// Opens the directory `path`, after creating it if it is missing.
    pub fn open(path: &Path) -> Result<Self> {
        let canonical_path = std::fs::create_dir_all(path).and_then(|()| path.canonicalize());
        let path =
            canonical_path.context(|| format!("{} {}", Setting::Workspace, path.display()))?;
        let handle = Arc::new(Dir::open(&path).context(|| path.display())?);
        Ok(Self { path, handle, last_suffixes: Mutex::default() })
    }

    /// Creates a directory named after `node_name`, with a numeric suffix if the name is taken.
    pub fn create_directory(&self, node_name: &str) -> Result<WorkspaceDirectory> {
        let slug = text::slugify(node_name);
        let stem = text::truncate(slug.trim_matches('-'), MAX_NAME_BYTES);
        let stem = if stem.trim_matches('.').is_empty() { "session" } else { stem };
        let mut last_suffixes = crate::lock(&self.last_suffixes);
        let suffix = last_suffixes.entry(stem.into()).or_default();
        loop {
            *suffix += 1;
            let name = if *suffix == 1 { stem.into() } else { format!("{stem}-{suffix}") };
            match self.handle.create_directory(name.as_ref(), 0o700) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                result => {
                    result.context(|| self.path.display())?;
                    return self.open_directory(&name);
                }
            }
        }
    }

    /// Returns the directory at `path`, if it exists directly in this root.
    pub fn reopen_directory(&self, path: &Path) -> Option<WorkspaceDirectory> {
        let name = path.file_name().filter(|_| path.parent() == Some(&self.path))?;
        self.open_directory(name.to_str()?).ok()
    }

    fn open_directory(&self, name: &str) -> Result<WorkspaceDirectory> {
        let handle = DirEntryRef::new(&self.handle, name.as_ref()).open_directory()?;
        Ok(WorkspaceDirectory::new_persistent(self.path.join(name), handle))
    }
}
