//! The file format of a test case.

use serde_json::Value;

use super::expectation::{Expectation, Matcher, RunStatus};
use crate::base::error::{Error, Result};
use crate::base::json::{self, Object};
use crate::base::setting::Setting;
use crate::base::text;
use crate::definition::input;
use crate::definition::spec::Flow;
use crate::format::archive::ArchivePath;
use crate::format::document::{self, Document, DocumentNode, Format};
use crate::format::schema;
use crate::platform::fs::TreePath;

const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];
const CASE_KEYS: [&str; 6] = ["description", "input", "replay", "approve", "replies", "expect"];
const EXPECT_KEYS: [&str; 6] =
    ["status", "output", "error", "tool_calls", "never_calls", "max_tokens"];
const MATCHER_KEYS: [&str; 4] = ["equals", "contains", "matches", "schema"];

pub struct TestCase {
    /// The stem of the file name.
    pub name: String,
    /// An invalid file fails only its own case.
    pub definition: Result<CaseDefinition>,
}

pub struct CaseDefinition {
    /// `None` selects the bundle's recorded input.
    pub(super) input: Option<Object>,
    /// The recording, which is in the tests directory but may not exist yet.
    pub replay: Option<TreePath>,
    pub(super) approved_tools: Vec<String>,
    pub(super) replies: Vec<String>,
    pub(super) expectation: Expectation,
}

/// Returns a case for each YAML or JSON file at the top of `directory`, in order of file name.
/// Fails if `directory` cannot be listed or two files have the same stem.
pub fn load_cases(directory: &TreePath, flow: &Flow) -> Result<Vec<TestCase>> {
    let (mut cases, mut paths_by_name) = (Vec::new(), Object::new());
    for path in directory.list_children()? {
        let file_name = path.file_name();
        let Some((name, extension)) = file_name.rsplit_once('.') else { continue };
        let is_document = EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known));
        if !is_document || file_name.starts_with('.') || path.is_directory() {
            continue;
        }
        if let Some(Value::String(other)) =
            paths_by_name.insert(name.into(), path.to_string().into())
        {
            let message = format!("{other} and {path} both define the test case {name:?}");
            return Err(Error::new(message).with_hint("rename one of the files"));
        }
        cases.push(TestCase { name: name.into(), definition: read_case(&path, directory, flow) });
    }
    Ok(cases)
}

/// Returns an error for each case in `directory` that is invalid or lacks its recording.
pub fn find_case_problems(directory: &TreePath, flow: &Flow) -> Vec<Error> {
    let find_problem = |case: TestCase| match case.definition {
        Ok(definition) => check_recording_exists(&definition.replay?).err(),
        Err(error) => Some(error),
    };
    let cases = load_cases(directory, flow);
    cases.map_or_else(|error| vec![error], |it| it.into_iter().filter_map(find_problem).collect())
}

pub(super) fn check_recording_exists(path: &TreePath) -> Result<()> {
    if path.exists() {
        return Ok(());
    }
    Err(Error::new(format!("the recording {path} does not exist"))
        .with_hint(format!("create it with `heddle test {}`", Setting::Update)))
}

fn read_case(path: &TreePath, directory: &TreePath, flow: &Flow) -> Result<CaseDefinition> {
    let (bytes, format) =
        (path.read(document::MAX_BYTES as u64)?, Format::from_file_name(&path.file_name()));
    let document = Document::from_bytes(&path.to_string(), &bytes, format)?;
    let root = check_keys(document.root(), "the test case", &CASE_KEYS)?;
    let parse_input = |node: DocumentNode<'_>| {
        Ok::<_, Error>(json::into_object(input::convert_input_node(
            flow,
            node.expect_object("input")?,
        )))
    };
    let parse_replay_path = |node: DocumentNode<'_>| {
        let name = node.expect_string("replay")?.trim_prefix("./");
        let path = directory.join(name);
        if ArchivePath::new(name).is_err() || path.exists() && !path.is_inside(directory) {
            return Err(node.mismatch_error("replay", "the path of a file in the tests directory"));
        }
        Ok(path)
    };
    Ok(CaseDefinition {
        input: get_member(root, "input").map(parse_input).transpose()?,
        replay: get_member(root, "replay").map(parse_replay_path).transpose()?,
        approved_tools: parse_strings(root, "approve")?.unwrap_or_default(),
        replies: parse_strings(root, "replies")?.unwrap_or_default(),
        expectation: get_member(root, "expect")
            .map_or(Ok(Expectation::default()), parse_expectation)?,
    })
}

fn parse_expectation(node: DocumentNode<'_>) -> Result<Expectation> {
    check_keys(node, "expect", &EXPECT_KEYS)?;
    let mut expectation = Expectation {
        tool_calls: parse_strings(node, "tool_calls")?,
        never_calls: parse_strings(node, "never_calls")?.unwrap_or_default(),
        ..Expectation::default()
    };
    if let Some(status) = get_member(node, "status") {
        let found = RunStatus::ALL.into_iter().find(|it| Some(it.as_str()) == status.as_text());
        expectation.status = found
            .ok_or_else(|| status.mismatch_error("status", "completed, failed or suspended"))?;
    }
    if let Some(limit) = get_member(node, "max_tokens") {
        let error = || limit.mismatch_error("max_tokens", "a non-negative integer");
        let number = limit.as_f64().filter(|number| *number >= 0.0 && number.fract() == 0.0);
        expectation.max_tokens = Some(number.ok_or_else(error)? as u64);
    }
    if let Some(error) = get_member(node, "error") {
        expectation.error = Some(parse_matchers(error, "error")?);
    }
    if let Some(output) = get_member(node, "output") {
        for (key, matchers) in output.expect_object("output")?.members() {
            let subject = format!("output.{}", text::escape_controls(key));
            expectation.output.push((key.into(), parse_matchers(matchers, &subject)?));
        }
    }
    Ok(expectation)
}

/// Parses an object of matchers. A value of any other type is short for `equals`.
fn parse_matchers(node: DocumentNode<'_>, subject: &str) -> Result<Vec<Matcher>> {
    if !node.is_object() {
        return Ok(vec![Matcher::Equals(node.to_value())]);
    }
    let mut matchers = Vec::new();
    for (key, operand) in check_keys(node, subject, &MATCHER_KEYS)?.members() {
        let validate_schema = |schema: Value| {
            let result = schema::check_schema_is_supported(&schema);
            let add_location = |error: Error| error.with_location(operand.get_location());
            result.map(|()| schema).map_err(|error| add_location(error.with_context(key)))
        };
        matchers.push(match key {
            "equals" => Matcher::Equals(operand.to_value()),
            "contains" => {
                Matcher::Contains(operand.to_value(), operand.as_text().map(String::from))
            }
            "matches" => {
                let pattern = json::single_entry("pattern", operand.expect_string(key)?.into());
                Matcher::Matches(validate_schema(pattern.into())?)
            }
            _ => Matcher::Schema(validate_schema(operand.expect_object(key)?.to_value())?),
        });
    }
    Ok(matchers)
}

fn get_member<'a>(object: DocumentNode<'a>, key: &str) -> Option<DocumentNode<'a>> {
    object.get(key).filter(|member| !member.is_null())
}

fn parse_strings(object: DocumentNode<'_>, key: &str) -> Result<Option<Vec<String>>> {
    let Some(list) = get_member(object, key) else { return Ok(None) };
    let mut strings = Vec::new();
    for item in list.expect_list(key)?.items() {
        strings.push(item.expect_string(format_args!("an item of {key}"))?.into());
    }
    Ok(Some(strings))
}

/// Returns `node`. Fails unless it is an object with only `allowed_keys`, because a misspelled
/// assertion would otherwise always pass.
fn check_keys<'a>(
    node: DocumentNode<'a>,
    subject: &str,
    allowed_keys: &[&str],
) -> Result<DocumentNode<'a>> {
    for ((key, _), key_node) in node.expect_object(subject)?.members().zip(node.keys()) {
        if !allowed_keys.contains(&key) {
            let hint = match text::find_closest_match(key, allowed_keys.iter().copied()) {
                Some(suggestion) => format!("did you mean {suggestion:?}?"),
                None => format!("the keys are {}", text::format_quoted_list(allowed_keys)),
            };
            let message =
                format!("{subject} has the unknown key {}", text::format_quoted_list([key]));
            return Err(key_node.new_error(message).with_hint(hint));
        }
    }
    Ok(node)
}
