//! Sources that are URLs or library names, and cached downloads.

use crate::bundle::{
    PACK, create_author_environment, create_packed_environment, inspect_bundle, read_bytes,
};
use crate::support::model::{MockServer, Reply};
use crate::support::*;

/// Serves the files of the work directory, ignoring the query.
fn serve_directory(env: &TestEnvironment) -> MockServer {
    let directory = env.work_directory.clone();
    MockServer::with_handler(move |request| {
        match std::fs::read(directory.join(request.path[1..].split('?').next().unwrap())) {
            Ok(file) => Reply::http(200, &[], file),
            Err(_) => Reply::http(404, &[], "<html>"),
        }
    })
}

fn list_request_paths(server: &MockServer) -> Vec<String> {
    server.get_requests().into_iter().map(|request| request.path).collect()
}

fn build_redirect(to: &str) -> Reply {
    Reply::http(302, &[("Location", to)], "")
}

fn build_response_head(header: &str) -> Vec<u8> {
    format!("HTTP/1.1 200 OK\r\n{header}\r\n\r\n").into()
}

fn build_run_command(env: &TestEnvironment, server: &MockServer) -> TestCommand {
    env.heddle_command("run").arg(format!("{}/demo.heddle", server.url))
}

#[test]
fn each_command_requests_the_url_once_and_unchanged() {
    let env = create_packed_environment("--mount data");
    let server = serve_directory(&env);
    let url = format!("{}/demo.heddle?token=a%2Fb", server.url);
    for command in ["validate", "doctor", "inspect", "init new --from"] {
        env.heddle_command(command).arg(&url).run().assert_success();
    }
    assert!(env.list_directory(&env.home).is_empty());
    assert_eq!(env.heddle_command("run").arg(&url).run().parse_final_state()["saw"], "packed");
    assert_eq!(list_request_paths(&server), ["/demo.heddle?token=a%2Fb"; 5]);
    assert!(env.list_directory(&env.temp_directory).is_empty());
}

#[test]
fn only_a_bundle_url_is_fetched() {
    let env = create_author_environment();
    let server = serve_directory(&env);
    for path in ["flow.json", "flow.json?x.heddle"] {
        env.heddle_command("run")
            .arg(format!("{}/{path}", server.url))
            .run()
            .assert_fails_with(&["flow.json", ".heddle"]);
    }
    env.heddle_command("run s3://bucket/demo.heddle")
        .run()
        .assert_fails_with(&["s3://bucket", "https://"]);
    assert!(list_request_paths(&server).is_empty());
}

#[test]
fn twenty_redirects_are_followed_and_no_more() {
    let env = create_packed_environment("");
    let after = |hops| {
        let bundle = Reply::http(200, &[], read_bytes(&env, "demo.heddle"));
        build_run_command(
            &env,
            &MockServer::with_replies((0..hops).map(|_| build_redirect("../blob")).chain([bundle])),
        )
        .run()
    };
    after(20).assert_success();
    after(21).assert_fails_with(&["demo.heddle", "redirects"]);
    build_run_command(&env, &MockServer::with_replies([build_redirect("file:///demo.heddle")]))
        .run()
        .assert_fails_with(&["redirect"]);
}

#[test]
fn an_invalid_response_is_rejected_with_the_url() {
    let env = create_packed_environment("");
    let bundle = read_bytes(&env, "demo.heddle");
    for (reply, message) in [
        (Reply::http(503, &[], &bundle), "503"),
        (Reply::http(200, &[], "<html>"), "not a bundle"),
        (Reply::Raw([build_response_head("Content-Length: 99999"), bundle].concat()), "truncated"),
        (Reply::Stall(build_response_head("Content-Length: 999999999999")), "--max-unpack-bytes"),
    ] {
        let server = MockServer::with_replies([reply]);
        build_run_command(&env, &server)
            .run()
            .assert_fails_with(&[&format!("{}/demo.heddle", server.url), message]);
        assert_eq!(server.get_requests().len(), 1);
    }
}

#[test]
fn an_endless_body_is_rejected_at_the_limit() {
    let env = TestEnvironment::new();
    let server = MockServer::with_replies([Reply::Stall(
        [build_response_head("Server: x"), vec![0; 81 << 20]].concat(),
    )]);
    build_run_command(&env, &server)
        .args("--max-unpack-bytes 1")
        .run()
        .assert_fails_with(&["--max-unpack-bytes"]);
    assert!(env.list_directory(&env.temp_directory).is_empty());
}

#[test]
fn an_idle_download_times_out() {
    let env = TestEnvironment::new().env("HEDDLE_FETCH_TIMEOUT", "0.1");
    for start in [Vec::new(), build_response_head("Content-Length: 9")] {
        let server = MockServer::with_replies([Reply::Stall(start)]);
        build_run_command(&env, &server)
            .run()
            .assert_fails_with(&["demo.heddle", "HEDDLE_FETCH_TIMEOUT"]);
    }
}

#[test]
fn a_terminal_shows_a_bar_until_ctrl_c() {
    use std::io::Write;
    let env = TestEnvironment::new().env("TERM", "xterm");
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/demo.heddle", listener.local_addr().unwrap());
    let mut running = env.heddle_command("run").arg(url).start_on_terminal();
    let mut stream = listener.accept().unwrap().0;
    stream.write_all(&build_response_head("Content-Length: 300000000")).unwrap();
    let send_chunk =
        || stream.write_all(&[0; 4096]).is_err() || running.get_stderr().contains(" MB");
    wait_until(send_chunk, || "the bar".into());
    running
        .write_stdin("\x03")
        .wait_for_exit()
        .assert_exit_code(130)
        .assert_stderr_contains(&["Downloading [", "of 300.0 MB"]);
    assert!(env.list_directory(&env.temp_directory).is_empty());
}

#[test]
fn https_needs_a_trusted_certificate_and_never_falls_back_to_http() {
    let env = create_packed_environment("");
    let plain = serve_directory(&env);
    let bundle = Reply::http(200, &[], read_bytes(&env, "demo.heddle"));
    let server =
        MockServer::with_replies([build_redirect("/blob"), bundle, build_redirect(&plain.url)]);
    let Some((_relay, config)) = crate::http::behind_tls(&env, &server, "") else { return };
    let url = format!("{}/demo.heddle", config["url"].as_str().unwrap());
    let run = || env.heddle_command("run").arg(&url);
    run().run().assert_fails_with(&[&url, "certificate"]);
    run().env("CURL_CA_BUNDLE", "cert.pem").run().assert_success();
    run().env("CURL_CA_BUNDLE", "cert.pem").run().assert_fails_with(&[&url, "https to http"]);
    assert!(list_request_paths(&plain).is_empty());
}

#[test]
fn a_local_file_takes_precedence_over_a_library_entry() {
    let env = create_packed_environment("--mount data");
    env.write_file(env.library.join("demo.heddle"), read_bytes(&env, "demo.heddle"));
    assert_eq!(env.heddle_command("run demo").run().parse_final_state()["saw"], "packed");
    env.heddle_command(PACK).args("-o demo").run().assert_success();
    assert_eq!(env.heddle_command("run demo").run().parse_final_state()["saw"], "");
    // A library directory replaces the built-in entries too.
    env.heddle_command("run log-digest")
        .run()
        .assert_fails_with(&["log-digest", env.library.to_str().unwrap()]);
    env.heddle_command("run").arg("").run().assert_fails_with(&["empty"]);
}

#[test]
fn a_directory_is_listed_with_versions_and_summaries() {
    let env = create_author_environment();
    env.write_json(
        "bundle.json",
        &json!({"flow": "flow.json", "toolsDir": "tools", "version": "1.2", "summary": "Looks"}),
    );
    env.heddle_command("bundle . -o").arg(env.library.join("zeta.heddle")).run().assert_success();
    for name in ["broken.heddle", "zeta.heddle.sig", "sub.heddle/x"] {
        env.write_file(env.library.join(name), "");
    }
    assert_eq!(
        env.heddle_command("library").run().assert_success().stdout,
        "broken\nzeta    1.2  Looks\n"
    );
    env.heddle_command("library")
        .env("HEDDLE_LIBRARY", "absent")
        .run()
        .assert_fails_with(&["HEDDLE_LIBRARY", "absent"]);
}

#[test]
fn a_library_may_be_a_url() {
    let env = create_packed_environment("");
    env.write_file("bundles/tidy.heddle", read_bytes(&env, "demo.heddle"));
    let server = serve_directory(&env);
    let env = env.env("HEDDLE_LIBRARY", format!("{}/bundles/", server.url));
    env.heddle_command("run tidy")
        .run()
        .assert_success()
        .assert_stderr_contains(&[&format!("{}/bundles/tidy.heddle", server.url)]);
    env.heddle_command("run absent").run().assert_fails_with(&["absent", &server.url, "404"]);
    env.heddle_command("run ../tidy").run().assert_fails_with(&["../tidy"]);
    env.heddle_command("library").run().assert_fails_with(&["cannot be listed"]);
    assert_eq!(list_request_paths(&server), ["/bundles/tidy.heddle", "/bundles/absent.heddle"]);
}

#[test]
fn a_digest_and_a_signature_cover_a_download() {
    let env = create_packed_environment("");
    let server = serve_directory(&env);
    let digest = inspect_bundle(&env, "demo.heddle")["sha256"].take();
    build_run_command(&env, &server)
        .flag("--sha256", digest.as_str().unwrap())
        .run()
        .assert_success();
    build_run_command(&env, &server)
        .flag("--sha256", "f".repeat(64))
        .run()
        .assert_fails_with(&[digest.as_str().unwrap()]);
    if is_program_missing("ssh-keygen") {
        return;
    }
    env.program_command("ssh-keygen")
        .args("-t ed25519 -f key")
        .flag("-N", "")
        .run()
        .assert_success();
    env.write_file("allowed", format!("release {}", env.read_file("key.pub")));
    let env = env.env("HEDDLE_SIGNERS", "allowed");
    build_run_command(&env, &server).run().assert_fails_with(&["demo.heddle.sig", "404"]);
    env.heddle_command("sign demo.heddle --key key").run().assert_success();
    build_run_command(&env, &server)
        .run()
        .assert_success()
        .assert_stderr_contains(&["signed by release"]);
    let request_count = server.get_requests().len();
    build_run_command(&env, &server)
        .arg("--offline")
        .run()
        .assert_success()
        .assert_stderr_contains(&["signed by release"]);
    assert_eq!(server.get_requests().len(), request_count);
    for library in [server.url.as_str(), "."] {
        env.heddle_command("run demo")
            .env("HEDDLE_LIBRARY", library)
            .run()
            .assert_success()
            .assert_stderr_contains(&["signed by release"]);
    }
}

/// Returns the value of the header `name` in each request to `server`, or "-".
fn list_header_values(server: &MockServer, name: &str) -> Vec<String> {
    server
        .get_requests()
        .iter()
        .map(|request| request.get_header(name).unwrap_or("-").into())
        .collect()
}

fn pack_version(env: &TestEnvironment, text: &str) -> Vec<u8> {
    env.write_file("data/a", text);
    env.heddle_command(PACK).args("--mount data").run().assert_success();
    read_bytes(env, "demo.heddle")
}

/// Returns a reply that promises all of `body` from `start`, but ends at `end`.
fn build_partial_reply(etag: &str, body: &[u8], start: usize, end: usize) -> Reply {
    let (status, size) = (if start > 0 { 206 } else { 200 }, body.len());
    let head = format!(
        "HTTP/1.1 {status} OK\r\nETag: {etag}\r\nConnection: close\r\nContent-Length: {}\r\nContent-Range: bytes {start}-{}/{size}\r\n\r\n",
        size - start,
        size - 1
    );
    Reply::Raw([head.as_bytes(), &body[start..end]].concat())
}

#[test]
fn a_cached_download_is_revalidated_and_used_without_a_request_only_offline() {
    let env = create_author_environment();
    let (old, new) = (pack_version(&env, "old"), pack_version(&env, "new"));
    let server = MockServer::with_replies([
        Reply::http(200, &[("ETag", "\"1\"")], old),
        Reply::http(304, &[], ""),
        Reply::http(200, &[("ETag", "\"2\"")], new),
        Reply::http(503, &[], ""),
    ]);
    let run = |flags| build_run_command(&env, &server).args(flags).run();
    run("--offline").assert_fails_with(&["not in the cache"]);
    for expected in ["old", "old", "new"] {
        assert_eq!(run("").parse_final_state()["saw"], expected);
    }
    run("").assert_fails_with(&["503"]);
    assert_eq!(run("--offline").parse_final_state()["saw"], "new");
    env.heddle_command("inspect --offline")
        .arg(format!("{}/demo.heddle", server.url))
        .run()
        .assert_success();
    assert_eq!(list_header_values(&server, "if-none-match"), ["-", "\"1\"", "\"1\"", "\"2\""]);
}

#[test]
fn a_validator_applies_only_to_the_resource_that_it_came_from() {
    let env = create_author_environment();
    let (first, second) = (pack_version(&env, "first"), pack_version(&env, "second"));
    let headers = [("Last-Modified", "Mon, 04 Jan 2027 10:00:00 GMT")];
    let server = MockServer::with_replies([
        build_redirect("/v2"),
        Reply::http(200, &headers, first),
        build_redirect("/v1"),
        Reply::http(304, &[], ""),
        build_redirect("/v1"),
        Reply::http(200, &headers, second),
    ]);
    for expected in ["first", "second"] {
        assert_eq!(build_run_command(&env, &server).run().parse_final_state()["saw"], expected);
    }
    assert_eq!(list_header_values(&server, "if-modified-since")[3..], [headers[0].1, "-", "-"]);
}

#[test]
fn an_interrupted_download_resumes_in_the_same_run_and_in_the_next() {
    let env = create_author_environment();
    let bundle = pack_version(&env, "whole");
    let server = MockServer::with_replies([
        build_partial_reply("\"1\"", &bundle, 0, 100),
        build_partial_reply("\"1\"", &bundle, 100, 200),
        Reply::http(503, &[], ""),
        build_partial_reply("\"1\"", &bundle, 200, bundle.len()),
    ]);
    build_run_command(&env, &server).run().assert_fails_with(&["503"]);
    let digest = inspect_bundle(&env, "demo.heddle")["sha256"].take();
    let output = build_run_command(&env, &server).flag("--sha256", digest.as_str().unwrap()).run();
    assert_eq!(output.parse_final_state()["saw"], "whole");
    assert_eq!(
        list_header_values(&server, "range"),
        ["-", "bytes=100-", "bytes=200-", "bytes=200-"]
    );
    assert_eq!(list_header_values(&server, "if-range")[3], "\"1\"");
}

#[test]
fn a_download_restarts_if_the_resource_changed_or_the_cached_copy_is_corrupt() {
    let env = create_author_environment();
    let (old, new) = (pack_version(&env, "old"), pack_version(&env, "new"));
    let server = MockServer::with_replies([
        build_partial_reply("\"1\"", &old, 0, 100),
        // This server ignores If-Range.
        build_partial_reply("\"2\"", &new, 100, new.len()),
        Reply::http(200, &[("ETag", "\"2\"")], &new[..200]),
        Reply::http(200, &[("ETag", "\"2\"")], &new),
    ]);
    build_run_command(&env, &server).run().assert_fails_with(&["corrupt"]);
    assert_eq!(build_run_command(&env, &server).run().parse_final_state()["saw"], "new");
    assert_eq!(list_header_values(&server, "if-none-match"), ["-"; 4]);
}
