//! Mounts: files and directories that appear in every workspace, and the rules for their paths.

use std::path::Path;

use crate::base::error::{Context, Error, Result};
use crate::base::setting::Setting;
use crate::base::sort;
use crate::base::text;
use crate::format::archive::ArchivePath;
use crate::platform::fs::{ExcludePatterns, FileType, TreePath};

/// The workspace directory that no mount may use.
pub const RESERVED_DIRECTORY: &str = ".heddle";

const MAX_REPORTED_COLLISIONS: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MountOrigin {
    User,
    /// A bundle or a project.
    Bundle,
    Plugin,
}

#[derive(Clone, Debug)]
pub struct Mount {
    pub source: TreePath,
    /// `None` is the workspace root.
    pub destination: Option<ArchivePath>,
    pub writable: bool,
    pub origin: MountOrigin,
    /// Patterns relative to `source`.
    pub exclude: ExcludePatterns,
    /// Whether a bundle's mount is example data, which the user's mounts replace.
    pub is_sample: bool,
    /// Whether `destination` was omitted and is the file name of `source`.
    pub has_default_destination: bool,
}

impl Mount {
    /// Fails if `source` is not a regular file or a directory, or if `destination` is invalid.
    pub fn new(
        source: TreePath,
        destination: &str,
        writable: bool,
        origin: MountOrigin,
    ) -> Result<Self> {
        let destination = parse_destination(destination)?;
        match source.metadata()?.kind {
            FileType::File if destination.is_none() => {
                let message = format!("the file {source} cannot be the workspace root");
                Err(Error::new(message).with_hint("use a file name as its destination"))
            }
            FileType::File | FileType::Directory => Ok(Self {
                source,
                destination,
                writable,
                origin,
                exclude: ExcludePatterns::default(),
                is_sample: false,
                has_default_destination: false,
            }),
            _ => Err(Error::new(format!("{source} is neither a regular file nor a directory"))),
        }
    }

    /// Parses a user's mount, whose source is a path on disk.
    pub fn parse(value: &str) -> Result<Self> {
        Self::parse_with(value, &|source| Ok(TreePath::from_disk(source)))
            .context(|| format!("{} {}", Setting::Mount, text::escape_controls(value)))
    }

    /// Parses `SRC[:DEST][:ro|:rw]` from the right. `resolve_source` converts SRC to a path.
    pub fn parse_with(
        value: &str,
        resolve_source: &dyn Fn(&str) -> Result<TreePath>,
    ) -> Result<Self> {
        let value = value.trim();
        let (value, writable) = match value.rsplit_once(':') {
            Some((rest, mode @ ("ro" | "rw"))) => (rest, mode == "rw"),
            _ => (value, false),
        };
        let (source, mut destination) = value.rsplit_once(':').unwrap_or((value, ""));
        if source.is_empty() {
            return Err(Error::new("the source is missing").with_hint("write SRC[:DEST][:ro|:rw]"));
        }
        let has_default_destination = destination.is_empty();
        if has_default_destination {
            destination = source.rsplit('/').find(|name| !name.is_empty()).unwrap_or(source);
        }
        let mount = Self::new(resolve_source(source)?, destination, writable, MountOrigin::User)?;
        Ok(Self { has_default_destination, ..mount })
    }

    /// Appends `patterns`, which are relative to the source or start with its displayed path.
    pub fn add_exclusions(&mut self, patterns: &ExcludePatterns) {
        self.exclude.extend(&patterns.with_base(self.source.to_string().as_ref()));
    }

    /// Returns the destination as a manifest stores it: `.` for the workspace root.
    pub fn destination_str(&self) -> &str {
        self.destination.as_ref().map_or(".", ArchivePath::as_str)
    }

    /// Returns the destination relative to the workspace: empty for the workspace root.
    pub fn destination_path(&self) -> &Path {
        Path::new(self.destination.as_ref().map_or("", ArchivePath::as_str))
    }

    /// Returns whether the source has an entry at `path`, or a non-directory at a parent of it.
    fn contains_path(&self, path: &str) -> bool {
        let mut ends = path.match_indices('/').map(|(end, _)| end).chain([path.len()]);
        let find_collision = |end| {
            let entry = self.source.join(&path[..end]);
            let is_symlink = entry.as_disk_path().is_some_and(Path::is_symlink);
            let is_directory = !is_symlink && entry.is_directory();
            if self.exclude.is_excluded(path[..end].as_ref(), is_directory) {
                return Some(false);
            }
            (!is_directory || end == path.len()).then(|| is_symlink || entry.exists())
        };
        ends.find_map(find_collision) == Some(true)
    }

    fn format_location(&self) -> String {
        format!("{} at {}", self.source, text::format_quoted_list([self.destination_str()]))
    }
}

/// Normalises a path in the workspace, and returns `None` for its root. Fails if `destination` is
/// empty, absolute, outside the workspace or in [`RESERVED_DIRECTORY`].
pub fn parse_destination(destination: &str) -> Result<Option<ArchivePath>> {
    let fail = |reason: &str| {
        let message =
            format!("the destination {} {reason}", text::format_quoted_list([destination]));
        Err(Error::new(message).with_hint("use a path inside the workspace, such as data"))
    };
    if destination.is_empty() || destination.starts_with('/') {
        return fail(if destination.is_empty() { "is empty" } else { "is absolute" });
    }
    let mut names = Vec::new();
    for name in destination.split('/').filter(|name| !matches!(*name, "" | ".")) {
        if name != ".." {
            names.push(name);
        } else if names.pop().is_none() {
            return fail("is outside the workspace");
        }
    }
    match names.first() {
        None => Ok(None),
        Some(&RESERVED_DIRECTORY) => fail("is in .heddle, which is reserved"),
        Some(_) => ArchivePath::new(&names.join("/")).map(Some),
    }
}

/// Adds `user_mounts` to a bundle's `mounts`. A user's mount replaces one with the same
/// destination, and a sample that contains its destination.
///
/// If no sample is replaced and the bundle has exactly one, user mounts without an explicit
/// destination replace it. [`check_collisions`] rejects the remaining cases.
pub fn merge_user_mounts(mounts: &mut Vec<Mount>, mut user_mounts: Vec<Mount>) {
    let is_replaced = |mount: &Mount, user_mounts: &[Mount]| {
        user_mounts.iter().map(Mount::destination_path).any(|destination| {
            destination == mount.destination_path()
                || mount.is_sample && destination.starts_with(mount.destination_path())
        })
    };
    let samples: Vec<_> = mounts.iter().filter(|mount| mount.is_sample).collect();
    if let [sample] = samples[..]
        && !is_replaced(sample, &user_mounts)
    {
        let is_unassigned = |mount: &&mut Mount| {
            mount.has_default_destination
                && mounts.iter().all(|other| other.destination != mount.destination)
        };
        let unassigned_mounts: Vec<_> = user_mounts.iter_mut().filter(is_unassigned).collect();
        let is_single = unassigned_mounts.len() == 1;
        for mount in unassigned_mounts {
            if sample.source.is_directory() && !(is_single && mount.source.is_directory()) {
                let path = format!("{}/{}", sample.destination_str(), mount.destination_str());
                mount.destination = parse_destination(&path).unwrap_or(mount.destination.take());
            } else if is_single {
                mount.destination = sample.destination.clone();
            }
        }
    }
    mounts.retain(|mount| !is_replaced(mount, &user_mounts));
    mounts.extend(user_mounts);
}

/// Fails if two destinations are equal or nested, or if a sample remains beside a user's mount.
pub fn check_collisions(mounts: &[Mount]) -> Result<()> {
    let (roots, mut others): (Vec<_>, Vec<_>) =
        mounts.iter().partition(|mount| mount.destination.is_none());
    // In this order, a nested destination directly follows its ancestor.
    sort::sort_items_by(&mut others, |left, right| {
        left.destination_path().cmp(right.destination_path())
    });
    let adjacent_pairs = roots.array_windows().chain(others.array_windows());
    let nested_pairs = adjacent_pairs
        .map(|[outer, inner]| (*outer, *inner))
        .filter(|(outer, inner)| inner.destination_path().starts_with(outer.destination_path()));
    let root_pairs = roots.first().into_iter().flat_map(|root| {
        let covered = others.iter().filter(|other| root.contains_path(other.destination_str()));
        covered.map(|other| (*root, *other))
    });
    Error::combine(
        nested_pairs.chain(root_pairs).take(MAX_REPORTED_COLLISIONS).map(overlap_error),
    )?;
    let sample = mounts.iter().find(|mount| mount.is_sample);
    let user_mount = mounts.iter().find(|mount| mount.origin == MountOrigin::User);
    let Some((sample, user_mount)) = sample.zip(user_mount) else { return Ok(()) };
    let (location, destination) = (user_mount.format_location(), sample.destination_str());
    let message = format!(
        "{} {location} does not replace the bundle's sample data at {destination:?}",
        Setting::Mount
    );
    Err(Error::new(message).with_hint(format!("mount your data as SRC:{destination}")))
}

fn overlap_error((first, second): (&Mount, &Mount)) -> Error {
    let [first, second] = [first, second].map(|mount| match mount.origin {
        MountOrigin::User => format!("{} {}", Setting::Mount, mount.format_location()),
        MountOrigin::Bundle => format!("the mount {}", mount.format_location()),
        MountOrigin::Plugin => format!("the plugin's {}", mount.format_location()),
    });
    Error::new(format!("{first} overlaps {second}"))
        .with_hint("give each mount a separate destination, as in SRC:DEST")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A source with an extension is a file. Any other is the crate's directory.
    fn parse_mount(value: &str) -> Result<Mount> {
        let root = TreePath::from_disk(env!("CARGO_MANIFEST_DIR"));
        Mount::parse_with(value, &|source| {
            Ok(root.join(if Path::new(source).extension().is_some() { "Cargo.toml" } else { "" }))
        })
    }

    #[test]
    fn a_value_is_parsed_from_the_right() {
        for (value, destination, writable) in [
            (" a/data/ ", "data", false),
            ("data:rw", "data", true),
            ("data::ro", "data", false),
            ("a:b:x/./y/../z/:rw", "x/z", true),
            (".", ".", false),
        ] {
            let mount = parse_mount(value).unwrap();
            assert_eq!(
                (mount.destination_str(), mount.writable),
                (destination, writable),
                "{value}"
            );
        }
        for value in ["", ":a", "..", "a:/b", "a:b/../..", "a:./.heddle/bin"] {
            assert!(parse_mount(value).is_err(), "{value}");
        }
    }

    #[test]
    fn only_overlapping_destinations_collide() {
        let has_collision = |destinations: &[&str]| {
            let mounts = destinations.iter().map(|path| parse_mount(&format!("x:{path}")).unwrap());
            check_collisions(&mounts.collect::<Vec<_>>()).is_err()
        };
        assert!(!has_collision(&["a", "a-b", "ab/c", ".", "src/new"]));
        assert!(has_collision(&["a/b", "a-b", "a"]) && has_collision(&[".", "."]));
        assert!(has_collision(&[".", "src"]) && has_collision(&["Cargo.toml/x", "."]));
    }

    #[test]
    fn a_sample_never_remains_beside_a_user_mount() {
        for (sample, values, expected) in [
            ("logs", "app.log", Some("logs/app.log")),
            ("logs", "a.log nginx", Some("logs/a.log logs/nginx")),
            ("logs", ".:rw", Some("logs")),
            ("logs", "a.log:logs extra", Some("logs extra")),
            ("logs", "a.log:logs/b.log", Some("logs/b.log")),
            ("logs", "a.log:log", None),
            ("a.opus:audio", "call.m4a", Some("audio")),
            ("a.opus:audio", "a.m4a b.m4a", None),
        ] {
            let sample = parse_mount(sample).unwrap();
            let mut mounts = vec![Mount { is_sample: true, origin: MountOrigin::Bundle, ..sample }];
            let user_mounts = values.split(' ').map(|value| parse_mount(value).unwrap());
            merge_user_mounts(&mut mounts, user_mounts.collect());
            let destinations: Vec<_> = mounts.iter().map(Mount::destination_str).collect();
            let actual = check_collisions(&mounts).ok().map(|()| destinations.join(" "));
            assert_eq!(actual.as_deref(), expected, "{values}");
        }
    }
}
