//! Checks and converts a run's input against the inputs that its flow declares.

use serde_json::Value;

use crate::base::error::{Error, Result};
use crate::base::json::Object;
use crate::base::text;
use crate::definition::spec::{Actor, Flow, Node, NodeKind};
use crate::format::document::DocumentNode;
use crate::format::schema::{self, StepBudget};
use crate::format::template;

/// Converts each declared member of `input` to its declared type. Missing, null and undeclared
/// members are accepted. Fails with an error for each member that cannot be converted without loss.
pub fn coerce_inputs(flow: &Flow, input: &mut Object) -> Result<()> {
    let errors = flow.inputs().iter().filter_map(|declared| {
        let value = input.get_mut(&declared.title)?;
        let error = schema::coerce_input(&declared.title, &declared.schema, value).err()?;
        Some(Error::new(format!("the input {}", error.message())))
    });
    Error::combine(errors)
}

/// Converts `node`, an object of inputs in a JSON or YAML document, to a value. An unquoted YAML
/// scalar keeps its source text where `flow` declares a string, so `02134` is not 2134.
pub fn convert_input_node(flow: &Flow, node: DocumentNode<'_>) -> Value {
    let (mut input, mut budget) = (node.to_value(), StepBudget::default());
    for declared in flow.inputs() {
        if let Some((child, value)) = node.get(&declared.title).zip(input.get_mut(&declared.title))
        {
            schema::restore_yaml_strings(&declared.schema, child, value, &mut budget);
        }
    }
    input
}

/// Like [`convert_input_node`], but a document that is a single scalar or list sets the first input,
/// if that input declares its type.
pub fn convert_input_document(flow: &Flow, root: DocumentNode<'_>) -> Value {
    let first = flow.inputs().first().filter(|first| first.schema.get("type").is_some());
    let Some(first) = first.filter(|_| !root.is_object()) else {
        return convert_input_node(flow, root);
    };
    let mut value = root.to_value();
    schema::restore_yaml_strings(&first.schema, root, &mut value, &mut StepBudget::default());
    if !schema::accepts_type_of(&first.schema, &value) {
        return value;
    }
    Object::from_iter([(first.title.clone(), value)]).into()
}

/// Fails if `name` is not an input of `flow` but closely resembles one. A name that some node reads
/// is accepted, and so is one whose lookalike `is_supplied` as well.
pub fn check_input_name(flow: &Flow, name: &str, is_supplied: &dyn Fn(&str) -> bool) -> Result<()> {
    let titles = flow.inputs().iter().map(|input| input.title.as_str());
    let candidates = titles.filter(|title| !is_supplied(title)).filter(|title| {
        // Any two very short names are one edit apart.
        title.len().max(name.len()) > 2 || title.eq_ignore_ascii_case(name)
    });
    match text::find_closest_match(name, candidates) {
        Some(title) if !flow.nodes.iter().any(|node| is_read_by_node(node, name)) => {
            let [name, title] = [name, title].map(|name| text::format_quoted_list([name]));
            Err(Error::new(format!("the flow has no input {name}"))
                .with_hint(format!("did you mean {title}?")))
        }
        _ => Ok(()),
    }
}

fn is_read_by_node(node: &Node, name: &str) -> bool {
    let template = match &node.kind {
        NodeKind::Llm { prompt, .. } => prompt,
        NodeKind::Agent(Actor::Agent(agent)) => &agent.prompt,
        NodeKind::OutputMessage { message } | NodeKind::InputMessage { message: Some(message) } => {
            message
        }
        _ => "",
    };
    node.inputs.iter().any(|input| input.title == name)
        || template::find_placeholder_keys(template).any(|key| key == name)
}
