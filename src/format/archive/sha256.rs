//! SHA-256, as FIPS 180-4 defines it.

use std::fmt;
use std::io::{self, Write};

use crate::sys;

const INITIAL_STATE: [u32; 8] = [
    0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19,
];

/// The constants of the 64 rounds, in groups of four for vector instructions.
static ROUND_CONSTANTS: [[u32; 4]; 16] = [
    [0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5],
    [0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5],
    [0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3],
    [0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174],
    [0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc],
    [0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da],
    [0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7],
    [0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967],
    [0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13],
    [0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85],
    [0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3],
    [0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070],
    [0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5],
    [0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3],
    [0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208],
    [0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2],
];

/// Displays as lower-case hex.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Digest(pub [u8; 32]);

impl Digest {
    /// Parses 64 hex digits of either case. Returns `None` for any other text.
    pub fn parse(hex: &str) -> Option<Self> {
        let digits: Vec<u32> = hex.chars().map(|c| c.to_digit(16)).collect::<Option<_>>()?;
        let digits: [u32; 64] = digits.try_into().ok()?;
        Some(Self(std::array::from_fn(|n| (digits[2 * n] * 16 + digits[2 * n + 1]) as u8)))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

#[derive(Clone, PartialEq, Eq)]
pub struct Sha256 {
    state: [u32; 8],
    length: u64,
    /// The bytes that do not yet fill a block.
    pending: [u8; 64],
}

impl Default for Sha256 {
    fn default() -> Self {
        Self { state: INITIAL_STATE, length: 0, pending: [0; 64] }
    }
}

impl Sha256 {
    pub fn hash_bytes(bytes: &[u8]) -> Digest {
        let mut hash = Self::default();
        hash.update(bytes);
        hash.finish()
    }

    pub fn update(&mut self, mut bytes: &[u8]) {
        let pending_count = (self.length % 64) as usize;
        self.length += bytes.len() as u64;
        if pending_count > 0 {
            let (first, rest) = bytes.split_at(bytes.len().min(64 - pending_count));
            self.pending[pending_count..][..first.len()].copy_from_slice(first);
            if pending_count + first.len() < 64 {
                return;
            }
            compress_blocks(&mut self.state, &[self.pending]);
            bytes = rest;
        }
        let (blocks, rest) = bytes.as_chunks();
        compress_blocks(&mut self.state, blocks);
        self.pending[..rest.len()].copy_from_slice(rest);
    }

    /// Returns the number of bytes that have been hashed.
    pub fn byte_count(&self) -> u64 {
        self.length
    }

    pub fn finish(mut self) -> Digest {
        let bits = self.length.wrapping_mul(8);
        self.update(&[0x80]);
        self.update(&[0; 64][..(56u64.wrapping_sub(self.length) % 64) as usize]);
        self.update(&bits.to_be_bytes());
        Digest(std::array::from_fn(|n| self.state[n / 4].to_be_bytes()[n % 4]))
    }
}

/// Forwards bytes to `output`, and hashes them.
pub struct HashingWriter<'a> {
    pub output: &'a mut dyn Write,
    pub hash: Sha256,
}

impl Write for HashingWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.output.write(bytes).inspect(|count| self.hash.update(&bytes[..*count]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }
}

fn compress_blocks(state: &mut [u32; 8], blocks: &[[u8; 64]]) {
    if !sys::hash::sha256(state, blocks, &ROUND_CONSTANTS) {
        blocks.iter().for_each(|block| compress_portable(state, block));
    }
}

fn compress_portable(state: &mut [u32; 8], block: &[u8; 64]) {
    let mut words = [0; 64];
    for (word, bytes) in words.iter_mut().zip(block.as_chunks().0) {
        *word = u32::from_be_bytes(*bytes);
    }
    for n in 16..64 {
        let (early, late) = (words[n - 15], words[n - 2]);
        words[n] = words[n - 16]
            .wrapping_add(early.rotate_right(7) ^ early.rotate_right(18) ^ (early >> 3))
            .wrapping_add(words[n - 7])
            .wrapping_add(late.rotate_right(17) ^ late.rotate_right(19) ^ (late >> 10));
    }
    let mut working = *state;
    for (word, constant) in words.iter().zip(ROUND_CONSTANTS.as_flattened()) {
        let [a, b, c, d, e, f, g, h] = working;
        let first = h
            .wrapping_add(e.rotate_right(6) ^ e.rotate_right(11) ^ e.rotate_right(25))
            .wrapping_add((e & f) ^ (!e & g))
            .wrapping_add(constant.wrapping_add(*word));
        let second = (a.rotate_right(2) ^ a.rotate_right(13) ^ a.rotate_right(22))
            .wrapping_add((a & b) ^ (a & c) ^ (b & c));
        working = [first.wrapping_add(second), a, b, c, d.wrapping_add(first), e, f, g];
    }
    *state = std::array::from_fn(|n| state[n].wrapping_add(working[n]));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_the_standard_test_vectors() {
        let two_blocks = b"abcdbcdecdefdefgefghfghighijhijkijkljklmklmnlmnomnopnopq";
        let cases: [(&[u8], &str); 3] = [
            (b"", "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"),
            (b"abc", "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"),
            (two_blocks, "248d6a61d20638b8e5c026930c3e6039a33ce45964ff2167f6ecedd419db06c1"),
        ];
        for (bytes, hex) in cases {
            assert_eq!(Sha256::hash_bytes(bytes).to_string(), hex);
            assert_eq!(Digest::parse(&hex.to_uppercase()), Some(Sha256::hash_bytes(bytes)));
        }
    }

    #[test]
    fn result_is_independent_of_chunking_and_intrinsics() {
        let bytes: Vec<u8> = (0..640u32).map(|n| ((n * n * 31) >> 3) as u8).collect();
        let mut expected = INITIAL_STATE;
        bytes.as_chunks().0.iter().for_each(|block| compress_portable(&mut expected, block));
        for size in 1..200 {
            let mut hash = Sha256::default();
            bytes.chunks(size).for_each(|chunk| hash.update(chunk));
            assert_eq!(hash.state, expected, "{size}");
        }
    }

    #[test]
    fn a_digest_is_exactly_64_hex_digits() {
        for invalid_hex in ["a".repeat(63), "a".repeat(65), "g".repeat(64), "+a".repeat(32)] {
            assert_eq!(Digest::parse(&invalid_hex), None);
        }
    }
}
