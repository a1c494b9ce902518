//! `heddle doctor`: whether this machine meets a bundle's requirements.

use super::inspect;
use crate::base::cancel::CancellationToken;
use crate::base::error::{Error, Result};
use crate::base::text;
use crate::cli::args::Args;
use crate::cli::options;
use crate::cli::terminal;
use crate::definition::plugin_manifest::PluginManifests;
use crate::definition::spec::Endpoint;
use crate::definition::tool_catalog::ToolCatalog;
use crate::definition::validate;
use crate::platform::http::Url;
use crate::platform::sandbox::Sandbox;
use crate::service::model::ModelClient;
use crate::service::preflight::{self, CheckResult, Preflight};

pub fn run(args: &Args) -> Result<u8> {
    let mut opened = options::open_source(args)?;
    let plan = &mut opened.plan;
    if let Some(requirements) = options::parse_requires_argument(args)? {
        if !plan.requires.is_empty() {
            let name = text::escape_controls(&plan.name);
            return Err(Error::new(format!("{name} declares its own requirements"))
                .with_hint("omit --requires, which is for a flow or bundle that has none"));
        }
        plan.requires = requirements;
    }
    let manifests = PluginManifests::load(&plan.plugins)?;
    let dependencies = validate::find_dependencies(plan, &manifests)?;
    // `validate` reports the errors in the tools.
    let (catalog, _) = ToolCatalog::collect_tools(plan.tools.as_ref(), &manifests);
    let sandbox = options::parse_sandbox_options(args)?
        .map(|options| Sandbox::new(options.policy, None))
        .transpose()?;
    let mut preflight = Preflight::new(plan, &manifests, &catalog, &dependencies);
    preflight.sandbox = sandbox.as_ref().map(|(sandbox, _)| &**sandbox);
    preflight.checks_extensions = true;
    if options::has_model_override(args) {
        preflight.waive_model_keys(&dependencies);
    }
    let cancel = CancellationToken::default();
    let mut report = preflight.check_requirements(&cancel)?;
    report.results.extend(preflight::check_services(plan, &catalog));
    if args.has_flag("--probe") {
        let client = ModelClient::new(options::parse_model_options(args)?);
        // Probing a service would start the bundle's code.
        let mut models = dependencies.models.clone();
        models.retain(|model| options::has_model_override(args) || !matches!(&model.endpoint, Endpoint::Url(url) if Url::find_service_name(url).is_some()));
        for (model, result) in client.probe_models(&models, &cancel) {
            report.results.push(CheckResult::from_outcome("model", &model, result));
        }
        cancel.check()?;
    }
    let text = if args.has_flag("--json") {
        inspect::escape_json_controls(&format!("{:#}", report.to_json()))
    } else if report.results.is_empty() && !plan.is_bundled {
        format!("{report}\nA flow file declares no requirements; try a list with --requires.")
    } else {
        report.to_string()
    };
    terminal::print_stdout(&text)?;
    Ok(u8::from(!report.is_ok()))
}
