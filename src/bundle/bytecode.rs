//! Compiles the Python modules of a cached bundle for confined runs.
//!
//! Confined tools cannot write bytecode next to their modules, and bytecode that they wrote
//! elsewhere could not be trusted. Without it, Python compiles every module on every call.

use std::path::Path;
use std::time::Duration;

use crate::base::cancel::CancellationToken;
use crate::base::error::{Error, Result};
use crate::definition::plan::Plan;
use crate::definition::plugin_manifest::PluginManifests;
use crate::definition::tool_catalog::{ToolCatalog, list_programs};
use crate::format::archive::Listing;
use crate::platform::process::{self, CONFINED_PATH, Command};
use crate::platform::sandbox::{Confinement, Sandbox, SandboxPolicy};

const TIMEOUT: Duration = Duration::from_secs(120);
/// Test suites are often most of a package, and tools do not import them.
const SKIPPED_PATHS: &str = "/(tests?|node_modules)/";

/// Compiles the modules in the tools and plugins of `plan`, which is unpacked at `root`. The
/// compiler is the system's, runs in a sandbox and executes none of the modules. Fails only if
/// `cancel` fires.
pub fn compile_modules(
    plan: &Plan,
    listing: &Listing,
    root: &Path,
    cancel: &CancellationToken,
) -> Result<()> {
    let manifests = PluginManifests::load_unchecked(&plan.plugins);
    // Bytecode in a plugin's `files` would appear in workspaces.
    let plugins = manifests.iter().filter(|manifest| manifest.files.is_empty());
    let directories = plan.tools.iter().chain(plugins.map(|manifest| &manifest.directory));
    let directories = directories.filter_map(|path| path.as_disk_path()?.strip_prefix(root).ok());
    // An executable at the top is a tool or a plugin's program, which is never imported.
    let has_modules = |directory: &&Path| {
        let mut files = listing.iter_descendants(directory.to_str().unwrap_or_default());
        files.any(|file| {
            file.path.ends_with(".py")
                && !(file.executable && Path::new(file.path.as_str()).parent() == Some(directory))
        })
    };
    let directories: Vec<_> =
        directories.filter(has_modules).map(|path| Path::new(".").join(path)).collect();
    if directories.is_empty() {
        return Ok(());
    }
    let policy =
        SandboxPolicy { write_paths: vec![root.into()], deny_net: true, ..Default::default() };
    let Ok((sandbox, _)) = Sandbox::new(policy, None) else { return Ok(()) };
    let (catalog, _) = ToolCatalog::collect_tools(plan.tools.as_ref(), &manifests);
    let timeout = cancel.with_timeout(Some(TIMEOUT), || Error::new("timed out"));
    let mut names =
        super::programs::list_python_interpreters(&mut list_programs(&catalog, &manifests));
    if names.is_empty() {
        names.push("python3".into());
    }
    for name in names {
        // Only the file name counts, so that a bundle cannot choose an arbitrary program.
        let name = name.rsplit('/').next().unwrap_or_default();
        let mut candidates =
            CONFINED_PATH.split(':').map(|directory| Path::new(directory).join(name));
        let Some(interpreter) = candidates.find(|path| process::is_executable(path)) else {
            continue;
        };
        let mut command = Command::new(&interpreter)
            .args(["-I", "-S", "-W", "ignore", "-m", "compileall", "-qq", "-x", SKIPPED_PATHS])
            .args(&directories);
        command.env = vec![("PATH".into(), CONFINED_PATH.into())];
        command.working_directory = Some(root.into());
        command.confinement = Some(Confinement::for_tool(&sandbox, root, Vec::new()));
        // A module with a syntax error fails the command, and fails again when it is imported.
        let _ = command.run_with_input(b"", 1 << 20, &timeout);
    }
    cancel.check()
}
