//! Cleanup after a panic, which runs no destructor.

use std::io::Read;
use std::process::{Command, Stdio};

use heddle::platform::fs::{AtomicFile, TempDir};
use heddle::platform::process;

use crate::support::*;

/// No input makes heddle panic, so this test runs itself as a child process that panics.
#[test]
fn a_panic_kills_children_and_removes_temporary_files() {
    if std::env::var_os("CRASH").is_some() {
        heddle::sys::crash::install_panic_hook();
        let directory = TempDir::new("test").unwrap();
        std::fs::write(directory.path().join("file"), "").unwrap();
        let _partial_file =
            AtomicFile::new(&directory.path().with_file_name("out"), 0o600).unwrap();
        let mut command = process::Command::new("sh").args(["-c", "sleep 600 & echo up; wait"]);
        let stdout = std::os::fd::AsFd::as_fd(&std::io::stdout()).try_clone_to_owned();
        command.fds.push(stdout.unwrap());
        let mut child = command.spawn().unwrap();
        child.stdout.read_exact(&mut [0; 3]).unwrap();
        let _ = std::thread::spawn(|| panic!("on purpose")).join();
        return;
    }
    let environment = TestEnvironment::new();
    let temp_directory = environment.path("crash");
    std::fs::create_dir(&temp_directory).unwrap();
    let mut test_command = Command::new(std::env::current_exe().unwrap());
    test_command
        .args(["--nocapture", "crash::a_panic"])
        .env("CRASH", "1")
        .env("TMPDIR", &temp_directory);
    // Stdout closes only after the shell and its `sleep` have exited.
    let output = test_command.stdin(Stdio::null()).output().unwrap();
    assert_eq!(output.status.code(), Some(101));
    assert!(String::from_utf8_lossy(&output.stderr).contains("on purpose"));
    assert_eq!(std::fs::read_dir(temp_directory).unwrap().count(), 0);
}
