#!/bin/sh
# Prints the five most frequent words of $1, each after its count.
printf '%s\n' "$1" | tr -cs '[:alnum:]' '\n' | tr '[:upper:]' '[:lower:]' | sort | uniq -c |
    sort -k1,1nr -k2 | head -n 5 | sed 's/^ *//'
