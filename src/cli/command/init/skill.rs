//! Creates a project that packs Agent Skills with the agent of the library entry `skills`.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;

use super::directory::{create_entries, list_file_names};
use crate::base::cancel;
use crate::base::error::{Context, Result};
use crate::bundle::{self, builtin, project};
use crate::format::document;
use crate::platform::fs::{ArchiveTree, MemoryTree, TreePath};

const SKILL_FILE_NAME: &str = "SKILL.md";
const MOUNT_NAME: &str = "skills";

/// A test case that holds for any skills, and its recording.
const TEST_FILES: [(&str, &str); 2] = [
    (
        "tests/example.yaml",
        "# Describe a real task, then record the model's replies with `heddle test . --update`.\n\
         input: {task: Which skills do you have?}\n\
         replay: example.jsonl\n\
         expect:\n  never_calls: [run_skill_script, run_command]\n",
    ),
    (
        "tests/example.jsonl",
        "{\"nodeName\":\"agent\",\"response\":{\"content\":\"A scripted reply.\"}}\n",
    ),
];

/// Returns the skill directories that `path` names: itself, the parent of a `SKILL.md`, or its
/// children. The result is empty for a project and for anything else.
pub fn find_skill_directories(path: &Path) -> Vec<PathBuf> {
    let is_skill = |directory: &Path| directory.join(SKILL_FILE_NAME).is_file();
    let Ok(mut path) = path.canonicalize() else { return Vec::new() };
    if path.ends_with(SKILL_FILE_NAME) {
        path.pop();
    }
    if is_skill(&path) {
        return vec![path];
    }
    let children = fs::read_dir(&path).ok().filter(|_| !path.join(project::FILE_NAME).exists());
    let children = children.into_iter().flatten().flatten().map(|entry| entry.path());
    children.filter(|child| is_skill(child)).collect()
}

/// Creates the project `name` in `directory` with a copy of each of `skill_directories`, and
/// returns the names of its files.
pub fn create_from_skills(
    skill_directories: &[PathBuf],
    name: &str,
    directory: &Path,
) -> Result<Vec<String>> {
    let entry = builtin::open_directory("skills")?;
    let read_entry_file = |path: &str| TreePath::from_tree(entry.clone()).join(path).read(1 << 20);
    let mut manifest =
        document::parse_user_json(project::FILE_NAME, &read_entry_file(project::FILE_NAME)?)?;
    if let Some(fields) = manifest.as_object_mut() {
        fields.retain(|key, _| !["summary", "input", "samples"].contains(&key.as_str()));
        fields.insert("name".into(), json!(name));
    }
    let agent_paths = list_file_names(entry.listing().iter());
    let mut files = vec![(project::FILE_NAME, format!("{manifest:#}\n").into_bytes().into())];
    for path in agent_paths.iter().filter(|path| *path == "flow.yaml" || path.starts_with("tools/"))
    {
        files.push((path, read_entry_file(path)?.into()));
    }
    files.extend(TEST_FILES.map(|(path, text)| (path, text.as_bytes().into())));
    let agent = MemoryTree::new(files)?;

    // List first, because `directory` may be inside a skill.
    let mut copies = Vec::new();
    for source in skill_directories {
        let target = Path::new(MOUNT_NAME).join(source.file_name().unwrap_or_default());
        list_copies(source, &target, &mut copies)?;
    }
    create_entries(
        directory,
        &[project::FILE_NAME, "flow.yaml", "tools", "tests", MOUNT_NAME],
        &|| {
            bundle::write_entries(&agent, directory)?;
            copies.iter().try_for_each(|(source, target)| {
                copy_entry(source, &directory.join(target))
                    .context(|| format!("cannot copy {}", source.display()))
            })
        },
    )?;
    let skill_paths = copies.iter().map(|(_, target)| target.to_string_lossy().into());
    Ok(list_file_names(agent.listing().iter()).into_iter().chain(skill_paths).collect())
}

/// Appends each file and symbolic link under `source` to `copies`, with its path under `target`.
/// Hidden entries, such as `.git` and `.env`, are omitted.
fn list_copies(source: &Path, target: &Path, copies: &mut Vec<(PathBuf, PathBuf)>) -> Result<()> {
    for entry in fs::read_dir(source).context(|| format!("cannot read {}", source.display()))? {
        let entry = entry?;
        let (name, file_type) = (entry.file_name(), entry.file_type()?);
        if name.as_encoded_bytes().starts_with(b".") || name == "__pycache__" {
            continue;
        }
        if file_type.is_dir() {
            list_copies(&entry.path(), &target.join(name), copies)?;
        } else if file_type.is_file() || file_type.is_symlink() {
            copies.push((entry.path(), target.join(name)));
        }
    }
    Ok(())
}

/// Copies a file with its permissions, or a symbolic link without following it.
fn copy_entry(source: &Path, target: &Path) -> Result<()> {
    cancel::check_interrupted()?;
    target.parent().map_or(Ok(()), fs::create_dir_all)?;
    match fs::read_link(source) {
        Ok(link_target) => std::os::unix::fs::symlink(link_target, target)?,
        Err(_) => drop(fs::copy(source, target)?),
    }
    Ok(())
}
