approve: [run_skill_script]
replay: replay.jsonl
expect:
  output:
    result: {contains: "2"}
  tool_calls: [list_skills, load_skill, read_skill_file, run_skill_script]
