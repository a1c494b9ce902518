//! CRC-32 and SHA-256 with processor extensions that are detected at run time.

pub use arch::{crc32, sha256};

/// A fallback that updates the CRC-32 state without processor extensions.
type PortableCrc32 = fn(u32, &[u8]) -> u32;

#[cfg(target_arch = "x86_64")]
mod arch {
    use std::arch::x86_64::*;

    use super::PortableCrc32;

    /// Returns the CRC-32 `state` updated with `bytes`, using `portable` for the remainder.
    pub fn crc32(state: u32, bytes: &[u8], portable: PortableCrc32) -> u32 {
        let ([first, blocks @ ..], rest) = bytes.as_chunks() else { return portable(state, bytes) };
        if !is_x86_feature_detected!("pclmulqdq") {
            return portable(state, bytes);
        }
        // SAFETY: the processor has the feature.
        let folded = unsafe { fold_blocks(state, first, blocks) };
        portable(portable(0, &folded), rest)
    }

    /// Folds the blocks by carry-less multiplication into one that has the same remainder.
    #[target_feature(enable = "pclmulqdq")]
    fn fold_blocks(state: u32, first: &[u8; 128], blocks: &[[u8; 128]]) -> [u8; 128] {
        // x to the powers 1024 - 32 and 1024 + 32, modulo the polynomial, reflected.
        let powers = _mm_set_epi64x(0x1_4a7f_e880, 0x1_e88e_f372);
        let mut lanes: [__m128i; 8] = load_vectors(first);
        lanes[0] = _mm_xor_si128(lanes[0], _mm_cvtsi32_si128(state as i32));
        for block in blocks {
            let next: [__m128i; 8] = load_vectors(block);
            // Unrolled by macro: a size-optimized build would spill the lanes from registers.
            macro_rules! advance {
                ($($n:literal)*) => {$(
                    let low = _mm_clmulepi64_si128::<0x00>(lanes[$n], powers);
                    let high = _mm_clmulepi64_si128::<0x11>(lanes[$n], powers);
                    lanes[$n] = _mm_xor_si128(_mm_xor_si128(low, next[$n]), high);
                )*};
            }
            advance!(0 1 2 3 4 5 6 7);
        }
        // SAFETY: the sizes are equal, and any bits are valid bytes.
        unsafe { std::mem::transmute(lanes) }
    }

    #[inline(always)]
    fn load_vectors<const N: usize, const BYTES: usize>(bytes: &[u8; BYTES]) -> [__m128i; N] {
        const { assert!(BYTES == N * 16) };
        // SAFETY: the sizes are equal, and any bits are a valid vector.
        unsafe { bytes.as_ptr().cast::<[__m128i; N]>().read_unaligned() }
    }

    /// Runs SHA-256's compression over `blocks`, or returns false if the processor cannot.
    pub fn sha256(state: &mut [u32; 8], blocks: &[[u8; 64]], rounds: &[[u32; 4]; 16]) -> bool {
        let is_supported = is_x86_feature_detected!("sha") && is_x86_feature_detected!("sse4.1");
        if is_supported {
            // SAFETY: the processor has the features.
            unsafe { compress_blocks(state, blocks, rounds) };
        }
        is_supported
    }

    #[target_feature(enable = "sha,sse4.1")]
    fn compress_blocks(state: &mut [u32; 8], blocks: &[[u8; 64]], rounds: &[[u32; 4]; 16]) {
        let vector = |[a, b, c, d]: [u32; 4]| _mm_setr_epi32(a as _, b as _, c as _, d as _);
        let big_endian = vector([0x0001_0203, 0x0405_0607, 0x0809_0a0b, 0x0c0d_0e0f]);
        let [a, b, c, d, e, f, g, h] = *state;
        let (mut abef, mut cdgh) = (vector([f, e, b, a]), vector([h, g, d, c]));
        for block in blocks {
            let previous_state = (abef, cdgh);
            let mut words = load_vectors::<4, 64>(block);
            // Unrolled by macro, as in `fold_blocks`.
            macro_rules! four_rounds {
                ($($n:literal)*) => {$(
                    let (w0, w1) = (words[$n % 4], words[($n + 1) % 4]);
                    let (w2, w3) = (words[($n + 2) % 4], words[($n + 3) % 4]);
                    words[$n % 4] = if $n < 4 {
                        _mm_shuffle_epi8(w0, big_endian)
                    } else {
                        let early = _mm_sha256msg1_epu32(w0, w1);
                        let late = _mm_alignr_epi8::<4>(w3, w2);
                        _mm_sha256msg2_epu32(_mm_add_epi32(early, late), w3)
                    };
                    let sums = _mm_add_epi32(words[$n % 4], vector(rounds[$n]));
                    cdgh = _mm_sha256rnds2_epu32(cdgh, abef, sums);
                    abef = _mm_sha256rnds2_epu32(abef, cdgh, _mm_shuffle_epi32::<0x0e>(sums));
                )*};
            }
            four_rounds!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
            (abef, cdgh) =
                (_mm_add_epi32(abef, previous_state.0), _mm_add_epi32(cdgh, previous_state.1));
        }
        // SAFETY: the sizes are equal, and any bits are valid integers.
        let [f, e, b, a, h, g, d, c]: [u32; 8] = unsafe { std::mem::transmute([abef, cdgh]) };
        *state = [a, b, c, d, e, f, g, h];
    }
}

#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
mod arch {
    use std::arch::aarch64::*;
    use std::arch::is_aarch64_feature_detected;

    use super::PortableCrc32;

    pub fn crc32(state: u32, bytes: &[u8], portable: PortableCrc32) -> u32 {
        if !is_aarch64_feature_detected!("crc") {
            return portable(state, bytes);
        }
        let (words, rest) = bytes.as_chunks();
        // SAFETY: the processor has the feature.
        portable(unsafe { crc32_words(state, words) }, rest)
    }

    #[target_feature(enable = "crc")]
    fn crc32_words(state: u32, words: &[[u8; 8]]) -> u32 {
        words.iter().fold(state, |state, word| __crc32d(state, u64::from_le_bytes(*word)))
    }

    pub fn sha256(state: &mut [u32; 8], blocks: &[[u8; 64]], rounds: &[[u32; 4]; 16]) -> bool {
        let is_supported = is_aarch64_feature_detected!("sha2");
        if is_supported {
            // SAFETY: the processor has the feature.
            unsafe { compress_blocks(state, blocks, rounds) };
        }
        is_supported
    }

    #[target_feature(enable = "sha2")]
    fn compress_blocks(state: &mut [u32; 8], blocks: &[[u8; 64]], rounds: &[[u32; 4]; 16]) {
        // SAFETY: the sizes are equal, and any bits are a valid vector.
        let [mut abcd, mut efgh]: [uint32x4_t; 2] = unsafe { std::mem::transmute(*state) };
        for block in blocks {
            let previous_state = (abcd, efgh);
            // SAFETY: as above.
            let bytes: [uint8x16_t; 4] = unsafe { std::mem::transmute(*block) };
            let mut words = bytes.map(|bytes| vreinterpretq_u32_u8(vrev32q_u8(bytes)));
            for constants in rounds {
                let [w0, w1, w2, w3] = words;
                // SAFETY: the pointer is to four live integers.
                let sums = vaddq_u32(w0, unsafe { vld1q_u32(constants.as_ptr()) });
                (abcd, efgh) = (vsha256hq_u32(abcd, efgh, sums), vsha256h2q_u32(efgh, abcd, sums));
                words = [w1, w2, w3, vsha256su1q_u32(vsha256su0q_u32(w0, w1), w2, w3)];
            }
            (abcd, efgh) = (vaddq_u32(abcd, previous_state.0), vaddq_u32(efgh, previous_state.1));
        }
        // SAFETY: the sizes are equal, and any bits are valid integers.
        *state = unsafe { std::mem::transmute::<[uint32x4_t; 2], [u32; 8]>([abcd, efgh]) };
    }
}

#[cfg(not(any(target_arch = "x86_64", all(target_arch = "aarch64", target_endian = "little"))))]
mod arch {
    pub fn crc32(state: u32, bytes: &[u8], portable: super::PortableCrc32) -> u32 {
        portable(state, bytes)
    }

    pub fn sha256(_: &mut [u32; 8], _: &[[u8; 64]], _: &[[u32; 4]; 16]) -> bool {
        false
    }
}
