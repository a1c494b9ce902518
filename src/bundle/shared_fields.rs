//! The fields that `heddle.json` and a project's `bundle.json` share. None of them is a path.

use serde_json::Value;

use crate::base::error::Result;
use crate::base::json::Object;
use crate::base::limit::Limit;
use crate::base::text;
use crate::definition::plan::Plan;
use crate::definition::plugin_manifest::MiddlewareSettings;
use crate::definition::requirements::{self, Requirement, UnknownKeyPolicy};
use crate::definition::service::{self, ServiceDefinition};
use crate::format::document::DocumentNode;

pub const FIELDS: [&str; 12] = [
    "samples",
    "services",
    "pluginConfig",
    "input",
    "maxToolRounds",
    "maxIterations",
    "timeout",
    "toolTimeout",
    "tokenBudget",
    "session",
    "interactive",
    "requires",
];

/// The maximum number of plugins, mounts or requirements.
const MAX_LIST_ITEMS: usize = 4096;

/// Reads the shared fields of `root` into `plan`. Fails on the first invalid one.
pub fn parse_fields(
    root: DocumentNode<'_>,
    unknown_keys: UnknownKeyPolicy,
    plan: &mut Plan,
) -> Result<()> {
    if let Some(settings) = root.get_field("pluginConfig") {
        for (type_name, value) in settings.expect_object("pluginConfig")?.members() {
            let value = parse_object(
                value,
                &format!("pluginConfig {}", text::format_quoted_list([type_name])),
            )?;
            plan.settings.push(MiddlewareSettings {
                type_name: type_name.into(),
                value,
                is_bundled: true,
            });
        }
    }
    if let Some(list) = root.get_field("services") {
        plan.services = service::parse_services(list, unknown_keys)?;
    }
    plan.samples =
        parse_list(root, "samples", |item, field_path| Ok(item.expect_string(field_path)?.into()))?;
    plan.input = root.get_field("input").map(|input| parse_object(input, "input")).transpose()?;
    plan.limits.token_budget = parse_limit(root, "tokenBudget", Limit::parse_count)?;
    plan.limits.max_tool_rounds = parse_limit(root, "maxToolRounds", Limit::parse_count)?;
    plan.limits.max_iterations = parse_limit(root, "maxIterations", Limit::parse_count)?;
    plan.limits.timeout = parse_limit(root, "timeout", Limit::parse_seconds)?;
    plan.limits.tool_timeout = parse_limit(root, "toolTimeout", Limit::parse_seconds)?;
    let parse_boolean =
        |field| root.get_field(field).map_or(Ok(false), |value| value.expect_boolean(field));
    (plan.session, plan.interactive) = (parse_boolean("session")?, parse_boolean("interactive")?);
    if let Some(list) = root.get_field("requires") {
        // The legacy form is an object of lists.
        list.members().try_for_each(|(_, legacy_list)| {
            check_list_length(legacy_list, "requires").map(drop)
        })?;
        let list = check_list_length(list, "requires")?;
        let requires = requirements::parse_requirements(&list.to_value(), unknown_keys);
        plan.requires = requires.map_err(|error| error.with_location(list.get_location()))?;
    }
    Ok(())
}

/// Calls `parse_item` with each item of the optional list `field` and its name, `field[INDEX]`.
pub fn parse_list<'a, T>(
    root: DocumentNode<'a>,
    field: &str,
    mut parse_item: impl FnMut(DocumentNode<'a>, &str) -> Result<T>,
) -> Result<Vec<T>> {
    let Some(list) = root.get_field(field) else { return Ok(Vec::new()) };
    let items = check_list_length(list.expect_list(field)?, field)?.items().enumerate();
    items.map(|(index, item)| parse_item(item, &format!("{field}[{index}]"))).collect()
}

fn check_list_length<'a>(list: DocumentNode<'a>, field: &str) -> Result<DocumentNode<'a>> {
    if list.items().len() > MAX_LIST_ITEMS {
        return Err(list.new_error(format!("{field} has more than {MAX_LIST_ITEMS} entries")));
    }
    Ok(list)
}

fn parse_object(value: DocumentNode<'_>, field_path: &str) -> Result<Object> {
    match value.to_value() {
        Value::Object(object) => Ok(object),
        _ => Err(value.mismatch_error(field_path, "an object")),
    }
}

fn parse_limit<T>(
    root: DocumentNode<'_>,
    field: &str,
    parse: fn(&str, &str) -> Result<Limit<T>>,
) -> Result<Option<Limit<T>>> {
    let Some(value) = root.get_field(field) else { return Ok(None) };
    match (value.as_f64(), value.as_text().map(|word| parse(field, word))) {
        (Some(number), _) => {
            let digits = value.to_value().as_u64().map_or(number.to_string(), |n| n.to_string());
            parse(field, &digits)
                .map(Some)
                .map_err(|error| error.with_location(value.get_location()))
        }
        (None, Some(Ok(Limit::Unlimited))) => Ok(Some(Limit::Unlimited)),
        _ => Err(value.mismatch_error(field, "a number or \"unlimited\"")),
    }
}

/// Inserts the fields that `plan` sets into `fields`. `pluginConfig` is always inserted.
pub fn insert_fields(plan: &Plan, fields: &mut Object) {
    let settings =
        plan.settings.iter().map(|setting| (setting.type_name.clone(), setting.value.clone()));
    let services = plan.services.iter().map(ServiceDefinition::to_json);
    let requires = plan.requires.iter().map(Requirement::to_json);
    let optional_fields = [
        ("version", plan.version.as_deref().map(Value::from)),
        ("summary", plan.summary.as_deref().map(Value::from)),
        ("pluginConfig", Some(settings.collect())),
        ("input", plan.input.clone().map(Value::from)),
        ("tokenBudget", plan.limits.token_budget.map(Limit::to_json)),
        ("maxToolRounds", plan.limits.max_tool_rounds.map(Limit::to_json)),
        ("maxIterations", plan.limits.max_iterations.map(Limit::to_json)),
        ("timeout", plan.limits.timeout.map(Limit::to_json)),
        ("toolTimeout", plan.limits.tool_timeout.map(Limit::to_json)),
        ("session", plan.session.then_some(true.into())),
        ("interactive", plan.interactive.then_some(true.into())),
        ("services", (!plan.services.is_empty()).then(|| services.collect())),
        ("samples", (!plan.samples.is_empty()).then(|| plan.samples.clone().into())),
        ("requires", (!plan.requires.is_empty()).then(|| requires.collect())),
    ];
    fields.extend(
        optional_fields.into_iter().filter_map(|(field, value)| Some((field.into(), value?))),
    );
}
