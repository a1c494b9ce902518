//! A small valid bundle in memory, whose documents a target replaces.

use std::sync::{Arc, LazyLock};

use heddle::base::error::Result;
use heddle::bundle::manifest::Manifest;
use heddle::definition::validate::{Purpose, ValidatedPlan, ValidationOptions, validate_plan};
use heddle::platform::fs::{MemoryTree, TreePath};
use serde_json::json;

use crate::specs::{
    build_agent, build_agent_node, build_demo_flow, build_llm_node, build_server_tool,
    build_tool_node,
};

pub const MANIFEST: &str = "heddle.json";
pub const PLUGIN: &str = "kit/plugin.json";
pub const FLOW: &str = "flow.json";

pub static DOCUMENTS: LazyLock<[(&str, String); 3]> = LazyLock::new(|| {
    let manifest = json!({
        "format": 1, "name": "demo", "flow": FLOW, "tools": "tools", "plugins": [PLUGIN],
        "pluginConfig": {"Gate": {"tries": 2}}, "input": {"query": "hello"},
        "mounts": [{"path": "tools", "dest": "a/b", "mode": "rw"}],
        "maxToolRounds": 3, "timeout": "unlimited", "session": true,
        "requires": [{"binary": ["jq"], "hint": "get it"}, {"env": "KEY"}, {"node": ">=20.1"}],
    });
    let settings = json!({"type": "object", "properties": {
        "tries": {"type": "integer", "minimum": 1},
        "name": {"type": "string", "pattern": "^(a|[b-d]+){1,3}$", "default": "ab"},
    }});
    let plugin = json!({
        "name": "kit", "version": "1.0.0", "command": ["./main"],
        "components": [{"componentType": "Gate", "kind": "middleware", "schema": settings,
                        "seams": {"node": ["before"]}}],
        "tools": [{"name": "lookup", "path": "main"}],
    });
    let helper = build_agent("helper", &[build_server_tool("lookup", &["word"], &["found"])]);
    let flow = build_demo_flow([
        build_tool_node("probe"),
        build_llm_node("ask", "Say {{query}}"),
        build_agent_node(helper),
    ]);
    [(MANIFEST, manifest), (PLUGIN, plugin), (FLOW, flow)].map(|(name, v)| (name, v.to_string()))
});

/// Runs the checks of `heddle validate` on the sample, with the documents in `replacements` replaced.
pub fn validate_bundle(replacements: &[(&str, &[u8])]) -> Result<ValidatedPlan> {
    let documents = DOCUMENTS.iter().map(|(name, text)| {
        let replacement = replacements.iter().find(|(other, _)| other == name);
        (*name, replacement.map_or(text.as_bytes().into(), |(_, bytes)| bytes.to_vec().into()))
    });
    let programs = ["tools/probe.sh", "kit/main"].map(|name| (name, b"#!/bin/sh\n"[..].into()));
    let root = TreePath::from_tree(Arc::new(MemoryTree::new(documents.chain(programs).collect())?));
    let manifest = Manifest::parse(&root.join(MANIFEST).read(u64::MAX >> 1)?)?;
    validate_plan(
        &manifest.build_plan(&|name| root.join(name))?,
        ValidationOptions::new(Purpose::Validate),
    )
}
