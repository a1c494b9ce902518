//! Raw gzip bytes. Zero padding hides the index, and must change nothing that was accepted.
#![no_main]

use heddle_fuzz::summarize_archive;

libfuzzer_sys::fuzz_target!(|gzip: &[u8]| {
    if let Ok(entries) = summarize_archive(gzip.to_vec()) {
        assert_eq!(summarize_archive([gzip, &[0; 16]].concat()).unwrap(), entries);
    }
});
