//! Prints a bundle's report as text or JSON. Output is buffered in chunks, since it can be long.

use serde_json::{Value, json};

use super::BundleReport;
use crate::base::error::Result;
use crate::base::text;
use crate::bundle::verify::VerifiedBundle;
use crate::cli::terminal;
use crate::definition::plan::Plan;
use crate::format::archive::{Entry, Listing};

/// Up to this many files are always listed individually.
const MAX_LISTED_FILES: usize = 100;
/// In a summary, a directory with more entries than this, or at this depth, takes one line.
const MAX_EXPANDED_ENTRIES: usize = 25;
const MAX_EXPANDED_DEPTH: usize = 2;
/// A longer line of text is truncated.
const MAX_ROW_BYTES: usize = 8 << 10;
const BUFFER_BYTES: usize = 64 << 10;

/// Collects lines, with every control character escaped, and prints them in batches.
#[derive(Default)]
struct BufferedPrinter(String);

impl BufferedPrinter {
    fn print_line(&mut self, line: &str) -> Result<()> {
        let prefix = text::truncate(line, MAX_ROW_BYTES);
        let end = if prefix.len() < line.len() { "... (--json prints all of it)\n" } else { "\n" };
        self.0.extend([&text::escape_controls(prefix), end]);
        self.flush_if_full()
    }

    fn flush_if_full(&mut self) -> Result<()> {
        if self.0.len() > BUFFER_BYTES { self.flush() } else { Ok(()) }
    }

    fn print_json_line(&mut self, line: &str) -> Result<()> {
        // Escaping can multiply the length by six, so a long line is written in parts.
        let mut remaining = line;
        while !remaining.is_empty() {
            let part = text::truncate(remaining, BUFFER_BYTES);
            self.0 += &escape_json_controls(part);
            self.flush_if_full()?;
            remaining = &remaining[part.len()..];
        }
        self.print_line("")
    }

    /// Prints `title` and `rows`, or nothing if there are no rows.
    fn print_section(&mut self, title: &str, rows: &mut dyn Iterator<Item = String>) -> Result<()> {
        for (index, row) in rows.enumerate() {
            if index == 0 {
                self.0.extend(["\n", title, "\n"]);
            }
            self.print_line(&format!("  {row}"))?;
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        terminal::print_stdout(&std::mem::take(&mut self.0))
    }
}

/// Returns `json` with DEL and the C1 controls escaped, which serde_json leaves as they are.
pub fn escape_json_controls(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for c in json.chars() {
        match c {
            '\x7f'..='\u{9f}' => {
                escaped += "\\u00";
                escaped.extend(
                    [c as u32 / 16, c as u32 % 16]
                        .map(|digit| char::from_digit(digit, 16).unwrap_or('0')),
                );
            }
            _ => escaped.push(c),
        }
    }
    escaped
}

/// Prints the object `report` with `files` as its last member.
pub fn print_json<'a>(report: &Value, files: impl Iterator<Item = &'a Entry>) -> Result<()> {
    let mut printer = BufferedPrinter::default();
    printer.0 += "{\n";
    // One line per member, because indentation would multiply the size of a nested manifest.
    for (key, value) in report.as_object().into_iter().flatten() {
        printer.print_json_line(&format!("  \"{key}\": {value},"))?;
    }
    printer.0 += "  \"files\": [\n";
    let mut files = files.peekable();
    while let Some(Entry { path, size, executable, .. }) = files.next() {
        let file = json!({"path": path.as_str(), "size": size, "executable": executable});
        printer.print_json_line(&format!(
            "    {file}{}",
            if files.peek().is_some() { "," } else { "" }
        ))?;
    }
    printer.0 += "  ]\n}\n";
    printer.flush()
}

/// Returns a line for each file of `listing` or, unless `is_verbose`, a summary of a large one.
pub fn format_file_rows(
    listing: &Listing,
    is_verbose: bool,
) -> Box<dyn Iterator<Item = String> + '_> {
    let files = || listing.iter().filter(|entry| !entry.is_directory);
    let file_count = files().count();
    if is_verbose || file_count <= MAX_LISTED_FILES {
        return Box::new(files().map(format_file_row));
    }
    let mut rows = Vec::new();
    add_summary_rows(listing, "", 0, &mut rows);
    rows.push(format!("{file_count} files in total; --verbose lists them all"));
    Box::new(rows.into_iter())
}

fn format_file_row(Entry { path, size, executable, .. }: &Entry) -> String {
    format!("{size:>9}  {path}{}", if *executable { " (executable)" } else { "" })
}

fn add_summary_rows(listing: &Listing, directory: &str, depth: usize, rows: &mut Vec<String>) {
    let children = listing.list_children(directory);
    // `mounts` and `plugins` only group the directories that the author named.
    let child_depth = depth + usize::from(!["mounts", "plugins"].contains(&directory));
    if depth < MAX_EXPANDED_DEPTH
        && children.len() <= MAX_EXPANDED_ENTRIES
        && rows.len() < MAX_LISTED_FILES
    {
        return children.into_iter().for_each(|child| match child.is_directory {
            true => add_summary_rows(listing, &child.path, child_depth, rows),
            false => rows.push(format_file_row(child)),
        });
    }
    let files = listing.iter_descendants(directory).filter(|entry| !entry.is_directory);
    let (file_count, size) =
        files.fold((0, 0), |(count, size), file| (count + 1, size + file.size));
    rows.push(format!("{size:>9}  {directory}/ ({})", text::format_count(file_count, "file")));
}

pub fn print_text(
    bundle: &VerifiedBundle,
    plan: &Plan,
    manifest: &Value,
    report: &BundleReport,
    mut file_rows: Box<dyn Iterator<Item = String> + '_>,
) -> Result<()> {
    let mut printer = BufferedPrinter::default();
    printer.print_line(
        &(plan.name.clone()
            + &format_optional(" ", &plan.version)
            + &format_optional(": ", &plan.summary)),
    )?;
    let kind = if bundle.is_standalone { "a standalone" } else { "a bundle" };
    printer
        .print_line(&format!("{} is {kind} of {} bytes", bundle.display_name, bundle.file_size))?;
    bundle.digest.iter().try_for_each(|digest| printer.print_line(&format!("SHA-256 {digest}")))?;

    let fields = manifest.as_object().into_iter().flatten();
    printer
        .print_section("Manifest", &mut fields.map(|(field, value)| format!("{field}: {value}")))?;
    printer.print_section("Files, with their sizes in bytes", &mut file_rows)?;
    let tools = report.tools.iter();
    printer.print_section(
        "Tools",
        &mut tools.map(|(name, plugin)| name.clone() + &format_optional(", from plugin ", plugin)),
    )?;
    let plugins = report.plugins.iter();
    printer.print_section(
        "Plugins",
        &mut plugins.map(|[name, version, path]| format!("{name} {version}, in {path}")),
    )?;
    let mut requirements = report.requirements.iter().map(|requirement| {
        let mut members = requirement.to_json();
        let hint = format_optional("; hint: ", &requirement.hint);
        // The label omits a program's path, and all alternatives after the third.
        let binaries = Some(members["binary"].take()).filter(|names| !names.is_null());
        let names = binaries.map(|names| names.to_string()).filter(|n| n.contains(['/', ',']));
        format!(
            "{} {}{}{hint}",
            requirement.get_kind_name(),
            requirement.format_label(),
            format_optional(" ", &names)
        )
    });
    printer.print_section("Requirements", &mut requirements)?;
    let mut models = report.models.iter().map(|[kind, model, url, key]| {
        let parts = [("", kind), (" ", model), (" at ", url), (", with the key in ", key)];
        parts.map(|(prefix, part)| format_optional(prefix, part)).concat()
    });
    printer.print_section("Models", &mut models)?;
    let mut services = plan
        .services
        .iter()
        .map(|service| format!("{}: {}", service.name, service.command.join(" ")));
    printer.print_section("Services", &mut services)?;
    let connections = report.connections.iter();
    printer.print_section(
        "Connections",
        &mut connections.map(|[kind, name, target]| format!("{kind} {name}: {target}")),
    )?;
    printer.print_section("Variables", &mut report.env.iter().cloned())?;
    printer.print_section(
        "Problems that keep it from running",
        &mut report.problems.iter().cloned(),
    )?;
    printer.flush()
}

fn format_optional(prefix: &str, text: &Option<String>) -> String {
    text.as_ref().map_or_default(|text| format!("{prefix}{text}"))
}
