//! Pushes bundles to OCI registries and pulls them, as the distribution specification defines.

mod docker_config;
mod manifest;
mod reference;
mod registry;

pub use reference::{OciReference, SCHEME};

use std::io::Read;
use std::time::Duration;

use super::EXTENSION;
use super::download::{self, DownloadRequest};
use super::source::{BundleFile, BundleLocation, SourceContext, has_bundle_magic};
use crate::base::error::{Context, Error, Result};
use crate::base::setting::Setting;
use crate::format::archive::{self, ByteSource, Digest, Sha256};
use crate::platform::http::{Request, Response, Upload};
use crate::platform::signature;
use manifest::{EMPTY_CONFIG, Layer, MANIFEST_TYPE, Manifest};
use registry::Registry;

const LOGIN_HINT: &str = "run `docker login`, or add them to $DOCKER_CONFIG/config.json";
const MAX_MANIFEST_BYTES: u64 = 4 << 20;
/// Requested too, because a registry otherwise reports an image or an index as missing.
const OTHER_MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.docker.distribution.manifest.v2+json, \
    application/vnd.docker.distribution.manifest.list.v2+json";
/// A registry may hash and move a large blob before it answers the upload.
const MIN_UPLOAD_IDLE_TIMEOUT: Duration = Duration::from_secs(600);

/// What a registry holds besides the bundle's bytes.
pub struct RegistryLocation {
    pub reference: OciReference,
    pub manifest_digest: Digest,
    /// The file name that the manifest gives. It is untrusted.
    pub title: String,
    /// `None` if there is no signature layer. Its error matters only to a caller that needs it.
    pub signature: Option<Result<Vec<u8>>>,
}

/// Returns the bundle at `reference`, from the cache where its digest allows. Fails if a request
/// fails or a digest does not match.
pub fn pull_bundle(reference: &OciReference, context: SourceContext<'_>) -> Result<BundleFile> {
    let registry = Registry::new(reference, "pull", context)?;
    let manifest_json = read_manifest(&registry, reference, context)?;
    let Manifest { bundle: layer, signature } = Manifest::parse(&manifest_json)?;
    archive::check_archive_size(layer.size, context.get_max_bytes())?;

    let send = |headers: &[(&str, String)]| {
        let mut request = registry.create_request("GET", &format_blob_path(layer.digest))?;
        headers.iter().for_each(|(name, value)| request.set_header(name, value));
        Ok((registry.send_request(&request, &[416])?.0, String::new()))
    };
    let (key, name) = (format!("oci-blob {}", layer.digest), reference.to_string());
    let request = DownloadRequest {
        key: &key,
        name: &name,
        expected_digest: Some(layer.digest),
        send: &send,
    };
    let (bytes, digest) = download::fetch(&request, context)?;
    if bytes.size() != layer.size {
        let (actual_size, expected_size) = (bytes.size(), layer.size);
        return Err(Error::new(format!(
            "the bundle has {actual_size} bytes, but its manifest gives {expected_size}"
        )));
    }
    if !layer.title.ends_with(EXTENSION) && !has_bundle_magic(&bytes)? {
        return Err(Error::new(format!("its file {:?} is not a bundle", layer.title)));
    }
    let signature = signature.map(|Layer { digest, .. }| {
        let content = read_by_digest(
            &registry,
            &format_blob_path(digest),
            digest,
            signature::MAX_BYTES,
            context,
        );
        content.map(String::into_bytes).context(|| "the signature layer")
    });
    context.cancel.check()?;

    // The tag is stored last, so that an offline run never gets a manifest without its bundle.
    if let Some(cache) = registry.cache.as_ref().filter(|_| reference.digest.is_none()) {
        cache.write_record(&format_tag_key(reference), &manifest_json);
    }
    let manifest_digest = Sha256::hash_bytes(manifest_json.as_bytes());
    let location = RegistryLocation {
        reference: reference.clone(),
        manifest_digest,
        title: layer.title,
        signature,
    };
    Ok(BundleFile { bytes, digest, location: BundleLocation::Registry(Box::new(location)) })
}

fn format_blob_path(digest: Digest) -> String {
    format!("blobs/sha256:{digest}")
}

fn format_tag_key(reference: &OciReference) -> String {
    format!("oci-tag {reference}")
}

fn format_content_key(digest: Digest) -> String {
    format!("oci-content {digest}")
}

/// Returns the manifest of `reference`. A tag's manifest comes from the cache only when offline.
fn read_manifest(
    registry: &Registry<'_>,
    reference: &OciReference,
    context: SourceContext<'_>,
) -> Result<String> {
    if let Some(digest) = reference.digest {
        return read_by_digest(
            registry,
            &format!("manifests/sha256:{digest}"),
            digest,
            MAX_MANIFEST_BYTES,
            context,
        );
    }
    let cached =
        registry.cache.as_ref().and_then(|cache| cache.read_record(&format_tag_key(reference)));
    if context.options.is_offline {
        return cached.ok_or_else(download::offline_error);
    }
    request_text(registry, &format!("manifests/{}", reference.tag), None, MAX_MANIFEST_BYTES)
        .map_err(|error| match cached {
            Some(_) if !error.is_fatal() => {
                error.with_hint(format!("{} uses the cached copy", Setting::Offline))
            }
            _ => error,
        })
}

/// Returns the text with `digest`, from the cache or else from `path`.
fn read_by_digest(
    registry: &Registry<'_>,
    path: &str,
    digest: Digest,
    max_bytes: u64,
    context: SourceContext<'_>,
) -> Result<String> {
    let cached =
        registry.cache.as_ref().and_then(|cache| cache.read_record(&format_content_key(digest)));
    match cached.filter(|text| Sha256::hash_bytes(text.as_bytes()) == digest) {
        Some(text) => Ok(text),
        None if context.options.is_offline => Err(download::offline_error()),
        None => request_text(registry, path, Some(digest), max_bytes),
    }
}

/// Downloads the text at `path`, and caches it by its digest. Fails if that differs from
/// `expected_digest` or, without one, from the digest that the registry declares.
fn request_text(
    registry: &Registry<'_>,
    path: &str,
    expected_digest: Option<Digest>,
    max_bytes: u64,
) -> Result<String> {
    let mut request = registry.create_request("GET", path)?;
    if path.starts_with("manifests/") {
        request.set_header("Accept", format!("{MANIFEST_TYPE}, {OTHER_MANIFEST_TYPES}"));
    }
    let (mut response, _) = registry.send_request(&request, &[])?;
    let expected_digest = expected_digest.or(get_declared_digest(&response));
    let mut text = String::new();
    response.by_ref().take(max_bytes + 1).read_to_string(&mut text).context(|| path)?;
    if text.len() as u64 > max_bytes {
        return Err(Error::new(format!("{path} exceeds the limit of {max_bytes} bytes")));
    }
    response.release_connection();
    let digest = Sha256::hash_bytes(text.as_bytes());
    check_digest(path, digest, expected_digest.unwrap_or(digest))?;
    registry.cache.iter().for_each(|cache| cache.write_record(&format_content_key(digest), &text));
    Ok(text)
}

fn get_declared_digest(response: &Response) -> Option<Digest> {
    reference::parse_digest(response.get_header("docker-content-digest")?)
}

fn check_digest(path: &str, actual_digest: Digest, expected_digest: Digest) -> Result<()> {
    if actual_digest != expected_digest {
        return Err(Error::new(format!(
            "{path} has the digest sha256:{actual_digest}, expected sha256:{expected_digest}"
        )));
    }
    Ok(())
}

/// A bundle file to push.
pub struct BundleUpload<'a> {
    pub file_name: String,
    pub bytes: &'a ByteSource,
    pub digest: Digest,
    pub signature: Option<Vec<u8>>,
}

/// Uploads the blobs of `bundle` that the registry lacks, then tags its manifest. Returns the
/// manifest's digest. Fails if `reference` has a digest or a request fails.
pub fn push_bundle(
    bundle: BundleUpload<'_>,
    reference: &OciReference,
    context: SourceContext<'_>,
) -> Result<Digest> {
    if reference.digest.is_some() {
        return Err(
            Error::new("a push needs a tag, not a digest").with_hint("write oci://HOST/NAME:TAG")
        );
    }
    let registry = Registry::new(reference, "pull,push", context)?;
    let push_bytes = |bytes: Vec<u8>, title: String| {
        let layer = Layer::from_bytes(&bytes, title);
        push_blob(&registry, layer.digest, &ByteSource::from_bytes(bytes), context).map(|()| layer)
    };
    // The small config goes first, so that missing permissions are found before a long upload.
    push_bytes(EMPTY_CONFIG.into(), String::new())?;
    let signature = bundle
        .signature
        .map(|bytes| push_bytes(bytes, format!("{}.sig", bundle.file_name)))
        .transpose()?;
    push_blob(&registry, bundle.digest, bundle.bytes, context)?;

    let layer = Layer { digest: bundle.digest, size: bundle.bytes.size(), title: bundle.file_name };
    let (json, path) =
        (Manifest { bundle: layer, signature }.serialize(), format!("manifests/{}", reference.tag));
    let mut request =
        Request { body: Some(json.as_bytes()), ..registry.create_request("PUT", &path)? };
    request.set_header("Content-Type", MANIFEST_TYPE);
    let response = send_for_success(&registry, &request).context(|| "cannot store the manifest")?;
    let digest = Sha256::hash_bytes(json.as_bytes());
    check_digest(&path, get_declared_digest(&response).unwrap_or(digest), digest).map(|()| digest)
}

fn push_blob(
    registry: &Registry<'_>,
    digest: Digest,
    bytes: &ByteSource,
    context: SourceContext<'_>,
) -> Result<()> {
    // A response to HEAD has no error message, so the POST reports any failure.
    let head_request = registry.create_request("HEAD", &format_blob_path(digest))?;
    let (response, _) = registry.send_request(&head_request, &[401, 403, 404, 405])?;
    if response.is_success() {
        response.release_connection();
        return Ok(());
    }
    let (response, url) =
        registry.send_request(&registry.create_request("POST", "blobs/uploads/")?, &[])?;
    let location = response.get_header("location").ok_or_else(|| {
        Error::new("the server gave no upload location")
            .with_hint("check that it is an OCI registry")
    });
    let mut upload_url = url.join(location?).context(|| "invalid upload location")?;
    upload_url.append_query(&format!("digest=sha256:{digest}"));
    let mut request = registry::create_request("PUT", upload_url)?;
    request.upload = Some(Upload { source: bytes, events: context.events });
    request.set_header("Content-Type", "application/octet-stream");
    if let Some(timeout) = &mut request.idle_timeout {
        timeout.duration = timeout.duration.max(MIN_UPLOAD_IDLE_TIMEOUT);
    }
    send_for_success(registry, &request)
        .map(drop)
        .context(|| format!("cannot upload sha256:{digest}"))
}

fn send_for_success(registry: &Registry<'_>, request: &Request<'_>) -> Result<Response> {
    let (response, _) = registry.send_request(request, &[])?;
    if response.is_success() { Ok(response) } else { Err(response.into_error()) }
}
