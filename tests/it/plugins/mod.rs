//! Plugins: their manifests, their processes, each kind of component, and `serve`.

mod components;
mod javascript;
mod manifest;
mod process;
mod restart;

use crate::support::*;

/// Saves each file that the page shows, and runs each of its command_count.
#[test]
fn the_examples_in_the_manual_work() {
    let Some(environment) = plugin::create_python_environment() else { return };
    let segments: Vec<_> = include_str!("../../../docs/guides/plugins.md").split("```").collect();
    let mut command_count = 0;
    for [prose, fenced] in segments.as_chunks().0 {
        let (language, block) = fenced.split_once('\n').unwrap();
        if let Some(caption) = prose.trim_end().strip_suffix("`:") {
            environment.write_file(caption.rsplit('`').next().unwrap(), block);
        }
        for example in block.split("$ heddle").skip(1).filter(|_| language == "console") {
            let (arguments, expected_output) = example.split_once('\n').unwrap();
            let shell =
                environment.program_command("sh").arg("-c").arg(format!("\"$0\"{arguments}"));
            let output = shell.arg(HEDDLE).run();
            match expected_output.strip_prefix("... ") {
                Some(error) => drop(output.assert_fails_with(&[error.trim()])),
                None => drop(output.assert_success().assert_stdout_contains(&[expected_output])),
            }
            command_count += 1;
        }
    }
    assert_eq!(command_count, 3);
    let allowed = environment.heddle_command("run count.heddle --plugin guard/plugin.json");
    assert_eq!(
        allowed.input(json!({"text": "warp and weft"})).run().parse_final_state()["words"],
        3
    );
}
