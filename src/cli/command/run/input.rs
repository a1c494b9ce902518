//! The initial state: `--input` or the bundle's recorded input, overridden by each `--set`.

use std::fs::File;
use std::io::Read;

use serde_json::Value;

use crate::base::cancel::{self, CancellableReader};
use crate::base::error::{Context, Error, Result};
use crate::base::json::Object;
use crate::cli::args::Args;
use crate::cli::options;
use crate::definition::input::{check_input_name, convert_input_document};
use crate::definition::plan::Plan;
use crate::definition::spec::Flow;
use crate::format::document;
use crate::format::schema;

/// Returns the input for `flow`. Fails if a file cannot be read or a value is malformed.
pub fn read_input(args: &Args, plan: &Plan, flow: &Flow) -> Result<Object> {
    let given_input =
        options::parse_input_argument(args, &|root| convert_input_document(flow, root))?;
    // The bundle's recorded input is only a default, so it does not excuse a misspelled key.
    let is_supplied = |name: &str| {
        given_input.as_ref().is_some_and(|input| input.contains_key(name))
            || args
                .get_values("--set")
                .any(|set| set.split_once('=').is_some_and(|(key, _)| key == name))
    };
    let mut overrides = Object::new();
    for argument in args.get_values("--set") {
        let (key, value) =
            argument.split_once('=').filter(|(key, _)| !key.is_empty()).ok_or_else(|| {
                Error::new(format!("--set takes KEY=TEXT, KEY=@FILE or KEY=-, not {argument:?}"))
            })?;
        let value = check_input_name(flow, key, &is_supplied)
            .and_then(|()| read_set_value(value))
            .and_then(|text| parse_as_declared_type(flow, key, text));
        overrides.insert(key.into(), value.context(|| format!("--set {key}"))?);
    }
    let mut input = given_input.or_else(|| plan.input.clone()).unwrap_or_default();
    input.extend(overrides);
    Ok(input)
}

/// Fails if two flags would read stdin.
pub fn check_single_stdin_reader(args: &Args) -> Result<()> {
    let find_stdin_flag = |flag: &'static str| (args.get_value(flag) == Some("-")).then_some(flag);
    let sets =
        args.get_values("--set").filter(|set| set.split_once('=').is_some_and(|(_, v)| v == "-"));
    let chat = args.has_flag("--interactive").then_some("--interactive");
    let mut readers = sets.map(|_| "--set").chain(
        [find_stdin_flag("--input"), find_stdin_flag("--input-lines"), chat].into_iter().flatten(),
    );
    match (readers.next(), readers.next()) {
        (Some(first), Some(second)) => {
            Err(Error::new(format!("only one flag can read stdin, not both {first} and {second}")))
        }
        _ => Ok(()),
    }
}

/// Returns the text for the `value` of `--set`: a literal, `@FILE` or `-` for stdin.
fn read_set_value(value: &str) -> Result<String> {
    let (mut file, name) = match value.strip_prefix('@') {
        Some(literal) if literal.starts_with('@') => return Ok(literal.into()),
        Some(path) => {
            (CancellableReader(File::open(path).context(|| format!("cannot read {path}"))?), path)
        }
        None if value == "-" => (cancel::open_stdin()?, "stdin"),
        None => return Ok(value.into()),
    };
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).context(|| format!("cannot read {name}"))?;
    let mut text = String::from_utf8(bytes).map_err(|error| {
        let offset = error.utf8_error().valid_up_to();
        Error::new(format!("the text is not UTF-8 (at byte {offset})"))
            .with_hint("save it as UTF-8")
    })?;
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(text)
}

fn parse_as_declared_type(flow: &Flow, key: &str, text: String) -> Result<Value> {
    let declared = flow.inputs().iter().find(|input| input.title == key);
    if declared.is_none_or(|input| schema::accepts_type_of(&input.schema, &"".into())) {
        return Ok(text.into());
    }
    document::parse_user_json(key, text.as_bytes()).map_err(|error| {
        error.with_hint(format!("{key} is not declared as a string, so it takes JSON"))
    })
}
