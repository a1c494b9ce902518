input: {transcript: We decided to move the launch to Thursday.}
replay: replay.jsonl
expect:
  output:
    heard: {equals: speech}
    result: {contains: "## Action items"}
