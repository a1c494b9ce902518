//! A plugin's encoder, which converts one run's events to the frames of another protocol.

use std::sync::Arc;

use serde_json::{Value, json};

use super::PluginProcesses;
use crate::base::cancel::CancellationToken;
use crate::base::error::{Error, Result};
use crate::base::setting::Setting;
use crate::base::text;
use crate::definition::plugin_manifest::ComponentKind;
use crate::format::document;

/// The encoder of one run. The caller sends one event at a time, and none after an error.
pub struct Encoder {
    plugins: Arc<PluginProcesses>,
    type_name: String,
    run_id: String,
}

impl PluginProcesses {
    /// Returns an encoder of `protocol` for the run `run_id`. Its process starts with the first
    /// event. Fails if no plugin provides `protocol`.
    pub fn create_encoder(self: &Arc<Self>, protocol: &str, run_id: &str) -> Result<Encoder> {
        let mut known_protocols = vec!["heddle"];
        for component in self.manifests.iter_components() {
            match &component.kind {
                ComponentKind::Encoder { protocol: name } if name == protocol => {
                    let type_name = component.type_name.clone();
                    return Ok(Encoder { plugins: self.clone(), type_name, run_id: run_id.into() });
                }
                ComponentKind::Encoder { protocol: name } => known_protocols.push(name),
                _ => {}
            }
        }
        let protocol = text::format_quoted_list([protocol]);
        let known_protocols = text::format_quoted_list(known_protocols);
        Err(Error::new(format!("no plugin provides the protocol {protocol}"))
            .with_hint(format!("{} takes {known_protocols}", Setting::Protocol)))
    }
}

impl Encoder {
    /// Returns the frames for the event with this `data`. Fails if the call fails or a frame is
    /// malformed.
    pub fn encode_event(&self, data: &Value) -> Result<Vec<Value>> {
        self.request_frames("encode", Some(data))
    }

    /// Returns the frames that end the run's output. Fails as [`Self::encode_event`] does.
    pub fn finish(&self) -> Result<Vec<Value>> {
        self.request_frames("finishEncode", None)
    }

    fn request_frames(&self, method: &'static str, event: Option<&Value>) -> Result<Vec<Value>> {
        let mut params = json!({"componentType": self.type_name, "runId": self.run_id});
        if let Some(event) = event {
            params["event"] = event.clone();
        }
        // The run's token does not apply, since the events that report its timeout are encoded too.
        let cancel = CancellationToken::default();
        let (plugin_index, _) = self.plugins.require_provider(&self.type_name)?;
        let caller = self.plugins.create_caller(plugin_index, None, &cancel)?;
        let frames = match caller.call_method(method, params, &mut |_| Ok(()))? {
            Value::Array(frames) => frames.into_iter().map(validate_frame).collect(),
            other => {
                Err(format!("is {}, not a list of frames", document::describe_value_type(&other)))
            }
        };
        frames.map_err(|reason| {
            caller.attribute_error(Error::new(format!("the result of {method} {reason}")))
        })
    }
}

/// Returns the `event` and `data` of `frame`, or the reason why it is malformed.
fn validate_frame(mut frame: Value) -> Result<Value, String> {
    let data = frame.get_mut("data").map(Value::take).ok_or("has a frame without \"data\"")?;
    let mut validated = match &frame["event"] {
        Value::Null => json!({}),
        Value::String(event) if !event.contains(['\r', '\n']) => json!({"event": event}),
        _ => return Err("has a frame whose \"event\" is not a single-line string".into()),
    };
    validated["data"] = data;
    Ok(validated)
}
