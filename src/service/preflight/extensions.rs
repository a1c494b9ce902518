//! Checks the interpreter version, system and processor that compiled Python and Node.js
//! extensions imply.

use std::path::Path;

use super::check::ProgramFinder;
use super::{CheckResult, program};
use crate::base::error::{Error, Result};
use crate::platform::fs::TreePath;
use crate::sys::memory::find_bytes;

/// Only so many files are opened, since that may inflate part of an archive for each.
const MAX_OPENED_FILES: usize = 64;
/// How much of a Node.js addon is searched for its ABI version. The symbol table comes first.
const ADDON_PREFIX_BYTES: u64 = 1 << 20;

/// One build of an extension module.
struct Extension<'a> {
    file: &'a TreePath,
    /// The builds of one module for different platforms share this, and one of them must fit.
    module_name: String,
    is_python: bool,
}

/// Returns one result each for the Python and the Node.js extensions in `directories`, if they
/// have any. `interpreters` are the Python interpreters that the tools name.
pub(super) fn check_extensions(
    directories: &[TreePath],
    interpreters: &dyn Fn() -> Vec<String>,
    finder: &mut ProgramFinder<'_>,
) -> Vec<CheckResult> {
    let mut files = Vec::new();
    directories.iter().for_each(|directory| directory.find_files(&is_extension_name, &mut files));
    if files.is_empty() {
        return Vec::new();
    }
    let extensions: Vec<_> = files.iter().filter_map(Extension::from_file).collect();
    // A bundle that carries the standard library's extensions carries its own interpreter.
    let has_own_python = files.iter().any(|file| file.parent().file_name() == "lib-dynload");
    let interpreters = (!has_own_python).then(interpreters);
    let mut checker = ExtensionChecker { finder, interpreters, opened_count: 0 };
    let mut results = Vec::new();
    for (is_python, label) in [(true, "for Python"), (false, "for Node.js")] {
        let builds = || extensions.iter().filter(|extension| extension.is_python == is_python);
        let check_module = |extension: &Extension<'_>| {
            let result = checker.check_build(extension);
            let mut other_builds =
                builds().filter(|other| other.module_name == extension.module_name);
            match result.is_ok() || other_builds.any(|other| checker.check_build(other).is_ok()) {
                true => Ok(()),
                false => result.map_err(|error| error.with_context(extension.file)),
            }
        };
        if builds().next().is_some() {
            // The modules of a real package number in the hundreds.
            let outcome = builds().take(2000).try_for_each(check_module);
            results.push(CheckResult::from_outcome("extensions", label, outcome));
        }
    }
    results
}

fn is_extension_name(name: &str) -> bool {
    let is_python =
        name.ends_with(".so") && (name.contains(".cpython-") || name.contains(".abi3."));
    is_python || name.ends_with(".pyd") || name.ends_with(".node")
}

impl<'a> Extension<'a> {
    /// Returns `None` for `fsevents`, which npm installs only on macOS and nothing else loads.
    fn from_file(file: &'a TreePath) -> Option<Self> {
        let (path, file_name) = (file.to_string(), file.file_name());
        let is_python = !file_name.ends_with(".node");
        let package = path.rsplit_once("node_modules/").filter(|_| !is_python);
        let name = package.map_or(&*file_name, |(_, rest)| rest).split(['/', '.']).next()?;
        // The platform packages of one addon are named like `NAME-linux-x64-gnu`.
        let name = ["-linux", "-darwin", "-win32"].iter().fold(name, |name, system| {
            name.split_once(system).map_or(name, |(base_name, _)| base_name)
        });
        (name != "fsevents").then(|| Self { file, module_name: name.into(), is_python })
    }
}

struct ExtensionChecker<'a, 'b> {
    finder: &'a mut ProgramFinder<'b>,
    /// `None` if the bundle carries its own interpreter.
    interpreters: Option<Vec<String>>,
    opened_count: usize,
}

impl ExtensionChecker<'_, '_> {
    fn check_build(&mut self, extension: &Extension<'_>) -> Result<()> {
        let file_name = extension.file.file_name();
        // The tag in `NAME.cpython-311-x86_64-linux-gnu.so` or `NAME.cp311-win_amd64.pyd`.
        let tag =
            file_name.rsplit('.').nth(1).filter(|tag| extension.is_python && tag.starts_with("cp"));
        let tag = tag.map(|tag| {
            tag.trim_prefix("cpython-").trim_prefix("cp").split_once('-').unwrap_or_default()
        });
        let hint = match extension.is_python {
            true => {
                "use a matching Python, or install the package for this machine with pip's \
                     --python-version and --platform, and pack again"
            }
            false => "run `npm install` on a machine like this one, and pack again",
        };
        let mut prefix = Vec::new();
        let target_result = match tag.and_then(|(_, platform)| platform.split_once("-linux")) {
            Some((architecture, _)) => {
                let architecture = architecture.replace("i386", "x86").replace("64le", "64");
                program::check_target("linux", Some(&architecture))
            }
            None if file_name.ends_with(".pyd") => program::check_target("windows", None),
            None if file_name.contains("-darwin.so") && std::env::consts::OS != "macos" => {
                program::check_target("macos (darwin)", None)
            }
            None => {
                self.opened_count += 1;
                if self.opened_count <= MAX_OPENED_FILES {
                    let size = if extension.is_python { 4096 } else { ADDON_PREFIX_BYTES };
                    prefix = extension.file.read_prefix(size).unwrap_or_default();
                }
                program::check_binary_header(&prefix)
            }
        };
        let result = target_result.and_then(|()| match tag {
            Some((version_tag, _)) => self.check_python_version(version_tag),
            None => self.check_node_abi(&file_name, &prefix),
        });
        result.map_err(|error| error.with_hint(hint))
    }

    /// `version_tag` is like `311` or `313t`.
    fn check_python_version(&mut self, version_tag: &str) -> Result<()> {
        let digits = version_tag.trim_end_matches(|c: char| !c.is_ascii_digit());
        let (Some(interpreters), Some(minor)) = (&self.interpreters, digits.strip_prefix('3'))
        else {
            return Ok(());
        };
        let expected_version = format!("3.{minor}");
        let default_names = ["python3".into(), format!("python{expected_version}")];
        let mut mismatch = None;
        for name in if interpreters.is_empty() { &default_names[..] } else { interpreters } {
            let Some(path) = self.finder.find_program(name) else { continue };
            let real_path = path.canonicalize().unwrap_or(path);
            let real_name = Path::new(&real_path).file_name().unwrap_or_default().to_string_lossy();
            // A path that a bundle chose is never executed.
            let version = match real_name.strip_prefix("python").filter(|it| it.contains('.')) {
                Some(version) => version.into(),
                None if name.contains('/') => return Ok(()),
                None => self.finder.query_program(name, &["--version"])?,
            };
            if format!("{version}.").starts_with(&format!("{expected_version}.")) {
                return Ok(());
            }
            mismatch.get_or_insert(format!("{name} is {version}"));
        }
        let mismatch = mismatch.unwrap_or_else(|| "no Python is installed".into());
        Err(Error::new(format!("it is compiled for Python {expected_version}, and {mismatch}")))
    }

    /// An addon that uses Node-API names no ABI version, and works with every Node.js.
    fn check_node_abi(&mut self, file_name: &str, prefix: &[u8]) -> Result<()> {
        const SYMBOL: &[u8] = b"node_register_module_v";
        let in_symbol = find_bytes(prefix, SYMBOL).map(|index| &prefix[index + SYMBOL.len()..]);
        let in_name = file_name.split_once(".abi").filter(|_| file_name.ends_with(".node"));
        let rest = in_symbol.or(in_name.map(|(_, rest)| rest.as_bytes())).unwrap_or_default();
        let digits = rest.iter().take(8).take_while(|byte| byte.is_ascii_digit());
        let expected_abi: String = digits.map(|byte| char::from(*byte)).collect();
        if expected_abi.is_empty() {
            return Ok(());
        }
        match self.finder.query_program("node", &["-p", "process.versions.modules"])? {
            actual_abi if actual_abi == expected_abi => Ok(()),
            actual_abi => Err(Error::new(format!(
                "it is compiled for NODE_MODULE_VERSION {expected_abi}, and node has {actual_abi}"
            ))),
        }
    }
}
