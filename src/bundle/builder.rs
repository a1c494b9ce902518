//! Lists the entries that a plan packs to. The list is validated as a bundle, and then written.

use std::collections::HashMap;
use std::io::{self, Cursor, Read, Write};
use std::path::Path;
use std::sync::Arc;

use super::manifest::{self, ArchiveLayout, Manifest};
use super::walk::{SourceKind, SourceWalker};
use super::{credentials, programs};
use crate::base::error::{Context, Error, Result};
use crate::base::progress::ProgressReporter;
use crate::base::setting::Setting;
use crate::base::text;
use crate::definition::plan::Plan;
use crate::definition::plugin_manifest::{PluginManifest, PluginSource};
use crate::definition::service;
use crate::format::archive::{ArchivePath, Entry, Listing, UnpackLimits, Writer};
use crate::platform::fs::{ArchiveTree, MemoryTree, TreePath};

/// How much of a file is searched for private keys.
const MAX_SCANNED_BYTES: u64 = 1 << 20;
const LFS_POINTER_PREFIX: &[u8] = b"version https://git-lfs.github.com/spec/";

pub struct PackOptions<'a> {
    /// The `name` in the manifest.
    pub name: &'a str,
    pub limits: UnpackLimits,
    /// Exclusion patterns may also be relative to this directory.
    pub project_directory: Option<&'a TreePath>,
    /// Paths that are packed although a check or an exclusion would reject them.
    pub include: &'a [TreePath],
    /// The device and inode of the previous output, which is never packed.
    pub output_identity: Option<(u64, u64)>,
}

pub struct BundleBuilder {
    manifest: Manifest,
    pub(super) listing: Listing,
    /// The entries in archive order, each with whether it is subject to the content checks. Files
    /// of installed packages and explicitly included files are not.
    pub(super) ordered_paths: Vec<(ArchivePath, bool)>,
    /// The file or directory behind each top-level part of the archive.
    sources: Vec<(String, TreePath)>,
    /// The scripts that replace symlinks to scripts.
    pub(super) launchers: HashMap<ArchivePath, Vec<u8>>,
    /// What was omitted from the tools and plugin directories by default.
    pub omitted_paths: Vec<TreePath>,
}

impl BundleBuilder {
    /// Walks the sources of `plan`. Fails if one is unreadable, exceeds the limits, or has
    /// symlinks that cannot be packed.
    pub fn collect_entries(plan: &Plan, options: &PackOptions<'_>) -> Result<Arc<Self>> {
        let layout = ArchiveLayout {
            flow: format!("flow/{}", plan.flow.file_name()),
            tools: plan.tools.as_ref().map(|_| "tools".into()),
            tests: plan.tests.as_ref().map(|_| "tests".into()),
            plugins: assign_plugin_paths(&plan.plugins)?,
            mounts: (0..plan.mounts.len()).map(|index| format!("mounts/{index}")).collect(),
        };
        let manifest_json = manifest::format_manifest(options.name, plan, &layout).into_bytes();
        let mut builder = Self {
            manifest: Manifest::parse(&manifest_json)?,
            listing: Listing::new(options.limits),
            ordered_paths: Vec::new(),
            sources: Vec::new(),
            launchers: HashMap::new(),
            omitted_paths: Vec::new(),
        };
        let manifest_file = MemoryTree::create_file_path(manifest::FILE_NAME, manifest_json)?;
        let mut parts = vec![
            (manifest::FILE_NAME.into(), manifest_file, SourceKind::Data),
            (layout.flow.clone(), plan.flow.clone(), SourceKind::Data),
        ];
        parts.extend(plan.tools.clone().map(|tools| ("tools".into(), tools, SourceKind::Code)));
        parts.extend(plan.tests.clone().map(|tests| ("tests".into(), tests, SourceKind::Code)));
        for (plugin, path) in plan.plugins.iter().zip(&layout.plugins) {
            let directory = path.rsplit_once('/').map_or(path.as_str(), |(directory, _)| directory);
            parts.push((directory.into(), plugin.path.parent(), SourceKind::Code));
        }
        for (mount, path) in plan.mounts.iter().zip(&layout.mounts) {
            parts.push((path.clone(), mount.source.clone(), SourceKind::Data));
        }

        let mut walker = SourceWalker::new(&mut builder, options, &plan.exclude)?;
        for (name, source, kind) in &parts {
            walker.add_source(name, source, *kind)?;
        }
        walker.finish()?;
        builder.sources = parts.into_iter().map(|(name, source, _)| (name, source)).collect();
        Ok(Arc::new(builder))
    }

    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// Returns the plan that a reader of the bundle will get.
    pub fn build_plan(self: &Arc<Self>) -> Result<Plan> {
        let root = TreePath::from_tree(self.clone());
        self.manifest.build_plan(&|name| root.join(name))
    }

    /// Copies the entries into the empty directory `root`, and returns the plan for that copy.
    /// The large files of services, such as a model, become symlinks to their sources.
    pub fn copy_into(self: &Arc<Self>, root: &Path) -> Result<Plan> {
        const MIN_LINKED_BYTES: u64 = 1 << 20;
        let plan = self.build_plan()?;
        let mut linked_files = service::list_service_files(&plan);
        // The loader resolves `$ORIGIN` of a program, unlike that of a library, through symlinks.
        linked_files.retain(|file| {
            (!file.is_executable() || file.file_name().contains(".so"))
                && file.as_disk_path().is_some()
                && file.metadata().is_ok_and(|metadata| metadata.size >= MIN_LINKED_BYTES)
        });
        let find_linked =
            |name: &str| linked_files.iter().find(|file| file.entry_name() == Some(name));
        super::write_entries_with_links(&**self, root, &|name| {
            find_linked(name)?.canonicalize().ok()
        })?;
        self.manifest.build_plan(&|name| {
            let display_path = self.get_origin(name).map_or(name.into(), |path| path.to_string());
            TreePath::from_disk(root.join(name)).with_display_path(display_path)
        })
    }

    /// Checks the content of each file and writes the archive, in one pass. Adds an error to
    /// `problems` for each file that must not be packed. Once `problems` is not empty, nothing
    /// more is written. Fails on an I/O error.
    pub fn write_archive(
        &self,
        output: &mut dyn Write,
        problems: &mut Vec<Error>,
        progress: &ProgressReporter<'_>,
    ) -> Result<()> {
        let mut writer = Writer::new(output)?;
        let mut prefix = Vec::with_capacity(MAX_SCANNED_BYTES as usize);
        for (path, is_checked) in &self.ordered_paths {
            crate::base::cancel::check_interrupted()?;
            let Some(entry) = self.listing.get(path) else { continue };
            if entry.is_directory {
                writer.append_directory(path)?;
                continue;
            }
            let mut file = ProgressReader(self.open_file(entry, u64::MAX)?, progress);
            prefix.clear();
            if *is_checked {
                let mut reader = (&mut file.0).take(entry.size.min(MAX_SCANNED_BYTES));
                reader.read_to_end(&mut prefix).context(|| self.get_display_path(path))?;
                progress.add_bytes(prefix.len() as u64);
                problems.extend(self.check_content(entry, &prefix, problems).err());
            }
            if problems.is_empty() {
                let mut contents = prefix.as_slice().chain(file);
                writer.append_file(path, entry.size, entry.executable, &mut contents)?;
            }
        }
        writer.finish()
    }

    /// Fails if the file `entry`, which starts with `prefix`, must not be packed.
    fn check_content(
        &self,
        entry: &Entry,
        prefix: &[u8],
        earlier_problems: &[Error],
    ) -> Result<()> {
        // A mounted file has a numbered name in the archive.
        let is_source = entry.path.parent().is_none_or(|parent| parent.as_str() == "mounts");
        let source_path = is_source.then(|| self.get_display_path(&entry.path));
        let name = source_path.as_deref().unwrap_or(&entry.path);
        let path = || self.get_display_path(&entry.path);
        if let Some(description) = credentials::classify_file(name, entry.size, prefix) {
            let error = Error::new(format!("{} is {description}", path()));
            let hint = format!(
                "anyone with the bundle could read it; omit it with {} PATTERN, or pack it on purpose with {} PATH",
                Setting::Exclude,
                Setting::Include
            );
            let is_repeated = earlier_problems.iter().any(|problem| problem.hint() == Some(&hint));
            return Err(if is_repeated { error } else { error.with_hint(hint) });
        }
        if entry.size < 1024
            && prefix.trim_prefix("\u{feff}".as_bytes()).starts_with(LFS_POINTER_PREFIX)
        {
            let message = format!("{} is a Git LFS pointer, not the file's content", path());
            return Err(Error::new(message).with_hint("run `git lfs install && git lfs pull`"));
        }
        if entry.executable {
            programs::check_shebang(prefix).context(path)?;
        }
        Ok(())
    }

    /// Returns the path by which the user knows the entry `name`.
    pub(super) fn get_display_path(&self, name: &str) -> String {
        let origin = self.get_origin(name).map(|origin| origin.to_string());
        origin.unwrap_or_else(|| text::escape_controls(name).into())
    }
}

impl ArchiveTree for BundleBuilder {
    fn listing(&self) -> &Listing {
        &self.listing
    }

    fn open_file(&self, file: &Entry, max_bytes: u64) -> Result<Box<dyn Read>> {
        if let Some(launcher) = self.launchers.get(&file.path) {
            return Ok(Box::new(Cursor::new(launcher.clone())));
        }
        let source = self.get_origin(&file.path);
        source.ok_or_else(|| Error::new(format!("{} has no source", file.path)))?.open(max_bytes)
    }

    fn get_origin(&self, name: &str) -> Option<TreePath> {
        self.sources.iter().find_map(|(source_name, source)| {
            let rest = name.strip_prefix(source_name.as_str())?;
            Some(source.join(if rest.is_empty() { rest } else { rest.strip_prefix('/')? }))
        })
    }
}

struct ProgressReader<'a>(Box<dyn Read>, &'a ProgressReporter<'a>);

impl Read for ProgressReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|byte_count| self.1.add_bytes(*byte_count as u64))
    }
}

/// Returns the archive path of each plugin's manifest. Fails if two plugins get one directory.
fn assign_plugin_paths(plugins: &[PluginSource]) -> Result<Vec<String>> {
    let mut names = Vec::<String>::new();
    let mut assign_path = |plugin: &PluginSource| {
        let slug = text::slugify(&PluginManifest::read_unchecked(plugin)?.name);
        let name = if slug.bytes().all(|byte| byte == b'.') { "plugin".into() } else { slug };
        if let Some(index) = names.iter().position(|used_name| *used_name == name) {
            let (first, second) = (&plugins[index].path, &plugin.path);
            let message = format!("{first} and {second} would both be packed as plugins/{name}");
            return Err(Error::new(message).with_hint("give each plugin a distinct name"));
        }
        Ok(format!("plugins/{}/{}", names.push_mut(name), plugin.path.file_name()))
    };
    plugins.iter().map(&mut assign_path).collect()
}
