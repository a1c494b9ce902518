//! `heddle push` and `heddle pull`.

use std::path::{Path, PathBuf};

use crate::base::error::{Context, Error, Result};
use crate::base::text;
use crate::bundle::oci::{self, BundleUpload, OciReference, RegistryLocation};
use crate::bundle::open::OpenMode;
use crate::bundle::source::{BundleFile, BundleLocation, LocatedSource, locate_path};
use crate::bundle::verify::{unpacked_project_error, verify_bundle};
use crate::bundle::{self, EXTENSION};
use crate::cli::args::Args;
use crate::cli::{options, terminal};
use crate::format::archive::ByteSource;
use crate::platform::fs::{AtomicFile, TreePath};
use crate::platform::signature;

pub fn run_push(args: &Args) -> Result<u8> {
    let path = Path::new(args.get_operand());
    let reference = OciReference::parse(args.list_operands().last().unwrap_or_default())?;
    let source_options = options::parse_source_options(args)?;
    let context = options::create_context(&source_options);
    let file = match locate_path(path, context)? {
        LocatedSource::Bundle(file) => file,
        LocatedSource::Project(directory) => return Err(unpacked_project_error(&directory)),
        _ => {
            let error = Error::new(format!("{} is not a bundle", path.display()));
            return Err(error.with_hint(format!("pack it first: heddle bundle {}", path.display())));
        }
    };
    let verified =
        verify_bundle(file, OpenMode { needs_digest: true, ..OpenMode::default() }, context)
            .context(|| path.display())?;
    bundle::read_metadata(&verified.archive, verified.limits).context(|| path.display())?;
    let signature_path = path.with_added_extension("sig");
    let read_signature = || TreePath::from_disk(&signature_path).read(signature::MAX_BYTES);
    let upload = BundleUpload {
        file_name: TreePath::from_disk(path).file_name().into(),
        bytes: &verified.file.bytes,
        digest: verified.digest.ok_or_else(|| Error::new("the bundle was not hashed"))?,
        signature: signature_path.symlink_metadata().is_ok().then(read_signature).transpose()?,
    };
    let suffix = if upload.signature.is_some() { ", with its signature" } else { "" };
    let digest = oci::push_bundle(upload, &reference, context).context(|| &reference)?;
    terminal::print_stdout(&format!(
        "Pushed {reference}{suffix}\n{}",
        reference.with_digest(digest)
    ))
    .map(|()| 0)
}

pub fn run_pull(args: &Args) -> Result<u8> {
    let reference = OciReference::parse(args.get_operand())?;
    let source_options = options::parse_source_options(args)?;
    let context = options::create_context(&source_options);
    let file = oci::pull_bundle(&reference, context).context(|| &reference)?;
    let mode = OpenMode {
        needs_digest: source_options.trust.expected_digest.is_some(),
        ..OpenMode::default()
    };
    let file = verify_bundle(file, mode, context).context(|| &reference)?.file;
    let BundleFile { bytes, location: BundleLocation::Registry(location), .. } = file else {
        return Err(Error::new("the bundle did not come from a registry"));
    };
    let path = select_output_path(args.get_path("--output"), &location);
    let signature = location.signature.transpose().context(|| &reference)?;
    let signature_path = path.with_added_extension("sig");

    // Both files are complete before either replaces an existing one.
    let mut outputs = vec![write_output(&path, &bytes)?];
    let mut summary = format!("Wrote {}", path.display());
    if let Some(signature) = signature {
        outputs.push(write_output(&signature_path, &ByteSource::from_bytes(signature))?);
        summary += &format!(" and {}", signature_path.display());
    } else if signature_path.exists() {
        terminal::print_warning(&format!(
            "{reference} is unsigned, so {} is from another file",
            signature_path.display()
        ));
    }
    outputs.into_iter().try_for_each(AtomicFile::commit)?;
    let summary = text::escape_controls(&summary);
    terminal::print_stdout(&format!(
        "{summary}\n{}",
        reference.with_digest(location.manifest_digest)
    ))
    .map(|()| 0)
}

/// Returns `output`, or a default name in the directory `output` or in the working directory. The
/// registry's title is used only if it cannot name a file other than a bundle.
fn select_output_path(output: Option<&Path>, location: &RegistryLocation) -> PathBuf {
    let title = &location.title;
    let is_plain = title.ends_with(EXTENSION)
        && text::slugify(title) == *title
        && !title.starts_with(['.', '-']);
    let name = if is_plain {
        title.clone()
    } else {
        format!("{}{EXTENSION}", location.reference.get_base_name())
    };
    match output {
        Some(directory) if directory.is_dir() => directory.join(name),
        Some(file) => file.into(),
        None => name.into(),
    }
}

/// Copies `bytes` to a temporary file that will replace `path`.
fn write_output(path: &Path, bytes: &ByteSource) -> Result<AtomicFile> {
    let mut output = AtomicFile::new(path, 0o644)?;
    bytes.copy_to(&mut output.file).context(|| format!("cannot write {}", path.display()))?;
    Ok(output)
}
