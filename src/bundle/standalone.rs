//! A standalone executable: heddle, a bundle, then the bundle's length and a magic number.

use std::io::{self, Write};

use crate::base::error::{Context, Error, Result};
use crate::format::archive::ByteSource;
use crate::sys::file;

const MAGIC: [u8; 8] = *b"HEDDLE01";
const TRAILER_BYTES: u64 = 16;

/// Returns the running executable, if it is a standalone.
pub fn open_current_executable() -> Option<ByteSource> {
    let executable = ByteSource::from_file(file::open_current_executable().ok()?).ok()?;
    read_payload_length(&executable).ok()?.map(|_| executable)
}

/// Returns the length in the trailer of `file`, or `None` if it has no trailer.
pub fn read_payload_length(file: &ByteSource) -> Result<Option<u64>> {
    let Some(start) = file.size().checked_sub(TRAILER_BYTES) else { return Ok(None) };
    let mut trailer = [[0; 8]; 2];
    file.read_at(start, trailer.as_flattened_mut())?;
    Ok((trailer[1] == MAGIC).then(|| u64::from_le_bytes(trailer[0])))
}

/// Returns the bundle in `file`, or `None` if `file` is not a standalone.
pub fn find_payload(file: &ByteSource) -> Result<Option<ByteSource>> {
    let Some(length) = read_payload_length(file)? else { return Ok(None) };
    let start = (file.size() - TRAILER_BYTES).checked_sub(length);
    let bundle = start.and_then(|start| file.get_slice(start, length));
    bundle.map(Some).ok_or_else(|| {
        Error::new("the standalone is corrupt: its trailer gives a length that exceeds the file")
            .with_hint("get a fresh copy, or pack it again")
    })
}

/// Writes the running executable, which precedes the bundle.
pub fn write_executable(output: &mut dyn Write) -> Result<()> {
    let mut executable =
        file::open_current_executable().context(|| "cannot read heddle's own executable")?;
    Ok(io::copy(&mut executable, output).map(drop)?)
}

/// Writes the trailer that follows a bundle of `length` bytes.
pub fn write_trailer(output: &mut dyn Write, length: u64) -> Result<()> {
    Ok(output.write_all([length.to_le_bytes(), MAGIC].as_flattened())?)
}
