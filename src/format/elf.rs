//! The parts of an ELF file that determine whether it can be loaded on a machine.

use crate::base::error::Result;

const MAGIC: &[u8] = b"\x7fELF";
const HEADER_SIZE: u64 = 64;
const PROGRAM_HEADER_SIZE: usize = 56;
/// The limit on the size of each table, above that of the largest known libraries.
const MAX_TABLE_BYTES: u64 = 32 << 20;
const MAX_ENTRIES: usize = 512;
const MAX_STRING_BYTES: usize = 1024;

const PT_LOAD: u64 = 1;
const PT_DYNAMIC: u64 = 2;
const PT_INTERP: u64 = 3;
const PT_GNU_PROPERTY: u64 = 0x6474_e553;
const DT_NEEDED: u64 = 1;
const DT_STRTAB: u64 = 5;
const DT_STRSZ: u64 = 10;
const DT_RPATH: u64 = 15;
const DT_RUNPATH: u64 = 29;
const DT_VERDEF: u64 = 0x6fff_fffc;
const DT_VERNEED: u64 = 0x6fff_fffe;
const VER_FLG_WEAK: u64 = 2;
const GNU_PROPERTY_X86_ISA_1_NEEDED: u64 = 0xc000_8002;

/// Returns up to `length` bytes at `offset` of a file; fewer at its end.
pub type ReadRange<'a> = &'a dyn Fn(u64, u64) -> Result<Vec<u8>>;

#[derive(Default)]
pub struct ElfFile {
    /// The processor, named as in `std::env::consts::ARCH`.
    pub architecture: &'static str,
    /// The x86-64 microarchitecture level that the file declares; 0 if it declares none.
    pub x86_level: u32,
    /// The dynamic loader.
    pub interpreter: Option<String>,
    pub needed_libraries: Vec<String>,
    /// A search path that precedes `LD_LIBRARY_PATH` and also applies to indirect dependencies.
    pub rpath: Option<String>,
    /// A search path that follows `LD_LIBRARY_PATH` and disables `rpath`.
    pub runpath: Option<String>,
    /// The required symbol versions, such as `("libc.so.6", "GLIBC_2.34")`.
    pub needed_versions: Vec<(String, String)>,
    pub defined_versions: Vec<String>,
}

/// Returns the little-endian integer of `size` bytes at `offset`. Missing bytes count as 0.
fn read_integer(bytes: &[u8], offset: usize, size: usize) -> u64 {
    let field = bytes.get(offset..).unwrap_or_default().iter().take(size);
    field.rev().fold(0, |value, byte| value << 8 | u64::from(*byte))
}

fn read_string(bytes: &[u8], offset: u64) -> String {
    let bytes = bytes.get(offset as usize..).unwrap_or_default();
    let length = bytes.iter().take(MAX_STRING_BYTES).take_while(|byte| **byte != 0).count();
    String::from_utf8_lossy(&bytes[..length]).into()
}

/// Returns the offsets of a linked list that starts at `first`. Each record has the distance to
/// the next one at `link_offset`.
fn list_records(bytes: &[u8], first: usize, link_offset: usize) -> Vec<usize> {
    let get_next = |offset: &usize| match read_integer(bytes, offset + link_offset, 4) {
        0 => None,
        distance => Some(offset + distance as usize),
    };
    let offsets = std::iter::successors(Some(first), get_next);
    offsets.take_while(|offset| *offset < bytes.len()).take(MAX_ENTRIES).collect()
}

impl ElfFile {
    /// Parses a file through `read_range`; returns `None` if it is not ELF. Only the architecture
    /// is read unless it is 64-bit little-endian. A truncated table yields no entries.
    pub fn parse(read_range: ReadRange<'_>) -> Result<Option<Self>> {
        let header = read_range(0, HEADER_SIZE)?;
        if !header.starts_with(MAGIC) {
            return Ok(None);
        }
        let is_64_bit_little_endian = header.get(4..6) == Some(&[2, 1]);
        let architecture = match (is_64_bit_little_endian, read_integer(&header, 18, 2)) {
            (true, 62) => "x86_64",
            (true, 183) => "aarch64",
            (true, 21) => "powerpc64",
            (true, 243) => "riscv64",
            (false, 3) => "x86",
            (false, 40) => "arm",
            _ => "an unknown processor",
        };
        let mut file = Self { architecture, ..Self::default() };
        if !is_64_bit_little_endian {
            return Ok(Some(file));
        }
        let segment_count = read_integer(&header, 56, 2).min(MAX_ENTRIES as u64);
        let segments =
            read_range(read_integer(&header, 32, 8), segment_count * PROGRAM_HEADER_SIZE as u64)?;
        let segments = segments.as_chunks::<PROGRAM_HEADER_SIZE>().0;
        let read_segment = |segment_type| match segments
            .iter()
            .find(|segment| read_integer(*segment, 0, 4) == segment_type)
        {
            Some(segment) => {
                read_range(read_integer(segment, 8, 8), read_integer(segment, 32, 8).min(64 << 10))
            }
            None => Ok(Vec::new()),
        };
        file.interpreter =
            Some(read_string(&read_segment(PT_INTERP)?, 0)).filter(|path| !path.is_empty());
        file.x86_level = parse_x86_level(&read_segment(PT_GNU_PROPERTY)?);

        // The dynamic section refers to its tables by virtual address.
        let read_table = |address: u64, length: u64| {
            let offset = segments.iter().find_map(|segment| {
                let distance = address.checked_sub(read_integer(segment, 16, 8))?;
                let is_inside = read_integer(segment, 0, 4) == PT_LOAD
                    && distance < read_integer(segment, 32, 8);
                read_integer(segment, 8, 8).checked_add(distance).filter(|_| is_inside)
            });
            offset.map_or(Ok(Vec::new()), |offset| read_range(offset, length.min(MAX_TABLE_BYTES)))
        };
        file.parse_dynamic_section(&read_segment(PT_DYNAMIC)?, &read_table)?;
        Ok(Some(file))
    }

    fn parse_dynamic_section(&mut self, section: &[u8], read_table: ReadRange<'_>) -> Result<()> {
        let entries = section
            .as_chunks::<16>()
            .0
            .iter()
            .map(|entry| (read_integer(entry, 0, 8), read_integer(entry, 8, 8)));
        let entries: Vec<_> = entries.take_while(|(tag, _)| *tag != 0).take(MAX_ENTRIES).collect();
        let find_value = |expected_tag| {
            entries.iter().find(|(tag, _)| *tag == expected_tag).map(|(_, value)| *value)
        };
        let read_tagged_table = |tag, length| {
            find_value(tag).map_or(Ok(Vec::new()), |address| read_table(address, length))
        };
        let strings = read_tagged_table(DT_STRTAB, find_value(DT_STRSZ).unwrap_or(0))?;
        for (_, offset) in entries.iter().filter(|(tag, _)| *tag == DT_NEEDED) {
            self.needed_libraries.push(read_string(&strings, *offset));
        }
        self.runpath = find_value(DT_RUNPATH).map(|offset| read_string(&strings, offset));
        self.rpath = find_value(DT_RPATH)
            .filter(|_| self.runpath.is_none())
            .map(|offset| read_string(&strings, offset));

        // `Elf64_Verneed` records, each with a list of `Elf64_Vernaux`.
        let table = read_tagged_table(DT_VERNEED, 16 << 10)?;
        for record in list_records(&table, 0, 12) {
            let library = read_string(&strings, read_integer(&table, record + 4, 4));
            for version in
                list_records(&table, record + read_integer(&table, record + 8, 4) as usize, 12)
            {
                let is_weak = read_integer(&table, version + 4, 2) & VER_FLG_WEAK != 0;
                if !is_weak && self.needed_versions.len() < MAX_ENTRIES {
                    self.needed_versions.push((
                        library.clone(),
                        read_string(&strings, read_integer(&table, version + 8, 4)),
                    ));
                }
            }
        }
        // `Elf64_Verdef` records, whose first `Elf64_Verdaux` has the name.
        let table = read_tagged_table(DT_VERDEF, 16 << 10)?;
        for record in list_records(&table, 0, 16) {
            let name_offset = record + read_integer(&table, record + 12, 4) as usize;
            self.defined_versions.push(read_string(&strings, read_integer(&table, name_offset, 4)));
        }
        Ok(())
    }
}

/// Returns the highest level in the `GNU_PROPERTY_X86_ISA_1_NEEDED` property of `note`, or 0.
fn parse_x86_level(note: &[u8]) -> u32 {
    const NOTE_HEADER_SIZE: usize = 16;
    let mut offset = NOTE_HEADER_SIZE;
    while offset < note.len() {
        if read_integer(note, offset, 4) == GNU_PROPERTY_X86_ISA_1_NEEDED {
            return u64::BITS - read_integer(note, offset + 8, 4).leading_zeros();
        }
        offset += 8 + (read_integer(note, offset + 4, 4) as usize).next_multiple_of(8);
    }
    0
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    fn parse_bytes(bytes: &[u8]) -> Option<ElfFile> {
        let read_range = |offset: u64, length: u64| {
            let rest = bytes.get(offset as usize..).unwrap_or_default();
            Ok(rest[..rest.len().min(length as usize)].to_vec())
        };
        ElfFile::parse(&read_range).unwrap()
    }

    #[test]
    fn system_program_has_a_loader_and_needs_libc() {
        let file = parse_bytes(&std::fs::read("/bin/sh").unwrap()).unwrap();
        assert_eq!(file.architecture, std::env::consts::ARCH);
        assert!(std::path::Path::new(&file.interpreter.unwrap()).exists());
        assert!(file.needed_libraries.iter().any(|name| name.starts_with("libc.")));
        assert!(parse_bytes(b"#!/bin/sh\n").is_none());
    }

    #[test]
    fn corrupt_headers_yield_bounded_results() {
        let mut bytes = std::fs::read("/bin/sh").unwrap();
        for index in MAGIC.len()..1024 {
            let original = std::mem::replace(&mut bytes[index], 0xff);
            assert!(parse_bytes(&bytes).unwrap().needed_libraries.len() <= MAX_ENTRIES);
            assert!(parse_bytes(&bytes[..index]).unwrap().needed_libraries.is_empty());
            bytes[index] = original;
        }
    }
}
