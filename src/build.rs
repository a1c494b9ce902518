//! The build script, which compresses each entry of `library/` for `bundle/builtin.rs` to embed.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=library");
    let output_directory = env::var_os("OUT_DIR").map(PathBuf::from);
    let output_directory =
        output_directory.ok_or_else(|| io::Error::other("OUT_DIR is not set"))?;
    let mut entries = String::new();
    for directory in list_directory(Path::new("library"))? {
        if !directory.join("bundle.json").is_file() {
            continue;
        }
        let (mut files, mut contents) = (Vec::new(), Vec::new());
        for path in list_files(&directory)? {
            let content = fs::read(&path)?;
            files.push((path.iter().skip(2).collect::<PathBuf>(), content.len()));
            contents.extend(content);
        }
        let name = directory.file_name().unwrap_or_default();
        let data_path = output_directory.join(name).with_added_extension("deflate");
        fs::write(&data_path, miniz_oxide::deflate::compress_to_vec(&contents, 10))?;
        entries += &format!(
            "BuiltinEntry {{ name: {name:?}, files: &{files:?}, \
             compressed_contents: include_bytes!({data_path:?}) }},\n"
        );
    }
    fs::write(output_directory.join("library.rs"), format!("&[\n{entries}]\n"))
}

/// Returns the sorted paths in `directory`, without the untracked kinds of file that a working
/// copy accumulates. A stray `.env` must not reach a release.
fn list_directory(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if !(name.starts_with('.') || name == "__pycache__" || name.ends_with(".heddle")) {
            paths.push(entry.path());
        }
    }
    paths.sort();
    Ok(paths)
}

/// Returns the files under `directory`, recursively.
fn list_files(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in list_directory(directory)? {
        files.extend(if path.is_dir() { list_files(&path)? } else { vec![path] });
    }
    Ok(files)
}
