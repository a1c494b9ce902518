//! Property: file operations in a writable mount give the same tree as when applied directly.

use super::*;

/// `@` and `%` are paths, and `#` is a number. An operation that fails does so on both sides.
const OPERATIONS: [&str; 19] = [
    "echo # >@",
    "echo # >>@",
    "seq 2#000 >@",
    ": >@",
    "mkdir -p @",
    "mkdir -p @ && echo # >@/a",
    "rm -f @",
    "rm -rf @",
    "mv -fT @ %",
    "mv -fT @ swap && mv -fT % @ && mv -fT swap %",
    "cp -RPT @ %",
    "ln -sfT missing-# @",
    "ln -sfT ../a @",
    "chmod 750 @",
    "chmod a-w @",
    "chmod u+w @",
    "chmod u+w $(dirname @) && echo # >@ && chmod u-w $(dirname @)",
    "touch -c -d @@# @",
    "touch -r @ ../time && tr 0-8 1-9 <@ >../new && cat ../new >@ && touch -r ../time @",
];

const LISTING: &str =
    "find . -printf '%p %y %m %l\\n' | sort; find . -type f -exec cksum {} + | sort";

fn generate_path(random: &mut SeededRandom) -> String {
    let names = (0..=random.next_below(3)).map(|_| random.choose(&["a", "b", "c"]));
    names.collect::<Vec<_>>().join("/")
}

/// Returns a shell command that skips the operation if a path goes through a symlink, which may
/// lead outside the tree.
fn generate_operation(random: &mut SeededRandom) -> String {
    let (path, other_path) = (generate_path(random), generate_path(random));
    let template = random.choose(&OPERATIONS).replace("@@", "\0").replace('@', &path);
    let operation = template.replace('\0', "@").replace('%', &other_path);
    let operation = operation.replace('#', &random.next_below(10).to_string());
    let modifies_link_itself = ["rm", "mv", "ln"].iter().any(|name| operation.starts_with(name));
    let get_tested_path =
        |path: &str| if modifies_link_itself { format!("$(dirname {path})") } else { path.into() };
    let [first, second] = [&path, &other_path].map(|path| {
        let path = get_tested_path(path);
        format!("[ $(realpath -m {path}) = $(realpath -ms {path}) ]")
    });
    format!("{first} && {second} && {{ {operation}; }}")
}

#[test]
fn random_operations_in_a_mount_equal_the_same_operations_in_place() {
    for seed in 1..=8 {
        let (environment, mut random) = (TestEnvironment::new(), SeededRandom(seed));
        let mut generate_script = |operation_count| {
            let operations: Vec<_> =
                (0..operation_count).map(|_| generate_operation(&mut random)).collect();
            format!("(cd data\n{}\n) 2>/dev/null; :", operations.join("\n"))
        };
        let run_directly = |directory: &str, script: &str| {
            let command = unprivileged_command(&environment, "sh").arg("-c").arg(script);
            command.current_dir(environment.path(directory)).run().assert_success().stdout
        };
        let initial_script = generate_script(20);
        for directory in ["mounted", "direct"] {
            std::fs::create_dir_all(environment.path(directory).join("data")).unwrap();
            if seed % 2 == 0 {
                write_large_tree(&environment, &format!("{directory}/data"));
            }
            run_directly(directory, &initial_script);
        }
        let scripts: Vec<_> = (0..5).map(|_| generate_script(10)).collect();
        let scripts: Vec<_> = scripts.iter().map(String::as_str).collect();
        let output = run_unprivileged(&environment, &scripts, "--mount mounted/data:rw");
        output.assert_success().assert_output_excludes(&["warning"]);
        run_directly("direct", &scripts.join("\n"));
        assert_eq!(
            run_directly("mounted/data", LISTING),
            run_directly("direct/data", LISTING),
            "seed {seed}"
        );
        assert_no_temporary_files(&environment);
    }
}
