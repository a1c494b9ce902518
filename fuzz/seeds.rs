//! Writes the seed inputs of every target to `corpus/` in the working directory.

use std::fs;

use heddle::format::archive::{ArchivePath, Writer};
use heddle_fuzz::sample::{DOCUMENTS, validate_bundle};
use heddle_fuzz::server;
use heddle_fuzz::tar::{self, Header, TarBuilder};
use serde_json::json;

fn main() {
    // The seed is one harmless file, so the fuzzer has to find each attack itself.
    write_seeds("extract", &[&[255, 0, 0, 0, 1, 26, 0]]);
    write_seeds("structure", &[&[0], &[1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11].repeat(20)]);
    write_archive_seeds();
    write_document_seeds();
    write_response_seeds();
    write_request_seeds();
}

fn write_seeds(target: &str, inputs: &[&[u8]]) {
    fs::create_dir_all(format!("corpus/{target}")).unwrap();
    for (number, input) in inputs.iter().enumerate() {
        fs::write(format!("corpus/{target}/seed-{number}"), input).unwrap();
    }
}

fn write_archive_seeds() {
    let uncompressed = TarBuilder::default()
        .add_directory("./")
        .add_directory("a/")
        .add_file("a/b", "text")
        .finish();
    let pax = TarBuilder::default()
        .add_pax_header("path", "long/name")
        .add_pax_header("size", "1")
        .add_file("c", "x")
        .finish();
    let gnu = TarBuilder::default()
        .add_long_name("long/name")
        .add_entry(Header::new("c", 0, 0).with_gnu_magic(), "")
        .finish();
    let prefixed =
        TarBuilder::default().add_entry(Header::new("c", b'0', 0).with_prefix("a/b"), "").finish();
    write_seeds("tar", &[&uncompressed, &pax, &gnu, &prefixed]);

    let mut fields = tar::gzip_stored(&uncompressed);
    fields[3] = 4 | 8 | 16;
    fields.splice(10..10, *b"\x02\0xyname\0comment\0");
    let members = [
        tar::gzip_stored(&uncompressed[..700]),
        tar::gzip_stored(&uncompressed[700..]),
        vec![0; 9],
    ]
    .concat();
    let large = pack_files(600_000);
    write_seeds("gzip", &[&pack_files(100), &large, &fields, &members]);

    let (first, index) = large.split_at(large.len() - tar::build_index_member(&[0; 3]).len());
    let lengths = index[16..28].chunks(4).flat_map(|length| &length[..2]);
    write_seeds(
        "chunks",
        &[&lengths.chain(&first[10..first.len() - 8]).copied().collect::<Vec<_>>()],
    );
}

/// Returns an archive of three files of `size` bytes, from heddle's writer.
fn pack_files(size: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut writer = Writer::new(&mut bytes).unwrap();
    for name in ["a", "b/c", &"n".repeat(120)] {
        let path = ArchivePath::new(name).unwrap();
        writer
            .append_file(&path, size as u64, false, &mut &vec![name.len() as u8; size][..])
            .unwrap();
    }
    writer.finish().unwrap();
    bytes
}

fn write_document_seeds() {
    validate_bundle(&[]).expect("the documents are valid together");
    let [manifest, plugin, flow] = DOCUMENTS.each_ref().map(|(_, text)| text.as_bytes());
    write_seeds("manifest", &[manifest, plugin]);
    write_seeds("spec", &[flow]);
    let blocks = "%YAML 1.2\n---\nbase: &b {a: 1, b: [x, 'y''s', \"\\u00e9\"]}\nuse:\n  <<: *b\n  \
                  ? k\n  : !!str 0x1f # note\nlist:\n- - ~\n- a: -1.5e3\n...\n";
    let scalars =
        "\u{feff}kept: |+2\r\n   text\r\n\r\nfolded: >-\r\n  a\r\n  b\r\nplain: a\r\n  b\r\n";
    write_seeds("yaml", &[blocks.as_bytes(), scalars.as_bytes(), manifest]);
}

fn write_response_seeds() {
    let sized =
        "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 2\r\nA: b\r\n c\r\n\r\nhi";
    let chunked =
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2;x\r\nhi\r\n0\r\nT: t\r\n\r\n";
    let urls = ["https://user:word@[::1]:8/a/../b?c#d", "../x y"].map(str::as_bytes);
    write_seeds("http", &[sized.as_bytes(), chunked.as_bytes(), urls[0], urls[1]]);

    let call = json!({"index": 0, "id": "1", "function": {"name": "f", "arguments": "{}"}});
    let message = json!({"content": "<think>a</think>b", "tool_calls": [call]});
    let reply =
        |key: &str| json!({"choices": [{key: message, "finish_reason": "stop"}]}).to_string();
    let stream =
        format!(": hi\nevent: e\r\ndata: {0}\n\ndata: {0}\n\ndata: [DONE]\n\n", reply("delta"));
    write_seeds("events", &[stream.as_bytes(), reply("message").as_bytes()]);
}

fn write_request_seeds() {
    let seeds = server::list_seed_requests();
    // The route's byte is offset, because a NUL byte separates the requests of one input.
    let mut inputs: Vec<_> = seeds
        .iter()
        .map(|(route_index, header_lines, body)| {
            let route_byte = route_index + server::ROUTES.len() as u8;
            format!("{}{header_lines}\n{body}", route_byte as char).into_bytes()
        })
        .collect();
    inputs.push(inputs[1..3].join(&0));
    write_seeds("serve", &inputs.iter().map(Vec::as_slice).collect::<Vec<_>>());

    let mcp_seeds = seeds.iter().filter(|seed| server::ROUTES[usize::from(seed.0)] == "POST /mcp");
    let mut messages: Vec<_> = mcp_seeds.map(|seed| seed.2.to_string()).collect();
    let question = &seeds.last().unwrap().2;
    let mut answer = question.clone();
    answer["params"]["requestState"] = "STATE".into();
    answer["params"]["inputResponses"]["question"] =
        serde_json::json!({"action": "accept", "content": {"text": "a"}});
    messages.push(format!("\n{}", messages.join("\n")));
    messages.push(format!("{question}\n{answer}\n{answer}"));
    write_seeds("mcp", &messages.iter().map(String::as_bytes).collect::<Vec<_>>());

    let chunked = format!(
        "POST http://a/v1/runs?stream=true&protocol=heddle HTTP/1.1\r\nAuthorization: Bearer {}\r\n\
         Expect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n\
         11;x\r\n{{\"bundle\":\"echo\"}}\r\n0\r\nT: t\r\n\r\n",
        server::TOKEN
    );
    let public = "OPTIONS * HTTP/1.1\r\nHost: localhost:1\r\nOrigin: http://localhost:1\r\n\r\n\
                  HEAD /healthz HTTP/1.0\r\nConnection: close\r\n\r\n";
    let listing = server::format_request("GET /v1/models/ech%6F", b"", b"");
    write_seeds("request", &[chunked.as_bytes(), public.as_bytes(), &listing]);
}
