replay: replay.jsonl
expect:
  output:
    result: {contains: "> 1. Stop the checkout service."}
    sources: {equals: ["backups.md:9-13", "on-call.txt:5-5"]}
  tool_calls: [search, search, read, cite]
