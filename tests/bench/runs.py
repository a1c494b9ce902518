"""Rows on running flows: tools, plugins, models, sessions and large documents."""

import json
import math
import shutil

import flows
import inputs
from bench import find_program, shell_command
from bundles import TOOL

GUARD = """while read -r request; do
  id=${request#*:}
  printf '{"id": %s, "result": {"action": "proceed", "protocol": 1}}\\n' "${id%%,*}"
done
"""


def repeat_command(count, command):
    return f"n=0; while [ $n -lt {count} ]; do {command}; n=$((n + 1)); done"


def compare_tool_nodes(bench, name, flags, goal, counts=(4, 40, 400)):
    bench.write_file("one/step.sh", TOOL)
    for count in counts:
        flow = bench.write_file("steps.json", flows.build_tool_chain(count))
        arguments = f"run {flow} --tools-dir one {flags}"
        peer = (
            "a shell loop",
            shell_command(repeat_command(count, "echo {} | one/step.sh")),
        )
        bench.compare_with_peer(
            f"{count} tool nodes{name}", arguments, peer, goal if count > 4 else None
        )


def bench_tools(bench):
    """A chain of tool nodes."""
    compare_tool_nodes(bench, "", "", 1.5)


def bench_safe(bench):
    """The same, confined by the backend that heddle picks."""
    compare_tool_nodes(bench, ", --safe", "--safe", 2.5)
    compare_tool_nodes(bench, ", --safe --deny-net", "--safe --deny-net", None, [40])


def bench_backends(bench):
    """The same, under the other backends of Linux."""
    compare_tool_nodes(bench, ", landlock", "--safe --sandbox landlock", 2.5)
    find_program("bwrap")
    compare_tool_nodes(bench, ", bubblewrap", "--safe --sandbox bubblewrap", None, [40])


def bench_middleware(bench):
    """A shell plugin that is asked before every node."""
    guard = {
        "componentType": "Guard",
        "kind": "middleware",
        "seams": {"node": ["before"]},
    }
    manifest = {"name": "guard", "version": "1", "command": ["sh", "guard.sh"]}
    bench.write_file("guard/plugin.json", {**manifest, "components": [guard]})
    bench.write_file("guard/guard.sh", GUARD)
    bench.run_command(shell_command("mkfifo replies"))
    # The peer's request is as long as heddle's, since a shell reads byte by byte.
    request = json.dumps({"id": 1, "params": "x" * 150})
    for count in [100, 1000, 10_000]:
        arguments = f"run {bench.write_file('hops.json', flows.build_branching_chain(count))} --plugin guard/plugin.json"
        requests = repeat_command(count, f"echo '{request}'; read -r reply")
        peer = (
            "a shell asking it",
            shell_command(f"{requests} <replies | sh guard/guard.sh >replies"),
        )
        bench.compare_with_peer(
            f"{count:,} middleware calls", arguments, peer, check_memory=False
        )


def bench_http(bench):
    """Sequential model calls over plain http."""
    url = f"{bench.model.get_url()}/chat/completions"
    for count in [10, 100, 1000]:
        flow = flows.build_chain(flows.build_llm_node(f"ask-{n}") for n in range(count))
        peer = (
            "one curl for all",
            [find_program("curl"), "-qsSf", "-d{}", *[url] * count],
        )
        bench.compare_with_peer(
            f"{count:,} http model calls",
            f"run {bench.write_file('calls.json', flow)}",
            peer,
        )


def bench_parallel(bench):
    """A parallel map against a model that takes 100 ms a call."""
    flow = bench.write_file(
        "parallel.json",
        flows.build_map_flow("ParallelMapNode", [flows.build_llm_node()]),
    )
    items = bench.write_file("items.json", {"iterated_n": list(range(200))})
    for width in [16, 50]:
        arguments = f"run {flow} --input @{items} --model-url {bench.model.get_url(delay_ms=100)}"
        ideal = (
            "the waits alone",
            [find_program("sleep"), str(math.ceil(200 / width) / 10)],
        )
        bench.compare_with_peer(
            f"200 model calls, {width} at once",
            f"{arguments} --max-parallel {width}",
            ideal,
            1.15,
        )


def bench_maps(bench):
    """Maps that ask no model."""
    for kind in ["MapNode", "ParallelMapNode"]:
        flow = bench.write_file("map.json", flows.build_map_flow(kind, []))

        def prepare(count, flow=flow):
            items = bench.write_file(
                f"items-{count}.json", {"iterated_n": list(range(count))}
            )
            return f"run {flow} --input @{items}"

        bench.compare_sizes(f"{kind} of {{:,}} items", [1000, 10_000, 100_000], prepare)


def bench_deltas(bench):
    """One long streamed answer."""
    flow = bench.write_file("ask.json", flows.build_chain([flows.build_llm_node()]))
    sizes = [5000, 50_000, 500_000]
    bench.compare_sizes(
        "{:,} streamed deltas",
        sizes,
        lambda n: f"run {flow} --model-url {bench.model.get_url(n)}",
    )


def bench_nodes(bench):
    """A long flow, checked and run."""
    sizes = [200, 2000, 20_000]
    bench.compare_sizes(
        "a flow of {:,} nodes",
        sizes,
        lambda n: (
            f"run {bench.write_file(f'{n}.json', flows.build_branching_chain(n))}"
        ),
    )


def bench_yaml(bench):
    """A large spec in YAML."""

    def prepare(kilobytes):
        text = "\n".join(
            flows.format_yaml(flows.build_branching_chain(kilobytes * 1000 // 380))
        )
        return f"validate {bench.write_file(f'{kilobytes}.yaml', text)}"

    bench.compare_sizes("validate {:,} kB of YAML", [100, 1000, 10_000], prepare)


def bench_session(bench):
    """One more turn in a long session."""
    flow = bench.write_file("chat.json", flows.build_agent_flow())

    def prepare(turns):
        arguments = f"run {flow} --session s{turns} --set query=Hello"
        bench.run_command(
            bench.heddle_command(
                f"{arguments} --model-url {bench.model.get_url(deltas=100)}"
            )
        )
        stored = bench.directory / f"home/.heddle/sessions/s{turns}/turns.jsonl"
        stored.write_text(stored.read_text() * turns)
        peer = "sessions show", bench.heddle_command(f"sessions show s{turns}")
        bench.compare_with_peer(
            f"turn {turns:,} of a session", arguments, peer, check_memory=False
        )
        return arguments

    bench.compare_sizes("turn {:,} of a session", [100, 1000, 10_000], prepare)


def bench_lines(bench):
    """--input-lines through a flow of five nodes."""
    flow = bench.write_file("five.json", flows.build_branching_chain(5))

    def prepare(count):
        text = "".join(
            f'{{"ticket": {n}, "text": "The printer is on fire."}}\n'
            for n in range(count)
        )
        return f"run {flow} --input-lines {bench.write_file(f'{count}.jsonl', text)}"

    bench.compare_sizes(
        "{:,} input lines", [1000, 10_000, 100_000], prepare, check_memory=True
    )


def bench_catalog(bench):
    """A bundle with many tools, all offered to an agent."""

    def prepare(count):
        names = [f"tool_{n}" for n in range(count)]
        for name in names:
            bench.write_file(f"tools-{count}/{name}.sh", TOOL)
        flow = flows.build_agent_flow(names)["$referenced_components"]["turn"]
        call = flows.build_node("ToolNode", "call", tool=flows.build_tool(names[0]))
        spec = bench.write_file("many.json", flows.build_chain([call, flow]))
        bench.run_command(
            bench.heddle_command(
                f"bundle {spec} --tools-dir tools-{count} -o tools-{count}.heddle"
            )
        )
        return f"run tools-{count}.heddle"

    bench.compare_sizes(
        "a bundle of {:,} tools", [20, 200, 2000], prepare, check_memory=True
    )


def bench_mount(bench):
    """Twenty tool nodes over one mount."""
    bench.write_file("one/step.sh", TOOL)
    flow = bench.write_file("twenty.json", flows.build_tool_chain(20))
    for mode in ["ro", "rw"]:

        def prepare(count, mode=mode):
            shutil.rmtree(bench.directory / f"files-{count}", ignore_errors=True)
            inputs.fill_directory(
                bench.directory / f"files-{count}", inputs.generate_tiny, count * 300
            )
            return f"run {flow} --tools-dir one --mount files-{count}:{mode}"

        bench.compare_sizes(
            f"20 nodes over {{:,}} files, {mode}",
            [30, 300, 3000],
            prepare,
            check_memory=True,
        )


ROWS = [
    bench_tools,
    bench_safe,
    bench_backends,
    bench_middleware,
    bench_http,
    bench_parallel,
    bench_maps,
    bench_deltas,
]
ROWS += [
    bench_nodes,
    bench_yaml,
    bench_session,
    bench_lines,
    bench_catalog,
    bench_mount,
]
