//! Keeps changed files that were not written back, in a directory that heddle never removes.

use std::path::{Path, PathBuf};

use super::copy::{self, CopyOptions};
use super::snapshot::FileSnapshot;
use crate::base::error::{Context, Result};
use crate::platform::fs::{DirEntryRef, ParentPolicy, TempDir};
use crate::sys::dir::FileType;

/// The directory is created when the first entry is saved.
#[derive(Default)]
pub struct SavedChanges(Option<(PathBuf, DirEntryRef)>);

impl SavedChanges {
    /// Moves each of `paths` from below `root` to below `destination` in the saved directory.
    pub fn move_entries(
        &mut self,
        root: &DirEntryRef,
        destination: &Path,
        paths: &[PathBuf],
    ) -> Result<()> {
        paths.iter().try_for_each(|path| {
            let saved_path = destination.join(path);
            self.move_entry(root, path, &saved_path)
                .context(|| format!("cannot save {}", saved_path.display()))
        })
    }

    fn move_entry(&mut self, root: &DirEntryRef, path: &Path, saved_path: &Path) -> Result<()> {
        let (_, saved_root) = match &mut self.0 {
            Some(directory) => directory,
            None => {
                let directory = TempDir::new("changes")?;
                let saved_root = DirEntryRef::from_directory(directory.handle());
                self.0.insert((directory.persist(), saved_root))
            }
        };
        let source = root.resolve(path, ParentPolicy::MustExist)?;
        let target = saved_root.resolve(saved_path, ParentPolicy::Create)?;
        // A rename needs no free space, but fails across file systems and in a read-only directory.
        if source.move_to(&target).is_err() {
            let mut snapshot = FileSnapshot::scan(&source, &mut |_, _, stat| {
                Ok(stat.file_type != FileType::Other)
            })?;
            copy::copy_tree(&mut snapshot, &source, &target, None, CopyOptions::default())?;
            let _ = source.remove();
        }
        Ok(())
    }

    /// Returns the saved directory, if any entry was saved.
    pub fn path(&self) -> Option<&Path> {
        self.0.as_ref().map(|(path, _)| path.as_path())
    }
}
