//! The subset of JSON Schema that specs and plugins use.

mod budget;
mod check;
mod coerce;
mod convert;
mod extended;
mod pattern;
mod types;
mod violation;

pub use budget::StepBudget;
pub use check::{validate_schema, validate_value, validate_value_within};
pub use coerce::{
    coerce_input, conform_value, restore_yaml_strings, restore_yaml_strings_in_schema,
};
pub use convert::{convert_value, is_same_type, is_subtype};
pub use extended::{check_schema_is_supported, validate_value_fully};
pub use types::{accepts_type_of, describe_type, is_compatible, is_typed};
