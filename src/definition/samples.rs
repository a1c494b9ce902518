//! Sample data: the mounts and inputs that a bundle lists in `samples`. A run must not answer from
//! a sample while it ignores data that the user supplied.

use crate::base::error::{Error, Result};
use crate::base::json::Object;
use crate::base::setting::Setting;
use crate::base::text;
use crate::definition::mount::MountOrigin;
use crate::definition::plan::Plan;
use crate::definition::spec::Flow;

/// Fails if the run would use a sample of `plan` although the user supplied an input that `flow`
/// does not declare, or a mount that replaces nothing.
pub fn check_samples_replaced(plan: &Plan, flow: &Flow, input: &Object) -> Result<()> {
    let get_recorded = |key: &str| plan.input.as_ref()?.get(key);
    let is_declared = |key: &str| flow.inputs().iter().any(|declared| declared.title == key);
    let is_new = |key: &str| get_recorded(key).is_none() && !key.starts_with('_');
    for sample in &plan.samples {
        let undeclared_key = input.keys().find(|key| is_new(key) && !is_declared(key));
        let mut unused = undeclared_key.map(|key| format!("the input {key:?}"));
        let hint = if get_recorded(sample).is_some_and(|value| input.get(sample) == Some(value)) {
            let user_mount = plan.mounts.iter().find(|mount| mount.origin == MountOrigin::User);
            unused = unused.or(user_mount.map(|mount| format!("the mount {}", mount.source)));
            format!("pass your data with {} {sample}=@FILE", Setting::Set)
        } else if plan.mounts.iter().any(|mount| mount.is_sample && mount.destination_str() == sample)
            // A declared input that the bundle leaves unset is an alternative to the mount.
            && !input.keys().any(|key| is_new(key) && is_declared(key))
        {
            let inputs = text::format_quoted_list(flow.inputs().iter().map(|input| &input.title));
            format!("pass your data with {} SRC:{sample}; the inputs are {inputs}", Setting::Mount)
        } else {
            continue;
        };
        if let Some(unused) = unused {
            let message =
                format!("{} would ignore {unused} and use its sample {sample:?}", plan.name);
            return Err(Error::new(message).with_hint(hint));
        }
    }
    Ok(())
}
