replay: replay.jsonl
expect:
  output:
    commits: {contains: 419e683 Rename --dir to --notebook}
  tool_calls: [commits]
