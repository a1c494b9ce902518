//! Service declarations: servers that heddle starts for a plan and that `service://` URLs address.

use std::ops::Range;

use serde_json::{Value, json};

use crate::base::error::{Error, Result};
use crate::base::json::Object;
use crate::base::limit::Limit;
use crate::base::setting::Setting;
use crate::base::text;
use crate::definition::plan::Plan;
use crate::definition::requirements::UnknownKeyPolicy;
use crate::definition::spec::{Endpoint, SpecDependencies, TransportKind};
use crate::format::document::{DocumentNode, ValueType};
use crate::platform::fs::TreePath;
use crate::platform::http::Url;

const FIELDS: [&str; 5] = ["name", "command", "env", "readyPath", "startTimeout"];
const DEFAULT_START_TIMEOUT: Limit<f64> = Limit::Max(120.0);
const MAX_SERVICES: usize = 64;
/// The maximum number of arguments, and of environment variables, of one service.
const MAX_LIST_ITEMS: usize = 1024;
const MAX_REPORTED_ERRORS: usize = 10;
const TOOLS_PREFIX: &str = "tools/";

#[derive(Clone, Debug)]
pub struct ServiceDefinition {
    pub name: String,
    /// The program and its arguments; never empty.
    pub command: Vec<String>,
    pub env: Vec<(String, String)>,
    /// The path that answers 2xx once the service is ready. If `None`, an open port suffices.
    pub ready_path: Option<String>,
    start_timeout: Option<Limit<f64>>,
}

impl ServiceDefinition {
    pub fn get_start_timeout(&self) -> Limit<f64> {
        self.start_timeout.unwrap_or(DEFAULT_START_TIMEOUT)
    }

    /// Returns `service "NAME"`, for messages.
    pub fn format_label(&self) -> String {
        format!("service {:?}", self.name)
    }

    pub fn to_json(&self) -> Value {
        let mut fields = json!({"name": self.name, "command": self.command});
        if !self.env.is_empty() {
            fields["env"] = Object::from_iter(
                self.env.iter().map(|(name, value)| (name.clone(), value.as_str().into())),
            )
            .into();
        }
        if let Some(ready_path) = &self.ready_path {
            fields["readyPath"] = ready_path.as_str().into();
        }
        if let Some(timeout) = self.start_timeout {
            fields["startTimeout"] = timeout.to_json();
        }
        fields
    }

    /// Returns the program if it is a file in `tools_directory`, and not a program of the machine.
    pub fn find_bundled_program(&self, tools_directory: Option<&TreePath>) -> Option<TreePath> {
        resolve_tools_path(&self.command[0], tools_directory?)
    }

    /// Returns the `tools/...` paths in the command and the environment, up to a limit.
    fn list_tools_paths(&self) -> impl Iterator<Item = &str> {
        let values = self.command.iter().chain(self.env.iter().map(|(_, value)| value));
        values
            .flat_map(|value| find_tools_paths(value).map(|span| &value[span]))
            .take(MAX_LIST_ITEMS)
    }

    /// Returns an error for each `tools/...` path that is not a usable entry of `tools_directory`.
    fn find_file_errors(&self, tools_directory: Option<&TreePath>) -> Vec<Error> {
        let mut errors = Vec::new();
        for path in self.list_tools_paths() {
            let file = tools_directory.and_then(|directory| resolve_tools_path(path, directory));
            if errors.len() == MAX_REPORTED_ERRORS || file.is_some_and(|file| file.exists()) {
                continue;
            }
            let hint = match tools_directory {
                Some(directory) => {
                    format!("tools/ refers to {directory}, and cannot contain ..")
                }
                None => format!("set \"tools\" in the project, or pass {}", Setting::ToolsDir),
            };
            let path = text::truncate(path, 200);
            errors.push(
                Error::new(format!("{path:?} is not in the tools directory")).with_hint(hint),
            );
        }
        let program_name = &self.command[0];
        match self.find_bundled_program(tools_directory) {
            Some(program) if program.exists() && !program.is_executable() => errors.push(
                Error::new(format!("its program {program} is not executable"))
                    .with_hint("run chmod +x on it, or put its interpreter first in command"),
            ),
            None if errors.is_empty()
                && program_name.contains('/')
                && !program_name.starts_with('/') =>
            {
                errors.push(
                    Error::new(format!(
                        "its program {program_name:?} is a relative path outside tools/"
                    ))
                    .with_hint(
                        "write tools/FILE, an absolute path, or the name of a program on PATH",
                    ),
                )
            }
            _ => {}
        }
        errors
    }
}

/// Returns the files that the plan's services name, directly or through their directory.
pub fn list_service_files(plan: &Plan) -> Vec<TreePath> {
    let paths = plan.services.iter().flat_map(ServiceDefinition::list_tools_paths);
    let (mut files, mut seen_paths) = (Vec::new(), Vec::new());
    for path in paths {
        if seen_paths.len() < MAX_SERVICES
            && !seen_paths.contains(&path)
            && let Some(entry) =
                plan.tools.as_ref().and_then(|tools| resolve_tools_path(path, tools))
        {
            seen_paths.push(path);
            files.extend(entry.list_children().unwrap_or_else(|_| vec![entry]));
        }
    }
    files.retain(TreePath::is_file);
    files
}

/// Returns the entry of `tools_directory` that `path` names, or `None` if `path` is not of the form
/// `tools/...` or has a `..` component.
pub fn resolve_tools_path(path: &str, tools_directory: &TreePath) -> Option<TreePath> {
    let relative_path = path.trim_prefix("./").strip_prefix(TOOLS_PREFIX)?;
    let is_inside = relative_path.split('/').all(|component| component != "..");
    is_inside.then(|| tools_directory.join(relative_path.trim_matches('/')))
}

/// Returns the spans of the `tools/...` paths in an argument or environment value: all of it, the
/// value of `--option=VALUE`, or the items of a list that colons separate. Text with a space and a
/// later `-` option is a shell command, whose paths resolve through the working directory.
pub fn find_tools_paths(value: &str) -> impl Iterator<Item = Range<usize>> {
    let option_length = value.split_once('=').filter(|(option, _)| option.starts_with('-'));
    let mut start = option_length.map_or(0, |(option, _)| option.len() + 1);
    let is_shell_command = value.contains(" -") || value.contains(" {{");
    value[start..].split(':').filter_map(move |item| {
        let span = start..start + item.len();
        start = span.end + 1;
        (!is_shell_command && item.trim_prefix("./").starts_with(TOOLS_PREFIX)).then_some(span)
    })
}

/// Parses a list of service declarations. The error has the position of the first invalid field.
pub fn parse_services(
    list: DocumentNode<'_>,
    unknown_keys: UnknownKeyPolicy,
) -> Result<Vec<ServiceDefinition>> {
    if list.expect_list("services")?.items().len() > MAX_SERVICES {
        return Err(list.new_error(format!("services has more than {MAX_SERVICES} entries")));
    }
    let mut services: Vec<ServiceDefinition> = Vec::new();
    for (index, item) in list.items().enumerate() {
        let service = parse_service(item, &format!("services[{index}]"), unknown_keys)?;
        if find_service(&services, &service.name).is_some() {
            return Err(item.new_error(format!("{} is declared twice", service.format_label())));
        }
        services.push(service);
    }
    Ok(services)
}

fn parse_service(
    item: DocumentNode<'_>,
    subject: &str,
    unknown_keys: UnknownKeyPolicy,
) -> Result<ServiceDefinition> {
    for (key, value) in item.expect_object(subject)?.members() {
        if unknown_keys == UnknownKeyPolicy::Reject && !FIELDS.contains(&key) {
            let hint = format!("its fields are {}", FIELDS.join(", "));
            return Err(value.new_error(format!("{subject} has no field {key:?}")).with_hint(hint));
        }
    }
    let create_error = |node: DocumentNode<'_>, field: &str, expected: &str| {
        node.mismatch_error(format!("{subject}.{field}"), expected)
    };
    // Numbers and booleans are common in commands, as in `"--ctx-size", 4096`.
    let parse_scalar = |node: DocumentNode<'_>, field: &str| match node.as_text() {
        Some(text) if !text.contains('\0') => Ok(text.to_owned()),
        None if matches!(node.get_type(), ValueType::Number | ValueType::Boolean) => {
            Ok(node.to_value().to_string())
        }
        _ => Err(create_error(node, field, "a string without NUL characters")),
    };

    let name = item.require_field("name", subject)?;
    let is_name_byte = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    let valid_name = name
        .as_text()
        .filter(|name| (1..=63).contains(&name.len()) && name.bytes().all(is_name_byte));
    let name = valid_name.ok_or_else(|| {
        create_error(name, "name", "1 to 63 letters, digits, hyphens, underscores or dots")
    })?;

    let command_list = item.require_field("command", subject)?;
    let has_program =
        command_list.items().next().is_some_and(|program| program.as_text() != Some(""));
    if !has_program || command_list.items().len() > MAX_LIST_ITEMS {
        return Err(create_error(
            command_list,
            "command",
            "a list of a program and up to 1023 arguments",
        ));
    }
    let mut command = Vec::new();
    for argument in command_list.items() {
        command.push(parse_scalar(argument, "command")?);
    }

    let mut env = Vec::new();
    if let Some(variables) = item.get_field("env") {
        for (name, value) in variables.expect_object(format!("{subject}.env"))?.members() {
            if name.is_empty() || name.contains(['=', '\0']) || env.len() == MAX_LIST_ITEMS {
                return Err(create_error(
                    variables,
                    "env",
                    "at most 1024 variables with valid names",
                ));
            }
            env.push((name.into(), parse_scalar(value, "env")?));
        }
    }

    let ready_path = item.get_field("readyPath").map(|path| {
        let valid_path =
            path.as_text().filter(|text| text.starts_with('/') && !text.contains(char::is_control));
        valid_path
            .map(String::from)
            .ok_or_else(|| create_error(path, "readyPath", "a path that starts with /"))
    });
    let start_timeout = item.get_field("startTimeout").map(|timeout| {
        Limit::parse_seconds(
            &format!("{subject}.startTimeout"),
            &parse_scalar(timeout, "startTimeout")?,
        )
        .map_err(|error| error.with_location(timeout.get_location()))
    });
    Ok(ServiceDefinition {
        name: name.into(),
        command,
        env,
        ready_path: ready_path.transpose()?,
        start_timeout: start_timeout.transpose()?,
    })
}

/// Returns the index of the service `name`. Like a host name, it is case-insensitive.
pub fn find_service(services: &[ServiceDefinition], name: &str) -> Option<usize> {
    services.iter().position(|service| service.name.eq_ignore_ascii_case(name))
}

/// Returns the error for a URL that names the service `name`, which is not one of `services`.
pub fn create_undeclared_error(services: &[ServiceDefinition], name: &str) -> Error {
    let names = services.iter().map(|service| service.name.as_str());
    let hint = match services {
        [] => format!("declare it in \"services\" of the project, or with {}", Setting::Services),
        _ => format!("the declared services are {}", text::format_quoted_list(names)),
    };
    Error::new(format!("the service {:?} is not declared", text::truncate(name, 100)))
        .with_hint(hint)
}

/// Fails if a file of one of the plan's services is missing, or if the spec uses an undeclared
/// service. The URLs of models are skipped if `has_model_override` is true.
pub fn check_services(
    plan: &Plan,
    dependencies: &SpecDependencies,
    has_model_override: bool,
) -> Result<()> {
    let mut errors = Vec::new();
    for service in &plan.services {
        let file_errors = service.find_file_errors(plan.tools.as_ref());
        errors.extend(
            file_errors.into_iter().map(|error| error.with_context(service.format_label())),
        );
    }
    let mut check_url = |type_name: &str, name: &str, url: &str| {
        // A name that depends on an input is checked when the request is sent.
        if let Some(service_name) = Url::find_service_name(url)
            && errors.len() < MAX_REPORTED_ERRORS
            && !service_name.contains("{{")
            && find_service(&plan.services, service_name).is_none()
        {
            let error = create_undeclared_error(&plan.services, service_name);
            errors.push(error.with_context(format_args!("{type_name} {name:?}")));
        }
    };
    for model in dependencies.models.iter().filter(|_| !has_model_override) {
        if let Endpoint::Url(url) = &model.endpoint {
            check_url(&model.type_name, &model.name, url);
        }
    }
    for request in &dependencies.requests {
        check_url(&request.type_name, &request.name, &request.url);
    }
    for transport in &dependencies.transports {
        if let TransportKind::Streamable(server) | TransportKind::Sse(server) = &transport.kind {
            check_url(&transport.type_name, &transport.name, &server.url);
        }
    }
    errors.truncate(MAX_REPORTED_ERRORS);
    Error::combine(errors)
}
