//! The input as YAML and as JSON. Every node must have a location, and the value must
//! round-trip through its JSON text in both formats.
#![no_main]

use heddle::format::document::{self, Document, DocumentNode, Format};

const FORMATS: [Format; 2] = [Format::Yaml, Format::Json];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = document::parse_json_lossy(bytes);
    for document in FORMATS.iter().flat_map(|format| Document::from_bytes("input", bytes, *format))
    {
        let value = document.root().to_value();
        let text = value.to_string();
        // Aliases can make a short input a large value.
        if text.len() > 20_000 {
            continue;
        }
        assert_locations(document.root());
        // YAML requires escapes for some characters that JSON allows unescaped.
        let formats =
            if text.bytes().all(|byte| byte < 0x7f) { &FORMATS[..] } else { &FORMATS[1..] };
        for format in formats {
            let reread = Document::from_bytes("again", text.as_bytes(), *format).unwrap();
            assert_eq!(reread.root().to_value(), value, "{text}");
        }
    }
});

fn assert_locations(node: DocumentNode<'_>) {
    let location = node.get_location();
    assert!(location.line >= 1 && location.column >= 1);
    node.items()
        .chain(node.keys())
        .chain(node.members().map(|(_, value)| value))
        .for_each(assert_locations);
}
