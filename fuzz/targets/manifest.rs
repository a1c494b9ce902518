//! The input as `heddle.json` and as a plugin's manifest, through all the checks of `validate`.
#![no_main]

use heddle_fuzz::sample::{MANIFEST, PLUGIN, validate_bundle};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = validate_bundle(&[(MANIFEST, bytes)]);
    let _ = validate_bundle(&[(PLUGIN, bytes)]);
});
