"""Checks the MCP front end with the official Python SDK: `check_mcp.py HEDDLE`."""

import asyncio
import itertools
import json
import sys

import httpx2
import mcp
from fixture import ANSWER, TOKEN, start_server
from mcp.client.streamable_http import streamable_http_client
from mcp_types import ElicitResult

HEDDLE = sys.argv[1]


def write_cashier(directory):
    """Write an agent like `clerk`, whose tool requires confirmation."""
    spec = json.loads((directory / "clerk.json").read_text()) | {"name": "cashier"}
    spec["tools"][0]["requires_confirmation"] = True
    (directory / "cashier.json").write_text(json.dumps(spec))
    return str(directory / "cashier.json")


async def check_client(transport, mode, count_tool_calls, model_requests):
    actions, progress_messages = ["accept", "decline"], []

    async def answer_elicitation(_context, params):
        assert "lookup" in params.message, params
        return ElicitResult(action=actions.pop())

    async def record_progress(_progress, _total, message):
        progress_messages.append(message)

    async with mcp.Client(
        transport, mode=mode, elicitation_callback=answer_elicitation
    ) as client:
        assert (client.protocol_version == "2026-07-28") == (mode == "auto")
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert tools["clerk"].input_schema["properties"]["query"]["type"] == "string"
        result = await client.call_tool(
            "clerk", {"query": "7"}, progress_callback=record_progress
        )
        assert (
            result.content[0].text == ANSWER and "Calling lookup" in progress_messages
        ), result
        assert (await client.call_tool("clerk", {"query": "fail"})).is_error
        for expected_call_count in (0, 1):
            previous_count = count_tool_calls()
            result = await client.call_tool("cashier", {"query": "7"})
            assert not result.is_error, result
            assert count_tool_calls() - previous_count == expected_call_count
        # The server allows one run, so the next call succeeds only once this one is cancelled.
        request_count = len(model_requests)
        call = asyncio.create_task(client.call_tool("clerk", {"query": "stall"}))
        while len(model_requests) < request_count + 2:
            await asyncio.sleep(0.05)
        call.cancel()
        while True:
            try:
                assert not (await client.call_tool("clerk", {"query": "7"})).is_error
                break
            except mcp.MCPError:
                await asyncio.sleep(0.1)


async def check_transport(transport_name, mode):
    with start_server(HEDDLE) as template:
        flags = ["--max-runs=1", write_cashier(template.directory)]
        with start_server(HEDDLE, *flags) as server:
            headers = {"Authorization": f"Bearer {TOKEN}"}
            async with httpx2.AsyncClient(headers=headers) as http_client:
                transport = streamable_http_client(
                    f"{server.url}/mcp", http_client=http_client
                )
                if transport_name == "stdio":
                    transport = mcp.StdioServerParameters(
                        command=HEDDLE,
                        args=[
                            "serve",
                            "--stdio",
                            "--tools-dir=tools",
                            "--retries=0",
                            *flags,
                            "clerk.json",
                        ],
                        cwd=server.directory,
                        env=server.env,
                    )
                check = check_client(
                    transport, mode, server.count_tool_calls, server.model_requests
                )
                await asyncio.wait_for(check, 120)


for transport_name, mode in itertools.product(["http", "stdio"], ["auto", "legacy"]):
    asyncio.run(check_transport(transport_name, mode))
    print(f"ok: mcp SDK, {transport_name}, {mode}", flush=True)
