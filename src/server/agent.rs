//! A bundle as the server presents it.

use std::time::SystemTime;

use serde_json::{Value, json};

use crate::base::json::Object;
use crate::base::{text, time};
use crate::definition::requirements::Requirement;
use crate::definition::spec::Property;
use crate::runtime::OpenedBundle;

pub struct ServedAgent {
    /// The name in the bundle's manifest, or that of a flow file's root component.
    pub name: String,
    /// The SHA-256 of the bundle file, in hex. Projects and flow files have none.
    pub digest: Option<String>,
    /// When the bundle was opened, in seconds since the Unix epoch.
    pub opened_at: u64,
    pub bundle: OpenedBundle,
}

impl ServedAgent {
    pub(super) fn new(bundle: OpenedBundle) -> Self {
        Self {
            name: bundle.name().into(),
            digest: bundle.source().digest.map(|digest| digest.to_string()),
            opened_at: time::to_unix_ms(SystemTime::now()) / 1000,
            bundle,
        }
    }

    /// Returns the bundle's recorded input, overridden by `inputs`.
    pub fn merge_inputs(&self, inputs: Object) -> Object {
        let Some(mut merged) = self.bundle.plan().input.clone() else { return inputs };
        merged.extend(inputs);
        merged
    }

    /// Returns the name, version and digest for a diagnostic.
    pub fn describe(&self) -> String {
        let version = self.bundle.plan().version.as_ref().map_or_default(|it| format!(" {it}"));
        let digest = self.digest.as_ref().map_or_default(|it| format!(" (SHA-256 {it})"));
        text::escape_controls(&format!("{}{version}{digest}", self.name)).into()
    }

    /// Returns the entry of `GET /v1/bundles`.
    pub(super) fn to_json(&self) -> Value {
        let (plan, flow) = (self.bundle.plan(), self.bundle.flow());
        let list_schemas = |properties: &[Property]| -> Value {
            properties.iter().map(|property| (&property.title, property.schema.clone())).collect()
        };
        json!({
            "id": self.digest.as_ref().unwrap_or(&self.name),
            "name": self.name,
            "version": plan.version,
            "summary": plan.summary,
            "signer": self.bundle.source().signer,
            "input": plan.input,
            "session": plan.session,
            "requires": plan.requires.iter().map(Requirement::to_json).collect::<Value>(),
            "inputs": list_schemas(flow.inputs()),
            "outputs": list_schemas(&flow.outputs),
        })
    }
}
