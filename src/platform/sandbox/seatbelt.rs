//! The `seatbelt` backend: a deny-by-default profile of the grants, for macOS's `sandbox-exec`.

use std::ffi::OsString;
use std::path::Path;

use super::ReadOnlyPath;
use super::grants::{DEVICES, Grants};
use super::private_files::PrivatePath;

const BASE_PROFILE: &str = r#"(version 1)
(deny default)
(allow process-fork process-exec sysctl-read file-read-metadata pseudo-tty)
(allow signal process-info* (target same-sandbox))
(allow file-read-data (literal "/"))
(allow file-write-data (subpath "/dev/fd") (literal "/dev/stdin" "/dev/stdout" "/dev/stderr"))
(allow file-write* file-ioctl (literal "/dev/ptmx" "/dev/tty")
  (require-all (regex #"^/dev/ttys[0-9]+") (extension "com.apple.sandbox.pty")))
(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo"))
"#;

const NETWORK_PROFILE: &str = r#"(allow system-socket)
(allow network-outbound (remote ip) (literal "/private/var/run/mDNSResponder"))
(allow network-inbound network-bind (local ip))
(allow mach-lookup (global-name "com.apple.trustd.agent" "com.apple.SystemConfiguration.configd"))
"#;

/// Returns the arguments of `sandbox-exec` that precede the command. Paths are passed as
/// parameters, so that none is parsed as profile text. The last matching rule takes precedence.
fn build_arguments(
    grants: &Grants,
    private_paths: &[PrivatePath],
    read_only_paths: &[ReadOnlyPath],
    deny_net: bool,
) -> Vec<OsString> {
    let (mut profile, mut arguments) = (BASE_PROFILE.to_string(), Vec::new());
    profile += if deny_net { "" } else { NETWORK_PROFILE };
    let mut add_rule = |rule: &str, path: &Path| {
        let name = format!("P{}", arguments.len() / 2);
        profile += &format!("({rule} (subpath (param \"{name}\")))\n");
        let mut definition = OsString::from(name + "=");
        definition.push(path);
        arguments.extend(["-D".into(), definition]);
    };
    DEVICES.iter().for_each(|device| add_rule("allow file-write-data", device.as_ref()));
    for (path, grant) in &grants.paths {
        let rule = if grant.writable { "allow file-read* file-write*" } else { "allow file-read*" };
        add_rule(rule, path);
    }
    for private in private_paths {
        add_rule(
            if private.is_directory { "deny file-read*" } else { "deny file-read-data" },
            &private.path,
        );
    }
    read_only_paths.iter().for_each(|entry| add_rule("deny file-write*", &entry.path));
    arguments.extend(["-p".into(), profile.into()]);
    arguments
}

#[cfg(target_os = "macos")]
pub use backend::Seatbelt;

#[cfg(target_os = "macos")]
mod backend {
    use crate::platform::sandbox::{Backend, SandboxInstance};
    use crate::sys::child::{self, ChildHandle, SpawnError, SpawnOptions};

    #[derive(Debug)]
    pub struct Seatbelt {
        pub deny_net: bool,
    }

    impl Backend for Seatbelt {
        fn spawn_child(
            &self,
            instance: &SandboxInstance,
            options: SpawnOptions,
        ) -> Result<ChildHandle, SpawnError> {
            let mut args = super::build_arguments(
                instance.grants(),
                &instance.private_paths,
                instance.read_only_paths(),
                self.deny_net,
            );
            args.extend([options.program.into()].into_iter().chain(options.args));
            child::spawn_child(SpawnOptions {
                program: "/usr/bin/sandbox-exec".into(),
                args,
                ..options
            })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::platform::sandbox::grants::Grant;

    #[test]
    fn paths_are_parameters_and_deny_rules_come_last() {
        let mut grants = Grants::default();
        let grant = Grant { writable: true, is_directory: true };
        grants.add_canonical_path("/odd\") (allow default".into(), grant);
        let private = PrivatePath { path: "/odd/key".into(), is_directory: false };
        let read_only =
            ReadOnlyPath { path: "/odd/.heddle".into(), source: None, inodes: [].into() };
        let arguments = build_arguments(&grants, &[private], &[read_only], true);
        let profile = arguments.last().unwrap().to_str().unwrap();
        assert!(!profile.contains("odd") && !profile.contains("network"), "{profile}");
        let deny_rules = "(deny file-read-data (subpath (param \"P7\")))\n\
            (deny file-write* (subpath (param \"P8\")))\n";
        assert!(profile.ends_with(deny_rules), "{profile}");
        assert!(arguments.contains(&"P8=/odd/.heddle".into()));
    }
}
