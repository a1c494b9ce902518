//! A deflate stream with a correct trailer and an arbitrary chunk index. The index must never change
//! what is read. The input is three 16-bit chunk lengths and then the stream.
#![no_main]

use heddle_fuzz::tar::{build_gzip_member, build_index_member};
use heddle_fuzz::{MAX_BYTES, summarize_archive};
use miniz_oxide::inflate::decompress_to_vec_with_limit;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((lengths, deflated)) = bytes.split_first_chunk::<6>() else { return };
    let lengths = lengths.as_chunks().0.iter().map(|length| u16::from_le_bytes(*length).into());
    let uncompressed = decompress_to_vec_with_limit(deflated, MAX_BYTES as usize);
    let gzip = build_gzip_member(deflated, &uncompressed.unwrap_or_else(|error| error.output));
    let indexed = [gzip.clone(), build_index_member(&lengths.collect::<Vec<_>>())].concat();
    assert_eq!(
        summarize_archive(indexed).ok(),
        summarize_archive([gzip, build_index_member(&[])].concat()).ok()
    );
});
