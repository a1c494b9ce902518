//! Estimates compressibility from samples, at a hundredth of the cost of compressing.
//!
//! It measures byte frequencies and repeated words. All arithmetic is on integers, so the estimate
//! is the same on every machine.

/// Words are inserted at one stride and looked up at the other. The strides are coprime, so a
/// repeat at any distance is detected once per `INSERT_STRIDE * LOOKUP_STRIDE` of its bytes.
const INSERT_STRIDE: usize = 31;
const LOOKUP_STRIDE: usize = 32;
const TABLE_SIZE: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
pub enum Compressibility {
    /// A few percent at most.
    None,
    /// No more than the fast path saves, as for compressed files with tar headers between them.
    Low,
    High,
}

pub struct Sampler {
    words: [u32; TABLE_SIZE],
}

impl Sampler {
    pub fn new() -> Self {
        Self { words: [0; TABLE_SIZE] }
    }

    /// Returns the estimate for `bytes`, which must directly follow those of the previous call.
    pub fn estimate_compressibility(&mut self, bytes: &[u8]) -> Compressibility {
        let mut counts = [0u32; 256];
        let mut repeated = 0;
        for segment in bytes.as_chunks::<{ INSERT_STRIDE * LOOKUP_STRIDE }>().0 {
            for step in segment.as_chunks::<LOOKUP_STRIDE>().0 {
                let word = u32::from_le_bytes([step[0], step[1], step[2], step[3]]);
                // A run of one byte would match at every step; the frequencies account for it.
                if self.words[hash_word(word)] == word && word != word.rotate_left(8) {
                    repeated += segment.len();
                }
            }
            for &[a, b, c, d, ..] in segment.as_chunks::<INSERT_STRIDE>().0 {
                let word = u32::from_le_bytes([a, b, c, d]);
                self.words[hash_word(word)] = word;
                counts[a as usize] += 1;
                counts[b as usize] += 1;
                counts[c as usize] += 1;
                counts[d as usize] += 1;
            }
        }
        // Zeros are counted separately, so that a tar header does not affect the uniformity test.
        let [zeros, others @ ..] = counts;
        let samples: u32 = counts.iter().sum();
        // The maximum fractions of zeros and of repeats are given by their denominators.
        let is_within = |zero_denominator: u32, repeat_denominator: usize, sixths| {
            zeros * zero_denominator <= samples
                && repeated * repeat_denominator <= bytes.len()
                && is_uniform(&others, sixths)
        };
        match is_within(5, 2, 10) {
            true if is_within(20, 32, 7) => Compressibility::None,
            true => Compressibility::Low,
            false => Compressibility::High,
        }
    }
}

fn hash_word(word: u32) -> usize {
    (word.wrapping_mul(0x9e37_79b1) >> (32 - TABLE_SIZE.ilog2())) as usize
}

/// Returns whether the collision probability is below `sixths`/6 times that of random bytes. The
/// entropy then exceeds 7.77 bits for 7, and 7.26 bits for 10. Too few samples return false.
fn is_uniform(counts: &[u32], sixths: u64) -> bool {
    let samples: u64 = counts.iter().map(|count| u64::from(*count)).sum();
    let equal_pairs: u64 = counts.iter().map(|count| u64::from(*count).pow(2)).sum();
    equal_pairs * 256 * 6 < samples * samples * sixths
}
