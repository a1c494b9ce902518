replay: replay.jsonl
expect:
  output:
    result: {contains: "## Open questions"}
