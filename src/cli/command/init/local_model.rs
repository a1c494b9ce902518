//! The project of `heddle init --gguf FILE --llama-server PATH`, which carries its model server.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::base::cancel;
use crate::base::environment;
use crate::base::error::{Context, Error, Result};
use crate::bundle::project;
use crate::platform::fs::TreePath;
use crate::platform::loader::{LibraryResolver, SharedLibrary};
use crate::platform::process;

pub const TOP_LEVEL_NAMES: [&str; 3] = [project::FILE_NAME, FLOW_FILE, "tools"];
const FLOW_FILE: &str = "flow.yaml";
const SERVER_DIRECTORY: &str = "tools/llama";

/// Libraries that must match the target's dynamic loader or kernel driver, by name up to `.so`.
const HOST_LIBRARIES: [&str; 9] =
    ["libc", "libm", "libmvec", "libdl", "libpthread", "librt", "libresolv", "libutil", "libcuda"];
/// Libraries that every distribution has. They are copied only if the server brings its own.
const BASE_LIBRARIES: [&str; 3] = ["libstdc++", "libgcc_s", "libz"];
/// Each library with the name prefixes of those that it loads from its directory with `dlopen`.
const RUNTIME_LOADED_LIBRARIES: [(&str, &[&str]); 2] = [
    ("libggml", &["libggml-"]),
    (
        "libmkl_rt",
        &[
            "libmkl_core.",
            "libmkl_intel_lp64.",
            "libmkl_gnu_thread.",
            "libmkl_sequential.",
            "libmkl_def.",
            "libmkl_avx2.",
            "libmkl_avx512.",
        ],
    ),
];

pub struct LocalModelProject {
    /// Each file's name in the project, with its source.
    copies: Vec<(String, PathBuf)>,
    service: Value,
}

impl LocalModelProject {
    /// Collects the files of the project. Fails if `model` is not a GGUF file, or if this machine
    /// could not load `server`.
    pub fn collect_files(model: &Path, server: &Path) -> Result<Self> {
        let mut copies = list_model_files(model).context(|| "--gguf")?;
        let server_name = format!("{SERVER_DIRECTORY}/llama-server");
        let mut service = json!({
            "name": "llm",
            "command": [server_name, "-m", copies[0].0, "--host", "127.0.0.1", "--port", "{{port}}", "--jinja"],
            "readyPath": "/health",
            "startTimeout": 120,
        });
        let server = find_server(server).context(|| "--llama-server")?;
        let libraries = list_server_libraries(&server).context(|| "--llama-server")?;
        copies.push((server_name, server));
        let has_library = |stem| libraries.iter().any(|library| get_stem(&library.name) == stem);
        for library in libraries.iter().skip(1).filter(|library| should_copy(library)) {
            copies.push((
                format!("{SERVER_DIRECTORY}/{}", library.name),
                library.path.canonicalize()?,
            ));
            service["env"]["LD_LIBRARY_PATH"] = SERVER_DIRECTORY.into();
        }
        // MKL's default threading layer needs Intel's OpenMP runtime, which nothing else links.
        if has_library("libmkl_rt") {
            service["env"]["MKL_THREADING_LAYER"] =
                if has_library("libgomp") { "GNU" } else { "SEQUENTIAL" }.into();
        }
        Ok(Self { copies, service })
    }

    pub fn list_file_names(&self) -> Vec<String> {
        let copied_names = self.copies.iter().map(|(name, _)| name.as_str());
        [project::FILE_NAME, FLOW_FILE].into_iter().chain(copied_names).map(String::from).collect()
    }

    pub fn write_files(&self, directory: &Path) -> Result<()> {
        let fields = json!({
            "flow": FLOW_FILE,
            "toolsDir": "tools",
            "services": [self.service],
            "input": {"query": "What is the capital of France?"},
        });
        fs::create_dir_all(directory.join(SERVER_DIRECTORY))?;
        fs::write(directory.join(project::FILE_NAME), format!("{fields:#}\n"))?;
        fs::write(directory.join(FLOW_FILE), include_str!("local_model.yaml"))?;
        for (name, source) in &self.copies {
            cancel::check_interrupted()?;
            let destination = directory.join(name);
            fs::copy(source, &destination)
                .context(|| format!("cannot copy {}", source.display()))?;
            // An executable file directly in tools/ would be a tool.
            let mode = if name.starts_with(SERVER_DIRECTORY) && !name.ends_with(".gguf") {
                0o755
            } else {
                0o644
            };
            fs::set_permissions(&destination, Permissions::from_mode(mode))?;
        }
        Ok(())
    }
}

/// Returns the project name and source of `model` or, if it is split, of each of its parts.
fn list_model_files(model: &Path) -> Result<Vec<(String, PathBuf)>> {
    let file_name = model.file_name().unwrap_or_default().to_string_lossy();
    let split_name = || {
        let (start, count) = file_name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (prefix, index) = start.rsplit_once('-')?;
        Some((prefix, count.parse::<u16>().ok().filter(|_| index.len() == 5 && count.len() == 5)?))
    };
    let files = match split_name() {
        Some((prefix, count @ 1..)) => {
            let suffixes = (1..=count).map(|index| format!("-{index:05}-of-{count:05}.gguf"));
            suffixes
                .map(|suffix| {
                    (
                        format!("tools/model{suffix}"),
                        model.with_file_name(format!("{prefix}{suffix}")),
                    )
                })
                .collect()
        }
        _ => vec![("tools/model.gguf".into(), model.into())],
    };
    for (_, path) in &files {
        if TreePath::from_disk(path).read_prefix(4)? != b"GGUF" {
            return Err(Error::new(format!("{} is not a GGUF file", path.display())).with_hint(
                "download the .gguf file itself, not a Git LFS pointer or safetensors",
            ));
        }
    }
    Ok(files)
}

/// Returns the canonical path of `server`, which can also be the name of a program on `PATH`.
fn find_server(server: &Path) -> Result<PathBuf> {
    let path = process::find_program(server).filter(|_| !server.exists()).unwrap_or(server.into());
    let path = path.canonicalize().context(|| server.display())?;
    if !process::is_executable(&path) {
        return Err(Error::new(format!("{} is not an executable file", server.display())));
    }
    Ok(path)
}

/// Returns `server` and the libraries that it links or loads at run time.
fn list_server_libraries(server: &Path) -> Result<Vec<SharedLibrary>> {
    let server = TreePath::from_disk(server);
    let search_path = environment::get_variable("LD_LIBRARY_PATH").unwrap_or_default();
    let directories =
        search_path.split(':').filter(|entry| !entry.is_empty()).map(TreePath::from_disk);
    // Release archives keep the libraries beside the program, not always with an rpath.
    let mut resolver =
        LibraryResolver::resolve_program(&server, directories.chain([server.parent()]).collect())?;
    // A run-time backend whose own dependencies are missing is optional, as it is for the server.
    Error::combine(std::mem::take(&mut resolver.problems))?;
    for (loader_stem, prefixes) in RUNTIME_LOADED_LIBRARIES {
        let loader =
            resolver.libraries.iter().find(|library| get_stem(&library.name) == loader_stem);
        let Some(directory) = loader.map(|library| library.path.parent()) else { continue };
        let directories = [server.parent(), directory.join("ggml/backends0"), directory];
        // In reverse order, `libx.so.3` precedes and replaces its development symlink `libx.so`.
        for path in directories
            .iter()
            .flat_map(|directory| directory.list_children().unwrap_or_default())
            .rev()
        {
            let name = path.file_name();
            let is_loaded =
                resolver.libraries.iter().any(|library| get_stem(&library.name) == get_stem(&name));
            let is_loadable_name = name.ends_with(".so") || loader_stem != "libggml";
            if !is_loaded
                && is_loadable_name
                && prefixes.iter().any(|prefix| name.starts_with(prefix))
            {
                resolver.add_plugin(&path)?;
            }
        }
    }
    Ok(resolver.libraries)
}

fn should_copy(library: &SharedLibrary) -> bool {
    let stem = get_stem(&library.name);
    let is_host_library =
        HOST_LIBRARIES.contains(&stem) || stem.starts_with("ld-") || stem.starts_with("libc.musl");
    !(is_host_library
        || library.name.contains('/')
        || library.is_system && BASE_LIBRARIES.contains(&stem))
}

/// Returns the name of a library without `.so` and its version.
fn get_stem(name: &str) -> &str {
    name.split_once(".so").map_or(name, |(stem, _)| stem)
}
