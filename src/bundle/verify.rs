//! Checks a source's digest and signature before any of its content is used.

use std::io::Read;
use std::path::{Path, PathBuf};

use super::cache::{self, Cache};
use super::open::OpenMode;
use super::source::{BundleFile, BundleLocation, BundleSource, LocatedSource, SourceContext};
use super::{builtin, download, project, standalone};
use crate::base::error::{Context, Error, Result};
use crate::base::event::Event;
use crate::base::progress::ProgressReporter;
use crate::base::setting::Setting;
use crate::base::text;
use crate::format::archive::{self, ByteSource, Digest, Sha256, UnpackLimits};
use crate::format::document;
use crate::platform::fs::{MemoryTree, TreePath};
use crate::platform::http::{self, Url};
use crate::platform::signature::{self, AllowedSigners};

/// The size from which a local bundle is cached. A smaller one unpacks in a few milliseconds.
const MIN_CACHED_BYTES: u64 = 512 << 10;

/// The conditions that a source must meet. The default accepts every source.
#[derive(Clone, Default)]
pub struct TrustPolicy {
    /// The SHA-256 that the bundle file or flow file must have.
    pub expected_digest: Option<Digest>,
    /// An OpenSSH allowed-signers file, one of whose keys must have signed the bundle.
    pub signers_path: Option<PathBuf>,
}

/// A source that satisfies the trust policy.
pub enum VerifiedSource {
    Flow(TreePath),
    Project(TreePath),
    /// The name of a built-in library entry.
    Builtin(String),
    Bundle(Box<VerifiedBundle>),
}

/// A bundle file that satisfies the trust policy.
pub struct VerifiedBundle {
    pub display_name: String,
    /// The archive, without the executable and the trailer of a standalone.
    pub archive: ByteSource,
    pub is_standalone: bool,
    pub file_size: u64,
    /// The SHA-256 of the whole file, if the caller or the trust policy needed it.
    pub digest: Option<Digest>,
    /// The principal that signed the file, if the trust policy needed one.
    pub signer: Option<String>,
    pub limits: UnpackLimits,
    /// The cache in which to unpack the bundle, if it is large enough to gain from that.
    pub(super) cache: Option<Cache>,
    pub file: BundleFile,
    /// Whether `digest` comes from the cache, so that `archive` must not be read before
    /// [`Self::pin_archive`].
    is_unpinned: bool,
}

impl BundleSource {
    /// Locates the source and applies the trust policy. With `needs_digest`, a bundle is always
    /// hashed, and a built-in entry is returned as the bundle that it packs to.
    pub fn verify(&self, needs_digest: bool, context: SourceContext<'_>) -> Result<VerifiedSource> {
        self.verify_for(OpenMode { needs_digest, ..OpenMode::default() }, context)
    }

    pub(super) fn verify_for(
        &self,
        mut mode: OpenMode,
        context: SourceContext<'_>,
    ) -> Result<VerifiedSource> {
        let trust = &context.options.trust;
        mode.needs_digest |= trust.expected_digest.is_some();
        let file = match self.locate(context)? {
            LocatedSource::Flow(path) | LocatedSource::Project(path)
                if trust.signers_path.is_some() =>
            {
                let message = format!("{path} is not a bundle, so it has no signature");
                return Err(Error::new(message).with_hint(format!(
                    "{} and HEDDLE_SIGNERS accept only signed bundles",
                    Setting::Signers
                )));
            }
            LocatedSource::Flow(flow) => return trust.verify_flow(flow).map(VerifiedSource::Flow),
            LocatedSource::Project(directory) if trust.expected_digest.is_some() => {
                return Err(unpacked_project_error(&directory).with_context(Setting::Sha256));
            }
            LocatedSource::Project(directory) => return Ok(VerifiedSource::Project(directory)),
            LocatedSource::Builtin(name) if !mode.needs_digest => {
                return Ok(VerifiedSource::Builtin(name));
            }
            LocatedSource::Builtin(name) => pack_builtin(name, context)?,
            LocatedSource::Bundle(file) => file,
        };
        let display_name = file.location.to_string();
        let bundle = verify_bundle(file, mode, context);
        bundle.map(|bundle| VerifiedSource::Bundle(bundle.into())).context(|| display_name)
    }
}

impl TrustPolicy {
    /// Returns `flow`, as an in-memory copy of the hashed bytes if a digest is expected.
    fn verify_flow(&self, flow: TreePath) -> Result<TreePath> {
        if self.expected_digest.is_none() {
            return Ok(flow);
        }
        let content = flow.read(document::MAX_BYTES as u64)?;
        self.check_digest(Sha256::hash_bytes(&content)).context(|| &flow)?;
        let copy = MemoryTree::create_file_path(&flow.file_name(), content)?;
        Ok(copy.with_display_path(flow.to_string()))
    }

    fn check_digest(&self, actual_digest: Digest) -> Result<()> {
        match self.expected_digest {
            Some(expected_digest) if expected_digest != actual_digest => Err(Error::new(format!(
                "its SHA-256 is {actual_digest}, but {} expects {expected_digest}",
                Setting::Sha256
            ))
            .with_hint("this is not the file that you pinned")),
            _ => Ok(()),
        }
    }
}

/// Returns the error for a project directory where a bundle file is required.
pub fn unpacked_project_error(directory: &TreePath) -> Error {
    Error::new(format!("{directory} is a directory, not a bundle file"))
        .with_hint(format!("pack the project first: heddle bundle {directory}"))
}

fn pack_builtin(name: String, context: SourceContext<'_>) -> Result<BundleFile> {
    let directory = TreePath::from_tree(builtin::open_directory(&name)?);
    let mut archive = Vec::new();
    let (mut problems, progress) = (Vec::new(), ProgressReporter::new("Packing", None, &|_| ()));
    let builder = project::read_project(&directory, context)?.collect_entries(context)?;
    builder.write_archive(&mut archive, &mut problems, &progress)?;
    Error::combine(problems)?;
    Ok(BundleFile {
        bytes: ByteSource::from_bytes(archive),
        digest: None,
        location: BundleLocation::Builtin(name),
    })
}

/// Applies the trust policy and the size limit to `file`.
pub fn verify_bundle(
    file: BundleFile,
    mode: OpenMode,
    context: SourceContext<'_>,
) -> Result<VerifiedBundle> {
    let options = context.options;
    let payload = standalone::find_payload(&file.bytes)?;
    let archive = payload.clone().unwrap_or_else(|| file.bytes.clone());
    let default_limits = match file.location {
        // A standalone trusts its own payload, as it does its own code.
        BundleLocation::CurrentExecutable(_) => {
            UnpackLimits { max_bytes: u64::MAX, ..UnpackLimits::MAXIMUM }
        }
        _ => UnpackLimits::from_archive_size(archive.size()),
    };
    let limits = default_limits.with_max_bytes(options.max_unpack_bytes);
    archive::check_archive_size(archive.size(), limits.max_bytes)?;

    let is_cacheable = mode.needs_files
        && options.cache.as_ref().is_some_and(|cache| cache.is_writable)
        && (file.digest.is_some() || archive.size() >= MIN_CACHED_BYTES);
    let cache = is_cacheable.then(|| context.open_cache()).flatten();
    let get_cached_digest =
        |cache: &Cache| file.digest.or_else(|| cache.get_file_digest(file.bytes.as_file()?));
    let mut bundle = VerifiedBundle {
        display_name: file.location.to_string(),
        archive,
        is_standalone: payload.is_some(),
        file_size: file.bytes.size(),
        digest: cache.as_ref().and_then(get_cached_digest),
        signer: None,
        limits,
        is_unpinned: cache.is_some() || mode.needs_digest || options.trust.signers_path.is_some(),
        cache,
        file,
    };
    if bundle.digest.is_none() {
        bundle.pin_archive(context)?;
    }
    bundle.digest.map_or(Ok(()), |digest| options.trust.check_digest(digest))?;
    if let Some(signers_path) = &options.trust.signers_path {
        bundle.signer = bundle.verify_signature(signers_path, context)?;
    }
    Ok(bundle)
}

impl VerifiedBundle {
    /// Hashes the file, if a digest is needed and that has not been done, so that `archive` yields
    /// only the bytes that `digest` describes. Fails if the cached digest turns out to be wrong.
    pub(super) fn pin_archive(&mut self, context: SourceContext<'_>) -> Result<()> {
        if !self.is_unpinned {
            return Ok(());
        }
        let cached_file = self
            .cache
            .as_ref()
            .zip(self.file.bytes.as_file())
            .filter(|_| self.file.digest.is_none());
        let stamp =
            cached_file.and_then(|(_, file)| cache::wait_for_stable_stamp(file, context.cancel));
        let (bytes, digest) = self.file.bytes.hash_and_pin()?;
        if let Some(((cache, file), stamp)) = cached_file.zip(stamp) {
            cache.set_file_digest(file, &stamp, digest);
        }
        if self.digest.or(self.file.digest).is_some_and(|expected_digest| expected_digest != digest)
        {
            return Err(Error::new("the file changed while it was being read"));
        }
        self.archive = standalone::find_payload(&bytes)?.unwrap_or_else(|| bytes.clone());
        (self.file.bytes, self.digest, self.is_unpinned) = (bytes, Some(digest), false);
        Ok(())
    }

    /// Returns the principal that signed the file, or `None` for a built-in entry.
    fn verify_signature(
        &mut self,
        signers_path: &Path,
        context: SourceContext<'_>,
    ) -> Result<Option<String>> {
        let Some(signature) = read_signature(&self.file.location, context).transpose() else {
            return Ok(None);
        };
        let signers = AllowedSigners::new(signers_path)?;
        let signature = signature.context(|| "no signature")?;
        // ssh-keygen reads the whole file, so its result is cached under all that it depends on.
        let record_key =
            self.digest.zip(signers.get_time_independent_text()).map(|(digest, text)| {
                format!("signer {digest} {} {text}", Sha256::hash_bytes(&signature))
            });
        let record = self.cache.clone().zip(record_key);
        let signer = match record.as_ref().and_then(|(cache, key)| cache.read_record(key)) {
            Some(signer) if !signer.is_empty() => signer,
            _ => {
                self.pin_archive(context)?;
                let signer =
                    signers.verify_signature(&self.file.bytes, &signature, context.cancel)?;
                record.inspect(|(cache, key)| cache.write_record(key, &signer));
                signer
            }
        };
        let notice =
            format!("{} is signed by {}", self.display_name, text::escape_controls(&signer));
        (context.events)(Event::Notice(&notice));
        Ok(Some(signer))
    }
}

/// Returns the content of the `.sig` file beside `location`, or `None` for a built-in entry.
fn read_signature(
    location: &BundleLocation,
    context: SourceContext<'_>,
) -> Result<Option<Vec<u8>>> {
    match location {
        BundleLocation::Builtin(_) => Ok(None),
        BundleLocation::Path(path) | BundleLocation::CurrentExecutable(path) => {
            TreePath::from_disk(path.with_added_extension("sig"))
                .read(signature::MAX_BYTES)
                .map(Some)
        }
        BundleLocation::Registry(location) => {
            let missing_error = || Error::new("its manifest has no signature layer");
            location.signature.clone().unwrap_or_else(|| Err(missing_error())).map(Some)
        }
        BundleLocation::Url(url) => {
            let url = url.with_path(&format!("{}.sig", url.path()));
            download_signature(&url, context).context(|| &url).map(Some)
        }
    }
}

/// Returns the body of `url`, and keeps it in the cache for offline runs.
fn download_signature(url: &Url, context: SourceContext<'_>) -> Result<Vec<u8>> {
    let (cache, key) = (context.open_cache(), format!("signature {}", url.format_absolute()));
    if context.options.is_offline {
        let signature = cache.and_then(|cache| cache.read_record(&key));
        return signature.map(String::into_bytes).ok_or_else(download::offline_error);
    }
    let mut signature = Vec::new();
    // A longer body is truncated, and then fails as a malformed signature.
    http::start_download(url, context.cancel)?
        .take(signature::MAX_BYTES)
        .read_to_end(&mut signature)?;
    cache.inspect(|cache| cache.write_record(&key, &String::from_utf8_lossy(&signature)));
    Ok(signature)
}
