//! Checks that the programs of a bundle will be able to start on another machine.

use std::path::{Path, PathBuf};

use crate::base::error::{Context, Error, Result};
use crate::base::setting::Setting;
use crate::base::text;
use crate::definition::mount::RESERVED_DIRECTORY;
use crate::definition::plan::Plan;
use crate::definition::requirements::RequirementKind;
use crate::definition::spec::{StdioServer, TransportKind};
use crate::definition::tool_catalog::list_programs;
use crate::definition::validate::ValidatedPlan;
use crate::platform::fs::TreePath;

const SCRIPT_EXTENSIONS: [&str; 12] =
    ["py", "js", "mjs", "cjs", "ts", "mts", "sh", "rb", "php", "pl", "jar", "pyz"];
/// The commands whose first operand is a script, without any version suffix.
const INTERPRETERS: [&str; 12] =
    ["python", "node", "tsx", "deno", "bun", "uv", "sh", "bash", "ruby", "php", "perl", "java"];
/// The directories whose files the target machine is expected to have too.
const SYSTEM_DIRECTORIES: [&str; 5] = ["/usr", "/opt", "/bin", "/nix", "/snap"];

/// Fails if `prefix`, the start of a script, runs an interpreter in a virtual environment.
pub fn check_shebang(prefix: &[u8]) -> Result<()> {
    let Some(rest) = prefix.strip_prefix(b"#!") else { return Ok(()) };
    let text = String::from_utf8_lossy(&rest[..rest.len().min(1024)]);
    let mut lines = text.lines();
    // pip moves an interpreter path that is long or has spaces to an `exec` on the second line.
    let (shebang, exec_line) =
        (lines.next(), lines.next().and_then(|it| it.strip_prefix("'''exec'")));
    let words = shebang.into_iter().chain(exec_line).flat_map(str::split_whitespace);
    let quoted_words = exec_line.into_iter().flat_map(|line| line.split(['"', '\'']));
    words.chain(quoted_words).try_for_each(check_interpreter_path)
}

fn check_interpreter_path(word: &str) -> Result<()> {
    let bin_directory = Path::new(word).parent().filter(|directory| directory.ends_with("bin"));
    let is_virtual = |root: &Path| root.ends_with(".venv") || root.join("pyvenv.cfg").exists();
    if !bin_directory.and_then(Path::parent).is_some_and(is_virtual) {
        return Ok(());
    }
    let word = text::escape_controls(word);
    Err(Error::new(format!("it runs {word}, in a virtual environment that is not in the bundle"))
        .with_hint(
            "use python3 from PATH, as in `#!/usr/bin/env python3`, and pack the dependencies \
             with `pip install --target tools/lib PACKAGE`",
        ))
}

/// Returns an error for each tool, plugin or MCP server of `plan`, the plan of a bundle that is
/// being packed, that needs a file which only the author's machine has.
pub fn find_unportable_programs(plan: &Plan, validated: &ValidatedPlan) -> Vec<Error> {
    let mut problems = Vec::new();
    for program in list_programs(&validated.catalog, &validated.manifests) {
        problems.extend(check_script(program).err());
    }
    for transport in &validated.dependencies.transports {
        if let TransportKind::Stdio(server) = &transport.kind {
            let subject = || format!("MCP server {}", text::format_quoted_list([&transport.name]));
            let result = ServerChecker { plan, validated, server }.check_files();
            problems.extend(result.context(subject).err());
        }
    }
    problems
}

/// Checks the shebang of `program`, or of its target if it is packed as a launcher.
fn check_script(program: &TreePath) -> Result<()> {
    let source = program.as_disk_path().map_or_else(|| program.clone(), TreePath::from_disk);
    check_shebang(&source.read_prefix(1024).unwrap_or_default()).context(|| program)
}

struct ServerChecker<'a> {
    plan: &'a Plan,
    validated: &'a ValidatedPlan,
    server: &'a StdioServer,
}

impl ServerChecker<'_> {
    fn check_files(&self) -> Result<()> {
        let StdioServer { command, args, .. } = self.server;
        match self.find_in_bundle(command).filter(|_| command.contains('/')) {
            Some(program) => check_script(&program)?,
            None => {
                check_interpreter_path(command)?;
                // Any other absolute command is an implied requirement.
                let is_local = |directory: PathBuf| {
                    directory.parent().is_some() && Path::new(command).starts_with(directory)
                };
                let is_relative = command.contains('/') && !command.starts_with('/');
                if is_relative || self.list_author_directories().any(is_local) {
                    self.require_file(command)?;
                }
            }
        }
        let program_name = command.rsplit('/').next().unwrap_or(command);
        let program_name = program_name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
        let mut expects_script = INTERPRETERS.contains(&program_name);
        for (index, argument) in args.iter().enumerate() {
            if argument.starts_with('-')
                || argument.contains("://")
                || argument.contains(' ') && !self.is_author_file(argument)
            {
                continue;
            }
            if index > 0 && args[index - 1] == "-m" && expects_script {
                expects_script = false;
                self.check_python_module(argument)?;
                continue;
            }
            let extension = Path::new(argument).extension().unwrap_or_default();
            let has_script_extension = SCRIPT_EXTENSIONS.iter().any(|it| extension == *it);
            // Two of: an interpreter awaits its script, the extension, a file on this machine.
            let evidence = [expects_script, has_script_extension, self.is_author_file(argument)];
            let is_script = evidence.into_iter().filter(|is_met| *is_met).count() >= 2;
            if is_script || argument.trim_prefix("./").starts_with("tools/") {
                self.require_file(argument)?;
            }
            expects_script &= !is_script;
        }
        Ok(())
    }

    /// Fails if the module of `python -m MODULE` is a file of the author's that is not packed.
    fn check_python_module(&self, module: &str) -> Result<()> {
        let path = module.replace('.', "/");
        let mut files = [".py", "/__main__.py"].into_iter().map(|suffix| format!("{path}{suffix}"));
        let has_search_path = self.server.env.iter().any(|(name, _)| name == "PYTHONPATH");
        let local_file = files.find(|file| !has_search_path && self.is_author_file(file));
        local_file.map_or(Ok(()), |file| self.require_file(&file))
    }

    /// Fails unless `path` is in the bundle, in a system directory or a declared requirement.
    fn require_file(&self, path: &str) -> Result<()> {
        let is_declared = self.plan.requires.iter().any(|requirement| {
            matches!(&requirement.kind, RequirementKind::File(file) if file == path)
                || requirement.guarantees_program(path)
        });
        // An argument such as `--directory DIR` may change where the script is looked up.
        let is_in_argument_directory =
            |directory: &String| self.find_in_bundle(&format!("{directory}/{path}")).is_some();
        if is_declared
            || SYSTEM_DIRECTORIES.iter().any(|directory| Path::new(path).starts_with(directory))
            || Path::new(path.trim_prefix("./")).starts_with(RESERVED_DIRECTORY)
            || self.find_in_bundle(path).is_some()
            || self.server.args.iter().any(is_in_argument_directory)
        {
            return Ok(());
        }
        let path = text::format_quoted_list([path]);
        Err(Error::new(format!("its file {path} is not in the bundle")).with_hint(format!(
            "put it in the tools directory and write \"tools/FILE\", or pack it with {} and use a \
             relative path",
            Setting::Mount
        )))
    }

    /// Returns the packed file that `path` names for a server that runs from the bundle.
    fn find_in_bundle(&self, path: &str) -> Option<TreePath> {
        let in_cwd = self.server.cwd.as_ref().map(|cwd| format!("{cwd}/{path}"));
        let mut candidates = in_cwd.iter().map(String::as_str).chain([path]);
        candidates.find_map(|candidate| {
            let normalized = crate::definition::mount::parse_destination(candidate).ok().flatten();
            let mut mounted_paths = self.validated.mounts.iter().filter_map(|mount| {
                let rest = Path::new(normalized.as_deref()?).strip_prefix(mount.destination_path());
                Some(mount.source.join(rest.ok()?))
            });
            let in_tools = self.validated.catalog.resolve_tools_path(candidate);
            in_tools.filter(TreePath::exists).or_else(|| mounted_paths.find(TreePath::exists))
        })
    }

    /// Returns the working directory and the directory of the flow file.
    fn list_author_directories(&self) -> impl Iterator<Item = PathBuf> {
        let flow_directory =
            self.plan.flow.canonicalize().ok().and_then(|path| Some(path.parent()?.into()));
        std::env::current_dir().into_iter().chain(flow_directory)
    }

    fn is_author_file(&self, path: &str) -> bool {
        let cwd = self.server.cwd.as_deref().unwrap_or(".");
        self.list_author_directories().any(|directory| directory.join(cwd).join(path).is_file())
    }
}

/// Returns the distinct Python interpreters in the shebangs of `programs`, each a name or a path.
pub fn list_python_interpreters(programs: &mut dyn Iterator<Item = &TreePath>) -> Vec<String> {
    const MAX_INTERPRETERS: usize = 4;
    let mut interpreters = Vec::new();
    for program in programs {
        let header = String::from_utf8_lossy_owned(program.read_prefix(128).unwrap_or_default());
        let shebang = header.strip_prefix("#!").and_then(|rest| rest.lines().next());
        let interpreter =
            shebang.unwrap_or_default().split_whitespace().find(|word| is_python_interpreter(word));
        interpreters.extend(interpreter.map(String::from).filter(|it| !interpreters.contains(it)));
        interpreters.truncate(MAX_INTERPRETERS);
    }
    interpreters
}

/// Returns whether the file name of `command` is `python`, with or without a version.
pub fn is_python_interpreter(command: &str) -> bool {
    let version = command.rsplit('/').next().and_then(|name| name.strip_prefix("python"));
    version.is_some_and(|version| version.chars().all(|c| c.is_ascii_digit() || c == '.'))
}
