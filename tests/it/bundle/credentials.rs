//! Credentials and Git LFS pointers, which do not pack.

use super::*;

const SECRET: &str = "Zq7Lm2Xv9Rt4BZq7Lm2Xv9Rt4BZq7Lm2Xv9Rt4BZq7Lm2Xv9Rt4BZq7Lm2Xv9Rt4";

fn format_pem(label: &str) -> String {
    format!("-----BEGIN {label}-----\n{SECRET}\n-----END {label}-----\n")
}

#[test]
fn one_error_names_every_credential_and_no_value() {
    let env = create_author_environment();
    let key = format_pem("OPENSSH PRIVATE KEY");
    let utf16_key = format!("\u{feff}{key}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let files: [(&str, Vec<u8>); 10] = [
        ("data/.env", SECRET.into()),
        ("data/deep/.ENV.production", SECRET.into()),
        ("data/.envrc", SECRET.into()),
        ("data/.git-credentials", SECRET.into()),
        ("data/.npmrc", format!("//registry.invalid/:_authToken={SECRET}").into()),
        (
            "data/chain.pem",
            (format_pem("CERTIFICATE").repeat(2000) + &key).replace('\n', "\r\n").into(),
        ),
        ("data/account.json", json!({"private_key": key}).to_string().into()),
        ("data/redirected", utf16_key),
        ("tools/.netrc", SECRET.into()),
        (".pgpass", SECRET.into()),
    ];
    files.iter().for_each(|(path, content)| drop(env.write_file(path, content)));
    let fields = json!({"url": "https://api.invalid", "http_method": "GET", "headers": {"X-Api-Key": SECRET}});
    env.write_json("flow.json", &build_demo_flow([build_node("ApiNode", "call").with(fields)]));
    let (flags, paths) = ("--mount data --mount .pgpass:database", files.map(|(path, _)| path));
    assert_pack_fails(&env, flags, &paths)
        .assert_stderr_contains(&["flow.json:", "X-Api-Key"])
        .assert_output_excludes(&[&SECRET[..12]]);

    let includes = "--include data --include tools/.netrc --include .pgpass --include flow.json";
    env.heddle_command(PACK).args(flags).args(includes).run().assert_success();
    assert_eq!(list_packed_files(&env, "demo.heddle").len(), paths.len() + 3);
}

#[test]
fn templates_and_files_of_installed_packages_are_not_credentials() {
    let env = create_author_environment();
    let key = format_pem("PRIVATE KEY");
    env.write_file("data/.env.example", "TOKEN=");
    env.write_file("data/.npmrc", "//registry.invalid/:_authToken=${NPM_TOKEN}");
    env.write_file("data/ca.pem", format_pem("CERTIFICATE"));
    env.write_file("data/node_modules/a/.env", "");
    env.write_file(
        "tools/lib/Py_Crypto-1.0.dist-info/RECORD",
        "crypto/test.pem,,\n../../bin/run,,\n",
    );
    env.write_executable("tools/lib/bin/run", "#!/home/someone/.venv/bin/python\n");
    for path in ["tools/node_modules/@a/b/test.pem", "tools/lib/crypto/test.pem"] {
        env.write_file(path, &key);
    }
    env.heddle_command(PACK).args("--mount data").run().assert_success();
    env.write_file("tools/lib/own/key.pem", &key);
    assert_pack_fails(&env, "", &["tools/lib/own/key.pem"]);
}

#[test]
fn a_project_with_a_credential_still_runs_from_its_directory() {
    let env = create_author_environment();
    env.write_file("data/.env", SECRET);
    env.write_json(
        "bundle.json",
        &json!({"flow": "flow.json", "toolsDir": "tools", "mounts": ["data"]}),
    );
    env.heddle_command("run .").run().assert_success();
    env.heddle_command("bundle .").run().assert_fails_with(&[
        "data/.env",
        "--exclude",
        "--include",
    ]);
}

#[test]
fn a_git_lfs_pointer_does_not_pack() {
    let env = create_author_environment();
    let pointer =
        format!("version https://git-lfs.github.com/spec/v1\noid sha256:{SECRET}\nsize 9\n");
    env.write_file("data/README.md", format!("A pointer looks like this:\n{pointer}"));
    env.heddle_command(PACK).args("--mount data").run().assert_success();
    env.write_file("data/prices.csv", pointer.replace('\n', "\r\n"));
    assert_pack_fails(&env, "--mount data", &["data/prices.csv", "git lfs pull"]);
}
