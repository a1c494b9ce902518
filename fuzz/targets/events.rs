//! The input as server-sent events, which must read the same however they are split into reads,
//! and as a model's reply, streamed or not.
#![no_main]

use std::io::Read;

use heddle::definition::spec::ModelApi;
use heddle::platform::http::{SseEvent, SseReader};
use heddle::service::model::read_response;
use heddle_fuzz::SingleByteReader;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    assert_eq!(read_events(bytes), read_events(SingleByteReader(bytes)));
    for api in [ModelApi::ChatCompletions, ModelApi::Responses, ModelApi::Anthropic] {
        let _ = read_response(api, &Default::default(), None, &mut &bytes[..], &|_| {});
    }
});

fn read_events(source: impl Read) -> Vec<SseEvent> {
    SseReader::new(source).map_while(Result::ok).collect()
}
