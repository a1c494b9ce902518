//! The format of `checkpoint.json`, the position of an unfinished run.

use serde_json::{Value, json};

use super::files;
use crate::base::error::Result;
use crate::base::json::{self, Object, field_type_error, take_field, take_object, take_string};
use crate::base::serialized_json::SerializedJson;

#[derive(Clone, Debug, PartialEq)]
pub struct Checkpoint {
    pub run_id: String,
    /// The node of the top flow that runs next or is suspended.
    pub node: String,
    /// The state before that node.
    pub state: Object,
    /// The latest output of each completed node, by name. Every value is an object.
    pub node_outputs: Object,
    /// The number of the node's attempt, from 1.
    pub attempt: u64,
    pub input: Object,
    pub suspension: Option<Suspension>,
    /// The engine's additional fields, which the TypeScript heddle neither writes nor reads.
    pub frame: Object,
}

/// A [`Checkpoint`] for writing, whose large fields are already serialized.
pub struct SerializedCheckpoint<'a> {
    pub run_id: &'a str,
    pub node: &'a str,
    pub state: SerializedJson,
    pub node_outputs: SerializedJson,
    pub attempt: u64,
    pub input: SerializedJson,
    pub suspension: Option<Suspension>,
    pub frame: Value,
}

/// The request that a suspended run waits on.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Suspension {
    /// The component type of the middleware that suspended the run, or `heddle`.
    pub by: String,
    /// The name of the hook, or the kind of heddle's own request.
    pub seam: String,
    /// The name of the suspended node of the top flow.
    pub node: String,
    pub ask: Object,
    /// The thread of the suspended agent, if any.
    pub resume: Object,
}

impl SerializedCheckpoint<'_> {
    /// Returns the file's content. The fields that change least come first.
    pub(super) fn serialize(&self) -> SerializedJson {
        let mut json = SerializedJson::new_object();
        json.add_field("runId", &self.run_id.into());
        json.add_field("at", &files::format_current_time().into());
        json.add_serialized_field("input", &self.input);
        json.add_serialized_field("nodeOutputs", &self.node_outputs);
        json.add_serialized_field("carried", &self.state);
        json.add_field("node", &self.node.into());
        json.add_field("attempt", &self.attempt.into());
        if let Some(suspension) = &self.suspension {
            json.add_field("suspension", &suspension.to_json());
        }
        if self.frame.as_object().is_some_and(|frame| !frame.is_empty()) {
            json.add_field("frame", &self.frame);
        }
        json.close_object()
    }

    /// Returns the checkpoint as it would be read from a file.
    pub fn parse(&self) -> Result<Checkpoint> {
        Checkpoint::from_json(files::parse_object(self.serialize().to_text().as_bytes())?)
    }
}

impl Checkpoint {
    pub(super) fn from_json(mut fields: Object) -> Result<Self> {
        let fields = &mut fields;
        let checkpoint = Self {
            run_id: take_string(fields, "runId")?,
            node: take_string(fields, "node")?,
            state: take_object(fields, "carried")?,
            node_outputs: take_object(fields, "nodeOutputs")?,
            attempt: match take_field(fields, "attempt") {
                Value::Null => 1,
                attempt => (attempt.as_u64().filter(|attempt| *attempt > 0))
                    .ok_or_else(|| field_type_error("attempt", "a positive integer"))?,
            },
            input: take_object(fields, "input")?,
            suspension: match take_field(fields, "suspension") {
                Value::Null => None,
                Value::Object(suspension) => Some(Suspension::from_json(suspension)?),
                _ => return Err(field_type_error("suspension", "an object")),
            },
            frame: json::into_object(take_field(fields, "frame")),
        };
        if !checkpoint.node_outputs.values().all(Value::is_object) {
            return Err(field_type_error("nodeOutputs", "an object of objects"));
        }
        Ok(checkpoint)
    }
}

impl Suspension {
    /// Returns the form that the checkpoint and the `suspended` event use.
    pub fn to_json(&self) -> Value {
        let Self { by, seam, node, ask, resume } = self;
        json!({"by": by, "seam": seam, "ask": ask, "node": node, "resume": resume})
    }

    fn from_json(mut fields: Object) -> Result<Self> {
        Ok(Self {
            by: take_string(&mut fields, "by")?,
            seam: take_string(&mut fields, "seam")?,
            node: take_string(&mut fields, "node")?,
            ask: take_object(&mut fields, "ask")?,
            resume: take_object(&mut fields, "resume")?,
        })
    }
}
