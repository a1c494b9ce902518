//! MapNode and ParallelMapNode: selecting the inputs to iterate over, and reducing the outputs.

use serde_json::{Number, Value};

use super::basic::declares_type;
use crate::base::error::{Context, Error, Result};
use crate::base::json::Object;
use crate::base::text;
use crate::definition::spec::{Flow, Property, Reducer};
use crate::engine::checkpoint::{ExecutionResult, Resume};
use crate::engine::context::NodeContext;
use crate::engine::parallel::SubflowBatch;
use crate::format::number::{compare_numbers, sum_numbers};

pub fn run_map_node(
    context: NodeContext<'_>,
    flow: &Flow,
    reducers: &[(String, Reducer)],
    is_parallel: bool,
    resume: Option<Resume>,
) -> ExecutionResult<Object> {
    let inputs = resolve_inputs(context, flow.inputs())?;
    let get_inputs = &|index: usize| {
        let get_value =
            |input: &MapInput<'_>| input.items.map_or(input.value, |it| &it[index]).clone();
        inputs.iter().map(|input| (input.title.into(), get_value(input))).collect()
    };
    let run_count = get_run_count(&inputs)?;
    let batch = SubflowBatch { run_count, is_parallel, get_flow: &|_| flow, get_inputs };
    let mut run_outputs = batch.execute_all(context, resume)?;

    let mut output = Object::new();
    for (title, reducer) in reducers {
        let values = run_outputs.iter_mut().map(|it| it.swap_remove(title).unwrap_or_default());
        let title = format!("collected_{title}");
        let value = reduce_values(*reducer, values.collect()).context(|| &title)?;
        output.insert(title, value);
    }
    Ok(output)
}

/// An input of the subflow.
struct MapInput<'a> {
    title: &'a str,
    value: &'a Value,
    /// One item per execution, or `None` if every execution receives the whole `value`.
    items: Option<&'a [Value]>,
}

fn resolve_inputs<'a>(
    context: NodeContext<'a>,
    properties: &'a [Property],
) -> Result<Vec<MapInput<'a>>> {
    let mut inputs = Vec::new();
    for property in properties {
        let key = format!("iterated_{}", property.title);
        let value = context.view().get(&key).or(property.get_default());
        let value = value.ok_or_else(|| context.missing_input_error(&key))?;
        let is_iterated = |items: &&[Value]| {
            !declares_type(&property.schema, "array")
                || !items.is_empty() && items.iter().all(Value::is_array)
        };
        let items = value.as_array().map(Vec::as_slice).filter(is_iterated);
        inputs.push(MapInput { title: &property.title, value, items });
    }
    // For an input of type array, an empty array is a value only if another input is iterated.
    if inputs.iter().all(|input| input.items.is_none()) {
        for input in &mut inputs {
            input.items = input.value.as_array().filter(|it| it.is_empty()).map(Vec::as_slice);
        }
    }
    Ok(inputs)
}

/// Returns the length of the iterated inputs, or 1 if there are none. Fails if lengths differ.
fn get_run_count(inputs: &[MapInput<'_>]) -> Result<usize> {
    let mut lengths = inputs.iter().filter_map(|input| Some((input.title, input.items?.len())));
    let Some((first_title, run_count)) = lengths.next() else { return Ok(1) };
    match lengths.find(|(_, length)| *length != run_count) {
        None => Ok(run_count),
        Some((title, length)) => Err(Error::new(format!(
            "iterated_{first_title} has {} but iterated_{title} has {length}",
            text::format_count(run_count, "item")
        ))
        .with_hint("iterated arrays must have the same length")),
    }
}

fn reduce_values(reducer: Reducer, values: Vec<Value>) -> Result<Value> {
    if reducer == Reducer::Append {
        return Ok(values.into());
    }
    let mut numbers = Vec::new();
    for (index, value) in values.iter().enumerate() {
        let error = || Error::new(format!("the output of run {index} is not a number"));
        numbers.push(value.as_number().ok_or_else(error)?);
    }
    let reduced = match reducer {
        Reducer::Append | Reducer::Sum => sum_numbers(&numbers),
        _ if values.is_empty() => return Err(Error::new("there were no runs to reduce")),
        Reducer::Average => sum_numbers(&numbers)
            .and_then(|sum| Number::from_f64(sum.as_f64()? / values.len() as f64)),
        Reducer::Max => numbers.into_iter().max_by(|a, b| compare_numbers(a, b)).cloned(),
        Reducer::Min => numbers.into_iter().min_by(|a, b| compare_numbers(a, b)).cloned(),
    };
    reduced.map(Value::from).ok_or_else(|| Error::new("the sum is too large for a number"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn format_reduced(reducer: Reducer, values: Value) -> String {
        let result = reduce_values(reducer, values.as_array().unwrap().clone());
        result.map_or_else(|error| error.to_string(), |value| value.to_string())
    }

    #[test]
    fn integers_keep_every_digit() {
        let large = json!([9007199254740993_u64, 9007199254740992_u64]);
        assert_eq!(format_reduced(Reducer::Sum, large.clone()), "18014398509481985");
        assert_eq!(format_reduced(Reducer::Max, large), "9007199254740993");
        assert_eq!(format_reduced(Reducer::Sum, json!([1, 0.5])), "1.5");
    }

    #[test]
    fn only_append_and_sum_accept_zero_runs() {
        assert_eq!(format_reduced(Reducer::Append, json!([])), "[]");
        assert_eq!(format_reduced(Reducer::Sum, json!([])), "0");
        assert_eq!(format_reduced(Reducer::Min, json!([])), "there were no runs to reduce");
    }

    #[test]
    fn non_numbers_and_overflow_are_errors() {
        let error = format_reduced(Reducer::Average, json!([1, "2"]));
        assert_eq!(error, "the output of run 1 is not a number");
        let error = format_reduced(Reducer::Sum, json!([1e308, 1e308]));
        assert_eq!(error, "the sum is too large for a number");
    }
}
