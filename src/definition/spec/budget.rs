//! Bounds the memory, the time and the number of errors of one pass over a spec.
//!
//! References let a short document expand exponentially, so the reader charges each copy and each
//! scan before it happens. Once a limit is reached the reader stops: every charge returns `None`.

use super::Property;
use super::reader::Reader;
use crate::base::error::Error;
use crate::format::document::DocumentNode;
use crate::format::schema::StepBudget;

/// The memory available to the documents, the plugin manifests and the components read from them.
const MAX_MEMORY_BYTES: usize = 140 << 20;
/// The reader stops after this many errors, including repeated ones.
pub const MAX_ERRORS: usize = 100;
const MEMBER_SEARCH_STEPS: usize = 8;

pub struct ReadBudget {
    remaining_bytes: usize,
    pub steps: StepBudget,
    error_count: usize,
    is_stopped: bool,
}

impl ReadBudget {
    /// Returns the default limits, less `used_bytes` of memory, divided by `divisor`.
    pub fn new(used_bytes: usize, divisor: usize) -> Self {
        Self {
            remaining_bytes: MAX_MEMORY_BYTES.saturating_sub(used_bytes) / divisor,
            steps: StepBudget::from_divisor(divisor),
            error_count: 0,
            is_stopped: false,
        }
    }
}

impl<'a> Reader<'a> {
    pub fn is_stopped(&self) -> bool {
        self.budget.is_stopped
    }

    /// Records an error in a reference or a field.
    pub fn report_error(&mut self, error: Error) {
        self.record_error(error, false);
    }

    pub fn report_graph_error(&mut self, error: Error) {
        self.record_error(error, true);
    }

    fn record_error(&mut self, error: Error, is_graph_error: bool) {
        // After a stop, fields appear to be absent, so further errors would be spurious.
        if self.is_stopped() {
            return;
        }
        let errors = if is_graph_error { &mut self.graph_errors } else { &mut self.field_errors };
        errors.add(error);
        self.budget.error_count += 1;
        if self.budget.error_count == MAX_ERRORS {
            self.budget.is_stopped = true;
            self.field_errors.is_incomplete = true;
            self.graph_errors.is_incomplete = true;
        }
    }

    /// Charges `bytes` of memory. Reports an error at `node` if the budget is exceeded.
    pub fn charge_memory(&mut self, bytes: usize, node: DocumentNode<'a>) -> Option<()> {
        match self.budget.remaining_bytes.checked_sub(bytes) {
            Some(remaining_bytes) => self.budget.remaining_bytes = remaining_bytes,
            None => self.stop_at_limit(&format!("{} MiB of memory", MAX_MEMORY_BYTES >> 20), node),
        }
        (!self.is_stopped()).then_some(())
    }

    /// Charges the memory of `copy_count` copies of `properties`.
    pub fn charge_copies(
        &mut self,
        properties: &[Property],
        copy_count: usize,
        node: DocumentNode<'a>,
    ) -> Option<()> {
        properties.iter().try_for_each(|property| {
            self.charge_memory(copy_count * property.estimate_size(), node)
        })
    }

    /// Charges `steps` of time. Reports an error at `node` if the budget is exceeded.
    pub fn charge_steps(&mut self, steps: usize, node: DocumentNode<'a>) -> Option<()> {
        if !self.budget.steps.try_charge(steps) {
            self.stop_at_limit("the limit of validation steps", node);
        }
        (!self.is_stopped()).then_some(())
    }

    /// Charges a linear search of the members of `object`, which may be referenced many times.
    pub fn charge_member_search(&mut self, object: DocumentNode<'a>) -> Option<()> {
        self.charge_steps(MEMBER_SEARCH_STEPS * (1 + object.members().len()), object)
    }

    fn stop_at_limit(&mut self, limit: &str, node: DocumentNode<'a>) {
        if !self.is_stopped() {
            let message = format!("with its references expanded, the spec needs more than {limit}");
            let hint = "simplify its schemas, or move large values into a mounted file";
            self.report_error(node.new_error(message).with_hint(hint));
            self.budget.is_stopped = true;
        }
    }
}
