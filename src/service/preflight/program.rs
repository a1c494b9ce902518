//! Checks from a tool's first bytes that it can start on this machine.

use std::env::consts::{ARCH, OS};
use std::path::Path;

use super::check::ProgramFinder;
use crate::base::error::{Error, Result};
use crate::definition::tool_catalog::ToolCatalog;
use crate::platform::fs::TreePath;
use crate::platform::process;

/// Enough for a `#!` line, and for an executable's program headers.
const HEADER_BYTES: u64 = 4096;

/// Each processor by Rust's name, with its number in ELF and in Mach-O.
const ARCHITECTURES: [(&str, u64, u64); 8] = [
    ("x86_64", 62, 0x0100_0007),
    ("aarch64", 183, 0x0100_000c),
    ("x86", 3, 7),
    ("arm", 40, 12),
    ("riscv64", 243, 0),
    ("powerpc64", 21, 0x0100_0012),
    ("s390x", 22, 0),
    ("loongarch64", 258, 0),
];

/// Fails if the interpreter or loader of `file` is missing, or if it is built for another target.
/// Without a `finder`, the interpreter is looked up on heddle's own `PATH`.
pub(super) fn check_program(
    file: &TreePath,
    catalog: &ToolCatalog,
    finder: Option<&ProgramFinder<'_>>,
) -> Result<()> {
    // A file may be executable without being readable.
    let Ok(prefix) = file.read_prefix(HEADER_BYTES) else { return Ok(()) };
    check_shebang_encoding(&prefix)?;
    match prefix.strip_prefix(b"#!") {
        Some(shebang) => check_interpreter(shebang, catalog, finder),
        None => check_binary_header(&prefix),
    }
}

/// Fails if `prefix` starts an executable or a library for another target.
pub(super) fn check_binary_header(prefix: &[u8]) -> Result<()> {
    match prefix {
        [0x7f, b'E', b'L', b'F', ..] => check_elf_header(prefix),
        [0xcf | 0xce, 0xfa, 0xed, 0xfe, ..] => {
            let cpu_type = read_integer(prefix, 4, 4, false);
            check_target(
                "macos",
                ARCHITECTURES.iter().find(|row| Some(row.2) == cpu_type).map(|row| row.0),
            )
        }
        [0xca, 0xfe, 0xba, 0xbe, ..] => check_target("macos", Some(ARCH)),
        // A Cosmopolitan executable has the Windows signature, but also runs as a shell script.
        [b'M', b'Z', rest @ ..] if rest.contains(&0) && !rest.starts_with(b"qFpD") => {
            check_target("windows", Some(ARCH))
        }
        _ => Ok(()),
    }
}

/// Fails if `file` is a script that CRLF or a byte order mark keeps from starting anywhere.
pub fn check_portable(file: &TreePath) -> Result<()> {
    file.read_prefix(HEADER_BYTES).map_or(Ok(()), |prefix| check_shebang_encoding(&prefix))
}

fn check_shebang_encoding(prefix: &[u8]) -> Result<()> {
    let line = prefix.split(|byte| *byte == b'\n').next().unwrap_or_default();
    let problem = match line {
        [b'#', b'!', .., b'\r'] => "its #! line has a Windows line ending (CRLF)",
        [0xef, 0xbb, 0xbf, b'#', b'!', .., b'\r'] => "its #! line has a byte order mark and CRLF",
        [0xef, 0xbb, 0xbf, b'#', b'!', ..] => "a byte order mark hides its #! line",
        _ => return Ok(()),
    };
    Err(Error::new(problem).with_hint("save it with LF and no byte order mark, as dos2unix does"))
}

fn check_interpreter(
    shebang: &[u8],
    catalog: &ToolCatalog,
    finder: Option<&ProgramFinder<'_>>,
) -> Result<()> {
    let text = String::from_utf8_lossy(shebang);
    let line = text.split('\n').next().unwrap_or_default();
    let Some((name, path)) = process::parse_shebang(line) else { return Ok(()) };
    if finder.map_or(path, |finder| finder.find_program(name)).is_some() {
        return Ok(());
    }
    // A relative path is resolved in the workspace, where a mount may provide it.
    if super::is_tool(name, catalog) || (name.contains('/') && !name.starts_with('/')) {
        return Ok(());
    }
    if let Some(reason) = finder.and_then(|finder| finder.describe_hidden_program(name)) {
        return Err(Error::new(format!("its interpreter is unavailable: {reason}")));
    }
    let location = if name.contains('/') { "on this machine" } else { "on PATH" };
    Err(Error::new(format!("its interpreter {name} is not {location}"))
        .with_hint("install it, or correct the tool's #! line"))
}

fn check_elf_header(prefix: &[u8]) -> Result<()> {
    let system = match prefix.get(7) {
        Some(9) => "freebsd",
        Some(12) => "openbsd",
        _ => "linux",
    };
    let machine = read_integer(prefix, 18, 2, prefix.get(5) == Some(&2));
    check_target(system, ARCHITECTURES.iter().find(|row| Some(row.1) == machine).map(|row| row.0))?;
    match read_elf_interpreter(prefix) {
        Some(loader) if loader.starts_with('/') && !Path::new(loader).exists() => {
            Err(Error::new(format!("it needs the loader {loader}, which is not on this machine"))
                .with_hint("build the tool for this system's C library, or link it statically"))
        }
        _ => Ok(()),
    }
}

/// Returns the `PT_INTERP` path of a 64-bit little-endian ELF file, if it has one.
fn read_elf_interpreter(prefix: &[u8]) -> Option<&str> {
    prefix.get(4..6).filter(|format| format == &[2, 1])?;
    let read_field = |bytes: &[u8], offset, size| {
        usize::try_from(read_integer(bytes, offset, size, false)?).ok()
    };
    let headers = prefix.get(read_field(prefix, 32, 8)?..)?.as_chunks::<56>().0.iter();
    let header = headers
        .take(read_field(prefix, 56, 2)?)
        .find(|header| read_field(*header, 0, 4) == Some(3))?;
    std::ffi::CStr::from_bytes_until_nul(prefix.get(read_field(header, 8, 8)?..)?)
        .ok()?
        .to_str()
        .ok()
}

pub(super) fn check_target(system: &str, architecture: Option<&str>) -> Result<()> {
    let architecture = architecture.unwrap_or("another processor");
    let is_compatible = matches!(
        (OS, ARCH, architecture),
        ("linux", "x86_64", "x86") | ("linux", "aarch64", "arm") | ("macos", "aarch64", "x86_64")
    );
    let (target, host) = match () {
        () if system != OS => (system, OS),
        () if architecture != ARCH && !is_compatible => (architecture, ARCH),
        () => return Ok(()),
    };
    Err(Error::new(format!("it is compiled for {target}, and this machine is {host}"))
        .with_hint(format!("build the tool for {ARCH} {OS}")))
}

fn read_integer(bytes: &[u8], offset: usize, size: usize, big_endian: bool) -> Option<u64> {
    let digits = bytes.get(offset..offset + size)?.iter().map(|byte| u64::from(*byte));
    let shift_in = |number, digit| number << 8 | digit;
    Some(if big_endian { digits.fold(0, shift_in) } else { digits.rev().fold(0, shift_in) })
}
