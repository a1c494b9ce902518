//! The settings that messages refer to, independent of how a front end exposes them.

use std::fmt;
use std::sync::OnceLock;

/// A user-controlled setting. It displays as the front end's name for it, such as a flag, and by
/// default as the variant's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setting {
    AllowEnv,
    AllowOrigin,
    AllowRead,
    AllowWrite,
    Answer,
    Approve,
    Checkpoint,
    Components,
    DenyNet,
    DiscoverTools,
    Exclude,
    From,
    Include,
    Log,
    MaxBodyBytes,
    MaxIterations,
    MaxToolRounds,
    MaxUnpackBytes,
    ModelUrl,
    Mount,
    MountMaxBytes,
    MountMaxEntries,
    Offline,
    PlainHttp,
    Plugin,
    PluginConfig,
    PluginTimeout,
    Protocol,
    Record,
    Reply,
    Resume,
    Retries,
    Safe,
    Sandbox,
    Services,
    Session,
    SessionDir,
    Set,
    Sha256,
    Signers,
    StartServers,
    Timeout,
    TokenBudget,
    ToolTimeout,
    ToolsDir,
    Update,
    Workspace,
}

/// Converts the name of a [`Setting`] variant to the name that users see.
pub type SettingFormatter = fn(&str) -> String;

static FORMATTER: OnceLock<SettingFormatter> = OnceLock::new();

/// Makes settings display through `formatter`. Only the first call has an effect.
pub fn set_formatter(formatter: SettingFormatter) {
    FORMATTER.get_or_init(|| formatter);
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let variant_name = format!("{self:?}");
        match FORMATTER.get() {
            Some(formatter) => f.write_str(&formatter(&variant_name)),
            None => f.write_str(&variant_name),
        }
    }
}
