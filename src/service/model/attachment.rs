//! Images and PDFs that a model receives as content parts.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use serde_json::{Value, json};

use super::fields::{get_string, require_string, set_optional};
use crate::base::base64::encode_base64;
use crate::base::cancel::CancellableReader;
use crate::base::error::{Context, Error, Result};
use crate::base::setting::Setting;

const MAX_FILE_MIB: u64 = 50;
const PDF_MEDIA_TYPE: &str = "application/pdf";

#[derive(Clone, Debug, PartialEq)]
pub struct Attachment {
    pub media_type: String,
    /// The content in Base64.
    pub data: Arc<str>,
    pub filename: Option<String>,
}

impl Attachment {
    /// Wraps Base64 `data`. Fails unless `media_type` is PNG, JPEG, GIF, WebP or PDF, the types
    /// that all three APIs accept.
    pub fn from_base64(media_type: &str, data: &str, filename: Option<&str>) -> Result<Self> {
        let media_type = match media_type.to_ascii_lowercase().as_str() {
            "image/jpg" => "image/jpeg".into(),
            supported @ ("image/png" | "image/jpeg" | "image/gif" | "image/webp"
            | PDF_MEDIA_TYPE) => supported.into(),
            _ => {
                return Err(Error::new(format!(
                    "the media type {media_type:?} is not PNG, JPEG, GIF, WebP or PDF"
                )));
            }
        };
        Ok(Self { media_type, data: data.into(), filename: filename.map(String::from) })
    }

    /// Encodes `bytes`. Fails unless they start with the signature of a supported type.
    pub fn from_bytes(filename: Option<&str>, bytes: &[u8]) -> Result<Self> {
        let media_type = match bytes {
            [0x89, b'P', b'N', b'G', ..] => "image/png",
            [0xff, 0xd8, 0xff, ..] => "image/jpeg",
            [b'G', b'I', b'F', b'8', b'7' | b'9', b'a', ..] => "image/gif",
            [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => "image/webp",
            // PDF readers accept a header anywhere in the first 1,024 bytes.
            _ if bytes.windows(5).take(1024).any(|window| window == b"%PDF-") => PDF_MEDIA_TYPE,
            _ => {
                let error = Error::new("its content is not PNG, JPEG, GIF, WebP or PDF");
                return Err(error.with_hint(format!(
                    "convert it, or pass text with {} or {}",
                    Setting::Set,
                    Setting::Mount
                )));
            }
        };
        Self::from_base64(media_type, &encode_base64(bytes), filename)
    }

    /// Reads the file at `path`. Fails if it is unreadable, too large or of another type.
    pub fn from_file(path: &Path) -> Result<Self> {
        let read_file = || {
            let (mut bytes, max_bytes) = (Vec::new(), MAX_FILE_MIB << 20);
            CancellableReader(File::open(path)?).take(max_bytes + 1).read_to_end(&mut bytes)?;
            if bytes.len() as u64 > max_bytes {
                return Err(Error::new(format!("it exceeds the limit of {MAX_FILE_MIB} MiB")));
            }
            Self::from_bytes(path.file_name().and_then(|name| name.to_str()), &bytes)
        };
        read_file().context(|| format!("cannot attach {}", path.display()))
    }

    pub fn is_pdf(&self) -> bool {
        self.media_type == PDF_MEDIA_TYPE
    }

    /// Returns the file name, or a default for the APIs that require one for a PDF.
    pub(super) fn get_pdf_filename(&self) -> &str {
        self.filename.as_deref().unwrap_or("document.pdf")
    }

    pub(super) fn to_data_url(&self) -> String {
        format!("data:{};base64,{}", self.media_type, self.data)
    }

    pub fn to_json(&self) -> Value {
        let mut object = json!({"media_type": self.media_type, "data": &*self.data});
        set_optional(&mut object, "filename", self.filename.as_deref());
        object
    }

    /// Parses the output of [`Self::to_json`].
    pub fn from_json(object: &Value) -> Result<Self> {
        Self::from_base64(
            &require_string(object, "media_type")?,
            &require_string(object, "data")?,
            get_string(object, "filename")?.as_deref(),
        )
    }
}
