//! Valid archives: round trips, and interoperability with other tar and gzip programs.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;

use heddle::base::error::Result;
use heddle::format::archive::{
    self, ArchivePath, ByteSource, Sha256, UnpackLimits, Writer, update_crc32,
};
use miniz_oxide::deflate::core::{CompressorOxide, TDEFLFlush, compress_to_output};

use crate::support::tar::{self, Header, LAST_BLOCK, TarBuilder};
use crate::support::*;

const CHUNK_BYTES: usize = 512 << 10;

/// Maps each path to the file's content, or to `None` for a directory.
type Tree = BTreeMap<String, Option<Vec<u8>>>;

struct DataGenerator(u64);

impl DataGenerator {
    fn next_below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % limit
    }

    fn generate_bytes(&mut self, size: usize) -> Vec<u8> {
        (0..size).map(|_| (self.next_below(1 << 30) >> 22) as u8).collect()
    }

    fn generate_text(&mut self, size: usize) -> Vec<u8> {
        let words = ["warp ", "weft ", "heddle\n", "loom, ", "shuttle "];
        let words = std::iter::repeat_with(|| words[self.next_below(words.len())].bytes());
        words.flatten().take(size).collect()
    }

    /// Returns a tree with name lengths and file sizes around the header, block and chunk limits.
    fn generate_tree(&mut self) -> Tree {
        let (mut tree, mut directories) = (Tree::new(), vec![String::new()]);
        for number in 0..=self.next_below(12) {
            let parent = &directories[self.next_below(directories.len())];
            let length = [1, 1, 50, 97, 98, 99, 153, 240][self.next_below(8)];
            let name = format!("{parent}{number} {}", "n".repeat(length));
            if self.next_below(3) == 0 && name.len() < 500 {
                directories.push(format!("{name}/"));
                tree.insert(name, None);
                continue;
            }
            let size = [0, 1, 511, 512, 513, 40_000, CHUNK_BYTES - 512, CHUNK_BYTES + 1]
                [self.next_below(8)];
            let contents = if self.next_below(2) == 0 {
                self.generate_bytes(size)
            } else {
                self.generate_text(size)
            };
            tree.insert(name, Some(contents));
        }
        tree
    }
}

fn pack_tree(tree: &Tree) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut writer = Writer::new(&mut bytes).unwrap();
    for (name, contents) in tree {
        let path = ArchivePath::new(name).unwrap();
        match contents {
            Some(bytes) => {
                writer.append_file(&path, bytes.len() as u64, false, &mut &bytes[..]).unwrap()
            }
            None => writer.append_directory(&path).unwrap(),
        }
    }
    writer.finish().unwrap();
    bytes
}

fn build_single_file_tree(contents: Vec<u8>) -> Tree {
    Tree::from([("file".into(), Some(contents))])
}

fn unpack_bytes(bytes: &[u8]) -> Result<Tree> {
    read_tree(&ByteSource::from_bytes(bytes.to_vec()))
}

/// Reads every file twice: during the pass, and afterwards in reverse order.
fn read_tree(source: &ByteSource) -> Result<Tree> {
    let mut tree = Tree::new();
    let archive = archive::read_archive(source, UnpackLimits::MINIMUM, &mut |entry, contents| {
        let mut bytes = Vec::new();
        contents.read_to_end(&mut bytes)?;
        assert!(
            tree.insert(entry.path.to_string(), (!entry.is_directory).then_some(bytes)).is_none()
        );
        Ok(())
    })?;
    for (name, first) in tree.iter().rev().filter_map(|(name, file)| Some((name, file.as_ref()?))) {
        let mut again = Vec::new();
        let entry = archive.listing().get(name).unwrap();
        archive.read_contents(entry, &mut |file| Ok(file.read_to_end(&mut again).map(drop)?))?;
        assert!(again == *first, "{name}");
    }
    Ok(tree)
}

#[test]
fn seeded_trees_round_trip() {
    for seed in 0..12 {
        let tree = DataGenerator(seed).generate_tree();
        assert!(unpack_bytes(&pack_tree(&tree)).unwrap() == tree, "seed {seed}");
    }
}

#[test]
fn a_stream_may_end_at_a_chunk_boundary() {
    for size in [2 * CHUNK_BYTES - 2048, 2 * CHUNK_BYTES - 1536, 2 * CHUNK_BYTES - 1024] {
        let tree = build_single_file_tree(vec![7; size]);
        assert!(unpack_bytes(&pack_tree(&tree)).unwrap() == tree, "{size}");
    }
}

/// A tree that needs the index, the prefix field, pax headers, and stored and deflate_segments blocks.
fn build_varied_tree() -> Tree {
    let (mut generator, directory) = (DataGenerator(1), "f".repeat(120));
    Tree::from([
        ("empty".into(), None),
        (format!("{directory}/split"), Some(generator.generate_bytes(CHUNK_BYTES + 5))),
        (
            format!("{directory}/{}", "n".repeat(200)),
            Some(generator.generate_text(CHUNK_BYTES + 5)),
        ),
        (directory, None),
        ("nothing".into(), Some(Vec::new())),
    ])
}

/// Asserts that `program` unpacks our archive without warnings, and that we read its archive.
fn assert_round_trip(program: &str, unpacking: &[&str], packing: &[&str]) {
    if is_program_missing(program) {
        return;
    }
    let (env, tree) = (TestEnvironment::new(), build_varied_tree());
    env.write_file("ours", pack_tree(&tree));
    fs::create_dir(env.path("out")).unwrap();
    for arguments in [unpacking, packing] {
        let command = arguments
            .iter()
            .fold(env.program_command(program), |command, argument| command.arg(argument));
        assert_eq!(command.env("COPYFILE_DISABLE", "1").run().assert_success().stderr, "");
    }
    for (name, contents) in &tree {
        assert!(fs::read(env.path("out").join(name)).ok() == *contents, "{name}");
    }
    assert!(unpack_bytes(&fs::read(env.path("theirs")).unwrap()).unwrap() == tree);
}

#[test]
fn archives_round_trip_through_tar_and_bsdtar() {
    let unpacking = ["-xzf", "ours", "-C", "out"];
    for program in ["tar", "bsdtar"] {
        assert_round_trip(program, &unpacking, &["-czf", "theirs", "-C", "out", "."]);
        assert_round_trip(
            program,
            &unpacking,
            &["--format=pax", "-czf", "theirs", "-C", "out", "."],
        );
    }
}

#[test]
fn archives_round_trip_through_python() {
    for (mode, format) in [("r:gz", "PAX_FORMAT"), ("r|gz", "GNU_FORMAT")] {
        let unpacking = format!("import tarfile; tarfile.open('ours', '{mode}').extractall('out')");
        let packing = format!(
            "import tarfile\nwith tarfile.open('theirs', 'w:gz', format=tarfile.{format}) as tar:\n \
             tar.add('out', '.')"
        );
        assert_round_trip("python3", &["-W", "ignore", "-c", &unpacking], &["-c", &packing]);
    }
}

#[test]
fn streams_round_trip_through_gzip() {
    let (env, tree) = (TestEnvironment::new(), build_varied_tree());
    env.write_file("a.gz", pack_tree(&tree));
    assert_eq!(env.program_command("gzip").args("-d a.gz").run().assert_success().stderr, "");
    env.program_command("gzip").args("-9 a").run().assert_success();
    assert!(unpack_bytes(&fs::read(env.path("a.gz")).unwrap()).unwrap() == tree);
}

#[test]
fn the_bytes_do_not_depend_on_the_number_of_cores() {
    if is_program_missing("taskset") {
        return;
    }
    let env = TestEnvironment::new();
    env.write_json("flow.json", &build_demo_flow([]));
    env.write_file(
        "data",
        [
            DataGenerator(1).generate_text(2 * CHUNK_BYTES),
            DataGenerator(2).generate_bytes(2 * CHUNK_BYTES),
        ]
        .concat(),
    );
    let arguments = "bundle flow.json --mount data -o";
    env.heddle_command(arguments).arg("all").run().assert_success();
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let allowed = status.split("Cpus_allowed_list:").nth(1).unwrap().trim_start();
    let core = allowed.split(|c: char| !c.is_ascii_digit()).next().unwrap();
    let single_core_command = || env.program_command("taskset").flag("-c", core).arg(HEDDLE);
    single_core_command().args(arguments).arg("one").run().assert_success();
    assert!(fs::read(env.path("all")).unwrap() == fs::read(env.path("one")).unwrap());
    single_core_command().args("validate all").run().assert_success();
}

#[test]
fn random_data_is_stored_and_repetitive_data_is_compressed() {
    let packed = |contents: Vec<u8>| pack_tree(&build_single_file_tree(contents)).len();
    let random_bytes = DataGenerator(3).generate_bytes(CHUNK_BYTES);
    assert!((CHUNK_BYTES..CHUNK_BYTES + 1000).contains(&packed(random_bytes.clone())));
    for period in [256, 992, 4096, 20_001] {
        assert!(
            packed(random_bytes[..period].repeat(CHUNK_BYTES / period)) < CHUNK_BYTES / 8,
            "{period}"
        );
    }
    assert!(packed(random_bytes.iter().map(|byte| byte / 2).collect()) < CHUNK_BYTES * 9 / 10);
    let padded = random_bytes.chunks(4096).flat_map(|file| [&file[..3584], &[0; 512]].concat());
    assert!(packed(padded.collect()) < CHUNK_BYTES * 9 / 10);
}

#[test]
fn a_file_that_changes_size_is_not_packed() {
    for size in [2, 4] {
        let (mut sink, path) = (Vec::new(), ArchivePath::new("moving").unwrap());
        let mut writer = Writer::new(&mut sink).unwrap();
        let error = writer.append_file(&path, size, false, &mut &b"abc"[..]).unwrap_err();
        assert!(error.message().contains("\"moving\": its size changed"), "{error}");
    }
}

#[test]
fn variations_of_other_tar_programs_are_accepted() {
    let tar = TarBuilder::default()
        .add_typed_entry("global", b'g', tar::encode_pax_record("path", "../ignored"))
        .add_directory("./")
        .add_pax_header("SCHILY.xattr.user.a", b"\0\xff\n")
        .add_pax_header("size", "1")
        .add_typed_entry("./implied/old", 0, "x")
        .add_directory("implied/")
        .add_entry(Header::new("implied", b'5', 4096), "")
        .add_entry(
            Header::new("gnu", b'0', 0).with_gnu_magic().with_prefix("a time, not a prefix"),
            "",
        );
    let one_end_block = [tar.0, vec![0; 512]].concat();
    let expected = [("gnu", Some(vec![])), ("implied", None), ("implied/old", Some(b"x".into()))];
    let expected = Tree::from(expected.map(|(name, contents)| (name.into(), contents)));
    assert_eq!(unpack_bytes(&tar::gzip_stored(&one_end_block)).unwrap(), expected);
}

#[test]
fn optional_gzip_fields_and_members_are_accepted() {
    let plain = TarBuilder::default().add_file("file", "text").finish();
    let mut header = [&tar::GZIP_HEADER[..], b"\x03\0x\0z", &[b'n'; 9000], b"\0comment\0"].concat();
    header[3] = 0b1_1111;
    header.extend(&update_crc32(0, &header).to_le_bytes()[..2]);
    let first = [&header, &tar::gzip_stored(&plain[..514])[10..]].concat();
    let mut members =
        [first, tar::gzip_stored(b""), tar::gzip_stored(&plain[514..]), vec![0; 300]].concat();
    assert_eq!(unpack_bytes(&members).unwrap(), build_single_file_tree("text".into()));
    members[20] ^= 1;
    assert!(unpack_bytes(&members).unwrap_err().message().contains("checksum of a gzip header"));
}

/// Compresses `segments` as one deflate stream, in which each may reference earlier ones.
fn deflate_segments<const N: usize>(segments: [&[u8]; N]) -> [Vec<u8>; N] {
    let mut compressor = CompressorOxide::new(8);
    segments.map(|segment| {
        let mut packed = Vec::new();
        compress_to_output(&mut compressor, segment, TDEFLFlush::Sync, |bytes| {
            packed.extend(bytes);
            true
        });
        packed
    })
}

#[test]
fn an_incorrect_index_does_not_change_the_content() {
    let contents = DataGenerator(4).generate_text(1000).repeat(1100);
    let plain = TarBuilder::default().add_file("file", &contents).finish();
    // Only the first chunk is independent.
    let parts = deflate_segments([
        &plain[..CHUNK_BYTES],
        &plain[CHUNK_BYTES..2 * CHUNK_BYTES],
        &plain[2 * CHUNK_BYTES..],
    ]);
    let member = tar::build_gzip_member(&[&parts.concat(), &LAST_BLOCK[..]].concat(), &plain);
    let [a, b, c] = parts.map(|part| part.len() as u32);
    let incorrect_indexes: [&[u32]; 8] = [
        &[a],
        &[a, b],
        &[a - 1, b + 1],
        &[a - 5, 5],
        &[a + 1, b],
        &[0, a],
        &[a + b + c],
        &[a, u32::MAX],
    ];
    for lengths in incorrect_indexes {
        let indexed = [member.clone(), tar::build_index_member(lengths)].concat();
        assert!(
            unpack_bytes(&indexed).unwrap() == build_single_file_tree(contents.clone()),
            "{lengths:?}"
        );
    }
}

#[test]
fn a_member_cannot_refer_to_the_one_before() {
    let plain = TarBuilder::default()
        .add_file("file", DataGenerator(5).generate_text(500).repeat(2))
        .finish();
    let (first, second) = plain.split_at(1012);
    let parts = deflate_segments([first, second]).map(|part| [&part, &LAST_BLOCK[..]].concat());
    let members =
        [tar::build_gzip_member(&parts[0], first), tar::build_gzip_member(&parts[1], second)]
            .concat();
    assert!(unpack_bytes(&members).unwrap_err().message().contains("compressed data is not valid"));
}

#[test]
fn a_pinned_source_yields_the_hashed_bytes_or_fails() {
    let (env, tree) = (TestEnvironment::new(), build_varied_tree());
    let bytes = [b"before".into(), pack_tree(&tree)].concat();
    let path = env.write_file("file", &bytes);
    let (pinned, digest) =
        ByteSource::from_file(File::open(&path).unwrap()).unwrap().hash_and_pin().unwrap();
    let inside = pinned.get_slice(6, pinned.size() - 6).unwrap();
    assert!(digest == Sha256::hash_bytes(&bytes) && read_tree(&inside).unwrap() == tree);
    let flipped = |at: usize| [&bytes[..at], &[!bytes[at]], &bytes[at + 1..]].concat();
    for changed in [flipped(0), flipped(300_000), flipped(bytes.len() - 1), bytes[..99].into()] {
        fs::write(&path, &bytes).unwrap();
        // The source keeps its last verified block, so make that one an unchanged block.
        pinned.read_at(100_000, &mut [0]).unwrap();
        fs::write(&path, changed).unwrap();
        assert!(read_tree(&inside).unwrap_err().message().contains("the file changed"));
        assert!(pinned.create_reader().read_to_end(&mut Vec::new()).is_err());
    }
}

/// Stored bundles must open in every release. Never pack this file again.
#[test]
fn a_stored_bundle_of_format_1_runs() {
    let env = TestEnvironment::new();
    env.write_file("stored.heddle", include_bytes!("../data/format-1.heddle"));
    let digest = "82ca46f516f9d558b27890663c838d88fbd548ae7b79886bae77257cc10d4bc7";
    let state =
        env.heddle_command("run stored.heddle --sha256").arg(digest).run().parse_final_state();
    assert_eq!(state["greeting"], "hello");
    assert_eq!((&state["lines"], &state["long"]), (&json!(200_000), &json!("long name")));
}

#[test]
fn large_files_are_compressed_only_where_that_saves_much() {
    const SIZE: usize = 64 << 20;
    let weights: Vec<u8> =
        DataGenerator(6).generate_bytes(CHUNK_BYTES).iter().map(|byte| byte / 2).collect();
    let mut contents = weights.repeat(SIZE / CHUNK_BYTES - 2);
    contents.resize(SIZE, 0);
    let archive_size = pack_tree(&build_single_file_tree(contents)).len();
    assert!(
        (SIZE - 3 * CHUNK_BYTES..SIZE - CHUNK_BYTES / 2).contains(&archive_size),
        "{archive_size}"
    );
}
