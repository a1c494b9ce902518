//! The input as two authorized requests to the server's front ends, separated by a NUL byte. Each
//! is a byte that selects the route, header lines, an empty line and the body.
#![no_main]

use heddle_fuzz::server::{ROUTES, assert_valid_responses, format_request, serve_input};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut input = Vec::new();
    for request in bytes.splitn(2, |byte| *byte == 0) {
        let Some((route_byte, rest)) = request.split_first() else { return };
        let separator_index = rest.windows(2).position(|pair| pair == b"\n\n");
        let (header_lines, body) = rest.split_at(separator_index.map_or(0, |index| index + 1));
        input.extend(format_request(
            ROUTES[usize::from(*route_byte) % ROUTES.len()],
            header_lines,
            body,
        ));
    }
    assert_valid_responses(&serve_input(&input));
});
