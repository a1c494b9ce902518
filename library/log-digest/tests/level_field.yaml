input: {text: "trace_id=abc level=error msg=down"}
expect:
  output:
    counts: {contains: {lines: 1, errors: 1}}
