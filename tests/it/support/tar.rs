//! Builds valid and malformed tar and gzip streams. The fuzzers use this file too.

/// The bytes of a tar stream so far.
#[derive(Clone, Default)]
pub struct TarBuilder(pub Vec<u8>);

/// A ustar header whose fields can be changed before its checksum is computed.
#[derive(Clone)]
pub struct Header([u8; 512]);

impl Header {
    /// `name` is truncated to the field's 100 bytes.
    pub fn new(name: impl AsRef<[u8]>, kind: u8, size: u64) -> Self {
        let header = Self([0; 512]).with_field(0..100, name).with_field(156..157, [kind]);
        header
            .with_mode(0o644)
            .with_field(124..136, format!("{size:011o}"))
            .with_field(257..265, "ustar\x0000")
    }

    pub fn with_mode(self, mode: u32) -> Self {
        self.with_field(100..108, format!("{mode:07o}"))
    }

    pub fn with_link(self, target: impl AsRef<[u8]>) -> Self {
        self.with_field(157..257, target)
    }

    pub fn with_prefix(self, prefix: impl AsRef<[u8]>) -> Self {
        self.with_field(345..500, prefix)
    }

    pub fn with_gnu_magic(self) -> Self {
        self.with_field(257..265, "ustar  \0")
    }

    pub fn with_field(mut self, field: std::ops::Range<usize>, value: impl AsRef<[u8]>) -> Self {
        let padded = value.as_ref().iter().chain(std::iter::repeat(&0));
        self.0[field].iter_mut().zip(padded).for_each(|(byte, new)| *byte = *new);
        self
    }

    pub fn into_bytes(self) -> [u8; 512] {
        let header = self.with_field(148..156, [b' '; 8]);
        let sum: u32 = header.0.iter().map(|byte| u32::from(*byte)).sum();
        header.with_field(148..156, format!("{sum:06o}\0 ")).0
    }
}

impl TarBuilder {
    pub fn add_entry(mut self, header: Header, contents: impl AsRef<[u8]>) -> Self {
        self.0.extend(header.into_bytes());
        self.0.extend(contents.as_ref());
        self.0.resize(self.0.len().next_multiple_of(512), 0);
        self
    }

    /// Appends an entry of type `kind` with the correct size.
    pub fn add_typed_entry(
        self,
        name: impl AsRef<[u8]>,
        kind: u8,
        contents: impl AsRef<[u8]>,
    ) -> Self {
        self.add_entry(Header::new(name, kind, contents.as_ref().len() as u64), contents)
    }

    pub fn add_file(self, name: impl AsRef<[u8]>, contents: impl AsRef<[u8]>) -> Self {
        self.add_typed_entry(name, b'0', contents)
    }

    pub fn add_directory(self, name: impl AsRef<[u8]>) -> Self {
        self.add_typed_entry(name, b'5', "")
    }

    /// Appends a pax header with one record, which applies to the next entry.
    pub fn add_pax_header(self, key: &str, value: impl AsRef<[u8]>) -> Self {
        self.add_typed_entry("pax", b'x', encode_pax_record(key, value))
    }

    /// Appends a GNU long name, which applies to the next entry.
    pub fn add_long_name(self, name: impl AsRef<[u8]>) -> Self {
        self.add_typed_entry("././@LongLink", b'L', [name.as_ref(), b"\0"].concat())
    }

    /// Returns the stream with its end-of-archive blocks.
    pub fn finish(self) -> Vec<u8> {
        [self.0, vec![0; 1024]].concat()
    }

    pub fn finish_gzip(self) -> Vec<u8> {
        gzip_stored(&self.finish())
    }
}

pub fn encode_pax_record(key: &str, value: impl AsRef<[u8]>) -> Vec<u8> {
    let rest = [b" ", key.as_bytes(), b"=", value.as_ref(), b"\n"].concat();
    let length = (rest.len()..).find(|length| length.to_string().len() + rest.len() == *length);
    [length.unwrap().to_string().into_bytes(), rest].concat()
}

pub const GZIP_HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 3];
/// An empty final deflate block.
pub const LAST_BLOCK: [u8; 2] = [3, 0];

/// Returns one gzip member of stored blocks.
pub fn gzip_stored(uncompressed: &[u8]) -> Vec<u8> {
    build_gzip_member(
        &[&encode_stored_blocks(uncompressed), &LAST_BLOCK[..]].concat(),
        uncompressed,
    )
}

/// Returns stored deflate blocks, none of them final.
pub fn encode_stored_blocks(uncompressed: &[u8]) -> Vec<u8> {
    let block = |bytes: &[u8]| {
        let length = bytes.len() as u16;
        [&[0], &length.to_le_bytes()[..], &(!length).to_le_bytes(), bytes].concat()
    };
    uncompressed.chunks(0xffff).map(block).collect::<Vec<_>>().concat()
}

/// Returns a gzip member that contains `deflated`, with the trailer for `uncompressed`.
pub fn build_gzip_member(deflated: &[u8], uncompressed: &[u8]) -> Vec<u8> {
    let trailer =
        [heddle::format::archive::update_crc32(0, uncompressed), uncompressed.len() as u32]
            .map(u32::to_le_bytes);
    [&GZIP_HEADER, deflated, trailer.as_flattened()].concat()
}

/// Returns the empty member that declares the compressed `lengths` of the chunks.
pub fn build_index_member(lengths: &[u32]) -> Vec<u8> {
    let count = [lengths.len() as u32];
    let list: Vec<u8> = lengths.iter().chain(&count).flat_map(|n| n.to_le_bytes()).collect();
    let sizes = [list.len() as u16 + 4, list.len() as u16].map(u16::to_le_bytes);
    let mut bytes =
        build_gzip_member(&[&sizes[0], b"HD", &sizes[1], &list[..], &LAST_BLOCK].concat(), b"");
    bytes[3] = 4;
    bytes
}
