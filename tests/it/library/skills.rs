//! skills: progressive disclosure, front matter as authors write it, and confirmation.

use super::*;

fn create_skills() -> TestEnvironment {
    let env = TestEnvironment::new();
    for (directory, front_matter) in [
        ("plain", "name: plain\ndescription: Use when: asked # comment"),
        ("group/folded", "description: >-\n  Two\n\n  lines\nmetadata:\n  name: x\nname: folded"),
        ("quoted", "name: 'quoted'\r\ndescription: \"A \\\"b\\\" #1\""),
        ("incomplete", "name: incomplete"),
    ] {
        let text = format!("\u{feff}---\n{front_matter}\n---\nInstructions of {directory}.\n");
        env.write_file(format!("skills/{directory}/SKILL.md"), text);
    }
    env.write_file("skills/plain/references/a.md", "Reference text.\n");
    env.write_file("skills/plain/.env", "secret");
    env.write_file(
        "skills/plain/scripts/make.py",
        "import sys\nopen('made', 'w').write(sys.argv[1])\n",
    );
    env.write_file("project/a.txt", "");
    env
}

fn skills_command(env: &TestEnvironment, tool_calls: &[(&str, Value)]) -> TestCommand {
    let replies = [build_tool_call_reply("agent", tool_calls), build_text_reply("agent", "Done.")];
    scripted_entry_command(env, "skills", &replies).args("--mount skills --mount project:rw")
}

#[test]
fn the_model_first_sees_only_names_and_descriptions() {
    let env = create_skills();
    let command = scripted_entry_command(&env, "skills", &[build_text_reply("agent", "Done.")]);
    let state = command.args("--mount skills --record new.jsonl").run().parse_final_state();
    let expected =
        [("folded", "Two lines"), ("plain", "Use when: asked"), ("quoted", "A \"b\" #1")];
    let expected = expected.map(|(name, text)| json!({"name": name, "description": text}));
    assert_eq!(state["skills"], json!(expected));
    assert!(state["warnings"][0].as_str().unwrap().contains("incomplete/SKILL.md is skipped"));
    let recording = env.read_file("new.jsonl");
    assert!(recording.contains("Two lines") && !recording.contains("Instructions of"));
}

#[test]
fn instructions_and_files_load_on_demand_from_the_skill_alone() {
    let env = create_skills();
    let read = |path: &str| ("read_skill_file", json!({"name": "plain", "path": path}));
    let tool_calls = [
        ("load_skill", json!({"name": "plain"})),
        read("references/a.md"),
        read("../quoted/SKILL.md"),
        read(".env"),
        ("load_skill", json!({"name": "absent"})),
    ];
    let expected = ["scripts/make.py", "Reference text.", "not a file", "not a file", "no skill"];
    assert_each_contains(&collect_tool_results(skills_command(&env, &tool_calls)), &expected);
}

#[test]
fn a_script_runs_only_after_confirmation() {
    let env = create_skills();
    let arguments = json!({"name": "plain", "path": "scripts/make.py", "arguments": ["$(a) b"]});
    let tool_calls = [("run_skill_script", arguments)];
    skills_command(&env, &tool_calls).run().assert_fails_with(&["run_skill_script"]);
    assert!(!env.exists("project/made"));
    skills_command(&env, &tool_calls).args("--approve run_skill_script").run().assert_success();
    assert_eq!(env.read_file("project/made"), "$(a) b");
}

#[test]
fn init_creates_a_project_that_packs_a_skill() {
    let env = create_skills();
    env.heddle_command("init agent --from skills/plain").run().assert_success();
    env.heddle_command("bundle agent -o agent.heddle").run().assert_success();
    env.heddle_command("test agent.heddle").run().assert_success();
    assert_eq!(env.list_directory("agent/skills/plain"), ["SKILL.md", "references", "scripts"]);
    env.write_file("reply.jsonl", build_text_reply("agent", "Done.").to_string());
    let command = env.heddle_command("run agent.heddle --replay reply.jsonl --set task=x");
    let state = command.args("--mount project:rw").run().parse_final_state();
    assert_eq!(state["skills"], json!([{"name": "plain", "description": "Use when: asked"}]));
}
