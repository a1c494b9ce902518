"""Checks both directions of each model API against the official SDKs: check.py HEDDLE

The SDKs must accept the replies in tests/data/model-apis, which the Rust tests replay. Each
request that heddle sends in response to them must match the SDKs' parameter types.
"""

import json
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import anthropic
import openai
from anthropic.types.message_create_params import MessageCreateParamsBase
from openai.types.chat.completion_create_params import CompletionCreateParamsBase
from openai.types.responses.response_create_params import ResponseCreateParamsBase
from pydantic import TypeAdapter

REPLIES = Path(__file__).resolve().parents[1] / "data/model-apis"
APIS = {
    "/v1/chat/completions": ("chat", CompletionCreateParamsBase),
    "/v1/responses": ("responses", ResponseCreateParamsBase),
    "/v1/messages": ("anthropic", MessageCreateParamsBase),
}
# Members that heddle returns because the reply had them. OpenAI's own servers never send them.
SERVER_EXTENSIONS = {"reasoning_content"}
ARGUMENTS = {"city": "Oslo"}
requests = []


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        text = self.rfile.read(int(self.headers["content-length"])).decode()
        body, api = json.loads(text), APIS[self.path][0]
        requests.append((self.path, self.headers, body))
        should_call = "tools" in body and "call_1" not in text
        reply = json.loads((REPLIES / f"{api}.json").read_text())[
            "call" if should_call else "answer"
        ]
        content = json.dumps(reply["whole"])
        if body.get("stream"):
            content = "".join(
                (f"event: {event['type']}\n" if "type" in event else "")
                + f"data: {json.dumps(event)}\n\n"
                for event in reply["events"]
            )
            content += "data: [DONE]\n\n" * (api == "chat")
        self.send_response(200)
        self.send_header(
            "content-type",
            "text/event-stream" if body.get("stream") else "application/json",
        )
        self.end_headers()
        self.wfile.write(content.encode())

    def log_message(self, *_):
        pass


def check_replies(url):
    """Reads every reply with strict validation, whole and through the SDK's stream accumulator."""
    options = {"api_key": "test-key", "_strict_response_validation": True}
    gpt = openai.OpenAI(base_url=f"{url}/v1", **options)
    claude = anthropic.Anthropic(base_url=url, **options)
    messages = [{"role": "user", "content": "Hi"}]
    for tools in [{"tools": []}, {}]:
        request = {"model": "m", "messages": messages, **tools}
        with gpt.chat.completions.stream(**request) as stream:
            replies = [
                gpt.chat.completions.create(**request),
                stream.get_final_completion(),
            ]
        for reply in replies:
            message = reply.choices[0].message
            assert (
                json.loads(message.tool_calls[0].function.arguments) == ARGUMENTS
                if tools
                else "clear" in message.content
            )
        with claude.messages.stream(max_tokens=9, **request) as stream:
            replies = [
                claude.messages.create(max_tokens=9, **request),
                stream.get_final_message(),
            ]
        for reply in replies:
            assert (
                reply.content[-1].input == ARGUMENTS
                if tools
                else "clear" in reply.content[0].text
            )
        request["input"] = request.pop("messages")
        with gpt.responses.stream(**request) as stream:
            replies = [gpt.responses.create(**request), stream.get_final_response()]
        for reply in replies:
            assert (
                json.loads(reply.output[-1].arguments) == ARGUMENTS
                if tools
                else "clear" in reply.output_text
            )


def assert_members_kept(sent, validated, path):
    """Validation drops unknown members, and checks the items of an Iterable only when it is read."""
    if isinstance(validated, (Iterator, list)):
        for index, pair in enumerate(zip(sent, validated, strict=True)):
            assert_members_kept(*pair, f"{path}[{index}]")
    elif isinstance(sent, dict):
        validated = dict(validated)
        for key in sent.keys() - SERVER_EXTENSIONS:
            assert key in validated, f"the SDK has no {path}.{key}"
            assert_members_kept(sent[key], validated[key], f"{path}.{key}")


def run_heddle(heddle, url, directory):
    """Runs an agent with a tool and one without, with attachments and outputs, on each API."""
    (directory / "tools").mkdir()
    (directory / "tools/get_weather").write_text("#!/bin/sh\ncat\n")
    (directory / "tools/get_weather").chmod(0o755)
    (directory / "a.png").write_bytes(b"\x89PNG")
    (directory / "b.pdf").write_bytes(b"%PDF-")
    parameters = {
        "temperature": 0,
        "max_tokens": 99,
        "stop": ["END"],
        "seed": 1,
        "reasoning_effort": "low",
        "tool_choice": "auto",
        "parallel_tool_calls": False,
    }
    config = {
        "component_type": "OpenAiConfig",
        "name": "llm",
        "model_id": "m",
        "default_generation_parameters": parameters,
    }
    tool = {
        "component_type": "ServerTool",
        "name": "get_weather",
        "inputs": [{"title": "city", "type": "string"}],
    }
    for tools in [[tool], []]:
        agent = {
            "component_type": "Agent",
            "name": "agent",
            "system_prompt": "Help.",
            "llm_config": config,
            "tools": tools,
            "outputs": [{"title": "degrees", "type": "integer"}],
        }
        (directory / "agent.json").write_text(json.dumps(agent))
        for api, _ in APIS.values():
            for flags in ["--no-stream", "--token-budget 999"]:
                arguments = f"run agent.json --tools-dir tools --attach a.png --attach b.pdf --model-url {url}/v1 --model-api {api} {flags} -q --strict"
                output = subprocess.check_output(
                    [heddle, *arguments.split()],
                    cwd=directory,
                    env={"PATH": "/usr/bin:/bin", "HEDDLE_MODEL_KEY": "test-key"},
                )
                assert json.loads(output)["degrees"] == 4, output


def main(heddle):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    check_replies(url)
    sdk_headers = {path: headers for path, headers, _ in requests}
    print(f"The SDKs accept {len(requests)} replies.")
    requests.clear()
    with tempfile.TemporaryDirectory() as directory:
        run_heddle(Path(heddle).resolve(), url, Path(directory))
    for path, headers, body in requests:
        for name in ["authorization", "anthropic-version"]:
            assert headers[name] == sdk_headers[path][name], (path, name)
        body.pop("stream", None)
        adapter = TypeAdapter(APIS[path][1])
        assert_members_kept(body, adapter.validate_python(body), path)
    print(f"heddle's {len(requests)} requests match the SDKs' types.")


if __name__ == "__main__":
    main(*sys.argv[1:])
