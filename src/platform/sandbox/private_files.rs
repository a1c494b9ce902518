//! The private files inside the system directories, which every confined process can read.
//!
//! Confined processes run as heddle's user, so file permissions alone would give root's tools
//! /etc/shadow and every service's keys. Each backend denies the paths found here: configuration
//! that other users cannot read, and a home or temporary directory under /opt or /usr.

use std::ffi::OsStr;
use std::fs::Metadata;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::SandboxPolicy;
use crate::base::environment;
use crate::platform::fs;
use crate::sys::dir::Dir;

const SCAN_ROOTS: [&str; 2] =
    [if cfg!(target_os = "macos") { "/private/etc" } else { "/etc" }, "/usr/local/etc"];

/// A scan takes longer than a short tool call, so calls in quick succession share one.
const MAX_SCAN_AGE: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct PrivatePath {
    pub path: PathBuf,
    pub is_directory: bool,
}

pub type PrivatePaths = Arc<Vec<PrivatePath>>;

#[derive(Debug)]
pub struct PrivateFileScanner {
    /// Canonical paths that the user granted by name. Nothing beneath them is private.
    explicit_grants: Vec<PathBuf>,
    /// Canonical paths that must stay reachable, although entries beneath them can be private.
    implicit_grants: Vec<PathBuf>,
    /// Canonical directories that are private whatever their permissions.
    private_roots: Vec<PathBuf>,
    last_scan: Mutex<Option<(Instant, PrivatePaths)>>,
}

impl PrivateFileScanner {
    pub fn new(policy: &SandboxPolicy) -> Self {
        let explicit_paths = policy.read_paths.iter().chain(&policy.write_paths);
        let home = environment::get_raw_variable("HOME").map(PathBuf::from);
        let user_directories = home
            .into_iter()
            .chain([fs::get_temp_root()])
            .filter_map(|path| path.canonicalize().ok());
        let mut private_roots: Vec<PathBuf> = Vec::new();
        for directory in user_directories.filter(|path| is_inside_system_directory(path)) {
            if !private_roots.iter().any(|root| directory.starts_with(root)) {
                private_roots.retain(|root| !root.starts_with(&directory));
                private_roots.push(directory);
            }
        }
        Self {
            explicit_grants: explicit_paths.filter_map(|path| path.canonicalize().ok()).collect(),
            implicit_grants: policy.implicit_read_paths.clone(),
            private_roots,
            last_scan: Mutex::default(),
        }
    }

    /// Returns the private paths for a process that is also granted the canonical `own_paths`.
    pub fn list_paths(&self, own_paths: &[PathBuf]) -> PrivatePaths {
        let roots =
            || self.private_roots.iter().map(PathBuf::as_path).chain(SCAN_ROOTS.map(Path::new));
        let mut affected_paths =
            own_paths.iter().filter(|path| roots().any(|root| path.starts_with(root))).peekable();
        if affected_paths.peek().is_some() {
            return self
                .scan_roots(&Vec::from_iter(affected_paths.chain(&self.explicit_grants).cloned()));
        }
        let mut last_scan = crate::lock(&self.last_scan);
        last_scan.take_if(|(time, _)| time.elapsed() > MAX_SCAN_AGE);
        let scan = || (Instant::now(), self.scan_roots(&self.explicit_grants));
        last_scan.get_or_insert_with(scan).1.clone()
    }

    fn scan_roots(&self, exempt_paths: &[PathBuf]) -> PrivatePaths {
        let mut scan =
            Scan { exempt_paths, implicit_grants: &self.implicit_grants, results: Vec::new() };
        for root in SCAN_ROOTS.map(Path::new) {
            if root.symlink_metadata().is_ok_and(|metadata| metadata.is_dir())
                && !scan.is_exempt(root)
            {
                scan.visit_directory(root, false);
            }
        }
        self.private_roots.iter().for_each(|root| scan.add_private_path(root.clone(), true));
        Arc::new(scan.results)
    }
}

/// Returns whether `path` is a subdirectory such as /opt/app or /usr/home/name. System accounts have
/// homes such as /usr/sbin, which must stay readable.
fn is_inside_system_directory(path: &Path) -> bool {
    [("/opt", 1), ("/usr", 2)].into_iter().any(|(root, min_depth)| {
        path.strip_prefix(root).is_ok_and(|rest| rest.components().count() >= min_depth)
    })
}

struct Scan<'a> {
    exempt_paths: &'a [PathBuf],
    implicit_grants: &'a [PathBuf],
    results: Vec<PrivatePath>,
}

impl Scan<'_> {
    fn is_exempt(&self, path: &Path) -> bool {
        self.exempt_paths.iter().any(|exempt| path.starts_with(exempt))
    }

    /// Collects the private entries of `directory`; all of them if `is_private` is true.
    fn visit_directory(&mut self, directory: &Path, is_private: bool) {
        for entry in directory.read_dir().into_iter().flatten().flatten() {
            // A symlink has no permissions of its own.
            if entry.file_type().is_ok_and(|file_type| file_type.is_symlink()) {
                continue;
            }
            let Ok(metadata) = entry.metadata() else { continue };
            if is_private || is_restricted(&metadata) {
                // Each denied path costs a mount per call, and an ordinary user can access few.
                if !is_accessible(directory, &entry.file_name(), metadata.is_dir()) {
                    continue;
                }
                self.add_private_path(entry.path(), metadata.is_dir());
            } else if metadata.is_dir() {
                self.visit_directory(&entry.path(), false);
            }
        }
    }

    /// Records `path` or, if a grant is inside it, its entries that do not lead to a grant.
    fn add_private_path(&mut self, path: PathBuf, is_directory: bool) {
        if self.is_exempt(&path) {
            return;
        }
        let mut grants = self.exempt_paths.iter().chain(self.implicit_grants);
        if !grants.clone().any(|grant| grant.starts_with(&path)) {
            self.results.push(PrivatePath { path, is_directory });
        } else if is_directory && !grants.any(|grant| *grant == path) {
            self.visit_directory(&path, true);
        } else if is_directory && SCAN_ROOTS.iter().any(|root| path.starts_with(root)) {
            self.visit_directory(&path, false);
        }
    }
}

/// Returns whether this process may be able to read the entry `name` of `directory`, or search it.
fn is_accessible(directory: &Path, name: &OsStr, is_directory: bool) -> bool {
    let Ok(directory) = Dir::open(directory) else { return true };
    let is_denied = |permission| {
        directory
            .check_access(name, permission)
            .is_err_and(|error| error.kind() == ErrorKind::PermissionDenied)
    };
    !is_denied(4) || is_directory && !is_denied(1)
}

/// Returns whether other users cannot read the file, or search the directory, of `metadata`.
fn is_restricted(metadata: &Metadata) -> bool {
    let other_bit = if metadata.is_dir() { 0o001 } else { 0o004 };
    metadata.mode() & other_bit == 0
}
