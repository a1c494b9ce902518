#!/usr/bin/env python3
"""Withholds the model's answer unless each figure in it occurs in the result or the question."""

import json
import re
import sys

FIGURE = re.compile(r"\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?")


def is_known_figure(figure: str, known_numbers: list[float]) -> bool:
    """Returns whether one of `known_numbers` rounds to `figure`."""
    tolerance = 0.5001 * 10.0 ** -len(figure.partition(".")[2])
    return any(
        abs(float(figure.replace(",", "")) - number) <= tolerance
        for number in known_numbers
    )


state = json.load(sys.stdin.buffer)
answer, sql = state["answer"].strip(), state["sql"].strip()
# The SQL's string literals count, because they select dates. Its numeric literals may be guesses.
evidence = " ".join([state["question"], state["table"], *re.findall("'[^']*'", sql)])
known_numbers = [float(figure.replace(",", "")) for figure in FIGURE.findall(evidence)]
if not all(is_known_figure(figure, known_numbers) for figure in FIGURE.findall(answer)):
    answer = "The model's wording is left out: it had a figure that was not computed."
parts = [answer, state["table"], sql and f"SQL: {sql}", "\n".join(state["notes"])]
print(json.dumps({"answer": answer, "result": "\n\n".join(filter(None, parts))}))
