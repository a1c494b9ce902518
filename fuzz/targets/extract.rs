//! The main target. The input describes an archive with valid checksums and hostile names,
//! types and extension headers, which is then unpacked beside canary files.
#![no_main]

use heddle_fuzz::scratch::SCRATCH;
use heddle_fuzz::tar::{Header, TarBuilder, encode_pax_record};

const MAX_ENTRIES: usize = 12;
const MAX_SEGMENTS: u8 = 6;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut generator =
        ArchiveGenerator { bytes, files: 0, has_forbidden_entry: false, is_misaligned: false };
    let max_bytes = u64::from(generator.next_byte()) * 16;
    let mut tar = TarBuilder::default();
    for _ in 0..MAX_ENTRIES {
        if !generator.bytes.is_empty() {
            tar = generator.append_entry(tar);
        }
    }
    if let Ok(archive) = SCRATCH.unpack(tar.finish_gzip(), max_bytes)
        && !generator.is_misaligned
    {
        assert!(!generator.has_forbidden_entry, "a link, a device or a sparse file was accepted");
        let files = archive.listing().iter().filter(|entry| !entry.is_directory).count();
        assert_eq!(files, generator.files, "a file was lost, or replaced by another");
    }
});

struct ArchiveGenerator<'a> {
    bytes: &'a [u8],
    files: usize,
    /// Whether an entry is of a type that must cause the archive to be rejected.
    has_forbidden_entry: bool,
    /// Whether a false size or a raw record may make a header read as something else.
    is_misaligned: bool,
}

impl ArchiveGenerator<'_> {
    fn next_byte(&mut self) -> u8 {
        self.bytes.split_off_first().copied().unwrap_or(0)
    }

    fn generate_bytes(&mut self) -> Vec<u8> {
        (0..self.next_byte() % 32).map(|_| self.next_byte()).collect()
    }

    fn generate_segment(&mut self) -> Vec<u8> {
        let words = ["a", "b", "A", "canary", "in", "..", ".", "", "..\\", "...", "\0", "é\x1b"];
        match usize::from(self.next_byte() % 16) {
            12 => SCRATCH.directory.as_os_str().as_encoded_bytes().to_vec(),
            13 => vec![b'n'; usize::from(self.next_byte()) + 10],
            word => words
                .get(word)
                .map_or_else(|| self.generate_bytes(), |word| word.as_bytes().to_vec()),
        }
    }

    fn generate_name(&mut self) -> Vec<u8> {
        let parts: Vec<_> =
            (0..=self.next_byte() % MAX_SEGMENTS).map(|_| self.generate_segment()).collect();
        parts.join(&b'/')
    }

    fn append_entry(&mut self, mut tar: TarBuilder) -> TarBuilder {
        let kind = b"0000555\x001234567S"[usize::from(self.next_byte() % 16)];
        let (name, size) = (self.generate_name(), u64::from(self.next_byte()) * 4);
        let mut header = Header::new(name, kind, size).with_mode(u32::from(self.next_byte()) << 4);
        for _ in 0..self.next_byte() % 4 {
            match self.next_byte() % 13 {
                0 => header = header.with_link(self.generate_name()),
                1 => header = header.with_prefix(self.generate_name()),
                2 => header = header.with_gnu_magic(),
                3 => tar = tar.add_long_name(self.generate_name()),
                4 => tar = tar.add_typed_entry("link", b'K', self.generate_name()),
                5 => tar = tar.add_pax_header("path", self.generate_name()),
                6 => tar = tar.add_pax_header("linkpath", self.generate_name()),
                7 => {
                    tar = tar.add_pax_header("size", (u64::from(self.next_byte()) * 4).to_string())
                }
                8 => {
                    tar = tar.add_typed_entry(
                        "global",
                        b'g',
                        encode_pax_record("path", self.generate_name()),
                    )
                }
                9 => {
                    (tar, self.is_misaligned) =
                        (tar.add_typed_entry("pax", b'x', self.generate_bytes()), true)
                }
                10 => {
                    (header, self.is_misaligned) =
                        (header.with_field(124..136, self.generate_bytes()), true)
                }
                11 => {
                    (header, self.is_misaligned) =
                        (header.with_field(156..157, [self.next_byte()]), true)
                }
                _ => {
                    tar = tar.add_pax_header("GNU.sparse.name", self.generate_name());
                    self.has_forbidden_entry |= kind != b'5';
                }
            }
        }
        self.files += usize::from(b"0\0".contains(&kind));
        self.has_forbidden_entry |= !b"0\x005".contains(&kind);
        tar.add_entry(header, vec![b'x'; if kind == b'5' { 0 } else { size as usize }])
    }
}
