//! Bounds the time that validation spends on untrusted schemas.

/// One step is a few nanoseconds, so the whole budget is a fraction of a second.
const MAX_STEPS: usize = 100_000_000;
/// The cost of looking up a few keywords in one schema.
pub(super) const SCHEMA_VISIT_STEPS: usize = 50;

/// The remaining work of one validation. Once it is exhausted, every check that uses it fails.
#[derive(Debug)]
pub struct StepBudget {
    /// `None` once the budget is exhausted.
    remaining: Option<usize>,
}

impl Default for StepBudget {
    fn default() -> Self {
        Self::from_divisor(1)
    }
}

impl StepBudget {
    /// Returns the default budget divided by `divisor`.
    pub fn from_divisor(divisor: usize) -> Self {
        Self { remaining: Some(MAX_STEPS / divisor) }
    }

    /// Returns a budget for run-time conversions, whose schemas have passed validation.
    pub(super) fn new_unlimited() -> Self {
        Self { remaining: Some(usize::MAX) }
    }

    /// Subtracts `steps`, and returns `false` if the budget is exhausted.
    pub fn try_charge(&mut self, steps: usize) -> bool {
        self.remaining = self.remaining.and_then(|remaining| remaining.checked_sub(steps));
        self.remaining.is_some()
    }

    pub fn is_exhausted(&self) -> bool {
        self.remaining.is_none()
    }
}
