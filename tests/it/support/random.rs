//! A seeded pseudorandom number generator for property tests.

pub struct SeededRandom(pub u64);

impl SeededRandom {
    /// Returns a number in `0..bound`.
    pub fn next_below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % bound
    }

    pub fn choose<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.next_below(choices.len())].clone()
    }
}
