//! Raw tar bytes, unpacked beside canary files: as they are, and with their checksums repaired.
#![no_main]

use heddle_fuzz::scratch::SCRATCH;
use heddle_fuzz::tar::{Header, gzip_stored};

const MAX_BYTES: u64 = 2000;

libfuzzer_sys::fuzz_target!(|tar: &[u8]| {
    let _ = heddle_fuzz::summarize_archive(gzip_stored(tar));
    let mut repaired = tar.to_vec();
    for block in repaired.as_chunks_mut::<512>().0 {
        // Contents and end blocks have no number in the mode field, unless by chance.
        if block[100] == b'0' {
            *block = Header::new("", 0, 0).with_field(0..512, *block).into_bytes();
        }
    }
    let _ = SCRATCH.unpack(gzip_stored(&repaired), MAX_BYTES);
});
