//! The CRC-32 of gzip.

use crate::sys;

const POLYNOMIAL: u32 = 0xedb8_8320;

/// The remainder of each byte followed by 0 to 7 zero bytes.
static TABLES: [[u32; 256]; 8] = {
    let mut tables = [[0; 256]; 8];
    let mut byte = 0;
    while byte < 256 {
        let (mut remainder, mut bit) = (byte as u32, 0);
        while bit < 64 {
            remainder = (remainder >> 1) ^ ((remainder & 1) * POLYNOMIAL);
            tables[bit / 8][byte] = remainder;
            bit += 1;
        }
        byte += 1;
    }
    tables
};

/// Returns the checksum `crc` extended by `bytes`. The checksum of no bytes is 0.
pub fn update_crc32(crc: u32, bytes: &[u8]) -> u32 {
    !sys::hash::crc32(!crc, bytes, update_portable)
}

fn update_portable(mut state: u32, bytes: &[u8]) -> u32 {
    let (words, rest) = bytes.as_chunks::<8>();
    for word in words {
        let word = (u64::from_le_bytes(*word) ^ u64::from(state)).to_be_bytes();
        state = word.iter().zip(&TABLES).fold(0, |sum, (byte, table)| sum ^ table[*byte as usize]);
    }
    rest.iter().fold(state, |state, byte| (state >> 8) ^ TABLES[0][(state as u8 ^ byte) as usize])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_the_standard_check_value() {
        assert_eq!(update_crc32(0, b"123456789"), 0xcbf4_3926);
        assert_eq!(update_crc32(update_crc32(0, b"1234"), b"56789"), 0xcbf4_3926);
    }

    #[test]
    fn intrinsics_match_the_tables_at_every_length() {
        let bytes: Vec<u8> = (0..1200u32).map(|n| ((n * n * 31) >> 3) as u8).collect();
        for end in 1..bytes.len() {
            assert_eq!(
                update_crc32(7, &bytes[1..end]),
                !update_portable(!7, &bytes[1..end]),
                "{end}"
            );
        }
    }
}
