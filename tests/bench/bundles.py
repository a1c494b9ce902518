"""Bundle rows: starting, packing, checking, unpacking and hashing."""

import shutil

import flows
import inputs
from bench import find_program, shell_command

MB = 1_000_000
TOOL = "#!/bin/sh\nread -r input\necho '{\"done\": true}'\n"


def bench_size(bench):
    """The static binary."""
    byte_count = bench.binary.stat().st_size
    cells = [f"{byte_count / MB:.2f} MB", "", "", "", "", "3 MB", ""]
    bench.print_row("binary", cells, [], ["size"] if byte_count > 3 * MB else [])


def bench_start(bench):
    """validate, doctor and inspect on a small bundle."""
    bench.write_file("small/tools/search.sh", TOOL)
    bench.write_file(
        "small/flow.yaml",
        "\n".join(flows.format_yaml(flows.build_agent_flow(["search"]))),
    )
    bench.write_file("small/notes/about.md", "A small mount.\n" * 100)
    project = {"flow": "flow.yaml", "toolsDir": "tools", "mounts": ["notes"]}
    bench.write_file("small/bundle.json", {**project, "requires": [{"binary": "sh"}]})
    bench.run_command(bench.heddle_command("bundle small -o small.heddle"))
    for command in ["validate", "doctor", "inspect"]:
        bench.compare_with_peer(
            f"{command} a small bundle", f"{command} small.heddle", get_true_peer(), 3
        )


def bench_builtin(bench):
    """The same on a built-in entry, with the network cut so that a name is never fetched."""
    offline_options = {
        "env": {"HEDDLE_LIBRARY": None},
        "prefix": [find_program("unshare"), "-rn"],
    }
    for name in ["log-digest", "docs-qa"]:
        for command in ["validate", "doctor", "inspect"]:
            bench.compare_with_peer(
                f"{command} {name}",
                f"{command} {name}",
                get_true_peer(),
                3,
                **offline_options,
            )


def get_true_peer():
    return "/bin/true", [find_program("true")]


def compare_round_trip(bench, work, goals, size_goal=None):
    """Packs the directory `data`, then checks and runs that bundle. Each step may have a goal."""
    bench.write_file("one/step.sh", TOOL)
    arguments = f"bundle {bench.write_file('one.json', flows.build_tool_chain(1))} --tools-dir one --mount data -o"
    peer = "tar + pigz", shell_command("tar -cf - data | pigz >packed", "tar", "pigz")
    bench.compare_with_peer(
        f"pack {work}",
        f"{arguments} packed",
        peer,
        goals[0],
        size_goal=size_goal,
        output="packed",
    )
    bench.run_command(bench.heddle_command(f"{arguments} data.heddle"))
    shutil.rmtree(bench.directory / "data")
    peer = "tar + pigz, list", shell_command("pigz -dc data.heddle | tar -tf -")
    bench.compare_with_peer(f"validate {work}", "validate data.heddle", peer, goals[1])
    extract = "mkdir tmp/x; pigz -dc data.heddle | tar -xf - -C tmp/x; rm -r tmp/x"
    bench.compare_with_peer(
        f"run {work}",
        "run data.heddle",
        ("extract, rm -r", shell_command(extract)),
        goals[2],
    )


def create_size_row(kind, name, largest, pack_goal=None, size_goal=None):
    def bench_row(bench):
        for size in [largest // 100, largest // 10, largest]:
            shutil.rmtree(bench.directory / "data", ignore_errors=True)
            inputs.fill_directory(bench.directory / "data", kind, size)
            goals = (
                [(pack_goal, 0.5, 1), size_goal]
                if size == largest
                else [(None, None, None)]
            )
            compare_round_trip(bench, f"{size / MB:g} MB, {name}", *goals)

    bench_row.__name__, bench_row.__doc__ = (
        kind.__name__.removeprefix("generate_"),
        f"Pack, validate and run: {name}.",
    )
    return bench_row


def bench_caps(bench):
    """Memory at the caps: the most entries with the longest names, and the most bytes."""
    data = bench.directory / "data"
    shutil.rmtree(data, ignore_errors=True)
    for number in range(32_400):
        bench.write_file(f"data/{number // 100:03}/{number:-<240}", "#!/bin/sh\n")
    compare_round_trip(bench, "32,400 long names", (None, None, None))
    bench.compare_with_peer(
        "inspect 32,400 long names", "inspect data.heddle --json", get_listing_peer()
    )
    inputs.fill_directory(data, inputs.generate_random, 260 * MB)
    compare_round_trip(bench, "260 MB, random", (0.25, 0.5, 1))


def get_listing_peer():
    return "tar + pigz, list", shell_command("pigz -dc data.heddle | tar -tvf -")


def bench_digest(bench):
    """SHA-256, by itself and as --sha256 uses it."""
    openssl = [find_program("openssl"), "dgst", "-sha256", "hashed.heddle"]
    flow = bench.write_file("hop.json", flows.build_branching_chain(2))
    for size in [MB, 10 * MB, 100 * MB]:
        inputs.fill_directory(bench.directory / "hashed", inputs.generate_random, size)
        bench.run_command(
            bench.heddle_command(f"bundle {flow} --mount hashed -o hashed.heddle")
        )
        # A wrong digest is rejected as soon as the file is hashed.
        arguments = f"validate hashed.heddle --sha256 {'0' * 64}"
        bench.compare_with_peer(
            f"SHA-256 of {size // MB} MB",
            arguments,
            ("openssl dgst", openssl),
            1.1,
            status=1,
        )
    arguments = (
        f"validate hashed.heddle --sha256 {bench.run_command(openssl).split()[-1]}"
    )
    hash_and_list = shell_command(
        "openssl dgst -sha256 hashed.heddle; pigz -dc hashed.heddle | tar -tf -", "pigz"
    )
    bench.compare_with_peer(
        "validate --sha256, 100 MB", arguments, ("openssl, then list", hash_and_list)
    )
    bench.compare_with_peer(
        "inspect 100 MB", "inspect hashed.heddle", ("openssl, then list", hash_and_list)
    )


ROWS = [
    bench_size,
    bench_start,
    bench_builtin,
    create_size_row(inputs.generate_source, "source code", 50 * MB, 0.5, 1.05),
    create_size_row(inputs.generate_prose, "prose", 50 * MB, 0.5, 1.05),
    create_size_row(inputs.generate_log, "one log file", 50 * MB, 0.5, 1.05),
    create_size_row(inputs.generate_random, "random", 60 * MB, 0.25, 1.05),
    create_size_row(inputs.generate_compressed, "compressed", 60 * MB, 0.25, 1.05),
    create_size_row(inputs.generate_tiny, "tiny files", 9 * MB),
    create_size_row(inputs.generate_mixed, "mixed", 50 * MB),
    bench_caps,
    bench_digest,
]
