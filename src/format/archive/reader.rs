//! Reads an archive. Only regular files and directories with safe names are accepted.

use std::io::{self, BufRead, Read};
use std::sync::Mutex;

use super::byte_source::{for_each_chunk, is_all_zero};
use super::gzip::{Inflater, SeekPoint};
use super::header::{self, BLOCK_BYTES, Header};
use super::{ArchivePath, ByteSource, Entry, Listing, UnpackLimits, corrupt_archive_error, pax};
use crate::base::error::{Error, Result};

/// The size limit of a pax header or a GNU long name.
const MAX_EXTENSION_BYTES: u64 = 1 << 20;

/// Receives each entry once, after its ancestors, with a reader of its content that it may ignore.
/// The content is trustworthy only if the whole read succeeds.
pub type EntryVisitor<'a> = &'a mut dyn FnMut(&Entry, &mut dyn BufRead) -> Result<()>;

/// An archive that has been validated to its last byte.
pub struct Archive {
    listing: Listing,
    source: ByteSource,
    limits: UnpackLimits,
    seek_points: Vec<SeekPoint>,
    /// The decoder state after the last call of `read_contents`.
    cursor: Mutex<Option<Inflater>>,
}

/// Validates all of `source` in one pass, in memory that does not depend on the file sizes.
pub fn read_archive(
    source: &ByteSource,
    limits: UnpackLimits,
    visit: EntryVisitor<'_>,
) -> Result<Archive> {
    let mut tar = Inflater::open(source, limits)?;
    let mut listing = Listing::new(limits);
    while let Some(entry) = read_next_entry(&mut tar)? {
        let end = entry.offset.saturating_add(entry.size);
        for added_entry in listing.add_entry(entry)? {
            let mut contents = tar.by_ref().take(added_entry.size);
            visit(&added_entry, &mut contents)?;
        }
        skip_to(&mut tar, end.saturating_add(header::get_padding_length(end) as u64))?;
    }
    for_each_chunk(&mut tar, &mut |bytes| match is_all_zero(bytes) {
        true => Ok(()),
        false => Err(corrupt_archive_error("non-zero bytes follow the tar end block")),
    })?;
    let (source, seek_points) = (source.clone(), tar.into_seek_points());
    Ok(Archive { listing, source, limits, seek_points, cursor: Mutex::new(None) })
}

impl Archive {
    pub fn listing(&self) -> &Listing {
        &self.listing
    }

    /// Passes a reader of the content of `entry` to `consume`.
    ///
    /// An indexed archive is inflated from the nearest chunk. Any other continues from the previous
    /// call if `entry` comes later, and otherwise restarts from the beginning.
    pub fn read_contents(
        &self,
        entry: &Entry,
        consume: &mut dyn FnMut(&mut dyn BufRead) -> Result<()>,
    ) -> Result<()> {
        let cursor = || crate::lock(&self.cursor);
        let preceding_count =
            self.seek_points.partition_point(|seek_point| seek_point.position <= entry.offset);
        let seek_point = self.seek_points[preceding_count - 1];
        let is_closer =
            |tar: &Inflater| (seek_point.position..=entry.offset).contains(&tar.position());
        let reusable_cursor = cursor().take().filter(is_closer);
        let mut tar = reusable_cursor
            .unwrap_or_else(|| Inflater::resume(&self.source, seek_point, self.limits));
        skip_to(&mut tar, entry.offset)?;
        consume(&mut tar.by_ref().take(entry.size))?;
        *cursor() = Some(tar);
        Ok(())
    }
}

/// Reads headers up to the next file or directory. Returns `None` at the end block.
fn read_next_entry(tar: &mut Inflater) -> Result<Option<Entry>> {
    let mut extension = Extension::default();
    loop {
        let mut header = Header([0; BLOCK_BYTES]);
        read_exactly(tar, &mut header.0)?;
        if is_all_zero(&header.0) {
            return match extension.name {
                Some(_) => Err(corrupt_archive_error("a long name has no entry")),
                None => Ok(None),
            };
        }
        let start = tar.position() - BLOCK_BYTES as u64;
        let header_error =
            |detail| corrupt_archive_error(format!("the tar header at byte {start} has {detail}"));
        if !header.is_checksum_valid() {
            return Err(header_error("an incorrect checksum"));
        }
        let (size, mode) =
            header.size().zip(header.mode()).ok_or_else(|| header_error("an invalid number"))?;
        match header.type_flag() {
            header::PAX => extension.add_records(&read_extension(tar, size)?)?,
            b'L' => extension.set_name(header::trim_trailing_nuls(&read_extension(tar, size)?))?,
            // Global records are ignored. A long link target precedes a link, which is rejected.
            b'g' | b'K' => drop(read_extension(tar, size)?),
            _ => match std::mem::take(&mut extension).build_entry(&header, size, mode)? {
                Some(entry) => return Ok(Some(Entry { offset: tar.position(), ..entry })),
                None => continue,
            },
        }
    }
}

/// The pax and GNU attributes that apply to the next entry.
#[derive(Default)]
struct Extension {
    name: Option<Vec<u8>>,
    size: Option<u64>,
    sparse: bool,
}

impl Extension {
    fn add_records(&mut self, mut records: &[u8]) -> Result<()> {
        let malformed = || corrupt_archive_error("a pax header is malformed");
        while !records.is_empty() {
            match pax::take_record(&mut records).ok_or_else(malformed)? {
                (b"path", name) => self.set_name(name)?,
                (b"size", digits) => {
                    let size = pax::parse_decimal(digits)
                        .filter(|size| self.size.is_none_or(|s| s == *size));
                    self.size = Some(size.ok_or_else(malformed)?);
                }
                (key, _) => self.sparse |= key.starts_with(b"GNU.sparse."),
            }
        }
        Ok(())
    }

    /// Fails on a second, different name, because tar programs disagree on which one applies.
    fn set_name(&mut self, name: &[u8]) -> Result<()> {
        match self.name.replace(name.to_vec()) {
            Some(first_name) if first_name != name => {
                let names = [ArchivePath::from_bytes(&first_name)?, ArchivePath::from_bytes(name)?];
                Err(corrupt_archive_error(format!(
                    "one entry has two names, {}",
                    crate::base::text::format_quoted_list(names)
                )))
            }
            _ => Ok(()),
        }
    }

    /// Returns the entry that `header` describes, or `None` for the root directory.
    fn build_entry(self, header: &Header, size: u64, mode: u64) -> Result<Option<Entry>> {
        let is_directory = header.type_flag() == header::DIRECTORY;
        let raw_name = self.name.unwrap_or_else(|| header.name());
        if is_directory && matches!(&raw_name[..], b"." | b"./") {
            return Ok(None);
        }
        let mut name = &raw_name[..];
        if is_directory && name != b"/" {
            name = name.trim_suffix(b"/");
        }
        let path = ArchivePath::from_bytes(name.trim_prefix(b"./"))?;
        // A directory has no content, regardless of its size field.
        let entry = if is_directory {
            Entry::new_directory(path)
        } else {
            Entry::new_file(path, size, mode & 0o111 != 0)
        };
        if let Some(type_name) =
            describe_unsupported_type(if self.sparse { b'S' } else { header.type_flag() })
        {
            let error = Error::new(format!("the entry {} is {type_name}", entry.quote_path()));
            return Err(error.with_hint("a bundle contains only regular files and directories"));
        }
        if self.size.is_some_and(|pax_size| pax_size != size) {
            return Err(corrupt_archive_error(format!(
                "the pax size of {} differs from the size in its header",
                entry.quote_path()
            )));
        }
        Ok(Some(entry))
    }
}

/// Returns a description of `type_flag`, or `None` for a regular file or a directory.
fn describe_unsupported_type(type_flag: u8) -> Option<&'static str> {
    match type_flag {
        header::FILE | 0 | header::DIRECTORY => None,
        b'1' => Some("a hard link"),
        b'2' => Some("a symbolic link"),
        b'3' | b'4' => Some("a device"),
        b'6' => Some("a pipe"),
        b'S' => Some("a sparse file"),
        _ => Some("of an unknown type"),
    }
}

fn read_extension(tar: &mut Inflater, size: u64) -> Result<Vec<u8>> {
    if size > MAX_EXTENSION_BYTES {
        let limit = format!("{} MiB ({MAX_EXTENSION_BYTES} bytes)", MAX_EXTENSION_BYTES >> 20);
        return Err(Error::new(format!("a pax header or long name is larger than {limit}")));
    }
    let mut bytes = vec![0; size as usize + header::get_padding_length(size)];
    read_exactly(tar, &mut bytes)?;
    bytes.truncate(size as usize);
    Ok(bytes)
}

fn read_exactly(tar: &mut Inflater, bytes: &mut [u8]) -> Result<()> {
    tar.read_exact(bytes).map_err(|error| match error.kind() {
        io::ErrorKind::UnexpectedEof => truncated_tar_error(),
        _ => error.into(),
    })
}

fn skip_to(tar: &mut Inflater, position: u64) -> Result<()> {
    let remaining_bytes = position - tar.position();
    for_each_chunk(&mut tar.by_ref().take(remaining_bytes), &mut |_| Ok(()))?;
    if tar.position() == position { Ok(()) } else { Err(truncated_tar_error()) }
}

fn truncated_tar_error() -> Error {
    corrupt_archive_error("it is truncated before the tar end block")
}
