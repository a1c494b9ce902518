//! Finds what may be packed but deserves the author's attention.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};

use super::BundleBuilder;
use crate::base::text;
use crate::format::archive::{ArchivePath, UnpackLimits};
use crate::platform::fs;

const MAX_LINES: usize = 10;
/// Names that suggest private data, but do not prove it.
const PRIVATE_NAMES: [&str; 6] = [".git", ".ssh", ".aws", "id_rsa", "id_ecdsa", "id_ed25519"];

impl BundleBuilder {
    /// Returns warnings about private-looking names and names that differ only in case.
    pub fn find_warnings(&self) -> Vec<String> {
        let (hasher, mut lowercase_hashes) = (RandomState::new(), HashSet::new());
        let find_warning = |(path, is_checked): &(ArchivePath, bool)| {
            let problem = if *is_checked && PRIVATE_NAMES.contains(&path.name()) {
                "is packed, and anyone with the bundle can read it"
            } else if !lowercase_hashes.insert(hasher.hash_one(path.to_lowercase())) {
                "differs from another name only in case, so the bundle will not open on a \
                 case-insensitive file system"
            } else {
                return None;
            };
            Some(format!("{} {problem}", self.get_display_path(path)))
        };
        self.ordered_paths.iter().filter_map(find_warning).take(MAX_LINES).collect()
    }

    /// Returns a line for each omitted path or, unless `is_verbose`, for each omitted file name
    /// once there are many.
    pub fn describe_omitted_paths(&self, is_verbose: bool) -> Vec<String> {
        let paths = &self.omitted_paths;
        if is_verbose || paths.len() <= MAX_LINES {
            return paths.iter().map(|path| format!("Not packed: {path}")).collect();
        }
        let (mut lines, mut remaining) = (Vec::new(), paths.iter().collect::<Vec<_>>());
        while let Some(&first) = remaining.first().filter(|_| lines.len() < MAX_LINES) {
            let previous_count = remaining.len();
            remaining.retain(|path| path.file_name() != first.file_name());
            lines.push(match previous_count - remaining.len() - 1 {
                0 => format!("Not packed: {first}"),
                count => format!("Not packed: {first} and {count} more of that name"),
            });
        }
        if !remaining.is_empty() {
            lines
                .push(format!("Not packed: {}", text::format_count(remaining.len(), "other path")));
        }
        lines
    }

    /// Returns why the TypeScript heddle cannot open the bundle, if it cannot.
    pub fn find_typescript_incompatibility(&self) -> Option<String> {
        let (listing, limits) = (&self.listing, UnpackLimits::MINIMUM);
        if listing.total_bytes() > limits.max_bytes {
            return Some(format!(
                "its files total more than {}",
                fs::format_size(limits.max_bytes)
            ));
        }
        if listing.iter().len() > limits.max_entries {
            return Some(format!("it has more than {} entries", limits.max_entries));
        }
        let entry = listing.iter().find(|entry| entry.needs_pax_header())?;
        Some(format!("the path of {} is too long for ustar", self.get_display_path(&entry.path)))
    }
}
