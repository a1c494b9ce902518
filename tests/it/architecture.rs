//! Structural rules: dependencies, layers, import cycles, `unsafe`, and tables that the manual repeats.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use heddle::cli::args::commands::{self, ALL};
use heddle::cli::args::{flags, man};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn read_file(path: impl AsRef<Path>) -> String {
    fs::read_to_string(Path::new(ROOT).join(path)).unwrap()
}

/// Returns the Rust files under `directory`, relative to the repository root.
fn list_sources(directory: impl AsRef<Path>) -> Vec<PathBuf> {
    let entries = fs::read_dir(Path::new(ROOT).join(&directory)).unwrap();
    let paths = entries.map(|entry| directory.as_ref().join(entry.unwrap().file_name()));
    let is_directory = |path: &Path| Path::new(ROOT).join(path).is_dir();
    let files =
        paths.flat_map(|path| if is_directory(&path) { list_sources(&path) } else { vec![path] });
    files.filter(|path| path.extension().is_some_and(|extension| extension == "rs")).collect()
}

/// Returns the code of `path` without comment lines and unit tests.
fn read_code(path: &Path) -> String {
    let text = read_file(path);
    let lines = text.split("#[cfg(test)]\nmod tests").next().unwrap().lines();
    lines.filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n")
}

/// Returns the module path of a file: `src/engine/node/mod.rs` gives `engine::node`.
fn get_module_path(path: &Path) -> String {
    let path = path.to_str().unwrap().trim_prefix("src/").trim_suffix(".rs");
    path.trim_suffix("/mod").replace('/', "::")
}

/// Returns every path with a `::` in `code`. `a::{b, c}` gives `a::b` and `a::c`.
fn extract_paths(code: &str) -> Vec<String> {
    let (mut paths, mut prefixes, mut path) = (Vec::new(), Vec::<String>::new(), String::new());
    for character in code.replace("::", "/").chars() {
        if character.is_alphanumeric() || "_/".contains(character) {
            path.push(character);
            continue;
        }
        let full_path = prefixes.concat() + &path;
        if character == '{' && path.ends_with('/') {
            prefixes.push(path.clone());
        } else if !path.is_empty() && full_path.contains('/') {
            paths.push(full_path.replace('/', "::"));
        }
        if character == '}' {
            prefixes.pop();
        }
        path.clear();
    }
    paths
}

/// Maps each module under `src` to the other modules that it refers to.
fn build_import_graph() -> BTreeMap<String, Vec<String>> {
    let files = list_sources("src");
    let modules: Vec<_> = files.iter().map(|file| get_module_path(file)).collect();
    let resolve = |module: &str, path: &str| {
        let mut segments: Vec<_> = module.split("::").collect();
        for segment in path.split("::") {
            match segment {
                "crate" => segments.clear(),
                "super" => drop(segments.pop()),
                "self" => {}
                name => segments.push(name),
            }
        }
        let mut prefixes = (1..=segments.len()).rev().map(|length| segments[..length].join("::"));
        prefixes.find(|prefix| modules.contains(prefix)).filter(|target| target != module)
    };
    let list_imports = |(file, module): (&PathBuf, &String)| {
        let paths = extract_paths(&read_code(file));
        (module.clone(), paths.iter().filter_map(|path| resolve(module, path)).collect())
    };
    files.iter().zip(&modules).map(list_imports).collect()
}

/// Returns the modules of `graph` under `prefix` that are on an import cycle or import one.
fn find_cyclic_modules(mut graph: BTreeMap<String, Vec<String>>, prefix: &str) -> Vec<String> {
    graph.retain(|module, _| module.starts_with(prefix));
    assert!(graph.len() > 1, "no modules under {prefix}");
    loop {
        let remaining: Vec<_> = graph.keys().cloned().collect();
        graph.retain(|_, imports| imports.iter().any(|import| remaining.contains(import)));
        if graph.len() == remaining.len() {
            return remaining;
        }
    }
}

#[test]
fn there_are_two_dependencies() {
    let manifest = read_file("Cargo.toml");
    let tables = manifest
        .split("\n[")
        .filter(|table| table.lines().next().unwrap().contains("dependencies"));
    let lines = tables.flat_map(|table| table.lines().skip(1));
    let mut names: Vec<_> = lines.filter_map(|line| Some(line.split_once(" = ")?.0)).collect();
    names.sort();
    names.dedup();
    assert_eq!(names, ["miniz_oxide", "serde_json"]);
}

#[test]
fn a_layer_imports_only_those_listed_above_it() {
    let library_root = read_file("src/lib.rs");
    let layers: Vec<_> =
        library_root.lines().filter_map(|line| line.strip_circumfix("pub mod ", ';')).collect();
    assert!((9..=11).contains(&layers.len()), "{layers:?}");
    let get_index =
        |module: &str| layers.iter().position(|layer| module.split("::").next() == Some(layer));
    let mut violations = Vec::new();
    for (module, imports) in build_import_graph() {
        let Some(index) = get_index(&module) else { continue };
        let upward = imports.iter().filter(|import| get_index(import) > Some(index));
        violations.extend(upward.map(|import| format!("{module} imports {import}")));
    }
    assert!(violations.is_empty(), "{violations:#?}");
}

#[test]
fn the_engine_and_the_workspace_have_no_import_cycle() {
    for prefix in ["engine", "service::workspace"] {
        assert_eq!(find_cyclic_modules(build_import_graph(), prefix), [""; 0]);
    }
}

#[test]
fn an_import_cycle_is_detected() {
    assert_eq!(
        extract_paths("use super::{a, b::{C, d}};\n"),
        ["super::a", "super::b::C", "super::b::d"]
    );
    let mut graph = build_import_graph();
    graph.get_mut("engine::checkpoint").unwrap().push("engine::flow".into());
    assert!(find_cyclic_modules(graph, "engine").contains(&"engine::checkpoint".into()));
}

#[test]
fn only_the_cli_names_flags_or_prints() {
    let flag_names: Vec<_> = flags::list_flags(ALL).map(|flag| flag.name).collect();
    let mut violations = Vec::new();
    for path in list_sources("src") {
        if ["src/cli", "src/build.rs", "src/main.rs"].iter().any(|prefix| path.starts_with(prefix))
        {
            continue;
        }
        let code = read_code(&path);
        let words = code.split(|character: char| !character.is_alphanumeric() && character != '-');
        // Other programs have `--version` too.
        let is_flag = |word: &str| word != "--version" && flag_names.contains(&word);
        let forbidden =
            words.filter(|word| is_flag(word) || ["println", "eprintln"].contains(word));
        violations.extend(forbidden.map(|word| format!("{}: {word}", path.display())));
    }
    assert!(violations.is_empty(), "{violations:#?}");
}

#[test]
fn every_setting_is_a_flag() {
    let code = read_code(Path::new("src/base/setting.rs"));
    let variants = code.split("pub enum Setting {").nth(1).unwrap().split('}').next().unwrap();
    let mut flag_names: Vec<_> = variants
        .split_whitespace()
        .map(|variant| flags::format_setting(variant.trim_suffix(',')))
        .collect();
    flag_names.retain(|name| flags::list_flags(ALL).all(|flag| flag.name != name));
    assert_eq!(flag_names, [""; 0]);
}

#[test]
fn only_sys_may_be_unsafe() {
    assert!(read_file("Cargo.toml").contains("unsafe_code = \"deny\""));
    let mut files = [list_sources("src"), list_sources("tests")].concat();
    files.retain(|path| {
        !path.ends_with("architecture.rs") && read_file(path).contains("unsafe_code")
    });
    assert_eq!(files, ["src/sys/mod.rs", "tests/it/support/pty.rs"].map(Path::new));
}

#[test]
fn no_command_has_two_flags_of_one_spelling() {
    for command in commands::list_commands(ALL) {
        let mut spellings: Vec<_> =
            flags::list_flags(command.id).map(|flag| flag.name.to_owned()).collect();
        spellings
            .extend(flags::list_flags(command.id).filter_map(|flag| flag.short.map(String::from)));
        spellings.sort();
        assert!(spellings.windows(2).all(|pair| pair[0] != pair[1]), "{spellings:?}");
    }
}

#[test]
fn the_examples_in_help_use_flags_of_their_command() {
    for command in commands::list_commands(ALL) {
        let words = command.examples.iter().flat_map(|example| example.split(' '));
        for word in words.filter(|word| word.starts_with("--")) {
            assert!(
                flags::list_flags(command.id).any(|flag| flag.name == word),
                "{}: {word}",
                command.name
            );
        }
    }
}

#[test]
fn the_manual_lists_exactly_the_flags_of_each_group() {
    let page = read_file("docs/reference/command-line.md");
    for (heading, group) in flags::GROUPS {
        let format_flag = |flag: &flags::Flag| {
            let star = if flag.repeats { r"\*" } else { "" };
            format!("`{}`{star}", flag.format_usage().replace('|', r"\|"))
        };
        let mut usages: Vec<_> = group.iter().map(format_flag).collect();
        usages.dedup();
        let cell = format!("| {} |\n", usages.join(" "));
        assert!(page.contains(&cell), "the row {heading} must end in: {cell}");
    }
}

#[test]
fn the_manual_names_every_command_and_variable() {
    let page = read_file("docs/reference/command-line.md");
    let variables = man::VARIABLES.iter().map(|(name, _)| name.to_string());
    for name in commands::list_commands(ALL).map(|command| command.format_usage()).chain(variables)
    {
        assert!(
            page.contains(&format!("`{name}`")),
            "docs/reference/command-line.md does not mention {name}"
        );
    }
}
