//! The paths that a confined process can read and write, which every backend enforces.

use std::collections::BTreeMap;
use std::io;
use std::path::{Component, Path, PathBuf};

use crate::base::environment;
use crate::platform::fs;

#[cfg(target_os = "linux")]
const SYSTEM_PATHS: &[&str] =
    &["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/opt", "/etc/resolv.conf"];
#[cfg(not(target_os = "linux"))]
const SYSTEM_PATHS: &[&str] = &[
    "/usr",
    "/bin",
    "/sbin",
    "/System",
    "/Library",
    "/opt",
    "/dev",
    "/private/etc",
    "/private/var/db",
    "/private/var/select",
];

/// The devices that every confined process can read and write. /dev/tty can only refer to a
/// pseudoterminal that the process created, because it starts in a new session.
pub const DEVICES: [&str; 6] =
    ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];

/// The number of symlinks that Linux follows in one path.
const MAX_SYMLINKS: usize = 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    pub writable: bool,
    pub is_directory: bool,
}

/// Invariant: no grant is nested in one with at least the same access. In particular none is nested
/// in a writable grant, so a confined process cannot replace a granted path with a symlink.
#[derive(Clone, Debug, Default)]
pub struct Grants {
    /// Keyed by canonical path, so that a directory sorts before its entries.
    pub paths: BTreeMap<PathBuf, Grant>,
    /// The symlinks traversed to reach `paths`, with their targets.
    pub symlinks: BTreeMap<PathBuf, PathBuf>,
}

impl Grants {
    pub fn for_system() -> Self {
        let mut grants = Self::default();
        SYSTEM_PATHS.iter().for_each(|path| grants.add_path(path.as_ref(), false));
        grants
    }

    /// Grants the current target of `path`. Does nothing if it does not exist.
    pub fn add_path(&mut self, path: &Path, writable: bool) {
        let mut symlinks = Vec::new();
        let canonical = std::path::absolute(path)
            .and_then(|path| resolve_symlinks("/".into(), &path, &mut symlinks));
        // Each backend provides /proc itself.
        let Some(canonical) = canonical.ok().filter(|canonical| !canonical.starts_with("/proc"))
        else {
            return;
        };
        self.symlinks.extend(symlinks.into_iter().filter(|(link, _)| !link.starts_with("/proc")));
        if canonical.parent().is_some() {
            let is_directory = canonical.is_dir();
            return self.add_canonical_path(canonical, Grant { writable, is_directory });
        }
        for entry in canonical.read_dir().into_iter().flatten().flatten() {
            if entry.file_name() != "dev" {
                self.add_path(&entry.path(), writable);
            }
        }
    }

    /// Grants `path`, which must contain no symlink.
    pub fn add_canonical_path(&mut self, path: PathBuf, grant: Grant) {
        if !self.allows_path(&path, grant.writable) {
            self.paths
                .retain(|inner, it| !inner.starts_with(&path) || it.writable && !grant.writable);
            self.paths.insert(path, grant);
        }
    }

    /// Returns whether a grant contains `path` and, if `writable` is true, allows writing.
    pub fn allows_path(&self, path: &Path, writable: bool) -> bool {
        path.ancestors()
            .any(|ancestor| self.paths.get(ancestor).is_some_and(|it| it.writable || !writable))
    }
}

/// Returns the canonical form of `path` relative to the canonical directory `current`, and appends
/// each traversed symlink to `symlinks`. Fails if a component is missing or symlinks form a loop.
fn resolve_symlinks(
    mut current: PathBuf,
    path: &Path,
    symlinks: &mut Vec<(PathBuf, PathBuf)>,
) -> io::Result<PathBuf> {
    for component in path.components() {
        match component {
            Component::ParentDir => _ = current.pop(),
            Component::CurDir => {}
            _ if !current.join(component).symlink_metadata()?.is_symlink() => {
                current.push(component)
            }
            _ if symlinks.len() > MAX_SYMLINKS => {
                return Err(io::Error::other("too many symlinks"));
            }
            _ => {
                let target = current.join(component).read_link()?;
                symlinks.push((current.join(component), target.clone()));
                current = resolve_symlinks(current, &target, symlinks)?;
            }
        }
    }
    Ok(current)
}

/// Returns the name of the user's private directory that granting `directory` would expose, if any.
pub fn find_exposed_directory(directory: &Path) -> Option<&'static str> {
    let contains =
        |path: PathBuf| path.canonicalize().is_ok_and(|path| path.starts_with(directory));
    if environment::get_variable("HOME").is_some_and(|home| contains(home.into())) {
        return Some("the home directory");
    }
    (contains(fs::get_temp_root()) || contains("/tmp".into())).then_some("the temporary directory")
}

/// Returns the paths that `program` needs: itself, its directory unless that exposes a private one
/// and, for a `bin` directory, the sibling library directories. For a symlink, such as a virtual
/// environment's interpreter, both installations are included.
pub fn get_installation_paths(program: &Path) -> Vec<PathBuf> {
    let mut paths = vec![program.to_path_buf()];
    let canonical = program.canonicalize().ok();
    for directory in
        [Some(program), canonical.as_deref()].into_iter().flatten().filter_map(Path::parent)
    {
        if directory
            .canonicalize()
            .is_ok_and(|directory| find_exposed_directory(&directory).is_none())
        {
            paths.push(directory.into());
        }
        let sibling_names: &[&str] = match directory.file_name().and_then(|name| name.to_str()) {
            Some("bin" | "sbin") => &["lib", "lib64", "libexec", "pyvenv.cfg"],
            // A version manager such as pyenv, whose shim locates the actual program.
            Some("shims") => &["bin", "libexec", "pyenv.d", "plugins", "version", "versions"],
            _ => &[],
        };
        paths.extend(sibling_names.iter().map(|name| directory.with_file_name(name)));
    }
    paths
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::platform::fs::TempDir;

    #[test]
    fn write_grant_takes_precedence_over_overlapping_read_grant() {
        let mut grants = Grants::default();
        for (path, writable) in
            [("/a/b/c", false), ("/a/b", true), ("/a", false), ("/a/b/d", true), ("/a/e", false)]
        {
            grants.add_canonical_path(path.into(), Grant { writable, is_directory: true });
        }
        let remaining: Vec<_> =
            grants.paths.iter().map(|(path, it)| (path.to_str().unwrap(), it.writable)).collect();
        assert_eq!(remaining, [("/a", false), ("/a/b", true)]);
    }

    #[test]
    fn symlink_grants_its_target_and_is_recorded() {
        let temp = TempDir::new("test").unwrap();
        let get_path = |name| temp.path().join(name);
        std::fs::create_dir(get_path("real")).unwrap();
        for (link, target) in [("one", "two"), ("two", "./real/../real"), ("loop", "loop")] {
            std::os::unix::fs::symlink(target, get_path(link)).unwrap();
        }
        let mut grants = Grants::default();
        ["one", "loop", "absent"].iter().for_each(|name| grants.add_path(&get_path(name), false));
        assert_eq!(grants.paths.into_keys().collect::<Vec<_>>(), [get_path("real")]);
        assert_eq!(
            grants.symlinks.into_keys().collect::<Vec<_>>(),
            [get_path("one"), get_path("two")]
        );
    }
}
