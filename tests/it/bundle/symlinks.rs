//! Packing directories that contain symlinks.

use std::os::unix::fs::symlink;

use super::*;

fn create_symlink(env: &TestEnvironment, path: &str, target: impl AsRef<std::path::Path>) {
    std::fs::create_dir_all(env.path(path).parent().unwrap()).unwrap();
    symlink(target, env.path(path)).unwrap();
}

/// Packs with `script` as the tool's body, removes the tools, and returns what `script` prints.
fn run_packed_script(env: &TestEnvironment, script: &str) -> Value {
    env.write_tool("look", &format!(r#"cd "${{0%/*}}"; echo "{{\"saw\": \"$({script})\"}}""#));
    env.heddle_command(PACK).run().assert_success();
    std::fs::rename(env.path("tools"), env.path("moved")).unwrap();
    env.heddle_command("run demo.heddle").run().parse_final_state()["saw"].take()
}

#[test]
fn a_link_inside_the_tree_is_packed_as_its_target() {
    let env = create_author_environment();
    env.write_file("tools/real/a", "A");
    env.write_file("tools/real/private", "");
    create_symlink(&env, "tools/real/relative", "a");
    create_symlink(&env, "tools/absolute", env.path("tools/real/relative"));
    create_symlink(&env, "tools/deep/directory", "../real");
    env.heddle_command(PACK).args("--exclude /real/private").run().assert_success();
    assert!(!list_packed_files(&env, "demo.heddle").join(" ").contains("private"));
    assert_eq!(
        run_packed_script(&env, "cat absolute deep/directory/a deep/directory/relative"),
        "AAA"
    );
}

#[test]
fn a_link_to_a_script_is_a_launcher() {
    let env = create_author_environment();
    env.write_executable(
        "tools/it's $here/run",
        "#!/bin/sh\ncat \"${0%/*}/text\"; printf '[%s]' \"$@\"",
    );
    env.write_file("tools/it's $here/text", "text");
    create_symlink(&env, "tools/bin/a", "../it's $here/run");
    create_symlink(&env, "tools/helper", "bin/a");
    let script = "bin/a 'x y'; cd bin; sh a; cd /; helper z";
    assert_eq!(run_packed_script(&env, script), "text[x y]text[]text[z]");
}

#[test]
fn a_launcher_also_works_as_an_argument_of_node() {
    if is_program_missing("node") {
        return;
    }
    let env = create_author_environment();
    for (name, import) in [
        ("a.cjs", "const text = require('./text.json')"),
        ("b.mjs", "import text from './text.json' with {type: 'json'}"),
    ] {
        let script =
            format!("#!/usr/bin/env node\n{import};\nprocess.stdout.write(text + process.argv[2])");
        env.write_executable(format!("tools/node_modules/greet/{name}"), script);
        create_symlink(
            &env,
            &format!("tools/node_modules/.bin/{}", &name[..1]),
            format!("../greet/{name}"),
        );
    }
    env.write_file("tools/node_modules/greet/text.json", "\"hi\"");
    let script = "cd node_modules; .bin/a 1; node .bin/a 2; .bin/b 3; node .bin/b 4";
    assert_eq!(run_packed_script(&env, script), "hi1hi2hi3hi4");
}

#[test]
fn a_launcher_also_works_as_a_python_script_or_module() {
    if is_program_missing("python3") {
        return;
    }
    let env = create_author_environment();
    let script = "#!/usr/bin/env python3\nX = 1\nif __name__ == '__main__':\n    import text; print(text.X, end='')";
    env.write_executable("tools/lib/real.py", script);
    env.write_file("tools/lib/text.py", "X = 'hi'");
    create_symlink(&env, "tools/bin/alias.py", "../lib/real.py");
    let script = "cd bin; ./alias.py; python3 alias.py; python3 -c 'import alias; print(alias.X)'";
    assert_eq!(run_packed_script(&env, script), "hihi1");
}

#[test]
fn every_link_that_leaves_dangles_or_cycles_is_named() {
    let env = create_author_environment();
    env.write_file("tools/.env", "");
    let links = [
        ("tools/outside", "../flow.json"),
        ("tools/dangling", "absent"),
        ("tools/itself", "itself"),
        ("tools/a/parent", ".."),
        ("tools/b/to_c", "../c"),
        ("tools/c/to_b", "../b"),
        ("tools/omitted", ".env"),
    ];
    links.iter().for_each(|(path, target)| create_symlink(&env, path, target));
    assert_pack_fails(&env, "", &links.map(|(path, _)| path));
    let exclusions = links.map(|(path, _)| format!("--exclude {path}")).join(" ");
    env.heddle_command(PACK).args(&exclusions).run().assert_success();
}

#[test]
fn a_layout_that_needs_links_is_rejected_with_the_command_to_replace_it() {
    let env = create_author_environment();
    env.write_file("tools/env/pyvenv.cfg", "");
    env.write_file("tools/env/bin/activate", "");
    assert_pack_fails(&env, "", &["tools/env", "pip install --target"]);
    // pnpm's hoisted layout has the directory too, but no links into it.
    env.write_file("tools/node_modules/.pnpm/a@1/node_modules/a/index.js", "");
    env.heddle_command(PACK).args("--exclude env").run().assert_success();
    create_symlink(&env, "tools/node_modules/a", ".pnpm/a@1/node_modules/a");
    assert_pack_fails(
        &env,
        "--exclude env",
        &["tools/node_modules/a", "pnpm", "node-linker=hoisted"],
    );
}
