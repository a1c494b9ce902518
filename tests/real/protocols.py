"""Runs heddle against a real llama-server through each API: protocols.py HEDDLE

It needs llama-server on PATH, and the packages of scripted_model.py, whose model it serves.
That model's replies are fixed, so this tests the protocols and not the quality of answers.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from llama_server import start_server
from scripted_model import ANSWER, write_model

TURN_COUNT = 1000
TOOL = {
    "component_type": "ServerTool",
    "name": "disk_free",
    "inputs": [{"title": "mount", "type": "string"}],
}


def check_api(heddle, url, api, directory):
    def run_agent(flags, tools=(), parameters=None, stdin=""):
        config = {
            "component_type": "OpenAiConfig",
            "name": "llm",
            "model_id": "local",
            "default_generation_parameters": parameters,
        }
        agent = {
            "component_type": "Agent",
            "name": "agent",
            "system_prompt": "Help.",
            "llm_config": config,
            "tools": tools,
        }
        (directory / "agent.json").write_text(json.dumps(agent))
        command = [
            heddle,
            *f"run agent.json --tools-dir tools --model-url {url} --model-api {api} {flags}".split(),
        ]
        return subprocess.run(
            command,
            cwd=directory,
            input=stdin,
            capture_output=True,
            text=True,
            check=False,
        )

    def write_tool(result):
        (directory / "tools/disk_free").write_text(f"#!/bin/sh\necho '\"{result}\"'\n")
        (directory / "tools/disk_free").chmod(0o755)

    write_tool("3 GB")
    for flags in ["--no-stream", ""]:
        result = run_agent(f"{flags} --strict --record calls.jsonl", [TOOL])
        assert result.returncode == 0 and ANSWER in result.stdout, result
        last_call = json.loads((directory / "calls.jsonl").read_text().splitlines()[-1])
        assert "3 GB" in last_call["request"]["messages"][-1]["content"], last_call
        assert last_call["response"]["usage"]["prompt_tokens"] > 0, last_call
        assert (
            run_agent("--strict --replay calls.jsonl", [TOOL]).stdout == result.stdout
        )
    result = run_agent("--token-budget 10", [TOOL])
    assert result.returncode == 1 and "token budget" in result.stderr, result
    # The Responses API has a minimum of 16 tokens, which the answer does not reach.
    if api != "responses":
        result = run_agent("", parameters={"max_tokens": 1})
        assert result.returncode == 1 and "max_tokens" in result.stderr, result

    write_tool("x" * 50_000)
    result = run_agent("", [TOOL])
    assert ANSWER in result.stdout and "context window" in result.stderr, result
    result = run_agent(
        "-i", stdin="".join(f"Question {index}?\n" for index in range(TURN_COUNT))
    )
    assert result.stdout.count(ANSWER) == TURN_COUNT, result.stderr[-2000:]
    assert result.stderr.count("warning") == 1, result.stderr[-2000:]
    print(
        f"{api}: tools, usage, replay, overflow and a chat of {TURN_COUNT} turns pass",
        flush=True,
    )


def main(heddle):
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "tools").mkdir()
        write_model(str(directory / "model.gguf"), 0)
        with start_server(directory / "model.gguf", ["-c", "8192"]) as url:
            for api in ["chat", "responses", "anthropic"]:
                check_api(Path(heddle).resolve(), url, api, directory)


if __name__ == "__main__":
    main(*sys.argv[1:])
