//! The input as the bytes of a connection. They must parse the same however they are split.
#![no_main]

use std::io::Read;

use heddle::server::http::RequestReader;
use heddle_fuzz::SingleByteReader;
use heddle_fuzz::server::serve_input;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    assert_eq!(read_requests(&mut &bytes[..]), read_requests(&mut SingleByteReader(bytes)));
    serve_input(bytes);
});

/// Returns the path and body of each request, and the status of the error that ends them.
fn read_requests(source: &mut dyn Read) -> (Vec<(String, Vec<u8>)>, Option<u16>) {
    let (mut reader, mut requests) = (RequestReader::new(source), Vec::new());
    while let Some(head) = reader.read_head().transpose() {
        match head.and_then(|request| Ok((reader.read_body(&request, 1000)?, request.path))) {
            Ok((body, path)) => requests.push((path, body)),
            Err(error) => return (requests, Some(error.status)),
        }
    }
    (requests, None)
}
