"""Rows on calls to an MCP server."""

import json

import flows
from bench import shell_command
from runs import repeat_command

# It answers `initialize` and `tools/call` alike, and `server/discover` with no revision.
SERVER = """while read -r request; do
  id=${request#*'"id":'}
  [ "$id" = "$request" ] || printf '{"jsonrpc": "2.0", "id": %s, "result": {"content": []}}\\n' "${id%%,*}"
done
"""


def bench_mcp_client(bench):
    """Sequential calls to a server that is a shell script."""
    bench.write_file("mcp.sh", SERVER)
    bench.run_command(shell_command("mkfifo mcp-replies"))
    transport = flows.build_node(
        "StdioTransport", "server", command="sh", args=["mcp.sh"]
    )
    tool = flows.build_node(
        "MCPTool", "step", client_transport={"$component_ref": "server"}
    )
    params = {"name": "step", "arguments": {}}
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    line = json.dumps(request, separators=(",", ":"))
    for count in [100, 1000, 10_000]:
        flow = flows.build_chain(
            flows.build_node(
                "ToolNode", f"call-{index}", tool={"$component_ref": "step"}
            )
            for index in range(count)
        )
        flow["$referenced_components"] |= {"server": transport, "step": tool}
        arguments = f"run {bench.write_file('mcp.json', flow)} --start-servers"
        requests = repeat_command(count, f"echo '{line}'; read -r reply")
        peer = shell_command(f"{requests} <mcp-replies | sh mcp.sh >mcp-replies")
        bench.compare_with_peer(
            f"{count:,} MCP calls",
            arguments,
            ("a shell calling it", peer),
            check_memory=False,
        )


ROWS = [bench_mcp_client]
