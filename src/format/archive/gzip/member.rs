//! The header and the trailer of a gzip member (RFC 1952).

use std::io::{BufRead, Read};

use super::MAGIC;
use crate::base::error::{Error, Result};
use crate::format::archive::byte_source::{for_each_chunk, is_all_zero};
use crate::format::archive::{ByteSourceReader, corrupt_archive_error, update_crc32};

const DEFLATE: u8 = 8;
const HAS_CRC: u8 = 2;
pub const HAS_EXTRA: u8 = 4;
const HAS_NAME: u8 = 8;
const HAS_COMMENT: u8 = 16;
const RESERVED: u8 = 0xe0;

/// An empty final deflate block.
const LAST_BLOCK: [u8; 2] = [3, 0];

/// Returns a header with no timestamp and an unknown operating system.
pub fn encode_header(flags: u8) -> [u8; 10] {
    [MAGIC[0], MAGIC[1], DEFLATE, flags, 0, 0, 0, 0, 0, 255]
}

/// Returns the final block and the trailer of a member whose blocks end on a byte boundary.
pub fn encode_trailer(crc: u32, length: u64) -> Vec<u8> {
    [&LAST_BLOCK[..], &crc.to_le_bytes(), &(length as u32).to_le_bytes()].concat()
}

pub fn truncated_error() -> Error {
    corrupt_archive_error("it is truncated")
}

pub fn read_first_header(input: &mut ByteSourceReader) -> Result<()> {
    match input.fill_buf()? {
        [] => Err(Error::new("not a bundle: the file is empty")),
        bytes if !bytes.starts_with(&MAGIC) => {
            Err(Error::new("not a bundle: the file does not start with the gzip magic number"))
        }
        _ => read_header(input),
    }
}

/// Reads the header of the next member. Returns false at the end, where zero padding is allowed.
pub fn read_next_header(input: &mut ByteSourceReader) -> Result<bool> {
    if input.fill_buf()?.first() == MAGIC.first() {
        return read_header(input).map(|()| true);
    }
    for_each_chunk(input, &mut |bytes| match is_all_zero(bytes) {
        true => Ok(()),
        false => Err(corrupt_archive_error("other bytes follow the gzip data")),
    })?;
    Ok(false)
}

pub fn read_trailer(input: &mut ByteSourceReader, crc: u32, length: u64) -> Result<()> {
    let mut fields = FieldReader { input, crc: 0 };
    if u32::from_le_bytes(fields.read_array()?) != crc {
        return Err(corrupt_archive_error("its CRC-32 checksum is wrong"));
    }
    if u32::from_le_bytes(fields.read_array()?) != length as u32 {
        return Err(corrupt_archive_error("its gzip length is wrong"));
    }
    Ok(())
}

fn read_header(input: &mut ByteSourceReader) -> Result<()> {
    let mut fields = FieldReader { input, crc: 0 };
    let [first, second, method, flags, ..] = fields.read_array::<10>()?;
    if [first, second] != MAGIC || method != DEFLATE || flags & RESERVED != 0 {
        return Err(corrupt_archive_error("a gzip header is not valid"));
    }
    if flags & HAS_EXTRA != 0 {
        let length = u16::from_le_bytes(fields.read_array()?);
        fields.read_field(&mut vec![0; length.into()])?;
    }
    for flag in [HAS_NAME, HAS_COMMENT] {
        if flags & flag != 0 {
            fields.skip_string()?;
        }
    }
    if flags & HAS_CRC != 0 && fields.crc as u16 != u16::from_le_bytes(fields.read_array()?) {
        return Err(corrupt_archive_error("the checksum of a gzip header is wrong"));
    }
    Ok(())
}

/// Reads header fields and accumulates their checksum.
struct FieldReader<'a> {
    input: &'a mut ByteSourceReader,
    crc: u32,
}

impl FieldReader<'_> {
    fn read_field(&mut self, field: &mut [u8]) -> Result<()> {
        if self.input.position() + field.len() as u64 > self.input.source().size() {
            return Err(truncated_error());
        }
        self.input.read_exact(field)?;
        self.crc = update_crc32(self.crc, field);
        Ok(())
    }

    fn read_array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut field = [0; N];
        self.read_field(&mut field).map(|()| field)
    }

    /// Skips a NUL-terminated string of any length.
    fn skip_string(&mut self) -> Result<()> {
        let mut segment = Vec::new();
        while segment.last() != Some(&0) {
            segment.clear();
            if self.input.by_ref().take(4096).read_until(0, &mut segment)? == 0 {
                return Err(truncated_error());
            }
            self.crc = update_crc32(self.crc, &segment);
        }
        Ok(())
    }
}
