//! Resolves a program's shared libraries as this machine's dynamic loader would, without running it.

use std::env::consts::{ARCH, OS};

use crate::base::error::{Error, Result};
use crate::format::elf::ElfFile;
use crate::platform::fs::TreePath;

const MAX_LIBRARIES: usize = 256;
const MAX_PROBLEMS: usize = 20;
/// The number of entries of one search path that are used.
const MAX_SEARCH_DIRECTORIES: usize = 64;
const LOADER_CACHE: &str = "/etc/ld.so.cache";
const DEFAULT_DIRECTORIES: [&str; 5] =
    ["/lib64", "/usr/lib64", "/lib", "/usr/lib", "/usr/local/lib"];

pub struct SharedLibrary {
    /// The name by which it is needed, such as `libc.so.6`.
    pub name: String,
    pub path: TreePath,
    /// Whether it was found in a system directory, and not through a search path.
    pub is_system: bool,
    elf: ElfFile,
}

/// The libraries of one program, and the reasons why this machine could not load it.
pub struct LibraryResolver {
    /// The program, then its libraries in load order. Empty if the program is not ELF.
    pub libraries: Vec<SharedLibrary>,
    pub problems: Vec<Error>,
    /// The directories of `LD_LIBRARY_PATH`.
    library_path: Vec<TreePath>,
    loader_cache: Vec<u8>,
    missing_names: Vec<String>,
}

impl LibraryResolver {
    /// Resolves the libraries of `program`. Fails if a file cannot be read.
    pub fn resolve_program(program: &TreePath, library_path: Vec<TreePath>) -> Result<Self> {
        let loader_cache = std::fs::read(LOADER_CACHE).unwrap_or_default();
        let mut resolver = Self {
            libraries: Vec::new(),
            problems: Vec::new(),
            library_path,
            loader_cache,
            missing_names: Vec::new(),
        };
        let Some(elf) = read_elf(program)? else {
            resolver.problems.extend(check_foreign_format(program).err());
            return Ok(resolver);
        };
        if OS != "linux" || elf.architecture != ARCH {
            let message = format!(
                "{program} is built for Linux on {}, but this machine is {OS} on {ARCH}",
                elf.architecture
            );
            resolver
                .problems
                .push(Error::new(message).with_hint("pack a build for this processor"));
            return Ok(resolver);
        }
        if let Some(loader) =
            elf.interpreter.as_ref().filter(|path| !TreePath::from_disk(path).is_file())
        {
            let error = Error::new(format!("the dynamic loader {loader} is not installed"));
            resolver
                .problems
                .push(error.with_hint("pack a static build, or one for this system's C library"));
        }
        resolver.add_library(program.file_name().into(), program.clone(), elf)?;
        Ok(resolver)
    }

    /// Adds `path`, a library that the program loads at run time, and its dependencies.
    pub fn add_plugin(&mut self, path: &TreePath) -> Result<()> {
        match read_elf(path)?.filter(|_| self.find_loaded(&path.file_name()).is_none()) {
            Some(elf) => self.add_library(path.file_name().into(), path.clone(), elf),
            None => Ok(()),
        }
    }

    pub fn find_loaded(&self, name: &str) -> Option<&SharedLibrary> {
        self.libraries.iter().find(|library| library.name == name)
    }

    /// Adds a library and then its dependencies, breadth-first like the loader.
    fn add_library(&mut self, name: String, path: TreePath, elf: ElfFile) -> Result<()> {
        let mut index = self.libraries.len();
        self.libraries.push(SharedLibrary { name, path, is_system: false, elf });
        while index < self.libraries.len() && self.problems.len() < MAX_PROBLEMS {
            for name in self.libraries[index].elf.needed_libraries.clone() {
                if self.find_loaded(&name).is_some() || self.missing_names.contains(&name) {
                    continue;
                }
                if self.libraries.len() + self.missing_names.len() >= MAX_LIBRARIES {
                    return Err(Error::new(format!(
                        "it needs more than {MAX_LIBRARIES} shared libraries"
                    )));
                }
                match self.find_library(&name, &self.libraries[index]) {
                    Some(library) => self.libraries.push(library),
                    None => {
                        let error = Error::new(format!(
                            "the shared library {name} is missing, which {} needs",
                            self.libraries[index].name
                        ));
                        self.problems.push(
                            error.with_hint(
                                "install it, or pack it in a directory of LD_LIBRARY_PATH",
                            ),
                        );
                        self.missing_names.push(name);
                    }
                }
            }
            self.problems.extend(self.check_requirements(&self.libraries[index]).err());
            index += 1;
        }
        self.problems.truncate(MAX_PROBLEMS);
        Ok(())
    }

    /// Fails if the processor is below the level of `library`, or a dependency is too old for it.
    fn check_requirements(&self, library: &SharedLibrary) -> Result<()> {
        let SharedLibrary { name, elf, .. } = library;
        if ARCH == "x86_64" && elf.x86_level > get_x86_level() {
            let message = format!(
                "{name} needs an x86-64-v{} processor, but this one is v{}",
                elf.x86_level,
                get_x86_level()
            );
            return Err(Error::new(message).with_hint("pack a build for older processors"));
        }
        for (dependency_name, version) in &elf.needed_versions {
            if let Some(dependency) = self.find_loaded(dependency_name)
                && !dependency.elf.defined_versions.is_empty()
                && !dependency.elf.defined_versions.contains(version)
            {
                let message =
                    format!("{name} needs version {version}, which {} lacks", dependency.path);
                return Err(Error::new(message)
                    .with_hint("pack a build for an older system, or upgrade this one"));
            }
        }
        Ok(())
    }

    /// Searches for the library `name` that `parent` needs, in the order of ld.so(8).
    fn find_library(&self, name: &str, parent: &SharedLibrary) -> Option<SharedLibrary> {
        let mut directories = Vec::new();
        if parent.elf.runpath.is_none() {
            for library in [parent, &self.libraries[0]] {
                directories.extend(expand_search_path(&library.elf.rpath, &library.path));
            }
        }
        directories.extend_from_slice(&self.library_path);
        directories.extend(expand_search_path(&parent.elf.runpath, &parent.path));
        let private_count = directories.len();
        // The cache's string table has the full path of each library.
        for string in self.loader_cache.split(|byte| *byte == 0) {
            let directory =
                string.strip_suffix(name.as_bytes()).and_then(|rest| str::from_utf8(rest).ok());
            directories.extend(
                directory
                    .filter(|path| path.starts_with('/') && path.ends_with('/'))
                    .map(TreePath::from_disk),
            );
        }
        directories.extend(
            ["/lib", "/usr/lib"]
                .map(|root| TreePath::from_disk(format!("{root}/{ARCH}-linux-gnu"))),
        );
        directories.extend(DEFAULT_DIRECTORIES.map(TreePath::from_disk));
        directories.iter().enumerate().find_map(|(index, directory)| {
            let path = Some(directory.join(name)).filter(TreePath::is_file)?;
            let elf = read_elf(&path).ok()?.filter(|elf| elf.architecture == ARCH)?;
            Some(SharedLibrary { name: name.into(), path, is_system: index >= private_count, elf })
        })
    }
}

/// Returns the directories of the `DT_RPATH` or `DT_RUNPATH` value `search_path` of `file`.
fn expand_search_path(search_path: &Option<String>, file: &TreePath) -> Vec<TreePath> {
    let entries = search_path.iter().flat_map(|path| path.split(':')).take(MAX_SEARCH_DIRECTORIES);
    let directories = entries.filter_map(|entry| {
        match entry.strip_prefix("$ORIGIN").or(entry.strip_prefix("${ORIGIN}")) {
            Some(rest) => Some(file.parent().join(rest.trim_matches('/'))),
            None => entry.starts_with('/').then(|| TreePath::from_disk(entry)),
        }
    });
    directories.collect()
}

fn read_elf(path: &TreePath) -> Result<Option<ElfFile>> {
    ElfFile::parse(&|offset, length| path.read_range(offset, length))
}

/// Fails if `program` is a macOS or Windows executable and this is another system.
fn check_foreign_format(program: &TreePath) -> Result<()> {
    let system = match *program.read_prefix(4)? {
        [0xcf, 0xfa, 0xed, 0xfe] | [0xca, 0xfe, 0xba, 0xbe] if OS != "macos" => "macOS",
        [b'M', b'Z', 0x90 | 0x78, 0] => "Windows",
        _ => return Ok(()),
    };
    Err(Error::new(format!("{program} is built for {system}, but this machine is {OS}"))
        .with_hint("pack a build for this system"))
}

/// Returns this processor's x86-64 microarchitecture level.
fn get_x86_level() -> u32 {
    cfg_select! {
        target_arch = "x86_64" => {
            let has_v2 = is_x86_feature_detected!("sse4.2") && is_x86_feature_detected!("popcnt");
            let has_v3 = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("bmi2");
            let has_v4 = is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512vl");
            1 + [has_v2, has_v3, has_v4].into_iter().take_while(|is_met| *is_met).count() as u32
        }
        _ => 0,
    }
}
