//! Reads the nodes that contain subflows.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::{Value, json};

use super::diagnostics::quote_names;
use super::node::Signature;
use super::property::{deduplicate_by_title, index_by_title};
use super::reader::{RawComponent, Reader};
use super::{CAUGHT_INFO_OUTPUT, Flow, NodeKind, Property, Reducer};
use crate::format::schema;

const REDUCERS: [(&str, Reducer); 5] = [
    ("append", Reducer::Append),
    ("sum", Reducer::Sum),
    ("average", Reducer::Average),
    ("max", Reducer::Max),
    ("min", Reducer::Min),
];

impl<'a> Reader<'a> {
    pub fn read_flow_node(
        &mut self,
        component: RawComponent<'a>,
        signature: &mut Signature,
    ) -> Option<Arc<Flow>> {
        let flow =
            self.require_field(component, "subflow").and_then(|field| self.read_subflow(field))?;
        self.inherit_signature(component, signature, [flow.inputs(), &flow.outputs]);
        Some(flow)
    }

    /// Reads a CatchExceptionNode. Reports an error for each output that has no default.
    pub fn read_catch_node(
        &mut self,
        component: RawComponent<'a>,
        signature: &mut Signature,
    ) -> Option<NodeKind> {
        let flow = self.read_flow_node(component, signature)?;
        let subflow_outputs = self.copy_properties(component, &flow.outputs);
        let outputs = signature.outputs.get_or_insert_default();
        self.inherit_defaults(component, &subflow_outputs, outputs);
        for output in outputs.iter().filter(|output| output.title != CAUGHT_INFO_OUTPUT) {
            if output.get_default().is_none() {
                let title = quote_names([&output.title]);
                let error =
                    component.new_error(format_args!("has no default for its output {title}"));
                self.report_error(error.with_hint("give it a \"default\", to use after a failure"));
            }
        }
        if outputs.iter().all(|output| output.title != CAUGHT_INFO_OUTPUT) {
            let schema = json!({"anyOf": [{"type": "string"}, {"type": "null"}], "default": null});
            outputs.push(Property::new(CAUGHT_INFO_OUTPUT, schema));
        }
        Some(NodeKind::Catch(flow))
    }

    pub fn read_map_node(
        &mut self,
        component: RawComponent<'a>,
        signature: &mut Signature,
        parallel: bool,
    ) -> Option<NodeKind> {
        let flow =
            self.require_field(component, "subflow").and_then(|field| self.read_subflow(field));
        let outputs =
            self.copy_properties(component, flow.as_ref().map_or(&[], |flow| &flow.outputs));
        let reduced = self.read_reducers(component, flow.as_ref().map(|_| outputs.as_slice()));
        let flow = flow?;
        // Derived inputs contain each schema twice, and derived outputs once more.
        self.charge_copies(flow.inputs(), 4, component.node)?;
        self.charge_copies(&outputs, 2, component.node)?;
        signature.inputs.get_or_insert_with(|| {
            self.copy_properties(component, flow.inputs())
                .into_iter()
                .map(to_iterated_input)
                .collect()
        });
        signature.outputs.get_or_insert_with(|| {
            reduced.iter().map(|(output, reducer)| to_collected_output(output, *reducer)).collect()
        });
        let reducers = reduced.iter().map(|(output, reducer)| (output.title.clone(), *reducer));
        Some(NodeKind::Map { reducers: reducers.collect(), flow, parallel })
    }

    /// Returns each collected output with its reducer. `outputs` is `None` if the subflow is invalid.
    fn read_reducers<'p>(
        &mut self,
        component: RawComponent<'a>,
        outputs: Option<&'p [Property]>,
    ) -> Vec<(&'p Property, Reducer)> {
        let Some(table) = self.get_field(component, "reducers") else {
            return outputs.into_iter().flatten().map(|it| (it, Reducer::Append)).collect();
        };
        let outputs_by_title = outputs.map(index_by_title);
        let entries = self.read_members(Some(table)).into_iter().filter_map(|(title, method)| {
            let (name, reducer) =
                REDUCERS[self.read_choice(method, &REDUCERS.map(|(name, _)| name))?];
            let error = |reason: &str| {
                let title = quote_names([title]);
                method.unresolved.new_error(format!(
                    "{} cannot take the {name} of {title}: {reason}",
                    component.label
                ))
            };
            let Some(output) = outputs_by_title.as_ref()?.get(title).copied() else {
                let titles = outputs.into_iter().flatten().map(|output| &output.title);
                let hint = format!("its outputs: {}", quote_names(titles));
                return self.fail_with(error("the subflow has no such output").with_hint(hint));
            };
            let is_numeric = matches!(output.schema["type"].as_str(), Some("integer" | "number"));
            if reducer != Reducer::Append && !is_numeric && !self.is_stopped() {
                let reason = format!("its type is {}", schema::describe_type(&output.schema));
                self.report_error(
                    error(&reason).with_hint("declare it an integer or a number, or use append"),
                );
            }
            Some((output, reducer))
        });
        entries.collect()
    }

    pub fn read_parallel_node(
        &mut self,
        component: RawComponent<'a>,
        signature: &mut Signature,
    ) -> Option<NodeKind> {
        let list = self.require_field(component, "subflows")?;
        let entries = self.read_entries(list).into_iter();
        let flows: Vec<_> = entries.map(|entry| self.read_subflow(entry?)).collect();
        let flows: Vec<_> = flows.into_iter().collect::<Option<_>>()?;
        let (mut inputs, mut outputs) = (Vec::new(), Vec::new());
        let mut producers = HashMap::new();
        for (index, flow) in flows.iter().enumerate() {
            inputs.extend(self.copy_properties(component, flow.inputs()));
            for output in self.copy_properties(component, &flow.outputs) {
                let first = *producers.entry(output.title.clone()).or_insert(index);
                if first != index && !self.is_stopped() {
                    let title = quote_names([&output.title]);
                    let names = quote_names([&flows[first].name, &flow.name]);
                    let error = component
                        .new_error(format_args!("gets {title} from two subflows: {names}"));
                    self.report_error(error.with_hint("rename that output in one of them"));
                }
                outputs.push(output);
            }
        }
        self.charge_copies(&inputs, 1, component.node)?;
        self.check_shared_input_types(component, &flows)?;
        signature.inputs.get_or_insert_with(|| merge_subflow_inputs(inputs));
        signature.outputs.get_or_insert(outputs);
        Some(NodeKind::Parallel(flows))
    }

    /// Reports each input title that two of `flows` declare with different types.
    fn check_shared_input_types(
        &mut self,
        component: RawComponent<'a>,
        flows: &[Arc<Flow>],
    ) -> Option<()> {
        self.charge_steps(1, component.node)?;
        let inputs: Vec<_> = flows
            .iter()
            .flat_map(|flow| flow.inputs().iter().map(move |input| (flow, input)))
            .collect();
        let mut first_indices = HashMap::new();
        for (index, (flow, input)) in inputs.iter().enumerate() {
            if !schema::is_typed(&input.schema) {
                continue;
            }
            let first_index = *first_indices.entry(input.title.clone()).or_insert(index);
            let (first_flow, first_input) = inputs[first_index];
            let is_same = first_index == index
                || schema::is_same_type(&first_input.schema, &input.schema, &mut self.budget.steps);
            self.charge_steps(1, component.node)?;
            if !is_same {
                let [first, second] =
                    [(first_flow, first_input), (flow, input)].map(|(flow, input)| {
                        format!(
                            "{} in {}",
                            schema::describe_type(&input.schema),
                            quote_names([&flow.name])
                        )
                    });
                let title = quote_names([&input.title]);
                let predicate = format_args!(
                    "has subflows that disagree on the type of the input {title}: {first} and {second}"
                );
                self.report_error(
                    component
                        .new_error(predicate)
                        .with_hint("declare one type in both, or rename one input"),
                );
            }
        }
        Some(())
    }
}

fn to_array_schema(schema: &Value) -> Value {
    json!({"type": "array", "items": schema})
}

fn to_iterated_input(Property { title, schema }: Property) -> Property {
    Property::new(
        &format!("iterated_{title}"),
        json!({"anyOf": [schema, to_array_schema(&schema)]}),
    )
}

fn to_collected_output(Property { title, schema }: &Property, reducer: Reducer) -> Property {
    let schema = if reducer == Reducer::Append { to_array_schema(schema) } else { schema.clone() };
    Property::new(&format!("collected_{title}"), schema)
}

/// Returns the union of `inputs`. Conflicting defaults are removed, so each subflow applies its own.
fn merge_subflow_inputs(mut inputs: Vec<Property>) -> Vec<Property> {
    let mut defaults: HashMap<String, Option<Value>> = HashMap::new();
    for input in &inputs {
        let common_default =
            defaults.entry(input.title.clone()).or_insert(input.get_default().cloned());
        common_default.take_if(|default| input.get_default() != Some(default));
    }
    for input in &mut inputs {
        if let (Some(None), Some(schema)) =
            (defaults.get(&input.title), input.schema.as_object_mut())
        {
            schema.shift_remove("default");
        }
    }
    deduplicate_by_title([inputs])
}
