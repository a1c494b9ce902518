//! The input as a bundle's flow, through all the checks of `validate`.
#![no_main]

use heddle_fuzz::sample::{FLOW, validate_bundle};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = validate_bundle(&[(FLOW, bytes)]);
});
