//! The summaries that summarization transforms reuse across the turns of a conversation.

use serde_json::Value;

use crate::base::json::Object;

/// Summaries by the digest of their source. A turn passes on only those that it used, which bounds
/// the size by that of the history.
#[derive(Default)]
pub struct SummaryCache {
    previous: Object,
    used: Object,
    has_new_entries: bool,
}

impl SummaryCache {
    pub fn new(previous: Object) -> Self {
        Self { previous, ..Self::default() }
    }

    /// Returns a summary from an earlier turn. Those of this run are not shared, so that the model
    /// calls of parallel nodes do not depend on timing.
    pub fn get_summary(&mut self, key: &str) -> Option<String> {
        let summary = self.previous.get(key)?.as_str()?;
        self.used.insert(key.into(), summary.into());
        Some(summary.into())
    }

    pub fn insert_summary(&mut self, key: String, summary: &str) {
        self.used.insert(key, Value::from(summary));
        self.has_new_entries = true;
    }

    /// Returns the entries for the next turn, or `None` if there is no new one to store.
    pub fn take_updated_entries(&mut self) -> Option<Object> {
        self.has_new_entries.then(|| std::mem::take(&mut self.used))
    }
}
