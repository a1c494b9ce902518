//! `heddle library`: lists the bundles that run by name.

use std::fs::File;
use std::path::Path;

use crate::base::error::{Context, Error, Result};
use crate::base::sort;
use crate::base::text;
use crate::bundle::project::Project;
use crate::bundle::source::Library;
use crate::bundle::{self, EXTENSION, builtin};
use crate::cli::args::Args;
use crate::cli::terminal;
use crate::format::archive::ByteSource;
use crate::platform::fs::TreePath;

/// A name, a version and a summary.
type Row = (String, (Option<String>, Option<String>));

pub fn run(_: &Args) -> Result<u8> {
    let mut rows = match Library::from_environment()? {
        Library::Builtin => builtin::list_names().map(read_builtin_row).collect::<Result<_>>()?,
        Library::Directory(directory) => {
            read_directory_rows(&directory).context(|| "HEDDLE_LIBRARY")?
        }
        Library::Url(_) | Library::Registry(_) => {
            let error = Error::new("HEDDLE_LIBRARY names a server, which cannot be listed");
            return Err(error.with_hint("its entries still run by name"));
        }
    };
    sort::sort_items(&mut rows);
    if rows.is_empty() {
        terminal::print_notice(&format!("The library contains no {EXTENSION} files."));
    }
    let format_cell = |text: &String| text::escape_controls(text::truncate(text, 255)).into_owned();
    let cells = rows.iter().map(|(name, (version, summary))| {
        [Some(name), version.as_ref(), summary.as_ref()]
            .map(|text| text.map_or_default(format_cell))
    });
    let cells: Vec<_> = cells.collect();
    let [name_width, version_width] =
        [0, 1].map(|column| cells.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let format_line = |[name, version, summary]: &[String; 3]| {
        format!("{name:name_width$}  {version:version_width$}  {summary}").trim_end().to_owned()
            + "\n"
    };
    terminal::print_stdout(&cells.iter().map(format_line).collect::<String>()).map(|()| 0)
}

fn read_builtin_row(name: &str) -> Result<Row> {
    let plan = Project::read_directory(&TreePath::from_tree(builtin::open_directory(name)?))
        .context(|| name)?
        .plan;
    Ok((name.into(), (plan.version, plan.summary)))
}

fn read_directory_rows(directory: &Path) -> Result<Vec<Row>> {
    let read_row = |file: &TreePath| {
        let name =
            file.file_name().strip_suffix(EXTENSION).filter(|name| !name.is_empty())?.to_owned();
        // An unreadable file is still listed. Running it reports the error.
        let bundle =
            File::open(file.as_disk_path()?).ok().and_then(|file| ByteSource::from_file(file).ok());
        let manifest = bundle.as_ref().and_then(bundle::read_leading_manifest);
        Some((
            name,
            manifest.map(|manifest| manifest.get_version_and_summary()).unwrap_or_default(),
        ))
    };
    Ok(TreePath::from_disk(directory)
        .list_children()?
        .iter()
        .filter(|file| file.is_file())
        .filter_map(read_row)
        .collect())
}
