//! The input as an HTTP response, which must read the same however it is split into reads, and
//! as the URL of a redirect.
#![no_main]

use std::io::{BufRead, BufReader, Read};

use heddle::platform::http::{Body, ResponseHead, Url};
use heddle_fuzz::SingleByteReader;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    assert_eq!(
        parse_response(&mut &bytes[..]),
        parse_response(&mut BufReader::new(SingleByteReader(bytes)))
    );
    let base = Url::parse("http://localhost/a/b?c").unwrap();
    if let Ok(url) = base.join(&String::from_utf8_lossy(bytes)) {
        let sent = url.format_authority() + &url.format_target();
        assert!(sent.bytes().all(|byte| byte.is_ascii_graphic()), "{sent:?} could split a request");
    }
});

fn parse_response(source: &mut dyn BufRead) -> Option<(String, Vec<u8>)> {
    let head = ResponseHead::read(source).ok()?;
    let mut body = Vec::new();
    Body::new(source, head.get_framing("GET").ok()?).read_to_end(&mut body).ok()?;
    Some((format!("{head:?}"), body))
}
