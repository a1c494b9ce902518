//! The configuration of the workspaces of one opened bundle.

use std::path::PathBuf;
use std::sync::Arc;

use crate::definition::mount::Mount;
use crate::platform::sandbox::Sandbox;

#[derive(Default)]
pub struct WorkspaceOptions {
    pub mounts: Vec<Mount>,
    /// The entries of `.heddle/bin`: a name and, if the tool is a program, its canonical path.
    pub tools: Vec<(String, Option<PathBuf>)>,
    /// The directory in which workspaces are kept. Without it, they are temporary.
    pub persistent_root: Option<PathBuf>,
    /// The limits of each mount. The defaults do not apply to a bundle's mounts.
    pub max_bytes: Option<u64>,
    pub max_entries: Option<u64>,
    pub sandbox: Option<Arc<Sandbox>>,
    /// The canonical directory of the unpacked bundle, which is read but never modified.
    pub unpacked_root: Option<PathBuf>,
    /// Whether the user's writable mounts behave like a bundle's: each run starts from the source,
    /// its nodes see each other's changes, and the source is never written.
    pub discard_changes: bool,
}
