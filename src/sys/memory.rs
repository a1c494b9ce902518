//! The C library's substring search, which std does not offer for bytes.

unsafe extern "C" {
    fn memmem(haystack: *const u8, size: usize, needle: *const u8, needle_size: usize)
    -> *const u8;
}

/// Returns the index of the first occurrence of `needle` in `haystack`.
pub fn find_bytes(haystack: &[u8], needle: &[u8]) -> Option<usize> {
    // SAFETY: each pointer is valid for the length that follows it, and the call only reads.
    let start = unsafe { memmem(haystack.as_ptr(), haystack.len(), needle.as_ptr(), needle.len()) };
    (!start.is_null()).then(|| start.addr() - haystack.as_ptr().addr())
}
