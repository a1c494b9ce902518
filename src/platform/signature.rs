//! Signs and verifies through OpenSSH's `ssh-keygen -Y`, which does all the cryptography.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use crate::base::base64::decode_base64;
use crate::base::cancel::CancellationToken;
use crate::base::error::{Context, Error, Result};
use crate::base::text;
use crate::format::archive::ByteSource;
use crate::platform::process::{self, Command, Output};
use crate::sys::child::set_nonblocking;

/// The size limit of a signature file. It fits in a pipe buffer, and is twice what RSA keys need.
pub const MAX_BYTES: u64 = 16 << 10;
const MAX_SIGNERS_BYTES: u64 = 16 << 20;

const NAMESPACE: &str = "heddle";
const ARMOR_HEADER: &str = "-----BEGIN SSH SIGNATURE-----";
/// The size of the shortest public key, an Ed25519 key.
const MIN_KEY_BYTES: usize = 51;

/// Returns the signature of `bundle` by `key`: a private key, or a public key in ssh-agent.
pub fn sign_bundle(bundle: &ByteSource, key: &Path, cancel: &CancellationToken) -> Result<Vec<u8>> {
    // It runs in the foreground so that it can prompt for a passphrase.
    let command = Command { foreground: true, ..build_keygen_command("sign")? };
    let command = command.args(["-n", NAMESPACE, "-q", "-f"]).args([key]);
    let output = command.run_with_reader(
        &mut io::BufReader::with_capacity(64 << 10, bundle.create_reader()),
        MAX_BYTES as usize,
        cancel,
    )?;
    if !output.status.success() || !output.stdout.starts_with(ARMOR_HEADER.as_bytes()) {
        let message = format!("cannot sign with {}: {}", key.display(), describe_failure(&output));
        return Err(Error::new(message));
    }
    Ok(output.stdout)
}

/// An OpenSSH allowed-signers file.
pub struct AllowedSigners {
    file: PathBuf,
    text: String,
}

impl AllowedSigners {
    /// Reads `file`. Fails if it is unreadable, too large or not text, or if ssh-keygen is missing.
    pub fn new(file: &Path) -> Result<Self> {
        build_keygen_command("verify")?;
        let subject = || format!("cannot read the allowed signers {}", file.display());
        let mut bytes = Vec::new();
        let mut source = File::open(file).context(subject)?.take(MAX_SIGNERS_BYTES + 1);
        source.read_to_end(&mut bytes).context(subject)?;
        if source.limit() == 0 {
            let message = format!("it is larger than {} MiB", MAX_SIGNERS_BYTES >> 20);
            return Err(Error::new(message).with_context(subject()));
        }
        Ok(Self { file: file.into(), text: normalize_text(&bytes).context(subject)? })
    }

    /// Returns the text of the file, unless a verification result depends on the current time.
    pub fn get_time_independent_text(&self) -> Option<&str> {
        let text = self.text.to_ascii_lowercase();
        (!text.contains("valid-") && !text.contains("cert-authority")).then_some(&self.text)
    }

    /// Returns the principal that signed `bundle`, or fails. `bundle` should be pinned, so that the
    /// verified bytes are the ones that are used.
    pub fn verify_signature(
        &self,
        bundle: &ByteSource,
        signature: &[u8],
        cancel: &CancellationToken,
    ) -> Result<String> {
        let signature =
            normalize_text(signature).context(|| "its .sig file")?.trim().to_string() + "\n";
        let decoded = decode_armor(&signature)
            .ok_or_else(|| Error::new("its .sig file does not contain an SSH signature"))?;
        let mut last_error = self.unlisted_key_error();
        for (line_index, line) in self.text.lines().enumerate() {
            if !has_signing_key(line, &decoded) {
                continue;
            }
            if line
                .split_whitespace()
                .nth(1)
                .is_some_and(|second_field| has_signing_key(second_field, &decoded))
            {
                last_error = self.missing_principal_error(line_index + 1);
                continue;
            }
            match (LineVerifier { line, signature: &signature, cancel }).verify_signature(bundle)? {
                Ok(name) => return Ok(name),
                Err(reason) => last_error = self.invalid_signature_error(line_index + 1, &reason),
            }
        }
        Err(last_error)
    }

    fn unlisted_key_error(&self) -> Error {
        Error::new(format!("its signature is by a key that {} does not list", self.file.display()))
            .with_hint(
                "to trust a key, add a line with a name, a space and the content of its .pub file",
            )
    }

    /// Returns the error for a line that is just the content of a .pub file.
    fn missing_principal_error(&self, line: usize) -> Error {
        Error::new(format!("line {line} of {} has the key, but no name", self.file.display()))
            .with_hint("put the signer's name and a space before the key")
    }

    fn invalid_signature_error(&self, line: usize, reason: &str) -> Error {
        let file = self.file.display();
        Error::new(format!("its signature is not valid for line {line} of {file}: {reason}"))
            .with_hint(
                "check that the bundle is unchanged since it was signed, that the signature's \
                 namespace is \"heddle\", and that the line is NAME [OPTIONS] KEY and permits it",
            )
    }
}

/// Returns `bytes` as ssh-keygen expects them: no byte order mark, LF, and trimmed lines.
fn normalize_text(bytes: &[u8]) -> Result<String> {
    if bytes.contains(&0) {
        return Err(Error::new("it is UTF-16 or binary").with_hint("save it as UTF-8"));
    }
    let text = String::from_utf8_lossy(bytes).replace("\r\n", "\n");
    let lines = text.trim_start_matches('\u{feff}').split(['\n', '\r']).map(str::trim);
    Ok(lines.collect::<Vec<_>>().join("\n"))
}

/// Returns whether `line` has the key that made `signature`, or that certified that key.
///
/// This only avoids a pass over the bundle per signer; ssh-keygen does the verification. Its own
/// search crashes in OpenSSH 8.7, and stops at a key's first line even if a later one permits it.
fn has_signing_key(line: &str, signature: &[u8]) -> bool {
    let mut keys =
        line.split_whitespace().filter_map(decode_base64).filter(|key| key.len() >= MIN_KEY_BYTES);
    !line.starts_with('#')
        && keys.any(|key| signature.windows(key.len()).any(|window| window == key))
}

/// Verifies one signature against one line. Both are passed through pipes, so no file is created.
struct LineVerifier<'a> {
    line: &'a str,
    signature: &'a str,
    cancel: &'a CancellationToken,
}

impl LineVerifier<'_> {
    /// Returns the principal, or the reason why ssh-keygen rejected the signature.
    fn verify_signature(&self, bundle: &ByteSource) -> Result<Result<String, String>> {
        let names = self.get_principals()?;
        let identity = names.split(',').find(|name| !name.starts_with('!')).unwrap_or_default();
        let command = self.build_command("verify")?.args(["-n", NAMESPACE, "-I", identity]);
        let output = command.run_with_reader(
            &mut io::BufReader::with_capacity(64 << 10, bundle.create_reader()),
            MAX_BYTES as usize,
            self.cancel,
        )?;
        Ok(if output.status.success() { Ok(names) } else { Err(describe_failure(&output)) })
    }

    /// Returns the signer's principals, separated by commas.
    fn get_principals(&self) -> Result<String> {
        let field = match self.line.strip_prefix('"') {
            Some(quoted) => quoted.split('"').next(),
            None => self.line.split_whitespace().next(),
        };
        let mut names = field.unwrap_or_default().to_string();
        // A certificate authority's line has patterns; the names are in the certificate.
        if self.line.to_ascii_lowercase().contains("cert-authority") {
            let output = self.build_command("find-principals")?.run_with_input(
                b"",
                MAX_BYTES as usize,
                self.cancel,
            )?;
            if output.status.success() {
                names = String::from_utf8_lossy(&output.stdout).trim().replace('\n', ",");
            }
        }
        Ok(names)
    }

    fn build_command(&self, operation: &str) -> Result<Command> {
        let fds = vec![
            create_filled_pipe(self.signature)?,
            create_filled_pipe(&format!("{}\n", self.line))?,
        ];
        Ok(Command { fds, ..build_keygen_command(operation)? }.args([
            "-s",
            "/dev/fd/3",
            "-f",
            "/dev/fd/4",
        ]))
    }
}

fn build_keygen_command(operation: &str) -> Result<Command> {
    let program = process::find_program("ssh-keygen").ok_or_else(|| {
        Error::new("signatures need ssh-keygen, which is not on PATH")
            .with_hint("install the client of OpenSSH 8.1 or later")
    })?;
    Ok(Command::new(program).args(["-Y", operation]))
}

fn create_filled_pipe(text: &str) -> Result<OwnedFd> {
    let (reader, mut writer) = io::pipe()?;
    set_nonblocking(&writer)?;
    let length_error = |_| Error::new("the signature, or its signer's line, is too long");
    writer.write_all(text.as_bytes()).map_err(length_error)?;
    Ok(reader.into())
}

/// Returns the stderr of ssh-keygen as one line.
fn describe_failure(output: &Output) -> String {
    let lines = output.stderr.lines().map(|line| line.trim_matches(['@', ' ', '\r']));
    let lines = lines.map(|line| line.trim_start_matches("/dev/fd/4:1: "));
    let message = lines.filter(|line| !line.is_empty()).collect::<Vec<_>>().join("; ");
    if message.is_empty() {
        return format!("ssh-keygen {}", process::describe_exit_status(output.status));
    }
    format!("ssh-keygen: {}", text::escape_controls(&message))
}

fn decode_armor(signature: &str) -> Option<Vec<u8>> {
    let (body, _) = signature.strip_prefix(ARMOR_HEADER)?.split_once("-----END")?;
    decode_base64(&body.split_whitespace().collect::<String>())
}
