"""A server on the Python SDK: `server.py GENERATION TRANSPORT [tls]`. Over HTTP it prints its port."""

import socket
import ssl
import sys
from typing import Annotated

import uvicorn
from mcp.server.mcpserver import Context, Elicit, Image, MCPServer, Resolve
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel, Field

generation, transport, *tls = sys.argv[1:]
server = MCPServer("sums", log_level="ERROR")


class Order(BaseModel):
    count: int


def request_order() -> Elicit[Order]:
    return Elicit("How many?", Order)


@server.tool(name="math.add")
def add_numbers(
    a: Annotated[int, Field(json_schema_extra={"x-mcp-header": "A"})], b: int
) -> int:
    return a + b


@server.tool()
def echo_text(text: str) -> str:
    return text


@server.tool()
def raise_error() -> str:
    raise ToolError("out of stock")


@server.tool()
def get_image() -> Image:
    return Image(data=b"ABC", format="png")


@server.tool()
def place_order(order: Annotated[Order, Resolve(request_order)]) -> int:
    return order.count


@server.tool()
async def get_generation(context: Context) -> str:
    if context.protocol_version == "2026-07-28":
        return "stateless"
    if transport != "json":
        await context.session.send_ping()
    return "handshake"


async def reject_discovery(scope, receive, send):
    """The SDK serves both generations, so this hides the newer one."""
    if (b"mcp-method", b"server/discover") not in scope.get("headers", []):
        return await app(scope, receive, send)
    await send({"type": "http.response.start", "status": 400})
    return await send({"type": "http.response.body"})


if transport == "stdio":
    server.run()
    sys.exit()
if transport == "sse":
    app = server.sse_app(sse_path="/mcp")
else:
    is_json = transport == "json"
    app = server.streamable_http_app(json_response=is_json, stateless_http=is_json)
files = {
    "ssl_certfile": "cert.pem",
    "ssl_keyfile": "key.pem",
    "ssl_ca_certs": "cert.pem",
}
options = files | {"ssl_cert_reqs": ssl.CERT_REQUIRED} if tls else {}
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
handler = app if generation == "stateless" else reject_discovery
uvicorn.Server(uvicorn.Config(handler, log_level="error", **options)).run([listener])
