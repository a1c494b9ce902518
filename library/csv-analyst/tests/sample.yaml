replay: replay.jsonl
expect:
  output:
    result: {contains: "| West | 3438.3 |"}
