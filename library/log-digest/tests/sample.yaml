expect:
  output:
    counts: {equals: {lines: 60, errors: 13, warnings: 9, distinct: 5}}
