# `heddle test` runs the real tools with the recorded model replies of example.jsonl.
# `heddle test --update` records them again.
replay: example.jsonl
expect:
  output: {result: {contains: hello}}
  tool_calls: [example_tool]
