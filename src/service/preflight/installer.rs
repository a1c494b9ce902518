//! The installers that heddle can offer. A bundle can select one, but cannot define one.

use std::io::{Read, Write};
use std::{fmt, fs};

use super::check::expand_home;
use crate::base::cancel::CancellationToken;
use crate::base::error::{Context, Error, Result};
use crate::definition::requirements::RequirementKind;
use crate::platform::fs::AtomicFile;
use crate::platform::http::{self, Url};
use crate::platform::process::{self, Command};

#[derive(PartialEq)]
pub enum Installer {
    Brew { binary: &'static str, formula: &'static str },
    Download { file: &'static str, url: &'static str, megabytes: u64 },
}

static INSTALLERS: [Installer; 4] = [
    Installer::Brew { binary: "whisper-cli", formula: "whisper-cpp" },
    Installer::Brew { binary: "ffmpeg", formula: "ffmpeg" },
    Installer::Download {
        file: "~/.heddle/models/ggml-base.en.bin",
        url: "https://huggingface.co/ggerganov/whisper.cpp/resolve/main/ggml-base.en.bin",
        megabytes: 148,
    },
    Installer::Download {
        file: "~/.heddle/models/ggml-silero-v5.1.2.bin",
        url: "https://huggingface.co/ggml-org/whisper-vad/resolve/main/ggml-silero-v5.1.2.bin",
        megabytes: 1,
    },
];

impl Installer {
    /// Returns the installer that would meet `requirement` on this machine, if there is one.
    pub(super) fn find_for_requirement(requirement: &RequirementKind) -> Option<&'static Self> {
        INSTALLERS.iter().find(|installer| match (installer, requirement) {
            (Installer::Brew { binary, .. }, RequirementKind::Binary { names, .. }) => {
                names.iter().any(|name| name == binary) && process::find_program("brew").is_some()
            }
            (Installer::Download { file, .. }, RequirementKind::File(path)) => {
                expand_home(path).is_some_and(|path| Some(path) == expand_home(file))
            }
            _ => false,
        })
    }

    /// Returns the approximate size of the download in bytes, or `None` for a package.
    pub fn get_download_size(&self) -> Option<u64> {
        let Installer::Download { megabytes, .. } = self else { return None };
        Some(megabytes * 1_000_000)
    }

    /// Runs the installer, and calls `progress` with the size of each downloaded chunk. Fails if
    /// the command or the download fails.
    pub fn run_install(&self, progress: &dyn Fn(u64), cancel: &CancellationToken) -> Result<()> {
        match self {
            Installer::Brew { formula, .. } => {
                let status =
                    Command::new("brew").args(["install", formula]).run_in_foreground(cancel)?;
                let create_error =
                    || Error::new(format!("{self} {}", process::describe_exit_status(status)));
                if status.success() { Ok(()) } else { Err(create_error()) }
            }
            Installer::Download { file, url, .. } => download_file(url, file, progress, cancel)
                .context(|| format!("cannot download {url}")),
        }
    }
}

fn download_file(
    url: &str,
    file: &str,
    progress: &dyn Fn(u64),
    cancel: &CancellationToken,
) -> Result<()> {
    let path = expand_home(file).ok_or_else(|| Error::new("HOME is not set"))?;
    let mut response = http::start_download(&Url::parse(url)?, cancel)?;
    path.parent().map_or(Ok(()), fs::create_dir_all).context(|| file)?;
    let mut output = AtomicFile::new(&path, 0o644)?;
    let mut buffer = vec![0; 64 << 10];
    loop {
        let byte_count = response.read(&mut buffer)?;
        if byte_count == 0 {
            return output.commit();
        }
        output.file.write_all(&buffer[..byte_count]).context(|| file)?;
        progress(byte_count as u64);
    }
}

/// Displays the exact command or download.
impl fmt::Display for Installer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Installer::Brew { formula, .. } => write!(f, "brew install {formula}"),
            Installer::Download { file, url, megabytes } => {
                write!(f, "download {url} (about {megabytes} MB) to {file}")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::platform::fs::TempDir;
    use std::io::{BufRead, BufReader};
    use std::net::TcpListener;

    /// Downloads from a server that announces five bytes and sends `body`.
    fn download_body(body: &str, file: &str) -> Result<()> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/", listener.local_addr().unwrap());
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let (mut stream, _) = listener.accept().unwrap();
                BufReader::new(&stream).lines().find(|line| line.as_ref().unwrap().is_empty());
                write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\n{body}").unwrap();
            });
            download_file(&url, file, &|_| {}, &CancellationToken::default())
        })
    }

    #[test]
    fn a_download_is_atomic() {
        let home = TempDir::new("test").unwrap();
        let directory = home.path().join("models");
        let file = directory.join("model.bin").display().to_string();
        assert!(download_body("who", &file).unwrap_err().message().contains("truncated"));
        assert_eq!(fs::read_dir(directory).unwrap().count(), 0);
        download_body("whole", &file).unwrap();
        assert_eq!(fs::read_to_string(file).unwrap(), "whole");
    }
}
