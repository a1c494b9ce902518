"""Rows on a large state that passes unchanged through many tool nodes."""

import json

import flows
from bench import MIB, shell_command
from runs import repeat_command

NODE_COUNT = 40
SIZES_MB = (1, 5)
TOOL = "#!/bin/sh\ncat > /dev/null\necho '{\"is_done\": true}'\n"


def write_inputs(bench, size_mb):
    """Writes a state of about `size_mb` and the flow, and returns heddle's arguments."""
    record = {"id": 100000, "name": "customer 100000", "tags": ["a", "b"], "total": 1.5}
    record_count = size_mb * MIB // len(json.dumps(record))
    records = [
        {**record, "id": index, "name": f"customer {index}"}
        for index in range(record_count)
    ]
    bench.write_file("state.json", {"records": records})
    bench.write_file("state-tools/step.sh", TOOL)
    flow = bench.write_file("state-flow.json", flows.build_tool_chain(NODE_COUNT))
    return f"run {flow} --tools-dir state-tools --input @state.json"


def bench_state(bench):
    """Each tool receives the whole state."""
    script = repeat_command(NODE_COUNT, "cat state.json | state-tools/step.sh")
    for size_mb in SIZES_MB:
        bench.compare_with_peer(
            f"{size_mb} MB of state, {NODE_COUNT} tool nodes",
            write_inputs(bench, size_mb),
            ("cat piped to the tool", shell_command(script)),
            2.5,
            metric="cpu",
            check_memory=False,
        )


def bench_durable(bench):
    """The same, with a checkpoint after each node."""
    for size_mb in SIZES_MB:
        arguments = write_inputs(bench, size_mb)
        bench.compare_with_peer(
            f"{size_mb} MB of state, {NODE_COUNT} tool nodes, --durable",
            f"{arguments} --session state --session-dir state-sessions --durable",
            ("the run without it", bench.heddle_command(arguments)),
            2,
            metric="cpu",
            check_memory=False,
            cache="state-sessions",
        )


ROWS = [bench_state, bench_durable]
