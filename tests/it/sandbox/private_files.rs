//! Files in /etc that other users cannot read. A fixture is mounted over /etc in a new namespace.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};

use super::{assert_allowed, create_probe};
use crate::support::sandbox::{for_each_backend, has_backend};
use crate::support::*;

const READ_PROBE: &str = "report(**{name: succeeds(open, '/etc/' + name) for name in query})";

fn write_etc_fixture(env: &TestEnvironment) {
    for (name, mode) in [
        ("public", 0o644),
        ("owner", 0o600),
        ("group", 0o640),
        ("app/public", 0o644),
        ("app/key", 0o400),
        ("closed/inner", 0o644),
        ("closed", 0o750),
    ] {
        let path = env.path(format!("../etc/{name}"));
        if !path.exists() {
            env.write_file(&path, "");
        }
        fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    }
    symlink("owner", env.path("../etc/symlink")).unwrap();
}

/// Returns a heddle command that runs as root in `directory`, with the fixture as /etc.
fn create_root_command(env: &TestEnvironment, directory: &str) -> TestCommand {
    let script = format!("mount --bind ../etc /etc && cd {directory} && exec \"$@\"");
    let command = env.program_command("unshare").args("-rm sh -c").arg(script).arg("sh");
    let names = ["public", "owner", "group", "symlink", "app/public", "app/key", "closed/inner"];
    command.arg(HEDDLE).arg("run").arg(env.path("flow.json")).input(json!({"query": names}))
}

#[test]
fn root_tools_read_only_world_readable_files_unless_granted() {
    if !has_backend("native") {
        return;
    }
    for_each_backend(|env, safe| {
        write_etc_fixture(env);
        _ = create_probe(env, json!(0), READ_PROBE);
        let run = |directory| {
            create_root_command(env, directory).args(safe).arg("--tools-dir").arg(env.path("tools"))
        };
        assert_allowed(run("."), "public app/public");
        assert_allowed(run("/etc/app"), "public app/public");
        let granted = run(".").args("--allow-read /etc/app --allow-read /etc/closed/inner");
        assert_allowed(granted, "public app/public app/key closed/inner");
    });
}

#[test]
fn tools_inside_a_private_directory_run_without_exposing_it() {
    if !has_backend("native") {
        return;
    }
    for_each_backend(|env, safe| {
        write_etc_fixture(env);
        _ = create_probe(env, json!(0), READ_PROBE);
        fs::rename(env.path("tools"), env.path("../etc/closed/tools")).unwrap();
        let run = create_root_command(env, ".").args(safe).args("--tools-dir /etc/closed/tools");
        assert_allowed(run, "public app/public");
    });
}

#[test]
fn home_directory_under_opt_is_private() {
    // The fixture would hide a binary that was built under /opt.
    if !has_backend("native") || HEDDLE.starts_with("/opt/") {
        return;
    }
    for_each_backend(|env, safe| {
        let names = ["public", "home/key", "home/data/granted"];
        names.iter().for_each(|name| _ = env.write_file(format!("../opt/{name}"), ""));
        _ = create_probe(env, json!(0), &READ_PROBE.replace("/etc/", "/opt/"));
        fs::rename(env.path("tools"), env.path("../opt/home/tools")).unwrap();
        let script = "mount --bind ../opt /opt && HOME=/opt/home exec \"$@\"";
        let run =
            env.program_command("unshare").args("-rm sh -c").arg(script).arg("sh").arg(HEDDLE);
        let run = run.args("run flow.json --tools-dir /opt/home/tools --allow-read /opt/home/data");
        assert_allowed(run.args(safe).input(json!({"query": names})), "public home/data/granted");
    });
}
