"""Rows on mounts: the round trip of a writable project, and read-only mounts under --safe."""

import os
import random
import shutil

import flows
from bench import shell_command

TOOL = "#!/bin/sh\necho '{}'\n"
EDITING_TOOL = "#!/bin/sh\ndate +%N >project/edited; echo '{}'\n"


def create_project(directory, file_count):
    """Writes a tree shaped like node_modules: ten files a directory, of 7 kB on average."""
    generator = random.Random(file_count)
    for index in range(file_count):
        path = directory / f"package-{index // 100}/lib-{index // 10}/file-{index}.js"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(generator.randbytes(int(generator.lognormvariate(7.2, 1.8))))
        if index % 1000 == 0:
            (directory / f"link-{index}").symlink_to(path.relative_to(directory))
    os.sync()


def create_data(bench, file_count):
    """Writes `file_count` files of 20 kB, and returns the name of their directory."""
    name = f"data-{file_count}"
    for index in range(file_count):
        bench.write_file(f"{name}/part-{index // 100}/file-{index}", "x" * 20_000)
    os.sync()
    return name


def bench_round_trip(bench):
    """One node that edits a file in a writable mount."""
    bench.write_file("edit/step.sh", EDITING_TOOL)
    flow = bench.write_file("edit.json", flows.build_tool_chain(1))
    peer = "cp -a, rm -r", shell_command("cp -a project tmp/copy; rm -r tmp/copy")
    for file_count in [2000, 20_000]:
        create_project(bench.directory / "project", file_count)
        arguments = f"run {flow} --tools-dir edit --mount project:rw"
        work = f"rw mount of {file_count:,} files"
        bench.compare_with_peer(work, arguments, peer, 1.0)
        shutil.rmtree(bench.directory / "project")


def bench_safe_mount(bench):
    """A read-only mount under --safe, for one node and for 100 input lines."""
    bench.write_file("read/step.sh", TOOL)
    flow = bench.write_file("read.json", flows.build_tool_chain(1))
    lines = bench.write_file("hundred.jsonl", "{}\n" * 100)
    for file_count in [300, 3000]:
        data = create_data(bench, file_count)
        for name, flags, goal in [
            ("1 node", "", 4),
            ("100 lines", f"--input-lines {lines}", 2),
        ]:
            arguments = f"run {flow} --tools-dir read --safe {flags}"
            peer_command = bench.heddle_command(f"{arguments} --allow-read {data}")
            bench.compare_with_peer(
                f"--safe, {name}, {file_count:,} files",
                f"{arguments} --mount {data}",
                ("--allow-read", peer_command),
                goal,
                metric="cpu",
            )


ROWS = [bench_round_trip, bench_safe_mount]
