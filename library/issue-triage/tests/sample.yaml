replay: replay.jsonl
expect:
  output:
    kind: {equals: bug}
