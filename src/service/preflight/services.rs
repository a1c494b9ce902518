//! Checks that this machine has the processor and shared libraries of each service's program.

use super::CheckResult;
use crate::base::environment;
use crate::base::error::{Error, Result};
use crate::definition::plan::Plan;
use crate::definition::service::{ServiceDefinition, resolve_tools_path};
use crate::definition::tool_catalog::ToolCatalog;
use crate::platform::fs::TreePath;
use crate::platform::loader::LibraryResolver;
use crate::platform::process;

/// Returns one met result for each service that can start, and an unmet one for each problem.
pub fn check_services(plan: &Plan, catalog: &ToolCatalog) -> Vec<CheckResult> {
    let mut results = Vec::new();
    for service in &plan.services {
        let problems = find_problems(service, plan.tools.as_ref(), catalog)
            .unwrap_or_else(|error| vec![error]);
        let outcomes =
            problems.is_empty().then_some(Ok(())).into_iter().chain(problems.into_iter().map(Err));
        results.extend(
            outcomes.map(|outcome| CheckResult::from_outcome("service", &service.name, outcome)),
        );
    }
    results
}

fn find_problems(
    service: &ServiceDefinition,
    tools_directory: Option<&TreePath>,
    catalog: &ToolCatalog,
) -> Result<Vec<Error>> {
    let Some(program) = service.find_bundled_program(tools_directory) else {
        let name = &service.command[0];
        let missing_error = || Error::new(format!("its program {name} is not installed"));
        return process::find_program(name).map(|_| Vec::new()).ok_or_else(missing_error);
    };
    let declared_path = service.env.iter().find(|(name, _)| name == "LD_LIBRARY_PATH");
    let search_path = declared_path
        .map(|(_, value)| value.clone())
        .or(environment::get_variable("LD_LIBRARY_PATH"));
    let directories = search_path.iter().flat_map(|path| path.split(':')).take(64).filter_map(
        |entry| match entry.starts_with('/') {
            true => Some(TreePath::from_disk(entry)),
            false => resolve_tools_path(&format!("{entry}/"), tools_directory?),
        },
    );
    let resolver = LibraryResolver::resolve_program(&program, directories.collect())?;
    if resolver.libraries.is_empty() && resolver.problems.is_empty() {
        super::program::check_program(&program, catalog, None)?;
    }
    Ok(resolver.problems)
}
