//! Turns a source into a plan, with its files on disk if they are to be run.

use std::path::Path;
use std::sync::Arc;

use super::cache::{UnpackSummary, UnpackedEntry};
use super::manifest::{self, Manifest};
use super::source::{BundleLocation, BundleSource, SourceContext};
use super::verify::{VerifiedBundle, VerifiedSource};
use super::{builtin, bytecode, download, project, reader};
use crate::base::error::{Context, Error, Result};
use crate::base::progress::ProgressReporter;
use crate::definition::plan::{Plan, PlanOverrides};
use crate::definition::plugin_manifest::PluginManifests;
use crate::definition::tool_catalog::{ToolCatalog, list_programs};
use crate::format::archive::{self, Archive, Digest};
use crate::platform::fs::{self, ArchiveTree, TempDir, TreePath};
use crate::sys;

/// What the caller will do with a source.
#[derive(Clone, Copy, Default)]
pub struct OpenMode {
    /// Whether tools, plugins and mounts must be on disk. Otherwise no file is created.
    pub needs_files: bool,
    /// Whether a bundle's SHA-256 must be known.
    pub needs_digest: bool,
    /// Whether tools and plugins will run in a sandbox.
    pub is_confined: bool,
}

/// A plan and the files that it refers to, which stay on disk until this is dropped.
pub struct OpenedSource {
    pub plan: Plan,
    /// The SHA-256 of the bundle file, if it was computed. Flow files and projects have none.
    pub digest: Option<Digest>,
    /// The principal that signed the bundle, if the trust policy needed one.
    pub signer: Option<String>,
    directory: Option<UnpackedDirectory>,
}

enum UnpackedDirectory {
    Temporary(TempDir),
    Cached(UnpackedEntry),
}

impl UnpackedDirectory {
    fn path(&self) -> &Path {
        match self {
            Self::Temporary(directory) => directory.path(),
            Self::Cached(entry) => &entry.root,
        }
    }
}

impl OpenedSource {
    /// Returns the directory that contains the bundle's files, if they are on disk. Other
    /// processes may share it, so callers must not modify it.
    pub fn unpacked_root(&self) -> Option<&Path> {
        self.directory.as_ref().map(UnpackedDirectory::path)
    }
}

impl BundleSource {
    /// Locates, verifies and reads the source, and applies `overrides` to its plan. Fails if the
    /// source is missing, untrusted or malformed, or cannot be unpacked.
    pub fn open(
        &self,
        mode: OpenMode,
        mut overrides: PlanOverrides,
        context: SourceContext<'_>,
    ) -> Result<OpenedSource> {
        let mut source = self.verify_for(mode, context)?;
        if let VerifiedSource::Bundle(bundle) = &mut source
            && let Some((mut plan, entry)) = bundle.open_cached(mode.is_confined, context)?
        {
            plan.apply_overrides(overrides);
            let (digest, signer) = (bundle.digest, bundle.signer.take());
            return Ok(OpenedSource {
                plan,
                digest,
                signer,
                directory: Some(UnpackedDirectory::Cached(entry)),
            });
        }
        let needs_directory = mode.needs_files && !matches!(source, VerifiedSource::Flow(_));
        let (directory, directory_error) = match needs_directory.then(|| TempDir::new("bundle")) {
            Some(Err(error)) => (None, Some(error)),
            result => (result.and_then(Result::ok), None),
        };
        let root = directory.as_ref().map(TempDir::path);
        // A project runs from a copy, so that tools cannot modify it.
        let mut open_project = |project_directory: &TreePath| {
            let mut project = project::read_project(project_directory, context)?;
            overrides
                .mounts
                .iter_mut()
                .for_each(|mount| mount.add_exclusions(&project.plan.exclude));
            project.plan.exclude.extend(&overrides.exclude);
            let builder = project.collect_entries(context)?;
            root.map_or_else(|| builder.build_plan(), |root| builder.copy_into(root))
        };
        let (mut digest, mut signer) = (None, None);
        let mut plan = match source {
            VerifiedSource::Flow(flow) => Plan::from_flow_file(flow),
            VerifiedSource::Project(project_directory) => open_project(&project_directory)?,
            VerifiedSource::Builtin(name) => {
                open_project(&TreePath::from_tree(builtin::open_directory(&name)?))?
            }
            VerifiedSource::Bundle(mut bundle) => {
                bundle.pin_archive(context).context(|| &bundle.display_name)?;
                (digest, signer) = (bundle.digest, bundle.signer.clone());
                match root {
                    Some(root) => {
                        bundle
                            .unpack_into(root, context)
                            .inspect_err(|error| bundle.discard_if_corrupt(error, context))?
                            .0
                    }
                    None => bundle.read_metadata()?.2,
                }
            }
        };
        // A bundle that is only a spec runs from memory, so it needs no writable TMPDIR.
        if plan.tools.is_some() || !plan.plugins.is_empty() || !plan.mounts.is_empty() {
            Error::combine(directory_error)?;
        }
        plan.apply_overrides(overrides);
        root.map_or(Ok(()), |root| check_programs_executable(&plan, root))?;
        Ok(OpenedSource {
            plan,
            digest,
            signer,
            directory: directory.map(UnpackedDirectory::Temporary),
        })
    }
}

impl VerifiedBundle {
    /// Checks the whole archive, and returns its manifest, files and plan. Creates no file.
    pub fn read_metadata(&self) -> Result<(Manifest, Arc<dyn ArchiveTree>, Plan)> {
        let (manifest, files) =
            reader::read_metadata(&self.archive, self.limits).context(|| &self.display_name)?;
        let root = TreePath::from_tree(files.clone());
        let plan = manifest.build_plan(&|name| root.join(name)).context(|| &self.display_name)?;
        Ok((manifest, files, plan))
    }

    /// Returns the plan over the bundle's cache entry, which is created if necessary. Returns `None`
    /// if that fails, so that a temporary directory is used or reports the cause.
    fn open_cached(
        &mut self,
        is_confined: bool,
        context: SourceContext<'_>,
    ) -> Result<Option<(Plan, UnpackedEntry)>> {
        let cache =
            self.cache.clone().filter(|cache| !sys::file::is_on_noexec_mount(&cache.directory));
        let Some((cache, digest)) = cache.zip(self.digest) else { return Ok(None) };
        let limits = self.limits;
        let mut unpack = |root: &Path| {
            self.pin_archive(context)?;
            let (plan, archive) = self.unpack_into(root, context)?;
            let listing = archive.listing();
            if is_confined {
                bytecode::compile_modules(&plan, listing, root, context.cancel)?;
            }
            let (total_bytes, entry_count) = (listing.total_bytes(), listing.iter().len());
            Ok(UnpackSummary { name: plan.name, total_bytes, entry_count })
        };
        let result = cache.get_or_unpack(digest, is_confined, limits, &mut unpack, context.cancel);
        context.cancel.check()?;
        Ok(result.ok().and_then(|entry| {
            let manifest_bytes = std::fs::read(entry.root.join(manifest::FILE_NAME)).ok()?;
            let plan = build_unpacked_plan(&Manifest::parse(&manifest_bytes).ok()?, &entry.root);
            Some((plan.ok()?, entry))
        }))
    }

    fn unpack_into(&self, root: &Path, context: SourceContext<'_>) -> Result<(Plan, Archive)> {
        let progress = ProgressReporter::new("Unpacking", None, context.events);
        let on_progress = |byte_count| {
            progress.add_bytes(byte_count);
            context.cancel.check()
        };
        let result = reader::unpack_bundle(&self.archive, self.limits, root, &on_progress);
        let result = result
            .and_then(|(manifest, archive)| Ok((build_unpacked_plan(&manifest, root)?, archive)));
        result.context(|| &self.display_name)
    }

    /// Removes the cached download if `error` says that it is corrupt. Otherwise the server would
    /// keep confirming a copy that was damaged in transit.
    fn discard_if_corrupt(&self, error: &Error, context: SourceContext<'_>) {
        if let (BundleLocation::Url(url), Some(cache)) = (&self.file.location, &self.cache)
            && archive::is_corruption_error(error)
        {
            download::discard_download(url, cache, context);
        }
    }
}

fn build_unpacked_plan(manifest: &Manifest, root: &Path) -> Result<Plan> {
    manifest.build_plan(&|name| TreePath::from_disk(root.join(name)).with_display_path(name))
}

/// Fails if `root` is on a `noexec` mount and contains a tool or plugin program of `plan`.
fn check_programs_executable(plan: &Plan, root: &Path) -> Result<()> {
    if !sys::file::is_on_noexec_mount(root) {
        return Ok(());
    }
    let manifests = PluginManifests::load_unchecked(&plan.plugins);
    let (catalog, _) = ToolCatalog::collect_tools(plan.tools.as_ref(), &manifests);
    let mut programs = list_programs(&catalog, &manifests);
    if !programs.any(|program| program.as_disk_path().is_some_and(|path| path.starts_with(root))) {
        return Ok(());
    }
    let (name, temp_root) = (&plan.name, fs::get_temp_root());
    let message =
        format!("{name} has tools, but TMPDIR ({}) is mounted noexec", temp_root.display());
    Err(Error::new(message).with_hint("set TMPDIR to a directory that permits execution"))
}
