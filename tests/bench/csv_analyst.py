"""The library's csv-analyst on a large file, against Python's own reader and insert."""

import json
import sys
from pathlib import Path

ENTRY = Path(__file__).resolve().parents[2] / "library/csv-analyst"
ROW_COUNT = 2_000_000
BASELINE = """import csv, sqlite3
database, reader = sqlite3.connect(""), csv.reader(open("orders.csv", newline=""))
header = next(reader)
database.execute(f"CREATE TABLE orders ({','.join(header)})")
database.executemany(f"INSERT INTO orders VALUES ({','.join('?' * len(header))})", reader)
"""


def write_orders(path):
    regions, products = (
        ["North", "South", "East", "West"],
        ["Desk", "Chair", '"Shelf, tall"'],
    )
    total_cents = 0
    with path.open("w") as file:
        file.write("Number,Date,Region,Customer,Product,Units,Revenue\n")
        for index in range(ROW_COUNT):
            cents = index * 7919 % 262_147
            total_cents += cents
            date = f"2025-{index % 12 + 1:02}-{cents % 28 + 1:02}"
            labels = (
                f"{regions[cents % 4]},Customer {cents % 50_000},{products[index % 3]}"
            )
            file.write(
                f"{index + 1},{date},{labels},{cents % 20 + 1},{cents / 100:.2f}\n"
            )
        file.write(f"Total,,,,,,{total_cents / 100:.2f}\n")


def bench_csv(bench):
    """One question on 2 million rows with a total row."""
    path = bench.directory / "orders.csv"
    write_orders(path)
    sql = "SELECT region, sum(revenue) FROM data GROUP BY 1"
    replies = [("write_sql", json.dumps({"sql": sql})), ("explain", "See the table.")]
    lines = [
        json.dumps({"nodeName": node, "response": {"content": text}})
        for node, text in replies
    ]
    bench.write_file("orders.jsonl", "\n".join(lines))
    bench.compare_with_peer(
        f"csv-analyst, {path.stat().st_size // 10**6} MB",
        f"run {ENTRY} --mount orders.csv:data --replay orders.jsonl -q",
        ("csv.reader+executemany", [sys.executable, "-c", BASELINE]),
        2,
        metric="cpu",
        check_memory=False,
    )
    path.unlink()


ROWS = [bench_csv]
