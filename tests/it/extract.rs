//! One test per kind of invalid archive, and tests of the files that unpacking creates.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use heddle::format::archive::{self, ArchivePath, ByteSource, Entry, UnpackLimits};

use crate::support::tar::{self, Header, TarBuilder};
use crate::support::*;

const MAX_BYTES: u64 = UnpackLimits::MINIMUM.max_bytes;

/// Returns the entries of a bundle that runs.
fn build_valid_tar() -> TarBuilder {
    let manifest = json!({"format": 1, "name": "demo", "flow": "flow.json"});
    TarBuilder::default()
        .add_file("heddle.json", manifest.to_string())
        .add_file("flow.json", build_demo_flow([]).to_string())
}

/// Asserts that `validate` and `run` reject `bytes` with `messages`, and create no file.
#[track_caller]
fn assert_rejected(bytes: Vec<u8>, messages: &[&str]) {
    let env = TestEnvironment::new();
    env.write_file("bad.heddle", bytes);
    let siblings = env.list_directory(env.temp_directory.join(".."));
    for command in ["validate", "run"] {
        env.heddle_command(command)
            .arg("bad.heddle")
            .run()
            .assert_fails_with(messages)
            .assert_stderr_contains(&["bad.heddle"]);
        assert!(
            env.list_directory(&env.temp_directory).is_empty()
                && env.list_directory(env.temp_directory.join("..")) == siblings
        );
    }
}

/// Returns the reader's error, without unpacking `bytes`.
fn get_read_error(bytes: Vec<u8>, max_bytes: u64) -> Option<String> {
    let limits = UnpackLimits::MINIMUM.with_max_bytes(Some(max_bytes));
    let result = archive::read_archive(&ByteSource::from_bytes(bytes), limits, &mut |_, _| Ok(()));
    result.err().map(|error| error.to_string())
}

#[test]
fn a_valid_bundle_runs() {
    let env = TestEnvironment::new();
    env.write_file("good.heddle", build_valid_tar().finish_gzip());
    env.heddle_command("run good.heddle").run().assert_success();
}

#[test]
fn an_empty_file() {
    assert_rejected(Vec::new(), &["empty"]);
}

#[test]
fn a_tar_without_gzip() {
    assert_rejected(build_valid_tar().finish(), &["gzip"]);
}

#[test]
fn a_file_truncated_at_any_length() {
    let whole = TarBuilder::default().add_file("a", "b").finish_gzip();
    for length in 2..whole.len() {
        assert!(
            get_read_error(whole[..length].into(), 1).unwrap().contains("truncated"),
            "{length}"
        );
    }
}

#[test]
fn a_wrong_gzip_header_or_trailer() {
    let good = build_valid_tar().finish_gzip();
    let corruptions =
        [(2, "header"), (3, "header"), (good.len() - 8, "CRC-32"), (good.len() - 4, "length")];
    for (index, message) in corruptions {
        let mut bytes = good.clone();
        bytes[index] ^= 0x80;
        assert_rejected(bytes, &["corrupt", message]);
    }
}

#[test]
fn bytes_after_the_gzip_data() {
    assert_rejected(
        [build_valid_tar().finish_gzip(), b"\0\0more".into()].concat(),
        &["follow the gzip data"],
    );
}

#[test]
fn a_wrong_tar_checksum() {
    let mut bytes = build_valid_tar().finish();
    bytes[0] ^= 1;
    assert_rejected(tar::gzip_stored(&bytes), &["at byte 0", "checksum"]);
}

#[test]
fn a_size_that_is_no_number() {
    let header = Header::new("a", b'0', 0).with_field(124..136, "-1");
    assert_rejected(build_valid_tar().add_entry(header, "").finish_gzip(), &["invalid number"]);
}

#[test]
fn no_end_block() {
    assert_rejected(tar::gzip_stored(&build_valid_tar().0), &["end block"]);
    assert_rejected(
        tar::gzip_stored(&build_valid_tar().add_entry(Header::new("a", b'0', 600), "short").0),
        &["truncated"],
    );
}

#[test]
fn an_entry_after_the_end_block() {
    assert_rejected(
        TarBuilder(build_valid_tar().finish()).add_file("hidden", "x").finish_gzip(),
        &["non-zero bytes"],
    );
}

#[test]
fn a_name_that_escapes_the_root() {
    for name in ["../escaped", "a/../../escaped", "./../escaped", "..\\escaped"] {
        assert_rejected(build_valid_tar().add_file(name, "x").finish_gzip(), &["escaped"]);
    }
    assert_rejected(build_valid_tar().add_directory("../").finish_gzip(), &["\"..\""]);
}

#[test]
fn a_long_name_that_escapes_the_root() {
    let name = format!("{}/../../escaped", "d".repeat(110));
    assert_rejected(
        build_valid_tar().add_pax_header("path", &name).add_file("harmless", "x").finish_gzip(),
        &[&name],
    );
    assert_rejected(
        build_valid_tar().add_long_name(&name).add_file("harmless", "x").finish_gzip(),
        &[&name],
    );
    let split = Header::new("escaped", b'0', 0).with_prefix("..");
    assert_rejected(build_valid_tar().add_entry(split, "").finish_gzip(), &["../escaped"]);
}

#[test]
fn an_absolute_name() {
    let outside = TestEnvironment::new();
    let name = outside.path("escaped").display().to_string();
    assert_rejected(
        build_valid_tar().add_pax_header("path", &name).add_file("a", "x").finish_gzip(),
        &[&name, "absolute"],
    );
    assert_rejected(
        build_valid_tar()
            .add_pax_header("path", format!("./{name}"))
            .add_file("a", "x")
            .finish_gzip(),
        &[&name],
    );
    assert!(!outside.exists("escaped"));
}

#[test]
fn an_empty_or_dot_component() {
    for name in ["a//b", "a/./b", "././a", "a/", "."] {
        assert_rejected(build_valid_tar().add_file(name, "").finish_gzip(), &["component"]);
    }
}

#[test]
fn a_name_that_is_not_text() {
    assert_rejected(build_valid_tar().add_file(b"caf\xe9", "").finish_gzip(), &["caf", "UTF-8"]);
    assert_rejected(build_valid_tar().add_file("a\0b", "").finish_gzip(), &["NUL"]);
    assert_rejected(
        build_valid_tar().add_long_name("a\0b").add_file("a", "").finish_gzip(),
        &["NUL"],
    );
}

#[test]
fn a_name_too_long() {
    let named = |name: String| {
        build_valid_tar().add_pax_header("path", name).add_file("a", "").finish_gzip()
    };
    assert_eq!(get_read_error(named("d/".repeat(511) + "ab"), MAX_BYTES), None);
    assert_rejected(named("d/".repeat(512) + "a"), &["1024"]);
    assert_rejected(named("n".repeat(256)), &["255"]);
}

#[test]
fn an_entry_with_two_names() {
    assert_rejected(
        build_valid_tar()
            .add_long_name("one")
            .add_pax_header("path", "two")
            .add_file("a", "")
            .finish_gzip(),
        &["one", "two"],
    );
}

#[test]
fn a_long_name_without_an_entry() {
    assert_rejected(build_valid_tar().add_long_name("one").finish_gzip(), &["no entry"]);
}

#[test]
fn links_devices_and_pipes() {
    let kinds = [(b'1', "hard link"), (b'2', "symbolic link"), (b'3', "device"), (b'4', "device")];
    for (kind, word) in
        kinds.into_iter().chain([(b'6', "pipe"), (b'S', "sparse"), (b'7', "unknown")])
    {
        let odd = build_valid_tar()
            .add_typed_entry("long", b'K', "..")
            .add_entry(Header::new("odd", kind, 0).with_link(".."), "");
        assert_rejected(odd.add_file("odd/escaped", "x").finish_gzip(), &["\"odd\"", word]);
    }
}

#[test]
fn a_sparse_file_by_pax() {
    assert_rejected(
        build_valid_tar()
            .add_pax_header("GNU.sparse.major", "1")
            .add_file("holes", "")
            .finish_gzip(),
        &["holes", "sparse"],
    );
}

#[test]
fn a_pax_size_unlike_the_header() {
    let smuggled = TarBuilder::default().add_file("smuggled", "").0;
    assert_rejected(
        build_valid_tar().add_pax_header("size", "0").add_file("cover", smuggled).finish_gzip(),
        &["cover", "pax size"],
    );
}

#[test]
fn a_malformed_pax_header() {
    assert_rejected(
        build_valid_tar()
            .add_typed_entry("pax", b'x', "99 path=a\n")
            .add_file("a", "")
            .finish_gzip(),
        &["malformed"],
    );
}

#[test]
fn a_huge_extension_header() {
    for kind in *b"xgLK" {
        assert_rejected(
            build_valid_tar().add_entry(Header::new("huge", kind, (1 << 20) + 1), "").finish_gzip(),
            &["1 MiB"],
        );
    }
}

#[test]
fn one_file_twice() {
    assert_rejected(
        build_valid_tar().add_file("./flow.json", "{}").finish_gzip(),
        &["flow.json", "twice"],
    );
}

#[test]
fn a_file_that_is_also_a_directory() {
    let both = ["clash", "both a file and a directory"];
    assert_rejected(
        build_valid_tar().add_file("clash", "").add_file("clash/a/b", "").finish_gzip(),
        &both,
    );
    assert_rejected(
        build_valid_tar().add_file("clash/a/b", "").add_file("clash", "").finish_gzip(),
        &both,
    );
    assert_rejected(
        build_valid_tar().add_file("clash", "").add_directory("clash/").finish_gzip(),
        &both,
    );
}

#[test]
fn too_many_bytes() {
    let claim = build_valid_tar().add_entry(Header::new("bomb", b'0', MAX_BYTES), "").finish_gzip();
    assert_rejected(claim, &["bomb", "268435456", "--max-unpack-bytes"]);
    let endless = Header::new("bomb", b'0', 0)
        .with_field(124..136, b"\x80\0\0\0\xff\xff\xff\xff\xff\xff\xff\xff");
    assert!(
        get_read_error(build_valid_tar().add_entry(endless, "").finish_gzip(), u64::MAX - 1)
            .unwrap()
            .contains("limit")
    );
    let two = TarBuilder::default().add_file("a", "12").add_file("b", "345").finish_gzip();
    assert!(get_read_error(two.clone(), 5).is_none() && get_read_error(two, 4).is_some());
}

#[test]
fn too_many_entries_counting_implied_directories() {
    let deep = |tar: TarBuilder, top: usize| {
        tar.add_pax_header("path", format!("{top}{}", "/d".repeat(255))).add_file("f", "")
    };
    let full = (0..UnpackLimits::MINIMUM.max_entries / 256).fold(TarBuilder::default(), deep);
    assert_eq!(get_read_error(full.clone().finish_gzip(), 0), None);
    assert!(get_read_error(full.add_directory("more").finish_gzip(), 0).unwrap().contains("32768"));
}

#[test]
fn too_many_bytes_of_names() {
    let directory = format!("{}/", "d".repeat(250)).repeat(4);
    let named = |tar: TarBuilder, number| {
        tar.add_pax_header("path", format!("{directory}{number}")).add_file("f", "")
    };
    assert!(
        get_read_error((0..8400).fold(TarBuilder::default(), named).finish_gzip(), 0)
            .unwrap()
            .contains("8388608")
    );
}

#[test]
fn a_bomb_of_padding() {
    let zeros = vec![0; 1 << 20];
    let member = tar::build_gzip_member(&miniz_oxide::deflate::compress_to_vec(&zeros, 1), &zeros);
    assert!(get_read_error(member.repeat(81), 0).unwrap().contains("80 MiB for headers"));
}

#[test]
fn a_file_too_large_to_be_a_bundle() {
    let env = TestEnvironment::new();
    let file = fs::File::options()
        .write(true)
        .open(env.write_file("huge.heddle", build_valid_tar().finish_gzip()));
    file.unwrap().set_len(400 << 20).unwrap();
    env.heddle_command("validate huge.heddle --max-unpack-bytes 268435456")
        .run()
        .assert_fails_with(&["268435456", "--max-unpack-bytes"]);
}

#[test]
fn millions_of_empty_blocks() {
    let bytes = tar::build_gzip_member(&b"\0\0\0\xff\xff".repeat(2_200_000), b"");
    assert!(get_read_error(bytes, 0).unwrap().contains("empty gzip blocks"));
}

#[test]
fn control_characters_in_a_rejected_name_are_escaped() {
    assert_rejected(
        build_valid_tar().add_file("../\x1b[2J\n", "").finish_gzip(),
        &["../\\u{1b}[2J\\n"],
    );
}

/// This simulates two names that collide on a case-insensitive file system.
#[test]
fn an_existing_name_is_neither_overwritten_nor_followed() {
    let env = TestEnvironment::new();
    env.write_file("root/file", "first");
    env.write_file("root/directory/kept", "");
    symlink("../target", env.path("root/link")).unwrap();
    for name in ["file", "directory", "link"].map(|name| ArchivePath::new(name).unwrap()) {
        for entry in [Entry::new_file(name.clone(), 6, false), Entry::new_directory(name)] {
            let error =
                archive::unpack_entry(&env.path("root"), &entry, &mut &b"second"[..], &|_| Ok(()));
            assert!(error.unwrap_err().message().contains("an earlier entry"));
        }
    }
    assert!(env.read_file("root/file") == "first" && !env.exists("target"));
}

#[test]
fn only_the_execute_bit_survives() {
    let env = TestEnvironment::new();
    let modes = [("directory", b'5', 0o3700), ("program", b'0', 0o6001), ("data", b'0', 0o666)];
    let add = |tar: TarBuilder, (name, kind, mode)| {
        tar.add_entry(Header::new(name, kind, 0).with_mode(mode), "")
    };
    let source =
        ByteSource::from_bytes(modes.into_iter().fold(TarBuilder::default(), add).finish_gzip());
    archive::read_archive(&source, UnpackLimits::MINIMUM, &mut |entry, bytes| {
        archive::unpack_entry(&env.work_directory, entry, bytes, &|_| Ok(()))
    })
    .unwrap();
    let mode = |name| env.path(name).metadata().unwrap().permissions().mode() & 0o7777;
    assert_eq!(["directory", "program", "data"].map(mode), [0o755, 0o755, 0o644]);
}

#[test]
fn default_limits_scale_with_the_archive() {
    let env = TestEnvironment::new();
    let deep = |tar: TarBuilder, top: usize| {
        tar.add_pax_header("path", format!("{top}{}", "/d".repeat(255))).add_file("f", "")
    };
    let archive = (0..130).fold(build_valid_tar(), deep).finish_gzip();
    let path = env.write_file("many.heddle", archive);
    env.heddle_command("validate many.heddle").run().assert_fails_with(&["32768"]);
    // Zero padding after the gzip data is valid, and counts toward the size.
    fs::File::options().write(true).open(path).unwrap().set_len(4_000_000).unwrap();
    env.heddle_command("validate many.heddle").run().assert_success();
}
