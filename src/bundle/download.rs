//! Downloads a bundle, through the cache if there is one.
//!
//! A cache entry holds the last complete body and, after an interrupted transfer, a partial one.
//! Its `info.json` has the validators (`ETag` or `Last-Modified`) of both.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;
use std::thread;

use serde_json::{Value, json};

use super::cache::{self, Cache, LockedEntry};
use super::source::SourceContext;
use crate::base::error::{Error, Result};
use crate::base::progress::ProgressReporter;
use crate::base::setting::Setting;
use crate::format::archive::{self, ByteSource, Digest, HashingWriter, Sha256};
use crate::platform::fs::spool_reader;
use crate::platform::http::{self, Response, Url};

const BODY_FILE: &str = "body";
const PARTIAL_FILE: &str = "partial";
const BUFFER_BYTES: usize = 1 << 20;

/// Sends a GET with these additional headers, following redirects. Returns the response and a
/// name of the final resource, since validators apply only to the resource that they came from.
pub type SendRequest<'a> = &'a dyn Fn(&[(&str, String)]) -> Result<(Response, String)>;

pub struct DownloadRequest<'a> {
    /// Identifies the download in the cache. It is stored only as a hash.
    pub key: &'a str,
    /// The name in listings of the cache.
    pub name: &'a str,
    /// The SHA-256 that the body must have, if the download is content-addressed.
    pub expected_digest: Option<Digest>,
    pub send: SendRequest<'a>,
}

/// The bytes of a download, and their SHA-256 if it is known.
pub type Download = (ByteSource, Option<Digest>);

/// Returns the body of `url`. See [`fetch`].
pub fn download_url(url: &Url, context: SourceContext<'_>) -> Result<Download> {
    let send = |headers: &[(&str, String)]| {
        let (response, final_url) = http::send_download_request(url, headers, context.cancel)?;
        Ok((response, final_url.to_string()))
    };
    let (key, name) = (url.format_absolute(), url.to_string());
    fetch(&DownloadRequest { key: &key, name: &name, expected_digest: None, send: &send }, context)
}

/// Removes the cached body of `url`, so that the next run downloads it again.
pub fn discard_download(url: &Url, cache: &Cache, context: SourceContext<'_>) {
    let path = cache.get_download_path(&url.format_absolute());
    let _ = LockedEntry::lock_for_writing(&path, context.cancel).and_then(LockedEntry::remove);
}

/// Returns the body of `request`. A cached body costs one conditional request, or none if its
/// digest is the expected one or the context is offline. Fails as soon as the body exceeds the
/// size limit.
pub fn fetch(request: &DownloadRequest<'_>, context: SourceContext<'_>) -> Result<Download> {
    let cache = context.open_cache();
    let path = cache.as_ref().map(|cache| cache.get_download_path(request.key));
    let is_writable = cache.as_ref().is_some_and(|cache| cache.is_writable);
    let lock = path
        .as_ref()
        .filter(|_| is_writable)
        .map(|path| LockedEntry::lock_for_writing(path, context.cancel));
    context.cancel.check()?;
    let entry = lock.and_then(Result::ok);
    entry.iter().for_each(LockedEntry::mark_used);

    let mut info =
        path.as_deref().map(cache::read_info).filter(Value::is_object).unwrap_or(json!({}));
    let cached = path.as_deref().and_then(|path| open_cached_body(path, &info));
    let pinned_digest = request.expected_digest.or(context.options.trust.expected_digest);
    match cached {
        Some(cached) if context.options.is_offline || cached.1 == pinned_digest => {
            return Ok(cached);
        }
        None if context.options.is_offline => {
            entry.filter(|_| !info["partial"].is_object()).map(LockedEntry::remove);
            return Err(offline_error());
        }
        None => info["body"] = Value::Null,
        Some(_) => {}
    }
    let transfer = Transfer { request, context, cached };
    let Some((cache, entry)) = cache.zip(entry) else { return transfer.spool_body(&info["body"]) };
    match transfer.store_body(&entry, &mut info) {
        Ok(Some(download)) => {
            cache.evict_items();
            Ok(download)
        }
        Ok(None) => {
            let _ = entry.remove();
            transfer.spool_body(&info["body"])
        }
        Err(error) => {
            if !info["partial"].is_object() {
                let _ = fs::remove_file(entry.path.join(PARTIAL_FILE));
                transfer.cached.is_none().then(|| entry.remove());
            }
            Err(error)
        }
    }
}

/// Returns the error for something that an offline run needs and the cache lacks.
pub fn offline_error() -> Error {
    Error::new(format!("it is not in the cache, and {} is set", Setting::Offline))
        .with_hint("run it once with network access")
}

/// Returns the complete body in the entry `path`, unless it was modified after it was stored.
fn open_cached_body(path: &Path, info: &Value) -> Option<Download> {
    let file = File::open(path.join(BODY_FILE)).ok()?;
    let digest = Digest::parse(info["sha256"].as_str()?);
    (info["stamp"] == cache::get_file_stamp(&file)?)
        .then_some((ByteSource::from_file(file).ok()?, digest))
}

struct Transfer<'a> {
    request: &'a DownloadRequest<'a>,
    context: SourceContext<'a>,
    cached: Option<Download>,
}

/// A response with a body, which starts at `offset` in the resource.
struct BodyResponse {
    response: Response,
    offset: u64,
    /// The validators of the resource.
    version: Value,
}

impl Transfer<'_> {
    /// Downloads the body to memory or a temporary file.
    fn spool_body(&self, cached_version: &Value) -> Result<Download> {
        let Some(BodyResponse { mut response, .. }) = self.send(cached_version, 0)? else {
            return self.get_cached_body();
        };
        let progress = ProgressReporter::new("Downloading", response.length, self.context.events);
        let max_bytes = self.context.get_max_bytes();
        let bytes = spool_reader(&mut response, max_bytes, &|count| progress.add_bytes(count))?;
        if self.request.expected_digest.is_none() {
            return Ok((bytes, None));
        }
        let (bytes, digest) = bytes.hash_and_pin()?;
        self.check_digest(digest).map(|()| (bytes, Some(digest)))
    }

    /// Downloads the body into `entry`, resuming for as long as each attempt gets further. Returns
    /// `None` if the entry cannot be written. On failure, `info` has a `partial` member if the
    /// partial body can be resumed.
    fn store_body(&self, entry: &LockedEntry, info: &mut Value) -> Result<Option<Download>> {
        let partial_path = entry.path.join(PARTIAL_FILE);
        let (mut hash, mut max_length) = (Sha256::default(), 0);
        if info["partial"].is_object() {
            let mut output = HashingWriter { output: &mut io::sink(), hash };
            let result =
                File::open(&partial_path).and_then(|mut file| io::copy(&mut file, &mut output));
            hash = result.map_or_default(|_| output.hash);
        }
        let (file, version) = loop {
            let version = &info[if hash.byte_count() > 0 { "partial" } else { "body" }];
            let Some(mut body) = self.send(version, hash.byte_count())? else {
                return self.get_cached_body().map(Some);
            };
            if body.offset == 0 {
                hash = Sha256::default();
            }
            let is_resumable = self.request.expected_digest.is_some()
                || get_range_validator(&body.version).is_some();
            info["partial"] = if is_resumable { body.version.clone() } else { Value::Null };
            (info["kind"], info["name"]) = ("download".into(), self.request.name.into());
            let file = File::options().read(true).append(true).create(true).open(&partial_path);
            let Ok(file) = file.and_then(|file| file.set_len(body.offset).map(|()| file)) else {
                return Ok(None);
            };
            if entry.write_info(info).is_err() {
                return Ok(None);
            }
            match self.copy_body(&mut body, &file, &mut hash) {
                Ok(true) => break (file, body.version),
                Ok(false) => return Ok(None),
                Err(error) => {
                    self.check_size(hash.byte_count())
                        .inspect_err(|_| info["partial"] = Value::Null)?;
                    if error.is_fatal() || !is_resumable || hash.byte_count() <= max_length {
                        return Err(error);
                    }
                    max_length = hash.byte_count();
                }
            }
        };
        info["partial"] = Value::Null;
        let digest = hash.finish();
        self.check_digest(digest)?;
        if fs::rename(&partial_path, entry.path.join(BODY_FILE)).is_ok() {
            (info["body"], info["sha256"]) = (version, digest.to_string().into());
            info["stamp"] = cache::get_file_stamp(&file).into();
            let _ = entry.write_info(info);
        }
        Ok(Some((ByteSource::from_file(file)?, Some(digest))))
    }

    /// Appends the body to `file` and to `hash`. Returns false if a write fails. Each full buffer
    /// is hashed on another thread while the next one is received.
    fn copy_body(
        &self,
        body: &mut BodyResponse,
        mut file: &File,
        hash: &mut Sha256,
    ) -> Result<bool> {
        let total_bytes = body.response.length.map(|length| length.saturating_add(body.offset));
        let progress = ProgressReporter::new("Downloading", total_bytes, self.context.events);
        progress.add_bytes(body.offset);
        let mut file_size = body.offset;
        // Returns `None` once `buffer` is full, and otherwise the result of the whole copy.
        let mut fill_buffer = |buffer: &mut [u8], length: &mut usize| {
            while *length < buffer.len() {
                let byte_count = body.response.read(&mut buffer[*length..])?;
                if byte_count == 0 || file.write_all(&buffer[*length..][..byte_count]).is_err() {
                    return Ok(Some(byte_count == 0));
                }
                *length += byte_count;
                file_size += byte_count as u64;
                self.check_size(file_size)?;
                progress.add_bytes(byte_count as u64);
            }
            Ok::<_, Error>(None)
        };
        let (mut buffer, mut full_buffer) = (Vec::new(), Vec::new());
        loop {
            let mut length = 0;
            buffer.resize(BUFFER_BYTES, 0);
            let result = thread::scope(|scope| {
                if !full_buffer.is_empty() {
                    thread::Builder::new().spawn_scoped(scope, || hash.update(&full_buffer))?;
                }
                Ok::<_, Error>(fill_buffer(&mut buffer, &mut length))
            })?;
            if let Some(result) = result.transpose() {
                hash.update(&buffer[..length]);
                return result;
            }
            std::mem::swap(&mut buffer, &mut full_buffer);
        }
    }

    /// Requests the rest of `version` from `offset` or, if `offset` is 0, anything other than
    /// `version`. Returns `None` if the resource is unchanged.
    fn send(&self, version: &Value, offset: u64) -> Result<Option<BodyResponse>> {
        let get_field = |name: &str| version[name].as_str().map(String::from);
        let mut headers = Vec::new();
        if offset > 0 {
            headers.push(("Range", format!("bytes={offset}-")));
            headers.extend(
                get_range_validator(version).map(|validator| ("If-Range", validator.into())),
            );
        } else if let Some(etag) = get_field("etag") {
            headers.push(("If-None-Match", etag));
        } else {
            headers.extend(get_field("last_modified").map(|date| ("If-Modified-Since", date)));
        }
        let (response, resource) =
            (self.request.send)(&headers).map_err(|error| match self.cached {
                Some(_) => error.with_hint(format!("{} uses the cached copy", Setting::Offline)),
                None => error,
            })?;
        let new_version = get_version(&response, &resource);
        // A server may answer a condition for another version, such as an older file.
        let is_same_version = ["resource", "etag", "last_modified"].iter().all(|name| {
            new_version[name].is_null()
                || version[name].is_null()
                || new_version[name] == version[name]
        });
        let content_range = response.get_header("content-range").unwrap_or_default();
        let offset = match response.status() {
            206 if offset > 0
                && is_same_version
                && content_range.starts_with(&format!("bytes {offset}-")) =>
            {
                offset
            }
            304 if offset == 0 && !headers.is_empty() && is_same_version => {
                response.release_connection();
                return Ok(None);
            }
            206 | 304 | 416 if !headers.is_empty() => {
                drop(response);
                return self.send(&Value::Null, 0);
            }
            200..=205 => 0,
            status => return Err(Error::new(format!("the server returned status {status}"))),
        };
        self.check_size(offset.saturating_add(response.length.unwrap_or(0)))?;
        let version = if offset > 0 { version.clone() } else { new_version };
        Ok(Some(BodyResponse { response, offset, version }))
    }

    fn get_cached_body(&self) -> Result<Download> {
        self.cached.clone().ok_or_else(|| Error::new("the server returned status 304"))
    }

    fn check_size(&self, size: u64) -> Result<()> {
        archive::check_archive_size(size, self.context.get_max_bytes())
    }

    fn check_digest(&self, actual_digest: Digest) -> Result<()> {
        match self.request.expected_digest.filter(|digest| *digest != actual_digest) {
            Some(expected_digest) => Err(Error::new(format!(
                "the download has the digest sha256:{actual_digest}, expected sha256:{expected_digest}"
            ))),
            None => Ok(()),
        }
    }
}

/// Returns the validators in `response`. A modification time counts only if it is earlier than the
/// response, since the resource could change again within the same second (RFC 9110, 8.8.2.2).
fn get_version(response: &Response, resource: &str) -> Value {
    let last_modified = response.get_header("last-modified");
    let last_modified = last_modified.filter(|date| response.get_header("date") != Some(date));
    json!({"resource": resource, "etag": response.get_header("etag"), "last_modified": last_modified})
}

/// Returns the value for `If-Range`, which does not accept a weak `ETag`.
fn get_range_validator(version: &Value) -> Option<&str> {
    match version["etag"].as_str() {
        Some(etag) => Some(etag).filter(|etag| !etag.starts_with("W/")),
        None => version["last_modified"].as_str(),
    }
}
