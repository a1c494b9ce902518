//! Masks secrets in streamed text.

use crate::base::redact;

/// Delays the end of each chunk for as long as it could be the start of a secret.
#[derive(Default)]
pub struct StreamMasker {
    pending_text: String,
}

impl StreamMasker {
    /// Returns the masked text that can be sent once `chunk` has arrived.
    pub fn push_chunk(&mut self, chunk: &str) -> String {
        self.pending_text += chunk;
        self.take_prefix(redact::find_maskable_length(&self.pending_text))
    }

    /// Returns the rest of the text at the end of the stream.
    pub fn finish(&mut self) -> String {
        self.take_prefix(self.pending_text.len())
    }

    fn take_prefix(&mut self, length: usize) -> String {
        redact::mask_secrets(self.pending_text.drain(..length).as_str()).into()
    }
}
