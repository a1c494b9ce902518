//! Reads a bundle's archive, either for its metadata or to unpack it.

use std::collections::{HashMap, HashSet};
use std::io::{BufRead, Cursor, Read};
use std::path::Path;
use std::sync::Arc;

use super::manifest::{FILE_NAME, MAX_BYTES, Manifest};
use crate::base::error::{Error, Result};
use crate::format::archive::{
    self, Archive, ArchivePath, ByteSource, Entry, Listing, UnpackLimits,
};
use crate::platform::fs::{self, ArchiveTree};

/// How much of an executable the preflight check reads.
const PROGRAM_HEADER_BYTES: u64 = 4096;
/// Beyond this many files, only enough of an executable is kept for a typical `#!` line.
const MAX_FULL_HEADERS: usize = 512;
const SHORT_HEADER_BYTES: u64 = 128;

/// Validates the whole archive, and keeps the documents and executable headers in memory.
pub fn read_metadata(
    bundle: &ByteSource,
    limits: UnpackLimits,
) -> Result<(Manifest, Arc<dyn ArchiveTree>)> {
    let mut collector = MetadataCollector::default();
    let mut archive = collector.scan_archive(bundle, limits)?;
    if collector.has_missed_documents(archive.listing()) {
        // heddle.json came after a document. One more pass is cheaper than one per document.
        drop(archive);
        archive = collector.scan_archive(bundle, limits)?;
    }
    let manifest = collector.manifest.ok_or_else(missing_manifest_error)?;
    Ok((manifest, Arc::new(ScannedBundle { archive, prefixes: collector.prefixes })))
}

/// Validates the whole archive while unpacking it into the empty private directory `root`.
/// `on_progress` receives the size of each write, and aborts by failing.
pub fn unpack_bundle(
    bundle: &ByteSource,
    limits: UnpackLimits,
    root: &Path,
    on_progress: &dyn Fn(u64) -> Result<()>,
) -> Result<(Manifest, Archive)> {
    let mut manifest = None;
    let archive = archive::read_archive(bundle, limits, &mut |entry, contents| {
        if !is_manifest(entry) {
            return archive::unpack_entry(root, entry, contents, on_progress);
        }
        let bytes = read_manifest_bytes(entry, contents)?;
        manifest = Some(Manifest::parse(&bytes)?);
        archive::unpack_entry(root, entry, &mut bytes.as_slice(), on_progress)
    })?;
    Ok((manifest.ok_or_else(missing_manifest_error)?, archive))
}

/// Returns the manifest if it is the first entry of `bundle`. Reads and validates nothing else.
pub fn read_leading_manifest(bundle: &ByteSource) -> Option<Manifest> {
    let mut manifest = None;
    let _ = archive::read_archive(bundle, UnpackLimits::MAXIMUM, &mut |entry, contents| {
        if is_manifest(entry) {
            manifest = Some(Manifest::parse(&read_manifest_bytes(entry, contents)?)?);
        }
        Err(Error::new("stopped after the first entry"))
    });
    manifest
}

fn is_manifest(entry: &Entry) -> bool {
    !entry.is_directory && entry.path.as_str() == FILE_NAME
}

fn read_manifest_bytes(entry: &Entry, contents: &mut dyn BufRead) -> Result<Vec<u8>> {
    if entry.size > MAX_BYTES {
        return Err(Error::new(format!("{FILE_NAME} exceeds {}", fs::format_size(MAX_BYTES))));
    }
    read_prefix(entry, contents, entry.size)
}

fn missing_manifest_error() -> Error {
    Error::new(format!("the archive has no {FILE_NAME} at its root"))
        .with_hint("create bundles with `heddle bundle`; with tar, pack from inside the directory")
}

fn read_prefix(entry: &Entry, contents: &mut dyn BufRead, max_length: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(entry.size.min(max_length) as usize);
    contents.take(max_length).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Collects the manifest, the documents that it names and the header of each executable.
#[derive(Default)]
struct MetadataCollector {
    manifest: Option<Manifest>,
    document_paths: HashSet<String>,
    /// The total size of the documents in `prefixes`.
    document_bytes: u64,
    prefixes: HashMap<ArchivePath, Vec<u8>>,
}

impl MetadataCollector {
    fn scan_archive(&mut self, bundle: &ByteSource, limits: UnpackLimits) -> Result<Archive> {
        (self.prefixes, self.document_bytes) = Default::default();
        archive::read_archive(bundle, limits, &mut |entry, contents| {
            self.visit_entry(entry, contents)
        })
    }

    fn visit_entry(&mut self, entry: &Entry, contents: &mut dyn BufRead) -> Result<()> {
        if is_manifest(entry) && self.manifest.is_none() {
            let manifest = Manifest::parse(&read_manifest_bytes(entry, contents)?)?;
            self.document_paths = manifest.list_document_paths().map(String::from).collect();
            self.manifest = Some(manifest);
            return Ok(());
        }
        // The spec and the plugin manifests may each reach the limit. More is rejected later.
        let is_within_limit =
            entry.size <= MAX_BYTES && self.document_bytes + entry.size <= 2 * MAX_BYTES;
        let prefix_length = if is_within_limit && self.document_paths.contains(entry.path.as_str())
        {
            self.document_bytes += entry.size;
            entry.size
        } else if entry.executable {
            if self.prefixes.len() < MAX_FULL_HEADERS {
                PROGRAM_HEADER_BYTES
            } else {
                SHORT_HEADER_BYTES
            }
        } else {
            return Ok(());
        };
        self.prefixes.insert(entry.path.clone(), read_prefix(entry, contents, prefix_length)?);
        Ok(())
    }

    fn has_missed_documents(&self, listing: &Listing) -> bool {
        let mut files = self.document_paths.iter().filter_map(|name| listing.get(name));
        files.any(|file| {
            let prefix_length = self.prefixes.get(&file.path).map_or(0, Vec::len);
            (prefix_length as u64) < file.size && file.size <= MAX_BYTES
        })
    }
}

struct ScannedBundle {
    archive: Archive,
    prefixes: HashMap<ArchivePath, Vec<u8>>,
}

impl ArchiveTree for ScannedBundle {
    fn listing(&self) -> &Listing {
        self.archive.listing()
    }

    fn stream_file(
        &self,
        file: &Entry,
        consume: &mut dyn FnMut(&mut dyn Read) -> Result<()>,
    ) -> Result<()> {
        self.archive.read_contents(file, &mut |contents| consume(contents))
    }

    fn open_file(&self, file: &Entry, max_length: u64) -> Result<Box<dyn Read>> {
        let mut bytes = self.prefixes.get(&file.path).cloned().unwrap_or_default();
        // A short header suffices: reading thousands again could take one pass over the archive each.
        let is_header = file.executable && max_length <= PROGRAM_HEADER_BYTES;
        if !is_header && (bytes.len() as u64) < file.size.min(max_length) {
            self.archive.read_contents(file, &mut |contents| {
                bytes = read_prefix(file, contents, max_length)?;
                Ok(())
            })?;
        }
        Ok(Box::new(Cursor::new(bytes)))
    }
}
