//! Walks the directories that are packed, applying exclusions and resolving symlinks.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::builder::{BundleBuilder, PackOptions};
use super::launcher;
use crate::base::cancel;
use crate::base::error::{Context, Error, Result};
use crate::base::setting::Setting;
use crate::base::text;
use crate::format::archive::{ArchivePath, Entry};
use crate::platform::fs::{self, ExcludePatterns, FileType, Metadata, TreePath};

const MAX_PROBLEMS: usize = 20;
const MAX_RECORD_BYTES: u64 = 16 << 20;
/// Directories whose subdirectories are installed packages.
const PACKAGE_DIRECTORIES: [&str; 3] = ["node_modules", "site-packages", "dist-packages"];
/// The package stores of pnpm, Bun, Deno and Yarn, which resolve dependencies through symlinks.
const PACKAGE_STORES: [&str; 4] = [".pnpm", ".bun", ".deno", ".store"];

#[derive(Clone, Copy, PartialEq)]
pub enum SourceKind {
    /// A tools or plugin directory, whose dotenv files and caches are omitted.
    Code,
    Data,
}

/// A device and an inode number.
type Identity = Option<(u64, u64)>;

pub struct SourceWalker<'a> {
    builder: &'a mut BundleBuilder,
    options: &'a PackOptions<'a>,
    exclude: &'a ExcludePatterns,
    /// For each path of `options.include`, its identity and whether the walk has reached it.
    included: Vec<(Identity, bool)>,
    /// The directories that enclose the current entry.
    ancestors: Vec<Identity>,
    /// Each packed symlink, with the archive path of its target.
    links: Vec<(TreePath, Vec<u8>)>,
    problems: Vec<Error>,
}

/// One top-level part of the archive.
struct Source<'a> {
    archive_name: &'a str,
    root: &'a TreePath,
    kind: SourceKind,
    exclude: ExcludePatterns,
}

struct WalkEntry {
    path: TreePath,
    /// The path from the source's root, as it is packed.
    relative_path: PathBuf,
    /// The same with symlinks resolved.
    real_path: PathBuf,
    metadata: Metadata,
    /// Whether the entry is part of an installed package, or is explicitly included.
    is_exempt: bool,
}

impl<'a> SourceWalker<'a> {
    /// Fails if a path of `options.include` does not exist.
    pub fn new(
        builder: &'a mut BundleBuilder,
        options: &'a PackOptions<'a>,
        exclude: &'a ExcludePatterns,
    ) -> Result<Self> {
        let included = options.include.iter().map(|path| Ok((path.metadata()?.identity, false)));
        let included = included.collect::<Result<_>>().context(|| Setting::Include)?;
        let (ancestors, links, problems) = Default::default();
        Ok(Self { builder, options, exclude, included, ancestors, links, problems })
    }

    /// Adds `root`, a file or a directory, as `archive_name`. A directory precedes its content,
    /// and siblings are sorted by their bytes. Sockets, pipes and devices in it are skipped.
    pub fn add_source(
        &mut self,
        archive_name: &str,
        root: &TreePath,
        kind: SourceKind,
    ) -> Result<()> {
        let display_path = PathBuf::from(root.to_string());
        let project_path = self.options.project_directory.map(TreePath::to_string);
        let base = project_path.and_then(|project| display_path.strip_prefix(project).ok());
        let mut exclude = self.exclude.with_base(&display_path);
        if let Some(base) = base.filter(|base| !Path::new(".").join(base).eq(&display_path)) {
            exclude = exclude.with_base(base);
        }
        let metadata = root.metadata()?;
        if !matches!(metadata.kind, FileType::File | FileType::Directory) {
            return Err(Error::new(format!("{root} is neither a regular file nor a directory")));
        }
        let is_exempt = self.mark_included(metadata.identity)
            || display_path.iter().any(|name| PACKAGE_DIRECTORIES.iter().any(|it| name == *it));
        let (relative_path, real_path) = Default::default();
        let entry = WalkEntry { path: root.clone(), relative_path, real_path, metadata, is_exempt };
        self.add_entry(&Source { archive_name, root, kind, exclude }, entry)
    }

    /// Fails with the problems of all sources.
    pub fn finish(mut self) -> Result<()> {
        for (link, target) in std::mem::take(&mut self.links) {
            if self.builder.listing.get(&String::from_utf8_lossy(&target)).is_none() {
                self.report_link(&link, "is not packed", "include its target, or exclude the link");
            }
        }
        for (path, (identity, is_reached)) in self.options.include.iter().zip(&self.included) {
            if identity.is_some() && !is_reached {
                let message = format!("{}: {path} is not in a packed directory", Setting::Include);
                self.problems.push(Error::new(message).with_hint(
                    "name the flow, or a path in the tools, a plugin or a mount; if its directory \
                     is excluded, include the directory too",
                ));
            }
        }
        Error::combine(self.problems)
    }

    /// Returns whether `identity` is that of an included path, which then counts as reached.
    fn mark_included(&mut self, identity: Identity) -> bool {
        let matches = self.included.iter_mut().filter(|it| identity.is_some() && it.0 == identity);
        matches.map(|(_, is_reached)| *is_reached = true).count() > 0
    }

    fn add_entry(&mut self, source: &Source<'_>, entry: WalkEntry) -> Result<()> {
        let Metadata { kind, size, executable, identity, .. } = entry.metadata;
        if kind == FileType::File {
            return self.list_entry(source, &entry, Some((size, executable))).map(drop);
        }
        if identity.is_some() && self.ancestors.contains(&identity) {
            let hint = "exclude or remove the symlink";
            self.report_link(&entry.path, "is a directory that contains the link", hint);
            return Ok(());
        }
        self.list_entry(source, &entry, None)?;
        self.ancestors.push(identity);
        self.add_children(source, &entry)?;
        self.ancestors.pop();
        Ok(())
    }

    /// Adds `entry` to the listing: as a file if `file` gives its size and execute bit.
    fn list_entry(
        &mut self,
        source: &Source<'_>,
        entry: &WalkEntry,
        file: Option<(u64, bool)>,
    ) -> Result<ArchivePath> {
        let subject = || format!("cannot pack {}", entry.path);
        let path = ArchivePath::from_bytes(&source.get_archive_path(&entry.relative_path));
        let path = path.context(subject)?;
        let archive_entry = match file {
            Some((size, executable)) => Entry::new_file(path.clone(), size, executable),
            None => Entry::new_directory(path.clone()),
        };
        self.builder.listing.add_entry(archive_entry).context(subject)?;
        self.builder.ordered_paths.push((path.clone(), !entry.is_exempt));
        Ok(path)
    }

    fn add_children(&mut self, source: &Source<'_>, directory: &WalkEntry) -> Result<()> {
        let children = directory.path.read_directory()?;
        let has_child = |name: &str| children.iter().any(|(child_name, _)| child_name == name);
        if has_child("pyvenv.cfg") && ["bin", "lib", "Scripts"].into_iter().any(has_child) {
            self.problems.push(virtual_environment_error(&directory.path));
            return Ok(());
        }
        let is_package_directory = PACKAGE_DIRECTORIES.contains(&&*directory.path.file_name());
        let installed_names = match directory.is_exempt {
            true => Vec::new(),
            false => list_installed_names(&directory.path, &children),
        };
        for (name, link_metadata) in children {
            cancel::check_interrupted()?;
            let path = directory.path.join(&name);
            let is_symlink = link_metadata.kind == FileType::Symlink;
            let metadata =
                is_symlink.then(|| path.metadata().ok()).flatten().unwrap_or(link_metadata);
            let is_directory = metadata.kind == FileType::Directory;
            let is_included = self.mark_included(metadata.identity);
            let child = WalkEntry {
                path,
                relative_path: directory.relative_path.join(&name),
                real_path: directory.real_path.join(&name),
                metadata,
                is_exempt: directory.is_exempt
                    || is_included
                    || is_package_directory && is_directory
                    || installed_names.contains(&name),
            };
            let is_output =
                metadata.identity.is_some_and(|it| Some(it) == self.options.output_identity);
            if is_output || link_metadata.kind == FileType::Other || fs::is_partial_output(&name) {
                continue;
            }
            if !is_included {
                // The real path counts too, so that a directory symlink exposes no excluded file.
                let paths = [&child.relative_path, &child.real_path];
                if paths.iter().any(|path| source.exclude.is_excluded(path, is_directory)) {
                    continue;
                }
                if source.kind == SourceKind::Code && is_omitted_by_default(name.as_bytes()) {
                    self.builder.omitted_paths.push(child.path);
                    continue;
                }
            }
            match is_symlink {
                true => self.add_symlink(source, child)?,
                false => self.add_entry(source, child)?,
            }
        }
        Ok(())
    }

    /// Adds a symlink as its target's content, or as a launcher if the target is a script.
    fn add_symlink(&mut self, source: &Source<'_>, mut link: WalkEntry) -> Result<()> {
        let Ok(target) = link.path.canonicalize() else {
            let problem = "does not exist, or is a symlink cycle";
            self.report_link(&link.path, problem, "repair, exclude or remove the link");
            return Ok(());
        };
        let is_directory = link.metadata.kind == FileType::Directory;
        let is_in_store = |path: &Path| {
            path.parent().is_some_and(|parent| parent.ends_with("node_modules"))
                && PACKAGE_STORES.iter().any(|store| path.ends_with(store))
        };
        if let Some(store) = target.ancestors().find(|path| is_directory && is_in_store(path)) {
            return Err(package_store_error(&link.path, store));
        }
        let Ok(real_path) = target.strip_prefix(source.root.canonicalize()?) else {
            let hint = match link.relative_path.iter().any(|name| name == "node_modules") {
                true => "copy linked packages into node_modules with `npm install --install-links`",
                false => "replace the link with a copy of its target, or exclude it",
            };
            self.report_link(&link.path, &format!("is outside {}", source.root), hint);
            return Ok(());
        };
        link.real_path = real_path.into();
        self.links.push((link.path.clone(), source.get_archive_path(real_path)));
        if link.metadata.kind == FileType::Other {
            return Ok(());
        }
        let header =
            if link.metadata.executable { link.path.read_prefix(256)? } else { Vec::new() };
        if !header.starts_with(b"#!") {
            return self.add_entry(source, link);
        }
        let script = launcher::build_launcher(&link.relative_path, &link.real_path, &header);
        let path = self.list_entry(source, &link, Some((script.len() as u64, true)))?;
        self.builder.launchers.insert(path, script);
        Ok(())
    }

    fn report_link(&mut self, link: &TreePath, problem: &str, hint: &str) {
        if self.problems.len() < MAX_PROBLEMS {
            let target = link.as_disk_path().and_then(|path| path.read_link().ok());
            let target = target.map_or_default(|path| format!(" {}", TreePath::from_disk(path)));
            let message = format!("{link} is a symbolic link whose target{target} {problem}");
            self.problems.push(Error::new(message).with_hint(hint));
        }
    }
}

impl Source<'_> {
    fn get_archive_path(&self, relative_path: &Path) -> Vec<u8> {
        let rest = relative_path.as_os_str().as_bytes();
        [self.archive_name.as_bytes(), if rest.is_empty() { b"" } else { b"/" }, rest].concat()
    }
}

fn is_omitted_by_default(name: &[u8]) -> bool {
    name.starts_with(b".env") || matches!(name, b".git" | b"__pycache__" | b".DS_Store")
}

/// Returns the names among `children` that pip installed, according to the `.dist-info`
/// directories among them.
fn list_installed_names(directory: &TreePath, children: &[(OsString, Metadata)]) -> Vec<OsString> {
    let mut names = Vec::<OsString>::new();
    for name in children.iter().filter_map(|(name, _)| name.to_str()) {
        let Some(distribution) = name.strip_suffix(".dist-info") else { continue };
        names.extend(distribution.split('-').next().map(OsString::from));
        let record = directory.join(name).join("RECORD").read(MAX_RECORD_BYTES).unwrap_or_default();
        for line in String::from_utf8_lossy(&record).lines() {
            // `pip install --target` records its scripts as `../../bin/NAME`.
            let first_name =
                line.trim_start_matches("../").split(['/', ',']).next().unwrap_or(line);
            if names.last().is_none_or(|previous_name| previous_name != first_name) {
                names.push(first_name.into());
            }
        }
    }
    names
}

fn virtual_environment_error(directory: &TreePath) -> Error {
    let message = format!(
        "{directory} is a Python virtual environment, which depends on symbolic links and absolute paths"
    );
    Error::new(message).with_hint(
        "move or exclude it, run `pip install --target tools/lib PACKAGE`, and have each tool add \
         that directory to sys.path",
    )
}

fn package_store_error(link: &TreePath, store: &Path) -> Error {
    let store_name = store.file_name().unwrap_or_default().to_string_lossy();
    let manager = if store_name == ".pnpm" { "pnpm's " } else { "the " };
    Error::new(format!(
        "{link} is a symbolic link into {manager}package store node_modules/{}, a layout that \
         cannot work without links",
        text::escape_controls(&store_name)
    ))
    .with_hint(
        "remove node_modules, then run `npm install` or `pnpm install --config.node-linker=hoisted`",
    )
}
