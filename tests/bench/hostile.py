"""Bundles of at most 1 MiB that are built to make `inspect` and `validate` expensive."""

import gzip
import io
import json
import subprocess
import sys
import tarfile

MIB = 1 << 20
MAX_CPU_SECONDS, MAX_MEMORY, MAX_DIAGNOSTIC_BYTES = 2, 200 * MIB, 100_000
# The shell exits with Python, which prints the resource usage of the command.
REPORT_USAGE = (
    '"$@" >stdout 2>stderr; exec "$0" -S -c "import resource as r; '
    'u = r.getrusage(r.RUSAGE_CHILDREN); print($?, u.ru_utime + u.ru_stime, u.ru_maxrss)"'
)


def ref(key):
    return {"$component_ref": key}


def component(kind, name="n", **fields):
    return {"component_type": kind, "name": name, **fields}


CONFIG = component("OpenAiConfig", model_id="m")


def agent(table=None, **fields):
    spec = component("Agent", **{"llm_config": CONFIG, "system_prompt": "", **fields})
    return {**spec, "$referenced_components": table or {}}


def flow(nodes, table=None, is_connected=True, start=None, end=None, **fields):
    nodes = [start or component("StartNode"), *nodes, end or component("EndNode")]
    keys = [ref(f"{index:x}") for index in range(len(nodes))]
    pairs = zip(keys, keys[1:] if is_connected else [])
    edges = [component("ControlFlowEdge", from_node=a, to_node=b) for a, b in pairs]
    spec = component(
        "Flow", start_node=keys[0], nodes=keys, control_flow_connections=edges, **fields
    )
    entries = {f"{index:x}": node for index, node in enumerate(nodes)}
    return {**spec, "$referenced_components": {**entries, **(table or {})}}


def connect_schemas(source, target, table=None, edge_count=1):
    edge = component(
        "DataFlowEdge",
        source_node=ref("0"),
        source_output="x",
        destination_node=ref("1"),
        destination_input="x",
    )
    return flow(
        [],
        {"edge": edge, **(table or {})},
        start=component("StartNode", outputs=[{"title": "x", **source}]),
        end=component("EndNode", inputs=[{"title": "x", **target}]),
        data_flow_connections=[ref("edge")] * edge_count,
    )


def nest(depth, wrap, value):
    for _ in range(depth):
        value = wrap(value)
    return value


def double_references(wrap, leaf, depth=40):
    table = {f"k{level}": wrap(ref(f"k{level + 1}")) for level in range(depth)}
    return {**table, f"k{depth}": leaf}


def with_plugin(spec, components, **manifest):
    plugin = {"name": "p", "version": "1", "command": ["sh"], "components": components}
    return spec, {"plugins": ["p.json"], **manifest}, {"p.json": plugin}


def check_with_schema(schema, value):
    declaration = {"componentType": "P", "schema": {"properties": {"v": schema}}}
    return with_plugin(flow([component("P", v=value)]), [declaration])


def list_bundles():
    """Yields each name with a spec, and optionally with manifest fields and other files."""
    arrays = nest(
        40, lambda it: {"type": ["array", "array"], "items": it}, {"type": "string"}
    )
    integers = nest(40, lambda it: {"type": "array", "items": it}, {"type": "integer"})
    yield "repeated type names", connect_schemas(arrays, integers)
    objects = [{"type": "object", "properties": {f"p{i}": {}}} for i in range(20_000)]
    yield "wide unions", connect_schemas({"anyOf": objects}, {"anyOf": objects})
    unions = double_references(lambda it: {"anyOf": [it, it]}, {"type": "null"}, 15)
    yield "repeated edges", connect_schemas({"anyOf": [ref("k0")]}, {}, unions, 100_000)
    yield (
        "reference bomb",
        agent(
            double_references(lambda it: [it, it], 0),
            inputs=[{"title": "x", "default": ref("k0")}],
        ),
    )
    yield (
        "large default",
        agent(inputs=[{"title": "x", "default": [{"": 0}] * 600_000}]),
    )
    yield (
        "default near the limit",
        flow(
            [],
            start=component(
                "StartNode", inputs=[{"title": "x", "default": [{"": 0}] * 150_000}]
            ),
        ),
    )
    yield "many values", agent(metadata={"v": [0] * 4_000_000})
    yield "many keys", agent(**{f"{i:x}": 1 for i in range(400_000)})
    yield "many errors", agent(tools=[0] * 500_000)
    yield "long errors", agent(tools=[component("\x01" * 5000, "\x01" * 5000)] * 150)
    yield (
        "reference chain",
        agent(
            {f"{i:x}": ref(f"{i + 1:x}") for i in range(190_000)}, llm_config=ref("0")
        ),
    )
    messages = [
        component("OutputMessageNode", f"{i:x}", message="{{a}}") for i in range(40_000)
    ]
    yield "long flow", flow(messages)
    yield "unreachable nodes", flow(messages, is_connected=False)
    yield "braces", agent(system_prompt="{" * 9_000_000)
    yield (
        "placeholders",
        agent(system_prompt="".join(f"{{{{{i:x}}}}}" for i in range(400_000))),
    )
    tools = [component("ServerTool", f"{'t' * 90}{i}") for i in range(20_000)]
    programs = {f"tools/{'u' * 90}{i}": "#!" for i in range(20_000)}
    yield "missing tools", agent(tools=tools), {"tools": "tools"}, programs
    requests = [
        component("RemoteTool", f"t{i}", url=ref("url"), http_method="GET")
        for i in range(30)
    ]
    yield "shared URL", agent({"url": "\x7f" * 1_000_000}, tools=requests)
    transports = [
        component("StdioTransport", f"s{i}", command="c", args=[ref("a")])
        for i in range(100)
    ]
    boxes = [component("MCPToolBox", client_transport=it) for it in transports]
    yield "shared arguments", agent({"a": "\x7f" * 1_000_000}, toolboxes=boxes)
    headers = {"h": "".join(f"$V{i:x} " for i in range(300_000))}
    yield (
        "variables",
        agent(
            tools=[
                component(
                    "RemoteTool", url="u", http_method="GET", sensitive_headers=headers
                )
            ]
        ),
    )
    yield (
        "slow pattern",
        *check_with_schema({"pattern": "(a?){9000}b"}, "a" * 5_000_000),
    )
    yield (
        "repeated pattern",
        *check_with_schema({"items": {"pattern": "(a?){9000}"}}, [""] * 200_000),
    )
    yield (
        "wide enum",
        *check_with_schema({"items": {"enum": [0.5] * 100_000 + [1]}}, [1] * 100_000),
    )
    patterns = {f"p{i}": {"pattern": "[^a]" * 20_000} for i in range(120)}
    yield "many patterns", *check_with_schema({"properties": patterns}, 0)
    yield "large plugin schema", *check_with_schema({"default": [{"": 0}] * 600_000}, 0)
    hook = {
        "kind": "middleware",
        "seams": {"node": ["before"]},
        "schema": {"required": ["a"]},
    }
    hooks = [{"componentType": f"M{i}", **hook} for i in range(2000)]
    settings = {f"X{i:x}": {} for i in range(100_000)}
    yield "many settings", *with_plugin(agent(), hooks, pluginConfig=settings)
    yield "many plugins", *with_plugin(agent(), [], plugins=["p.json"] * 150_000)
    bomb = agent(
        double_references(lambda it: [it, it], 0),
        inputs=[{"title": "x", "default": ref("k0")}],
    )
    yield "large input and bomb", bomb, {"input": {"v": [{"": 0}] * 80_000}}
    yield "large input", agent(), {"input": {"v": [[[[0]]]] * 60_000}}
    mounts = [{"path": "flow.json", "dest": f"{i:x}"} for i in range(60_000)]
    yield "many mounts", agent(), {"mounts": mounts}
    yield (
        "many requirements",
        agent(),
        {"requires": [{"env": f"V{i:x}"} for i in range(100_000)]},
    )
    services = [{"name": f"s{i:x}", "command": ["c"]} for i in range(40_000)]
    yield "many services", agent(), {"services": services}
    yield "control characters", agent(), {"input": {"v": "\x7f" * 10_000_000}}
    plugin = {
        "name": "\x7f" * 255,
        "version": "1",
        "tools": [{"name": f"t{i}", "path": "t"} for i in range(30_000)],
    }
    yield (
        "many plugin tools",
        agent(),
        {"plugins": ["p.json"]},
        {"p.json": plugin, "t": "#!"},
    )
    yield "zeros and bomb", bomb, {}, {"zeros": "\0" * (240 * MIB)}
    yield "YAML keys", "{" + "a," * 4_000_000 + "}", {"flow": "flow.yaml"}
    yield (
        "YAML scalars",
        "[" + "0x" + ("f" * 30 + ",0x") * 300_000 + "0]",
        {"flow": "flow.yaml"},
    )


def build_archive(spec, manifest=None, files=None):
    manifest = {"format": 1, "name": "hostile", "flow": "flow.json", **(manifest or {})}
    files = {"heddle.json": manifest, manifest["flow"]: spec, **(files or {})}
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name, content in files.items():
            is_text = isinstance(content, str)
            data = (
                content
                if is_text
                else json.dumps(content, separators=",:", ensure_ascii=False)
            ).encode()
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(data), 0o755 if data[:2] == b"#!" else 0o644
            archive.addfile(entry, io.BytesIO(data))
    return gzip.compress(buffer.getvalue(), 6)


def measure_usage(bench, arguments):
    """Returns the CPU seconds, the peak memory and the bytes of diagnostics of one command."""
    command = [
        "/bin/sh",
        "-c",
        REPORT_USAGE,
        sys.executable,
        *bench.heddle_command(arguments),
    ]
    status, seconds, peak = bench.run_command(command).split()
    if status not in "01":
        raise subprocess.CalledProcessError(int(status), arguments)
    problems = (bench.directory / "stdout").read_bytes().partition(b"Problems that")[2]
    diagnostic_bytes = len(problems) + (bench.directory / "stderr").stat().st_size
    return (
        float(seconds),
        int(peak) * (1 if sys.platform == "darwin" else 1024),
        diagnostic_bytes,
    )


def bench_hostile(bench):
    """The worst of `validate`, `inspect` and `inspect --json` on each hostile bundle."""
    for name, *contents in list_bundles():
        archive = build_archive(*contents)
        (bench.directory / "hostile.heddle").write_bytes(archive)
        commands = ["validate", "inspect", "inspect --json"]
        usages = [measure_usage(bench, f"{it} hostile.heddle") for it in commands]
        seconds, memory, diagnostic_bytes = map(max, zip(*usages))
        checks = [
            ("time", seconds, MAX_CPU_SECONDS),
            ("memory", memory, MAX_MEMORY),
            ("diagnostics", diagnostic_bytes, MAX_DIAGNOSTIC_BYTES),
        ]
        cells = [
            f"{seconds * 1000:.0f} ms",
            "",
            "",
            "",
            "",
            f"{MAX_CPU_SECONDS} s cpu",
            f"{memory / MIB:.1f} MiB",
        ]
        notes = [f"{len(archive) // 1024} KiB", f"{diagnostic_bytes} B of diagnostics"]
        bench.print_row(
            f"hostile: {name}",
            cells,
            notes,
            [it for it, value, limit in checks if value > limit],
        )


ROWS = [bench_hostile]
