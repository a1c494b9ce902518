//! `heddle sign`: writes a bundle's signature beside it.

use std::io::Write;
use std::path::Path;

use crate::base::cancel::CancellationToken;
use crate::base::error::{Context, Error, ErrorKind, Result};
use crate::bundle::source::{LocatedSource, SourceOptions, locate_path};
use crate::cli::args::Args;
use crate::cli::options;
use crate::cli::terminal;
use crate::platform::fs::AtomicFile;
use crate::platform::signature;

pub fn run(args: &Args) -> Result<u8> {
    let key = args.get_path("--key").ok_or_else(|| {
        Error::with_kind(ErrorKind::Usage, "sign needs --key FILE")
            .with_hint("name an SSH private key; `ssh-keygen -t ed25519 -f FILE` makes one")
    })?;
    let name = args.get_operand();
    let options = SourceOptions::default();
    let LocatedSource::Bundle(bundle) =
        locate_path(Path::new(name), options::create_context(&options))?
    else {
        let error = Error::new(format!("{name} is not a bundle, and only a bundle can be signed"));
        return Err(error.with_hint(format!("pack it first: heddle bundle {name}")));
    };
    let signed = signature::sign_bundle(&bundle.bytes, key, &CancellationToken::default())?;
    let destination = format!("{name}.sig");
    let mut output = AtomicFile::new(Path::new(&destination), 0o644)?;
    output.file.write_all(&signed).context(|| format!("cannot write {destination}"))?;
    output.commit()?;
    terminal::print_stdout(&format!("Wrote {destination}")).map(|()| 0)
}
