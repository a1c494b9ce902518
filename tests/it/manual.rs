//! Checks the manual: its examples run, its flags exist and its links resolve.

use std::fs;
use std::path::{Path, PathBuf};

use heddle::cli::args::{commands, flags};

use crate::support::model::{MockServer, Reply};
use crate::support::*;

fn list_directory(directory: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(directory)).unwrap();
    entries.map(|entry| entry.unwrap().path()).collect()
}

fn list_manual_pages() -> Vec<PathBuf> {
    let paths =
        ["docs", "docs/guides", "docs/reference", "docs/internals"].map(list_directory).concat();
    paths.into_iter().filter(|path| path.is_file()).collect()
}

/// Returns the path and text of every page.
fn read_pages() -> Vec<(PathBuf, String)> {
    let entries = list_directory("library").into_iter().map(|entry| entry.join("README.md"));
    let paths = [list_directory(""), list_manual_pages()].concat().into_iter().chain(entries);
    let pages = paths.filter(|path| path.extension().is_some_and(|item| item == "md"));
    pages.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
}

/// Returns the prose of `page`, and each fenced block with its label.
fn split_page(page: &str) -> (String, Vec<(&str, &str)>) {
    let split_at_fences = || page.split("\n```");
    let blocks = split_at_fences().skip(1).step_by(2).map(|item| item.split_once('\n').unwrap());
    (split_at_fences().step_by(2).collect(), blocks.collect())
}

#[test]
fn the_examples_run() {
    let mirror = TestEnvironment::new();
    for entry in list_directory("library").iter().filter(|entry| entry.is_dir()) {
        let packed = mirror.library.join(entry.file_name().unwrap()).with_extension("heddle");
        mirror.heddle_command("bundle").arg(entry).arg("-o").arg(packed).run().assert_success();
    }
    let binary_directory = Path::new(HEDDLE).parent().unwrap();
    let path = format!("{}:{}", binary_directory.display(), std::env::var("PATH").unwrap());
    let mut script_count = 0;
    for (name, page) in read_pages() {
        let env = TestEnvironment::new()
            .env("PATH", &path)
            .env("HEDDLE_LIBRARY", mirror.library.display());
        for (_, script) in split_page(&page).1.iter().filter(|(label, _)| *label == "sh test") {
            eprintln!("{}:\n{script}", name.display());
            env.program_command("bash").args("-eo pipefail -c").arg(script).run().assert_success();
            script_count += 1;
        }
    }
    assert!(script_count > 0);
}

#[test]
fn each_documented_command_accepts_its_flags() {
    let (mut errors, mut flag_count) = (Vec::new(), 0);
    for (name, page) in read_pages() {
        let text = page.replace("\\\n", "");
        for call in text.split("heddle ").skip(1) {
            let call = call.split(['\n', '`', '|', ';', '&', '#', ')']).next().unwrap();
            let is_named = |item: &&commands::Command| call.starts_with(&format!("{} ", item.name));
            let Some(command) = commands::list_commands(commands::ALL).find(is_named) else {
                continue;
            };
            for word in call.split([' ', '=']).filter(|word| word.starts_with("--")) {
                flag_count += 1;
                if !flags::list_flags(command.id).any(|flag| flag.name == word) {
                    errors.push(format!("{}: {word} in heddle {call}", name.display()));
                }
            }
        }
    }
    assert!(flag_count > 0 && errors.is_empty(), "{errors:#?}");
}

/// Returns the anchor of `heading`.
fn build_anchor(heading: &str) -> String {
    let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    words.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
}

#[test]
fn each_link_resolves_to_a_file_and_a_heading() {
    let mut broken = Vec::new();
    for (name, page) in read_pages() {
        let prose = split_page(&page).0;
        let links = prose.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { name.clone() } else { name.with_file_name(file) };
            let has_heading = || {
                let text = fs::read_to_string(&target).unwrap();
                text.lines().any(|line| line.starts_with('#') && build_anchor(line) == heading)
            };
            if !(target.exists() && (heading.is_empty() || has_heading())) {
                broken.push(format!("{}: {link}", name.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_readme_lists_every_page() {
    for page in list_manual_pages() {
        let link =
            format!("({})", page.strip_prefix(env!("CARGO_MANIFEST_DIR")).unwrap().display());
        assert!(include_str!("../../README.md").contains(&link), "README.md lacks {link}");
    }
}

#[test]
fn the_architecture_maps_every_module() {
    for module in list_directory("src") {
        let slash = if module.is_dir() { "/" } else { "" };
        let name = format!("`{}{slash}`", module.file_name().unwrap().display());
        assert!(
            include_str!("../../docs/internals/architecture.md").contains(&name),
            "{name} is missing"
        );
    }
}

/// Replaces `pip install --target DIR humanize`, which needs the network.
const MOCK_PIP: &str = r#"#!/bin/sh
mkdir -p "$4" && echo 'naturalsize = lambda count: f"{count / 1e6} MB"' > "$4/$5.py"
"#;

#[test]
fn the_tutorial_runs_from_an_empty_directory() {
    if ["python3", "ssh-keygen", "curl"].into_iter().any(is_program_missing) {
        return;
    }
    let model = MockServer::with_handler(|request| {
        let body = request.parse_body();
        let message = body["messages"].as_array().unwrap().last().unwrap();
        match message["role"].as_str() {
            Some("tool") => Reply::text(&format!("The result is {}.", message["content"])),
            _ => Reply::calls(&[("format_size", json!({"bytes": 3_500_000}))]),
        }
    });
    let env = TestEnvironment::new().env("HEDDLE_MODEL_URL", model.get_base_url());
    env.write_executable(env.home.join("pip"), MOCK_PIP);
    let binary_directory = Path::new(HEDDLE).parent().unwrap().display();
    let path =
        format!("{}:{binary_directory}:{}", env.home.display(), std::env::var("PATH").unwrap());
    let free_address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let blocks = split_page(include_str!("../../docs/tutorial.md")).1;
    let script = blocks.iter().map(|(_, script)| *script).collect::<Vec<_>>().join("\n");
    let script = script.replace("127.0.0.1:4319", &free_address.to_string());
    let script = format!("trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n{script}");
    let command = env.program_command("bash").args("-eo pipefail -c").arg(script);
    let output = command.env("PATH", path).run().assert_success();
    assert_eq!(output.stdout.matches("3.5 MB").count(), 3, "{output}");
    output.assert_stderr_contains(&["release@example.org", "Listening on"]);
}
