//! `heddle validate`: makes the checks of `run`, and runs nothing.

use crate::base::error::Result;
use crate::base::text;
use crate::cli::args::Args;
use crate::cli::{options, terminal};
use crate::definition::spec::mermaid;
use crate::definition::validate::Purpose;
use crate::runtime;

pub fn run(args: &Args) -> Result<u8> {
    let source = options::open_source(args)?;
    let validated = runtime::validate_plan(
        &source.plan,
        Purpose::Validate,
        options::parse_plugin_options(args)?,
        options::has_model_override(args),
        &terminal::print_event,
    )?;
    let mut summary = format!(
        "{}: {} is valid",
        text::escape_controls(args.get_operand()),
        text::format_quoted_list([&validated.name])
    );
    if validated.has_unchecked_tools {
        summary += " (its tools were not checked: pass --tools-dir)";
    }
    if !args.has_flag("--graph") {
        return terminal::print_stdout(&summary).map(|()| 0);
    }
    let chart = mermaid::render_mermaid(validated.require_flow()?);
    terminal::print_notice(&summary);
    terminal::print_stdout(&chart).map(|()| 0)
}
