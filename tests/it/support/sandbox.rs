//! The sandbox backends that this machine supports, detected without heddle.

use std::sync::LazyLock;

use super::{TestEnvironment, is_program_missing};

/// An interpreter in a system directory, which confined tools can read.
pub const SYSTEM_PYTHON: &str = "/usr/bin/python3";

const BACKENDS: [&str; 3] = ["native", "landlock", "bubblewrap"];

/// Returns whether the test can use `backend`. Under `CI=true`, panics unless the only obstacle is
/// that the kernel lacks or forbids the feature.
pub fn has_backend(backend: &str) -> bool {
    static HAS_NAMESPACES: LazyLock<bool> =
        LazyLock::new(|| run_probe("unshare -rmpf --mount-proc true"));
    static HAS_LANDLOCK: LazyLock<bool> = LazyLock::new(|| {
        let query_abi = "import ctypes; exit(ctypes.CDLL(None).syscall(444, 0, 0, 1) < 1)";
        run_probe(&format!("{SYSTEM_PYTHON} -c '{query_abi}'"))
    });
    static CAN_RUN_BWRAP: LazyLock<bool> =
        LazyLock::new(|| run_probe("bwrap --unshare-all --ro-bind / / --proc /proc true"));

    let backend_program = if backend == "bubblewrap" { "bwrap" } else { "unshare" };
    if !cfg!(target_os = "linux")
        || [SYSTEM_PYTHON, "flock", backend_program].into_iter().any(is_program_missing)
    {
        return false;
    }
    let is_supported = match backend {
        "native" => *HAS_NAMESPACES,
        "landlock" => *HAS_LANDLOCK,
        _ => *CAN_RUN_BWRAP,
    };
    if !is_supported {
        let is_kernel_limit = backend != "bubblewrap" || !*HAS_NAMESPACES;
        assert!(
            is_kernel_limit || !super::environment::is_ci(),
            "bwrap fails although namespaces work"
        );
        eprintln!("skipped: the kernel does not support the {backend} backend");
    }
    is_supported
}

fn run_probe(script: &str) -> bool {
    TestEnvironment::new().program_command("sh").arg("-c").arg(script).run().exit_code == 0
}

/// Runs `test` in a new environment for each supported backend, with the flags that select it.
pub fn for_each_backend(test: impl Fn(&TestEnvironment, &str)) {
    for backend in BACKENDS.into_iter().filter(|backend| has_backend(backend)) {
        eprintln!("backend: {backend}");
        test(&TestEnvironment::new(), &format!("--safe --sandbox {backend}"));
    }
}
