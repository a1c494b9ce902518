replay: replay.jsonl
expect:
  output:
    result: {contains: both tests pass}
  tool_calls: [list_files, run_tests, search, read_file, edit_file, run_tests]
