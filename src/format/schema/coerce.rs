//! Converts values from outside a flow to their declared types, without losing information.

use serde_json::Value;

use super::budget::StepBudget;
use super::check::{check_enum, check_required};
use super::convert::convert_numeric;
use super::types::{SchemaType, accepts_type_of};
use super::violation::{CheckResult, Violation};
use crate::base::error::Result;
use crate::format::document::{self, DocumentNode, ValueType};
use crate::format::number;

/// Returns a model's `value` as the type of `schema`. Numbers and booleans convert only if nothing
/// is lost: `6.0` is an integer and `1` is true, but `2.9` and `0.2` are neither.
/// Fails unless the value satisfies `type`, `anyOf`, `enum`, `items`, `properties` and `required`.
pub fn conform_value(schema: &Value, value: Value) -> Result<Value> {
    Ok(conform_to_schema(schema, &value)?)
}

fn conform_to_schema(schema: &Value, value: &Value) -> CheckResult<Value> {
    let types = SchemaType::list_alternatives(schema);
    let exact_types = types.iter().filter(|candidate| candidate.accepts_value(value));
    let other_types = types.iter().filter(|other| convert_lossless(value, **other).is_some());
    let mut first_violation = None;
    for candidate in exact_types.chain(other_types) {
        match conform_to_type(*candidate, value) {
            Ok(value) => {
                return check_enum(schema, &value, &mut StepBudget::new_unlimited())
                    .map(|()| value);
            }
            Err(violation) => first_violation = first_violation.or(Some(violation)),
        }
    }
    Err(first_violation.unwrap_or_else(|| Violation::from_wrong_type(schema, value)))
}

fn conform_to_type(target: SchemaType<'_>, value: &Value) -> CheckResult<Value> {
    let value = match value {
        Value::Array(items) => {
            let conform_item = |(index, item)| {
                conform_to_schema(target.get_item_schema(), item)
                    .map_err(|violation| violation.in_item(index))
            };
            items.iter().enumerate().map(conform_item).collect::<CheckResult<_>>()?
        }
        Value::Object(members) => {
            check_required(target.schema, members)?;
            let mut members = members.clone();
            for (key, schema) in target.list_properties() {
                if let Some(member) = members.get_mut(key) {
                    *member = conform_to_schema(schema, member)
                        .map_err(|violation| violation.in_member(key))?;
                }
            }
            members.into()
        }
        scalar => convert_lossless(scalar, target).unwrap_or_else(|| scalar.clone()),
    };
    check_enum(target.schema, &value, &mut StepBudget::new_unlimited()).map(|()| value)
}

/// Like [`convert_numeric`], but returns `None` if the conversion would change the value.
fn convert_lossless(value: &Value, target: SchemaType<'_>) -> Option<Value> {
    let is_lossless = match (value, target.name?) {
        (Value::Number(number), "integer") => number::is_integer(number),
        (Value::Number(number), "boolean") => [0.0, 1.0].contains(&number::to_f64(number)),
        _ => true,
    };
    is_lossless.then(|| convert_numeric(value, target))?
}

/// Converts the run input `name` to the type of `schema` in place, at every depth. A string that
/// contains JSON of that type is parsed. Null is always accepted, and so is any value for a string,
/// because templates render it. Fails if a value cannot be converted without loss.
pub fn coerce_input(name: &str, schema: &Value, value: &mut Value) -> Result<()> {
    Ok(coerce_to_schema(schema, value).map_err(|violation| violation.in_member(name))?)
}

fn coerce_to_schema(schema: &Value, value: &mut Value) -> CheckResult {
    if value.is_null() || !schema.is_object() {
        return Ok(());
    }
    let types = SchemaType::list_alternatives(schema);
    let mut first_violation = None;
    for candidate in &types {
        if candidate.accepts_value(value) {
            match coerce_children(*candidate, value) {
                Ok(()) => return Ok(()),
                Err(violation) => first_violation = first_violation.or(Some(violation)),
            }
        }
    }
    if types.iter().any(|candidate| candidate.name == Some("string")) {
        return Ok(());
    }
    if let Some(violation) = first_violation {
        return Err(violation);
    }
    let converted = match &*value {
        Value::String(text) => document::parse_user_json("", text.as_bytes())
            .ok()
            .filter(|parsed| accepts_type_of(schema, parsed)),
        scalar => types.iter().find_map(|candidate| convert_lossless(scalar, *candidate)),
    };
    *value = converted.ok_or_else(|| Violation::from_wrong_type(schema, value))?;
    coerce_to_schema(schema, value)
}

fn coerce_children(target: SchemaType<'_>, value: &mut Value) -> CheckResult {
    match value {
        Value::Array(items) => {
            let item_schema = target.get_item_schema();
            items.iter_mut().enumerate().try_for_each(|(index, item)| {
                coerce_to_schema(item_schema, item).map_err(|violation| violation.in_item(index))
            })
        }
        Value::Object(members) => members.iter_mut().try_for_each(|(key, member)| {
            coerce_to_schema(target.get_member_schema(key), member)
                .map_err(|violation| violation.in_member(key))
        }),
        _ => Ok(()),
    }
}

/// Replaces each number and boolean in `value` with its source text in `node`, where `schema`
/// declares a string instead. `value` was converted from `node`. JSON documents are unaffected.
pub fn restore_yaml_strings(
    schema: &Value,
    node: DocumentNode<'_>,
    value: &mut Value,
    budget: &mut StepBudget,
) {
    if !schema.is_object() || matches!(node.get_type(), ValueType::Null | ValueType::String) {
        return;
    }
    let types = SchemaType::list_alternatives_within(schema, budget);
    let Some(target) = types.iter().find(|candidate| candidate.accepts_value(value)) else {
        let accepts_string = types.iter().any(|candidate| candidate.name == Some("string"));
        if let Some(text) = node.as_text().filter(|_| accepts_string) {
            *value = text.into();
        }
        return;
    };
    for (child, item) in node.items().zip(value.as_array_mut().into_iter().flatten()) {
        restore_yaml_strings(target.get_item_schema(), child, item, budget);
    }
    for (key, child) in node.members() {
        if let Some(member) = value.get_mut(key) {
            restore_yaml_strings(target.get_member_schema(key), child, member, budget);
        }
    }
}

/// Applies [`restore_yaml_strings`] to the `default`, `const` and `enum` values of `schema` and of
/// its subschemas. `schema` was converted from `node`.
pub fn restore_yaml_strings_in_schema(
    node: DocumentNode<'_>,
    schema: &mut Value,
    budget: &mut StepBudget,
) {
    for (keyword, child) in node.members() {
        let Some(mut value) = schema.get_mut(keyword).map(Value::take) else { continue };
        match keyword {
            "default" | "const" => restore_yaml_strings(schema, child, &mut value, budget),
            "items" | "additionalProperties" => {
                restore_yaml_strings_in_schema(child, &mut value, budget);
            }
            "enum" | "anyOf" => {
                for (child, item) in child.items().zip(value.as_array_mut().into_iter().flatten()) {
                    match keyword {
                        "enum" => restore_yaml_strings(schema, child, item, budget),
                        _ => restore_yaml_strings_in_schema(child, item, budget),
                    }
                }
            }
            "properties" => {
                for (key, child) in child.members() {
                    if let Some(subschema) = value.get_mut(key) {
                        restore_yaml_strings_in_schema(child, subschema, budget);
                    }
                }
            }
            _ => {}
        }
        schema[keyword] = value;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn model_output_converts_only_without_loss() {
        let bird = json!({"type": "object", "required": ["eggs"], "properties": {
            "eggs": {"anyOf": [{"type": "null"}, {"type": "integer", "enum": [1, 6]}]},
            "name": {"type": "string", "minLength": 9},
            "flies": {"type": "boolean"},
        }});
        let schema = json!({"type": "array", "items": bird});
        let conform = |value| conform_value(&schema, value).map_err(|error| error.to_string());
        assert_eq!(
            conform(
                json!([{"eggs": 6.0, "name": "wren", "more": 1.5}, {"eggs": true, "flies": 0}])
            ),
            Ok(json!([{"eggs": 6, "name": "wren", "more": 1.5}, {"eggs": 1, "flies": false}]))
        );
        assert_eq!(conform(json!([{}])).unwrap_err(), r#""[0].eggs" is required"#);
        for invalid in [
            json!({"eggs": "6"}),
            json!({"eggs": 5}),
            json!({"eggs": 6.9}),
            json!({"eggs": 1, "name": 1}),
            json!({"eggs": 1, "flies": 0.2}),
            json!({"eggs": 1, "flies": 2}),
        ] {
            assert!(conform(json!([invalid])).is_err());
        }
    }
}
