//! Builds the script that replaces a symlink to a script in a bundle.
//!
//! A copy would not do, because interpreters find a script's modules relative to its real path.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// Sets `$p` to the launcher's path, also when it is started through `.heddle/bin`.
const FIND_OWN_PATH: &str =
    r#"p=$0; [ -L "$p" ] && p=$(readlink -f -- "$p"); case $p in /*) ;; *) p=./$p; esac"#;

/// Returns a script for `link_path` that executes `target_path`, a script that starts with
/// `header`. Both paths are relative to one directory.
///
/// For a Node.js or Python target the script is also valid in that language, so that
/// `node LINK` and `import LINK` keep working.
pub fn build_launcher(link_path: &Path, target_path: &Path, header: &[u8]) -> Vec<u8> {
    let directory = link_path.parent().unwrap_or(link_path);
    let shared_count = directory.iter().zip(target_path).take_while(|(a, b)| a == b).count();
    let parents = directory.iter().skip(shared_count).map(|_| "..".as_ref());
    let relative_path: PathBuf = parents.chain(target_path.iter().skip(shared_count)).collect();
    let target = String::from_utf8_lossy(relative_path.as_os_str().as_bytes());

    let quoted_target = format!("'{}'", target.replace('\'', r"'\''"));
    let command = format!("{FIND_OWN_PATH}; exec \"${{p%/*}}/\"{quoted_target} \"$@\"");
    let header = String::from_utf8_lossy(header);
    let shebang = header.lines().next().unwrap_or_default();
    let is_plain = target.chars().all(|c| c.is_alphanumeric() || " @._+-/".contains(c));
    let body = if is_plain && shebang.contains("node") {
        format!(
            "':' //; {command}\n\
             const load = process.getBuiltinModule ?? require;\n\
             const self = load('fs').realpathSync(typeof __filename == 'string' ? __filename : process.argv[1]);\n\
             const target = load('path').resolve(self, '../{target}');\n\
             if (typeof module == 'object' && require.main !== module) module.exports = require(target);\n\
             else load('module').runMain(process.argv[1] = target);"
        )
    } else if is_plain && shebang.contains("python") {
        format!(
            "''':'\n{command}\n'''\n\
             import os as _os, sys as _sys\n\
             __file__ = _os.path.normpath(_os.path.realpath(__file__) + '/../{target}')\n\
             if __name__ == '__main__':\n    _sys.path[0] = _os.path.dirname(__file__)\n\
             with open(__file__, 'rb') as _file:\n    _code = compile(_file.read(), __file__, 'exec')\n\
             exec(_code)"
        )
    } else {
        command
    };
    format!("#!/bin/sh\n{body}\n").into_bytes()
}
