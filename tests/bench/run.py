"""Times heddle through its command line, as ratios to peers in the same run.

usage: run.py HEDDLE [ROW...]

The scratch directory is created under TMPDIR and needs several GB.
docs/internals/performance.md describes the method.
"""

import importlib
import sys
import tempfile
from pathlib import Path

from bench import COLUMNS, HEADINGS, Bench, CommandError
from inputs import MissingDependency

# A row is a function `bench_NAME` in the list ROWS of any module in this directory.
MODULE_NAMES = sorted(
    {path.stem for path in Path(__file__).parent.glob("*.py")} - {"run"}
)
ROWS = {
    row.__name__.removeprefix("bench_"): row
    for module_name in MODULE_NAMES
    for row in getattr(importlib.import_module(module_name), "ROWS", [])
}


def main(binary=None, *names):
    if not binary or not Path(binary).is_file() or not set(names) <= set(ROWS):
        rows = "".join(f"\n  {name:<18}{row.__doc__}" for name, row in ROWS.items())
        sys.exit(f"{__doc__}\nRows:{rows}")
    failure_count = 0
    with tempfile.TemporaryDirectory(prefix="heddle-bench-") as directory:
        bench = Bench(Path(binary).resolve(), Path(directory))
        print(COLUMNS.format(*HEADINGS).rstrip())
        for name in names or ROWS:
            try:
                ROWS[name](bench)
            except MissingDependency as dependency:
                print(f"{name}: skipped, missing {dependency}")
            except CommandError as error:
                print(f"{name}: FAILED: {error}")
                failure_count += 1
    print("\nGoals missed:", "; ".join(bench.missed_goals) or "none")
    sys.exit(1 if failure_count else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
