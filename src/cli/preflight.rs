//! The interactive part of the requirements check: prompts for variables, and install offers.

use super::args::Args;
use super::terminal::{self, ProgressBar, prompt};
use crate::base::cancel::CancellationToken;
use crate::base::error::{Error, Result};
use crate::base::{environment, redact, text};
use crate::runtime::OpenedBundle;
use crate::service::preflight::{Installer, PreflightReport};

#[derive(Clone, Copy)]
pub struct PreflightOptions {
    pub check_requirements: bool,
    pub prompt_for_variables: bool,
    /// Whether to offer installs and repeated checks.
    pub is_interactive: bool,
}

impl PreflightOptions {
    pub fn from_args(args: &Args) -> Self {
        let is_interactive = prompt::is_interactive();
        Self {
            check_requirements: !args.has_flag("--no-preflight"),
            prompt_for_variables: is_interactive && !args.has_flag("--no-ask-env"),
            is_interactive,
        }
    }
}

/// Returns once `bundle` can run. Fails if a requirement stays unmet.
pub fn run_preflight(bundle: &OpenedBundle, options: PreflightOptions) -> Result<()> {
    let cancel = CancellationToken::default();
    if options.prompt_for_variables {
        prompt_for_variables(&bundle.list_required_variables(), &cancel)?;
    }
    if options.check_requirements {
        wait_for_requirements(bundle, options.is_interactive, &cancel)?;
    }
    Ok(())
}

/// Prompts once for each of `names` that is unset, and sets it for this process.
fn prompt_for_variables(names: &[String], cancel: &CancellationToken) -> Result<()> {
    for (index, name) in names.iter().enumerate() {
        let is_set = environment::get_raw_variable(name).is_some_and(|value| !value.is_empty());
        if is_set || names[..index].contains(name) {
            continue;
        }
        let display_name = text::escape_controls(name);
        let question = format!("{display_name} is not set. Its value for this run (hidden): ");
        match prompt::prompt_hidden_line(&question, cancel)? {
            Some(value) if value.trim().is_empty() => {}
            Some(value) => {
                redact::register_secret(&value);
                environment::set_variable(name, &value)?;
            }
            None => break,
        }
    }
    Ok(())
}

fn wait_for_requirements(
    bundle: &OpenedBundle,
    is_interactive: bool,
    cancel: &CancellationToken,
) -> Result<()> {
    let preflight = bundle.create_preflight();
    let (mut is_install_declined, mut has_just_installed) = (false, false);
    loop {
        let report = preflight.check_requirements(cancel)?;
        if report.is_ok() {
            return Ok(());
        }
        terminal::print_notice(&report.to_string());
        if !is_interactive {
            return Err(unmet_requirements_error(&report));
        }
        let read_answer = |question: &str| match prompt::prompt_line(question, cancel)? {
            Some(line) => Ok(line.trim().to_lowercase()),
            None => Err(unmet_requirements_error(&report)),
        };
        let installers = report.list_installers();
        let can_offer = !std::mem::take(&mut has_just_installed) && !is_install_declined;
        if can_offer && !installers.is_empty() {
            terminal::print_notice("heddle can do this for you:");
            for installer in &installers {
                terminal::print_notice(&format!("  {installer}"));
            }
            is_install_declined = !matches!(&*read_answer("Go ahead? [y/N] ")?, "y" | "yes");
            if !is_install_declined {
                run_installers(&installers, cancel)?;
                has_just_installed = true;
                continue;
            }
        }
        if read_answer("Press Enter to check again, or q to stop: ")?.starts_with('q') {
            return Err(unmet_requirements_error(&report));
        }
    }
}

/// Runs `installers` until one fails, and prints that error. Fails only on cancellation.
fn run_installers(installers: &[&Installer], cancel: &CancellationToken) -> Result<()> {
    let result = installers.iter().try_for_each(|installer| {
        let progress_bar = ProgressBar::new("Downloading", installer.get_download_size());
        installer.run_install(&|byte_count| progress_bar.add_bytes(byte_count), cancel)
    });
    cancel.check()?;
    if let Err(error) = result {
        terminal::print_error(&error);
    }
    Ok(())
}

fn unmet_requirements_error(report: &PreflightReport) -> Error {
    Error::new(format!("{} has unmet requirements", text::escape_controls(&report.name)))
        .with_hint("install them, or pass --no-preflight to skip this check")
}
