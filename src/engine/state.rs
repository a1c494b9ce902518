//! A flow's state, and the latest output of each of its nodes.
//!
//! A value is serialized at most once, however many tool calls and checkpoints include it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use serde_json::Value;

use crate::base::json::Object;
use crate::base::serialized_json::{SerializedJson, serialize_value};
use crate::definition::spec::{Flow, IncomingDataEdge, RESERVED_KEYS};
use crate::lock;

/// A value, with its JSON text if that has been computed.
#[derive(Clone)]
pub struct CachedValue {
    pub value: Value,
    json: Option<Arc<String>>,
}

impl From<Value> for CachedValue {
    fn from(value: Value) -> Self {
        Self { value, json: None }
    }
}

/// A JSON object that caches the text of its values.
#[derive(Default)]
pub struct State {
    values: Object,
    json_by_key: Mutex<HashMap<String, Arc<String>>>,
}

impl From<Object> for State {
    fn from(values: Object) -> Self {
        Self { values, ..Self::default() }
    }
}

impl State {
    pub fn values(&self) -> &Object {
        &self.values
    }

    pub fn into_values(self) -> Object {
        self.values
    }

    /// Sets `key` to `entry`, or removes it for `None`. Returns the previous entry.
    pub fn replace_entry(&mut self, key: &str, entry: Option<CachedValue>) -> Option<CachedValue> {
        let mut json_by_key = lock(&self.json_by_key);
        let json = json_by_key.remove(key);
        let value = match entry {
            Some(entry) => {
                if let Some(json) = entry.json {
                    json_by_key.insert(key.into(), json);
                }
                self.values.insert(key.into(), entry.value)
            }
            None => self.values.shift_remove(key),
        };
        Some(CachedValue { value: value?, json })
    }

    /// Sets each key of `output`, and keeps the cached text of the other keys.
    pub fn merge_output(&mut self, output: State) {
        let mut json_by_key = lock(&self.json_by_key);
        json_by_key.retain(|key, _| !output.values.contains_key(key));
        json_by_key.extend(lock(&output.json_by_key).drain());
        self.values.extend(output.values);
    }

    /// Returns the object as JSON, without the reserved keys unless `include_reserved` is set.
    pub fn serialize(&self, include_reserved: bool) -> SerializedJson {
        let mut json_by_key = lock(&self.json_by_key);
        let mut json = SerializedJson::new_object();
        for (key, value) in &self.values {
            if include_reserved || !RESERVED_KEYS.contains(&key.as_str()) {
                let text = json_by_key.entry(key.clone()).or_insert_with(|| serialize_value(value));
                json.add_shared_field(key, text);
            }
        }
        json.close_object()
    }
}

/// The latest output of each node that has completed in one execution of a flow.
pub struct NodeOutputs<'f> {
    flow: &'f Flow,
    /// By node index.
    records: Vec<OutputRecord>,
    /// Indices of the nodes that have completed, least recent first.
    completion_order: Vec<usize>,
    completion_count: u64,
}

#[derive(Clone, Default)]
struct OutputRecord {
    /// The value of `completion_count` when the node last completed, or 0.
    sequence_number: u64,
    /// By output index, the outputs that a data edge reads. The others are not retained.
    edge_values: Vec<(usize, Option<CachedValue>)>,
    /// The whole output, if checkpoints need it.
    json: Option<SerializedJson>,
}

impl<'f> NodeOutputs<'f> {
    pub fn new(flow: &'f Flow) -> Self {
        let mut records = vec![OutputRecord::default(); flow.nodes.len()];
        for edge in flow.nodes.iter().flat_map(|node| &node.incoming_data_edges) {
            let edge_values = &mut records[edge.source].edge_values;
            if edge_values.iter().all(|(output_index, _)| *output_index != edge.output) {
                edge_values.push((edge.output, None));
            }
        }
        Self { flow, records, completion_order: Vec::new(), completion_count: 0 }
    }

    /// Records `output` for the node at `node_index`. [`Self::serialize`] needs `keep_json`.
    pub fn record_output(&mut self, node_index: usize, output: &State, keep_json: bool) {
        let record = &mut self.records[node_index];
        if record.sequence_number > 0 {
            self.completion_order.retain(|index| *index != node_index);
        }
        self.completion_order.push(node_index);
        self.completion_count += 1;
        record.sequence_number = self.completion_count;
        record.json = keep_json.then(|| output.serialize(false));
        for (output_index, entry) in &mut record.edge_values {
            let title = &self.flow.nodes[node_index].outputs[*output_index].title;
            let json = lock(&output.json_by_key).get(title).cloned();
            *entry =
                output.values.get(title).map(|value| CachedValue { value: value.clone(), json });
        }
    }

    /// Returns a number that orders the nodes by their latest completion, or 0 if there is none.
    pub fn get_sequence_number(&self, node_index: usize) -> u64 {
        self.records[node_index].sequence_number
    }

    /// Returns the storage of the value that `edge` carries.
    pub fn get_edge_value(&mut self, edge: &IncomingDataEdge) -> &mut Option<CachedValue> {
        let mut edge_values = self.records[edge.source].edge_values.iter_mut();
        let found = edge_values.find(|(output_index, _)| *output_index == edge.output);
        &mut found.expect("`new` adds an entry for every data edge").1
    }

    /// Returns whether a completed node, other than the StartNode, declares the output `title`.
    pub fn has_completed_producer(&self, title: &str) -> bool {
        let mut indices = self.completion_order.iter().filter(|index| **index != self.flow.start);
        indices.any(|index| self.flow.nodes[*index].outputs.iter().any(|it| it.title == title))
    }

    /// Returns the whole outputs by node name, in order of completion.
    pub fn serialize(&self) -> SerializedJson {
        let mut json = SerializedJson::new_object();
        for &index in &self.completion_order {
            if let Some(output) = &self.records[index].json {
                json.add_serialized_field(&self.flow.nodes[index].name, output);
            }
        }
        json.close_object()
    }

    /// Returns the outputs that data edges read, by node name, in order of completion.
    pub fn into_json(mut self) -> Object {
        let mut outputs = Object::new();
        for index in self.completion_order {
            let (node, mut output) = (&self.flow.nodes[index], Object::new());
            for (output_index, entry) in std::mem::take(&mut self.records[index].edge_values) {
                if let Some(entry) = entry {
                    output.insert(node.outputs[output_index].title.clone(), entry.value);
                }
            }
            outputs.insert(node.name.clone(), output.into());
        }
        outputs
    }
}
