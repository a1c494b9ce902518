#!/bin/sh
# A tool reads one JSON object on stdin and prints one JSON value on stdout.
# It can be any executable. For real work, use a language that has a JSON parser.

# The message stays JSON-escaped, so the output is valid whatever it contains.
message=$(tr -d '\n' | LC_ALL=C sed -n -E 's/.*[{,] *"message" *: *"(([^"\\]|\\.)*)".*/\1/p')

printf '{"response": "You said: %s"}\n' "$message"
