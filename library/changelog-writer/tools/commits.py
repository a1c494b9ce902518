#!/usr/bin/env python3
"""Lists the commits of a git range. It only reads the repository."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from pathlib import Path

# Above this length commit bodies are omitted, and then the range is rejected.
MAX_PROMPT_LENGTH = 100_000


def run_git(
    repo: Path, *arguments: str, stdin: bytes = b"", allow_failure: bool = False
) -> str:
    # Ignore a hook's GIT_DIR and any repository above `repo`.
    env = {
        name: value
        for name, value in os.environ.items()
        if name[:4] != "GIT_" or name[:10] == "GIT_CONFIG"
    }
    env.update(GIT_CEILING_DIRECTORIES=str(repo.parent), GIT_ALLOW_PROTOCOL="")
    result = subprocess.run(
        ["git", "-C", repo, *arguments],
        input=stdin,
        capture_output=True,
        env=env,
        check=False,
    )
    if result.returncode and not allow_failure:
        sys.exit(
            f"git {arguments[0]}: {result.stderr.decode(errors='replace').strip()}"
        )
    return result.stdout.decode(errors="replace").strip()


def open_repository(repo_input: str | None) -> Path:
    repo = Path("repo" if repo_input is None else repo_input).expanduser()
    if repo_input is not None and not (repo.is_absolute() and repo.is_dir()):
        sys.exit(
            f'cannot access the directory {repo_input!r}; give its absolute path, as in --set repo="$PWD",'
            " and under --safe also --allow-read"
        )
    if repo.is_dir():
        return repo.resolve()
    # The sample is a fast-import stream, since one repository cannot contain another.
    stream = repo.read_bytes()
    if not stream.startswith(b"# A made-up history"):
        sys.exit(
            "the mount repo is a file, such as a saved log or a worktree's .git;"
            ' give the repository itself, as in --set repo="$PWD"'
        )
    imported = Path("imported").resolve()
    imported.mkdir()
    run_git(imported, "init", "--bare")
    run_git(imported, "fast-import", stdin=stream)
    run_git(imported, "symbolic-ref", "HEAD", "refs/heads/main")
    return imported


def list_commits(repo: Path, revision_range: str) -> dict[str, str]:
    if revision_range.startswith("-"):
        sys.exit(
            f"the range {revision_range!r} is an option; give one such as v1.0..HEAD"
        )
    if not revision_range:
        # From HEAD's parent, so that a release that was just tagged gets its own notes.
        tag = run_git(
            repo, "describe", "--tags", "--abbrev=0", "HEAD^", allow_failure=True
        )
        revision_range = f"{tag}..HEAD" if tag else "HEAD"
    for log_format in ("%h %s%n%w(0,4,4)%b", "%h %s"):
        # Unlike log, rev-list starts no program that the repository's config names.
        arguments = (
            "--no-merges",
            "--reverse",
            "--encoding=UTF-8",
            f"--format={log_format}",
        )
        lines = run_git(
            repo, "rev-list", *arguments, "--end-of-options", revision_range, "--"
        ).split("\n")
        text = "\n".join(
            line for line in lines if line.strip() and not line.startswith("commit ")
        )
        if not text:
            sys.exit(
                f"the range {revision_range} has no commits; the older end goes first"
            )
        if len(text) <= MAX_PROMPT_LENGTH:
            return {"range": revision_range, "commits": text}
    sys.exit(
        f"the range {revision_range} has too many commits for one prompt; narrow it with --set range="
    )


state = json.load(sys.stdin.buffer)
print(json.dumps(list_commits(open_repository(state["repo"]), state["range"].strip())))
