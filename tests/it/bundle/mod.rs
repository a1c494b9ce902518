//! Packing, inspecting and running bundles.

mod cache;
mod credentials;
mod inspect;
mod opening;
mod packing;
mod programs;
mod standalone;
mod symlinks;

use crate::support::tar::TarBuilder;
use crate::support::*;

/// Packs the files of [`create_author_environment`].
pub const PACK: &str = "bundle flow.json --tools-dir tools";

/// Returns an environment with `flow.json`, whose one tool prints the files in `data`.
pub fn create_author_environment() -> TestEnvironment {
    let env = TestEnvironment::new();
    env.write_json("flow.json", &build_demo_flow([build_tool_node("look")]));
    env.write_tool("look", r#"echo "{\"saw\": \"$(cat data/* 2>/dev/null)\"}""#);
    env
}

/// Like [`create_author_environment`], with `demo.heddle` packed with the additional `flags`.
pub fn create_packed_environment(flags: &str) -> TestEnvironment {
    let env = create_author_environment();
    env.write_file("data/a", "packed");
    env.heddle_command(PACK).args(flags).run().assert_success();
    env
}

pub fn read_bytes(env: &TestEnvironment, name: &str) -> Vec<u8> {
    std::fs::read(env.path(name)).unwrap()
}

#[track_caller]
pub fn inspect_bundle(env: &TestEnvironment, name: &str) -> Value {
    env.heddle_command("inspect --json").arg(name).run().assert_success().parse_stdout()
}

pub fn list_packed_files(env: &TestEnvironment, name: &str) -> Vec<String> {
    let files = inspect_bundle(env, name)["files"].take();
    files.as_array().unwrap().iter().map(|file| file["path"].as_str().unwrap().into()).collect()
}

/// Returns a minimal valid bundle, with `fields` merged into its manifest.
pub fn build_handmade_bundle(fields: Value) -> TarBuilder {
    let manifest = json!({"format": 1, "name": "hand", "flow": "f.json"}).with(fields);
    TarBuilder::default()
        .add_file("heddle.json", manifest.to_string())
        .add_file("f.json", build_demo_flow([]).to_string())
}

/// Asserts that packing with `flags` fails with `messages`, and creates no file.
#[track_caller]
pub fn assert_pack_fails(env: &TestEnvironment, flags: &str, messages: &[&str]) -> CommandOutput {
    let before = env.list_directory(".");
    let output = env.heddle_command(PACK).args(flags).run().assert_fails_with(messages);
    assert_eq!(env.list_directory("."), before);
    output
}
