"""Directories to pack. Most consist of system files, for which nothing was tuned."""

import gzip
import itertools
import os
import random
import sysconfig
from pathlib import Path

PYTHON = sysconfig.get_path("stdlib")


class MissingDependency(Exception):
    """A program or file that a row needs is missing."""


def read_files(roots, suffixes):
    """The contents of the files with these suffixes, in a seeded random order, repeated forever."""
    paths = []
    for root in roots:
        for directory, subdirectories, names in os.walk(root):
            subdirectories[:] = [
                name for name in subdirectories if name != "site-packages"
            ]
            paths += [
                os.path.join(directory, name)
                for name in names
                if name.endswith(suffixes)
            ]
    paths = sorted(
        path for path in paths if os.access(path, os.R_OK) and os.path.isfile(path)
    )
    if not paths:
        raise MissingDependency(
            f"{' or '.join(suffixes)} files under {' or '.join(roots)}"
        )
    random.Random(1).shuffle(paths)
    return (Path(path).read_bytes() for path in itertools.cycle(paths))


def generate_source(_):
    return read_files(["/usr/include", PYTHON], (".h", ".py"))


def generate_prose(_):
    pages = read_files(
        ["/usr/share/doc", "/usr/share/man"], (".md.gz", "log.gz", ".1.gz", ".7.gz")
    )
    return map(gzip.decompress, pages)


def generate_log(size):
    """One file of JSON lines."""
    generator, lines, total = random.Random(2), [], 0
    pages = [
        "/",
        "/cart",
        "/login",
        "/search",
        "/api/orders",
        "/api/stock",
        "/static/app.js",
    ]
    while total < size:
        lines.append(
            f'{{"at":{1_700_000_000_000 + total // 9},"path":"{generator.choice(pages)}",'
            f'"user":{generator.getrandbits(14)},"trace":"{generator.getrandbits(48):012x}",'
            f'"status":{generator.choice([200, 200, 200, 304, 404])},"ms":{generator.getrandbits(9)}}}\n'
        )
        total += len(lines[-1])
    return ["".join(lines).encode()]


def generate_tiny(size):
    """Files of 300 bytes."""
    texts = generate_source(size)
    return (
        text[offset : offset + 300]
        for text in texts
        for offset in range(0, len(text) - 300, 3000)
    )


def generate_random(size):
    return [random.Random(3).randbytes(size)]


def generate_compressed(_):
    large = read_files(
        ["/usr/share", "/usr/lib", PYTHON], (".gz", ".png", ".jpg", ".whl", ".zip")
    )
    return (content for content in large if len(content) > 20_000)


def generate_mixed(size):
    """Text, machine code and compressed files."""
    programs = (
        content[:200_000]
        for content in read_files([PYTHON, "/usr/lib"], (".so", ".pyc"))
    )
    kinds = [
        generate_source(size),
        generate_prose(size),
        programs,
        generate_source(size),
        generate_compressed(size),
    ]
    return itertools.chain.from_iterable(zip(*kinds))


def fill_directory(directory, kind, size):
    """Writes `size` bytes of a kind of input, at most 100 files to a subdirectory."""
    for number, content in enumerate(kind(size)):
        path = directory / f"part-{number // 100}" / f"file-{number}"
        path.parent.mkdir(parents=True, exist_ok=True)
        size -= path.write_bytes(content[:size])
        if not size:
            # Otherwise their write-back would overlap the measurement.
            os.sync()
            return
