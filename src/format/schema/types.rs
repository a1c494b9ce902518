//! The types that a schema accepts, and the compatibility of two schemas.

use serde_json::Value;

use super::budget::{SCHEMA_VISIT_STEPS, StepBudget};
use crate::base::text;
use crate::format::number;

/// JSON Schema has seven type names. Further distinct names in one `type` list are ignored.
const MAX_TYPE_NAMES: usize = 8;
/// The length at which a type description is truncated.
const MAX_DESCRIPTION_BYTES: usize = 200;

/// The empty schema, which accepts every value.
static UNTYPED: Value = Value::Null;

/// One of the alternative types that a schema accepts.
#[derive(Clone, Copy)]
pub struct SchemaType<'a> {
    /// `None` accepts every value.
    pub name: Option<&'a str>,
    /// The schema that contains this type's `items`, `properties` and other keywords.
    pub schema: &'a Value,
}

impl<'a> SchemaType<'a> {
    pub const ANY: Self = Self { name: None, schema: &UNTYPED };

    /// Returns the entries of the schema's `type`, or else of its `anyOf`. There is at least one.
    pub fn list_alternatives(schema: &'a Value) -> Vec<Self> {
        Self::list_alternatives_within(schema, &mut StepBudget::new_unlimited())
    }

    /// Like [`Self::list_alternatives`]. The result is incomplete if `budget` is exhausted.
    pub fn list_alternatives_within(schema: &'a Value, budget: &mut StepBudget) -> Vec<Self> {
        let mut types = Vec::new();
        Self::collect_alternatives(schema, &mut types, budget);
        types
    }

    fn collect_alternatives(schema: &'a Value, types: &mut Vec<Self>, budget: &mut StepBudget) {
        let initial_count = types.len();
        types.extend(Self::list_declared(schema, budget));
        if types.len() == initial_count {
            for alternative in as_slice(&schema["anyOf"]) {
                if budget.is_exhausted() {
                    break;
                }
                Self::collect_alternatives(alternative, types, budget);
            }
        }
        if types.len() == initial_count {
            types.push(Self { name: None, schema });
        }
    }

    /// Returns the distinct entries of the schema's `type`. Repeated names would make comparisons
    /// of nested schemas exponential.
    pub fn list_declared(schema: &'a Value, budget: &mut StepBudget) -> Vec<Self> {
        let names = match &schema["type"] {
            Value::Array(names) => names,
            name => std::slice::from_ref(name),
        };
        let mut types: Vec<Self> = Vec::new();
        if budget.try_charge(SCHEMA_VISIT_STEPS + MAX_TYPE_NAMES * names.len()) {
            for name in names.iter().filter_map(Value::as_str) {
                let name = Some(text::truncate(name, MAX_DESCRIPTION_BYTES));
                if types.len() < MAX_TYPE_NAMES && types.iter().all(|other| other.name != name) {
                    types.push(Self { name, schema });
                }
            }
        }
        types
    }

    /// Returns whether `value` has this type. `2.0` is an integer.
    pub fn accepts_value(self, value: &Value) -> bool {
        match self.name {
            None => true,
            Some("null") => value.is_null(),
            Some("boolean") => value.is_boolean(),
            Some("integer") => value.as_number().is_some_and(number::is_integer),
            Some("number") => value.is_number(),
            Some("string") => value.is_string(),
            Some("array") => value.is_array(),
            Some("object") => value.is_object(),
            Some(_) => false,
        }
    }

    /// Returns whether this is one of the three types that convert to each other.
    pub fn is_numeric(self) -> bool {
        matches!(self.name, Some("boolean" | "integer" | "number"))
    }

    pub fn get_item_schema(self) -> &'a Value {
        &self.schema["items"]
    }

    pub fn list_properties(self) -> impl Iterator<Item = (&'a String, &'a Value)> {
        self.schema["properties"].as_object().into_iter().flatten()
    }

    pub fn get_property_schema(self, key: &str) -> Option<&'a Value> {
        self.schema["properties"].get(key)
    }

    /// Returns the schema of the members that `properties` does not list.
    pub fn get_additional_schema(self) -> &'a Value {
        &self.schema["additionalProperties"]
    }

    pub fn get_member_schema(self, key: &str) -> &'a Value {
        self.get_property_schema(key).unwrap_or(self.get_additional_schema())
    }
}

/// Returns the items of a list, or an empty slice for another type.
pub fn as_slice(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Returns whether `schema` restricts the type of a value.
pub fn is_typed(schema: &Value) -> bool {
    schema.get("type").or(schema.get("anyOf")).is_some_and(|types| !types.is_null())
}

/// Returns whether `value` has one of the types of `schema`. Its children are not examined.
pub fn accepts_type_of(schema: &Value, value: &Value) -> bool {
    SchemaType::list_alternatives(schema).iter().any(|alternative| alternative.accepts_value(value))
}

/// Returns whether each type of `source` `is_related` to some type of `target`.
/// Returns `false` if `budget` is exhausted.
pub fn is_each_type_related(
    source: &Value,
    target: &Value,
    budget: &mut StepBudget,
    is_related: fn(SchemaType<'_>, SchemaType<'_>, &mut StepBudget) -> bool,
) -> bool {
    let target_types = SchemaType::list_alternatives_within(target, budget);
    SchemaType::list_alternatives_within(source, budget).iter().all(|source_type| {
        target_types.iter().any(|target_type| {
            budget.try_charge(4) && is_related(*source_type, *target_type, budget)
        })
    })
}

/// Returns whether a data edge may connect an output of schema `source` to an input of schema
/// `target`. Returns `false` if `budget` is exhausted.
pub fn is_compatible(source: &Value, target: &Value, budget: &mut StepBudget) -> bool {
    is_each_type_related(source, target, budget, |source, target, budget| {
        match (source.name, target.name) {
            (None, _) | (_, None | Some("string")) => true,
            (Some("array"), Some("array")) => {
                is_compatible(source.get_item_schema(), target.get_item_schema(), budget)
            }
            (Some("object"), Some("object")) => target.list_properties().all(|(key, expected)| {
                budget.try_charge(SCHEMA_VISIT_STEPS + key.len())
                    && source
                        .get_property_schema(key)
                        .is_some_and(|actual| is_compatible(actual, expected, budget))
            }),
            _ => source.name == target.name || source.is_numeric() && target.is_numeric(),
        }
    })
}

/// Returns the type of `schema` for messages: "string", "array of integer", "number or null", "any".
/// The result is truncated after `MAX_DESCRIPTION_BYTES`.
pub fn describe_type(schema: &Value) -> String {
    let mut description = String::new();
    append_description(schema, &mut description, &mut StepBudget::from_divisor(1000));
    description
}

fn append_description(schema: &Value, description: &mut String, budget: &mut StepBudget) {
    let alternatives = SchemaType::list_alternatives_within(schema, budget);
    for (index, alternative) in alternatives.iter().enumerate() {
        if description.len() > MAX_DESCRIPTION_BYTES {
            description.push_str(if description.ends_with("...") { "" } else { "..." });
            return;
        }
        description.push_str(if index > 0 { " or " } else { "" });
        description.push_str(&text::escape_controls(alternative.name.unwrap_or("any")));
        if alternative.name == Some("array") && alternative.get_item_schema().is_object() {
            description.push_str(" of ");
            append_description(alternative.get_item_schema(), description, budget);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn build_schema(name: &str) -> Value {
        json!({"type": name})
    }

    fn can_connect(source: &Value, target: &Value) -> bool {
        is_compatible(source, target, &mut StepBudget::default())
    }

    #[test]
    fn scalars_are_compatible_if_they_convert() {
        assert!(
            can_connect(&build_schema("object"), &build_schema("string"))
                && can_connect(&build_schema("boolean"), &build_schema("number"))
        );
        assert!(
            can_connect(&json!({}), &build_schema("array"))
                && can_connect(&build_schema("null"), &json!({}))
        );
        assert!(
            !can_connect(&build_schema("string"), &build_schema("integer"))
                && !can_connect(&build_schema("null"), &build_schema("number"))
        );
    }

    #[test]
    fn collections_are_compared_by_their_children() {
        let array = |name| json!({"type": "array", "items": build_schema(name)});
        assert!(
            can_connect(&array("integer"), &array("string"))
                && can_connect(&build_schema("array"), &array("null"))
        );
        assert!(!can_connect(&array("string"), &array("integer")));
        let object = |properties| json!({"type": "object", "properties": properties});
        let wide = object(json!({"a": build_schema("integer"), "b": build_schema("string")}));
        assert!(can_connect(&wide, &object(json!({"a": build_schema("number")}))));
        assert!(!can_connect(&wide, &object(json!({"b": build_schema("number")}))));
        assert!(!can_connect(&wide, &object(json!({"c": {}}))));
    }

    #[test]
    fn every_source_alternative_needs_a_compatible_target() {
        let optional = json!({"anyOf": [build_schema("integer"), build_schema("null")]});
        assert!(can_connect(&build_schema("number"), &optional));
        assert!(can_connect(&optional, &json!({"type": ["null", "boolean"]})));
        assert!(!can_connect(&optional, &build_schema("integer")));
        assert_eq!(
            describe_type(&json!({"type": "array", "items": optional})),
            "array of integer or null"
        );
    }
}
