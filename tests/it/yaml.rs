//! The YAML parser: accepted syntax, error locations, limits and round trips.

use heddle::format::document::{Document, Format};

use crate::support::*;

fn parse_yaml(text: impl AsRef<[u8]>) -> Result<Value, String> {
    let document = Document::from_bytes("f", text.as_ref(), Format::Yaml);
    document.map(|document| document.root().to_value()).map_err(|error| error.to_string())
}

/// Asserts that each text parses to its value, in key order, with LF and with CRLF line endings.
#[track_caller]
fn assert_parses_to(cases: &[(&str, Value)]) {
    for (text, expected) in cases {
        for encoded in [text.to_string(), format!("\u{feff}{}", text.replace('\n', "\r\n"))] {
            assert_eq!(
                parse_yaml(&encoded).map(|value| value.to_string()),
                Ok(expected.to_string()),
                "{encoded:?}"
            );
        }
    }
}

#[test]
fn plain_scalars_follow_the_core_schema() {
    assert_parses_to(&[
        ("[~, null, NULL, True, FALSE, tRUE]", json!([null, null, null, true, false, "tRUE"])),
        ("[-0, +12, 012, 0o17, 0xFf, 18446744073709551615]", json!([0, 12, 12, 15, 255, u64::MAX])),
        ("[5e-1, .5, -1., 1E3]", json!([0.5, 0.5, -1.0, 1000.0])),
        (
            "[no, on, 2026-01-02, 1_000, 0b1, -0x1]",
            json!(["no", "on", "2026-01-02", "1_000", "0b1", "-0x1"]),
        ),
        ("[inf, ., 1e, 12e45678, 1.2.3]", json!(["inf", ".", "1e", "12e45678", "1.2.3"])),
        ("404: a\n3.10: b\n~: c\n.inf:", json!({"404": "a", "3.10": "b", "~": "c", ".inf": null})),
        ("url: http://h:1/a#b [c], d # note", json!({"url": "http://h:1/a#b [c], d"})),
        ("a: one\n  - two\n\n  three\nb: 1", json!({"a": "one - two\nthree", "b": 1})),
    ]);
}

#[test]
fn collections_nest_in_both_styles() {
    assert_parses_to(&[
        (
            "a:\n- 1\n-\n- - x\n  - k: v\n    l:\nb: 2",
            json!({"a": [1, null, ["x", {"k": "v", "l": null}]], "b": 2}),
        ),
        (
            "? a\n  b\n: - 1\n? |\n  c\n? d\n: e: f",
            json!({"a b": [1], "c\n": null, "d": {"e": "f"}}),
        ),
        (
            r#"{a, "b":1, ? c : [d: e, f], g: ,}"#,
            json!({"a": null, "b": 1, "c": [{"d": "e"}, "f"], "g": null}),
        ),
        ("a: [ # why\n  1,\n\n  two\n  words\n]\nb: {}", json!({"a": [1, "two words"], "b": {}})),
        ("# top\n%YAML 1.2\n%OTHER x\n--- # c\na:\t1\n...\n# end\n", json!({"a": 1})),
        ("---", json!(null)),
    ]);
}

#[test]
fn quoted_and_block_scalars_fold_and_chomp() {
    assert_parses_to(&[
        ("'it''s \\n  \n  so\n\n  '", json!("it's \\n so\n")),
        ("\"a \\\n  \\ b\\t\n c\"", json!("a  b\t c")),
        (
            r#""\0\a\e\N\_\L\x41\u00e9\U0001F600\ud83d\ude00""#,
            json!("\0\x07\x1b\u{85}\u{a0}\u{2028}Aé😀😀"),
        ),
        (
            "- |\n  a\n\n- |-\n  a\n\n- |+\n  a\n\n- |\n- |\n  a",
            json!(["a\n", "a", "a\n\n", "", "a\n"]),
        ),
        (
            "a: >\n\n  one\n  two\n\n  three\n    code\n  # text\n# note",
            json!({"a": "\none two\nthree\n  code\n# text\n"}),
        ),
        ("a: |1\n   b\n: c", json!({"a": "  b\n", "": "c"})),
        ("|2-\n   a\n  \tb\n...", json!(" a\n\tb")),
    ]);
}

#[test]
fn aliases_merges_and_tags_apply() {
    assert_parses_to(&[
        ("[&a 1, *a, &a [&a 2], *a]", json!([1, 1, [2], 2])),
        ("a: &m\n  &k b: 1\n*k : *m", json!({"a": {"b": 1}, "b": {"b": 1}})),
        (
            "{w: 0, <<: [{w: 1, x: 1, y: 1}, {y: 2, z: 2}], x: 0}",
            json!({"w": 0, "x": 0, "y": 1, "z": 2}),
        ),
        ("- '<<': {a: 1}\n- !!merge <<: {a: 1}", json!([{"<<": {"a": 1}}, {"a": 1}])),
        (
            "[!!str 1, !!int '2', ! 3, !x 4, !!str , !x [5], !!null '']",
            json!(["1", 2, "3", "4", "", [5], null]),
        ),
        ("%TAG !y! tag:yaml.org,2002:\n%TAG !! mine:\n--- [!y!int '1', !!int 2]", json!([1, "2"])),
        ("!<tag:yaml.org,2002:bool> \"true\"", json!(true)),
    ]);
}

#[test]
fn a_syntax_error_has_its_location_and_cause() {
    for (text, location, cause) in [
        ("# nothing\n", "1:1", "no document"),
        ("a: 1\n---\nb: 2", "2:1", "second document"),
        ("a: 1\nb: 2\n'a': 3", "3:1", "\"a\" is repeated"),
        ("é: {{query}}", "1:5", "quotes"),
        ("? [a]\n: b", "1:3", "cannot be a key"),
        ("a: -.inf", "1:4", "-.inf"),
        ("a:\n\tb: 1", "2:1", "tab"),
        ("a:\n  b: 1\n  \tc: 2", "3:3", "tab"),
        ("a:\n\t- b", "2:1", "tab"),
        ("a: |\n\ttext", "2:1", "tab"),
        ("a:\n    b: 1\n  c: 2", "3:3", "indentation"),
        ("a: 1\n  b: 2", "2:3", "line it up"),
        ("a: Note: this", "1:8", "quotes"),
        ("a: 1\nb:2\nc: 3", "2:1", "with a space"),
        ("a: 1\n- b", "2:1", "list item"),
        ("a: \"x\" y", "1:8", "quotes"),
        ("a: 'x\nb: 'y'", "1:4", "not closed"),
        ("a: [1,\nb: 2", "2:1", "line 1 is still open"),
        ("[1, , 2]", "1:5", "expected a value"),
        ("a: \"C:\\data\"", "1:7", "backslash"),
        ("```yaml\na: 1\n```", "1:1", "Markdown fence"),
        ("a:\u{a0}1\nb: 2", "2:1", "no-break space (U+00A0) on line 1"),
        ("a: @b", "1:4", "quotes"),
        ("a: > b", "1:6", "next line"),
        ("a: *.txt", "1:4", "alias"),
        ("&a [*a]", "1:5", "alias"),
        ("<<: 1", "1:1", "merges a mapping"),
        ("a: !!int 1.5", "1:4", "tag"),
        ("!!seq {}", "1:1", "tag"),
        ("!e!x a", "1:1", "%TAG"),
        ("a: \x1b[2J", "1:4", "U+001B"),
    ] {
        let error = parse_yaml(text).unwrap_err();
        let has_location = error.starts_with(&format!("f:{location}: invalid YAML"));
        assert!(has_location && error.contains(cause), "{text:?} gave {error}");
    }
}

#[test]
fn another_encoding_is_named() {
    for text in ["\u{feff}a: 1", "a: 1"] {
        for bytes in [u16::to_le_bytes, u16::to_be_bytes] {
            let encoded: Vec<u8> = text.encode_utf16().flat_map(bytes).collect();
            assert!(parse_yaml(encoded).unwrap_err().contains("UTF-16"));
        }
    }
    assert!(
        parse_yaml(b"a: 1\nb: caf\xe9")
            .unwrap_err()
            .starts_with("f:2:7: invalid YAML: the text is not UTF-8")
    );
}

#[test]
fn size_depth_and_alias_expansion_are_limited() {
    let nested = |levels| "[".repeat(levels) + &"]".repeat(levels);
    assert!(parse_yaml(nested(100)).is_ok() && parse_yaml("- ".repeat(100)).is_ok());
    let by_alias = format!("- &a {}\n- [[*a]]", nested(98));
    for deep in
        [nested(101), "- ".repeat(100_000), "? ".repeat(100_000), "[a: ".repeat(51), by_alias]
    {
        assert!(parse_yaml(deep).unwrap_err().contains("deeper than 100"));
    }
    let build_aliases =
        |anchored: &str, count| format!("- &a {anchored}\n{}", "- *a\n".repeat(count));
    assert!(parse_yaml(build_aliases("[1, 2, 3]", 25_000)).is_ok());
    for bomb in [build_aliases("[1, 2, 3]", 25_001), build_aliases(&"x".repeat(11_000), 1000)] {
        assert!(parse_yaml(bomb).unwrap_err().contains("alias"));
    }
    assert!(parse_yaml(" ".repeat((10 << 20) + 1)).unwrap_err().contains("10 MiB"));
}

#[test]
fn every_value_of_a_long_line_has_its_location() {
    let text = format!("# é\n[{}]", "é, ".repeat(30_000));
    let document = Document::from_bytes("f", text.as_bytes(), Format::Yaml).unwrap();
    for (index, item) in document.root().items().enumerate().step_by(7) {
        let location = item.get_location();
        let (excerpt, before) = location.excerpt.unwrap();
        assert_eq!((location.line, location.column), (2, 2 + 3 * index));
        assert!(excerpt.len() < 200 && excerpt.chars().nth(before) == Some('é'));
    }
}

#[test]
fn string_fields_keep_the_source_text_of_numbers() {
    let document = Document::from_bytes("f", b"[3.10, 1e3, True, ~]", Format::Yaml).unwrap();
    let texts: Vec<_> = document.root().items().map(|item| item.as_text()).collect();
    assert_eq!(texts, [Some("3.10"), Some("1e3"), Some("True"), None]);
}

#[rustfmt::skip]
const FRAGMENTS: &[&str] = &[
    "a", "word", " ", "  ", "\n", "\n  ", "\t", "\r", ":", ": ", "#", " #", "- ", "? ", "\"", "'", "\\",
    "é", "😀", "{", "}", "[", "]", ",", "&x ", "*x", "!", "|", ">", "%", "---", "...", "<<", "~", "1",
];

fn generate_text(random: &mut SeededRandom) -> String {
    (0..random.choose(&[0, 1, 2, 4, 12])).map(|_| random.choose(FRAGMENTS)).collect()
}

fn generate_value(random: &mut SeededRandom, depth: usize) -> Value {
    match random.next_below(if depth == 0 { 3 } else { 6 }) {
        0 => random.choose(&[json!(null), json!(true), json!(-7), json!(u64::MAX), json!(1e-9)]),
        1 | 2 => generate_text(random).into(),
        3 => (0..random.next_below(4)).map(|_| generate_value(random, depth - 1)).collect(),
        _ => (0..random.next_below(4))
            .map(|_| (generate_text(random), generate_value(random, depth - 1)))
            .collect(),
    }
}

/// Returns the text that follows `-` or `:` in a collection at `column`, in randomly chosen styles.
fn serialize_yaml(random: &mut SeededRandom, value: &Value, column: usize) -> String {
    let step = 1 + random.next_below(4);
    let (inner, margin) = (column + step, " ".repeat(column + step));
    let opening = random.choose(&["\n", " # note\n", "\n\n"]).to_owned();
    match value {
        _ if random.next_below(5) == 0 => {
            format!(" {}\n", format!("{value:#}").replace('\n', &format!("\n{margin}")))
        }
        Value::Array(items) if !items.is_empty() => items.iter().fold(opening, |text, item| {
            text + &margin + "-" + &serialize_yaml(random, item, inner)
        }),
        Value::Object(members) if !members.is_empty() => {
            members.iter().fold(opening, |text, (key, member)| {
                let key = match random.next_below(3) {
                    0 => format!("?{}{margin}", serialize_yaml(random, &json!(key), inner)),
                    _ => json!(key).to_string(),
                };
                text + &margin + &key + ":" + &serialize_yaml(random, member, inner)
            })
        }
        Value::String(text) if !text.contains(['\n', '\r']) => {
            format!(" '{}'\n", text.replace('\'', "''"))
        }
        Value::String(text) if !text.contains('\r') => {
            let lines: String = text.lines().map(|line| format!("{margin}{line}\n")).collect();
            format!(" |{step}{}\n{lines}", if text.ends_with('\n') { "+" } else { "-" })
        }
        other => format!(" {other}\n"),
    }
}

#[test]
fn values_round_trip_in_every_style() {
    let mut random = SeededRandom(1);
    for _ in 0..1500 {
        let value = generate_value(&mut random, 4);
        assert_parses_to(&[(
            &format!("root:{}", serialize_yaml(&mut random, &value, 0)),
            json!({"root": value}),
        )]);
        assert_eq!(
            heddle::format::document::parse_user_json("f", value.to_string().as_bytes()).unwrap(),
            value
        );
    }
}

#[test]
fn random_text_parses_or_fails_with_a_location() {
    let mut random = SeededRandom(2);
    for _ in 0..20_000 {
        let text = generate_text(&mut random) + &generate_text(&mut random);
        match Document::from_bytes("f", text.as_bytes(), Format::Yaml) {
            Ok(document) => {
                let value = document.root().to_value();
                assert_eq!(parse_yaml(value.to_string()), Ok(value), "{text:?}");
            }
            Err(error) => assert!(error.location().is_some(), "{text:?}"),
        }
        let strict = serde_json::from_str::<Value>(&text).ok();
        assert_eq!(
            heddle::format::document::parse_user_json("f", text.as_bytes()).ok(),
            strict,
            "{text:?}"
        );
    }
}
