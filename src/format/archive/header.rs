//! The 512-byte header of a tar entry.

use std::ops::Range;

pub const BLOCK_BYTES: usize = 512;

pub const FILE: u8 = b'0';
pub const DIRECTORY: u8 = b'5';
pub const PAX: u8 = b'x';

const NAME: Range<usize> = 0..100;
const MODE: Range<usize> = 100..108;
const UID: Range<usize> = 108..116;
const GID: Range<usize> = 116..124;
const SIZE: Range<usize> = 124..136;
const MTIME: Range<usize> = 136..148;
const CHECKSUM: Range<usize> = 148..156;
const TYPE_FLAG: usize = 156;
const MAGIC: Range<usize> = 257..263;
const VERSION: Range<usize> = 263..265;
const MAJOR: Range<usize> = 329..337;
const MINOR: Range<usize> = 337..345;
const PREFIX: Range<usize> = 345..500;

const USTAR: &[u8] = b"ustar\0";
/// Marks a numeric field as base-256, for values that are too large for octal.
const BASE256_FLAG: u8 = 0x80;

pub struct Header(pub [u8; BLOCK_BYTES]);

impl Header {
    /// Returns a ustar header, or `None` if `name` does not fit its name and prefix fields.
    pub fn new(name: &str, type_flag: u8, mode: u32, size: u64) -> Option<Self> {
        let (prefix, name) = split_name(name)?;
        Some(Self::with_parts(prefix, name, type_flag, mode, size))
    }

    /// Returns a header with `name` truncated, for an entry that has a pax `path` record.
    pub fn with_truncated_name(name: &str, type_flag: u8, mode: u32, size: u64) -> Self {
        let name = crate::base::text::truncate(name, NAME.len()).trim_end_matches('/');
        Self::with_parts("", name, type_flag, mode, size)
    }

    fn with_parts(prefix: &str, name: &str, type_flag: u8, mode: u32, size: u64) -> Self {
        let mut block = [0; BLOCK_BYTES];
        block[NAME][..name.len()].copy_from_slice(name.as_bytes());
        block[PREFIX][..prefix.len()].copy_from_slice(prefix.as_bytes());
        block[TYPE_FLAG] = type_flag;
        block[MAGIC].copy_from_slice(USTAR);
        block[VERSION].copy_from_slice(b"00");
        write_number(&mut block[MODE], mode.into());
        write_number(&mut block[SIZE], size);
        for field in [UID, GID, MTIME, MAJOR, MINOR] {
            write_number(&mut block[field], 0);
        }
        block[CHECKSUM].fill(b' ');
        let sum = sum_bytes(&block);
        write_number(&mut block[CHECKSUM][..7], sum.into());
        Self(block)
    }

    pub fn is_checksum_valid(&self) -> bool {
        let mut block = self.0;
        block[CHECKSUM].fill(b' ');
        // Some old tar programs sum the bytes as signed values.
        let matches_field = |sum: u32| read_number(&self.0[CHECKSUM]) == Some(sum.into());
        matches_field(sum_bytes(&block))
            || matches_field(block.iter().map(|byte| *byte as i8 as i32).sum::<i32>() as u32)
    }

    pub fn type_flag(&self) -> u8 {
        self.0[TYPE_FLAG]
    }

    pub fn mode(&self) -> Option<u64> {
        read_number(&self.0[MODE])
    }

    pub fn size(&self) -> Option<u64> {
        read_number(&self.0[SIZE])
    }

    pub fn name(&self) -> Vec<u8> {
        let (prefix, name) =
            (trim_trailing_nuls(&self.0[PREFIX]), trim_trailing_nuls(&self.0[NAME]));
        // GNU headers store timestamps in the prefix field.
        if &self.0[MAGIC] != USTAR || prefix.is_empty() {
            return name.to_vec();
        }
        [prefix, b"/", name].concat()
    }
}

/// Returns `text` without trailing NULs. An interior NUL stays, so that the name is rejected.
pub fn trim_trailing_nuls(mut text: &[u8]) -> &[u8] {
    while let Some((rest, last)) = text.split_last_chunk()
        && u64::from_le_bytes(*last) == 0
    {
        text = rest;
    }
    &text[..text.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1)]
}

/// Returns the number of zero bytes that follow `size` bytes of content.
pub fn get_padding_length(size: u64) -> usize {
    (size.wrapping_neg() % BLOCK_BYTES as u64) as usize
}

/// Splits `name` into the prefix and name fields. Returns `None` if no split fits.
pub fn split_name(name: &str) -> Option<(&str, &str)> {
    if name.len() <= NAME.len() {
        return Some(("", name));
    }
    let mut splits = name.match_indices('/').map(|(index, _)| (&name[..index], &name[index + 1..]));
    splits.find(|(prefix, rest)| {
        prefix.len() <= PREFIX.len() && (1..=NAME.len()).contains(&rest.len())
    })
}

/// Returns the sum of the bytes, computed in four 16-bit lanes that 128 bytes cannot overflow.
fn sum_bytes(block: &[u8; BLOCK_BYTES]) -> u32 {
    const LOW_BYTE_MASK: u64 = 0x00ff_00ff_00ff_00ff;
    let mut lanes = 0;
    for word in block.as_chunks().0 {
        let word = u64::from_le_bytes(*word);
        lanes += (word & LOW_BYTE_MASK) + (word >> 8 & LOW_BYTE_MASK);
    }
    (0..4).map(|lane| u32::from((lanes >> (16 * lane)) as u16)).sum()
}

fn write_number(field: &mut [u8], number: u64) {
    let digits = field.len() - 1;
    if number >> (3 * digits) != 0 {
        field[0] = BASE256_FLAG;
        field[digits - 7..].copy_from_slice(&number.to_be_bytes());
        return;
    }
    for (digit_index, digit) in field[..digits].iter_mut().rev().enumerate() {
        *digit = b'0' + ((number >> (3 * digit_index)) & 7) as u8;
    }
}

fn read_number(field: &[u8]) -> Option<u64> {
    if let [BASE256_FLAG, bytes @ ..] = field {
        let push = |number: u64, byte: &u8| Some(number.checked_mul(256)? + u64::from(*byte));
        return bytes.iter().try_fold(0, push);
    }
    let field = field.trim_ascii_start();
    let (digits, rest) =
        field.split_at(field.iter().take_while(|d| (b'0'..b'8').contains(d)).count());
    let number = digits.iter().fold(0, |number, digit| number * 8 + u64::from(digit - b'0'));
    rest.iter().all(|byte| b" \0".contains(byte)).then_some(number)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_from_eight_gibibytes_are_base256() {
        for size in [0, 511, (8 << 30) - 1, 8 << 30, u64::MAX] {
            let header = Header::new("a", FILE, 0o644, size).unwrap();
            assert_eq!(
                (header.size(), header.0[SIZE][0] == BASE256_FLAG),
                (Some(size), size >= 8 << 30)
            );
            assert!(header.is_checksum_valid());
        }
    }

    #[test]
    fn numbers_are_read_strictly() {
        assert_eq!(read_number(b"  644 \0\0"), Some(0o644));
        for invalid_field in
            [&b"648\0"[..], b"-1\0", b"1 1\0", b"1\x001", &[0xff; 12], b"\x80\x01\0\0\0\0\0\0\0\0"]
        {
            assert_eq!(read_number(invalid_field), None, "{invalid_field:?}");
        }
    }

    #[test]
    fn a_long_name_is_split_only_where_both_halves_fit() {
        let name = |prefix: usize, rest: usize| "p".repeat(prefix) + "/" + &"n".repeat(rest);
        assert!(split_name(&name(155, 100)).is_some());
        assert!(
            [name(156, 100), name(155, 101), name(120, 0)].iter().all(|n| split_name(n).is_none())
        );
    }
}
