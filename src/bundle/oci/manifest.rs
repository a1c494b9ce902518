//! The OCI image manifest of a bundle: an empty config, the bundle, and optionally its signature.

use serde_json::{Value, json};

use super::reference::parse_digest;
use crate::base::error::{Context, Error, Result};
use crate::bundle::EXTENSION;
use crate::format::archive::{Digest, Sha256};
use crate::format::document;

pub const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";
pub const EMPTY_CONFIG: &[u8] = b"{}";
const EMPTY_CONFIG_TYPE: &str = "application/vnd.oci.empty.v1+json";
const ARTIFACT_TYPE: &str = "application/vnd.heddle.bundle.v1";
const BUNDLE_TYPE: &str = "application/vnd.heddle.bundle.v1.tar+gzip";
const SIGNATURE_TYPE: &str = "application/vnd.heddle.signature.v1";
const TITLE_ANNOTATION: &str = "org.opencontainers.image.title";

/// The descriptor of a blob.
pub struct Layer {
    pub digest: Digest,
    pub size: u64,
    /// The file name, or an empty string. A pulled one is untrusted.
    pub title: String,
}

pub struct Manifest {
    pub bundle: Layer,
    pub signature: Option<Layer>,
}

impl Layer {
    pub fn from_bytes(bytes: &[u8], title: String) -> Self {
        Self { digest: Sha256::hash_bytes(bytes), size: bytes.len() as u64, title }
    }

    fn to_json(&self, media_type: &str) -> Value {
        let mut descriptor = json!({"mediaType": media_type, "digest": format!("sha256:{}", self.digest), "size": self.size});
        if !self.title.is_empty() {
            descriptor["annotations"][TITLE_ANNOTATION] = self.title.as_str().into();
        }
        descriptor
    }

    fn from_json(descriptor: &Value) -> Result<Self> {
        let digest = descriptor["digest"].as_str().and_then(parse_digest);
        let (digest, size) = digest
            .zip(descriptor["size"].as_u64())
            .ok_or_else(|| Error::new("a layer of the manifest lacks a size or a sha256 digest"))?;
        Ok(Self { digest, size, title: get_title(descriptor).into() })
    }
}

impl Manifest {
    /// Returns the manifest's JSON, which has no timestamp and so is reproducible.
    pub fn serialize(&self) -> String {
        let mut layers = vec![self.bundle.to_json(BUNDLE_TYPE)];
        layers.extend(self.signature.as_ref().map(|signature| signature.to_json(SIGNATURE_TYPE)));
        let config = Layer::from_bytes(EMPTY_CONFIG, String::new()).to_json(EMPTY_CONFIG_TYPE);
        json!({"schemaVersion": 2, "mediaType": MANIFEST_TYPE, "artifactType": ARTIFACT_TYPE, "config": config, "layers": layers}).to_string()
    }

    /// Parses a manifest that heddle or `oras push` wrote. The bundle is the layer of the bundle
    /// media type, or else the one named `*.heddle`, or else the only named file. Fails if there is
    /// not exactly one.
    pub fn parse(json: &str) -> Result<Self> {
        let manifest = document::parse_json_lossy(json.as_bytes()).context(|| "the manifest")?;
        let layers = manifest["layers"].as_array().map_or(&[][..], Vec::as_slice);
        let selectors: [fn(&Value) -> bool; 3] = [
            |layer| layer["mediaType"] == BUNDLE_TYPE,
            |layer| get_title(layer).ends_with(EXTENSION),
            |layer| !get_title(layer).is_empty() && !get_title(layer).ends_with(".sig"),
        ];
        let selector = selectors.into_iter().find(|selector| layers.iter().any(selector));
        let candidates: Vec<_> = layers
            .iter()
            .filter(|layer| selector.is_some_and(|selector| selector(layer)))
            .collect();
        let [bundle] = candidates[..] else {
            let problem = match candidates.len() {
                0 => "it is a container image or another artifact, not a bundle".into(),
                count => format!("its manifest has {count} layers that could be the bundle"),
            };
            return Err(
                Error::new(problem).with_hint("store one bundle per tag, with `heddle push`")
            );
        };
        let signature_title = format!("{}.sig", get_title(bundle));
        let signature = layers.iter().find(|layer| {
            layer["mediaType"] == SIGNATURE_TYPE || get_title(layer) == signature_title
        });
        Ok(Self {
            bundle: Layer::from_json(bundle)?,
            signature: signature.map(Layer::from_json).transpose()?,
        })
    }
}

fn get_title(descriptor: &Value) -> &str {
    descriptor["annotations"][TITLE_ANNOTATION].as_str().unwrap_or_default()
}
