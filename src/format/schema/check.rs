//! Validates a value against a schema, within a budget of steps.

use std::cmp::Ordering;

use serde_json::{Number, Value};

use super::budget::{SCHEMA_VISIT_STEPS, StepBudget};
use super::pattern::Pattern;
use super::types::{SchemaType, as_slice};
use super::violation::{CheckResult, MAX_QUOTED_BYTES, Violation};
use crate::base::error::{Error, Result};
use crate::base::json::Object;
use crate::base::text;
use crate::format::number;

/// The maximum number of `enum` values or known keys in a message.
const MAX_LISTED_VALUES: usize = 50;

/// Fails if `schema` contains a `pattern` that [`validate_value`] cannot compile, or if `budget`
/// is exhausted.
pub fn validate_schema(schema: &Value, budget: &mut StepBudget) -> Result<()> {
    if let Some(pattern) = schema["pattern"].as_str() {
        Pattern::new(pattern, budget)?;
    }
    let object_type = SchemaType { name: None, schema };
    let subschemas = object_type.list_properties().map(|(_, subschema)| subschema);
    subschemas
        .chain(schema.get("items"))
        .try_for_each(|subschema| validate_schema(subschema, budget))
}

/// Checks `type`, `enum`, `const`, `minLength`, `maxLength`, `pattern`, `minimum`, `maximum`,
/// `items`, `required`, `properties` and `additionalProperties: false`, and ignores other keywords.
/// Fails with the path of the first invalid value, or if the check exceeds the default budget.
pub fn validate_value(schema: &Value, value: &Value) -> Result<()> {
    validate_value_within(schema, value, &mut StepBudget::default())
}

/// Like [`validate_value`], with a `budget` that several checks share.
pub fn validate_value_within(schema: &Value, value: &Value, budget: &mut StepBudget) -> Result<()> {
    let result = check_value(schema, value, budget);
    if budget.is_exhausted() {
        return Err(Error::new("the schema check exceeds its limit of steps")
            .with_hint("simplify the schema's patterns and enums, or shorten the value"));
    }
    Ok(result?)
}

/// The result is meaningless once `budget` is exhausted.
fn check_value(schema: &Value, value: &Value, budget: &mut StepBudget) -> CheckResult {
    if !schema.is_object() || budget.is_exhausted() {
        return Ok(());
    }
    let types = SchemaType::list_declared(schema, budget);
    if !types.is_empty() && !types.iter().any(|declared| declared.accepts_value(value)) {
        return Err(Violation::from_wrong_type(schema, value));
    }
    check_enum(schema, value, budget)?;
    if let Some(constant) = schema.get("const").filter(|it| !is_json_equal(it, value, budget)) {
        return Err(Violation::from_mismatch(&format!("{} (const)", abbreviate(constant)), value));
    }
    match value {
        Value::String(text) => check_string(schema, text, budget),
        Value::Number(number) => check_bounds(schema, ["minimum", "maximum"], number, "", budget),
        Value::Array(items) => items.iter().enumerate().try_for_each(|(index, item)| {
            check_value(&schema["items"], item, budget)
                .map_err(|violation| violation.in_item(index))
        }),
        Value::Object(members) => check_object(schema, members, budget),
        _ => Ok(()),
    }
}

fn abbreviate(value: &Value) -> String {
    text::truncate(&value.to_string(), MAX_QUOTED_BYTES).into()
}

/// Fails if `schema` has an `enum` that does not contain `value`.
pub fn check_enum(schema: &Value, value: &Value, budget: &mut StepBudget) -> CheckResult {
    let Value::Array(options) = &schema["enum"] else { return Ok(()) };
    if options.iter().any(|option| is_json_equal(option, value, budget)) {
        return Ok(());
    }
    let listed: Vec<_> = options.iter().take(MAX_LISTED_VALUES).map(abbreviate).collect();
    let ellipsis = if options.len() > listed.len() { ",..." } else { "" };
    Err(Violation::from_mismatch(&format!("one of [{}{ellipsis}] (enum)", listed.join(",")), value))
}

/// Compares two values, with numbers compared by value: 2 equals 2.0.
fn is_json_equal(left: &Value, right: &Value, budget: &mut StepBudget) -> bool {
    if !budget.try_charge(4) {
        return false;
    }
    match (left, right) {
        (Value::Number(left), Value::Number(right)) => compare_within(left, right, budget).is_eq(),
        (Value::String(left), Value::String(right)) => {
            budget.try_charge(left.len().min(right.len()) / 32) && left == right
        }
        (Value::Array(left), Value::Array(right)) => {
            left.len() == right.len()
                && left.iter().zip(right).all(|(left, right)| is_json_equal(left, right, budget))
        }
        (Value::Object(left), Value::Object(right)) => {
            left.len() == right.len()
                && left.iter().all(|(key, left)| {
                    budget.try_charge(key.len())
                        && right.get(key).is_some_and(|right| is_json_equal(left, right, budget))
                })
        }
        _ => left == right,
    }
}

fn compare_within(left: &Number, right: &Number, budget: &mut StepBudget) -> Ordering {
    budget.try_charge(20 + 2 * (left.as_str().len() + right.as_str().len()));
    number::compare_numbers(left, right)
}

fn check_bounds(
    schema: &Value,
    [min_keyword, max_keyword]: [&str; 2],
    actual: &Number,
    unit: &str,
    budget: &mut StepBudget,
) -> CheckResult {
    for (keyword, relation, invalid_order) in
        [(min_keyword, "at least", Ordering::Less), (max_keyword, "at most", Ordering::Greater)]
    {
        if let Value::Number(bound) = &schema[keyword]
            && compare_within(actual, bound, budget) == invalid_order
        {
            let expected = format!("{relation} {}{unit} ({keyword})", abbreviate(&schema[keyword]));
            return Err(Violation::from_mismatch(&expected, &actual.clone().into()));
        }
    }
    Ok(())
}

fn check_string(schema: &Value, text: &str, budget: &mut StepBudget) -> CheckResult {
    let length = text.chars().count().into();
    check_bounds(schema, ["minLength", "maxLength"], &length, " characters long", budget)?;
    let Some(source) = schema["pattern"].as_str() else { return Ok(()) };
    match Pattern::new(source, budget) {
        Ok(pattern) if pattern.is_match(text, budget) => Ok(()),
        Ok(_) => {
            let source = text::escape_controls(text::truncate(source, MAX_QUOTED_BYTES));
            Err(Violation::new(format!("must match the pattern {source}")))
        }
        Err(error) => Err(Violation::new(format!("cannot be checked: {}", error.message()))),
    }
}

/// Fails if `members` lacks a key that `schema` lists as `required`.
pub fn check_required(schema: &Value, members: &Object) -> CheckResult {
    let mut required_keys = as_slice(&schema["required"]).iter().filter_map(Value::as_str);
    let missing_key = required_keys.find(|key| !members.contains_key(*key));
    missing_key.map_or(Ok(()), |key| Err(Violation::new("is required".into()).in_member(key)))
}

fn check_object(schema: &Value, members: &Object, budget: &mut StepBudget) -> CheckResult {
    let required_keys = as_slice(&schema["required"]).iter();
    budget.try_charge(required_keys.map(|key| 10 + key.as_str().map_or(0, str::len)).sum());
    if !budget.try_charge(SCHEMA_VISIT_STEPS * members.len()) {
        return Ok(());
    }
    check_required(schema, members)?;
    let object_type = SchemaType { name: None, schema };
    members.iter().try_for_each(|(key, member)| {
        let result = match object_type.get_property_schema(key) {
            Some(subschema) => check_value(subschema, member, budget),
            None if *object_type.get_additional_schema() == false => {
                let keys = object_type.list_properties().take(MAX_LISTED_VALUES);
                let keys = keys.map(|(key, _)| text::truncate(key, MAX_QUOTED_BYTES));
                Err(Violation::new(format!(
                    "is not allowed (additionalProperties); known keys: {}",
                    text::format_quoted_list(keys)
                )))
            }
            None => Ok(()),
        };
        result.map_err(|violation| violation.in_member(key))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn an_error_gives_the_path_and_the_keyword() {
        let schema = json!({"required": ["mode"], "additionalProperties": false, "properties": {
            "mode": {"enum": ["fast", 2]},
            "one": {"const": null},
            "limit": {"type": ["integer", "null"], "minimum": 1, "maximum": 9},
            "hosts": {"items": {"pattern": "^[a-zé]+$", "maxLength": 3}, "minItems": 9},
        }});
        validate_value(&schema, &json!({"mode": 2.0, "limit": 2.0, "hosts": ["ééé", 7]})).unwrap();
        for (value, message) in [
            (json!({}), r#""mode" is required"#),
            (json!({"mode": "x"}), r#""mode" must be one of ["fast",2] (enum), not "x""#),
            (json!({"mode": 2, "one": []}), r#""one" must be null (const), not a list"#),
            (json!({"mode": 2, "limit": 1.5}), "must be of type integer or null, not 1.5"),
            (json!({"mode": 2, "limit": 0}), r#""limit" must be at least 1 (minimum), not 0"#),
            (json!({"mode": 2, "hosts": ["a", "B"]}), r#""hosts[1]" must match the pattern"#),
            (json!({"mode": 2, "hosts": ["abcd"]}), "at most 3 characters long (maxLength)"),
            (json!({"mode": 2, "surplus": 1}), r#""surplus" is not allowed"#),
        ] {
            let error = validate_value(&schema, &value).unwrap_err();
            assert!(error.message().contains(message), "{error}");
        }
    }

    #[test]
    fn patterns_are_validated_only_where_they_apply() {
        let validate = |schema| validate_schema(&schema, &mut StepBudget::default());
        assert!(validate(json!({"properties": {"a": {"items": {"pattern": "(?=a)"}}}})).is_err());
        validate(json!({"properties": {"pattern": {}}, "default": {"pattern": "("}})).unwrap();
    }

    #[test]
    fn an_exhausted_budget_fails_a_valid_value() {
        let (schema, value) = (json!({"pattern": "(a?){1000}$"}), json!("a".repeat(1000)));
        validate_value(&schema, &value).unwrap();
        let error = validate_value_within(&schema, &value, &mut StepBudget::from_divisor(1000));
        assert!(error.unwrap_err().message().contains("limit of steps"));
    }
}
