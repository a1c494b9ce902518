//! `push`, `pull` and `oci://` sources: against docker-registry, skopeo and oras, and against mocks
//! for what that registry does not do.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use heddle::base::base64::encode_base64;
use heddle::format::archive::Sha256;

use crate::support::model::{MockServer, RecordedRequest, Reply};
use crate::support::*;

const PASSWORD: &str = "registry-password";
/// The bcrypt hash of `PASSWORD`.
const HTPASSWD: &str = "user:$2y$04$BlusdE6KcfcpG9sqWzC1rOp3DpOs9bw4KYcM0e93z1aifM/cfbbRK";

/// Packs `demo.heddle`, whose run prints `version`, and returns its bytes.
fn pack_bundle(env: &TestEnvironment, version: &str) -> Vec<u8> {
    env.write_tool("version", &format!("echo '{}'", json!({"version": version})));
    env.write_json("flow.json", &build_demo_flow([build_tool_node("version")]));
    env.heddle_command("bundle flow.json --tools-dir tools -o demo.heddle").run().assert_success();
    read_bytes(env, "demo.heddle")
}

fn read_bytes(env: &TestEnvironment, name: &str) -> Vec<u8> {
    std::fs::read(env.path(name)).unwrap()
}

fn run_source(env: &TestEnvironment, arguments: &str) -> CommandOutput {
    env.heddle_command(&format!("run {arguments}")).run()
}

#[track_caller]
fn assert_runs_version(env: &TestEnvironment, arguments: &str, expected: &str) {
    assert_eq!(run_source(env, arguments).parse_final_state()["version"], expected);
}

fn create_environment() -> TestEnvironment {
    let env = TestEnvironment::new();
    let (config_directory, cache_directory) = (env.path("docker"), env.path("cache"));
    env.env("DOCKER_CONFIG", config_directory.display())
        .env("HEDDLE_CACHE_DIR", cache_directory.display())
}

fn encode_credentials(password: &str) -> String {
    encode_base64(format!("user:{password}").as_bytes())
}

fn log_in(env: &TestEnvironment, host: &str, password: &str) {
    env.write_json(
        "docker/config.json",
        &json!({"auths": {host: {"auth": encode_credentials(password)}}}),
    );
}

/// A docker-registry process on loopback that requires Basic authentication.
struct RealRegistry {
    process: Child,
    address: String,
}

impl RealRegistry {
    fn start(env: &TestEnvironment, tls: Value) -> Self {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let config = json!({
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": env.path("storage")}},
            "auth": {"htpasswd": {"realm": "test", "path": env.write_file("htpasswd", HTPASSWD)}},
            "http": {"addr": address, "tls": tls},
        });
        let mut command = Command::new("docker-registry");
        command.arg("serve").arg(env.write_json("registry.yml", &config));
        let process = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let registry = Self { process, address };
        wait_until(|| TcpStream::connect(&registry.address).is_ok(), || "the registry".into());
        registry
    }
}

impl Drop for RealRegistry {
    fn drop(&mut self) {
        let _ = self.process.kill().and(self.process.wait());
    }
}

fn run_program(env: &TestEnvironment, program: &str, arguments: &str) {
    env.program_command(program).args(arguments).run().assert_success();
}

#[test]
fn a_signed_bundle_survives_push_skopeo_and_pull() {
    if ["docker-registry", "skopeo", "ssh-keygen"].into_iter().any(is_program_missing) {
        return;
    }
    let env = create_environment();
    let registry = RealRegistry::start(&env, json!({}));
    let host = registry.address.clone();
    let bundle = pack_bundle(&env, "1");
    env.program_command("ssh-keygen")
        .args("-q -t ed25519 -f key -N")
        .arg("")
        .run()
        .assert_success();
    env.write_file("allowed", format!("release@example.org {}", env.read_file("key.pub")));
    env.heddle_command("sign demo.heddle --key key").run().assert_success();

    let push = || env.heddle_command(&format!("push demo.heddle oci://{host}/team/demo:v1")).run();
    push().assert_fails_with(&["401", "no credentials"]);
    log_in(&env, &host, "wrong-password");
    push().assert_fails_with(&["401", "credentials"]).assert_output_excludes(&["wrong-password"]);
    log_in(&env, &host, PASSWORD);
    let printed = push().assert_success().stdout;
    assert_eq!(push().stdout, printed);
    let digest = printed.trim().rsplit('@').next().unwrap();

    let copy = "--insecure-policy copy --authfile docker/config.json";
    run_program(
        &env,
        "skopeo",
        &format!("{copy} --src-tls-verify=false docker://{host}/team/demo:v1 oci-archive:demo.tar"),
    );
    run_program(
        &env,
        "skopeo",
        &format!("{copy} --dest-tls-verify=false oci-archive:demo.tar docker://{host}/site/demo"),
    );
    env.heddle_command(&format!("pull oci://{host}/site/demo -o copy.heddle --signers allowed"))
        .run()
        .assert_stdout_contains(&[digest]);
    assert_eq!(read_bytes(&env, "copy.heddle"), bundle);
    assert_runs_version(&env, "copy.heddle --signers allowed", "1");
    let by_name = env
        .heddle_command("run demo --signers allowed")
        .env("HEDDLE_LIBRARY", format!("oci://{host}/site/"));
    by_name.run().assert_success().assert_stderr_contains(&["release@example.org"]);

    std::fs::remove_file(env.path("demo.heddle.sig")).unwrap();
    pack_bundle(&env, "2");
    push().assert_success();
    let tag = format!("oci://{host}/team/demo:v1");
    assert_runs_version(&env, &tag, "2");
    run_source(&env, &format!("{tag} --signers allowed")).assert_fails_with(&["no signature"]);
    run_source(&env, &format!("oci://{host}/team/demo:v9")).assert_fails_with(&["404", "demo:v9"]);

    drop(registry);
    assert_runs_version(&env, &format!("oci://{host}/site/demo@{digest} --signers allowed"), "1");
    run_source(&env, &tag).assert_fails_with(&["--offline"]);
    assert_runs_version(&env, &format!("{tag} --offline"), "2");
    run_source(&env, &format!("oci://{host}/team/demo:v9 --offline"))
        .assert_fails_with(&["not in the cache"]);
}

/// oras is optional even in CI, because Debian does not package it.
#[test]
fn oras_and_heddle_read_what_the_other_pushed() {
    if is_program_missing("docker-registry") || Command::new("oras").output().is_err() {
        return eprintln!("skipped: needs docker-registry and oras");
    }
    let env = create_environment();
    let registry = RealRegistry::start(&env, json!({}));
    let (host, bundle) = (&registry.address, pack_bundle(&env, "1"));
    log_in(&env, host, PASSWORD);
    env.write_file("demo.heddle.sig", "a signature");
    env.heddle_command(&format!("push demo.heddle oci://{host}/a:v1")).run().assert_success();
    run_program(&env, "oras", &format!("pull --plain-http {host}/a:v1 -o from-oras"));
    run_program(
        &env,
        "oras",
        &format!("push --plain-http {host}/b:v1 flow.json demo.heddle demo.heddle.sig"),
    );
    std::fs::create_dir(env.path("from-heddle")).unwrap();
    env.heddle_command(&format!("pull oci://{host}/b:v1 -o from-heddle")).run().assert_success();
    for directory in ["from-oras", "from-heddle"] {
        assert_eq!(read_bytes(&env, &format!("{directory}/demo.heddle")), bundle);
        assert_eq!(env.read_file(format!("{directory}/demo.heddle.sig")), "a signature");
    }
}

/// Starts a proxy that connects every CONNECT request to `address`, and returns its URL.
fn start_tunnel(address: String) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            BufReader::new(&client).lines().find(|line| line.as_ref().unwrap().is_empty());
            let server = TcpStream::connect(&address).unwrap();
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
            for (source, target) in [(&client, &server), (&server, &client)] {
                let [mut source, mut target] = [source, target].map(|it| it.try_clone().unwrap());
                thread::spawn(move || io::copy(&mut source, &mut target));
            }
        }
    });
    url
}

#[test]
fn a_registry_that_is_not_on_loopback_is_reached_by_https() {
    if ["docker-registry", "openssl", "curl"].into_iter().any(is_program_missing) {
        return;
    }
    let env = create_environment();
    let options =
        "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout key -out cert";
    run_program(
        &env,
        "openssl",
        &format!("req -x509 {options} -addext subjectAltName=DNS:registry.invalid"),
    );
    let registry =
        RealRegistry::start(&env, json!({"certificate": env.path("cert"), "key": env.path("key")}));
    let env = env
        .env("https_proxy", start_tunnel(registry.address.clone()))
        .env("CURL_CA_BUNDLE", "cert");
    let mut state = 1u64;
    let noise = (0..400_000).flat_map(|_| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
        ((state >> 32) as u32).to_le_bytes()
    });
    env.write_file("tools/data/noise.bin", noise.collect::<Vec<_>>());
    let bundle = pack_bundle(&env, "1");
    log_in(&env, "https://registry.invalid/v1/", PASSWORD);
    env.heddle_command("push demo.heddle oci://registry.invalid/demo").run().assert_success();
    env.heddle_command("pull oci://registry.invalid/demo -o copy.heddle --no-cache")
        .run()
        .assert_success();
    assert!(bundle.len() > 1 << 20 && read_bytes(&env, "copy.heddle") == bundle);
}

/// Returns a manifest like those of `oras push`.
fn build_manifest(bundle: &[u8], title: &str) -> String {
    let layer = json!({
        "mediaType": "application/vnd.oci.image.layer.v1.tar",
        "digest": format!("sha256:{}", Sha256::hash_bytes(bundle)),
        "size": bundle.len(),
        "annotations": {"org.opencontainers.image.title": title},
    });
    json!({"schemaVersion": 2, "layers": [layer]}).to_string()
}

/// Starts a registry that serves `bundle` under every name, unless `intercept` gives a reply.
/// Returns it with the reference of a tag.
fn start_mock_registry(
    bundle: &[u8],
    title: &str,
    intercept: impl Fn(&RecordedRequest) -> Option<Reply> + Send + Sync + 'static,
) -> (MockServer, String) {
    let (manifest, bundle) = (build_manifest(bundle, title), bundle.to_vec());
    let server = MockServer::with_handler(move |request| {
        let body = if request.path.contains("/manifests/") { manifest.as_bytes() } else { &bundle };
        intercept(request).unwrap_or_else(|| Reply::http(200, &[], body))
    });
    let reference = format!("{}/demo:v1", server.url.replace("http", "oci"));
    (server, reference)
}

#[test]
fn a_token_reaches_only_the_registry_and_an_unchanged_tag_costs_one_request() {
    let env = create_environment();
    let bundle = pack_bundle(&env, "1");
    let (storage, _) = start_mock_registry(&bundle, "", |_| None);
    let token_service =
        MockServer::with_handler(|_| Reply::json(json!({"access_token": "bearer-token"})));
    let challenge = format!(r#"Bearer realm="{}/token",service="a,b""#, token_service.url);
    let blob_url = format!("{}/blob", storage.url);
    let (registry, reference) = start_mock_registry(&bundle, "demo.heddle", move |request| {
        if request.get_header("authorization") != Some("Bearer bearer-token") {
            return Some(Reply::http(401, &[("WWW-Authenticate", &challenge)], ""));
        }
        request.path.contains("/blobs/").then(|| Reply::http(307, &[("Location", &blob_url)], ""))
    });
    let host = registry.url.trim_start_matches("http://");
    let secret = json!({"Username": "user", "Secret": PASSWORD});
    env.write_executable(
        "bin/docker-credential-test",
        format!("#!/bin/sh\n[ \"$1 $(cat)\" = 'get {host}' ] && echo '{secret}'"),
    );
    let path = format!("{}:/usr/bin:/bin", env.path("bin").display());
    let env = env.env("PATH", path);
    env.write_json(
        "docker/config.json",
        &json!({"credsStore": "absent", "credHelpers": {host: "test"}}),
    );
    assert_runs_version(&env, &reference, "1");
    assert_eq!(storage.list_authorizations(), [""]);
    assert_eq!(
        token_service.list_authorizations(),
        [format!("Basic {}", encode_credentials(PASSWORD))]
    );
    assert_eq!(
        token_service.get_requests()[0].path,
        "/token?scope=repository%3Ademo%3Apull&service=a%2Cb"
    );

    let config =
        json!({"credsStore": "absent", "auths": {host: {"identitytoken": "refresh/token"}}});
    env.write_file("docker/config.json", format!("\u{feff}{config}\r\n"));
    run_source(&env, &reference)
        .assert_success()
        .assert_stderr_contains(&["docker-credential-absent"]);
    assert!(token_service.get_requests()[1].body.contains("refresh_token=refresh%2Ftoken"));
    assert_eq!((registry.get_requests().len(), storage.get_requests().len()), (3 + 1, 1));
}

#[test]
fn a_challenge_from_another_origin_is_not_answered() {
    let env = create_environment();
    let storage =
        MockServer::with_handler(|_| Reply::http(401, &[("WWW-Authenticate", "Basic")], ""));
    let location = storage.url.clone();
    let (registry, reference) = start_mock_registry(b"", "", move |_| {
        Some(Reply::http(302, &[("Location", &location)], ""))
    });
    log_in(&env, &registry.url, PASSWORD);
    run_source(&env, &reference).assert_fails_with(&["401"]);
    assert_eq!(storage.list_authorizations(), [""]);
}

#[test]
fn an_interrupted_blob_resumes() {
    let env = create_environment();
    let bundle = pack_bundle(&env, "1");
    let (bytes, is_first) = (bundle.clone(), AtomicBool::new(true));
    let (_registry, reference) = start_mock_registry(&bundle, "demo.heddle", move |request| {
        request.path.contains("/blobs/").then(|| {
            if is_first.swap(false, Relaxed) {
                let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", bytes.len());
                return Reply::Raw([head.as_bytes(), &bytes[..100]].concat());
            }
            assert_eq!(request.get_header("range"), Some("bytes=100-"));
            let range = format!("bytes 100-{}/{}", bytes.len() - 1, bytes.len());
            Reply::http(206, &[("Content-Range", &range)], &bytes[100..])
        })
    });
    assert_runs_version(&env, &reference, "1");
}

#[test]
fn content_that_does_not_match_its_digest_is_rejected() {
    let env = create_environment();
    let (other_bundle, bundle) = (pack_bundle(&env, "2"), pack_bundle(&env, "1"));
    let (_registry, reference) = start_mock_registry(&bundle, "demo.heddle", move |request| {
        request.path.contains("/blobs/").then(|| Reply::http(200, &[], &other_bundle))
    });
    let by_digest = reference.replace(":v1", &format!("@sha256:{}", "0".repeat(64)));
    for arguments in [&reference, &format!("{reference} --no-cache"), &by_digest] {
        env.heddle_command(&format!("pull {arguments} -o copy.heddle"))
            .run()
            .assert_fails_with(&["expected sha256:"]);
    }
    assert!(!env.exists("copy.heddle"));
}

#[test]
fn a_registry_cannot_choose_where_a_pull_writes() {
    let env = create_environment();
    let bundle = pack_bundle(&env, "1");
    std::fs::create_dir(env.path("empty")).unwrap();
    for title in ["../up.heddle", ".profile", "Makefile"] {
        let (_registry, reference) = start_mock_registry(&bundle, title, |_| None);
        env.heddle_command(&format!("pull {reference}"))
            .current_dir(env.path("empty"))
            .run()
            .assert_success();
        assert_eq!(env.list_directory("empty"), ["demo.heddle"]);
    }
}

#[test]
fn other_content_is_neither_pulled_nor_pushed() {
    let env = create_environment();
    let (_registry, reference) = start_mock_registry(b"layer", "", |_| None);
    run_source(&env, &reference).assert_fails_with(&["container image"]);
    let (registry, reference) = start_mock_registry(b"text", "notes.txt", |_| None);
    run_source(&env, &reference).assert_fails_with(&["notes.txt", "not a bundle"]);
    env.write_file("cut.heddle", &pack_bundle(&env, "1")[..100]);
    for name in ["flow.json", "cut.heddle"] {
        env.heddle_command(&format!("push {name} {reference}")).run().assert_fails_with(&[name]);
    }
    assert_eq!(registry.get_requests().len(), 2);
}

#[test]
fn plain_http_is_used_only_on_request() {
    let env = create_environment();
    let (proxy, _) = start_mock_registry(&pack_bundle(&env, "1"), "demo.heddle", |request| {
        (request.method == "CONNECT").then(|| Reply::http(403, &[], ""))
    });
    let env = env.env("all_proxy", &proxy.url);
    assert_runs_version(&env, "oci://registry.invalid/demo --plain-http", "1");
    assert_eq!(proxy.get_requests()[0].path, "http://registry.invalid/v2/demo/manifests/latest");
}
