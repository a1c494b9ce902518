//! Resolves a source argument (a URL, a path or a library name) to a flow, a project or a bundle.

use std::fmt;
use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::cache::Cache;
use super::oci::{self, OciReference, RegistryLocation};
use super::verify::TrustPolicy;
use super::{EXTENSION, builtin, download, standalone};
use crate::base::cancel::CancellationToken;
use crate::base::environment;
use crate::base::error::{Context, Error, Result};
use crate::base::event::{Event, EventSink};
use crate::base::setting::Setting;
use crate::base::text;
use crate::format::archive::{self, ByteSource, Digest, UnpackLimits};
use crate::format::document;
use crate::platform::fs::{self, FileType, MemoryTree, TreePath};
use crate::platform::http::Url;

const PUBLIC_LIBRARY_URL: &str = "https://heddle.run/library";

/// Where an agent comes from.
#[derive(Clone)]
pub enum BundleSource {
    Url(Url),
    Registry(OciReference),
    /// A flow file, a project directory, a bundle or a standalone executable.
    Path(PathBuf),
    LibraryName(String),
    /// The bundle that is appended to the running executable.
    CurrentExecutable,
}

impl fmt::Display for BundleSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Url(url) => url.fmt(f),
            Self::Registry(reference) => reference.fmt(f),
            Self::Path(path) => path.display().fmt(f),
            Self::LibraryName(name) => name.fmt(f),
            Self::CurrentExecutable => std::env::current_exe().unwrap_or_default().display().fmt(f),
        }
    }
}

/// The settings that apply to every source.
#[derive(Clone, Default)]
pub struct SourceOptions {
    pub trust: TrustPolicy,
    /// The exact limit on a bundle's file contents. `None` scales it with the archive.
    pub max_unpack_bytes: Option<u64>,
    pub cache: Option<Cache>,
    /// Whether downloads come from the cache, with no request.
    pub is_offline: bool,
    /// Whether a registry that is not on loopback is reached by http instead of https.
    pub is_plain_http: bool,
}

/// What opening a source needs from its caller.
#[derive(Clone, Copy)]
pub struct SourceContext<'a> {
    pub options: &'a SourceOptions,
    /// Receives warnings, notices and progress.
    pub events: EventSink<'a>,
    pub cancel: &'a CancellationToken,
}

impl SourceContext<'_> {
    /// Returns the cache, if there is one and it is usable.
    pub fn open_cache(&self) -> Option<Cache> {
        self.options.cache.as_ref()?.open(self.events)
    }

    /// Returns the byte limit for a stream, whose size is not yet known.
    pub fn get_max_bytes(&self) -> u64 {
        self.options.max_unpack_bytes.unwrap_or(UnpackLimits::MAXIMUM.max_bytes)
    }
}

/// What a source turned out to be. Nothing has been verified yet.
pub enum LocatedSource {
    Flow(TreePath),
    Project(TreePath),
    /// The name of a built-in library entry.
    Builtin(String),
    Bundle(BundleFile),
}

/// The bytes of a bundle or of a standalone executable.
pub struct BundleFile {
    pub bytes: ByteSource,
    /// The SHA-256 of `bytes`, if it was computed while downloading them.
    pub digest: Option<Digest>,
    pub location: BundleLocation,
}

/// Where a bundle file came from, which is also where its signature is.
pub enum BundleLocation {
    Path(PathBuf),
    Url(Url),
    Registry(Box<RegistryLocation>),
    CurrentExecutable(PathBuf),
    /// The name of the built-in entry that was packed in memory.
    Builtin(String),
}

impl fmt::Display for BundleLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(path) | Self::CurrentExecutable(path) => TreePath::from_disk(path).fmt(f),
            Self::Url(url) => url.fmt(f),
            Self::Registry(location) => location.reference.fmt(f),
            Self::Builtin(name) => name.fmt(f),
        }
    }
}

/// Where library names are looked up.
pub enum Library {
    Builtin,
    Directory(PathBuf),
    Url(Url),
    /// `oci://HOST` or `oci://HOST/PREFIX`.
    Registry(String),
}

impl Library {
    /// Returns the library that `HEDDLE_LIBRARY` selects. Fails if that is a malformed URL.
    pub fn from_environment() -> Result<Self> {
        const VARIABLE: &str = "HEDDLE_LIBRARY";
        Ok(match environment::get_variable(VARIABLE) {
            None => Self::Builtin,
            Some(url) if Url::has_http_scheme(&url) => {
                Self::Url(Url::parse(&url).context(|| VARIABLE)?)
            }
            Some(prefix) if prefix.starts_with(oci::SCHEME) => {
                let prefix = prefix.trim_end_matches('/');
                OciReference::parse(&format!("{prefix}/name:latest")).context(|| VARIABLE)?;
                Self::Registry(prefix.into())
            }
            Some(directory) => Self::Directory(directory.into()),
        })
    }
}

impl BundleSource {
    /// Classifies `argument`. An existing path takes precedence over a library name. Fails for a
    /// URL that is malformed, has an unsupported scheme or does not name a bundle.
    pub fn parse(argument: &str) -> Result<Self> {
        if Url::has_http_scheme(argument) {
            let url = Url::parse(argument).context(|| "invalid source URL")?;
            if !url.path().ends_with(EXTENSION) {
                return Err(Error::new(format!(
                    "{url}: a source URL must name a {EXTENSION} file"
                ))
                .with_hint("pack the flow with `heddle bundle`, or download it yourself"));
            }
            return Ok(Self::Url(url));
        }
        if argument.starts_with(oci::SCHEME) {
            return OciReference::parse(argument).map(Self::Registry);
        }
        let is_existing_path = || Path::new(argument).symlink_metadata().is_ok();
        if argument.contains("://") && !is_existing_path() {
            let argument = text::format_quoted_list([argument]);
            return Err(Error::new(format!("{argument} is neither a file nor a supported URL"))
                .with_hint("a source URL starts with http://, https:// or oci://"));
        }
        let is_name = argument.starts_with(|c: char| c.is_ascii_alphanumeric())
            && argument.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
        Ok(match is_name && !is_existing_path() {
            true => Self::LibraryName(argument.into()),
            false => Self::Path(argument.into()),
        })
    }

    /// Opens or downloads the source. Fails if it does not exist or cannot be read.
    pub fn locate(&self, context: SourceContext<'_>) -> Result<LocatedSource> {
        match self {
            Self::Url(url) => download_bundle(url.clone(), context),
            Self::Registry(reference) => pull_bundle(reference, context),
            Self::Path(path) => locate_path(path, context),
            Self::LibraryName(name) => locate_library_entry(name, context),
            Self::CurrentExecutable => {
                let bytes = standalone::open_current_executable()
                    .ok_or_else(|| Error::new("this executable does not contain a bundle"))?;
                let path = std::env::current_exe().unwrap_or_else(|_| "this executable".into());
                Ok(LocatedSource::Bundle(BundleFile {
                    bytes,
                    digest: None,
                    location: BundleLocation::CurrentExecutable(path),
                }))
            }
        }
    }
}

/// Classifies `path` by its type, extension and content. A pipe is read to its end.
pub fn locate_path(path: &Path, context: SourceContext<'_>) -> Result<LocatedSource> {
    if path.as_os_str().is_empty() {
        return Err(Error::new("the source path is empty"));
    }
    let tree_path = TreePath::from_disk(path);
    let file_type = tree_path.metadata()?.kind;
    if file_type == FileType::Directory {
        return Ok(LocatedSource::Project(tree_path));
    }
    let mut file = File::open(path).context(|| &tree_path)?;
    let is_pipe = file_type != FileType::File;
    let bytes = match is_pipe {
        true => fs::spool_reader(&mut file, context.get_max_bytes(), &drop),
        false => ByteSource::from_file(file),
    };
    let (bytes, file_name) = (bytes.context(|| &tree_path)?, tree_path.file_name());
    if file_name.ends_with(EXTENSION) || has_bundle_magic(&bytes).context(|| &tree_path)? {
        let location = BundleLocation::Path(path.into());
        return Ok(LocatedSource::Bundle(BundleFile { bytes, digest: None, location }));
    }
    check_foreign_format(&tree_path)?;
    if !is_pipe {
        return Ok(LocatedSource::Flow(tree_path));
    }
    let mut content = vec![0; bytes.size().min(document::MAX_BYTES as u64 + 1) as usize];
    bytes.read_at(0, &mut content)?;
    let flow = MemoryTree::create_file_path(&file_name, content)?;
    Ok(LocatedSource::Flow(flow.with_display_path(path)))
}

/// Returns whether `bytes` start with the gzip magic number or end with a standalone's trailer.
pub(super) fn has_bundle_magic(bytes: &ByteSource) -> Result<bool> {
    let mut magic = [0; 2];
    let is_gzip = bytes.read_at(0, &mut magic).is_ok() && magic == archive::MAGIC;
    Ok(is_gzip || standalone::read_payload_length(bytes)?.is_some())
}

/// Fails if `file` has the name of an Agent Skill or an MCP bundle, which are not flows.
pub(super) fn check_foreign_format(file: &TreePath) -> Result<()> {
    let name = file.file_name().to_ascii_lowercase();
    if name == "skill.md" {
        let directory = file.parent();
        return Err(Error::new(format!("{file} is an Agent Skill, not a flow")).with_hint(
            format!(
                "create a project that packs it with `heddle init DIR {} {directory}`, or run a \
             directory of skills with `heddle run skills {} DIR:skills`",
                Setting::From,
                Setting::Mount
            ),
        ));
    }
    if name.ends_with(".mcpb") || name.ends_with(".dxt") {
        let message = format!("{file} is an MCP bundle (a zipped MCP server), not a flow");
        return Err(Error::new(message).with_hint(
            "unzip it into a project's tools directory, and give an agent an MCPToolBox whose \
             StdioTransport runs the command under server.mcp_config in its manifest.json",
        ));
    }
    Ok(())
}

fn locate_library_entry(name: &str, context: SourceContext<'_>) -> Result<LocatedSource> {
    let file_name = format!("{name}{EXTENSION}");
    let describe_failure = || format!("{name} is not a local file, and the library lookup failed");
    let fetch_from = |library_url: Url| {
        let path = format!("{}/{file_name}", library_url.path().trim_end_matches('/'));
        let url = library_url.with_path(&path);
        (context.events)(Event::Notice(&format!("Fetching {url}")));
        download_bundle(url, context).context(describe_failure)
    };
    match Library::from_environment()? {
        Library::Builtin if builtin::list_names().any(|entry_name| entry_name == name) => {
            Ok(LocatedSource::Builtin(name.into()))
        }
        Library::Builtin => fetch_from(Url::parse(PUBLIC_LIBRARY_URL)?).map_err(|error| {
            error.with_hint(match text::find_closest_match(name, builtin::list_names()) {
                Some(closest_name) => format!("did you mean {closest_name}?"),
                None => "`heddle library` lists the built-in entries".into(),
            })
        }),
        Library::Url(library_url) => fetch_from(library_url),
        Library::Registry(prefix) => OciReference::parse(&format!("{prefix}/{name}:latest"))
            .and_then(|reference| {
                (context.events)(Event::Notice(&format!("Fetching {reference}")));
                pull_bundle(&reference, context)
            })
            .context(describe_failure),
        Library::Directory(directory) => {
            let path = directory.join(&file_name);
            match path.metadata() {
                Ok(metadata) if metadata.is_file() => locate_path(&path, context),
                Err(error) if error.kind() != ErrorKind::NotFound => {
                    Err(Error::from(error).with_context(path.display()))
                }
                _ => Err(Error::new(format!(
                    "{name} is neither a local file nor an entry of the library {}",
                    directory.display()
                ))
                .with_hint("`heddle library` lists the entries of HEDDLE_LIBRARY")),
            }
        }
    }
}

fn pull_bundle(reference: &OciReference, context: SourceContext<'_>) -> Result<LocatedSource> {
    oci::pull_bundle(reference, context).map(LocatedSource::Bundle).context(|| reference)
}

fn download_bundle(url: Url, context: SourceContext<'_>) -> Result<LocatedSource> {
    let (bytes, digest) = download::download_url(&url, context).context(|| &url)?;
    Ok(LocatedSource::Bundle(BundleFile { bytes, digest, location: BundleLocation::Url(url) }))
}
