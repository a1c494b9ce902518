//! The keywords beyond those of [`validate_value_within`], for model outputs and test assertions.

use std::cmp::Ordering::{self, Equal, Greater, Less};

use serde_json::{Number, Value};

use super::budget::StepBudget;
use super::check::{validate_schema, validate_value_within};
use super::types::as_slice;
use crate::base::error::{Context, Error, Result};
use crate::base::text;
use crate::format::number;

const SUPPORTED_KEYWORDS: &str = "type enum const minLength maxLength pattern minimum maximum \
    exclusiveMinimum exclusiveMaximum items minItems maxItems required properties \
    additionalProperties minProperties maxProperties allOf anyOf oneOf not \
    title description default examples $schema $comment";

/// Fails if `schema` has a keyword or a pattern that [`validate_value_fully`] cannot check.
pub fn check_schema_is_supported(schema: &Value) -> Result<()> {
    let Value::Object(keywords) = schema else {
        return Err(Error::new(format!("a schema must be an object, not {schema}")));
    };
    validate_schema(schema, &mut StepBudget::default())?;
    for (keyword, operand) in keywords {
        match (keyword.as_str(), operand) {
            ("properties", Value::Object(schemas)) => {
                schemas.values().try_for_each(check_schema_is_supported)?;
            }
            ("allOf" | "anyOf" | "oneOf", Value::Array(schemas)) => {
                schemas.iter().try_for_each(check_schema_is_supported)?;
            }
            ("additionalProperties", Value::Bool(_)) => {}
            ("items" | "not" | "additionalProperties", _) => check_schema_is_supported(operand)?,
            _ if SUPPORTED_KEYWORDS.split(' ').any(|supported| supported == keyword) => {}
            _ => {
                let keyword = text::format_quoted_list([keyword]);
                return Err(Error::new(format!("the keyword {keyword} is not supported")));
            }
        }
    }
    Ok(())
}

/// Fails if `value` violates a keyword of `SUPPORTED_KEYWORDS` in `schema`. Ignores other keywords.
pub fn validate_value_fully(schema: &Value, value: &Value) -> Result<()> {
    validate_subschema(schema, value, &mut StepBudget::default())
}

fn validate_subschema(schema: &Value, value: &Value, budget: &mut StepBudget) -> Result<()> {
    validate_value_within(schema, value, budget)?;
    check_extended_keywords(schema, value, budget)
}

fn check_extended_keywords(schema: &Value, value: &Value, budget: &mut StepBudget) -> Result<()> {
    if !schema.is_object() {
        return Ok(());
    }
    let check_bound =
        |keyword: &str, actual: &Number, allowed_orders: &[Ordering]| match &schema[keyword] {
            Value::Number(bound)
                if !allowed_orders.contains(&number::compare_numbers(actual, bound)) =>
            {
                Err(Error::new(format!("{keyword} is {bound}, but found {actual}")))
            }
            _ => Ok(()),
        };
    match value {
        Value::Number(actual) => {
            check_bound("exclusiveMinimum", actual, &[Greater])?;
            check_bound("exclusiveMaximum", actual, &[Less])?;
        }
        Value::Array(items) => {
            check_bound("minItems", &items.len().into(), &[Greater, Equal])?;
            check_bound("maxItems", &items.len().into(), &[Less, Equal])?;
            for (index, item) in items.iter().enumerate() {
                check_extended_keywords(&schema["items"], item, budget)
                    .context(|| format!("[{index}]"))?;
            }
        }
        Value::Object(members) => {
            check_bound("minProperties", &members.len().into(), &[Greater, Equal])?;
            check_bound("maxProperties", &members.len().into(), &[Less, Equal])?;
            for (key, member) in members {
                let subschema =
                    schema["properties"].get(key).unwrap_or(&schema["additionalProperties"]);
                check_extended_keywords(subschema, member, budget)
                    .context(|| text::escape_controls(key))?;
            }
        }
        _ => {}
    }
    for subschema in as_slice(&schema["allOf"]) {
        validate_subschema(subschema, value, budget)?;
    }
    for (keyword, allowed_counts) in [("anyOf", 1..=usize::MAX), ("oneOf", 1..=1), ("not", 0..=0)] {
        let subschemas = match schema.get(keyword) {
            Some(Value::Array(subschemas)) => subschemas,
            Some(subschema) => std::slice::from_ref(subschema),
            None => continue,
        };
        let match_count =
            subschemas.iter().filter(|it| validate_subschema(it, value, budget).is_ok()).count();
        if !allowed_counts.contains(&match_count) || budget.is_exhausted() {
            let schemas = text::format_count(match_count, "schema");
            return Err(Error::new(format!("the value matches {schemas} of {keyword}")));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn each_keyword_accepts_and_rejects_at_any_depth() {
        for (schema, valid, invalid) in [
            (json!({"minItems": 1, "maxItems": 1}), json!([1]), json!([])),
            (json!({"exclusiveMinimum": 0, "exclusiveMaximum": 1}), json!(0.5), json!(1)),
            (json!({"maxProperties": 0}), json!({}), json!({"a": 1})),
            (json!({"anyOf": [{"maximum": 1}, {"minimum": 3}]}), json!(3), json!(2)),
            (json!({"oneOf": [{"maximum": 2}, {"minimum": 2}]}), json!(3), json!(2)),
            (json!({"allOf": [{"not": {"const": "a"}}]}), json!("b"), json!("a")),
        ] {
            let schema = json!({"properties": {"rows": {"items": schema}}});
            check_schema_is_supported(&schema).unwrap();
            assert!(validate_value_fully(&schema, &json!({"rows": [valid]})).is_ok(), "{schema}");
            assert!(
                validate_value_fully(&schema, &json!({"rows": [invalid]})).is_err(),
                "{schema}"
            );
        }
        assert!(check_schema_is_supported(&json!({"anyOf": [{"$ref": "#"}]})).is_err());
    }
}
