//! Converts a value on a data edge whose endpoints have different types.

use serde_json::Value;

use super::budget::StepBudget;
use super::types::{SchemaType, is_each_type_related};
use crate::format::{number, template};

/// Converts `value` from the schema `source` to `target`. Returns it unchanged if no rule applies.
pub fn convert_value(value: Value, source: &Value, target: &Value) -> Value {
    if is_subtype(source, target) {
        return value;
    }
    let source_types = SchemaType::list_alternatives(source);
    let target_types = SchemaType::list_alternatives(target);
    let is_exact = |candidate: &&SchemaType<'_>| candidate.accepts_value(&value);
    let is_convertible = |candidate: &&SchemaType<'_>| {
        candidate.name == Some("string") || convert_numeric(&value, **candidate).is_some()
    };
    let source = *source_types.iter().find(is_exact).unwrap_or(&SchemaType::ANY);
    let exact_target = target_types.iter().find(is_exact);
    let Some(&target) = exact_target.or_else(|| target_types.iter().find(is_convertible)) else {
        return value;
    };
    match (value, target.name) {
        (Value::Array(items), Some("array")) => items
            .into_iter()
            .map(|item| convert_value(item, source.get_item_schema(), target.get_item_schema()))
            .collect(),
        (Value::Object(mut members), Some("object")) => {
            for (key, member) in &mut members {
                let schemas = [source, target].map(|object| object.get_member_schema(key));
                *member = convert_value(member.take(), schemas[0], schemas[1]);
            }
            members.into()
        }
        (value, Some("string")) if !value.is_string() => template::render_value(&value).into(),
        (value, _) => convert_numeric(&value, target).unwrap_or(value),
    }
}

/// Returns whether two schemas declare the same type at every depth, except where one of them
/// declares less. Returns `false` if `budget` is exhausted.
pub fn is_same_type(first: &Value, second: &Value, budget: &mut StepBudget) -> bool {
    is_subtype_within(first, second, budget) || is_subtype_within(second, first, budget)
}

/// Returns whether every type of `source` is, at every depth, a type of `target`.
pub fn is_subtype(source: &Value, target: &Value) -> bool {
    is_subtype_within(source, target, &mut StepBudget::new_unlimited())
}

fn is_subtype_within(source: &Value, target: &Value, budget: &mut StepBudget) -> bool {
    is_each_type_related(source, target, budget, |source, target, budget| match target.name {
        None => true,
        name if name != source.name => false,
        Some("array") => {
            is_subtype_within(source.get_item_schema(), target.get_item_schema(), budget)
        }
        Some("object") => {
            // A key of both schemas is compared once; twice would be exponential in the depth.
            let source_keys = source.list_properties().map(|(key, _)| (key, true));
            let target_keys = target.list_properties().map(|(key, _)| (key, false));
            is_subtype_within(
                source.get_additional_schema(),
                target.get_additional_schema(),
                budget,
            ) && target_keys.chain(source_keys).all(|(key, is_source_key)| {
                budget.try_charge(key.len())
                    && (is_source_key && target.get_property_schema(key).is_some()
                        || is_subtype_within(
                            source.get_member_schema(key),
                            target.get_member_schema(key),
                            budget,
                        ))
            })
        }
        Some(_) => true,
    })
}

/// Converts a number or a boolean to `target`, truncating a fraction for an integer.
/// Returns `None` unless both the value and `target` are numeric or boolean.
pub fn convert_numeric(value: &Value, target: SchemaType<'_>) -> Option<Value> {
    Some(match (value, target.name?) {
        (Value::Bool(flag), "integer" | "number") => u8::from(*flag).into(),
        (Value::Number(number), "boolean") => (number::to_f64(number) != 0.0).into(),
        (Value::Number(number), "integer") if number.is_f64() => {
            let truncated = number::to_f64(number).trunc();
            if truncated.abs() < i64::MAX as f64 {
                (truncated as i64).into()
            } else {
                value.clone()
            }
        }
        (Value::Bool(_), "boolean") | (Value::Number(_), "integer" | "number") => value.clone(),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn convert_between(from: Value, to: Value, value: Value) -> Value {
        convert_value(value, &json!({"type": from}), &json!({"type": to}))
    }

    #[test]
    fn scalars_convert() {
        for (from, to, value, converted) in [
            ("number", "integer", json!(-2.7), json!(-2)),
            ("number", "integer", json!(6.0), json!(6)),
            ("number", "integer", json!(u64::MAX), json!(u64::MAX)),
            ("boolean", "number", json!(true), json!(1)),
            ("integer", "boolean", json!(0), json!(false)),
            ("array", "string", json!([1, "a"]), json!("[1,\"a\"]")),
            ("null", "string", json!(null), json!("")),
            ("integer", "string", json!("text"), json!("text")),
            ("boolean", "integer", json!("text"), json!("text")),
            ("string", "string", json!(3), json!(3)),
        ] {
            assert_eq!(convert_between(from.into(), to.into(), value), converted, "{from} to {to}");
        }
    }

    #[test]
    fn a_union_prefers_the_type_of_the_value() {
        let from = || json!("number");
        assert_eq!(convert_between(from(), json!(["string", "number"]), json!(true)), json!(true));
        assert_eq!(convert_between(from(), json!(["string", "integer"]), json!(3.0)), json!(3));
        assert_eq!(
            convert_between(from(), json!(["null", "string", "integer"]), json!(2.5)),
            json!("2.5")
        );
        assert_eq!(convert_between(from(), json!(["string", "null"]), json!(null)), json!(null));
    }

    #[test]
    fn collections_convert_by_their_children() {
        let object = |listed, others| {
            let list = json!({"type": "array", "items": {"type": listed}});
            json!({"type": "object", "properties": {"a": list}, "additionalProperties": {"type": others}})
        };
        let (from, to) = (object("integer", "number"), object("string", "boolean"));
        let converted = convert_value(json!({"z": 2.5, "a": [1, 2]}), &from, &to);
        assert_eq!(converted.to_string(), r#"{"z":true,"a":["1","2"]}"#);
        assert_eq!(convert_value(json!({"a": [1]}), &to, &to), json!({"a": [1]}));
    }
}
